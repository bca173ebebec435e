"""Discrete and sampled regulators, against closed forms, DAREX and least squares."""

import math
import pickle

import numpy as np
import pandas as pd
import pytest
import sympy as sp
from numpy.testing import assert_allclose
from scipy import linalg, signal

import optcontrol as oc

t, x, v, u = sp.symbols("t x v u")
GOLDEN = (1 + 5**0.5) / 2


@pytest.mark.parametrize(
    ("matrices", "expected"),
    [
        ((1, 1, 1, 1), [[GOLDEN]]),
        (([[2, -1], [1, 0]], [1, 0], [[0, 0], [0, 1]], 0), np.eye(2)),
        (([[0, 1], [0, 0]], [0, 1], [[1, 2], [2, 4]], 1), [[1, 2], [2, 2 + 5**0.5]]),
        (([[0, 1e6], [0, 0]], [0, 1], 1, 1), np.diag([1, 1 + 1e12])),
    ],
)
def test_closed_forms(matrices, expected):
    assert_allclose(oc.dlqr(*matrices).riccati(), expected, rtol=1e-9, atol=1e-9)


def test_a_finite_horizon_gives_ratios_of_fibonacci_numbers():
    regulator = pickle.loads(pickle.dumps(oc.dlqr(1, 1, 1, 1, t_span=(2, 2.4), dt=0.1)))
    assert_allclose(regulator(np.linspace(2, 2.4, 5), [1]), [21 / 13, 8 / 5, 3 / 2, 1, 0])
    assert_allclose(regulator.gain(np.float32([2.1, 2.3])).ravel(), [3 / 5, 0])
    with pytest.raises(ValueError, match="between samples"):
        regulator.policy(2.05, [1])
    with pytest.raises(ValueError, match="no control at the final time"):
        regulator.gain(2.4)


def test_a_signal_that_jumps_at_the_samples_is_read_after_its_jumps():
    times, values = np.round(0.3 * np.arange(11), 1), np.arange(11) ** 2  # 3 * 0.3 < 0.9
    reference = oc.Signal(times, values, kind="previous")
    timed = oc.dlqr(1, 1, 1, 1, reference=reference, t_span=(0, 3), dt=0.3)
    counted = oc.dlqr(1, 1, 1, 1, reference=lambda k: values[k], t_span=(0, 10))
    assert_allclose(timed(times, [0]), counted(np.arange(11), [0]))


def test_terms_that_vary_with_the_step_give_the_least_of_the_summed_cost():
    rng = np.random.default_rng(0)
    a, b, drift, reference = (rng.normal(size=(5, *s)) for s in ((3, 3), (3, 2), (3,), (3,)))
    cross, start = 0.2 * rng.normal(size=(3, 2)), rng.normal(size=3)
    regulator = oc.dlqr(
        lambda k: a[k],
        lambda k: b[k],
        2,
        lambda k: 1 + k,
        N=cross,
        drift=lambda k: drift[k],
        reference=lambda k: reference[k],
        terminal=3,
        t_span=(0, 4),
    )

    def cost(controls):
        y, total = start, 0
        for k, w in enumerate(controls):
            e = y - reference[k]
            total += 2 * e @ e + (1 + k) * w @ w + 2 * e @ cross @ w
            y = a[k] @ y + b[k] @ w + drift[k]
        return total + 3 * np.sum((y - reference[4]) ** 2)

    y, best = start, []
    for k in range(4):
        best.append(regulator.policy(k, y))
        y = a[k] @ y + b[k] @ best[k] + drift[k]
    assert cost(best) == pytest.approx(regulator(0, start))
    for nudge in np.eye(8).reshape(8, 4, 2):
        assert cost(best + nudge) == pytest.approx(cost(best - nudge), rel=1e-10)


@pytest.mark.parametrize(("design", "dt"), [(oc.dlqr, None), (oc.lqr, 0.5)])
def test_a_long_horizon_reaches_the_algebraic_solution(design, dt):
    rng = np.random.default_rng(0)
    matrices = rng.normal(size=(4, 4)), rng.normal(size=(4, 2)), 2, np.diag([1, 3])
    extras = {"N": 0.2 * rng.normal(size=(4, 2)), "drift": [1, 0, 0, 2], "reference": [0, 1, 2, 3]}
    steady, long = (design(*matrices, **extras, dt=dt, t_span=(0, T)) for T in (math.inf, 100))
    y = rng.normal(size=(5, 4))
    assert_allclose(long.policy(0, y), steady.policy(7.3, y), rtol=1e-7)
    assert_allclose(np.diff(long(0, y)), np.diff(steady(0, y)), rtol=1e-6)


