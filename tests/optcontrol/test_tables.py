"""`Table`: its values against scipy's, its derivatives and bounds, and its use in each solver."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
import sympy as sp
import torch
from scipy import integrate, interpolate

import optcontrol as oc
from optcontrol.backends.llvm.function import NativeFunction
from optcontrol.graph.bounds import Bounds
from optcontrol.graph.derivatives import gradients
from optcontrol.graph.from_sympy import from_sympy
from optcontrol.graph.nodes import inputs
from optcontrol.graph.program import Program
from optcontrol.integrate.posing.inputs import evaluate

t, x, v, u, k = sp.symbols("t x v u k")
GRID = np.linspace(-3, 3, 13)
IDENTITY, SQUARE = oc.Table(GRID, GRID), oc.Table(GRID, GRID**2)  # a cubic is exact for these


def rough(shape, kind="cubic", **options):
    rng = np.random.default_rng(0)
    axes = [np.cumsum(rng.uniform(0.3, 1, n)) for n in shape]
    return oc.Table(axes, rng.normal(size=shape), kind, **options)


def inside(table, count=50):
    rng = np.random.default_rng(1)
    return np.array([[a[0], a[-1], *rng.uniform(a[0], a[-1], count)] for a in table.axes])


def by_axis(table, point, interpolant):
    values = table.values
    for axis, coordinate in zip(table.axes, point, strict=True):
        values = interpolant(axis, values)(coordinate)
    return values


@pytest.mark.parametrize("shape", [(2,), (3,), (9,), (5, 7), (4, 3, 6, 5)])
@pytest.mark.parametrize("kind", ["cubic", "linear"])
def test_values_are_scipys_on_numpy_and_in_native_code(shape, kind):
    table = rough(shape, kind)
    points, symbols = inside(table), sp.symbols(f"x:{len(shape)}")
    if kind == "cubic":
        expected = [by_axis(table, point, interpolate.CubicSpline) for point in points.T]
    else:
        expected = interpolate.RegularGridInterpolator(table.axes, table.values)(points.T)
    native = NativeFunction(Program(from_sympy([table(*symbols)], symbols)), len(shape))
    assert np.allclose([table(*points), native(points)[0]], expected, rtol=0, atol=1e-12)
    assert np.isnan(native(points * np.nan)).all()


def test_pchip_is_scipys_along_one_axis_and_never_overshoots():
    line, sheet = rough((9,), "pchip"), rough((6, 5), "pchip")
    (points,) = inside(line)
    assert np.allclose(line(points), interpolate.PchipInterpolator(*line.axes, line.values)(points))
    assert np.allclose(sheet(*np.ix_(*sheet.axes)), sheet.values)
    values = sheet(*inside(sheet, 5000))
    assert sheet.values.min() <= values.min() <= values.max() <= sheet.values.max()


def test_derivatives_of_sympy_the_graph_and_torch_are_those_of_a_polynomial():
    exact = x**3 * v**2 - 2 * x * v**3
    table = oc.Table([GRID, GRID], oc.Function(exact, [x, v])(GRID[:, None], GRID))
    points, orders = inside(table, 10), [(x,), (x, v), (v, v), (x, x, x, v), (v, 4)]
    found, expected = (
        oc.Function([f.diff(*by) for by in orders], [x, v])(*points) for f in (table(x, v), exact)
    )
    assert np.allclose(found, expected)
    hessian = gradients(gradients(from_sympy([table(x, v)], [x, v]), [0, 1])[0], [0, 1])
    assert np.allclose(NativeFunction(Program(hessian[1]), 2)(points).T, expected[:, 1:3])
    assert torch.autograd.gradgradcheck(
        table, [torch.tensor(p, requires_grad=True) for p in points / 2]
    )


@pytest.mark.parametrize("kind", ["cubic", "linear", "pchip"])
def test_it_goes_on_along_its_tangent(kind):
    table = rough((7,), kind, extrapolate=True)
    for edge, step in zip(table.axes[0][[0, -1]], (-5, 5), strict=True):
        slope = (table(edge) - table(edge - 1e-8 * step)) / 1e-8
        assert np.isclose(table(edge + step), table(edge) + slope, atol=1e-4)


@pytest.mark.parametrize("kind", ["cubic", "linear", "pchip"])
def test_bounds_hold_and_shrink_with_the_box(kind):
    table, rng = rough((8, 6), kind), np.random.default_rng(2)
    (node,), (a, b, c, d) = from_sympy([table(x, v)], [x, v]), inputs(4)
    bounds = Program(Bounds({a: [a, c], b: [b, d]})(node))
    first = inside(table, 200)
    last = first + (first[:, ::-1] - first) * np.logspace(-4, 0, first.shape[1])
    low, high = evaluate(bounds, [*first, *last]).T
    values = table(*(first[:, None] + (last - first)[:, None] * rng.random((2, 100, 1))))
    assert (low - 1e-12 <= values).all()
    assert (values <= high + 1e-12).all()
    assert (high - low)[:10].max() < 0.05


def test_order_labels_and_copies_make_equal_tables():
    table = rough((4, 5))
    (rows, columns), values = table.axes, table.values.copy()
    frame = pd.DataFrame(values, rows, columns)
    shuffled = oc.Table([rows[::-1], columns[[2, 0, 1, 4, 3]]], values[::-1, [2, 0, 1, 4, 3]])
    assert table == shuffled == oc.Table(frame) == oc.Table(frame.stack().iloc[::-1])
    assert oc.Table(frame.iloc[0]) == oc.Table(list(columns), values[0])
    formula = table(x, v).diff(v) + SQUARE(x)
    assert pickle.loads(pickle.dumps(formula)) == copy.deepcopy(formula) == formula
    own = oc.Table([rows, columns], values)
    values[0, 0] += 1
    assert own(x, v).table == table != oc.Table([rows, columns], values)


def test_printing_and_evaluation_by_sympy():
    thrust = oc.Table([GRID, GRID], np.outer(GRID, GRID), name="T")
    assert str(thrust(x, v).diff(x, v)) == "T_12(x, v)"
    assert sp.latex(thrust(x, v) ** 2) == r"T^{2}{\left(x,v \right)}"
    assert np.isclose(float(thrust(x, 2).subs(x, 1)), 2)
    assert np.allclose(sp.lambdify(x, thrust(x, x))(GRID), GRID**2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([0, 1, 1], [0, 1, 2]), "coordinate 1 twice"),
        (([0], [1]), "two or more"),
        (([0, np.nan], [1, 2]), "all finite"),
        (([[0, 1], [2, 3]], [[1, 2], [np.nan, 4]]), r"at \(1, 2\) is missing"),
        (([[0, 1], [2, 3, 4]], np.ones((3, 2))), r"values \(3, 2\)"),
        (([0, 1], [0, 1], "cubc"), "cubic"),
    ],
)
def test_bad_data_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        oc.Table(*arguments)


@pytest.mark.parametrize(
    ("backend", "method"),
    [("llvm", "auto"), ("llvm", "radau5"), ("numpy", "bdf"), ("torch", "tsit5")],
)
def test_solve_and_sensitivities(backend, method):
    options = {"backend": backend, "method": method, "params": {k: 0.5}, "sensitivities": [k]}
    sol = oc.solve(oc.ODE({x: -k * SQUARE(x)}), (0, 2), [1.0], rtol=1e-7, **options)
    assert np.allclose([float(sol[x][-1]), float(sol.sensitivity(x, k)[-1])], [0.5, -0.5])


@pytest.mark.parametrize("gradient", ["adjoint", "checkpoint"])
def test_gradients(gradient):
    rate = torch.tensor(0.5, dtype=torch.float64, requires_grad=True)
    system = oc.ODE({x: -k * SQUARE(x)})
    oc.solve(system, (0, 2), [1.0], params={k: rate}, gradient=gradient).y_final.sum().backward()
    assert np.isclose(rate.grad, -0.5)


def test_a_changed_table_meets_no_stale_kernel():
    for rate in (1.0, 2.0, 1.0):
        system = oc.ODE({x: -oc.Table(GRID, rate * GRID)(x)})
        assert np.allclose(
            oc.solve(system, (0, 1), [[1.0], [2.0]]).y_final.T * np.exp(rate), [1, 2]
        )


def test_the_kinks_of_a_linear_table_are_landed_on():
    table = rough((12,), "linear")
    (knots,) = table.axes
    sol = oc.solve(oc.ODE({x: 1, v: table(x)}), knots[[0, -1]], [knots[0], 0], rtol=1e-3)
    assert np.isclose(sol[v][-1], np.trapezoid(table.values, knots), rtol=1e-10)


@pytest.mark.parametrize(
    ("kind", "argument"), [("cubic", x), ("pchip", t), ("linear", t), ("linear", x)]
)
def test_no_step_passes_over_a_spike(kind, argument):
    points = np.arange(2001.0)
    spike = oc.Table(points, points == 1234, kind)
    sol = oc.solve(oc.ODE({x: 1, v: spike(argument)}, t), (0, 2000), [0, 0])
    assert np.isclose(sol[v][-1], 1, atol=1e-5)


def test_it_is_traced_in_a_numpy_function():
    table = rough((6, 5))

    def f(s, y):
        return 0.1 * table(1.5 + np.sin(s), y) + SQUARE(0.1)

    sol, start = oc.solve(f, (0, 2), [1.0, 2.0], backend="llvm"), [1.0, 2.0]
    assert np.allclose(sol.y_final, integrate.solve_ivp(f, (0, 2), start, rtol=1e-9).y[:, -1])
    with pytest.raises(ValueError, match="outside its axis"):
        oc.solve(lambda s, y: SQUARE(y), (0, 0.9), [1.0])


def test_steady_state_fit_and_boundary_values():
    assert np.isclose(oc.steady_state(oc.ODE({x: 2 - SQUARE(x)}), [1.0]).y[0], 2**0.5)
    times = np.linspace(0, 2, 9)
    data = {t: times, x: 1 / (1 + 0.5 * times)}
    found = oc.fit(oc.ODE({x: -k * SQUARE(x)}, t), data, [1.0], params={k: oc.Free(0, 3, guess=1)})
    assert np.isclose(found.params[k], 0.5)
    path = oc.solve_bvp(oc.ODE({x: v, v: IDENTITY(x)}), (0, 1), {x: 0}, {x: np.sinh(1)})
    assert np.allclose(path(0.5), [np.sinh(0.5), np.cosh(0.5)])


def test_optimize_and_hjb():
    problem = oc.ControlProblem({x: IDENTITY(u)}, [u], SQUARE(x) + u**2, initial=[1], t_span=(0, 1))
    assert np.isclose(oc.optimize(problem).cost, np.tanh(1))
    value = oc.solve_hjb(problem.replace(dynamics={x: u}), {x: (-2, 2, 81)})
    assert np.isclose(value(0, [1]), np.tanh(1), rtol=1e-4)


def test_optimize_crosses_the_kinks_of_a_linear_table():
    cost = oc.Table([-3, 0, 3], [3, 0, 3], "linear")(x) + u**2 / 2
    best = oc.optimize(oc.ControlProblem({x: u}, [u], cost, 3 * x, initial=[11 / 8], t_span=(0, 1)))
    assert np.allclose(best.state(0.5), 0, atol=1e-5)


def test_linearize_and_lqr_on_a_linear_table():
    rate = oc.Table([-2, 0.5, 2], [-2, 0.5, 5], "linear")(x) + u
    problem = oc.ControlProblem({x: rate}, [u], x**2 + u**2, t_span=(0, 1))
    assert np.isclose(oc.linearize(problem, [1]).at(0).A, 3)
    with pytest.raises(ValueError, match="on a kink"):
        oc.linearize(problem, [0.5]).at(0)


def test_a_solve_stops_where_it_leaves_the_data():
    system = oc.ODE({x: IDENTITY(x)})
    with pytest.raises(oc.SolverError, match="outside its axis from -3 to 3") as failure:
        oc.solve(system, (0, 2), [1.0], backend="numpy")
    assert np.isclose(failure.value.t, np.log(3.06))
    rows = oc.solve(system, (0, 2), [[0.1], [1.0]], on_failure="status")
    assert (rows.status < 0).tolist() == [False, True]


def test_a_branch_or_extrapolation_lets_it_go_on():
    free = oc.Table(GRID, GRID, extrapolate=True)
    for rate in (free(x), sp.Piecewise((IDENTITY(x), x < 3), (x, True))):
        assert np.isclose(oc.solve(oc.ODE({x: rate}), (0, 2), [1.0]).y_final, np.exp(2))
        problem = oc.ControlProblem({x: u}, [u], rate + u**2 / 2, initial=[9], t_span=(0, 1))
        assert np.isclose(oc.optimize(problem).cost, 9 - 1 / 6)


def test_no_other_answer_rests_on_the_continuation():
    with pytest.raises(ValueError, match="read at 4, outside"):
        SQUARE([0, 4])
    assert np.isnan(oc.Function(SQUARE(x), [x])(4))
    problem = oc.ControlProblem({x: u}, [u], SQUARE(x) + u**2, initial=[1], t_span=(0, 1))
    assert np.isclose(oc.optimize(problem, guess={x: 50}).cost, np.tanh(1))
    for outside in ({"final": {x: 5}}, {"terminal_cost": IDENTITY(x + 9)}):
        with pytest.raises(oc.SolverError, match="outside its axis"):
            oc.optimize(problem.replace(**outside))
    with pytest.raises(ValueError, match="On the grid a table is read at -4"):
        oc.solve_hjb(problem, {x: (-4, 2, 41)})
    with pytest.raises(ValueError, match="read at 10, outside"):
        oc.lqr(oc.linearize(problem, [10]))
    with pytest.raises(oc.SolverError):
        oc.steady_state(oc.ODE({x: 20 - SQUARE(x)}), [1.0])
