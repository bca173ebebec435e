"""One run of the case study: a learner, a stream, and a folder from which it can be resumed."""

import time
from collections.abc import Generator, Iterable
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
from optical_flow.paper.experiment.results import COLUMNS, Measurement, Pair, Results, measure
from optical_flow.paper.experiment.source import Source
from optical_flow.paper.learner import PaperLearner

FIGURE_1, FIGURE_2 = "figure1.png", "figure2.png"

_VERSION = 2  # of the settings in a checkpoint; those of version 1 have no number
_CHECKPOINT_SECONDS = 20.0
_REMEDY = "Give the same input and options, or another folder, or --overwrite."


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
        self.learner, self.source, self.folder, self.network = learner, source, folder, network
        self.failure: str | None = None
        """Why the run cannot go on, if that has been recorded."""
        self._settings = {**asdict(learner.config), "network": network, **source.settings()}
        self._settings["precision"] = "bfloat16" if learner.bfloat16 else "float32"
        self._layers = identity.layers(learner.flow_network)
        self._rows: list[list[float]] = []
        self._pictures: dict[int, dict[str, np.ndarray]] = {}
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
        return Results(dict(zip(COLUMNS, columns, strict=True)), self._pictures, self.source.scene)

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
        finally:
            self.save()
        return self.results

    def pairs(self) -> Generator[Pair, None, None]:
        """Those that remain. The learner has seen the first frame by the time that one comes."""
        done, shown = len(self._rows), self.source.shown()
        if self.folder is not None:
            self.folder.mkdir(parents=True, exist_ok=True)
        with closing(self.source.read()) as stream:
            for number, (last, frame) in enumerate(pairwise(islice(stream, done, None)), done + 1):
                if number == 1:
                    self.learner.reset_state()
                    self.learner.step(last.image)
                yield Pair(number, last.image, frame, number in shown)

    def record(self, measurements: Iterable[Measurement], failure: str | None = None) -> None:
        """Add the steps that brought the learner to where it is."""
        for row, pictures in measurements:
            self._rows.append(row)
            if pictures:
                self._pictures[int(row[0])] = pictures
        self.failure, self._unsaved = failure, True
        if not self.remaining or time.monotonic() >= self._saved_at + _CHECKPOINT_SECONDS:
            self.save()

    def save(self) -> None:
        """Replace the checkpoint and the table, and remove any figures of earlier data."""
        if self.folder is None or not self._unsaved:
            return
        tensors = {f"learner.{name}": x for name, x in self.learner.state_dict().items()}
        tensors["table"] = torch.tensor(self._rows, dtype=torch.float64)
        for index, pictures in self._pictures.items():
            tensors |= {f"picture.{index}.{k}": torch.from_numpy(x) for k, x in pictures.items()}
        lines = [COLUMNS, *([f"{value:.7g}" for value in row] for row in self._rows)]
        settings = self._settings | {
            "study": _VERSION,
            "layers": self._layers,
            "failure": self.failure,
        }
        with deferred_interrupt():
            write_atomically(
                self.folder / METRICS, "".join(",".join(line) + "\n" for line in lines).encode()
            )
            for name in (FIGURE_1, FIGURE_2):
                (self.folder / name).unlink(missing_ok=True)
            write_checkpoint(self.folder / CHECKPOINT, tensors, settings)
            self._unsaved, self._saved_at = False, time.monotonic()

    def _restore(self, path: Path) -> None:
        tensors, settings = read_checkpoint(path)
        if "table" not in tensors:
            raise ValueError(f"{path} is not a checkpoint of the case study.")
        if (version := settings.get("study", 1)) not in (1, _VERSION):
            raise ValueError(
                f"{path} holds a study of version {version}; this release reads 1 and {_VERSION}."
            )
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


def _under(prefix: str, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {name.removeprefix(prefix): x for name, x in tensors.items() if name.startswith(prefix)}
