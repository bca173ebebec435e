"""Plain Python functions in `oc.solve_ivp` and `oc.solve`, beside scipy, at matched error.

python benchmarks/callables.py [PART ...]

The part `held_out` runs only when it is named. The exit status is 1 if a target is missed.
"""

import inspect
import itertools
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import cache, partial

from harness import (  # isort: skip
    TOLERANCES,
    best_time,
    command_line,
    fastest,
    machine,
    matched,
    print_table,
    verdict,
)

import numpy as np
import solvers
from callable_problems import PROBLEMS, CallableProblem
from problems import ENSEMBLE
from scipy.integrate import solve_ivp

import optcontrol as oc

ERROR = 1e-6
"""In each component of the end state, over the largest component."""

EXPLICIT, IMPLICIT = ("RK45", "DOP853", "LSODA"), ("LSODA", "Radau", "BDF")
OURS = {
    "RK23": "bosh3",
    "RK45": "dopri5",
    "DOP853": "dop853",
    "Radau": "radau5",
    "BDF": "radau5",
    "LSODA": "auto",
}


def judge(problem):
    """The error of an end state, against scipy at its tightest."""
    run = through(solve_ivp, problem, "Radau" if problem.stiff else "DOP853")
    reference = run(1e-12 if problem.stiff else 3e-14)
    return lambda end: float(abs(end - reference).max() / abs(reference).max())


def through(function, problem, method):
    """`run(tolerance)` for scipy's `solve_ivp` or ours."""
    call = partial(function, problem.fun, problem.span, problem.y0, method, args=problem.args)
    return lambda tol: call(rtol=tol, atol=tol / 100).y[:, -1]


def native(problem, method, **options):
    """`oc.solve` as a function of the tolerance."""
    names = list(inspect.signature(problem.fun).parameters)[2:]
    params = dict(zip(names, problem.args, strict=False))
    call = partial(oc.solve, problem.fun, problem.span, problem.y0, method=method, params=params)
    return lambda tol: call(rtol=tol, atol=tol / 100, **options)


def through_solve(problem, method, **options):
    run = native(problem, method, **options)
    return lambda tol: run(tol).y_final


def compare(problems):
    rows, notes = [], []
    for problem in problems:
        error, names = judge(problem), IMPLICIT if problem.stiff else EXPLICIT
        if np.iscomplexobj(problem.y0):  # which scipy's LSODA refuses
            names = tuple(name for name in names if name != "LSODA")
        own = ("auto", "radau5", "rodas4") if problem.stiff else ("auto", "tsit5", "dop853")
        theirs, stand_in, ours = (
            fastest(matched(name, setup(problem, name), error, ERROR) for name in methods)
            for setup, methods in (
                (partial(through, solve_ivp), names),
                (partial(through, oc.solve_ivp), names),
                (through_solve, own),
            )
        )
        stats = native(problem, ours.name)(ours.tolerance).stats
        if stats.backend != "llvm":
            notes.append(f"{problem.name} ran eagerly: {getattr(stats, 'eager_reason', None)}")
        rows.append(
            (
                *(problem.name, len(problem.y0), theirs.name, 1e3 * theirs.seconds),
                *(stand_in.name, theirs.seconds / stand_in.seconds),
                *(ours.name, theirs.seconds / ours.seconds),
            )
        )
    header = ["Problem", "States", "scipy's best", "ms"]
    print_table([*header, "oc.solve_ivp", "Times as fast", "oc.solve", "Times as fast"], rows)
    ratios = {"oc.solve_ivp": [row[5] for row in rows], "oc.solve": [row[7] for row in rows]}
    summary = [(name, statistics.geometric_mean(x), min(x)) for name, x in ratios.items()]
    print_table(["Through", "Geometric mean", "Least"], summary)
    print(*notes, sep="\n", end="\n\n" if notes else "")
    met = all(mean >= 20 and least >= 5 for _, mean, least in summary)
    return verdict(met, "20 times in the geometric mean, and none under 5")


def traced():
    print(f"Plain functions, tracing included, error {ERROR:g}\n")
    return compare(PROBLEMS)


def held_out():
    from callable_problems_held_out import PROBLEMS

    print(f"Plain functions that were not used in tuning, error {ERROR:g}\n")
    with np.errstate(all="ignore"):  # scipy's trial steps overflow at loose tolerances
        return compare(PROBLEMS)


