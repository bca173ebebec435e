"""A better flow for a pair of frames, from the frames before and after it.

Two things correct it. Noise in a frame makes opposite errors in the flows to and from that frame,
so the mean of three flows along a path is nearer to a steady motion. And an error that every pair
shares, such as the pull of compression toward rest, is tripled by the three flows end to end,
but is made only once by a flow that skips from the first frame to the last.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from optical_flow.fusion.kernels import fused
from optical_flow.imaging import filters, warping
from optical_flow.imaging.brightness import exposed_like
from optical_flow.learner.training_pairs import TrainingPair
from optical_flow.learner.training_pairs.draws import Draws
from optical_flow.learner.training_pairs.window import PAIRS, Window

# Pixels: a larger correction is probably a true change of motion, or a mismatch.
_UNSTEADINESS, _BIAS = 0.25, 0.75
_WORSE = 0.3  # the rise in warp error, as a share, at which a steadier flow is half believed
_ROUNDING = 1e-6
_NOISE = 1.0  # the most of the video's own noise that is added again
_WITH_PREVIOUS = 0.75  # the share of pairs that come with the previous flow


def in_hindsight(
    window: Window, estimate: Callable[[Tensor, Tensor, Tensor], Tensor], number: Tensor
) -> TrainingPair:
    """The window's middle pair, made noisier, with its corrected flow.

    `estimate(first, second, guess)` is the flow between two frames.
    """
    earliest, first, second, latest = window.frames.split(1)
    earliest, second, latest = (exposed_like(x, first) for x in (earliest, second, latest))
    before, flow, after = window.flows.split(1)
    before, after, hidden = warping.carry(before), warping.warp(after, flow), window.hidden[1:2]

    # The three flows make the bias three times and the skip once, so they differ by twice it.
    onward = flow + after
    bias = (onward - estimate(warping.warp(earliest, -before), latest, onward)) / 2
    correction = _steadying(first, second, before, flow, after) - _tempered(bias, _BIAS)
    goal = flow + correction * (warping.stays(-before) * warping.stays(onward))

    # With more noise than its goal was found under, the estimator has something left to learn.
    draws, (height, width) = Draws(number), flow.shape[-2:]
    noise = (warping.warp(second, flow) - first) * (~hidden * (draws.uniform().abs() * _NOISE))
    first = first + noise.roll((height // 3, width // 2), (2, 3))
    second = second + noise.roll((2 * height // 3, width // 4), (2, 3))
    return TrainingPair(first, second, before * draws.chance(_WITH_PREVIOUS), goal, hidden)


def _steadying(
    first: Tensor, second: Tensor, before: Tensor, flow: Tensor, after: Tensor
) -> Tensor:
    """The way from a flow to the mean of three, as far as the frames allow it.

    A camera's shake moves everything alike, and is no error, so the median is left out.
    """
    change = (before + after - 2 * flow) / PAIRS
    change = _tempered(change - warping.median(change)[..., None, None], _UNSTEADINESS)
    errors = torch.cat([_power(x, first, second) for x in (flow, flow + change)], dim=1)
    error, steadied = (filters.box(errors, 2) + _ROUNDING).split(1, dim=1)
    return change / (1 + ((steadied / error - 1).clamp(min=0) / _WORSE).square())


@fused
def _power(flow: Tensor, first: Tensor, second: Tensor) -> Tensor:
    return warping.warp_error(flow, first, second).square().sum(dim=1, keepdim=True)


@fused
def _tempered(correction: Tensor, scale: float) -> Tensor:
    """Itself where it is well below `scale`, and fading beyond: Cauchy's influence function."""
    return correction / (1 + correction.square().sum(dim=1, keepdim=True) / (scale * scale))
