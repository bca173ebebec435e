"""Value functions on grids, against closed forms and the Hopf–Lax formula."""

import pickle

import numpy as np
import pytest
import sympy as sp
from matplotlib.figure import Figure
from scipy import optimize

import optcontrol as oc

t, x, v, u, w, k = sp.symbols("t x v u w k")
CIRCLE = 0, 2 * np.pi


def burgers(end):
    """V(0, x) is the least of cos y + (x − y)²/2T, which has a kink at 0 once T > 1."""
    return oc.ControlProblem({x: u}, [u], u**2 / 2, sp.cos(x), t_span=(0, end))


def hopf_lax(nodes, end):
    """The best y lies between x and π, and solves y − T sin y = x."""
    turn = np.arccos(min(1, 1 / end))
    near = np.pi - abs(nodes - np.pi)
    best = np.array(
        [optimize.brentq(lambda y, s=s: y - end * np.sin(y) - s, turn, 4, xtol=1e-15) for s in near]
    )
    return np.cos(best) + (near - best) ** 2 / (2 * end)


def errors(end, sizes, courant=lambda size: 0.9, **options):
    found = []
    for size in sizes:
        grid = {x: (*CIRCLE, size)}
        value = oc.solve_hjb(burgers(end), grid, periodic=[x], cfl=courant(size), **options)
        found.append(abs(value.on_grid() - hopf_lax(value.grid.axes[0].nodes, end)).max())
    return np.array(found)


def orders(found):
    return np.log2(found[:-1] / found[1:])


def test_weno5_has_fifth_order_on_a_smooth_solution():
    found = errors(0.5, [40, 80, 160], courant=lambda size: 0.3 * (40 / size) ** (2 / 3))
    assert (orders(found) > 4.5).all()
    assert found[-1] < 1e-6


def test_the_monotone_method_has_first_order():
    assert orders(errors(0.5, [100, 200, 400], method="monotone")) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(("method", "bound"), [("weno5", 5e-3), ("monotone", 2e-2)])
def test_convergence_to_the_viscosity_solution_at_a_kink(method, bound):
    found = errors(2, [100, 200, 400, 800], method=method)
    assert orders(found).mean() > 0.9
    assert found[-1] < bound


def test_a_convex_kink_opens_into_a_fan():
    """|x| − t/2 also solves the equation almost everywhere, but is not the value."""
    problem = oc.ControlProblem({x: u}, [u], u**2 / 2, abs(x), t_span=(0, 1))
    value, nodes = oc.solve_hjb(problem, {x: (-2, 2, 401)}), np.linspace(-2, 2, 401)
    exact = np.where(abs(nodes) < 1, nodes**2 / 2, abs(nodes) - 0.5)
    np.testing.assert_allclose(value.on_grid(), exact, atol=5e-3)


def test_the_monotone_method_keeps_the_order_of_terminal_costs():
    final = sp.cos(3 * x) + k * sp.Max(0, 0.1 - abs(x - 2))
    problem = oc.ControlProblem({x: u}, [u], 0, final, t_span=(0, 0.2), bounds={u: (-1, 2)})
    low, high = (
        oc.solve_hjb(problem, {x: (*CIRCLE, 100)}, periodic=x, params={k: a}, method="monotone")
        for a in (0, 5)
    )
    assert (high.on_grid() >= low.on_grid() - 1e-15).all()
    assert (high.on_grid() > low.on_grid() + 1e-3).any()


@pytest.mark.parametrize("nodes", [5, 12, 101])
@pytest.mark.parametrize("method", ["weno5", "monotone"])
def test_running_and_terminal_costs_add_on_any_grid(nodes, method):
    problem = oc.ControlProblem({x: u}, [u], 1, 2, t_span=(0, 1), bounds={u: (-1, 2)})
    value = oc.solve_hjb(problem, {x: (-1, 1, nodes)}, method=method)
    assert value([0, 0.37, 1], [0.3]) == pytest.approx([3, 2.63, 2], abs=1e-13)


@pytest.mark.parametrize("end", [1, 30])
def test_the_gradient_is_the_costate_at_every_time(end):
    problem = oc.ControlProblem({x: u}, [u], (x**2 + u**2) / 2, t_span=(0, end), initial={x: 1})
    value, times = oc.solve_hjb(problem, {x: (-2, 2, 81)}), np.linspace(0, end, 77)
    np.testing.assert_allclose(value.gradient(times, [1])[:, 0], np.tanh(end - times), atol=2e-4)


