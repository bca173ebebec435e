"""The periodic textures of the generated streams: squares of brightness, with white at 1."""

from collections.abc import Callable

import numpy as np


def random_field(rng: np.random.Generator, side: int, slope: float) -> np.ndarray:
    """Gaussian noise of unit variance whose amplitude falls as frequency to the power `slope`."""
    frequency = np.hypot(np.fft.fftfreq(side)[:, None], np.fft.rfftfreq(side))
    white = np.fft.rfft2(rng.standard_normal((side, side)))
    values = np.fft.irfft2(white / (frequency + 0.01) ** slope)
    return (values - values.mean()) / values.std()


def clouds(rng: np.random.Generator, side: int) -> np.ndarray:
    """Power-law noise of uneven contrast, crossed by sharp edges as natural images are."""
    grain = random_field(rng, side, rng.uniform(0.8, 1.6))
    grain *= np.exp(0.6 * random_field(rng, side, 3.0).clip(-3, 1))
    patches = np.sign(random_field(rng, side, 2.5))
    texture = rng.uniform(0.35, 0.65) + rng.uniform(0.04, 0.12) * grain
    return texture + rng.uniform(0.0, 0.1) * patches


def cells(rng: np.random.Generator, side: int) -> np.ndarray:
    """Patches of nearly flat brightness, in which motion shows at the edges alone."""
    patch = sum(2**bit * (random_field(rng, side, 4.0) > 0) for bit in range(3))
    return rng.uniform(0.2, 0.8, 8)[patch] + 0.01 * random_field(rng, side, 1.5)


def dots(rng: np.random.Generator, side: int) -> np.ndarray:
    """Stripes, along which motion is ambiguous, with scattered dots that settle it."""
    stripes = np.tanh(3 * np.sin(_wave(rng, side, rng.uniform(0, np.pi), rng.uniform(12, 24))))
    spots = rng.random((side, side)) < 0.01
    for axis in (0, 1):
        spots = spots | np.roll(spots, 1, axis) | np.roll(spots, -1, axis)
    texture = rng.uniform(0.4, 0.6) + rng.uniform(0.08, 0.16) * stripes
    return np.where(spots, rng.choice([0.15, 0.85]), texture)


def weave(rng: np.random.Generator, side: int) -> np.ndarray:
    """Crossed threads of uneven brightness: a pattern that nearly repeats itself."""
    angle, period = rng.uniform(0, np.pi), rng.uniform(6, 12)
    warp, weft = (np.sin(_wave(rng, side, angle + turn, period)) for turn in (0, np.pi / 2))
    threads = np.maximum(warp, weft) - 0.4
    texture = rng.uniform(0.4, 0.6) + rng.uniform(0.15, 0.25) * threads
    return texture + 0.06 * random_field(rng, side, 1.5)


PATTERNS: dict[str, Callable[[np.random.Generator, int], np.ndarray]] = {
    pattern.__name__: pattern for pattern in (clouds, cells, dots, weave)
}


def tinted(grey: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """RGB with a cast, a hue that follows the brightness, and patches of another hue."""
    cast, following, other = rng.uniform(-1, 1, (3, 3))
    patches = np.tanh(2 * random_field(rng, len(grey), 2.5))
    detail = (grey - grey.mean())[..., None]
    return (
        grey[..., None] + 0.15 * cast + 0.4 * following * detail + 0.08 * other * patches[..., None]
    )


def _wave(rng: np.random.Generator, side: int, angle: float, period: float) -> np.ndarray:
    """The phase of a gently bent wave, with whole numbers of cycles across and down."""
    across, down = np.rint(side / period * np.array([np.cos(angle), np.sin(angle)]))
    ramp = 2 * np.pi * np.arange(side) / side
    return across * ramp + down * ramp[:, None] + 0.7 * random_field(rng, side, 5.0)
