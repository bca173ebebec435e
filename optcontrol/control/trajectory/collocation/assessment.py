"""The errors of a collocation solution, interval by interval."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from optcontrol.control.trajectory.collocation.local_errors import hidden_changes, local_errors
from optcontrol.control.trajectory.collocation.single_mesh import Part
from optcontrol.control.trajectory.path import Residuals
from optcontrol.control.trajectory.posing.graphs import Graphs
from optcontrol.control.trajectory.posing.instance import Instance
from optcontrol.control.trajectory.posing.residuals import (
    check_ends,
    of_state_alone,
    peaks,
    savings_at,
    violations_at,
)
from optcontrol.control.trajectory.posing.switches import Switches
from optcontrol.control.trajectory.transcription.phase import Transcription
from optcontrol.control.trajectory.transcription.polynomials import DEGREE

_FRACTIONS = np.linspace(0, 1, 13)
_SHIFTS = (-13, -1, 1, 13)  # to the next point, and to the same one of the next interval
_BRIEF = 0.003  # of the span
_COSTATE = 4  # times the error of the state, since its polynomial has a lower order
_ACTIVE = 1e-5  # a constraint this near, for its size, may have a multiplier


@dataclass(frozen=True)
class Assessment:
    """Errors of each interval, relative to the size of the states, constraints or cost."""

    residuals: Residuals
    drift: np.ndarray
    """Of the state and the cost at the right edge. These add up."""
    pointwise: np.ndarray
    """Of the state, the costate and the constraints within the interval."""
    worst: float
    """The greatest of those, but for the constraints on the controls."""
    gap: np.ndarray
    """What the control loses by not switching or bending at the right time. These add up."""
    violations: tuple[np.ndarray, np.ndarray, np.ndarray]
    """The misses at the ends, the worst of each constraint, and the defects, in their own units."""
    at_start: np.ndarray
    """By how much the initial state breaks each bound and path constraint, relatively."""
    at_kinks: float
    """The greatest error of the costate where the state crosses a kink."""
    at_bound: np.ndarray
    """Which states reach one of their bounds."""
    riding: bool
    """Whether the path meets a constraint on the state, away from its ends."""

    @property
    def violation(self) -> float:
        return float(sum(x.sum() for x in self.violations))

    def beyond(self, miss: float, slackness: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The three kinds of error, less what a loose solve may have left, and no mesh removes."""
        errors = (
            (self.drift, miss + slackness),
            (self.pointwise, miss + slackness),
            (self.gap, slackness),
        )
        drift, pointwise, gap = (np.maximum(x - noise, 0) for x, noise in errors)
        return drift, pointwise, gap


def assess(part: Part, linked: list[float]) -> Assessment:
    """Estimate each interval's error, and test the constraints and the control between its nodes.

    `linked` has the values of the states that the phase's links lead to.
    """
    program, path, contacts = part.program, part.path, part.contacts
    instance, n, edges = program.instance, program.n, path.edges
    sizes, cost, lengths = part.scales.variables, part.scales.cost, np.diff(edges)[:, None]
    scale = np.append(cost, sizes[:n])
    crossed = np.isin(edges[1:], path.modes.crossings if path.modes else ())
    errors = local_errors(instance, path, program.nodes.values[0].reshape(DEGREE, -1).sum(0))
    relative = (errors / scale).max(2)
    relative[:, -1] += (hidden_changes(instance, path, crossed) / scale).max(1)

    hair, points = 16 * np.spacing(abs(edges).max()), path.at(_FRACTIONS)
    times = edges[:-1, None] + hair + (lengths - 2 * hair) * _FRACTIONS
    highest, nearness, at_start = _constraints(part, times, points, crossed)
    riding = nearness[of_state := of_state_alone(instance)] > -_ACTIVE
    if contacts:
        riding = np.vstack([riding, contacts.on_state_surfaces])
    gap, loss = (np.trapezoid(x * lengths, _FRACTIONS) for x in _gaps(part, times, points, riding))

    # Across a kink the state's error is of second order, but the costate's only of first.
    shares, kinked = lengths[:, 0] / np.ptp(edges), _crosses_kink(instance, times, points)
    at_kinks = np.minimum(relative[:, -1] / shares, shares) * (kinked & (not contacts)) / _COSTATE
    steps = np.maximum(_costate_steps(part, riding.any(0), crossed) / _COSTATE, at_kinks)

    _, misses = check_ends(instance, points[:n, 0, 0], edges[-1], points[:n, -1, -1], linked)
    defects, worst = errors[:, -1, 1:].sum(0), np.maximum(highest.max(1), 0)
    return Assessment(
        Residuals(*map(float, (defects.max(), misses.max(), worst.max(), gap.sum()))),
        drift=relative[:, -1],
        pointwise=np.max([relative.max(1), nearness.max(0), steps], axis=0),
        worst=float(max(relative.max(), steps.max(), nearness[of_state].max())),
        gap=loss / cost,
        violations=(misses, worst, defects),
        at_start=at_start,
        at_kinks=float(at_kinks.max()),
        at_bound=nearness[:n].max(1) > -_ACTIVE,
        riding=bool(riding[:, 1:-1].any()),
    )


