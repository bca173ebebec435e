"""Estimates of a collocation solution's error, in units of the tolerance."""

from __future__ import annotations

import numpy as np

from optcontrol._core.meshes import times_within
from optcontrol.bvp.polynomials import Spline
from optcontrol.bvp.problem import TwoPointProblem

_PROBES = np.linspace(0, 1, 13)
_EDGES = np.array([1e-6, 1e-3, 1 - 1e-3, 1 - 1e-6])


def errors(problem: TwoPointProblem, path: Spline, rough: Spline) -> tuple[np.ndarray, np.ndarray]:
    """The error of each component, and how much each interval makes, given a lower-order path."""
    tolerance = problem.tolerance(path.largest())
    gap = (path.within(_PROBES) - rough.within(_PROBES)) / tolerance
    # What an interval inherits from the others varies slowly across it.
    inherited = gap[:, :1] + (gap[:, -1:] - gap[:, :1]) * _PROBES[:, None]
    unseen = _unseen(problem, path, tolerance)
    overall, own = (np.hstack([abs(x), unseen]) for x in (gap, gap - inherited))
    return overall.max((0, 1)), own.max((1, 2))


def _unseen(problem: TwoPointProblem, path: Spline, tolerance: np.ndarray) -> np.ndarray:
    """What a jump of the field would do between a node and the nearest Gauss point.

    Both paths would miss it, so the defect y′ − f is sampled there. The part of it that errors
    within the tolerance explain is discounted, since a stiff field magnifies them.
    """
    times, states = times_within(path.mesh, _EDGES), path.within(_EDGES)
    lengths, n = np.diff(path.mesh)[:, None, None], len(tolerance)
    rates = problem.rates(times.ravel(), states.reshape(-1, n)).reshape(states.shape)
    defects = abs(path.basis.slopes_at(_EDGES) @ path.rises / lengths - rates)
    first = path.basis.points[0]
    widths = lengths * np.array([_EDGES[1], first, first, _EDGES[1]])[:, None]
    found = np.nan_to_num(widths * defects / tolerance, nan=0, posinf=0)
    if (suspect := found.max(-1) > 0.5).any():
        slopes = abs(problem.jacobians(times[suspect], states[suspect]))
        explained = (slopes @ np.tile(tolerance, suspect.sum())).reshape(-1, n)
        found[suspect] /= 1 + widths[suspect] * explained / tolerance
    return found
