"""Running a symbolic problem on the compiled kernel, in SIMD lanes and across threads."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from optcontrol.backends.llvm.host import register_width
from optcontrol.integrate.kernel import FRESH, LOGS, PROGRESS, Kernel
from optcontrol.integrate.problem import Problem, Records, Run
from optcontrol.integrate.stages import Stage, stages
from optcontrol.integrate.state import FINISHED, RUNNING, STIFF, Ports
from optcontrol.integrate.symbolic import SymbolicModel
from optcontrol.steppers.base import Stepper
from optcontrol.steppers.registry import STEPPERS
from optcontrol.systems.equations import Equations

_CALL_SECONDS = 0.02  # kernel calls grow until they last this long; Ctrl-C acts between them
_SHARES_PER_THREAD = 8
_BUILT_IN = frozenset(map(id, STEPPERS.values()))
_ENTRY = {name: 2 * k for k, name in enumerate(Ports._fields)}
_COMPILING = threading.Lock()


def run_compiled(problem: Problem, show: Callable[[Any], None] | None) -> Run:
    model = problem.model
    assert isinstance(model, SymbolicModel)
    rows, size = model.layout.rows, len(model.equations.states)
    lanes = problem.options.lanes or _lanes(rows, size)
    grid = (
        np.full((len(problem.times), rows, size), np.nan)
        if problem.times is not None and problem.plan.has_times
        else None
    )
    logs: dict[str, list[Records]] = {}
    state, names = None, []
    for stage in stages(problem):
        kernel = _kernel(model.equations, stage, lanes)
        state = (
            _initial_state(problem, model, kernel) if state is None else _hand_over(state, kernel)
        )
        _Job(kernel, problem, state, grid, logs, show).run()
        names.append(stage.name)
        if not (stage.plan.watch_stiffness and STIFF in state[PROGRESS.status]):
            break
    assert state is not None
    t, status, steps, rejected, evaluations = state[
        PROGRESS.t : PROGRESS.evaluations + 1, :rows
    ].copy()
    y = state[kernel.first_state : kernel.first_state + size, :rows].T.copy()
    joined = [Records.join(logs[name], np) if name in logs else None for name in LOGS]
    return Run(t, y, status, steps, rejected, evaluations, tuple(names), "llvm", grid, *joined)


def _lanes(rows: int, size: int) -> int:
    """Two registers' worth hides the latency of a small system; a large one would only spill."""
    width = register_width()
    if rows < 3 or (size > 500 and rows < 4 * width):
        return 1
    return 2 * width if size <= 4 and rows > width else width


def _kernel(equations: Equations, stage: Stage, lanes: int) -> Kernel:
    identity = _identity(stage.stepper)
    if identity is None:
        return Kernel(equations, stage.stepper, stage.plan, lanes)
    key = identity, stage.plan, lanes
    if key not in equations.cache:
        with _COMPILING:
            if key not in equations.cache:
                equations.cache[key] = Kernel(equations, stage.stepper, stage.plan, lanes)
    return equations.cache[key]


def _identity(stepper: Stepper) -> Any:
    """A key under which to keep its kernel, unless the stepper could change after tracing."""
    if id(stepper) in _BUILT_IN:
        return id(stepper)
    if not vars(stepper):
        return type(stepper)
    try:
        hash(stepper)
    except TypeError:
        return None
    return (
        stepper
        if getattr(getattr(stepper, "__dataclass_params__", None), "frozen", False)
        else None
    )


