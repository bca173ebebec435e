"""Searching for motion that is too large to follow from the slopes."""

import math
from functools import reduce
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from optical_flow.devices import as_integers, constant, fastest_float
from optical_flow.fusion.kernels import fused, fused_by_cell
from optical_flow.imaging import filters, warping
from optical_flow.learner.estimator.pyramid import Level, inside

_PATCH = 6  # pixels
_TERMS = (20, 6, 6)  # of a patch's cosine transform that are compared, in luma and each chroma
_ORDERS = sorted(product(range(_PATCH), range(_PATCH)), key=lambda order: math.hypot(*order))
_KEPT = [(channel, *order) for channel, count in enumerate(_TERMS) for order in _ORDERS[:count]]
_ZOOMS = (1, 4 / 3, 3 / 4)
_FLAT = 0.001  # the contrast below which a patch is not amplified to match
_OWN = 0.25  # the weight of a cell's own score, beside each of the two rings around it
_DISTANCE_COST, _SHORT = 0.06, 4  # a motion of d cells costs the first times log(1 + d / _SHORT)
_RIVALRY = 0.1  # in score
_GOOD = (2 + _OWN) / 2  # half of a perfect score
_CELLS_A_SEED = 5  # of the cells in every second row and column, one in this many is sought
_SPREAD = 6.0  # cells
_PRIOR_WEIGHT = 1.0  # a find is trusted as if so many more cells had not suited it
_LEAD = 0.03  # in score: a match with a closer runner-up, as on a chessboard, is trusted less
_REACH = 2  # pixels
_ROUNDING = 1e-6  # a compiler may round the same cost in two ways
_SHIFTS = tuple(product(range(-_REACH, _REACH + 1), range(-_REACH, _REACH + 1)))


class Search(NamedTuple):
    """The best match for each cell, and how well every other would do."""

    flow: Tensor
    quality: Tensor
    """(N, 2, h, w): the match's correlation, and a trust."""
    scores: Tensor
    """(N, seeds, h w), for each cell that a seed may move to."""

    def allows(self, flow: Tensor) -> Tensor:
        """(N, 1, h, w): whether another flow scores well too, as on a repeating pattern."""
        height, width = flow.shape[-2:]
        cells = warping.coordinates(height, width, flow.device) + flow.nan_to_num() / 2
        x, y = cells[..., ::2, ::2].flatten(2).round().long().unbind(dim=1)
        index = y.clamp_(0, height - 1) * width + x.clamp_(0, width - 1)
        return _on_cells(self.scores.gather(2, index[..., None]).mT, height, width) > _GOOD


