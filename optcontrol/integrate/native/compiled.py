"""Running a problem on the compiled kernel, a block of rows at a time, across threads."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from time import perf_counter
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from optcontrol._core.cores import available_cores
from optcontrol.backends.llvm.host import address_of, register_width
from optcontrol.backends.llvm.linear.callbacks import solving_with
from optcontrol.integrate.method_choice import methods_used, sliding_if_needed, stages
from optcontrol.integrate.native.checkpoints import Checkpoints
from optcontrol.integrate.native.kernel import (
    FIRST_PARAMETER,
    FRESH,
    LOGS,
    PROGRESS,
    TAPE,
    Kernel,
    kernel_for,
)
from optcontrol.integrate.posing.models import Compiled
from optcontrol.integrate.posing.problem import Problem
from optcontrol.integrate.run import Records, Run, Show
from optcontrol.integrate.state import (
    FINISHED,
    HAND_OVER,
    RUNNING,
    SCALARS,
    SLIDES,
    Ports,
    Settings,
)
from optcontrol.linalg.solvers import prepared, with_tolerance

if TYPE_CHECKING:
    from concurrent.futures import Future

Supervise = Callable[[int, np.ndarray, float], None] | None
"""Called between calls of the kernel with a block's first row, its state and the call's seconds."""

_CALL_SECONDS = 0.02  # kernel calls grow until they last this long; Ctrl-C acts between them
_THREAD_SECONDS = 5e-4  # less work than this does not repay starting threads
_BLOCKS_PER_THREAD = 4
_LARGEST_BLOCK = 2**14  # components of state, which bounds the memory beyond the output
_ENTRY = {name: 2 * k for k, name in enumerate((*Ports._fields, TAPE))}
_Directory = ctypes.c_int64 * (2 * len(_ENTRY))
_SUMMARY = slice(PROGRESS.t, PROGRESS.factorizations + 1)
_MAX_STEPS = 1 + SCALARS + Settings._fields.index("max_steps")
_ROWS_OF_SUMMARY = itemgetter(*range(_SUMMARY.stop - _SUMMARY.start))


def run_compiled(problem: Problem, compiled: Compiled, show: Show) -> Run:
    return sliding_if_needed(partial(_run, compiled, show), problem)


def _run(compiled: Compiled, show: Show, problem: Problem) -> Run:
    rows = problem.model.layout.rows
    if rows != 1 or show or problem.options.lanes:
        return _Blocks(problem, compiled, show).run()
    job = _Job(problem, compiled, rows, 1)
    summary, y = job.solve(0, rows, None)
    return job.result(_ROWS_OF_SUMMARY(summary), y)


class Rerun:
    """One trajectory for a caller that solves it many times, and so sets up its tables once.

    The problem's y0 may be changed in place between runs. Each run overwrites the last one's grid.
    """

    def __init__(self, problem: Problem, compiled: Compiled) -> None:
        self._job = _Job(problem, compiled, 1, 1)

    def __call__(self, parameters: Sequence[float | np.ndarray], max_steps: float) -> Run:
        job = self._job
        job.reset(parameters, max_steps)
        summary, y = job.solve(0, 1, None)
        if summary[PROGRESS.status - PROGRESS.t, 0] != SLIDES:
            return job.result(_ROWS_OF_SUMMARY(summary), y)
        problem = job.problem._replace(settings=job.problem.settings._replace(max_steps=max_steps))
        return run_compiled(problem, job.compiled._replace(parameters=parameters), None)


def default_lanes(rows: int, size: int) -> int:
    """Two registers' worth hides the latency of a small system; a large one would only spill."""
    if rows < 3:
        return 1
    width = register_width()
    if size > 500 and rows < 4 * width:
        return 1
    return 2 * width if size <= 4 and rows > width else width


