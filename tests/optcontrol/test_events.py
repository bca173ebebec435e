import numpy as np
import pytest
import sympy as sp

import optcontrol as oc

t, x, v, a = sp.symbols("t x v a")
FALL = oc.ODE({x: v, v: -2})
SPRING = oc.ODE({x: v, v: -x})


@pytest.mark.parametrize("options", [{}, {"method": "rk4", "dt": 12}, {"method": "radau5"}])
def test_several_zeros_inside_one_step(options, backend):
    system = oc.ODE({x: 3 * t**2 + 12 * t - 4}, time=t)
    events = [x, oc.Event(x, direction=1), x < 0]
    solution = oc.solve(system, (-8, 4), [-120], events=events, backend=backend, **options)
    for found, expected in zip(solution.t_events, ([-6, -2, 2], [-6, 2], [-2]), strict=True):
        assert found == pytest.approx(expected, abs=1e-8)
    assert solution.y_events[0] == pytest.approx(np.zeros((3, 1)), abs=1e-9)


def test_a_graze_and_a_fast_event_function_are_found(backend):
    events = [x - (1 - 1e-5), sp.sin(20 * t) - 0.5]
    system = oc.ODE({x: v, v: -2}, time=t)
    solution = oc.solve(
        system, (0, 2.3), [0, 2], events=events, method="rk4", dt=2.3, backend=backend
    )
    assert solution.t_events[0] == pytest.approx(1 + np.sqrt(1e-5) * np.array([-1, 1]))
    assert len(solution.t_events[1]) == 15


def test_a_terminal_event_ends_each_row_in_turn(backend):
    heights = np.array([1.0, 4, 100, 2.25])
    events = [oc.Event(x, terminal=True), x + 0.001, sp.Eq(v, -1)]
    options = {"events": events, "t_eval": [0.5, 1.75, 3], "backend": backend}
    solution = oc.solve(FALL, (0, 3), {x: heights, v: 0}, **options)
    assert solution.t_final == pytest.approx([1, 2, 3, 1.5])
    assert solution.status.tolist() == [oc.Status.EVENT] * 2 + [oc.Status.FINISHED, oc.Status.EVENT]
    assert [rows.tolist() for rows in solution.event_rows] == [[0, 1, 3], [], [0, 1, 2, 3]]
    assert solution.y_final[:, 0] == pytest.approx([0, 0, 91, 0], abs=1e-12)
    assert np.isnan(solution[x]).sum(0).tolist() == [2, 1, 0, 2]
    assert solution.success


def test_a_ball_bounces_without_catching_on_its_last_event(backend):
    now, y, landings = 0.0, [1.0, 0.0], []
    for _ in range(4):
        flight = oc.solve(FALL, (now, 10), y, events=oc.Event(x, terminal=True), backend=backend)
        now, y = flight.t_final, flight.y_final * [1, -0.5]
        assert flight.t[-1] == now
        landings.append(now)
    assert landings == pytest.approx([1, 2, 2.5, 2.75])


def test_many_events_survive_pauses_of_the_kernel():
    solution = oc.solve(SPRING, (0, 5000), [[1, 0]] * 5, events=[x], rtol=1e-10)
    expected = np.pi * (np.arange(1592) + 0.5)
    assert solution.t_events[0] == pytest.approx(np.tile(expected, 5), abs=1e-5)


def test_an_event_may_bring_its_own_parameter():
    solution = oc.solve(SPRING, (0, -2), [1, 0], events=[x - a], params={a: [0.5, 0]})
    assert solution.t_events[0] == pytest.approx([-np.pi / 3, -np.pi / 2])


@pytest.mark.parametrize("system", [SPRING, lambda t, y: [y[1], -y[0]]])
def test_a_callable_event_with_scipy_attributes(system, traced_or_eager):
    def rising(t, y):
        return y[0]

    rising.direction, rising.terminal = 1.0, True
    solution = oc.solve(system, (0, 10), [1, 0], events=rising, backend=traced_or_eager)
    assert solution.t_final == pytest.approx(1.5 * np.pi)


