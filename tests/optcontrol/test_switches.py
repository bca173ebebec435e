"""Switches are located, motion slides along them, and gradients carry the saltation term."""

import math

import numpy as np
import pytest
import sympy as sp
import torch

import optcontrol as oc

t, x, y, z, u, v, a, b = sp.symbols("t x y z u v a b")
FIXED = {"method": "rk4", "dt": 0.13}


def leaf(value):
    return torch.tensor(value, dtype=torch.float64, requires_grad=True)


SIGNS = {
    "quotient": x / abs(x),
    "inverse quotient": abs(x) / x,
    "root": x / sp.sqrt(x**2),
    "sign": sp.sign(x),
    "Piecewise": sp.Piecewise((1, x > 0), (-1, True)),
    "Heaviside": 2 * sp.Heaviside(3 * x) - 1,
    "two steps": sp.Heaviside(x) - sp.Heaviside(-2 * x),
    "floor": 2 * sp.floor(x / 10) + 1,
    "Mod": 1 + (x - sp.Mod(x, 10)) / 5,
}


@pytest.mark.parametrize("name", SIGNS)
def test_the_gradient_across_a_jump_in_any_spelling(name):
    start, backend = leaf([-0.5]), "llvm" if name in ("quotient", "Piecewise", "Mod") else "torch"
    end = oc.solve(oc.ODE({x: 2 + SIGNS[name]}), (0, 1), start, backend=backend).y_final
    end.backward()
    assert (end.item(), start.grad.item()) == pytest.approx((1.5, 3), abs=1e-9)


@pytest.mark.parametrize(
    ("options", "backend"),
    [
        (FIXED, "llvm"),
        ({"method": "radau5"}, "llvm"),
        ({"method": "radau5"}, "torch"),
        ({"method": "rodas4"}, "torch"),
        ({"gradient": "checkpoint"}, "torch"),
    ],
    ids=str,
)
def test_the_gradient_across_a_jump_with_any_method(options, backend):
    start, sizes = leaf([[-0.5], [-0.5], [-4.0]]), leaf([1, 2e-3, 1])
    system = oc.ODE({x: 2 + a * sp.sign(x)})
    end = oc.solve(system, (0, 1), start, params={a: sizes}, backend=backend, **options).y_final
    end.sum().backward()
    assert start.grad[:, 0].tolist() == pytest.approx([3, 2.002 / 1.998, 1], abs=1e-9)
    assert sizes.grad[0].item() == pytest.approx(-1)


@pytest.mark.parametrize(
    ("options", "backend"),
    [
        ({}, "torch"),
        (FIXED, "torch"),
        ({"breakpoints": [0.5]}, "torch"),
        ({"breakpoints": [0.5]}, "llvm"),
    ],
    ids=str,
)
def test_the_gradient_by_the_time_of_a_jump(options, backend):
    when, system = leaf(0.5), oc.ODE({x: sp.Heaviside(t - a) - x}, time=t)
    oc.solve(system, (0, 1), [0], params={a: when}, backend=backend, **options).y_final.backward()
    assert when.grad.item() == pytest.approx(-math.exp(-0.5), rel=1e-5)


@pytest.mark.parametrize("backend", ["llvm", "torch"])
def test_surfaces_that_are_crossed_at_once_each_have_their_own_term(backend):
    start, system = leaf([-0.5, -0.5]), oc.ODE({x: 2 + sp.sign(x), y: 3 + 2 * sp.sign(y)})
    jacobian = torch.autograd.functional.jacobian(
        lambda s: oc.solve(system, (0, 1), s, backend=backend).y_final, start
    )
    assert jacobian.numpy() == pytest.approx(np.diag([3.0, 5]))


def test_a_second_derivative_across_a_jump_is_refused():
    start = leaf([-0.5])
    end = oc.solve(oc.ODE({x: 2 + sp.sign(x)}), (0, 1), start, backend="torch").y_final
    with pytest.raises(RuntimeError, match="first derivatives"):
        torch.autograd.grad(end, start, create_graph=True)


def test_a_dosing_schedule_in_a_function():
    def dosing(t, y):
        return (100 if t % 24 < 0.5 else 0) - 0.1 * y

    assert oc.solve(dosing, (0, 240), 0.0).y_final == pytest.approx(5.115254, rel=1e-6)
    assert oc.solve_ivp(dosing, (0, 240), [0.0]).y[0, -1] == pytest.approx(5.115254, rel=1e-2)


def test_a_box_in_a_function():
    end = oc.solve(lambda t, y: -0.01 * y + (50 < t < 51), (0, 100), 1.0).y_final
    assert end == pytest.approx(math.exp(-1) + 100 * (math.exp(-0.49) - math.exp(-0.5)))


@pytest.mark.parametrize("beside", [lambda y: 1, np.sqrt])
def test_a_step_may_land_on_a_switch_at_which_python_would_divide_by_zero(beside):
    def field(t, y):
        return [(t - 0.5) / abs(t - 0.5), 0 * beside(y[1])]

    solution = oc.solve(field, (0, 2), [0.0, 1.0], first_step=0.5, backend="llvm")
    assert solution.y_final == pytest.approx([1, 1], abs=1e-6)


