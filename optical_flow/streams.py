"""Generated video whose motion is known exactly.

A scene is a stack of textured layers. Positions are complex numbers x + iy, so a layer's pose is
the similarity u -> centre + turn * u from its own coordinates to the image's.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from optical_flow.frames import Frame

_TEXTURE_SIZE = 256
_FRAME_RATE = 25.0


@dataclass(frozen=True)
class _Layer:
    texture: np.ndarray  # periodic cubic-spline coefficients
    pose: Callable[[int], tuple[complex, complex]]  # frame -> (centre, turn)
    outline: Callable[[np.ndarray], np.ndarray]  # position -> distance inside the edge


def translation_stream(
    velocity: tuple[float, float] = (2.0, -1.0),
    *,
    frames: int = 100,
    size: tuple[int, int] = (128, 128),
    noise: float = 0.0,
    seed: int = 0,
) -> Iterator[Frame]:
    """A texture that slides by `velocity` = (u, v) pixels a frame; `size` is (width, height)."""
    rng = np.random.default_rng(seed)
    step = complex(*velocity)
    layer = _Layer(_texture(rng), lambda n: (n * step, 1), _everywhere)
    return _film([layer], frames, size, rng, noise=noise)


def layered_stream(
    *,
    frames: int = 200,
    size: tuple[int, int] = (128, 128),
    speed: float = 4.0,
    objects: int = 4,
    shake: float = 0.0,
    noise: float = 0.01,
    flicker: float = 0.02,
    seed: int = 0,
) -> Iterator[Frame]:
    """Textured shapes that wander, turn, zoom and hide each other before a moving background.

    `size` is (width, height) and `speed` the shapes' typical speed in pixels a frame. `shake` is
    the standard deviation of the camera's position in pixels, `noise` that of the sensor for
    white = 1, and `flicker` the relative amplitude of a light that drifts over the scene. A pixel
    is valid if its motion keeps it in the frame, even where another shape comes to hide it.
    """
    rng = np.random.default_rng(seed)
    extent, middle = min(size), complex(*size) / 2
    layers = [_Layer(_texture(rng), _wander(rng, middle, extent, speed / 2), _everywhere)]
    for _ in range(objects):
        home = complex(*(rng.uniform(0.2, 0.8, 2) * size))
        pose = _wander(rng, home, extent / 4, speed)
        layers.append(_Layer(_texture(rng), pose, _blob(rng, extent * rng.uniform(0.1, 0.22))))
    return _film(layers, frames, size, rng, shake=shake, noise=noise, flicker=flicker)


def _film(
    layers: Sequence[_Layer],
    frames: int,
    size: tuple[int, int],
    rng: np.random.Generator,
    *,
    shake: float = 0.0,
    noise: float = 0.0,
    flicker: float = 0.0,
) -> Iterator[Frame]:
    width, height = size
    if min(size) < 1:
        raise ValueError(f"size is (width, height), both positive, not {size}.")
    pixels = np.arange(width) + 1j * np.arange(height)[:, None]
    flow = valid = None
    camera = 0j
    for n in range(frames):
        image, moved = _render(layers, pixels + camera, n)
        camera = shake * complex(*rng.standard_normal(2))
        moved -= camera
        image *= 1 + flicker * np.sin(pixels.real / 23 + n) * np.cos(pixels.imag / 17 - n / 2)
        image += noise * rng.standard_normal(image.shape)
        yield Frame(np.rint(255 * image.clip(0, 1)).astype(np.uint8), n / _FRAME_RATE, flow, valid)
        motion = moved - pixels
        flow = np.stack([motion.real, motion.imag], axis=-1, dtype=np.float32)
        valid = (np.abs(moved.real - (width - 1) / 2) <= width / 2) & (
            np.abs(moved.imag - (height - 1) / 2) <= height / 2
        )


def _render(layers: Sequence[_Layer], pixels: np.ndarray, n: int) -> tuple[np.ndarray, np.ndarray]:
    """Frame n, and the place in frame n + 1 of the point that each of its pixels shows."""
    from scipy.ndimage import map_coordinates

    image, moved = np.zeros(pixels.shape), pixels.copy()
    for layer in layers:
        (centre, turn), (next_centre, next_turn) = layer.pose(n), layer.pose(n + 1)
        position = (pixels - centre) / turn
        cover = np.clip(layer.outline(position) + 0.5, 0, 1)
        seen = cover > 0
        where = [position.imag[seen], position.real[seen]]
        shade = map_coordinates(layer.texture, where, mode="grid-wrap", prefilter=False)
        image[seen] += cover[seen] * (shade - image[seen])
        moved = np.where(cover > 0.5, next_centre + next_turn * position, moved)
    return image, moved


def _texture(rng: np.random.Generator) -> np.ndarray:
    """Power-law noise of uneven contrast, crossed by sharp edges as natural images are."""
    frequency = np.hypot(np.fft.fftfreq(_TEXTURE_SIZE)[:, None], np.fft.rfftfreq(_TEXTURE_SIZE))

    def field(slope: float) -> np.ndarray:
        white = np.fft.rfft2(rng.standard_normal((_TEXTURE_SIZE, _TEXTURE_SIZE)))
        values = np.fft.irfft2(white / (frequency + 0.01) ** slope)
        return (values - values.mean()) / values.std()

    grain = field(rng.uniform(0.8, 1.6)) * np.exp(0.6 * field(3.0).clip(-3, 1))
    patches = np.sign(field(2.5))
    texture = rng.uniform(0.35, 0.65) + rng.uniform(0.04, 0.12) * grain
    return texture + rng.uniform(0.0, 0.1) * patches


def _wander(
    rng: np.random.Generator, home: complex, reach: float, speed: float
) -> Callable[[int], tuple[complex, complex]]:
    """A Lissajous path within `reach` of `home`, with a slow swing in angle and scale."""
    rates = speed / reach * rng.uniform(0.6, 1.4, 4)
    phases = rng.uniform(0, 2 * np.pi, 4)

    def pose(n: int) -> tuple[complex, complex]:
        x, y, zoom, angle = np.sin(rates * n + phases)
        return home + reach * complex(x, y), np.exp(complex(0.15 * zoom, 0.3 * angle))

    return pose


def _blob(rng: np.random.Generator, radius: float) -> Callable[[np.ndarray], np.ndarray]:
    lobes, depth = rng.integers(2, 6), rng.uniform(0.1, 0.3)
    return lambda u: radius * (1 + depth * np.cos(lobes * np.angle(u))) - np.abs(u)


def _everywhere(position: np.ndarray) -> np.ndarray:
    return np.ones(position.shape)
