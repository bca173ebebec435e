"""The networks F and G, and the state equation that F drives."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from learning_laws import InputModification
from optical_flow.paper.loss import Signal, differentiate

_FEATURE_MAPS = (2, 16, 32, 32, 32, 32, 2)


def flow_network(init_scale: float = 1.0) -> nn.Module:
    """F: six 5×5 convolutions without bias, with LeakyReLU between them."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(_FEATURE_MAPS):
        convolution = nn.Conv2d(inputs, outputs, 5, padding=2, bias=False)
        convolution.weight.detach().mul_(init_scale)
        layers += [convolution, nn.LeakyReLU(inplace=True)]
    return nn.Sequential(*layers[:-1])


def input_network() -> nn.Module:
    """G: one 3×3 convolution without bias, which starts at zero."""
    convolution = nn.Conv2d(1, 1, 3, padding=1, bias=False)
    nn.init.zeros_(convolution.weight)
    return convolution


class Relaxation(nn.Module):
    """Equation 15, with f = c (F((β, β̇), w) − v). Only F runs in bfloat16, if that is asked."""

    def __init__(self, network: nn.Module, c: float, bfloat16: bool, channels_last: bool) -> None:
        super().__init__()
        self.network, self.linear, self._bfloat16 = network, -float(c), bfloat16
        self.slope = 1.0
        """What the derivatives of f are multiplied by."""
        self._layout = torch.channels_last if channels_last else torch.contiguous_format

    def forward(self, v: Tensor, z: Signal) -> Tensor:
        inputs = torch.cat([z.b, z.b_t], dim=1).contiguous(memory_format=self._layout)
        # The meta device has no autocast. A CUDA graph cannot hold its cache.
        kind = "cpu" if v.is_meta else v.device.type
        with torch.autocast(kind, torch.bfloat16, self._bfloat16, cache_enabled=False):
            estimate = self.network(inputs)
        _require_shape("flow", inputs, estimate)
        rate = self.linear * (v - estimate.to(v.dtype).contiguous())
        return rate if self.slope == 1 else torch.lerp(rate.detach(), rate, self.slope)


class Modifier(nn.Module):
    """Step 1 of Algorithm 1: β = G(θ, b), and its differences with the βs that came before."""

    def __init__(self, network: nn.Module, interval: float) -> None:
        super().__init__()
        self.network, self.interval = network, interval

    def modify(self, frame: Tensor) -> Tensor:
        modified = self.network(frame)
        _require_shape("input", frame, modified)
        return modified

    def forward(self, z: tuple[Tensor, Tensor]) -> Signal:
        frame, history = z
        return differentiate(self.modify(frame), history, self.interval)


class FrameModification(InputModification):
    """Equation 19, in which only the frame itself is compared with what G makes of it."""

    def index(
        self, z: tuple[Tensor, Tensor], modified: Signal, slope: tuple[Tensor, ...]
    ) -> Tensor:
        return super().index(z[0], modified.b, slope)


def _require_shape(name: str, given: Tensor, result: object) -> None:
    if not isinstance(result, Tensor) or result.shape != given.shape:
        found = tuple(result.shape) if isinstance(result, Tensor) else type(result).__name__
        raise ValueError(
            f"The {name} network must return the shape that it is given, "
            f"{tuple(given.shape)}, not {found}."
        )
