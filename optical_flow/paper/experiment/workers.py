"""Where the runs of a sweep go: local processes, or the workers of a Dask cluster."""

import multiprocessing
import os
import signal
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, Executor, Future, ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import NamedTuple, TypeVar
from uuid import uuid4

from optcontrol.arguments import available_cores

Result = TypeVar("Result")

_PROCESS = uuid4().hex
_COMPUTING = threading.Event()
_IDLE_SECONDS = 5.0


class Device(NamedTuple):
    name: str
    """As the process that found it knows it."""
    identity: str
    """The same from every process that sees this GPU. Each process counts as one CPU."""
    bfloat16: bool

    @property
    def is_gpu(self) -> bool:
        return not self.name.startswith("cpu")


@dataclass(frozen=True)
class Worker:
    """Takes one run at a time."""

    executor: Executor
    device: Device
    check: Callable[[], None] = lambda: None
    """Raises if a task that it was given may never end."""

    def submit(self, task: Callable[[str], Result]) -> "Future[Result]":
        """Call the task with the device's name."""
        return self.executor.submit(partial(_perform, task, self.device.name))


def devices(choice: str) -> list[Device]:
    """Those in this process that `--device` allows. "auto" and "cuda" are all the GPUs."""
    import torch

    from optical_flow.devices import has_bfloat16, usable

    def described(device: torch.device) -> Device:
        on_gpu = device.type == "cuda"
        identity = torch.cuda.get_device_properties(device).uuid if on_gpu else _PROCESS
        return Device(str(device), str(identity), has_bfloat16(device))

    gpus = torch.cuda.device_count() if choice in ("auto", "cuda") else 0
    return [*map(described, [torch.device("cuda", k) for k in range(gpus)] or [usable(choice)])]


def assign(seen: Mapping[str, Sequence[Device]]) -> list[tuple[str, Device]]:
    """Give each device to the least busy process that sees it. With any GPU, leave the CPUs out."""
    viewers: dict[str, list[tuple[str, Device]]] = {}
    for process, found in seen.items():
        for device in found:
            viewers.setdefault(device.identity, []).append((process, device))
    load: Counter[str] = Counter()
    chosen = []
    for candidates in sorted(viewers.values(), key=len):
        chosen.append(min(candidates, key=lambda candidate: load[candidate[0]]))
        load[chosen[-1][0]] += 1
    return [(process, device) for process, device in chosen if device.is_gpu] or chosen


@contextmanager
def local_workers(choice: str, count: int | None) -> Iterator[list[Worker]]:
    """A process for each GPU or else each core, started when it is first given a task."""
    found = devices(choice)
    found = found[:count] if found[0].is_gpu else found * (count or available_cores())
    context = multiprocessing.get_context("spawn")  # CUDA and OpenMP do not survive a fork
    lifeline, our_end = context.Pipe(duplex=False)
    with lifeline, ExitStack() as pools, our_end:
        process = partial(ProcessPoolExecutor, 1, context, _serve, (lifeline,))
        yield [Worker(pools.enter_context(process()), device) for device in found]


@contextmanager
def dask_workers(
    address: str, choice: str, count: int | None, modules: Iterable[Path]
) -> Iterator[list[Worker]]:
    """One for each GPU of the cluster or else each of its processes. They get the `modules`."""
    try:
        import dask.config
        from distributed import Client, KilledWorker, UploadFile
        from distributed.comm import resolve_address
    except ModuleNotFoundError:
        raise ValueError("--scheduler needs Dask: pip install distributed.") from None
    try:
        resolve_address(address)  # a Client that fails on a malformed one keeps the process alive
    except (ValueError, OSError) as error:
        raise ValueError(f"--scheduler takes tcp://HOST:PORT, not '{address}': {error}.") from None

    def on(worker: str) -> Executor:  # or on another one, if that one has died
        return client.get_executor(workers=[worker], allow_other_workers=True, pure=False)

    def check() -> None:  # Dask does not give a newcomer what was waiting for a dead worker
        if seen.keys().isdisjoint(client.nthreads()):
            raise RuntimeError("All the workers are gone. Start others, and repeat the command.")

    frames_travel = {"distributed.admin.large-graph-warning-threshold": "1 GB"}
    with dask.config.set(frames_travel), Client(address, set_as_default=False) as client:
        if not (seen := client.run(devices, choice)):
            raise ValueError(f"The scheduler at {address} has no workers. Start them first.")
        for path in modules:
            client.register_plugin(UploadFile(str(path)), name=f"optical-flow {path.name}")
        try:
            yield [Worker(on(worker), device, check) for worker, device in assign(seen)[:count]]
        except (KilledWorker, CancelledError) as error:
            raise RuntimeError(f"The cluster lost a run: {error}") from error


def _perform(task: Callable[[str], Result], device: str) -> Result:
    _COMPUTING.set()
    try:
        import torch

        torch.set_num_threads(1)  # so that no result depends on how many cores a worker has
        return task(device)
    finally:
        _COMPUTING.clear()


def _serve(lifeline: Connection) -> None:
    """Leave Ctrl-C to the command, and end when its end of the lifeline closes, as on a kill."""

    def watch() -> None:
        wait([lifeline])
        _COMPUTING.wait(_IDLE_SECONDS)  # half a reply would leave the pool waiting for the rest
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()
