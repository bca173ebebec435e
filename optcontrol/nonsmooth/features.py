"""Narrow features: how much of a node's variation along a path a few samples of it could miss.

A feature needs a steep operation whose argument sweeps a wide interval. The variation of such an
operation is carried to the outputs by the chain rule, with bounds on the slopes. So the slack of
interval arithmetic in the rest of a formula never counts.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from optcontrol.graph.bounds import Bounds
from optcontrol.graph.derivatives import along
from optcontrol.graph.intervals import Interval, is_steep_power, lesser, of_choice
from optcontrol.graph.nodes import (
    FALSE,
    STRUCTURAL,
    ZERO,
    Node,
    apply,
    as_node,
    broadcast,
    constant,
    where,
)
from optcontrol.graph.table import OPERATIONS
from optcontrol.graph.traversal import dependents, ordered, with_arguments
from optcontrol.nonsmooth.switches import factors
from optcontrol.systems.equations import TIME

_DIP, _SWEEP = 2.0, 8.0  # of a divisor: below both of its ends, and from its least to its greatest
_HIGH = 16  # the least exponent that makes a pulse of a smooth bump
_RADIANS = 3.0  # of a wave, which may then cross a level twice


def suspects(outputs: Sequence[Node], bounds: Bounds, ratio: float = 4.0) -> list[Node]:
    """Truth values, one of which holds if the outputs have a narrow feature. They cost little.

    A divisor may vary by this `ratio`.
    """
    found: dict[Node, None] = {}
    for node in ordered(outputs):
        if node.op == "div":
            parts = {x: n for x, n in factors(node.args[1]).items() if not bounds(x).is_point}
            for x in map(bounds, parts):
                found[x.farthest > ratio ** (1 / sum(parts.values())) * x.nearest] = None
        else:
            found[_is_steep(node, bounds)] = None
    for node in ordered(x for y in ordered(outputs) for x in _steep_arguments(y)):
        if node.op in OPERATIONS and OPERATIONS[node.op].wave:  # whose range stops growing
            found[bounds(node.args[-1]).width > _RADIANS] = None
    return [x for x in found if x is not FALSE]


def _as_power(node: Node) -> tuple[Node, int]:
    """Its base and its exponent, as far as it is made by squaring."""
    exponent = 1
    while node.op == "mul" and node.args[0] is node.args[1]:
        node, exponent = node.args[0], 2 * exponent
    return node, exponent


def _steep_arguments(node: Node) -> Sequence[Node]:
    if node.op in OPERATIONS and OPERATIONS[node.op].steep:
        return node.args
    base, exponent = _as_power(node)
    return [base, constant(exponent)] if exponent >= _HIGH else node.args[1:] * (node.op == "div")


def _is_stair(node: Node) -> bool:
    return node.op == "fmod" or (node.op in OPERATIONS and bool(OPERATIONS[node.op].cell))


def _is_steep(node: Node, bounds: Bounds) -> Node:
    args = [] if node.op == "div" else list(map(bounds, _steep_arguments(node)))
    if all(x.is_point for x in args):
        return FALSE
    return (OPERATIONS[node.op].steep or is_steep_power)(*args)


class Features(Bounds):
    """Bounds along a path from the first of some points to the last, and what hides within them.

    To find `zeros`, every turn and corner counts too, since a narrow dip may cross a level.
    """

    def __init__(
        self, points: Mapping[Node, Sequence[Node]], zeros: bool = False, path: bool = True
    ) -> None:
        super().__init__(points, path)
        self._chord = {x: self.fixed(values[-1] - values[0]) for x, values in points.items()}
        self._sums: set[Node] = set()
        self._zeros, self._states = zeros, {x.start for x in points} - {TIME}
        self._hidden: dict[Node, Node] = {}
        self._removable: dict[Node, Node] = {}

    def __call__(self, node: Node) -> Interval:
        if self._path and node not in self._known:
            steep = (
                x for y in ordered([node], self._known.__contains__) for x in _steep_arguments(y)
            )
            self._sums |= {x for y in steep for x in factors(y) if x.op in ("add", "sub")}
        return super().__call__(node)

    def ends(self, node: Node) -> tuple[Node, Node]:
        return self.at(node, 0), self.at(node, -1)

    def _is_monotonic(self, node: Node) -> Node:
        first, last = self.ends(node)
        return self(node).width <= 1.5 * abs(last - first)

    def _bounded(self, node: Node, args: list[Interval]) -> Interval:
        plain = super()._bounded(node, args)
        if any(x.is_point for x in args) or node in self._linear:
            return plain
        if node in self._sums:
            return self._without_slack(node, plain)
        return self._of_quotient(node, plain) if node.op == "div" else plain

    def _without_slack(self, node: Node, plain: Interval) -> Interval:
        """Terms that cancel have wide bounds. A sum that is monotonic lies between its samples."""
        if any((x.boolean or _is_stair(x)) and not self(x).is_point for x in ordered(node.args)):
            return plain
        self._known[node] = plain  # its slope may be written with it
        low, high = self(along([node], self._chord)[0])
        return of_choice(Interval(*[low * high > 0] * 2), self._sampled(node), plain)

    def _of_quotient(self, node: Node, plain: Interval) -> Interval:
        """One such as x / (1 − exp(−x)) is as mild as its ends show, even through 0/0."""
        above, below = (x in dependents([x], self._states) for x in node.args)
        if above and not below:  # one solution of x′ = x/t passes t = 0, but so do all the others
            return plain
        first, last = self.ends(node)
        mild = abs(last - first) <= lesser(abs(first), abs(last))
        mild &= self._is_monotonic(node.args[0]) & self._is_monotonic(node.args[1])
        self._removable[node] = mild
        return of_choice(Interval(mild, mild), Interval.around([first, last]), plain)

    def _is_narrow(self, node: Node) -> Node:
        """Whether the operation itself may have a narrow feature here."""
        if node.op == "div" and not (x := self(node.args[1])).is_point:
            least = lesser(*map(abs, self.ends(node.args[1])))
            steep = (_DIP * x.nearest < least) | (x.farthest > _SWEEP * x.nearest)
            return steep & ~self._removable.get(node, FALSE)
        return _is_steep(node, self) | (self._turns(node) if self._zeros else FALSE)

    def _turns(self, node: Node) -> Node:
        operation, args = OPERATIONS[node.op], node.args
        if operation.wave:
            return self(args[-1]).width > _RADIANS
        if node.op == "where":
            return self(args[0]).low ^ self(args[0]).high
        if node.op == "mul" and args[0] is args[1]:
            return self(args[0]).straddles_zero
        if _is_stair(node):
            stair = node if operation.cell else apply("trunc", args[0] / args[1])
            return self(stair).width > 0
        return self(operation.surface(*args)).straddles_zero if operation.branch else FALSE

    def hidden(self, output: Node) -> Node:
        """A bound on the part of its variation that comes of narrow features."""
        known, _ = self._hidden, self(output)
        for node in ordered([output], known.__contains__):
            if node not in known:
                still = node.boolean or not node.args or self(node).is_point
                known[node] = ZERO if still else self._hidden_in(node)
        return known[output]

    def _hidden_in(self, node: Node) -> Node:
        inner, width = [self._hidden[x] for x in node.args], self(node).width
        carried = ZERO
        if any(x is not ZERO for x in inner):
            if node.op in STRUCTURAL:
                return with_arguments(
                    node, list(map(broadcast, inner, (x.size for x in node.args)))
                )
            carried = sum(self._carried(node, inner), ZERO)
            carried = where((carried > width) | apply("ne", carried, carried), width, carried)
        if node.op in STRUCTURAL or (narrow := self._is_narrow(node)) is FALSE:
            return carried
        return where(narrow, width, carried)

    def _carried(self, node: Node, inner: list[Node]) -> Iterable[Node]:
        partials = OPERATIONS[node.op].partials
        if node.op == "where":
            mask = self(node.args[0])
            return where(mask.high, inner[1], 0), where(mask.low, 0, inner[2])
        if partials is None:
            return [self(node).width]
        slopes = zip(map(as_node, partials(node, *node.args)), inner, strict=True)
        return (where(x > 0, self(d).farthest * x, 0) for d, x in slopes if x is not ZERO)
