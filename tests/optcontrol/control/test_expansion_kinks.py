"""`linearize` about a path that meets a kink: the impulse in the curvature, or a refusal."""

import pickle

import numpy as np
import pytest
import sympy as sp
from numpy.testing import assert_allclose

import optcontrol as oc

t, x, v, u, w, z = sp.symbols("t x v u w z")


def line(cost, terminal=0, rate=u):
    return oc.ControlProblem({x: rate}, [u], u**2 / 2 + cost, terminal, t_span=(0, 1), time=t)


def plane(cost):
    return oc.ControlProblem({x: u, v: w}, [u, w], (u**2 + w**2) / 2 + cost, t_span=(0, 1), time=t)


def curvature(problem, *path, t_span=None, **given):
    return 2 * oc.lqr(oc.linearize(problem, *path, **given), t_span=t_span, rtol=1e-8).riccati()


def falling(s):
    return 1 - 2 * s


def assert_one_unit_impulse(model, t_span=(0, 1), level=0):
    """A jump of 2 in the slope, crossed at the speed 2, adds (x − level)²/2."""
    (impulse,) = model.impulses(*t_span)
    assert impulse.t == pytest.approx(0.5)
    assert_allclose(2 * impulse.cost, np.outer([1, -level], [1, -level]), atol=1e-6)


def test_a_closed_form():
    """For ℓ = u²/2 + |x| and g = 3x, a path that crosses at τ has p(0) = 2 + 2τ.

    It starts from x = 2τ + 3τ²/2, so the value's curvature there is 2/(2 + 3τ).
    """
    problem = line(abs(x), 3 * x)
    best = oc.optimize(problem, initial=[11 / 8])
    model = oc.linearize(problem, best.state, best.control, costate=best.costate)
    regulator = pickle.loads(pickle.dumps(oc.lqr(pickle.loads(pickle.dumps(model)))))
    times = np.array([[0, 0.25], [0.49, 0.51]])
    expected = np.where(times < 0.5, 2 / (2.5 + 2 * (0.5 - times)), 0)
    assert_allclose(regulator.gain(times)[..., 0, 0], expected, atol=1e-5)
    assert regulator(0, [11 / 8]) == pytest.approx(best.cost, rel=1e-6)
    assert regulator.policy(0, [11 / 8]) == pytest.approx(-3, rel=1e-6)


def test_the_gain_is_the_slope_of_the_optimal_control():
    """A spring and a drag have kinks, and so has the cost, on a curved surface that moves."""
    force = -x - 2 * sp.Max(x, 0) - abs(v) / 4
    running = (u**2 + x**2 / 4) / 2 + sp.Min(x + v**2 / 4, sp.sin(t) / 5) / 5
    problem = oc.ControlProblem({x: v, v: u + force}, [u], running, v**2, t_span=(0, 3), time=t)
    start, h = np.array([1, 0.3]), 2e-3
    best = oc.optimize(problem, initial=start, rtol=1e-9)
    model = oc.linearize(problem, best.state, best.control, costate=best.costate)
    regulator = oc.lqr(model, rtol=1e-6)
    near = [
        oc.optimize(problem, initial=start + step, guess=best, rtol=1e-9)
        for step in h * np.vstack([np.eye(2), -np.eye(2)])
    ]
    slopes = np.array([[*y.costate(0), *y.control(0)] for y in near])
    slopes = (slopes[:2] - slopes[2:]) / (2 * h)
    assert_allclose(2 * regulator.riccati(), slopes[:, :2], atol=1e-4)
    assert_allclose(-regulator.gain()[0], slopes[:, 2], atol=1e-4)


def test_the_limit_of_a_rounded_kink_about_a_path_that_is_no_trajectory():
    def regulator(kink):
        problem = line(x**2 + kink, x**2, u + t * kink)
        return oc.lqr(oc.linearize(problem, lambda s: np.cos(7 * s), costate=0.5), rtol=1e-7)

    level = x + x**2 / 4 - t / 3
    sharp, rounded = regulator(abs(level)), regulator(sp.sqrt(level**2 + 1e-8))
    assert_allclose(sharp([0, 0.5], [[-1], [2]]), rounded([0, 0.5], [[-1], [2]]), rtol=1e-3)


@pytest.mark.parametrize(
    "cost",
    [
        abs(x),
        sp.sqrt(4 * x**2) / 2,
        sp.Piecewise((x, x**3 > 0), (-x, True)),
        x * sp.Heaviside(x) - sp.Min(3 * x, 0) / 3,
        abs(sp.Mod(x + 1.5, 3) - 1.5),
        sp.Max(x, -x, -5) + abs(u + 7),
    ],
)
def test_ways_to_write_a_kink(cost):
    assert_one_unit_impulse(oc.linearize(line(cost), falling, -2))


@pytest.mark.parametrize("scale", [1e-9, 1e9])
def test_units_do_not_matter(scale):
    found = curvature(line(scale * abs(x)), lambda s: scale * falling(s), -2 * scale)
    assert found == pytest.approx(1 / 1.5, rel=1e-6)


