"""Regulators, against closed forms and the CAREX examples of Abels and Benner."""

import math

import numpy as np
import pytest
import sympy as sp

import optcontrol as oc

t, x, v, u, k = sp.symbols("t x v u k")
ROOT, WIDE = math.sqrt(1 + 1e-12), math.sqrt(2_000_001)


@pytest.mark.parametrize(
    ("a", "b", "q", "expected"),
    [
        ([[0, 1], [0, 0]], [0, 1], [[1, 0], [0, 2]], [[2, 1], [1, 2]]),
        (
            [[4, 3], [-4.5, -3.5]],
            [1, -1],
            [[9, 6], [6, 4]],
            (1 + math.sqrt(2)) * np.array([[9, 6], [6, 4]]),
        ),
        (
            [[1, 0], [0, -2]],
            [1e-6, 0],
            [[1, 1], [1, 1]],
            [
                [1e12 * (1 + ROOT), 1 / (2 + ROOT)],
                [1 / (2 + ROOT), (1 - 1e-12 / (2 + ROOT) ** 2) / 4],
            ],
        ),
        ([[0, 1e6], [0, 0]], [0, 1], 1, [[WIDE / 1e6, 1], [1, WIDE]]),
    ],
)
def test_carex(a, b, q, expected):
    np.testing.assert_allclose(oc.lqr(a, b, q, 1).riccati(), expected, rtol=1e-9)


@pytest.mark.parametrize("scale", [1, 1e-12, 1e12])
@pytest.mark.parametrize("end", [1, 30])
def test_a_finite_horizon(end, scale):
    regulator, times = oc.lqr(0, 1, scale, scale, t_span=(0, end)), np.linspace(0, end, 50)
    np.testing.assert_allclose(regulator.gain(times)[:, 0, 0], np.tanh(end - times), atol=1e-9)
    assert regulator(0, 2) == pytest.approx(4 * scale * np.tanh(end), rel=1e-9, abs=0)


def test_a_long_horizon_reaches_the_algebraic_solution():
    rng = np.random.default_rng(0)
    matrices = rng.normal(size=(4, 4)), rng.normal(size=(4, 2)), 2, np.diag([1, 3])
    extras = {"N": 0.2 * rng.normal(size=(4, 2)), "drift": [1, 0, 0, 2], "reference": [0, 1, 2, 3]}
    steady, long = oc.lqr(*matrices, **extras), oc.lqr(*matrices, **extras, t_span=(0, 60))
    y = rng.normal(size=(5, 4))
    np.testing.assert_allclose(long.policy(0, y), steady.policy(7, y), rtol=1e-7)
    np.testing.assert_allclose(np.diff(long(0, y)), np.diff(steady(0, y)), rtol=1e-6)


def test_a_transient_too_brief_for_the_clock():
    regulator = oc.lqr(0, 1, 1, 1e-10, terminal=1e6, t_span=(0, 100))
    assert regulator.gain() == pytest.approx(1e5)


def test_a_reference_that_jumps():
    """Before a unit step at time 1, the feedforward is e^(t − 1), given a long horizon."""
    step = oc.Signal([0, 1, 30], [0, 1, 1], kind="previous")
    regulator = oc.lqr(0, 1, 1, 1, reference=step, t_span=(0, 30))
    assert regulator.policy([0, 0.5, 2], [0])[:, 0] == pytest.approx(np.exp([-1, -0.5, 0]))


def test_a_set_point_costs_nothing_once_reached():
    assert oc.lqr(0, 1, 1, 1, reference=3)(0, [[3], [5]]) == pytest.approx([0, 4])


@pytest.mark.parametrize("ramp", [lambda s: s, oc.Signal([0, 0.4, 2], [0, 0.4, 2])])
def test_tracking_a_ramp(ramp):
    """The error e = y − t has ë = e, with e(0) = 0 and ė(T) = −1."""
    regulator = oc.lqr(0, 1, 1, 1, reference=ramp, t_span=(0, 2))
    path = oc.solve(regulator.policy, (0, 2), [0.0])
    np.testing.assert_allclose(path.y[:, 0], path.t - np.sinh(path.t) / np.cosh(2), atol=1e-7)
    assert regulator(0, 0) == pytest.approx(2 - np.tanh(2))


def test_a_problem_with_a_time_varying_gain():
    """With only a terminal cost, 1/P grows backward at the rate B²."""
    problem = oc.ControlProblem({x: t * u}, [u], u**2, (x - 1) ** 2, t_span=(0, 2), time=t)
    assert oc.lqr(problem)(1, {x: 3}) == pytest.approx(4 / (1 + 7 / 3))


