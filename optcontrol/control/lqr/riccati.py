"""The linear-quadratic regulator, from Riccati's differential or algebraic equation."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import cast

import numpy as np
from scipy.linalg import solve_continuous_are

from optcontrol._core.errors import SolverError
from optcontrol._core.free import Free
from optcontrol._core.options import checks_options
from optcontrol._core.spans import checked_span, within_span
from optcontrol._core.types import ArrayLike, StateLike
from optcontrol._solve import solve
from optcontrol.control.lqr.expansion import is_linear_quadratic, linearize
from optcontrol.control.lqr.linear_quadratic import Coefficients, LinearQuadratic, Varying
from optcontrol.control.lqr.stabilizability import why_unstabilizable
from optcontrol.control.policies import times_and_states
from optcontrol.control.problem import ControlProblem

_FEWEST_STEPS = 64  # of a problem that varies, so that a quiet start does not hide what follows
_ALWAYS = (-math.inf, math.inf)


@dataclass(frozen=True, eq=False)
class Regulator:
    """V(s, y) = yᵀPy + 2qᵀy + r, and the feedback u = −Ky + k that attains it.

    Its methods take what those of a `ValueFunction` do. On an infinite horizon they do not depend
    on s, and if the cost accrues for ever, V is the cost relative to that at the loop's rest point.
    """

    model: LinearQuadratic = field(repr=False)
    t_span: tuple[float, float]
    _form: Callable[[np.ndarray], np.ndarray] = field(repr=False)
    """From times (…) to V as a quadratic form in (y, 1)."""
    _size: int = field(repr=False)

    def riccati(self, s: ArrayLike | None = None) -> np.ndarray:
        """P (…, n, n), by default at the first time."""
        return self._form(self._times(s))[..., :-1, :-1].copy()

    def gain(self, s: ArrayLike | None = None) -> np.ndarray:
        """K (…, m, n), by default at the first time."""
        return self._gains(self._times(s))[..., :-1].copy()

    def __call__(self, s: ArrayLike, y: StateLike) -> np.ndarray:
        s, z = self._checked(s, y)
        return np.einsum("...i,...ij,...j", z, self._form(s), z)

    def gradient(self, s: ArrayLike, y: StateLike) -> np.ndarray:
        """∇V (…, n), which along an optimal path is the costate."""
        s, z = self._checked(s, y)
        return 2 * np.einsum("...ij,...j", self._form(s)[..., :-1, :], z)

    def policy(self, s: ArrayLike, y: StateLike) -> np.ndarray:
        """The optimal controls (…, m)."""
        s, z = self._checked(s, y)
        return -np.einsum("...ij,...j", self._gains(s), z)

    def _times(self, s: ArrayLike | None) -> np.ndarray:
        first = 0.0 if self.t_span == _ALWAYS else self.t_span[0]
        return within_span(first if s is None else s, *self.t_span)

    def _checked(self, s: ArrayLike, y: StateLike) -> tuple[np.ndarray, np.ndarray]:
        _, y = times_and_states(s, y, self.t_span, self._size, self.model.problem)
        return self._times(s), np.concatenate([y, np.ones((*y.shape[:-1], 1))], -1)

    def _gains(self, s: np.ndarray) -> np.ndarray:
        forms = self._form(s)
        if self.model.constant:
            return _gain(self.model.at(0.0), forms)
        pairs = zip(s.ravel().tolist(), forms.reshape(-1, *forms.shape[-2:]), strict=True)
        gains = [_gain(self.model.at(t), form) for t, form in pairs]
        return np.reshape(gains, (*s.shape, -1, self._size + 1))


@checks_options
def lqr(
    A: Varying | ControlProblem | LinearQuadratic,
    B: Varying | None = None,
    Q: Varying | None = None,
    R: Varying | None = None,
    *,
    N: Varying | None = None,
    drift: Varying | None = None,
    reference: Varying | None = None,
    terminal: ArrayLike | None = None,
    t_span: tuple[float, float | Free] | None = None,
    rtol: float = 1e-10,
) -> Regulator:
    """Minimise ∫ eᵀQe + uᵀRu + 2eᵀNu dt + e(T)ᵀ terminal e(T) along ẏ = Ay + Bu + drift.

    Here e = y − reference. With K = R⁻¹(BᵀP + Nᵀ), Riccati's equation is

        −Ṗ = AᵀP + PA − KᵀRK + Q,    P(T) = terminal,

    and on an infinite horizon P is its constant solution that makes A − BK stable (Kalman, 1960).

    Args:
        A: A matrix; or alone, a linear-quadratic `ControlProblem` or the result of `linearize`.
        B, Q, R, N, drift, reference, terminal: Arrays; a number as a weight multiplies I. On a
            finite horizon these and A may be `Signal`s or functions of the time.
        t_span: (start, end). By default a problem's own, and for matrices (0, math.inf).
        rtol: The tolerance of the differential equation.

    Raises:
        SolverError: If the cost is unbounded below, or no feedback stabilises the system.

    >>> lqr([[0, 1], [0, 0]], [0, 1], [[1, 0], [0, 2]], 1).gain().round(9)
    array([[1., 2.]])
    """
    if not 0 < rtol < 1:
        raise ValueError(f"rtol must be above 0 and below 1, not {rtol}.")
    given = {"B": B, "Q": Q, "R": R, "N": N, "drift": drift}
    given |= {"reference": reference, "terminal": terminal}
    model = _model(A, given)
    if t_span is None:
        t_span = model.problem.t_span if model.problem else (0, math.inf)
    if np.shape(cast(ArrayLike, t_span)) == (2,) and t_span[1] == math.inf:
        if not model.constant or terminal is not None:
            raise ValueError("A terminal cost, or a term that varies, needs a finite t_span.")
        form = _algebraic(_convex(model.at(0.0), 0.0))
        return Regulator(model, _ALWAYS, partial(_at_all_times, form), len(form) - 1)
    start, end = checked_span(t_span)
    if isinstance(end, Free):
        raise ValueError("Riccati's equation needs a fixed final time.")
    final = model.terminal(end)
    return Regulator(
        model, (start, end), _differential(model, final, start, end, rtol), len(final) - 1
    )


def _model(
    first: Varying | ControlProblem | LinearQuadratic, given: dict[str, Varying | None]
) -> LinearQuadratic:
    if not isinstance(first, ControlProblem | LinearQuadratic):
        if missing := [name for name in "BQR" if given[name] is None]:
            raise TypeError(f"lqr needs the matrix {missing[0]}.")
        return LinearQuadratic.of({"A": first, **given})
    if extra := [name for name, value in given.items() if value is not None]:
        raise TypeError(f"The problem already says what {extra[0]} is; leave it out.")
    if isinstance(first, LinearQuadratic):
        return first
    if first.parameters or not is_linear_quadratic(first):
        raise ValueError(
            "The problem has parameters or constraints, or is not linear and quadratic. Pass "
            "oc.linearize(problem, state, control, params=…)."
        )
    return linearize(first)


def _convex(coefficients: Coefficients, t: float) -> Coefficients:
    if not (least := np.linalg.eigvalsh(coefficients.R)[0]) > 0:
        raise ValueError(
            f"R must be positive definite, but at t = {t:g} it has the eigenvalue {least:g}. Every "
            "control needs a quadratic cost."
        )
    return coefficients


def _gain(coefficients: Coefficients, form: np.ndarray) -> np.ndarray:
    """(K, −k), from V's form."""
    size = form.shape[-1]
    slope = coefficients.B.T @ form[..., :-1, :] + coefficients.cost[size:, :size]
    return np.linalg.solve(coefficients.R, slope)


