"""Sparse Jacobians in forward mode.

Each node carries its slopes by the variables that it depends on: a scalar as a dict by column, and
a vector as a sparse matrix whose entries are one node. So the size of the result follows that of
the graph, and its pattern is the sparsity. Impulses at jumps are left out.

Where a slope's formula is 0/0 or ∞·0 at a singular point, the slope is taken as zero. That is its
limit in the slope of v √(u² + v²) at rest, and in that of a steep sigmoid.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple, TypeAlias

import numpy as np

from optcontrol.graph.nodes import (
    ONE,
    ZERO,
    Node,
    Table,
    TooLargeError,
    apply,
    as_node,
    broadcast,
    concat,
    element,
    elements,
    number,
    segment_sums,
    stretch,
    take,
    truth,
    where,
)
from optcontrol.graph.table import OPERATIONS
from optcontrol.graph.traversal import inputs_read, ordered, substituted, use_counts

MOST_ENTRIES = 2**22
_MOST_SCALARS = 256  # slopes of a sum over a vector; more stay a vector, and compile to a loop


class Jacobian(NamedTuple):
    """The entries that are not known to be zero, in order of row and then of column."""

    rows: np.ndarray
    columns: np.ndarray
    entries: list[Node]
    """End to end, these are the entries. They are scalars if all of the graph is."""


class _Sparse(NamedTuple):
    rows: np.ndarray
    columns: np.ndarray
    values: Node


_Slopes: TypeAlias = dict[int, Node] | _Sparse


def jacobian(
    outputs: Sequence[Node], variables: Iterable[int], limits: bool = True, whole: bool = False
) -> Jacobian:
    """The derivatives of the outputs, end to end, by the inputs with these indices.

    Without `limits`, a slope at a singular point is left infinite or NaN. A scalar output's entries
    are scalars, unless a long row of them may stay `whole`.
    """
    columns_of = {index: column for column, index in enumerate(variables)}
    slopes = _forward(outputs, columns_of, columns_of if limits else ())
    rows: list[int] = []
    columns: list[int] = []
    entries: list[Node] = []
    for node, first in zip(outputs, accumulate([0, *(x.size for x in outputs)]), strict=False):
        own = slopes.get(node, {})
        if isinstance(own, dict):
            columns += sorted(own)
            rows += [first] * len(own)
            entries += [own[column] for column in sorted(own)]
        else:
            rows += (first + own.rows).tolist()
            columns += own.columns.tolist()
            entries += [own.values] if whole or node.size > 1 else elements(own.values)
    return Jacobian(np.array(rows, int), np.array(columns, int), entries)


def gradients(
    outputs: Sequence[Node], variables: Sequence[int], limits: bool = True
) -> list[list[Node]]:
    """For each scalar output, its derivative by each variable, with the zeros written out."""
    found = [[ZERO] * len(variables) for _ in outputs]
    for row, column, entry in zip(*jacobian(outputs, variables, limits), strict=True):
        found[row][column] = entry
    return found


def derivative(
    outputs: Sequence[Node], variable: int, varying: Container[int] | None = None
) -> list[Node]:
    """Each output's derivative by one input, in the output's size.

    Only the inputs that are `varying`, by default the variable alone, make singular points.
    """
    slopes = _forward(outputs, {variable: 0}, {variable} if varying is None else varying)

    def dense(node: Node) -> Node:
        own = slopes.get(node, {})
        if isinstance(own, dict):
            return broadcast(own.get(0, ZERO), node.size)
        return segment_sums(own.values, Table(own.rows.searchsorted(np.arange(node.size + 1))))

    return list(map(dense, outputs))


def directional(outputs: Sequence[Node], direction: Mapping[int, Node]) -> list[Node]:
    """`along`, for scalar inputs that are given by their indices."""
    return along(outputs, {stretch("input", index): x for index, x in direction.items()})


def along(outputs: Sequence[Node], direction: Mapping[Node, Node]) -> list[Node]:
    """Each output's derivative along a direction, which gives some of the inputs their rates."""
    read = inputs_read([*outputs, *direction, *direction.values()])
    step = stretch("input", 1 + max(read, default=0))
    moved = substituted(outputs, {x: x + step * change for x, change in direction.items()})
    return substituted(derivative(moved, step.start), {step: ZERO})


def products(matrix: Jacobian, vector: Sequence[Node], rows: int) -> list[Node]:
    """The Jacobian times a vector, each end to end. The result is in scalars if the entries are."""
    if any(entry.size > 1 for entry in matrix.entries):
        terms = concat(matrix.entries) * take(concat(vector), Table(matrix.columns))
        return [segment_sums(terms, Table(matrix.rows.searchsorted(np.arange(rows + 1))))]
    sums, scalars = [ZERO] * rows, [x for part in vector for x in elements(part)]
    for row, column, entry in zip(*matrix, strict=True):
        sums[row] += entry * scalars[column]
    return sums


def _forward(
    outputs: Sequence[Node], columns: dict[int, int], varying: Container[int]
) -> dict[Node, _Slopes]:
    """The slopes of each output that has any."""
    order = ordered(outputs)
    uses = use_counts(order, outputs)
    slopes: dict[Node, _Slopes] = {}
    moving: set[Node] = set()
    for node in order:
        own: _Slopes | None
        if not moving.isdisjoint(node.args):
            moving.add(node)
        if node.op == "input":
            if any(k in varying for k in range(node.start, node.start + node.size)):
                moving.add(node)
            own = _seed(node, columns)
        elif slopes.keys().isdisjoint(node.args):
            continue
        elif node.op in OPERATIONS and node.size == 1 and _all_by_column(node.args, slopes):
            own = _of_scalar(node, slopes, is_singular(node, moving), uses)
        else:
            own = _of_vector(node, slopes, is_singular(node, moving))
        if own:
            slopes[node] = own
    return slopes


