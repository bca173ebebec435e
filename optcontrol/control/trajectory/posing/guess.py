"""The path from which a search starts."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeAlias, cast

import numpy as np
import sympy as sp

from optcontrol._core.arrays import to_host
from optcontrol._core.types import ArrayLike, ExprLike
from optcontrol._solve import solve
from optcontrol.control.trajectory.path import Path, evenly, magnitudes
from optcontrol.control.trajectory.posing.instance import Instance
from optcontrol.graph.from_sympy import to_program
from optcontrol.systems.layout import FLOAT64
from optcontrol.systems.ode import as_written
from optcontrol.systems.signals import Signal

Curve = Callable[[np.ndarray], ArrayLike]
_SAMPLES = 101

GivenCurve: TypeAlias = "ExprLike | ArrayLike | Signal | Callable[..., ArrayLike]"
"""A guess for one state or control over time."""


@dataclass(frozen=True, eq=False)
class Guess:
    """A curve for each state and control, with costates of zero."""

    edges: np.ndarray
    curves: tuple[Curve, ...]
    states: int
    multipliers: np.ndarray = field(default_factory=lambda: np.empty(0))

    @classmethod
    def of(
        cls,
        instance: Instance,
        given: Mapping[sp.Symbol, GivenCurve],
        begins: Mapping[int, float] = {},
    ) -> Guess:
        """What is not given runs straight from its initial to its final value, or stays at zero.

        `begins` has guesses for initial values that are free, by the index of the state.
        """
        problem, start = instance.problem, instance.start
        variables = (*problem.states, *problem.controls)
        known = {**instance.guesses, **given}
        end = cast(float, known.get(problem.time, _plain_end(instance)))
        end = float(np.clip(float(end), *instance.end))
        if not start < end < np.inf:
            raise ValueError(f"The guess {end} for the final time is not after the start {start}.")
        n, edges = len(problem.states), np.array([start, end])
        box = np.array([instance.lower, instance.upper])
        box[:, :n] = np.clip(box[:, :n], *instance.initial)
        first = _inside(*box)
        first[[*begins]] = np.clip([*begins.values()], *box[:, [*begins]])
        curves = [
            _curve(instance, edges, x, known.get(x, (first[k], instance.targets.get(k, first[k]))))
            for k, x in enumerate(variables)
        ]
        return cls(edges, tuple(curves), n)

    def __call__(self, times: np.ndarray) -> np.ndarray:
        rows = np.zeros((len(self.curves) + self.states, len(times)))
        for row, curve in zip(rows, self.curves, strict=False):
            row[:] = curve(times)
        return rows


def _inside(lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """Zero, or the middle of a finite range that does not have zero within it.

    A bound that is very far off only stands for none.
    """
    middle = (upper - lower < 1e8 * np.maximum(np.minimum(abs(lower), abs(upper)), 1)) & (
        (lower >= 0) | (upper <= 0)
    )
    return np.clip((np.where(middle, lower, 0) + np.where(middle, upper, 0)) / 2, lower, upper)


def _plain_end(instance: Instance) -> float:
    """The geometric mean of the shortest and the longest duration, where both are given."""
    shortest, longest = (end - instance.start for end in instance.end)
    if longest == np.inf:
        return instance.start + max(1.0, 2 * shortest)
    return instance.start + (np.sqrt(shortest * longest) if shortest else longest / 2)


def _curve(instance: Instance, edges: np.ndarray, variable: sp.Symbol, value: GivenCurve) -> Curve:
    """From an expression in the time, a callable, a number, or evenly spaced samples."""
    if isinstance(value, sp.Basic):
        problem = instance.problem
        program = to_program(
            [problem.system.in_symbols(value)], (problem.time, *problem.parameters)
        )
        return lambda t: program(FLOAT64, [*instance.columns(t, np.empty((0, len(t))))])[0]
    if callable(value):
        return value if isinstance(value, Signal) else np.vectorize(value, otypes=[float])
    samples = np.atleast_1d(to_host([] if isinstance(value, str) else value, "The guess"))
    if samples.ndim > 1 or not samples.size or not np.isfinite(samples).all():
        raise ValueError(
            f"The guess for {variable} must be a finite number, a list of them, an expression in "
            f"the time or a function of it, not {value!r}."
        )
    return _through(np.linspace(edges[0], edges[-1], len(samples)), samples)


def _through(times: np.ndarray, samples: np.ndarray) -> Curve:
    return lambda t: np.interp(t, times, samples)


def perturbed(instance: Instance, path: Path, size: float, seed: int, stretch: float = 1) -> Guess:
    """The path with smooth noise on its states and controls, to break a symmetry that traps it.

    It lasts `stretch` times as long, as far as the final time is free.
    """
    times, count = evenly(path, _SAMPLES - 1), len(instance.lower)
    rows = path(times)[:count]
    waves = np.sin(np.pi * np.outer([0.5, 1, 2, 3], np.linspace(0, 1, _SAMPLES)))
    noise = np.random.default_rng(seed).uniform(-1, 1, (count, len(waves))) @ waves
    reach = np.minimum(magnitudes(rows), instance.upper - instance.lower)
    rows = np.clip((rows + size * reach[:, None] * noise).T, instance.lower, instance.upper).T
    end = np.clip(times[0] + stretch * (times[-1] - times[0]), *instance.end)
    times = np.linspace(times[0], end, _SAMPLES)
    curves = tuple(_through(times, row) for row in rows)
    return Guess(times[[0, -1]], curves, len(instance.problem.states))


def with_offsets(instance: Instance, path: Path, shifts: np.ndarray) -> Guess:
    """The path with a constant added to each control and initial value, and then simulated."""
    times, n = evenly(path, _SAMPLES - 1), len(instance.problem.states)
    rows = path(times)[:-n]
    rows = np.clip(rows.T + shifts, instance.lower, instance.upper).T
    return simulated(instance, Guess(times[[0, -1]], tuple(_through(times, x) for x in rows), n))


def simulated(instance: Instance, guess: Guess) -> Guess:
    """The guess with the states that its controls bring about, as far as those stay finite."""
    problem, n = instance.problem, guess.states
    times = evenly(guess, _SAMPLES - 1)
    rows = guess(times)
    inputs = {as_written(u): Signal(times, rows[k]) for k, u in enumerate(problem.controls, n)}
    params = {u: signal for u, signal in inputs.items() if u in problem.system.parameters}
    run = solve(
        problem.system,
        (times[0], times[-1]),
        np.clip(rows[:n, 0], *instance.initial),
        params=instance.params_for(problem.system) | params,
        t_eval=times,
        rtol=1e-4,
        max_steps=1e5,
        on_failure="status",
    )
    if not run.success:
        return guess
    states = np.clip(run.y, instance.lower[:n], instance.upper[:n]).T
    return replace(guess, curves=(*(_through(times, y) for y in states), *guess.curves[n:]))


@dataclass(frozen=True, eq=False)
class Moved:
    """An earlier path in a new window: as it was where the two overlap, and held after that.

    If they share less than half of the new window, the whole path is stretched over it instead.
    """

    path: Path
    start: float
    end: float

    @classmethod
    def into(cls, instance: Instance, path: Path) -> Moved:
        start, first, last = instance.start, float(path.edges[0]), float(path.edges[-1])
        end = last if last > start else start + last - first
        return cls(path, start, min(max(end, instance.end[0]), instance.end[1]))

    @property
    def multipliers(self) -> np.ndarray:
        return self.path.multipliers

    @property
    def _overlaps(self) -> bool:
        edges = self.path.edges
        return 2 * (min(self.end, edges[-1]) - max(self.start, edges[0])) > self.end - self.start

    @property
    def edges(self) -> np.ndarray:
        return np.array([self.start, self.end])

    def placed(self, times: np.ndarray) -> np.ndarray:
        """Where times of the earlier path now lie."""
        return times if self._overlaps else np.interp(times, self.path.edges[[0, -1]], self.edges)

    def earlier(self, times: np.ndarray) -> np.ndarray:
        """Where times of the new window lie on the earlier path."""
        ends = self.path.edges[0], self.path.edges[-1]
        if self._overlaps:
            return np.minimum(np.maximum(times, ends[0]), ends[1])
        return np.interp(times, self.edges, ends)

    def __call__(self, times: np.ndarray) -> np.ndarray:
        return self.path(self.earlier(times))
