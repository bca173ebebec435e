"""Events that change the state, against closed forms."""

import math
from itertools import product

import numpy as np
import pytest
import sympy as sp
import torch

import optcontrol as oc

t, x, y, u, v, n, a, e = sp.symbols("t x y u v n a e")
FALL = oc.ODE({x: v, v: -2}, time=t)
BOUNCE = oc.Event(x, direction=-1, reset={v: -e * v})


def leaf(value):
    return torch.tensor(value, dtype=torch.float64, requires_grad=True)


def landings(height, restitution, count):
    flights = 2 * restitution ** np.arange(1, count)
    return math.sqrt(height) * np.cumsum([1, *flights])


@pytest.mark.parametrize(
    ("options", "backend"),
    [
        ({}, "llvm"),
        ({}, "torch"),
        ({"method": "rk4", "dt": 0.7}, "numpy"),
        ({"method": "radau5"}, "llvm"),
        ({"method": "radau5"}, "numpy"),
        ({"method": "verlet", "dt": 0.3}, "torch"),
    ],
    ids=str,
)
def test_each_row_bounces_on_its_own(options, backend):
    system = oc.Hamiltonian(v**2 / 2 + 2 * x, [x], [v])
    params, start = {e: [0.9, 0.8]}, {x: [1, 4], v: 0}
    sol = oc.solve(system, (0, 9), start, params=params, events=BOUNCE, backend=backend, **options)
    expected = [*landings(1, 0.9, 6), *landings(4, 0.8, 3)]
    assert sol.t_events[0] == pytest.approx(expected)
    assert sol.event_rows[0].tolist() == [0] * 6 + [1] * 3
    assert (sol.y_events[0][:, 1] < 0).all()


def fall(t, y):
    return [y[1], -2]


def rebound(t, y):
    y[1] *= -0.9
    return y


@pytest.mark.parametrize(
    ("system", "direction", "traced_or_eager"),
    [(FALL, 0, "auto"), (fall, -1, "auto"), *product([FALL, fall], [0, -1], ["numpy"])],
)
def test_a_reset_in_python(system, direction, traced_or_eager):
    event = oc.Event(lambda t, y: y[0], direction, reset=rebound)
    sol = oc.solve(system, (0, 9), [1, 0], events=event, backend=traced_or_eager)
    assert sol.stats.backend == traced_or_eager.replace("auto", "llvm")
    assert sol.t_events[0] == pytest.approx(landings(1, 0.9, 6))


def test_a_reset_with_a_side_effect_is_called_once_each_time():
    calls = []

    def reset(t, y):
        calls.append(t)
        return y * [1, -0.9]

    sol = oc.solve(FALL, (0, 9), [1, 0], events=oc.Event(x, reset=reset))
    assert calls == pytest.approx(sol.t_events[0])


def test_outputs_show_both_sides_of_a_reset():
    options = {"params": {e: 0.5}, "events": BOUNCE}
    sol = oc.solve(FALL, (0, 1.5), [1, 0], dense=True, **options)
    assert sol[v][np.isclose(sol.t, 1, atol=1e-12, rtol=0)] == pytest.approx([-2, 1])
    expected = np.array([[0.75, -1], [0.25, 0]])
    assert sol([0.5, 1.5]) == pytest.approx(expected)
    assert oc.solve(FALL, (0, 1.5), [1, 0], t_eval=[0.5, 1.5], **options).y == pytest.approx(
        expected
    )


@pytest.mark.parametrize("floor", [0, 1, -300])
@pytest.mark.parametrize("direction", [0, -1])
def test_bounces_that_pile_up_end_on_the_floor(floor, direction):
    event, shares = oc.Event(x - a, direction, reset={v: -e * v}), np.array([0.9, 0.5, 0.05, 0])
    options = {"events": event, "params": {a: floor, e: shares}}
    sol = oc.solve(FALL, (0, 100), [floor + 1, 0], on_failure="status", **options)
    assert (sol.status == oc.Status.ZENO).all()
    assert sol.t_final == pytest.approx((1 + shares) / (1 - shares), abs=1e-3)
    assert (sol.y_final[:, 0] >= floor).all()
    with pytest.raises(oc.SolverError, match="pile up"):
        oc.solve(FALL, (0, 100), [floor + 1, 0], **options)


