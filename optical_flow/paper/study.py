"""One run of the case study: a learner, a stream, and a folder from which it can be resumed."""

import hashlib
import math
import time
from collections.abc import Generator
from contextlib import closing
from dataclasses import asdict, astuple, dataclass, fields
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from optical_flow.baselines import horn_schunck
from optical_flow.devices import seeded
from optical_flow.fields import angular_error, endpoint_error
from optical_flow.frames import Frame
from optical_flow.io import read_video
from optical_flow.io.atomic import write_atomically
from optical_flow.io.checkpoint import read_checkpoint, write_checkpoint
from optical_flow.paper.learner import PaperLearner, Quantities
from optical_flow.paper.tile import TileScene, tile_stream
from optical_flow.pipeline import CHECKPOINT, METRICS, deferred_interrupt

COLUMNS = (
    "frame",
    *(field.name for field in fields(Quantities)),
    "endpoint_error",
    "angle",
    "angle_of_mean",
)
SETTLING = 20
"""The frames after each turn that are not scored."""

_SHOWN = 8  # the columns of Figure 1
_CHECKPOINT_SECONDS = 20.0


@dataclass(frozen=True)
class Source:
    """The first `frames` frames of a tile scene or of a video, resized to `size` if given."""

    origin: TileScene | Path
    frames: int
    size: tuple[int, int] | None = None

    @classmethod
    def of(
        cls, origin: TileScene | Path, limit: int | None = None, size: tuple[int, int] | None = None
    ) -> "Source":
        if isinstance(origin, TileScene):
            frames = origin.frames
        else:  # A header's count may be missing or wrong, and damage is best found now.
            with closing(read_video(origin, size=(16, 16))) as video:
                frames = sum(1 for _ in islice(video, limit))
        if frames < 2:
            raise ValueError("Flow needs at least two frames, and the input has fewer.")
        return cls(origin, min(frames, limit or frames), size)

    def read(self) -> Generator[Frame, None, None]:
        if isinstance(self.origin, TileScene):
            yield from islice(tile_stream(self.origin), self.frames)
        else:
            with closing(read_video(self.origin, size=self.size)) as video:
                yield from islice(video, self.frames)

    def shown(self) -> set[int]:
        """The frames of Figure 1: spread over the second lap, or without one over the stream."""
        start, length = 1, self.frames - 1
        if isinstance(self.origin, TileScene) and self.frames >= 2 * self.origin.lap:
            start = length = self.origin.lap
        return {start + (2 * k + 1) * length // (2 * _SHOWN) for k in range(_SHOWN)}

    def settings(self) -> dict[str, Any]:
        """What tells this source from another, wherever its file lies."""
        if isinstance(self.origin, TileScene):
            return {"frames": self.frames, "scene": asdict(self.origin)}
        with self.origin.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()[:16]
        return {"frames": self.frames, "video": digest, "resize": self.size and list(self.size)}


@dataclass(frozen=True)
class Results:
    """What a run measured."""

    table: dict[str, np.ndarray]
    """Each of `COLUMNS`, from frame 1 on. The errors are NaN where there is no truth."""
    pictures: dict[int, dict[str, np.ndarray]]
    """By frame: "modified", "prediction", "horn_schunck" and, if it is known, "truth"."""
    scene: TileScene | None

    def by_leg(self, column: str, lap: int = 2) -> list[float]:
        """A column's mean over each leg of a lap, from `SETTLING` frames after its turn."""
        if self.scene is None:
            raise ValueError("Only the tile stream has laps.")
        leg, position = np.divmod(self.table["frame"] - 1, self.scene.leg)
        scored = [(leg == k) & (position >= SETTLING) for k in range(4 * (lap - 1), 4 * lap)]
        return [float(self.table[column][x].mean()) if x.any() else math.nan for x in scored]


class Study:
    """Runs a learner over a source. With a `folder`, it keeps a checkpoint and the table there.

    To `resume`, give a new learner with the first one's settings. `network` names its flow network.
    """

    def __init__(
        self,
        learner: PaperLearner,
        source: Source,
        folder: Path | None = None,
        *,
        resume: bool = False,
        network: str | None = None,
    ) -> None:
        self.learner, self.source, self._folder = learner, source, folder
        self._settings = {**asdict(learner.config), "network": network, **source.settings()}
        self._settings["precision"] = "bfloat16" if learner.bfloat16 else "float32"
        self._rows: list[list[float]] = []
        self._pictures: dict[int, dict[str, np.ndarray]] = {}
        self._saved = 0
        if resume and folder is not None and (folder / CHECKPOINT).exists():
            self._restore(folder / CHECKPOINT)

    def run(self, *, progress: bool = False) -> Results:
        """Go on to the end of the source. A checkpoint is written on Ctrl-C too."""
        done = len(self._rows)
        shown, due = self.source.shown(), time.monotonic() + _CHECKPOINT_SECONDS
        if self._folder is not None:
            self._folder.mkdir(parents=True, exist_ok=True)
        bar = tqdm(
            total=self.source.frames, initial=done, unit="frame", leave=False, disable=not progress
        )
        try:
            with bar, closing(self.source.read()) as stream:
                frames = enumerate(islice(stream, done, None), start=done)
                _, last = next(frames)
                if not done:
                    self.learner.reset_state()
                    self.learner.step(last.image)
                bar.update()
                for index, frame in frames:
                    # Each frame has its own seed, so that a network with dropout resumes too.
                    with deferred_interrupt(), seeded(self.learner.config.seed + index):
                        self._step(index, last, frame, index in shown)
                    last = frame
                    bar.update()
                    if time.monotonic() >= due:
                        self._save()
                        due = time.monotonic() + _CHECKPOINT_SECONDS
        finally:
            self._save()
        return self.results

    @property
    def results(self) -> Results:
        """What has been measured so far."""
        scene = self.source.origin if isinstance(self.source.origin, TileScene) else None
        return Results(_by_column(self._rows), self._pictures, scene)

    def _step(self, index: int, last: Frame, frame: Frame, shown: bool) -> None:
        flow = self.learner.step(frame.image)
        assert flow is not None
        if shown:
            pictures = {
                "modified": self.learner.modified_frame,
                "prediction": flow,
                "horn_schunck": horn_schunck(last.image, frame.image),
                "truth": frame.flow,
            }
            self._pictures[index] = {name: x for name, x in pictures.items() if x is not None}
        self._rows.append([index, *astuple(self.learner.quantities), *_errors(flow, frame)])

    def _save(self) -> None:
        if self._folder is None or self._saved == len(self._rows):
            return
        tensors = {f"learner.{name}": x for name, x in self.learner.state_dict().items()}
        tensors["table"] = torch.tensor(self._rows, dtype=torch.float64)
        for index, pictures in self._pictures.items():
            tensors |= {f"picture.{index}.{k}": torch.from_numpy(x) for k, x in pictures.items()}
        lines = [COLUMNS, *([f"{value:.7g}" for value in row] for row in self._rows)]
        with deferred_interrupt():
            write_atomically(
                self._folder / METRICS, "".join(",".join(line) + "\n" for line in lines).encode()
            )
            write_checkpoint(self._folder / CHECKPOINT, tensors, self._settings)
            self._saved = len(self._rows)

    def _restore(self, path: Path) -> None:
        tensors, settings = read_checkpoint(path)
        if "table" not in tensors:
            raise ValueError(f"{path} is not a checkpoint of the case study.")
        for name, value in self._settings.items():
            if settings.get(name) != value:
                raise ValueError(
                    f"{path} was made with {name} = {settings.get(name)}, not {value}. "
                    "Resume with the same input and options."
                )
        self.learner.load_state_dict(_under("learner.", tensors))
        self._rows, self._pictures = tensors["table"].tolist(), _pictures(tensors)
        self._saved = len(self._rows)


def _errors(flow: np.ndarray, frame: Frame) -> tuple[float, float, float]:
    """The mean end-point error, the mean angle, and the angle of the mean, on the valid pixels."""
    if frame.flow is None:
        return math.nan, math.nan, math.nan
    found, truth = flow[frame.valid][None], frame.flow[frame.valid][None]
    means = (field.mean(axis=1, keepdims=True) for field in (found, truth))
    return endpoint_error(found, truth), angular_error(found, truth), angular_error(*means)


def _by_column(rows: list[list[float]]) -> dict[str, np.ndarray]:
    return dict(zip(COLUMNS, np.array(rows).reshape(-1, len(COLUMNS)).T, strict=True))


def _under(prefix: str, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {name.removeprefix(prefix): x for name, x in tensors.items() if name.startswith(prefix)}


def _pictures(tensors: dict[str, torch.Tensor]) -> dict[int, dict[str, np.ndarray]]:
    pictures: dict[int, dict[str, np.ndarray]] = {}
    for name, picture in _under("picture.", tensors).items():
        index, kind = name.split(".")
        pictures.setdefault(int(index), {})[kind] = picture.numpy()
    return pictures
