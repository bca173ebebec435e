"""Reachable and safe sets, least times and games on grids, against closed forms."""

import pickle

import numpy as np
import pytest
import sympy as sp
from matplotlib.figure import Figure

import optcontrol as oc

t, x, y, v, u, w, d, r = sp.symbols("t x y v u w d r")
FOREVER, LINE, PLANE = (0, np.inf), {x: (-2, 2, 81)}, {x: (-2, 2, 61), y: (-2, 2, 61)}
WALKER = oc.ControlProblem({x: u, y: w}, [u, w], 1, constraints=[u**2 + w**2 <= 1], t_span=FOREVER)
SETS = {"target": (x - 1.5) ** 2 + y**2 <= 0.04, "avoid": x**2 + y**2 < 0.25}


def steered(dynamics, cost=0, terminal=0, t_span=FOREVER, limits=(-1, 1)):
    return oc.ControlProblem(
        dynamics, [u], cost, terminal, t_span=t_span, bounds={u: limits}, time=t
    )


def nodes(value):
    return np.moveaxis(value.grid.points, -1, 0)


def assert_set(value, level, within):
    """Only nodes that near the true boundary may be on its wrong side."""
    wrong = value.contains(value.t_span[0], value.grid.points) != (level <= 0)
    assert 0 < (level <= 0).mean() < 1
    assert abs(level[wrong]).max(initial=0) < within


def time_to_disc(position, speed, radius):
    """Of the double integrator: the best path with one switch, to each point of the circle."""
    angles, best = np.linspace(0, 2 * np.pi, 200), np.inf
    gap, first = radius * np.cos(angles) - position[..., None], speed[..., None]
    last = radius * np.sin(angles)
    for push in (1, -1):
        with np.errstate(invalid="ignore"):
            peak = np.sqrt(push * gap + (first**2 + last**2) / 2)
        for top in (peak, -peak):
            times = np.array([top - push * first, top - push * last])
            best = np.minimum(best, np.where((times >= 0).all(0), times.sum(0), np.inf).min(-1))
    return np.where(np.hypot(position, speed) <= radius, 0, best)


def way_round(a, b):
    """To the target of SETS: two tangents and an arc, where the obstacle is in the way."""
    radius = np.hypot(a, b).clip(0.5)
    arc = abs(np.arctan2(b, a)) - np.arccos(0.5 / radius) - np.arccos(1 / 3)
    bent = np.sqrt(radius**2 - 0.25) + np.sqrt(2) + arc / 2
    length = (np.where(arc > 0, bent, np.hypot(a - 1.5, b)) - 0.2).clip(0)
    return np.where(np.hypot(a, b) < 0.5, np.inf, length)


@pytest.mark.parametrize("unit", [1, 1000])
def test_the_double_integrators_least_time_in_any_units(unit):
    grid = {x: (-2 * unit, 2 * unit, 61), v: (-2, 2, 61)}
    target = (x / unit) ** 2 + v**2 <= 0.09
    value = oc.solve_hjb(steered({x: unit * v, v: u}, 1), grid, target=target)
    position, speed = nodes(value)
    error = abs(value.on_grid() - time_to_disc(position / unit, speed, 0.3))
    assert error.mean() < 0.02
    assert error.max() < 0.07
    assert value.policy(0, [[unit, 0], [unit, -1.8]]).tolist() == [[-1], [1]]


@pytest.mark.parametrize(
    ("changes", "discount", "cost", "error"),
    [
        ({}, 0, lambda s: s, 0.008),
        ({}, 0.5, lambda s: 2 - 2 * np.exp(-s / 2), 0.003),
        ({"terminal_cost": 1}, 0, lambda s: s + 1, 0.05),
        ({"running_cost": 0.25 + u**2 + w**2}, 0, lambda s: s, 0.05),
    ],
)
def test_the_way_round_an_obstacle(changes, discount, cost, error):
    value = oc.solve_hjb(WALKER.replace(**changes), PLANE, discount=discount, **SETS)
    length, found = way_round(*nodes(value)), value.on_grid()
    free = length < np.inf
    np.testing.assert_array_equal(found < np.inf, free)
    assert abs(found[free] - cost(length[free])).mean() < error


def test_the_feedback_leaves_a_ridge_and_keeps_clear_of_the_obstacle():
    value = oc.solve_hjb(WALKER, PLANE, **SETS)
    options = {"params": value.feedback(), "method": "euler", "dt": 0.02}
    path = oc.solve(WALKER.system, (0, 1.05 * way_round(-1.5, 0)), [-1.5, 0], **options).y
    assert np.hypot(*path.T).min() > 0.5
    assert np.hypot(*(path - [1.5, 0]).T).min() < 0.2


