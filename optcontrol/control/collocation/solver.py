"""Solving on finer and finer meshes, until the errors are within the tolerance."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from optcontrol.control.collocation import mesh, uno
from optcontrol.control.collocation.assessment import Assessment, assess
from optcontrol.control.collocation.curvature import is_minimum
from optcontrol.control.collocation.polynomials import Polynomials
from optcontrol.control.collocation.program import NonlinearProgram
from optcontrol.control.collocation.scales import Scales
from optcontrol.control.diagnosis import cause_of, infeasible_start, not_finite
from optcontrol.control.guess import Moved, shaken, simulated
from optcontrol.control.instance import Instance
from optcontrol.control.path import Budget, Candidate, Outcome, Path

_FIRST_INTERVALS = 12
_SKETCH_INTERVALS = 6
_MOST_INTERVALS = 4000
_MOST_MESHES = 25
_LEEWAY = 100  # tolerances by which the initial state may break a constraint, as in a closed loop
_ESCAPES = 2  # attempts to leave a saddle point
_COLD = uno.Effort(barrier=0.1, tolerance=0.0, iterations=400)
_WARM = _COLD._replace(barrier=1e-5)
_SKETCH = uno.Effort(barrier=0.1, tolerance=1e-3, iterations=60)


class Solved(NamedTuple):
    """The solution on one mesh."""

    program: NonlinearProgram
    iterate: uno.Iterate
    path: Polynomials
    cost: float
    scales: Scales
    """As the solution shows them."""
    exact: bool
    """Whether the solver's tolerance was fine enough for a solution of that size."""

    @property
    def converged(self) -> bool:
        return self.iterate.outcome is Outcome.OPTIMAL


