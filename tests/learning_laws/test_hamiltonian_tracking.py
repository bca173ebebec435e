"""Riccati's costate and the offline optimum, on linear-quadratic problems with known answers."""

import math

import numpy as np
import pytest
import torch
from scipy.integrate import quad
from scipy.linalg import solveh_banded
from torch import nn

import learning_laws as ll
import optcontrol as oc

DOUBLE = torch.float64


class Plant(nn.Module):
    """ẏ = Ay + Bu + z."""

    def __init__(self, A=((0.0,),), B=((1.0,),), declared=True):
        super().__init__()
        self.A, self.B = torch.tensor(A, dtype=DOUBLE), torch.tensor(B, dtype=DOUBLE)
        self.linear = self.A if declared else None
        self.u = nn.Parameter(torch.zeros(len(B[0]), dtype=DOUBLE))

    def forward(self, y, z):
        return self.A @ y + self.B @ self.u + z


class Integrator(nn.Module):
    """ẏ = u."""

    def __init__(self):
        super().__init__()
        self.u = nn.Parameter(torch.zeros(1, dtype=DOUBLE))

    def forward(self, y, z):
        return self.u


def tracker(model, policy, weights=None, effort=1.0, size=1, method="imex_euler"):
    def loss(y, target):
        return (y[0] - target) ** 2 + effort * model.u.square().sum()

    state = torch.zeros(size, dtype=DOUBLE)
    return ll.HamiltonianLearner(model, loss, state, method, costate=policy, weights=weights)


def losses(policy, targets, dt):
    learner = tracker(Integrator(), policy, ll.InnerMinimization(0.5, "gradient", max_steps=1))
    return np.array([learner.step(None, target, dt).loss.item() for target in targets.tolist()])


def offline_losses(targets, dt):
    """Of the path from y = 0 with the least Σ (y − z)² + (Δy/dt)²."""
    bands = np.outer([-1 / dt**2, 1 + 2 / dt**2], np.ones(len(targets)))
    bands[1, -1] -= 1 / dt**2
    y = solveh_banded(bands, targets)
    return (y - targets) ** 2 + (np.diff(y, prepend=0) / dt) ** 2


def test_on_sines_the_forecast_is_nearly_optimal_and_the_flipped_costate_costs_double():
    t = 0.2 * np.arange(1, 601)
    targets, settled = np.sin(0.5 * t) + 0.7 * np.sin(1.3 * t + 1), slice(300, -30)
    best = offline_losses(targets, 0.2)[settled].sum()
    assert losses(ll.Riccati(), targets, 0.2)[settled].sum() / best == pytest.approx(1, abs=0.01)
    assert 1.6 < losses(ll.Flipped(10, 10), targets, 0.2)[settled].sum() / best < 2.6


@pytest.mark.parametrize("rate", [0.5, 3.0])
def test_the_price_of_causality_for_an_ornstein_uhlenbeck_target(rate):
    """The best causal cost is the noise's share of the regulator's value; the offline one is
    the target's spectrum, weighted by the cost of following each frequency."""
    regulator = oc.lqr([[0, 0], [0, -rate]], [1, 0], [[1, -1], [-1, 1]], 1)
    causal = 2 * rate * regulator.riccati()[1, 1]
    offline, _ = quad(lambda w: 2 * rate / np.pi / (rate**2 + w**2) * w**2 / (1 + w**2), 0, np.inf)
    assert causal / offline == pytest.approx(1 + 1 / (1 + rate))


def ornstein_uhlenbeck(steps, dt, rate=0.5):
    """A target, and the losses of the controller that knows its model."""
    decay, y, targets, known = math.exp(-rate * dt), 0.0, [0.0], []
    for noise in np.random.default_rng(0).normal(0, math.sqrt(1 - decay**2), steps).tolist():
        u = (targets[-1] / (1 + rate) - y) / (1 + dt)
        y += dt * u
        targets.append(decay * targets[-1] + noise)
        known.append((y - targets[-1]) ** 2 + u**2)
    return np.array(targets[1:]), np.array(known)


def test_on_an_ornstein_uhlenbeck_target_the_forecast_nears_the_known_model():
    targets, known = ornstein_uhlenbeck(200_000, 0.05)
    assert known.sum() / offline_losses(targets, 0.05).sum() == pytest.approx(1.70, abs=0.04)
    targets, known = ornstein_uhlenbeck(900, 0.3)
    assert 1 < losses(ll.Riccati(), targets, 0.3)[400:].sum() / known[400:].sum() < 1.05


