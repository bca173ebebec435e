"""The statements that compute a graph: one for each scalar, and a fused loop for each vector.

A vector is stored only if it is indexed, or needed by two loops. Any other is computed an element
at a time, inside the loop that uses it.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from optcontrol.graph.nodes import Node
from optcontrol.graph.traversal import ordered

_PIECE_LENGTH = 400  # LLVM's time grows with the square of a function's length
_LOOP_LENGTH = 25


class Compute(NamedTuple):
    """Compute a scalar."""

    node: Node


class Write(NamedTuple):
    """Put a node's elements in the scratch memory or the output, from `start` on."""

    node: Node
    start: int
    is_output: bool = False
    fills: bool = False
    """This is the node's own place, from which others will read it."""


Statement = Compute | Write


class Schedule:
    def __init__(self, outputs: Sequence[Node]) -> None:
        parts = [part for x in outputs for part in (x.args if x.op == "concat" else (x,))]
        order = ordered(parts)
        self.scratch_size = 0
        self.places: dict[Node, int] = {}
        """Where in the scratch memory each stored vector lies, and each scalar that is spilled."""
        for node in _stored(order, parts):
            self._reserve(node)
        statements = list(self._statements(order, parts))
        self.length = sum(map(_length, statements))
        self.has_loops = any(node.size > 1 for node in order if node.args)
        self.pieces: list[list[Statement]] = []
        """Consecutive statements, each lot of which becomes a function."""
        self._split(statements)

    def _reserve(self, node: Node) -> None:
        self.places[node] = self.scratch_size
        self.scratch_size += node.size

    def _statements(self, order: list[Node], outputs: list[Node]) -> Iterator[Statement]:
        starts: dict[Node, list[int]] = {}
        for node, start in zip(outputs, accumulate([0, *(x.size for x in outputs)]), strict=False):
            starts.setdefault(node, []).append(start)
        for node in order:
            if node.op == "concat":
                offsets = (self.places[node] + node.table).tolist()
                yield from map(Write, node.args, offsets)
            elif node in self.places:
                yield Write(node, self.places[node], fills=True)
            elif node.size == 1 and node.args:
                yield Compute(node)
            yield from (Write(node, start, is_output=True) for start in starts.get(node, ()))

    def fused(self, node: Node) -> list[Node]:
        """The nodes in the loop that computes this one, after the ones that the loop only reads."""
        return ordered(node.args, lambda x: x.size == 1 or x in self.places)

    def _split(self, statements: list[Statement]) -> None:
        length = _PIECE_LENGTH
        computed_in: dict[Node, int] = {}
        for statement in statements:
            if length >= _PIECE_LENGTH:
                self.pieces.append([])
                length = 0
            self.pieces[-1].append(statement)
            length += _length(statement)
            node, piece = statement.node, len(self.pieces)
            if isinstance(statement, Compute):
                computed_in[node] = piece
            scalar = isinstance(statement, Write) and node.size == 1
            for needed in [node] if scalar else self.fused(node):
                if computed_in.get(needed, piece) < piece and needed not in self.places:
                    self._reserve(needed)


def _length(statement: Statement) -> int:
    return 1 if statement.node.size == 1 else _LOOP_LENGTH


def _stored(order: list[Node], outputs: list[Node]) -> Iterator[Node]:
    """The vectors that need memory. What is only a load, or a truth value, is computed again."""
    loops: dict[Node, set[Hashable]] = {node: set() for node in order}
    indexed: set[Node] = set()
    for k, node in enumerate(outputs):
        loops[node].add(k)
    for node in reversed(order):
        own = loops[node]
        if node.size > 1 and node.args:
            shared = len(own) > 1 and not node.boolean and node.op != "take"
            if shared or node in indexed or node.op in ("concat", "sum"):
                own = {node}
                yield node
        for k, argument in enumerate(node.args):
            if node.op == "take":
                indexed.add(argument)
            else:
                loops[argument] |= {(node, k)} if node.op in ("concat", "sum") else own
