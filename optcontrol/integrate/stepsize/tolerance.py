"""The default atol, which follows the size of each component that is far smaller than 1."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from optcontrol.backends.operations import UNIT_BLOCK, Mask, Operations, Scalar, Vector
from optcontrol.integrate.state import LoopSettings, Progress
from optcontrol.steppers.base import Step
from optcontrol.steppers.field import Field
from optcontrol.steppers.tableau import as_block

SMALL = 0.01
"""A component, or a whole state, is small while it has been below this."""

_OWN = 1000.0  # a component's own atol is the default times its size times this, or the row's
_INTERVAL = 5.0  # attempts between two updates while a small component grows, after the first look
_PATIENCE = 50  # attempts between two looks at the field's rounding
_MARGIN = 300  # atol over the field's rounding noise, as Newton's iteration needs
_STILL = 1e-3  # the share of its size by which something barely moves in a step

# Nodes in general position, each with its weight in a slope and in three sums that cancel a cubic.
_NODES = np.sqrt([1, 3, 7, 11, 17, 23, 31])
_SLOPE = np.array([-1, 0, 0, 0, 0, 0, 1]) / np.ptp(_NODES)
_RESIDUALS = np.linalg.svd(np.vander(_NODES, 4).T)[2][4:]
_STENCIL = as_block(np.column_stack([_NODES, _SLOPE, *_RESIDUALS]))
_Roughness = tuple[Scalar, Vector, Vector, Vector]
_Sums = tuple[tuple[tuple[Scalar, ...], ...], tuple[Vector, ...]]
_Floor = tuple[Scalar, Vector]
"""The unit of a row, and the least atol of each of its components."""
_Scales = tuple[Scalar, Scalar, tuple[Vector, ...]]
"""The `unit`, `rescale` and `sizes` of a `Progress`."""


class ScaledTolerance:
    """Scales atol to the largest that the row, and each of its components, has been so far.

    The row's atol is multiplied by a unit: the size of its largest component while that is small,
    and otherwise 1. A component far below the unit has a smaller atol of its own. While it grows it
    has not shown its size, and keeps half the digits: more would spend a solve on the far tail of
    a front.

    A small component may be in small units, or be a deviation from something large inside the
    field. Then the field's rounding hides fine changes in it, and atol must stay above those.
    """

    def __init__(self, f: Field, settings: LoopSettings) -> None:
        self._f, self._settings = f, settings
        self._primal = f.dynamics.primal(f.context.y0)
        self._atol = 0.01 * settings.rtol

    def start(self, progress: Progress) -> Progress:
        """Take the sizes from the state, unless it has them. The row's atol sets the first step.

        Zero shows no size, so the atol of a row or a component that starts there stays above the
        rounding unit. So does that of a component below the square of that unit.
        """
        ops, size = self._f.ops, self._size(progress.y)
        unit = self._grown(progress.unit, size)
        unit = ops.where(unit > 0, unit, self._unit_for(ops.epsilon))
        faint = unit * ops.maximum(ops.epsilon, self._atol * self._settings.rtol)
        shown = size > ops.like_state(ops.epsilon**2 * unit)
        least = ops.where(shown, ops.zeros_like(size), ops.like_state(faint))
        first = self._of_components(unit, least, size), least, size
        self._f.context.atol = self._of_row(unit)
        sizes = ops.select(progress.unit > 0, progress.sizes, first)
        return progress._replace(unit=unit, sizes=sizes)

    def use(self, progress: Progress) -> None:
        """Set the atol for a step from here."""
        self._f.context.atol = progress.sizes[0]

    def after(
        self,
        before: Progress,
        judged: Progress,
        accepted: Mask,
        step: Step,
        slope: Callable[[], Vector],
    ) -> Progress:
        """Give the progress after an attempt the sizes for the next."""
        ops, attempts = self._f.ops, before.steps + before.rejected + 1

        def update() -> _Scales:
            looks = attempts / _PATIENCE
            relapse = (judged.strain > before.strain) & (before.t + before.dt != before.t)
            jumps = relapse & ops.invert(accepted) & (before.ideal > 0)
            floor = ops.when(
                (looks == ops.floor(looks)) | jumps,
                lambda: self._raised(before, step, slope(), looks, jumps),
                (before.unit, before.sizes[1]),
            )
            return self._rescaled(before, ops.where(accepted, step.y, before.y), floor, attempts)

        due = (attempts >= before.rescale) | ((judged.strain > 0) & (before.rescale < math.inf))
        unit, rescale, sizes = ops.when(due, update, (before.unit, before.rescale, before.sizes))
        return judged._replace(unit=unit, rescale=rescale, sizes=sizes)

    def _rescaled(self, before: Progress, y: Vector, floor: _Floor, attempts: Scalar) -> _Scales:
        ops, (unit, least), size, peak = self._f.ops, floor, self._size(y), before.sizes[2]
        largest, root = ops.maximum(peak, size), ops.sqrt(self._settings.rtol)
        grown = ops.when(unit < 1, lambda: self._grown(unit, largest), unit)
        growing = size > ops.like_state(1 + _INTERVAL * root) * peak  # by more than its errors
        looser = ops.like_state(ops.maximum(100 / (_OWN * root), 1.0))
        atol = self._of_components(grown, least, ops.where(growing, looser * size, largest))
        own = (_OWN * largest < 1) & self._primal
        small = (grown < 1) | (ops.flag(own, size) > 0)
        rising = (grown < 1) | (before.steps == 0) | (ops.flag(own & (size > peak), size) > 0)
        interval = ops.where(rising, ops.where(attempts < _PATIENCE, 1.0, _INTERVAL), _PATIENCE / 2)
        later = ops.where(small, interval * (ops.floor(attempts / interval) + 1), math.inf)
        return grown, later, (ops.where(small, atol, self._settings.atol), least, largest)

    def _of_components(self, unit: Scalar, least: Vector, size: Vector) -> Vector:
        ops = self._f.ops
        own = ops.maximum(_OWN * self._settings.atol * size, least) + ops.tiny
        atol = ops.minimum(ops.where(self._primal, own, math.inf), self._of_row(unit))
        given = self._settings.atol
        if self._primal is True:
            return atol
        return given * self._f.dynamics.inherited(atol / given) + ops.tiny

    def _size(self, y: Vector) -> Vector:
        ops = self._f.ops
        return ops.where(self._primal, abs(ops.gate(False, y)), 0.0)

    def _of_row(self, unit: Scalar) -> Scalar:
        ops, atol = self._f.ops, self._settings.atol
        return ops.where(self._primal, atol * ops.like_state(unit) + ops.tiny, atol)

    def _unit_for(self, atol: Scalar) -> Scalar:
        return self._f.ops.minimum(atol / self._atol, 1.0)

    def _grown(self, unit: Scalar, size: Vector) -> Scalar:
        ops = self._f.ops
        largest = ops.largest(size)
        return ops.where(largest < SMALL, ops.maximum(largest, unit), 1.0)

    def _raised(
        self, before: Progress, step: Step, rate: Vector, looks: Scalar, jumps: Mask
    ) -> _Floor:
        """The floor, above those errors that shorter steps do not remove.

        Where the field `jumps`, this was the shortest step that moves the time. Elsewhere, a
        component is not smooth if it barely moves in short steps, with an error like its motion.
        """
        ops, unit, (_, least, peak) = self._f.ops, before.unit, before.sizes
        error, moved = self._size(step.local_error()), self._size(step.y - before.y)
        span = abs(self._settings.t1 - self._settings.t0)
        motion = moved + ops.like_state(before.dt) * self._size(rate)  # never small at a turn
        still = (motion < _STILL * peak) & (abs(before.y) > _STILL * peak)
        rough = still & (100 * error > motion) & (before.dt < _STILL * span)
        floor = ops.where((rough | jumps) & (error < math.inf), _MARGIN * error, 0.0)
        least = ops.maximum(least, floor)
        unit = ops.where(jumps, ops.maximum(unit, self._unit_for(ops.largest(floor))), unit)
        # Rounding may be what limits the steps if the row's atol does not, or the row stands still.
        limited = ops.largest(error / (self._of_row(unit) + self._settings.rtol * peak)) > 0.01
        moving = (unit == 1) | (ops.largest(moved) > _STILL * unit)

        def above_rounding() -> _Floor:
            stretch = 1 + (0.618 * looks - ops.floor(0.618 * looks))  # a fresh sample each time
            coarse = (unit == 1) & (looks / 2 == ops.floor(looks / 2))
            finest = stretch * ops.where(coarse, ops.epsilon**0.5, ops.epsilon**0.75)
            noise, slope = self._rounding_noise(before, finest)
            # A shape on a tiny scale is rough too. But then it is as large as the slope, and the
            # steps follow it with far less error.
            faint = noise < 0.02 * slope
            felt = faint | ops.invert(ops.like_state(_STILL * before.dt) * noise > error)
            felt = felt | (before.dt * self._settings.max_steps < span)  # too fine to follow
            own = ops.where(felt, ops.like_state(span) * noise, 0.0)  # what it could add up to
            # The change in the state that it amounts to may well be that of all in a small row.
            hidden = 100 * finest * ops.largest(ops.where(faint, noise / (slope + ops.tiny), 0.0))
            coarser = (unit < 1) & (_MARGIN * hidden > self._atol * unit)
            shared = ops.where(coarser, _MARGIN * hidden, 0.0)
            floor = ops.maximum(ops.maximum(least, own), ops.like_state(shared))
            return ops.maximum(unit, self._unit_for(shared)), floor

        return ops.when(ops.invert(limited & moving), above_rounding, (unit, least))

    def _rounding_noise(self, at: Progress, finest: Scalar) -> tuple[Vector, Vector]:
        """The rounding error in each component of the field, and its change in 100 spacings.

        Rounding is equally rough at three spacings a decade apart. A field's own shape is not.
        """
        ops = self._f.ops

        def coarsen(carry: _Roughness, _: Mask) -> _Roughness:
            factor, least, most = carry[:3]
            slope, rough = self._differences(at, factor * finest)
            return 10 * factor, ops.minimum(least, rough), ops.maximum(most, rough), slope

        zeros = ops.zeros_like(at.y)
        start: _Roughness = 1.0, zeros + math.inf, zeros, zeros
        _, least, most, slope = ops.while_loop(lambda carry: carry[0] <= 100, coarsen, start)
        return ops.where((most < 4 * least) & self._primal, most, 0.0), slope

    def _differences(self, at: Progress, spacing: Scalar) -> tuple[Vector, Vector]:
        """How much the field changes in one spacing, and how far it is from a cubic.

        The time moves too, except in a small row, whose slope must be that by the state alone.
        """
        f, ops, t, y = self._f, self._f.ops, at.t, at.y
        away = ops.like_state(spacing) * ops.where(y < 0, y - 1, y + 1)
        later = ops.where(at.unit < 1, 0.0, spacing * (self._settings.t1 - t))
        slope, *residuals = _stencil_sums(ops, lambda x: f(t + x * later, y + x * away), y)
        return abs(slope), sum(map(abs, residuals[1:]), abs(residuals[0]))


class AlgebraicTolerance(ScaledTolerance):
    """An algebraic state also keeps half its digits as it falls, since its equation may have
    another root just past 0. It takes the rounding of that equation whole, however short the step,
    so that is measured whenever a step fails.

    The rounding also shows the size of the terms whose difference the state is. Where they cancel
    to half the machine's digits, the state is mostly their error, and gets the atol of their size.
    """

    def __init__(self, f: Field, settings: LoopSettings) -> None:
        super().__init__(f, settings)
        assert f.dynamics.mass_matrix
        free, ones = np.flatnonzero(f.dynamics.mass_matrix.free), f.ops.zeros_like(f.context.y0) + 1
        is_free = f.ops.sparse_product((free, free, np.ones(len(free))), ones) > 0
        self._algebraic = is_free & self._primal
        self._constraints = Field(f.dynamics.constraints(), f.context)

    def use(self, progress: Progress) -> None:
        ops, (atol, least, _) = self._f.ops, progress.sizes
        half = ops.like_state(ops.sqrt(self._settings.rtol)) * self._size(progress.y)
        finest = ops.like_state(ops.epsilon / self._atol) * atol
        own = ops.maximum(ops.minimum(ops.maximum(half, finest), atol), least)
        own = ops.minimum(own, self._of_row(progress.unit))
        self._f.context.atol = ops.where(self._algebraic, own, atol)

    def after(
        self,
        before: Progress,
        judged: Progress,
        accepted: Mask,
        step: Step,
        slope: Callable[[], Vector],
    ) -> Progress:
        ops, row = self._f.ops, self._of_row(before.unit)
        looks = (before.steps + before.rejected + 1) / _PATIENCE
        progress = super().after(before, judged, accepted, step, slope)
        atol, least, peak = progress.sizes

        def measured() -> Vector:
            terms = self._rounding(before) / ops.epsilon
            cancels = self._size(before.y) < ops.epsilon**0.5 * terms
            noise = _MARGIN * ops.epsilon * terms
            noise = ops.where(cancels, ops.maximum(noise, self._settings.atol * terms), noise)
            noise = ops.where((noise < row) & (judged.strain == 0), noise, row)
            return ops.where(self._algebraic, ops.maximum(least, noise), least)

        def raised() -> Vector:
            finer = ops.flag(self._algebraic & (self._f.context.atol < row), least) > 0
            return ops.when(finer, measured, least)

        least = ops.when(ops.invert(accepted) | (looks == ops.floor(looks)), raised, least)
        return progress._replace(sizes=(atol, least, peak))

    def _rounding(self, at: Progress) -> Vector:
        """How far the rounding of the algebraic equations moves their root."""
        g, ops, t, y = self._constraints, self._f.ops, at.t, at.y
        away = ops.epsilon**0.5 * y + 10 * ops.where(y < 0, -g.context.atol, g.context.atol)
        later = ops.epsilon**0.75 * (self._settings.t1 - t)
        _, *residuals = _stencil_sums(ops, lambda x: g.rhs(t + x * later, y + x * away), y)
        solve = g.linearize(t, y).coupled(1.0, UNIT_BLOCK)
        first, second = (self._size(solve([x])[0]) for x in residuals[:2])
        return first + second


def default_tolerance(f: Field, settings: LoopSettings) -> ScaledTolerance:
    mass = f.dynamics.mass_matrix
    return (AlgebraicTolerance if mass and mass.singular else ScaledTolerance)(f, settings)


def _stencil_sums(
    ops: Operations, function: Callable[[Scalar], Vector], like: Vector
) -> tuple[Vector, ...]:
    """The slope of a function over the nodes, and three sums that are 0 if it is a cubic."""

    def add(carry: _Sums, _: Mask) -> _Sums:
        ((node, *weights), *rest), sums = carry
        value = ops.gate(False, function(node))
        sums = tuple(total + w * value for total, w in zip(sums, weights, strict=True))
        return (*rest, (0.0,) * 5), sums

    start: _Sums = _STENCIL, (ops.zeros_like(like),) * 4
    return ops.while_loop(lambda carry: carry[0][0][0] > 0, add, start)[1]
