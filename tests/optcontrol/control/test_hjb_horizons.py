"""Discounts, and long and infinite horizons on grids, against closed forms."""

import numpy as np
import pytest
import sympy as sp

import optcontrol as oc

x, v, u, d = sp.symbols("x v u d")
FOREVER, LINE, NODES = (0, np.inf), {x: (-2, 2, 41)}, np.linspace(-2, 2, 41)
REGULATOR = oc.ControlProblem({x: u}, [u], x**2 + u**2, t_span=FOREVER)


@pytest.mark.parametrize("rate", [0, 0.01, 0.5, 20])
def test_a_discounted_regulator(rate):
    """V = px², where p² + ρp = 1."""
    value, gain = oc.solve_hjb(REGULATOR, LINE, discount=rate), (np.hypot(rate, 2) - rate) / 2
    np.testing.assert_allclose(value.on_grid(), gain * NODES**2, atol=1e-4)
    assert value.policy([0, 1e9], [1])[:, 0] == pytest.approx(-gain, abs=1e-4)


def test_a_discount_on_a_finite_span_counts_from_the_time_that_is_asked_for():
    problem = oc.ControlProblem({x: u}, [u], 3, 2, t_span=(1, 3), bounds={u: (-1, 1)})
    left = np.exp(-0.7 * np.array([2, 0.5]))
    found = oc.solve_hjb(problem, LINE, discount=0.7)([1, 2.5], [0])
    assert found == pytest.approx(3 * (1 - left) / 0.7 + 2 * left, abs=1e-5)


def test_a_small_discount_does_not_need_a_long_march():
    value = oc.solve_hjb(REGULATOR.replace(running_cost=1 + x**2 + u**2), LINE, discount=1e-3)
    assert value(0, [0]) == pytest.approx(1000, rel=1e-4)
    assert value.t[-1] < 100


def test_the_double_integrator_has_riccatis_value():
    problem = oc.ControlProblem({x: v, v: u}, [u], x**2 + v**2 + u**2, t_span=(5, np.inf))
    value = oc.solve_hjb(problem, {x: (-2, 2, 21), v: (-2, 2, 21)})
    a, b = np.moveaxis(value.grid.points, -1, 0)
    np.testing.assert_allclose(value.on_grid(7), 3**0.5 * (a**2 + b**2) + 2 * a * b, atol=1e-3)


def test_a_disturbance_that_pays_for_its_energy_gives_the_h_infinity_value():
    problem = oc.ControlProblem({x: u + d}, [u], x**2 + u**2 - 4 * d**2, t_span=FOREVER)
    value, gain = oc.solve_hjb(problem, LINE, disturbances={d: (None, None)}), 2 / 3**0.5
    np.testing.assert_allclose(value.on_grid(), gain * NODES**2, atol=1e-4)
    assert value.disturbance(0, [1]) == pytest.approx(gain / 4, abs=1e-4)
    path = oc.solve(problem.system, (0, 1), [1], params=value.feedback(), rtol=1e-5)
    assert path.y[-1] == pytest.approx(np.exp(-0.75 * gain), abs=1e-3)


def test_saving_for_ever_without_debt():
    """With interest 0.03, discount 0.05 and the cost 1/u, one best spends 0.04 of the wealth."""
    problem = oc.ControlProblem(
        {x: 0.03 * x - u}, [u], 1 / u, bounds={u: (1e-3, 1)}, t_span=FOREVER
    )
    value = oc.solve_hjb(problem, {x: (0, 10, 101)}, discount=0.05, avoid=x < 0)
    assert value(0, {x: [3, 5]}) == pytest.approx([625 / 3, 125], rel=2e-3)
    assert value.policy(0, [5]) == pytest.approx(0.2, rel=0.01)


def test_a_regulator_between_walls_settles():
    problem = oc.ControlProblem(
        {x: v, v: u}, [u], x**2 + v**2 + u**2, bounds={u: (-1, 1)}, t_span=FOREVER
    )
    grid = {x: (-1.5, 1.5, 41), v: (-2.5, 2.5, 41)}
    value = oc.solve_hjb(problem, grid, avoid=abs(x) > 1, dtype=np.float32)
    assert value(0, [[0.3, 0], [0.5, 1.2]]) == pytest.approx([0.09 * 3**0.5, np.inf], abs=1e-3)


@pytest.mark.parametrize(("size", "terminal"), [(25, False), (25, True), (31, True), (41, False)])
def test_a_valley_that_the_grid_cannot_resolve_does_not_deepen(size, terminal):
    """Holding the pendulum upright costs almost nothing, however long the span."""
    cost = 1 + sp.cos(x) + v**2 / 10 + v / 100
    costs = (0, cost) if terminal else (cost + u**2 / 10, 0)
    problem = oc.ControlProblem(
        {x: v, v: u - sp.sin(x)}, [u], *costs, bounds={u: (-0.5, 0.5)}, t_span=(0, 40)
    )
    value = oc.solve_hjb(problem, {x: (0, 2 * np.pi, size), v: (-4, 4, size)}, periodic=x)
    assert value.on_grid().min() > -0.05


@pytest.mark.parametrize(
    ("changes", "discount", "message"),
    [
        ({"running_cost": 1 + x**2 + u**2}, 0, "pays 1 in each unit of time"),
        ({"dynamics": {x: x + u}, "bounds": {u: (-1, 1)}}, 0, "does not settle"),
        ({"dynamics": {x: x + u}, "bounds": {u: (-1, 1)}}, 0.5, "does not settle"),
    ],
)
def test_an_infinite_value_is_an_error(changes, discount, message):
    with pytest.raises(oc.SolverError, match=message):
        oc.solve_hjb(REGULATOR.replace(**changes), LINE, discount=discount)


@pytest.mark.parametrize(
    ("changes", "discount", "message"),
    [({"terminal_cost": x}, 0, "needs a target"), ({}, -1, "0 or more"), ({}, np.nan, "discount")],
)
def test_bad_input_is_named(changes, discount, message):
    with pytest.raises(ValueError, match=message):
        oc.solve_hjb(REGULATOR.replace(**changes), LINE, discount=discount)


@pytest.mark.parametrize("decay", [0, 1e-4])
def test_a_slow_mode_is_not_taken_for_a_settled_value(decay):
    """It adds ∞ or 5 to a value of at most 10, but next to nothing while the fast one settles."""
    cost = 100 * x**2 + u**2 + v**2 / 1000
    problem = oc.ControlProblem({x: u, v: -decay * v}, [u], cost, t_span=FOREVER)
    with pytest.raises(oc.SolverError, match=r"growing by 0\.001"):
        oc.solve_hjb(problem, {x: (-1, 1, 21), v: (-1, 1, 21)})


def test_the_schemes_own_drift_is_not_taken_for_a_slow_mode():
    """With a set point as a state, V is the integral of 2√(1 − cos e) over the error e."""
    problem = oc.ControlProblem({x: u, v: 0}, [u], 1 - sp.cos(x - v / 3) + u**2, t_span=FOREVER)
    value = oc.solve_hjb(problem, {x: (-1, 1, 21), v: (-1, 1, 21)})
    assert value(0, [0, 1]) == pytest.approx(4 * 2**0.5 * (1 - np.cos(1 / 6)), abs=1e-4)
