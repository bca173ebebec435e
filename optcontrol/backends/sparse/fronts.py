"""The plan of a multifrontal LU factorisation (Duff and Reid, ACM Trans. Math. Softw. 9, 1983).

Columns that are eliminated together form a *front*: a dense matrix with k pivots and r further
rows and columns. Its factors are the (k + r) × k panel [L₁₁\\U₁₁; L₂₁] and the r × k panel U₁₂ᵀ.
What is left is an r × r *update*, which is added to the parent's front.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import chain, pairwise
from typing import TYPE_CHECKING, Generic, NamedTuple, TypeVar

import numpy as np

from optcontrol.backends.operations import Pattern
from optcontrol.backends.sparse.superlu import minimum_degree

if TYPE_CHECKING:
    from scipy.sparse import csc_array

_SOLVES = 12  # that one factorisation serves
# Nanoseconds for a factorisation and its solves: for each front, each
# product, each number of the factors and each number of an update.
_PER_FRONT, _PER_PRODUCT, _PER_FACTOR, _PER_UPDATE = 300.0, 0.06, 2.5, 0.7

Integer = TypeVar("Integer")


class Front(NamedTuple, Generic[Integer]):
    first: Integer
    """The rank of its first pivot."""
    pivots: Integer
    others: Integer
    rows: Integer
    """Where its other rows start in `Fronts.rows` and `Fronts.places`."""
    shared: Integer
    """How many of those are pivots of its parent."""
    panels: Integer
    """Where they start among the factors."""
    update: Integer
    """Where that starts in the memory for updates."""
    child: Integer
    sibling: Integer
    """The numbers of fronts, or −1."""


@dataclass(frozen=True)
class Fronts:
    table: np.ndarray
    """A `Front` in each row, with children before their parents."""
    rows: np.ndarray
    """The ranks of each front's other rows."""
    places: np.ndarray
    """Where those rows are in the parent's front."""
    row_ranks: np.ndarray
    column_ranks: np.ndarray
    positions: np.ndarray
    """Where each entry of the matrix lies among the factors."""
    factor_size: int
    update_size: int

    @property
    def cost_per_solve(self) -> float:
        """In nanoseconds, with its share of the factorisation."""
        front = Front(*self.table.T.astype(float))
        return float(np.sum(_cost(front.pivots, front.others))) / _SOLVES

    @classmethod
    def of(cls, size: int, pattern: Pattern, pivots: np.ndarray, most: float) -> Fronts | None:
        """Row i has its pivot in column `pivots[i]`. None if the factors exceed `most` numbers."""
        from scipy.sparse import csc_array

        rows, columns = pivots[pattern[0]], pattern[1]
        graph = csc_array((np.ones(len(rows)), (rows, columns)), shape=(size, size))
        graph = (graph + graph.T).tocsc()
        order = minimum_degree(graph)
        roots = _eliminated(graph[order][:, order].tocsc(), most)
        return None if roots is None else _laid_out(roots, order, pattern, pivots)

    @classmethod
    def dense(cls, size: int, pattern: Pattern) -> Fronts:
        return _laid_out([_Node(list(range(size)))], np.arange(size), pattern, np.arange(size))


def pivot_columns(size: int, pattern: Pattern, preferred: np.ndarray) -> np.ndarray:
    """For each row a column of its own in which it has an entry, if possible a `preferred` one."""
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import min_weight_full_bipartite_matching

    rows, columns = pattern
    if np.count_nonzero(preferred & (rows == columns)) == size:
        return np.arange(size)
    costs = csr_array((4.0 - 2 * preferred - (rows == columns), pattern), shape=(size, size))
    try:
        return min_weight_full_bipartite_matching(costs)[1]
    except ValueError:  # it is singular whatever its entries
        return np.arange(size)


@dataclass(slots=True)
class _Node:
    pivots: list[int]
    children: list[_Node] = field(default_factory=list)
    others: set[int] = field(default_factory=set)


def _cost(k: float, r: float) -> float:
    products = k * (k * k / 3 + k * r + r * r)
    return (
        _PER_FRONT + _PER_PRODUCT * products + _PER_FACTOR * k * (k + 2 * r) + _PER_UPDATE * r * r
    )


