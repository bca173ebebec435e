"""`Action.minimize` where something jumps, or a loss hides its gradient."""

import math

import numpy as np
import pytest
import sympy as sp
import torch

import learning_laws as ll
import optcontrol as oc
from learning_laws.minimizer.jump_search import jump_times

t = sp.Symbol("t")
q, z = sp.Function("q")(t), sp.Function("z")(t)
speed = q.diff(t)
STEP, RAMP = sp.Piecewise((1, t < 1), (5, True)), sp.Piecewise((1, t < 1), (t, True))


@pytest.mark.parametrize(
    ("lagrangian", "kernel"),
    [
        (speed**2 + q**2, STEP),
        (STEP * speed**2 + q**2, 1),
        (speed**2 + speed * sp.Heaviside(t - 1), 1),
        (q.diff(t, 2) ** 2 + q**2, RAMP),
        ((2 + (t - 1) / abs(t - 1)) * speed**2 + q**2, 1),
        ((2 + sp.atan(1 / (t - 1))) * speed**2 + q**2, 1),
    ],
)
def test_a_momentum_that_jumps_in_time_is_refused(lagrangian, kernel):
    with pytest.raises(ValueError, match="momentum jumps at t = 1,"):
        ll.Action(lagrangian, [q], kernel).minimize((0, 2), 1)


def test_a_momentum_may_have_a_kink_or_jump_outside_the_span():
    kinked = ll.Action(speed**2 / 2 + speed * sp.Abs(t - 1), [q])
    assert kinked.minimize((0, 2), 0)(2) == pytest.approx(-1)
    early = ll.Action(speed**2 + q**2, [q], STEP).minimize((0, 1), 1)
    assert early(1) == pytest.approx(1 / math.cosh(1))


def test_a_signal_in_the_kinetic_energy_is_named():
    with pytest.raises(ValueError, match=r"input z\(t\) is in the kernel or the kinetic"):
        ll.Action((speed - z) ** 2, [q]).minimize((0, 1), 0, params={z: oc.Signal([0, 1], [0, 1])})


@pytest.mark.parametrize("epsilon", [0.1, 0])
def test_a_path_across_a_jump_of_the_potential_is_refused(epsilon):
    cliff = ll.decaying_action(epsilon, potential=lambda t, q: q**2 / 2 + sp.Heaviside(0.5 - q))
    with pytest.raises(oc.SolverError, match="crosses a jump"):
        cliff.minimize((0, 5), 1)


GAP = q - 0.5


@pytest.mark.parametrize(
    ("term", "cause"),
    [
        (-GAP / abs(GAP) / 100, "jump of the Lagrangian"),
        (-sp.floor(GAP), "jump of the Lagrangian"),
        (1e-5 * sp.sign(GAP), "jump of the Lagrangian"),
        (sp.Piecewise((1e4, GAP**2 < 1e-10), (0, True)), "jump of the Lagrangian"),
        (sp.Heaviside(-speed - 0.5), "jump of the Lagrangian"),
        (abs(speed + 0.5) / 10, "jump of the momentum"),
        (abs(speed) / 2, "jump of the momentum"),
        (-q - abs(q - 1), "concave kink"),
    ],
)
def test_a_switch_that_the_law_cannot_judge_is_refused_in_any_spelling(term, cause):
    with pytest.raises(oc.SolverError, match=cause):
        ll.Action((speed**2 + q**2) / 2 + term, [q]).minimize((0, 2), 1, rtol=1e-4)


@pytest.mark.parametrize(
    "term",
    [
        lambda w: -torch.sign(w - 0.5),
        lambda w: 1 if w < 0.5 else 0,
        lambda w: 1e4 * (abs(w - 0.5) < 1e-5),
    ],
)
def test_a_path_across_a_jump_of_a_torch_loss_is_refused(term):
    action = ll.Action(speed**2 / 2 + ll.V(t, q), [q])
    with pytest.raises(oc.SolverError, match=r"0\.754.* crosses a jump"):
        action.minimize((0, 2), 1, loss=lambda t, w: w**2 / 2 + term(w), breakpoints=[])


def test_a_convex_kink_may_be_crossed_or_rested_on():
    """Above zero the path has q″ = 2, and below it q″ = 1, so it crosses at t = 1."""
    action = ll.Action(speed**2 / 2 + q + sp.Max(q, 0), [q])
    assert action.minimize((0, 2), 2)([1, 2]) == pytest.approx([0, -0.5], abs=1e-6)
    assert ll.Action(speed**2 / 2 + abs(q), [q]).minimize((0, 2), 0)(2) == 0
    flow = ll.decaying_action(0, rho=0, nu=1, potential=lambda t, q: abs(q) / 5 + q**2 / 2)
    assert flow.minimize((0, 3), 1)(3) == pytest.approx(0, abs=1e-9)