def test_a_saturated_quadratic_control():
    problem = oc.ControlProblem(
        {x: u}, [u], u**2 / 2, x**2 / 2, t_span=(0, 1), bounds={u: (-0.5, 9)}
    )
    value, y = oc.solve_hjb(problem, {x: (-2, 2, 201)}), np.linspace(-2, 2, 17)
    best = np.maximum(-y / 2, -0.5)
    np.testing.assert_allclose(value(0, {x: y}), (best**2 + (y + best) ** 2) / 2, atol=1e-4)
    np.testing.assert_allclose(value.policy(0, {x: y})[:, 0], best, atol=1e-2)


def reaching(size, **changes):
    """Go towards (0.5, 0, …) at unit speed for half a unit of time."""
    states, controls = sp.symbols(f"x:{size}"), sp.symbols(f"u:{size}")
    distance = sp.sqrt(sum((y - 0.5 * (y == states[0])) ** 2 for y in states))
    arguments = {"terminal_cost": distance, "constraints": [sum(c**2 for c in controls) <= 1]}
    dynamics = dict(zip(states, controls, strict=True))
    return oc.ControlProblem(dynamics, controls, t_span=(0, 0.5), **arguments | changes)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((81, 61), np.float32), ((21, 23, 25), np.float64), ((13, 14, 15, 16), np.float32)],
)
def test_a_ball_of_controls(shape, dtype):
    problem = reaching(len(shape))
    grid = {y: (-1.5, 2, size) for y, size in zip(problem.states, shape, strict=True)}
    value = oc.solve_hjb(problem, grid, dtype=dtype)
    offset = value.grid.points - 0.5 * np.eye(len(shape))[0]
    distance = np.linalg.norm(offset, axis=-1)
    error = abs(value.on_grid() - np.maximum(distance - 0.5, 0))
    assert value.on_grid().dtype == dtype
    assert error.max() < 1.8 / min(shape)
    assert error[distance > 1.4].max() < 0.2 / min(shape)
    far = value.grid.points[distance > 1.4][::97]
    heading = (offset / distance[..., None].clip(1))[distance > 1.4][::97]
    np.testing.assert_allclose(value.policy(0.1, far), -heading, atol=0.4 / min(shape))


def test_threads_change_nothing():
    problem = reaching(3)
    grid = dict.fromkeys(problem.states, (-9, 9, 55))
    one, three = (oc.solve_hjb(problem, grid, threads=n).on_grid() for n in (1, 3))
    np.testing.assert_array_equal(one, three)


def test_a_heading_is_a_control():
    dynamics = {x: sp.cos(u) + 0.5, v: sp.sin(u)}
    problem = oc.ControlProblem(dynamics, [u], 0, 3 * x + 4 * v, t_span=(0, 1))
    value = oc.solve_hjb(problem, {x: (-2, 2, 11), v: (-2, 2, 11)})
    assert value(0, [0.1, 0.2]) == pytest.approx(1.1 + 1.5 - 5)
    assert value.policy(0, [0, 0]) == pytest.approx(np.arctan2(-4, -3))


def test_a_quadratic_cost_within_a_ball():
    states, controls = reaching(2).states, reaching(2).controls
    costs = [sum(y**2 for y in group) / 2 for group in (controls, states)]
    problem = reaching(2, running_cost=costs[0], terminal_cost=costs[1])
    value = oc.solve_hjb(problem, dict.fromkeys(states, (-2, 2, 61)))
    assert value(0, [[0.6, 0.8], [1.2, 1.6]]) == pytest.approx([1 / 3, 0.25 + 1.125], abs=1e-4)


def test_time_varying_terms_are_followed_where_nothing_moves():
    z = sp.Function("z")(t)
    pulse = sp.Piecewise((100, (t >= 0.5) & (t < 0.51)), (0, True))
    cost = sp.cos(60 * t) + pulse + z
    problem = oc.ControlProblem({x: u}, [u], cost, t_span=(0, 1), bounds={u: (-1, 2)}, time=t)
    held = oc.Signal([0, 0.777, 1], [0, 2, 2], kind="previous")
    value = oc.solve_hjb(problem, {x: (-9, 9, 7)}, params={z: held})
    s = np.array([0, 0.4999, 0.505, 0.7771, 0.9])
    exact = (np.sin(60) - np.sin(60 * s)) / 60 + np.clip(51 - 100 * s, 0, 1)
    np.testing.assert_allclose(value(s, [0]), exact + 2 * (1 - s.clip(0.777)), atol=5e-5)


