"""One problem, solved by Pontryagin's equations, by optimisation, on a grid and by Riccati."""

import numpy as np
import pytest
import sympy as sp

import optcontrol as oc

t, x, v, u = sp.symbols("t x v u")


def test_every_route_agrees_with_riccati():
    problem = oc.ControlProblem(
        {x: v, v: u - x / 2 + 0.3},
        [u],
        running_cost=((x - sp.sin(t)) ** 2 + v**2 + u**2 + x * u) / 2,
        terminal_cost=x**2 + v / 4,
        initial={x: 1, v: -0.5},
        t_span=(0, 1.5),
        time=t,
    )
    regulator, times, start = oc.lqr(problem), np.linspace(0, 1.5, 7), [1, -0.5]

    best = oc.optimize(problem)
    path = best.state(times)
    assert best.cost == pytest.approx(regulator(0, start), rel=1e-6)
    np.testing.assert_allclose(best.costate(times), regulator.gradient(times, path), atol=1e-5)
    np.testing.assert_allclose(best.control(times), regulator.policy(times, path), atol=1e-5)

    pontryagin = problem.pontryagin()
    extremal = oc.solve_bvp(
        pontryagin.system, (0, 1.5), pontryagin.initial_conditions, pontryagin.transversality
    )(times)
    np.testing.assert_allclose(
        extremal[:, 2:], regulator.gradient(times, extremal[:, :2]), atol=1e-8
    )

    value = oc.solve_hjb(problem, {x: (-2, 2, 31), v: (-2, 2, 31)})
    np.testing.assert_allclose(value.on_grid(), regulator(0, value.grid.points), atol=1e-3)
    np.testing.assert_allclose(value.policy(times, path), regulator.policy(times, path), atol=1e-4)


@pytest.fixture(scope="module")
def pendulum():
    problem = oc.ControlProblem(
        {x: v, v: u - sp.sin(x)},
        [u],
        running_cost=1 - sp.cos(x) + (v**2 + u**2) / 2,
        terminal_cost=v**2 / 2,
        initial={x: 1.5, v: 0.5},
        t_span=(0, 2),
    )
    value = oc.solve_hjb(problem, {x: (-np.pi, np.pi, 80), v: (-3, 3, 81)}, periodic=[x])
    return problem, oc.optimize(problem), value


def test_the_costate_is_the_gradient_of_the_value(pendulum):
    _, best, value = pendulum
    times = np.linspace(0, 2, 21)
    assert value(0, [1.5, 0.5]) == pytest.approx(best.cost, rel=2e-5)
    np.testing.assert_allclose(
        value.gradient(times, best.state(times)), best.costate(times), atol=1e-3
    )


def test_the_policy_closes_the_loop_on_the_optimal_path(pendulum):
    problem, best, value = pendulum
    path = oc.solve(problem.system, (0, 2), [1.5, 0.5], params=value.feedback(), rtol=1e-5)
    np.testing.assert_allclose(path.y, best.state(path.t), atol=5e-4)


def test_linearizing_about_the_optimum_gives_the_curvature_of_the_value(pendulum):
    problem, best, value = pendulum
    model = oc.linearize(problem, best.state, best.control, costate=best.costate)
    nudges, start = 0.05 * np.eye(2), np.array([1.5, 0.5])
    curvature = (value.gradient(0, start + nudges) - value.gradient(0, start - nudges)) / 0.1
    np.testing.assert_allclose(2 * oc.lqr(model, rtol=1e-6).riccati(), curvature, atol=1e-2)


def test_every_route_meets_a_brief_pulse_that_a_signal_sets_off():
    """The costate is 0.3 before the pulse and 0 after it, and the cost is −∫ p²/4."""
    t, x, u = sp.symbols("t x u")
    z = sp.Function("z")(t)
    cost = u**2 + x * sp.Piecewise((300, (z > 0.5) & (z < 0.501)), (0, True))
    problem = oc.ControlProblem({x: u}, [u], cost, t_span=(0, 1), initial=[0], time=t)
    params = {z: oc.Signal([0, 1], [0, 1])}
    costs = [
        oc.lqr(oc.linearize(problem, params=params))(0, [0]),
        oc.optimize(problem, params=params).cost,
        oc.solve_hjb(problem, {x: (-2, 2, 41)}, params=params)(0, [0]),
    ]
    assert costs == pytest.approx([-0.09 / 4 * (0.5 + 0.001 / 3)] * 3, rel=1e-5)


def test_every_route_meets_a_narrow_smooth_pulse():
    """A pulse of area 1 that weighs x² at the time τ makes the value x²/(1 + τ) before it."""
    t, x, v, u = sp.symbols("t x v u")
    when, width = 0.4337, 1e-5
    pulse = sp.exp(-(((t - when) / width) ** 2)) / (width * np.sqrt(np.pi))
    problem = oc.ControlProblem({x: u}, [u], u**2 + pulse * x**2, t_span=(0, 1), time=t)
    extremal = oc.solve_bvp(oc.ODE({x: v, v: pulse * x}, time=t), (0, 1), {x: 1}, {v: 0})
    values = [oc.lqr(problem)(0, [1]), oc.solve_hjb(problem, {x: (-2, 2, 41)})(0, [1])]
    assert [*values, -extremal[v][0]] == pytest.approx([1 / (1 + when)] * 3, rel=1e-3)


def test_a_narrow_push_that_throws_shooting_off_is_still_solved():
    t, x, u = sp.symbols("t x u")
    push = sp.exp(-(((t - 0.4337) / 1e-4) ** 2)) / (1e-4 * np.sqrt(np.pi))
    problem = oc.ControlProblem({x: u + push}, [u], u**2, x**2, t_span=(0, 1), initial=[0], time=t)
    assert oc.optimize(problem).cost == pytest.approx(0.5, rel=1e-6)