def test_a_ball_that_starts_on_the_floor():
    sol = oc.solve(
        FALL, (0, 1), {x: 0, v: [-4, 4, 0]}, params={e: 1}, events=BOUNCE, on_failure="status"
    )
    assert sol.y_final[:, 0] == pytest.approx([3, 3, 0])
    assert sol.status.tolist() == [oc.Status.FINISHED] * 2 + [oc.Status.ZENO]


def test_a_ball_stays_in_a_round_bowl():
    normal = x * u + y * v
    wall = oc.Event(1 - x**2 - y**2, reset={u: u - 1.7 * normal * x, v: v - 1.7 * normal * y})
    system = oc.ODE({x: u, y: v, u: 0, v: -1})
    sol = oc.solve(system, (0, 100), [0.3, 0, 0.5, 0], events=wall, on_failure="status")
    assert sol.status is oc.Status.ZENO
    assert sol[x**2 + y**2].max() <= 1 + 1e-12


@pytest.mark.parametrize(
    ("direction", "backend"), [(0, "llvm"), (0, "numpy"), (1, "numpy"), (1, "torch")]
)
def test_a_counter_lets_the_motion_go_on(direction, backend):
    system, event = oc.ODE({x: v, v: -x, n: 0}), oc.Event(x, direction, reset={n: n + 1})
    sol = oc.solve(system, (0, 30), [1, 0, 0], events=event, backend=backend, rtol=1e-6)
    assert sol.y_final == pytest.approx([math.cos(30), -math.sin(30), 10 - 5 * direction], abs=1e-4)


def test_a_neuron_fires_a_given_number_of_times():
    spike = oc.Event(v > 1, terminal=50, reset={v: 0})
    sol = oc.solve(oc.ODE({v: a - v}), (0, 1e6), [0], params={a: [1.5, 3]}, events=spike)
    assert sol.t_final == pytest.approx(50 * np.log([3, 1.5]))
    assert (sol.status == oc.Status.EVENT).all()
    assert sol.y_final == pytest.approx(0)


def test_a_thermostat_with_hysteresis():
    events = [oc.Event(x > 22, reset={u: 0}), oc.Event(x < 18, reset={u: 1})]
    off, on = oc.solve(oc.ODE({x: 30 * u - x, u: 0}), (0, 3), [18, 1], events=events).t_events
    heating, cooling = math.log(12 / 8), math.log(22 / 18)
    assert off == pytest.approx(heating + (heating + cooling) * np.arange(5))
    assert on == pytest.approx((heating + cooling) * np.arange(1, 5))


def test_resets_at_the_same_time_all_happen():
    events = [oc.Event(x > 1, reset={x: 0}), oc.Event(2 * y > 2, reset={y: 0})]
    sol = oc.solve(oc.ODE({x: 1, y: 1}), (0, 3.5), [0, 0], events=events)
    assert sol.y_final == pytest.approx([0.5, 0.5])
    assert np.array(sol.t_events) == pytest.approx(np.array([[1, 2, 3]] * 2))


def test_a_reset_changes_the_branch_of_the_field():
    system, event = oc.ODE({x: 1 + sp.Heaviside(x - 1)}), oc.Event(x > 2, reset={x: 0})
    assert oc.solve(system, (0, 4), [0], events=event).t_events[0] == pytest.approx([1.5, 3])


