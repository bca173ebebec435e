"""Training pairs whose layers are cut from the video, and moved in a known way.

The flow parts a real pair into texture and noise, and these are put together again. Scale, colour,
light and speed are varied, so that one video teaches what holds in others.
"""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from optical_flow.devices import constant
from optical_flow.imaging import filters, warping
from optical_flow.learner.training_pairs import TrainingPair
from optical_flow.learner.training_pairs.draws import Draws

SIZE = 96  # pixels

_WAVES = 4
_FREQUENCY = 11.0  # the most radians of a wave across the frame
_STEEPEST = 6.0  # pixels: the most by which a term of a layer's flow varies across the frame
_COVER_LEVEL = 1.5  # a layer covers the places where its waves add up to about this or more
_RIPPLES, _ROUGHNESS = 6, 0.6  # the frequency and height of finer waves, which fray the outlines
_THIN, _STILL_CAMERA, _GREY = 0.35, 0.12, 0.2  # the shares of layers and of pairs that are so
_NOISE = 0.85  # a frame's noise, over that of a frame less an interpolated one
_EDGE_SHIFT = 3.0  # pixels
_PREVIOUS_ERRORS = 0.04, 0.8  # as shares of another motion
_LAYERS = 4
_SPEEDS = 0.4, 24.0  # pixels a frame
_SCALES = 0.8, 2.5  # the video's pixels to one of the pair
_WITH_PREVIOUS = 0.4  # the share of pairs that come with a previous flow


def collage(first: Tensor, noise: Tensor, number: Tensor) -> TrainingPair:
    """The training pair with this number: layers of a real frame's texture, under its noise.

    `first` is (1, 3, H, W), and `noise` is the next frame's difference from it, along the flow.
    """
    random = Draws(number)
    here = warping.coordinates(SIZE, SIZE, number.device) - SIZE / 2
    flows = _motions(random, here, _LAYERS)
    # Each layer is at rest in the second frame, and the first looks it up through its flow.
    places = torch.stack([here + flows, here.expand_as(flows)], dim=2)
    shades = _textures(random, torch.add(first, noise, alpha=0.5), places)
    shades = _recolored(random, shades)
    frames, truth, depths = _composite(random, shades, flows, places / SIZE)
    frames = _photographed(random, frames, here / SIZE)

    pixel = warping.pixel_size(noise)
    middles = random.uniform(2, 2, 1, 1) * (1 / pixel - SIZE / 2).clamp(min=0) + 1 / pixel
    windows = (middles.floor() + 0.5 + here) * pixel - 1
    one, other = _read(noise, windows, "nearest")
    # Windows of a small frame coincide, so one is turned to keep the two noises apart.
    frames += _NOISE * torch.stack([one, other.flip(1, 2)])

    change, shift = (_motions(random, here, 1) for _ in range(2))
    # The previous flow is always off, and so are its edges. A network that has learned to copy it
    # falls further behind the motion with every frame.
    previous = warping.warp(filters.box(truth, 1), shift.clamp(-_EDGE_SHIFT, _EDGE_SHIFT))
    previous += change * random.log_uniform(*_PREVIOUS_ERRORS)
    previous *= random.chance(_WITH_PREVIOUS)
    return TrainingPair(frames[:1], frames[1:], previous, truth, warping.hidden(depths, truth))


def _motions(random: Draws, here: Tensor, layers: int) -> Tensor:
    """A flow for each layer: affine, with some waves, and relative to the background's."""
    unit, speed = here / SIZE, random.log_uniform(*_SPEEDS)
    bending = _waves(random, unit, _WAVES) * (random.uniform() ** 2 / 5)
    deformations = torch.cat([unit * random.uniform().abs(), bending])
    deformations *= speed.clamp(max=_STEEPEST)
    basis = torch.cat([speed.expand_as(unit[:1]), deformations])
    terms = random.uniform(layers, 2, len(basis))
    camera = terms[:1] * ~random.chance(_STILL_CAMERA)
    terms = torch.cat([camera, camera + terms[1:] * random.log_uniform(0.25, 1.3)])
    return (terms @ basis.flatten(1)).view(layers, 2, SIZE, SIZE)


