"""Reading and writing video files with PyAV."""

import io
import os
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from optical_flow.frames import Frame

if TYPE_CHECKING:
    from av import VideoFrame, VideoStream
    from av.container import InputContainer

_DEFAULT_RATE = Fraction(25)
# How far, in seconds, the data may stop short of the duration that a whole file declares.
_DURATION_SLACK = 0.25


class VideoError(ValueError):
    """A file holds no video, or its video is damaged."""


@dataclass(frozen=True)
class VideoInfo:
    """What a file declares: frames a second, and the number of frames if it states one."""

    rate: Fraction
    frames: int | None


def video_info(path: str | os.PathLike[str]) -> VideoInfo:
    """Read a video's header."""
    with _open(Path(path)) as (_, stream):
        return VideoInfo(_rate(stream), stream.frames or None)


def read_video(
    path: str | os.PathLike[str], *, size: tuple[int, int] | None = None
) -> Generator[Frame, None, None]:
    """Decode a video one frame at a time.

    Images are upright (H, W, 3) RGB, uint8, or uint16 if the file has more than 8 bits. `size` =
    (width, height) resizes the upright image. Times start at 0 and always increase: a time stamp
    that is missing or runs backward is replaced by one frame period. A damaged or truncated file
    yields the frames before the damage, and then raises `VideoError`.
    """
    path = Path(path)
    with _open(path) as (container, stream):
        period = float(1 / _rate(stream))
        time, last_stamp = None, None
        for frame in _decode(path, container, stream):
            stamp = frame.time
            if time is None:
                time = 0.0
            elif stamp is None or last_stamp is None or stamp <= last_stamp:
                time += period
            else:
                time += stamp - last_stamp
            last_stamp = stamp
            yield Frame(_upright(frame, size), time)
        if time is None:
            raise VideoError(f"{path} holds no frame that can be decoded.")


@contextmanager
def _open(path: Path) -> Iterator[tuple["InputContainer", "VideoStream"]]:
    import av

    if path.is_dir():
        raise VideoError(f"{path} is a folder, not a video file.")
    if path.stat().st_size == 0 and path.is_file():
        raise VideoError(f"{path} is empty.")
    try:
        # An absolute path keeps FFmpeg from taking a name with a colon for a protocol.
        container = av.open(str(path.absolute()), metadata_errors="replace")
    except av.FFmpegError as error:
        raise VideoError(
            f"{path} cannot be read: it is truncated or is not a video ({error.strerror})."
        ) from error
    with container:
        if not container.streams.video:
            raise VideoError(f"{path} holds no video stream.")
        yield container, container.streams.video[0]


def _rate(stream: "VideoStream") -> Fraction:
    return stream.average_rate or stream.guessed_rate or _DEFAULT_RATE


def _decode(
    path: Path, container: "InputContainer", stream: "VideoStream"
) -> Iterator["VideoFrame"]:
    """The stream's frames. FFmpeg ends a cut-off file quietly, so its length is checked here."""
    import av

    frames, packets, end = 0, 0, 0.0
    try:
        for packet in container.demux():
            if packet.pts is not None and packet.time_base is not None:
                end = max(end, float((packet.pts + (packet.duration or 0)) * packet.time_base))
            if packet.stream is not stream:
                continue
            if packet.is_corrupt:
                raise VideoError(f"{path} is truncated or damaged after {frames} frames.")
            packets += packet.size > 0
            for frame in stream.decode(packet):
                frames += 1
                yield frame
    except av.FFmpegError as error:
        raise VideoError(
            f"{path} is truncated or damaged after {frames} frames ({error.strerror})."
        ) from error
    if container.format.name == "gif" and not _has_gif_trailer(path):
        raise VideoError(f"{path} is truncated after {frames} frames: it has no end marker.")
    declared = (container.duration or 0) / av.time_base
    slack = max(_DURATION_SLACK, float(2 / _rate(stream)))
    if packets != stream.frames and 0 < end < declared - slack:
        raise VideoError(
            f"{path} is truncated after {frames} frames: it ends at {end:.2f} of {declared:.2f} s."
        )


def _has_gif_trailer(path: Path) -> bool:
    """A GIF declares no length, but closes with an empty block and a semicolon."""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 16))
        return b"\0;" in file.read()


def _upright(frame: "VideoFrame", size: tuple[int, int] | None) -> np.ndarray:
    quarter_turns = round(frame.rotation / 90)
    width, height = size or (None, None)
    if quarter_turns % 2:
        width, height = height, width
    deep = max(component.bits for component in frame.format.components) > 8
    image = frame.reformat(width, height, "rgb48le" if deep else "rgb24", interpolation="BICUBIC")
    return np.ascontiguousarray(np.rot90(image.to_ndarray(), quarter_turns))


class _Pipe(io.BytesIO):
    """Memory in which FFmpeg does not seek, so that what it has written can be taken away."""

    def seekable(self) -> bool:
        return False


class VideoWriter:
    """An H.264 yuv420p file, which ordinary players open, written one RGB frame at a time.

    That format needs even sizes, so an odd frame's last row or column is repeated. The file is
    fragmented: what was written stays playable if the writer never gets to close it.
    """

    def __init__(self, path: str | os.PathLike[str], rate: Fraction = _DEFAULT_RATE) -> None:
        import av

        # FFmpeg loses errors in writing a file's tail, so it fills memory and Python writes.
        self._path, self._pending = Path(path), _Pipe()
        self._path.write_bytes(b"")
        options = {"movflags": "frag_keyframe+delay_moov", "flush_packets": "1"}
        self._container = av.open(self._pending, "w", format="mp4", options=options)
        self._stream = self._container.add_stream(
            "libx264",
            rate=rate.limit_denominator(1001),
            options={"crf": "18", "preset": "veryfast", "g": "25", "bf": "0"},
        )
        self._stream.pix_fmt = "yuv420p"
        self._frames = 0

    def write(self, image: np.ndarray) -> None:
        """Append an (H, W, 3) uint8 RGB image."""
        import av

        height, width, _ = image.shape
        image = np.pad(image, ((0, height % 2), (0, width % 2), (0, 0)), mode="edge")
        if self._frames == 0:
            self._stream.height, self._stream.width, _ = image.shape
        frame = av.VideoFrame.from_ndarray(image, format="rgb24")
        frame.pts = self._frames
        self._frames += 1
        self._container.mux(self._stream.encode(frame))
        self._drain()

    def close(self) -> None:
        """Flush the encoder and finish the file."""
        with self._container:
            if self._frames:
                self._container.mux(self._stream.encode(None))
        self._drain()

    def _drain(self) -> None:
        if data := self._pending.getvalue():
            self._pending.seek(0)
            self._pending.truncate()
            with self._path.open("ab") as file:
                file.write(data)