def _all_by_column(nodes: Iterable[Node], slopes: dict[Node, _Slopes]) -> bool:
    return not any(isinstance(slopes.get(node), _Sparse) for node in nodes)


def _seed(node: Node, columns: dict[int, int]) -> _Slopes | None:
    if node.size == 1:
        return {columns[node.start]: ONE} if node.start in columns else None
    own = np.array([columns.get(node.start + k, -1) for k in range(node.size)])
    rows = np.flatnonzero(own >= 0)
    return _Sparse(rows, own[rows], broadcast(ONE, len(rows))) if len(rows) else None


def is_singular(node: Node, moving: Container[Node]) -> bool:
    """Whether the chain rule may meet an infinite factor somewhere along a path."""
    places = OPERATIONS[node.op].singular if node.op in OPERATIONS else ()
    return any(node.args[k] in moving for k in places)


def _partials(node: Node, slopes: Container[Node]) -> list[tuple[Node, Node]]:
    """Each argument that varies, with the slope by it."""
    operation = OPERATIONS[node.op]
    if operation.partials is None:
        return []
    partials = zip(node.args, map(as_node, operation.partials(node, *node.args)), strict=True)
    return [(x, partial) for x, partial in partials if x in slopes and partial is not ZERO]


def _chained(partial: Node, slope: Node, singular: bool) -> Node:
    product = -slope if partial.value == -1 else partial * slope
    return apply("finite_or_zero", product) if singular else product


def _of_scalar(
    node: Node, slopes: dict[Node, _Slopes], singular: bool, uses: dict[Node, int]
) -> dict[int, Node]:
    def of(argument: Node) -> dict[int, Node]:
        own = slopes.get(argument, {})
        assert isinstance(own, dict)
        return own

    if node.op == "where":
        mask, yes, no = node.args[0], *map(of, node.args[1:])
        return {j: where(mask, yes.get(j, ZERO), no.get(j, ZERO)) for j in yes | no}
    total: dict[int, Node] = {}
    for argument, partial in _partials(node, slopes):
        if not total and partial is ONE and uses[argument] == 1 and not singular:
            total = of(argument)  # taken over, so that a long sum costs only its length
            continue
        for column, slope in of(argument).items():
            total[column] = total.get(column, ZERO) + _chained(partial, slope, singular)
            if total[column].value == 0:
                del total[column]
    return total


def _of_vector(node: Node, slopes: dict[Node, _Slopes], singular: bool) -> _Slopes | None:
    def of(argument: Node, size: int | None = None) -> _Sparse:
        own = _as_sparse(slopes[argument])
        return own if size in (None, argument.size) else _rows_of(own, np.zeros(node.size, int))

    def at(x: Node, part: _Sparse) -> Node:
        return x if x.size == 1 else take(x, Table(part.rows))

    parts = []
    if node.op == "take":
        parts.append(_rows_of(of(node.args[0]), node.table))
    elif node.op == "sum":
        part = of(node.args[0])
        parts.append(part._replace(rows=node.table.searchsorted(part.rows, "right") - 1))
    elif node.op == "concat":
        for argument, first in zip(node.args, node.table, strict=False):
            if argument in slopes:
                part = of(argument)
                parts.append(part._replace(rows=part.rows + first))
    elif node.op == "where":
        for argument, mask in zip(node.args[1:], (node.args[0], ~node.args[0]), strict=True):
            if argument in slopes:
                part = of(argument, node.size)
                parts.append(
                    part._replace(values=where(truth(at(number(mask), part)), part.values, 0))
                )
    else:
        for argument, partial in _partials(node, slopes):
            part = of(argument, node.size)
            parts.append(part._replace(values=_chained(at(partial, part), part.values, singular)))
    total = _summed([part for part in parts if len(part.rows)])
    if total is None or node.size > 1 or len(total.rows) > _MOST_SCALARS:
        return total
    return dict(zip(total.columns.tolist(), elements(total.values), strict=True))


def _as_sparse(slopes: _Slopes) -> _Sparse:
    if isinstance(slopes, _Sparse):
        return slopes
    columns = sorted(slopes)
    return _Sparse(
        np.zeros(len(columns), int), np.array(columns), concat(map(slopes.__getitem__, columns))
    )


def _rows_of(matrix: _Sparse, chosen: np.ndarray) -> _Sparse:
    """The matrix whose row k is the given one's row chosen[k]."""
    first, last = (matrix.rows.searchsorted(chosen, side) for side in ("left", "right"))
    counts = last - first
    if (total := int(counts.sum())) > MOST_ENTRIES:
        raise TooLargeError(f"its Jacobian has more than {MOST_ENTRIES:,} terms")
    places = np.arange(total) + np.repeat(first - (counts.cumsum() - counts), counts)
    values = take(matrix.values, Table(places)) if total else element(matrix.values, 0)
    return _Sparse(np.repeat(np.arange(len(chosen)), counts), matrix.columns[places], values)


def _summed(parts: list[_Sparse]) -> _Sparse | None:
    """The sum of matrices, sorted and with one entry in each place."""
    if not parts:
        return None
    keys = [part.rows << 32 | part.columns for part in parts]
    if len(parts) == 2 and np.array_equal(*keys):
        places, values = keys[0], parts[0].values + parts[1].values
    else:
        places, values = np.concatenate(keys), concat(part.values for part in parts)
    order = np.argsort(places, kind="stable")
    distinct, firsts = np.unique(places[order], return_index=True)
    values = segment_sums(take(values, Table(order)), Table(np.append(firsts, len(places))))
    return _Sparse(distinct >> 32, distinct & (2**32 - 1), values)
