"""Sensitivities of a function that stays eager, from differences of whole solves.

Differences of the field alone would miss the jumps that such a function hides. Those of the
solution hold everything that moves it, at the price of two tighter solves for each variable.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, cast

import numpy as np

from optcontrol._core.arrays import to_host
from optcontrol._core.types import Floats
from optcontrol.integrate.output.solution import outputs
from optcontrol.integrate.posing.models import CallableModel, Model, Variable
from optcontrol.integrate.posing.problem import Problem
from optcontrol.integrate.posing.variables import Variables
from optcontrol.integrate.run import Run
from optcontrol.systems.layout import FLOAT64

if TYPE_CHECKING:
    from optcontrol.integrate.posing.symbolic import SymbolicModel

_TIGHTER, _TIGHTEST = 1e-3, 1e-13
_ROUNDS = 4  # steps that are tried
_TINY = FLOAT64.tiny


def difference_quotient(
    moved: Callable[[float], np.ndarray], base: np.ndarray, sizes: Floats, accuracy: float
) -> np.ndarray:
    """The slope at 0 of `moved`, whose values are good to `accuracy` times their `sizes`.

    The formula is one-sided and of second order, so it stays inside a domain such as p ≥ 0. The
    step is adapted until truncation and noise balance, and each vector along the last axis keeps
    its best estimate. Where `moved` gives NaN, the other side is tried.
    """
    slope, errors = np.full(base.shape, np.nan), np.full(base.shape[:-1], np.inf)
    step, alive, turned = accuracy ** (1 / 3), np.isfinite(base).all(-1), False

    def norm(x: np.ndarray) -> np.ndarray:
        return np.asarray((abs(x) / sizes).max(-1))

    for count in range(_ROUNDS if alive.any() else 0):
        near, far = moved(step) - base, moved(2 * step) - base
        estimate, noise = (2 * near - far / 2) / step, 4 * accuracy
        change = np.nanmax(norm(near), initial=0.0)
        truncation = np.maximum(norm(far - 2 * near) - noise, 0) ** 2 / max(change, noise)
        error = (truncation + noise) / abs(step)
        # A long step may reach where the variable acts, although it does not here.
        strays = (abs(step) > accuracy ** (1 / 3)) & (norm(estimate - slope) > 10 * errors)
        better = (error < errors) & ~strays
        slope[better], errors[better] = estimate[better], error[better]
        if not turned and np.isinf(errors[alive]).any():
            step, turned = -step, True
            continue
        usual = np.nanquantile(truncation, 0.9) if np.isfinite(truncation).any() else np.inf
        settled = usual + noise <= 1000 * accuracy ** (2 / 3) * change
        if settled or strays.any() or (count and not change):
            break
        step *= np.clip(
            (noise / (usual + _TINY)) ** (1 / 3),
            1e-3,
            max(1.0, accuracy ** (1 / 3) / max(change, accuracy)),
        )
    return slope


def tightened(rtol: float) -> float:
    """The tolerance of the solves whose differences are to be about as good as `rtol` allows."""
    return min(rtol, max(_TIGHTER * rtol, _TIGHTEST))


def run_with_differences(
    drive: Callable[[Problem], Run], problem: Problem, variables: Variables
) -> Run:
    """The state jumps at a reset, and ends at a terminal event: there a sensitivity is NaN."""
    run = drive(problem)
    times = to_host(outputs(problem, run)[0])
    precise = _precise(problem, times)
    model, accuracy = precise.model, precise.settings.rtol if problem.plan.adaptive else _TIGHTEST
    base, passed = _sampled(precise, drive(precise))
    sizes = np.nanmax(abs(base), 0, initial=0.0) + precise.settings.atol / precise.settings.rtol

    def moved(variable: Variable, seed: np.ndarray, unit: Floats, share: float) -> np.ndarray:
        posed = precise._replace(model=_moved(model, variables, variable, seed, share * unit))
        try:
            states, resets = _sampled(posed, drive(posed))
        except (ArithmeticError, ValueError):  # the move has left the function's domain
            return np.full(base.shape, np.nan)
        return np.where((resets == passed)[..., None], states, np.nan)

    columns = []
    with np.errstate(all="ignore"):
        seeds = variables.seeds(model, problem.settings.t0).swapaxes(0, 1)
        for variable, seed in zip(variables.items, seeds, strict=True):
            value = variables.values(model, variable)
            unit = np.where(value != 0, value, 1.0)
            slope = difference_quotient(partial(moved, variable, seed, unit), base, sizes, accuracy)
            columns.append(slope / np.reshape(unit, (-1, 1)))
    values = np.stack(columns, 2)
    if problem.plan.keep_steps and run.events:
        cuts = np.array(
            [(x.resets or x.terminal) and not x.timed for x in problem.plan.events], bool
        )
        kinds, at = run.events.scalars.T
        for t in at[cuts[kinds.astype(int)]]:
            values[abs(times - t) <= accuracy * abs(times[-1] - times[0])] = np.nan
    return run._replace(sensitivities=problem.model.layout.ops.array(values))


def _precise(problem: Problem, times: np.ndarray) -> Problem:
    """In float64, at a tighter tolerance, and with the outputs that the solve has had."""
    model, plan, settings = problem.model, problem.plan, problem.settings
    model = replace(model, layout=replace(model.layout, ops=FLOAT64), y0=to_host(model.y0))  # type: ignore[type-var]
    if plan.keep_steps:  # the second output at a time is that after a reset
        again = np.append(False, np.diff(times) == 0)
        problem = problem._replace(times=np.where(again, np.nextafter(times, settings.t1), times))
        plan = plan._replace(keep_steps=False, has_times=True)
    if plan.adaptive:
        factor = tightened(min(settings.rtol, 1e-6)) / settings.rtol
        settings = settings._replace(
            rtol=factor * settings.rtol,
            atol=factor * settings.atol,
            rtols=None if settings.rtols is None else factor * settings.rtols,
            max_steps=10 * settings.max_steps,
        )
    return problem._replace(model=model, plan=plan._replace(dense=False), settings=settings)


def _sampled(problem: Problem, run: Run) -> tuple[np.ndarray, np.ndarray]:
    """The outputs (times, rows, n), and how many resets lie before each."""
    times, states = map(to_host, outputs(problem, run))
    passed = np.zeros(states.shape[:2])
    if run.events:
        direction = np.broadcast_to(np.sign(problem.settings.t1 - problem.settings.t0), len(run.y))
        by_row = np.broadcast_to(times.reshape(len(times), -1), passed.shape)
        for row, (kind, t) in zip(run.events.rows, run.events.scalars, strict=True):
            if problem.plan.events[int(kind)].resets:
                passed[:, row] += direction[row] * (by_row[:, row] - t) > 0
    return states, passed


def _moved(
    model: Model, variables: Variables, variable: Variable, seed: np.ndarray, step: Floats
) -> Model:
    y0 = model.y0 + (np.reshape(step, (-1, 1)) * seed).reshape(model.y0.shape)
    name, entry = variable
    if name is None:
        return replace(model, y0=y0)  # type: ignore[type-var]
    if not isinstance(model, CallableModel):
        symbolic = cast("SymbolicModel", model)
        value = symbolic.by_row(name) + step
        value = value.reshape(model.layout.batch) if np.ndim(value) else float(value)  # type: ignore[union-attr]
        return replace(symbolic, y0=y0, values={**symbolic.values, name: value})
    array = to_host(model.params[str(name)]).copy()  # type: ignore[arg-type]
    array.reshape(np.size(step), -1)[:, entry] += step
    return replace(model, params={**model.params, str(name): array if array.ndim else float(array)})
