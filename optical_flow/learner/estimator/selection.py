"""Choosing, in each cell, among flows taken from its neighbours, the past and the searches."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from optical_flow.imaging import filters, warping
from optical_flow.learner.estimator.network import Network
from optical_flow.learner.estimator.pyramid import Level

_FLOOR = 0.003  # errors are compared by ratio down to this
_UNSEEN = 0.02  # the error of a flow that leaves the frame
# Before any learning a candidate's logit is −_SHARPNESS log(error), and the guess has a start.
_SHARPNESS, _INCUMBENCY = 8.0, 2.0


@dataclass(frozen=True)
class Selection:
    """A blend of K candidate flows."""

    flow: Tensor
    candidates: Tensor
    """(N, K, 2, h, w)."""
    shares: Tensor
    """(N, K, h, w), summing to one."""
    hidden: Tensor


class Selector(nn.Module):
    """Blends by a softmax a guess, its values at the `neighbours`, and some `others`.

    Each is judged on the first `channels` of the frames. The network also sees `hints` channels of
    whatever else is known.
    """

    def __init__(
        self,
        neighbours: Sequence[tuple[int, int]],
        others: int,
        channels: int,
        hints: int,
        width: int,
        dilations: Sequence[int],
    ) -> None:
        super().__init__()
        self._neighbours, self._channels = tuple(neighbours), channels
        count = 1 + len(neighbours) + others
        features = 5 * count + 3 * len(neighbours) + 4 + hints
        self.network = Network(features, width, dilations, [count, 1])

    def forward(
        self, level: Level, flows: Sequence[Tensor], hints: Sequence[Tensor], stride: int
    ) -> Selection:
        """`flows` are the guess and the others. `stride` spreads the neighbours further out."""
        guess, *others = flows
        nearby = filters.shifted(guess, self._neighbours, stride)
        candidates = torch.stack([guess, *nearby, *others], dim=1)
        cost, features = self._evidence(level, candidates, stride)
        hidden, preference, sharpening = self.network([*features, *hints])
        logits = torch.addcmul(2 * preference, cost, sharpening + 1, value=-_SHARPNESS)
        logits[:, 0] += _INCUMBENCY
        shares = logits.softmax(dim=1)
        flow = (shares[:, :, None] * candidates).sum(dim=1)
        return Selection(flow, candidates, shares, hidden)

    def _evidence(
        self, level: Level, candidates: Tensor, stride: int
    ) -> tuple[Tensor, list[Tensor]]:
        """The log of each candidate's error over the guess's, and features of order one."""
        warped, inside = level.warp(candidates, self._channels)
        errors = warped.sub_(level.first[:, : self._channels, None]).abs_().sum(dim=3)
        errors = errors.sub_(4 * _UNSEEN).mul_(inside[:, None] / 4).add_(_UNSEEN)
        detail, color = errors[:, 0] + _FLOOR, errors[:, 1:].sum(dim=1).add_(_FLOOR)
        cost = filters.box(torch.add(detail, color, alpha=0.3), 1).log_()
        detail, color = detail.log_(), color.log_()
        own = cost[:, :1] + 4
        changes = candidates - candidates[:, :1]
        features = [own, detail[:, :1] + 4, inside, changes.abs().sum(dim=2).add_(0.1).log_()]
        for logs in (cost, detail, color):
            features.append(2 * logs.sub_(logs[:, :1].clone()))

        sources = filters.shifted(torch.cat([level.color, own], dim=1), self._neighbours, stride)
        source = torch.stack(sources, dim=1)
        unlike = (source[:, :, :3] - level.color[:, None]).abs_().sum(dim=2)
        parting = [
            changes[:, index, 0] * dx + changes[:, index, 1] * dy
            for index, (dx, dy) in enumerate(self._neighbours, start=1)
        ]
        features += [
            unlike.add_(0.01).log_().add_(3),
            source[:, :, 3],
            filters.squash(torch.stack(parting, dim=1)),
            level.first[:, :1].abs().mean(dim=2).add_(_FLOOR).log_().add_(4),
            occlusion_cue(candidates[:, 0], own),
        ]
        return cost, features


def occlusion_cue(flow: Tensor, cost: Tensor) -> Tensor:
    """By how much each cell's cost exceeds the least among the cells that land where it does.

    Two surfaces cannot both be seen at one place, so the worse match is probably hidden there.
    """
    height, width = flow.shape[-2:]
    x, y = (warping.coordinates(height, width, flow.device) + flow / 2).round_().unbind(dim=1)
    # Cells that leave the frame gather in a border of their own.
    row, column = y.nan_to_num_().clamp_(-1, height), x.nan_to_num_().clamp_(-1, width)
    target = ((row.long() + 1) * (width + 2) + column.long() + 1).flatten(1)
    costs = cost.flatten(1)
    least = costs.new_full((len(flow), (height + 2) * (width + 2)), torch.inf)
    least.scatter_reduce_(1, target, costs, "amin")
    return (costs - least.gather(1, target)).view_as(cost)
