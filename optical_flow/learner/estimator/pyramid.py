"""A pair of frames at every scale.

Flow has one vector for each cell of 2×2 pixels. What belongs to single pixels is stored by corner,
as (N, C, 4, h, w), so that a cell's flow broadcasts to its pixels and a sum pools them.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from optical_flow.imaging import filters, warping

# Dim frames are amplified to this standard deviation, by at most this gain.
_CONTRAST, _MAX_GAIN = 0.1, 32.0
# The top level is the first at which comparing every cell with every pixel is this cheap.
_PAIRS_A_PIXEL, _MOST_PAIRS = 32, 2**24

CHANNELS = 4
"""Detail (luma less its local mean, which a change of light hardly alters), luma, two chromas."""


@dataclass(frozen=True)
class Level:
    """Two frames at one scale."""

    first: Tensor
    """(N, CHANNELS, 4, h, w)."""
    second: Tensor
    """(N, CHANNELS, H, W)."""
    color: Tensor
    """(N, 3, h, w): the first frame's luma and chroma in each cell."""
    grid: Tensor
    """(2, 4, h, w): where each pixel is, from −1 to 1 between the second frame's edges."""
    pixel: Tensor
    """(2, 1, 1): the size of a pixel in those units."""

    def warp(self, flows: Tensor, channels: int = CHANNELS) -> tuple[Tensor, Tensor]:
        """The second frame at x + flow, for K flows (N, K, 2, h, w), as (N, C, K, 4, h, w).

        Also (N, K, h, w): 1 where the cell stays in the frame, and else 0.
        """
        batch, count, _, height, width = flows.shape
        moves = (flows * self.pixel).transpose(1, 2).contiguous()
        grid = moves[:, :, :, None] + self.grid[:, None]
        inside = (grid[:, :, :, 0] + grid[:, :, :, 3]).abs_().amax(dim=1).le_(2)
        warped = warping.sample(self.second[:, :channels], grid.flatten(2, 4))
        return warped.view(batch, channels, count, 4, height, width), inside


def depth(height: int, width: int) -> int:
    """How many levels frames of this size have: two or more."""
    pixels, levels = height * width, 2
    while (pixels / 4 ** (levels - 1)) ** 2 / 4 > min(_PAIRS_A_PIXEL * pixels, _MOST_PAIRS):
        levels += 1
    return levels


def build_pyramid(first: Tensor, second: Tensor, count: int | None = None) -> tuple[Level, ...]:
    """The levels, finest first, of two (N, 3, H, W) images of luma and chroma.

    There are `count` of them, or by default as many as `depth` says.
    """
    frames = torch.stack([first, second])
    frames[:, :, :1] -= frames[:, :, :1].mean(dim=(0, 2, 3, 4), keepdim=True)
    contrast = frames[:, :, :1].square().mean(dim=(0, 2, 3, 4), keepdim=True).sqrt()
    frames = frames.mul_((_CONTRAST / contrast).clamp(1, _MAX_GAIN)).flatten(0, 1)
    levels = []
    for _ in range(count or depth(*first.shape[-2:])):
        frames = filters.to_even(frames)
        smaller = filters.halve(frames)
        channels = torch.cat([frames[:, :1] - filters.double(smaller[:, :1]), frames], dim=1)
        before, after = channels.chunk(2)
        before = filters.by_corner(before)
        grid, pixel = warping.unit_grid(after)
        color = before[:, 1:].mean(dim=2)
        levels.append(Level(before, after, color, filters.by_corner(grid), pixel))
        frames = smaller
    return tuple(levels)