def _textures(random: Draws, texture: Tensor, places: Tensor) -> Tensor:
    """(layers, 3, 2, SIZE, SIZE): a turned and scaled part of the texture, in both frames.

    Bilinear values would be blurred by their place between pixels, which gives the flow away.
    """
    layers, (x, y) = len(places), places.flatten(2, 3).unbind(dim=1)
    turn, scale = random.uniform(layers, 1, 1) * math.pi, random.log_uniform(*_SCALES, layers, 1, 1)
    cos, sin = scale * turn.cos(), scale * turn.sin()
    grid = torch.stack([x * cos - y * sin, x * sin + y * cos], dim=1) * warping.pixel_size(texture)
    grid += 0.8 * random.uniform(layers, 2, 1, 1)
    return _read(texture, grid, "bicubic").unflatten(2, (2, SIZE))


def _recolored(random: Draws, shades: Tensor) -> Tensor:
    """With another contrast, saturation, tint and mean colour: for each layer, or one for all."""
    draws = random.uniform(len(shades), 7, 1, 1, 1)
    draws = torch.where(random.chance(0.5), draws[:1], draws)
    contrast, saturation, tint, brightness, hue = draws.split([1, 1, 2, 1, 2], dim=1)
    mean = shades.mean(dim=(2, 3, 4), keepdim=True)
    luma, chroma = (shades - mean).split([1, 2], dim=1)
    gain = 0.063 * 3.2**contrast / (luma.std(dim=(2, 3, 4), keepdim=True) + 0.02)
    chroma = chroma * (1.2 * 2.4**saturation) + luma * (0.3 * tint)
    mean = mean.lerp(torch.cat([0.4 + brightness / 4, hue / 10], dim=1), random.uniform().abs())
    return torch.addcmul(mean, torch.cat([luma, chroma], dim=1), gain)


def _composite(
    random: Draws, shades: Tensor, flows: Tensor, places: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Both frames, the first one's flow, and the number of the layer seen at each pixel of both."""
    shades = shades.transpose(1, 2)
    frames, flow, depths = shades[0], flows[0], torch.zeros_like(shades[0, :, :1])
    for layer in range(1, len(shades)):
        relief = _waves(random, places[layer], _WAVES).sum(dim=0)
        ripples = _waves(random, places[layer] * _RIPPLES, _WAVES).sum(dim=0)
        relief = relief.addcmul_(ripples, _ROUGHNESS * random.uniform() ** 2)[:, None]
        # A thin layer is a band along a contour of the relief.
        band = 0.65 + 0.35 * random.uniform() - (2 * relief - 1).abs_()
        height = torch.where(random.chance(_THIN), band, relief - _COVER_LEVEL)
        cover = height.sub_(0.8 * random.uniform()).mul_(8).add_(0.5).clamp_(0, 1)
        frames = frames.lerp(shades[layer], cover)
        flow = torch.where(cover[0] > 0.5, flows[layer], flow)
        depths.masked_fill_(cover > 0.5, layer)
    return frames, flow[None], depths


def _photographed(random: Draws, frames: Tensor, unit: Tensor) -> Tensor:
    """Under a light that changes, with a sensor's noise, and now and then in grey."""
    flicker = random.log_uniform(0.002, 0.08) * random.chance(0.6)
    frames = frames * (1 + flicker * _waves(random, unit, 2)[:, None])
    frames.addcmul_(constant(_white_noise, on=frames.device), random.log_uniform(5e-4, 0.015))
    frames[:, 1:] *= ~random.chance(_GREY)
    return frames


def _white_noise() -> np.ndarray:
    return np.random.default_rng(0).standard_normal((2, 3, SIZE, SIZE))


def _waves(random: Draws, places: Tensor, count: int) -> Tensor:
    """So many plane waves at `places`, which are (2, …)."""
    slopes, phases = _FREQUENCY * random.uniform(count, 2), math.pi * random.uniform(count, 1)
    return torch.addmm(phases, slopes, places.flatten(1)).sin_().unflatten(1, places.shape[1:])


def _read(image: Tensor, grids: Tensor, mode: str) -> Tensor:
    """The image on each grid, and mirrored beyond its edges."""
    images = image.expand(len(grids), -1, -1, -1)
    return functional.grid_sample(images, grids.movedim(1, 3), mode, "reflection", False)
