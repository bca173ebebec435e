"""Affine motion fitted to the matches, which stands in where nothing can be matched."""

import numpy as np
import torch
from torch import Tensor

from optical_flow.devices import constant
from optical_flow.fusion.kernels import fused
from optical_flow.imaging import warping

_VOTERS = 256
_RIDGE = 10  # so that a few matches give a translation
_TOLERANCES = (3.0, 2.0, 1.5, 1.0)  # pixels: how far from the fit a match counts, at each round
_LOCAL_TOLERANCES = (1e3, 4.0, 2.0)
_NEIGHBOURHOOD = 1.5  # cells
_LOCAL_WEIGHT = 20  # of a cell's own match, beside the ridge


def dominant_motion(matches: Tensor, trust: Tensor) -> Tensor:
    """The affine flow that most of the trusted matches agree with, on the same cells.

    It starts from the match with the most support, and is fitted by reweighted least squares.
    """
    height, width = matches.shape[-2:]
    flows, votes = matches.flatten(2), trust.flatten(2).square()
    voters = flows[:, :, :: -(-height * width // _VOTERS)]
    apart = (voters[..., None] - flows[:, :, None]).abs_().sum(dim=1)
    support = apart.div_(-_TOLERANCES[0]).add_(1).clamp_(min=0) @ votes.transpose(1, 2)
    fit = voters.take_along_dim(support.argmax(dim=1, keepdim=True), dim=2)
    fit = fit[..., None].expand_as(matches)
    for tolerance in _TOLERANCES:
        fit = _affine_fit(
            matches, _moments(matches, trust, fit, tolerance).sum(dim=(3, 4), keepdim=True)
        )
    return fit


def local_motion(matches: Tensor, trust: Tensor) -> Tensor:
    """At each cell, the affine flow that the trusted matches near it agree with.

    This is moving least squares, reweighted, like the interpolation in EpicFlow (Revaud et al.,
    CVPR 2015). Its weights fall slowly with distance, so the flow goes on growing across a margin
    that leaves the frame.
    """
    down, across = (constant(_nearness, side, on=matches.device) for side in matches.shape[-2:])
    fit, trust = matches, trust * _LOCAL_WEIGHT**0.5
    for tolerance in _LOCAL_TOLERANCES:
        fit = _affine_fit(matches, down @ (_moments(matches, trust, fit, tolerance) @ across))
    return fit


def _nearness(side: int) -> np.ndarray:
    distances = (np.arange(side)[:, None] - np.arange(side)) / _NEIGHBOURHOOD
    return (1 + distances**2) ** -1.25


@fused
def _moments(matches: Tensor, trust: Tensor, fit: Tensor, tolerance: float) -> Tensor:
    """(N, 5, 3, h, w): each cell's weighted products of (1, x, y, u, v) with (1, x, y)."""
    misfit = (matches - fit).square().sum(dim=1, keepdim=True) / (tolerance * tolerance)
    weights = (trust / (misfit + 1).square()).square()
    places = _places(matches)
    weighted = torch.cat([weights, weights * places, weights * matches], dim=1)[:, :, None]
    return torch.cat([weighted, weighted * places[:, None]], dim=2)


@fused
def _affine_fit(matches: Tensor, moments: Tensor) -> Tensor:
    """The flow of least squares on the cells of `matches`, from the sums of their `_moments`."""
    means = moments[:, 1:, 0] / (moments[:, :1, 0] + 1e-3)
    spreads = moments[:, 1:, 1:] - means[:, :, None] * moments[:, :1, 1:]
    xx, xy, yy = spreads[:, :1, 0] + _RIDGE, spreads[:, :1, 1], spreads[:, 1:2, 1] + _RIDGE
    x, y = (_places(matches) - means[:, :2]).split(1, dim=1)
    along_x, along_y = spreads[:, 2:].unbind(dim=2)
    change = along_x * (yy * x - xy * y) + along_y * (xx * y - xy * x)
    return means[:, 2:] + change / (xx * yy - xy * xy)


def _places(field: Tensor) -> Tensor:
    places, size = warping.grid(field)
    return places - size * 0.5
