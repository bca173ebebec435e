"""`oc.solve` beside scipy, diffrax, heyoka, torchdiffeq and torchode, at matched error.

python benchmarks/integrators.py [PART ...]
"""

import os
import subprocess
import sys
import tempfile
import time
import tracemalloc
from dataclasses import replace
from functools import partial
from pathlib import Path

from harness import best_time, command_line, fastest, machine, matched, print_table  # isort: skip

import numpy as np
import solvers
import sympy as sp
from problems import ARENSTORF, ENSEMBLE, KEPLER, ROBERTSON, VAN_DER_POL

import optcontrol as oc

HEADER = ["Solver", "Best method", "Tolerance", "Error", "ms", "Over ours"]


def best_of(problem, library, *methods, **options):
    """A library's fastest method at the problem's target."""
    if problem.name not in JUDGES:
        JUDGES[problem.name] = solvers.judge(problem)
    error = JUDGES[problem.name]
    runs = {str(method): library(problem, method, **options) for method in methods}
    return fastest(matched(name, run, error, problem.target) for name, run in runs.items())


JUDGES = {}


def report(problem, results):
    print(f"{problem.name}, error {problem.target:g}\n")
    ours = next(iter(results.values())).seconds
    rows = [
        (name, x.name, x.tolerance, x.error, 1e3 * x.seconds, x.seconds / ours)
        for name, x in results.items()
    ]
    print_table(HEADER, rows)


def arenstorf():
    problem = ARENSTORF
    results = {
        "optcontrol": best_of(problem, solvers.ours, "dop853", "tsit5"),
        "optcontrol, numpy callable": best_of(problem, solvers.ours_on_callable, "dop853"),
        "solve_ivp": best_of(problem, solvers.solve_ivp, "DOP853", "RK45", "LSODA"),
        "solve_ivp, field on numpy scalars": best_of(
            problem, solvers.solve_ivp, "DOP853", "LSODA", tuned=False
        ),
        "solve_ivp, same method": best_of(problem, solvers.solve_ivp, "DOP853"),
        "diffrax": best_of(problem, solvers.diffrax, "Dopri8", "Tsit5"),
        "heyoka": best_of(problem, solvers.heyoka, 1),
        "torchdiffeq": best_of(problem, solvers.torchdiffeq, "dopri8"),
    }
    report(problem, results)


def stiff():
    for problem in (ROBERTSON, VAN_DER_POL):
        results = {
            "optcontrol": best_of(problem, solvers.ours, "rodas4", "radau5"),
            "optcontrol, default method": best_of(problem, solvers.ours, "auto"),
            "solve_ivp": best_of(problem, solvers.solve_ivp, "LSODA", "Radau", "BDF"),
            "diffrax": best_of(problem, solvers.diffrax, "Kvaerno5", "Kvaerno3"),
        }
        report(problem, results)


def ensemble():
    problem = ENSEMBLE
    ours = best_of(problem, solvers.ours, "dop853", "tsit5")
    results = {
        "optcontrol": ours,
        **{
            f"optcontrol, lanes={lanes}": best_of(problem, solvers.ours, ours.name, lanes=lanes)
            for lanes in (1, 4, 8)
        },
        "heyoka": best_of(problem, solvers.heyoka, 1, 2, 4),
        "solve_ivp": best_of(problem, solvers.solve_ivp, "DOP853", "RK45"),
        "diffrax": best_of(problem, solvers.diffrax, "Dopri8", "Tsit5"),
        "torchode": best_of(problem, solvers.torchode, "Tsit5", "Dopri5"),
        "torchdiffeq": best_of(problem, solvers.torchdiffeq, "dopri8", "dopri5"),
    }
    report(problem, results)
    runs = [solvers.ours(problem, ours.name, threads=threads) for threads in (1, 2)]
    one, two = (
        best_time(lambda run=run: run(ours.tolerance), 2, time.perf_counter) for run in runs
    )
    print(f"Two threads are {one / two:.2f} times as fast as one, by the wall clock.\n")


