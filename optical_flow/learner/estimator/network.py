"""The small convolutional network that each stage uses to weigh its evidence."""

import math
from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from optical_flow.devices import constant
from optical_flow.fusion import convolution


class Network(nn.Module):
    """A 1×1 layer, residual 3×3 layers with these dilations, and a 1×1 head that starts at zero.

    The outputs only add to fixed rules, so an untrained network leaves a sound estimator.
    """

    def __init__(
        self, inputs: int, width: int, dilations: Sequence[int], outputs: Sequence[int]
    ) -> None:
        super().__init__()
        self._dilations, self._outputs = tuple(dilations), list(outputs)
        self.stem = nn.Linear(inputs, width)
        # As matrices, the kernels are stored with channels last, and Muon can train them.
        self.layers = nn.ModuleList(nn.Linear(9 * width, width) for _ in dilations)
        self.head = nn.Linear(width, sum(outputs))
        nn.init.normal_(self.stem.weight, std=1 / math.sqrt(inputs))
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)

    def forward(self, features: Sequence[Tensor], memory: Tensor | None = None) -> list[Tensor]:
        """The hidden layer and then each output, from (N, C, h, w) features.

        It computes in their type, and the outputs are float32. `memory` is another network's
        hidden layer, and is added to this one's first.
        """
        given = *features, self.stem.weight, *([] if memory is None else [memory])
        learns = torch.is_grad_enabled() and any(x.requires_grad for x in given)
        if len(features) == 1 and convolution.suits(features[0], self.stem) and not learns:
            hidden, outputs = self._natively(features[0], memory)
        else:
            hidden, outputs = self._in_torch(features, memory)
        return [hidden, *outputs.split(self._outputs, dim=1)]

    def _natively(self, features: Tensor, memory: Tensor | None) -> tuple[Tensor, Tensor]:
        hidden = convolution.convolve(features, self.stem, skip=memory)
        for layer, dilation in zip(self.layers, self._dilations, strict=True):
            hidden = convolution.convolve(hidden, cast(nn.Linear, layer), hidden, dilation)
        return hidden, convolution.convolve(hidden, self.head, rectify=False)

    def _in_torch(self, features: Sequence[Tensor], memory: Tensor | None) -> tuple[Tensor, Tensor]:
        # Convolutions are fastest with channels last, and all else with channels first. As matrix
        # products, the stem and the head go from one to the other without a copy.
        (batch, _, height, width), dtype = features[0].shape, features[0].dtype
        cells, stem = (x.to(dtype) for x in (self.stem.bias, self.stem.weight))
        matrices = stem.T.expand(batch, -1, -1).split([x.shape[1] for x in features], dim=1)
        for part, matrix in zip(features, matrices, strict=True):
            cells = torch.baddbmm(cells, part.flatten(2).mT, matrix)
        hidden = cells.view(batch, height, width, -1).permute(0, 3, 1, 2)
        hidden = (hidden if memory is None else hidden.add_(memory)).relu_()
        channels = hidden.shape[1]
        identity = constant(_identity_kernel, channels, on=hidden.device)
        for layer, dilation in zip(self.layers, self._dilations, strict=True):
            matrix, bias = layer.parameters()
            kernel = (identity + matrix).to(dtype).view(channels, 3, 3, -1).permute(0, 3, 1, 2)
            hidden = functional.conv2d(
                hidden, kernel, bias.to(dtype), 1, dilation, dilation
            ).relu_()
        head, offset = (x.to(dtype) for x in (self.head.weight, self.head.bias))
        outputs = torch.baddbmm(
            offset[:, None], head.expand(batch, -1, -1), hidden.flatten(2)
        ).float()
        return hidden, outputs.unflatten(2, (height, width))


def _identity_kernel(channels: int) -> np.ndarray:
    return np.eye(channels, 9 * channels, 4 * channels)
