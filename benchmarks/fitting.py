"""`oc.fit` of a numpy function, against scipy's `least_squares` around `solve_ivp`.

The data are each model's solution with seeded noise, and the guess is up to 10 times wrong.
Both must find the parameters of the true minimum to a given relative error, each at the loosest
tolerance that does so. scipy gets the quickest of its integrators and of its optimisers.
"""

import itertools
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import harness
import numpy as np
from scipy.integrate import solve_ivp
from scipy.optimize import least_squares

import optcontrol as oc

TARGET = 30
ERRORS = 1e-3, 1e-5


def gas_oil(t, y, p):
    return [-(p[0] + p[2]) * y[0] ** 2, p[0] * y[0] ** 2 - p[1] * y[1]]


def pinene(t, y, p):
    exchange = p[3] * y[2] - p[4] * y[4]
    return [
        -(p[0] + p[1]) * y[0],
        p[0] * y[0],
        p[1] * y[0] - p[2] * y[2] - exchange,
        p[2] * y[2],
        exchange,
    ]


def lotka_volterra(t, y, p):
    return [p[0] * y[0] - p[1] * y[0] * y[1], p[2] * y[0] * y[1] - p[3] * y[1]]


def robertson(t, y, p):
    r1, r2, r3 = p[0] * y[0], p[1] * y[1] ** 2, p[2] * y[1] * y[2]
    return [r3 - r1, r1 - r2 - r3, r2]


class Case(NamedTuple):
    field: Callable
    y0: list[float]
    times: np.ndarray
    true: list[float]
    guess: list[float]
    stiff: bool = False


CASES = {
    "gas-oil": Case(gas_oil, [1, 0], np.linspace(0, 0.95, 21), [12, 8, 1], [2, 2, 2]),
    "pinene": Case(
        pinene,
        [100, 0, 0, 0, 0],
        np.geomspace(1200, 36000, 8),
        [6e-5, 3e-5, 2e-5, 3e-4, 4e-5],
        [1e-4] * 5,
    ),
    "lotka-volterra": Case(
        lotka_volterra, [1, 1], np.linspace(0, 10, 50), [1.5, 1, 1, 3], [1.2, 1.2, 1.2, 3.6]
    ),
    "robertson": Case(
        robertson, [1, 0, 0], np.logspace(-3, 4, 30), [0.04, 3e7, 1e4], [0.2, 3e6, 1e5], True
    ),
}


def states(case: Case, p: np.ndarray, method: str, rtol: float, sizes: np.ndarray) -> np.ndarray:
    span, tolerances = (0, case.times[-1]), {"rtol": rtol, "atol": 0.01 * rtol * sizes}
    solution = solve_ivp(case.field, span, case.y0, method, case.times, args=(p,), **tolerances)
    if not solution.success:
        raise RuntimeError(solution.message)
    return solution.y.T


def compare(name: str, case: Case) -> Iterator[tuple]:
    """A row of the table for each error."""
    exact = states(case, case.true, "LSODA", 1e-11, np.array(1e-6))
    sizes = exact.max(0)
    sigma = 0.02 * sizes * np.ones_like(exact)
    data = exact + sigma * np.random.default_rng(0).standard_normal(exact.shape)

    def ours(rtol: float | None) -> np.ndarray:
        table, params = (
            {"t": case.times, "y": data},
            {"p": [oc.Free(0, guess=x) for x in case.guess]},
        )
        return oc.fit(case.field, table, case.y0, params=params, sigma=sigma, rtol=rtol).values

    def theirs(method: str, optimiser: str, rtol: float, start: list = case.guess) -> np.ndarray:
        """In logarithms, which keep the parameters positive and need no bounds."""

        def residuals(x: np.ndarray) -> np.ndarray:
            return (
                (states(case, start * np.exp(x - 1), method, rtol, sizes) - data) / sigma
            ).ravel()

        options = {"ftol": rtol, "xtol": rtol, "diff_step": 0.1 * rtol**0.5, "max_nfev": 60}
        found = least_squares(residuals, np.ones(len(start)), method=optimiser, **options)
        return start * np.exp(found.x - 1)

    minimum = theirs("LSODA", "trf", 1e-12, case.true)

    def loosest(run: Callable[[float], np.ndarray], error: float) -> float | None:
        for rtol in 10.0 ** -np.arange(round(-np.log10(error)) - 1, 12):
            with suppress(RuntimeError, ValueError):
                if abs(run(rtol) / minimum - 1).max() <= error:
                    return rtol
        return None

    default = harness.best_time(partial(ours, None), 0.2)
    for error in ERRORS:
        peers = []
        for way in itertools.product(["LSODA"] if case.stiff else ["LSODA", "RK45"], ["lm", "trf"]):
            if rtol := loosest(partial(theirs, *way), error):
                seconds = harness.best_time(partial(theirs, *way, rtol), 0.0)
                peers.append((seconds, f"{', '.join(way)}, {rtol:g}"))
        if not (rtol := loosest(ours, error)):
            raise SystemExit(f"oc.fit does not reach {error:g} on {name}.")
        own, (peer, way) = harness.best_time(partial(ours, rtol), 0.2), min(peers)
        yield name, error, 1e3 * own, rtol, 1e3 * peer, way, peer / default, peer / own


def main() -> None:
    parts = harness.command_line(__doc__, CASES).parts
    with np.errstate(all="ignore"):
        rows = [row for name in parts for row in compare(name, CASES[name])]
    print(f"{harness.machine()}\n")
    header = "Model", "Error", "oc.fit, ms", "rtol", "scipy, ms", "scipy's best"
    harness.print_table([*header, "Ratio under our defaults", "Ratio"], rows)
    harness.verdict(min(row[-1] for row in rows) >= TARGET, f"{TARGET} times scipy in each row")


if __name__ == "__main__":
    main()