@pytest.mark.parametrize("dt", [1e-6, 0.1, 50])
@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
def test_a_held_integrator(dt, scale):
    """A step costs dt (y² + dt yu + (1 + dt²/3) u²), so P² = 1 + dt²/12."""
    regulator = oc.lqr(0, 1, scale, scale, dt=dt)
    assert_allclose(regulator.riccati(), scale * math.sqrt(1 + dt**2 / 12), rtol=1e-8)


@pytest.mark.parametrize(("dt", "unit"), [(5, 1), (15, 1e6), (30, 1), (30, 1e-6)])
def test_a_held_unstable_system_keeps_its_digits(dt, unit):
    """Riccati's recursion in 60 digits, which settles within a few steps."""
    growth, value = sp.exp(dt).evalf(60), 0
    for _ in range(9):  # y = (1 + u) eᵗ − u, so a step costs a (1 + u)² − 2b (1 + u) u + 2 dt u²
        a, b = (growth**2 - 1) / 2 + value * growth**2, growth - 1 + value * growth
        gain = (a - b) / (a - 2 * b + 2 * dt + value)
        value = a - (a - b) * gain
    steady = oc.lqr(1, unit, 1, unit**2, dt=dt)
    assert_allclose(steady.riccati(), float(value), rtol=1e-10)
    assert_allclose(steady.gain() * unit, float(gain), rtol=1e-10)
    assert abs(np.exp(dt) - np.expm1(dt) * unit * steady.gain()) < 0.1


def test_so_does_one_that_is_sampled_by_integration():
    options = {"dt": 20, "t_span": (0, 20), "drift": 2, "rtol": 1e-7}
    exact, varying = (oc.lqr(a, 1, 1, 1, **options) for a in (1, lambda s: 1))
    assert_allclose(varying(0, [3]), exact(0, [3]), rtol=1e-6)


@pytest.mark.parametrize("r", [1, 1e6])
def test_fast_sampling_gives_the_continuous_value_in_any_units(r):
    rng = np.random.default_rng(1)
    a, b, units = rng.normal(size=(6, 6)), rng.normal(size=(6, 2)), np.logspace(-2, 2, 6)
    held = oc.lqr((a.T * units).T / units, (b.T * units).T, np.diag(units**-2), r, dt=1e-6)
    assert_allclose(held.riccati() * np.outer(units, units), oc.lqr(a, b, 1, r).riccati(), 1e-6)


def test_scipys_systems_are_taken():
    system = signal.StateSpace(0, 1, 1, 0)
    assert_allclose(oc.lqr(system, 1, 1).riccati(), 1)
    assert_allclose(oc.lqr(system.to_discrete(1.0), 1, 1).riccati(), GOLDEN)


def test_a_fast_stable_mode_does_not_overflow():
    """It settles at once on y = u, so a step costs y²/(2a) + yu/a + (2 dt − 3/(2a)) u²."""
    a, dt = 1e6, 1.0
    step = oc.dlqr(0, 1, 1 / (2 * a), 2 * dt - 3 / (2 * a), N=1 / (2 * a))
    assert_allclose(oc.lqr(-a, a, 1, 1, dt=dt).gain(), step.gain(), rtol=1e-8)


@pytest.mark.parametrize("stiffness", [2, 2 + sp.sin(3 * t), sp.Piecewise((1, t < 0.6), (9, True))])
def test_the_value_is_the_cost_of_holding_the_policy_and_no_other_control_is_cheaper(stiffness):
    rates, running = {x: v, v: u - stiffness * x + 1}, (x - 1) ** 2 + u**2 / 10 + u * v / 10
    problem = oc.ControlProblem(rates, [u], running, v**2, t_span=(0, 1), time=t)
    regulator = oc.lqr(problem, dt=0.25)
    system = oc.ODE(rates | {sp.Symbol("cost"): running}, t)

    def cost(nudge):
        y = np.array([0.5, -1, 0])
        for s in (0, 0.25, 0.5, 0.75):
            control = regulator.policy(s, y[:2])[0] + nudge * (s == 0.5)
            y = oc.solve(system, (s, s + 0.25), y, params={u: control}, rtol=1e-11).y_final
        return y[2] + y[1] ** 2

    assert cost(0) == pytest.approx(regulator(0, pd.Series({"v": -1, "x": 0.5})), rel=1e-8)
    assert cost(1) == pytest.approx(cost(-1), rel=1e-8)