def _initial_state(problem: Problem, model: SymbolicModel, kernel: Kernel) -> np.ndarray:
    rows, size, first = model.layout.rows, kernel.size, kernel.first_state
    parameters = map(model.by_row, model.equations.parameters)
    scalars = [1.0, *problem.initial_progress()[:-1], *problem.settings[:-1], *parameters]
    state = np.zeros((kernel.slots, -(-rows // kernel.lanes) * kernel.lanes))
    state[:first].T[:] = [x if type(x) is float else 0.0 for x in scalars]
    for slot, value in enumerate(scalars):
        if type(value) is not float:
            state[slot, :rows] = value
    state[first : first + size, :rows].T[:] = model.y0
    state[first + size : first + 2 * size].T[:] = problem.settings.atol
    if rows < state.shape[1]:
        state[:, rows:] = state[:, rows - 1 : rows]
        state[PROGRESS.status, rows:] = FINISHED
    return state


def _hand_over(state: np.ndarray, kernel: Kernel) -> np.ndarray:
    """Restart the stiff rows, for a kernel whose stepper remembers other things."""
    shared = kernel.first_state + 2 * kernel.size
    resized = np.zeros((kernel.slots, state.shape[1]))
    resized[:shared] = state[:shared]
    resized[FRESH] = stiff = state[PROGRESS.status] == STIFF
    resized[PROGRESS.status, stiff] = RUNNING
    return resized


def _address(array: np.ndarray) -> int:
    return array.__array_interface__["data"][0]


class _Job:
    """One kernel over all the rows."""

    def __init__(
        self,
        kernel: Kernel,
        problem: Problem,
        state: np.ndarray,
        grid: np.ndarray | None,
        logs: dict[str, list[Records]],
        show: Callable[[Any], None] | None,
    ) -> None:
        self.kernel, self.state, self.logs, self.show = kernel, state, logs, show
        self.rows, self.threads = problem.model.layout.rows, problem.options.threads
        self.cancelled = False
        self.directory = [0] * (2 * len(_ENTRY))
        if problem.segments:
            table = problem.segments.table
            self._enter("segments", table, table[0].size if len(table) > 1 else 0)
            if len(table) > 1 and len(table) < state.shape[1]:  # the idle lanes read theirs too
                self._table = np.pad(
                    table, ((0, state.shape[1] - len(table)), (0, 0), (0, 0)), "edge"
                )
                self._enter("segments", self._table, table[0].size)
        if grid is not None:
            self._times = problem.time_table()
            self._enter("times", self._times, 0)
            self._enter("grid", grid, self.rows)
        for name in kernel.logs:
            logs.setdefault(name, [])

    def _enter(self, port: str, array: np.ndarray, count: int) -> None:
        self.directory[_ENTRY[port] : _ENTRY[port] + 2] = _address(array), count

    def run(self) -> None:
        """Threads start only if a first short call leaves enough rows to share."""
        worker, last, lanes = _Worker(self), self.state.shape[1], self.kernel.lanes
        first = worker.call(0, last)
        groups = (last - first) // lanes
        threads = min(self.threads or _cores(), groups) if groups > 1 else 1
        if threads == 1:
            worker.finish(iter([(first, last)]), self.show)
            return
        share = lanes * -(-groups // (threads * _SHARES_PER_THREAD))
        shares = iter([(row, min(row + share, last)) for row in range(first, last, share)])
        self._in_threads(worker, shares, threads)

    def _in_threads(self, worker: _Worker, shares: Iterator[tuple[int, int]], count: int) -> None:
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(count - 1) as pool:
            try:
                others = [pool.submit(_Worker(self).finish, shares, None) for _ in range(count - 1)]
                worker.finish(shares, self.show)
                for other in others:
                    other.result()
            finally:
                self.cancelled = True
        worker.finish(iter([]), self.show)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class _Worker:
    """One thread's workspace and logs."""

    def __init__(self, job: _Job) -> None:
        self._job, kernel = job, job.kernel
        self._budget = kernel.budget
        self._workspace = np.empty(kernel.workspace_size + 8) if kernel.workspace_size else None
        directory, self._buffers = job.directory.copy(), {}
        for name, (scalars, vectors, room) in kernel.logs.items():
            self._buffers[name] = np.empty((room, 1 + scalars + vectors * kernel.size))
            directory[_ENTRY[name]] = _address(self._buffers[name])
        self._directory = np.array(directory, np.int64)
        workspace = 0 if self._workspace is None else -(-_address(self._workspace) // 64) * 64
        self._arguments = (
            _address(job.state),
            _address(self._directory),
            workspace,
            job.state.shape[1],
        )

    def call(self, first: int, last: int) -> int:
        """Run the kernel once and empty the logs. Return the first row that is not done."""
        job, started = self._job, time.perf_counter()
        first = job.kernel.run(*self._arguments, first, last, self._budget)
        if time.perf_counter() - started < _CALL_SECONDS:
            self._budget = (
                min(4 * self._budget, 2**40) if not self._buffers else min(4 * self._budget, 2**16)
            )
        for name, buffer in self._buffers.items():
            count, self._directory[_ENTRY[name] + 1] = self._directory[_ENTRY[name] + 1], 0
            scalars, vectors, _ = job.kernel.logs[name]
            records = buffer[:count].copy()
            states = records[:, 1 + scalars :].reshape(count, vectors, job.kernel.size)
            job.logs[name].append(
                Records(records[:, 0].astype(int), records[:, 1 : 1 + scalars], states)
            )
        return first

    def finish(self, shares: Iterator[tuple[int, int]], show: Callable[[Any], None] | None) -> None:
        job = self._job
        for first, last in shares:
            while first < last and not job.cancelled:
                first = self.call(first, last)
                if show:
                    show(job.state[PROGRESS.t, : job.rows])
        if show:
            show(job.state[PROGRESS.t, : job.rows])
