"""Every linear solver gives what dense algebra does, compiled and eagerly."""

import ctypes
import gc
import weakref
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import scipy.linalg
import torch
from scipy import sparse
from scipy.sparse.linalg import splu

import optcontrol as oc
from optcontrol.backends.eager import DenseMatrix
from optcontrol.backends.llvm.emitter import Array, Emitter
from optcontrol.backends.llvm.host import NativeCode, address_of
from optcontrol.backends.llvm.ir import POINTER, VOID
from optcontrol.backends.llvm.linear.callbacks import solving_with
from optcontrol.backends.llvm.linear.solvers import solver_for
from optcontrol.backends.llvm.vectors import Vector, components
from optcontrol.backends.sparse.systems import ShiftedPattern
from optcontrol.linalg.jacobians import Jacobians
from optcontrol.linalg.matrix_free import MatrixFreeJacobian
from optcontrol.systems.layout import FLOAT64

REAL, PAIR, COUPLED = ((0.7,),), ((0.4, 0.3), (-0.3, 0.4)), ((0.5, 0.2), (0.0, 0.5))


def mesh(side):
    line = sparse.diags_array([1.0, -2, 1], offsets=[-1, 0, 1], shape=(side, side))
    return sparse.kronsum(line, line).toarray()


def matrices(name):
    """A Jacobian for each of two rows, with one pattern, and a mass matrix."""
    random, mass = np.random.default_rng(0), None
    pattern = {
        "mesh": lambda: mesh(14) != 0,
        "band": lambda: np.triu(np.tril(np.ones((60, 60), bool), 2), -1),
        "scattered": lambda: random.random((70, 70)) < 0.04,
        "arrow": lambda: np.eye(150, dtype=bool) | (np.outer(*[np.arange(150)] * 2) == 0),
        "constrained": lambda: np.block([[mesh(6), np.eye(36, 9)], [np.eye(9, 45)]]) != 0,
    }[name]()
    if name == "constrained":
        mass = np.arange(36), np.arange(36), random.uniform(1, 2, 36)
    return pattern, 3 * random.normal(size=(2, *pattern.shape)) * pattern, mass


def whole(jacobian, block, mass):
    weights = sparse.coo_array((mass[2], mass[:2]), jacobian.shape).toarray() if mass else None
    own = np.eye(len(jacobian)) if weights is None else weights
    return np.kron(np.eye(len(block)), own) - np.kron(block, jacobian)


def solved_in_a_kernel(kind, pattern, jacobians, block, mass, b):
    """With a row in each lane. b is (stages, n, rows)."""
    size, places, lanes = len(pattern), np.nonzero(pattern), len(jacobians)

    def write():
        emitter = Emitter(lanes)
        with emitter.function("solve", VOID, [POINTER] * 3) as function:
            entries, x = (Array(emitter, pointer) for pointer in function.args[:2])
            emitter.workspace = function.args[2]
            solver = solver_for(ShiftedPattern.of(size, places, block, mass), entries, kind, True)
            solver.setup(1.0)
            found = solver.solve([Vector.read(x, size, k * size) for k in range(len(block))])
            for i, values in components(found):
                for k, value in enumerate(values):
                    x[k * size + i] = value
            emitter.builder.ret_void()
        return emitter, {"workspace": [emitter.workspace_size]}

    code = NativeCode(repr((kind, pattern.tobytes(), block, mass, lanes)), write)
    arrays = jacobians[:, *places].T.copy(), b.copy(), np.zeros(*code.facts["workspace"])
    with solving_with(None) as factors:
        ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3)(code.address("solve"))(
            *map(address_of, arrays)
        )
    assert factors.error is None
    return arrays[1], len(factors._solvers)


@pytest.mark.parametrize(
    ("kind", "name", "block", "lanes"),
    [
        ("sparse", "mesh", REAL, 1),
        ("sparse", "mesh", PAIR, 2),
        ("sparse", "scattered", COUPLED, 1),
        ("sparse", "arrow", REAL, 1),
        ("sparse", "constrained", REAL, 2),
        ("dense", "constrained", PAIR, 1),
        ("banded", "band", REAL, 2),
        ("banded", "band", PAIR, 1),
        ("banded", "constrained", REAL, 2),
        ("python", "scattered", PAIR, 2),
    ],
)
def test_compiled_solvers_agree_with_numpy(kind, name, block, lanes):
    pattern, jacobians, mass = matrices(name)
    b = np.random.default_rng(1).normal(size=(len(block), len(pattern), lanes))
    x, called_back = solved_in_a_kernel(kind, pattern, jacobians[:lanes], block, mass, b)
    for row in range(lanes):
        exact = np.linalg.solve(whole(jacobians[row], block, mass), b[..., row].ravel())
        assert x[..., row].ravel() == pytest.approx(exact, abs=1e-8 * abs(exact).max())
    assert called_back == (lanes if kind == "python" else 0)


