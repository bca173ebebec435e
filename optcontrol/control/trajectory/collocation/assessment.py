"""The errors of a collocation solution, interval by interval."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import sympy as sp

from optcontrol._solve import solve
from optcontrol.backends.llvm.host import register_width
from optcontrol.control.closed_forms import clip
from optcontrol.control.problem import ControlProblem
from optcontrol.control.trajectory.collocation.contacts import Contacts
from optcontrol.control.trajectory.collocation.polynomials import DEGREE, Polynomials
from optcontrol.control.trajectory.collocation.program import NonlinearProgram
from optcontrol.control.trajectory.collocation.scales import Scales
from optcontrol.control.trajectory.instance import Instance
from optcontrol.control.trajectory.path import Residuals
from optcontrol.control.trajectory.residuals import check_ends, check_points, of_state_alone, peaks
from optcontrol.systems.ode import ODE, as_written

_FRACTIONS = np.linspace(0, 1, 13)
_STOPS = np.array([0.25, 0.6, 1.0])  # between the nodes, and the right edge
_SHIFTS = (-13, -1, 1, 13)  # to the next point, and to the same one of the next interval
_BRIEF = 0.003  # of the span
_COSTATE = 4  # times the error of the state, since its polynomial has a lower order
_MOST_STEPS = 2000
_ACTIVE = 1e-5  # a constraint this near, for its size, may have a multiplier


@dataclass(frozen=True)
class Assessment:
    """Errors of each interval, relative to the size of the states, constraints or cost."""

    residuals: Residuals
    drift: np.ndarray
    """Of the state and the cost at the right edge. These add up."""
    pointwise: np.ndarray
    """Of the state, the costate and the constraints within the interval."""
    gap: np.ndarray
    """What the control loses by not switching or bending at the right time. These add up."""
    violations: np.ndarray
    """The worst of each bound and path constraint, in the problem's units."""
    misses: np.ndarray
    """Of the conditions at the ends."""
    defects: np.ndarray
    """Of each state, summed over the mesh."""
    at_start: np.ndarray
    """By how much the initial state breaks each bound and path constraint, relatively."""
    riding: bool
    """Whether the path meets a constraint on the state, away from its ends."""


class _Replay:
    """The dynamics and the running cost under a polynomial control, with its bounds.

    The polynomial's variable is a state, so that `solve` does not look for the kinks of each row.
    """

    def __init__(self, problem: ControlProblem, turns: tuple[int, ...]) -> None:
        fraction, cost, self.pace = sp.Dummy(), sp.Dummy(), sp.Dummy()
        self.coefficients = [sp.Dummy() for _ in problem.controls for _ in range(DEGREE + 1)]
        laws = {}
        for k, u in enumerate(problem.controls):
            value = sp.S.Zero
            for coefficient in self.coefficients[k * (DEGREE + 1) : (k + 1) * (DEGREE + 1)][::-1]:
                value = value * fraction + coefficient
            laws[u] = value if len(problem.states) + k in turns else clip(value, *problem.bounds[u])
        rates = dict(zip(problem.states, problem.rates, strict=True))
        rates |= {cost: problem.running_cost, fraction: self.pace}
        written = {as_written(x): as_written(rate.xreplace(laws)) for x, rate in rates.items()}
        self.system = ODE(written, problem.time)


