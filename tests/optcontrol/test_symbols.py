"""What may be written in a symbolic system, and how it is lowered."""

import mpmath
import numpy as np
import pytest
import sympy as sp
import torch

import optcontrol as oc

t, x, y, a = sp.symbols("t x y a")


def rate_of(expression, values, backend, **options):
    """An expression's values, read off one Euler step."""
    y0 = np.column_stack([values, np.zeros(len(values))]).astype(np.asarray(values).dtype)
    system = oc.ODE({x: 0, y: expression})
    return oc.solve(system, (0, 1), y0, method="euler", dt=1, backend=backend, **options).y_final[
        :, 1
    ]


EXPRESSIONS = [
    sp.Max(x, 0) + sp.Min(x, 1, x**2),
    sp.sqrt(2) * x + sp.pi,
    sp.Heaviside(x) + 2 * sp.Heaviside(x, 0) + sp.sign(x),
    sp.Abs(x) ** sp.Rational(1, 3) + 2**x + x**-0 + (x**2 + 1) ** -2.5,
    sp.Integer(3),
    sp.Piecewise((1, (x > 0) & (x < 1)), (2, (x < -1) | sp.Eq(x, 0)), (x, ~(x > 2)), (0, True)),
    sp.Mod(x, 0.7) + sp.floor(x) + sp.ceiling(x) + sp.sinc(x),
    sp.atan2(x, 2) + sp.erf(x) + sp.tanh(x) + sp.asinh(x) + sp.tan(x) + sp.sech(x),
]


