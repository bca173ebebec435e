"""A run's own record: a line of settings, and then a binary row for each finished pair.

metrics.csv and its plot are made from it and never read, so a spreadsheet may do as it likes.
"""

import json
import struct
import zlib
from dataclasses import asdict, dataclass
from enum import StrEnum
from pathlib import Path

import numpy as np

from optical_flow.imaging.frames import Frame
from optical_flow.io.atomic import write_atomically

_ROW_1 = np.dtype(
    [
        ("pair", "<i8"),
        ("time", "<f8"),
        ("loss", "<f4"),
        ("mean_speed", "<f4"),
        ("max_speed", "<f4"),
        ("occluded", "<f4"),
        ("scene_cut", "u1"),
        ("out_of_range", "<i8"),
        ("checksums", "<u4", 2),
    ]
)
ROW = np.dtype([*_ROW_1.descr, ("files", "<i8", 2)])
"""`checksums` are those of the pair's frames, and `files` those of its flow file and its mask."""
UNRECORDED = -1
"""In `files`: there is no such file, or version 1 wrote it."""
_SIGNATURE = b"optical-flow journal 2\n"
_ROWS = {b"optical-flow journal 1\n": _ROW_1, _SIGNATURE: ROW}


class Format(StrEnum):
    """How each pair's flow is stored."""

    flo = "flo"
    kitti = "kitti"
    none = "none"


@dataclass(frozen=True)
class Settings:
    """The options, by name, on which the results depend. `weights` is that file's SHA-256."""

    resize: str | None = None
    start: int = 0
    format: Format = Format.flo
    occlusion: bool = False
    max_speed: float | None = None
    from_scratch: bool = False
    frozen: bool = False
    weights: str | None = None


def checksum(frame: Frame) -> int:
    """What tells this frame from another, wherever its file lies and whatever that is called."""
    return zlib.crc32(
        frame.image.data, zlib.crc32(struct.pack("<3qd", *frame.image.shape, frame.time))
    )


def file_checksum(path: Path | None) -> int:
    return zlib.crc32(path.read_bytes()) if path else UNRECORDED


def write_journal(path: Path, settings: Settings, rows: np.ndarray) -> None:
    write_atomically(
        path, _SIGNATURE + json.dumps(asdict(settings)).encode() + b"\n" + rows.tobytes()
    )


def read_journal(path: Path) -> tuple[Settings, np.ndarray]:
    """The settings and the rows. A row that a kill cut short is left out."""
    with path.open("rb") as file:
        signature, header, body = file.readline(), file.readline(), file.read()
    try:
        row, settings = _ROWS[signature], Settings(**json.loads(header))
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged or is from another release.") from error
    stored = np.frombuffer(body, row, len(body) // row.itemsize)
    rows = np.empty(len(stored), ROW)
    rows["files"] = UNRECORDED
    rows[list(row.names or ())] = stored
    return settings, rows
