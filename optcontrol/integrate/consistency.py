"""States that satisfy the algebraic equations of M y′ = f(t, y)."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from optcontrol.backends.operations import UNIT_BLOCK, Mask, Scalar, Vector
from optcontrol.steppers.field import Context, Field
from optcontrol.steppers.tableau import ONE_STAGE
from optcontrol.systems.dynamics import Dynamics

_SEARCHES = 14.0
_Search = tuple[Scalar, Scalar, Vector, Mask]
"""The searches so far, how far from y the next one begins, the state, and whether it is found."""


class Consistency:
    """Solves M (Y − y) = Q f(t, Y), whose two sides lie in complementary spaces and so both vanish.

    That is a step of backward Euler, of length 1, on the algebraic equations alone. If Newton's
    iteration fails from y, it begins again farther and farther away, on either side.
    """

    def __init__(self, dynamics: Dynamics, context: Context) -> None:
        assert dynamics.mass_matrix is not None
        self._projector = dynamics.mass_matrix.projector
        self._constraints, self._context = dynamics.constraints(), context
        places = np.flatnonzero(dynamics.mass_matrix.free)
        self._uneven = places, places, 0.5 + (places + 1) * np.pi % 0.5

    def __call__(self, rows: Mask, t: Scalar, y: Vector) -> tuple[Vector, Mask]:
        """The consistent state, or else y, and where it was found."""
        f = Field(self._constraints, replace(self._context, adaptive=False))
        ops = f.ops

        def search(last: _Search, active: Mask) -> _Search:
            count, distance, _, _ = last
            guess = ops.like_state(distance) * ops.sparse_product(self._uneven, 1 + abs(y))
            jacobian = f.linearize(t, y + guess)
            (change,) = f.implicit_stages([t], y, 1.0, ONE_STAGE, jacobian, [guess])
            found = ops.finite(change)
            farther = ops.where(count > 0, -3 * distance, 0.1)
            return ops.select(
                active, (count + 1, farther, ops.where(found, y + change, y), found), last
            )

        def lost(last: _Search) -> Mask:
            return rows & ops.invert(last[3]) & (last[0] < _SEARCHES)

        start: _Search = 0.0, 0.0, y, False
        return ops.while_loop(lost, search, start)[2:]

    def is_isolated(self, t: Scalar, y: Vector) -> Mask:
        """Whether M − hQJ is regular, and not just by rounding, so that the equations determine y.

        On the range of Q its inverse goes as 1/h. That of a singular one depends on the rounding.
        """
        f = Field(self._constraints, self._context)
        ops, jacobian = f.ops, f.linearize(t, y)
        load = ops.sparse_product(self._projector, ops.sqrt(ops.ramp(y) + ops.zeros_like(y)))
        with ops.unrecorded():
            a, b, c = (jacobian.coupled(h, UNIT_BLOCK)([h * load])[0] for h in (1.0, 0.73, 1.19))
        return ops.largest(abs(a - b) + abs(a - c)) < 0.01 * ops.largest(a)
