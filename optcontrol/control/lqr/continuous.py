"""Riccati's differential equation and its constant solution."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np
from scipy.linalg import solve_continuous_are

from optcontrol._core.errors import SolverError
from optcontrol._solve import solve
from optcontrol.control.lqr.linear_quadratic import Coefficients, LinearQuadratic
from optcontrol.control.lqr.stabilizability import why_unstabilizable
from optcontrol.control.lqr.steady import completed

FEWEST_STEPS = 64
"""Of a problem that varies, so that a quiet start does not hide what follows."""


def algebraic(c: Coefficients) -> tuple[np.ndarray, np.ndarray]:
    """V's form and (K, −k) on an infinite horizon."""

    def change(form: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return _hamiltonian(c, form), _gain(c, form)

    q, r = ((x + x.T) / 2 for x in (c.Q, _convex(c, 0.0).R))
    riccati = partial(solve_continuous_are, c.A, c.B, q, r, s=c.N)
    return completed(c, riccati, change, why_unstabilizable(c.A, c.B), discrete=False)


def differential(
    model: LinearQuadratic, final: np.ndarray, start: float, end: float, rtol: float
) -> Callable[[np.ndarray], np.ndarray]:
    """Solve backward from each impulse to the one before it, which is then added to the form."""
    impulses, knots = model.impulses(start, end), model.breakpoints(start, end)
    survey = [_convex(model.at(t), t) for t in np.linspace(start, end, 1 if model.constant else 9)]

    def rate(first: float, last: float, to_go: float, form: np.ndarray) -> np.ndarray:
        """In the time to go, which resolves the briefest transient at the end."""
        t = max(first, last - to_go)
        return _hamiltonian(survey[0] if model.constant else _convex(model.at(t), t), form)

    # P falls from the terminal weight or rises from zero, so either weight may set its size.
    running = max(abs(c.Q).max() for c in survey) * (end - start)
    weights = (running, abs(final[:-1, :-1]).max(), abs(survey[0].R).max())
    units = np.append(np.ones(len(final) - 1), max(1, *(c.offset for c in survey)))
    atol = 1e-4 * rtol * min(weight for weight in weights if weight > 0) * np.outer(units, units)
    edges, form = np.array([start, *(x.t for x in impulses), end]), final
    pieces: list[Callable[[np.ndarray], np.ndarray]] = []
    for k in reversed(range(len(edges) - 1)):
        first, last = edges[k : k + 2].tolist()
        try:
            forms = solve(
                partial(rate, first, last),
                (0, last - first),
                form,
                rtol=rtol,
                atol=atol,
                max_step=None if model.constant else (end - start) / FEWEST_STEPS,
                breakpoints=last - knots[(first <= knots) & (knots <= last)],
                t_eval=[0],
                dense=True,
                backend="numpy",  # to compile it would take ten times as long as to solve it
            )
        except SolverError as error:
            t = last - (error.t or 0)
            raise SolverError(
                f"Riccati's equation has no finite solution before t = {t:.6g}. From there the "
                "cost is unbounded below, or too large for float64.",
                t,
            ) from error
        pieces.append(partial(_by_time_to_go, forms, last))
        if k:
            form = forms.y_final + impulses[k - 1].cost
    return partial(_by_piece, edges[1:-1], pieces[::-1], final.shape) if impulses else pieces[0]


def gains(
    model: LinearQuadratic, form: Callable[[np.ndarray], np.ndarray], s: np.ndarray
) -> np.ndarray:
    """(K, −k) at the times s."""
    forms = form(s)
    if model.constant:
        return _gain(model.at(0.0), forms)
    pairs = zip(s.ravel().tolist(), forms.reshape(-1, *forms.shape[-2:]), strict=True)
    return np.reshape([_gain(model.at(t), x) for t, x in pairs], (*s.shape, -1, forms.shape[-1]))


def _convex(coefficients: Coefficients, t: float) -> Coefficients:
    if not (least := np.linalg.eigvalsh(coefficients.R)[0]) > 0:
        raise ValueError(
            f"R must be positive definite, but at t = {t:g} it has the eigenvalue {least:g}. Every "
            "control needs a quadratic cost."
        )
    return coefficients


def _gain(coefficients: Coefficients, form: np.ndarray) -> np.ndarray:
    """(K, −k), from V's form."""
    by_costate, direct = coefficients.feedback
    return by_costate @ form[..., :-1, :] + direct


def _hamiltonian(coefficients: Coefficients, form: np.ndarray) -> np.ndarray:
    """H(y, ∇V) as a form in (y, 1), which is the right side of Riccati's equation."""
    size, gain = len(form), _gain(coefficients, form)
    half = 2 * form[:, :-1] @ coefficients.dynamics[:, :size] - gain.T @ coefficients.R @ gain
    return coefficients.cost[:size, :size] + (half + half.T) / 2


def _by_time_to_go(
    forms: Callable[[np.ndarray], np.ndarray], end: float, s: np.ndarray
) -> np.ndarray:
    return forms(end - s)


def _by_piece(
    times: np.ndarray,
    pieces: list[Callable[[np.ndarray], np.ndarray]],
    shape: tuple[int, ...],
    s: np.ndarray,
) -> np.ndarray:
    """At one of the `times` between the pieces, the form from then on."""
    index, forms = np.searchsorted(times, s, "right"), np.empty(s.shape + shape)
    for k in np.unique(index):
        forms[index == k] = pieces[k](s[index == k])
    return forms
