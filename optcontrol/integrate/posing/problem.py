"""From the arguments of `solve` to what a driver runs."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple, TypeGuard

import numpy as np

from optcontrol._core.arrays import as_dict, to_host
from optcontrol._core.types import ArrayLike, Floats, Span
from optcontrol.integrate.events.event import Event
from optcontrol.integrate.posing.models import CallableModel, Model
from optcontrol.integrate.posing.options import InitialState, Options
from optcontrol.integrate.posing.schedule import (
    Segments,
    by_row,
    extent,
    first_output,
    output_times,
    span_ends,
)
from optcontrol.integrate.posing.variables import Variables
from optcontrol.integrate.state import HostSettings, Plan, Progress, Settings
from optcontrol.integrate.stepsize.controller import TIME_ROUNDING
from optcontrol.integrate.stepsize.stiffness import LARGE
from optcontrol.integrate.stepsize.tolerance import SMALL
from optcontrol.linalg.solvers import DIRECT
from optcontrol.systems.mass import MassMatrix

if TYPE_CHECKING:
    from optcontrol.integrate.posing.symbolic import SymbolicModel
    from optcontrol.systems.callables import System
    from optcontrol.systems.ode import ODE

_MOST_STEPS, _MOST_COMPILED_STEPS = 1e6, 1e7
_MOST_KEPT_NUMBERS = 2**28  # 2 GiB of steps
_MOST_FIXED_STEPS = 1e11  # many minutes for the smallest compiled system


class Problem(NamedTuple):
    """Per-row numbers are floats, or numpy arrays (rows,)."""

    model: Model
    plan: Plan
    settings: HostSettings
    segments: Segments | None
    times: np.ndarray | None
    """The output times, if they were given."""
    options: Options
    variables: Variables | None = None
    """What sensitivities are wanted by."""

    def initial_progress(self) -> Progress:
        """Everything but the state."""
        t0, t1 = self.settings.t0, self.settings.t1
        return Progress(
            t0,
            segment=self.segments.entered(t0, t1 < t0) if self.segments else 0.0,
            output=first_output(self.times, t0, t1)
            if self.times is not None and self.plan.has_times
            else 0.0,
            dt=float(self.options.first_step or 0.0),
        )

    def time_table(self) -> np.ndarray:
        return np.append(self.times if self.times is not None else [], np.nan)[None, :, None]


def is_symbolic(system: object) -> TypeGuard[ODE]:
    """Whether it is an `ODE`, without importing sympy to tell."""
    return hasattr(system, "in_symbols")


def pose(
    system: System, t_span: Span, y0: InitialState, options: Options, check: bool = True
) -> Problem:
    """Check the arguments against each other."""
    t0, t1 = span_ends(t_span)
    model = _model(system, y0, options, t_span, (t0, t1))
    if options.mass is not None:
        model = model.with_mass(MassMatrix.of(options.mass, model.y0.shape[-1]))
    batch = model.layout.batch
    t0, t1 = by_row(t0, batch, "The start of t_span"), by_row(t1, batch, "The end of t_span")
    on_scipy = isinstance(options.method, str) and options.method.startswith("scipy:")
    segments = _segments(model, options.breakpoints, t0, t1, on_scipy)
    times = None if options.t_eval is None else output_times(options.t_eval, t0, t1)
    adaptive = options.dt is None
    if options.dt is None:
        dt = math.inf if options.max_step is None else float(options.max_step)
        compiled = not model.calls_python and options.backend in ("auto", "llvm")
        max_steps = _MOST_COMPILED_STEPS if compiled else _MOST_STEPS
        if times is None and not batch:
            max_steps = min(max_steps, max(1e3, _MOST_KEPT_NUMBERS // model.y0.shape[-1]))
        max_steps += segments.table.shape[1] if segments else 0
    else:
        dt = _fixed_step(options.dt, t0, t1)
        keeps_all = bool(options.dense) or (times is None and not batch)
        max_steps = options.max_steps or _fixed_step_limit(model, dt, t0, t1, keeps_all)
    settings = Settings(
        t0,
        t1,
        dt,
        float(options.min_step or 0.0),
        float(options.max_steps or max_steps),
        *_tolerances(model, options),
    )
    plan = Plan(
        adaptive,
        keep_steps=times is None and not batch,
        has_times=times is not None
        and (_times_need_gradient(t_span, options, model) or not _only_the_end(times, t1)),
        dense=bool(options.dense),
        has_segments=segments is not None,
        events=tuple(map(Event.kind, model.events)),
        may_double=adaptive and not (options.rtol is None and options.atol is None),
        scale_atol=adaptive and options.atol is None and has_small_component(model),
        check=check,
        locates=check and not on_scipy,
        has_min_step=options.min_step is not None,
        large=options.method == "auto" and model.y0.shape[-1] >= LARGE,
        keep_start=bool(
            times is None and batch and model.mass_matrix and model.mass_matrix.singular
        ),
        has_rtols=settings.rtols is not None,
        linear_solver=str(options.linear_solver) if options.linear_solver in DIRECT else "python",
    )
    if options.jac_sparsity is not None:
        options = options._replace(jac_sparsity=model.flat_sparsity(options.jac_sparsity))
    wanted = options.sensitivities
    variables = None if wanted is None else Variables.of(model, wanted, y0)
    return Problem(model, plan, settings, segments, times, options, variables)


def has_small_component(model: Model) -> bool:
    ops = model.layout.ops
    return ops.any(abs(model.y0) < SMALL)


def _times_need_gradient(t_span: Span, options: Options, model: Model) -> bool:
    """Whether a gradient by the times is wanted, so that the end and an output there differ."""
    times = (*t_span, options.t_eval) if model.layout.ops.recording else ()
    return bool(times) and any(getattr(time, "requires_grad", False) for time in times)


def _only_the_end(times: np.ndarray, t1: Floats) -> bool:
    """Whether the final state is the whole output, so that the loop need not watch for times."""
    return not len(times) or (len(times) == 1 and isinstance(t1, float) and bool(times[0] == t1))


def _model(
    system: System, y0: InitialState, options: Options, t_span: Any, ends: Sequence[Floats]
) -> Model:
    params = {} if options.params is None else options.params
    if type(params) is not dict:
        params = as_dict(params, "params")
    events = Event.listed(options.events)
    if not is_symbolic(system):
        return CallableModel.of(
            system, y0, params, events, options.batch_dims or 0, options.jacobian
        )
    if options.jacobian is not None:
        raise ValueError("A symbolic system's Jacobian is derived; leave jacobian= out.")
    times = [x if getattr(x, "requires_grad", False) else ends[k] for k, x in enumerate(t_span)]
    if getattr(options.t_eval, "requires_grad", False):
        times.append(options.t_eval.new_zeros(()))  # it makes the result a tensor, not a batch
    model = _symbolic_model().of(system, y0, params, events, times)
    if options.batch_dims not in (None, 0, len(model.layout.batch)):
        raise ValueError("A symbolic system's batch is every axis of y0 but the last.")
    return model


@cache
def _symbolic_model() -> type[SymbolicModel]:
    """A script that has only callables never waits for sympy."""
    from optcontrol.integrate.posing.symbolic import SymbolicModel

    return SymbolicModel


def _segments(
    model: Model, breakpoints: ArrayLike | None, t0: Floats, t1: Floats, on_scipy: bool
) -> Segments | None:
    """scipy's solvers locate nothing, so a formula's switches and pulses in time are listed."""
    timed = [_by_row(x.times, model.layout.batch) for x in model.events if x.times is not None]
    if breakpoints is None and not (timed or model.signals or on_scipy):
        return None
    low, high = extent(t0, t1)
    listed = (model.jumps(low, high), model.pulses(low, high)) if on_scipy else ()
    found = [*timed, *(x[None] for x in listed if x is not None)]
    for signal in model.signals:
        signal.check_covers(np.array([low, high]))
        found.append(signal.times[None])
    if breakpoints is not None:
        found.append(to_host(breakpoints, "breakpoints").reshape(1, -1))
        if np.isnan(found[-1]).any():
            raise ValueError("breakpoints must be times, but one is NaN.")
    if not found:
        return None
    segments = Segments.of(found, model.tabulated_signals, model.layout.batch, low, high)
    for times in timed:
        segments = segments.with_event(times, t0, t1)
    return segments


def _by_row(times: np.ndarray, batch: tuple[int, ...]) -> np.ndarray:
    """An event's times: one row for all, or one for each."""
    if times.ndim == 1:
        return times[None]
    try:
        return np.broadcast_to(times, batch + times.shape[-1:]).reshape(-1, times.shape[-1])
    except ValueError:
        raise ValueError(
            f"An event's times have shape {times.shape}, which does not fit the batch {batch}."
        ) from None


