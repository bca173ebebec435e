"""What the loop writes down for an adjoint: each step's interpolant, and each jump's linear map.

The loop carries derivatives across switches and resets through the `Tangents` protocol. A `Tape`
takes that part, and lists the operations instead of applying them. With δy the change in the state,
δp that in the parameters and r a scalar, the kinds of record are:

    STEP      δy follows the variational equation along y + c₁θ + c₂θ² + …
    SWITCH    r = δg, for the sum g of the marked switches' arguments before their common crossing
    SURFACE   r = δg, for the function g with this index among `surfaces`
    MOVE      δy += v r
    RESET     δy = δR + value · (∂R/∂t) r, for the reset R with this index
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from optcontrol.backends.operations import Lasting, Mask, Scalar, Sink, Vector
from optcontrol.graph.nodes import ZERO, broadcast
from optcontrol.graph.program import Program
from optcontrol.integrate.state import Ports
from optcontrol.nonsmooth import functions
from optcontrol.nonsmooth.functions import GraphFunction, GraphScalar, Nodes
from optcontrol.nonsmooth.modes import jumps_of
from optcontrol.nonsmooth.saltation import Point
from optcontrol.steppers.field import Field
from optcontrol.steppers.path import Path
from optcontrol.systems.dynamics import GraphDynamics

START, STEP, SWITCH, SURFACE, MOVE, RESET = map(float, range(6))
NEXT_PLACE = 2.0**-20
"""From the place of a record to that of the jump which follows it."""


class Header(NamedTuple):
    """The first numbers of a record. Then come the signals' terms, the modes, y, and c or v."""

    row: Any
    kind: Any
    place: Any
    """It grows from each record of a row to the next, and is a whole number except at a jump."""
    t: Any
    end: Any
    h: Any = 1.0
    which: Any = 0.0
    value: Any = 0.0
    earliest: Any = 0.0
    latest: Any = 0.0
    segment: Any = 0.0


COLUMN = Header(*range(len(Header._fields)))


def surfaces(dynamics: GraphDynamics) -> list[Nodes]:
    """The functions whose zeros can time a reset: the conditions, and the switches in those."""
    equations = dynamics.equations
    pairs = zip(equations.events, equations.resets, strict=False)
    conditions = [GraphScalar(dynamics, (g,)) for g, reset in pairs if reset]
    return [x.nodes for g in conditions for x in (g, *(jump for jump, _ in jumps_of(g)))]


class Tape:
    """Jumps are written for every row at hand, so a system that has any runs a row at a time."""

    f: Field
    """The loop's, in the current modes."""

    def __init__(self, dynamics: GraphDynamics, sink: Sink) -> None:
        self._dynamics, self._sink, self._ops = dynamics, sink, dynamics.ops
        self._latest: Lasting[tuple[Scalar, Scalar]] = dynamics.ops.lasting((0.0, 0.0))
        """The place and the time of the latest record."""

    def placing(self, ports: Ports) -> Ports:
        """A logged state may lie between two resets at one time, and then ends in its place."""
        if not any(self._dynamics.equations.resets):
            return ports
        steps, events = (_Placing(sink, self) for sink in (ports.steps, ports.events))
        return ports._replace(steps=steps, events=events)

    @property
    def place(self) -> Scalar:
        return self._latest.load()[0]

    def start(self, rows: Mask, t: Scalar, y: Vector) -> None:
        self._write(rows, Header(None, START, -1.0, t, t), y)

    def step(self, path: Path, place: Scalar, segment: Scalar) -> None:
        header = Header(None, STEP, place, path.t, path.t_new, path.h, segment=segment)
        self._write(path.rows, header, path.y, *path.polynomial)

    def _jump(
        self, kind: float, at: tuple[Scalar, Vector], *more: Vector, **numbers: Scalar
    ) -> None:
        header = Header(None, kind, self.place + NEXT_PLACE, at[0], at[0], **numbers)
        self._write(True, header, at[1], *more)

    def _write(self, rows: Mask, header: Header, y: Vector, *more: Vector) -> None:
        context, frozen = self.f.context, self.f.dynamics
        assert isinstance(frozen, GraphDynamics)
        self._latest.store((header.place, header.t))
        header = header._replace(earliest=context.earliest, latest=context.latest)
        terms = context.terms[: frozen.equations.signal_terms]
        modes = frozen.modes
        if frozen.equations.modes and not modes:  # they are yet to be chosen
            modes = [self._ops.vector(Program([broadcast(ZERO, frozen.equations.modes)]), y, ())]
        self._sink.write(rows, [*header[1:], *terms], [*modes, y, *more])

    # The `Tangents` protocol, in which a delay is the coefficient of r

    def variation(self, g: GraphFunction, at: Point, marks: Vector | None = None) -> Scalar:
        if marks is None:
            self._jump(SURFACE, at[:2], which=float(surfaces(self._dynamics).index(g.nodes)))
        else:
            self._jump(SWITCH, at[:2], marks)
        return 1.0

    def no_delay(self, y: Vector) -> Scalar:
        return 0.0

    def speed(self, g: GraphFunction, at: Point, slope: Vector) -> Scalar:
        return g.scalar(*at, slope, of=functions.speeds)

    def moved(self, y: Vector, slope: Vector, delay: Scalar) -> Vector:
        def write() -> tuple[()]:
            self._jump(MOVE, (self._latest.load()[1], y), slope * delay)
            return ()

        self._ops.when(delay != 0, write, ())
        return y

    def reset(self, function: GraphFunction, at: Point, delay: Scalar) -> Vector:
        which = self._dynamics.equations.resets.index(function.nodes)
        self._jump(RESET, at[:2], which=float(which), value=delay)
        return function(*at)


@dataclass(frozen=True)
class _Placing:
    sink: Sink
    tape: Tape

    def write(self, mask: Mask, scalars: Sequence[Scalar], vectors: Sequence[Vector]) -> None:
        self.sink.write(mask, [*scalars, self.tape.place], vectors)
