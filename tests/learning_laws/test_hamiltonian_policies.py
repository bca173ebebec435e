"""Costates against equilibrium gradients, and weight controls against torch's optimisers."""

import copy
import math

import pytest
import torch
from torch import nn

import optcontrol as oc
from learning_laws import (
    DivergenceError,
    HamiltonianLearner,
    InnerMinimization,
    QuasiSteady,
    WeightVelocity,
)


class Probe:
    """A weight control that records ∂H/∂w and moves nothing."""

    def init(self, weights):
        return {}

    def update(self, memory, weights, gradient, dt):
        self.gradient = gradient(weights)
        return weights, memory


class Recurrent(nn.Module):
    """ẏ = −y + tanh(W y + U z + b), a contraction."""

    def __init__(self, size, dtype=torch.float64):
        super().__init__()
        torch.manual_seed(0)
        self.recur = nn.Linear(size, size, dtype=dtype)
        self.feed = nn.Linear(2, size, bias=False, dtype=dtype)

    def forward(self, y, z):
        return torch.tanh(self.recur(y) + self.feed(z)) - y

    def equilibrium(self, z):
        y = torch.zeros_like(self.feed(z))
        for _ in range(100):
            y = y + self(y, z)
        return y


def flat_gradient(loss, model):
    return torch.cat([g.flatten() for g in torch.autograd.grad(loss, list(model.parameters()))])