def test_names_never_reach_the_generated_code():
    state, control, gain = sp.Symbol("lambda"), sp.Symbol("x y"), sp.Symbol("c0")
    dynamics, cost = {state: control}, gain * sp.cos(state)
    problem = oc.ControlProblem(dynamics, [control], control**2 / 2, cost, t_span=(0, 0.5))
    value = oc.solve_hjb(problem, {"lambda": (*CIRCLE, 80)}, periodic="lambda", params={"c0": 1})
    assert value(0, 1 - 4 * np.pi) == pytest.approx(hopf_lax(np.ones(1), 0.5)[0], abs=1e-5)


def test_a_value_function_survives_pickling():
    value, times = oc.solve_hjb(burgers(1), {x: (1, 5, 201)}), np.linspace(0, 1, 30)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(value))(times, [2]), value(times, [2]))


def test_outside_the_grid_or_the_span_is_an_error():
    value = oc.solve_hjb(burgers(1), {x: (1, 5, 21)})
    for method in (value, value.gradient, value.policy):
        with pytest.raises(ValueError, match=r"x = 5\.01 is outside the grid"):
            method(0, [[2], [5.01]])
        with pytest.raises(ValueError, match="outside the span"):
            method(1.1, [2])
        with pytest.raises(ValueError, match="outside the grid"):
            method(0, [np.nan])


def test_the_edges_invent_no_cheap_way_out():
    """The cost levels off, so a slope carried past the edge would mislead."""
    cost = u**2 / 10 + 1 - sp.exp(-(x**2) - v**2)
    problem = oc.ControlProblem({x: v, v: u}, [u], cost, t_span=(0, 6))
    small = oc.solve_hjb(problem, dict.fromkeys((x, v), (-2, 2, 41)))
    large = oc.solve_hjb(problem, dict.fromkeys((x, v), (-4, 4, 81)), widen=False)
    points = small.grid.points
    np.testing.assert_allclose(small.on_grid(), large(0, points), atol=0.1)
    np.testing.assert_allclose(
        small.on_grid()[10:-10, 10:-10], large(0, points[10:-10, 10:-10]), atol=1e-4
    )


@pytest.mark.parametrize(
    "final",
    [
        -3 * sp.exp(-4 * (x - 3.5) ** 2) - sp.exp(-(x**2)),
        -x / 9,
        -30 * sp.exp(-((x + 14) ** 2)) - sp.exp(-(x**2)),
    ],
)
def test_a_cheaper_path_beyond_the_edge_is_found(final):
    problem = oc.ControlProblem({x: u}, [u], u**2 / 2, final, t_span=(0, 4))
    value, nodes = oc.solve_hjb(problem, {x: (-2, 2, 201)}), np.linspace(-2, 2, 201)
    ends = np.linspace(-16, 9, 25001)
    exact = (sp.lambdify(x, final)(ends) + (nodes[:, None] - ends) ** 2 / 8).min(1)
    np.testing.assert_allclose(value.on_grid(), exact, atol=3e-3)
    np.testing.assert_allclose(value(0, nodes[:, None]), exact, atol=3e-3)
    with pytest.raises(ValueError, match="outside the grid"):
        value(0, [2.1])


def test_a_far_place_that_is_not_worth_the_trip_adds_no_margin():
    final = x**2 * sp.exp(-(x**2) / 50) - 3 * sp.exp(-((x - 30) ** 2))
    problem = oc.ControlProblem({x: u}, [u], u**2 / 2, final, t_span=(0, 4))
    assert oc.solve_hjb(problem, {x: (-2, 2, 41)}).solved_grid.shape == (41,)


def test_a_cheaper_place_too_far_for_any_margin_is_refused():
    final = -sp.exp(-(x**2)) - 1e5 * sp.exp(-(((x - 150) / 9) ** 2))
    problem = oc.ControlProblem({x: u}, [u], u**2 / 2, final, t_span=(0, 4))
    with pytest.raises(oc.SolverError, match="far behind"):
        oc.solve_hjb(problem, {x: (-2, 2, 41)})


def test_a_cost_that_the_drift_leads_to_is_found():
    """Each state lands 16 further on, give or take 1, and gets as far from the peak as it can."""
    final = sp.Max(0, 4 - abs(x - 16))
    problem = oc.ControlProblem({x: 16 + u}, [u], 0, final, t_span=(0, 1), bounds={u: (-1, 1)})
    value = oc.solve_hjb(problem, {x: (-2, 2, 81)})
    assert value(0, {x: [-1.5, 1]}) == pytest.approx([1.5, 2], abs=0.01)


