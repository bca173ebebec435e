"""Running a problem on the compiled kernel, a block of rows at a time, across threads."""

from __future__ import annotations

import ctypes
import os
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from optcontrol.backends.llvm.host import address_of, register_width
from optcontrol.integrate.method_choice import stages
from optcontrol.integrate.native.kernel import FRESH, LOGS, PROGRESS, Kernel, kernel_for
from optcontrol.integrate.posing.models import Compiled
from optcontrol.integrate.posing.problem import Problem
from optcontrol.integrate.run import Records, Run, Show
from optcontrol.integrate.state import FINISHED, RUNNING, STIFF, Ports

_CALL_SECONDS = 0.02  # kernel calls grow until they last this long; Ctrl-C acts between them
_THREAD_SECONDS = 5e-4  # less work than this does not repay starting threads
_BLOCKS_PER_THREAD = 4
_LARGEST_BLOCK = 2**14  # components of state, which bounds the memory beyond the output
_ENTRY = {name: 2 * k for k, name in enumerate(Ports._fields)}
_Directory = ctypes.c_int64 * (2 * len(_ENTRY))
_SUMMARY = slice(PROGRESS.t, PROGRESS.factorizations + 1)


def run_compiled(problem: Problem, compiled: Compiled, show: Show) -> Run:
    return _Job(problem, compiled, show).run()


def default_lanes(rows: int, size: int) -> int:
    """Two registers' worth hides the latency of a small system; a large one would only spill."""
    if rows < 3:
        return 1
    width = register_width()
    if size > 500 and rows < 4 * width:
        return 1
    return 2 * width if size <= 4 and rows > width else width


