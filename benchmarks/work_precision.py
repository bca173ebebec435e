"""Error against CPU time on a non-stiff and a stiff problem, for us and the installed peers.

python benchmarks/work_precision.py [--picture FILE]
"""

import harness  # isort: skip

import time
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import solvers
from problems import ARENSTORF, ROBERTSON

ROUNDS, SECONDS = 3, 0.02
OURS = {
    "optcontrol, sympy": (solvers.ours, "auto", "C3o-"),
    "optcontrol, numpy function": (solvers.ours_on_callable, "auto", "C3o--"),
}
# A peer's label starts with the name of its module.
CASES = [
    (
        ARENSTORF,
        "Not stiff: Arenstorf's orbit",
        10.0 ** -np.arange(5, 12),
        {
            "scipy DOP853": (solvers.solve_ivp, "DOP853", "C0s-"),
            "scipy LSODA": (solvers.solve_ivp, "LSODA", "C0s--"),
            "diffrax Tsit5": (solvers.diffrax, "Tsit5", "C2^-"),
            "heyoka": (solvers.heyoka, 1, "C4D-"),
            "torchdiffeq dopri8": (solvers.torchdiffeq, "dopri8", "C7v-"),
        },
    ),
    (
        ROBERTSON,
        "Stiff: Robertson's reaction",
        10.0 ** -np.arange(3, 10),
        {
            "scipy Radau": (solvers.solve_ivp, "Radau", "C0s-"),
            "scipy LSODA": (solvers.solve_ivp, "LSODA", "C0s--"),
            "diffrax Kvaerno5": (solvers.diffrax, "Kvaerno5", "C2^-"),
            "casadi CVODES": (solvers.casadi, "cvodes", "C1P-"),
        },
    ),
]


def least_time(run):
    """The least CPU time of the calls that fill `SECONDS`."""
    timings = []
    while sum(timings) < SECONDS:
        started = time.process_time()
        run()
        timings.append(time.process_time() - started)
    return min(timings)


def measure(problem, tolerances, runs):
    """Each solver's errors and times. All take turns, so that a slow spell favours none."""
    error = solvers.judge(problem)
    errors = {name: [error(run(tol)) for tol in tolerances] for name, run in runs.items()}
    seconds = {name: np.full(len(tolerances), np.inf) for name in runs}
    for _ in range(ROUNDS):
        for k, tol in enumerate(tolerances):
            for name, run in runs.items():
                seconds[name][k] = min(seconds[name][k], least_time(partial(run, tol)))
    return errors, seconds


def main():
    picture = (Path, "work-precision.png", "where to save the picture")
    arguments = harness.command_line(__doc__, picture=picture)
    print(harness.machine(), end="\n\n")
    figure, axes = plt.subplots(1, len(CASES), figsize=(10, 5), layout="constrained", sharey=True)
    for ax, (problem, title, tolerances, peers) in zip(axes, CASES, strict=True):
        entries = OURS | {name: x for name, x in peers.items() if find_spec(name.split()[0])}
        runs = {name: library(problem, method) for name, (library, method, _) in entries.items()}
        errors, seconds = measure(problem, tolerances.tolist(), runs)
        for name, (*_, style) in entries.items():
            ax.loglog(errors[name], 1e3 * seconds[name], style, markersize=4, label=name)
        kind = "Relative error" if problem.relative else "Error"
        ax.set(title=title, xlabel=f"{kind} of the end state")
        ax.invert_xaxis()
        ax.grid(alpha=0.3)
        ax.legend(loc="upper center", bbox_to_anchor=(0.5, -0.15), ncols=2, frameon=False)
        harness.print_table(
            [f"{problem.name}: error, ms", *(f"{tol:.0e}" for tol in tolerances)],
            [
                [name, *map("{:.1e}, {:.3g}".format, errors[name], 1e3 * seconds[name])]
                for name in runs
            ],
        )
    axes[0].set_ylabel("CPU time, ms")
    figure.savefig(arguments.picture, dpi=90)


if __name__ == "__main__":
    main()