@pytest.mark.parametrize(
    ("A", "B", "effort"),
    [
        (((0.0,),), ((1.0,),), 1e-4),  # the continuous gain, held for a step, would overshoot
        (((-1000.0,),), ((1000.0,),), 1.0),
        (((-0.1, 1.0), (-1.0, -0.2)), ((0.0, 0.3), (1.0, 0.0)), 0.5),
    ],
)
def test_riccati_finds_the_best_rest_point_through_irregular_steps_and_gaps(A, B, effort):
    model, push = Plant(A, B), torch.full((len(A),), 0.3, dtype=DOUBLE)
    learner = tracker(model, ll.Riccati(), effort=effort, size=len(A))
    for k in range(70):
        learner.step(push, None if k % 9 == 4 else 2.0, dt=0.4 + 0.05 * (k % 3))
    expected = best_rest(A, B, effort, push)
    assert learner.state.tolist() + model.u.tolist() == pytest.approx(expected, abs=1e-3)


UPSIDE_DOWN_PENDULUM = ((0.0, 1.0), (4.0, 0.0)), ((0.0,), (1.0,)), 0.1


@pytest.mark.parametrize(
    ("A", "B", "effort", "method"),
    [
        (((2.5,),), ((1.0,),), 1.0, "exponential_euler"),
        (*UPSIDE_DOWN_PENDULUM, "imex_euler"),
        (*UPSIDE_DOWN_PENDULUM, "rk4"),
        (((0.0, 1.0), (0.0, 0.0)), ((0.0,), (1.0,)), 1e-4, "imex_euler"),
    ],
)
def test_riccati_holds_modes_that_grow_within_one_step(A, B, effort, method):
    model = Plant(A, B, declared=method == "exponential_euler")
    push = torch.full((len(A),), 0.3, dtype=DOUBLE)
    learner = tracker(model, ll.Riccati(), effort=effort, size=len(A), method=method)
    for _ in range(40):
        learner.step(push, 2.0, dt=1.0)
    expected = best_rest(A, B, effort, push)
    assert learner.state.tolist() + model.u.tolist() == pytest.approx(expected, abs=1e-3)


def test_steps_that_no_weights_can_hold_are_refused():
    model = Plant(((0.0, 0.0), (0.0, -5.0)), ((1.0,), (0.0,)), declared=False)
    with pytest.raises(ValueError, match="No weights can hold"):
        tracker(model, ll.Riccati(), size=2).step(torch.ones(2), 2.0)


@pytest.mark.parametrize("dt", [0.5, 1.0])
def test_an_implicit_step_that_would_flip_a_growing_mode_is_refused(dt):
    learner = tracker(Plant(((2.0,),)), None)
    assert learner.step(1.0, dt=0.25).prediction.item() == pytest.approx(0.5)
    with pytest.raises(ValueError, match=r"grows at the rate 2.*exponential_euler"):
        learner.step(1.0, dt=dt)


def best_rest(A, B, effort, push):
    """The least (y₀ − 2)² + effort ‖u‖² with Ay + Bu + push = 0, by Lagrange's multipliers."""
    constraint = np.hstack([A, B])
    n, size = constraint.shape
    hessian = np.diag([1.0] + [0] * (n - 1) + [effort] * (size - n))
    system = np.block([[hessian, constraint.T], [constraint, np.zeros((n, n))]])
    return np.linalg.solve(system, np.append(2 * np.eye(size)[0], -push.numpy()))[:size]


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda y, target, rate: (y - target) ** 4 + rate**2, "not quadratic"),
        (lambda y, target: (y - target) ** 2, "cost on every weight"),
    ],
)
def test_riccati_refuses_other_problems(loss, message):
    state = torch.zeros(1, dtype=DOUBLE)
    learner = ll.HamiltonianLearner(Integrator(), loss, state, costate=ll.Riccati())
    with pytest.raises(ValueError, match=message):
        [learner.step(None, 1.0) for _ in range(3)]


