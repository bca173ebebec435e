"""The cheaper path that small residuals can hide where the dynamics are unstable.

A path that holds an unstable state down for no gain has a costate that decays. Once that is below
the tolerance it passes for zero, although the dynamics would amplify it to order one. So where a
costate fades, the solution is judged by what Newton's step saves, and not by its residuals.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from optcontrol.control.trajectory.collocation.single_mesh import Part, Solved
from optcontrol.control.trajectory.nlp.kkt import Point
from optcontrol.control.trajectory.transcription.polynomials import DEGREE, Polynomials
from optcontrol.control.trajectory.transcription.program import NonlinearProgram
from optcontrol.control.trajectory.transcription.solution import path_of

_FAR, _OVERFLOWED = 100, 1e50  # steps, in the states' sizes
_FIRM = 1e10  # the stiffness that holds what is active
_ROUNDING = 1e-6
_LENGTHS = 4.0 ** -np.arange(12)


class Descent(NamedTuple):
    paths: list[Polynomials]
    """Whose controls are cheaper, and whose states follow the linearised dynamics."""
    saving: float
    admissible: bool
    """Whether those states keep their bounds and the inequalities."""


def hidden_descent(solved: Solved, tolerance: float) -> Descent | None:
    """None unless a step far beyond the states' sizes saves more than the tolerance."""
    program, prices = solved.program, [*map(_prices, solved.parts)]
    fades = [x[..., -1].max(1) < tolerance * x.max((1, 2), initial=1) for x in prices]
    mattered = any((x[own] > tolerance).any() for x, own in zip(prices, fades, strict=True))
    if not (mattered and sum(map(_most_growth, solved.parts, fades)) > np.log(_FAR)):
        return None

    point = Point(*map(np.concatenate, zip(*(part.point for part in solved.parts), strict=True)))
    states, defects = program.states_and_defects()
    pairs = np.array([np.concatenate(x, axis=None) for x in (states, defects)])
    counts = [x[0].size for x in prices]
    faded = pairs[:, np.concatenate([*map(np.repeat, fades, counts)])]
    weights = np.append(1, point.multipliers)
    weights[1 + faded[1]] = weights[1 + program.inequalities] = 0
    with np.errstate(all="ignore"):
        newton = partial(_newton_step, program, weights, pairs, faded[0])
        # Only the bounds that a step without them would press on are held.
        pressures = point.bound_multipliers
        outwards = newton(point._replace(bound_multipliers=0 * pressures)) * pressures > 0
        step = newton(point._replace(bound_multipliers=outwards * pressures))
        if not abs(step).max() > _FAR:
            return None
        least = 10 * tolerance * solved.cost_size
        found = [*_descents(program, weights, faded[0], point, step, least)]
    return max(found, key=lambda x: (x.admissible, x.saving), default=None)


def _descents(
    program: NonlinearProgram,
    weights: np.ndarray,
    faded: np.ndarray,
    point: Point,
    step: np.ndarray,
    least: float,
) -> Iterator[Descent]:
    """The fractions of the step that save the `least`, and break no bound but a faded state's."""
    level = weights @ program.values(point.x)
    for x in (point.x + length * step for length in _LENGTHS):
        try:
            values = program.values(x)
        except FloatingPointError:
            continue
        saving = (level - weights @ values) * program.unit
        outside = (x < program.bounds[0] - _ROUNDING) | (x > program.bounds[1] + _ROUNDING)
        if saving > least and not np.delete(outside, faded).any():
            broken = outside.any() or (values[1:][program.inequalities] > _ROUNDING).any()
            pairs = zip(program.phases, program.split(point._replace(x=x)), strict=True)
            yield Descent([path_of(*pair, 0) for pair in pairs], saving, not broken)


def _prices(part: Part) -> np.ndarray:
    """The sizes of the scaled costates: (states, nodes, intervals)."""
    phase = part.program
    return abs(part.point.multipliers[phase.layout.defects]).reshape(phase.n, DEGREE, -1)


def _most_growth(part: Part, among: np.ndarray) -> float:
    """Gershgorin's bound on the e-foldings of a change in these states, scaled or as stated."""
    phase, (rows, columns) = part.program, part.program.nodes.terms.jacobian
    phase.values(part.point.x)
    states = np.flatnonzero(among)
    kept = np.isin(rows - 1, states) & np.isin(columns, states)
    rows, columns, slopes = rows[kept] - 1, columns[kept], phase.nodes.slopes[kept]
    slopes = np.where((rows == columns)[:, None], slopes, abs(slopes))
    sums, sizes = rows == np.arange(phase.n)[:, None], phase.scales.variables
    rates = (np.dot(sums * ratios, slopes) for ratios in (1, sizes[columns] / sizes[rows]))
    return min(x.max(0).clip(0).sum() for x in rates)


def _newton_step(
    program: NonlinearProgram,
    weights: np.ndarray,
    pairs: np.ndarray,
    faded: np.ndarray,
    point: Point,
) -> np.ndarray:
    """For the Lagrangian with these weights, with no barrier on the `faded` states. Zero if none.

    The solver's own factors would not do, since their rounding acts as a small cost on every state.
    Here each state is eliminated by the defect that it `pairs` with, which is Riccati's recursion,
    so that a curvature of zero stays zero. The other unknowns are damped.
    """
    from scipy.sparse import block_array, csr_array, diags_array
    from scipy.sparse.linalg import splu

    x, (states, defects), size, limits = point.x, pairs, len(point.x), program.inequalities
    slopes = csr_array((program.slopes(x), program.sparsity.jacobian), (len(weights), size))
    lower = csr_array((program.curvatures(x, weights), program.hessian_pattern), (size, size))
    stiffness = np.fmin(abs(point.bound_multipliers) / abs(program.bounds - x).min(0), _FIRM) + 1
    stiffness[states] -= 1
    stiffness[faded] = 0
    give, kept = np.full(len(weights) - 1, 1 / _FIRM), np.ones(len(weights) - 1)
    give[defects] = 0
    give[limits] += abs(program.values(x)[1:] / point.multipliers)[limits]
    of_others = abs(slopes[1:]) @ np.isin(range(size), faded, invert=True)
    kept[limits] = (of_others > 0)[limits] & (give[limits] < 1 / _ROUNDING)
    hessian = lower + lower.T + diags_array(stiffness - lower.diagonal())
    jacobian = diags_array(kept) @ slopes[1:]
    matrix = block_array([[hessian, jacobian.T], [jacobian, diags_array(-give)]], format="csr")

    order, partner = program.sparsity.kkt.order, np.arange(size + len(give))
    partner[states], partner[size + defects] = size + defects, states
    try:
        factors = splu(matrix[partner[order]][:, order].tocsc(), "NATURAL", diag_pivot_thresh=0)
    except RuntimeError:  # it is singular
        return 0 * x
    vector = np.append(-weights @ slopes, np.zeros(len(give)))
    vector[order] = factors.solve(vector[partner[order]])
    step, dynamics = vector[:size], jacobian[defects]
    if (abs(dynamics @ step) > _ROUNDING * (abs(dynamics) @ abs(step) + _ROUNDING)).any():
        return 0 * x
    step[faded] = np.nan_to_num(step[faded], nan=_OVERFLOWED)
    return np.nan_to_num(step).clip(-_OVERFLOWED, _OVERFLOWED)