def test_a_short_span_reaches_a_disc():
    value = oc.solve_hjb(WALKER, PLANE, target=x**2 + y**2 <= r**2, params={r: 0.3}, t_span=(0, 1))
    assert value.volume() == pytest.approx(np.pi * 1.3**2, rel=2e-3)
    assert value.volume(0.6) == pytest.approx(np.pi * 0.7**2, rel=5e-3)
    assert value([0, 0.6], [0.6, 0.8]) == pytest.approx([0.7, np.inf], abs=1e-3)
    assert value.gradient(0, [0.6, 0.8]) == pytest.approx([0.6, 0.8], abs=1e-2)


@pytest.mark.parametrize(("method", "within"), [("weno5", 0.05), ("monotone", 0.4)])
@pytest.mark.parametrize("push", [0, 0.5])
def test_the_states_that_can_brake_between_two_walls(push, method, within):
    grid, options = {x: (-2, 2, 61), v: (-3, 3, 61)}, {"disturbances": {d: (-push, push)}}
    problem = steered({x: v, v: u + d}, t_span=FOREVER if method == "weno5" else (0, 2))
    value = oc.solve_hjb(problem, grid, avoid=abs(x) >= 1, method=method, **options)
    position, speed = nodes(value)
    stop = position + speed * abs(speed) / (2 * (1 - push))
    assert_set(value, np.maximum(abs(position), abs(stop)) - 1, within)
    assert value.policy(0, [0.3, 0.8]) == -1
    assert value.disturbance(0, [0.3, 0.8]) == push


def test_a_faster_pursuer_closes_at_the_difference_of_the_speeds():
    dynamics = {x: 2 * sp.cos(u) - sp.cos(d), y: 2 * sp.sin(u) - sp.sin(d)}
    problem = oc.ControlProblem(dynamics, [u], 1, t_span=FOREVER)
    value = oc.solve_hjb(problem, PLANE, target=x**2 + y**2 <= 0.09, disturbances={d: (-4, 4)})
    np.testing.assert_allclose(value.on_grid(), (np.hypot(*nodes(value)) - 0.3).clip(0), atol=2e-3)
    assert value.disturbance(0, [1, 1]) == pytest.approx(-3 * np.pi / 4, abs=1e-2)


def test_the_disturbance_sees_the_control():
    """Under ẋ = 1/2 + ud it always gets −1/2, and would get 3/2 if it had to choose first."""
    problem = steered({x: 0.5 + sp.sign(u) * d}, t_span=(0, 1), limits=(-1, 2))
    value = oc.solve_hjb(problem, LINE, target=x >= 1, disturbances={d: (-1, 1)})
    assert_set(value, 1 - nodes(value)[0], 0.05)


def test_a_control_that_has_no_closed_form_is_searched_for():
    problem = steered({x: u**3 * d}, 1, limits=(-1, 2))
    value = oc.solve_hjb(problem, LINE, target=abs(x) <= 0.2, disturbances={d: (0.5, 1)})
    assert value(0, {x: [-1.8, 1.2]}) == pytest.approx([0.4, 2], abs=5e-3)


def test_a_car_turns_and_then_drives_straight():
    problem = steered({x: sp.cos(v), y: sp.sin(v), v: u}, 1, t_span=(0, 3))
    grid = {x: (-3, 3, 37), y: (-3, 3, 37), v: (0, 2 * np.pi, 32)}
    value = oc.solve_hjb(problem, grid, periodic=v, target=x**2 + y**2 <= 0.25, widen=False)
    turned = np.pi - 2 * np.arcsin(0.25)
    assert value(0, [[-2, 0, 0], [0, 2, 0]]) == pytest.approx([1.5, turned], abs=0.03)


@pytest.mark.parametrize("ends", [(0, 2 * np.pi), (-np.pi, np.pi)])
def test_a_target_may_straddle_the_seam_of_an_angle(ends):
    value = oc.solve_hjb(steered({x: u}, 1), {x: (*ends, 90)}, periodic=x, target=abs(x) <= 0.3)
    assert value(0, {x: [-2, 1, 6]}) == pytest.approx([1.7, 0.7, 0], abs=1e-3)


def test_a_constraint_holds_the_state_short_of_the_cheapest_place():
    problem = steered({x: u}, (x - 2) ** 2, t_span=(0, 3))
    value = oc.solve_hjb(problem, {x: (-2, 2, 321)}, avoid=x > 1)
    assert value(0, {x: [-1, 0, 1.1]}) == pytest.approx([29 / 3, 13 / 3, np.inf], abs=0.03)


