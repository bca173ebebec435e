"""States far smaller than 1, and features far shorter than the span, with default settings."""

from itertools import product

import numpy as np
import pytest
import sympy as sp
import torch

import optcontrol as oc

t, x, v, a, unit = sp.symbols("t x v a unit")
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
        ends = oc.solve(
            oc.ODE({x: v, v: force}), (0, 50), {x: units, v: 0}, params={a: units}, lanes=1
        )
        assert ends[x][-1] / units == pytest.approx(ends[x][-1, 0], abs=1e-4)


@pytest.mark.parametrize(
    ("method", "backend"),
    [("auto", "llvm"), ("auto", "numpy"), ("rodas4", "numpy"), ("rodas4", "torch")],
)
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
    assert solution.status in (oc.Status.STEP_TOO_SMALL, oc.Status.POLE)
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


BESIDE = oc.ODE({a: -a / 100, x: 5 * v, v: -5 * x})


def steps_with_and_without_scaling(field, span, y0, **options):
    return [
        (stats := oc.solve(field, span, y0, atol=atol, **options).stats).steps + stats.rejected
        for atol in (None, 1e-10)
    ]


@pytest.mark.parametrize(
    ("method", "backend"),
    [("auto", "llvm"), ("auto", "numpy"), ("auto", "torch"), ("radau5", "llvm")],
)
def test_each_component_is_accurate_in_its_own_units(method, backend):
    sizes = np.array([1e-5, 1e-12, 1e-25, 1])
    solution = oc.solve(BESIDE, (0, 2), {a: 1, x: sizes, v: 0}, method=method, backend=backend)
    assert solution[x][-1] / sizes == pytest.approx(np.cos(10), abs=1e-6)


@pytest.mark.parametrize("start", [1e-12, 1e-12j, 1e-12 + 1e-12j])
@pytest.mark.parametrize("large", [1, 1e9, 1e-4])
def test_a_small_oscillation_beside_a_large_component(large, start, traced_or_eager):
    def field(t, y):
        return [-y[0] / 100, 5 * y[2], -5 * y[1]]

    end = oc.solve(field, (0, 10), [large, start.real, start.imag], backend=traced_or_eager).y_final
    assert complex(*end[1:]) == pytest.approx(start * np.exp(-50j), rel=1e-5, abs=0)


@pytest.mark.parametrize("method", ["auto", "radau5"])
def test_a_small_component_stays_accurate_over_a_long_span(method):
    end = oc.solve(BESIDE, (0, 1000), [1, 1e-12, 0], method=method, t_eval=[1000]).y_final
    assert 1e12 * end[1] == pytest.approx(np.cos(5000), abs=2e-5)


def test_small_components_that_grow_are_followed():
    system = oc.ODE({a: -a / 100, x: x * (1 - x)})
    seeded = oc.solve(system, (0, 28), [1, 1e-12]).y_final[1]
    assert seeded == pytest.approx(1 / (1 + (1e12 - 1) * np.exp(-28)), rel=1e-4)
    forced = oc.solve(oc.ODE({a: -a / 100, x: 1e-11 * sp.cos(5 * t)}, time=t), (0, 10), [1, 0])
    assert 5e11 * forced.y_final[1] == pytest.approx(np.sin(50), abs=1e-4)


def test_the_rounding_of_the_time_does_not_hide_a_small_row():
    system = oc.ODE({x: 1e-20 * sp.cos(t)}, time=t)
    end = oc.solve(system, (0, 10), [1e-20], max_step=1e-3).y_final[0]
    assert 1e20 * end == pytest.approx(1 + np.sin(10), abs=1e-6)


@pytest.mark.parametrize("size", [1e-9, 1e-12, 1e-14])
def test_a_bend_in_a_small_component_is_not_taken_for_rounding(size):
    system = oc.ODE({a: -a / 100, x: v, v: -unit * sp.sin(x / unit)})
    _, angle, speed = oc.solve(system, (0, 300), [1, size, 0], params={unit: size}).y_final / size
    assert speed**2 / 2 - np.cos(angle) == pytest.approx(-np.cos(1), abs=2e-5)


