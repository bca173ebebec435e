"""Telling from a few values whether a field diverges at a time."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from optcontrol.backends.operations import Mask, Operations, Scalar, Vector

APPROACH = (81.0, 27.0, 9.0, 3.0, 1.0)
"""The distances from a pole at which the field is looked at, as multiples of `closest`."""


def closest(ops: Operations, t: Scalar, room: Scalar) -> Scalar:
    """Near enough to a pole that it outweighs all else, and far enough that rounding does not."""
    return ops.maximum(2.0**-22 * ops.minimum(room, ops.maximum(abs(t), 1.0)), 2.0**-42 * abs(t))


def diverges(rates: Sequence[Vector]) -> Mask:
    """Whether rates along the `APPROACH` grow as 1/δᵖ with p ≥ 1, which has no integral.

    Differences take out a smooth background. Rounding near 0/0 can grow too, but not by a steady
    factor.
    """
    rises = [near - far for far, near in pairwise(rates)]
    factors = [near / far for far, near in pairwise(rises)]
    growing = (factors[-1] > 2.95) & (abs(rises[-1]) > 0.01 * abs(rates[-1]))
    for factor in factors[:-1]:
        growing = growing & (abs(factor - factors[-1]) < 0.03 * factors[-1])
    return growing | (abs(rates[0]) == np.inf)
