"""Jumps in time, recorded signals and feedback."""

import numpy as np
import pytest
import sympy as sp
import torch
from scipy.interpolate import CubicSpline

import optcontrol as oc

t, x, u, a = sp.symbols("t x u a")


JUMPS = [
    (sp.Piecewise((100, (t >= 5) & (t < 5.01)), (0, True)), 1),
    (100 * (sp.Heaviside(t - 5) - sp.Heaviside(t - 5.01)), 1),
    (sp.Piecewise((100, sp.Abs(t - 5) < 0.005), (0, True)), 1),
    (sp.Piecewise((1e4, (t - 3.3) ** 2 < 2.5e-9), (0, True)), 1),
    (sp.Piecewise((1e3, sp.Mod(t, 2.5) < 1e-3), (0, True)), 4),
    (sp.Max(0, 100 - 1e4 * sp.Abs(t - 5)), 1),
    (sp.floor(t), 45),
    (sp.Heaviside(sp.sin(3 * sp.pi * t)), 5),
]


@pytest.mark.parametrize(
    ("rate", "integral", "options"),
    [(*case, {}) for case in JUMPS[::2]]
    + [(*case, {"method": "rk4", "dt": 0.7}) for case in JUMPS],
)
def test_jumps_are_read_from_a_symbolic_system(rate, integral, options):
    system = oc.ODE({x: rate}, time=t)
    assert oc.solve(system, (0, 10), [0], **options).y_final == pytest.approx([integral], rel=1e-9)
    assert oc.solve(system, (10, 0), [0], **options).y_final == pytest.approx([-integral], rel=1e-9)


def test_each_row_may_jump_at_its_own_time(backend):
    system = oc.ODE({x: sp.Piecewise((100, (t >= a) & (t < a + 0.01)), (0, True))}, time=t)
    starts = [1, 7.3, 20, 9.995, -0.0075]
    solution = oc.solve(system, (0, 10), [0], params={a: starts}, backend=backend)
    assert solution.y_final[:, 0] == pytest.approx([1, 1, 0, 0.5, 0.25])


@pytest.mark.parametrize("method", ["auto", "radau5", "rodas4"])
def test_a_callable_names_its_breakpoints(method):
    def pulse(t, y):
        return 100.0 * (5 <= t < 5.01)

    solution = oc.solve(pulse, (0, 10), 0.0, breakpoints=[5.01, 5, 12], method=method)
    assert solution.y_final == pytest.approx(1)
    assert solution.stats.rejected == 0


def test_breakpoints_split_fixed_steps_without_shifting_them(traced_or_eager):
    options = {"method": "rk4", "dt": 0.25, "breakpoints": [0.3, 0.5], "backend": traced_or_eager}
    solution = oc.solve(lambda t, y: y, (0, 1), 1.0, **options)
    assert solution.t.tolist() == [0, 0.25, 0.3, 0.5, 0.75, 1]


def test_endless_jumps_use_up_the_steps():
    with pytest.raises(oc.SolverError, match="1000 steps did not reach"):
        oc.solve(oc.ODE({x: sp.floor(1e9 * t)}, time=t), (0, 1), [0], max_steps=1000)


TIMES = np.array([0, 0.4, 1, 1.01, 1.02, 3])
VALUES = np.array([1, -2, 0, 90, 0, 0.5])
INTEGRALS = {
    "linear": np.trapezoid(VALUES, TIMES),
    "previous": VALUES[:-1] @ np.diff(TIMES),
    "cubic": float(CubicSpline(TIMES, VALUES).integrate(0, 3)),
}


@pytest.mark.parametrize("kind", INTEGRALS)
def test_a_signal_is_integrated_exactly(kind, backend):
    z = sp.Function("z")(t)
    signal = oc.Signal(TIMES, VALUES, kind)
    solution = oc.solve(oc.ODE({x: z}, time=t), (0, 3), [0], params={z: signal}, backend=backend)
    assert solution.y_final == pytest.approx([INTEGRALS[kind]], rel=1e-11)
    assert solution[z] == pytest.approx(signal(solution.t))


@pytest.mark.parametrize(("xp", "backend"), [(np, "llvm"), (np, "numpy"), (torch, "auto")])
@pytest.mark.parametrize("batch_dims", [0, 1])
def test_a_callable_receives_a_signal_by_name(xp, backend, batch_dims):
    signal = oc.Signal(TIMES, np.outer(VALUES, [1, 2]))
    y0, options = xp.zeros((1, 2), dtype=xp.float64), {"batch_dims": batch_dims, "backend": backend}
    solution = oc.solve(lambda t, y, z: z + 0 * y, (3, 0), y0, params={"z": signal}, **options)
    assert np.asarray(solution.y_final[0]) == pytest.approx(-INTEGRALS["linear"] * np.array([1, 2]))


def test_each_row_may_have_its_own_signal(backend):
    gains = np.array([1.0, 2, 3])
    params = {u: oc.Signal(TIMES, np.outer(VALUES, gains)), a: oc.Signal([0, 3], [1, 1])}
    solution = oc.solve(
        oc.ODE({x: a * u}), (0, 3), [0], params=params, method="rodas4", backend=backend
    )
    assert solution.y_final[:, 0] == pytest.approx(gains * INTEGRALS["linear"])
    assert solution[u][-1] == pytest.approx(0.5 * gains)


def test_a_signal_is_not_read_outside_its_record():
    with pytest.raises(ValueError, match=r"t = 4.0, outside its record \[0.0, 3.0\]"):
        oc.solve(oc.ODE({x: u}), (0, 4), [0], params={u: oc.Signal(TIMES, VALUES)})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([0, 1, 1], [0, 1, 2]), "increasing"),
        (([0, 1], [0, 1, 2]), "a value for each"),
        (([0, 1], [0, np.nan]), "t = 1.0 is not finite"),
        (([0, 1], [0, 1], "cubik"), "Did you mean 'cubic'"),
    ],
)
def test_a_faulty_signal_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        oc.Signal(*arguments)


@pytest.mark.parametrize(("method", "y0"), [("auto", [1.0]), ("rodas4", [[1.0], [2.0]])])
@pytest.mark.parametrize(
    ("policy", "backend"),
    [(-3 * x, "llvm"), *((lambda t, y: -3 * y[..., 0], name) for name in ("llvm", "numpy"))],
)
def test_feedback_closes_the_loop(policy, backend, y0, method):
    params = {u: oc.Feedback(policy)}
    solution = oc.solve(
        oc.ODE({x: x + u}), (0, 1), y0, params=params, method=method, backend=backend
    )
    assert solution.stats.backend == backend
    assert solution.y_final == pytest.approx(np.exp(-2) * np.array(y0))
    assert solution[u] == pytest.approx(-3 * solution[x])


def test_a_jump_that_follows_a_signal_is_found():
    system = oc.ODE({x: sp.Piecewise((1, (u > 0.5) & (u < 0.501)), (0, True))})
    ramps = oc.Signal([0, 1, 2], [[0, 0, 0], [1, 2, 0], [0, 2, 0]])
    end = oc.solve(system, (0, 2), [0], params={u: ramps}).y_final
    assert end[:, 0] == pytest.approx([0.002, 0.0005, 0])