def van_der_pol(t, y, mu):
    x, v = y[:, 0], y[:, 1]
    return np.stack([v, mu * (1 - x**2) * v - x], axis=-1)


def sweep():
    span, tolerance = (0, ENSEMBLE.end), 1e-8
    options = {"params": {"mu": ENSEMBLE.parameter}, "batch_dims": 1, "t_eval": [ENSEMBLE.end]}
    options |= {"method": "dop853", "rtol": tolerance, "atol": tolerance, "threads": 1}
    symbolic = partial(solvers.ours(ENSEMBLE, "dop853"), tolerance)
    plain = partial(oc.solve, van_der_pol, span, ENSEMBLE.y0, **options)
    sol = plain()
    apart = abs(sol.y_final - symbolic()).max()
    print(f"4,096 Van der Pol oscillators; the end states differ by {apart:.0e}\n")
    base, ours = best_time(symbolic), best_time(plain)
    rows = [
        ("sympy", "llvm", 1e3 * base, 1.0),
        ("numpy", sol.stats.backend, 1e3 * ours, ours / base),
    ]
    print_table(["Written in", "Back end", "ms", "Over sympy"], rows)
    return verdict(ours <= 1.2 * base, "within 1.2 times the sympy system's time")


def counting(problem):
    """The problem with a function that counts its calls, and so cannot be traced."""
    calls = [0]

    def fun(t, y):
        calls[0] += 1
        return problem.fun(t, y, *problem.args)

    return CallableProblem(problem.name, fun, problem.span, problem.y0, stiff=problem.stiff)


def times_at_error(runs, error, target):
    """Each solver's time at the target error, from power laws fitted to its runs around it.

    Half-decades of tolerance are too coarse to compare solvers that are nearly level. They take
    turns, so that a slow spell of the machine falls on all of them.
    """
    tolerances, errors = [], []
    for run in runs:
        reached = cache(lambda tol, run=run: max(error(run(tol)), 1e-15))
        first = next(k for k, tol in enumerate(TOLERANCES) if reached(tol) <= target)
        tolerances.append(TOLERANCES[max(first - 2, 0) :][:4])
        errors.append([reached(tol) for tol in tolerances[-1]])
    seconds = np.full((len(runs), 4), np.inf)
    for _, k, solver in itertools.product(range(3), range(4), range(len(runs))):
        started = time.process_time()
        runs[solver](tolerances[solver][k])
        seconds[solver, k] = min(seconds[solver, k], time.process_time() - started)
    for x, log_errors, log_times in zip(*np.log([tolerances, errors, seconds]), strict=True):
        rise = np.polyfit(x, log_times, 1)[0] / max(np.polyfit(x, log_errors, 1)[0], 0.5)
        yield math.exp(log_times.mean() + rise * (math.log(target) - log_errors.mean()))


def eager():
    by_name = {problem.name: problem for problem in PROBLEMS}
    ring = 8 + np.random.default_rng(0).normal(0, 1, 100)
    smooth = (
        by_name["Lorenz"],
        CallableProblem("Lorenz-96", by_name["Lorenz-96"].fun, (0, 1), ring, (8.0,)),
    )
    stiff = by_name["HIRES"], by_name["Fisher's equation"]
    rows = []
    for problem in map(counting, (*smooth, *stiff)):
        error = judge(problem)
        for method in IMPLICIT if problem.stiff else ("RK23", *EXPLICIT):
            target = 1e-3 if method == "RK23" else ERROR
            runs = [through(function, problem, method) for function in (solve_ivp, oc.solve_ivp)]
            runs.append(through_solve(problem, OURS[method]))
            theirs, stand_in, ours = times_at_error(runs, error, target)
            size = len(problem.y0)
            rows.append(
                (problem.name, size, method, target, 1e3 * theirs, theirs / stand_in, theirs / ours)
            )
    print("Functions that stay eager: our speed over scipy's with the same method\n")
    print_table(["Problem", "States", "Method", "Error", "ms", "oc.solve_ivp", "oc.solve"], rows)
    return verdict(min(row[5] for row in rows) >= 0.8, "0.8 for oc.solve_ivp")


