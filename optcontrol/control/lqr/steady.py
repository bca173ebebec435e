"""The regulator of an infinite horizon, in continuous or discrete time."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from optcontrol._core.errors import SolverError
from optcontrol.control.lqr.linear_quadratic import Coefficients
from optcontrol.control.lqr.stabilizability import ROUNDING


def completed(
    c: Coefficients,
    riccati: Callable[[], np.ndarray],
    change: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]],
    unreached: str | None,
    discrete: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """V's form and (K, −k): the P of `riccati`, checked, with the terms of lower degree.

    `change` takes a form to its rate backward in time, or its change in a step, and to its gain.
    `unreached` names a mode that seems beyond the controls' reach.
    """
    n = len(c.A)
    causes = (
        "A mode of A that does not decay is all but beyond the controls' reach, or is undamped and "
        "unseen by Q, or the cost is unbounded below."
    )
    failure = SolverError(f"Riccati's equation has no stabilising solution. {unreached or causes}")
    try:
        with np.errstate(all="ignore"):
            form = np.pad(riccati(), (0, 1))
        residual, gain = change(form)
    except ValueError:  # a LinAlgError, an overflow, or the Schur form cannot be ordered
        raise failure from None
    gain = gain[:, :-1]
    sizes = abs(c.Q) + abs(form[:-1, :-1]) @ abs(c.A) + abs(gain.T @ c.R @ gain)
    solved = abs(residual[:-1, :-1]).max() <= 1e-6 * sizes.max()
    closed = c.A - c.B @ gain - discrete * np.eye(n)  # gives the state's rate, or its change
    rates = np.linalg.eigvals(closed)
    growth = abs(1 + rates).max() - 1 + ROUNDING if discrete else rates.real.max()
    # A mode that seems out of reach may only be badly scaled. Then the loop plainly damps it.
    margin = 1e-9 * np.linalg.norm(closed, 2) if unreached else 0.0
    if not (solved and growth < -margin):
        raise failure
    form[-1, :-1] = form[:-1, -1] = np.linalg.solve(closed.T, -residual[:-1, -1])
    _, gain = change(form)
    rest = np.append(np.linalg.solve(closed, c.B @ gain[:, -1] - c.dynamics[:, n]), 1)
    form[-1, -1] = -rest @ form @ rest
    return form, c.gain_of_controls(gain)
