"""PNG files of any depth. Pillow cannot write 16-bit colour, so OpenCV does."""

import os

import numpy as np

from optical_flow.io.atomic import write_atomically


def write_png(path: str | os.PathLike[str], image: np.ndarray) -> None:
    """Write a grey or RGB image, uint8 or uint16, atomically."""
    import cv2

    _, data = cv2.imencode(".png", image if image.ndim == 2 else image[..., ::-1])
    write_atomically(path, data.tobytes())
