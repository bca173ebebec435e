"""`gradient="adjoint"` through switches, events and resets, and for traced functions."""

import math

import numpy as np
import pytest
import sympy as sp
import torch

import optcontrol as oc
from optcontrol.integrate.native import checkpoints

from .routes import assert_close, assert_routes_agree, gradient, leaf, squares, took_adjoint

x, v, k, g, e, t = sp.symbols("x v k g e t")
BALL = oc.ODE({x: v, v: -g})
BOUNCE = oc.Event(x, direction=-1, reset={v: -e * v})


def test_the_time_of_the_third_bounce_and_the_speed_after_it():
    event = oc.Event(x, direction=-1, reset={v: -e * v}, terminal=3)
    y0, gravity, kept = leaf([2.0, 0]), leaf(9.8), leaf(0.8)
    options = {"params": {g: gravity, e: kept}, "events": event, "gradient": "adjoint"}
    sol = oc.solve(BALL, (0, 9), y0, **options)
    speed = (y0[1] ** 2 + 2 * gravity * y0[0]).sqrt()
    time = (y0[1] + speed * (1 + 2 * kept + 2 * kept**2)) / gravity
    pairs = [
        (sol.t_events[0][2], time),
        (sol.t_final, time),
        (sol.y_final[1], kept**3 * speed),
        (sol.y_events[0][1, 1], -kept * speed),
    ]
    for pair in pairs:
        found, exact = (
            torch.autograd.grad(z, (y0, gravity, kept), retain_graph=True) for z in pair
        )
        torch.testing.assert_close(found, exact)


def test_a_batch_of_balls_on_a_moving_floor_with_checkpoints(monkeypatch):
    monkeypatch.setattr(checkpoints, "KEPT_BYTES", 1)
    monkeypatch.setattr(checkpoints, "STRETCH_BYTES", 1)
    event = oc.Event(x - k * sp.sin(t), direction=-1, reset={v: -e * v + (1 + e) * k * sp.cos(t)})
    system, y0 = oc.ODE({x: v, v: -g}, time=t), [[1.0, 0], [2, 1], [3, -1]]
    params = {g: 9.8, e: [0.95, 0.9, 0.97], k: 0.1}

    def loss(sol):
        return squares(sol) + sol.t_events[0].sum()

    options = {"events": event, "t_eval": np.linspace(0, 5, 12), "max_step": 0.003}
    assert_routes_agree(system, (0, 5), y0, params, loss, **options)


def test_states_on_both_sides_of_resets_at_one_time():
    doses = [oc.Event.at([0, 1], reset={x: e * x}), oc.Event.at([1], reset={x: x * x})]
    overflow = oc.Event(x - 5, direction=1, reset={x: x - g})

    def loss(sol):
        weights = torch.arange(1.0, 5).double()
        at_one = sol.y[sol.t == 1, 0]
        return (
            at_one @ weights[: len(at_one)] + sol.y[:2].sum() + sum(y.sum() for y in sol.y_events)
        )

    arguments = oc.ODE({x: -k * x}), (0, 2), [1.0], {k: 0.3, e: 2.0, g: 3.0}, loss
    assert_routes_agree(*arguments, events=[*doses, overflow])


def test_dry_friction_that_slips_and_then_sticks():
    system = oc.ODE({x: v, v: -k * x - g * sp.sign(v)})
    arguments = system, (0, 20), [1.03, 0], {k: 2.0, g: 0.2}, squares
    assert_routes_agree(*arguments, t_eval=np.linspace(0, 20, 9), tolerance=1e-6)


def test_surfaces_that_are_crossed_together():
    """One surface in two spellings, between which the field is 0, and an independent one."""
    rate = sp.Piecewise((1, x < k), (0, True)) + sp.Piecewise((0, x**3 < k**3), (3, True))
    system = oc.ODE({x: rate, v: sp.Piecewise((1, v < g), (5, True))})
    weighted = lambda sol: sol.y_final @ sol.y.new_tensor([1, 10])  # noqa: E731
    found = gradient("adjoint", system, (0, 2), [0.0, 0], {k: 1.0, g: 1.0}, weighted)
    assert_close(found, np.array([3, 50, -2, -40]), 1e-8)