def available_cores() -> int:
    """How many cores this process may use, which is the default of `threads`."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class _Job:
    """One solve. The calling thread works through the blocks, and calls in others if it pays."""

    def __init__(self, problem: Problem, compiled: Compiled, show: Show) -> None:
        model, options = problem.model, problem.options
        self.problem, self.show, self.equations = problem, show, compiled.equations
        self.data = address_of(compiled.data)
        self.rows, self.size = rows, size = model.layout.rows, compiled.equations.size
        self.lanes = lanes = options.lanes or default_lanes(rows, size)
        self.threads = (options.threads or available_cores()) if rows > lanes else 1
        blocks = 1 if self.threads == 1 else self.threads * _BLOCKS_PER_THREAD
        self.block = lanes * max(
            1, min(rows // blocks + lanes - 1, _LARGEST_BLOCK // size) // lanes
        )
        self.pending = iter(range(0, rows, self.block))
        self.y0 = model.y0.reshape(rows, size)
        self.scalars: list[Any] = [
            1.0,
            *problem.initial_progress()[:-1],
            *problem.settings[:-2],
            *compiled.parameters,
        ]
        self.summary, self.y = np.empty((7, rows)), np.empty((rows, size))
        if show:
            self.summary[0] = problem.settings.t0
        self.logs: dict[str, list[Records]] = {}
        self.names: dict[str, None] = {}
        self.others: list[Any] = []
        self.cancelled = False
        self.directory = [0] * (2 * len(_ENTRY))
        self.grid: Any = None
        if problem.segments or problem.plan.has_times:
            self._enter_tables()

    def _enter_tables(self) -> None:
        problem, arrays = self.problem, {}
        if problem.segments:
            table = problem.segments.table
            if len(table) > 1:  # idle lanes read a row too
                table = np.pad(table, ((0, self.lanes), (0, 0), (0, 0)), "edge")
            arrays["segments"] = table, table[0].size if len(table) > 1 else 0
        if problem.times is not None and problem.plan.has_times:
            self.grid = np.full((len(problem.times), self.rows, self.size), np.nan)
            arrays |= {"times": (problem.time_table(), 0), "grid": (self.grid, self.rows)}
        self._kept_alive = {
            port: np.ascontiguousarray(array) for port, (array, _) in arrays.items()
        }
        for port, (_, count) in arrays.items():
            entry = _ENTRY[port]
            self.directory[entry : entry + 2] = self._kept_alive[port].ctypes.data, count

    def run(self) -> Run:
        try:
            self._work(self._supervise if self.show or self.threads > 1 else None)
            for other in self.others:
                other.result()
        finally:
            self.cancelled = True
        if self.show:
            self.show(self.summary[0])
        logs = [Records.join(self.logs[name], np) if name in self.logs else None for name in LOGS]
        t, *counts = map(self.summary.__getitem__, range(len(self.summary)))
        return Run._make([t, self.y, *counts, (*self.names,), "llvm", self.grid, *logs, None, None])

    def _supervise(self, first: int, state: np.ndarray, seconds: float) -> None:
        """What the calling thread does between calls of the kernel."""
        blocks = -(-self.rows // self.block)
        if not self.others and self.threads > 1 and seconds * blocks > _THREAD_SECONDS:
            from concurrent.futures import ThreadPoolExecutor

            count = min(self.threads, blocks) - 1
            pool = ThreadPoolExecutor(count)
            self.others = [pool.submit(self._work, None) for _ in range(count)]
            pool.shutdown(wait=False)
        if self.show:
            self.summary[0, first : first + self.block] = state[PROGRESS.t, : self.rows - first]
            self.show(self.summary[0])

    def _work(self, supervise: Callable[[int, np.ndarray, float], None] | None) -> None:
        for first in self.pending:
            last, state = min(first + self.block, self.rows), None
            for stage in stages(self.problem):
                kernel = kernel_for(self.equations, stage, self.lanes)
                state = (
                    self._start(kernel, first, last) if state is None else _hand_over(state, kernel)
                )
                self.names[stage.name] = None
                self._advance(kernel, state, first, supervise)
                if not (stage.plan.watch_stiffness and STIFF in state[PROGRESS.status].tolist()):
                    break
            if self.cancelled or state is None:
                return
            start = kernel.first_state
            self.summary[:, first:last] = state[_SUMMARY, : last - first]
            self.y[first:last] = state[start : start + self.size, : last - first].T

    def _start(self, kernel: Kernel, first: int, last: int) -> np.ndarray:
        """The state of a block. Lanes past the last row copy it, and count as finished."""
        count, size, start = last - first, self.size, kernel.first_state
        state = np.zeros((kernel.slots, -(-count // self.lanes) * self.lanes))
        by_row = state.T[:count]
        if set(map(type, self.scalars)) == {float}:
            by_row[:, :start] = self.scalars
        else:
            for slot, x in enumerate(self.scalars):
                by_row[:, slot] = x if type(x) is float else x[first:last]
        by_row[:, start : start + size] = self.y0[first:last]
        by_row[:, start + size : start + 2 * size] = self.problem.settings.atol
        if self.problem.plan.has_rtols:
            by_row[:, start + 2 * size : start + 3 * size] = self.problem.settings.rtols
        if count < state.shape[1]:
            state.T[count:] = by_row[-1]
            state[PROGRESS.status, count:] = FINISHED
        return state

    def _advance(
        self,
        kernel: Kernel,
        state: np.ndarray,
        first: int,
        supervise: Callable[[int, np.ndarray, float], None] | None,
    ) -> None:
        """Call the kernel until the block is done. It sees the block as part of all the rows."""
        directory, stride = _Directory(*self.directory), state.shape[1]
        logs = [_Log(name, kernel, directory) for name in kernel.logs]
        workspace = np.empty(kernel.workspace_size + 8) if kernel.workspace_size else None
        aligned = 0 if workspace is None else -(-address_of(workspace) // 64) * 64
        origin, row, last, budget = (
            address_of(state) - 8 * first,
            first,
            first + stride,
            kernel.budget,
        )
        while row < last and not self.cancelled:
            started = time.perf_counter()
            row = kernel.run(origin, directory, aligned, self.data, stride, row, last, budget)
            seconds = time.perf_counter() - started
            if seconds < _CALL_SECONDS and budget < 2**24:
                budget *= 4
            for log in logs:
                log.make_room(row < last)
            if supervise:
                supervise(first, state, seconds)
        for log in logs:
            self.logs.setdefault(log.name, []).append(log.records())


def _hand_over(state: np.ndarray, kernel: Kernel) -> np.ndarray:
    """Restart the stiff rows, for a kernel whose stepper remembers other things."""
    shared = kernel.first_memory
    resized = np.zeros((kernel.slots, state.shape[1]))
    resized[:shared] = state[:shared]
    resized[FRESH] = stiff = state[PROGRESS.status] == STIFF
    resized[PROGRESS.status, stiff] = RUNNING
    return resized


class _Log:
    """An array of records that grows in place between calls of the kernel."""

    def __init__(self, name: str, kernel: Kernel, directory: Any) -> None:
        self.name, self._directory, self._entry = name, directory, _ENTRY[name]
        self._scalars, self._vectors, self._room = kernel.logs[name]
        self._size, self._count = kernel.size, 0
        self._array = np.empty((self._room, 1 + self._scalars + self._vectors * self._size))
        directory[self._entry] = address_of(self._array)

    def make_room(self, for_more: bool) -> None:
        array = self._array
        self._count += self._directory[self._entry + 1]
        if not for_more:
            array.resize((self._count, array.shape[1]), refcheck=False)
            return
        if self._count + self._room > len(array):
            array.resize((self._count * 9 // 8 + self._room, array.shape[1]), refcheck=False)
        free = address_of(array) + self._count * array.strides[0]
        self._directory[self._entry : self._entry + 2] = free, 0

    def records(self) -> Records:
        array, split = self._array[: self._count], 1 + self._scalars
        vectors = array[:, split:].reshape(self._count, self._vectors, self._size)
        return Records(array[:, 0].astype(int), array[:, 1:split], vectors)
