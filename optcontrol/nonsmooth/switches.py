"""The switches of a graph, and the smooth graph in which each is frozen on one of its branches."""

from __future__ import annotations

from collections.abc import Collection, Container, Sequence
from typing import NamedTuple

from optcontrol.graph.bounds import is_linear
from optcontrol.graph.intervals import lesser
from optcontrol.graph.nodes import ONE, ZERO, Node, apply, constant, sign, stretch, where
from optcontrol.graph.table import OPERATIONS
from optcontrol.graph.traversal import Substitution, dependents, ordered, with_arguments
from optcontrol.systems.equations import TIME

MOST_KINKS = 64
"""More kinks than this in linear functions of the state, as in a ReLU network, are crossed too
often to land on, and the error control resolves them. All other switches are landed on."""

_FAR = 1e30
_MULTIPLYING = ("mul", "neg", "sqrt")


class Switch(NamedTuple):
    """A stretch of inputs, the `mode`, stands for a staircase function of the `argument`."""

    argument: Node
    mode: Node
    op: str | None = None
    """The staircase, or None for a side: 0, ½ or 1 for a negative, zero or positive argument."""
    others: tuple[Node, ...] = ()
    """The staircase's other arguments."""
    kink: bool = False
    """The field is surely continuous across it: a quotient or a sign makes a kink a jump."""

    def natural(self, x: Node) -> Node:
        """The mode that belongs to this value of the argument."""
        return apply(self.op, x, *self.others) if self.op else 0.5 * sign(x) + 0.5

    @property
    def margin(self) -> Node:
        """How far the argument is inside the range of its mode."""
        x, mode = self.argument, self.mode
        if self.op and (cell := OPERATIONS[self.op].cell):
            low, high = cell(mode, *self.others)
            inside = lesser(x - low, high - x)
        else:
            inside = where(apply("eq", mode, constant(0.5)), -abs(x), (2 * mode - 1) * x)
        undefined, was_undefined = apply("ne", x, x), apply("ne", mode, mode)
        beyond = where(undefined ^ was_undefined, -1, 1)
        return where(undefined | was_undefined, beyond, lesser(inside, _FAR))


class Frozen(NamedTuple):
    outputs: list[Node]
    switches: list[Switch]
    """Inner ones first. Their arguments are frozen too, and their modes lie end to end."""


def freeze(
    outputs: Sequence[Node], states: Collection[int], first_mode: int, unknown: Container[int] = ()
) -> Frozen:
    """Freeze each operation that switches as the time or the inputs in `states` change.

    Its branch then goes on smoothly past the switch, until its mode is changed. What depends on
    an `unknown` input is left as it is.
    """
    order = _without_faults(outputs)
    varying = dependents(outputs, {TIME, *states})
    divisors = {x for node in order if node.op == "div" for x in factors(node.args[1])} & varying
    compared = set(ordered(x for x in order if x in varying and is_switch(x) and not _is_kink(x)))
    kinks = _plain_kinks(order, varying) & dependents(outputs, states) - compared
    kinks -= {x for x in kinks if not divisors.isdisjoint([x, *x.args])}  # as in x / |x|
    left = dependents(outputs, unknown)
    if sum(x.size for x in kinks) > MOST_KINKS:
        left |= kinks
    freezer = _Freezer({TIME, *states}, first_mode)
    new: dict[Node, Node] = {}
    in_faults = Substitution()
    for node in order:
        used = _computed_from(node)
        faults = map(in_faults, node.args[len(used) :])
        plain = with_arguments(node, [*map(new.__getitem__, used), *faults])
        new[node] = (
            plain if node in left else freezer.frozen(plain, not (divisors or node in compared))
        )
        if node.op == "div" and any(map(is_switch, factors(node.args[1]))):
            # The steps seek out the 0/0 of x / |x|, at which Python would raise only by chance.
            in_faults[node] = where(apply("eq", node.args[0], ZERO), ZERO, node)
    return Frozen([new[x] for x in outputs], list(freezer.switches.values()))


def natural_modes(switches: list[Switch]) -> Substitution:
    """Puts the branch that each switch itself takes in place of its mode."""
    natural = Substitution()
    for switch in switches:
        natural[switch.mode] = switch.natural(natural(switch.argument))
    return natural