SCRIPT = """
import numpy as np
from {} import solve_ivp

def lorenz(t, state, sigma, rho, beta):
    x, y, z = state
    return [sigma * (y - x), x * (rho - z) - y, x * y - beta * z]

times = np.linspace(0, 10, 1001)
sol = solve_ivp(lorenz, (0, 10), [1, 1, 1], t_eval=times, args=(10, 28, 8 / 3), rtol=1e-8)
print(sol.y[:, -1])
"""


def python(script, folder):
    """What a script prints in a fresh process, whose kernels are cached in the folder."""
    environment = os.environ | {"OPTCONTROL_CACHE_DIR": folder}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    command = [sys.executable, "-c", script]
    return subprocess.run(command, check=True, env=environment, stdout=subprocess.PIPE).stdout


def script():
    with tempfile.TemporaryDirectory() as folder:
        python("import optcontrol", folder)
        started = time.perf_counter()
        python(SCRIPT.format("optcontrol"), folder)
        first = time.perf_counter() - started
        ours, theirs = (
            best_time(partial(python, SCRIPT.format(module), folder), 3, time.perf_counter)
            for module in ("optcontrol", "scipy.integrate")
        )
    times = {"scipy": theirs, "optcontrol, first run": first, "optcontrol, later runs": ours}
    print_table(
        ["A whole script on", "Seconds", "Over scipy"],
        [(name, x, x / theirs) for name, x in times.items()],
    )
    return verdict(ours <= 0.8 * theirs, "0.8 of scipy's time on the second run")


SPECIES = """
import time, numpy as np, sympy as sp, optcontrol as oc
oc.ODE, oc.solve
random = np.random.default_rng(0)
x, k = sp.symbols("x:300"), sp.symbols("k:600")
terms = {species: [] for species in x}
for constant in k:
    a, b, c = (x[i] for i in random.choice(300, 3, replace=False))
    for species, sign in ((a, -1), (b, -1), (c, 1)):
        terms[species].append(sign * constant * a * b)
rates = {species: sp.Add(*parts) for species, parts in terms.items()}
params = dict(zip(k, random.uniform(0.5, 2, 600).tolist()))
started = time.process_time()
sol = oc.solve(oc.ODE(rates), (0, 1e-3), np.ones(300), params=params)
print(time.process_time() - started, sol.stats.backend)
"""

BRUSSELATOR = """
import time, numpy as np, optcontrol as oc
oc.solve
N = 64

def laplacian(a):
    out = np.zeros_like(a)
    out[1:-1, 1:-1] = a[2:, 1:-1] + a[:-2, 1:-1] + a[1:-1, 2:] + a[1:-1, :-2] - 4 * a[1:-1, 1:-1]
    return out * N**2

def brusselator(t, y):
    u, v = y[: N * N].reshape(N, N), y[N * N :].reshape(N, N)
    du = 1 + u**2 * v - 4.4 * u + 0.002 * laplacian(u)
    dv = 3.4 * u - u**2 * v + 0.002 * laplacian(v)
    return np.concatenate([du.ravel(), dv.ravel()])

y0 = np.random.default_rng(0).uniform(1, 3, 2 * N * N)
started = time.process_time()
sol = oc.solve(brusselator, (0, 1e-3), y0)
print(time.process_time() - started, sol.stats.backend)
"""


def build():
    def once(source):
        with tempfile.TemporaryDirectory() as folder:
            seconds, backend = python(source, folder).decode().split()
        return backend, float(seconds)

    cases = {"300 species from sympy": SPECIES, "A 64² Brusselator in numpy slices": BRUSSELATOR}
    rows = [(name, *min(once(source) for _ in range(3))) for name, source in cases.items()]
    print_table(["To the first result, with an empty cache", "Back end", "Seconds"], rows)
    met = all(backend == "llvm" and seconds < 0.5 for _, backend, seconds in rows)
    return verdict(met, "compiled in under 0.5 s")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (traced, sweep, eager, script, build, held_out)}
    chosen = command_line(__doc__, parts).parts
    print(machine(), end="\n\n")
    outcomes = [parts[name]() for name in chosen if name != "held_out" or name in sys.argv]
    sys.exit(0 if all(outcomes) else 1)