def test_the_causal_limit_keeps_every_branch_of_a_potential():
    """After the step, Huber's loss closes the gap at the speed 0.3, and then exponentially."""

    def huber(t, q):
        return sp.Piecewise(((q - z) ** 2 / 2, abs(q - z) < 0.3), (0.3 * abs(q - z) - 0.045, True))

    flow = ll.decaying_action(0, rho=0, nu=1, potential=huber)
    path = flow.minimize((0, 3), 0, params={z: oc.Signal([0, 1, 3], [0, 0.6, 0.6], "previous")})
    assert path([1, 2, 3]) == pytest.approx([0, 0.3, 0.6 - 0.3 / math.e], abs=1e-7)
    size = sp.Symbol("size")
    law = ll.Action(speed**2 + sp.Piecewise((size * q**2, q < 1), (size * q, True)), [q]).law()
    with pytest.raises(ValueError, match="out of the Piecewise"):
        law.limit(size, 1)


def test_a_narrow_well_on_the_way_is_not_passed_unseen():
    """Along a stationary path, ½q̇² − V is conserved."""
    well = -sp.exp(-((GAP / 1e-3) ** 2)) / 5000
    path = ll.Action(speed**2 / 2 + q + well, [q]).minimize((0, 2), 1)
    times = np.linspace(0.26, 0.28, 301)
    potential = path(times) + sp.lambdify(q, well)(path(times))
    assert np.ptp(path(times, 1) ** 2 / 2 - potential) < 1e-7


@pytest.mark.parametrize("kind", [lambda truth: truth, bool], ids=["batched", "by points"])
def test_a_brief_pulse_of_a_torch_loss_is_found_from_its_comparisons(kind):
    def loss(t, weights):
        return -1e4 * weights * kind((t > 1.234) & (t < 1.2341))

    path = ll.Action(speed**2 / 2 + ll.V(t, q), [q]).minimize((0, 2), 0, loss=loss)
    assert path(2) == pytest.approx(1.23405)


def test_a_piecewise_potential_that_is_continuous_in_the_weights_is_minimised():
    def potential(t, q):
        return sp.Piecewise((q**2 / 2, q > 0), (q**2 / 2 - q**5 / 1e9, True)) + z

    stream = oc.Signal([0, 2, 5], [0, 1, 1], kind="previous")
    path = ll.decaying_action(0.1, potential=potential).minimize((0, 5), 1, params={z: stream})
    assert path(1) == pytest.approx(0.69795550506137, abs=1e-7)


def test_jumps_are_told_from_kinks_and_fast_waves():
    found = jump_times(lambda s: np.sin(30 * s) + abs(s - 1) + (s > 2) / 100 - (s > math.pi), 0, 5)
    assert found == pytest.approx([2, math.pi], abs=1e-12)
    samples = np.random.default_rng(0).normal(size=300)
    found = jump_times(lambda s: samples[(30 * s).astype(int)], 0, 10)
    assert found == pytest.approx(np.arange(1, 300) / 30, abs=1e-12)
    with pytest.raises(ValueError, match="jumps too often"):
        jump_times(lambda s: np.random.default_rng(0).random(len(s)), 0, 1)


def test_the_jumps_of_a_torch_loss_are_found_unasked():
    def loss(t, weights):
        return (weights - (1.0 if t > 0.7 else -1.0)).square().sum() / 2

    written = ll.Action(speed**2 / 2 + (q - sp.sign(t - 0.7)) ** 2 / 2, [q]).minimize((0, 2), 0)
    path = ll.Action(speed**2 / 2 + ll.V(t, q), [q]).minimize((0, 2), 0, loss=loss)
    assert 0.7 in path.t
    assert path([0.5, 2]) == pytest.approx(written([0.5, 2]), abs=1e-7)


def test_a_random_loss_is_refused():
    noise = np.random.default_rng(0)
    with pytest.raises(ValueError, match="random numbers"):
        ll.decaying_action().minimize((0, 1), 1, loss=lambda t, w: noise.random() * w)


def test_a_loss_without_a_gradient_is_refused():
    with pytest.raises(ValueError, match="has no gradient"):
        ll.decaying_action().minimize((0, 1), 1, loss=lambda t, w: w.detach() ** 2)


def test_a_transposed_velocity_and_a_negative_tolerance_are_refused():
    action = ll.decaying_action(0)
    with pytest.raises(ValueError, match="v0 has shape"):
        action.minimize((0, 1), torch.ones(2, 3), torch.ones(3, 2), loss=lambda t, w: w.sum())
    with pytest.raises(ValueError, match="rtol"):
        action.minimize((0, 1), 1, loss=lambda t, w: w**2, rtol=-1)
