"""Noticing a step that passed through a barrier of the field, between the points it sampled."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from operator import or_

from optcontrol.backends.operations import ZERO, Mask, Operations, Scalar, Vector
from optcontrol.integrate.controller import TIME_ROUNDING, Attempt, Verdict
from optcontrol.integrate.state import Progress
from optcontrol.steppers.field import Field
from optcontrol.systems.dynamics import GraphDynamics
from optcontrol.systems.equations import Barrier

_UNSEEN, _FELT = 3.0, 20.0  # in a steep argument: a dip that the ends do not show, and its reach
_BLIND = 1e-3  # of the tolerance: a step with less error has met nothing
_NOISE = 10.0  # tolerances
_SHORTEST = 1e-6  # of the time so far
_RESOLVED = 16 * TIME_ROUNDING  # of the time: a retry must still move it
_RETRY = 0.25


class BarrierWatch:
    """Rejects such a step, so that shorter ones come to the barrier and the error control sees it.

    A steep argument shows by its size how near its barrier is. A switch does not, so its crossing
    counts only if the step felt nothing of it.
    """

    def __init__(self, f: Field, barriers: Sequence[Barrier], t0: Scalar, stiff: bool) -> None:
        """The steps may be `stiff`, and then the slope at the start says little of the path."""
        assert isinstance(f.dynamics, GraphDynamics)
        self._f, self._scalar, self._barriers = f, f.dynamics.scalar, barriers
        self._t0, self._stiff = t0, stiff

    def review(
        self,
        verdict: Verdict,
        before: Progress,
        attempt: Attempt,
        y: Vector,
        slope: Callable[[], Vector],
    ) -> Verdict:
        """The path to y is taken for a parabola with this `slope` at its start."""
        f, ops, length = self._f, self._f.ops, abs(attempt.h)
        blind = verdict.error < _BLIND

        def retry() -> Scalar:
            chord = (before.y + y) / 2
            middle = chord + (ops.like_state(attempt.h) * slope() - (y - before.y)) / 4
            times = map(f.confine, (before.t, before.t + attempt.h / 2, attempt.t_new))
            path = list(zip(times, (before.y, middle, y), strict=True))
            error = _NOISE * ops.largest(f.scale(before.y, y))
            passed = (self._passed(path, chord, error, blind, x) for x in self._barriers)
            return ops.flag(reduce(or_, passed), y)

        shortest = _SHORTEST * abs(before.t - self._t0) + _RESOLVED * abs(before.t)
        doubtful = verdict.accepted & (length > shortest)
        if all(barrier.sharp for barrier in self._barriers):
            doubtful = doubtful & blind
        rejected = verdict._replace(
            accepted=False, dt=_RETRY * length, ideal=before.ideal, unit=before.unit
        )
        return ops.select(ops.when(doubtful, retry, ZERO) > 0, rejected, verdict)

    def _passed(
        self,
        path: list[tuple[Scalar, Vector]],
        chord: Vector,
        error: Scalar,
        blind: Mask,
        barrier: Barrier,
    ) -> Mask:
        ops, terms = self._f.ops, self._f.context.terms
        first, middle, last = (self._scalar(barrier.argument, *x, terms) for x in path)
        if self._stiff:
            # Take the chord, but no bend that may only come of its cutting a curved path short.
            straight = self._scalar(barrier.argument, path[1][0], chord, terms)
            unbent = (first + last) / 2
            middle = ops.where(
                abs(straight - unbent) < 2 * abs(straight - middle), unbent, straight
            )
        noise = error * self._scalar(barrier.sensitivity, *path[-1], terms)
        low, high = _range(ops, first, middle, last)
        if barrier.sharp:
            return blind & (low < 0) & (high > 0) & (high - low > noise)
        nearest = ops.maximum(ops.maximum(low, -high), 0.0)
        dip = ops.minimum(abs(first), abs(last)) - nearest
        # The parabola is rough, so a dip that goes half of the way may go all of it.
        return (nearest < _FELT + dip) & (dip > _UNSEEN + noise)


def _range(ops: Operations, first: Scalar, middle: Scalar, last: Scalar) -> tuple[Scalar, Scalar]:
    """That of the parabola through three equally spaced values, between the outer two."""
    slope, bend = (last - first) / 2, (first + last) / 2 - middle
    turns = abs(slope) < 2 * abs(bend)
    vertex = ops.where(turns, middle - slope * (slope / ops.where(turns, 4 * bend, 1.0)), middle)
    low, high = ops.minimum(first, last), ops.maximum(first, last)
    return ops.minimum(low, vertex), ops.maximum(high, vertex)