def test_a_switch_at_a_time_that_a_parameter_sets():
    system = oc.ODE({x: -x + sp.Heaviside(t - k)}, time=t)
    found = gradient("adjoint", system, (0, 2), [0.0], {k: 0.5}, lambda sol: sol.y_final[0])
    assert_close(found, np.array([math.exp(-2), -math.exp(-1.5)]), 1e-7)


def competition(t, y, r, a):
    return y * (r + a @ y) + np.interp(t, [0, 1, 3], [0, 0.3, 0]) * np.roll(y, 1)


def test_a_numpy_function_against_finite_differences():
    rng, n = np.random.default_rng(0), 30
    values = {"r": rng.uniform(0.5, 1, n), "a": -rng.uniform(0, 0.1, (n, n)) - np.eye(n)}
    y0, options = rng.uniform(0.5, 1, n), {"t_eval": [1, 2, 3]}
    params = {name: leaf(value) for name, value in values.items()}
    sol = oc.solve(competition, (0, 3), y0, params=params, **options)
    squares(sol).backward()
    assert took_adjoint(sol)
    direction = {name: rng.normal(size=value.shape) for name, value in values.items()}

    def loss(step):
        moved = {name: value + step * direction[name] for name, value in values.items()}
        return (oc.solve(competition, (0, 3), y0, params=moved, rtol=1e-12, **options).y ** 2).sum()

    found = sum((params[name].grad.numpy() * direction[name]).sum() for name in values)
    assert found == pytest.approx((loss(1e-6) - loss(-1e-6)) / 2e-6, rel=1e-6)
    with torch.no_grad():
        again = oc.solve(competition, (0, 3), y0, params=params, **options)
    torch.testing.assert_close(again.y, sol.y.detach())


@pytest.mark.parametrize("route", ["adjoint", "forward"])
def test_a_batch_of_a_numpy_function_with_a_python_event(route):
    def fall(t, y, gravity):
        return np.stack([y[:, 1], -gravity + 0 * y[:, 0]], 1)

    event = oc.Event(lambda t, y: y[:, 0], direction=-1, reset=lambda t, y: y * np.array([1, -0.5]))
    y0, gravity = leaf([[1.0, 0], [2, 0]]), leaf([9.8, 15.0])
    options = {"params": {"gravity": gravity}, "batch_dims": 1, "events": event, "gradient": route}
    sol = oc.solve(fall, (0, 0.8), y0, **options)
    speed = (y0[:, 1] ** 2 + 2 * gravity * y0[:, 0]).sqrt()
    time = (y0[:, 1] + speed) / gravity
    exact = time.sum() + (speed / 2 - gravity * (0.8 - time)).sum()
    found = torch.autograd.grad(sol.t_events[0].sum() + sol.y_final[:, 1].sum(), (y0, gravity))
    torch.testing.assert_close(found, torch.autograd.grad(exact, (y0, gravity)))


def test_what_cannot_be_compiled_takes_checkpoints_or_says_why():
    weight = leaf(0.5)
    sol = oc.solve(lambda t, y: -weight * y, (0, 2), leaf([1.0]), gradient="adjoint", t_eval=[2])
    sol.y_final.backward()
    assert sol.stats.backend == "torch"
    assert sol.stats.eager_reason
    assert float(weight.grad) == pytest.approx(-2 / math.e, rel=1e-6)
    calls = []
    with pytest.raises(oc.TracingError, match="only if it can be compiled"):
        oc.solve(lambda t, y, k: calls.append(t) or -k * y, (0, 2), [1.0], params={"k": weight})
