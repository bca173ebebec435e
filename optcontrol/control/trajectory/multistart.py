"""Restarts of a search whose result passes the local tests of optimality but may be wrong."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from optcontrol.control.problem import ControlProblem
from optcontrol.control.trajectory.collocation.scales import Scales
from optcontrol.control.trajectory.collocation.slacks import slacks_of
from optcontrol.control.trajectory.graphs import Graphs, Sampler, columns_along
from optcontrol.control.trajectory.guess import Moved, with_control_offset
from optcontrol.control.trajectory.instance import Instance
from optcontrol.control.trajectory.path import Budget, Candidate, Outcome, Path, evenly
from optcontrol.control.trajectory.residuals import check_points, of_state_alone, path_names
from optcontrol.control.trajectory.switches import Switches
from optcontrol.graph.derivatives import jacobian
from optcontrol.graph.nodes import Node, inputs
from optcontrol.graph.traversal import inputs_read
from optcontrol.nonsmooth.features import Features

Searcher = Callable[[Instance, Path], Candidate]

_SURVEY = 4096  # times at which a path is tested for obstacles
_THINNING = 64
_DETOURS = 4
_GLANCE = 31  # intervals, at whose edges a control is compared with its guess
_LEEWAY = 1000  # tolerances by which a path may exceed a constraint or a cost, and not count
_STILL = 1e-6  # of a control's size
_NUDGE = 0.5  # likewise


def resolve_brief_constraints(
    search: Searcher, instance: Instance, start: Path, tolerance: float, budget: Budget
) -> Candidate:
    """Search, then add mesh edges around any constraint broken between samples, and repeat."""
    found, detours, count = search(instance, start), 0, len(instance.lower)
    sampler = instance.derived(_constraint_sampler, bool(instance.signals))
    while found.outcome is Outcome.OPTIMAL and sampler:
        times, violations, broken = _survey(instance, found, sampler, tolerance)
        if not broken.any():
            break
        if detours == _DETOURS or not budget.left:
            row, column = np.argwhere(broken)[0]
            return replace(
                found,
                outcome=Outcome.NOT_CONVERGED if budget.left else Outcome.ITERATION_LIMIT,
                residuals=replace(found.residuals, constraints=float(np.nanmax(violations))),
                cause=(
                    f"At t = {times[column]:.4g} the path breaks "
                    f"{path_names(instance.problem)[count + row]}, too briefly for the mesh to "
                    "hold it. Give a guess that keeps clear of it."
                ),
            )
        borders = np.flatnonzero(np.diff(broken.any(0)))
        worst = times[np.where(broken, violations, 0).argmax(1)[broken.any(1)]]
        new = np.concatenate([times[borders], times[borders + 1], worst])
        extra_edges = (*instance.extra_edges, *instance.off_breakpoints(np.unique(new), times[-1]))
        instance, detours = replace(instance, extra_edges=extra_edges), detours + 1
        found = search(instance, start)
    return found


def _survey(
    instance: Instance, found: Candidate, sampler: Sampler, tolerance: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Times that resolve the path constraints, their violations then, and which of those count."""
    path, count = found.path, len(instance.lower)
    times = evenly(path, _SURVEY)
    points, of_state = path(times), of_state_alone(instance)[count:]
    sizes = np.fmax.reduce(abs(check_points(instance, times, points).violations), 1)
    sizes = np.fmax(sizes, _reach(instance, times[::_THINNING], points[:, ::_THINNING]))[count:]
    # What the residual admits to is no news, but only a control may overshoot by much.
    most = np.where(of_state, _LEEWAY * tolerance * sizes, np.inf)
    allowed = np.minimum(2 * found.residuals.constraints, most) + 10 * tolerance * sizes
    times = np.union1d(times, instance.breakpoints(times[-1]))
    times = sampler(partial(columns_along, instance, path), times, allowed.tolist())
    violations = check_points(instance, times, path(times)).violations[count:]
    to_edge = path.edges[np.searchsorted(path.edges, times)] - times
    violations[np.ix_(~of_state, to_edge < 1e-7 * np.ptp(times))] = 0  # the control may leap there
    return times, violations, violations > allowed[:, None]


