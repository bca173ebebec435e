"""The motion of the frame as a whole, which stands in where nothing can be matched."""

import torch
from torch import Tensor

from optical_flow.imaging import warping

_VOTERS = 256
_TOLERANCES = (3.0, 2.0, 1.5, 1.0)  # pixels: how far from the fit a match counts, at each round


def dominant_motion(matches: Tensor, trust: Tensor) -> Tensor:
    """The affine flow that most of the trusted matches agree with, on the same cells.

    It starts from the match with the most support, and is fitted by reweighted least squares.
    """
    height, width = matches.shape[-2:]
    flows, votes = matches.flatten(2), trust.flatten(2).square()
    voters = flows[:, :, :: -(-height * width // _VOTERS)]
    apart = (voters[..., None] - flows[:, :, None]).abs_().sum(dim=1)
    support = apart.div_(-_TOLERANCES[0]).add_(1).clamp_(min=0) @ votes.transpose(1, 2)
    fit = voters.take_along_dim(support.argmax(dim=1, keepdim=True), dim=2)
    places = warping.coordinates(height, width, matches.device).flatten(1)
    for tolerance in _TOLERANCES:
        misfit = (flows - fit).square_().sum(dim=1, keepdim=True) / tolerance**2
        weights = votes / misfit.add_(1).square_().square_()
        total = weights.sum(dim=2, keepdim=True) + 1e-3
        mean = (weights * flows).sum(dim=2, keepdim=True) / total
        offsets = places - (weights * places).sum(dim=2, keepdim=True) / total
        weighted = (weights * offsets).transpose(1, 2)
        (xx, xy), (_, yy) = (offsets @ weighted).permute(1, 2, 0)
        xx, yy = xx + 10, yy + 10  # a ridge, so that a few matches give a translation
        inverse = torch.stack([yy, -xy, -xy, xx], dim=1) / (xx * yy - xy * xy)[:, None]
        fit = mean + (flows - mean) @ weighted @ inverse.view(-1, 2, 2) @ offsets
    return fit.unflatten(2, (height, width))
