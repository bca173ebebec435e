"""The state equation of the learner: ẏ = c (F(z, w) − y)."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from optical_flow import lessons, warping
from optical_flow.estimator.cascade import Cascade
from optical_flow.estimator.cuts import is_cut
from optical_flow.estimator.loss import estimate_loss
from optical_flow.estimator.pyramid import build_pyramid

State = tuple[Tensor, Tensor]
"""The flow, (1, 2, H, W) with even sides, and the loss on the last lesson."""

_BLANK = 1e-4  # the standard deviation of a frame that has nothing to teach


@dataclass(frozen=True)
class Pair:
    """The input z: two frames of luma and chroma, with even sides."""

    first: Tensor
    second: Tensor
    lesson: Tensor | None
    """The number of the lesson to take from them, if any."""


class FlowModel(nn.Module):
    """Equation 15 of "Continual Learning through Hamilton Equations", for the flow and a loss.

    The running cost is the second state, as in a control problem of Mayer's form. F takes the flow
    as one of its candidates, but no gradient passes through that choice. So the declared linear
    part −c is the whole of f_y, and the quasi-steady costate is ℓ_y / c.
    """

    scene_cut: Tensor
    """Whether the last pair of frames was unrelated."""
    hidden: Tensor
    """(1, 1, H, W): the pixels of its first frame that the second does not show."""

    def __init__(self, cascade: Cascade, relaxation: float) -> None:
        super().__init__()
        self.cascade = cascade
        self.linear = -float(relaxation)

    def transport(self, state: State, pair: Pair) -> State:
        """Carry the last flow along itself to the new pair."""
        flow, loss = state
        return warping.carry(flow), loss

    def forward(self, state: State, pair: Pair) -> State:
        previous, loss = (part.detach() for part in state)
        flow = self._estimate(pair, previous)
        if pair.lesson is not None:
            lesson = lessons.set_lesson(pair.first, pair.second, flow, previous, pair.lesson)
            pyramid = build_pyramid(lesson.first, lesson.second, lessons.LEVELS)
            fresh = estimate_loss(
                self.cascade(pyramid, lesson.previous), lesson.flow, lesson.hidden
            )
            useless = self.scene_cut | (lesson.first[:, 0].std() < _BLANK)
            loss = torch.where(useless, loss, fresh)
        return self.linear * (state[0] - flow), self.linear * (state[1] - loss)

    @torch.no_grad()
    def _estimate(self, pair: Pair, previous: Tensor) -> Tensor:
        """The flow, which is zero across a cut and between equal frames."""
        pyramid = build_pyramid(pair.first, pair.second)
        estimate = self.cascade(pyramid, previous)
        changed = (pair.first != pair.second).any()
        self.scene_cut = is_cut(pyramid, estimate) & changed
        self.hidden = ((estimate.hidden > 0) & changed) | self.scene_cut
        return estimate.flow * (changed & ~self.scene_cut)
