"""Multiple shooting on Hamilton's equations, by a damped Newton's method."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from optcontrol._core.meshes import subdivided
from optcontrol.control.problem import ControlProblem
from optcontrol.control.trajectory.path import Budget, Candidate, Outcome, Path
from optcontrol.control.trajectory.posing.guess import Moved
from optcontrol.control.trajectory.posing.instance import Instance
from optcontrol.control.trajectory.shooting.arcs import Arcs
from optcontrol.control.trajectory.shooting.linearization import (
    LOOSE,
    Linearization,
    Linearizer,
    phases,
)
from optcontrol.control.trajectory.shooting.verification import verify
from optcontrol.steppers.base import Stepper

_FEWEST_ARCS = np.linspace(0, 1, 17)
_PHASE = 2.5  # the most on one arc: below π, so that no conjugate point hides within it
_MOST_ITERATIONS, _MOST_ARCS = 25, 50_000
_SHORTEST_STEP = 1 / 20


class ShootingFailed(Exception):
    """The message completes "Shooting failed because …"."""


def unsupported_reason(instance: Instance) -> str | None:
    """Why this is no problem for shooting, if it is not."""
    if (instance.initial[0] < instance.initial[1]).any():
        return "an initial value is free"
    if instance.free_time and not instance.smooth_in_time:
        return "the final time is free, and an input is sampled or jumps"
    return instance.derived(_structural_reason)


def _structural_reason(problem: ControlProblem) -> str | None:
    for u, kind in problem.pontryagin().kinds.items():
        if kind == "affine":
            return f"the Hamiltonian is affine in {u}, which is then bang-bang or singular"
        if kind == "numerical":
            return f"the minimising {u} has no closed form"
    mixed = (c.has(*problem.states) and c.has(*problem.controls) for c in problem.path_inequalities)
    if problem.path_equalities or any(mixed):
        return "a path constraint ties the state"
    return None


@dataclass(frozen=True)
class Shooting:
    """The unknowns are the state and costate at each node, ν, and the final time if it is free."""

    instance: Instance
    method: str | Stepper
    tolerance: float
    budget: Budget

    def solve(self, guess: Path) -> Candidate:
        """Raises `ShootingFailed`, unless it finds a minimum or the budget runs out."""
        edges = (1 - _FEWEST_ARCS) * guess.edges[0] + _FEWEST_ARCS * guess.edges[-1]
        with np.errstate(all="ignore"):
            arcs, earlier = self._on(guess, edges), getattr(guess, "path", None)
            if not (isinstance(earlier, Arcs) and len(earlier.edges) == len(edges)):
                while len(edges := self._shortened(arcs, 0.7 * _PHASE)) > len(arcs.edges):
                    arcs = self._on(guess, edges)
            while True:
                arcs, last, candidate = self._newton(arcs)
                if candidate.outcome is Outcome.ITERATION_LIMIT:
                    return candidate
                if candidate.outcome is Outcome.NOT_A_MINIMUM:
                    raise ShootingFailed(candidate.cause)
                if phases(arcs).max() <= _PHASE:
                    break
                arcs = self._on(arcs, self._shortened(arcs, 0.7 * _PHASE))
            if not last.is_minimum():
                raise ShootingFailed("the extremal has a conjugate point, and may be no minimum")
        return candidate

    def _shortened(self, arcs: Arcs, phase: float) -> np.ndarray:
        pieces = np.maximum(np.ceil(phases(arcs) / phase), 1)
        if not pieces.sum() <= _MOST_ARCS:
            raise ShootingFailed(f"the problem is too sensitive for {_MOST_ARCS} arcs")
        return subdivided(arcs.edges, np.minimum(pieces, 8).astype(int))

    def _on(self, guess: Path, edges: np.ndarray) -> Arcs:
        """The guess as nodes. They are verified by another method, at a finer tolerance."""
        problem, n = self.instance.problem, len(self.instance.problem.states)
        if isinstance(guess, Moved) and isinstance(guess.path, Arcs):
            z = guess.path.canonical(guess.earlier(edges))
        else:
            z = guess(edges)[np.r_[:n, -n:0]]
        z[:n, 0] = self.instance.initial[0]
        sizes = abs(z).max(1).reshape(2, n)
        largest = sizes.max(1, keepdims=True)
        sizes = np.maximum(sizes, 1e-3 * np.where(largest > 0, largest, 1e3)).ravel()
        count = len(problem.final_equalities) + len(problem.final_inequalities)
        multipliers = guess.multipliers if len(guess.multipliers) == count else np.zeros(count)
        other = "dopri5" if self.method == "tsit5" else "tsit5"
        return Arcs(self.instance, edges, z.T, multipliers, sizes, self.tolerance / 300, other)

    def _newton(self, arcs: Arcs) -> tuple[Arcs, Linearization, Candidate]:
        """Halve a step until the residual falls, and integrate only as finely as the next needs."""
        linearize, floor = Linearizer(self.method), 1e-3 * arcs.sizes
        finest, length = self.tolerance / 100, 1.0
        rtol = finest if finest > LOOSE / 1000 else LOOSE
        last = linearize(arcs, rtol)
        for _ in range(_MOST_ITERATIONS):
            self.budget.spend(np.nan, float(abs(last.jumps).max()))
            step, of_multipliers = last.step()
            change, exact = float(abs(step).max()), rtol == finest
            if not change < np.inf:
                break
            noise = 100 * rtol
            rtol = max(min(LOOSE, min(change, 1) ** 4), finest) if change > 0.05 else finest
            arcs = _stepped(last, length * step, length * of_multipliers, floor)
            near = exact and length == 1 and change * max(change, LOOSE) < 3 * self.tolerance
            if near or not self.budget.left:
                candidate = verify(arcs, last.sizes, self.tolerance)
                if near and candidate.outcome is not Outcome.NOT_CONVERGED:
                    return arcs, last, candidate
                if not self.budget.left:
                    return arcs, last, replace(candidate, outcome=Outcome.ITERATION_LIMIT)
                if change < self.tolerance:  # the integrator is less exact than it was asked to be
                    rtol = finest = finest / 10
            while not _improves(trial := linearize(arcs, rtol), last, noise):
                if (length := length / 2) < _SHORTEST_STEP:
                    raise ShootingFailed("Newton's iteration stalled")
                arcs = _stepped(last, length * step, length * of_multipliers, floor)
            last, length = trial, min(1.0, 2 * length)
        raise ShootingFailed("Newton's iteration did not converge")


def _improves(trial: Linearization, last: Linearization, noise: float) -> bool:
    sizes = np.maximum(last.sizes, trial.sizes)
    return trial.residual(sizes) < max(last.residual(sizes), noise)


def _stepped(
    last: Linearization, step: np.ndarray, of_multipliers: np.ndarray, floor: np.ndarray
) -> Arcs:
    """A component's size is at least a small part of the terms that make it up."""
    arcs, size = last.arcs, len(floor)
    nodes, edges = arcs.nodes + step[:, :size] * arcs.sizes, arcs.edges
    if arcs.instance.free_time:
        edges = edges + (edges - edges[0]) * max(step[0, -1], -0.9)
    own = abs(nodes).max(0)
    made = abs(last.transitions[:, :size, :size]).max(0) @ (own / arcs.sizes) * arcs.sizes
    sizes = np.maximum(np.maximum(own, 1e-3 * made), floor)
    multipliers = arcs.multipliers + of_multipliers
    return Arcs(arcs.instance, edges, nodes, multipliers, sizes, arcs.rtol, arcs.method)