@pytest.mark.parametrize(
    ("options", "backend"),
    [({}, "llvm"), ({}, "torch"), ({"method": "rk4", "dt": 0.7}, "numpy")],
    ids=str,
)
def test_doses_at_given_times(options, backend):
    dose, times = oc.Event.at([48, 0, 24, 72, 99], reset={x: x + a}), np.array([0, 12, 24, 72])
    options = {
        "events": dose,
        "params": {a: [100, 50]},
        "t_eval": times,
        "backend": backend,
        **options,
    }
    sol = oc.solve(oc.ODE({x: -0.1 * x}), (0, 72), [0], **options)
    elapsed = times[:, None] - [0, 24, 48]
    assert sol[x] == pytest.approx(
        np.outer((np.exp(-0.1 * elapsed) * (elapsed > 0)).sum(1), [100, 50]), rel=1e-5
    )
    assert sol.t_events[0].tolist() == [0, 24, 48] * 2


def test_each_row_has_its_own_doses_and_a_function_takes_them(traced_or_eager):
    dose = oc.Event.at([[0, 1], [0.5, np.inf]], reset=lambda t, y: y + 1 + t)
    sol = oc.solve(
        lambda t, y: -y,
        (0, 2),
        np.zeros((2, 1)),
        batch_dims=1,
        events=dose,
        backend=traced_or_eager,
    )
    assert sol.y_final[:, 0] == pytest.approx([math.exp(-2) + 2 / math.e, 1.5 * math.exp(-1.5)])


def test_dense_output_at_a_dose_is_that_of_t_eval():
    options = {"events": oc.Event.at([0, 1], reset=lambda t, y: y + 1), "dense": True}
    sol = oc.solve(lambda t, y: 0 * y, (0, 2), 0.0, t_eval=[0, 0.5, 1, 2], **options)
    assert sol.y.tolist() == sol(sol.t).tolist() == list(map(sol, sol.t)) == [0, 1, 1, 2]


def height_after_two_bounces(height, restitution, end):
    speed = 2 * restitution**2 * height**0.5
    flight = end - height**0.5 * (1 + 2 * restitution)
    return speed * flight - flight**2


@pytest.mark.parametrize("route", ["llvm", "torch", "fixed", "checkpoint", "function"])
def test_the_gradient_through_bounces(route):
    given = height, restitution = leaf(1.0), leaf(0.8)
    system, options = FALL, {"events": BOUNCE, "params": {e: restitution}}
    if route == "function":
        event = oc.Event(
            lambda t, y: y[0], reset=lambda t, y: torch.stack([y[0], -restitution * y[1]])
        )
        system, options = lambda t, y: torch.stack([y[1], 0 * y[0] - 2]), {"events": event}
    options |= {"backend": "torch"} if route in ("torch", "checkpoint") else {}
    options |= {"fixed": {"method": "rk4", "dt": 0.3}, "checkpoint": {"gradient": route}}.get(
        route, {}
    )
    sol = oc.solve(system, (0, 3), torch.stack([height, 0 * height]), **options)
    second = height**0.5 * (1 + 2 * restitution)
    for found, exact in (
        (sol.y_final[0], height_after_two_bounces(*given, 3)),
        (sol.t_events[0][1], second),
    ):
        slopes = (
            torch.stack(torch.autograd.grad(z, given, retain_graph=True)) for z in (found, exact)
        )
        assert torch.allclose(*slopes, atol=1e-8)


