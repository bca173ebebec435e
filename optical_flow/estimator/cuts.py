"""Telling a cut between scenes from motion within one."""

from collections.abc import Sequence

import torch
from torch import Tensor

from optical_flow.estimator.cascade import Estimate
from optical_flow.estimator.pyramid import Level

# Fine levels are swayed by noise, and on coarse ones a flow can make anything look somewhat alike.
_LEVELS = 3
_UNRELATED = 0.3
_BLANK_VARIANCE = 1e-9


def is_cut(pyramid: Sequence[Level], estimate: Estimate) -> Tensor:
    """Whether the best flow leaves the frames unlike each other, over the coarsest levels."""
    flows = {index: flow for index, _, flow in estimate.passes}
    scores = [_concordance(pyramid[index], flows[index]) for index in sorted(flows)[-_LEVELS:]]
    return torch.stack(scores).mean() < _UNRELATED


def _concordance(level: Level, flow: Tensor) -> Tensor:
    """Lin's concordance between the detail of the first frame and of the warped second one.

    It is 1 for equal frames, blank ones too, and near 0 for unrelated ones.
    """
    warped, inside = level.warp(flow[:, None], 1)
    first, second = level.first[:, 0] * inside, warped[:, 0, 0] * inside
    power = (first.square() + second.square()).mean()
    return 1 - (first - second).square().mean() / (power + _BLANK_VARIANCE)
