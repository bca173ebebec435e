"""The exact sparse derivatives that a nonlinear program needs."""

from __future__ import annotations

from collections.abc import Sequence

from optcontrol.graph.derivatives import Jacobian, jacobian
from optcontrol.graph.nodes import Node, inputs
from optcontrol.graph.reverse import pullback


def jacobian_and_hessian(
    outputs: Sequence[Node], variables: Sequence[int], count: int
) -> tuple[Jacobian, Jacobian]:
    """The Hessian is that of the outputs' weighted sum. The weights follow the `count` inputs."""
    (gradient,) = pullback(outputs, inputs(len(outputs), count), variables, varying=variables)
    return jacobian(outputs, variables), jacobian(gradient, variables)