def test_sets_may_depend_on_the_time():
    problem = steered({x: u}, 1, t_span=(0, 6))
    gate = oc.solve_hjb(problem, LINE, target=x >= 1.5, avoid=(abs(x) < 0.3) & (t < 3))
    times, states = [0, 0, 4, 5], {x: [-1, 1, 0, 0]}
    assert gate(times, states) == pytest.approx([4.8, 0.5, 1.5, np.inf], abs=0.03)
    at_the_end = oc.solve_hjb(
        steered({x: 1 + u / 2}, t_span=(0, 1)), LINE, target=(abs(x) <= 0.5) & (t >= 1)
    )
    assert_set(at_the_end, abs(nodes(at_the_end)[0] + 1) - 1, 0.05)


@pytest.mark.parametrize(
    "target",
    [x >= 1, sp.tanh(20 * (x - 1)) >= 0, sp.exp(5 * x) >= sp.exp(5), (x - 2) ** 8 <= 1, ~(x < 1)],
)
def test_the_spelling_of_a_set_hardly_matters(target):
    value = oc.solve_hjb(steered({x: u}, 1), {x: (-2, 2, 41)}, target=target)
    assert value(0, {x: [-1, 0.5]}) == pytest.approx([2, 0.5], abs=0.025)  # a quarter cell


def test_a_cost_that_grows_without_bound_towards_the_edge_of_the_set_settles():
    value = oc.solve_hjb(steered({x: x + u}, 1, 1), {x: (-2, 2, 160)}, target=abs(x) <= 0.1)
    assert value(0, {x: [0.7, 1.1]}) == pytest.approx([1 + np.log(3), np.inf], abs=0.025)


@pytest.mark.parametrize(("cost", "place"), [(1e7, 0), (0, 1e7)])
def test_offsets_cost_no_digits(cost, place):
    problem, grid = steered({x: u + (x - place) / 4}, 1, cost), {x: (place - 2, place + 2, 81)}
    found = oc.solve_hjb(problem, grid, target=x >= place + 1)(0, [place - 1])
    assert found - cost == pytest.approx(4 * np.log(5 / 3), abs=0.01)


def test_a_wall_between_the_nodes_is_not_crossed():
    value = oc.solve_hjb(steered({x: u}, 1), LINE, target=x >= 1, avoid=abs(x + 0.025) <= 0.01)
    assert value(0, {x: [-0.1, 0.1]}) == pytest.approx([np.inf, 0.9], abs=1e-3)


def test_the_way_round_a_wall_may_leave_the_grid():
    wall = (abs(x) <= 0.2) & (abs(y) <= 3)
    value = oc.solve_hjb(WALKER, PLANE, target=(x - 1) ** 2 + y**2 <= 0.04, avoid=wall)
    assert value(0, [-1, 0]) == pytest.approx(2 * np.hypot(0.8, 3) + 0.2, rel=0.025)


def test_sets_far_past_the_grid_count():
    value = oc.solve_hjb(steered({x: u}, 1), LINE, target=(x - 13) ** 2 <= 0.04)
    assert value(0, [1]) == pytest.approx(11.8, abs=0.02)
    carried = steered({x: 1 + u / 2})
    assert oc.solve_hjb(carried, LINE, avoid=((x - 20) ** 2 <= 1) | (x < -1)).volume() == 0
    with pytest.raises(oc.SolverError, match="too far past the grid"):
        oc.solve_hjb(carried, LINE, avoid=((x - 500) ** 2 <= 1) | (x < -1))


def test_a_set_that_keeps_off_the_edges_needs_no_margin():
    problem = steered({x: -1 + u / 2, y: 0}, t_span=(0, 2))
    value = oc.solve_hjb(problem, PLANE, avoid=x**2 + y**2 <= 0.25)
    assert value.solved_grid == value.grid
    assert 16 - value.volume() == pytest.approx(np.pi / 4 + 1, rel=0.01)


def test_an_endless_march_wears_no_set_away():
    """Neither the control nor the disturbance can take the state past 1."""
    assert_set(
        reach := oc.solve_hjb(steered({x: u - x}), LINE, target=x >= 1.2),
        1.2 - nodes(reach)[0],
        0.01,
    )
    pushed = oc.ControlProblem({x: d - x}, [], t_span=FOREVER)
    safe = oc.solve_hjb(pushed, LINE, avoid=x > 1.2, disturbances={d: (-1, 1)})
    assert_set(safe, nodes(safe)[0] - 1.2, 0.01)


