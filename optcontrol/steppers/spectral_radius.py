"""How stiff a problem is, from the factors that an implicit step already has."""

from __future__ import annotations

from collections.abc import Callable

from optcontrol.backends.operations import Mask, Scalar, Vector
from optcontrol.steppers.newton import ImplicitField

_ITERATIONS = 6.0
_Power = tuple[Scalar, Vector, Scalar, Scalar]
"""The iterations so far, the normalised vector, and its growth in each of the last two."""


def scaled_spectral_radius(
    f: ImplicitField, solve: Callable[[Vector], Vector], rough: Vector, scale: Vector
) -> Scalar:
    """h |λ| for the fastest mode where that is small, and near 1 where it is not.

    It is a power iteration on I − (M − hJ)⁻¹M, given that `solve`, and needs no call of the field.
    `rough` should have some of every mode, as a predictor's error does.
    """
    ops = f.ops

    def iterate(carry: _Power, _: Mask) -> _Power:
        count, vector, _last, growth = carry
        vector = vector - solve(f.times_mass(vector))
        length = ops.largest(vector / scale)
        return count + 1, vector / ops.like_state(length + ops.tiny), growth, length

    start: _Power = (
        0.0,
        scale + rough / ops.like_state(ops.largest(rough / scale) + ops.tiny),
        0.0,
        0.0,
    )
    *_, last, growth = ops.while_loop(lambda x: x[0] < _ITERATIONS, iterate, start)
    return ops.sqrt(last * growth)  # for a complex pair the two swing oppositely
