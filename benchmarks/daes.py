"""The Test Set's DAEs of index 1, against SUNDIALS' IDA, at matched error in the final state.

    python benchmarks/daes.py

Ours has default options, and finds its own consistent values. IDA is CasADi's: it is given the
semi-explicit form, consistent values, a field and a Jacobian compiled by the C compiler, and the
best of three linear solvers. Both take atol = rtol / 100, and report only the end.
"""

import contextlib
import tempfile
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

from harness import best_time, command_line, machine, matched, print_table, verdict

# isort: split

import casadi
import numpy as np
import scipy.linalg
import sympy as sp

import optcontrol as oc

JIT = {"jit": True, "compiler": "shell", "jit_options": {"flags": ["-O3", "-march=native"]}}


def akzo_nobel(t, y, xp=np):
    root = xp.sqrt(y[1])
    r1, r2, r3 = 18.7 * y[0] ** 4 * root, 0.58 * y[2] * y[3], 0.58 / 34.4 * y[0] * y[4]
    r4, r5, inflow = 0.09 * y[0] * y[3] ** 2, 0.42 * y[5] ** 2 * root, 3.3 * (0.9 / 737 - y[1])
    return [
        -2 * r1 + r2 - r3 - r4,
        -r1 / 2 - r4 - r5 / 2 + inflow,
        r1 - r2 + r3,
        -r2 + r3 - 2 * r4,
        r2 - r3 + r5,
        115.83 * y[0] * y[3] - y[5],
    ]


def amplifier(t, u, xp=np):
    first, second = (1e-6 * (xp.exp((u[j] - u[j + 1]) / 0.026) - 1) for j in (1, 4))
    return [
        (0.1 * xp.sin(200 * np.pi * t) - u[0]) / 1000,
        (6 - 2 * u[1]) / 9000 - 0.01 * first,
        first - u[2] / 9000,
        (6 - u[3]) / 9000 - 0.99 * first,
        (6 - 2 * u[4]) / 9000 - 0.01 * second,
        second - u[5] / 9000,
        (6 - u[6]) / 9000 - 0.99 * second,
        -u[7] / 9000,
    ]


class Problem(NamedTuple):
    field: Callable
    mass: np.ndarray
    end: float
    start: list[float]
    published: list[float]
    errors: tuple[float, ...]
    """Those that IDA reaches within seconds."""

    def error(self, y: np.ndarray) -> float:
        return float(abs(y / self.published - 1).max())


BRIDGE = np.array([[1, -1], [-1, 1]])
# fmt: off
PROBLEMS = {
    "Akzo Nobel": Problem(
        akzo_nobel, np.diag([1.0, 1, 1, 1, 1, 0]), 180.0,
        [0.444, 0.00123, 0, 0.007, 0, 115.83 * 0.444 * 0.007],
        [0.1150794920661702, 0.1203831471567715e-2, 0.1611562887407974, 0.3656156421249283e-3,
         0.1708010885264404e-1, 0.4873531310307455e-2],
        (1e-4, 1e-6, 1e-8),
    ),
    "Transistor amplifier": Problem(
        amplifier, 1e-6 * scipy.linalg.block_diag(BRIDGE, 2, 3 * BRIDGE, 4, 5 * BRIDGE), 0.2,
        [0.0, 3, 3, 6, 3, 3, 6, 0],
        [-0.5562145012262709e-2, 3.006522471903042, 2.849958788608128, 2.926422536206241,
         2.704617865010554, 2.761837778393145, 4.770927631616772, 1.236995868091548],
        (1e-3, 1e-5),
    ),
}
# fmt: on


def ours(problem: Problem, symbolic: bool) -> Callable[[float], np.ndarray]:
    system, start = problem.field, np.array(problem.start)
    if symbolic:
        t, *y = sp.symbols(f"t y:{len(start)}")
        system = oc.ODE(dict(zip(y, problem.field(t, y, sp), strict=True)), time=t)
    solve = partial(oc.solve, system, (0, problem.end), start, mass=problem.mass, t_eval=())
    return lambda rtol: solve(rtol=rtol).y_final


def ida(problem: Problem, **options: object) -> Callable[[float], np.ndarray]:
    """The differential states are a basis of M's rows, and the algebraic ones complete it."""
    mass, size = sp.Matrix(problem.mass).applyfunc(sp.nsimplify), len(problem.start)
    echelon, pivots = mass.rref()
    rank, others = len(pivots), [k for k in range(size) if k not in pivots]
    forth = np.vstack([np.array(echelon[:rank, :], float), np.eye(size)[others]])
    back, null = np.linalg.inv(forth), np.array(sp.Matrix.hstack(*mass.T.nullspace()), float)
    rows = np.linalg.pinv((problem.mass @ back)[:, :rank])
    rows[abs(rows) < 1e-12 * abs(rows).max()] = 0

    def times(matrix: np.ndarray, vector: casadi.SX) -> casadi.SX:
        return casadi.sparsify(casadi.DM(matrix)) @ vector

    t, state = casadi.SX.sym("t"), casadi.SX.sym("s", size)
    f = casadi.vertcat(*problem.field(t, times(back, state), casadi))
    dae = {"t": t, "x": state[:rank], "z": state[rank:]}
    dae |= {"ode": times(rows, f), "alg": times(null.T, f)}
    x0, z0 = np.split(forth @ problem.start, [rank])

    @cache
    def integrator(rtol: float) -> casadi.Function:
        settings = {"reltol": rtol, "abstol": rtol / 100, "max_num_steps": 10**7}
        settings |= {"disable_internal_warnings": True, "show_eval_warnings": False}
        return casadi.integrator("ida", "idas", dae, 0, problem.end, settings | options)

    def run(rtol: float) -> np.ndarray:
        end = integrator(rtol)(x0=x0, z0=z0)
        return back @ np.vstack([end["xf"].full(), end["zf"].full()]).ravel()

    return run


def main() -> None:
    command_line(__doc__)
    print(f"{machine()}\n")
    rows = []
    for name, problem in PROBLEMS.items():
        for target in problem.errors:
            peers = {
                x: matched(x, ida(problem, linear_solver=x), problem.error, target)
                for x in ("qr", "csparse", "lapacklu")
            }
            best = min(filter(None, peers.values()), key=lambda x: x.seconds)
            with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
                compiled = partial(ida(problem, linear_solver=best.name, **JIT), best.tolerance)
                peer = min(best.seconds, best_time(compiled))
                del compiled
            own = [matched("", ours(problem, x), problem.error, target) for x in (True, False)]
            times = [x.seconds for x in own]
            rows.append(
                [name, f"{target:g}", 1e3 * peer, 1e3 * times[0], *(peer / x for x in times)]
            )
    print_table(["Problem", "Error", "IDA, ms", "Ours, ms", "Ratio, sympy", "Ratio, numpy"], rows)
    verdict(min(min(row[-2:]) for row in rows) >= 2, "2 times IDA on each")


if __name__ == "__main__":
    main()