def _eliminated(graph: csc_array, most: float) -> list[_Node] | None:
    """The trees of fronts. A child joins its parent where that saves more than its zeros cost."""
    waiting: dict[int, list[_Node]] = {}
    roots: list[_Node] = []
    indices, stored = graph.indices.tolist(), 0
    for j, (start, stop) in enumerate(pairwise(graph.indptr.tolist())):
        children = sorted(waiting.pop(j, ()), key=lambda child: -len(child.others))
        others = {i for i in indices[start:stop] if i > j}.union(*(x.others for x in children))
        others.discard(j)
        node, r = _Node([j], [], others), len(others)
        for child in children:
            k, own = len(node.pivots), len(child.pivots)
            if _cost(k + own, r) <= _cost(k, r) + _cost(own, len(child.others)):
                child.pivots += node.pivots
                child.children += node.children
                node.pivots, node.children = child.pivots, child.children
            else:
                node.children.append(child)
        (waiting.setdefault(min(others), []) if others else roots).append(node)
        if (stored := stored + 1 + 2 * r) > most:
            return None
    return roots


def _postorder(roots: list[_Node]) -> list[tuple[_Node, int]]:
    """Each node with its depth."""
    found, stack = [], [(root, 0) for root in roots]
    while stack:
        node, depth = stack.pop()
        found.append((node, depth))
        stack += [(child, depth + 1) for child in node.children]
    return found[::-1]


def _update_offsets(nodes: list[tuple[_Node, int]]) -> tuple[list[int], int]:
    """A front's update is made while its children's are read, so depths alternate two stacks."""
    offsets, tops, peaks = [], [0, 0], [0, 0]
    for node, depth in nodes:
        side = depth % 2
        offsets.append(tops[side])
        tops[side] += len(node.others) ** 2
        peaks[side] = max(peaks[side], tops[side])
        tops[1 - side] -= sum(len(child.others) ** 2 for child in node.children)
    pairs = zip(offsets, nodes, strict=True)
    return [offset + peaks[0] * (depth % 2) for offset, (_, depth) in pairs], sum(peaks)


def _starts(counts: np.ndarray) -> np.ndarray:
    return np.cumsum(counts) - counts


def _laid_out(
    roots: list[_Node], order: np.ndarray, pattern: Pattern, pivots: np.ndarray
) -> Fronts:
    walk, size = _postorder(roots), len(order)
    nodes, count = [node for node, _ in walk], len(walk)
    ranks = np.argsort(list(chain.from_iterable(node.pivots for node in nodes)))
    k, r = np.array([(len(node.pivots), len(node.others)) for node in nodes]).T
    first, row_starts, panels = _starts(k), _starts(r), _starts(k * (k + 2 * r))
    front_of_rank, front_of_row = np.repeat(np.arange(count), k), np.repeat(np.arange(count), r)
    others = np.fromiter(chain.from_iterable(node.others for node in nodes), int)
    keys = np.sort(front_of_row * size + ranks[others])
    rows = keys % size

    def place(front: np.ndarray, rank: np.ndarray) -> np.ndarray:
        below = k[front] + keys.searchsorted(front * size + rank) - row_starts[front]
        return np.where(front_of_rank[rank] == front, rank - first[front], below)

    numbers = {id(node): number for number, node in enumerate(nodes)}
    parent, child, sibling = np.full((3, count), -1)
    for number, node in enumerate(nodes):
        for own in map(numbers.__getitem__, map(id, node.children)):
            parent[own], sibling[own], child[number] = number, child[number], own
    places = place(parent[front_of_row], rows)
    shared = np.bincount(front_of_row[places < k[parent[front_of_row]]], minlength=count)

    column_ranks = ranks[np.argsort(order)]
    i, j = column_ranks[pivots[pattern[0]]], column_ranks[pattern[1]]
    front = front_of_rank[np.minimum(i, j)]
    i, j, width, height = place(front, i), place(front, j), k[front], r[front]
    in_upper = width * (width + height) + i * height + j - width
    positions = panels[front] + np.where(j < width, j * (width + height) + i, in_upper)
    updates, update_size = _update_offsets(walk)
    table = np.column_stack([first, k, r, row_starts, shared, panels, updates, child, sibling])
    factor_size = int((k * (k + 2 * r)).sum())
    return Fronts(
        table, rows, places, column_ranks[pivots], column_ranks, positions, factor_size, update_size
    )