@pytest.mark.parametrize("backend", ["llvm", "torch"])
def test_the_gradient_by_a_dose_its_time_and_at_a_terminal_reset(backend):
    amount, when = leaf(2.0), leaf(0.5)
    events = [oc.Event.at([0], reset={x: x + a}), oc.Event(t - e, 1, reset={x: x + t})]
    options = {"events": events, "params": {a: amount, e: when}, "backend": backend}
    oc.solve(oc.ODE({x: -x}, time=t), (0, 1), [0], **options).y_final.backward()
    assert (amount.grad.item(), when.grad.item()) == pytest.approx(
        (1 / math.e, 1.5 * math.exp(-0.5))
    )

    height, last = leaf(1.0), oc.Event(x, terminal=2, reset={v: -v / 2})
    oc.solve(FALL, (0, 9), {x: height, v: 0}, events=last, backend=backend).y_final[1].backward()
    assert height.grad.item() == pytest.approx(0.25)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: oc.Event(x, reset=3), TypeError, "A reset is a dict"),
        (lambda: oc.Event(x, reset={e: 1}), ValueError, "e"),
        (lambda: oc.Event(x, reset={v: e * v}), ValueError, "parameter e has no value"),
        (lambda: oc.Event(x, reset=lambda t, y: None), TypeError, "reset's result is None"),
        (lambda: oc.Event(x, reset=lambda t, y: y[:1]), ValueError, "reset's result has shape"),
        (lambda: oc.Event.at([1, 1]), ValueError, "twice"),
        (lambda: oc.Event.at([np.nan]), ValueError, "NaN"),
        (lambda: oc.Event.at([a]), ValueError, "plain numbers"),
        (lambda: oc.Event.at(leaf([1.0])), ValueError, "plain numbers"),
        (lambda: oc.Event.at(np.ones((3, 1))), ValueError, "batch"),
    ],
)
def test_a_faulty_reset_is_named(make, error, message):
    with pytest.raises(error, match=message):
        oc.solve(FALL, (0, 2), [1, 0], events=make())


def test_a_dose_that_crosses_a_threshold_sets_its_event_off():
    kick = oc.Event.at([1.0], reset={v: v + 2})
    sol = oc.solve(oc.ODE({v: -v}), (0, 5), [0], events=[oc.Event(v > 1, reset={v: 0}), kick])
    assert (list(sol.t_events[0]), sol.y_final[0]) == ([1], 0)

    start = leaf(0.5)
    sol = oc.solve(
        oc.ODE({v: 0}), (0, 5), start[None], events=[oc.Event(v > 1, terminal=True), kick]
    )
    (sol.t_final + sol.y_final[0]).backward()
    assert (sol.t_final.item(), start.grad.item()) == (1, 1)


def test_resets_that_set_each_other_off_for_ever_end_the_row():
    events = [oc.Event(x > 1, reset={x: -2}), oc.Event(x < -1, reset={x: 2})]
    sol = oc.solve(oc.ODE({x: 1}), (0, 5), [0], events=events, on_failure="status")
    assert (sol.status, sol.t_final) == (oc.Status.ZENO, pytest.approx(1))


@pytest.mark.parametrize(
    ("condition", "direction", "end", "count"),
    [(sp.sin(2 * sp.pi * t), 1, 20.5, 21), (sp.Mod(t, 24) - 12, -1, 250, 10)],
)
def test_a_periodic_reset_does_not_pile_up(condition, direction, end, count):
    tick = oc.Event(condition, direction=direction, reset={n: n + 1})
    assert oc.solve(oc.ODE({n: 0}, time=t), (0, end), [0], events=tick).y_final == count


@pytest.mark.parametrize(
    ("condition", "by_time", "by_area"),
    [(x - sp.Piecewise((5, t < 1), (0.5, True)), 0, 2.5), (sp.floor(x) - 0.5, -1, -1.5)],
)
def test_a_condition_that_jumps_across_zero_moves_with_its_switch(condition, by_time, by_area):
    rate, event = leaf(1.0), oc.Event(condition, direction=1, reset={x: -5})
    sol = oc.solve(oc.ODE({x: a, y: x}, time=t), (0, 3), [0, 0], params={a: rate}, events=event)
    slopes = [
        torch.autograd.grad(value, rate, retain_graph=True)[0].item()
        for value in (sol.t_events[0][0] + 0 * rate, sol.y_final[1])
    ]
    assert slopes == pytest.approx([by_time, by_area])


def test_an_event_that_a_reset_sets_off_moves_with_it():
    rate = leaf([1.0, 2.0])
    events = [oc.Event(y > 5, terminal=True), oc.Event(x > 1, reset={y: y + 10})]
    sol = oc.solve(oc.ODE({x: a, y: 1}), (0, 3), [0, 0], params={a: rate}, events=events)
    for value in (sol.t_final, sol.y_final[:, 1]):
        (slope,) = torch.autograd.grad(value.sum(), rate, retain_graph=True)
        assert slope.tolist() == pytest.approx([-1, -0.25])
