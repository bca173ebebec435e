"""Splitting a formula into the terms that are a state times a constant, and the rest."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import NamedTuple

from optcontrol.graph.nodes import ZERO, Node, apply
from optcontrol.graph.traversal import ordered


class _Terms(NamedTuple):
    constant: Node = ZERO
    linear: Node = ZERO
    rest: Node = ZERO

    @property
    def is_constant(self) -> bool:
        return self.linear is ZERO and self.rest is ZERO

    @property
    def is_linear(self) -> bool:
        return self.constant is ZERO and self.rest is ZERO


def split_linear(
    outputs: Sequence[Node], states: Container[int], constants: Container[int]
) -> tuple[list[Node], list[Node]]:
    """Each scalar output's linear terms, and its others. The arguments are indices of inputs.

    A product is multiplied out only where one factor is constant, or linear in the states.
    """
    terms: dict[Node, _Terms] = {}
    for node in ordered(outputs):
        parts = [terms[x] for x in node.args]
        if node.op == "input" and node.start not in constants:
            terms[node] = _Terms(linear=node) if node.start in states else _Terms(rest=node)
        elif all(part.is_constant for part in parts):
            terms[node] = _Terms(constant=node)
        else:
            terms[node] = _combined(node, parts)
    split = [(node, terms[node]) for node in outputs]
    rest = [node if x.linear is ZERO else x.constant + x.rest for node, x in split]
    return [x.linear for _, x in split], rest


def _combined(node: Node, parts: list[_Terms]) -> _Terms:
    if node.op in ("add", "sub", "neg"):
        return _Terms(*(apply(node.op, *same) for same in zip(*parts, strict=True)))
    if node.op == "div" and parts[1].is_constant:
        return _Terms(*(x / parts[1].constant for x in parts[0]))
    if node.op == "mul":
        for one, other in (parts, parts[::-1]):
            if one.is_constant:
                return _Terms(*(one.constant * x for x in other))
            if one.is_linear:
                rest = one.linear * (other.linear + other.rest)
                return _Terms(linear=one.linear * other.constant, rest=rest)
    return _Terms(rest=node)