def kepler():
    system, _ = solvers.symbolic(KEPLER)

    def ours():
        options = {"method": "verlet", "dt": 0.01, "t_eval": [KEPLER.end]}
        return oc.solve(system, (0, KEPLER.end), KEPLER.y0, **options).y_final

    theirs = solvers.diffrax_verlet(KEPLER, 0.01)
    print(
        f"Kepler, 10⁶ Verlet steps; the end states differ by {abs(ours() - theirs()).max():.0e}\n"
    )
    times = {"optcontrol": best_time(ours), "diffrax": best_time(theirs)}
    print_table(
        ["Solver", "ms", "Over ours"],
        [(k, 1e3 * x, x / times["optcontrol"]) for k, x in times.items()],
    )


def scaling():
    def rows(count):
        y0, mu = np.resize(ENSEMBLE.y0, (count, 2)), np.resize(ENSEMBLE.parameter, count)
        system, params = solvers.symbolic(replace(ENSEMBLE, parameter=mu))
        return lambda: oc.solve(system, (0, 20), y0, params=params, method="dop853", threads=1)

    def steps(count, **options):
        system, _ = solvers.symbolic(KEPLER)
        return lambda: oc.solve(
            system, (0, count / 100), KEPLER.y0, method="verlet", dt=0.01, **options
        )

    def megabytes(run):
        """What the solution holds, and the most that was ever allocated."""
        tracemalloc.start()
        solution = run()
        held, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        del solution
        return held / 1e6, peak / 1e6

    cases = [
        ("Rows, to 409,600", rows(40_960), rows(409_600)),
        ("Steps, to 10⁷, end state only", steps(10**6, t_eval=[]), steps(10**7, t_eval=[])),
        ("Steps, to 10⁶, all kept", steps(10**5), steps(10**6)),
    ]
    table = [
        (name, best_time(big) / best_time(small), *megabytes(big)) for name, small, big in cases
    ]
    print_table(["Ten times the", "Time grows by", "Solution, MB", "Peak, MB"], table)


def start():
    """From a fresh process to the first result."""
    tolerances = "rtol=1e-10, atol=1e-10"
    common = "from problems import ARENSTORF as p; "
    scripts = {
        "optcontrol": "import sympy as sp, optcontrol as oc; y = sp.symbols('y:4'); "
        "system = oc.ODE(dict(zip(y, p.field(0, y, 0, sp)))); "
        f"oc.solve(system, (0, p.end), p.y0, {tolerances})",
        "solve_ivp": "import math; from scipy.integrate import solve_ivp; "
        f"solve_ivp(lambda t, y: p.field(t, y, 0, math), (0, p.end), p.y0, 'DOP853', {tolerances})",
    }

    def seconds(script, cache=""):
        command, here = [sys.executable, "-c", common + script], Path(__file__).parent
        environment = os.environ | {"OPTCONTROL_CACHE_DIR": cache}
        environment.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
        run = partial(subprocess.run, command, check=True, cwd=here, env=environment)
        return best_time(run, 4, time.perf_counter)

    times = {name: seconds(script) for name, script in scripts.items()}
    with tempfile.TemporaryDirectory() as folder:
        times["optcontrol, kernel on disk"] = seconds(scripts["optcontrol"], folder)
    print_table(
        ["Fresh process", "Seconds", "Over scipy"],
        [(k, x, x / times["solve_ivp"]) for k, x in times.items()],
    )

    def lorenz96(n, method):
        started, s = time.perf_counter(), sp.symbols(f"s:{n}")
        system = oc.ODE({s[i]: (s[(i + 1) % n] - s[i - 2]) * s[i - 1] - s[i] + 8 for i in range(n)})
        oc.solve(system, (0, 0.01), np.linspace(7, 9, n), method=method)
        return time.perf_counter() - started

    rows = [(n, method, lorenz96(n, method)) for n in (1000, 4) for method in ("dop853", "rodas4")]
    print_table(["States of Lorenz-96", "Method", "Seconds to the first result"], rows)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (arenstorf, stiff, ensemble, kepler, scaling, start)}
    chosen = command_line(__doc__, parts).parts
    print(machine(), end="\n\n")
    for name in chosen:
        parts[name]()
