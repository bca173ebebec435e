"""A pair of frames at every scale: the input z of the flow model."""

from dataclasses import dataclass

import torch
from torch import Tensor

from optical_flow import imaging

# A coarser level is added while it would have this many pixels on its short or its long side.
_SHORT_SIDE, _LONG_SIDE = 12, 48
# The share of the local mean that is removed, so that a change of light is not taken for motion.
_HIGH_PASS = 0.7
# Dim frames are amplified to this standard deviation, by at most this gain.
_CONTRAST, _MAX_GAIN = 0.1, 32.0


@dataclass(frozen=True)
class Level:
    """Two frames at one scale, of even size. Flow has one vector for each 2×2 cell of them."""

    first: Tensor
    """(1, 3, H, W): the first frame's texture, and its derivatives along x and y."""
    second: Tensor
    guide: Tensor
    """(1, 1, H/2, W/2): the first frame's brightness in each cell."""
    sampler: imaging.Sampler


Pyramid = tuple[Level, ...]
"""Finest level first."""


def cell_shapes(height: int, width: int) -> list[tuple[int, int]]:
    """The size of the flow at each level, for frames of this size."""
    shapes: list[tuple[int, int]] = []
    while not shapes or min(shapes[-1]) >= _SHORT_SIDE or max(shapes[-1]) >= _LONG_SIDE:
        height, width = (height + 1) // 2, (width + 1) // 2
        shapes.append((height, width))
    return shapes


def build_pyramid(first: Tensor, second: Tensor) -> Pyramid:
    """The pyramid of two (1, 1, H, W) brightness images."""
    frames = torch.cat([first, second])
    frames = frames - frames.mean()
    contrast = frames.square().mean().sqrt()
    frames *= (_CONTRAST / contrast).clamp(1, _MAX_GAIN)
    levels = []
    for _ in cell_shapes(*first.shape[-2:]):
        frames = imaging.to_even(frames)
        smaller = imaging.halve(frames)
        texture = frames.sub_(imaging.double(imaging.box(smaller, 1)), alpha=_HIGH_PASS)
        channels = torch.cat([texture, imaging.gradient(texture)], dim=1)
        levels.append(Level(channels[:1], channels[1:], smaller[:1], imaging.Sampler(texture)))
        frames = smaller
    return tuple(levels)
