"""The errors of a collocation solution, interval by interval."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import sympy as sp

from optcontrol.control.collocation.polynomials import DEGREE, Polynomials
from optcontrol.control.collocation.program import NonlinearProgram
from optcontrol.control.evidence import check_ends, check_points
from optcontrol.control.instance import Instance
from optcontrol.control.path import Residuals
from optcontrol.control.problem import ControlProblem, as_written
from optcontrol.integrate.solve import solve
from optcontrol.systems.ode import ODE

_FRACTIONS = np.linspace(0, 1, 13)
_STOPS = np.array([0.25, 0.6, 1.0])  # between the nodes, and the right edge
_MOST_STEPS = 2000
_ACTIVE = 1e-5  # a constraint this near, for its size, may have a multiplier


@dataclass(frozen=True)
class Assessment:
    """Errors of each interval, relative to the size of the states, constraints or cost."""

    residuals: Residuals
    drift: np.ndarray
    """Of the state and the cost at the right edge. These add up."""
    pointwise: np.ndarray
    """Of the state and the constraints within the interval."""
    gap: np.ndarray
    """What the control loses by not switching or bending at the right time. These add up."""
    violations: np.ndarray
    """The worst of each bound and path constraint, in the problem's units."""
    misses: np.ndarray
    """Of the conditions at the ends."""
    defects: np.ndarray
    """Of each state, summed over the mesh."""


class _Replay:
    """The dynamics and the running cost under a polynomial control, with its bounds."""

    def __init__(self, problem: ControlProblem) -> None:
        self.start, self.length = sp.Dummy(), sp.Dummy()
        self.coefficients = [sp.Dummy() for _ in problem.controls for _ in range(DEGREE + 1)]
        fraction, laws = (problem.time - self.start) / self.length, {}
        for k, u in enumerate(problem.controls):
            value = sp.S.Zero
            for coefficient in self.coefficients[k * (DEGREE + 1) : (k + 1) * (DEGREE + 1)][::-1]:
                value = value * fraction + coefficient
            lower, upper = problem.bounds[u]
            laws[u] = sp.Piecewise((lower, value < lower), (upper, value > upper), (value, True))
        rates = zip(
            (*problem.states, sp.Dummy()), (*problem.rates, problem.running_cost), strict=True
        )
        self.system = ODE(
            {as_written(x): as_written(f.xreplace(laws)) for x, f in rates}, problem.time
        )


def assess(
    program: NonlinearProgram, path: Polynomials, sizes: np.ndarray, cost: float, tolerance: float
) -> Assessment:
    """`sizes` and `cost` are the scales of the variables and the cost."""
    instance, n, edges = program.instance, program.n, path.edges
    lengths, count = np.diff(edges), program.intervals
    scale = np.append(sizes[:n], cost)
    reached = _replay(instance, path, scale, tolerance / count)
    errors = np.zeros_like(reached)
    errors[:n] = reached[:n] - path.at(_STOPS)[:n]
    errors[n, :, -1] = reached[n, :, -1] - program.nodes.values[0].reshape(DEGREE, -1).sum(0)
    errors = np.nan_to_num(abs(errors), nan=np.inf, posinf=np.inf)
    relative = (errors / scale[:, None, None]).max(0)

    hair = 16 * np.spacing(abs(edges).max())
    times = edges[:-1, None] + hair + (lengths[:, None] - 2 * hair) * _FRACTIONS
    points = path.at(_FRACTIONS)
    checked = check_points(instance, times.ravel(), points.reshape(len(points), -1))
    violations = checked.violations.reshape(-1, count, len(_FRACTIONS))
    weights = program.weight[program.nodes.rows[1 + n :, 0]][: len(violations) - len(sizes)]
    nearness = np.fmax.reduce(violations, 2) * np.append(1 / sizes, weights)[:, None]
    gap, local_gap = (
        np.trapezoid(np.nan_to_num(x).reshape(count, -1), _FRACTIONS) * lengths
        for x in (checked.gap, checked.local_gap)
    )
    # Along a state constraint the costate moves in steps, which would pass for a gap.
    problem = instance.problem
    path_constraints = (*problem.path_equalities, *problem.path_inequalities)
    of_state = (
        [True] * n
        + [False] * (len(sizes) - n)
        + [not c.has(*problem.controls) for c in path_constraints]
    )
    riding = (nearness[of_state] > -_ACTIVE).any(0)
    within = np.convolve(riding, [1, 1, 1])[1:-1] == 3
    local_gap[within] = 0
    gap = np.where(riding, local_gap, gap)

    _, misses = check_ends(instance, points[:n, 0, 0], edges[-1], points[:n, -1, -1])
    defects, worst = errors[:n, :, -1].sum(1), np.maximum(violations.max((1, 2)), 0)
    residuals = Residuals(*map(float, (defects.max(), misses.max(), worst.max(), gap.sum())))
    pointwise = np.maximum(relative.max(1), nearness.max(0))
    return Assessment(
        residuals, relative[:, -1], pointwise, local_gap / cost, worst, misses, defects
    )


def _replay(instance: Instance, path: Polynomials, scale: np.ndarray, error: float) -> np.ndarray:
    """(states and cost, intervals, stops), integrated from each left edge; NaN where that fails."""
    replay, n, edges = instance.derived(_Replay), len(scale) - 1, path.edges[:, None]
    starts, lengths = edges[:-1], np.diff(edges, axis=0)
    coefficients = path.coefficients[n:-n].reshape(-1, len(starts), 1)
    own = dict(zip(replay.coefficients, coefficients, strict=True))
    own |= {replay.start: starts, replay.length: lengths}
    rtol = max(error / 30, 1e-14)
    run = solve(
        replay.system,
        (starts, np.minimum(starts + lengths * _STOPS, edges[1:])),
        np.vstack([path.coefficients[:n, 0], np.zeros(len(starts))]).T[:, None],
        params=instance.params_for(replay.system)
        | {x: own[x] for x in replay.system.parameters if x in own},
        rtol=rtol,
        atol=rtol * scale,
        max_steps=_MOST_STEPS,
        on_failure="status",
        threads=1,
    )
    return np.where(run.status < 0, np.nan, run.y_final.transpose(2, 0, 1))
