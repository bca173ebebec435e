"""Finding a jump of a field along a step, from the field's values alone.

Times are (rows, 1), states and rates (rows, n), and masks (rows,).
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

Rate = Callable[[Tensor, Tensor], Tensor]

_PERSISTING = 0.45  # a kink's excess shrinks with the interval, and a jump's at worst to a half
_DISTANCES = np.geomspace(1 / 8, 1, 6).tolist()  # from a surface, in units of √epsilon


class Point(NamedTuple):
    t: Tensor
    y: Tensor
    rate: Tensor


class Jump(NamedTuple):
    """In the given rows the field changes by `size` within rounding of (t, y)."""

    rows: Tensor
    t: Tensor
    y: Tensor
    size: Tensor


class Arc(NamedTuple):
    """The chord of a step, or if `curved` the cubic that also has the slopes at its ends."""

    start: Point
    end: Point
    curved: bool = False

    def at(self, s: Tensor) -> tuple[Tensor, Tensor]:
        start, end, share = self.start, self.end, s.to(self.start.y.dtype)
        y = torch.lerp(start.y, end.y, share)
        if self.curved:
            h, chord = (end.t - start.t).to(y.dtype), end.y - start.y
            bulge = torch.lerp(h * start.rate - chord, chord - h * end.rate, share)
            y = y + share * (1 - share) * bulge
        return torch.lerp(start.t, end.t, s), y


def find_jump(rate: Rate, arc: Arc, rows: Tensor, least: Tensor, epsilon: float) -> Jump | None:
    """Go on into the third in which the change stands out from the other two, while it does.

    `least` is the smallest jump that counts, for each component.
    """
    if not rows.any():
        return None
    low, width, most = torch.zeros_like(arc.start.t), 1.0, None
    first, last, every = arc.start.rate, arc.end.rate, torch.arange(len(rows), device=rows.device)
    while width > epsilon:
        width /= 3
        rates = torch.stack([first, *(rate(*arc.at(low + k * width)) for k in (1, 2)), last])
        changes = rates.diff(dim=0)
        a, b, c = changes
        trend = a.clamp(torch.minimum(b, c), torch.maximum(b, c))  # the median
        # The median is no trend if two thirds share a jump, as they can where sign(0) is 0.
        trend = trend * (4 * changes.abs().amin(0) >= trend.abs())
        excess, third = ((changes - trend).abs() / least).nan_to_num(0, 0).amax(-1).max(0)
        rows = rows & (excess > (1 if most is None else _PERSISTING * most))
        if not rows.any():
            return None
        most = excess if most is None else torch.maximum(most, excess)
        low = low + width * third[:, None].double()
        first, last = rates[third, every], rates[third + 1, every]
    return Jump(rows, *arc.at(low), last - first)


def moves(jump: Jump, shifted: Callable[[float], Tensor], least: Tensor, epsilon: float) -> Tensor:
    """The rows in which a small shift, at a fixed time, takes the field from side to side.

    Each side must stay level as the shift grows, unlike a slope or the stairs of rounding.
    """
    sides = (
        torch.stack([shifted(x * epsilon**0.5), shifted(-x * epsilon**0.5)]) for x in _DISTANCES
    )
    nearest = next(sides)
    gap, size = (nearest[0] - nearest[1]).abs(), jump.size.abs()
    level = jump.rows[:, None] & (gap > least) & (4 * size > gap) & (4 * gap > size)
    while level.any() and (farther := next(sides, None)) is not None:
        level = level & (4 * (farther - nearest).abs().amax(0) < gap)
    return level.any(-1)


def unevenly(sizes: Iterable[Tensor]) -> list[Tensor]:
    """Each size times a factor of its own from 1 to 2, so that no surface lies along them all."""
    scaled, count = [], 1
    for size in sizes:
        factors = 1 + np.arange(count, count + size.numel()) * math.e % 1
        scaled.append(size * size.new_tensor(factors).reshape(size.shape))
        count += size.numel()
    return scaled
