"""Searching for motion that is too large to follow from the slopes."""

import torch
from torch import Tensor
from torch.nn import functional

from optical_flow.imaging import filters, warping
from optical_flow.learner.estimator.pyramid import Level

_PATCH = 6  # pixels
_FLAT = 0.002  # the contrast below which a patch is not amplified to match
_OWN = 0.25  # the weight of a cell's own score, beside each of the two rings around it
_DISTANCE_COST = 0.015  # in score, for each cell of motion
_RIVALRY = 0.1  # in score
_CELLS_A_SEED = 5  # of the cells in every second row and column, one in this many is sought
_SPREAD = 6.0  # cells
_PRIOR_WEIGHT = 1.0  # a find is trusted as if so many more cells had not suited it
_LEAD = 0.03  # in score: a match with a closer runner-up, as on a chessboard, is trusted less
_REACH = 2  # pixels


def match_everywhere(level: Level) -> tuple[Tensor, Tensor]:
    """The flow to the place that best matches each cell, anywhere in the second frame.

    A match is scored by its patch's correlation, and by how well the cells around can follow it
    with a little give, as in DeepMatching (Revaud et al., IJCV 120, 2016). Also (N, 2, h, w): that
    correlation, and a trust that falls to 0 as another cell suits the same place better.
    """
    batch, _, height, width = level.color.shape
    cells = _patches(filters.from_corners(level.first))[..., 1::2, 1::2]
    places = _patches(level.second)
    fine = cells.flatten(2).transpose(1, 2) @ places.flatten(2)
    # From here on the axes are a cell's row and column, and then those of a cell it may move to.
    own = _best_of_three(fine.view(batch, height, width, *places.shape[-2:]), 2)
    own = own.clamp_(min=0).square_()
    near = _with_neighbours(own, 2)
    far = _with_neighbours(_best_of_three(functional.pad(near, (1, 1, 1, 1)), 1), 4)
    scores = far.add_(near).add_(own, alpha=_OWN)
    here = warping.coordinates(height, width, fine.device)
    across, down = here[0, 0], here[1, :, 0]
    scores.sub_((down[:, None] - down).abs_()[:, None, :, None], alpha=_DISTANCE_COST)
    scores.sub_((across[:, None] - across).abs_()[:, None], alpha=_DISTANCE_COST)
    scores = scores.view(batch, height * width, -1)
    best, index = scores.max(dim=2)
    shortfall = scores.amax(dim=1).gather(1, index).sub_(best)

    around = warping.coordinates(3, 3, fine.device).flatten(1).long()
    x, y = 2 * (index % width)[..., None] + around[0], 2 * (index // width)[..., None] + around[1]
    flows = torch.stack([x, y], dim=1) - (2 * here.flatten(1)[..., None] + 1)
    correlations = fine.gather(2, y * (2 * width + 1) + x) - 1e-3 * flows.abs().sum(dim=1)
    correlation, choice = correlations.max(dim=2, keepdim=True)
    flow = flows.take_along_dim(choice[:, None], dim=3)
    trust = best.clamp_(min=0).mul_(shortfall.div_(-_RIVALRY).exp_()).div_(2 + _OWN)
    quality = torch.stack([correlation[..., 0], trust], dim=1)
    return flow.view(batch, 2, height, width), quality.view(batch, 2, height, width)


def _best_of_three(scores: Tensor, stride: int) -> Tensor:
    """The maximum over 3×3 windows of the last two axes."""
    rows = torch.maximum(scores[..., :-2:stride, :], scores[..., 1:-1:stride, :])
    rows = torch.maximum(rows, scores[..., 2::stride, :], out=rows)
    best = torch.maximum(rows[..., :-2:stride], rows[..., 1:-1:stride])
    return torch.maximum(best, rows[..., 2::stride], out=best)


def _with_neighbours(scores: Tensor, distance: int) -> Tensor:
    """The mean score of a 3×3 lattice of cells that move together.

    A cell that is or would be outside the frame has no say, and the middle one stands in for it.
    """
    for axis in (1, 2):
        before, scores = scores, scores.clone()
        if (length := scores.shape[axis] - distance) > 0:
            behind, ahead, first, last = (
                x.narrow(axis, start, length).narrow(axis + 2, start, length)
                for x in (before, scores)
                for start in (0, distance)
            )
            change = ahead - behind
            first.add_(change, alpha=1 / 3)
            last.add_(change, alpha=-1 / 3)
    return scores


def _patches(image: Tensor) -> Tensor:
    """(N, D, H + 1, W + 1): nearly unit vectors of the patch around each corner of a pixel."""
    varying = image[:, 1:] - filters.box(image[:, 1:], 2)
    varying /= filters.box(varying.square().mean(dim=1, keepdim=True), 2).sqrt_().add_(_FLAT)
    patches = functional.unfold(varying, _PATCH, padding=_PATCH // 2)
    patches /= patches.square().sum(dim=1, keepdim=True).add_(1).sqrt_()
    return patches.unflatten(2, (image.shape[-2] + 1, -1))


def match_small_objects(level: Level, guess: Tensor) -> tuple[Tensor, Tensor]:
    """Flows for small, fast objects, which coarser levels take for their background.

    The cells that `guess` explains worst are sought everywhere in the second frame. A find is
    trusted as far as it is the only one and suits the other such cells nearby, and each cell gets
    the most trusted find around it. Also (N, 1, h, w): that trust, which falls with distance.
    """
    height, width = guess.shape[-2:]
    warped, inside = level.warp(guess[:, None], 1)
    first, second = level.first[:, :1], warped[:, :, 0]
    misfit = filters.box((first - second).abs_().sum(dim=2), 1).mul_(inside)
    misfit /= filters.box((first.abs() + second.abs_()).sum(dim=2), 1).add_(8 * _FLAT)
    misfit = misfit[..., ::2, ::2].flatten(1)
    misfit, seeds = misfit[:, None].topk(-(-misfit.shape[1] // _CELLS_A_SEED))

    cells = warping.coordinates(height, width, guess.device)
    here = cells[None, :, ::2, ::2].flatten(2).take_along_dim(seeds, dim=2)
    patches = _patches(filters.from_corners(level.first))[..., 1::4, 1::4].flatten(2)
    patches = patches.take_along_dim(seeds, dim=2).transpose(1, 2)
    scores = patches @ _patches(level.second).flatten(2)
    row = 2 * width + 1
    places, lead = _peaks(scores.unflatten(2, (-1, row)))
    flows = places - (2 * here + 1)

    # Seeds down and finds across: how well each seed matches if it moves as each find says.
    x, y = ((2 * here + 1)[..., None] + flows[:, :, None]).long().unbind(dim=1)
    fit = scores.gather(2, y.clamp_(0, 2 * height) * row + x.clamp_(0, row - 1)).clamp_(min=0)
    closeness = _closeness(here, here).mul_(misfit.transpose(1, 2))
    trust = fit.square_().mul_(closeness).sum(dim=1) / closeness.sum(dim=1).add_(_PRIOR_WEIGHT)
    trust *= lead.div_(_LEAD).clamp_(max=1)
    known = guess[..., ::2, ::2].flatten(2).take_along_dim(seeds, dim=2)
    trust *= (flows - known).abs_().amax(dim=1) > _REACH
    trust, choice = _closeness(cells.flatten(1)[None], here).mul_(trust[:, None]).max(dim=2)
    flow = flows.take_along_dim(choice[:, None], dim=2)
    return flow.unflatten(2, (height, width)), trust.view(-1, 1, height, width)


def _peaks(scores: Tensor) -> tuple[Tensor, Tensor]:
    """Where each map of (N, n, H, W) is highest, as (N, 2, n), and its lead over other peaks."""
    places, leads = [], []
    for profile in (scores.amax(dim=2), scores.amax(dim=3)):
        best, place = profile.max(dim=2)
        distances = (torch.arange(profile.shape[2], device=scores.device) - place[..., None]).abs_()
        places.append(place)
        leads.append(best - profile.masked_fill_(distances <= _REACH, -1).amax(dim=2))
    return torch.stack(places, dim=1), torch.minimum(*leads)


def _closeness(these: Tensor, those: Tensor) -> Tensor:
    """(N, n, m), from places (N, 2, n) and (N, 2, m): 1 at no distance, and ¼ at _SPREAD."""
    x, y = (these[:, axis, :, None] - those[:, axis, None] for axis in (0, 1))
    return x.square_().addcmul_(y, y).div_(_SPREAD**2).add_(1).square_().reciprocal_()


def match_nearby(level: Level, guess: Tensor) -> Tensor:
    """`guess`, moved by the few whole pixels that best match the detail around each cell."""
    height, width = guess.shape[-2:]
    side = 2 * _REACH + 1
    warped, _ = level.warp(guess[:, None], 1)
    padded = filters.padded(filters.from_corners(warped[:, :, 0]), _REACH)[:, 0]
    moved = padded.unfold(1, 2 * height, 1).unfold(2, 2 * width, 1)
    errors = moved.contiguous().sub_(filters.from_corners(level.first[:, :1])[:, None]).abs_()
    costs = filters.box(filters.cell_mean(errors.flatten(1, 2)), 1)
    shifts = warping.coordinates(side, side, guess.device).flatten(1) - _REACH
    costs.add_(shifts.abs().sum(dim=0)[:, None, None], alpha=1e-4)
    # The least cost's shift, as a product: argmin across planes is ten times slower.
    chosen = costs.le_(costs.amin(dim=1, keepdim=True))
    shift = (shifts @ chosen.flatten(2)).view_as(guess) / chosen.sum(dim=1, keepdim=True)
    return guess + shift