BOXES = {
    "time": lambda t, x: 100 * (5 < t < 5.01),
    "state": lambda t, x: 100.0 if 5 < x < 5.01 else 0.0,
    "remainder": lambda t, x: 1.0 * (x % 10 > 9.9),
    "square": lambda t, x: np.where((x - 5) ** 2 < 0.005**2, 100, 0),
    "expanded": lambda t, x: np.where(x * x - 10 * x + 25 < 0.005**2, 100, 0),
    "table": lambda t, x: np.interp(t, [0, 5, 5.01, 5.02, 200], [0, 0, 100, 0, 0]),
    "index": lambda t, x: 100 * np.eye(1, 10100, 500)[0][int(100 * t)],
    "clip": lambda t, x: np.clip(100 - 1e4 * abs(x - 5), 0, None),
    "Gaussian": lambda t, x: np.exp(-(((x - 5) / 1e-3) ** 2)) / (1e-3 * math.pi**0.5),
}


@pytest.mark.parametrize("name", BOXES)
def test_a_narrow_region_beside_an_oscillator(name):
    box = BOXES[name]
    solution = oc.solve(lambda t, y: [1, box(t, y[0]), y[3], -y[2]], (0, 100.5), [0, 0, 1, 0])
    assert solution.stats.backend == "llvm"
    assert solution.y_final[1] == pytest.approx(1, abs=1e-6)


@pytest.mark.parametrize(
    ("rate", "backend"),
    [
        (sp.Piecewise((100, (x > 5) & (x < 5.01)), (0, True)), "llvm"),
        (sp.Piecewise((100, (x > 5) & (x < 5.01)), (0, True)), "torch"),
        (sp.Heaviside(sp.Mod(x, 10) - 9.9), "numpy"),
    ],
)
def test_a_narrow_region_in_sympy(rate, backend):
    system, options = oc.ODE({x: 1, z: rate, u: v, v: -u}), {"backend": backend, "rtol": 1e-4}
    assert oc.solve(system, (0, 100.5), [0, 0, 1, 0], **options).y_final[1] == pytest.approx(1)


def test_a_branch_that_ends_at_its_switch():
    """A tank that drains, and a Hertz contact."""
    tank = oc.solve(
        lambda t, h: -math.sqrt(h[0]) if h[0] > 0 else 0.0, (0, 3), [1.0], t_eval=[1, 3]
    )
    assert tank.y[:, 0] == pytest.approx([0.25, 0], abs=1e-8)
    contact = oc.ODE({x: v, v: 100 * sp.Max(0, -x) ** 1.5})
    assert oc.solve(contact, (0, 5), [1, -1], backend="numpy").y_final[1] == pytest.approx(
        1, abs=1e-6
    )


def test_the_jump_of_an_angle():
    turn, start = oc.ODE({x: -y, y: x, z: sp.atan2(y, x)}), leaf(0.5)
    state = torch.stack([start.cos(), start.sin(), 0 * start])
    end = oc.solve(turn, (0, 4), state, backend="torch").y_final[2]
    end.backward()
    assert end.item() == pytest.approx(10 - math.tau * (4.5 - math.pi))
    assert start.grad.item() == pytest.approx(4 - math.tau)


FRICTIONS = {
    "sign": sp.sign(v),
    "quotient": v / abs(v),
    "two steps": sp.Heaviside(v) - sp.Heaviside(-2 * v),
}


@pytest.mark.parametrize(
    ("name", "backend"), [("sign", "llvm"), ("quotient", "numpy"), ("two steps", "numpy")]
)
def test_dry_friction_comes_to_rest(name, backend):
    system = oc.ODE({x: v, v: -x - 0.3 * FRICTIONS[name]})
    solution = oc.solve(system, (0, 1000), [2, 1e-12], backend=backend)
    assert solution.y_final == pytest.approx([-0.2, 0], abs=1e-6)
    assert solution.stats.steps < 100


@pytest.mark.parametrize(
    ("options", "backend"),
    [({}, "torch"), (FIXED, "llvm"), ({"method": "radau5", "rtol": 1e-5}, "numpy")],
    ids=str,
)
def test_each_row_sticks_in_its_own_place(options, backend):
    system, start = oc.ODE({x: v, v: -x - 0.3 * sp.sign(v)}), {x: [2, 0.1, 1.4, 20], v: 0}
    ends = oc.solve(system, (0, 12), start, backend=backend, **options)[x][-1]
    assert ends == pytest.approx([-0.2, 0.1, 0.2, 17.9 * math.cos(12) + 0.3 * -1], abs=1e-3)


def test_a_relay_in_a_function_slides():
    solution = oc.solve(lambda t, y: -2 if y > 0.3 else 1, (0, 2), 0.0)
    assert solution.y_final == pytest.approx(0.3, abs=1e-12)
    assert solution.stats.steps < 30


