"""A few statistics of a frame and its motion, which tell one scene or camera from another."""

import math

import torch
from torch import Tensor

from optical_flow.fusion.kernels import fused
from optical_flow.imaging import filters, warping
from optical_flow.learner.estimator.pyramid import Level

STATISTICS = 7
UNKNOWN = 10.0
"""The `variety` of a flow that has not been seen, which is more than any."""

_FAINT, _GREY = 1e-6, 1e-4  # powers of detail and of colour below which all are alike
# Distances between appearances. A scene under steady light mostly stays within the first, and
# two unrelated photographs seldom come within the second.
_ALIKE, _UNLIKE = 0.35, 0.75
_UNIFORM = 0.05  # pixels: flows that vary less are alike
_MORE_VARIED, _FAR_MORE_VARIED = math.log(2), math.log(4)


def variety(flow: Tensor) -> Tensor:
    """The logarithm of how far a flow is from its median, on average."""
    apart = flow[..., ::4, ::4] - warping.median(flow)[..., None, None]
    return (apart.abs().sum(dim=1).mean() + _UNIFORM).log()


def appearance(finest: Level, coarser: Level, variety: Tensor) -> Tensor:
    """Logarithms of the first frame's detail at two scales and of its colour, and `variety`."""
    height, width = finest.color.shape[-2:]
    detail = coarser.first[:, :1, :height, :width]
    means = _powers(finest.color, finest.first, detail).mean(dim=(0, 2, 3))
    return torch.cat([means[:3] / 2, means[3:].log() / 2, variety[None]])


def likeness(seen: Tensor, familiar: Tensor) -> Tensor:
    """From 1 for an appearance like the familiar one to 0 for an unlike one.

    Uniform motion teaches only to smooth, which spoils varied motion. So only more variety counts.
    """
    change = seen - familiar
    looks = (_UNLIKE - change[:-1].norm()) / (_UNLIKE - _ALIKE)
    moves = (_FAR_MORE_VARIED - change[-1]) / (_FAR_MORE_VARIED - _MORE_VARIED)
    return torch.minimum(looks, moves).clamp(0, 1)


@fused
def _powers(color: Tensor, pixels: Tensor, coarser_detail: Tensor) -> Tensor:
    """In each cell: the logs of the detail in luma and in chroma, and the detail and the colour."""
    fine = filters.cell_mean(pixels[:, :1].square()) + _FAINT
    coarse = coarser_detail.square() + _FAINT
    chroma = (pixels[:, 2:] - filters.double(color[:, 1:])).square().sum(dim=1, keepdim=True)
    details = torch.cat([fine, coarse, filters.cell_mean(chroma) + _FAINT], dim=1)
    colour = color[:, 1:].square().sum(dim=1, keepdim=True) * 0.5 + _GREY
    return torch.cat([details.log(), fine, coarse, colour], dim=1)
