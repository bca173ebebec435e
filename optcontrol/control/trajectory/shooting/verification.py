"""The residuals of a set of arcs, from an integration independent of the one that found them."""

from __future__ import annotations

import numpy as np

from optcontrol.control.trajectory.path import Candidate, Outcome, Residuals
from optcontrol.control.trajectory.posing.instance import Instance
from optcontrol.control.trajectory.posing.residuals import (
    check_ends,
    of_state_alone,
    path_names,
    peaks,
    savings_at,
    violations_at,
)
from optcontrol.control.trajectory.posing.switches import Switches
from optcontrol.control.trajectory.shooting.arcs import Arcs
from optcontrol.control.trajectory.shooting.linearization import end_conditions

_POINTS, _POINTS_NEAR_CONSTRAINTS = 2, 12  # on each arc


def verify(arcs: Arcs, sizes: np.ndarray, tolerance: float) -> Candidate:
    """Not converged if the arcs do not join, and no minimum if their extremal will not do."""
    instance, edges, nodes, n = arcs.instance, arcs.edges, arcs.nodes, len(arcs.sizes) // 2
    constrained = instance.problem.state_constrained
    count = _POINTS_NEAR_CONSTRAINTS if constrained else _POINTS
    marks = np.arange((len(edges) - 1) * count + 1)
    times = np.interp(marks, marks[::count], edges)
    reached = arcs.follow(np.maximum(marks - 1, 0) // count, times)
    ends = reached[:, count::count]
    jumps = ends[:-1] - nodes[1:].T
    points, convexity = arcs.with_controls(times, reached[:-1])
    violations = violations_at(instance, times, points)
    savings = savings_at(instance, times, points)
    worst = peaks(violations) if constrained else violations.max(1)
    terminal, misses = check_ends(instance, nodes[0, :n], edges[-1], nodes[-1, :n])
    # The costates price what is left of the jumps, so the cost is right to second order.
    cost = terminal + ends[-1].sum() + np.vdot(nodes[1:, n:].T, jumps[:n])
    defects, gap = abs(jumps).sum(1), savings[:, 1:].max(0) @ (times[1:] - times[:-1])
    residuals = Residuals(*map(float, (defects[:n].max(), misses.max(), max(worst.max(), 0), gap)))

    outcome, cause = Outcome.NOT_A_MINIMUM, ""
    errors = np.append(defects / arcs.sizes, end_conditions(arcs, sizes)[0][:, 0])
    if not abs(errors).max() <= tolerance:
        outcome = Outcome.NOT_CONVERGED
    elif not (convexity > 0).all():
        cause = "the Hamiltonian is not convex in the control"
    elif constrained and (broken := _broken(instance, violations, tolerance)).any():
        cause = f"the extremal breaks {path_names(instance.problem)[broken.argmax()]}"
    elif not instance.end[0] <= edges[-1] <= instance.end[1]:
        cause = "the extremal's final time is outside its bounds"
    elif (time := instance.derived(Switches).jump_met(instance, arcs)) is not None:
        cause = f"the extremal meets a jump with the state at t = {time:.4g}"
    else:
        outcome = Outcome.OPTIMAL
    return Candidate([arcs], [float(cost)], residuals, outcome, "shooting", cause)


def _broken(instance: Instance, violations: np.ndarray, tolerance: float) -> np.ndarray:
    """The constraints on the state that are exceeded by more than a small part of their range."""
    return of_state_alone(instance) & (peaks(violations) > tolerance * abs(violations).max(1))
