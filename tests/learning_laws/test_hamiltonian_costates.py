"""The causal costates: each against its equation, and on the tasks that tell them apart."""

import copy
import math
from functools import cache

import numpy as np
import pytest
import torch
from torch import nn

import learning_laws as ll

DOUBLE = torch.float64


class Relaxing(nn.Module):
    """Equation 15, v̇ = c (F(z) − v), with c dt = 50 at 20 frames a second."""

    linear = -1000.0

    def __init__(self, dtype=DOUBLE):
        super().__init__()
        torch.manual_seed(0)
        self.network = nn.Linear(4, 4, dtype=dtype)

    def forward(self, v, z):
        return 1000.0 * (self.network(z) - v)


def costates(policy, frames, dtype=DOUBLE, method="imex_euler"):
    """p at each frame, where ℓ_v is 1 at the first and 0 after it."""
    z, state = torch.ones(4, dtype=dtype), torch.zeros(4, dtype=dtype)
    weights = ll.WeightVelocity(mass=1e30)
    learner = ll.HamiltonianLearner(
        Relaxing(dtype), lambda v, slope: slope * v.sum(), state, method, policy, weights
    )
    return [learner.step(z, float(k == 0), 0.05).costate[0].item() for k in range(frames)]


def test_the_forward_costate_grows_by_51_a_frame_and_overflows():
    assert costates(ll.Forward(), 4) == pytest.approx([0, -0.05, -0.05 * 51, -0.05 * 51**2])
    with pytest.raises(ll.DivergenceError, match="forward costate") as failure:
        costates(ll.Forward(), 100, torch.float32)
    assert failure.value.step < 25


@pytest.mark.parametrize("method", ["euler", "imex_euler", "exponential_euler", "rk4"])
def test_the_averaged_forward_costate_grows_2_5_times_in_1200_frames(method):
    _, first, second = costates(ll.Forward(256**2, method), 3)
    assert second / first == pytest.approx(1.00076, abs=5e-6)
    assert (second / first) ** 1200 == pytest.approx(2.5, abs=0.01)


def test_the_flipped_costate_decays_where_an_explicit_step_multiplies_by_minus_49():
    assert costates(ll.Flipped(damping=0), 3) == pytest.approx([0.05 / 51**k for k in (1, 2, 3)])
    assert costates(ll.Flipped(20, gain=2), 2) == pytest.approx([0.1 / 102, 0.1 / 102**2])
    with pytest.raises(ValueError, match="by 49"):
        costates(ll.Flipped(), 1, method="euler")


@pytest.mark.parametrize("linear_only", [False, True])
def test_the_quasi_steady_costate_is_the_loss_s_slope_over_c(linear_only):
    assert costates(ll.QuasiSteady(linear_only=linear_only), 2) == pytest.approx([1e-3, 0])


def test_a_flipped_costate_comes_to_rest_where_the_true_one_does():
    class Coupled(nn.Linear):
        linear = torch.tensor([[-200.0, 50.0], [0.0, -3.0]], dtype=DOUBLE)

        def forward(self, y, z):
            return self.linear @ y + y.flip(0) / 2 + self.bias

    model, state = Coupled(1, 2, dtype=DOUBLE), torch.zeros(2, dtype=DOUBLE)
    learner = ll.HamiltonianLearner(model, lambda y: y[0] + 2 * y[1], state, costate=ll.Flipped(0))
    *_, last = (learner.step(None).costate for _ in range(30))
    jacobian = Coupled.linear + torch.eye(2).flip(0) / 2
    assert (jacobian.T @ last).tolist() == pytest.approx([-1, -2])


def test_the_learner_can_be_algorithm_1():
    c, dt, pixels, penalty, rate = 1000.0, 0.05, 4, 30.0, 1e-3

    def loss(v, z, rate):
        return ((v - z.flip(0)).square() + 1e-2 * (z * rate - 1).square()).mean()

    model, modifier = Relaxing(), nn.Linear(4, 4, dtype=DOUBLE)
    F, G = copy.deepcopy(model.network), copy.deepcopy(modifier)
    v = p = torch.zeros(4, dtype=DOUBLE)
    learner = ll.HamiltonianLearner(
        model,
        loss,
        v,
        costate=ll.Forward(average=pixels),
        weights=ll.InnerMinimization(rate, min_steps=3, max_steps=3),
        modification=ll.InputModification(
            modifier, penalty, ll.InnerMinimization(1e-9, "gradient", max_steps=1)
        ),
    )
    for frame in torch.rand(4, 4, dtype=DOUBLE):
        output = learner.step(frame, dt=dt)
        beta = G(frame)
        v = ((v + c * dt * F(beta)) / (1 + c * dt)).detach().requires_grad_()  # equation 20

        def hamiltonian(beta, v=v, p=p):
            f = c * (F(beta) - v)
            return loss(v, beta, f) + (p * f).mean()

        inner = torch.optim.Adam(F.parameters(), rate)
        for _ in range(3):
            inner.zero_grad()
            hamiltonian(beta.detach()).backward()
            inner.step()
        (slope,) = torch.autograd.grad(hamiltonian(beta), v, create_graph=True)
        outer = torch.optim.SGD(G.parameters(), 1e-9)
        outer.zero_grad()
        ((frame - beta).square() + penalty * slope.square()).mean().div(2).backward()  # 19
        outer.step()
        torch.testing.assert_close(
            (output.prediction, output.input, output.costate), (v, beta, p / pixels)
        )
        p = p - dt * slope.detach()  # equation 21
    torch.testing.assert_close(model.network.state_dict(), F.state_dict())
    torch.testing.assert_close(modifier.state_dict(), G.state_dict())