@dataclass(frozen=True)
class Collocation:
    instance: Instance
    guess: Path
    tolerance: float
    budget: Budget

    def sketch(self) -> Solved:
        """A rough solution, quickly: enough to start shooting from."""
        return self._solve(_uniform(self.guess, _SKETCH_INTERVALS), self.guess, _SKETCH)

    def rounds(self) -> Iterator[Solved | Candidate]:
        """The solution on each mesh that is too coarse, and then the result."""
        solved, escapes = self._first(), 0
        for _ in range(_MOST_MESHES):
            if not solved.converged:
                break
            errors, edges = self._assess(solved), solved.path.edges
            if errors.at_start.max() > _LEEWAY * self.tolerance:
                break
            path = replace(solved.path, riding=errors.riding)
            smooth, gap = mesh.excess(errors, self.tolerance)
            if max(smooth.max(), gap.max()) > 1:
                yield solved._replace(path=path)
                edges = mesh.refined(edges, smooth, gap)
                knots = len(self.instance.breakpoints(edges[-1]))
                if not len(path.edges) < len(edges) <= _MOST_INTERVALS + 4 * knots:
                    break
                solved = self._continue(solved, edges, errors.pointwise.max())
            elif not solved.exact:
                solved = self._continue(solved, edges, 0)
            elif is_minimum(solved.program, solved.iterate):
                path = replace(path, spare=np.maximum(smooth, gap) < 1e-3)
                yield Candidate(path, solved.cost, errors.residuals, Outcome.OPTIMAL, "collocation")
                return
            elif escapes < _ESCAPES:
                escapes += 1
                away = shaken(self.instance, path, 0.1 * escapes**2, seed=escapes)
                solved = self._solve(edges, away, _COLD)
            else:
                yield self.failure(solved, Outcome.NOT_A_MINIMUM)
                return
        outcome = Outcome.NOT_CONVERGED if solved.converged else solved.iterate.outcome
        yield self.failure(solved, outcome)

    def _first(self) -> Solved:
        """The first attempt that converges, or else the last with a verdict."""
        failures = []
        for solved in self._attempts():
            if solved.converged or not self.budget.left:
                return solved
            failures.append(solved)
        verdicts = [x for x in failures if x.iterate.outcome is not Outcome.NOT_CONVERGED]
        return (verdicts or failures)[-1]

    def _attempts(self) -> Iterator[Solved]:
        """The start, the mesh or too little time may each be the whole trouble."""
        instance, guess = self.instance, self.guess
        if isinstance(guess, Moved):
            yield self._solve(mesh.inherited(guess, _FIRST_INTERVALS), guess, _WARM)
        yield self._solve(_uniform(guess, _FIRST_INTERVALS), guess, _COLD)
        other = simulated(instance, shaken(instance, guess, 0.1, seed=0))
        yield self._solve(_uniform(other, 3 * _FIRST_INTERVALS), other, _COLD)
        for stretch in (4, 20, 1e3, 1e5):
            if not other.edges[-1] < instance.end[1]:
                break
            other = shaken(instance, guess, 0.1, seed=0, stretch=stretch)
            earliest = max(instance.end[0], float(other.edges @ [0.1, 0.9]))
            unhurried = replace(self, instance=replace(instance, end=(earliest, instance.end[1])))
            held = unhurried._solve(_uniform(other, 3 * _FIRST_INTERVALS), other, _COLD)
            if held.converged:
                yield self._continue(held, held.path.edges, 1e-3)
        other = shaken(instance, guess, 0.3, seed=1)
        yield self._solve(_uniform(other, 8 * _FIRST_INTERVALS), other, _COLD)

    def _continue(self, last: Solved, edges: np.ndarray, error: float) -> Solved:
        """From the last solution; failing that, with a fresh barrier, and then from the guess."""
        effort = _COLD._replace(
            barrier=float(np.clip(error, _WARM.barrier, _COLD.barrier)),
            tolerance=1e-6 if error > 1e5 * self.tolerance else 0.0,
        )
        span = np.interp(edges, edges[[0, -1]], self.guess.edges[[0, -1]])
        first = self._solve(edges, last.path, effort, last.scales)
        for fresh in ((edges, last.path), (span, self.guess)):
            if first.converged or not self.budget.left:
                break
            if (again := self._solve(*fresh, _COLD)).converged:
                return again
        return first

    def _solve(
        self, edges: np.ndarray, guess: Path, effort: uno.Effort, scales: Scales | None = None
    ) -> Solved:
        instance, budget, pivot = self.instance, self.budget, self.instance.start
        knots = instance.breakpoints(edges[-1])
        if len(knots) and (effort is not _SKETCH or len(knots) < _FIRST_INTERVALS):
            edges = mesh.with_breakpoints(edges, knots)
        jumps = (
            instance.breakpoints(edges[-1], interpolated=False) if instance.free_time else knots[:0]
        )
        if scales:  # the mesh stays on the jumps, as long as the final time stays after them
            pivot = jumps[jumps < 0.001 * pivot + 0.999 * edges[-1]].max(initial=pivot)
        anchored = bool(scales) or not len(jumps)
        scales = scales or Scales.judged(instance, guess)
        try:
            program = NonlinearProgram(instance, edges, pivot, guess, scales)
        except FloatingPointError:
            raise not_finite(instance, guess, edges) from None
        finest = max(1e-3 * self.tolerance, 1e-12)
        effort = uno.Effort(
            effort.barrier, max(effort.tolerance, finest), min(effort.iterations, budget.left)
        )
        iterate = uno.minimize(program, effort)
        budget.spent += min(max(iterate.iterations, 1), budget.left)
        if iterate.outcome is Outcome.ITERATION_LIMIT and budget.left:
            iterate = iterate._replace(outcome=Outcome.NOT_CONVERGED)
        path = program.path(iterate.x, iterate.multipliers)
        cost, shown = program.cost(iterate.x, path)
        n = program.n
        shrunk = np.append(scales.variables[:n], program.cost_unit) / np.append(
            shown.variables[:n], shown.cost
        )
        held = pivot > instance.start and path.edges[-1] < 0.99 * pivot + 0.01 * edges[-1]
        exact = effort.tolerance == finest and shrunk.max() < 20 and anchored and not held
        return Solved(program, iterate, path, cost, shown, exact)

    def _assess(self, solved: Solved) -> Assessment:
        return assess(solved.program, solved.path, solved.scales, self.tolerance)

    def failure(self, solved: Solved, outcome: Outcome) -> Candidate:
        errors = self._assess(solved)
        if errors.at_start.max() > _LEEWAY * self.tolerance:
            outcome, cause = Outcome.INFEASIBLE, infeasible_start(self.instance.problem, errors)
        else:
            cause = cause_of(outcome, self.instance.problem, solved.cost, errors, solved.converged)
        return Candidate(solved.path, solved.cost, errors.residuals, outcome, "collocation", cause)


def _uniform(path: Path, intervals: int) -> np.ndarray:
    return np.linspace(path.edges[0], path.edges[-1], intervals + 1)
