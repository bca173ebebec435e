"""Products of a vector with a Jacobian in reverse mode: one pass, however many the variables.

Singular points are treated as in forward mode. Below a choice, or an operation whose slope may be
infinite, a product 0 · ∞ or 0 · NaN counts as zero.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from optcontrol.graph.derivatives import is_singular
from optcontrol.graph.nodes import (
    ZERO,
    Node,
    Table,
    apply,
    as_node,
    broadcast,
    concat,
    segment_sums,
    take,
    where,
)
from optcontrol.graph.table import OPERATIONS
from optcontrol.graph.traversal import dependents, ordered

_LEAST_COVERED = 0.25  # of a vector, by terms that are worth a pass over all of it


class _Terms(NamedTuple):
    """values[k] is added to the element places[k] of a vector."""

    places: np.ndarray
    values: Node


def pullback(
    outputs: Sequence[Node],
    weights: Sequence[Node],
    *variables: Sequence[int],
    varying: Container[int] = (),
) -> list[list[Node]]:
    """The gradient of Σ weights · outputs by each group of inputs, with the weights held fixed.

    A gradient is given end to end, and in scalars if all of the graph is. Only the inputs that are
    `varying` make singular points.
    """
    needed = dependents(outputs, {index for group in variables for index in group})
    moving = dependents(outputs, varying)
    adjoints: dict[Node, Node] = {}
    scattered: dict[Node, list[_Terms]] = defaultdict(list)
    guarded: set[Node] = set()

    def add(node: Node, term: Node) -> None:
        if term.size > node.size:
            term = segment_sums(term, Table([0, term.size]))
        if node in needed and term is not ZERO:
            adjoints[node] = adjoints.get(node, ZERO) + broadcast(term, node.size)

    for output, weight in zip(outputs, weights, strict=True):
        add(output, weight)
    for node in reversed(ordered(outputs)):
        if node in scattered:
            add(node, _scatter(scattered.pop(node), node.size))
        if not node.args or (adjoint := adjoints.pop(node, None)) is None:
            continue
        if node in guarded or node.op == "where" or is_singular(node, moving):
            guarded.update([node, *node.args])
        if node.op == "take" and node.args[0].size > 1:
            scattered[node.args[0]].append(_Terms(node.table, adjoint))
            continue
        for argument, term in _passed_back(node, adjoint, needed.__contains__, node in guarded):
            add(argument, term)
    return [_gathered(adjoints, group) for group in variables]


def _passed_back(
    node: Node, adjoint: Node, needed: Callable[[Node], bool], guarded: bool
) -> Iterator[tuple[Node, Node]]:
    """Each argument with its share of the adjoint. That of a broadcast one is yet to be summed."""
    if node.op == "take":
        yield node.args[0], adjoint
    elif node.op == "sum":
        yield node.args[0], take(adjoint, Table(np.arange(node.size).repeat(np.diff(node.table))))
    elif node.op == "concat":
        for part, first in zip(node.args, node.table.tolist(), strict=False):
            if needed(part):
                yield part, take(adjoint, Table(np.arange(first, first + part.size)))
    elif node.op == "where":
        mask, yes, no = node.args
        yield from ((yes, where(mask, adjoint, ZERO)), (no, where(mask, ZERO, adjoint)))
    elif partials := OPERATIONS[node.op].partials:
        slopes = map(as_node, partials(node, *node.args))
        for argument, slope in zip(node.args, slopes, strict=True):
            if needed(argument) and slope is not ZERO:
                term = -adjoint if slope.value == -1 else slope * adjoint
                finite = slope.value is not None or not guarded
                yield argument, term if finite else apply("finite_or_zero", term)


def _scatter(parts: Sequence[_Terms], size: int) -> Node:
    """The vector of the sums. A shifted or permuted slice is read backward, without a sum."""
    vectors, short = [], []
    for part in parts:
        count = len(part.places)
        if count < max(2, _LEAST_COVERED * size):
            short.append(part)
        elif len(np.unique(part.places)) < count:
            vectors.append(_sums([part], size))
        else:
            sources = np.full(size, count)
            sources[part.places] = np.arange(count)
            padded = part.values if count == size else concat([part.values, ZERO])
            vectors.append(take(padded, Table(sources)))
    return sum(vectors, _sums(short, size) if short else ZERO)


def _sums(parts: Sequence[_Terms], size: int) -> Node:
    places = np.concatenate([part.places for part in parts])
    order = np.argsort(places, kind="stable")
    values = take(concat(part.values for part in parts), Table(order))
    return segment_sums(values, Table(places[order].searchsorted(np.arange(size + 1))))


def _gathered(adjoints: dict[Node, Node], indices: Sequence[int]) -> list[Node]:
    """The adjoints of these inputs, from those of the stretches that hold them."""
    place = {index: k for k, index in enumerate(indices)}
    parts = []
    for node, adjoint in adjoints.items():
        own = np.array([place.get(node.start + k, -1) for k in range(node.size)])
        if len(kept := np.flatnonzero(own >= 0)):
            parts.append(_Terms(own[kept], take(adjoint, Table(kept))))
    if any(part.values.size > 1 for part in parts):
        return [_scatter(parts, len(indices))]
    scalars = [ZERO] * len(indices)
    for (k,), value in parts:
        scalars[k] += value
    return scalars
