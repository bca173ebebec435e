"""Choosing meshes: the first, a finer one from the errors, and one for a warm start."""

from __future__ import annotations

import numpy as np

from optcontrol._core.meshes import subdivided
from optcontrol.control.trajectory.collocation.assessment import Assessment
from optcontrol.control.trajectory.collocation.polynomials import DEGREE, Polynomials
from optcontrol.control.trajectory.guess import Moved

_MOST_PIECES = 6
_SHORTEST = 1e-10  # of the span
_POINTWISE = 5  # errors that do not add up may be this many times the tolerance


def excess(errors: Assessment, tolerance: float) -> tuple[np.ndarray, np.ndarray]:
    """By what factor each interval's integration error and gap must fall; at most 1 if none."""
    smooth = np.maximum(
        _over_share(errors.drift, tolerance), errors.pointwise / (_POINTWISE * tolerance)
    )
    return smooth, _over_share(errors.gap, 2 * tolerance)


def _over_share(errors: np.ndarray, total: float) -> np.ndarray:
    """Errors over the level at which, if the larger ones were cut to it, they would sum to less."""
    if errors.sum() <= total:
        return np.minimum(errors * len(errors) / total, 1)
    rising = np.sort(np.minimum(errors, total))
    levels = (total / 2 - np.cumsum(rising) + rising) / np.arange(len(rising), 0, -1)
    return errors / levels[np.argmax(levels <= rising)]


def refined(edges: np.ndarray, smooth: np.ndarray, gap: np.ndarray) -> np.ndarray:
    """Cut intervals by the order of their errors, which is low where one stands out."""
    smooth = np.minimum(smooth, 1e30)
    around = np.pad(smooth, 1, "reflect" if len(smooth) > 1 else "edge")
    order = np.where(smooth > 100 * np.minimum(around[:-2], around[2:]), 2.5, DEGREE + 1)
    needed = np.maximum((2 * smooth) ** (1 / order), np.sqrt(gap))
    worth_it = (smooth > 0.5) | (gap > 1)
    divisible = np.diff(edges) > _SHORTEST * max(edges[-1] - edges[0], 1e-3 * abs(edges).max())
    pieces = np.where(worth_it & divisible, np.clip(np.ceil(needed), 2, _MOST_PIECES), 1)
    return subdivided(edges, pieces.astype(int))


def with_breakpoints(edges: np.ndarray, breakpoints: np.ndarray) -> np.ndarray:
    """Add edges at these times, in place of any that are a mere sliver away."""
    sliver = 1e-9 * (edges[-1] - edges[0])
    fixed = np.concatenate([edges[:1], breakpoints[breakpoints < edges[-1] - sliver]])
    fixed = np.append(fixed[np.diff(fixed, prepend=-np.inf) > sliver], edges[-1])
    after = np.searchsorted(fixed[1:-1], edges) + 1
    distance = np.minimum(edges - fixed[after - 1], fixed[after] - edges)
    lengths = np.diff(edges)
    shorter = np.minimum(np.append(lengths, np.inf), np.append(np.inf, lengths))
    return np.union1d(fixed, edges[distance > 0.1 * shorter])


def inherited(guess: Moved, intervals: int) -> np.ndarray:
    """The earlier mesh where it was needed, with no interval longer than one of so many."""
    earlier, (start, end) = guess.path, guess.edges
    edges = earlier.edges
    if isinstance(earlier, Polynomials) and earlier.spare is not None:
        merged = earlier.spare[:-1] & earlier.spare[1:] & (np.arange(len(edges) - 2) % 2 == 0)
        edges = np.delete(edges, 1 + np.flatnonzero(merged))
    edges = guess.placed(edges)
    margin = 1e-6 * (end - start)
    edges = np.concatenate(
        [[start], edges[(start + margin < edges) & (edges < end - margin)], [end]]
    )
    return subdivided(edges, np.ceil(0.99 * intervals * np.diff(edges) / (end - start)).astype(int))
