"""Short clips of layers that move, bend and hide each other, with their exact flow."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from optical_flow.imaging import warping
from optical_flow.synthetic import materials
from optical_flow.synthetic.camera import photograph

FRAMES = 3
_WAVES = 4
_DRIVING = 0.35  # the share of clips that are filmed along a street
_MOST_GROWTH = 0.6  # by which anything is magnified from one frame to the next


@dataclass(frozen=True)
class Clip:
    """FRAMES images, and the truth about each pair, on its earlier image."""

    images: Tensor
    """(FRAMES, 3, H, W) RGB in [0, 1]."""
    flows: Tensor
    """(FRAMES − 1, 2, H, W)."""
    hidden: Tensor
    """(FRAMES − 1, 1, H, W): whether a pixel is covered in the next image, or has left it."""
    objects: Tensor
    """(FRAMES − 1, 1, H, W): whether a pixel moves apart from the background."""

    def mirrored(self, axis: int) -> "Clip":
        """With x (axis 0) or y (axis 1) reversed."""
        clip = Clip(*(x.flip(-1 - axis) for x in vars(self).values()))
        clip.flows[:, axis] *= -1
        return clip


class _Approach(NamedTuple):
    """A layer's motion along the line of sight, which magnifies it about a focus."""

    focus: Tensor
    planes: Tensor
    """(K, 3): the inverse depths of K planes, as affine functions of the place less the focus."""
    rates: Tensor
    """(FRAMES − 1, 1, 1): the growth in each pair, at an inverse depth of 1."""

    def nearness(self, places: Tensor) -> Tensor:
        """The inverse depth of the nearest plane."""
        return self.by_plane(places).amax(dim=1, keepdim=True).clamp_(0, 1)

    def by_plane(self, places: Tensor) -> Tensor:
        """The inverse depth of each plane."""
        return self.planes[:, :2] @ (places - self.focus) + self.planes[:, 2:]


