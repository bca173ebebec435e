"""The default atol, which follows a state that is far smaller than 1."""

from __future__ import annotations

import math

import numpy as np

from optcontrol.backends.operations import Mask, Scalar, Vector
from optcontrol.integrate.state import LoopSettings, Progress
from optcontrol.steppers.field import Field
from optcontrol.steppers.tableau import as_block

SMALL = 0.01
"""A state is small while all its components have been below this."""

_PATIENCE = 50  # attempts between two looks at the field's rounding, if the state barely moves
_MARGIN = 300  # atol over the field's rounding noise, as Newton's iteration needs

# Nodes in general position, each with its weight in a slope and in three sums that cancel a cubic.
_NODES = np.sqrt([1, 3, 7, 11, 17, 23, 31])
_SLOPE = np.array([-1, 0, 0, 0, 0, 0, 1]) / np.ptp(_NODES)
_RESIDUALS = np.linalg.svd(np.vander(_NODES, 4).T)[2][4:]
_STENCIL = as_block(np.column_stack([_NODES, _SLOPE, *_RESIDUALS]))
_Roughness = tuple[Scalar, Vector, Vector, Vector]
_Sums = tuple[tuple[tuple[Scalar, ...], ...], tuple[Vector, ...]]


class ScaledTolerance:
    """Multiplies atol by a unit: the largest that the state has been, while that is small.

    A small state may be in small units, or be a deviation from something large inside the field.
    Then the field's rounding hides fine changes in it, and atol must stay above those.
    """

    def __init__(self, f: Field, settings: LoopSettings) -> None:
        self._f, self._settings = f, settings
        self._primal = f.dynamics.primal(f.context.y0)

    def use(self, unit: Scalar) -> None:
        ops, atol = self._f.ops, self._settings.atol
        self._f.context.atol = ops.where(self._primal, atol * ops.like_state(unit) + ops.tiny, atol)

    def at_start(self, unit: Scalar, y: Vector) -> Scalar:
        """A state of zero shows no size, so its atol starts at the rounding unit."""
        ops, unit = self._f.ops, self._grown(unit, y)
        return ops.where(unit > 0, unit, self._unit_for(ops.epsilon))

    def after(self, progress: Progress, accepted: Mask, y_new: Vector) -> Scalar:
        """The unit that follows an attempt at a step."""
        ops, looks = self._f.ops, (progress.steps + progress.rejected + 1) / _PATIENCE
        unit = ops.where(accepted, self._grown(progress.unit, y_new), progress.unit)

        def above_rounding() -> Scalar:
            stretch = 1 + (0.618 * looks - ops.floor(0.618 * looks))  # a fresh sample each time
            noise = self._rounding_noise(progress.t, progress.y, stretch * ops.epsilon ** (3 / 4))
            return ops.maximum(unit, self._unit_for(_MARGIN * noise))

        moving = ops.largest(ops.where(self._primal, y_new - progress.y, 0.0)) > 1e-3 * unit
        return ops.when((looks == ops.floor(looks)) & ops.invert(moving), above_rounding, unit)

    def _unit_for(self, atol: Scalar) -> Scalar:
        return self._f.ops.minimum(atol / (0.01 * self._settings.rtol), 1.0)

    def _grown(self, unit: Scalar, y: Vector) -> Scalar:
        ops = self._f.ops
        size = ops.largest(ops.where(self._primal, y, 0.0))
        return ops.where(size < SMALL, ops.maximum(size, unit), 1.0)

    def _rounding_noise(self, t: Scalar, y: Vector, finest: Scalar) -> Scalar:
        """The change in the state that the field's rounding amounts to.

        Rounding is equally rough at three spacings a decade apart. A field's own shape is not.
        """
        ops = self._f.ops

        def coarsen(carry: _Roughness, _: Mask) -> _Roughness:
            factor, least, most = carry[:3]
            slope, rough = self._differences(t, y, factor * finest)
            return 10 * factor, ops.minimum(least, rough), ops.maximum(most, rough), slope

        zeros = ops.zeros_like(y)
        start: _Roughness = 1.0, zeros + math.inf, zeros, zeros
        _, least, most, slope = ops.while_loop(lambda carry: carry[0] <= 100, coarsen, start)
        rounding = (most < 4 * least) & (most < 0.02 * slope) & self._primal
        return 100 * finest * ops.largest(ops.where(rounding, most / (slope + ops.tiny), 0.0))

    def _differences(self, t: Scalar, y: Vector, spacing: Scalar) -> tuple[Vector, Vector]:
        """How much the field changes in one spacing, and how far it is from a cubic."""
        f, ops = self._f, self._f.ops
        away = ops.like_state(ops.where(y < 0, -spacing, spacing))

        def add(carry: _Sums, _: Mask) -> _Sums:
            ((node, *weights), *later), sums = carry
            rate = f(t, y + node * away)
            sums = tuple(total + w * rate for total, w in zip(sums, weights, strict=True))
            return (*later, (0.0,) * 5), sums

        start: _Sums = _STENCIL, (ops.zeros_like(y),) * 4
        _, (slope, *residuals) = ops.while_loop(lambda carry: carry[0][0][0] > 0, add, start)
        return abs(slope), sum(map(abs, residuals[1:]), abs(residuals[0]))
