"""Switches as events: a step is taken with their modes frozen, and ends at the first crossing."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from optcontrol.backends.operations import ZERO, Mask, Scalar, Vector
from optcontrol.linalg.zeros import NO_ROOT, Scan
from optcontrol.nonsmooth.saltation import Function, Tangents, tangents_of
from optcontrol.steppers.field import Field
from optcontrol.steppers.path import Hull, Path
from optcontrol.systems.dynamics import Dynamics, SignalTerms

Modes: TypeAlias = tuple[Vector, ...]
"""Each switch's mode and, if motion may slide, the mode across the surface that it slides on."""

_TOGETHER = 2.0**-32  # of a step: far enough to pass every spelling of one surface
_MOST_RELEASES = 8.0


class Switches(ABC):
    """Those of a field. Vectors have a component for each, and belong to the current `modes`."""

    dynamics: Dynamics
    """The field, frozen in the current modes."""
    f: Field
    """The loop's, on those dynamics."""
    modes: list[Vector]
    """The loop sets them in place."""
    arguments: Function
    """Gives the vector of what is compared or rounded, with its derivatives."""
    may_stick: bool
    costly_margins = False
    """Each look at the margins costs so much that their rounding is never looked into."""
    bounded = False
    """Whether `may_cross` and `may_hide` have bounds, which leave out the shares of sliding."""

    @abstractmethod
    def natural(self, t: Scalar, y: Vector, terms: SignalTerms) -> Modes:
        """The branches that the field itself takes there."""

    @abstractmethod
    def changed(self, t: Scalar, y: Vector, terms: SignalTerms, marks: Vector) -> Modes:
        """The modes after the switches with a positive mark are crossed, or are slid off."""

    @abstractmethod
    def margins(self, t: Scalar, y: Vector, terms: SignalTerms) -> Vector:
        """Each is negative once its mode no longer holds."""

    @abstractmethod
    def noise(self, t: Scalar, y: Vector, terms: SignalTerms, error: Vector) -> Vector:
        """How much this error in the state could change the margins."""

    @abstractmethod
    def speeds(self, t: Scalar, y: Vector, terms: SignalTerms, slope: Vector) -> Vector:
        """The rates of change of the arguments."""

    @abstractmethod
    def ranks(self, t: Scalar, y: Vector, terms: SignalTerms) -> Vector:
        """Distinct positive numbers for the jumps, and 0 for the kinks."""

    def slope(self, t: Scalar, y: Vector) -> Vector:
        """The field at a crossing, in a call that is no part of the steps."""
        return self.f(t, y)

    def may_cross(self, hull: Hull, terms: SignalTerms) -> Mask:
        return True

    def may_hide(self, hull: Hull, terms: SignalTerms, band: Vector) -> Mask:
        """Whether a narrow feature could take a margin below minus its band."""
        return False


class Crossing(NamedTuple):
    share: Scalar
    """Of the step, or ∞ if it crosses nothing."""
    t: Scalar
    y: Vector
    marks: Vector
    """1 for each switch that it crosses on the surface, and ½ if that is some way past it."""
    poor: Scalar
    """1 if the interpolant that placed it misses the tolerance."""


