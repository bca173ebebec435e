"""Telling a cut between scenes from motion within one."""

from collections.abc import Sequence

import torch
from torch import Tensor

from optical_flow import imaging
from optical_flow.estimator.cascade import Estimate
from optical_flow.estimator.pyramid import Level

# Fine levels are swayed by noise, and on coarse ones a flow can make anything look somewhat alike.
_LEVELS = 3
_UNRELATED = 0.33
# Frames that differ by noise alone differ this much less at the coarsest level than at the finest.
_NOISE_SHARE = 0.35
_BLANK_VARIANCE = 1e-9


def is_cut(pyramid: Sequence[Level], estimate: Estimate) -> Tensor:
    """Whether the best flow leaves the frames unlike each other, over the coarsest levels."""
    flows = {index: flow for index, _, flow in estimate.passes}
    scores = [_concordance(pyramid[index], flows[index]) for index in sorted(flows)[-_LEVELS:]]
    fine, coarse = (_change(pyramid[index]) for index in (0, -1))
    return (torch.stack(scores).mean() < _UNRELATED) & (coarse > _NOISE_SHARE * fine)


def _change(level: Level) -> Tensor:
    return (level.first[:, 1:] - imaging.by_corner(level.second[:, 1:])).abs_().mean()


def _concordance(level: Level, flow: Tensor) -> Tensor:
    """Lin's concordance between the detail of the first frame and of the warped second one.

    It is 1 for equal frames, blank ones too, and near 0 for unrelated ones. Strong edges count
    for little more than average ones, lest a subtitle that stays should hide a cut.
    """
    warped, inside = level.warp(flow[:, None], 1)
    first, second = level.first[:, 0] * inside, warped[:, 0, 0] * inside
    power, mismatch = (
        imaging.box(x.sum(dim=1), 1)
        for x in (first.square() + second.square(), (first - second) ** 2)
    )
    weight = (power + power.sqrt().mean().square() + _BLANK_VARIANCE).reciprocal_()
    return 1 - (weight * mismatch).mean() / ((weight * power).mean() + _BLANK_VARIANCE)
