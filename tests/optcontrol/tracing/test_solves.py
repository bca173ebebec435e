"""Whole solves of traced functions."""

import math
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import sympy as sp
from scipy import interpolate, sparse

import optcontrol as oc
from optcontrol.backends.llvm.function import NativeFunction
from optcontrol.integrate.tracing import costs

from .probing import Probe, assert_faithful

RNG = np.random.default_rng(0)
A = RNG.normal(size=(6, 6))
RATE = 1.0


def compiled(*arguments, **options):
    """Solve, and fail with the reason if that would be eager."""
    sol = oc.solve(*arguments, **options)
    assert (sol.stats.backend, sol.stats.eager_reason) == ("llvm", None)
    return sol


def assert_like_eager(*arguments, rtol=1e-7, **options):
    sol, eager = compiled(*arguments, **options), oc.solve(*arguments, backend="numpy", **options)
    np.testing.assert_allclose(sol.y_final, eager.y_final, rtol=rtol, atol=1e-9)
    return sol, eager


def test_changed_numbers_are_seen_and_make_the_same_graph(monkeypatch):
    holder, weights, table = types.SimpleNamespace(k=2.0), np.array([1.0, 3.0]), [[0, 1], [0, 2]]
    gain, spline = 1.0, interpolate.CubicSpline([0, 1, 2], [0, 1, 0])

    def field(t, y):
        return RATE * holder.k * weights * y * gain + np.interp(t, *table) + spline(t)

    before = Probe(field, [1.0, 1.0]).traced
    monkeypatch.setitem(globals(), "RATE", 0.0)
    assert Probe(field, [1.0, 1.0]).traced is before
    monkeypatch.setitem(globals(), "RATE", 3)
    holder.k, weights[0], gain, table[:] = 3.0, 0.0, 3.0, [[0, 1, 2, 4], [1, 0, 3, 3]]
    spline = interpolate.CubicSpline(np.arange(9), RNG.normal(size=9))
    assert Probe(field, [1.0, 1.0]).traced is before
    assert_faithful(field, [1.0, 1.0])


def test_a_rebound_helper_is_seen():
    def field(t, y):
        return helper(y)

    for helper in (np.sin, np.cos, lambda y: -y):
        assert_faithful(field, [1.0])
        assert callable(helper)


def masked(t, y):
    dy = np.zeros_like(y)
    dy[y > 0] = y[y > 0] ** 3
    dy[1:] += y[:-1] * y.max()
    return dy


SPLINE = interpolate.CubicSpline(np.arange(-2, 3), RNG.normal(size=5))
BANDED = sparse.csr_array(np.triu(np.tril(A, 1), -1))


@pytest.mark.parametrize(
    ("field", "y0"),
    [
        (lambda t, y: np.tanh(A @ y) * np.roll(y, 1) / np.linalg.norm(y), A[0]),
        (lambda t, y: np.sin(y[:, None] - y).sum(1) + np.cumsum(y) * np.prod(y), A[0]),
        (lambda t, y: SPLINE(y) * (BANDED @ y) + np.interp(y, [-1, 0, 1], [0, 2, 1]), A[0]),
        (lambda t, y: np.linalg.solve(np.diag(9 + y) + A, y) * math.sqrt(t + y[0] ** 2), A[0]),
        (lambda t, z: np.exp(1j * abs(z)) * (A @ z) / (3 + z.conj()), A[0] + 0j),
        (lambda t, p: p @ p.T - np.where(p > t, p, 0), A),
        (masked, np.zeros(50)),
    ],
)
def test_the_exact_jacobian_is_that_of_differences(field, y0):
    probe = Probe(field, y0)
    program, pattern = probe.traced.equations.jacobian
    t, y = next(probe.points(1))
    exact = np.zeros((len(y), len(y)))
    exact[pattern] = NativeFunction(program, 1 + len(y), 1)(np.r_[t, y][:, None], probe.data)[:, 0]
    steps = 1e-6 * np.eye(len(y))
    differences = [(probe.plain(t, y + h) - probe.plain(t, y - h)) / 2e-6 for h in steps]
    np.testing.assert_allclose(exact, np.transpose(differences), rtol=1e-6, atol=1e-7)


def oscillators(t, y, k):
    x, v = y[..., 0], y[..., 1]
    return np.stack([v, -k * np.sin(x) - np.where(v > 0, 0.1, 0.2) * v**3], axis=-1)