def _constraints(
    part: Part, times: np.ndarray, points: np.ndarray, crossed: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each bound's and constraint's highest value on each interval, and the same over its size.

    The second is less what the initial state already breaks it by, which is the third.
    """
    program, edges, sizes = part.program, part.path.edges, part.scales.variables
    values = violations_at(program.instance, times.ravel(), points.reshape(-1, times.size))
    values, of_state = values.reshape(-1, *times.shape), of_state_alone(program.instance)
    if part.contacts:  # on a surface, the formulas as stated may take the other branch
        values[:, crossed, -1] = values[:, crossed, -2]
    weights = np.append(1 / sizes, program.weight[program.nodes.rows[1 + program.n :, 0]])[
        : len(values)
    ]
    at_start = np.where(of_state, np.maximum(values[:, 0, 0], 0) * weights, 0)
    highest = np.where(of_state[:, None], peaks(values), np.fmax.reduce(values, 2))
    nearness = highest * weights[:, None] - at_start[:, None]
    # No polynomial keeps a constraint across a jump of the control: ask only that it be brief.
    nearness[~of_state] *= np.minimum(np.diff(edges) / (_BRIEF * np.ptp(edges)), 1)
    return highest, nearness, at_start


def _crosses_kink(instance: Instance, times: np.ndarray, points: np.ndarray) -> np.ndarray:
    """In which intervals the state does."""
    switches = instance.derived(Switches)
    if not (kinks := switches.of_state).any():
        return np.zeros(len(times), bool)
    columns = instance.columns(times.ravel(), points[: len(instance.lower)].reshape(-1, times.size))
    return np.ptp(switches.modes_at(columns)[kinks].reshape(-1, *times.shape), axis=2).any(0)


def _costate_steps(part: Part, riding: np.ndarray, crossed: np.ndarray) -> np.ndarray:
    """How far each interval's costate ends from the next one's start, which is more exact."""
    path, n, still = part.path, part.program.n, part.program.instance.derived(Graphs).still
    sizes = (part.scales.variables[:n] * ~still)[:, None]
    size = max(abs(path.coefficients[-n:, 0] * sizes).max(), part.scales.cost)
    steps = abs(path.costate_steps[:, :-1] * sizes).max(0) / size
    steps[riding[:-1] | riding[1:] | crossed[:-1]] = 0
    return np.append(steps, steps[-1:] if len(steps) else 0)


def _trial_controls(program: Transcription, u: np.ndarray) -> list[np.ndarray]:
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


def _gaps(
    part: Part, times: np.ndarray, points: np.ndarray, riding: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The gap in the minimum condition, and the part of it that a finer mesh would gain.

    That is what a nearby control would save, as when a switch comes late. A far one counts for
    less, since on a singular arc it saves only to first order. While the path rides a constraint
    on the state, the costate moves in steps that would pass for a gap.
    """
    n, flat = part.program.n, points.reshape(-1, times.size)
    trials = _trial_controls(part.program, flat[n:-n])
    savings = savings_at(part.program.instance, times.ravel(), flat, trials).reshape(
        -1, *times.shape
    )
    if part.contacts:  # on a surface, the formulas as stated may take the other branch
        savings[..., [0, -1]] = 0
    nearby = savings[: len(_SHIFTS)].max(0)
    nearby[1:-1][(riding[:, :-2] & riding[:, 1:-1] & riding[:, 2:]).any(0)] = 0
    far = savings[len(_SHIFTS) : len(trials)].max(0, initial=0)
    gap, loss = np.where(
        riding.max(0)[:, None], nearby, [savings.max(0), np.maximum(nearby, far / 30)]
    )
    return gap, loss