class _Job:
    """The kernel's arrays for one solve, and the calls that take a block of rows to its end."""

    grid: np.ndarray | None = None
    cancelled = False
    checkpoints: Checkpoints | None = None
    _directory: Sequence[int] = ()

    def __init__(self, problem: Problem, compiled: Compiled, rows: int, lanes: int) -> None:
        self.problem, self.compiled, self.rows, self.lanes = problem, compiled, rows, lanes
        self.logs: dict[str, list[Records]] = {}
        self.names: list[str] = []
        self._scalars: list[Any] = [
            1.0,
            *problem.initial_progress()[:SCALARS],
            *problem.settings[:-2],
            *compiled.parameters,
        ]
        if problem.plan.taped:
            self.checkpoints = Checkpoints()
        if problem.segments or problem.plan.has_times:
            self._enter_tables()

    def reset(self, parameters: Sequence[float | np.ndarray], max_steps: float) -> None:
        self.logs, self.names = {}, []
        self._scalars[_MAX_STEPS], self._scalars[FIRST_PARAMETER:] = max_steps, parameters
        if self.grid is not None:
            self.grid.fill(np.nan)

    def _enter_tables(self) -> None:
        problem, arrays = self.problem, {}
        if problem.segments:
            table = problem.segments.table
            if len(table) > 1:  # idle lanes read a row too
                table = np.pad(table, ((0, self.lanes), (0, 0), (0, 0)), "edge")
            arrays["segments"] = table, table[0].size if len(table) > 1 else 0
        if problem.times is not None and problem.plan.has_times:
            shape = len(problem.times), self.rows, self.compiled.equations.size
            self.grid = np.full(shape, np.nan)
            arrays |= {"times": (problem.time_table(), 0), "grid": (self.grid, self.rows)}
        self._tables = {port: np.ascontiguousarray(array) for port, (array, _) in arrays.items()}
        self._directory = directory = [0] * (2 * len(_ENTRY))
        for port, (_, count) in arrays.items():
            directory[_ENTRY[port] : _ENTRY[port] + 2] = address_of(self._tables[port]), count

    def solve(self, first: int, last: int, supervise: Supervise) -> tuple[np.ndarray, np.ndarray]:
        """The time, status and counts (7, rows) of these rows, and their states (rows, n)."""
        state = None
        for stage in stages(self.problem):
            if self.compiled.check:
                self.compiled.check(stage.stepper)
            kernel = kernel_for(self.compiled.equations, stage, self.lanes)
            state = self._start(kernel, first, last) if state is None else _hand_over(state, kernel)
            self.names.append(stage.name)
            advance = partial(
                self._calling_back if kernel.calls_back else self._advance, kernel, first
            )
            if self.checkpoints:
                self.checkpoints.record(advance, state, stage, supervise)
            else:
                advance(state, supervise)
            if not (stage.plan.watch_stiffness and HAND_OVER in state[PROGRESS.status].tolist()):
                break
        assert state is not None
        count = last - first
        return state[_SUMMARY, :count], state[kernel.states, :count].T

    def result(self, summary: Sequence[np.ndarray], y: np.ndarray) -> Run:
        t, *counts = summary
        logs: list[Records | None] = [None] * len(LOGS)
        for name, parts in self.logs.items():
            logs[LOGS.index(name)] = Records.join(parts, np)
        names = methods_used(self.problem, self.names)
        run = Run(t, y, *counts, names, "llvm", self.grid, *logs)  # type: ignore[call-arg,arg-type]
        if self.checkpoints:  # what replays them holds this job, which must not hold them
            run, self.checkpoints = run._replace(tape=self.checkpoints.stretches), None
        return run

    def _start(self, kernel: Kernel, first: int, last: int) -> np.ndarray:
        """The state of a block. Lanes past the last row copy it, and count as finished."""
        count, size, start = last - first, kernel.size, kernel.states.start
        settings, y0 = self.problem.settings, self.problem.model.y0
        state = np.zeros((kernel.slots, -(-count // self.lanes) * self.lanes))
        if y0.ndim == 1:
            by_slot = state[:, 0]
            by_slot[:start], by_slot[kernel.states] = self._scalars, y0
        else:
            by_slot = state[:, :count]
            for slot, x in enumerate(self._scalars):
                by_slot[slot] = x if type(x) is float else x[first:last]
            by_slot[kernel.states] = y0[first:last].T
        atol = settings.atol[first:last] if getattr(settings.atol, "ndim", 0) > 1 else settings.atol  # type: ignore[index]
        by_slot.T[..., start + size : start + 2 * size] = atol
        if settings.rtols is not None:
            by_slot.T[..., start + 2 * size : start + 3 * size] = settings.rtols
        if count % self.lanes:
            state[:, count:] = state[:, count - 1 : count]
            state[PROGRESS.status, count:] = FINISHED
        return state

    def _calling_back(
        self,
        kernel: Kernel,
        first: int,
        state: np.ndarray,
        supervise: Supervise,
        *tape: Any,
        **named: Any,
    ) -> tuple[np.ndarray | None, bool]:
        """`_advance`, after which an exception in the linear solver is raised."""
        solver = with_tolerance(self.problem.options.linear_solver, self.problem.settings.rtol)

        def checked(*progress: Any) -> None:
            if factors.error:
                raise factors.error
            if supervise:
                supervise(*progress)

        with solving_with(partial(prepared, solver)) as factors:
            return self._advance(kernel, first, state, checked, *tape, **named)

    def _advance(
        self,
        kernel: Kernel,
        first: int,
        state: np.ndarray,
        supervise: Supervise,
        tape_bytes: float | None = None,
        replays: bool = False,
    ) -> tuple[np.ndarray | None, bool]:
        """Call the kernel until the block is done, or it has written so many bytes of tape.

        Return that tape, and whether it is done. It sees the block as part of all the rows.
        """
        directory, stride = _Directory(*self._directory), state.shape[1]
        logs = [_Log(name, kernel, directory) for name in kernel.logs] if kernel.logs else []
        aligned = 0
        if kernel.workspace_size:
            workspace = np.zeros(kernel.workspace_size + 8)
            aligned = -(-address_of(workspace) // 64) * 64
        origin, data = address_of(state) - 8 * first, address_of(self.compiled.data)
        row, last, budget = first, first + stride, kernel.budget
        tape = logs[-1] if tape_bytes else None
        while row < last and (replays or not self.cancelled):
            started = perf_counter()
            row = kernel.run(origin, directory, aligned, data, stride, row, last, budget)
            seconds = perf_counter() - started
            if seconds < _CALL_SECONDS and budget < 2**24 and not tape:  # a replay pauses alike
                budget *= 4
            full = tape is not None and tape.bytes >= cast(float, tape_bytes)
            for log in logs:
                log.make_room(row < last and not full)
            if supervise:
                supervise(first, state, seconds)
            if full:
                break
        for log in () if replays else logs:
            if log is not tape:
                self.logs.setdefault(log.name, []).append(log.records())
        return tape.array if tape else None, row >= last or (self.cancelled and not replays)


class _Blocks:
    """A batch. The calling thread works through its blocks, and calls in others if it pays."""

    def __init__(self, problem: Problem, compiled: Compiled, show: Show) -> None:
        options, rows, size = problem.options, problem.model.layout.rows, compiled.equations.size
        lanes = options.lanes or default_lanes(rows, size)
        self.job, self.show, self.rows = _Job(problem, compiled, rows, lanes), show, rows
        self.threads = (options.threads or available_cores()) if rows > lanes else 1
        blocks = 1 if self.threads == 1 else self.threads * _BLOCKS_PER_THREAD
        self.block = lanes * max(
            1, min(rows // blocks + lanes - 1, _LARGEST_BLOCK // size) // lanes
        )
        self.pending = iter(range(0, rows, self.block))
        # The solution keeps these arrays as they are, so the counts are integers already.
        self.t, self.y = np.full(rows, problem.settings.t0, float), np.empty((rows, size))
        self.counts = np.empty((_SUMMARY.stop - _SUMMARY.start - 1, rows), int)
        self.others: list[Future[None]] = []

    def run(self) -> Run:
        try:
            self._work(self._supervise if self.show or self.threads > 1 else None)
            for other in self.others:
                other.result()
        finally:
            self.job.cancelled = True
        if self.show:
            self.show(self.t)
        return self.job.result([self.t, *self.counts], self.y)

    def _supervise(self, first: int, state: np.ndarray, seconds: float) -> None:
        blocks = -(-self.rows // self.block)
        if not self.others and self.threads > 1 and seconds * blocks > _THREAD_SECONDS:
            from concurrent.futures import ThreadPoolExecutor

            count = min(self.threads, blocks) - 1
            pool = ThreadPoolExecutor(count)
            self.others = [pool.submit(self._work, None) for _ in range(count)]
            pool.shutdown(wait=False)
        if self.show:
            self.t[first : first + self.block] = state[PROGRESS.t, : self.rows - first]
            self.show(self.t)

    def _work(self, supervise: Supervise) -> None:
        for first in self.pending:
            if self.job.cancelled:
                return
            last = min(first + self.block, self.rows)
            summary, self.y[first:last] = self.job.solve(first, last, supervise)
            self.t[first:last], self.counts[:, first:last] = summary[0], summary[1:]


def _hand_over(state: np.ndarray, kernel: Kernel) -> np.ndarray:
    """Restart the waiting rows, for a kernel whose stepper remembers other things."""
    shared = kernel.first_memory
    resized = np.zeros((kernel.slots, state.shape[1]))
    resized[:shared] = state[:shared]
    resized[FRESH] = waiting = state[PROGRESS.status] == HAND_OVER
    resized[PROGRESS.status, waiting] = RUNNING
    return resized


class _Log:
    """An array of records that grows in place between calls of the kernel."""

    def __init__(self, name: str, kernel: Kernel, directory: Any) -> None:
        self.name, self._directory, self._entry = name, directory, _ENTRY[name]
        self._scalars, self._vectors, self._room = kernel.logs[name]
        self._size, self._count = kernel.size, 0
        self.array = np.empty((self._room, 1 + self._scalars + self._vectors * self._size))
        directory[self._entry] = address_of(self.array)

    @property
    def bytes(self) -> int:
        """Of all that has been written, the last call included."""
        return int(self._count + self._directory[self._entry + 1]) * self.array.strides[0]

    def make_room(self, for_more: bool) -> None:
        array = self.array
        self._count += self._directory[self._entry + 1]
        if not for_more:
            array.resize((self._count, array.shape[1]), refcheck=False)
            return
        if self._count + self._room > len(array):
            array.resize((self._count * 9 // 8 + self._room, array.shape[1]), refcheck=False)
        free = address_of(array) + self._count * array.strides[0]
        self._directory[self._entry : self._entry + 2] = free, 0

    def records(self) -> Records:
        array, split = self.array[: self._count], 1 + self._scalars
        vectors = array[:, split:].reshape(self._count, self._vectors, self._size)
        return Records(array[:, 0].astype(int), array[:, 1:split], vectors)
