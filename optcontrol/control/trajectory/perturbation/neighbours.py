"""The optima of problems with a slightly different parameter or initial value."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import cast

import numpy as np
import sympy as sp

from optcontrol._core.errors import SolverError
from optcontrol._core.free import Free
from optcontrol.control.trajectory.collocation.single_mesh import (
    WARM,
    MeshSolver,
    Part,
    transcribed,
)
from optcontrol.control.trajectory.collocation.solver import Collocation
from optcontrol.control.trajectory.leg import Leg
from optcontrol.control.trajectory.path import Budget, Outcome
from optcontrol.control.trajectory.posing.guess import Moved
from optcontrol.control.trajectory.posing.instance import Instance
from optcontrol.control.trajectory.posing.standard_form import Posed
from optcontrol.control.trajectory.posing.switches import Switches
from optcontrol.control.trajectory.transcription.phase import Start
from optcontrol.control.trajectory.transcription.polynomials import Polynomials
from optcontrol.control.trajectory.transcription.scales import Scales
from optcontrol.systems.ode import as_written
from optcontrol.systems.signals import Signal

_EFFECT, _TRIALS = 3e-5, 8
_BESIDE = 1e-3  # of the span
_TOLERANCE = 1e-7
_ITERATIONS = 1000


def restarts(legs: Sequence[Leg]) -> list[Start]:
    """The optimum on a mesh, with its multipliers, and with free times at any kinks it crosses."""
    instances, paths = [x.instance for x in legs], [x.path for x in legs]
    if not isinstance(paths[0], Polynomials):  # it was found by shooting
        guesses = list(map(Moved.into, instances, paths))
        found = Collocation(instances, guesses, _TOLERANCE, Budget(_ITERATIONS)).solve()
        if found.outcome is not Outcome.OPTIMAL:
            raise SolverError(found.cause)
        paths = list(found.paths)
    starts = list(map(_restart, instances, cast(list[Polynomials], paths)))
    if any(x.instance.derived(Switches).of_state.any() and not x.modes for x in starts):
        solved = MeshSolver(_TOLERANCE, Budget(_ITERATIONS), freezing=True)(starts, WARM)
        if solved and solved.converged:
            starts = [
                _restart(x, part.path) for x, part in zip(instances, solved.parts, strict=True)
            ]
    return starts


def _restart(instance: Instance, path: Polynomials) -> Start:
    """Where a control jumps at a fixed edge, short intervals on both sides let the jump move."""
    edges, n, guess = path.edges, len(instance.problem.states), Moved(path, *path.edges[[0, -1]])
    controls = path.at(np.arange(2))[n:-n]
    steps = abs(controls[:, 1:, 0] - controls[:, :-1, 1])
    jumps = edges[1:-1][(steps > 0.1 * abs(controls).max((1, 2))[:, None]).any(0)]
    beside = np.add.outer(
        np.setdiff1d(jumps, path.switching), np.array([-1, 1]) * _BESIDE * np.ptp(edges)
    )
    edges = np.union1d(edges, np.clip(beside, edges[0], edges[-1]))
    return Start(
        instance, edges, guess, Scales.estimated(instance, guess), path.switching, path.modes
    )


def neighbours(
    posed: Posed, legs: Sequence[Leg], by: sp.Symbol
) -> tuple[list[Leg], list[Leg], float]:
    """The optima with the value of `by` lower and higher, and the difference of the two values.

    They are on the same mesh, so that its error cancels between them.
    """
    is_parameter, starts = by in posed.params, restarts(legs)
    given = posed.params[by] if is_parameter else (legs[0].stated.initial | posed.initial)[by]
    if isinstance(given, Free | Signal):
        raise ValueError(
            f"{as_written(by)} was given as an oc.{type(given).__name__}, but a sensitivity is by "
            "a parameter or an initial value that is a number."
        )
    first = legs[0].instance
    value = float(given if is_parameter else first.initial[0, first.problem.states.index(by)])

    def changed(step: float) -> list[Start]:
        params, initial = dict(posed.params), dict(posed.initial)
        if is_parameter:
            params[by] = value + step
        else:
            initial[by] = value + step
        instances = Posed.of(posed.stated, params, initial, posed.t_span).instances
        return [x._replace(instance=y) for x, y in zip(starts, instances, strict=True)]

    def optimum(step: float) -> list[Leg]:
        solver = MeshSolver(_TOLERANCE / 100, Budget(_ITERATIONS))
        if not (
            (solved := solver(changed(step), WARM._replace(barrier=1e-9))) and solved.converged
        ):
            raise SolverError(
                f"The optimum has no derivative by {as_written(by)}: with {value + step:.8g} for "
                "it, no solution lies nearby. The problem may then be infeasible."
            )
        return list(map(_beside, legs, solved.parts))

    step = _step(changed, _EFFECT * (abs(value) or 1))
    return optimum(-step), optimum(step), (value + step) - (value - step)


def _step(changed: Callable[[float], list[Start]], step: float) -> float:
    """One that changes the scaled program a little, whatever the value's size and units."""

    def numbers(step: float) -> np.ndarray:
        program = transcribed(changed(step), 0)[0]
        x, bounds = program.start.x, np.arcsinh(np.nan_to_num(program.bounds))
        return np.concatenate(
            [program.values(x), program.slopes(x), bounds, np.log([program.unit])], axis=None
        )

    own, trial = numbers(0), step
    for _ in range(_TRIALS):
        try:
            effect = (abs(numbers(trial) - own) / np.maximum(abs(own), 1)).max()
        except FloatingPointError:
            effect = np.inf
        if _EFFECT / 10 < effect < _EFFECT * 3:
            return trial
        trial *= np.clip(_EFFECT / max(effect, 1e-300), 1e-6, 1e6)
    return step


def _beside(leg: Leg, part: Part) -> Leg:
    """A time reads the same interval's polynomial in each neighbour, although the edges move."""
    moved = Leg(leg.stated, part.program.instance, part.path, part.cost)
    times = part.program.free_times
    edges = times.edges(times.times)
    borders = edges + leg.delay - moved.delay
    return replace(moved, path=replace(part.path, borders=borders))
