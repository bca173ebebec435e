"""From a flow on cells to one on pixels, with sharp edges."""

import math

import torch
from torch import Tensor

from optical_flow.imaging import filters
from optical_flow.learner.estimator.pyramid import Level

_CORNERS = ((-1, -1), (1, -1), (-1, 1), (1, 1))
_BILINEAR = (1 / 3, 1 / 3, 1 / 9)  # the three other cells' weights, over that of the pixel's own

OUTPUTS = len(_BILINEAR) * len(_CORNERS) + 1
"""How many numbers a network gives for each cell."""


def upsample(level: Level, flow: Tensor, outputs: Tensor) -> Tensor:
    """Each pixel's flow, as a blend of the four nearest cells' that is bilinear if `outputs` is 0.

    The outputs add to the logarithms of the weights. The last says how much a pixel favours the
    cells whose colour is like its own.
    """
    pixels = level.first[:, 1:]
    own = (pixels - level.color[:, :, None]).abs_().sum(dim=1).add_(0.01)
    *preferences, likeness = outputs.split(len(_CORNERS), dim=1)
    total, blend = flow.new_ones(()), flow[:, :, None]
    for (x, y), prior, preference in zip(
        ((1, 0), (0, 1), (1, 1)), _BILINEAR, preferences, strict=True
    ):
        offsets = [(x * dx, y * dy) for dx, dy in _CORNERS]
        colors = torch.stack(filters.shifted(level.color, offsets, 1), dim=2)
        other = colors.sub_(pixels).abs_().sum(dim=1).add_(0.01)
        logits = torch.addcmul(preference, likeness, (own - other).div_(own + other), value=2)
        weight = (2 * logits + math.log(prior)).clamp(max=20).exp()[:, None]
        blend = torch.addcmul(blend, weight, torch.stack(filters.shifted(flow, offsets, 1), dim=2))
        total = weight + total
    return filters.from_corners(blend / total)