def test_a_block_sticks_until_the_force_is_enough():
    """The force is t up to 3 and then 0, and the friction 1."""
    system = oc.ODE({v: t * sp.Heaviside(3 - t) - sp.sign(v)}, time=t)
    speeds = oc.solve(system, (0, 9), [0], t_eval=[0.9, 2, 3, 4, 9], backend="numpy").y[:, 0]
    assert speeds == pytest.approx([0, 0.5, 2, 1, 0], abs=1e-9)


def test_a_block_that_is_stuck_for_long_feels_a_slowly_growing_shake():
    shaken, slips = oc.ODE({v: t / 1000 * sp.sin(t) - sp.sign(v)}, time=t), oc.Event(abs(v) - 1e-6)
    assert 1000 < oc.solve(shaken, (0, 1100), [0], events=slips).t_events[0][0] < 1000 + math.pi


def test_sliding_along_a_circle_and_on_a_stair():
    relay = sp.sign(x**2 + y**2 - 1)
    end = oc.solve(oc.ODE({x: -y - x * relay, y: x - y * relay}), (0, 20), [3, 0]).y_final
    assert end == pytest.approx([math.cos(20), math.sin(20)], abs=1e-6)
    stair = oc.solve(oc.ODE({x: 2.5 - sp.floor(x)}), (0, 9), [-1.5], backend="numpy")
    assert stair.y_final == pytest.approx(3)


def test_coupled_surfaces_hold_together():
    """Three blocks in a stack, with the lowest pushed: they end up moving as one."""

    def stack(t, speeds):
        friction = np.array([3.0, 2.0]) * np.sign(np.diff(speeds))
        return np.array([1.5 + friction[0], friction[1] - friction[0], -friction[1]])

    solution = oc.solve(stack, (0, 10), [0.0, 1.0, -4.0])
    assert solution.y_final == pytest.approx([4, 4, 4])
    assert solution.stats.steps < 40


@pytest.mark.parametrize("backend", ["llvm", "torch"])
def test_the_gradient_through_sticking_and_breaking_free(backend):
    system, options = oc.ODE({x: v, v: -x - a * sp.sign(v)}), {"backend": backend}
    start, friction = leaf([2, 0.0]), leaf(0.3)
    oc.solve(system, (0, 12), start, params={a: friction}, **options).y_final[0].backward()
    assert (start.grad[0].item(), friction.grad.item()) == pytest.approx((-1, 6), abs=1e-5)

    pushed, when = oc.ODE({v: 3 * sp.Heaviside(t - a) + 0.5 - sp.sign(v)}, time=t), leaf(1.0)
    oc.solve(pushed, (0, 2), [0.1], params={a: when}, **options).y_final.backward()
    assert when.grad.item() == pytest.approx(-2.5)


def test_noise_about_a_surface_is_not_a_crossing():
    """Upwind differences, with a pulse in a grid that is otherwise at rest."""

    def burgers(t, w):
        left, right = w - np.roll(w, 1), np.roll(w, -1) - w
        return -w * np.where(w > 0, left, right) + 0.1 * (right - left)

    start = np.exp(-(np.linspace(-30, 30, 200) ** 2)) - 1e-18 * np.sin(np.arange(200))
    solution, eager = (oc.solve(burgers, (0, 20), start, backend=x) for x in ("llvm", "numpy"))
    assert solution.y_final == pytest.approx(eager.y_final, abs=1e-7)
    assert solution.stats.steps < 3 * eager.stats.steps


@pytest.mark.parametrize("library", [np, torch])
def test_one_surface_that_is_written_in_two_ways_has_one_share(library):
    def pair(t, y):
        return library.stack([-library.sign(y[0] - y[1]), 1 - library.sign(y[1] - y[0])])

    start = library.asarray([0, 1], dtype=library.float64)
    end = oc.solve(pair, (0, 10), start, max_steps=24).y_final  # or uniform motion takes 50 steps
    assert np.asarray(end) == pytest.approx([5.5, 5.5])


def test_two_steps_on_one_surface_have_one_share():
    heated = oc.ODE({x: -x + 30 * sp.Heaviside(20 - x), y: 1 - sp.Heaviside(x - 20)})
    assert oc.solve(heated, (0, 10), [20, 0], backend="numpy").y_final == pytest.approx(
        [20, 20 / 3]
    )


def test_a_large_state_that_moves_less_than_its_tolerance_crosses():
    sol = oc.solve_ivp(lambda t, y: [0.01, 1.0 * (y[0] > 300.05)], (0, 10), [300, 0])
    assert sol.y[1, -1] == pytest.approx(5)


@pytest.mark.parametrize("count", [1, 70])
def test_particles_bounce_off_a_thin_wall_that_is_made_of_a_maximum(count):
    def wall(t, y):
        return np.array([y[1], 1e10 * y[0] * np.maximum(0, 1e-4 - y[0] ** 2)])

    start = np.array([np.linspace(-40, -39, count), np.ones(count)])
    assert oc.solve(wall, (0, 100), start).y_final[1] == pytest.approx(-1, rel=1e-5)