def test_an_ensemble_equals_its_single_solves():
    y0, k = RNG.normal(size=(19, 2)), np.linspace(1, 2, 19)
    options = {"method": "tsit5", "batch_dims": 1, "params": {"k": k}}
    singles = [
        compiled(oscillators, (0, 3), start, method="tsit5", params={"k": own}).y_final
        for start, own in zip(y0, k, strict=True)
    ]
    with ThreadPoolExecutor(2) as executor:
        for more in ({"threads": 1}, {"threads": 3}, {"executor": executor, "chunks": 3}):
            sol = compiled(oscillators, (0, 3), y0, **options, **more)
            np.testing.assert_allclose(sol.y_final, singles, rtol=1e-9)


def test_threads_trace_at_once():
    def solve(k):
        def field(t, y):
            dy = np.zeros(3)
            for i in range(150):
                dy[i % 3] -= k * y[i % 3] / 50 if t < 9 else 0
            return dy

        return compiled(field, (0, 1), np.ones(3), method="tsit5").y_final[0]

    rates = np.linspace(0, 2, 24)
    with ThreadPoolExecutor(6) as pool:
        np.testing.assert_allclose(list(pool.map(solve, rates)), np.exp(-rates), rtol=1e-7)


def test_signals_and_feedback_reach_a_function_as_keywords():
    params = {
        "push": oc.Signal([0, 1, 2], [0.0, 1.0, -1.0]),
        "u": oc.Feedback(lambda t, y: -np.clip(y[0], -0.5, 0.5)),
        "c": 0.1,
    }
    field = lambda t, y, push, u, c: [y[1], push + u - c * y[1]]  # noqa: E731
    assert_like_eager(field, (0, 2), [1.0, 0.0], params=params, method="rk4", dt=0.1)


def test_events_are_compiled():
    events = [oc.Event(lambda t, y: y[0], terminal=True), lambda t, y: math.cos(9 * t)]
    sol, _ = assert_like_eager(lambda t, y: [y[1], -2], (0, 9), [1.0, 0.0], events=events)
    assert sol.t[-1] == pytest.approx(1)


def test_a_symbolic_system_takes_python_events_and_feedback():
    x, u = sp.symbols("x u")
    sol, _ = assert_like_eager(
        oc.ODE({x: u}),
        (0, 9),
        [1.0],
        params={u: oc.Feedback(lambda t, y: -2 * y[0])},
        events=[oc.Event(lambda t, y: y[0] - 0.5, terminal=True), x - 0.7],
        method="tsit5",
    )
    assert sol.t[-1] == pytest.approx(math.log(2) / 2)


def test_a_python_feedback_is_not_part_of_a_semilinear_methods_linear_term():
    x, u = sp.symbols("x u")
    law = oc.Feedback(lambda t, y: -2 * y[0])
    sol = oc.solve(
        oc.ODE({x: u - x}), (0, 0.1), [1.0], params={u: law}, method="imex_euler", dt=0.1
    )
    assert sol.y_final[0] == pytest.approx((1 - 0.2) / (1 + 0.1))


@pytest.mark.parametrize("form", [np.asarray, sparse.csc_array])
def test_a_given_jacobian_is_the_one_that_is_used(form):
    matrix = np.array([[-2.0, 1.0], [0.0, -1.0]])
    rough = form(np.array([[-1.5, 0.0], [0.5, 0.0]]))
    options = {"method": "rodas4", "dt": 0.5, "jacobian": lambda t, y: rough * (1 + t)}
    assert_like_eager(lambda t, y: matrix @ y, (0, 1), [1.0, 1.0], **options)


def test_a_float32_state_stays_float32():
    sol, _ = assert_like_eager(lambda t, y: -y, (0, 1), np.ones(2, np.float32), rtol=1e-4)
    assert sol.y.dtype == np.float32


def robertson(t, y):
    return [
        1e4 * y[1] * y[2] - 0.04 * y[0],
        0.04 * y[0] - 1e4 * y[1] * y[2] - 3e7 * y[1] ** 2,
        3e7 * y[1] ** 2,
    ]