@pytest.mark.parametrize("pivot", [0.0, 1e-13])
def test_a_row_whose_planned_pivots_fail_goes_to_superlu(pivot):
    pattern, jacobians, _ = matrices("mesh")
    jacobians[1, *np.diag_indices(len(pattern))] = 1 - pivot
    b = np.ones((1, len(pattern), 2))
    x, called_back = solved_in_a_kernel("sparse", pattern, jacobians, ((1.0,),), None, b)
    assert called_back == 1
    for jacobian, own in zip(jacobians, x[0].T, strict=True):
        assert own - jacobian @ own == pytest.approx(1, abs=1e-9)


@pytest.mark.parametrize("block", [REAL, PAIR, COUPLED])
@pytest.mark.parametrize("kind", ["auto", "dense", "banded", "sparse", "krylov", "products"])
def test_eager_solvers_agree_with_numpy(kind, block):
    pattern, jacobians, mass = matrices("constrained")
    if kind == "products":
        free = MatrixFreeJacobian(FLOAT64, DenseMatrix(FLOAT64, jacobians), 1e-12)
        jacobian = free.solved_by(oc.Krylov(restart=90, rtol=1e-12), np.empty((2, len(pattern))))
    else:
        (chosen := Jacobians()).configure(kind, None)
        jacobian = chosen.as_chosen(DenseMatrix(FLOAT64, jacobians), 1e-12)
    b, h = np.random.default_rng(1).normal(size=(len(block), 2, len(pattern))), np.c_[[1, 0.5]]
    x = np.array(jacobian.shifted(h, block, mass)(list(b)))
    for row in range(2):
        residual = whole(h[row] * jacobians[row], block, mass) @ x[:, row].ravel()
        assert residual == pytest.approx(b[:, row].ravel(), abs=1e-7)


SIDE = 7
HEAT = 30 * mesh(SIDE)
START = np.random.default_rng(2).uniform(size=SIDE**2)
EXACT = scipy.linalg.expm(0.05 * HEAT) @ START


def heat(t, y):
    u = np.pad(y.reshape(SIDE, SIDE), 1)
    return 30 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]).ravel() - 120 * y


class Mine:
    def __init__(self):
        self.gammas, self.made = [], []

    def setup(self, matrix, gamma):
        assert abs(matrix.toarray() - (np.eye(SIDE**2) - gamma * HEAT)).max() <= 1e-6
        factors = lambda b, lu=splu(matrix): lu.solve(b)  # noqa: B008, E731
        self.gammas.append(gamma)
        self.made.append(weakref.ref(factors))
        return factors

    def solve(self, factors, b):
        return factors(b)


@pytest.mark.parametrize("backend", ["llvm", "numpy"])
@pytest.mark.parametrize("choice", ["auto", "krylov", oc.Krylov("jacobi"), oc.Krylov(None)])
def test_a_solve_takes_any_solver(backend, choice):
    options = {"method": "bdf", "rtol": 1e-6, "backend": backend}
    solution = oc.solve(heat, (0, 0.05), START, linear_solver=choice, **options)
    assert solution.y_final == pytest.approx(EXACT, rel=3e-5)
    assert solution.stats.factorizations < solution.stats.steps / 3


@pytest.mark.parametrize(
    ("wrap", "backend"), [(lambda x: x, "llvm"), (lambda x: x, "numpy"), (oc.Krylov, "llvm")]
)
def test_a_solver_of_the_users_own_is_set_up_as_counted_and_then_let_go(backend, wrap):
    mine, options = Mine(), {"method": "radau5", "rtol": 1e-4, "backend": backend}
    solution = oc.solve(heat, (0, 0.05), START, linear_solver=wrap(mine), **options)
    assert solution.y_final == pytest.approx(EXACT, rel=1e-4)
    assert (solution.stats.jacobians, solution.stats.factorizations) == (1, len(mine.gammas))
    assert set(map(type, mine.gammas)) == {float, complex}
    gc.collect()
    assert not any(made() for made in mine.made)


@pytest.mark.parametrize("backend", ["llvm", "numpy"])
def test_faults_of_a_users_solver_reach_the_caller(backend):
    class Interrupted(Mine):
        def solve(self, factors, b):
            raise KeyboardInterrupt

    class Short(Mine):
        def solve(self, factors, b):
            return b[1:]

    options = {"method": "radau5", "rtol": 1e-4, "backend": backend}
    with pytest.raises(KeyboardInterrupt):
        oc.solve(heat, (0, 1), START, linear_solver=Interrupted(), **options)
    with pytest.raises((ValueError, oc.TracingError), match=r"Short\.solve must return"):
        oc.solve(heat, (0, 1), START, linear_solver=Short(), **options)


