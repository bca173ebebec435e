"""PNG files, and their like, with 16-bit colour, which Pillow neither reads nor writes."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, cast

import numpy as np

from optical_flow.io.atomic import write_atomically

if TYPE_CHECKING:
    from av import VideoCodecContext, VideoFrame


def decode_image(path: str | os.PathLike[str], codec: str = "png") -> "VideoFrame":
    """An image in the pixel format that the file has, or a ValueError."""
    import av

    data, decoder = Path(path).read_bytes(), av.CodecContext.create(codec, "r")
    try:
        (frame,) = cast("VideoCodecContext", decoder).decode(av.Packet(data))
    except (av.FFmpegError, ValueError) as error:
        raise ValueError(f"{path} is damaged or is not a {codec.upper()} file.") from error
    return frame


def write_png(path: str | os.PathLike[str], image: np.ndarray) -> None:
    """Write a grey or RGB image, uint8 or uint16, atomically."""
    import cv2

    _, data = cv2.imencode(".png", image if image.ndim == 2 else image[..., ::-1])
    write_atomically(path, data.tobytes())
