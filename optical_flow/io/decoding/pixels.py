"""From pixels as a file stores them, (H, W, C) of any type, to upright, opaque RGB."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

if TYPE_CHECKING:
    from av import VideoFormat

WHITE = 2**16 - 1


@dataclass(frozen=True)
class Orientation:
    """How to set a picture upright: exchange its axes, and then reverse them."""

    transpose: bool = False
    flip_x: bool = False
    flip_y: bool = False

    @classmethod
    def from_exif(cls, tag: object) -> Self:
        """From the Orientation tag of EXIF and TIFF. An unknown value means upright."""
        return cls(tag in (5, 6, 7, 8), tag in (2, 3, 6, 7), tag in (3, 4, 7, 8))

    @classmethod
    def from_matrix(cls, a: int, b: int, c: int, d: int) -> Self:
        """From a video's display matrix, which takes (x, y) to (ax + cy, bx + dy)."""
        return cls(True, c < 0, b < 0) if abs(b) > abs(a) else cls(False, a < 0, d < 0)

    def apply(self, pixels: np.ndarray) -> np.ndarray:
        pixels = pixels.swapaxes(0, 1) if self.transpose else pixels
        return pixels[:: -1 if self.flip_y else 1, :: -1 if self.flip_x else 1]


@dataclass(frozen=True)
class Levels:
    """The stored values that are black and white.

    Cameras put 10, 12 or 14 bits into 16, and floats come on any scale. So each level is the
    nearest power of four that holds the data, and stays put while the brightness varies.
    """

    black: float = 0
    white: float = 0

    def holding(self, pictures: Iterable[np.ndarray]) -> "Levels":
        """These levels, widened if the pictures pass them."""
        black, white = self.black, self.white
        for pixels in pictures:
            color, alpha = _split(pixels)
            counted = np.isfinite(color) if alpha is None else np.isfinite(color) & (alpha > 0)
            values = color if counted.all() else color[counted]
            low, high = float(values.min(initial=0)), float(values.max(initial=0))
            black = min(black, -_power_of_four(-low))
            if pixels.dtype.kind == "f":
                white = max(white, _power_of_four(high))
            else:
                white = max(white, _power_of_four(max(high + 1, 256)) - 1)
        return Levels(black, white)

    def stretch(self, pixels: np.ndarray) -> np.ndarray:
        """`pixels` as uint16, from black to white. Nothing finite is clipped, and NaN is black."""
        if pixels.dtype == np.uint16 and self == Levels(0, WHITE):
            return pixels
        color, alpha = _split(pixels)
        levels = self.holding([pixels])
        planes = [(color.astype(float) - levels.black) / (levels.white - levels.black or 1)]
        if alpha is not None:
            planes.append(alpha / (1 if alpha.dtype.kind == "f" else np.iinfo(alpha.dtype).max))
        unit = np.nan_to_num(np.dstack(planes), copy=False).clip(0, 1)
        return np.rint(unit * WHITE).astype(np.uint16)


def _power_of_four(value: float) -> float:
    return 4.0 ** min(math.ceil(math.log2(value) / 2), 511) if value > 0 else 0.0


def _split(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    return (pixels, None) if pixels.shape[-1] % 2 else (pixels[..., :-1], pixels[..., -1:])


def as_rgb(pixels: np.ndarray, size: tuple[int, int] | None) -> np.ndarray:
    """uint8 or uint16 pixels as RGB of a (width, height), laid over mid-grey if they have alpha.

    On that backdrop what is hidden cannot move, and both black and white shapes show.
    """
    image, alpha = _split(pixels)
    white = np.iinfo(pixels.dtype).max
    if alpha is not None and alpha.min() < white:
        grey = np.float32((white + 1) // 2)
        image = np.rint(grey + (image - grey) * (alpha / np.float32(white))).astype(pixels.dtype)
    if size is not None and image.shape[1::-1] != tuple(size):
        image = _resized(image, *size)
    return image.repeat(3, axis=2) if image.shape[-1] == 1 else np.array(image, order="C")


def _resized(image: np.ndarray, width: int, height: int) -> np.ndarray:
    """One axis at a time, since OpenCV averages properly only if neither axis grows."""
    import cv2

    for size in ((width, image.shape[0]), (width, height)):
        shrinks = size[0] * size[1] < image.shape[0] * image.shape[1]
        image = cv2.resize(
            image, size, interpolation=cv2.INTER_AREA if shrinks else cv2.INTER_CUBIC
        )
    return np.atleast_3d(image)


def one_field(pixels: np.ndarray) -> np.ndarray:
    """An interlaced frame, which shows two instants, with its odd lines made from the even ones."""
    even = pixels[::2].astype(np.uint32)
    between = (even + np.concatenate([even[1:], even[-1:]]) + 1) // 2
    pixels = pixels.copy()
    pixels[1::2] = between[: len(pixels) // 2]
    return pixels


def depth(stored: "VideoFormat") -> int:
    """The bits in a channel of an FFmpeg pixel format."""
    return max(component.bits for component in stored.components)


def has_alpha(stored: "VideoFormat") -> bool:
    return stored.has_palette or len(stored.components) in (2, 4)


def rgb_format(stored: "VideoFormat") -> str:
    """The name of the packed RGB format that loses nothing of an FFmpeg pixel format."""
    if has_alpha(stored):
        return "rgba64le" if depth(stored) > 8 else "rgba"
    return "rgb48le" if depth(stored) > 8 else "rgb24"
