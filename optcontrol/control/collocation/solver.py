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
from optcontrol.control.collocation.scales import Scales, fenced
from optcontrol.control.diagnosis import cause_of, infeasible_start, not_finite
from optcontrol.control.guess import Guess, Moved, shaken, simulated
from optcontrol.control.instance import Instance
from optcontrol.control.path import Budget, Candidate, Outcome, Path, evenly

_FIRST_INTERVALS = 12
_SKETCH_INTERVALS = 6
_MOST_INTERVALS = 10_000
_MOST_MESHES = 25
_LEEWAY = 100  # tolerances by which the initial state may break a constraint, as in a closed loop
_MISLEADING = 0.2  # a solution with such errors is a worse start than the guess
_STALLS = 5  # meshes on which the solver may stop short of its tolerance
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
    """Whether the program was posed and solved well enough to stand as the result."""

    @property
    def converged(self) -> bool:
        return self.iterate.outcome is Outcome.OPTIMAL


@dataclass(frozen=True)
class Collocation:
    instance: Instance
    guess: Path
    tolerance: float
    budget: Budget
    straight: bool = False
    """Whether each control is a line on each interval, too stiff to exploit a coarse mesh."""

    def sketch(self) -> Solved | None:
        """A rough solution, quickly: enough to start shooting from."""
        return self._solve(evenly(self.guess, _SKETCH_INTERVALS), self.guess, _SKETCH)

    def rounds(self) -> Iterator[Solved | Candidate]:
        """The solution on each mesh that is too coarse, and then the result."""
        solved, escapes, stalls = self._first(), 0, 0
        for _ in range(_MOST_MESHES):
            stalls += solved.iterate.stalled
            if not solved.converged or stalls > _STALLS:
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
                solved = self._solve(edges, away, _COLD) or solved
            else:
                yield self.failure(solved, Outcome.NOT_A_MINIMUM)
                return
        outcome = Outcome.NOT_CONVERGED if solved.converged else solved.iterate.outcome
        yield self.failure(solved, outcome)

    def _first(self) -> Solved:
        """The first attempt that converges, or else the last with a verdict."""
        tried = self._until_converged(self._attempts())
        if not tried:
            raise not_finite(self.instance, self.guess)
        verdicts = [x for x in tried if x.iterate.outcome is not Outcome.NOT_CONVERGED]
        return (verdicts or tried)[-1]

    def _attempts(self) -> Iterator[Solved | None]:
        """The start, the mesh, a runaway iterate or too little time may be the whole trouble."""
        instance, guess, intervals = self.instance, self.guess, _FIRST_INTERVALS
        if isinstance(guess, Moved):
            yield self._solve(mesh.inherited(guess, intervals), guess, _WARM)
            yield self._solve(evenly(guess, intervals), guess, _COLD)
            guess = Guess.of(instance, {instance.problem.time: guess.end})
        yield self._solve(evenly(guess, intervals), guess, _COLD)
        other = simulated(instance, shaken(instance, guess, 0.1, seed=0))
        yield self._solve(evenly(other, 3 * intervals), other, _COLD)
        yield self._by_way_of(fenced(instance, guess), evenly(guess, 3 * intervals), guess)
        for stretch in (4, 20, 1e3, 1e5):
            if not other.edges[-1] < instance.end[1]:
                break
            other = shaken(instance, guess, 0.1, seed=0, stretch=stretch)
            earliest = max(instance.end[0], float(other.edges @ [0.1, 0.9]))
            unhurried = replace(instance, end=(earliest, instance.end[1]))
            yield self._by_way_of(unhurried, evenly(other, 3 * intervals), other)
        other = shaken(instance, guess, 0.3, seed=1)
        yield self._solve(evenly(other, 8 * intervals), other, _COLD)

    def _continue(self, last: Solved, edges: np.ndarray, error: float) -> Solved:
        """Solve on a new mesh. `error` is that of the last solution, relative to its size."""

        def attempts() -> Iterator[Solved | None]:
            # A loose solve leaves room under the slack of a norm, which would pass for an error.
            loose = error > 1e5 * self.tolerance and not last.program.positive.size
            effort = _COLD._replace(
                barrier=float(np.clip(error, _WARM.barrier, _COLD.barrier)),
                tolerance=10 * self.tolerance if loose else 0.0,
            )
            span = np.interp(edges, edges[[0, -1]], self.guess.edges[[0, -1]])
            if error > _MISLEADING:
                yield self._by_way_of(self.instance, span, self.guess)
                yield self._solve(span, self.guess, effort)
            warm = effort._replace(lenient=last.iterate.lenient)
            yield self._solve(edges, last.path, warm, last.scales)
            yield self._solve(edges, last.path, _COLD)
            yield self._by_way_of(fenced(self.instance, self.guess), span, self.guess)
            if error <= _MISLEADING:
                yield self._solve(span, self.guess, _COLD)

        tried = self._until_converged(attempts())
        if not tried:
            return last._replace(iterate=last.iterate._replace(outcome=Outcome.NOT_CONVERGED))
        return tried[-1] if tried[-1].converged or not self.budget.left else tried[0]

    def _until_converged(self, attempts: Iterator[Solved | None]) -> list[Solved]:
        tried = []
        for solved in filter(None, attempts):
            tried.append(solved)
            if solved.converged or not self.budget.left:
                break
        return tried

    def _by_way_of(self, narrower: Instance, edges: np.ndarray, guess: Path) -> Solved | None:
        """Solve with less freedom, and then from there with all of it."""
        held = replace(self, instance=narrower, straight=True)._solve(edges, guess, _COLD)
        if not (held and held.converged):
            return None
        return self._solve(held.path.edges, held.path, _COLD._replace(barrier=1e-3), held.scales)

    def _solve(
        self, edges: np.ndarray, guess: Path, effort: uno.Effort, scales: Scales | None = None
    ) -> Solved | None:
        """None if the problem is not finite at the guess. `scales` come with a solution."""
        instance, budget, end = self.instance, self.budget, edges[-1]
        knots = instance.breakpoints(end)
        if len(knots) and (effort is not _SKETCH or len(knots) < _FIRST_INTERVALS):
            edges = mesh.with_breakpoints(edges, knots)
        # Once the final time is roughly known, the mesh stays on the jumps that come before it.
        jumps = instance.breakpoints(end, interpolated=False) if instance.free_time else knots[:0]
        settled = jumps[jumps < end - 1e-3 * (end - edges[0])] if scales else jumps[:0]
        pivot, anchored = settled.max(initial=edges[0]), bool(scales) or not len(jumps)
        scales, finest = scales or Scales.judged(instance, guess), max(1e-3 * self.tolerance, 1e-13)
        effort = effort._replace(
            tolerance=max(effort.tolerance, finest), iterations=min(effort.iterations, budget.left)
        )
        try:
            program = NonlinearProgram(instance, edges, pivot, guess, scales, self.straight)
            iterate = uno.minimize(program, effort)
            budget.spent += min(max(iterate.iterations, 1), budget.left)
            path = program.path(iterate.x, iterate.multipliers)
            cost, shown = program.cost(iterate.x, path)
        except FloatingPointError:
            return None
        if iterate.outcome is Outcome.ITERATION_LIMIT and budget.left:
            iterate = iterate._replace(outcome=Outcome.NOT_CONVERGED)
        shrunk = (scales.variables / shown.variables)[: program.n].max()
        well_scaled = max(shrunk, program.cost_unit / shown.cost) < 20
        held_back = len(settled) > 0 and path.edges[-1] < pivot + 0.01 * (end - pivot)
        tight = effort.tolerance == finest and not iterate.stalled
        exact = tight and well_scaled and anchored and not held_back
        return Solved(program, iterate, path, cost, shown, exact)

    def _assess(self, solved: Solved) -> Assessment:
        return assess(solved.program, solved.path, solved.scales, self.tolerance)

    def failure(self, solved: Solved, outcome: Outcome) -> Candidate:
        errors = self._assess(solved)
        if errors.at_start.max() > _LEEWAY * self.tolerance:
            outcome, cause = Outcome.INFEASIBLE, infeasible_start(self.instance.problem, errors)
        elif np.ptp(solved.path.edges) < 1e-9 * np.ptp(self.guess.edges):
            cause = "The final time shrinks to the start. Give oc.Free a later lower bound."
        else:
            settled = solved.converged and not solved.iterate.stalled
            cause = cause_of(outcome, self.instance.problem, solved.cost, errors, settled)
        return Candidate(solved.path, solved.cost, errors.residuals, outcome, "collocation", cause)
