"""Reading images at displaced places. Flow is (N, 2, H, W), in pixels, u before v."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from optical_flow.devices import constant
from optical_flow.fusion.kernels import fused
from optical_flow.fusion.tracing import Traced


def coordinates(height: int, width: int, device: torch.device) -> Tensor:
    """(2, H, W): the column and the row of each pixel."""
    return constant(_ramp, 0, width, 0, 1, on=device) + constant(_ramp, 1, height, 0, 1, on=device)


def grid(field: Tensor) -> tuple[Tensor, Tensor]:
    """The `coordinates` of a field, and its width and height, as (1, 2, h, w) and (1, 2, 1, 1)."""
    if isinstance(field, Traced):
        return field.grid()
    height, width = field.shape[-2:]
    size = constant(tuple, (width, height), on=field.device).view(1, 2, 1, 1)
    return coordinates(height, width, field.device)[None], size


def vectors(field: Tensor, values: tuple[tuple[int, int], ...]) -> Tensor:
    """(1, K, 2, 1, 1): K fixed vectors, to be combined with a field."""
    if isinstance(field, Traced):
        return field.of(np.vectorize(field.loop.constant)(values))[None, :, :, None, None]
    return constant(tuple, values, on=field.device)[None, :, :, None, None]


def pixel_size(image: Tensor) -> Tensor:
    """(2, 1, 1): a pixel's width and height in the units of `sample`."""
    height, width = image.shape[-2:]
    return constant(tuple, (2 / width, 2 / height), on=image.device).view(2, 1, 1)


def unit_grid(image: Tensor) -> Tensor:
    """(2, H, W): each pixel's place in the units of `sample`."""
    x, y = (
        constant(_ramp, axis, n, 1 / n - 1, 2 / n, on=image.device)
        for axis, n in enumerate((image.shape[-1], image.shape[-2]))
    )
    return x + y


def _ramp(axis: int, length: int, start: float, step: float) -> np.ndarray:
    """A field that grows along x or y and points that way, as (2, 1, length) or (2, length, 1)."""
    return np.expand_dims(np.outer(np.eye(2)[axis], start + step * np.arange(length)), 1 + axis)


def sample(image: Tensor, grid: Tensor) -> Tensor:
    """Bilinear values at places (N, 2, h, w) that run from −1 to 1 between the outer edges."""
    return functional.grid_sample(
        image, grid.permute(0, 2, 3, 1), padding_mode="border", align_corners=False
    )


def warp(image: Tensor, flow: Tensor) -> Tensor:
    """image(x + flow(x))."""
    return sample(image, _targets(flow))


def _targets(flow: Tensor) -> Tensor:
    return torch.addcmul(unit_grid(flow), flow, pixel_size(flow))


def warp_cells(image: Tensor, flows: Tensor) -> Tensor:
    """`warp` by each of K flows (N, K, 2, h, w) that move whole cells of pixels, or single ones.

    The result is (N, C, K, P, h, w), for the P pixels of a cell.
    """
    side = image.shape[-1] // flows.shape[-1]
    if isinstance(image, Traced):
        whole = flows.floor()
        pixels, shares = image.moved(whole, side + 1), (flows - whole)[:, None, :, :, None]
        rows = pixels[:, :, :, :, :-1].lerp(pixels[:, :, :, :, 1:], shares[:, :, :, :1])
        return rows[:, :, :, :-1].lerp(rows[:, :, :, 1:], shares[:, :, :, 1:]).flatten(3, 4)
    starts = unit_grid(image).unfold(1, side, side).unfold(2, side, side).flatten(3).movedim(3, 1)
    places = torch.addcmul(
        starts[:, None], flows.transpose(1, 2)[:, :, :, None], pixel_size(image)[..., None, None]
    )
    return sample(image, places.flatten(2, 4)).unflatten(2, places.shape[2:5])


@fused
def carry(flow: Tensor) -> Tensor:
    """A flow, moved along itself to the next frame's pixels."""
    return warp_cells(flow, -flow[:, None])[:, :, 0, 0]


@fused
def warp_error(flow: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """|second(x + flow(x)) − first(x)|."""
    return (warp_cells(second, flow[:, None])[:, :, 0, 0] - first).abs()


@fused
def stays(moves: Tensor) -> Tensor:
    """(…, 1, h, w): 1 where moves (…, 2, h, w), in steps of their grid, end in the frame, or 0."""
    places, size = grid(moves)
    beyond = (moves + (places + 0.5 - size * 0.5)).abs() - size * 0.5
    return (beyond.amax(dim=-3, keepdim=True) <= 0).float()


def leaves(flow: Tensor) -> Tensor:
    """(N, 1, H, W): whether the flow takes a pixel out of the frame."""
    return ~stays(flow.detach()).bool()


def hidden(depths: Tensor, flows: Tensor) -> Tensor:
    """Whether each pixel leaves the next frame, or goes behind a layer with a higher number."""
    return (warp(depths[1:], flows) > depths[:-1] + 0.5) | leaves(flows)


def median(flow: Tensor) -> Tensor:
    """(N, 2): the median flow, over a sample of the pixels."""
    return flow[..., ::8, ::8].flatten(2).median(dim=2).values
