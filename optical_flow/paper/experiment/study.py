"""One run of the case study: a learner, a stream, and a folder from which it can be resumed."""

import time
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import asdict
from itertools import islice, pairwise
from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm

from optical_flow.interrupts import deferred_interrupt
from optical_flow.io.atomic import write_atomically
from optical_flow.io.checkpoint import read_checkpoint, write_checkpoint
from optical_flow.io.folder import CHECKPOINT, METRICS
from optical_flow.paper.experiment import identity
from optical_flow.paper.experiment.results import (
    COLUMNS,
    Errors,
    Measurement,
    Pair,
    Results,
    measure,
)
from optical_flow.paper.experiment.source import Source
from optical_flow.paper.frozen import MOTIONS, FlowError, frozen_errors
from optical_flow.paper.learner import PaperLearner
from optical_flow.paper.tile import DIRECTIONS

FIGURE_1, FIGURE_2, FORGETTING = "figure1.png", "figure2.png", "forgetting.png"
FROZEN = "frozen.csv"

_VERSION = 3  # of the settings in a checkpoint; those of version 1 have no number
_BEFORE_VERSION_3 = {"units": "mixed", "architecture": "paper", "mass_growth": 0.0}
_CHECKPOINT_SECONDS = 20.0
_REMEDY = "Give the same input and options, or another folder, or --overwrite."