class Studio:
    """Films clips from a stock of random pictures and silhouettes."""

    def __init__(self, rng: np.random.Generator, stock: int) -> None:
        self._rng = rng
        self._pictures = [
            torch.from_numpy(materials.picture(rng)).permute(2, 0, 1).contiguous()[None]
            for _ in range(stock)
        ]
        self._silhouettes = [
            torch.from_numpy(materials.silhouette(rng))[None, None] for _ in range(stock)
        ]

    def film(self, height: int, width: int) -> Clip:
        rng, extent = self._rng, (height * width) ** 0.5
        pixels = warping.coordinates(height, width, torch.device("cpu")).flatten(1)
        speed = np.exp(rng.uniform(np.log(0.5), np.log(extent / 3.5)))
        unsteadiness = np.exp(rng.uniform(-3.5, 0.5))
        pan = _motion(rng, speed * rng.choice([0, 0.5, 1], p=[0.12, 0.38, 0.5]), unsteadiness)
        independence = speed * np.exp(rng.uniform(-1.5, 0.2))
        darting = 0.35 if rng.random() < 0.3 else 0  # the share of objects that are very fast
        palette, pictures = _palette(rng), rng.integers(len(self._pictures), size=3)

        # Video sometimes repeats a frame.
        moving = rng.random((FRAMES - 1, 1, 1)) > 0.02
        # A camera that drives along a street sees the ground, and walls to both sides.
        driving, size = rng.random() < _DRIVING, np.array([[width], [height]])
        horizon = _tensor(rng.uniform(0.2, 0.8, (2, 1)) * size)
        rates = _tensor(moving * _MOST_GROWTH * rng.random() * rng.choice([1, 1, 1, 1, -0.55]))
        if driving:
            pan, independence = pan * rng.random() ** 3, independence * rng.random()

        images = torch.zeros(FRAMES, 3, height * width)
        flows = torch.zeros(FRAMES - 1, 2, height * width)
        owners, owner = torch.zeros(FRAMES, 1, height * width), 0
        for layer in range(rng.integers(2, 7) if driving else rng.integers(1, 8)):
            middle = _tensor(rng.uniform(0, 1, (2, 1)) * size)
            # Some layers move with the one below, since not every edge is that of a motion.
            if layer == 0 or rng.random() < 0.8:
                motion, owner = pan, layer
                if layer:
                    own = (
                        extent * rng.uniform(0.08, 0.35) if rng.random() < darting else independence
                    )
                    motion = pan * rng.uniform(0.7, 1.5) + _motion(rng, own, unsteadiness)
                approach = None
                if driving or rng.random() < 0.3 * darting:
                    focus = driving * (horizon - middle) / extent
                    oncoming = _tensor(moving * _MOST_GROWTH * rng.uniform(0.2, 1))
                    growth = oncoming if layer and rng.random() < 0.5 else rates
                    approach = _Approach(focus, _planes(rng, driving and not layer), growth)
                start = (pixels - middle) / extent
                places, moves = _trace(rng, start, moving * motion / extent, approach)
                if approach and driving and not layer:
                    images = self._street(approach, places, extent)
                    flows = moves * extent
                    continue
            else:
                places = places + _tensor(rng.normal(0, 0.3, (2, 1)))
            if rng.random() < 0.6:
                palette = _palette(rng)
            picture = self._pictures[rng.choice(pictures)]
            zoom = extent * np.exp(rng.uniform(-0.9, 0.6) + 0.5 * driving) * 2 / materials.SIZE
            turn, offset = _turn(rng, zoom), _tensor(rng.uniform(-1, 1, (2, 1)))
            texture = _read(picture, turn @ places + offset)
            if layer and rng.random() < (0.5 if driving else 0.1):  # it reflects other things
                slides = _tensor(rng.normal(0, np.exp(rng.uniform(-3, 0)), (FRAMES, 2, 1)))
                reflection = _read(self._pictures[pictures[0]], turn @ places + slides)
                texture = texture.lerp(reflection, rng.uniform(0.15, 0.6))
            shades = palette[:, :3] @ texture + palette[:, 3:]
            shades *= 1 + _tensor(rng.normal(0, 0.03 * rng.random() ** 3, (FRAMES, 1, 1)))
            cover = torch.ones_like(owners)
            if layer and driving and rng.random() < 0.6:  # a vehicle, as a rounded box
                sides = _tensor(
                    np.exp(rng.uniform(-2.6, -1.5) + rng.uniform([0, -0.5], 0.4)[:, None])
                )
                radius = (places / sides).square_().square_().sum(dim=1, keepdim=True).pow_(0.25)
                cover = (1 - radius).mul_(extent * sides.min()).add_(0.5).clamp_(0, 1)
            elif layer:
                silhouette = self._silhouettes[rng.integers(len(self._silhouettes))]
                smallness = np.exp(rng.uniform(-0.2, 1.6) + 0.4 * driving)
                cover = _read(silhouette, _turn(rng, smallness) @ places, "zeros")
            images.lerp_(shades, cover)
            solid = cover.gt_(0.5)
            flows.lerp_(moves * extent, solid[:-1])
            owners = torch.maximum(owners, solid * owner)

        images, flows, owners = (x.unflatten(2, (height, width)) for x in (images, flows, owners))
        images = photograph(rng, images, flows)
        return Clip(images, flows, warping.hidden(owners, flows), owners[:-1] > 0)

    def _street(self, approach: _Approach, places: Tensor, extent: float) -> Tensor:
        """The shades of a street's ground, walls and end, whose textures run toward the focus."""
        rng = self._rng
        plane = approach.by_plane(places).max(dim=1, keepdim=True).indices
        x, y = (places - approach.focus).split(1, dim=1)
        distance = x.hypot(y).add_(0.02)
        bearing = torch.where(plane == 0, x / y.clamp(min=1e-3), y / x.abs().clamp(min=1e-3))
        polar = torch.cat([bearing.atan(), distance.log()], dim=1) * 0.3
        shades = torch.zeros(FRAMES, 3, places.shape[-1])
        for index in range(len(approach.planes)):
            stretch = _tensor(np.array([[1], [np.exp(rng.uniform(-1, 0.5))]]))
            zoom = extent * np.exp(rng.uniform(-0.3, 1.2)) * 2 / materials.SIZE
            where = places * 0.4 if index == 3 else polar * stretch
            picture = self._pictures[rng.integers(len(self._pictures))]
            texture = _read(picture, zoom * where + _tensor(rng.uniform(-1, 1, (2, 1))))
            palette, plain = _palette(rng), index in (0, 3) and rng.random() < 0.6
            shade = palette[:, :3] @ texture * (0.25 if plain else 1) + palette[:, 3:]
            if index == 0:
                for lane in rng.uniform(-0.4, 0.4, rng.integers(7)):
                    beside = (polar[:, :1] - lane).abs_().sub_(rng.uniform(0.001, 0.008))
                    paint = beside.mul_(distance * (-extent / 0.3)).add_(0.5).clamp_(0, 1)
                    shade.lerp_(shade.new_tensor(rng.uniform(0.1, 1)), paint)
                shadows = _read(picture, polar * rng.uniform(0.05, 0.3))[:, :1]
                shade *= 1 - rng.uniform(0, 0.7) * (6 * shadows - rng.uniform(0, 12)).sigmoid_()
            shades = torch.where(plane == index, shade, shades)
        return shades


