"""Kernels far beyond the range of a float, and kernels that oscillate faster than the steps."""

import mpmath
import numpy as np
import pytest
import sympy as sp
import torch
from scipy.integrate import odeint

import learning_laws as ll
import optcontrol as oc
from learning_laws.laws.exponentials import without_overflow

t = sp.Symbol("t")
q = sp.Function("q")(t)
speed, acceleration = q.diff(t), q.diff(t, 2)
SECOND = speed**2 / 2 - ll.V(t, q)
FOURTH = (acceleration + speed / 2) ** 2 / 2 + ll.V(t, q)
TWO_RATES = sp.exp(t) + sp.exp(2 * t)


def bowl(t, q):
    return q**2 / 2


def descend(law, steps, dtype=torch.float64, **options):
    weight = torch.ones(1, dtype=dtype)
    optimizer = ll.LawOptimizer([weight], law, **options)
    for _ in range(steps):
        weight.grad = weight / 20
        optimizer.step()
    return weight.item()


@pytest.mark.parametrize(
    "kernel",
    [
        TWO_RATES,
        2**t + 3**t,
        1 + sp.cosh(t),
        sp.exp(3 * t) - sp.exp(2 * t) + sp.exp(t),
        sp.sqrt(1 + sp.exp(t)) * (t**2 + sp.exp(-t / 3)),
        1 + sp.exp(t + 800) + sp.exp(2 * t),
        sp.exp(-(t**2)) + sp.exp(-((t - 1) ** 2)) + sp.exp(-((t - 2) ** 2)),
        sp.log(2 + sp.exp(t)),
        sp.exp(t + sp.sin(t)) + sp.exp(t - 700),
        sp.Piecewise((1 + sp.exp(t), t < 0), (2 * sp.exp(t / 2), True)),
    ],
)
def test_a_ratio_and_its_slope_keep_their_values_at_any_time(kernel):
    ratio = kernel.diff(t, 2) / kernel
    finite = without_overflow(ratio, t)
    for rewritten, written in [(finite, ratio), (finite.diff(t), ratio.diff(t))]:
        in_floats, exact = sp.lambdify(t, rewritten, "math"), sp.lambdify(t, written, "mpmath")
        for time in (-1e4, -2.0, 0.0, 0.7, 800.0, 1e4):
            with mpmath.workdps(40):
                expected = float(exact(mpmath.mpf(time)))
            assert in_floats(time) == pytest.approx(expected, rel=1e-10, abs=1e-12)


@pytest.mark.parametrize(
    ("order", "kernel", "time", "rate"),
    [(2, TWO_RATES, 1e6, 2), (2, 1 + sp.cosh(t), -2000, -1), (3, TWO_RATES, 2000, 2)],
)
def test_a_law_of_any_order_ends_as_that_of_its_largest_exponential(order, kernel, time, rate):
    lagrangian, start = (q.diff(t, order) ** 2 + q**2) / 2, np.ones(2 * order)
    late, plain = (ll.Action(lagrangian, [q], h).law().to_ode() for h in (kernel, sp.exp(rate * t)))
    expected = oc.solve(plain, (0, 1), start, backend="numpy").y_final
    found = oc.solve(late, (time, time + 1), start, backend="auto" if time == 1e6 else "numpy")
    np.testing.assert_allclose(found.y_final, expected, atol=1e-5)


@pytest.mark.parametrize("route", ["sympy", "torch"])
def test_a_late_minimiser_is_that_of_the_largest_exponential(route):
    written = FOURTH.replace(ll.V, bowl)
    expected = ll.Action(written, [q], sp.exp(2 * t)).minimize((0, 2), 1)([1, 2])
    lagrangian, loss = (written, None) if route == "sympy" else (FOURTH, bowl)
    path = ll.Action(lagrangian, [q], TWO_RATES).minimize((2000, 2002), 1, loss=loss)
    np.testing.assert_allclose(path([2001, 2002]), expected, atol=1e-7)


@pytest.mark.parametrize(
    ("lagrangian", "kernel", "largest"),
    [
        (FOURTH, TWO_RATES, sp.exp(2 * t)),
        (FOURTH + acceleration**4, TWO_RATES, sp.exp(2 * t)),
        (SECOND, 2**t + 3**t, 3**t),
    ],
)
def test_training_goes_on_at_late_times(lagrangian, kernel, largest):
    late, plain = (ll.Action(lagrangian, [q], h).law() for h in (kernel, largest))
    found = descend(late, 20, torch.float32, t0=1e5, allow_unstable=True)
    assert found == pytest.approx(descend(plain, 20), abs=1e-6)
    assert found < 0.999


def test_steps_are_judged_at_late_times():
    late, plain = (
        ll.Action(FOURTH, [q], h).law().stability(method="imex_euler", dt=0.1, at=1000)
        for h in (TWO_RATES, sp.exp(2 * t))
    )
    assert late.max_curvature == pytest.approx(plain.max_curvature)


@pytest.mark.parametrize(
    ("kernel", "method"),
    [
        (sp.exp(t + sp.sin(t**2)), "imex_euler"),
        (sp.exp(t) * (2 + sp.sin(sp.exp(t))), "exponential_euler"),
        (sp.exp(t + sp.sin(20 * sp.pi * t) / 10), "rk4"),  # every step would read the same peak
    ],
)
def test_a_friction_that_outruns_the_steps_is_refused(kernel, method):
    with pytest.raises(ValueError, match=r"oscillates faster than steps of dt = 0\.1"):
        descend(ll.Action(SECOND, [q], kernel).law(), 0, method=method)


@pytest.mark.parametrize(
    ("ripple", "options"),
    [
        (sp.sin(20 * sp.pi * t) / 10, {"dt": 0.01}),
        (sp.sin(100 * t) / 1000, {"dt": 0.05}),
        (sp.sin(t**2) / (1 + t) ** 3, {"dt": 0.05}),
        (sp.sin(t**2), {"dt": 0.02, "allow_unstable": True}),
    ],
)
def test_a_ripple_that_is_resolved_or_small_is_followed(ripple, options):
    law = ll.Action(SECOND, [q], sp.exp(t + ripple)).law()
    friction = sp.lambdify(t, 1 + ripple.diff(t), "math")
    exact = odeint(
        lambda y, t: [y[1], -friction(t) * y[1] - y[0] / 20], [1, 0], [0, 3], mxstep=9999
    )[1, 0]
    found = descend(law, round(3 / options["dt"]), method="exponential_euler", **options)
    assert found == pytest.approx(exact, abs=2e-3)
