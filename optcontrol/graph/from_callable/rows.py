"""From the graph of a function of a whole batch to the graph of one row.

Each element of a result is followed back to the inputs, in all rows at once. The rows are
independent and alike if each takes the same way, and ends at its own time and state.
"""

from __future__ import annotations

from collections.abc import Generator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from optcontrol._core.errors import TracingError
from optcontrol.graph.nodes import (
    Node,
    Table,
    apply,
    broadcast,
    concat,
    segment_sums,
    stretch,
    take,
)

_Steps: TypeAlias = Generator[tuple[Node, np.ndarray], Node, Node]
"""It yields each node and places that it needs projected, and is sent the result."""


class Row(NamedTuple):
    outputs: list[Node]
    """Their inputs are the row's time, its states and then its parameters, the variables first."""
    parameters: np.ndarray
    """(parameters, rows): where in the data each row's parameters are."""


def one_row(outputs: Sequence[Node], rows: int, size: int, variables: int = 0) -> Row:
    """The inputs are each row's time, then each row's states. Each output goes by row too.

    Then comes each of the `variables`, with a place for each row. One that all rows share is read
    from its first.
    """
    projection = _Projection(rows, size, variables)
    found = [projection.of(x, np.arange(x.size).reshape(rows, -1)) for x in outputs]
    places = [np.frombuffer(column, np.int64) for column in projection.parameters]
    return Row(found, np.array(places, int).reshape(len(places), rows))


def _alike(values: np.ndarray) -> np.ndarray:
    if (values != values[0]).any():
        raise TracingError("its rows are not computed alike, each from its own time and state")
    first: np.ndarray = values[0]
    return first


class _Projection:
    def __init__(self, rows: int, size: int, variables: int) -> None:
        self._rows, self._size, self._variables = rows, size, variables
        self._found: dict[tuple[Node, bytes], Node] = {}
        self._places: dict[bytes, bytes] = {}
        self.parameters: dict[bytes, Node] = {}

    def of(self, node: Node, places: np.ndarray) -> Node:
        """The vector that holds, in row r, the node's elements places[r].

        It keeps its own stack, since a graph may be deeper than Python's.
        """
        stack, found = [self._remembered(node, places)], None
        while stack:
            try:
                stack.append(self._remembered(*stack[-1].send(found)))  # type: ignore[arg-type]
                found = None
            except StopIteration as stop:
                stack.pop()
                found = stop.value
        assert found is not None
        return found

    def _remembered(self, node: Node, places: np.ndarray) -> _Steps:
        places = np.zeros((self._rows, 1), int) if node.size == 1 else places
        key = node, self._places.setdefault(content := places.tobytes(), content)
        if key not in self._found:
            self._found[key] = yield from self._project(node, places)
        return self._found[key]

    def _whole(self, node: Node, places: np.ndarray) -> _Steps:
        return broadcast((yield node, places), places.shape[1])

    def _project(self, node: Node, places: np.ndarray) -> _Steps:
        if node.op == "constant":
            return node
        if node.op == "input":
            return self._input(node.start + places)
        if node.op == "data":
            return self._data(node.start + places)
        if node.op == "take":
            _, firsts, order = np.unique(node.table[places[0]], True, True)
            wanted = node.table[places]
            if (wanted[:, firsts][:, order] != wanted).any():
                return (yield from self._whole(node.args[0], wanted))
            return take((yield from self._whole(node.args[0], wanted[:, firsts])), Table(order))
        if node.op == "concat":
            owners = _alike(node.table.searchsorted(places, "right") - 1)
            parts = []
            for k in np.unique(owners):
                within = places[:, owners == k] - node.table[k]
                parts.append((yield from self._whole(node.args[k], within)))
            return take(concat(parts), Table(np.argsort(np.argsort(owners, kind="stable"))))
        if node.op == "sum":
            counts = _alike(np.diff(node.table)[places])
            offsets = np.append(0, counts.cumsum())
            within = np.arange(offsets[-1]) - np.repeat(offsets[:-1], counts)
            terms = np.repeat(node.table[places], counts, axis=1) + within
            return segment_sums((yield from self._whole(node.args[0], terms)), Table(offsets))
        arguments = []
        for x in node.args:
            arguments.append((yield x, places))
        return apply(node.op, *arguments)

    def _input(self, indices: np.ndarray) -> Node:
        row = np.arange(self._rows)[:, None]
        if (indices < self._rows).all():
            if _alike(indices - row).any():
                raise TracingError("a row reads another's time")
            return broadcast(stretch("input", 0), indices.shape[1])
        if (indices >= (first := self._rows * (1 + self._size))).all():
            variable, owner = np.divmod(indices - first, self._rows)
            if owner.any() and _alike(owner - row).any():
                raise TracingError("a row reads another's parameter")
            return take(stretch("input", 1 + self._size, self._variables), Table(_alike(variable)))
        own = _alike(indices - self._rows - self._size * row)
        if own.min() < 0 or own.max() >= self._size:
            raise TracingError("a row reads another's state")
        return take(stretch("input", 1, self._size), Table(own))

    def _data(self, indices: np.ndarray) -> Node:
        if (indices == indices[0]).all():
            first = int(indices.min())
            return take(
                stretch("data", first, int(indices.max()) + 1 - first), Table(indices[0] - first)
            )
        first = 1 + self._size + self._variables
        return concat(
            self.parameters.setdefault(
                column.tobytes(), stretch("input", first + len(self.parameters))
            )
            for column in indices.T
        )