def _fixed_step(dt: float, t0: Floats, t1: Floats) -> float:
    if getattr(dt, "requires_grad", False):
        raise ValueError("dt carries no gradient. Differentiate by the end of t_span instead.")
    low, high = extent(t0, t1)
    farthest = high if high > -low else -low
    if dt <= 4 * TIME_ROUNDING * farthest:
        raise ValueError(f"dt = {dt} is too small for float64 to tell times near {farthest} apart.")
    return float(dt)


def _fixed_step_limit(model: Model, dt: float, t0: Floats, t1: Floats, keeps_all: bool) -> float:
    """Refuse steps that are too many to take or to keep. If an event may end them, cap them."""
    lengths = t1 - t0
    steps = (abs(lengths) if isinstance(lengths, float) else np.abs(lengths).max(initial=0)) / dt
    most, numbers = _MOST_FIXED_STEPS, model.y0.shape[-1] + 1
    if keeps_all and steps * numbers * model.layout.rows > _MOST_KEPT_NUMBERS:
        most = min(most, _memory() / (numbers * model.layout.rows * model.y0.itemsize))
    if steps <= most:
        return math.inf
    if any(event.terminal for event in model.events):
        return most
    advice = (
        "Lengthen dt, or raise the limit with max_steps=."
        if most == _MOST_FIXED_STEPS
        else "That is as many as this machine's memory can keep: lengthen dt, or keep only some "
        "times, with t_eval= and without dense=."
    )
    raise ValueError(
        f"dt = {dt:g} needs {steps:.3g} steps, but the limit, max_steps, is {most:.3g}. {advice}"
    )


