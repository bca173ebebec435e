"""The sizes by which a nonlinear program is scaled, and against which its errors are measured."""

from __future__ import annotations

from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from optcontrol.control.trajectory.path import Path, evenly, magnitudes
from optcontrol.control.trajectory.posing.graphs import Graphs, Linearization
from optcontrol.control.trajectory.posing.guess import Guess, Moved
from optcontrol.control.trajectory.posing.instance import Instance

_FLOOR = 1e-3  # of the size that a variable was first thought to have
_OFFSET = 30  # times its moves
_ROUNDING = 2e-15
_NOISE = 1e-9  # a number that is this part of its peers may be their rounding


class Scales(NamedTuple):
    variables: np.ndarray
    """The size of each state and control."""
    origin: np.ndarray
    """Whence each is measured: zero, but for one that moves a short way, far from zero."""
    floor: np.ndarray
    """Below this, a variable is taken to be zero but for noise."""
    cost: float = 0.0
    """Zero if it is yet to be judged from the derivatives at the start."""

    @classmethod
    def estimated(cls, instance: Instance, guess: Path) -> Scales:
        """From a guess, the values at both ends, the bounds and the dynamics."""
        n, solved = len(instance.problem.states), isinstance(guess, Moved)
        times, points = _samples(instance, guess)
        half, targets = (instance.upper - instance.lower) / 2, [*instance.targets]
        responses = cache(partial(_responses, instance, times, points))
        if not solved:
            drifts = responses()[0]
            drifts[[k for k in targets if points[k].any()]] = 0  # its ends say more
            drifts = np.pad(np.minimum(drifts, half[:n]), (0, len(half) - n))
            farthest = points[:, 0] + drifts * (drifts > abs(points).max(1))
            points = np.column_stack([points, farthest])
        sizes, unknown = magnitudes(points), ~points.any(1) & (half > 0)
        unknown[[*instance.turns]] = False
        if unknown.any():
            needed = np.maximum(sizes, _needed(responses()[1], points, unknown, sizes))
            sizes = np.where(unknown, np.minimum(needed, half), sizes)
        moving = (np.ptp(points[:n], axis=1) > 0) & ~instance.derived(Graphs).still
        known = np.flatnonzero(moving & (solved | np.isin(range(n), targets)))
        sizes, origin = _by_moves(instance, sizes, points, known, 1e-3 if solved else 1e-6)
        return cls(sizes, origin, _FLOOR * sizes)

    def shown_by(
        self, instance: Instance, values: np.ndarray, cost: float, tolerance: float
    ) -> Scales:
        """From the values of a solution to this `tolerance`, with a row for each state and control.

        A guess that was far too large must not make a variable pass for zero.
        """
        values, floor, n = values.reshape(len(values), -1), self.floor, len(instance.problem.states)
        sizes, still = abs(values).max(1), instance.derived(Graphs).still
        if ((sizes < floor) & (floor < self.variables)).any():
            floor = np.minimum(floor, Scales.estimated(instance, Guess.of(instance, {})).floor)
        resolved = np.flatnonzero(still & (sizes > 30 * tolerance * self.variables)[:n])
        floor = floor.copy()
        floor[resolved] = np.minimum(floor, sizes)[resolved]
        varied = np.ptp(values[n:], axis=1) > 1e3 * tolerance * self.variables[n:]
        moving = np.flatnonzero(np.append(~still, varied) & (sizes > floor))
        least = min(_ROUNDING / tolerance, 1)
        return Scales(
            *_by_moves(instance, np.maximum(sizes, floor), values, moving, least), floor, cost
        )


def _samples(instance: Instance, guess: Path) -> tuple[np.ndarray, np.ndarray]:
    """Some times, and the states and controls then, with the given ends and without noise."""
    n, times, noise = len(instance.problem.states), evenly(guess, 8), 5 * _ROUNDING
    if isinstance(guess, Moved):
        edges = np.clip(guess.placed(guess.path.edges), *guess.edges)
        times, noise = np.union1d(times, edges), _NOISE
    points = guess(times)[:-n]
    if not np.isfinite(points).all():
        raise ValueError("The guess is not finite throughout the span.")
    points[:n, 0] = np.clip(points[:n, 0], *instance.initial)
    points[[*instance.targets], -1] = [*instance.targets.values()]
    points[abs(points) < noise * abs(points).max()] = 0
    return times, points


def _responses(
    instance: Instance, times: np.ndarray, points: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """How far each state drifts, and how far a unit of each variable moves it.

    Both are over the span, or over the state's time constant if that is shorter.
    """
    n = len(instance.problem.states)
    rates, slopes = (
        abs(x[:, 1:]) for x in instance.derived(Linearization)(instance.columns(times, points))
    )
    with np.errstate(all="ignore"):
        rates[rates < _NOISE * (slopes * abs(points.T[:, None])).sum(2)] = 0
        memory = 1 / (1 / np.ptp(times) + slopes[..., :n].diagonal(0, 1, 2))
        drifts = np.nan_to_num(np.median(rates * memory, 0), posinf=0)
        gains = np.nan_to_num(slopes, posinf=0).max(0)
        return drifts, gains * (gains > 1e-12) * memory.min(0)[:, None]


def _by_moves(
    instance: Instance, sizes: np.ndarray, values: np.ndarray, rows: np.ndarray, least: float
) -> tuple[np.ndarray, np.ndarray]:
    """The sizes and origins, if these rows are measured by their moves, down to a `least` part.

    No variable moves farther than its bounds allow.
    """
    shrunk = sizes.copy()
    shrunk[rows] = np.clip(_OFFSET * np.ptp(values[rows], axis=1), least * sizes[rows], sizes[rows])
    room = _OFFSET * (instance.upper - instance.lower)
    shrunk = np.where(room > 0, np.minimum(shrunk, room), shrunk)
    return shrunk, np.where(shrunk < sizes, values[:, 0], 0)


def with_finite_bounds(instance: Instance, guess: Path) -> Instance:
    """With every variable bounded by a few times its size, so that no iterate can run away."""
    sizes, origin = Scales.estimated(instance, guess)[:2]
    lower, upper = (np.clip(origin + x * sizes, instance.lower, instance.upper) for x in (-4, 4))
    return replace(instance, lower=lower, upper=upper)


def _needed(
    gains: np.ndarray, points: np.ndarray, unknown: np.ndarray, sizes: np.ndarray
) -> np.ndarray:
    """How large each unknown variable must be, to carry a state over its range in the time.

    A state that carries none is as large as the other variables can make it.
    """
    n = len(gains)
    defaults = sizes
    ranges = np.where(unknown, 0, np.ptp(points, axis=1))
    for _ in range(n):
        drives = (gains > 0) & (ranges[:n, None] > 0)
        least = np.divide(ranges[:n, None], gains, np.full_like(gains, np.inf), where=drives).min(0)
        if not (reached := unknown & (ranges == 0) & (least < np.inf)).any():
            break
        ranges[reached] = least[reached]
    sizes = np.where(unknown, ranges, sizes)
    sizes[n:] = np.where(sizes[n:] > 0, sizes[n:], defaults[n:])
    for _ in range(n):
        if not (reached := np.flatnonzero((sizes[:n] == 0) & (gains @ sizes > 0))).size:
            break
        ranges[reached] = sizes[reached] = gains[reached] @ sizes
    return ranges