def _reach(instance: Instance, times: np.ndarray, points: np.ndarray) -> np.ndarray:
    """How each constraint changes with the states: its size, on a path that never leaves it."""
    n, share = len(instance.problem.states), 1e-6
    moves = share * np.eye(len(points), 1 + n, 1) * abs(points).max(1, keepdims=True)
    moved = (points[:, None] + moves[..., None]).reshape(len(points), -1)
    values = check_points(instance, np.tile(times, 1 + n), moved).violations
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

    return Sampler(count, lambda features: [*may_hide(features)])


def choose_final_modes(
    search: Searcher, instance: Instance, start: Path, tolerance: float, budget: Budget
) -> Candidate:
    """Search with the switches at the final time frozen, and beyond any that the path ends on.

    Left free, they let a search run over a jump to a dearer branch, or stall on a kink.
    """
    terms = slacks_of(instance, start.edges[-1])[1].terms
    switches = instance.derived(Switches, terms, instance.free_time)
    if not switches.modes:
        return search(instance, start)

    sizes = np.append(Scales.estimated(instance, start).variables, np.ptp(start.edges))

    def near_end(path: Path) -> list[tuple[float, ...]]:
        """The modes at the end, and then any others that are very near it."""
        columns = columns_along(instance, path, path.edges[-1:])
        moves = np.eye(len(columns), len(sizes)) * sizes * tolerance**0.5
        near = columns + np.hstack([0 * moves[:, :1], moves, -moves])
        return list(dict.fromkeys(map(tuple, switches.modes_at(near).T.tolist())))

    tried = near_end(start)[:1]
    found = search(replace(instance, final_modes=tried[0]), start)
    if found.outcome is not Outcome.OPTIMAL:
        free = search(instance, start) if budget.left else found
        if free.outcome is Outcome.OPTIMAL or not (budget.left and np.isfinite(free.cost)):
            return free
        tried = near_end(free.path)[:1]
        found = search(replace(instance, final_modes=tried[0]), start)
        if found.outcome is not Outcome.OPTIMAL:
            return free
    while modes := next((x for x in near_end(found.path) if x not in tried), None):
        tried.append(modes)
        if not budget.left:
            return replace(found, outcome=Outcome.ITERATION_LIMIT)
        other = search(replace(instance, final_modes=modes), Moved.into(instance, found.path))
        if other.outcome in (Outcome.UNBOUNDED, Outcome.ITERATION_LIMIT):
            return other
        if other.outcome is Outcome.OPTIMAL and other.cost < found.cost - tolerance * abs(
            found.cost
        ):
            found = other
    return found


def restart_unmoved_controls(
    search: Searcher, instance: Instance, start: Path, tolerance: float, budget: Budget
) -> Candidate:
    """Search, then restart with each control that stayed at its guess offset either way.

    A guess of zero often lies on a kink or an inflection, which derivatives take for a minimum.
    """
    found, n = search(instance, start), len(instance.problem.states)
    if isinstance(start, Moved):
        return found
    guessed = start(evenly(start, _GLANCE)[1:-1])[n:-n]
    for _ in instance.problem.controls:
        if found.outcome is not Outcome.OPTIMAL:
            break
        sizes = Scales.estimated(instance, start).variables[n:]
        moves = abs(found.path(evenly(found.path, _GLANCE)[1:-1])[n:-n] - guessed).max(1)
        nudge = np.where(moves <= _STILL * sizes, _NUDGE * sizes, 0)
        others = []
        for sign in (1, -1):
            if nudge.any() and budget.left:
                with suppress(ValueError):  # the problem is not finite that way
                    others.append(
                        search(instance, with_control_offset(instance, found.path, sign * nudge))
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