def test_faulty_events_are_named():
    with pytest.raises(TypeError, match="event"):
        oc.solve(SPRING, (0, 1), [1, 0], events=["x"])
    with pytest.raises(ValueError, match="one number for each row"):
        oc.solve(SPRING, (0, 1), [1, 0], events=lambda t, y: y)
    with pytest.raises(ValueError, match="direction"):
        oc.Event(x, direction=2)


def test_a_sign_change_at_the_knot_of_a_signal_is_an_event(backend):
    system, options = oc.ODE({x: a}), {"backend": backend}
    held = {a: oc.Signal([0, 1, 2, 3], [-1, 1, -1, 1], "previous")}
    for span, expected in (((0, 3), [1, 2]), ((3, 0), [2, 1])):
        found = oc.solve(system, span, [0], params=held, events=[a], **options).t_events[0]
        assert found == pytest.approx(expected)
    times = np.cumsum(np.random.default_rng(0).uniform(0.1, 1, 21))
    zigzag = {a: oc.Signal(times, np.resize([1, 0, -1, 0], 21))}
    solution = oc.solve(system, times[[0, -1]], [0], params=zigzag, events=[a], **options)
    assert solution.t_events[0] == pytest.approx(times[1::2])


@pytest.mark.parametrize("frequency", [1, 2 * np.pi, 10, 30])
def test_an_oscillating_event_is_not_aliased_by_long_steps(frequency):
    options = {"events": sp.sin(a * t), "params": {a: frequency}}
    solution = oc.solve(oc.ODE({x: 1}, time=t), (0, 100.1), [0], **options)
    assert len(solution.t_events[0]) == int(100.1 * frequency / np.pi)


@pytest.mark.parametrize(
    ("options", "backend"),
    [
        ({}, "llvm"),
        ({}, "numpy"),
        ({"method": "rk4", "dt": 20}, "llvm"),
        ({"method": "rk4", "dt": 20}, "torch"),
    ],
)
def test_events_count_their_own_occurrences_in_each_row(options, backend):
    events = [oc.Event(sp.sin(x), terminal=4), oc.Event(sp.sin(a * x), terminal=3), sp.cos(x)]
    params, ends = {a: np.array([0.5, 2])}, np.array([4, 1.5]) * np.pi
    clock = oc.solve(
        oc.ODE({x: 1}), (0, 20), [0], params=params, events=events, backend=backend, **options
    )
    assert clock.t_final == pytest.approx(ends)
    assert (clock.status == oc.Status.EVENT).all()
    assert [np.bincount(rows).tolist() for rows in clock.event_rows] == [[4, 1], [2, 3], [4, 2]]


def test_a_count_goes_on_after_the_switch_to_a_stiff_method():
    system = oc.ODE({x: -1e4 * (x - sp.cos(t))}, time=t)
    event = oc.Event((t - 1e-4) * (t - 1) * (t - 2), terminal=2)
    solution = oc.solve(system, (0, 3), [1], events=event)
    assert solution.stats.methods[-1] == "radau5"
    assert solution.t_events[0] == pytest.approx([1e-4, 1])


def test_the_end_moves_with_the_occurrence_that_was_terminal():
    import torch

    rate = torch.tensor(2.0, dtype=torch.float64, requires_grad=True)
    events = [oc.Event(sp.sin(x), terminal=2), oc.Event(x - 1, terminal=2)]
    oc.solve(oc.ODE({x: a}), (0, 9), [0], params={a: rate}, events=events).t_final.backward()
    assert rate.grad.item() == pytest.approx(-2 * np.pi / 4)


@pytest.mark.parametrize(
    ("speed", "direction", "expected"),
    [(1, 0, [0, 1]), (1, 1, [0]), (1, -1, [1]), (0, -1, [0]), (0, 1, [])],
)
def test_a_zero_at_the_start_counts_on_request(speed, direction, expected, backend):
    events = [oc.Event(x, direction, at_start=True), oc.Event(x, direction)]
    asked, plain = oc.solve(FALL, (0, 2), [0, speed], events=events, backend=backend).t_events
    assert asked == pytest.approx(expected)
    assert plain == pytest.approx([time for time in expected if time])


@pytest.mark.parametrize("terminal", [-1, 2.5, "yes", np.inf])
def test_terminal_is_a_count(terminal):
    with pytest.raises(ValueError, match="terminal"):
        oc.Event(x, terminal=terminal)
