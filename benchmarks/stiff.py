"""Large stiff systems against CVODE and scipy's BDF, and the growth of the cost with the size.

    python benchmarks/stiff.py [PART ...]

Ours has the default options, on a traced numpy function and on a sympy system. The peers have a
compiled field and Jacobian, and each linear solver that is not far slower than their best. Every
solver runs at the loosest half-decade tolerance whose end state is within the stated error.
"""

import harness  # isort: skip

import sys
import time
import tracemalloc
import warnings
from functools import partial

import numpy as np
import stiff_problems
import sympy as sp

import optcontrol as oc

ERROR = 1e-4
"""Relative, or for a state below 0.01 relative to that."""

# With each problem, the linear solvers of scikit-sundae and those of CasADi.
PROBLEMS = {
    "brusselator32": (partial(stiff_problems.brusselator, 32), ["sparse", "bicgstab"], ["bcgstab"]),
    "brusselator64": (partial(stiff_problems.brusselator, 64), ["bicgstab"], ["bcgstab"]),
    "species100": (partial(stiff_problems.mass_action, 100), ["lapackdense"], ["lapacklu"]),
    "species500": (
        partial(stiff_problems.mass_action, 500),
        ["lapackdense"],
        ["lapacklu", "gmres", "bcgstab"],
    ),
}


def ours(problem, system, method="auto"):
    span, options = (0, problem.end), {"t_eval": [problem.end], "method": method}
    return lambda rtol: oc.solve(system, span, problem.y0, rtol=rtol, **options).y_final


def in_sympy(problem):
    states = np.array(sp.symbols(f"y:{len(problem.y0)}"))
    return oc.ODE(dict(zip(states, problem.field(0, states), strict=True)))


def first_call(make):
    """What `make()` returns, and the seconds until that has given its first result."""
    started = time.process_time()
    (run := make())(1e-3)
    return run, time.process_time() - started


def compare(name, method):
    import stiff_peers

    make, of_sundae, of_casadi = PROBLEMS[name]
    problem = make()
    native = stiff_peers.Native(problem)
    traced, traced_cold = first_call(lambda: ours(problem, problem.field, method))
    symbolic, symbolic_cold = first_call(lambda: ours(problem, in_sympy(problem), method))
    exact = stiff_peers.cvodes(native, of_casadi[0])(1e-9)

    def timed(label, run, loosest=1e-3):
        error = lambda y: (abs(y - exact) / np.maximum(abs(exact), 0.01)).max()  # noqa: E731
        return harness.matched(label, run, error, ERROR, loosest, limit=300)

    own = [timed("Ours, numpy function", traced), timed("Ours, sympy", symbolic)]
    # Where tried, no peer has met the error at a looser tolerance than ours.
    timed = partial(timed, loosest=4 * max(x.tolerance for x in own))
    peers = [timed(f"CVODE, scikit-sundae, {x}", stiff_peers.sundae(native, x)) for x in of_sundae]
    peers += [timed(f"CVODE, CasADi, {x}", stiff_peers.cvodes(native, x)) for x in of_casadi]
    scipy = timed("scipy BDF, sparse", stiff_peers.scipy_bdf(native))
    colds = [traced_cold, symbolic_cold, *[""] * (len(peers) + 1)]
    print(f"### {name}\n")
    harness.print_table(
        ["Solver", "ms", "rtol", "Error", "First call, s"],
        (
            [x.name, 1e3 * x.seconds, x.tolerance, x.error, cold]
            for x, cold in zip([*own, *peers, scipy], colds, strict=True)
            if x
        ),
    )
    slowest = max(x.seconds for x in own)
    ratios = harness.fastest(peers).seconds / slowest, scipy.seconds / slowest
    print("Our slower one is {:.2f} times CVODE, and {:.1f} times scipy.".format(*ratios))
    return harness.verdict(ratios[0] >= 2 and ratios[1] >= 5, "2 times CVODE, and 5 times scipy")


def growth(method):
    rows = []
    for unknowns in (10**4, 10**5):
        problem = stiff_problems.line(unknowns)
        run, cold = first_call(partial(ours, problem, problem.field, method))
        seconds = harness.best_time(partial(run, 1e-6))
        tracemalloc.start()
        run(1e-6)
        rows.append([unknowns, seconds, tracemalloc.get_traced_memory()[1] / 2**20, cold])
        tracemalloc.stop()
    ratios = [rows[1][k] / rows[0][k] for k in (1, 2, 3)]
    print("### line\n")
    harness.print_table(
        ["Unknowns", "Seconds", "MiB", "First call, s"], [*rows, ["Ratio", *ratios]]
    )
    return harness.verdict(max(ratios[:2]) <= 12, "time and memory within 12 times")


def main():
    arguments = harness.command_line(__doc__, [*PROBLEMS, "line"], method=(str, "auto", "ours"))
    warnings.filterwarnings("ignore", "Custom sparse Jacobian")
    print(f"{harness.machine()}\n")
    method = arguments.method
    return all([growth(method) if x == "line" else compare(x, method) for x in arguments.parts])  # noqa: C419


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
