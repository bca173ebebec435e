"""From a video file to a folder of results."""

import csv
import signal
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from optical_flow.fields import flow_to_color, speed
from optical_flow.frames import Frame
from optical_flow.io import VideoWriter, write_flo

if TYPE_CHECKING:
    from optical_flow.learner import FlowLearner

FLOW_FOLDER = "flow"
VIDEO = "flow.mp4"
METRICS = "metrics.csv"
CHECKPOINT = "checkpoint.safetensors"

_COLUMNS = ("pair", "time", "loss", "mean_speed", "max_speed", "scene_cut", "seconds")
_CHECKPOINT_EVERY = 100  # pairs
# Unless told otherwise, colours saturate at this share of the frame's diagonal a frame.
_FULL_COLOR = 0.015


def existing_results(folder: Path) -> list[Path]:
    """The files in `folder` that a run writes."""
    flows = [path for path in (folder / FLOW_FOLDER).glob("*.flo") if path.stem.isdigit()]
    others = [folder / name for name in (VIDEO, METRICS, CHECKPOINT)]
    return [path for path in others if path.exists()] + sorted(flows)


class Recording:
    """Learns from frames and writes each pair's results at once, so a failure loses none."""

    def __init__(
        self,
        learner: "FlowLearner",
        folder: Path,
        rate: Fraction,
        *,
        max_speed: float | None = None,
        overwrite: bool = False,
    ) -> None:
        if not overwrite and existing_results(folder):
            raise FileExistsError(
                f"{folder} already holds results. Choose another folder, or pass --overwrite."
            )
        self.pairs = 0
        """How many pairs have been written."""
        self.cuts = 0
        """How many of them were scene cuts."""
        self._learner, self._folder, self._rate = learner, folder, rate
        self._max_speed = max_speed

    def record(self, frames: Iterable[Frame]) -> None:
        """Process a stream. The folder is not touched until the first flow is ready."""
        with ExitStack() as outputs:
            for frame in frames:
                with deferred_interrupt():
                    started = time.perf_counter()
                    flow = self._learner.step(frame.image)
                    seconds = time.perf_counter() - started
                    if flow is not None:
                        if self.pairs == 0:
                            self._open(outputs)
                        self._write(flow, frame.time, seconds)
        if self.pairs == 0:
            raise ValueError("Flow needs at least two frames, and the input has fewer.")

    def _open(self, outputs: ExitStack) -> None:
        for path in existing_results(self._folder):
            path.unlink()
        (self._folder / FLOW_FOLDER).mkdir(parents=True, exist_ok=True)
        table = outputs.enter_context((self._folder / METRICS).open("w", buffering=1, newline=""))
        self._metrics = csv.writer(table, lineterminator="\n")
        self._metrics.writerow(_COLUMNS)
        self._video = outputs.enter_context(closing(VideoWriter(self._folder / VIDEO, self._rate)))
        outputs.callback(self._learner.save, self._folder / CHECKPOINT)

    def _write(self, flow: np.ndarray, stamp: float, seconds: float) -> None:
        write_flo(self._folder / FLOW_FOLDER / f"{self.pairs:06d}.flo", flow)
        self.pairs += 1
        self.cuts += self._learner.scene_cut
        speeds, learner = speed(flow), self._learner
        figures = (f"{value:.6g}" for value in (learner.loss, speeds.mean(), speeds.max()))
        self._metrics.writerow(
            [self.pairs - 1, f"{stamp:.6f}", *figures, int(learner.scene_cut), f"{seconds:.4f}"]
        )
        max_speed = self._max_speed or _FULL_COLOR * float(np.hypot(*speeds.shape))
        self._video.write(flow_to_color(flow, max_speed))
        if self.pairs % _CHECKPOINT_EVERY == 0:
            learner.save(self._folder / CHECKPOINT)


@contextmanager
def deferred_interrupt() -> Iterator[None]:
    """Hold Ctrl-C back until the block ends, so that all the outputs stop at the same pair."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    received: list[int] = []
    previous = signal.signal(signal.SIGINT, lambda number, frame: received.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
    if received:
        signal.raise_signal(signal.SIGINT)
