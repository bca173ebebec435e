"""Between scalars and vectors: unrolling short vectors, and rolling up repeated scalar code.

A vector is compiled as a loop, whose cost to compile does not grow with its length. Scalars live
in registers, and are quicker while there are few of them.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Hashable, Iterable, Sequence
from functools import reduce
from itertools import pairwise
from operator import add

import numpy as np

from optcontrol.graph.nodes import (
    STRUCTURAL,
    ZERO,
    Node,
    Table,
    apply,
    broadcast,
    concat,
    constants,
    element,
    elements,
    number,
    segment_sums,
    stretch,
    take,
)
from optcontrol.graph.traversal import ordered, use_counts, with_arguments

_SHORT = 16  # elements in a vector that is always unrolled
_MOST_UNROLLED = 200_000  # scalars made in order to have fewer loops
_MOST_SCALARS = 400  # operations for which no vector is kept
_MOST_STRAIGHT = 2000  # scalar operations that are compiled as they are, and so run the fastest
_FEWEST_REPEATS = 8
_DEEPEST_TREE = 24
_FEWEST_TERMS = 4


def compacted(outputs: Sequence[Node], edges: Sequence[int], lanes: int = 1) -> list[Node]:
    """The same numbers end to end, as straight-line code if that is short, and else as loops.

    A vector repays a loop of its own if it is longer than the loops are many.
    The inputs lie in separate arrays, which begin at the `edges`. With several SIMD `lanes`,
    passes over memory cost more and there is a batch to repay the compiler, so more stays straight.
    """
    order = ordered(outputs := list(map(number, outputs)))
    sizes = [node.size for node in order if node.size > 1 and node.args]
    work = sum(node.size for node in order if node.op not in STRUCTURAL)
    longest = max(_SHORT, len(sizes)) if sum(sizes) <= _MOST_UNROLLED else _SHORT
    if work <= _MOST_SCALARS and sum(sizes) <= 4 * _MOST_SCALARS:
        longest = 4 * _MOST_SCALARS
    outputs = unrolled(outputs, longest)
    return rolled(outputs, edges, _MOST_STRAIGHT * min(lanes, 4))


def rolled(outputs: Sequence[Node], edges: Sequence[int], most_straight: int) -> list[Node]:
    """The same numbers end to end, with repeats as vectors if the scalars are more than so many."""
    return _Roller(list(outputs), edges).outputs(most_straight)


def unrolled(outputs: Sequence[Node], longest: float) -> list[Node]:
    """The same numbers end to end, with scalars in place of each vector up to a length."""
    order = ordered(outputs)
    if all(node.size == 1 for node in order):
        return list(outputs)
    scalars: dict[Node, list[Node]] = {}
    vectors: dict[Node, Node] = {}

    def whole(x: Node) -> Node:
        if x not in vectors:
            vectors[x] = concat(scalars[x])
        return vectors[x]

    def part(x: Node, index: int) -> Node:
        return (
            scalars[x][index if x.size > 1 else 0] if x in scalars else element(vectors[x], index)
        )

    for node in order:
        args = node.args
        if not args:
            vectors[node] = node
        elif max(node.size, args[0].size if node.op == "sum" else 0) > longest:
            vectors[node] = with_arguments(node, list(map(whole, args)))
        elif node.op == "take":
            scalars[node] = [part(args[0], index) for index in node.table.tolist()]
        elif node.op == "concat":
            scalars[node] = [part(x, index) for x in args for index in range(x.size)]
        elif node.op == "sum":
            scalars[node] = [
                reduce(add, (part(args[0], index) for index in range(first, last)), ZERO)
                for first, last in pairwise(node.table.tolist())
            ]
        else:
            scalars[node] = [apply(node.op, *[part(x, k) for x in args]) for k in range(node.size)]
    result = []
    for node in outputs:
        if node in scalars:
            result += scalars[node]
        else:
            result += elements(vectors[node]) if node.size <= longest else [vectors[node]]
    return result


class _Roller:
    """Cuts the scalar code into trees, and computes all trees of one shape as one vector.

    A tree ends at a node that is shared, and at the terms of a long sum, whose lengths may differ
    within a group. Trees are grouped only if they are equally far from the inputs, so that none
    needs another of its group.
    """

    def __init__(self, outputs: list[Node], edges: Sequence[int]) -> None:
        self._outputs, self._edges = outputs, edges
        self._order = ordered(outputs)
        self._new: dict[Node, Node] = {}
        self._places: dict[Node, tuple[Node, int]] = {}
        """The vector and the index of each scalar that is computed in a group."""
        self._terms: dict[Node, list[tuple[float, Node]]] = {}
        self._shapes: dict[Node, int] = {}
        self._roots: set[Node] = set()

    def outputs(self, most_straight: int) -> list[Node]:
        if sum(map(_is_scalar_operation, self._order)) <= most_straight:
            return self._outputs
        for group in self._groups():
            self._compute(group)
        scalar = all(node.size == 1 for node in self._outputs)
        if scalar and sum(node in self._places for node in self._outputs) >= _FEWEST_REPEATS:
            return [broadcast(self._stacked(self._outputs), len(self._outputs))]
        return list(map(self._value, self._outputs))

    def _groups(self) -> list[list[Node]]:
        """The roots of the trees, and the nodes that are not scalar code, in order."""
        uses = use_counts(self._order, self._outputs)
        inner = self._find_sums(uses)
        order = [node for node in self._order if node not in inner]
        self._roots = {*self._outputs, *(x for terms in self._terms.values() for _, x in terms)}
        self._roots.update(x for node in order if not _is_scalar_operation(node) for x in node.args)
        kinds: dict[Hashable, int] = {}
        level: dict[Node, int] = {}
        depth: dict[Node, int] = {}
        groups: dict[tuple[int, Hashable], list[Node]] = {}
        for node in order:
            if not node.args:
                self._new[node], level[node] = node, 0
                continue
            kind: Hashable = node
            args = [x for _, x in self._terms[node]] if node in self._terms else node.args
            level[node] = max(level[x] + (x not in depth) for x in args)
            if node in self._terms:
                kind = "sum"
            elif _is_scalar_operation(node):
                shape = node.op, *(self._shapes[x] if x in depth else -1 for x in self._args(node))
                kind = self._shapes[node] = kinds.setdefault(shape, len(kinds))
                own = 1 + max(depth.get(x, 0) for x in args)
                shared = uses[node] > 1 or own > _DEEPEST_TREE or node in self._roots
                if node.boolean or not shared:
                    depth[node] = own
                    continue
            self._roots.add(node)
            groups.setdefault((level[node], kind), []).append(node)
        return [groups[key] for key in sorted(groups, key=lambda key: key[0])]

    def _find_sums(self, uses: dict[Node, int]) -> set[Node]:
        """List the weighted terms of each long sum. Return the nodes that this absorbs."""
        inner: set[Node] = set()
        for node in reversed(self._order):
            if node.op not in ("add", "sub") or node.size > 1 or node in inner:
                continue
            terms, chain, rest = [], [], node
            while rest.op in ("add", "sub") and (rest is node or uses[rest] == 1):
                terms.append((1.0 if rest.op == "add" else -1.0, rest.args[1]))
                chain.append(rest)
                rest = rest.args[0]
            if len(terms) + 1 >= _FEWEST_TERMS:
                inner.update(chain[1:])
                self._terms[node] = []
                for weight, term in [(1.0, rest), *reversed(terms)]:
                    factor = -1.0 if term.op == "neg" else term.op == "mul" and term.args[0].value
                    if factor:
                        uses[term] -= 1
                        if not uses[term]:
                            inner.add(term)
                        weight, term = weight * factor, term.args[-1]
                    self._terms[node].append((weight, term))
        return inner - {x for terms in self._terms.values() for _, x in terms}

    def _args(self, node: Node) -> Sequence[Node]:
        """Those of a sum or a product by shape, so that their order makes no other kind of tree."""
        if node.op in ("add", "mul"):
            a, b = node.args
            if not self._is_leaf(a) and (self._is_leaf(b) or self._shapes[b] < self._shapes[a]):
                return b, a
        return node.args

    def _is_leaf(self, node: Node) -> bool:
        return not node.args or (node in self._roots and not node.boolean)

    def _compute(self, group: list[Node]) -> None:
        size = sum(len(self._terms.get(x, ())) for x in group)
        if size > 4 * _FEWEST_REPEATS:
            self._sums(group)
            return
        if not size and len(group) >= _FEWEST_REPEATS:
            self._place(group, self._together(group))
        else:
            self._new.update((node, self._alone(node)) for node in group)

    def _place(self, group: list[Node], vector: Node) -> None:
        self._places.update((node, (vector, k)) for k, node in enumerate(group))

    def _sums(self, group: list[Node]) -> None:
        """Many short ones with the same weights, as in a stencil, need no table of weights."""
        alike: dict[tuple[float, ...], list[Node]] = {}
        for node in group:
            alike.setdefault(tuple([w for w, _ in self._terms[node]]), []).append(node)
        weights, most = max(alike.items(), key=lambda item: len(item[1]))
        if len(weights) <= _SHORT and len(most) >= max(len(group) / 3, 4 * _FEWEST_REPEATS):
            columns = zip(*([x for _, x in self._terms[node]] for node in most), strict=True)
            self._place(most, _weighted(zip(weights, map(self._stacked, columns), strict=True)))
            if others := [node for node in group if node not in self._places]:
                self._compute(others)
            return
        group = sorted(group, key=lambda x: len(self._terms[x]))  # so that branches are predicted
        weights, terms = zip(*(term for x in group for term in self._terms[x]), strict=True)
        offsets = Table(np.cumsum([0, *(len(self._terms[x]) for x in group)]))
        products = constants(np.array(weights)) * self._stacked(terms)
        self._place(group, segment_sums(products, offsets))

    def _together(self, nodes: Sequence[Node]) -> Node:
        columns = zip(*map(self._args, nodes), strict=True)
        return apply(
            nodes[0].op,
            *(self._stacked(x) if self._is_leaf(x[0]) else self._together(x) for x in columns),
        )

    def _alone(self, node: Node) -> Node:
        if node in self._terms:
            return _weighted((weight, self._value(term)) for weight, term in self._terms[node])
        return with_arguments(node, list(map(self._value, node.args)))

    def _value(self, node: Node) -> Node:
        if node not in self._new:
            self._new[node] = (
                element(*self._places[node]) if node in self._places else self._alone(node)
            )
        return self._new[node]

    def _stacked(self, scalars: Sequence[Node]) -> Node:
        """The vector of these scalars, or the scalar if they are all one."""
        if all(x is scalars[0] for x in scalars):
            return self._value(scalars[0])
        if all(x.op == "constant" for x in scalars):
            return constants(np.array([x.detail for x in scalars]))
        located = list(map(self._located, scalars))
        lengths: dict[Node, int] = {}
        for source, index in located:
            lengths[source] = max(lengths.get(source, source.size), index + 1)
        firsts = dict(zip(lengths, np.cumsum([0, *lengths.values()]).tolist(), strict=False))
        sources = (x if x.size == n else stretch(x.op, x.start, n) for x, n in lengths.items())
        return take(concat(sources), Table([firsts[source] + index for source, index in located]))

    def _located(self, scalar: Node) -> tuple[Node, int]:
        """A vector that holds it, or the start of the array that does, and its index there."""
        if scalar in self._places:
            return self._places[scalar]
        node = self._value(scalar)
        if node.op == "take":
            return node.args[0], int(node.table[0])
        if node.op == "data":
            return stretch("data", 0), node.start
        if node.op == "input":
            first = self._edges[bisect_right(self._edges, node.start) - 1]
            return stretch("input", first), node.start - first
        return node, 0


def _weighted(terms: Iterable[tuple[float, Node]]) -> Node:
    total = ZERO
    for weight, term in terms:
        total = total - term if weight == -1 else total + weight * term
    return total


def _is_scalar_operation(node: Node) -> bool:
    return node.size == 1 and node.op not in STRUCTURAL
