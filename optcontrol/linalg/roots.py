"""Roots of equations, differentiated by the implicit function theorem."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from optcontrol.backends.eager import EagerOperations
from optcontrol.backends.operations import Operations, Vector

if TYPE_CHECKING:
    from torch import Tensor


def differentiable_root(
    ops: Operations,
    find: Callable[[], Sequence[Vector]],
    residual: Callable[[Sequence[Vector]], Sequence[Vector]],
) -> Sequence[Vector]:
    """Return `find()`, differentiable as a zero of `residual` and not through the search."""
    if not ops.recording or not isinstance(ops, EagerOperations):
        return find()
    from optcontrol.linalg.implicit_function import through_solution

    with ops.xp.no_grad():
        found = find()

    def stacked(x: Tensor) -> Tensor:
        return ops.stack(residual(ops.unstack(x, len(found))))

    return ops.unstack(through_solution(ops, stacked, ops.stack(found).detach()), len(found))