def test_signals_as_the_path_and_as_the_surface():
    ramp = oc.Signal([0, 0.5, 0.8, 1], [1, 0, -0.6, -1])
    assert_one_unit_impulse(oc.linearize(line(abs(x)), ramp))
    assert_one_unit_impulse(oc.linearize(line(abs(x - z - 3)), 3, params={z: ramp}), level=3)


def test_a_jump_at_a_time_that_the_problem_sets_has_no_impulse():
    step = oc.Signal([0, 0.3, 1], [1, -1, -1], kind="previous")
    assert not oc.linearize(line(abs(x - z)), 0, params={z: step}).impulses(0, 1)
    assert not oc.linearize(line(abs(u) - 2 * z * u), 0, step, params={z: step}).impulses(0, 1)
    assert not oc.linearize(line(sp.Max(x, 0) ** 2), step).impulses(0, 1)


def test_part_of_the_span():
    problem = line(abs(x))
    assert curvature(problem, falling, t_span=(0.25, 0.6)) == pytest.approx(1 / 1.25, rel=1e-6)
    for t_span in ((0, 0.4), (0.5, 1), (0.6, 1)):
        assert not oc.linearize(problem, falling).impulses(*t_span)


def test_kinks_that_are_crossed_at_once_add_up():
    found = curvature(plane(abs(x) + 2 * abs(v)), lambda s: [falling(s)] * 2)
    assert_allclose(found, np.diag([1 / 1.5, 1]), atol=1e-6)


@pytest.mark.parametrize(
    ("problem", "path", "cause"),
    [
        (line(sp.Heaviside(x)), [falling], "a jump of a cost or a rate, in Heaviside"),
        (line(0, rate=u + sp.floor(x / 3)), [falling], r"a rate, in floor\(x/3\)"),
        (line(abs(x)), [lambda s: (s - 0.43) ** 2], "grazes"),
        (line(abs(x)), [lambda s: (s - 0.43) ** 3], "grazes"),
        (line(abs(x)), [lambda s: max(0.5 - s, 1e-9 * np.sin(1e9 * s))], "rests"),
        (line(abs(x)), [oc.Signal([0, 0.4, 1], [1, 0, -1])], "turns"),
        (line(abs(x)), [lambda s: 1 - s], "ends on a kink of the running cost"),
        (line(abs(x)), [oc.Signal([0, 0.4, 1], [1, -1, -1], "previous")], "state that jumps"),
        (line(-abs(u)), [0, lambda s: np.sign(s - 0.43)], "control that jumps"),
        (line(abs(u + x)), [0, falling], "involves a control"),
        (line(abs(x) * (1 + sp.Heaviside(t - 0.5))), [falling], "just as the kink changes"),
        (plane(sp.Max(x, v, 0)), [lambda s: [falling(s), 2 * falling(s)]], "corner"),
        (plane(sp.sqrt(x**2 + v**2)), [lambda s: [falling(s), 0]], "corner"),
        (plane(sp.atan2(x, v)), [lambda s: [falling(s), -1]], "a jump"),
    ],
)
def test_what_has_no_expansion_is_refused(problem, path, cause):
    with pytest.raises(ValueError, match=cause):
        curvature(problem, *path)


@pytest.mark.parametrize(
    ("problem", "cause"),
    [
        (line(20 * abs(x)), "rests"),
        (line(3 * abs(u) + x**2 / 2), "involves a control"),
        (line(0, 9 * abs(x)), "on a kink"),
    ],
)
def test_an_optimum_that_settles_on_a_kink_is_refused(problem, cause):
    best = oc.optimize(problem, initial=[1])
    with pytest.raises(ValueError, match=cause):
        curvature(problem, best.state, best.control, costate=best.costate)


@pytest.mark.parametrize(
    ("limit", "path"),
    [
        ({"bounds": {x: (0, None)}}, lambda s: (s - 0.43) ** 2 + 1e-9),
        ({"constraints": abs(x - 2) <= 2}, lambda s: (s - 0.43) ** 2 - 1e-9),
        ({"final_constraints": x >= 0}, lambda s: 1 - s + 1e-9),
    ],
)
def test_a_path_that_only_touches_a_limit_is_refused(limit, path):
    problem = oc.ControlProblem({x: u}, [u], u**2, t_span=(0, 1), **limit)
    with pytest.raises(ValueError, match="on or past a bound"):
        curvature(problem, path)
    assert not oc.linearize(problem, lambda s: path(s) + 1e-4).impulses(0, 1)


def test_a_jump_between_minima_of_the_hamiltonian_is_refused():
    wells = line((u**2 - 1) ** 2 + 4 * u * (t - 0.43))
    with pytest.raises(ValueError, match=r"0\.43 the control jumps"):
        curvature(wells, 0, lambda s: np.sign(0.43 - s), costate=0)


def test_a_full_turn_of_an_angle_is_no_jump():
    turning = oc.ControlProblem({x: sp.cos(u)}, [u], t_span=(0, 1))
    model = oc.linearize(turning, 0, lambda s: np.angle(-np.exp(1j * (s - 0.43))), costate=1)
    assert not model.impulses(0, 1)
