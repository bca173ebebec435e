"""Checks of a path against the problem as stated, whichever method found it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import sympy as sp

from optcontrol._core.types import ArrayLike
from optcontrol.backends.llvm.threaded import ThreadedFunction
from optcontrol.control.argmin import spread
from optcontrol.control.problem import ControlProblem
from optcontrol.control.trajectory.path import Path
from optcontrol.control.trajectory.posing.graphs import Graphs, running_terms
from optcontrol.control.trajectory.posing.hamiltonian import ControlHamiltonian
from optcontrol.control.trajectory.posing.instance import Instance
from optcontrol.control.trajectory.posing.standard_form import START
from optcontrol.graph.traversal import inputs_read
from optcontrol.systems.ode import as_written

_TRIALS_PER_CONTROL = 8


class _Checks:
    def __init__(self, problem: ControlProblem) -> None:
        graphs, n = problem.derived(Graphs), len(problem.states)
        last, controls = 1 + n + len(problem.path_equalities), graphs.variables[n:]
        path = [*map(abs, graphs.along[1 + n : last]), *graphs.along[last:]]
        self.path = ThreadedFunction(path, len(graphs.inputs))
        controlled = [not inputs_read([c]).isdisjoint(controls) for c in path]
        self.of_state = ~np.array([False] * n + [True] * len(controls) + controlled)
        self.at_end = ThreadedFunction(graphs.at_end, len(graphs.inputs))


def violations_at(instance: Instance, t: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Of the bounds of each state and control, then of each path constraint; below 0 if slack.

    The points are (y, u, p).
    """
    bounded = points[: len(instance.lower)]
    outside = np.maximum(instance.lower[:, None] - bounded, bounded - instance.upper[:, None])
    return np.concatenate([outside, instance.derived(_Checks).path(instance.columns(t, bounded))])


def savings_at(
    instance: Instance, t: np.ndarray, points: np.ndarray, trials: Sequence[np.ndarray] = ()
) -> np.ndarray:
    """ℋ(u) less ℋ at each trial control, or zero where that is not admissible or no better.

    The trials are the given ones, and then others that are spread over the bounds.
    """
    levels = ControlHamiltonian(instance, t, points)
    everywhere = spread(levels.lower, levels.upper, _TRIALS_PER_CONTROL * len(levels.own) or 1)
    controls = np.empty((len(levels.own), len(trials) + len(everywhere), len(t)))
    controls[:, len(trials) :] = everywhere.T[..., None]
    for k, trial in enumerate(trials):
        controls[:, k] = trial
    with np.errstate(invalid="ignore"):
        return np.fmax(levels.level - levels(controls), 0)


def hamiltonian(instance: Instance, t: np.ndarray, points: np.ndarray) -> np.ndarray:
    """ℋ at points (y, u, p)."""
    n = len(instance.problem.states)
    cost, *rates = instance.derived(running_terms)(instance.columns(t, points[:-n]))
    return cost + (points[-n:] * rates).sum(0)


def hamiltonians(
    instance: Instance, t: np.ndarray, points: np.ndarray, controls: np.ndarray
) -> np.ndarray:
    """ℋ at points (y, u, p) with other controls (m, …, points); ∞ where those are barred."""
    levels = ControlHamiltonian(instance, t, points)
    return levels(controls) + (hamiltonian(instance, t, points) - levels.level)


def check_ends(
    instance: Instance, first: np.ndarray, end: float, last: np.ndarray, linked: ArrayLike = ()
) -> tuple[float, np.ndarray]:
    """The terminal cost, and the miss of each initial value and then of each final constraint.

    `linked` has the values of the states that the links lead to.
    """
    variables = np.append(last, np.zeros(len(instance.lower) - len(last)))
    results = instance.derived(_Checks).at_end(instance.columns(end, variables))
    equal = results[1 : 1 + len(instance.problem.final_equalities)]
    (least, greatest) = instance.initial
    equal[len(equal) - len(instance.links) :] -= linked
    equal[:] = abs(equal)
    misses = np.concatenate([np.maximum(least - first, first - greatest), results[1:]])
    return float(results[0]), np.maximum(misses, 0)


def link_values(instance: Instance, path: Path) -> np.ndarray:
    """What the end of a path makes of the states that its links lead to."""
    last = 1 + len(instance.problem.final_equalities)
    results = instance.derived(_Checks).at_end(instance.along(path, path.edges[-1:]))
    return results[last - len(instance.links) : last, 0]


def peaks(samples: np.ndarray) -> np.ndarray:
    """The maximum along the last axis, allowing for a parabola's top between even samples."""
    left, middle, right = samples[..., :-2], samples[..., 1:-1], samples[..., 2:]
    with np.errstate(all="ignore"):
        slope, bend = (right - left) / 2, 2 * middle - left - right
        near = 2 * abs(slope) <= bend
        near[..., 0] |= (slope[..., 0] < 0) & (-slope[..., 0] < bend[..., 0])
        near[..., -1] |= (slope[..., -1] > 0) & (slope[..., -1] < bend[..., -1])
        tops = np.where(near, middle + slope**2 / (2 * bend), -np.inf)
    return np.fmax(np.fmax.reduce(samples, -1), np.fmax.reduce(tops, -1))


def of_state_alone(instance: Instance) -> np.ndarray:
    """Which rows of `violations_at` no control enters."""
    return instance.derived(_Checks).of_state


def path_names(problem: ControlProblem) -> list[str]:
    """In the order of `violations_at`."""
    return [
        *(f"the bounds of {x}" for x in problem.bounds),
        *(_name(c, "=") for c in problem.path_equalities),
        *(_name(c, "≤") for c in problem.path_inequalities),
    ]


def end_names(instance: Instance) -> list[str]:
    """In the order of the misses of `check_ends`."""
    problem = instance.problem
    equalities = problem.final_equalities[: len(problem.final_equalities) - len(instance.links)]
    return [
        *(f"the initial value of {x}" for x in problem.states),
        *(_name(c, "=", final=True) for c in equalities),
        *(link.name for link in instance.links),
        *(_name(c, "≤", final=True) for c in problem.final_inequalities),
    ]


def _name(constraint: sp.Expr, relation: str, final: bool = False) -> str:
    """As it was stated, on the whole problem's clock."""
    written = as_written(constraint.xreplace({START: 0}))
    kind = "final condition" if final and not written.has(sp.Integral) else "constraint"
    return f"the {kind} {written} {relation} 0"
