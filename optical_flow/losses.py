"""The unsupervised loss: a flow should explain the next frame, and be smooth between edges."""

import torch
from torch import Tensor

from optical_flow import imaging
from optical_flow.model import Flows
from optical_flow.pyramid import Level, Pyramid

_NOISE, _OUTLIER = 0.003, 0.02  # in brightness
_EDGE = 40.0  # how fast a step in brightness frees the flow to jump
_JUMP = 0.1  # pixels
_COARSER = 0.5  # the weight of each level relative to the next finer one


def photometric_loss(flow: Tensor, level: Level) -> Tensor:
    """mean[s log(1 + √(e² + ε²)/s)] of the warp error e, counting pixels that stay in frame."""
    warped, inside = level.sampler.warp(level.second[:, :1], imaging.double(flow))
    error = ((warped - level.first[:, :1]).square() + _NOISE**2).sqrt()
    return _OUTLIER * (inside * torch.log1p(error / _OUTLIER)).mean()


def smoothness_loss(flow: Tensor, level: Level) -> Tensor:
    """Σ over both axes of mean[exp(−k |ΔI|) log(1 + ‖Δv‖²/δ²)], which tolerates large jumps."""
    total = flow.new_zeros(())
    for axis in (-2, -1):
        weight = level.guide.diff(dim=axis).abs_().mul_(-_EDGE).exp_()
        jump = flow.diff(dim=axis).square().sum(dim=1, keepdim=True)
        total = total + (weight * torch.log1p(jump / _JUMP**2)).sum()
    return total / level.guide.numel()


def pyramid_loss(flows: Flows, z: Pyramid, *, smoothness: float) -> Tensor:
    """The photometric loss plus `smoothness` times the smoothness loss, over all levels."""
    terms = [
        _COARSER**depth * (photometric_loss(*pair) + smoothness * smoothness_loss(*pair))
        for depth, pair in enumerate(zip(flows, z, strict=True))
    ]
    return torch.stack(terms).sum()
