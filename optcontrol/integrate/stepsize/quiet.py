"""Keeping the steps short enough to notice a pulse, in a field whose formula cannot be read."""

from __future__ import annotations

from collections.abc import Callable

from optcontrol.backends.operations import Mask, Scalar, Vector
from optcontrol.integrate.state import LoopSettings, Progress
from optcontrol.steppers.field import Field

_LOOKS = 50.0  # steps in a span that is quiet throughout
_SHARE_OF_BUDGET = 0.25  # the most of max_steps that those may take
_QUIET = 1e-3  # what the motion would amount to over the whole span, as a share of the tolerance
_AWAKE = 100.0  # the motion in one step, in tolerances, that the error control can be left with


class QuietWatch:
    """Bounds the steps while every component is at rest or moves uniformly.

    Such a solution has no error, so nothing else keeps its steps from growing without limit. A
    small error is not the test, since a short span of a lively problem has that too.
    """

    def __init__(self, f: Field, settings: LoopSettings, trusted_growth: float) -> None:
        self._f, self._span = f, abs(settings.t1 - settings.t0)
        latest = f.ops.maximum(abs(settings.t0), abs(settings.t1))
        looks = f.ops.minimum(settings.max_steps * _SHARE_OF_BUDGET, _LOOKS)
        self._longest = f.ops.maximum(self._span / looks, 1e-12 * latest)
        self._ideal = trusted_growth * self._longest

    def at_start(self, speed: Scalar, dt: Scalar) -> Scalar:
        """The first step, for a state that moves by `speed` tolerances in a unit of time."""
        ops = self._f.ops
        return ops.where(speed * self._span <= _QUIET, ops.minimum(dt, self._longest), dt)

    def after(
        self,
        before: Progress,
        h: Scalar,
        y: Vector,
        slope: Callable[[], Vector],
        accepted: Mask,
        dt: Scalar,
    ) -> Scalar:
        """The step to follow one of length h that came to y, in place of `dt`.

        The bound holds through the first faint sign of a pulse, which a longer step would clear.
        """
        ops, longest = self._f.ops, self._longest
        # A rejection shortens dt, but leaves the ideal length of a quiet step at the bound.
        bounded = (before.dt == longest) | (abs(before.ideal - self._ideal) < 1e-3 * longest)

        def next_step() -> Scalar:
            moved = y - before.y
            bend = ops.minimum(abs(moved), abs(moved - ops.like_state(h) * slope()))
            bend = ops.maximum(bend - 4 * ops.epsilon * (abs(y) + abs(moved)), 0.0)
            allowed = ops.where(bounded, _AWAKE, _QUIET * (h / (self._span + 1e-300)) ** 2)
            return ops.where(ops.largest(bend / self._f.scale(before.y, y)) <= allowed, longest, dt)

        # Steps that the error control holds steady are not those of a quiet solution.
        return ops.when(accepted & (dt > longest) & (bounded | (dt > 2 * abs(h))), next_step, dt)