def test_only_the_axis_that_needs_a_margin_gets_one():
    cost = u**2 + w**2 - x**2 + v**2
    problem = oc.ControlProblem({x: u, v: w}, [u, w], cost, t_span=(0, 1))
    value = oc.solve_hjb(problem, {x: (-2, 2, 41), v: (-2, 2, 31)})
    assert value.solved_grid.shape[1] == 31
    exact = value.grid.points**2 @ [-np.tan(1), np.tanh(1)]
    np.testing.assert_allclose(value.on_grid(), exact, atol=0.02)


def test_a_value_that_is_unbounded_below_is_refused():
    problem = oc.ControlProblem({x: u}, [u], u**2 - x**2, t_span=(0, 2))
    with pytest.raises(oc.SolverError, match="unbounded below"):
        oc.solve_hjb(problem, {x: (-2, 2, 101)})


def test_the_problem_need_not_be_defined_past_the_grid():
    problem = oc.ControlProblem({x: x * u}, [u], u**2 + sp.log(x) ** 2, t_span=(0, 2))
    value = oc.solve_hjb(problem, {x: (0.2, 4, 201)})
    assert value(0, [np.e]) == pytest.approx(np.tanh(2), abs=1e-4)


def test_paths_that_leave_the_grid_are_known():
    value = oc.solve_hjb(burgers(1), {x: (-2, 4, 121)}, widen=False)
    assert value.stays_inside(0, {x: [-1.5, 1, 3.9]}).tolist() == [False, True, True]
    unbounded = oc.ControlProblem({x: u}, [u], u**2 - x**2, t_span=(0, 2), initial={x: 1})
    with pytest.raises(oc.SolverError, match="leaves the grid"):
        oc.solve_hjb(unbounded, {x: (-5, 5, 101)}, widen=False)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"final": {x: 0}}, "final conditions"),
        ({"t_span": (0, oc.Free(1, 2))}, "free final time"),
        ({"bounds": {x: (0, None)}}, "constraint on the state"),
        ({"constraints": [x <= 1]}, "constraint on the state"),
        ({"running_cost": 1}, "no closed form"),
        ({"running_cost": x * u**2}, "not convex"),
        ({"dynamics": {x: u**2 + u}}, "needs finite bounds"),
        ({"dynamics": dict.fromkeys(sp.symbols("y:5"), u)}, "at most four"),
    ],
)
def test_what_cannot_be_represented_is_refused(changes, message):
    arguments = {"dynamics": {x: u}, "controls": [u], "running_cost": u**2, "t_span": (0, 1)}
    with pytest.raises(ValueError, match=message):
        oc.solve_hjb(oc.ControlProblem(**arguments | changes), {x: (-1, 1, 11)})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"grid": {}}, "needs .lower, upper, nodes. for x"),
        ({"grid": {x: (1, -1, 11)}}, "increase"),
        ({"grid": {x: (-1, 1, 3)}}, "5 or more"),
        ({"grid": {x: (-1, 1, 0.1)}}, "whole number"),
        ({"grid": {x: (-1, 1, 10**13)}}, "GB of memory"),
        ({"grid": {x: (0, 5, 11)}, "periodic": [x]}, "not periodic"),
        ({"method": "weno"}, "Did you mean 'weno5'"),
        ({"cfl": 2}, "cfl"),
    ],
)
def test_bad_input_is_named(changes, message):
    with pytest.raises(ValueError, match=message):
        oc.solve_hjb(burgers(1), **{"grid": {x: (-1, 1, 11)}} | changes)


@pytest.mark.parametrize(
    ("costs", "end", "message"),
    [
        ((1, sp.log(x)), 1, "terminal cost is not finite at x = -1"),
        ((1 / x, 0), 1, "running cost is not finite at x = 0"),
        ((1, 0), 1e9, "max_steps"),
    ],
)
def test_failure_is_immediate(costs, end, message):
    problem = oc.ControlProblem({x: u}, [u], *costs, t_span=(0, end), bounds={u: (-1, 2)})
    with pytest.raises(oc.SolverError, match=message):
        oc.solve_hjb(problem, {x: (-1, 1, 11)})


def test_plots_show_the_value_its_gradient_and_the_policy():
    value = oc.solve_hjb(burgers(0.5), {x: (*CIRCLE, 40)}, periodic=[x])
    height, slope, control = (
        value.plot(quantity, ax=Figure().subplots()).lines[0].get_ydata()
        for quantity in (None, x, u)
    )
    np.testing.assert_allclose(height[:-1], value.on_grid(), atol=1e-12)
    np.testing.assert_allclose(control, -slope)
    solid = oc.solve_hjb(reaching(3), dict.fromkeys(reaching(3).states, (-2, 2, 9)))
    ax = solid.plot("u2", at={"x0": 1}, ax=Figure().subplots())
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("$x_{1}$", "$x_{2}$")
