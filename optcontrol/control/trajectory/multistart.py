"""Restarts of a search whose result passes the local tests of optimality but may be wrong."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from optcontrol._core.meshes import times_within
from optcontrol.control.problem import ControlProblem
from optcontrol.control.trajectory.path import (
    Budget,
    Candidate,
    Outcome,
    Path,
    Residuals,
    replaced,
)
from optcontrol.control.trajectory.posing.graphs import Graphs, Sampler
from optcontrol.control.trajectory.posing.guess import Moved, with_offsets
from optcontrol.control.trajectory.posing.instance import Instance
from optcontrol.control.trajectory.posing.residuals import of_state_alone, path_names, violations_at
from optcontrol.control.trajectory.posing.standard_form import start_of
from optcontrol.control.trajectory.posing.switches import Switches
from optcontrol.control.trajectory.transcription.scales import Scales
from optcontrol.control.trajectory.transcription.slacks import slacks_of
from optcontrol.graph.derivatives import jacobian
from optcontrol.graph.nodes import Node, inputs
from optcontrol.graph.traversal import inputs_read
from optcontrol.nonsmooth.features import Features

Instances = Sequence[Instance]
Paths = Sequence[Path]
Searcher = Callable[[Instances, Paths], Candidate]

_SURVEY = np.arange(16) / 16  # where each interval is first tested for obstacles
_THINNING = 16
_DETOURS = 4
_LEEWAY = 1000  # tolerances by which a path may exceed a constraint or a cost, and not count
_STILL = 1e-6  # of a control's size
_NUDGE = 0.5  # likewise


def resolve_brief_constraints(
    search: Searcher, instances: Instances, starts: Paths, tolerance: float, budget: Budget
) -> Candidate:
    """Search, then add mesh edges around any constraint broken between samples, and repeat."""
    found = search(instances, starts)
    for detours in itertools.count():
        surveys = (
            (k, *_survey(x, found.paths[k], found.residuals, sampler, tolerance))
            for k, x in enumerate(instances)
            if found.outcome is Outcome.OPTIMAL
            and (sampler := x.derived(_constraint_sampler, bool(x.signals)))
        )
        if not (breach := next((x for x in surveys if x[-1].any()), None)):
            break
        k, times, violations, broken = breach
        instance = instances[k]
        if detours == _DETOURS or not budget.left:
            row, column = np.argwhere(broken)[0]
            name = path_names(instance.problem)[len(instance.lower) + row]
            time = times[column] + start_of(instance, found.paths[k])
            return replace(
                found,
                outcome=Outcome.NOT_CONVERGED,
                residuals=replace(found.residuals, constraints=float(np.nanmax(violations))),
                cause=(
                    f"At t = {time:.4g} the path breaks {name}, too briefly for the mesh "
                    "to hold it. Give a guess that keeps clear of it."
                ),
            )
        borders = np.flatnonzero(np.diff(broken.any(0)))
        worst = times[np.where(broken, violations, 0).argmax(1)[broken.any(1)]]
        new = np.concatenate([times[borders], times[borders + 1], worst])
        extra_edges = (*instance.extra_edges, *instance.off_breakpoints(np.unique(new), times[-1]))
        instances = replaced(instances, k, replace(instance, extra_edges=extra_edges))
        found = search(instances, starts)
    return found


def _survey(
    instance: Instance, path: Path, residuals: Residuals, sampler: Sampler, tolerance: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Times that resolve the path constraints, their violations then, and which of those count."""
    count, times = len(instance.lower), times_within(path.edges, _SURVEY).ravel()
    times = np.append(times, path.edges[-1])
    points, of_state = path(times), of_state_alone(instance)[count:]
    sizes = np.fmax.reduce(abs(violations_at(instance, times, points)), 1)
    sizes = np.fmax(sizes, _reach(instance, times[::_THINNING], points[:, ::_THINNING]))[count:]
    # What the residual admits to is no news, but only a control may overshoot by much.
    most = np.where(of_state, _LEEWAY * tolerance * sizes, np.inf)
    allowed = np.minimum(2 * residuals.constraints, most) + 10 * tolerance * sizes
    times = np.union1d(times, instance.breakpoints(times[-1]))
    times = sampler(partial(instance.along, path), times, allowed)
    violations = violations_at(instance, times, path(times))[count:]
    to_edge = path.edges[np.searchsorted(path.edges, times)] - times
    violations[np.ix_(~of_state, to_edge < 1e-7 * np.ptp(times))] = 0  # the control may jump there
    return times, violations, violations > allowed[:, None]


def _reach(instance: Instance, times: np.ndarray, points: np.ndarray) -> np.ndarray:
    """How each constraint changes with the states: its size, on a path that never leaves it."""
    n, share = len(instance.problem.states), 1e-6
    moves = share * np.eye(len(points), 1 + n, 1) * abs(points).max(1, keepdims=True)
    moved = (points[:, None] + moves[..., None]).reshape(len(points), -1)
    values = violations_at(instance, np.tile(times, 1 + n), moved)
    values = np.nan_to_num(values, neginf=0).reshape(len(values), 1 + n, -1)
    return np.quantile(abs(values - values[:, :1]).sum(1).T, 0.9, axis=0) / share


