"""The state equation of the learner: ẏ = c (F(z, w) − y)."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector

from optical_flow.imaging import warping
from optical_flow.learner import self_supervision
from optical_flow.learner.estimator.cascade import Cascade
from optical_flow.learner.estimator.loss import estimate_loss
from optical_flow.learner.estimator.pyramid import build_pyramid
from optical_flow.learner.estimator.scene_cuts import detect_cut

State = tuple[Tensor, Tensor]
"""The flow, (1, 2, H, W) with even sides, and the cost of the last training pair."""

_NOISY = 0.02  # σ₀, for white = 1
_BLANK = 1e-4  # the standard deviation of a frame that has nothing to learn from


@dataclass(frozen=True)
class Pair:
    """The input z: two frames of luma and chroma, with even sides."""

    first: Tensor
    second: Tensor
    seed: Tensor | None
    """The number of the training pair to make from them, if any."""


class FlowModel(nn.Module):
    """Equation 15 of "Continual Learning through Hamilton Equations", for the flow and a cost.

    The running cost is the second state, as in a control problem of Mayer's form. F takes the flow
    at the start of a step as one of its candidates, and is then held. So the declared linear part
    −c is the whole of f_y, for any stepper, and the quasi-steady costate is ℓ_y / c.
    """

    home: Tensor
    """The trusted weights w₀, if there is a tether."""
    scene_cut: Tensor
    """Whether the last pair of frames was unrelated."""
    flowless: Tensor
    """Whether it was so, or showed no motion."""
    hidden: Tensor
    """(1, 1, H, W): the pixels of its first frame that the second does not show."""

    def __init__(self, cascade: Cascade, relaxation: float, tether: float | None) -> None:
        """With a `tether`, the cascade's weights are trusted, and its top stage is fixed."""
        super().__init__()
        self.cascade, self.tether = cascade, tether
        self.linear = -float(relaxation)
        if tether is not None:
            cascade.top.requires_grad_(False)
            self.register_buffer("home", self._weights().detach())

    def transport(self, state: State, pair: Pair) -> State:
        """Carry the last flow along itself to the new pair, and estimate that pair's."""
        flow, loss = state
        self._previous = warping.carry(flow)
        self._flow = self._estimate(pair, self._previous)
        return self._previous, loss

    def forward(self, state: State, pair: Pair) -> State:
        loss = state[1].detach()
        if pair.seed is not None:
            flows = self._flow, self._previous
            made = self_supervision.training_pair(pair.first, pair.second, *flows, pair.seed)
            useless = self.scene_cut | (made.first[:, 0].std() < _BLANK)
            loss = torch.where(useless, loss, self._cost(made))
        return self.linear * (state[0] - self._flow), self.linear * (state[1] - loss)

    def _cost(self, made: self_supervision.TrainingPair) -> Tensor:
        """The pair's loss L, or with a tether k, L σ⁴/(σ⁴ + σ₀⁴) + k‖w − w₀‖²/2 for noise σ.

        The pair is true to the video's noise, but its motion is cruder than what trusted weights
        have seen. So they heed it as far as noise is what makes the video hard.
        """
        pyramid = build_pyramid(made.first, made.second, self_supervision.LEVELS)
        loss = estimate_loss(self.cascade(pyramid, made.previous), made.flow, made.hidden)
        if self.tether is None:
            return loss
        power = made.noise.square()
        distance = (self._weights() - self.home).square().sum()
        return loss * power / (power + _NOISY**4) + self.tether / 2 * distance

    def _weights(self) -> Tensor:
        return parameters_to_vector(p for p in self.parameters() if p.requires_grad)

    @torch.no_grad()
    def _estimate(self, pair: Pair, previous: Tensor) -> Tensor:
        """The flow, which is zero across a cut and where nothing is seen to move."""
        pyramid = build_pyramid(pair.first, pair.second)
        estimate = self.cascade(pyramid, previous)
        self.scene_cut, still = detect_cut(pyramid, estimate)
        self.flowless = self.scene_cut | still
        self.hidden = ((estimate.hidden > 0) & ~still) | self.scene_cut
        return estimate.flow * ~self.flowless
