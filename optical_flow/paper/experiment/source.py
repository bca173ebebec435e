"""What a run of the case study watches: the tile, or a video."""

import hashlib
import math
from collections.abc import Generator
from contextlib import closing
from dataclasses import asdict, dataclass
from itertools import islice
from pathlib import Path

from optical_flow.imaging.frames import Frame
from optical_flow.io import read_video
from optical_flow.paper.tile import PRESETS, TileScene, tile_stream

_SHOWN = 8  # the columns of Figure 1


@dataclass(frozen=True)
class Source:
    """The first `frames` frames of a tile scene or of a video, resized to `size` if given."""

    origin: TileScene | Path
    frames: int
    size: tuple[int, int] | None = None
    digest: str | None = None
    """Of a video's frames."""
    checks: int = 4
    """How often forgetting is measured on each side of the square."""

    def __post_init__(self) -> None:
        if self.frames < 2:
            raise ValueError("Flow needs at least two frames, and the input has fewer.")

    @classmethod
    def of(
        cls,
        origin: TileScene | Path,
        limit: int | None = None,
        size: tuple[int, int] | None = None,
        max_pixels: int | None = None,
    ) -> "Source":
        """Read a video through: its header's count may be wrong, and damage is best found now."""
        if isinstance(origin, TileScene):
            return cls(origin, min(origin.frames, limit or origin.frames))
        frames, digest = 0, hashlib.sha256()
        with closing(read_video(origin, size=size, max_pixels=max_pixels)) as video:
            for frame in islice(video, limit):
                digest.update(frame.image.tobytes())
                frames += 1
        return cls(origin, frames, size, digest.hexdigest()[:16])

    @property
    def scene(self) -> TileScene | None:
        return self.origin if isinstance(self.origin, TileScene) else None

    def read(self) -> Generator[Frame, None, None]:
        if isinstance(self.origin, TileScene):
            yield from islice(tile_stream(self.origin), self.frames)
        else:
            with closing(read_video(self.origin, size=self.size)) as video:
                yield from islice(video, self.frames)

    def shown(self) -> set[int]:
        """The frames of Figure 1: spread over the second lap, or without one over the stream."""
        start, length = 1, self.frames - 1
        if self.scene and self.frames >= 2 * self.scene.lap:
            start = length = self.scene.lap
        return {start + (2 * k + 1) * length // (2 * _SHOWN) for k in range(_SHOWN)}

    def checked(self) -> set[int]:
        """The frames after which forgetting is measured. The last of each side is among them."""
        if self.scene is None:
            return set()
        leg, sides = self.scene.leg, math.ceil(self.frames / self.scene.leg)
        return {math.ceil(k * leg / self.checks) for k in range(1, sides * self.checks + 1)}

    @property
    def test_scene(self) -> TileScene:
        """The tile on which the learner is scored. A video has no truth, so it takes a preset."""
        return self.scene or PRESETS["small"]

    def settings(self) -> dict[str, object]:
        """What tells this source from another, wherever its file lies."""
        if self.scene:
            return {"frames": self.frames, "scene": asdict(self.scene)}
        return {
            "frames": self.frames,
            "resize": self.size and list(self.size),
            "video": self.digest,
        }