def _hamiltonian(coefficients: Coefficients, form: np.ndarray) -> np.ndarray:
    """H(y, ∇V) as a form in (y, 1), which is the right side of Riccati's equation."""
    size, gain = len(form), _gain(coefficients, form)
    half = 2 * form[:, :-1] @ coefficients.dynamics[:, :size] - gain.T @ coefficients.R @ gain
    return coefficients.cost[:size, :size] + (half + half.T) / 2


def _algebraic(c: Coefficients) -> np.ndarray:
    unreached = why_unstabilizable(c.A, c.B)
    causes = (
        "A mode of A that does not decay is all but beyond the controls' reach, or is undamped and "
        "unseen by Q, or the cost is unbounded below."
    )
    failure = SolverError(f"Riccati's equation has no stabilising solution. {unreached or causes}")
    try:
        weights = ((x + x.T) / 2 for x in (c.Q, c.R))
        form = np.pad(solve_continuous_are(c.A, c.B, *weights, s=c.N), (0, 1))
    except ValueError:  # a LinAlgError, or the Schur form cannot be ordered
        raise failure from None
    gain = _gain(c, form)[:, :-1]
    closed, residual = c.A - c.B @ gain, _hamiltonian(c, form)
    sizes = abs(c.Q) + abs(form[:-1, :-1]) @ abs(c.A) + abs(gain.T @ c.R @ gain)
    solved = abs(residual[:-1, :-1]).max() <= 1e-6 * sizes.max()
    # A mode that seems out of reach may only be badly scaled. Then the loop plainly damps it.
    margin = 1e-9 * np.linalg.norm(closed, 2) if unreached else 0.0
    if not (solved and np.linalg.eigvals(closed).real.max() < -margin):
        raise failure
    form[-1, :-1] = form[:-1, -1] = np.linalg.solve(closed.T, -residual[:-1, -1])
    drift = c.dynamics[:, len(c.A)] - c.B @ _gain(c, form)[:, -1]
    rest = np.append(np.linalg.solve(closed, -drift), 1)
    form[-1, -1] = -rest @ form @ rest
    return form


def _differential(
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
                max_step=None if model.constant else (end - start) / _FEWEST_STEPS,
                breakpoints=last - knots[(first <= knots) & (knots <= last)],
                t_eval=[0],
                dense=True,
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


def _at_all_times(form: np.ndarray, s: np.ndarray) -> np.ndarray:
    return np.broadcast_to(form, s.shape + form.shape)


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
