"""Adapting pretrained weights to the video at hand, by their own flow as corrected in hindsight."""

from collections.abc import Sequence

import torch
from torch import Tensor

from optical_flow.learner.appearance import STATISTICS, UNKNOWN, appearance, likeness, variety
from optical_flow.learner.estimator.cascade import Cascade
from optical_flow.learner.estimator.pyramid import Level, build_pyramid
from optical_flow.learner.model import FlowModel, Pair, State
from optical_flow.learner.training_pairs import TrainingPair
from optical_flow.learner.training_pairs.hindsight import in_hindsight
from optical_flow.learner.training_pairs.window import Window

_MEMORY = 10  # the training steps over which the video's appearance is averaged


class AdaptingModel(FlowModel):
    """w₀ and the top stage are fixed, and g is a pair's likeness to those lately trained on.

    Its third state is the `variety` of the last flow, so the first pair of a scene has g = 0.
    """

    familiar: Tensor
    """The mean `appearance` of those, or zeros before the first."""

    def __init__(self, cascade: Cascade, relaxation: float) -> None:
        cascade.top.requires_grad_(False)
        super().__init__(cascade, relaxation)
        self.register_buffer("familiar", torch.zeros(STATISTICS))
        self.window = Window()

    def start(self, height: int, width: int) -> State:
        self.window.start(height, width, self.home.device)
        flow, cost, _ = super().start(height, width)
        return flow, cost, torch.full_like(cost, UNKNOWN)

    def recent(self) -> dict[str, Tensor]:
        return {f"window.{name}": x for name, x in self.window.tensors().items()}

    def can_train(self) -> bool:
        return bool(self.window.full)

    def conclude(self, pair: Pair, learn: bool) -> None:
        if not learn:
            self.window.clear()
            return
        if pair.seed is not None:
            count = self.relevance.float()
            self._update_averages(torch.stack([torch.zeros_like(count), count]))
            seen = (self.averaged[1] * self.familiar.any()).clamp(1, _MEMORY)
            familiar = self.familiar.lerp(self._appearance, 1 / seen)
            self.familiar.copy_(torch.where(self.relevance, familiar, self.familiar))
            self.window.move(self.flow, pair.seed)
        self.window.record(pair.first, pair.second, self.flow, self.hidden, ~self.flowless)

    def _share(self, state: State, pyramid: Sequence[Level]) -> Tensor:
        self._appearance = appearance(pyramid[0], pyramid[1], state[2])
        return likeness(self._appearance, self.familiar)

    def _measure(self, pair: Pair) -> Tensor:
        return torch.where(self.scene_cut, UNKNOWN, variety(self.flow))

    def _training_pair(self, pair: Pair, number: Tensor) -> TrainingPair:
        self.relevance = self.window.full & ~self.flowless & self._appearance.sum().isfinite()
        return in_hindsight(self.window, self._pretrained_flow, number)

    @torch.inference_mode()
    def _pretrained_flow(self, first: Tensor, second: Tensor, guess: Tensor) -> Tensor:
        """The weights that learn would come to overlook their own errors."""
        cascade = self.estimator.holding(self.home)
        return cascade.forward(build_pyramid(first, second), guess).flow  # a call may be compiled