class Crossings:
    def __init__(
        self,
        f: Field,
        switches: Switches,
        order: int,
        tape: Tangents | None,
        consistent: Callable[[Mask, Scalar, Vector], tuple[Vector, Mask]] | None,
    ) -> None:
        """`consistent` solves a DAE's algebraic equations, in the current modes."""
        self._f, self.switches, self._order, self._consistent = f, switches, order, consistent
        self._tangents, switches.f = tape or tangents_of(switches.dynamics), f

    def use(self, modes: Modes) -> Modes:
        self.switches.modes[:] = modes
        return modes

    def restart(self, t: Scalar, y: Vector) -> Modes:
        with self._f.ops.unrecorded():
            return self.use(self.switches.natural(t, y, self._f.context.terms))

    def is_past(self, t: Scalar, y: Vector, error: Vector) -> Mask:
        """Whether y is on the wrong side of a switch, by more than such an error explains."""
        ops, at = self._f.ops, (t, y, self._f.context.terms)
        with ops.unrecorded():
            return ops.least(self.switches.margins(*at) + self.switches.noise(*at, error)) < 0

    def first(self, path: Path, soonest: Scalar) -> Crossing:
        """It is placed no earlier than the share `soonest`."""
        ops, switches, terms = self._f.ops, self.switches, self._f.context.terms
        none = Crossing(NO_ROOT, path.t_new, path.y_new, ops.zeros_like(switches.modes[0]), ZERO)

        def search() -> Crossing:
            curve, poor = path.with_any_polynomial(self._order)
            with ops.unrecorded():
                start = switches.margins(path.t, path.y, terms)
                size = abs(start) + abs(end := switches.margins(path.t_new, path.y_new, terms))
                noise = switches.noise(path.t, path.y, terms, 0.5 * path.noise())
                past = ops.where(size > noise, 0.0, noise) + self._overshoot(start)
                band = past + ops.tiny
                if switches.may_stick:
                    rounding = switches.noise(path.t, path.y, terms, 8 * ops.epsilon * abs(path.y))
                    band = band + rounding if switches.costly_margins else band
                weights = 1 / (size + band)

                def least(margins: Vector) -> Scalar:
                    """The least of the margins, each relative to its own size."""
                    return ops.least((margins + band) * weights) + 1e-300

                def hides(start: Scalar, end: Scalar) -> Mask:
                    def look() -> Scalar:
                        return ops.where(
                            switches.may_hide(curve.window(start, end), terms, band), 1.0, 0.0
                        )

                    return ops.when(doubtful, look, ZERO) > 0

                doubtful = switches.bounded and switches.may_hide(path.hull, terms, band)
                scan = Scan(
                    ops,
                    lambda share: least(switches.margins(*curve.point(share), terms)),
                    -1,
                    bounded=hides if switches.bounded else None,
                    resolution=path.resolution(),
                    partly=len(switches.modes) > 1,
                )
                first = least(start)
                root = ops.where(first > 0, scan.run(rows & (first > 0), first).root, 0.0)

            def crossing() -> Crossing:
                share = ops.clip(root, soonest, 1.0)
                with ops.unrecorded():
                    left = switches.margins(*curve.point(share), terms) + band
                    if switches.may_stick:
                        also = (left >= 0) & (left <= 2 * rounding + ops.tiny) & (end + band < 0)
                        later = ops.minimum(share + ops.maximum(_TOGETHER, 16 * ops.epsilon), 1.0)
                        share, left = ops.when(
                            ops.flag(also, left) > 0,
                            lambda: (later, switches.margins(*curve.point(later), terms) + band),
                            (share, left),
                        )
                t, y = curve.point(share)
                marks = ops.where(left < 0, ops.where(past > 0, 0.5, 1 + none.marks), 0.0)
                return Crossing(share, t, y, marks, ops.where(poor, 1.0, 0.0))

            return ops.when(root <= 1, crossing, none)

        unbounded = switches.bounded and len(switches.modes) > 1
        rows = path.rows & (unbounded or switches.may_cross(path.hull, terms))
        return ops.when(rows, search, none)

    def _overshoot(self, margins: Vector) -> Vector:
        """A row that drift has left just past a surface crosses it only by going farther."""
        ops, (mode, *other) = self._f.ops, self.switches.modes
        past = ops.maximum(-margins, 0.0)
        return ops.where(mode == other[0], past, 0.0) if other else past

    def cross(
        self, t: Scalar, y: Vector, marks: Vector, setting_off: Mask
    ) -> tuple[Vector, Modes, Scalar]:
        """The state and the modes beyond the marked switches, and 1 where it sticks to one.

        With derivatives, the jumps are crossed one at a time, since each has its own delay. A row
        that is `setting_off` from a surface crosses nothing.
        """
        f, ops, switches, tangents = self._f, self._f.ops, self.switches, self._tangents
        at, modes = (t, y, f.context.terms), tuple(switches.modes)
        on_surface, marks = ops.floor(marks), ops.where(marks > 0, 1.0, marks)
        with ops.unrecorded():
            if not (tangents or switches.may_stick):
                return y, switches.changed(*at, marks), ZERO
            slope, ranks = switches.slope(t, y), switches.ranks(*at) * marks
            ranks = ops.where(modes[0] == modes[-1], ranks, 0.0) if modes[1:] else ranks
            speeds = ops.where(ranks > 0, switches.speeds(*at, slope), 0.0)
            if not tangents:
                return y, *self._change(t, y, marks, speeds * on_surface)

        def cross_one(carry: _Pending, rows: Mask) -> _Pending:
            pending, state, slope, _, _ = carry
            top = ops.like_state(ops.largest(ranks * pending))
            marked = ops.where(ranks * pending == top, pending, 0.0)
            with ops.unrecorded():
                self.use(modes)
                so_far = marks - pending + marked
                after, sticks = self._change(t, y, so_far, speeds * so_far * on_surface)
                self.use(after)
                beyond = self._consistent(rows, t, y)[0] if self._consistent else y
                new_slope, speed = switches.slope(t, beyond), ops.dot(speeds, marked)
            moves = rows & (abs(speed) > 0) & (ops.invert(setting_off) | (sticks > 0))

            def delayed() -> Vector:
                self.use(modes)
                change = tangents.variation(switches.arguments, at, marked)
                return tangents.moved(
                    state, new_slope - slope, change / ops.where(moves, speed, 1.0)
                )

            state = ops.when(moves, delayed, state)
            crossed = pending - marked, state, new_slope, after, sticks
            return ops.select(rows, crossed, carry)

        start: _Pending = marks, y, slope, modes, ZERO
        _, y, _, modes, stuck = ops.while_loop(lambda x: ops.largest(x[0]) > 0, cross_one, start)
        return y, modes, stuck

    def _change(self, t: Scalar, y: Vector, marks: Vector, speeds: Vector) -> tuple[Modes, Scalar]:
        """It sticks to each surface whose argument the new field turns back."""
        f, ops, switches = self._f, self._f.ops, self.switches
        at, old = (t, y, f.context.terms), switches.modes[0]
        mode, *other = modes = self.use(switches.changed(*at, marks))
        if not switches.may_stick:
            return modes, ZERO
        sticks = speeds * switches.speeds(*at, switches.slope(t, y)) < 0
        if not other:
            return modes, ops.flag(sticks, mode)

        def released(modes: Modes) -> Vector:
            """The surfaces that no longer hold it."""
            self.use(modes)
            return ops.where((switches.margins(*at) < 0) & (modes[0] != modes[1]), 1.0, 0.0 * marks)

        def release(carry: tuple[Scalar, Modes], _: Mask) -> tuple[Scalar, Modes]:
            return carry[0] + 1, switches.changed(*at, released(carry[1]))

        modes = mode, ops.where(sticks, ops.where(mode > old, mode - 1, mode + 1), other[0])
        start: tuple[Scalar, Modes] = ZERO, modes
        _, modes = ops.while_loop(
            lambda x: (x[0] < _MOST_RELEASES) & (ops.largest(released(x[1])) > 0),
            release,
            start,
        )
        return modes, ops.flag(sticks, mode)


_Pending: TypeAlias = tuple[Vector, Vector, Vector, Modes, Scalar]
"""The marks left, the state, its slope, the modes, and whether it has stuck."""
