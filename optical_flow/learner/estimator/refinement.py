"""One Gauss–Newton step on a variational flow whose weights a network chooses."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from optical_flow.imaging import filters
from optical_flow.learner.estimator.network import Network
from optical_flow.learner.estimator.pyramid import Level
from optical_flow.learner.estimator.selection import occlusion_cue
from optical_flow.learner.estimator.smoothing import relax

_TERMS = 3  # detail, luma and chroma
_FEATURES = 6 * _TERMS + 21
_NOISE = 2e-5  # the least variance of a pixel's error
_NONLINEARITY = 0.05  # the variance, in pixels², that linearising adds to it
_SPRING, _JUMP = 4.0, 0.3  # an untrained spring, and the step in flow at which it halves
_ANCHOR = 0.02  # holds the flow where nothing else does
_STEEPEST = 0.4  # pixels a cell: steeper changes of flow are edges, and not slopes
_LOG_RANGE = 7.0


@dataclass(frozen=True)
class Refinement:
    """A refined flow, and the network's other outputs."""

    flow: Tensor
    occlusion_cue: Tensor
    """(N, 1, h, w): how much better another cell matches the place where this one lands."""
    extras: list[Tensor]


class Refiner(nn.Module):
    """Lowers Σ a (I_t + ∇I·δ)² + Σ k ‖Δ(v + δ) − s‖² + Σ r ‖δ‖² over the change δ of a flow v.

    The first sum is over the pixels, with a weight a for each cell's detail, luma and chroma. The
    second is over neighbouring cells, and s is a share of the flow's local slope. The network sets
    a, k, r and that share, and has `extras` more outputs for other uses.
    """

    def __init__(self, width: int, dilations: Sequence[int], extras: Sequence[int]) -> None:
        super().__init__()
        self.network = Network(_FEATURES, width, dilations, [_TERMS + 3, 1, *extras])

    def forward(self, level: Level, flow: Tensor, memory: Tensor) -> Refinement:
        """`memory` is the selector's hidden layer."""
        moments, errors, inside = _moments(level, flow)
        xx, yy, xy, x, y, square = moments.unbind(dim=2)
        trace = xx + yy
        variance = torch.add(square, trace, alpha=_NONLINEARITY).add_(_NOISE)
        steps = _steps(flow)
        jumps = steps.square().unflatten(1, (2, 2)).sum(dim=2)
        slope = filters.box(steps.clamp(-_STEEPEST, _STEEPEST), 2)
        cost = filters.box(square.sum(dim=1, keepdim=True), 1).add_(_NOISE).log_().mul_(0.5).add_(4)
        cue = occlusion_cue(flow, cost)
        scale = trace + square + _NOISE
        luma = level.first[:, 1] - level.color[:, :1]
        features = [
            (trace + _NOISE).log_().mul_(0.4).add_(3),
            (square + _NOISE).log_().mul_(0.4).add_(3),
            *(3 * part / scale for part in (x, y, xy, xx - yy)),
            filters.squash(30 * errors),
            filters.squash(30 * luma),
            filters.squash(3 * (steps - slope)),
            (jumps + 1e-3).log_().mul_(0.4).add_(1),
            _steps(level.color).abs_().unflatten(1, (2, 3)).sum(dim=2).add_(0.005).log_().add_(3),
            3 * slope.abs().sum(dim=1, keepdim=True),
            filters.squash(50 * filters.box(errors.mean(dim=1, keepdim=True), 2)),
            cost,
            cue,
            inside,
        ]
        _, logs, share, *extras = self.network(features, memory)
        gains = (2 * logs).clamp(-_LOG_RANGE, _LOG_RANGE).exp()
        trust, springs, anchor = gains.split([_TERMS, 2, 1], dim=1)

        trust = trust * (inside / variance)
        data = (trust[:, :, None] * moments[:, :, :5]).sum(dim=1)
        diagonal, coupling, mismatch = data.split([2, 1, 2], dim=1)
        springs = springs * (_SPRING / jumps.div_(_JUMP**2).add_(1))
        across, down = springs[:, :1, :, :-1], springs[:, 1:, :-1]
        stretch = steps - share.sigmoid() * slope
        pull = (
            functional.pad(across * stretch[:, :2, :, :-1], (1, 1)).diff(dim=3)
            + functional.pad(down * stretch[:, 2:, :-1], (0, 0, 1, 1)).diff(dim=2)
            - mismatch
        )
        stiffness = torch.cat([diagonal + _ANCHOR * anchor, coupling], dim=1)
        return Refinement(flow + relax(stiffness, pull, across, down), cue, extras)


def _moments(level: Level, flow: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """(N, _TERMS, 6, h, w): each cell's means of I_x², I_y², I_x I_y, I_x I_t, I_y I_t and I_t².

    Also the error in luma at each corner, and whether the cell stays in the frame.
    """
    warped, inside = level.warp(flow[:, None])
    change = warped[:, :, 0].sub_(level.first)
    between = filters.from_corners(torch.add(level.first, change, alpha=0.5))
    x, y = map(filters.by_corner, filters.slopes(between))
    pairs = ((x, x), (y, y), (x, y), (x, change), (y, change), (change, change))
    moments = torch.stack([(a * b).sum(dim=2) for a, b in pairs], dim=2).mul_(0.25)
    moments[:, 2] += moments[:, 3]  # the two chromas share a weight
    return moments[:, :_TERMS], change[:, 1], inside


def _steps(x: Tensor) -> Tensor:
    """The differences to the right and then downward, which are zero at the far edges."""
    right, below = filters.shifted(x, ((1, 0), (0, 1)), 1)
    return torch.cat([right - x, below - x], dim=1)