def _constraint_sampler(problem: ControlProblem, signals: bool) -> Sampler | None:
    """None unless a constraint is curved in the state or moves, and so can be finer than the path.

    Its data are the violations that are allowed.
    """
    graphs, n = problem.derived(Graphs), len(problem.states)
    levels, count = graphs.along[1 + n :], len(graphs.inputs)
    moving = [*range(n), *range(len(graphs.variables), count)]
    timed = not inputs_read(levels).isdisjoint(moving[n : None if signals else n + 1])
    curved = not inputs_read(jacobian(levels, moving).entries).isdisjoint(moving)
    if not (timed or curved or (problem.derived(Switches).modes and levels)):
        return None

    def may_hide(features: Features) -> Iterator[Node]:
        for k, (x, allowed) in enumerate(zip(levels, inputs(len(levels), 4 * count), strict=True)):
            highest = features(x).farthest if k < len(problem.path_equalities) else features(x).high
            yield (highest > allowed) & (features.hidden(x) > allowed)

    return Sampler(count, len(levels), lambda features: [*may_hide(features)])


def choose_final_modes(
    search: Searcher, instances: Instances, starts: Paths, tolerance: float, budget: Budget
) -> Candidate:
    """Search with the switches at the final times frozen, and beyond any that the path ends on.

    Left free, they let a search run over a jump to a dearer branch, or stall on a kink.
    """
    switches = [
        x.derived(Switches, slacks_of(x, start.edges[-1])[1].terms, x.free_time)
        for x, start in zip(instances, starts, strict=True)
    ]
    if not any(x.modes for x in switches):
        return search(instances, starts)

    def near_end(k: int, path: Path) -> list[tuple[float, ...]]:
        """The modes at the end of phase k, and then any others that are very near it."""
        sizes = np.append(
            Scales.estimated(instances[k], starts[k]).variables, np.ptp(starts[k].edges)
        )
        columns = instances[k].along(path, path.edges[-1:])
        moves = np.eye(len(columns), len(sizes)) * sizes * tolerance**0.5
        near = columns + np.hstack([0 * moves[:, :1], moves, -moves])
        return list(dict.fromkeys(map(tuple, switches[k].modes_at(near).T.tolist())))

    def choices(paths: Paths) -> list[tuple[tuple[float, ...], ...]]:
        return list(itertools.product(*map(near_end, range(len(paths)), paths)))

    def frozen(modes: Sequence[tuple[float, ...]], paths: Paths) -> Candidate:
        return search(
            [replace(x, final_modes=y) for x, y in zip(instances, modes, strict=True)], paths
        )

    tried = choices(starts)[:1]
    found = frozen(tried[0], starts)
    if found.outcome is not Outcome.OPTIMAL:
        free = search(instances, starts) if budget.left else found
        if free.outcome is Outcome.OPTIMAL or not (budget.left and np.isfinite(free.cost)):
            return free
        tried = choices(free.paths)[:1]
        found = frozen(tried[0], starts)
        if found.outcome is not Outcome.OPTIMAL:
            return free
    while modes := next((x for x in choices(found.paths) if x not in tried), None):
        tried.append(modes)
        if not budget.left:
            return replace(found, outcome=Outcome.ITERATION_LIMIT)
        other = frozen(modes, list(map(Moved.into, instances, found.paths)))
        if other.outcome in (Outcome.UNBOUNDED, Outcome.ITERATION_LIMIT):
            return other
        if other.outcome is Outcome.OPTIMAL and found.cost - other.cost > tolerance * abs(
            found.cost
        ):
            found = other
    return found


def restart_unmoved(
    search: Searcher, instances: Instances, starts: Paths, tolerance: float, budget: Budget
) -> Candidate:
    """Search, then restart with an offset either way on all that is free but stayed at its guess.

    A guess of zero often lies on a kink or an inflection, which derivatives take for a minimum.
    """
    found = search(instances, starts)
    if isinstance(starts[0], Moved):
        return found
    for _ in range(1 + sum(len(x.problem.controls) for x in instances)):
        if found.outcome is not Outcome.OPTIMAL:
            break
        nudges, others = list(map(_nudge, instances, starts, found.paths)), []
        for x, nudge in zip(instances[1:], nudges[1:], strict=True):
            nudge[: len(x.problem.states)] = 0  # links set those
        for sign in (1, -1):
            if any(x.any() for x in nudges) and budget.left:
                with suppress(ValueError):  # the problem is not finite that way
                    shifts = [sign * x for x in nudges]
                    others.append(
                        search(instances, [*map(with_offsets, instances, found.paths, shifts)])
                    )
        slack = _LEEWAY * tolerance * abs(found.cost)
        cheaper = [x for x in others if x.cost < found.cost - slack]
        better = [x for x in cheaper if x.outcome is Outcome.OPTIMAL]
        if not better:
            # With a gap in the minimum condition too, a search that runs away is the truer verdict.
            away = (x for x in cheaper if x.outcome in (Outcome.UNBOUNDED, Outcome.NOT_CONVERGED))
            return next(away, found) if found.residuals.gap > slack else found
        found = min(better, key=lambda x: x.cost)
    return found


def _nudge(instance: Instance, start: Path, found: Path) -> np.ndarray:
    """An offset for each state and control, which is zero if it is given or the search moved it."""
    count, times = len(instance.lower), (found.edges[1:] + found.edges[:-1]) / 2
    guessed = start(np.interp(times, found.edges[[0, -1]], start.edges[[0, -1]]))
    sizes, free = Scales.estimated(instance, start).variables, np.ones(count, bool)
    free[: len(instance.problem.states)] = instance.initial[0] < instance.initial[1]
    still = abs(found(times) - guessed)[:count].max(1) <= _STILL * sizes
    return np.where(free & still, _NUDGE * sizes, 0)
