"""Filters and warps on (N, C, H, W) tensors. Flow is (N, 2, H, W), in pixels, u before v."""

from collections.abc import Iterable
from functools import reduce

import torch
from torch import Tensor
from torch.nn import functional


def _padded(x: Tensor, radius: int) -> Tensor:
    return functional.pad(x, (radius,) * 4, mode="replicate")


def box(x: Tensor, radius: int) -> Tensor:
    """The mean over a square of side 2 radius + 1. Records no gradient."""
    size, side = x.shape, 2 * radius + 1
    x = _padded(x.detach(), radius)
    for axis in (-2, -1):
        first, second, *rest = (x.narrow(axis, start, size[axis]) for start in range(side))
        x = reduce(Tensor.add_, rest, first + second)
    return x.mul_(1 / side**2)


def shifted(x: Tensor, offsets: Iterable[tuple[int, int]], distance: int) -> list[Tensor]:
    """The values `distance` pixels away in each direction (dx, dy)."""
    height, width = x.shape[-2:]
    padded = _padded(x, distance)
    return [
        padded.narrow(-2, distance * (1 + dy), height).narrow(-1, distance * (1 + dx), width)
        for dx, dy in offsets
    ]


AXES = ((1, 0), (-1, 0), (0, 1), (0, -1))


def gradient(x: Tensor) -> Tensor:
    """Central differences of a one-channel image, as the channels ∂/∂x and ∂/∂y."""
    right, left, below, above = shifted(x, AXES, 1)
    return torch.cat([right - left, below - above], dim=1).mul_(0.5)


def to_even(x: Tensor) -> Tensor:
    """Repeat the last row or column if their number is odd."""
    return functional.pad(x, (0, x.shape[-1] % 2, 0, x.shape[-2] % 2), mode="replicate")


def halve(x: Tensor) -> Tensor:
    """Blur an even-sized image by the binomial filter (1, 3, 3, 1)/8, and halve its size."""
    x = _padded(x, 1)
    x = (x[..., :-3:2, :] + x[..., 3::2, :]).add_(x[..., 1:-2:2, :] + x[..., 2:-1:2, :], alpha=3)
    return (x[..., :-3:2] + x[..., 3::2]).add_(x[..., 1:-2:2] + x[..., 2:-1:2], alpha=3).div_(64)


def double(x: Tensor) -> Tensor:
    """Bilinear interpolation to twice the size."""
    return functional.interpolate(x, scale_factor=2, mode="bilinear")


def cell_mean(x: Tensor) -> Tensor:
    """The mean over each 2×2 cell of an even-sized image."""
    rows = x[..., ::2, :] + x[..., 1::2, :]
    return (rows[..., ::2] + rows[..., 1::2]).mul_(0.25)


class Sampler:
    """Reads images of one size at displaced positions, bilinearly."""

    def __init__(self, image: Tensor) -> None:
        # grid_sample's coordinates run from −1 to 1 between the image's outer edges.
        height, width = image.shape[-2:]
        x, y = (
            torch.linspace(1 / n - 1, 1 - 1 / n, n, device=image.device) for n in (width, height)
        )
        self._grid = torch.stack([x.expand(height, -1), y[:, None].expand(-1, width)])
        self._pixel = torch.stack([x.new_full((1, 1), 2 / n) for n in (width, height)])

    def warp(self, image: Tensor, flow: Tensor) -> tuple[Tensor, Tensor]:
        """image(x + flow(x)), and 1 or 0 for whether that point is inside the image."""
        grid = torch.addcmul(self._grid, flow, self._pixel)
        reach = grid.detach().abs()
        return _sample(image, grid), torch.maximum(reach[:, :1], reach[:, 1:]).le_(1)

    def cell_errors(self, first: Tensor, second: Tensor, flows: Tensor) -> Tensor:
        """The mean of |second(x + flow) − first(x)| over each cell, as (1, K, H/2, W/2).

        `flows` is (K, 2, H/2, W/2): K fields, each with one vector for a whole 2×2 cell.
        """
        count, _, height, width = flows.shape
        grid = (_by_corner(self._grid) + (flows * self._pixel)[:, :, None]).flatten(2, 3)
        warped = _sample(second.expand(count, -1, -1, -1), grid).view(count, 4, height, width)
        return warped.sub_(_by_corner(first[0])).abs_().mean(dim=1)[None]


def _by_corner(x: Tensor) -> Tensor:
    """(C, H, W) as (C, 4, H/2, W/2), with the four pixels of each cell along the new axis."""
    return torch.stack([x[:, row::2, column::2] for row in (0, 1) for column in (0, 1)], dim=1)


def _sample(image: Tensor, grid: Tensor) -> Tensor:
    return functional.grid_sample(
        image, grid.permute(0, 2, 3, 1), padding_mode="border", align_corners=False
    )
