"""The flows that the network chooses among at one level, and the evidence for each."""

from dataclasses import dataclass

import torch
from torch import Tensor

from optical_flow import imaging
from optical_flow.pyramid import Level

CANDIDATES = 3 + len(imaging.AXES)
FEATURES = 3 * CANDIDATES + 5

_NARROW, _WIDE = 1, 2  # Lucas–Kanade window radii in cells: 6 and 10 pixels across
_NEIGHBOUR = 4  # cells to a neighbour whose solution is a candidate
_RIDGE = 2e-6
_OUTLIER = 0.06  # the brightness error at which a pixel starts to lose weight
_MAX_CORRECTION = 2.0  # pixels
_ERROR_FLOOR = 0.002


@dataclass(frozen=True)
class Candidates:
    """K flows on a level's cells."""

    flows: Tensor
    """(K, 2, h, w)."""
    cost: Tensor
    """(1, K, h, w): the log of each flow's local warp error, less the mean over the flows."""
    features: Tensor
    """(1, FEATURES, h, w), each of order one."""


@torch.no_grad()
def propose(level: Level, guess: Tensor, previous: Tensor) -> Candidates:
    """Two corrections of `guess`, the wider one's values at four neighbours, and `previous`."""
    moments, inside = _moments(level, guess)
    narrow, narrow_confidence = _lucas_kanade(moments, guess, _NARROW)
    wide, wide_confidence = _lucas_kanade(moments, guess, _WIDE)
    flows = torch.cat([narrow, wide, previous, *imaging.shifted(wide, imaging.AXES, _NEIGHBOUR)])

    errors = level.sampler.cell_errors(level.first[:, :1], level.second[:, :1], flows)
    cost = imaging.box(errors, 1).add_(_ERROR_FLOOR).log_()
    cell_cost = errors.add_(_ERROR_FLOOR).log_()
    mean_cost = cost.mean(dim=1, keepdim=True)
    cost -= mean_cost
    cell_cost -= cell_cost.mean(dim=1, keepdim=True)
    distance = (flows - wide).abs_().sum(dim=1)[None].add_(0.05).log_()
    edges = imaging.gradient(level.guide).abs_().sum(dim=1, keepdim=True)
    features = [
        2 * cell_cost,
        2 * cost,
        0.5 * distance,
        mean_cost + 4,
        0.3 * narrow_confidence + 3,
        0.3 * wide_confidence + 3,
        inside,
        10 * edges,
    ]
    return Candidates(flows, cost, torch.cat(features, dim=1))


def _moments(level: Level, guess: Tensor) -> tuple[Tensor, Tensor]:
    """Each cell's normal equations (xx, yy, xy, x, y), and its share of pixels still in frame.

    Each pixel is linearised about its own guess u₀: g·u = g·u₀ − I_t, with g the gradient. So a
    window's solution is one flow for the whole window, and keeps none of the guess's noise.
    """
    flow = imaging.double(guess)
    warped, inside = level.sampler.warp(level.second, flow)
    change = warped[:, :1] - level.first[:, :1]
    slope = warped[:, 1:].lerp_(level.first[:, 1:], 0.5)
    weighted = slope * (change / _OUTLIER).square_().add_(1).rsqrt_().mul_(inside)
    goal = flow.mul_(slope).sum(dim=1, keepdim=True).sub_(change)
    products = [weighted * slope, weighted[:, :1] * slope[:, 1:], weighted * goal]
    return torch.cat([imaging.cell_mean(p) for p in products], dim=1), imaging.cell_mean(inside)


def _lucas_kanade(moments: Tensor, guess: Tensor, radius: int) -> tuple[Tensor, Tensor]:
    """The least-squares flow in each window (Lucas and Kanade, 1981), and its log confidence.

    A ridge draws the flow to the window's mean guess wherever the texture leaves it open.
    """
    window = imaging.box(moments, radius)
    window[:, :2] += _RIDGE
    window[:, 3:].add_(imaging.box(guess, radius), alpha=_RIDGE)
    xx, yy, xy, x, y = window.split(1, dim=1)
    trace = xx + yy
    # The ridge bounds the determinant from below, but rounding along a straight edge does not.
    determinant = torch.maximum(xx * yy - xy * xy, trace * (_RIDGE / 2))
    flow = torch.cat([yy * x - xy * y, xx * y - xy * x], dim=1).div_(determinant)
    correction = flow.sub_(guess).clamp_(-_MAX_CORRECTION, _MAX_CORRECTION)
    return correction.add_(guess), determinant.div_(trace).log_()
