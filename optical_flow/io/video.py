"""Reading a video from a file, a folder of images or a glob."""

import os
from collections.abc import Generator
from contextlib import closing
from functools import cache

import numpy as np

from optical_flow.imaging.frames import Frame
from optical_flow.io.decoding.paths import input_files
from optical_flow.io.decoding.pixels import as_rgb
from optical_flow.io.decoding.source import Sizing, Source, VideoError, VideoInfo


def video_info(path: str | os.PathLike[str]) -> VideoInfo:
    """Read the header at `path`, of anything that `read_video` reads.

    >>> writer = of.VideoWriter("clip.mp4")
    >>> writer.write(np.zeros((16, 32, 3), np.uint8))
    >>> writer.close()
    >>> of.video_info("clip.mp4").aspect
    Fraction(1, 1)
    """
    return _source(path, Sizing()).info()


def read_video(
    path: str | os.PathLike[str],
    *,
    size: tuple[int, int] | None = None,
    start: int = 0,
    max_pixels: int | None = None,
) -> Generator[Frame, None, None]:
    """Decode a video file, a GIF, a TIFF stack, or a folder or glob of images, a frame at a time.

    Images are upright (H, W, 3) RGB, laid over mid-grey where they are transparent. They are uint8,
    or uint16 over its full range if the input has more than 8 bits. Times are 0 at the input's
    first frame and always increase.

    - A video, a GIF or an animated PNG is read by FFmpeg, with each frame's own time, or in a raw
      stream at the rate that it states. A URL, a pipe, a device and an animated WebP are refused.
    - A TIFF is read page by page, without thumbnails. An ImageJ or OME hyperstack is refused.
    - A folder gives its PNG, JPEG, JPEG 2000, WebP, BMP, TGA, PNM and TIFF files that are not
      hidden, at 25 a second and in natural order: frame2.png before Frame10.PNG. A glob matches in
      any letter case, and a name that exists is never taken for one.
    - Grey, palette and CMYK images become RGB. Rotation, mirror and EXIF tags are applied.
    - For 10, 12 or 14 bits stored in 16, signed integers and floats, white is the next power of
      four above the values in 16 frames: the first of a video, or some from all over a sequence of
      images. A brighter frame gets its own scale, and NaN is black.
    - An interlaced frame keeps its even lines, and the others are interpolated.
    - Pixels that are not square keep the stored grid. `video_info` gives their shape.

    `size` = (width, height) resizes the upright image, and `start` skips that many frames. A frame
    that would have more than `max_pixels` is refused before it is decoded, and so is any that is
    stored with over 80 million. A damaged or truncated input, or a change of size, yields the
    frames before it and then raises `VideoError`.

    Args:
        path: The file, the folder or the glob.

    >>> writer = of.VideoWriter("clip.mp4")
    >>> writer.write(np.zeros((16, 32, 3), np.uint8))
    >>> writer.close()
    >>> [frame.image.shape for frame in of.read_video("clip.mp4")]
    [(16, 32, 3)]
    """
    if start < 0:
        raise ValueError(f"start counts frames from 0, and cannot be {start}.")
    source = _source(path, Sizing(size, max_pixels))
    levels, shape, frames = cache(source.levels), None, 0
    with closing(source.pictures()) as pictures:
        for frames, picture in enumerate(pictures, start=1):
            if frames <= start:
                continue
            pixels = picture.load()
            image = as_rgb(pixels if pixels.dtype == np.uint8 else levels().stretch(pixels), size)
            shape = shape or image.shape
            if image.shape != shape:
                raise VideoError(
                    f"{picture.name} is {image.shape[1]}x{image.shape[0]}, but the frames before "
                    f"it are {shape[1]}x{shape[0]}. Give them one size with --resize."
                )
            yield Frame(image, picture.time)
    if frames == 0:
        raise VideoError(f"{path} holds no frame that can be decoded.")
    if frames <= start:
        raise VideoError(f"{path} has no frame {start}: its last is frame {frames - 1}.")


def _source(path: str | os.PathLike[str], sizing: Sizing) -> Source:
    files = input_files(path)
    # The decoders take a while to import.
    from optical_flow.io.decoding.movie import Movie
    from optical_flow.io.decoding.stills import Stills, is_still

    first, *others = files
    return Stills(files, sizing) if others or is_still(first) else Movie(first, sizing)
