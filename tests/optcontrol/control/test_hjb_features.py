"""`solve_hjb` where a term jumps or is narrow, or the cheapest place is far past the grid."""

import numpy as np
import pytest
import sympy as sp

import optcontrol as oc

t, x, v, u, w, z = sp.symbols("t x v u w z")
step, GRID = sp.Heaviside, {x: (-2, 2, 41)}
NODES, BETWEEN = np.linspace(-2, 2, 41), np.linspace(-1.97, 1.97, 99)


def steered(cost=0, terminal=0, rate=u, end=2):
    bounds = {u: (-1, 1)}
    return oc.ControlProblem({x: rate}, [u], cost, terminal, t_span=(0, end), bounds=bounds, time=t)


def pushed(terminal=0, cost=0):
    return oc.ControlProblem({x: u}, [u], u**2 / 2 + cost, terminal, t_span=(0, 4))


def plane(cost, terminal=0):
    ball = [u**2 + w**2 <= 1]
    return oc.ControlProblem({x: u, v: w}, [u, w], cost, terminal, t_span=(0, 1), constraints=ball)


@pytest.mark.parametrize(
    "cost",
    [
        sp.Piecewise((1, abs(x) > 0.1), (0, True)),
        step(x - 0.1) + step(-x - 0.1),
        (1 + sp.sign(x**2 - 0.01)) / 2,
        (1 + (abs(x) - 0.1) / abs(abs(x) - 0.1)) / 2,
        sp.Min(1, sp.floor(10 * abs(x))),
        (1 + sp.tanh(1e4 * (x**2 - 0.01))) / 2,
    ],
)
def test_the_time_to_reach_a_small_zone(cost):
    value = oc.solve_hjb(steered(cost), GRID)
    np.testing.assert_allclose(value.on_grid(), (abs(NODES) - 0.1).clip(0), atol=0.07)
    assert value(0, {x: BETWEEN}).min() > -0.01


@pytest.mark.parametrize("nodes", [41, 42])
def test_a_zone_that_the_grid_just_resolves_is_not_undershot(nodes):
    value = oc.solve_hjb(steered(step(abs(x) - 0.25)), {x: (-2, 2, nodes)})
    assert value.solved_grid.shape == (nodes,)
    np.testing.assert_allclose(value(0, {x: BETWEEN}), (abs(BETWEEN) - 0.25).clip(0), atol=0.06)


def test_a_jump_of_the_terminal_cost():
    value = oc.solve_hjb(steered(0, step(abs(x) - 0.25), end=1), {x: (-2, 2, 81)})
    found, clear = value(0, {x: BETWEEN}), abs(abs(BETWEEN) - 1.25) > 0.5
    np.testing.assert_allclose(found[clear], abs(BETWEEN[clear]) > 1.25, atol=5e-3)
    assert value(1, {x: BETWEEN}).min() >= 0


def test_a_jump_of_the_dynamics_that_a_node_lies_on():
    """The top speed is 1 to the left of zero, and 3 to the right."""
    value = oc.solve_hjb(steered(0, -x, u * (2 + x / abs(x)), end=1), {x: (-2, 2, 161)})
    assert value(0, {x: [-1.5, -0.5, 1]}) == pytest.approx([0.5, -1.5, -4], abs=0.06)


AT = x - 0.333
PULSES = [
    25 * (step(AT) - step(AT - 0.02)),
    25 * sp.Max(0, 1 - abs(AT) / 0.02),
    sp.exp(-((AT / 0.01) ** 2)) / 0.02 / sp.sqrt(sp.pi),
    0.003 / (AT**2 + 0.006**2) / sp.pi,
]


@pytest.mark.parametrize("pulse", PULSES)
def test_a_barrier_narrower_than_a_cell_is_paid_for(pulse):
    """Each has the area ½."""
    assert oc.solve_hjb(steered(pulse, -x), GRID)(0, [0]) == pytest.approx(-1.5, abs=0.04)


def test_a_narrow_barrier_in_the_dynamics_takes_its_time():
    value = oc.solve_hjb(steered(0, -x, u / (1 + PULSES[0])), GRID, widen=False)
    assert value(0, [0]) == pytest.approx(-1.5, abs=0.04)


def test_a_narrow_well_on_a_slope():
    cost = sp.Piecewise((x**2 / 4 - 1, abs(x - 1.53) < 0.02), (x**2 / 4, True))
    assert oc.solve_hjb(steered(cost), GRID)(0, [1.51]) == pytest.approx(-0.86, abs=0.01)