class Study:
    """Runs a learner over a source. With a `folder`, it keeps a checkpoint and the table there.

    To `resume`, give a new learner with the first one's settings. `network` names its flow network.
    A resumed run keeps the units of time that it began with, whatever the learner's are.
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
        self.learner, self.source, self.folder, self.network = learner, source, folder, network
        self.failure: str | None = None
        """Why the run cannot go on, if that has been recorded."""
        self._settings = {**asdict(learner.config), "network": network, **source.settings()}
        self._settings["precision"] = "bfloat16" if learner.bfloat16 else "float32"
        self._layers = identity.layers(learner.flow_network)
        self._rows: list[list[float]] = []
        self._pictures: dict[int, dict[str, np.ndarray]] = {}
        self._frozen: dict[int, Errors] = {}
        self._unsaved, self._saved_at = False, time.monotonic()
        if resume and folder is not None and (folder / CHECKPOINT).exists():
            self._restore(folder / CHECKPOINT)

    @property
    def remaining(self) -> int:
        """How many pairs of frames are still to be learned from."""
        return 0 if self.failure else self.source.frames - 1 - len(self._rows)

    @property
    def results(self) -> Results:
        """What has been measured so far."""
        columns = np.array(self._rows).reshape(-1, len(COLUMNS)).T
        table = dict(zip(COLUMNS, columns, strict=True))
        return Results(table, self._pictures, self.source.scene, self._frozen)

    def run(self, *, progress: bool = False) -> Results:
        """Go on to the end of the source. A checkpoint is written on Ctrl-C too."""
        done, total = len(self._rows), self.source.frames - 1
        bar = tqdm(total=total, initial=done, unit="frame", leave=False, disable=not progress)
        try:
            with bar, closing(self.pairs()) as pairs:
                for pair in pairs:
                    with deferred_interrupt():
                        self.record([measure(self.learner, pair)])
                    bar.update()
            self.score()
        finally:
            self.save()
        return self.results

    def score(self) -> None:
        """Give its frozen errors to a finished run that was stored without them."""
        if not (self.remaining or self.failure or self.results.learned):
            self._frozen[len(self._rows)] = frozen_errors(self.learner, self.source.test_scene)
            self._unsaved = True
            self.save()

    def pairs(self) -> Generator[Pair, None, None]:
        """Those that remain. The learner has seen the first frame by the time that one comes."""
        done, shown, scene = len(self._rows), self.source.shown(), self.source.test_scene
        scored = dict.fromkeys(self.source.checked(), tuple(DIRECTIONS))
        scored[self.source.frames - 1] = tuple(MOTIONS)
        if self.folder is not None:
            self.folder.mkdir(parents=True, exist_ok=True)
        with closing(self.source.read()) as stream:
            for number, (last, frame) in enumerate(pairwise(islice(stream, done, None)), done + 1):
                if number == 1:
                    self.learner.reset_state()
                    self.learner.step(last.image)
                yield Pair(
                    number, last.image, frame, number in shown, scene, scored.get(number, ())
                )

    def record(self, measurements: Iterable[Measurement], failure: str | None = None) -> None:
        """Add the steps that brought the learner to where it is."""
        for row, pictures, frozen in measurements:
            self._rows.append(row)
            if pictures:
                self._pictures[int(row[0])] = pictures
            if frozen:
                self._frozen[int(row[0])] = frozen
        self.failure, self._unsaved = failure, True
        if not self.remaining or time.monotonic() >= self._saved_at + _CHECKPOINT_SECONDS:
            self.save()

    def save(self) -> None:
        """Replace the checkpoint and the tables, and remove any figures of earlier data."""
        if self.folder is None or not self._unsaved:
            return
        tensors = {f"learner.{name}": x for name, x in self.learner.state_dict().items()}
        tensors["table"] = torch.tensor(self._rows, dtype=torch.float64)
        for index, pictures in self._pictures.items():
            tensors |= {f"picture.{index}.{k}": torch.from_numpy(x) for k, x in pictures.items()}
        for index, errors in self._frozen.items():
            tensors[f"frozen.{index}"] = torch.tensor([*errors.values()], dtype=torch.float64)
        frozen = [[k, name, *x] for k, errors in self._frozen.items() for name, x in errors.items()]
        settings = self._settings | {
            "study": _VERSION,
            "layers": self._layers,
            "failure": self.failure,
        }
        with deferred_interrupt():
            _write_table(self.folder / METRICS, COLUMNS, self._rows)
            _write_table(self.folder / FROZEN, ("frame", "motion", *FlowError._fields), frozen)
            for name in (FIGURE_1, FIGURE_2, FORGETTING):
                (self.folder / name).unlink(missing_ok=True)
            write_checkpoint(self.folder / CHECKPOINT, tensors, settings)
            self._unsaved, self._saved_at = False, time.monotonic()

    def _restore(self, path: Path) -> None:
        tensors, settings = read_checkpoint(path)
        if "table" not in tensors:
            raise ValueError(f"{path} is not a checkpoint of the case study.")
        if (version := settings.get("study", 1)) not in range(1, _VERSION + 1):
            raise ValueError(
                f"{path} holds a study of version {version}; this release reads 1 to {_VERSION}."
            )
        if version < 3:
            settings = _BEFORE_VERSION_3 | settings
        self._settings["units"] = settings.get("units")
        for name, value in self._settings.items():
            if settings.get(name) != value:
                raise ValueError(
                    f"{path} was made with {name} = {settings.get(name)}, not {value}. {_REMEDY}"
                )
        network = self.learner.flow_network
        own = identity.version_1_digest(network) if version == 1 else self._layers
        if settings.get("layers") != own:
            raise ValueError(f"{path} was made with another flow network. {_REMEDY}")
        self.learner.load_state_dict(_under("learner.", tensors))
        self._rows, self.failure = tensors["table"].tolist(), settings.get("failure")
        for name, picture in _under("picture.", tensors).items():
            index, kind = name.split(".")
            self._pictures.setdefault(int(index), {})[kind] = picture.numpy()
        for frame, errors in sorted((int(k), x) for k, x in _under("frozen.", tensors).items()):
            self._frozen[frame] = dict(
                zip(MOTIONS, map(FlowError._make, errors.tolist()), strict=False)
            )


def _write_table(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    lines = (
        [f"{x:.7g}" if isinstance(x, float) else str(x) for x in row] for row in (header, *rows)
    )
    write_atomically(path, "".join(",".join(line) + "\n" for line in lines).encode())


def _under(prefix: str, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {name.removeprefix(prefix): x for name, x in tensors.items() if name.startswith(prefix)}
