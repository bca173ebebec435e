"""States far smaller than 1, and features far shorter than the span, with default settings."""

import numpy as np
import pytest
import sympy as sp
import torch

import optcontrol as oc

t, x, v, a = sp.symbols("t x v a")
SPRING = oc.ODE({x: v, v: -a * a * x})


def test_each_row_is_accurate_in_its_own_units(backend):
    sizes = np.array([1, 1e-12, 1e-30])
    solution = oc.solve(SPRING, (0, 10), {x: sizes, v: 0}, params={a: 1}, backend=backend)
    assert solution[x][-1] / sizes == pytest.approx(np.cos(10), abs=1e-7)
    assert np.ptp(solution.stats.steps) <= 1


def test_a_small_force_moves_a_state_from_rest(backend):
    system = oc.ODE({x: v, v: 1e-9 * sp.cos(2 * t) - x}, time=t)
    end = oc.solve(system, (0, 20), [0, 0], backend=backend).y_final[0]
    assert 3e9 * end == pytest.approx(np.cos(20) - np.cos(40), abs=1e-5)


@pytest.mark.parametrize("method", ["auto", "scipy:LSODA"])
def test_a_stiff_reaction_in_nanomolar(method):
    def robertson(t, y, unit):
        r1, r2, r3 = 0.04 * y[0], 3e7 / unit * y[1] ** 2, 1e4 / unit * y[1] * y[2]
        return [r3 - r1, r1 - r2 - r3, r2]

    end = oc.solve(robertson, (0, 40), [1e-9, 0, 0], params={"unit": 1e-9}, method=method).y_final
    assert 1e9 * end == pytest.approx([0.7158271, 9.185535e-6, 0.2841637], rel=1e-5)


@pytest.mark.parametrize("backend", ["llvm", "torch"])
def test_gradients_of_a_small_state(backend):
    y0, rate = (torch.tensor(z, dtype=torch.float64, requires_grad=True) for z in ([1e-12, 0], 1.0))
    end = oc.solve(SPRING, (0, 10), y0, params={a: rate}, backend=backend).y_final[0]
    by_start, by_rate = torch.autograd.grad(end, (y0, rate))
    found = [1e12 * end.item(), by_start[0].item(), 1e11 * by_rate.item()]
    assert found == pytest.approx([np.cos(10), np.cos(10), -np.sin(10)], abs=1e-6)


@pytest.mark.parametrize("start", [0.0, 1e-9])
def test_a_small_state_crosses_a_jump_that_nobody_named(start, traced_or_eager):
    solution = oc.solve(lambda t, y: float(t > 5), (0, 10), start, backend=traced_or_eager)
    assert solution.y_final == pytest.approx(5)


@pytest.mark.parametrize("start", [0, 1e-16, 1e-9])
def test_the_rounding_of_something_large_inside_the_field_is_not_chased(start):
    offsets = np.geomspace(0.1, 1000, 50)
    system = oc.ODE({x: 1e6 * (sp.exp(sp.log(a) / 2) - sp.sqrt(a + x)), v: x - v})
    solution = oc.solve(system, (0, 10), [start, 0], params={a: offsets}, max_steps=2000)
    assert abs(solution.y_final).max() < 1e-11


def test_a_small_swing_about_a_large_offset_is_accurate(traced_or_eager):
    solution = oc.solve(
        lambda t, y: [y[1], 3 - (y[0] + 3)],
        (0, 20),
        [1e-9, 0],
        max_steps=500,
        backend=traced_or_eager,
    )
    assert 1e9 * solution.y_final[0] == pytest.approx(np.cos(20), abs=1e-3)


def test_a_bend_on_a_small_scale_is_not_taken_for_rounding():
    units = np.array([1, *np.geomspace(1e-14, 1e-7, 100)])
    for force in (-x - a * x / (a + abs(x)), -x - a * sp.sin(x / a), -x - a * sp.tanh(x / a)):
        ends = oc.solve(oc.ODE({x: v, v: force}), (0, 50), {x: units, v: 0}, params={a: units})
        assert ends[x][-1] / units == pytest.approx(ends[x][-1, 0], abs=1e-4)


@pytest.mark.parametrize("method", ["auto", "rodas4"])
def test_a_transient_shorter_than_the_rounding_of_time(method, backend):
    system = oc.ODE({x: -a * (x - sp.cos(t))}, time=t)
    options = {"params": {a: [1e18, 1e24]}, "rtol": 1e-4, "method": method, "backend": backend}
    assert oc.solve(system, (1, 2), [0], **options).y_final == pytest.approx(np.cos(2), rel=1e-4)


def test_relaxation_jumps_shorter_than_the_rounding_of_time():
    system, mu = oc.ODE({x: v, v: a * (1 - x**2) * v - x}), 1e10
    zeros = oc.solve(system, (0, 3 * mu), [2, 0], params={a: mu}, events=x).t_events[0]
    assert zeros / mu == pytest.approx((1.5 - np.log(2)) * np.arange(1, 4), rel=1e-6)


@pytest.mark.parametrize(
    ("field", "time"),
    [(lambda t, y: np.tan(t), np.pi / 2), (lambda t, y: -1 / y, 0.5), (lambda t, y: y**3, 0.5)],
)
def test_a_singularity_is_not_taken_for_a_transient(field, time, traced_or_eager):
    solution = oc.solve(field, (0, 2), 1.0, on_failure="status", backend=traced_or_eager)
    assert solution.status is oc.Status.STEP_TOO_SMALL
    assert solution.t_final == pytest.approx(time)
    assert solution.stats.steps < 5000


@pytest.mark.parametrize(
    ("pulse", "area"),
    [
        (sp.exp(-(((t - a) / 0.001) ** 2)), 1e-3 * np.sqrt(np.pi)),
        (sp.exp(-((1000 * (t - a)) ** 4)), 2e-3 * 0.9064024771),
        (1 / sp.cosh(1000 * (t - a)), 1e-3 * np.pi),
        (1 / (1 + 10**6 * (t - a) ** 2) ** 2, 1e-3 * np.pi / 2),
        (sp.tanh(10**4 * (t - a)) - sp.tanh(10**4 * (t - a - 0.01)), 0.02),
    ],
)
def test_a_smooth_pulse_is_not_stepped_over(pulse, area):
    system, options = oc.ODE({x: pulse}, time=t), {"params": {a: [37.0, 61.3]}}
    assert oc.solve(system, (0, 100), [1], **options).y_final == pytest.approx(1 + area, abs=1e-6)


def test_a_pulse_does_not_split_fixed_steps():
    system = oc.ODE({x: sp.exp(-((t - 0.33) ** 2))}, time=t)
    assert oc.solve(system, (0, 1), [0], dt=0.1, backend="numpy").stats.steps == 10