def test_linearizing_a_pendulum_about_the_top():
    problem = oc.ControlProblem(
        {x: v, v: u - k * sp.sin(x)},
        [u],
        2 + 2 * sp.cos(x) + v**2 + u**2,
        t_span=(0, 1),
        bounds={u: (-1, 1)},
    )
    model = oc.linearize(problem, {x: np.pi}, params={k: 3})
    np.testing.assert_allclose(model.at(0).A, [[0, 1], [3, 0]])
    np.testing.assert_allclose(model.at(0).Q, np.eye(2))
    first = 3 + np.sqrt(10)
    policy = oc.lqr(model, t_span=(0, math.inf)).policy(0, [np.pi + 1, 1])
    assert policy == pytest.approx(-first - np.sqrt(1 + 2 * first))
    with pytest.raises(ValueError, match="bound"):
        oc.linearize(problem, control=1, params={k: 3}).at(0)
    with pytest.raises(ValueError, match="linearize"):
        oc.lqr(problem)


@pytest.mark.parametrize(
    ("rate", "running", "final"),
    [(u, abs(x), 0), (u, sp.Max(x, 0) ** 2, 0), (u + abs(x), x**2, 0), (u, x**2, abs(x))],
)
def test_a_kink_at_the_point_is_refused(rate, running, final):
    problem = oc.ControlProblem({x: rate}, [u], u**2 + running, final, t_span=(0, 1))
    for state in (0, lambda s: 0):
        with pytest.raises(ValueError, match="on a kink"):
            oc.lqr(oc.linearize(problem, state))
    assert np.isfinite(oc.lqr(oc.linearize(problem, 1e-3)).riccati())


def test_a_fractional_power_is_expanded_at_zero_only_if_it_has_a_curvature():
    def weight(term):
        problem = oc.ControlProblem({x: u}, [u], u**2 + x**2 + term, t_span=(0, 1))
        return oc.linearize(problem).at(0).Q

    assert weight(abs(x) ** 2.5) == weight(x ** sp.Rational(5, 2)) == 1
    for term in (sp.sqrt(x), x**1.5):
        with pytest.raises(ValueError, match="no finite derivatives"):
            weight(term)


def test_a_switch_that_is_smooth_enough_or_only_crossed_is_no_kink():
    drag = oc.ControlProblem({x: u - x * abs(x)}, [u], u**2 + x**2 + abs(x) ** 3, t_span=(0, 1))
    assert oc.lqr(oc.linearize(drag)).riccati() == pytest.approx(np.tanh(1))
    assert np.isfinite(oc.lqr(oc.linearize(drag, lambda s: s, costate=1)).riccati())


def test_a_cost_that_is_unbounded_below_raises_at_the_conjugate_point():
    with pytest.raises(oc.SolverError, match="unbounded below") as caught:
        oc.lqr(0, 1, -1, 1, t_span=(0, 2))
    assert caught.value.t == pytest.approx(2 - np.pi / 2, abs=1e-6)


@pytest.mark.parametrize("matrices", [(1, 0, 1, 1), (0, 1, 0, 1), (0, 1, -1, 1)])
def test_no_stabilising_solution(matrices):
    with pytest.raises(oc.SolverError, match="stabilising"):
        oc.lqr(*matrices)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"R": 0}, "positive definite"),
        ({"B": np.ones((3, 1))}, "B has shape"),
        ({"Q": np.ones(2)}, "Q has shape"),
        ({"A": [[np.nan, 0], [0, 0]]}, "A is not finite"),
        ({"terminal": 1}, "finite t_span"),
        ({"reference": lambda s: [s, 0]}, "finite t_span"),
    ],
)
def test_bad_input_is_named(changes, message):
    with pytest.raises(ValueError, match=message):
        oc.lqr(**{"A": [[0, 1], [0, 0]], "B": [0, 1], "Q": 1, "R": 1} | changes)


UNSTABILISABLE = {
    "twin oscillators": ([[-3, 0], [0, -3]], [1, 1]),
    "a force between masses": ([[-10, 10], [10, -10]], [1, -1]),
    "twin inverted pendulums": ([[2, 0], [0, 2]], [1, 0.5]),
}


@pytest.mark.parametrize("name", UNSTABILISABLE)
def test_a_mode_out_of_reach_is_named_in_any_coordinates(name):
    stiffness, force = UNSTABILISABLE[name]
    a = np.block([[np.zeros((2, 2)), np.eye(2)], [np.array(stiffness), np.zeros((2, 2))]])
    rng = np.random.default_rng(0)
    for basis in np.eye(4), np.diag([1, 1e3, 1, 1e3]), *rng.normal(size=(10, 4, 4)):
        with pytest.raises(oc.SolverError, match="cannot be stabilised"):
            oc.lqr(basis @ a @ np.linalg.inv(basis), basis @ [0, 0, *force], np.eye(4), 1)


def test_modes_that_differ_slightly_or_decay_by_themselves_are_stabilised():
    for stiffness, damping in (3.001, 0), (3, 1e-3):
        a = np.array(
            [[0, 0, 1, 0], [0, 0, 0, 1], [-3, 0, -damping, 0], [0, -stiffness, 0, -damping]]
        )
        b = np.array([[0], [0], [1], [1]])
        assert np.linalg.eigvals(a - b @ oc.lqr(a, b, np.eye(4), 1).gain()).real.max() < -1e-5
