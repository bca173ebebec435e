"""Choosing meshes: the first, a finer one from the errors, and one for a warm start."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from optcontrol._core.meshes import subdivided
from optcontrol.control.trajectory.posing.guess import Moved
from optcontrol.control.trajectory.posing.instance import Instance
from optcontrol.control.trajectory.transcription.free_times import NO_TIMES
from optcontrol.control.trajectory.transcription.phase import Start
from optcontrol.control.trajectory.transcription.polynomials import (
    DEGREE,
    NODES,
    WEIGHTS,
    Polynomials,
)

_MOST_PIECES = 6
_SHORTEST = 1e-10  # of the span
_NEAR_ENOUGH = 10  # tolerances
_SHARP = 0.2  # a jump exceeds this part of a control's range
_NEAR = 0.02  # and a control that is within this part of it from an extreme is there
_POINTWISE = 5  # errors that do not add up may be this many times the tolerance


class Excess(NamedTuple):
    """By what factor each interval's integration error and gap must fall; at most 1 if none."""

    smooth: np.ndarray
    gap: np.ndarray
    total: float
    """The worst of the whole mesh's errors, in tolerances."""

    @property
    def is_met(self) -> bool:
        return bool(max(self.smooth.max(), self.gap.max()) <= 1)

    @property
    def spare(self) -> np.ndarray:
        return np.maximum(self.smooth, self.gap) < 1e-3


def excess(drift: np.ndarray, pointwise: np.ndarray, gap: np.ndarray, tolerance: float) -> Excess:
    drift = drift / tolerance
    pointwise = pointwise / (_POINTWISE * tolerance)
    gap = gap / (2 * tolerance)
    total = max(drift.sum(), pointwise.max(), gap.sum())
    return Excess(np.maximum(_over_share(drift), pointwise), _over_share(gap), total)


def has_stagnated(totals: list[float]) -> bool:
    """Whether errors near the tolerance have outlasted two refinements, as rounding's do."""
    return len(totals) > 2 and 0.7 * totals[-3] < totals[-1] < _NEAR_ENOUGH


def _over_share(errors: np.ndarray) -> np.ndarray:
    """Errors over the level at which, if the larger ones were cut to it, they would sum to ½."""
    if errors.sum() <= 1:
        return np.minimum(errors * len(errors), 1)
    rising = np.sort(np.minimum(errors, 1))
    levels = (0.5 - np.cumsum(rising) + rising) / np.arange(len(rising), 0, -1)
    return errors / levels[np.argmax(levels <= rising)]


