"""The state of one trace: the numbers that it has met, and the path that it is on."""

from __future__ import annotations

from array import array
from collections.abc import Hashable
from contextvars import ContextVar

import numpy as np

from optcontrol._core.errors import TracingError
from optcontrol.graph.nodes import ZERO, Node, apply, stretch

MOST_ELEMENTS = 2**22
"""In one array. Beyond that numpy waits on memory, and compiling gains little."""

FAULT = 0
"""The place in the data that compiled code marks when it gets to where Python would raise."""

_TABLES = 1  # the place that says where the tables begin
_MOST_DECISIONS = 24


class TooManyPathsError(TracingError):
    """It ends the whole trace, where any other error ends one path."""


class Recording:
    """Every plain number that meets a traced one becomes data, so that it can change freely.

    Paths share the node of a number if it is the same occurrence of the same value in each.
    """

    def __init__(self) -> None:
        self._data, self._tables = array("d", (0.0, 0.0)), array("d")
        self._nodes: dict[Hashable, Node] = {}
        self._table_starts: dict[bytes, int] = {}
        self.occurrences: dict[Hashable, int] = {}
        self.boxed: list[Node] = []
        """The nodes whose elements are in arrays, by the number in their boxes."""
        self.box_numbers: dict[Node, int] = {}
        self.lifted: dict[int, tuple[object, object]] = {}
        """By id, each object from outside and its stand-in."""
        self.script: list[bool] = []
        """The choices to make at the first branches of this path. At later ones it is True."""
        self.trail: list[Node] = []
        self.decided: dict[Node, bool] = {}
        self.fault = ZERO
        """It is not zero where Python would have raised on this path."""
        self.paths = 0
        self.first_error: Exception | None = None

    def number(self, value: float) -> Node:
        key = value or repr(value)  # which tells 0 from −0
        count = self.occurrences[key] = self.occurrences.get(key, 0) + 1
        node = self._nodes.get((key, count))
        if node is None:
            node = self._nodes[key, count] = stretch("data", len(self._data))
            self._data.append(value)
        return node

    def vector(self, values: np.ndarray) -> Node:
        """The real numbers of an array, flattened."""
        check_size(values.size)
        content, key = values.astype(float, copy=False).tobytes(), values.shape
        count = self.occurrences[key] = self.occurrences.get(key, 0) + 1
        node = self._nodes.get((key, count))
        if node is None or self._data[node.start : node.start + node.size].tobytes() != content:
            node = self._nodes[key, count] = stretch("data", len(self._data), values.size)
            self._data.frombytes(content)
        return node

    def table(self, values: np.ndarray) -> Node:
        """The position of numbers to `read` or `search`. Their count does not shape the graph."""
        content = values.astype(float, copy=False).tobytes()
        if content not in self._table_starts:
            self._table_starts[content] = len(self._tables)
            self._tables.frombytes(content)
        return stretch("data", _TABLES) + self.number(self._table_starts[content])

    def data(self) -> np.ndarray:
        self._data[_TABLES] = len(self._data)
        return np.frombuffer(self._data + self._tables)

    def decide(self, mask: Node) -> bool:
        """The way that this path takes at a branch."""
        if mask.value is not None:
            return bool(mask.value)
        if mask not in self.decided:
            if len(self.decided) >= _MOST_DECISIONS:
                raise TooManyPathsError(
                    f"it branches on the time or the state more than {_MOST_DECISIONS} times in a "
                    "row, as a loop whose length depends on them does"
                )
            made = len(self.trail)
            self.decided[mask] = self.script[made] if made < len(self.script) else True
            self.trail.append(mask)
        return self.decided[mask]

    def require_finite(self, scalar: Node) -> None:
        """Python raises, or leaves the real numbers, where this result is not finite."""
        fault = apply("sub", scalar, scalar)
        self.fault = fault if self.fault is ZERO else apply("add", self.fault, fault)


def check_size(size: int) -> None:
    if not 0 < size <= MOST_ELEMENTS:
        raise TracingError(f"it computes with an array of {size:,} elements")


current: ContextVar[Recording] = ContextVar("recording")
