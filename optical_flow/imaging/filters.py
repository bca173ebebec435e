"""Filters and changes of scale on (N, C, H, W) tensors."""

from collections.abc import Iterable
from functools import reduce

import torch
from torch import Tensor
from torch.nn import functional

AXES = ((1, 0), (-1, 0), (0, 1), (0, -1))


def padded(x: Tensor, radius: int) -> Tensor:
    """The image with its edges repeated."""
    return functional.pad(x, (radius,) * 4, mode="replicate")


def shifted(x: Tensor, offsets: Iterable[tuple[int, int]], distance: int) -> list[Tensor]:
    """The values `distance` pixels away in each direction (dx, dy)."""
    height, width = x.shape[-2:]
    offsets = list(offsets)
    reach = distance * max(abs(step) for offset in offsets for step in offset)
    wider = padded(x, reach)
    return [
        wider.narrow(-2, reach + distance * dy, height).narrow(-1, reach + distance * dx, width)
        for dx, dy in offsets
    ]


def box(x: Tensor, radius: int) -> Tensor:
    """The mean over a square of side 2 radius + 1. Records no gradient."""
    size, side = x.shape, 2 * radius + 1
    x = padded(x.detach(), radius)
    for axis in (-2, -1):
        first, second, *rest = (x.narrow(axis, start, size[axis]) for start in range(side))
        x = reduce(Tensor.add_, rest, first + second)
    return x.mul_(1 / side**2)


def gradient(x: Tensor) -> Tensor:
    """Central differences of a one-channel image, as the channels ∂/∂x and ∂/∂y."""
    right, left, below, above = shifted(x, AXES, 1)
    return torch.cat([right - left, below - above], dim=1).mul_(0.5)


def slopes(x: Tensor) -> list[Tensor]:
    """The derivatives along x and along y, by five-point differences."""
    offsets = [(k * dx, k * dy) for dx, dy in ((1, 0), (0, 1)) for k in (1, -1, 2, -2)]
    values = shifted(x, offsets, 1)
    return [
        (ahead - back).sub_(far_ahead, alpha=1 / 8).add_(far_back, alpha=1 / 8).mul_(2 / 3)
        for ahead, back, far_ahead, far_back in (values[:4], values[4:])
    ]


def to_even(x: Tensor) -> Tensor:
    """Repeat the last row or column if their number is odd."""
    return functional.pad(x, (0, x.shape[-1] % 2, 0, x.shape[-2] % 2), mode="replicate")


def halve(x: Tensor) -> Tensor:
    """Blur an even-sized image by the binomial filter (1, 3, 3, 1)/8, and halve its size."""
    x = padded(x, 1)
    x = (x[..., :-3:2, :] + x[..., 3::2, :]).add_(x[..., 1:-2:2, :] + x[..., 2:-1:2, :], alpha=3)
    return (x[..., :-3:2] + x[..., 3::2]).add_(x[..., 1:-2:2] + x[..., 2:-1:2], alpha=3).div_(64)


def double(x: Tensor) -> Tensor:
    """Bilinear interpolation to twice the size."""
    return functional.interpolate(x, scale_factor=2, mode="bilinear")


def cell_mean(x: Tensor) -> Tensor:
    """The mean over each 2×2 cell of an even-sized image."""
    rows = x[..., ::2, :] + x[..., 1::2, :]
    return (rows[..., ::2] + rows[..., 1::2]).mul_(0.25)


def by_corner(x: Tensor) -> Tensor:
    """(…, H, W) as (…, 4, H/2, W/2), with the four pixels of each cell along the new axis."""
    return torch.stack([x[..., row::2, column::2] for row in (0, 1) for column in (0, 1)], dim=-3)


def from_corners(x: Tensor) -> Tensor:
    """The inverse of `by_corner`, for (N, C, 4, h, w)."""
    return functional.pixel_shuffle(x.flatten(1, 2), 2)


def luma_chroma(rgb: Tensor) -> Tensor:
    """Y′, Cb and Cr of ITU-R BT.601, from (N, 3, H, W) RGB."""
    red, green, blue = rgb.split(1, dim=1)
    luma = torch.add(0.299 * red, green, alpha=0.587).add_(blue, alpha=0.114)
    return torch.cat([luma, (blue - luma).div_(1.772), (red - luma).div_(1.402)], dim=1)


def squash(x: Tensor) -> Tensor:
    """x near zero, and growing as its square root further out."""
    return x * x.abs().add_(1).rsqrt_()
