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
    unseen = _unseen(problem, path)
    overall, own = (np.hstack([abs(x), unseen]) for x in (gap, gap - inherited))
    return overall.max((0, 1)), own.max((1, 2))


def missed_times(problem: TwoPointProblem, path: Spline, times: np.ndarray) -> np.ndarray:
    """Those of the `times` of the field's features, in each interval that the path is wrong on."""
    edges = np.union1d(path.mesh, times)
    middles, widths = (edges[:-1] + edges[1:]) / 2, np.diff(edges)
    index = path.mesh[1:-1].searchsorted(middles)
    cut = widths < (1 - _EDGES[0] ** 2) * np.diff(path.mesh)[index]
    if not cut.any():
        return np.empty(0)
    middles, index, lengths = middles[cut], index[cut], np.diff(path.mesh)[index[cut]]
    weights = path.basis.slopes_at((middles - path.mesh[index]) / lengths)
    slopes = np.einsum("kj,kjn->kn", weights, path.rises[index]) / lengths[:, None]
    found = _defects(problem, path, middles, path(middles), slopes, widths[cut])
    return edges[:-1][cut][np.isin(index, index[found.max(-1) > 1])]


def _unseen(problem: TwoPointProblem, path: Spline) -> np.ndarray:
    """What a jump of the field would do between a node and the nearest Gauss point.

    Both paths would miss it, so the defect is sampled there.
    """
    lengths, first = np.diff(path.mesh)[:, None], path.basis.points[0]
    slopes = path.basis.slopes_at(_EDGES) @ path.rises / lengths[..., None]
    widths = lengths * np.array([_EDGES[1], first, first, _EDGES[1]])
    return _defects(
        problem, path, times_within(path.mesh, _EDGES), path.within(_EDGES), slopes, widths
    )


def _defects(
    problem: TwoPointProblem,
    path: Spline,
    times: np.ndarray,
    states: np.ndarray,
    slopes: np.ndarray,
    widths: np.ndarray,
) -> np.ndarray:
    """What y′ − f at these times adds up to over these widths.

    The part that errors within the tolerance explain is discounted, since a stiff field magnifies
    them.
    """
    tolerance, n, widths = problem.tolerance(path.largest()), states.shape[-1], widths[..., None]
    rates = problem.rates(times.ravel(), states.reshape(-1, n)).reshape(states.shape)
    found = np.nan_to_num(widths * abs(slopes - rates) / tolerance, nan=0, posinf=0)
    if (suspect := found.max(-1) > 0.5).any():
        gains = abs(problem.jacobians(times[suspect], states[suspect]))
        explained = (gains @ np.tile(tolerance, suspect.sum())).reshape(-1, n)
        found[suspect] /= 1 + widths[suspect] * explained / tolerance
    return found
