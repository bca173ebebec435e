"""A `Program` as native functions, which are written once however many stages call them."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from optcontrol.backends.llvm import ir
from optcontrol.backends.llvm.elementary import SERIES
from optcontrol.backends.llvm.emitter import Array, Emitter
from optcontrol.backends.llvm.ir import BIT
from optcontrol.backends.llvm.schedule import Schedule, Statement, Write
from optcontrol.backends.llvm.shared_data import DATA_OPERATIONS
from optcontrol.backends.llvm.values import Component, Index, Mask, Scalar
from optcontrol.graph.nodes import Node
from optcontrol.graph.program import Arithmetic, Program, function_of
from optcontrol.graph.rolling import compacted

_INLINE_LIMIT = 100  # operations in a program; a longer one stays a function
_STACK_LIMIT = 2048  # numbers of scratch memory
_SHORT_SUM = 8  # terms, which are unrolled so that the loop around them runs in SIMD lanes
_SHORTEST_RUN = 8  # elements on average, that repay a loop of their own


class Subroutines:
    """A program for inputs in arrays of the given `sizes`."""

    def __init__(
        self,
        ops: Arithmetic,
        emitter: Emitter,
        program: Program,
        sizes: Sequence[int],
    ) -> None:
        self.ops, self.emitter = ops, emitter
        self.edges = [0, *accumulate(sizes[:-1])]
        self._size = program.size
        self.schedule = schedule = Schedule(compacted(program.outputs, self.edges, emitter.lanes))
        on_stack = schedule.scratch_size * emitter.lanes <= _STACK_LIMIT
        self._scratch = Array.allocate(emitter, schedule.scratch_size or 1, on_stack)
        emitter.has_long_loops |= schedule.has_loops and emitter.lanes == 1

    def __call__(self, inputs: Sequence[Array], data: ir.Value, out: Array, small: bool) -> None:
        """The inputs have the stride of `out`. Only a `small` state is worth inlining for."""
        emitter, schedule = self.emitter, self.schedule
        inline = small and schedule.length <= _INLINE_LIMIT + self._size and not schedule.has_loops
        strides = [out.stride.ir] if isinstance(out.stride, Index) else []
        arguments = [
            data,
            self._scratch.pointer,
            out.pointer,
            *(x.pointer for x in inputs),
            *strides,
        ]

        def piece(statements: list[Statement], *given: ir.Value) -> None:
            data, scratch, *pointers = given[: len(given) - len(strides)]
            stride = Index(emitter, given[-1]) if strides else None
            out, *inputs = (Array(emitter, pointer, stride) for pointer in pointers)
            _Piece(self, inputs, data, Array(emitter, scratch), out).write(statements)

        def whole(*given: ir.Value) -> None:
            alone = len(schedule.pieces) == 1
            for k, statements in enumerate(schedule.pieces):
                emitter.subroutine((self, k), partial(piece, statements), given, inline=alone)

        emitter.subroutine(self, whole, arguments, inline=inline)


class _Position(NamedTuple):
    """Element `column` of row `row`, in a vector that is taken as rows of `width` elements."""

    row: Index | int
    column: Index | int = 0
    width: int = 1
    taken: Mapping[Node, Index | int] = {}
    """For some of the nodes that take elements, the index that they take here."""

    @property
    def flat(self) -> Index | int:
        return self.row * self.width + self.column


class _Piece:
    """Writes the body of one function."""

    def __init__(
        self, owner: Subroutines, inputs: list[Array], data: ir.Value, scratch: Array, out: Array
    ) -> None:
        self._owner, self._emitter, self._schedule = owner, owner.emitter, owner.schedule
        self._inputs, self._data, self._scratch, self._out = inputs, data, scratch, out
        self._scalars: dict[Node, Component] = {}
        self._beyond: ir.Value | None = None
        """While series stand in for the C library: a flag for an argument beyond their reach."""

    def write(self, statements: Iterable[Statement]) -> None:
        for statement in statements:
            node = statement.node
            if isinstance(statement, Write):
                self._write(statement)
                continue
            if node.op == "sum":
                total = Array.allocate(self._emitter, 1)
                self._loop(node, partial(self._sum, node, total.__setitem__))
                value: Component = total[0]
            elif node.op == "take":
                value = self._load(node.args[0], int(node.table[0]))
            else:
                value = self._apply(node.op, [self._scalar(x) for x in node.args])
            self._scalars[node] = value
            if node in self._schedule.places:
                self._scratch[self._schedule.places[node]] = self._as_number(value)

    def _as_number(self, value: Component) -> Component:
        return self._emitter.where(value, 1.0, 0.0) if isinstance(value, Mask | bool) else value

    def _scalar(self, node: Node) -> Component:
        if node not in self._scalars:
            value = self._load(node, 0) if node.value is None else node.value
            self._scalars[node] = value != 0 if node.boolean else value
        return self._scalars[node]

    def _load(self, node: Node, index: Index | int) -> Scalar:
        """An element of a node that is in memory."""
        emitter, edges = self._emitter, self._owner.edges
        if node.op == "input":
            array = bisect_right(edges, node.start) - 1
            return self._inputs[array][index + (node.start - edges[array])]
        if node.op == "data":
            return emitter.shared(self._data, index + node.start)
        if node.op == "table":
            return emitter.shared(emitter.table(node.table), index)
        return self._scratch[index + self._schedule.places[node]]

    def _apply(self, op: str, arguments: list[Component]) -> Component:
        emitter = self._emitter
        if op in DATA_OPERATIONS:
            return DATA_OPERATIONS[op](emitter, self._data, *map(emitter.scalar, arguments))
        if op in SERIES and self._beyond is not None:
            value, beyond = SERIES[op](emitter.scalar(arguments[0]))
            earlier = emitter.builder.load(self._beyond, BIT)
            emitter.builder.store(emitter.builder.or_(earlier, beyond.ir), self._beyond)
            return value
        if all(isinstance(x, float) for x in arguments):  # Python would raise where C gives ∞
            arguments[0] = emitter.scalar(arguments[0])
        result: Component = function_of(self._owner.ops, op)(*arguments)
        return result

    def _write(self, statement: Write) -> None:
        node, start = statement.node, statement.start
        array = self._out if statement.is_output else self._scratch

        def store(index: Index | int, value: Component) -> None:
            array[start + index] = self._as_number(value)

        def each() -> None:
            for at in self._positions(node, statement.fills):
                store(at.row, self._element(node, at, statement.fills))

        if node.size == 1:
            store(0, self._scalar(node))
        elif statement.fills or node not in self._schedule.places:
            self._loop(node, partial(self._sum, node, store) if node.op == "sum" else each)
        else:
            each()

    def _positions(self, vector: Node, compute: bool) -> Iterator[_Position]:
        """Loop over a vector, a run at a time if its indices are evenly spaced in long runs.

        The rows of a grid are such runs. Inside one, loads need no table and fill SIMD lanes.
        """
        emitter, stored = self._emitter, self._schedule.places
        inner = [x for x in self._schedule.fused(vector) if x not in stored]
        nodes = [*inner, vector] if compute or vector not in stored else []
        takes = [x for x in nodes if x.op == "take" and x.size > 1 and x.args[0].size > 1]
        steps = np.array([np.diff(x.table) for x in takes]).reshape(-1, vector.size - 1)
        strides = np.sort(steps)[:, steps.shape[1] // 2]
        starts = np.append(0, 1 + np.flatnonzero((steps != strides[:, None]).any(0)))
        if not 1 < len(starts) <= vector.size / _SHORTEST_RUN:
            yield from map(_Position, emitter.loop(0, vector.size))
            return
        for run in emitter.loop(0, len(starts)):
            tables = starts, np.diff(starts, append=vector.size), *(x.table[starts] for x in takes)
            start, length, *firsts = (emitter.lookup(table)(run) for table in tables)
            for k in emitter.loop(0, length):
                indices = (
                    first + k * step for first, step in zip(firsts, strides.tolist(), strict=True)
                )
                yield _Position(start + k, taken=dict(zip(takes, indices, strict=True)))

    def _loop(self, node: Node, write: Callable[[], None]) -> None:
        """Calls to the C library keep a loop out of SIMD lanes, so series are tried first."""
        emitter, nodes = self._emitter, [*self._schedule.fused(node), node]
        for x in nodes[:-1]:
            if x.size == 1:
                self._scalar(x)
        own = [node, *(x for x in nodes if x.size > 1 and x not in self._schedule.places)]
        if emitter.lanes > 1 or not any(x.op in SERIES for x in own):
            write()
            return
        self._beyond = flag = emitter.allocate(BIT)
        emitter.builder.store(BIT(0), flag)
        write()
        self._beyond = None
        with emitter.branch(emitter.builder.load(flag, BIT)):
            write()

    def _element(self, vector: Node, at: _Position, compute: bool = False) -> Component:
        """One element, from memory if the vector is stored and not to be computed here."""
        places = self._schedule.places
        values: dict[Node, Component] = {}
        nodes = self._schedule.fused(vector) if compute or vector not in places else []
        for node in [*nodes, vector]:
            if node.size == 1:
                values[node] = self._scalar(node)
            elif not node.args or (node in places and not (compute and node is vector)):
                continue
            elif node.op == "take":
                (source,) = node.args
                values[node] = (
                    values[source]
                    if source.size == 1
                    else self._load(source, self._index(node, at))
                )
            else:
                for x in node.args:
                    if x not in values:
                        values[x] = self._load(x, at.flat)
                values[node] = self._apply(node.op, [values[x] for x in node.args])
        return values[vector] if vector in values else self._load(vector, at.flat)

    def _index(self, take: Node, at: _Position) -> Index | int:
        """A matrix of indices is often a column plus a row, which need little or no table."""
        if take in at.taken:
            return at.taken[take]
        lookup, indices = self._emitter.lookup, take.table.reshape(-1, at.width)
        across = indices[0] - indices[0, 0]
        if (indices == indices[:, :1] + across).all():
            return lookup(indices[:, 0])(at.row) + lookup(across)(at.column)
        return lookup(take.table)(at.flat)

    def _sum(self, node: Node, store: Callable[[Index | int, Component], None]) -> None:
        emitter, (terms,), offsets = self._emitter, node.args, node.table
        width, total = int(offsets[1]), Array.allocate(emitter, 1)
        even = width > 0 and bool((np.diff(offsets) == width).all())
        # Long even sums may be reordered into SIMD lanes. The others keep their order.
        flags = "contract reassoc" if even and width > _SHORT_SUM else "contract"
        for row in emitter.loop(0, node.size):
            positions: Iterable[_Position]
            if even:
                columns = emitter.each(0, width, width <= _SHORT_SUM)
                positions = (_Position(row, column, width) for column in columns)
            else:
                first, last = (emitter.lookup(x)(row) for x in (offsets[:-1], offsets[1:]))
                positions = map(_Position, emitter.loop(first, last))
            total[0] = 0.0
            for position in positions:
                term = emitter.scalar(self._element(terms, position)).ir
                total[0] = Scalar(emitter, emitter.builder.fadd(total[0].ir, term, flags=flags))
            store(row, total[0])