@pytest.mark.parametrize("backend", ["llvm", "torch"])
def test_gradients_of_a_small_component(backend):
    y0 = torch.tensor([1, 1e-12, 0], dtype=torch.float64, requires_grad=True)
    end = oc.solve(BESIDE, (0, 2), y0, backend=backend).y_final[1]
    found = [1e12 * end.item(), *torch.autograd.grad(end, y0)[0].tolist()]
    assert found == pytest.approx([np.cos(10), 0, np.cos(10), np.sin(10)], abs=1e-5)


NEGLIGIBLE = {
    "constant": lambda t, x, v, z: 0 * z,
    "decay": lambda t, x, v, z: -z,
    "noise": lambda t, x, v, z: 1e4 * ((x + v) ** 2 - x**2 - 2 * x * v - v**2),
    "noise in time": lambda t, x, v, z: 100 * (np.sin(t) ** 2 + np.cos(t) ** 2 - 1),
    "coarse noise": lambda t, x, v, z: (x + 1e7) - 1e7 - x,
}


@pytest.mark.parametrize("start", [0, 6e-17, 1e-25])
@pytest.mark.parametrize(
    ("rate", "backend"),
    [
        *product(NEGLIGIBLE.values(), ["numpy"]),
        (NEGLIGIBLE["noise"], "llvm"),
        (NEGLIGIBLE["noise in time"], "llvm"),
    ],
)
def test_a_component_that_is_nothing_or_noise_costs_few_steps(rate, backend, start):
    def field(t, y):
        return [y[1], -y[0], rate(t, y[0], y[1], y[2])]

    scaled, plain = steps_with_and_without_scaling(field, (0, 100), [1, 0, start], backend=backend)
    assert scaled < plain + 250


def test_a_small_component_that_deviates_from_something_large(traced_or_eager):
    def field(t, y):
        return [-y[0] / 100, y[2], 3 - (y[1] + 3)]

    end = oc.solve(field, (0, 20), [1, 1e-12, 0], max_steps=2000, backend=traced_or_eager).y_final
    assert 1e12 * end[1] == pytest.approx(np.cos(20), abs=1e-2)


def test_a_jump_in_one_component_leaves_a_small_one_accurate(traced_or_eager):
    def field(t, y):
        return [-y[0] / 100, 5 * y[2], -5 * y[1], 1.0 * (t > 5)]

    end = oc.solve(field, (0, 10), [1, 1e-12, 0, 0], backend=traced_or_eager).y_final
    assert [1e12 * end[1], end[3]] == pytest.approx([np.cos(50), 5], abs=1e-6)


@pytest.mark.parametrize("method", ["dop853", "radau5"])
@pytest.mark.parametrize("shape", [lambda s: np.exp(-4 * s**2), lambda s: 1.0 * (abs(s) < 1)])
def test_the_quiet_regions_of_a_diffusion_cost_few_steps(shape, method):
    def heat(t, u):
        return 25 * (np.roll(u, 1) - 2 * u + np.roll(u, -1))

    u0 = shape(np.linspace(-10, 10, 100))
    scaled, plain = steps_with_and_without_scaling(heat, (0, 5), u0, method=method, backend="numpy")
    assert scaled < 1.5 * plain


@pytest.mark.parametrize(
    ("method", "start", "backend"),
    [
        *product(["auto", "dop853"], [0, 5, -1e6], ["llvm"]),
        ("auto", -1e6, "numpy"),
        ("dop853", 0, "numpy"),
        ("dop853", 5, "torch"),
    ],
)
def test_a_first_transient_may_be_far_shorter_than_the_rounding_of_time(method, start, backend):
    options = {"method": method, "rtol": 1e-8 if backend == "llvm" else 1e-4, "backend": backend}
    end = oc.solve(oc.ODE({x: 4e48 / x}), (start, start + 2), [3e5], **options).y_final
    assert end == pytest.approx(4e24, rel=options["rtol"])


def test_such_a_transient_may_follow_a_breakpoint_or_span_hundreds_of_decades():
    system = oc.ODE({x: a / x})
    rate = oc.Signal([0, 5, 7], [0, 4e48, 4e48], kind="previous")
    assert oc.solve(system, (0, 7), [3e5], params={a: rate}).y_final == pytest.approx(4e24)
    assert oc.solve(system, (5, 7), [3e5], params={a: 4e200}).y_final == pytest.approx(4e100)