def refined(
    path: Polynomials, excess: Excess, lines: np.ndarray, free: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Cut intervals by the order of their errors, which is low where one stands out.

    Where that comes with a jump or a kink in a control, an edge goes there too, unless one
    that is `free` to move is beside it. Returns the edges, and those of them at which one of the
    controls that are `lines` goes from one extreme to the other.
    """
    edges, smooth, gap = path.edges, np.minimum(excess.smooth, 1e30), excess.gap
    around = np.pad(smooth, 1, "reflect" if len(smooth) > 1 else "edge")
    order = np.where(smooth > 100 * np.minimum(around[:-2], around[2:]), 2.5, DEGREE + 1)
    needed = np.maximum((2 * smooth) ** (1 / order), np.sqrt(gap))
    worth_it = (smooth > 0.5) | (gap > 1)
    divisible = np.diff(edges) > _SHORTEST * max(edges[-1] - edges[0], 1e-3 * abs(edges).max())
    pieces = np.where(worth_it & divisible, np.clip(np.ceil(needed), 2, _MOST_PIECES), 1)
    suspect = ((gap > 1) | (smooth > 1) & (order < DEGREE)) & divisible
    suspect &= ~(np.isin(edges[:-1], free) | np.isin(edges[1:], free))
    n = len(path.costate_steps)
    kinks, jumps = _junctions(edges, path.at(NODES)[n:-n], suspect)
    bangs = np.zeros((len(jumps), len(edges) + 1))
    bangs[lines, 1:-1] = _bangs(path, lines)
    between = (bangs[:, :-2] * bangs[:, 2:] < 0)[:, suspect] & ~np.isnan(jumps)
    switches = np.union1d(jumps[between], bang_bang_edges(path, lines))
    junctions = np.union1d(np.append(kinks, jumps[~np.isnan(jumps)]), switches)
    edges = with_breakpoints(subdivided(edges, pieces.astype(int)), junctions)
    return edges, switches[np.isin(switches, edges[1:-1])]


def _bangs(path: Polynomials, lines: np.ndarray) -> np.ndarray:
    """For each of these controls and each interval: 1 at its greatest, −1 at its least, else 0."""
    n = len(path.costate_steps)
    means = path.at(np.array([0.5]))[n:-n][lines, :, 0]
    least, greatest = means.min(1, keepdims=True), means.max(1, keepdims=True)
    near = _NEAR * (greatest - least) * (greatest - least > _NEAR * np.maximum(greatest, -least))
    return (means > greatest - near).astype(float) - (means < least + near)


def bang_bang_edges(path: Polynomials, lines: np.ndarray) -> np.ndarray:
    """Those at which one of these controls jumps from one extreme to the other."""
    bangs = _bangs(path, lines)
    return path.edges[1:-1][(bangs[:, :-1] * bangs[:, 1:] < 0).any(0)]


def _junctions(
    edges: np.ndarray, values: np.ndarray, suspect: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """In each suspect interval, the time that best joins the controls on its two sides.

    That is a kink where their tangents meet, or else a jump that gives the control its mean.
    The jumps have a row for each control, with NaN for none.
    """
    lengths = np.diff(edges)
    if not (len(values) and suspect.any()):
        return np.empty(0), np.empty((len(values), suspect.sum()))
    own = np.flatnonzero(suspect)
    left, right = np.maximum(own - 1, 0), np.minimum(own + 1, len(lengths) - 1)
    slopes = np.diff(values) / np.diff(NODES) / lengths[:, None]
    incoming, outgoing = slopes[:, left, -1] * lengths[own], slopes[:, right, 0] * lengths[own]
    before = np.where(left < own, values[:, left, -1], values[:, own, 0])
    after = np.where(own < right, values[:, right, 0], values[:, own, -1])
    ranges = np.ptp(values, axis=(1, 2))[:, None]
    with np.errstate(all="ignore"):
        lead = 1 + NODES[0] * lengths[right] / lengths[own]
        kinks = (after - lead * outgoing - before) / (incoming - outgoing)
        jumps = (after - values[:, own] @ WEIGHTS) / (after - before)
        sharp, bent = abs(after - before) / ranges, abs(incoming - outgoing) / ranges
    kinked = (abs(kinks - 0.5) < 0.499) & (left < own) & (own < right)
    jumped = ~kinked & (abs(jumps - 0.5) < 0.499) & (sharp > _SHARP)
    kinked &= bent == np.where(kinked, bent, 0).max(0)
    kinks, jumps = (edges[own] + lengths[own] * x for x in (kinks, jumps))
    return kinks[kinked], np.where(jumped, jumps, np.nan)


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


def inherited(instance: Instance, guess: Moved, intervals: int) -> Start:
    """The earlier mesh where it was needed, with no interval longer than one of so many."""
    earlier, (start, end) = guess.path, guess.edges
    edges, switching = earlier.edges, NO_TIMES
    if isinstance(earlier, Polynomials) and earlier.spare is not None:
        switching = NO_TIMES if earlier.modes else guess.placed(earlier.switching)
        merged = earlier.spare[:-1] & earlier.spare[1:] & (np.arange(len(edges) - 2) % 2 == 0)
        edges = np.delete(edges, 1 + np.flatnonzero(merged))
    edges = guess.placed(edges)
    margin = 1e-6 * (end - start)
    edges = np.concatenate(
        [[start], edges[(start + margin < edges) & (edges < end - margin)], [end]]
    )
    pieces = np.ceil(0.99 * intervals * np.diff(edges) / (end - start)).astype(int)
    switching = switching[(start + margin < switching) & (switching < end - margin)]
    return Start(instance, subdivided(edges, pieces), guess, switching=switching)