@pytest.mark.parametrize("expression", EXPRESSIONS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_expressions_are_right_on_every_back_end(expression, dtype, backend):
    values = np.array([-1.5, -0.25, 0, 0.5, 1.25, 3], dtype)
    result = rate_of(expression, values, backend)
    assert result.dtype == dtype
    expected = [float(expression.subs(x, sp.Rational(float(value)))) for value in values]
    assert result == pytest.approx(expected, abs=50 * float(np.finfo(dtype).eps))


@pytest.mark.parametrize("name", ["sin", "cos", "exp", "log", "tanh"])
def test_functions_in_simd_lanes_are_accurate_to_two_ulps(name):
    random = np.random.default_rng(0)
    values = np.concatenate([
        random.normal(size=300) * 3,
        random.normal(size=300) * 10.0 ** random.uniform(-20, 25, 300),
        np.pi / 2 * random.integers(1, 10**5, 100),
        1 + random.normal(size=50) * 1e-9,
        [1e-310, 1e305, 705, -720],
    ])  # fmt: skip
    values = {"log": abs(values), "exp": values[values < 709]}.get(name, values)
    with mpmath.workprec(200):
        exact = np.array([float(getattr(mpmath, name)(value)) for value in values])
    result = rate_of(getattr(sp, name)(x), values, "llvm", lanes=8)
    assert (abs(result - exact) <= 2 * np.spacing(abs(exact))).all()


def test_any_name_will_do(backend):
    symbols = [sp.Symbol(name) for name in ("x0", "lambda", "gamma", "E", "x y", r"\dot{q}", '%1"')]
    system = oc.ODE({symbol: -sp.Abs(symbol) * symbol for symbol in symbols})
    solution = oc.solve(system, (0, 1), np.ones(7), method="rodas4", rtol=1e-6, backend=backend)
    assert [solution[symbol][-1] for symbol in symbols] == pytest.approx([0.5] * 7, abs=1e-5)


def test_two_symbols_with_one_name_are_an_error():
    twin = sp.Symbol("x", positive=True)
    with pytest.raises(ValueError, match="Two different symbols are called x"):
        oc.ODE({x: -twin})
    with pytest.raises(ValueError, match="Two different symbols are called x"):
        oc.solve(oc.ODE({y: x}), (0, 1), [0], params={twin: 1})


def test_states_may_be_functions_and_their_derivatives():
    q = sp.Function("q")(t)
    system = oc.ODE({q: q.diff(t), q.diff(t): -q})
    solution = oc.solve(system, (0, 1), {"q": 0, q.diff(t): 1})
    assert solution[q.diff(t)] == pytest.approx(np.cos(solution.t))
    assert solution[q - sp.sin(t)] == pytest.approx(0, abs=1e-8)


@pytest.mark.parametrize(
    ("rates", "error", "message"),
    [
        ({x: "__import__('os')"}, TypeError, "sympy expression"),
        ({2 * x: x}, TypeError, "state must be"),
        ({x: sp.Function("g")(x)}, ValueError, r"g\(x\) is an undefined function"),
        ({x: sp.I * x}, ValueError, "not a real number"),
        ({x: sp.mathieuc(1, 2, x)}, ValueError, "mathieuc is not supported"),
        ({x: t}, ValueError, "time=t"),
        ({x: sp.Piecewise((1, x < 0))}, oc.SolverError, r"Piecewise\(\(1, x < 0\)\)"),
        ({x: sp.Piecewise((1, x < 1.5))}, oc.SolverError, "no branch applies"),
    ],
)
def test_what_cannot_be_evaluated_is_named(rates, error, message):
    with pytest.raises(error, match=message):
        oc.solve(oc.ODE(rates), (0, 1), [1])


@pytest.mark.parametrize("backend", ["llvm", "torch"])
@pytest.mark.parametrize(
    ("expression", "at"),
    [
        (sp.Piecewise((sp.sqrt(x), x > 0), (0, True)), -1.0),
        (sp.sqrt(x**2 + y**2) ** 2, 0.0),
        (x * sp.sqrt(x**2 + y**2), 0.0),
        (sp.floor(x) + sp.sign(x) + sp.Heaviside(x), 0.5),
    ],
)
def test_slopes_that_are_zero_are_not_nan(expression, at, backend):
    y0 = torch.tensor([at, 0], dtype=torch.float64, requires_grad=True)
    stepped = oc.step(oc.ODE({x: 0, y: expression}), 0, y0, 1.0, method="euler", backend=backend)
    assert torch.autograd.grad(stepped[1], y0)[0][0] == 0


def test_quadratic_drag_from_rest_has_a_jacobian(backend):
    speed = sp.sqrt(x**2 + y**2)
    system = oc.ODE({x: -speed * x, y: 1 - speed * y})
    end = oc.solve(system, (0, 1), [0, 0], method="rodas4", rtol=1e-6, backend=backend).y_final
    assert end == pytest.approx([0, np.tanh(1)], abs=1e-5)


def lorenz96(n):
    s = sp.symbols(f"s:{n}")
    return oc.ODE({s[i]: (s[(i + 1) % n] - s[i - 2]) * s[i - 1] - s[i] + 8 for i in range(n)})


@pytest.mark.parametrize(
    ("size", "method"),
    [(12, "radau5"), (200, "rk4")]
    + [(40, m) for m in ("dop853", "rodas4", "gauss4", "imex_euler", "exponential_euler")],
)
def test_states_in_memory_agree_with_numpy(size, method):
    def field(t, y):
        return (np.roll(y, -1, -1) - np.roll(y, 2, -1)) * np.roll(y, 1, -1) + 8

    y0 = 8 + np.random.default_rng(0).normal(size=(3, size))
    options = {"method": method, "dt": 0.05, "t_eval": [0.07, 0.2]}
    expected = oc.solve(oc.Semilinear(-1, field), (0, 0.2), y0, batch_dims=1, **options).y
    assert oc.solve(lorenz96(size), (0, 0.2), y0, **options).y == pytest.approx(expected, abs=1e-8)
    if method == "rodas4":
        alone = oc.solve(lorenz96(size), (0, 0.2), y0[0], **options).y
        assert alone == pytest.approx(expected[:, 0], abs=1e-8)


@pytest.mark.parametrize("method", ["imex_euler", "exponential_euler"])
def test_a_large_sparse_matrix_with_pivoting(method):
    from scipy.linalg import expm

    random, n = np.random.default_rng(1), 60
    band = np.triu(np.tril(random.normal(size=(n, n)), 2), -3) + np.eye(n)
    order = random.permutation(n)
    matrix, s, y0 = band[order][:, order], sp.Matrix(sp.symbols(f"s:{n}")), random.normal(size=n)
    system = oc.ODE(dict(zip(s, sp.SparseMatrix(matrix) * s, strict=True)))
    step = np.linalg.inv(np.eye(n) - matrix) if method == "imex_euler" else expm(matrix)
    assert oc.step(system, 0, y0, 1.0, method=method) == pytest.approx(step @ y0, abs=1e-8)


def test_a_notebook_shows_which_equations_are_algebraic():
    shown = oc.DAE({x: y}, algebraic={y: x + y - 1}, time=t)._repr_latex_()
    assert r"\frac{d}{dt} x &= y \\ 0 &= x + y - 1" in shown


def test_poisson_brackets():
    q1, q2, p1, p2 = sp.symbols("q1 q2 p1 p2")
    kepler = oc.Hamiltonian((p1**2 + p2**2) / 2 - 1 / sp.sqrt(q1**2 + q2**2), [q1, q2], [p1, p2])
    assert kepler.poisson_bracket(q1 * p2 - q2 * p1, kepler.H) == 0
    assert (kepler.poisson_bracket(q1, p1), kepler.poisson_bracket(q1, kepler.H)) == (1, p1)
    assert kepler.separable


def test_a_double_pendulum_from_its_lagrangian():
    top, low = sp.Function("top")(t), sp.Function("low")(t)
    u, w = top.diff(t), low.diff(t)
    kinetic, potential = (
        u**2 + w**2 / 2 + u * w * sp.cos(top - low),
        -a * (2 * sp.cos(top) + sp.cos(low)),
    )
    system = oc.Hamiltonian.from_lagrangian(kinetic - potential, [top, low])
    start = {top: 1, low: -0.5, u: 0.3, w: 2}
    solution = oc.solve(system, (0, 5), start, params={a: 9.8}, method="gauss4", dt=0.002)
    assert (solution[u][0], solution[w][0]) == pytest.approx((0.3, 2))
    assert np.gradient(solution[low], solution.t)[1:-1] == pytest.approx(
        solution[w][1:-1], abs=5e-3
    )
    assert system.energy(solution) == pytest.approx(solution[kinetic + potential][0], abs=1e-7)
    assert not system.separable


def test_legendre_transforms():
    q, w = sp.Function("q")(t), sp.Function("w")(t)
    relativistic = oc.Hamiltonian.from_lagrangian(-sp.sqrt(1 - q.diff(t) ** 2) + q, [q])
    assert oc.solve(relativistic, (0, 2), [0, 0]).y_final == pytest.approx([np.sqrt(5) - 1, 2])
    unevaluated = oc.Hamiltonian.from_lagrangian(sp.Derivative(2 * q, t) ** 2 / 2, [q])
    assert unevaluated.rates == (unevaluated.p[0] / 4, 0)
    with pytest.raises(ValueError, match=r"degenerate in q\(t\)"):
        oc.Hamiltonian.from_lagrangian(q + w.diff(t) ** 2 / 2, [q, w])
