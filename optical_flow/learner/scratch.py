"""Learning flow from random weights, on layers that are cut from the video and moved."""

from collections.abc import Sequence

import torch
from torch import Tensor

from optical_flow.imaging import warping
from optical_flow.learner.estimator.pyramid import Level
from optical_flow.learner.model import FlowModel, Pair, State
from optical_flow.learner.noise import noisiness
from optical_flow.learner.training_pairs import TrainingPair
from optical_flow.learner.training_pairs.collage import collage


class ScratchModel(FlowModel):
    """Its third state is the video's `noisiness`, which is g. w₀ is an average over clean video."""

    def conclude(self, pair: Pair, learn: bool) -> None:
        if pair.seed is None:
            return
        cleanness = (1 - self._measured).nan_to_num_()
        self._update_averages(self.relevance * torch.stack([cleanness, torch.ones_like(cleanness)]))
        # Until there is clean video, noisy video is better than none.
        self.home.copy_(torch.where(self.averaged[0] > 0, self.home, self.average))

    def _share(self, state: State, pyramid: Sequence[Level]) -> Tensor:
        return state[2]

    def _measure(self, pair: Pair) -> Tensor:
        return noisiness(pair.first[:, :1], pair.second[:, :1], self.flow) * ~self.scene_cut

    def _training_pair(self, pair: Pair, number: Tensor) -> TrainingPair:
        """On clean video a residual is the flow's error, and not noise, so it is left out."""
        self.relevance = ~self.flowless
        residual = (warping.warp(pair.second, self.flow) - pair.first).mul_(self._measured)
        return collage(pair.first, residual, number)
