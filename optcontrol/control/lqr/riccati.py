"""The linear-quadratic regulator, in continuous time, in discrete time or with a held control."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from numbers import Integral
from typing import Any, cast

import numpy as np

from optcontrol._core.arrays import as_float
from optcontrol._core.free import Free
from optcontrol._core.options import checks_options
from optcontrol._core.spans import checked_span, within_span
from optcontrol._core.summary import summary
from optcontrol._core.types import ArrayLike, StateLike
from optcontrol.control.lqr import continuous, discrete
from optcontrol.control.lqr.expansion import is_linear_quadratic, linearize
from optcontrol.control.lqr.linear_quadratic import LinearQuadratic, Varying
from optcontrol.control.lqr.sampling import held, sampled, transition
from optcontrol.control.lqr.stabilizability import why_unstabilizable
from optcontrol.control.policies import times_and_states
from optcontrol.control.problem import ControlProblem
from optcontrol.control.state_space import ControlSystem, Plant, StateSpace, is_system

_ALWAYS = (-math.inf, math.inf)


@dataclass(frozen=True, eq=False)
class Regulator:
    """The value and the optimal feedback of a linear-quadratic problem, from `lqr` or `dlqr`.

    V(s, y) = yᵀPy + 2qᵀy + r, and the feedback u = −Ky + k that attains it.

    Its methods take what those of a `ValueFunction` do. On an infinite horizon they do not depend
    on s, and if the cost accrues for ever, V is the cost relative to that at the loop's rest point.

    With a `dt`, the control is that for the step which begins at s. A finite horizon is then a
    whole number of steps, and s must be the time of a sample; the last has a value but no control.
    There may be 10⁶ steps, or 10⁸/(n + m + 1)² if that is fewer, for n states and m controls.

    >>> oc.lqr([[0, 1], [0, 0]], [0, 1], [[1, 0], [0, 2]], 1)
    Regulator on an infinite horizon
      K  [[1. 2.]]
      P  [[2. 1.]
          [1. 2.]]
    """

    model: LinearQuadratic = field(repr=False)
    """The problem that it solves."""
    t_span: tuple[float, float]
    """The start and the end of its horizon."""
    dt: float | None
    """The time between samples, or None if the control is continuous."""
    _form: Callable[[np.ndarray], np.ndarray] = field(repr=False)
    """From times (…) to V as a quadratic form in (y, 1)."""
    _gains: Callable[[np.ndarray], np.ndarray] = field(repr=False)
    """From times (…) to (K, −k)."""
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

    def state_space(self) -> ControlSystem:
        """The closed loop u = −Ky + v of an infinite horizon, as a python-control system of v.

        Its variables are the deviations from the loop's rest point. With a `dt` it is discrete.
        """
        if self.t_span != _ALWAYS:
            raise ValueError("The gain varies in time. A StateSpace needs t_span=(0, math.inf).")
        plant, gain = self.model.plant(), self.gain()
        if self.dt and not plant.dt:
            step = transition(self.model.at(0.0), self.dt)
            plant = replace(plant, A=step.A, B=step.B, dt=self.dt)
        return replace(plant, A=plant.A - plant.B @ gain, C=plant.C - plant.D @ gain).state_space()

    def _times(self, s: ArrayLike | None) -> np.ndarray:
        first = 0.0 if self.t_span == _ALWAYS else self.t_span[0]
        return within_span(first if s is None else s, *self.t_span)

    def _checked(self, s: ArrayLike, y: StateLike) -> tuple[np.ndarray, np.ndarray]:
        y = self.model.system.ordered(y) if self.model.system else y
        _, y = times_and_states(s, y, self.t_span, self._size, self.model.problem)
        return self._times(s), np.concatenate([y, np.ones((*y.shape[:-1], 1))], -1)

    def __repr__(self) -> str:
        start, end = self.t_span
        horizon = (
            f"at the start of ({start:g}, {end:g})" if end < np.inf else "on an infinite horizon"
        )
        return summary(f"Regulator {horizon}", dt=self.dt, K=self.gain(), P=self.riccati())


@checks_options
def lqr(
    A: Varying | StateSpace | ControlProblem | LinearQuadratic,
    B: Varying | None = None,
    Q: Varying | None = None,
    R: Varying | None = None,
    *,
    N: Varying | None = None,
    drift: Varying | None = None,
    reference: Varying | None = None,
    terminal: ArrayLike | None = None,
    t_span: tuple[float, float | Free] | None = None,
    dt: float | None = None,
    rtol: float = 1e-10,
) -> Regulator:
    """Minimise ∫ eᵀQe + uᵀRu + 2eᵀNu dt + e(T)ᵀ terminal e(T) along ẏ = Ay + Bu + drift.

    Here e = y − reference. With K = R⁻¹(BᵀP + Nᵀ), Riccati's equation is

        −Ṗ = AᵀP + PA − KᵀRK + Q,    P(T) = terminal,

    and on an infinite horizon P is its constant solution that makes A − BK stable (Kalman, 1960).

    Args:
        A: A matrix; or alone, a linear-quadratic `ControlProblem` or the result of `linearize`;
            or a `StateSpace`, followed by Q, R and perhaps N. A discrete one is solved as by
            `dlqr`, and one with `dt=None` is continuous. Its labels may then name the states.
        B, Q, R, N, drift, reference, terminal: Arrays; a number as a weight multiplies I. On a
            finite horizon these and A may be `Signal`s or functions of the time.
        t_span: (start, end). By default a problem's own, and for matrices (0, math.inf).
        dt: Hold the control over intervals of this length. The dynamics and the cost are still the
            continuous ones, and the regulator is the best of those that hold it. A mode may grow
            by a factor of e³⁴ within one at most, past which no rounded control could hold it.
        rtol: The tolerance of the differential equation.

    Raises:
        SolverError: If the cost is unbounded below, or no feedback stabilises the system.

    >>> oc.lqr([[0, 1], [0, 0]], [0, 1], [[1, 0], [0, 2]], 1).gain().round(9)
    array([[1., 2.]])
    """
    if not 0 < rtol < 1:
        raise ValueError(f"rtol must be above 0 and below 1, not {rtol}.")
    given = {"B": B, "Q": Q, "R": R, "N": N, "drift": drift}
    given |= {"reference": reference, "terminal": terminal}
    return _regulator(_model(A, given), t_span, _period(dt), rtol, terminal is not None)


@checks_options
def dlqr(
    A: Varying | StateSpace,
    B: Varying | None = None,
    Q: Varying | None = None,
    R: Varying | None = None,
    *,
    N: Varying | None = None,
    drift: Varying | None = None,
    reference: Varying | None = None,
    terminal: ArrayLike | None = None,
    t_span: tuple[float, float] | None = None,
    dt: float | None = None,
) -> Regulator:
    """Minimise Σ eᵀQe + uᵀRu + 2eᵀNu + e(T)ᵀ terminal e(T), where the next y is Ay + Bu + drift.

    Here e = y − reference, and the sum runs over the times before T. With P⁺ for the next P,

        K = (R + BᵀP⁺B)⁻¹(BᵀP⁺A + Nᵀ),    P = AᵀP⁺A − (AᵀP⁺B + N)K + Q,    P(T) = terminal.

    R may be singular, as long as R + BᵀP⁺B is positive definite. The arguments are those of `lqr`,
    except for these:

    Args:
        A: A matrix; or a discrete `StateSpace`, followed by Q and R.
        t_span: The times of the first and the last state. By default there is no last.
        dt: The time of a step, which changes no matrix. By default it is the system's, or else the
            time is the number of the step.

    >>> oc.dlqr(1, 1, 1, 1, t_span=(0, 3)).riccati([0, 1, 2, 3]).ravel().round(9)
    array([1.6, 1.5, 1. , 0. ])
    """
    given = {"B": B, "Q": Q, "R": R, "N": N, "drift": drift}
    given |= {"reference": reference, "terminal": terminal}
    model = _model(A, given, dt := _period(dt), in_steps=True)
    if model.dt is None:
        raise TypeError("The system is continuous. To hold its control, use oc.lqr(…, dt=…).")
    return _regulator(model, t_span, dt, 0.0, terminal is not None)


def _period(dt: float | None) -> float | None:
    if dt is None:
        return None
    if not 0 < (period := as_float(dt, "dt")) < math.inf:
        raise ValueError(f"dt must be positive and finite, not {dt}.")
    return int(dt) if isinstance(dt, Integral) else period


def _model(
    first: Any, given: dict[str, Varying | None], dt: float | None = None, in_steps: bool = False
) -> LinearQuadratic:
    """If `in_steps`, plain matrices are those of a step that takes `dt`."""
    if isinstance(first, ControlProblem | LinearQuadratic):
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
    plant, given, dt = None, {"A": first, **given}, (dt or 1) if in_steps else None
    if is_system(first):
        plant = Plant.of(first)
        if len(weights := [given[x] for x in "BQRN" if given[x] is not None]) > 3:
            raise TypeError("The system already says what B is. After it give Q, R and perhaps N.")
        given |= dict(zip("ABQRN", [plant.A, plant.B, *weights, None, None, None], strict=False))
        dt = plant.dt
    if missing := [name for name in "BQR" if given[name] is None]:
        raise TypeError(f"lqr needs the matrix {missing[0]}.")
    return LinearQuadratic.of(given, dt, plant)


def _regulator(
    model: LinearQuadratic,
    t_span: tuple[float, float | Free] | None,
    dt: float | None,
    rtol: float,
    has_terminal: bool,
) -> Regulator:
    if dt and model.dt and not math.isclose(dt, model.dt):
        raise ValueError(f"The system is discrete, with dt = {model.dt:g} and not {dt:g}.")
    dt = model.dt or dt
    if t_span is None:
        t_span = model.problem.t_span if model.problem else (0, math.inf)
    if np.shape(cast(ArrayLike, t_span)) == (2,) and t_span[1] == math.inf:
        if not model.constant or has_terminal:
            raise ValueError("A terminal cost, or a term that varies, needs a finite t_span.")
        c = model.at(0.0)
        if dt and not model.dt:
            form, gain = discrete.algebraic(held(c, dt), why_unstabilizable(c.A, c.B))
        else:
            form, gain = discrete.algebraic(c) if dt else continuous.algebraic(c)
        always = partial(_at_all_times, form), partial(_at_all_times, gain)
        return Regulator(model, _ALWAYS, dt, *always, len(c.A))
    start, end = checked_span(t_span)
    if isinstance(end, Free):
        raise ValueError("Riccati's equation needs a fixed final time.")
    if not dt:
        forms = continuous.differential(model, final := model.terminal(end), start, end, rtol)
        gains = partial(continuous.gains, model, forms)
        return Regulator(model, (start, end), None, forms, gains, len(final) - 1)
    first = model.at(_whole(start, dt))
    times = discrete.sample_times(_whole(start, dt), end, dt, len(first.cost))
    if model.dt:
        times = discrete.on_knots(times, model.breakpoints(start, end), dt)
        at = (lambda t: first) if model.constant else model.at
    else:
        at = sampled(model, start, end, dt, rtol)
    final = model.terminal(_whole(end, dt))
    forms, gains = (
        partial(discrete.at_samples, table, start, dt)
        for table in discrete.backward(at, final, times)
    )
    return Regulator(model, (start, end), dt, forms, gains, len(final) - 1)


def _whole(t: float, dt: float) -> float:
    """An int where `dt` is one, so that a function of the step can index a list."""
    return int(t) if isinstance(dt, int) and t.is_integer() else t


def _at_all_times(form: np.ndarray, s: np.ndarray) -> np.ndarray:
    return np.broadcast_to(form, s.shape + form.shape)
