"""The small convolutional network that each stage uses to weigh its evidence."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional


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

        `memory` is another network's hidden layer, and is added to this one's first.
        """
        # Convolutions are fastest with channels last, and all else with channels first. As matrix
        # products, the stem and the head go from one to the other without a copy.
        stacked = torch.cat(list(features), dim=1)
        batch, _, height, width = stacked.shape
        stem = self.stem.weight.T.expand(batch, -1, -1)
        cells = torch.baddbmm(self.stem.bias, stacked.flatten(2).transpose(1, 2), stem)
        hidden = cells.view(batch, height, width, -1).permute(0, 3, 1, 2)
        hidden = (hidden if memory is None else hidden + memory).relu()
        for layer, dilation in zip(self.layers, self._dilations, strict=True):
            matrix, bias = layer.parameters()
            kernel = matrix.view(len(matrix), 3, 3, -1).permute(0, 3, 1, 2)
            change = functional.conv2d(hidden, kernel, bias, padding=dilation, dilation=dilation)
            hidden = change.add_(hidden).relu_()
        head = self.head.weight.expand(batch, -1, -1)
        outputs = torch.baddbmm(self.head.bias[:, None], head, hidden.flatten(2))
        return [hidden, *outputs.unflatten(2, (height, width)).split(self._outputs, dim=1)]