def test_a_narrow_zone_that_a_signal_moves():
    problem, ramp = steered(step(abs(x - z) - 0.07), end=1), oc.Signal([0, 1], [0, 0.5])
    value = oc.solve_hjb(problem, GRID, params={z: ramp}, widen=False)
    assert value(0, [1]) == pytest.approx(0.93 / 1.5, abs=0.01)


def test_only_the_axis_across_a_wall_gets_more_nodes():
    problem = plane(5 * step(0.05 - abs(AT)) * (1 + v**2), -x)
    value = oc.solve_hjb(problem, {x: (-2, 2, 41), v: (-2, 2, 21)}, widen=False)
    assert value.solved_grid.shape[1] == 21
    assert value(0, [0, 0]) == pytest.approx(-0.5, abs=0.06)


def test_a_disc_between_the_nodes():
    problem = plane(step((x - 0.1) ** 2 + (v - 0.1) ** 2 - 0.12**2))
    value = oc.solve_hjb(problem, dict.fromkeys((x, v), (-1, 1, 11)))
    assert value(0, [0.7, -0.7]) == pytest.approx(0.88, abs=0.03)


@pytest.mark.parametrize("cost", [1e6 * step(1e-6 - abs(AT)), 1 / AT**2])
def test_what_no_grid_resolves_is_named(cost):
    with pytest.raises(ValueError, match=r"a pole near x = 0\.33"):
        oc.solve_hjb(steered(cost, -x), GRID)


def test_a_pole_past_the_edge_is_not_solved_through():
    problem = oc.ControlProblem({x: u}, [u], u**2 + 1 / x + x, t_span=(0, 1))
    with pytest.raises(ValueError, match="widen=False"):
        oc.solve_hjb(problem, {x: (0.2, 3, 41)})
    assert oc.solve_hjb(problem, {x: (0.2, 3, 41)}, widen=False)(0, [1]) == pytest.approx(2, 1e-4)


NEAR = -sp.exp(-(x**2))


@pytest.mark.parametrize(
    ("problem", "expected"),
    [
        (pushed(NEAR - 30 * sp.exp(-(((x - 9.1) / 0.05) ** 2))), 8.1**2 / 8 - 30),
        (pushed(NEAR - 30 * step(-x - 9)), 10**2 / 8 - 30),
        (pushed(NEAR - 30 * step(0.5 - abs(x - 9))), 7.5**2 / 8 - 30),
        (pushed(cost=-30 * step(x - 12)), 11 * 60**0.5 - 120),
        (pushed((x * (x - 12)) ** 2 / 100 - 3 * x), -20.88),
        (steered(0, NEAR - 3 * step(0.5 - abs(x - 9)), end=10), -3),
        (steered(0, 2 * NEAR.subs(x, x + 1.5) - step(0.05 - abs(x - 2.25)), end=1.5), -1),
    ],
)
def test_a_cheaper_place_past_the_edge_in_any_spelling(problem, expected):
    assert oc.solve_hjb(problem, {x: (-2, 2, 81)})(0, [1]) == pytest.approx(expected, rel=0.025)


@pytest.mark.parametrize("far", [-1e6 * sp.exp(-((x - 1000) ** 2)), -1e8 * step(x - 1e4)])
def test_a_cheaper_place_that_no_margin_holds_is_refused_unless_it_is_out_of_reach(far):
    with pytest.raises(oc.SolverError, match="far behind"):
        oc.solve_hjb(pushed(NEAR + far), GRID)
    value = oc.solve_hjb(steered(0, x**2 * -NEAR + far, end=1), GRID)
    assert value(0, [0]) == pytest.approx(0, abs=5e-3)


def test_a_value_that_is_flat_is_not_blamed_on_the_edges():
    value = oc.solve_hjb(steered(0, step(abs(x) - 0.5), u - x, end=3), GRID)
    np.testing.assert_allclose(value.on_grid(), 0, atol=1e-3)


def test_a_far_place_that_a_double_integrator_cannot_afford():
    problem = oc.ControlProblem(
        {x: v, v: u}, [u], u**2 / 2, -3 * sp.exp(-((x - 600) ** 2)), t_span=(0, 2)
    )
    assert oc.solve_hjb(problem, dict.fromkeys((x, v), (-2, 2, 21)))(0, [0, 0]) == 0
