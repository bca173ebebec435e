"""Matrices and indexed bases as states, parameters and keys."""

import pickle

import numpy as np
import pytest
import sympy as sp
import torch
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from scipy.linalg import expm, solve_continuous_are

import optcontrol as oc

t, a, b, c = sp.symbols("t a b c")
i, j = sp.symbols("i j", integer=True)
x, k = sp.IndexedBase("x"), sp.IndexedBase("k")
X, A = sp.MatrixSymbol("X", 2, 1), sp.MatrixSymbol("A", 2, 2)
MATRIX, START = np.array([[-1.0, 2.0], [-0.5, -0.25]]), np.array([1.0, 3.0])
END = expm(MATRIX) @ START


def solve(system, y0, params=None, **options):
    return oc.solve(system, (0, 1), y0, params=params, t_eval=[0, 0.5, 1], **options)


def linear_systems():
    """Spellings of y′ = M y, each with the keys for y and M."""
    row = sp.Sum(k[i, j] * x[j], (j, 0, 1))
    yield "entries", {x[n]: row.subs(i, n) for n in range(2)}, x, k
    yield "base", {x: [row.subs(i, n) for n in range(2)]}, x, k
    m, n = sp.symbols("m n", cls=sp.Idx, range=2)
    yield "Idx", {x[m]: sp.Sum(k[m, n] * x[n], n)}, x, k
    z = sp.IndexedBase("z", shape=(2,))
    yield "shape", {z[i]: sp.Sum(A[i, j] * z[j], (j, 0, 1))}, z, A
    yield "MatrixSymbol", {X: A * X}, X, A
    yield "algebra", {X: (X.T * (A.T + sp.Identity(2))).T - A.inv() * (A * X).as_explicit()}, X, A
    yield "elements", {X[n, 0]: (A[n, :] * X) for n in range(2)}, X, A
    Y, M = sp.Matrix([a, b]), sp.Matrix(2, 2, sp.symbols("m:4"))
    yield "immutable", {Y.as_immutable(): M * Y}, Y.as_immutable(), M.as_immutable()
    yield "pairs", [(Y, M * Y)], (a, b), M.as_immutable()
    yield "tuple", {(a, b): A * Y}, (a, b), A
    Q = sp.ImmutableMatrix([sp.Function(name)(t) for name in "qr"])
    yield "functions", {Q: A * Q}, Q, A


@pytest.mark.parametrize(
    ("rates", "state", "matrix"), [pytest.param(*case, id=name) for name, *case in linear_systems()]
)
def test_spellings_of_a_linear_system(rates, state, matrix):
    system = pickle.loads(pickle.dumps(oc.ODE(rates)))
    sol = solve(system, {state: START}, {matrix: MATRIX})
    assert_allclose(sol.y_final, END, rtol=1e-7)
    assert_allclose(np.transpose(sol[state]) if type(state) is tuple else sol[state], sol.y)
    assert_allclose(sol[system.states[1]], sol.y[:, 1])
    assert_allclose(sol[matrix][1], MATRIX)


@pytest.mark.parametrize(
    ("y0", "params"),
    [
        (sp.Matrix(START), {A: sp.Matrix(MATRIX)}),
        (START[:, None], {"A": MATRIX.tolist()}),
        ({"X": sp.Matrix(START)}, {A[m, n]: MATRIX[m, n] for m, n in np.ndindex(2, 2)}),
        ({X: START[:, None]}, {"A[0, 1]": 2, A: MATRIX * [[1, 0], [1, 1]]}),
        ({X[1, 0]: 3, X: 1}, {A: MATRIX}),
        ({"X[0, 0]": 1, X[1]: 3.0}, {A: [[oc.Signal([0, 1], [-1, -1]), 2], [-0.5, -0.25]]}),
    ],
)
def test_ways_to_give_values(y0, params):
    assert_allclose(solve(oc.ODE({X: A * X}), y0, params).y_final, END, rtol=1e-7)


def test_a_batch_goes_in_the_leading_axes():
    scales, starts = np.array([0.5, 1, 2]), np.array([START, 2 * START])
    sol = solve(oc.ODE({X: A * X}), {X: starts[:, None]}, {A: scales[:, None, None] * MATRIX})
    exact = [[expm(s * MATRIX) @ start for s in scales] for start in starts]
    assert_allclose(sol["X"][-1], exact, rtol=1e-6)
    assert_allclose(sol[A * X][0, 1, 2], 4 * MATRIX @ START)
    assert_allclose(sol[X.T * X], (sol.y**2).sum(-1))
    labels = sol.plot(X, ax=Figure().subplots()).get_legend_handles_labels()[1]
    assert labels == ["$X$[0]", "$X$[1]"]