BALANCED = A - A.mean(1, keepdims=True)
FIXED = {"method": "euler", "dt": 0.25}
ENDS = {
    "equilibrium": (lambda t, y: BALANCED @ y, np.full(6, 0.3), FIXED),
    "rest": (lambda t, y: np.sin(y) + np.exp(y) - 1, np.zeros(2), FIXED),
    "rest at a root": (lambda t, y: [math.sqrt(y[0]), y[1] ** 3 - 0.3**3], [0.0, 0.3], FIXED),
    "stiff": (robertson, [1.0, 0.0, 0.0], {"method": "rodas4"}),
    "stiff balance": (lambda t, y: 1e12 * (np.cos(y) - y), [0.0], {"method": "rodas4"}),
    "switch in time": (
        lambda t, y: y * (math.sin(math.pi * t / 1e9) ** 3 > 0),
        [1.0],
        {"method": "euler", "dt": 5e8},
    ),
    "switch in state": (lambda t, y: np.sign(np.exp(y) - np.exp(0.3)), np.full(2, 0.3), FIXED),
    "blow-up": (lambda t, y: y**2, [1.0], {"on_failure": "status", "method": "tsit5"}),
    "overflow": (lambda t, y: np.exp(y), [9.0], {"on_failure": "status", **FIXED}),
    "failed row": (
        lambda t, y: -np.sqrt(y),
        [1.0, -1.0, 1e30],
        {"on_failure": "status", "batch_dims": 1, **FIXED},
    ),
}


@pytest.mark.parametrize("name", ENDS)
def test_the_check_at_the_ends_accepts_a_faithful_trace(name):
    field, y0, options = ENDS[name]
    compiled(field, (0, 1 if options.get("dt") == 0.25 else 1e9), y0, **options)


def test_the_check_at_the_ends_rejects_a_trace_that_differs():
    def field(t, y):
        whole = np.where(y > 0, 1, 0)  # integers to numpy, but not to the tracer
        whole[0] = 0.5
        return whole * y

    sol = oc.solve(field, (0, 1), [1.0], **FIXED)
    assert (sol.stats.backend, sol.y_final[0]) == ("numpy", 1.0)


def test_seven_branches_in_a_row_compile():
    def field(t, y):
        for k in range(7):
            if y[k] > 0:
                y[k] *= t
        return y

    assert_faithful(field, np.zeros(7))


def chain(t, y):
    for k in range(600):
        y = y + 1e-3 * np.sin(y + k)
    return y


@pytest.mark.parametrize(("y0", "batch_dims"), [(np.zeros(1), 0), (np.zeros((2, 1)), 1)])
def test_a_deep_graph_needs_no_recursion(y0, batch_dims):
    assert_faithful(chain, y0, batch_dims, count=2)


def test_a_long_function_is_compiled_only_for_a_long_solve(monkeypatch):
    monkeypatch.setattr(costs, "_MOST_OPERATIONS", 1)
    field = lambda t, y: [y[1] * y[1] / y[1], -y[0]]  # noqa: E731
    short = oc.solve(field, (0, 1), [1.0, 1.0], method="tsit5")
    assert "so few steps" in short.stats.eager_reason
    eager = oc.solve(field, (0, 1), [1.0, 1.0], method="tsit5", backend="numpy")
    np.testing.assert_array_equal(short.y, eager.y)
    compiled(field, (0, 100), [1.0, 1.0], method="tsit5")
    compiled(field, (0, 1), [1.0, 1.0], method="tsit5", backend="llvm")


def test_products_of_large_matrices_are_left_to_numpy():
    matrix = RNG.normal(size=(250, 250)) / 50
    stiff = oc.solve(lambda t, y: matrix @ y, (0, 1), matrix[0], method="rodas4", dt=1)
    assert stiff.stats.backend == "llvm"
    product = oc.solve(lambda t, y: matrix @ y, (0, 1), matrix[:, :20], method="euler", dt=1)
    assert "multiplies matrices" in product.stats.eager_reason


@pytest.mark.parametrize(
    "bounded", [lambda x: np.clip(x, 0, 5), lambda x: min(5, x), np.tanh, lambda x: np.exp(-x)]
)
def test_an_overflow_that_saturates_leaves_the_jacobian_finite(bounded):
    def field(t, y):
        return [bounded(np.exp(y[1])) - 1e4 * y[0], 1e3]

    solution = oc.solve(field, (0, 3), [1, 0], method="rodas4", backend="llvm")
    assert 1e4 * solution.y_final[0] == pytest.approx(bounded(np.inf), abs=1e-5)
