"""Walking a graph without recursion: its order, substitution, and its flat form."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from itertools import count
from typing import TypeAlias

from optcontrol._core.garbage import collector_paused
from optcontrol.graph.nodes import Detail, Node, Table, rebuilt, stretch

Listing: TypeAlias = tuple[list[tuple[str, list[int], int, Detail]], list[int]]


def ordered(outputs: Iterable[Node], is_leaf: Callable[[Node], bool] | None = None) -> list[Node]:
    """Every node that the outputs need, each once and after its arguments."""
    order: list[Node] = []
    seen: set[Node] = set()
    path: list[Node] = []
    pending = [iter(outputs)]
    while pending:
        for node in pending[-1]:
            if node not in seen:
                seen.add(node)
                if node.args and not (is_leaf and is_leaf(node)):
                    path.append(node)
                    pending.append(iter(node.args))
                    break
                order.append(node)
        else:
            pending.pop()
            if path:
                order.append(path.pop())
    return order


def use_counts(order: Iterable[Node], outputs: Iterable[Node]) -> Counter[Node]:
    """How often each node is an argument or an output."""
    return Counter([*(x for node in order for x in node.args), *outputs])


def allocate_registers(outputs: Sequence[Node]) -> dict[Node, int]:
    """A register for each node, in order: first the constants, and then the other leaves.

    A result takes over the register of one that is no longer needed, but not of its own arguments.
    """
    order = ordered(outputs)
    leaves = sorted((x for x in order if not x.args), key=lambda x: x.op != "constant")
    last_use = {x: node for node in order for x in node.args if x.args}
    for node in outputs:
        last_use.pop(node, None)
    place, fresh, spare = {x: k for k, x in enumerate(leaves)}, count(len(leaves)), list[int]()
    for node in order:
        if node.args:
            place[node] = spare.pop() if spare else next(fresh)
            spare += {place[x] for x in node.args if last_use.get(x) is node}
    return place


def with_arguments(node: Node, args: Sequence[Node]) -> Node:
    """The same operation on other arguments of the same sizes."""
    return node if tuple(args) == node.args else rebuilt(node.op, args, node.size, node.detail)


class Substitution(dict[Node, Node]):
    """Replacements. Calling it applies them to a node, and remembers what that made."""

    def __call__(self, output: Node) -> Node:
        for node in ordered([output], self.__contains__):
            if node not in self:
                self[node] = with_arguments(node, [self[x] for x in node.args])
        return self[output]


def substituted(outputs: Sequence[Node], replacements: Mapping[Node, Node]) -> list[Node]:
    return list(map(Substitution(replacements), outputs))


def renumbered(outputs: Sequence[Node], index: Callable[[int], int]) -> list[Node]:
    """With each stretch of inputs moved to the place that `index` gives for its start."""
    old = (node for node in ordered(outputs) if node.op == "input")
    return substituted(outputs, {x: stretch("input", index(x.start), x.size) for x in old})


def dependents(outputs: Iterable[Node], inputs: Container[int]) -> set[Node]:
    """The nodes that depend on any of the inputs with these indices."""
    found: set[Node] = set()
    for node in ordered(outputs):
        own = range(node.start, node.start + node.size) if node.op == "input" else None
        if any(k in inputs for k in own) if own else not found.isdisjoint(node.args):
            found.add(node)
    return found


def inputs_read(outputs: Iterable[Node]) -> set[int]:
    """The indices of the inputs that the outputs depend on."""
    stretches = (node for node in ordered(outputs) if node.op == "input")
    return {index for node in stretches for index in range(node.start, node.start + node.size)}


def listed(outputs: Sequence[Node]) -> Listing:
    """The graph as a list in which nodes refer to earlier ones by position, for pickling."""
    place = {node: k for k, node in enumerate(ordered(outputs))}
    rows = [(x.op, [place[a] for a in x.args], x.size, x.detail) for x in place]
    return rows, [place[node] for node in outputs]


def from_listing(listing: Listing) -> list[Node]:
    rows, outputs = listing
    nodes: list[Node] = []
    for op, args, size, detail in rows:
        nodes.append(rebuilt(op, [nodes[k] for k in args], size, detail))
    return [nodes[k] for k in outputs]


@collector_paused()
def digest(outputs: Sequence[Node]) -> str:
    """A name for the graph that is the same in every process."""
    rows, places = listed(outputs)
    total = hashlib.sha256(repr(places).encode())
    for *parts, detail in rows:
        is_table = isinstance(detail, Table)
        total.update(repr((parts, None if is_table else detail)).encode())
        if isinstance(detail, Table):
            total.update(detail.values.data)
    return total.hexdigest()
