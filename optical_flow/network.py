"""The network that selects among candidate flows, shared by all levels of the pyramid."""

import torch
from torch import Tensor, nn

from optical_flow import imaging
from optical_flow.candidates import CANDIDATES, FEATURES, Candidates
from optical_flow.devices import seeded

_GAIN = 2.0
_COST_PRIOR = 12.0
_SMOOTHING_DISTANCES = (1, 2)
# Before any learning a neighbour's logit is −(this + its difference in flow, in pixels).
_NEIGHBOUR_PRIOR = 1.5


class SelectionNetwork(nn.Module):
    """Blends the candidates by a softmax, then each cell with its neighbours by another.

    The layers only add to fixed logits, which favour low warp error and neighbours that move
    alike. The last layer starts at zero, so an untrained network is a sound estimator.
    """

    def __init__(self, channels: int, seed: int) -> None:
        super().__init__()
        self._outputs = [CANDIDATES] + [len(imaging.AXES)] * len(_SMOOTHING_DISTANCES)
        with seeded(seed):
            self.body = nn.Sequential(
                nn.Conv2d(FEATURES, channels, 1),
                nn.ReLU(inplace=True),
                nn.Conv2d(channels, channels, 3, padding=1),
                nn.ReLU(inplace=True),
                nn.Conv2d(channels, channels, 3, padding=1),
                nn.ReLU(inplace=True),
            )
            self.head = nn.Linear(channels, sum(self._outputs))
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)

    def forward(self, candidates: Candidates) -> Tensor:
        """The (1, 2, h, w) flow."""
        hidden = self.body(candidates.features.contiguous(memory_format=torch.channels_last))
        # Convolutions are fastest with channels last and blends with channels first. The head, as
        # a matrix product, goes from one to the other without a copy, forward and backward.
        cells = hidden.permute(0, 2, 3, 1).flatten(0, 2)
        logits = torch.addmm(
            self.head.bias[:, None], self.head.weight, cells.T, beta=_GAIN, alpha=_GAIN
        )
        selection, *smoothing = logits.unflatten(1, hidden.shape[-2:]).split(self._outputs)
        flow = _blend(candidates.flows, selection.sub(candidates.cost[0], alpha=_COST_PRIOR))
        for distance, affinity in zip(_SMOOTHING_DISTANCES, smoothing, strict=True):
            neighbours = torch.cat([flow, *imaging.shifted(flow, imaging.AXES, distance)])
            difference = (neighbours[1:].detach() - flow.detach()).abs_().sum(dim=1)
            affinity = affinity - difference.add_(_NEIGHBOUR_PRIOR)
            flow = _blend(neighbours, torch.cat([torch.zeros_like(affinity[:1]), affinity]))
        return flow


def _blend(flows: Tensor, logits: Tensor) -> Tensor:
    return (logits.softmax(dim=0).unsqueeze(1) * flows).sum(dim=0, keepdim=True)
