"""Many studies at once. Each goes to a worker in stretches of frames, and is recorded here.

A stretch carries its frames and the learner's state, so workers need no files and keep nothing.
"""

import time
from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import safetensors.torch
from tqdm import tqdm

import optcontrol as oc
from optical_flow.interrupts import deferred_interrupt
from optical_flow.paper import parts
from optical_flow.paper.config import PaperConfig
from optical_flow.paper.experiment.results import Measurement, Pair, measure
from optical_flow.paper.experiment.study import Study
from optical_flow.paper.experiment.workers import Worker
from optical_flow.paper.learner import PaperLearner

_FIRST_PAIRS = 4
_STRETCH_SECONDS = 10.0  # about as much as an interruption loses
_STRETCH_PIXELS = 2**23  # which bounds the size of a message


def run_studies(
    studies: Sequence[Study], workers: Sequence[Worker], *, cuda_graph: bool = False
) -> Generator[Study, None, None]:
    """Yield each study once it has ended or diverged. Those that already have come first."""
    yield from (study for study in studies if not study.remaining)
    waiting = deque(study for study in studies if study.remaining)
    running: dict[Future[_Outcome], _Run] = {}

    def start(worker: Worker) -> None:
        if waiting:
            run = _Run(waiting.popleft(), worker, cuda_graph)
            ends.enter_context(closing(run))
            running[run.send()] = run

    total = sum(study.remaining for study in studies)
    with ExitStack() as ends, tqdm(total=total, unit="frame", leave=False) as bar:
        for worker in workers:
            start(worker)
        while running:
            done, _ = wait(running, _STRETCH_SECONDS, FIRST_COMPLETED)
            if not done:
                for run in running.values():
                    run.worker.check()
            for future in done:
                run = running.pop(future)
                run.receive(future.result())
                bar.update(total - sum(study.remaining for study in studies) - bar.n)
                if run.study.remaining:
                    running[run.send()] = run
                else:
                    run.close()
                    start(run.worker)
                    yield run.study


class _Outcome(NamedTuple):
    state: bytes
    measurements: list[Measurement]
    failure: str | None


@dataclass(frozen=True, eq=False)
class _Stretch:
    """What a worker runs."""

    config: PaperConfig
    network: str | None
    cuda_graph: bool
    state: bytes
    pairs: list[Pair]

    def __call__(self, device: str) -> _Outcome:
        network = parts.network(self.network, self.config.seed)
        learner = PaperLearner(network, None, self.config, device, cuda_graph=self.cuda_graph)
        learner.load_state_dict(safetensors.torch.load(self.state))
        measurements, failure = [], None
        try:
            for pair in self.pairs:
                measurements.append(measure(learner, pair))
        except oc.SolverError as error:
            failure = str(error)
        return _Outcome(_packed(learner), measurements, failure)


class _Run:
    """A study that is under way. Its stretches grow until they take the intended time."""

    def __init__(self, study: Study, worker: Worker, cuda_graph: bool) -> None:
        self.study, self.worker, self._cuda_graph = study, worker, cuda_graph
        self._pairs, self._length = study.pairs(), _FIRST_PAIRS

    def send(self) -> Future[_Outcome]:
        study, first = self.study, next(self._pairs, None)
        if first is None:
            raise ValueError(f"{study.source.origin} has become shorter since the sweep began.")
        height, width = first.before.shape[:2]
        self._length = max(1, min(self._length, _STRETCH_PIXELS // (height * width)))
        pairs = [first, *islice(self._pairs, self._length - 1)]
        self._sent_at, learner = time.monotonic(), study.learner
        return self.worker.submit(
            _Stretch(learner.config, study.network, self._cuda_graph, _packed(learner), pairs)
        )

    def receive(self, outcome: _Outcome) -> None:
        self._length = int(self._length * _STRETCH_SECONDS / (time.monotonic() - self._sent_at))
        with deferred_interrupt():
            self.study.learner.load_state_dict(safetensors.torch.load(outcome.state))
            self.study.record(outcome.measurements, outcome.failure)

    def close(self) -> None:
        self._pairs.close()
        self.study.save()


def _packed(learner: PaperLearner) -> bytes:
    """Tensors themselves would travel between local processes through shared memory."""
    return safetensors.torch.save(
        {k: x.cpu().contiguous() for k, x in learner.state_dict().items()}
    )
