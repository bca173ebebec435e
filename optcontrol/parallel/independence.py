"""Trying whether Python functions give a chunk of the batch what they give it within the whole.

They may couple the rows, or hold data by row that cannot be cut.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from optcontrol._core.arrays import to_host
from optcontrol._core.types import Floats
from optcontrol.backends.operations import Vector
from optcontrol.integrate.eager import EagerDriver
from optcontrol.integrate.posing.problem import Problem
from optcontrol.integrate.run import Run

Cut = Callable[[Problem], Sequence[tuple[slice, Problem]]]

_MOST_INSTANTS = 8  # on the way to the end, and as many again among the outputs
_NEARLY = 0.999  # the end itself may lie on a surface where rounding decides the field
_MISFITS = (ValueError, RuntimeError, IndexError)  # of shapes or domains, in numpy or torch


class Independence:
    """Checks the start at once, and later instants when there is a run to take them from."""

    def __init__(self, problem: Problem, cut: Cut) -> None:
        self._problem, self._cut = problem, cut
        whole = _at_the_start(problem)
        self._size = _size(whole)  # rounding stays this large where the terms of a field cancel
        self._compare(problem, whole)

    def check(self, run: Run) -> None:
        """Rows that start alike show nothing until they have moved apart."""
        problem = self._problem
        for t, y in _instants(problem, run):
            model = replace(problem.model, y0=y)  # type: ignore[type-var]
            later = problem._replace(model=model, settings=problem.settings._replace(t0=t))
            try:
                whole = _at_the_start(later)
            except Exception:  # the rows were never here, and the field may object in any way
                continue
            self._compare(later, whole)

    def _compare(self, problem: Problem, whole: np.ndarray) -> None:
        tolerance = problem.model.layout.ops.epsilon**0.5
        slack = tolerance * max(self._size, _size(whole))
        error = ValueError(
            "A Python function of this system gives other values for part of the batch than for "
            "the whole. Its rows must be independent, and params= must hold the arrays that go by "
            "row: those, and no others, whose leading axes are the batch's."
        )
        for rows, chunk in self._cut(problem):
            try:
                part = _at_the_start(chunk)
            except _MISFITS as mismatch:
                raise error from mismatch
            if not np.allclose(part, whole[rows], tolerance, slack, equal_nan=True):
                raise error


def _instants(problem: Problem, run: Run) -> Iterator[tuple[np.ndarray, Vector]]:
    """Times and states along the line from each row's start to its end, and at some outputs.

    A row that has failed, or has no output at that time, stays at its start.
    """
    ops, t0, y0 = problem.model.layout.ops, problem.settings.t0, problem.model.y0
    count = int(min(_MOST_INSTANTS, run.steps.max()))

    def instant(rows: np.ndarray, t: Floats, y: Vector) -> tuple[np.ndarray, Vector]:
        rows = rows & (run.status >= 0)
        moved = ops.where(ops.array(rows[:, None], ops.xp.bool), y, y0)
        return np.where(rows, t, t0), moved

    with np.errstate(all="ignore"):
        change = ops.where(ops.finite(y0), run.y - y0, 0.0)
    for share in np.linspace(0, _NEARLY, count + 1)[1:].tolist():
        yield instant(run.t != t0, t0 + share * (run.t - t0), y0 + share * change)
    if run.grid is not None and problem.times is not None:
        for k in np.unique(np.linspace(0, len(run.grid) - 1, count).astype(int)):
            t = problem.times[k]
            if (inside := (t - t0) * (run.t - t) > 0).any():
                yield instant(inside, t, run.grid[k])


def _size(values: np.ndarray) -> float:
    return float(np.nan_to_num(abs(values), posinf=0).max())


def _at_the_start(problem: Problem) -> np.ndarray:
    """The field and the event functions, side by side, with a row for each of the batch."""
    driver = EagerDriver(problem)
    start, (dynamics, events) = driver.initial_progress(), problem.model.eager()
    terms = driver.ports().segments.read(start.segment)[2:] if problem.segments else ()
    with np.errstate(all="ignore"):
        found = [f(start.t, start.y, terms) for f in (dynamics.rate, *events)]
        values = [to_host(driver.ops.precise(x)) for x in found]
    return np.hstack([x + np.zeros((len(start.y), 1)) for x in values])
