"""Whether a pair of frames has a flow at all: a cut has none, and nor has noise on a blank wall."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from optical_flow.imaging import filters
from optical_flow.learner.estimator.cascade import Estimate
from optical_flow.learner.estimator.pyramid import Level

# Fine levels are swayed by noise, and on coarse ones a flow can make anything look somewhat alike.
_LEVELS = 3
# The concordances below which frames are unlike: under the best flow, and as they stand.
_UNRELATED, _UNRELATED_AT_REST = 0.33, 0.1
_NOISE_SHARE = 0.3  # the most of a change by noise that is left at the coarsest level
_STANDARD_ERRORS = 3.0  # by which those three are raised
_LARGEST_MARGIN = 0.5  # or in the tiniest frames no likeness would be enough
_LEAST_SPREAD = 0.06  # of the frame: a change in less of it is an object's
_PEAK = 10.0  # the most by which noise's power in one window exceeds its mean
_ROUNDING = 3e-5


class Detection(NamedTuple):
    """Two reasons for a flow of zero."""

    cut: Tensor
    """The frames differ widely and by more than noise, and the best flow leaves them unlike."""
    still: Tensor
    """The frames are equal, or share nothing that a flow could follow and differ only by noise."""


def detect_cut(pyramid: Sequence[Level], estimate: Estimate) -> Detection:
    """Whether a pair is a cut or is still, from the coarsest levels of its estimate."""
    flows = {index: flow for index, _, flow in estimate.passes}
    details = [_aligned(pyramid[index], flows[index]) for index in sorted(flows)[-_LEVELS:]]
    frames = [(x.first[:, 1:], filters.by_corner(x.second[:, 1:])) for x in pyramid]
    changes = [first - second for first, second in frames]

    margin = _margin(pyramid[0])
    likeness = [_concordance(_without_bars(pair) * inside) for pair, inside in details]
    fine, coarse = (_unbanded(changes[index]).abs_().mean() for index in (0, -1))
    changed = coarse > (_NOISE_SHARE + margin) * fine + _ROUNDING
    cut = changed & _widespread(changes[-1]) & (torch.stack(likeness).mean() < _UNRELATED + margin)

    margin = _margin(pyramid[-1])
    signs_of_a_scene = [
        *(_concordance(pair * inside) > _UNRELATED + margin for pair, inside in details),
        _concordance(_unbanded(torch.cat(frames[-1])).flatten(1, 2)) > _UNRELATED_AT_REST + margin,
        *map(_stands_out, changes),
    ]
    return Detection(cut, ~(torch.stack(signs_of_a_scene).any() & changes[0].any()))


def _margin(level: Level) -> float:
    """How far chance can move a statistic of this level's pixels."""
    return min(_STANDARD_ERRORS / level.first[0, 0].numel() ** 0.5, _LARGEST_MARGIN)


def _aligned(level: Level, flow: Tensor) -> tuple[Tensor, Tensor]:
    """The detail of the first frame and of the warped second one, and the cells seen in both."""
    warped, inside = level.warp(flow[:, None], 1)
    return torch.cat([level.first[:, 0], warped[:, 0, 0]]), inside


def _unbanded(x: Tensor) -> Tensor:
    """Less the mean of each row and column, which is all that shading or flicker adds."""
    x = x - x.mean(dim=-1, keepdim=True)
    return x.sub_(x.mean(dim=-2, keepdim=True))


def _without_bars(detail: Tensor) -> Tensor:
    """Less the edges that cross the whole frame, as those of black bars do.

    No value passes zero, or the mean of a strong patch would be smeared along its rows.
    """
    for axis in (-1, -2):
        edge = detail.mean(dim=axis, keepdim=True)
        detail = detail - edge.clamp(detail.clamp(max=0), detail.clamp(min=0))
    return detail


def _concordance(pair: Tensor) -> Tensor:
    """Lin's concordance between two images, (2, K, h, w) with K values a cell.

    It is 1 for equal images, blank ones too, and near 0 for unrelated ones. Strong edges count
    for little more than average ones, lest a subtitle that stays should hide a cut.
    """
    first, second = pair.split(1)
    power, mismatch = (
        filters.box(x.sum(dim=1), 1)
        for x in (first.square() + second.square(), (first - second) ** 2)
    )
    weight = (power + power.sqrt().mean().square() + _ROUNDING**2).reciprocal_()
    return 1 - (weight * mismatch).mean() / ((weight * power).mean() + _ROUNDING**2)


def _widespread(change: Tensor) -> Tensor:
    """Whether it fills enough of the frame, by its participation ratio."""
    power = change.square().sum(dim=(1, 2))
    return power.sqrt().mean().square() > _LEAST_SPREAD * power.mean()


def _stands_out(change: Tensor) -> Tensor:
    """Whether one place changes more than noise would, as where a small object moves."""
    power = filters.box(change.square().sum(dim=(1, 2)), 1)
    return power.amax() > _PEAK * power.mean()