@pytest.mark.parametrize("backend", ["llvm", "torch"])
def test_gradients_by_whole_tensors(backend):
    given = [torch.tensor(value, requires_grad=True) for value in (MATRIX, START)]
    sol = solve(oc.ODE({X: A * X}), {X: given[1]}, {A: given[0]}, backend=backend)
    exact = torch.autograd.grad((torch.matrix_exp(given[0]) @ given[1]).sum(), given)
    torch.testing.assert_close(
        torch.autograd.grad(sol[X][-1].sum(), given), exact, atol=1e-6, rtol=0
    )


def test_a_square_matrix_of_states():
    P = sp.MatrixSymbol("P", 2, 2)
    sol = solve(oc.ODE({P: A * P}), np.eye(2), {A: MATRIX}, backend="numpy")
    assert_allclose(sol[P][-1], expm(MATRIX), rtol=1e-7)
    assert_allclose(sol[sp.Determinant(P)], np.exp(np.trace(MATRIX) * sol.t), rtol=1e-7)
    assert_allclose(sol[sp.Trace(P) + 1][0], 3)


def test_matrix_feedback_and_events():
    U = sp.MatrixSymbol("U", 2, 1)
    params = {U: oc.Feedback(A * X), A: MATRIX}
    sol = solve(oc.ODE({X: U}), START, params, backend="numpy")
    assert_allclose(sol[U][-1], MATRIX @ END, rtol=1e-7)
    stop = oc.Event(X.T * X - sp.Matrix([11]), terminal=True)
    sol = solve(oc.ODE({X: A * X}), START, {A: MATRIX}, events=stop, backend="numpy")
    assert sol.y_final @ sol.y_final == pytest.approx(11)


def test_a_stencil_with_its_ends():
    u = sp.IndexedBase("u", shape=(5,))
    inside = u[i - 1] - 2 * u[i] + u[i + 1]
    system = oc.ODE({u[i]: sp.Piecewise((0, sp.Eq(i, 0) | sp.Eq(i, 4)), (inside, True))})
    assert system.rates == (0, *(inside.subs(i, n) for n in (1, 2, 3)), 0)


def test_sums_and_products_follow_sympy():
    nested = sp.Sum(k[i, j], (j, 0, i), (i, 0, 1))
    assert oc.ODE({a: nested}).rates == (k[0, 0] + k[1, 0] + k[1, 1],)
    for fold in (sp.Sum, sp.Product):
        for last in range(-1, 5):
            rate = fold(a + j, (j, 3, last))
            assert sp.cancel(oc.ODE({a: rate}).rates[0] - rate.doit()) == 0


def test_entries_are_parameters_in_the_order_of_their_indices():
    system = oc.ODE({a: c * sp.Sum(k[j], (j, 0, 11))})
    assert system.parameters == (c, *(k[n] for n in range(12)))


def test_hamiltonians():
    P, q, p = sp.MatrixSymbol("P", 2, 1), sp.IndexedBase("q"), sp.IndexedBase("p")
    stiffness = np.array([[2.0, -1], [-1, 3]])
    exact = expm(np.block([[np.zeros((2, 2)), np.eye(2)], [-stiffness, np.zeros((2, 2))]]))
    summed = sp.Sum(p[i] ** 2 + sp.Sum(A[i, j] * q[i] * q[j], (j, 0, 1)), (i, 0, 1)) / 2
    for H, position, momentum in [((P.T * P + X.T * A * X) / 2, X, P), (summed, q, p)]:
        system = oc.Hamiltonian(H, position, momentum)
        sol = solve(system, {position: START, momentum: 0}, {A: stiffness}, backend="numpy")
        assert system.separable
        assert_allclose(sol[momentum][-1], exact[2:, :2] @ START, rtol=1e-7)
        assert_allclose(system.energy(sol), START @ stiffness @ START / 2, rtol=1e-7)


def test_a_lagrangian_with_indexed_parameters():
    Q = sp.Matrix([sp.Function(name)(t) for name in "qr"])
    L = sp.Sum(k[j], (j, 0, 1)) * Q.diff(t).T * Q.diff(t) / 2
    system = oc.Hamiltonian.from_lagrangian(L, Q)
    y0 = {Q.as_immutable(): 0, Q.diff(t).as_immutable(): START}
    assert_allclose(solve(system, y0, {k: [1, 2]}, backend="numpy").y_final, [1, 3, 3, 9])


