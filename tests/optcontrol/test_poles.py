"""Poles in time, which end a solve, and the singular points that do not."""

import numpy as np
import pytest
import sympy as sp
from scipy.special import sici

import optcontrol as oc

t, x, a = sp.symbols("t x a")
LOOSE, FIXED = {"rtol": 1e-2}, {"method": "rk4", "dt": 0.13}


def solve(rate, span, y0=1.0, backend="numpy", **options):
    return oc.solve(oc.ODE({x: rate}, time=t), span, [y0], backend=backend, **options)


@pytest.mark.parametrize("steps", [LOOSE, FIXED])
@pytest.mark.parametrize(
    ("rate", "time", "divisor"),
    [
        (1 / (t - 1), 1, "t - 1"),
        (sp.tan(t), np.pi / 2, "cos(t)"),
        (x / (t - 1), 1, "t - 1"),
        (1e-3 / (x * t - x), 1, "t*x - x"),
        (1 + 1e-6 / (t**2 - 2), np.sqrt(2), "t**2 - 2"),
        (1 / (1 + sp.cos(t)), np.pi, "cos(t) + 1"),
        (sp.Piecewise((1 / (t - 1), t > 1), (0, True)), 1, "t - 1"),
        (sp.Piecewise((1e-3 / (t - 1), abs(x - 1) < 0.1), (0, True)), 1, "t - 1"),
    ],
)
def test_a_pole_is_named(rate, time, divisor, steps):
    with pytest.raises(oc.SolverError, match="has a pole there") as caught:
        solve(rate, (0, 4), **steps)
    assert f"where it divides by {divisor}." in str(caught.value)
    assert caught.value.t == pytest.approx(time)


@pytest.mark.parametrize(("steps", "backend"), [({}, "llvm"), (LOOSE, "numpy"), (FIXED, "torch")])
def test_each_row_stops_at_its_own_pole(steps, backend):
    poles, span = np.array([1, 0, 5, 2.5]), ([0, 2, 0, 0], [2, -1, 2, 2])
    options = {"params": {a: poles}, "on_failure": "status", "backend": backend}
    solution = solve(1 / (t - a), span, **options, **steps)
    assert solution.status.tolist() == [oc.Status.POLE] * 2 + [oc.Status.FINISHED] * 2
    assert np.asarray(solution.t_final) == pytest.approx([1, 0, 2, 2], abs=1e-8)
    assert solution.y_final[2:, 0] == pytest.approx(1 + np.log(1 - 2 / poles[2:]), abs=1e-2)


def test_outputs_before_a_pole_are_kept():
    times = np.array([0.5, 0.999, 1.001])
    y = solve(1 / (t - 1), (0, 2), t_eval=times, on_failure="status", **FIXED).y[:, 0]
    assert y[:2] == pytest.approx(1 + np.log(1 - times[:2]), rel=1e-2)
    assert np.isnan(y[2])


@pytest.mark.parametrize("steps", [{}, FIXED])
@pytest.mark.parametrize(
    ("rate", "span", "area"),
    [
        (sp.sin(t) / t, (-1, 2), sici(1)[0] + sici(2)[0]),
        (sp.sin(t) / (t - sp.pi), (np.pi - 1, np.pi + 2), -sici(1)[0] - sici(2)[0]),
        ((1 - sp.cos(t)) / t**2, (-1, 1), 2 * (sici(1)[0] + np.cos(1) - 1)),
        (sp.cot(t) - 1 / t, (-1, 2), np.log(np.sin(2) / 2 / np.sin(1))),
        (t * sp.log(t**2), (-1, 2), 4 * np.log(2) - 1.5),
        (sp.Piecewise((1 / (t - 1), t < 0.5), (0, True)), (-1, 2), np.log(0.25)),
        (sp.Piecewise((1 / (t - 1), x < 0), (1, True)), (0, 2), 2),
        (sp.Max(x - 5, 0) / (t - 1), (0, 2), 0),
    ],
)
def test_a_singular_point_that_is_no_pole_is_passed(rate, span, area, steps):
    assert solve(rate, span, **steps).y_final == pytest.approx(
        1 + area, abs=3e-3 if steps else 1e-6
    )


@pytest.mark.parametrize("steps", [{}, FIXED])
@pytest.mark.parametrize("span", [(0, 1), (1, 0)])
def test_zero_over_zero_at_an_end_of_the_span(span, steps):
    area = (span[1] - span[0]) * sici(1)[0]
    assert solve(sp.sin(t) / t, span, 0.0, "llvm", **steps).y_final == pytest.approx(area, abs=1e-7)
    traced = oc.solve(lambda t, y: np.sin(t) / t, span, 0.0, **steps)
    assert traced.y_final == pytest.approx(area, abs=1e-7)


@pytest.mark.parametrize("method", ["auto", "radau5"])
def test_lane_emden_from_the_centre(method):
    star = oc.ODE({x: a, a: -(x**5) - 2 * a / t}, time=t)
    assert oc.solve(star, (0, 3), [1, 0], method=method).y_final[0] == pytest.approx(0.5)


@pytest.mark.parametrize("steps", [{}, LOOSE, FIXED])
@pytest.mark.parametrize("span", [(0, 1), (1, 0), (-1, 1)])
def test_a_pole_at_an_end_or_in_a_function_ends_the_solve(span, steps):
    solution = oc.solve(lambda t, y: np.ones(1) / t, span, [0.0], on_failure="status", **steps)
    assert solution.status is oc.Status.POLE
    assert solution.t_final == pytest.approx(0, abs=1e-8)


def test_a_removable_singularity_splits_no_fixed_step():
    for rate in (sp.sin(t - 1) / (t - 1), 1 / (1e-2 + (t - 1) ** 2)):
        assert solve(rate, (0, 1.3), **FIXED).stats.steps == 10


def test_a_pole_with_no_residue_or_at_an_end_is_harmless():
    assert solve(a / (t - 1), (0, 2), params={a: 0}, **FIXED).y_final == 1
    ends = solve(
        x / (t - 1),
        (0, np.array([1, 2])),
        1.0,
        "llvm",
        on_failure="status",
        method="gauss4",
        dt=0.1,
    )
    assert ends.status.tolist() == [oc.Status.FINISHED, oc.Status.POLE]
    assert ends.y_final[0] == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize("steps", [{}, FIXED])
def test_a_terminal_event_comes_before_the_pole(steps):
    event = oc.Event(x + np.log(np.cos(1.57)), terminal=True)
    solution = solve(sp.tan(t), (0, 1e9), 0.0, "llvm", events=event, **steps)
    assert solution.status is oc.Status.EVENT
    assert solution.t_final == pytest.approx(1.57, abs=1e-3 if steps else 1e-8)