def test_a_slow_drift_is_not_taken_for_rest():
    grid = dict.fromkeys((x, y), (-2, 2, 11))
    assert oc.solve_hjb(steered({x: u, y: 0.002}), grid, avoid=y > 1).volume() == 0


def test_plots_shade_the_sets_in_a_slice():
    value = pickle.loads(pickle.dumps(oc.solve_hjb(WALKER, PLANE, t_span=(0, 2), **SETS)))
    ax = value.plot_set(ax=Figure().subplots())
    assert [x.get_text() for x in ax.get_legend().get_texts()] == ["set", "target", "avoid"]
    outlines = [x.get_paths()[0].vertices for x in ax.collections if not x.filled]
    np.testing.assert_allclose(np.hypot(*outlines[2].T), 0.5, atol=0.01)
    curve = value.plot(at={y: 0}, ax=Figure().subplots()).lines[0]
    positions, times = curve.get_xdata(), curve.get_ydata()
    np.testing.assert_array_equal(times.mask, positions < 0.5)
    assert value.plot(ax=Figure().subplots()).get_title() == "$V$ at $t$ = 0"


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"target": x - 1}, TypeError, "takes a relation"),
        ({"target": sp.Eq(x, 0)}, ValueError, "inequalities"),
        ({"target": x**2 <= 0}, ValueError, "no width"),
        ({"avoid": x + u > 1}, ValueError, "sets of states"),
        ({"target": x >= r}, ValueError, r"\br\b"),
        ({"target": x >= 1, "periodic": x}, ValueError, "not periodic"),
        ({"target": x >= 1, "discount": 1}, ValueError, "no cost to discount"),
        ({"target": x >= t}, ValueError, "nothing may depend on the time"),
        ({"target": x >= 1, "disturbances": {d: (0, 1)}}, ValueError, r"\bd\b"),
        ({"target": x >= 1, "disturbances": {d: 1}}, TypeError, "lower, upper"),
    ],
)
def test_bad_input_is_named(options, error, message):
    with pytest.raises(error, match=message):
        oc.solve_hjb(steered({x: u}), LINE, **options)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_terminal_cost_is_paid_at_the_time_of_arrival(sign):
    """With the time as its cost a path hurries, and with the opposite it waits."""
    value = oc.solve_hjb(steered({x: u}, 0, sign * t, (0, 5)), LINE, target=x >= 1)
    assert value([0, 1], [-1]) == pytest.approx([2, 3] if sign > 0 else -5, abs=0.06)


def test_sets_as_numpy_functions():
    walker = oc.ControlProblem(
        lambda t, y, u: u, 2, 1, states=2, constraints=lambda t, y, u: u @ u <= 1, t_span=FOREVER
    )
    value = oc.solve_hjb(
        walker,
        {"y[0]": (-2, 2, 41), "y[1]": (-2, 2, 41)},
        target=lambda t, y, r: (np.linalg.norm(y - [1.5, 0]) <= r) | ~(y[1] < 1.8),
        avoid=lambda t, y: abs(y) <= 0.5,
        params={"r": 0.3},
    )
    found = value(0, [[0.8, 0], [-1.5, 1], [0.4, 0.4], [-0.8, 0]])
    assert found == pytest.approx([0.4, 0.8, np.inf, 1.8], abs=0.03)
    with pytest.raises(TypeError, match="must return comparisons"):
        oc.solve_hjb(steered({x: u}), LINE, target=lambda t, y: y[0] - 1)


def test_a_disturbance_has_no_value_among_the_parameters():
    with pytest.raises(ValueError, match="d is in both disturbances and params"):
        oc.solve_hjb(
            steered({x: u + d}), LINE, target=x >= 1, disturbances={d: (0, 1)}, params={"d": 0}
        )


def test_neither_the_margins_nor_the_policy_may_leave_a_table():
    speed = oc.Table([-3, 0, 3], [1, 2, 3])
    problem = steered({x: u * speed(x)}, 1)
    assert oc.solve_hjb(problem, LINE, target=x >= 1)(0, [-1]) == pytest.approx(1.0094, abs=1e-3)
    with pytest.raises(ValueError, match=r"In the margins .* outside its axis"):
        oc.solve_hjb(steered({x: u * speed(x)}, 0, -sp.exp(-4 * (x - 3.5) ** 2), (0, 2)), LINE)
    with pytest.raises(ValueError, match=r"Under the policy .* outside its axis"):
        oc.solve_hjb(steered({x: speed(5 * u) - 2}, x**2, t_span=(0, 1)), LINE)