def test_boundary_values():
    system, params = oc.ODE({X: A * X}), {A: MATRIX}
    for ends in [({X: START}, {}), ({X[0]: 1}, {X[1]: END[1]}), ([], sp.Eq(X, sp.Matrix(END)))]:
        sol = oc.solve_bvp(system, (0, 1), *ends, params=params, guess={X: [1, 2]})
        assert_allclose(sol[X][[0, -1]], [START, END], rtol=1e-7)


def test_optimal_control():
    U = sp.MatrixSymbol("U", 2, 1)
    riccati = solve_continuous_are(MATRIX, *[np.eye(2)] * 3)
    problem = oc.ControlProblem(
        {X: A * X + U},
        U,
        running_cost=X.T * X + U.T * U,
        terminal_cost=X.T * sp.Matrix(riccati) * X,
        t_span=(0, 1),
        initial={X: START},
        bounds={U: (-50, [60, None])},
    )
    assert list(problem.bounds.values())[2:] == [(-50, 60), (-50, sp.oo)]
    best = oc.optimize(problem, params={A: MATRIX})
    assert best.cost == pytest.approx(START @ riccati @ START, rel=1e-6)
    assert_allclose(best[U], -best["X"] @ riccati, atol=1e-4)


@pytest.mark.parametrize(
    ("rates", "message"),
    [
        ({X: sp.Matrix([1, 2, 3])}, r"X has shape \(2, 1\), but is given one of \(3, 1\)"),
        ({X: A}, r"X has shape \(2, 1\), but is given one of \(2, 2\)"),
        ({a: A * X}, r"Expected a scalar, but A\*X has shape \(2, 1\)"),
        ({a: k[i]}, r"indices of k\[i\] must be integers"),
        ({x[i]: 1}, r"index i of the state x\[i\] has no range"),
        ({x: 1}, "shape of x is not known"),
        ({a: sp.IndexedBase("k", shape=(2,))[2]}, r"k\[2\] lies outside the shape \(2,\)"),
        ({a: sp.Sum(k[j], (j, 0, i))}, "limits of .* must be integers"),
        ({a: 2 * k}, "needs an index"),
        ({sp.MatrixSymbol("Z", i, 1): 0}, "shape of Z is not known"),
        ({X: X, X[0]: 1}, "more than one rate"),
        ({x[0]: sp.Symbol("x")}, "Two different symbols are called x"),
        ({sp.ImmutableMatrix([a, 1]): 0}, "A state must be"),
    ],
)
def test_systems_that_do_not_fit(rates, message):
    with pytest.raises((TypeError, ValueError), match=message):
        oc.ODE(rates)


@pytest.mark.parametrize(
    ("y0", "params", "message"),
    [
        (START, {k: np.ones(3)}, r"k has shape \(2,\), but its value has shape \(3,\).*shape="),
        (START, {k: np.ones((2, 5))}, "batch goes in the leading axes"),
        (START, {k[0]: 1}, r"parameter k\[1\] has no value"),
        (START, {k: 1, k[2]: 1}, r"k\[2\]"),
        (START, {k: [1j, 1]}, "complex"),
        (START, {k: oc.Signal([0, 1], [0, 1])}, "a list with a value for each entry"),
        (START, {(k[0], k[0]): 1}, "distinct variables"),
        (START, {sp.IndexedBase("k", shape=(2,)): 1}, "Two different symbols are called k"),
        ({x: [1, 2, 3]}, {k: 1}, r"x has shape \(2,\)"),
        ({x[0]: 1}, {k: 1}, r"y0 has no value for x\[1\]"),
        (sp.Matrix([1, 2, 3]), {k: 1}, "must hold the 2 states"),
    ],
)
def test_values_that_do_not_fit(y0, params, message):
    with pytest.raises((TypeError, ValueError), match=message):
        solve(oc.ODE({x: [k[0], k[1]]}), y0, params)


def test_binding_compares_each_symbol_a_few_times(monkeypatch):
    states, constants = sp.symbols("s:300"), sp.symbols("r:300")
    system, equal, calls = oc.ODE(dict(zip(states, constants, strict=True))), sp.Expr.__eq__, []
    monkeypatch.setattr(sp.Symbol, "__eq__", lambda *pair: calls.append(1) or equal(*pair))
    params = {constant: n for n, constant in enumerate(constants)}
    sol = solve(system, dict.fromkeys(states, 0), params, backend="numpy", method="euler", dt=1)
    assert len(calls) < 3000
    assert_allclose(sol.y_final, range(300))