def assess(
    program: NonlinearProgram,
    path: Polynomials,
    scales: Scales,
    tolerance: float,
    contacts: Contacts | None,
) -> Assessment:
    """Re-simulate each interval, and test the constraints and the control between its nodes."""
    sizes, _, cost = scales
    instance, n, edges, count = program.instance, program.n, path.edges, program.intervals
    scale = np.append(sizes[:n], cost)
    errors = _replay(instance, path, scale, tolerance / count)
    errors[:n] -= path.at(_STOPS)[:n]
    errors[n, :, :-1] = 0
    errors[n, :, -1] -= program.nodes.values[0].reshape(DEGREE, -1).sum(0)
    errors = np.nan_to_num(abs(errors), nan=np.inf, posinf=np.inf)
    relative = (errors / scale[:, None, None]).max(0)

    lengths, hair = np.diff(edges)[:, None], 16 * np.spacing(abs(edges).max())
    times = edges[:-1, None] + hair + (lengths - 2 * hair) * _FRACTIONS
    points = path.at(_FRACTIONS)
    trials = _trial_controls(program, points[n:-n].reshape(-1, times.size))
    checked = check_points(instance, times.ravel(), points.reshape(-1, times.size), trials)
    violations, savings = (x.reshape(-1, *times.shape) for x in checked)
    crossed = np.isin(edges[1:], path.modes.crossings if path.modes else ())
    if contacts:  # on a surface, the formulas as stated may take the other branch
        violations[:, crossed, -1], savings[..., [0, -1]] = violations[:, crossed, -2], 0
    weights = program.weight[program.nodes.rows[1 + n :, 0]][: len(violations) - len(sizes)]
    weights, of_state = np.append(1 / sizes, weights), of_state_alone(instance)
    at_start = np.where(of_state, np.maximum(violations[:, 0, 0], 0) * weights, 0)
    highest = np.where(of_state[:, None], peaks(violations), np.fmax.reduce(violations, 2))
    nearness = highest * weights[:, None] - at_start[:, None]
    # No polynomial keeps a constraint across a jump of the control: ask only that it be brief.
    nearness[~of_state] *= np.minimum(lengths.T / (_BRIEF * (edges[-1] - edges[0])), 1)
    riding = nearness[of_state] > -_ACTIVE
    if contacts:
        riding = np.vstack([riding, contacts.on_state_surfaces])
    gap, loss = (np.trapezoid(x * lengths, _FRACTIONS) for x in _gaps(savings, len(trials), riding))

    _, misses = check_ends(instance, points[:n, 0, 0], edges[-1], points[:n, -1, -1])
    defects, worst = errors[:n, :, -1].sum(1), np.maximum(highest.max(1), 0)
    residuals = Residuals(*map(float, (defects.max(), misses.max(), worst.max(), gap.sum())))
    steps = _costate_steps(points[-n:] * sizes[:n, None, None], cost, riding.any(0), crossed)
    pointwise = np.max([relative.max(1), nearness.max(0), steps / _COSTATE], axis=0)
    return Assessment(
        residuals,
        relative[:, -1],
        pointwise,
        loss / cost,
        worst,
        misses,
        defects,
        at_start,
        bool(riding[:, 1:-1].any()),
    )


def _costate_steps(
    costates: np.ndarray, cost: float, riding: np.ndarray, crossed: np.ndarray
) -> np.ndarray:
    """How far each interval's costate ends from the next one's start, which is more exact."""
    steps = abs(costates[:, :-1, -1] - costates[:, 1:, 0]).max(0) / max(abs(costates).max(), cost)
    steps[riding[:-1] | riding[1:] | crossed[:-1]] = 0
    return np.append(steps, steps[-1:] if len(steps) else 0)


def _trial_controls(program: NonlinearProgram, u: np.ndarray) -> list[np.ndarray]:
    """Those of points nearby, and then each control that enters linearly at each of its bounds."""
    index, instance = np.arange(u.shape[1]), program.instance
    trials = [u.take(index + shift, axis=1, mode="clip") for shift in _SHIFTS]
    for k in np.flatnonzero(program.terms.linear):
        for bound in filter(
            np.isfinite, (x[program.n + k] for x in (instance.lower, instance.upper))
        ):
            trials.append(u.copy())
            trials[-1][k] = bound
    return trials


def _gaps(savings: np.ndarray, trials: int, riding: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The gap in the minimum condition, and the part of it that a finer mesh would gain.

    That is what a nearby control would save, as when a switch comes late. A far one counts for
    less, since on a singular arc it saves only to first order. While the path rides a constraint
    on the state, the costate moves in steps that would pass for a gap.
    """
    nearby = savings[: len(_SHIFTS)].max(0)
    nearby[1:-1][(riding[:, :-2] & riding[:, 1:-1] & riding[:, 2:]).any(0)] = 0
    far = savings[len(_SHIFTS) : trials].max(0, initial=0)
    gap, loss = np.where(
        riding.max(0)[:, None], nearby, [savings.max(0), np.maximum(nearby, far / 30)]
    )
    return gap, loss


def _replay(instance: Instance, path: Polynomials, scale: np.ndarray, error: float) -> np.ndarray:
    """(states and cost, intervals, stops), integrated from each left edge; NaN where that fails."""
    replay = instance.derived(_Replay, tuple(instance.turns))
    n, edges = len(scale) - 1, path.edges[:, None]
    starts, lengths = edges[:-1], np.diff(edges, axis=0)
    coefficients = path.coefficients[n:-n].reshape(-1, len(starts), 1)
    own = dict(zip(replay.coefficients, coefficients, strict=True)) | {replay.pace: 1 / lengths}
    params = {x: own[x] for x in replay.system.parameters if x in own}
    rtol = max(error / 30, 1e-14)
    run = solve(
        replay.system,
        (starts, np.minimum(starts + lengths * _STOPS, edges[1:])),
        np.vstack([path.coefficients[:n, 0], np.zeros((2, len(starts)))]).T[:, None],
        params=instance.params_for(replay.system) | params,
        rtol=rtol,
        atol=rtol * np.append(scale, 1),
        max_steps=_MOST_STEPS,
        on_failure="status",
        threads=1,
        lanes=register_width(),
    )
    return np.where(run.status < 0, np.nan, run.y_final.transpose(2, 0, 1)[:-1])