def test_regret_finds_the_tracking_optimum_and_leaves_the_learner_alone():
    targets = np.sin(0.3 * np.arange(25))
    learner = tracker(Integrator(), ll.Riccati())
    before = learner.state_dict()
    result = ll.regret(learner, ((None, target, 0.5) for target in targets))
    torch.testing.assert_close(learner.state_dict(), before, rtol=0, atol=0)
    for target in targets:
        learner.step(None, target, 0.5)
    assert result.converged
    assert result.online == pytest.approx(learner.risk, rel=1e-12)
    # The first step is taken at the first weights, u = 0, and its target is 0.
    assert result.offline == pytest.approx(offline_losses(targets[1:], 0.5).sum() / 25, rel=1e-8)
    assert result.gap > 0


def test_regret_restores_buffers_that_a_checkpoint_leaves_out():
    class Counting(Integrator):
        def forward(self, y, z):
            self.calls += 1
            return self.u

    model = Counting()
    model.register_buffer("calls", torch.zeros(()), persistent=False)
    ll.regret(tracker(model, None), [(None, 1.0)] * 3)
    assert model.calls == 0


def test_regret_charges_both_sides_for_the_weights_velocity():
    """ℓ = (w − z)², so the best weights solve a linear system, here with gaps and uneven steps."""
    model, mass = Integrator(), 3.0
    learner = ll.HamiltonianLearner(
        model,
        lambda y, target: (model.u - target) ** 2,
        torch.zeros(1, dtype=DOUBLE),
        weights=ll.WeightVelocity(mass),
    )
    dt, targets = 0.5 + np.arange(12) % 3 / 4, np.cos(np.arange(12))
    weight = dt * (np.arange(12) != 5)
    samples = [(None, z if w else None, h) for z, w, h in zip(targets, weight, dt, strict=True)]
    result = ll.regret(learner, samples)

    def cost(w):
        return (weight @ (w - targets) ** 2 + mass / 2 * np.sum(np.diff(w) ** 2 / dt[:-1])) / sum(
            dt
        )

    online = []
    for sample in samples:
        online.append(model.u.item())
        learner.step(*sample)
    slopes = np.diff(np.eye(12), axis=0)
    system = np.diag(weight) + mass / 2 * slopes.T @ (slopes / dt[:-1, None])
    best = np.append(0, np.linalg.solve(system[1:, 1:], (weight * targets)[1:]))
    assert (result.online, result.offline) == pytest.approx((cost(np.array(online)), cost(best)))
    assert result.weights.flatten().tolist() == pytest.approx(best, abs=1e-4)


def test_regret_reaches_a_loss_that_holds_the_parameter_itself():
    """Each weight is free, so every loss but the first can be zero."""
    model = Integrator()
    weight, memory = model.u, model.u.data_ptr()
    learner = ll.HamiltonianLearner(
        model, lambda y, target: (weight * weight - target) ** 2, torch.zeros(1, dtype=DOUBLE)
    )
    weight.data.fill_(1.0)
    targets = 1 + np.arange(40) % 3
    result = ll.regret(learner, [(None, float(target)) for target in targets], mass=0)
    assert result.weights.flatten().tolist() == pytest.approx(np.sqrt(targets), abs=1e-4)
    assert (weight.item(), weight.data_ptr()) == (1, memory)


@pytest.mark.parametrize("length", [1, 12])
def test_regret_is_the_same_in_inference_mode(length):
    def offline():
        torch.manual_seed(0)
        return ll.regret(learner, list(map(tuple, torch.randn(length, 2, 1)))).offline

    model = ll.from_cell(nn.GRUCell(1, 3), nn.Linear(3, 1))
    learner = ll.HamiltonianLearner(model, nn.MSELoss(), torch.zeros(3))
    assert torch.inference_mode()(offline)() == offline()


def test_regret_on_a_recurrent_network_says_when_it_has_not_converged():
    torch.manual_seed(0)
    model = ll.from_cell(nn.LSTMCell(1, 3), nn.Linear(3, 1))
    learner = ll.HamiltonianLearner(model, nn.MSELoss(), (torch.zeros(3), torch.zeros(3)))
    samples = [tuple(pair) for pair in torch.randn(15, 2, 1)]
    rough, best = ll.regret(learner, samples, max_iterations=1), ll.regret(learner, samples)
    assert (rough.converged, best.converged) == (False, True)
    assert best.offline < rough.offline < rough.online == best.online


@pytest.mark.parametrize(
    ("samples", "error", "message"),
    [([], ValueError, "at least one"), ([1.0], TypeError, r"\(z, target\)")],
)
def test_regret_names_bad_samples(samples, error, message):
    with pytest.raises(error, match=message):
        ll.regret(tracker(Integrator(), None), samples)