@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_sampling_by_integration_is_that_by_the_exponential(scale):
    options = {"reference": [1e3, 0], "t_span": (0, 1), "dt": 0.5}
    a = np.array([[0, 1], [-900, -1]])
    exact, varying = (oc.lqr(A, [0, 1], scale, scale, **options) for A in (a, lambda s: a))
    assert_allclose(varying.policy(0, [1, 2]), exact.policy(0, [1, 2]), rtol=1e-7)


@pytest.mark.parametrize(("dt", "reach"), [(1 / 4, 1 / 2), (1 / 3, 1 / 3 + 1 / 12)])
def test_a_kink_that_is_crossed_at_or_between_samples_adds_its_impulse(dt, reach):
    """A control that acts for a time h before the kink adds h²/dt to 1/K."""
    problem = oc.ControlProblem({x: u}, [u], u**2 / 2 + abs(x), 3 * x, t_span=(0, 1))

    def state(s):
        return 11 / 8 - 3 * s + s**2 / 2 if s < 0.5 else 9 / 8 - 2 * s - s**2 / 2

    model = oc.linearize(problem, state, lambda s: -2.5 - abs(s - 0.5))
    assert_allclose(oc.lqr(model, dt=dt).gain(), 1 / (5 / 4 + reach), rtol=1e-5)


@pytest.mark.parametrize("dt", [1e-4, 0.1, 1])
@pytest.mark.parametrize(
    ("stiffness", "force"),
    [([[-3, 0], [0, -3]], [1, 1]), ([[-10, 10], [10, -10]], [1, -1]), ([[2, 0], [0, 2]], [1, 0.5])],
)
def test_a_mode_out_of_reach_is_named_in_any_coordinates(stiffness, force, dt):
    own = np.block([[np.zeros((2, 2)), np.eye(2)], [np.array(stiffness), np.zeros((2, 2))]])
    push, rng = np.c_[[0, 0, *force]], np.random.default_rng(0)
    step = signal.StateSpace(own, push, np.eye(4), 0 * push).to_discrete(dt)
    for basis in np.eye(4), np.diag([1, 1e3, 1, 1e3]), *rng.normal(size=(10, 4, 4)):
        back = np.linalg.inv(basis)
        with pytest.raises(oc.SolverError, match="cannot be stabilised"):
            oc.lqr(basis @ own @ back, basis @ push, 1, 1, dt=dt)
        with pytest.raises(oc.SolverError, match="cannot be stabilised"):
            oc.dlqr(basis @ step.A @ back, basis @ step.B, 1, 1)


@pytest.mark.parametrize("dt", [np.pi, 2 * np.pi])
def test_an_oscillator_cannot_be_stabilised_at_its_own_period(dt):
    with pytest.raises(oc.SolverError, match="cannot be stabilised"):
        oc.lqr([[0, 1], [-1, 0]], [0, 1], 1, 1, dt=dt)


def test_modes_that_differ_slightly_or_decay_by_themselves_are_stabilised():
    for a in np.diag([1.001, 1]), np.diag([-0.999, -0.999]):
        assert abs(linalg.eigvals(a - oc.dlqr(a, [1, 1], 1, 1).gain())).max() < 1 - 1e-5


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: oc.dlqr(-1, 0, 1, 1), oc.SolverError, "eigenvalue is -1 "),
        (lambda: oc.dlqr(1, 1, 0, 1), oc.SolverError, "no stabilising"),
        (lambda: oc.dlqr([[0.6, 0.8], [-0.8, 0.6]], [0, 1], 0, 1), oc.SolverError, "no stabil"),
        (lambda: oc.dlqr(0.5, 1, -1, -1), oc.SolverError, "unbounded below"),
        (lambda: oc.dlqr(1, 1, -0.4, 1, t_span=(0, 9)), oc.SolverError, "unbounded below"),
        (lambda: oc.dlqr(1e9, 0, 1, 1, t_span=(0, 99)), oc.SolverError, "too large"),
        (lambda: oc.lqr(1, 1, 1, 1, dt=1e3), oc.SolverError, "grows past"),
        (lambda: oc.lqr(0, 1, 1, 1, dt=0.3, t_span=(0, 1)), ValueError, "whole number of steps"),
        (lambda: oc.lqr(0, 1, 1, 1, dt=1e-12, t_span=(0, 1)), ValueError, "the limit is"),
        (lambda: oc.lqr(0, 1, 1, 1, dt=0), ValueError, "dt must be positive"),
        (lambda: oc.dlqr(oc.lqr(0, 1, 1, 1).model), TypeError, "is continuous"),
    ],
)
def test_what_has_no_answer_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