def _memory() -> float:
    """The bytes of physical memory, or ∞ on a system that does not say."""
    try:
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    except (AttributeError, ValueError):
        return math.inf


def _tolerances(model: Model, options: Options) -> tuple[float, Floats, np.ndarray | None]:
    """Half the digits of the state's precision by default, and never more than it can hold."""
    ops, rtol, atol = model.layout.ops, options.rtol, options.atol
    if rtol is None:
        rtol = 1e-8 if ops.epsilon < 1e-15 else max(1e-5, 4 * ops.epsilon)
    rtols = None
    if not isinstance(rtol, float) and np.ndim(rtol):
        flat = model.flat_tolerance(rtol, "rtol")
        rtol, rtols = flat.min(), np.maximum(flat, ops.epsilon)
    absolute, rtol = rtol == 0, max(float(rtol), ops.epsilon)
    if atol is None:
        atol = 1e-10 if absolute else 0.01 * rtol
    if isinstance(atol, (float, int)):
        valid, floored = 0 <= atol < math.inf, max(float(atol), ops.tiny)
    else:
        flat = model.flat_tolerance(atol)
        valid, floored = bool(((flat >= 0) & (flat < math.inf)).all()), np.maximum(flat, ops.tiny)
    if not valid:
        raise ValueError(f"atol must be finite and not negative, not {options.atol}.")
    return rtol, floored, rtols
