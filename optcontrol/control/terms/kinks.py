"""The kinks that a slack variable can stand for, if it is held above each of their branches."""

from __future__ import annotations

from optcontrol.graph.nodes import Node

SENSES = {"abs": 1, "maximum": 1, "minimum": -1}
"""By operation, the sign of the weight with which it is convex."""


def branches(term: Node, weight: float) -> list[Node]:
    """What the term, times the weight, is the greatest of."""
    if term.op == "neg" or (term.op == "mul" and term.args[0].value):
        return branches(term.args[-1], weight * (term.args[0].value or -1))
    if weight * SENSES.get(term.op, 0) <= 0:
        return [weight * term]
    parts = (term.args[0], -term.args[0]) if term.op == "abs" else term.args
    return [branch for part in parts for branch in branches(part, weight)]
