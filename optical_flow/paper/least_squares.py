"""A network F that can represent flow, which is a ratio of products of its two inputs."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from optical_flow.imaging import filters

_FILTERS, _RADIUS = 8, 2
_CELL, _CELLS = 4, 5  # the window is 5×5 cells of 4×4 pixels
_RIDGE = 1e-5


class LeastSquaresFlow(nn.Module):
    """The v that minimises Σₖ (v₁ Aₖ∗m + v₂ Aₖᵀ∗m + Bₖ∗β̇)² over a window around each pixel.

    m is the image halfway between two frames, which are `interval` apart. The filters Aₖ and Bₖ
    are the weights, and start at random. Each Aₖ has its mean removed. Each Bₖ is made symmetric,
    so that the two axes are treated alike and learning one cannot undo the other. If they come to
    be a blur Bₖ and its derivative along x, this is the estimate of Lucas and Kanade (IJCAI 1981).
    """

    interval: Tensor

    def __init__(self, interval: float, init_scale: float = 1.0) -> None:
        super().__init__()
        side = 2 * _RADIUS + 1
        self.spatial, self.temporal = (
            nn.Parameter(torch.randn(_FILTERS, 1, side, side) * init_scale / (2 * side))
            for _ in range(2)
        )
        self.register_buffer("interval", torch.tensor(interval))

    def extra_repr(self) -> str:
        return f"filters={_FILTERS}, window={_CELL * _CELLS}, ridge={_RIDGE}"

    def forward(self, inputs: Tensor) -> Tensor:
        image, rate = filters.padded(inputs.contiguous(), _RADIUS).split(1, dim=1)
        middle = image - rate * self.interval / 2
        spatial = self.spatial - self.spatial.mean(dim=(2, 3), keepdim=True)
        temporal = (self.temporal + self.temporal.mT) / 2
        x, y, t = (
            functional.conv2d(source, kernel).to(inputs.dtype)
            for source, kernel in ((middle, spatial), (middle, spatial.mT), (rate, temporal))
        )
        products = [(a * b).mean(dim=1) for a, b in ((x, x), (x, y), (y, y), (x, t), (y, t))]
        cells = functional.avg_pool2d(torch.stack(products, dim=1), _CELL, ceil_mode=True)
        windows = functional.avg_pool2d(filters.padded(cells, _CELLS // 2), _CELLS, stride=1)
        xx, xy, yy, xt, yt = windows.split(1, dim=1)
        xx, yy = xx + _RIDGE, yy + _RIDGE
        flow = torch.cat([xy * yt - yy * xt, xy * xt - xx * yt], dim=1) / (xx * yy - xy * xy)
        height, width = inputs.shape[-2:]
        flow = functional.interpolate(flow, scale_factor=_CELL, mode="bilinear")
        return flow[..., :height, :width]
