"""CVODE and scipy's BDF, with a compiled field and an exact, compiled, sparse Jacobian.

Each function returns `run(rtol)`, which gives the end state. Compiling needs a C compiler.
"""

import contextlib
import io
import tempfile

import casadi as ca
import numpy as np
from scipy import sparse
from scipy.integrate import solve_ivp
from scipy.sparse.csgraph import reverse_cuthill_mckee
from sksundae.cvode import CVODE

ATOL = 0.01  # of rtol, as is our default


@contextlib.contextmanager
def _compiling():
    """CasADi's options for that. It writes its C files to the working directory."""
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        flags = {"flags": ["-O2", "-march=native"], "cleanup": False}
        yield {"jit": True, "compiler": "shell", "jit_options": flags, "jit_cleanup": False}


class Native:
    """A problem's field and Jacobian, in the order of the states that gives the narrowest band."""

    def __init__(self, problem):
        y = ca.MX.sym("y", len(problem.y0))
        pattern = ca.jacobian_sparsity(problem.on_casadi(ca, y), y)
        self.order = reverse_cuthill_mckee(_as_scipy(pattern).tocsr())
        self.ranks = np.argsort(self.order)
        self.y0, self.end = problem.y0[self.order], problem.end
        rate = ca.densify(problem.on_casadi(ca, y[self.ranks.tolist()])[self.order.tolist()])
        slopes = ca.jacobian(rate, y)
        slopes = ca.project(slopes, slopes.sparsity() + ca.Sparsity.diag(len(self.y0)))
        self.pattern = _as_scipy(slopes.sparsity())
        with _compiling() as jit:
            self.function = ca.Function("f", [y], [rate], jit)
            self.slopes = ca.Function("J", [y], [slopes], jit)
        self.values, self.entries = _in_place(self.function), _in_place(self.slopes)

    def rate(self, t, y):
        return self.values(y).copy()

    def jacobian(self, t, y):
        pattern = self.pattern
        return sparse.csc_matrix((self.entries(y).copy(), pattern.indices, pattern.indptr))


def _as_scipy(pattern):
    return sparse.csc_matrix(
        (np.ones(pattern.nnz()), pattern.row(), pattern.colind()), pattern.shape
    )


def _in_place(function):
    """A call through CasADi's buffers, which costs about a microsecond."""
    buffer, evaluate = function.buffer()
    argument, result = np.empty(function.nnz_in(0)), np.empty(function.nnz_out(0))
    buffer.set_arg(0, memoryview(argument))
    buffer.set_res(0, memoryview(result))

    def call(y, _alive=buffer):
        argument[:] = y
        evaluate()
        return result

    return call


def sundae(native, solver):
    rows, columns = native.pattern.tocoo().coords

    def rate(t, y, out):
        out[:] = native.values(y)

    def jacobian(t, y, _, out):
        out[(slice(None),) if solver == "sparse" else (rows, columns)] = native.entries(y)

    width = int(abs(rows - columns).max())
    options = {
        "sparse": {"sparsity": native.pattern, "jacfn": jacobian},
        "lapackband": {"lband": width, "uband": width, "jacfn": jacobian},
        "lapackdense": {"jacfn": jacobian},
    }.get(solver, {"krylov_dim": 30})

    def run(rtol):
        tolerances = {"rtol": rtol, "atol": ATOL * rtol, "max_num_steps": 10**6}
        with contextlib.redirect_stdout(io.StringIO()):
            result = CVODE(rate, linsolver=solver, **options, **tolerances).solve(
                [0, native.end / 2, native.end], native.y0
            )
        assert result.success
        return result.y[-1][native.ranks]

    return run


def cvodes(native, solver):
    y, built = ca.MX.sym("y", len(native.y0)), {}
    iterative = {"newton_scheme": solver, "use_preconditioner": False, "max_krylov": 30}
    linear = iterative if solver in ("gmres", "bcgstab") else {"linear_solver": solver}
    system = {"x": y, "ode": native.function.call([y], True)[0]}

    def run(rtol):
        if rtol not in built:
            options = {"reltol": rtol, "abstol": ATOL * rtol, "max_num_steps": 10**6, **linear}
            with _compiling() as jit:
                built[rtol] = ca.integrator("F", "cvodes", system, 0, native.end, options | jit)
        return built[rtol](x0=native.y0)["xf"].full().ravel()[native.ranks]

    return run


def scipy_bdf(native):
    def run(rtol):
        options = {
            "rtol": rtol,
            "atol": ATOL * rtol,
            "jac": native.jacobian,
            "t_eval": [native.end],
        }
        return solve_ivp(native.rate, (0, native.end), native.y0, "BDF", **options).y[
            native.ranks, -1
        ]

    return run