@pytest.mark.parametrize("kind", ["numpy", "batch", "complex", "torch"])
def test_a_pattern_costs_two_calls_for_each_colour(kind):
    y0, field, options = START, lambda t, y: y @ HEAT, {"backend": "numpy"}
    if kind == "torch":
        y0, field, options = torch.tensor(START), lambda t, y: y @ torch.tensor(HEAT), {}
    elif kind == "batch":
        y0, options["batch_dims"] = np.array([START, START]), 1
    elif kind == "complex":
        y0 = START + 0j
    options |= {"method": "radau5", "rtol": 1e-4, "jac_sparsity": sparse.csr_array(HEAT)}
    solution = oc.solve(field, (0, 0.05), y0, **options)
    assert abs(np.asarray(solution.y_final) / EXACT - 1).max() < 1e-4
    assert np.all(solution.stats.jacobian_evaluations <= (31 if kind == "complex" else 17))


@pytest.mark.parametrize("method", ["radau5", "rodas4"])
def test_gradients_pass_a_chosen_solver(method):
    y0, matrix = torch.tensor(START, requires_grad=True), torch.tensor(HEAT)
    options = {"method": method, "rtol": 1e-4, "jac_sparsity": HEAT, "linear_solver": "sparse"}
    oc.solve(lambda t, y: matrix @ y, (0, 0.05), y0, **options).y_final.sum().backward()
    assert y0.grad.numpy() == pytest.approx(scipy.linalg.expm(0.05 * HEAT).sum(0), rel=1e-3)


@pytest.mark.parametrize(
    ("backend", "method", "others"),
    [
        *product(["numpy"], ["radau5", "bdf"], [1, 20]),
        ("llvm", "radau5", 1),
        ("llvm", "bdf", 1),
        ("llvm", "bdf", 20),
    ],
)
def test_a_stiffness_that_fades_does_not_hold_its_mode(backend, method, others):
    """Two equal species in fast exchange are pulled apart once that has died down."""

    def fading(t, y):
        flux = 1e12 * np.exp(-20 * t) * (y[0] - y[1])
        return np.concatenate([[1 - flux, flux - 1], np.cos(t) - 1e6 * (y[2:] - np.sin(t))])

    released = (np.log(2e12 / 20) + np.euler_gamma) / 20
    for rtol in (1e-3, 1e-6):
        options = {"method": method, "backend": backend, "rtol": rtol}
        final = oc.solve(fading, (0, 3), [1, 1] + [0] * others, **options).y_final
        assert final[0] == pytest.approx(4 - released, abs=30 * rtol)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"linear_solver": "spars"}, ValueError, "sparse"),
        ({"linear_solver": Mine}, TypeError, "setup"),
        ({"linear_solver": splu}, TypeError, "setup"),
        ({"jac_sparsity": np.eye(3)}, ValueError, r"shape \(3, 3\)"),
    ],
)
def test_bad_options_are_named(options, error, message):
    with pytest.raises(error, match=message):
        oc.solve(heat, (0, 1), START, **options)


@pytest.mark.parametrize("field", ["preconditioner", "rtol", "restart"])
def test_bad_krylov_settings_are_named(field):
    with pytest.raises((ValueError, TypeError), match=field):
        replace(oc.Krylov(), **{field: 0})


def test_iterating_first_conserves_and_gives_way_to_factors():
    """A cube is solved by iteration until a row's diffusion makes that too slow."""
    side = 10

    def spread(t, u, rate):
        fluxes = [rate * (1 + u * u) * (np.roll(u, 1, axis) - u) for axis in (1, 2, 3)]
        return sum(x - np.roll(x, -1, axis) for axis, x in enumerate(fluxes, 1)) + 1e-3 * wave

    wave = np.cos(2 * np.pi * np.arange(side) / side)
    u0 = np.random.default_rng(3).uniform(size=(2, side, side, side))
    rates = np.array([1.0, 1e6]).reshape(2, 1, 1, 1)
    options = {"method": "bdf", "params": {"rate": rates}, "batch_dims": 1, "lanes": 2}
    found = oc.solve(spread, (0, 2), u0, rtol=1e-6, backend="llvm", **options).y_final
    assert found.sum((1, 2, 3)) == pytest.approx(u0.sum((1, 2, 3)), rel=1e-10)
    exact = oc.solve(spread, (0, 2), u0, rtol=1e-8, linear_solver="sparse", **options).y_final
    assert found == pytest.approx(exact, rel=1e-5)


def test_a_sum_over_all_states_compiles_to_a_loop():
    rates = np.geomspace(1, 1e4, 600)

    def hub(t, y):
        flux = rates * (y[0] - y[1:] ** 2)
        total = flux.sum() + np.tanh(y[1]) * y[1:].mean()
        return np.concatenate([[np.where(t >= 0, -total / 600, y[0])], flux])

    options = {"method": "rodas4", "dt": 0.01}
    y0 = np.linspace(0.9, 1, 601)
    compiled = oc.solve(hub, (0, 0.01), y0, backend="llvm", **options)
    eager = oc.solve(hub, (0, 0.01), y0, backend="numpy", **options)
    assert compiled.y_final == pytest.approx(eager.y_final, rel=1e-7)
