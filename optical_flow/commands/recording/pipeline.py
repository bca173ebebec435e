"""From frames to a folder of results: the learner steps while other threads read and write."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import chain, pairwise
from typing import TYPE_CHECKING

import numpy as np

from optical_flow.commands.recording.journal import checksum
from optical_flow.commands.recording.results import Pair, Results
from optical_flow.commands.recording.threads import DEPTH, WriteQueue, read_ahead
from optical_flow.imaging.frames import Frame
from optical_flow.interrupts import deferred_interrupt
from optical_flow.io.atomic import partial_name
from optical_flow.io.folder import CHECKPOINT

if TYPE_CHECKING:
    from optical_flow.learner.online import FlowLearner

CHECKPOINT_SECONDS = 20.0


def record(
    learner: "FlowLearner",
    frames: Iterator[Frame],
    results: Results,
    progress: Callable[[], object] = lambda: None,
) -> None:
    """Write the flow of `frames`. If `results` has pairs, the learner has seen the first frame.

    However this ends, the checkpoint is never ahead of the other files, so a run can go on from it.
    """
    first, learn = next(frames), not results.settings.frozen
    if results.pairs:
        results.open()
    else:
        learner.step(first.image, learn=learn)
    checked = ((frame, checksum(frame)) for frame in chain([first], frames))
    checkpoint = results.folder / CHECKPOINT
    staged, saved, due, mid_step = partial_name(checkpoint), time.monotonic(), False, False

    with deferred_interrupt() as interrupts:
        try:
            with (
                closing(read_ahead(checked)) as reader,
                ThreadPoolExecutor(DEPTH, "painter") as painters,
                WriteQueue() as writer,
            ):
                for (earlier, earlier_sum), (later, later_sum) in pairwise(reader):
                    if due := learner.pairs > 0 and time.monotonic() - saved >= CHECKPOINT_SECONDS:
                        learner.save(staged)
                    mid_step = True
                    pair = _step(learner, earlier, later, (earlier_sum, later_sum), learn)
                    mid_step = False
                    results.open()
                    picture = painters.submit(results.paint, pair.flow)
                    writer.submit(partial(_write, results, pair, picture, flush=due))
                    if due:  # Only the frame after them puts the saved pairs into the video file.
                        writer.wait()
                        staged.replace(checkpoint)
                        saved = time.monotonic()
                    progress()
                    if interrupts:
                        break
        finally:
            if due:
                staged.unlink(missing_ok=True)
            if results.close() and results.pairs:
                if learner.pairs == results.pairs and not mid_step:
                    learner.save(checkpoint)
                results.plot()
    if results.pairs == 0:
        start = results.settings.start
        raise ValueError(f"Flow needs at least two frames, and the input ends at frame {start}.")


def _step(
    learner: "FlowLearner", earlier: Frame, later: Frame, checksums: tuple[int, int], learn: bool
) -> Pair:
    flow = learner.step(later.image, learn=learn)
    occlusion, loss = learner.occlusion, learner.loss
    assert flow is not None
    assert occlusion is not None
    assert loss is not None
    return Pair(flow, occlusion, loss, learner.scene_cut, (earlier.time, later.time), checksums)


def _write(results: Results, pair: Pair, picture: Future[np.ndarray], *, flush: bool) -> None:
    results.write(pair, picture.result(), flush=flush)