def match_everywhere(level: Level) -> Search:
    """The flow to the place that best matches each cell, anywhere in the second frame.

    The seeds, which are the cells of every second row and column, are sought at three scales, and
    the others follow them. A match is scored by its patch's correlation, and by how well the seeds
    around can follow it with a little give, as in DeepMatching (Revaud et al., IJCV 120, 2016).
    Its trust falls to 0 as another seed suits the same place better, or as the detail there has
    only one direction, along which it could slide.
    """
    batch, _, height, width = level.color.shape
    seeds, places = _describe(level, _ZOOMS)
    lattice = seeds.shape[-2:]
    fine = seeds.flatten(3).mT.flatten(1, 2) @ places.flatten(2)
    # From here on the axes are a seed's row and column, and then those of a cell it may move to.
    owns = as_integers(fine).view(batch, -1, *lattice, *places.shape[-2:])
    owns = _best_of_three(owns, 2).clamp_min_(0).view(fine.dtype).float().square_()
    totals = []
    for own, zoom in zip(owns.unbind(dim=1), _ZOOMS, strict=True):
        near = _with_neighbours(own, 1, round(2 * zoom))
        far = _with_neighbours(_with_give(near.flatten(0, 2)).view_as(near), 2, round(4 * zoom))
        totals += [x.flatten(0, 2) for x in (own, near, far)]
    cells = warping.coordinates(height, width, fine.device)
    down, across = (constant(_distance_costs, side, on=fine.device) for side in (height, width))
    scores = _best_zoom(*totals).view(batch, *lattice, height, width)
    scores = scores.sub_(down[:, None, :, None]).sub_(across[:, None]).flatten(3).flatten(1, 2)
    best, index = scores.max(dim=2)
    shortfall = scores.amax(dim=1).gather(1, index).sub_(best)

    around = warping.coordinates(3, 3, fine.device).flatten(1).long()
    x, y = 2 * (index % width)[..., None] + around[0], 2 * (index // width)[..., None] + around[1]
    flows = torch.stack([x, y], dim=1) - (2 * cells[:, ::2, ::2].flatten(1)[..., None] + 1)
    nearby = (y * (2 * width + 1) + x)[:, None].expand(-1, len(_ZOOMS), -1, -1)
    correlations = fine.unflatten(1, (len(_ZOOMS), -1)).gather(3, nearby).float().amax(dim=1)
    correlation, choice = correlations.sub_(flows.abs().sum(dim=1), alpha=1e-3).max(dim=2)
    flow = flows.take_along_dim(choice[:, None, :, None], dim=3)[..., 0]
    trust = best.clamp_(min=0).mul_(shortfall.div_(-_RIVALRY).exp_()).div_(2 + _OWN)
    found = torch.cat([flow, correlation[:, None], trust[:, None]], dim=1)
    flow, quality = _on_cells(found, height, width).split(2, dim=1)
    return Search(flow, _discounted(quality, _structure(level.first[:, :1])), scores)


@fused_by_cell
def _structure(detail: Tensor) -> Tensor:
    """The structure tensor: each cell's means of I_x², I_y² and I_x I_y."""
    x, y = filters.gradient(detail).split(1, dim=1)
    return filters.cell_mean(torch.cat([x * x, y * y, x * y], dim=1))


@fused
def _discounted(quality: Tensor, structure: Tensor) -> Tensor:
    """The trust times Förstner's roundness, which is 0 on a straight edge and at most 1."""
    xx, yy, xy = filters.box(structure, 2).split(1, dim=1)
    roundness = (4 * (xx * yy - xy * xy) / ((xx + yy).square() + 1e-14)).clamp(min=0)
    return torch.cat([quality[:, :1], quality[:, 1:] * roundness], dim=1)


def _distance_costs(side: int) -> np.ndarray:
    """From each seed to each cell, along one axis."""
    distances = np.abs(np.arange(0, side, 2)[:, None] - np.arange(side))
    return _DISTANCE_COST * np.log1p(distances / _SHORT)


@fused
def _with_give(scores: Tensor) -> Tensor:
    return _best_of_three(filters.padded(scores[:, None], 1), 1)[:, 0]


@fused
def _best_zoom(*scores: Tensor) -> Tensor:
    """The best total, from each zoom's scores for a seed and for the two rings around it."""
    rings = zip(scores[::3], scores[1::3], scores[2::3], strict=True)
    return reduce(torch.maximum, (_OWN * own + near + far for own, near, far in rings))


def _best_of_three(scores: Tensor, stride: int) -> Tensor:
    """The maximum over 3×3 windows of the last two axes."""
    for axis in (-2, -1):
        first, second, third = filters.taps(scores, axis, 3, stride)
        scores = first.maximum(second).maximum(third)
    return scores


def _with_neighbours(scores: Tensor, apart: int, landing: int) -> Tensor:
    """The mean score of 3×3 seeds, so many seeds `apart`, that land `landing` cells apart.

    A seed that is or would be outside the frame has no say, and the middle one stands in for it.
    """
    for axis in (1, 2):
        before, scores = scores, scores.clone()
        seeds, cells = scores.shape[axis] - apart, scores.shape[axis + 2] - landing
        if min(seeds, cells) > 0:
            behind, ahead, first, last = (
                x.narrow(axis, side * apart, seeds).narrow(axis + 2, side * landing, cells)
                for x in (before, scores)
                for side in (0, 1)
            )
            change = ahead - behind
            first.add_(change, alpha=1 / 3)
            last.add_(change, alpha=-1 / 3)
    return scores


def _describe(level: Level, zooms: tuple[float, ...]) -> tuple[Tensor, Tensor]:
    """Nearly unit vectors that describe patches, so that their products are correlations.

    They are (N, zooms, D, h/2, w/2) around the first frame's seeds, as these would look after each
    zoom, and (N, D, H + 1, W + 1) around each corner of a pixel in the second frame.
    """
    frames = torch.cat([level.first[:, 1:], level.second[:, 1:]])
    first, second = _with_unit_contrast(frames - filters.box(frames, 2)).chunk(2)
    zoomed, plain = (constant(_cosines, x, on=frames.device) for x in (zooms, (1,)))
    seeds = functional.conv2d(first, zoomed, stride=4, padding=zoomed.shape[-1] // 2 - 1)
    places = functional.conv2d(second, plain, padding=_PATCH // 2)
    dtype = fastest_float(frames.device)
    seeds = _normalized(seeds.view(-1, len(plain), *seeds.shape[2:]), dtype)
    return seeds.unflatten(0, (-1, len(zooms))), _normalized(places, dtype)


@fused
def _with_unit_contrast(frames: Tensor) -> Tensor:
    power = filters.window_mean(filters.padded(frames, 2).square().sum(dim=1, keepdim=True), 5)
    return frames / ((power / 3).sqrt() + _FLAT)


@fused
def _normalized(vectors: Tensor, dtype: torch.dtype) -> Tensor:
    return (vectors * (vectors.square().sum(dim=1, keepdim=True) + 1).rsqrt()).to(dtype)


def _cosines(zooms: tuple[float, ...]) -> np.ndarray:
    """Kernels for the lowest terms of the cosine transform of a patch, after each zoom."""
    side = 2 * math.ceil(_PATCH / min(zooms) / 2)
    # Where each pixel is in the zoomed patch, from 0 to 1, and how much of it lies within.
    edges = (np.outer(zooms, np.arange(side + 1) - side / 2) / _PATCH + 0.5).clip(0, 1)[:, None]
    orders = np.arange(_PATCH)[:, None]
    waves = np.cos(np.pi * orders * (edges[..., 1:] + edges[..., :-1]) / 2)
    waves = waves * np.diff(edges) * np.sqrt(_PATCH * np.minimum(orders + 1, 2))
    channels, down, across = np.array(_KEPT).T
    kernels = np.einsum("kc,zky,zkx->zkcyx", np.eye(3)[channels], waves[:, down], waves[:, across])
    return kernels.reshape(-1, 3, side, side)


def match_small_objects(level: Level, guess: Tensor, warped: Tensor) -> tuple[Tensor, Tensor]:
    """Flows for small, fast objects, which coarser levels take for their background.

    The cells that `guess` explains worst are sought everywhere in the second frame. A find is
    trusted as far as it is the only one and suits the other such cells nearby, and each cell gets
    the most trusted find around it. Also (N, 1, h, w): that trust, which falls with distance.
    """
    height, width = guess.shape[-2:]
    misfit = _misfit(guess, level.first[:, :1], warped)[..., ::2, ::2].flatten(1)
    misfit, seeds = misfit[:, None].topk(-(-misfit.shape[1] // _CELLS_A_SEED))

    cells = warping.coordinates(height, width, guess.device)
    lattice = cells[None, :, ::2, ::2]
    here = lattice.flatten(2).take_along_dim(seeds, dim=2)
    patches, places = _describe(level, (1,))
    scores = patches[:, 0].flatten(2).take_along_dim(seeds, dim=2).mT @ places.flatten(2)
    row = 2 * width + 1
    places, lead = _peaks(scores.unflatten(2, (-1, row)))
    flows = places - (2 * here + 1)

    # Seeds down and finds across: how well each seed matches if it moves as each find says.
    x, y = ((2 * here + 1)[..., None] + flows[:, :, None]).long().unbind(dim=1)
    fit = scores.gather(2, y.clamp_(0, 2 * height) * row + x.clamp_(0, row - 1)).float().relu_()
    closeness = _closeness(here, here).mul_(misfit.transpose(1, 2))
    trust = fit.square_().mul_(closeness).sum(dim=1) / closeness.sum(dim=1).add_(_PRIOR_WEIGHT)
    trust *= lead.div_(_LEAD).clamp_(max=1)
    known = guess[..., ::2, ::2].flatten(2).take_along_dim(seeds, dim=2)
    trust *= (flows - known).abs_().amax(dim=1) > _REACH
    trust, choice = _closeness(lattice.flatten(2), here).mul_(trust[:, None]).max(dim=2)
    found = torch.cat([flows.take_along_dim(choice[:, None], dim=2), trust[:, None]], dim=1)
    found = _on_cells(found, height, width)
    return found[:, :2], found[:, 2:]


def _on_cells(found: Tensor, height: int, width: int) -> Tensor:
    """(N, C, seeds) as an image, with each seed's values in its 2×2 cells."""
    found = found.unflatten(2, (-(-height // 2), -1))
    return functional.interpolate(found, scale_factor=2)[..., :height, :width]


@fused
def _misfit(guess: Tensor, first: Tensor, warped: Tensor) -> Tensor:
    """The error in detail around each cell that stays in the frame, as a share of the contrast."""
    a, b = filters.padded(first, 2), filters.padded(warped, 2)
    sums = filters.cell_mean(torch.cat([(a - b).abs(), a.abs() + b.abs()], dim=1))
    error, contrast = filters.window_mean(sums, 3).chunk(2, dim=1)
    return error * inside(guess) / (contrast + 2 * _FLAT)


def _peaks(scores: Tensor) -> tuple[Tensor, Tensor]:
    """Where each map of (N, n, H, W) is highest, as (N, 2, n), and its lead over other peaks."""
    places, leads = [], []
    for axis in (2, 3):
        profile = as_integers(scores).amax(dim=axis).view(scores.dtype).float()
        best, place = profile.max(dim=2)
        distances = (torch.arange(profile.shape[2], device=scores.device) - place[..., None]).abs_()
        places.append(place)
        leads.append(best - profile.masked_fill_(distances <= _REACH, -1).amax(dim=2))
    return torch.stack(places, dim=1), torch.minimum(*leads)


def _closeness(these: Tensor, those: Tensor) -> Tensor:
    """(N, n, m), from places (N, 2, n) and (N, 2, m): 1 at no distance, and ¼ at _SPREAD."""
    x, y = (these[:, axis, :, None] - those[:, axis, None] for axis in (0, 1))
    return _falloff(x, y)


@fused
def _falloff(x: Tensor, y: Tensor) -> Tensor:
    return 1 / (1 + (x.square() + y.square()) * _SPREAD**-2).square()


def match_nearby(level: Level, guess: Tensor, warped: Tensor) -> Tensor:
    """`guess`, moved by the few whole pixels that best match the detail around each cell."""
    return _least_cost(guess, _shifted_errors(warped, level.first[:, :1]))


@fused_by_cell
def _shifted_errors(warped: Tensor, first: Tensor) -> Tensor:
    moved = torch.cat(filters.shifted(warped, _SHIFTS, 1), dim=1)
    return filters.cell_mean((moved - first).abs())


@fused
def _least_cost(guess: Tensor, errors: Tensor) -> Tensor:
    """Of shifts that are as good, the shortest are taken, and their mean."""
    shifts = warping.vectors(guess, _SHIFTS)
    costs = filters.box(errors, 1)[:, :, None] + 1e-4 * shifts.abs().sum(dim=2, keepdim=True)
    chosen = (costs <= costs.amin(dim=1, keepdim=True) + _ROUNDING).float()
    return guess + (chosen * shifts).sum(dim=1) / chosen.sum(dim=1)
