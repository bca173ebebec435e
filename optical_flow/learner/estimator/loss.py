"""How far an estimate is from a flow that is known, because it was made."""

import torch
from torch import Tensor
from torch.nn import functional

from optical_flow.imaging import warping
from optical_flow.learner.estimator.cascade import Estimate

_OUT_OF_FRAME = 0.2  # the weight of such pixels, of which small frames have far more than video
_OBJECT = 3.0  # the weight of an object's cells at coarse levels, where it is easily lost
_GOOD_ENOUGH, _COARSELY_GOOD = 0.05, 0.15  # pixels
_SELECTED, _COARSE, _FINE = 0.3, 0.5, 0.2  # the weights of the flows on the way to the last
_DECISIVENESS = 0.3  # how far a blend is judged by its parts, which makes it choose


def estimate_loss(
    estimate: Estimate, truth: Tensor, hidden: Tensor, objects: Tensor | None = None
) -> Tensor:
    """Σ log(mean end-point error) over the stages, plus the cross-entropy of the hidden pixels.

    The logarithm makes slow pairs count as much as fast ones. `objects` marks the pixels that move
    apart from the background, if that is known.
    """
    weight = torch.ones_like(truth[:, :1]).masked_fill_(warping.leaves(truth), _OUT_OF_FRAME)
    coarse = weight if objects is None else torch.where(objects, _OBJECT * weight, weight)
    total = _score(distance(estimate.flow, truth), weight, _GOOD_ENOUGH)
    total += functional.binary_cross_entropy_with_logits(estimate.hidden, hidden.float())
    for index, selection, refined in estimate.passes:
        if not refined.requires_grad:
            continue
        goal, share = (
            functional.interpolate(x, refined.shape[-2:], mode="bilinear")
            for x in (truth, coarse if index else weight)
        )
        goal /= 2**index
        risks = distance(selection.candidates, goal[:, None])[:, :, 0]
        expected = (selection.shares * risks).sum(dim=1, keepdim=True)
        selected = distance(selection.flow, goal).lerp(expected, _DECISIVENESS)
        importance, floor = (_COARSE, _COARSELY_GOOD) if index else (_FINE, _GOOD_ENOUGH)
        total += _SELECTED * _score(selected, share, floor)
        total += importance * _score(distance(refined, goal), share, floor)
    return total


def distance(flow: Tensor, truth: Tensor) -> Tensor:
    """The end-point error at each place, rounded off at zero."""
    return (flow - truth).square().sum(dim=-3, keepdim=True).add(1e-5).sqrt()


def _score(errors: Tensor, weight: Tensor, floor: float) -> Tensor:
    return (errors * weight).mean(dim=(1, 2, 3)).add(floor).log().mean()
