"""Reading images at displaced places. Flow is (N, 2, H, W), in pixels, u before v."""

import torch
from torch import Tensor
from torch.nn import functional


def coordinates(height: int, width: int, device: torch.device) -> Tensor:
    """(2, H, W): the column and the row of each pixel."""
    x, y = (torch.arange(n, dtype=torch.float32, device=device) for n in (width, height))
    return torch.stack([x.expand(height, -1), y[:, None].expand(-1, width)])


def pixel_size(image: Tensor) -> Tensor:
    """(2, 1, 1): a pixel's width and height in the units of `sample`."""
    return torch.stack([image.new_full((1, 1), 2 / image.shape[axis]) for axis in (-1, -2)])


def unit_grid(image: Tensor) -> tuple[Tensor, Tensor]:
    """Each pixel's place in the units of `sample`, and the `pixel_size`."""
    height, width = image.shape[-2:]
    pixel = pixel_size(image)
    return coordinates(height, width, image.device).add_(0.5).mul_(pixel).sub_(1), pixel


def sample(image: Tensor, grid: Tensor) -> Tensor:
    """Bilinear values at places (N, 2, h, w) that run from −1 to 1 between the outer edges."""
    return functional.grid_sample(
        image, grid.permute(0, 2, 3, 1), padding_mode="border", align_corners=False
    )


def warp(image: Tensor, flow: Tensor) -> Tensor:
    """image(x + flow(x))."""
    grid, pixel = unit_grid(image)
    return sample(image, torch.addcmul(grid, flow, pixel))


def carry(flow: Tensor) -> Tensor:
    """A flow, moved along itself to the next frame's pixels."""
    return warp(flow, -flow)


def leaves(flow: Tensor) -> Tensor:
    """(N, 1, H, W): whether the flow takes a pixel out of the frame."""
    grid, pixel = unit_grid(flow)
    return torch.addcmul(grid, flow, pixel).abs_().amax(dim=1, keepdim=True) > 1


def hidden(depths: Tensor, flows: Tensor) -> Tensor:
    """Whether each pixel leaves the next frame, or goes behind a layer with a higher number."""
    return (warp(depths[1:], flows) > depths[:-1] + 0.5) | leaves(flows)
