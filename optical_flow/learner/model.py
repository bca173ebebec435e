"""The state equation of the learner: ẏ = c (F(z, w) − y)."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector

from optical_flow.imaging import warping
from optical_flow.learner.estimator.cascade import Cascade
from optical_flow.learner.estimator.loss import estimate_loss
from optical_flow.learner.estimator.pyramid import Level, build_pyramid
from optical_flow.learner.estimator.scene_cuts import detect_cut
from optical_flow.learner.training_pairs import TrainingPair
from optical_flow.learner.weighted import WeightedCascade

State = tuple[Tensor, Tensor, Tensor]
"""The flow, (1, 2, H, W) with even sides; the last training cost; and a model's own measure."""

_LEVELS = 3  # of a training pair's pyramid
_RECENCY = 4  # an average weighs the nth weights by about n to the power of one less than this
_LONGEST_AVERAGE = 500  # steps


@dataclass(frozen=True)
class Pair:
    """The input z: two frames of luma and chroma, with even sides."""

    first: Tensor
    second: Tensor
    seed: Tensor | None
    """The number of the training pair to make at this step, if any."""


class FlowModel(nn.Module, ABC):
    """Equation 15 of "Continual Learning through Hamilton Equations", for the flow and a cost.

    The running cost is the second state, as in a control problem of Mayer's form. F takes the flow
    at the start of a step as one of its candidates, and is then held. So the declared linear part
    −c is the whole of f_y, for any stepper, and the quasi-steady costate is ℓ_y / c.

    The cascade's own weights are trained, and the flow comes from w₀ + g (w̄ − w₀), where w̄ is their
    running average. A subclass makes the training pairs, and says by g how far they hold for a
    pair, so that what one video teaches cannot spoil the flow of another.
    """

    home: Tensor
    """w₀."""
    average: Tensor
    """w̄."""
    averaged: Tensor
    """How many steps each of those two holds, counted by their relevance."""
    relevance: Tensor
    """Whether the last training pair had anything to teach."""
    flow: Tensor
    """F for the last pair."""
    scene_cut: Tensor
    """Whether that pair was unrelated."""
    flowless: Tensor
    """Whether it was so, or showed no motion."""
    hidden: Tensor
    """(1, 1, H, W): the pixels of its first frame that the second does not show."""

    def __init__(self, cascade: Cascade, relaxation: float) -> None:
        super().__init__()
        self.cascade = cascade
        self.linear = -float(relaxation)
        self.register_buffer("average", self._weights())
        self.register_buffer("averaged", torch.zeros(2))
        self.register_buffer("home", self._weights())

    @property
    def layers(self) -> tuple[tuple[int, int], ...]:
        """The outputs and inputs of each layer that is trained."""
        return tuple((len(p), p.shape[1]) for p in self.cascade.trained() if p.ndim == 2)

    @cached_property
    def estimator(self) -> WeightedCascade:
        """The cascade that gives the flow."""
        return WeightedCascade(self.cascade)

    def __getstate__(self) -> dict[str, Any]:
        """A copy makes its own estimator, since pickling parts views from their vector."""
        return {name: x for name, x in super().__getstate__().items() if name != "estimator"}

    def start(self, height: int, width: int) -> State:
        """Begin a video whose frames have these even sides, and give its first state."""
        flow = self.home.new_zeros(1, 2, height, width, dtype=torch.float32)
        return flow, flow.new_zeros(()), flow.new_zeros(())

    @torch.no_grad()
    def transport(self, state: State, pair: Pair) -> State:
        """Carry the last flow along itself to the new pair, and estimate that pair's."""
        previous = warping.carry(state[0])
        with torch.inference_mode():  # which makes each of the many small calls cheaper
            pyramid = build_pyramid(pair.first, pair.second)
            weights = self.home.lerp(self.average, self._share(state, pyramid))
            estimate = self.estimator.holding(weights)(pyramid, previous)
            self.scene_cut, still = detect_cut(pyramid, estimate)
        self.flowless = self.scene_cut | still
        self.hidden = ((estimate.hidden > 0) & ~still) | self.scene_cut
        self.flow = estimate.flow * ~self.flowless
        self._measured = self._measure(pair)
        self._training = None if pair.seed is None else self._training_pair(pair, pair.seed)
        return previous, *state[1:]

    def forward(self, state: State, pair: Pair) -> State:
        cost = state[1].detach()
        if made := self._training:
            estimate = self.cascade(build_pyramid(made.first, made.second, _LEVELS), made.previous)
            cost = estimate_loss(estimate, made.flow, made.hidden).where(self.relevance, cost)
        goals = self.flow, cost, self._measured
        flow, cost, measure = (self.linear * (y - x) for y, x in zip(state, goals, strict=True))
        return flow, cost, measure

    def recent(self) -> dict[str, Tensor]:
        """By name, the tensors in which it keeps any more of this video than the state."""
        return {}

    def can_train(self) -> bool:
        """False if a training step would change nothing. This may wait for the device."""
        return True

    @abstractmethod
    def conclude(self, pair: Pair, learn: bool) -> None:
        """Take note of the step that has just been taken."""

    @abstractmethod
    def _share(self, state: State, pyramid: Sequence[Level]) -> Tensor:
        """g, from 0 to 1."""

    @abstractmethod
    def _training_pair(self, pair: Pair, number: Tensor) -> TrainingPair:
        """Make one, and set `relevance`."""

    @abstractmethod
    def _measure(self, pair: Pair) -> Tensor:
        """The value toward which the third state moves."""

    def _update_averages(self, counts: Tensor) -> None:
        """Take the weights into w₀ and w̄, as so many steps for each."""
        self.averaged += counts
        shares = counts * (_RECENCY / (self.averaged + _RECENCY)).clamp(min=1 / _LONGEST_AVERAGE)
        weights = self._weights()
        self.home.lerp_(weights, shares[0])
        self.average.lerp_(weights, shares[1])

    def _weights(self) -> Tensor:
        return parameters_to_vector(self.cascade.trained()).detach()