def _tensor(values: np.ndarray) -> Tensor:
    return torch.tensor(values, dtype=torch.float32)


def _motion(rng: np.random.Generator, speed: float, unsteadiness: float) -> np.ndarray:
    """(FRAMES − 1, 2, 6 + _WAVES): each pair's flow, in the basis of `_trace`."""
    linear, quadratic, waves = rng.random(3) ** [1.3, 2, 3] * [1.0, 0.6, 0.9]
    scales = speed * 0.7 * np.repeat([1, linear, quadratic, waves], [1, 2, 3, _WAVES])
    changes = unsteadiness * rng.normal(size=(FRAMES - 1, 2, len(scales)))
    return scales * (rng.normal(size=(2, len(scales))) + changes) / np.hypot(1, unsteadiness)


def _planes(rng: np.random.Generator, street: bool) -> Tensor:
    """The planes of an `_Approach`: a street's ground, walls and end, or one slanted face."""
    if not street:
        return _tensor(np.array([[*rng.normal(0, 0.4, 2), rng.uniform(0.4, 1)]]))
    ground, left, right, end = rng.uniform([0.7, 0, 0, 0], [2.5, 0.8, 0.8, 0.12])
    return _tensor(np.array([[0, ground, 0], [-left, 0, 0], [right, 0, 0], [0, 0, end]]))


def _trace(
    rng: np.random.Generator, pixels: Tensor, motion: np.ndarray, approach: _Approach | None
) -> tuple[Tensor, Tensor]:
    """Where the point at each pixel of each frame is in the last one, and its flow on the way."""
    numbers = rng.normal(0, 1, (_WAVES, 2)) * np.exp(rng.uniform(0.7, 2.7, (_WAVES, 1)))
    waves, phases = _tensor(numbers), _tensor(rng.uniform(0, 7, (_WAVES, 1)))
    heights = _tensor(4 / np.linalg.norm(numbers, axis=1, keepdims=True).clip(4))
    # Steeper flow than this would fold the layer over.
    limits = np.repeat([np.inf, 0.2, 0.1, 0.02], [1, 2, 3, _WAVES])
    places, moves = pixels[None], []
    for pair, coefficients in enumerate(_tensor(motion.clip(-limits, limits))):
        x, y = places.split(1, dim=1)
        basis = [places, places * places, x * y, heights * (waves @ places + phases).sin()]
        move = coefficients[:, 1:] @ torch.cat(basis, dim=1) + coefficients[:, :1]
        if approach:
            move += approach.rates[pair] * approach.nearness(places) * (places - approach.focus)
        moves.append(move[-1])
        places = torch.cat([places + move, pixels[None]])
    return places, torch.stack(moves)


def _turn(rng: np.random.Generator, scale: float) -> Tensor:
    angle = rng.uniform(0, 2 * np.pi) if rng.random() < 0.8 else rng.normal(0, 0.05)
    cos, sin = scale * np.cos(angle), scale * np.sin(angle)
    return _tensor(np.array([[cos, -sin], [sin, cos]]))


def _palette(rng: np.random.Generator) -> Tensor:
    """(3, 4): the affine map from a picture's values to RGB."""
    contrast, saturation = np.exp(rng.uniform(-4, -1.4)), rng.uniform(0, 1.3)
    mixing = 1 / 3 + saturation * (np.eye(3)[rng.permutation(3)] - 1 / 3)
    tint = np.exp(rng.normal(0, 0.25 * saturation, (3, 1)))
    return _tensor(tint * np.hstack([contrast * mixing, np.full((3, 1), rng.uniform(0.1, 0.7))]))


def _read(image: Tensor, places: Tensor, padding: str = "reflection") -> Tensor:
    grid = places.transpose(1, 2)[None]
    values = functional.grid_sample(image, grid, padding_mode=padding, align_corners=False)
    return values[0].transpose(0, 1)