@pytest.mark.parametrize(
    ("batch", "size", "dtype"),
    [
        ((), 4, torch.float64),
        ((), 4, torch.float32),
        ((40,), 32, torch.float64),
        ((40,), 32, torch.float32),
    ],
)
def test_quasi_steady_gives_the_gradient_at_a_nonlinear_equilibrium(batch, size, dtype):
    model, probe = Recurrent(size, dtype), Probe()
    z, target = torch.randn(*batch, 2, dtype=dtype), torch.randn(*batch, size, dtype=dtype)
    equilibrium = model.equilibrium(z)
    expected = flat_gradient(nn.functional.mse_loss(equilibrium, target), model)
    learner = HamiltonianLearner(model, nn.MSELoss(), equilibrium, "euler", QuasiSteady(), probe)
    learner.step(z, target)
    assert (probe.gradient - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize("linear_only", [False, True])
@pytest.mark.parametrize("kind", ["matrix", "diagonal"])
def test_quasi_steady_transposes_the_linear_part(kind, linear_only):
    matrix = torch.tensor([[-2.0, 5.0 * (kind == "matrix")], [0.0, -7.0]], dtype=torch.float64)

    class Forced(nn.Module):
        linear = matrix if kind == "matrix" else oc.Diagonal(matrix.diag())

        def __init__(self):
            super().__init__()
            self.force = nn.Parameter(torch.tensor([1.0, 2.0], dtype=torch.float64))

        def forward(self, y, z):
            return matrix @ y + self.force

    model, probe = Forced(), Probe()
    equilibrium = -torch.linalg.solve(matrix, model.force)
    expected = flat_gradient(equilibrium.pow(3).sum(), model)
    policy = QuasiSteady(linear_only=linear_only)
    learner = HamiltonianLearner(
        model, lambda y: y.pow(3).sum(), equilibrium, costate=policy, weights=probe
    )
    learner.step(None)
    torch.testing.assert_close(probe.gradient, expected, rtol=1e-5, atol=0)


class Unbatchable(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, slope: torch.from_numpy(slope.numpy().copy()))


@pytest.mark.parametrize(
    ("shape", "bias", "mix"),
    [
        ((12, 16), 8.0, lambda h: h),  # saturated forget gates, and rows that do not interact
        ((2, 6, 16), 8.0, lambda h: h + h.flip(0) / 4),  # they are along the second axis alone
        ((12, 16), 0.0, lambda h: h - 1e-3 * h.mean(0)),
        ((12, 16), 8.0, Unbatchable.apply),
        ((1, 300), 0.0, lambda h: h),  # GMRES converges
        ((1, 300), 8.0, lambda h: h),  # it does not
    ],
)
def test_the_quasi_steady_costate_of_an_lstm_is_at_rest(shape, bias, mix):
    class Mixing(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell = nn.LSTMCell(2, shape[-1]).double()
            self.cell.bias_hh.data.view(4, -1)[1] = bias * torch.rand(shape[-1])

        def forward(self, y, z):
            goal = self.cell(z, (mix(y[0]).flatten(0, -2), y[1].flatten(0, -2)))
            return tuple(x.view(shape) - part for x, part in zip(goal, y, strict=True))

    torch.manual_seed(0)
    model, state = Mixing(), tuple(torch.randn(2, *shape, dtype=torch.float64))
    z, slope = torch.randn(math.prod(shape[:-1]), 2).double(), torch.randn(shape).double()
    start = tuple(part.clone().requires_grad_() for part in state)
    rate = copy.deepcopy(model)(start, z)
    learner = HamiltonianLearner(
        model, lambda y: (slope * y[0]).sum(), state, costate=QuasiSteady()
    )
    p = learner.step(z).costate
    rest = [
        1e-6 * x - pulled for x, pulled in zip(p, torch.autograd.grad(rate, start, p), strict=True)
    ]
    torch.testing.assert_close(rest, [slope, 0 * slope], rtol=0, atol=1e-7)


def test_a_loss_on_the_rate_cancels_at_an_equilibrium():
    """ẏ is zero at equilibrium whatever the weights, so a term linear in it has no gradient."""
    model, probe, z = Recurrent(3), Probe(), torch.ones(2, dtype=torch.float64)
    learner = HamiltonianLearner(
        model,
        lambda y, rate: rate.sum(),
        model.equilibrium(z),
        costate=QuasiSteady(),
        weights=probe,
    )
    learner.step(z)
    assert probe.gradient.abs().max() < 1e-4


def test_the_horizon_bounds_the_costate_of_an_integrator():
    class Integrator(nn.Module):
        def __init__(self):
            super().__init__()
            self.speed = nn.Parameter(torch.zeros(1))

        def forward(self, y, z):
            return self.speed

    probe = Probe()
    options = {"costate": QuasiSteady(horizon=5.0), "weights": probe}
    HamiltonianLearner(Integrator(), lambda y: 3 * y, torch.zeros(1), **options).step(None)
    assert probe.gradient.item() == pytest.approx(15)


class Feedforward(nn.Module):
    """ẏ = c (F(z) − y), so fast that y = F(z)."""

    linear = -100.0

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.network = nn.Sequential(nn.Linear(2, 5), nn.Tanh(), nn.Linear(5, 1)).double()

    def forward(self, y, z):
        return self.linear * (y - self.network(z))


def trained_beside(weights, make_optimizer, dt=1.0):
    model = Feedforward()
    twin = copy.deepcopy(model.network)
    optimizer = make_optimizer(twin.parameters())
    policy = QuasiSteady(horizon=1e12, linear_only=True)
    state = torch.zeros(1, dtype=torch.float64)
    learner = HamiltonianLearner(model, nn.MSELoss(), state, "exponential_euler", policy, weights)
    for z in torch.randn(30, 2, dtype=torch.float64):
        target = z.prod()[None]
        learner.step(z, target, dt)
        optimizer.zero_grad()
        nn.functional.mse_loss(twin(z), target).backward()
        optimizer.step()
    return list(model.parameters()), list(twin.parameters())


@pytest.mark.parametrize("dt", [1.0, 0.5])
def test_a_fixed_mass_is_momentum(dt):
    momentum = math.exp(-0.3 * dt)
    ours, theirs = trained_beside(
        WeightVelocity(mass=20.0, friction=0.3),
        lambda weights: torch.optim.SGD(weights, (1 - momentum) * dt / 20, momentum),
        dt,
    )
    torch.testing.assert_close(ours, theirs, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("dt", [1.0, 0.5])
def test_an_adaptive_mass_is_adam(dt):
    betas = math.exp(-0.1 * dt), math.exp(-1e-3 * dt)
    ours, theirs = trained_beside(
        WeightVelocity(mass=50.0, adaptive=True),
        lambda weights: torch.optim.Adam(weights, dt / 50, betas),
        dt,
    )
    torch.testing.assert_close(ours, theirs, rtol=1e-9, atol=1e-9)


class Steered(nn.Module):
    def __init__(self):
        super().__init__()
        self.u = nn.Parameter(torch.zeros(1, dtype=torch.float64))

    def forward(self, y, z):
        return self.u - 2 * y


def steered(control, curvature=1.0):
    """H = 3y + curvature u²/2 + p (u − 2y) has p = 3/2 at rest, and H_u = curvature u + p."""
    model, state = Steered(), torch.zeros(1, dtype=torch.float64)

    def loss(y):
        return 3 * y + curvature * model.u**2 / 2

    learner = HamiltonianLearner(model, loss, state, costate=QuasiSteady(1e12), weights=control)
    learner.step(None)
    return model.u.item(), int(learner.state_dict()["weights.steps"])


@pytest.mark.parametrize(
    "control",
    [
        InnerMinimization(0.5, "gradient", tolerance=1e-18, slow_after=60),
        InnerMinimization(method="newton", max_steps=1),
    ],
)
def test_the_inner_loop_minimises_the_hamiltonian(control):
    assert steered(control)[0] == pytest.approx(-1.5, rel=1e-8)


def test_the_inner_loop_stops_and_slows_as_it_is_told():
    assert steered(InnerMinimization(1.0, "gradient"))[1] == 5
    # H_u is 1.5 / 2ᵏ⁻¹ at step k, and its square is first below 3e-5 at k = 10.
    assert steered(InnerMinimization(0.5, "gradient"))[1] == 10
    # Under a constant gradient each of Adam's steps is the rate.
    assert steered(InnerMinimization(1e-3), 0.0) == pytest.approx((-0.033, 60))


def test_newton_s_method_does_not_return_a_maximum():
    with pytest.raises(DivergenceError, match="convex"):
        steered(InnerMinimization(method="newton"), -1.0)


def test_a_costate_policy_keeps_its_memory_until_a_reset():
    class Summed:
        def init(self, state):
            return {"total": torch.zeros_like(state[0])}

        def update(self, memory, transition):
            total = memory["total"] + transition.dt * transition.loss_gradient[0]
            return (total,), {"total": total}

    state = torch.zeros(1, dtype=torch.float64)
    learner = HamiltonianLearner(Feedforward(), lambda y: 2 * y, state, costate=Summed())
    for dt in (1.0, 0.5):
        learner.step(torch.ones(2, dtype=torch.float64), dt=dt)
    assert learner.state_dict()["costate.total"] == 3
    learner.reset_state()
    assert learner.state_dict()["costate.total"] == 0


@pytest.mark.parametrize("check", [False, True])
def test_a_control_may_return_the_tensors_of_its_old_memory(check):
    class Rotating:
        def init(self, weights):
            return {"next": weights + 1, "last": weights + 2}

        def update(self, memory, weights, gradient, dt):
            return memory["next"], {"last": weights, "next": memory["last"]}

    model, state, path = Steered(), torch.zeros(1, dtype=torch.float64), []
    learner = HamiltonianLearner(
        model, lambda y: y, state, costate=QuasiSteady(), weights=Rotating()
    )
    for _ in range(4):
        learner.step(None, check=check)
        path.append(model.u.item())
    assert path == [1, 2, 0, 1]
