"""Filters and changes of scale on (N, C, H, W) tensors."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn import functional

from optical_flow.fusion.kernels import fused, fused_by_cell
from optical_flow.fusion.tracing import Traced

AXES = ((1, 0), (-1, 0), (0, 1), (0, -1))


def padded(x: Tensor, radius: int) -> Tensor:
    """The image with its edges repeated."""
    if isinstance(x, Traced):
        return x.padded(radius)
    if torch.compiler.is_compiling():  # Inductor fails on torch's own padding of a reshaped image
        for axis in (2, 3):
            first, last = x.narrow(axis, 0, 1), x.narrow(axis, -1, 1)
            x = torch.cat([*[first] * radius, x, *[last] * radius], dim=axis)
        return x
    return functional.pad(x, (radius,) * 4, mode="replicate")


def shifted(x: Tensor, offsets: Iterable[tuple[int, int]], distance: int) -> list[Tensor]:
    """The values `distance` pixels away in each direction (dx, dy)."""
    height, width = x.shape[-2:]
    offsets = list(offsets)
    reach = distance * max(abs(step) for offset in offsets for step in offset)
    wider = padded(x, reach)
    corners = ((reach + distance * dx, reach + distance * dy) for dx, dy in offsets)
    return [wider[..., top : top + height, left : left + width] for left, top in corners]


def box(x: Tensor, radius: int) -> Tensor:
    """The mean over a square of side 2 radius + 1. Records no gradient."""
    return _box(x.detach(), radius)


@fused
def _box(x: Tensor, radius: int) -> Tensor:
    return window_mean(padded(x, radius), 2 * radius + 1)


def window_mean(x: Tensor, side: int) -> Tensor:
    """The mean of each square of this side that lies within the image."""
    return x.unfold(2, side, 1).sum(dim=-1).unfold(3, side, 1).sum(dim=-1) * (1 / side**2)


def taps(x: Tensor, axis: int, count: int, stride: int = 1) -> tuple[Tensor, ...]:
    """The views that a filter of this length weighs, along an axis."""
    return x.unfold(axis, count, stride).unbind(dim=-1)


def gradient(x: Tensor) -> Tensor:
    """Central differences: ∂/∂x of each channel, and then ∂/∂y."""
    right, left, below, above = shifted(x, AXES, 1)
    return torch.cat([right - left, below - above], dim=1) * 0.5


def slopes(x: Tensor) -> list[Tensor]:
    """The derivatives along x and y by five-point differences, two pixels in from the edges."""
    return [(d - b) * (2 / 3) - (e - a) * (1 / 12) for a, b, _, d, e in _lines(x)]


def cubic_correction(x: Tensor, flow: Tensor) -> Tensor:
    """What a cubic would add to a bilinearly warped image, two pixels in from its edges.

    Interpolating linearly at a fraction f of a pixel errs by f (1 − f) (I″/2 + (1 − 2f) I‴/6).
    The flow has one vector for each cell of 2×2 pixels.
    """
    fractions = from_corners(torch.stack([flow - flow.floor()] * 4, dim=2)).split(1, dim=1)
    across, down = (
        f * (f - 1) * ((b + d - 2 * c) * 0.5 + (1 - 2 * f) * (1 / 6) * ((e - a) * 0.5 - (d - b)))
        for f, (a, b, c, d, e) in zip(fractions, _lines(x), strict=True)
    )
    return across + down


def _lines(x: Tensor) -> tuple[tuple[Tensor, ...], ...]:
    return taps(x[:, :, 2:-2], 3, 5), taps(x[..., 2:-2], 2, 5)


def to_even(x: Tensor) -> Tensor:
    """Repeat the last row or column if their number is odd."""
    right, below = x.shape[-1] % 2, x.shape[-2] % 2
    return functional.pad(x, (0, right, 0, below), mode="replicate") if right or below else x


@fused_by_cell
def halve(x: Tensor) -> Tensor:
    """Blur an even-sized image by the binomial filter (1, 3, 3, 1)/8, and halve its size."""
    x = padded(x, 1)
    for axis in (2, 3):
        a, b, c, d = taps(x, axis, 4, stride=2)
        x = (a + d).lerp(b + c, 3 / 4)
    return x * 0.25


@fused
def double(x: Tensor) -> Tensor:
    """Bilinear interpolation to twice the size."""
    if not isinstance(x, Traced):
        return functional.interpolate(x, scale_factor=2, mode="bilinear")
    x = padded(x, 1)
    for axis in (2, 3):
        before, middle, after = x.split(1, dim=axis)
        x = middle.lerp(torch.cat([before, after], dim=axis), 1 / 4)
    return x


@fused_by_cell
def cell_mean(x: Tensor) -> Tensor:
    """The mean over each 2×2 cell of an even-sized image."""
    return torch.add(*taps(torch.add(*taps(x, -2, 2, stride=2)), -1, 2, stride=2)) * 0.25


def by_corner(x: Tensor) -> Tensor:
    """(…, H, W) as (…, 4, H/2, W/2), with the four pixels of each cell along the new axis."""
    cells = x.unflatten(-1, (-1, 2)).unflatten(-3, (-1, 2))
    return cells.movedim((-3, -1), (-4, -3)).flatten(-4, -3).contiguous()


def from_corners(x: Tensor) -> Tensor:
    """The inverse of `by_corner`."""
    return x.unflatten(-3, (2, 2)).movedim((-4, -3), (-3, -1)).flatten(-2).flatten(-3, -2)


@fused
def luma_chroma(rgb: Tensor) -> Tensor:
    """Y′, Cb and Cr of ITU-R BT.601, from (N, 3, H, W) RGB."""
    red, green, blue = rgb.split(1, dim=1)
    luma = 0.299 * red + 0.587 * green + 0.114 * blue
    return torch.cat([luma, (blue - luma) / 1.772, (red - luma) / 1.402], dim=1)


def squash(x: Tensor) -> Tensor:
    """x near zero, and growing as its square root further out."""
    return x * (x.abs() + 1).rsqrt()