class Tally:
    """A weight control that adds up ∫ H_w dt, and moves nothing."""

    total = 0.0

    def init(self, weights):
        return {}

    def update(self, memory, weights, gradient, dt):
        self.total = self.total + dt * gradient(weights)
        return weights, memory


@pytest.mark.parametrize(
    ("method", "every"),
    [("imex_euler", 1), ("exponential_euler", 3), ("rk4", 1), ("backward_euler", 3)],
)
def test_a_long_horizon_counts_each_loss_once_with_its_exact_gradient(method, every):
    """With irregular, frozen and unlabelled steps, a loss on ẏ, and a trainable linear part."""

    class Leaky(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Parameter(torch.tensor([[-2.0, 0.5], [0.0, -1.0]], dtype=DOUBLE))

        def transport(self, y, z):
            return y.flip(0)

        def forward(self, y, z):
            return self.linear @ y + torch.tanh(self.linear[0, 1] * y + z)

    def loss(y, target, rate):
        return (y - target).square().sum() + rate.square().sum()

    def integral(shift, tally=None):
        model, policy = Leaky(), ll.RecedingHorizon(9, every)
        model.linear.data += shift.view(2, 2)
        learner = ll.HamiltonianLearner(model, loss, shift[:2] * 0, method, policy, tally)
        total = 0.0
        for k, target in enumerate([1.0, None, -1.0, 0.5, None, 2.0, None, None]):
            dt = 0.2 + k / 10
            output = learner.step(math.sin(k + 1), target, dt, learn=bool(tally) and k != 4)
            total += 0 if target is None else dt * output.loss.item()
        return total

    tally = Tally()
    integral(torch.zeros(4, dtype=DOUBLE), tally)
    way = torch.tensor([0.7, -1.3, 0.4, 1.1], dtype=DOUBLE)
    difference = (integral(1e-6 * way) - integral(-1e-6 * way)) / 2e-6
    assert float(tally.total @ way) == pytest.approx(difference, rel=1e-6)


@pytest.mark.parametrize("steps", [1, 3])
def test_the_horizon_is_how_far_back_credit_reaches(steps):
    """y ← (y + w)/2, so dy/dw over the last K steps is 1 − 2⁻ᴷ."""

    class Halving(nn.Linear):
        linear = -1.0

        def forward(self, y, z):
            return self.weight[0] - y

    tally, policy = Tally(), ll.RecedingHorizon(steps)
    model, state = Halving(1, 1, bias=False), torch.zeros(1)
    learner = ll.HamiltonianLearner(
        model, lambda y, target: y, state, costate=policy, weights=tally
    )
    for target in [None] * 6 + [0.0]:
        learner.step(None, target)
    assert tally.total.item() == 1 - 0.5**steps


def recall_task():
    """Sixteen streams of white noise, to be recalled from 2 steps earlier by eight leaky units."""
    torch.manual_seed(0)
    model, noise = ll.from_cell(nn.RNNCell(1, 8), nn.Linear(8, 1)), torch.randn(302, 16, 1)
    return model, list(zip(noise[2:], noise, strict=False))


@cache
def recall_error_of_rtrl():
    model, samples = recall_task()
    cell = model.cell
    inner = torch.cat([cell.weight_hh, cell.weight_ih, (cell.bias_ih + cell.bias_hh)[:, None]], 1)
    weights = torch.cat([inner.flatten(), model.head.weight[0], model.head.bias]).detach().numpy()
    W, head, ones = weights[:80].reshape(8, 10), weights[80:], np.ones((16, 1))
    h, influence, mean, power, losses = np.zeros((16, 8)), np.zeros((16, 8, 80)), 0, 0, []
    for k, (u, target) in enumerate(samples, start=1):
        x = np.hstack([h, u.numpy(), ones])
        activity = np.tanh(x @ W.T)
        total = W[:, :8] @ influence + np.kron(np.eye(8), x[:, None])
        influence = (influence + (1 - activity[..., None] ** 2) * total) / 2
        h = (h + activity) / 2
        error = h @ head[:8] + head[8] - target.numpy()[:, 0]
        slope = 2 * error @ np.hstack([head[:8] @ influence, h, ones]) / 16
        mean, power = 0.9 * mean + 0.1 * slope, 0.999 * power + 0.001 * slope**2
        weights -= 0.01 * mean / (1 - 0.9**k) / (np.sqrt(power / (1 - 0.999**k)) + 1e-8)
        losses.append(error**2)
    return np.mean(losses)


def recall_error(policy):
    model, samples = recall_task()
    learner = ll.HamiltonianLearner(model, nn.MSELoss(), torch.zeros(16, 8), costate=policy)
    for sample in samples:
        learner.step(*sample)
    return learner.risk


@pytest.mark.parametrize(
    ("policy", "margin"),
    [(None, 1.1), (ll.RecedingHorizon(8, every=4), 1.15), (ll.RecedingHorizon(5), 1.3)],
)
def test_the_receding_horizon_learns_delayed_recall_as_rtrl_does(policy, margin):
    assert recall_error_of_rtrl() == pytest.approx(0.38, abs=0.02)
    assert recall_error(policy) < margin * recall_error_of_rtrl()


def test_the_flipped_costate_is_stable_but_does_not_learn_delayed_recall():
    assert 0.75 < recall_error(ll.Flipped()) < 1.1
