"""Self-supervision: training pairs with known motion, made from the video at hand.

Lowering the warp error of real frames teaches a network to follow their noise. So the flow is used
to part a real pair into texture and noise, and these are put together again under a known motion.
"""

import math
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from optical_flow.imaging import filters, warping

SIZE = 96  # pixels
LEVELS = 3

_LAYERS, _WAVES = 3, 4
_SLOWEST, _FASTEST = 0.3, 12.0  # pixels a frame
_FREQUENCY = 11.0  # the most radians of a wave across the frame
_COVER_LEVEL = 1.2  # a layer covers the places where its waves add up to more than this
_RIPPLES, _ROUGHNESS = 6, 0.6  # the frequency and height of finer waves, which fray the outlines
_BENDING = 0.2  # the most speed in the waves of a flow, as a share of the rest
_ZOOM = 1.1
_NOISE = 0.85  # a frame's noise, over that of a frame less an interpolated one
_WITH_PREVIOUS = 0.8  # the share of pairs that come with a previous flow
_EDGE_SHIFT = 3.0  # pixels
_PERIOD = 2**31


@dataclass(frozen=True)
class TrainingPair:
    """Two (1, 3, SIZE, SIZE) frames, and the truth about them."""

    first: Tensor
    second: Tensor
    previous: Tensor
    """A flow that differs from the truth as the video's flows do from each other, or more."""
    flow: Tensor
    hidden: Tensor
    noise: Tensor
    """The variance of the noise in luma: the least in any window, since noise is everywhere."""


@cache
def multipliers(device: torch.device) -> Tensor:
    """Integers made from square roots. The CPU takes the roots, since devices round them apart."""
    roots = torch.arange(2, 2048, 4, dtype=torch.float32, device="cpu").sqrt().frac()
    return (roots * _PERIOD).long().to(device)


class _Uniform:
    """Numbers in [−1, 1) from an integer on the device: multiples of square roots, scrambled."""

    def __init__(self, number: Tensor) -> None:
        turns = multipliers(number.device) * (number % _PERIOD) % _PERIOD
        self._left = (turns * (turns % 1021 + 1) % _PERIOD).float() * (2 / _PERIOD) - 1

    def __call__(self, *shape: int) -> Tensor:
        count = math.prod(shape)
        drawn, self._left = self._left[:count], self._left[count:]
        return drawn.view(shape)


def training_pair(
    first: Tensor, second: Tensor, flow: Tensor, previous: Tensor, number: Tensor
) -> TrainingPair:
    """The training pair with this number, from two frames, their flow and the flow before it."""
    uniform = _Uniform(number)
    pixel = warping.pixel_size(first)
    here = warping.coordinates(SIZE, SIZE, first.device) - SIZE / 2
    # One window of the pair for each layer's texture, and one for each frame's noise.
    middles = uniform(_LAYERS + 2, 2, 1, 1) * (1 / pixel - SIZE / 2).clamp(min=0) + 1 / pixel
    windows = _folded((middles.floor() + 0.5 + here) * pixel - 1)
    moves = _read(flow, windows)
    before = _read(first, windows)
    difference = _without_outliers(_read(second, windows + moves * pixel) - before)
    textures = (before + difference / 2)[:_LAYERS]
    # Windows of a small frame coincide, so one is turned to keep the two noises apart.
    noise = _NOISE * torch.stack([difference[-2], difference[-1].flip(1).transpose(1, 2)])

    frames, truth, depths = _composite(textures, _motions(uniform, here), here, uniform)
    frames += noise
    drift = _read(previous, windows[:1]) - moves[:1]
    # Motion that has been steady may yet change, so the previous flow is not always to be trusted.
    drift += _motions(uniform, here)[:1] * uniform(1).clamp(min=0) ** 2
    # Nor are its edges in the right place.
    shifted = warping.warp(
        filters.box(truth, 1), _motions(uniform, here)[:1].clamp(-_EDGE_SHIFT, _EDGE_SHIFT)
    )
    has_previous = uniform(1) < 2 * _WITH_PREVIOUS - 1
    hidden = warping.hidden(depths, truth)
    variance = _NOISE**2 * difference[:, 0].var(dim=(1, 2)).amin()
    return TrainingPair(
        frames[:1], frames[1:], (shifted + drift) * has_previous, truth, hidden, variance
    )


def _without_outliers(difference: Tensor) -> Tensor:
    """Clipped to three standard deviations of its bulk: the rest is occlusion, and not noise."""
    limit = 3 * 1.5 * difference.abs().sqrt().mean(dim=(2, 3), keepdim=True).square()
    return difference.clamp(-limit, limit)


def _motions(uniform: _Uniform, here: Tensor) -> Tensor:
    """A flow for each layer: affine, with some waves, and relative to the background's."""
    unit = here / SIZE
    speed = _SLOWEST * (_FASTEST / _SLOWEST) ** (uniform(1) / 2 + 0.5)
    waves = _waves(uniform(_WAVES, 3), unit)
    basis = torch.cat(
        [torch.ones_like(unit[:1]), unit * uniform(1).abs(), waves * uniform(1) ** 2 * _BENDING]
    )
    terms = uniform(_LAYERS, 2, len(basis)) * speed
    terms[1:] += terms[0]
    return (terms @ basis.flatten(1)).view(_LAYERS, 2, SIZE, SIZE)


def _composite(
    textures: Tensor, flows: Tensor, here: Tensor, uniform: _Uniform
) -> tuple[Tensor, Tensor, Tensor]:
    """Both frames, the first one's flow, and the number of the layer seen at each pixel of both."""
    # Each layer is at rest in the second frame, and the first looks it up through its flow.
    places = torch.stack([here + flows, here.expand_as(flows)], dim=2) / SIZE
    turn = uniform(_LAYERS, 1, 1, 1) * math.pi
    x, y = places.unbind(dim=1)
    turned = torch.stack([x * turn.cos() - y * turn.sin(), x * turn.sin() + y * turn.cos()], dim=1)
    shades = warping.sample(textures, _folded(turned.flatten(2, 3) * 2 / _ZOOM))
    shades = shades.unflatten(2, (2, SIZE)).transpose(1, 2)

    frames, flow, depths = shades[0], flows[0], torch.zeros_like(shades[0, :, :1])
    for layer in range(1, _LAYERS):
        relief = _waves(uniform(_WAVES, 3), places[layer]).sum(dim=0)
        ripples = _waves(uniform(_WAVES, 3), places[layer] * _RIPPLES).sum(dim=0)
        relief = relief.addcmul_(ripples, _ROUGHNESS * uniform(1) ** 2)[:, None]
        cover = relief.sub_(_COVER_LEVEL).mul_(8).add_(0.5).clamp_(0, 1)
        frames = frames.lerp(shades[layer], cover)
        flow = torch.where(cover[0] > 0.5, flows[layer], flow)
        depths.masked_fill_(cover > 0.5, layer)
    return frames, flow[None], depths


def _waves(numbers: Tensor, places: Tensor) -> Tensor:
    """Plane waves at `places`, (2, …), one for each row of `numbers`: two slopes and a phase."""
    phases = _FREQUENCY * numbers[:, :2] @ places.flatten(1) + math.pi * numbers[:, 2:]
    return phases.sin_().unflatten(1, places.shape[1:])


def _folded(grid: Tensor) -> Tensor:
    """Places outside an image, reflected into it."""
    return ((grid - 1) % 4 - 2).abs() - 1


def _read(image: Tensor, grids: Tensor) -> Tensor:
    return warping.sample(image.expand(len(grids), -1, -1, -1), grids)