def factors(product: Node) -> dict[Node, float]:
    """Its factors, through signs and square roots, each with its exponent."""
    found = {product: 1.0}
    for node in reversed(ordered([product], lambda x: x.op not in _MULTIPLYING)):
        if node.op in _MULTIPLYING:
            exponent = found.pop(node) / (2 if node.op == "sqrt" else 1)
            for x in node.args:
                found[x] = found.get(x, 0.0) + exponent
    return found


def is_switch(node: Node) -> bool:
    operation = OPERATIONS.get(node.op)
    if len(node.args) == 2 and node.args[0] is node.args[1]:  # x ≠ x asks whether x is NaN
        return False
    return node.op == "fmod" or bool(operation and (operation.cell or operation.branch))


def _is_kink(node: Node) -> bool:
    return node.op in OPERATIONS and OPERATIONS[node.op].kink


def _plain_kinks(order: Sequence[Node], varying: Container[Node]) -> set[Node]:
    """Those of a linear function, or of a matrix times such kinks: neither has a narrow dip."""
    bent: dict[Node, bool] = {}
    kinks = set()
    for node in order:
        moving = [x for x in node.args if x in varying]
        if node in varying and all(x in bent for x in moving):
            if is_linear(node, moving):
                bent[node] = node.op != "sum" and any(map(bent.get, moving))
            elif _is_kink(node) and not any(map(bent.get, moving)):
                bent[node] = True
                kinks.add(node)
    return kinks


def _computed_from(node: Node) -> tuple[Node, ...]:
    """Its arguments, without one that only tells where Python would raise."""
    return node.args[:1] if node.op == "checked" else node.args


def _without_faults(outputs: Sequence[Node]) -> list[Node]:
    order, needed = ordered(outputs), set(outputs)
    for node in reversed(order):
        if node in needed:
            needed.update(_computed_from(node))
    return [node for node in order if node in needed]


class _Freezer:
    def __init__(self, moving: Container[int], first_mode: int) -> None:
        self.switches: dict[tuple[str | Node | None, ...], Switch] = {}
        self._inputs, self._next = moving, first_mode
        self._moving: dict[Node, bool] = {}

    def _moves(self, node: Node) -> bool:
        known = self._moving
        for x in ordered([node], known.__contains__):
            if x not in known:
                is_input = x.op == "input"
                known[x] = x.start in self._inputs if is_input else any(map(known.get, x.args))
        return known[node]

    def _mode(self, op: str | None, x: Node, *others: Node, kink: bool = False) -> Node:
        key = op, x, *others
        if (switch := self.switches.get(key)) is None:
            switch = Switch(x, stretch("input", self._next, x.size), op, others, kink)
            self._next += x.size
        self.switches[key] = switch._replace(kink=kink and switch.kink)
        return switch.mode

    def frozen(self, node: Node, may_be_kink: bool) -> Node:
        """The arguments are frozen already."""
        if not ((is_switch(node) or node.op == "div") and self._moves(node)):
            return node
        operation, args = OPERATIONS[node.op], node.args
        if operation.cell:
            return self._mode(node.op, *args)
        if node.op == "fmod":
            return args[0] - args[1] * self._mode("trunc", args[0] / args[1])
        if node.op == "div":
            return self._cancelled(*args)
        if not (operation.branch and self._moves(surface := operation.surface(*args))):
            return node
        kink = operation.kink and may_be_kink
        mirror = surface.args[1] - surface.args[0] if surface.op == "sub" else -surface
        if (None, mirror) in self.switches:
            return operation.branch(1 - self._mode(None, mirror, kink=kink), *args)
        return operation.branch(self._mode(None, surface, kink=kink), *args)

    def _cancelled(self, above: Node, below: Node) -> Node:
        """So that x / |x| is ±1 on the surface too."""
        for x in factors(below):
            if (
                (None, x) in self.switches
                and (a := _divided(above, x))
                and (b := _divided(below, x))
            ):
                above, below = a, b
        return above / below


def _divided(product: Node, factor: Node) -> Node | None:
    if product is factor:
        return ONE
    for k, x in enumerate(product.args if product.op in ("mul", "neg") else ()):
        if rest := _divided(x, factor):
            return apply(product.op, *product.args[:k], rest, *product.args[k + 1 :])
    return None
