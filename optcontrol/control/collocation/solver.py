"""Solving on finer and finer meshes, until the errors are within the tolerance."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from optcontrol.control.collocation import mesh, uno
from optcontrol.control.collocation.assessment import Assessment, assess
from optcontrol.control.collocation.curvature import is_minimum
from optcontrol.control.collocation.polynomials import NODES, Polynomials
from optcontrol.control.collocation.program import NonlinearProgram, Scales
from optcontrol.control.diagnosis import cause_of, not_finite
from optcontrol.control.guess import Moved, shaken, simulated
from optcontrol.control.instance import Instance
from optcontrol.control.path import Budget, Candidate, Outcome, Path, magnitudes

_FIRST_INTERVALS = 12
_SKETCH_INTERVALS = 6
_SKETCH_TOLERANCE = 1e-3
_MOST_INTERVALS = 4000
_MOST_MESHES = 25
_MOST_ITERATIONS = 400  # on one mesh
_COLD, _WARM = 0.1, 1e-5  # barrier parameters


class Solved(NamedTuple):
    """The solution on one mesh."""

    program: NonlinearProgram
    iterate: uno.Iterate
    path: Polynomials
    cost: float
    scales: Scales
    """As the solution shows them."""

    @property
    def converged(self) -> bool:
        return self.iterate.outcome is Outcome.OPTIMAL


@dataclass
class Collocation:
    instance: Instance
    guess: Path
    tolerance: float
    budget: Budget

    def __post_init__(self) -> None:
        instance, n = self.instance, len(self.instance.problem.states)
        points = self.guess(np.linspace(*self.guess.edges[[0, -1]], 9))[:-n]
        if not np.isfinite(points).all():
            raise ValueError("The guess is not finite throughout the span.")
        points[:n, 0] = np.clip(points[:n, 0], *instance.initial)
        points[list(instance.targets), -1] = list(instance.targets.values())
        sizes, half = magnitudes(points), (instance.upper - instance.lower) / 2
        sizes = np.where(points.any(1) | (half == 0), sizes, np.minimum(sizes, half))
        self._prior = Scales(sizes)

    def sketch(self) -> Solved:
        """A rough solution, quickly: enough to start shooting from."""
        edges = np.linspace(*self.guess.edges[[0, -1]], _SKETCH_INTERVALS + 1)
        return self._solve(edges, self.guess, self._prior, _COLD, _SKETCH_TOLERANCE, False)

    def rounds(self) -> Iterator[Solved | Candidate]:
        """The solution on each mesh that is too coarse, and then the result."""
        solved, escapes = self._first(), 0
        for _ in range(_MOST_MESHES):
            if not solved.converged:
                break
            errors = self._assess(solved)
            smooth, gap = mesh.excess(errors, self.tolerance)
            edges, path = solved.path.edges, solved.path
            if max(smooth.max(), gap.max()) > 1:
                yield solved
                edges = mesh.refined(edges, smooth, gap)
                knots = len(self.instance.breakpoints(edges[-1]))
                if not len(path.edges) < len(edges) <= _MOST_INTERVALS + 4 * knots:
                    break
                solved = self._continue(solved, edges, errors.pointwise.max())
            elif not self._well_scaled(solved):
                solved = self._continue(solved, edges, 0)
            elif is_minimum(solved.program, solved.iterate):
                path = replace(path, spare=np.maximum(smooth, gap) < 1e-3)
                yield Candidate(path, solved.cost, errors.residuals, Outcome.OPTIMAL, "collocation")
                return
            elif escapes < 2:
                escapes += 1
                away = shaken(self.instance, path, 0.1 * escapes**2, escapes)
                solved = self._solve(edges, away, solved.scales._replace(cost=None), _COLD)
            else:
                yield self._failure(solved, Outcome.NOT_A_MINIMUM)
                return
        yield self._failure(
            solved, Outcome.NOT_CONVERGED if solved.converged else solved.iterate.outcome
        )

    def _first(self) -> Solved:
        """Fail only if finer meshes and other starts do too: either may be the whole trouble."""
        for edges, guess, barrier in self._starts():
            solved = self._solve(edges, guess, self._prior, barrier)
            if solved.converged or not self.budget.left:
                break
        return solved

    def _starts(self) -> Iterator[tuple[np.ndarray, Path, float]]:
        instance, guess = self.instance, self.guess
        if isinstance(guess, Moved):
            yield mesh.inherited(guess, _FIRST_INTERVALS), guess, _WARM
        start, end = guess.edges[[0, -1]]
        yield np.linspace(start, end, _FIRST_INTERVALS + 1), guess, _COLD
        yield (
            np.linspace(start, end, 3 * _FIRST_INTERVALS + 1),
            simulated(instance, shaken(instance, guess, 0.1, 0)),
            _COLD,
        )
        yield (
            np.linspace(start, end, 8 * _FIRST_INTERVALS + 1),
            shaken(instance, guess, 0.3, 1),
            _COLD,
        )

    def _continue(self, last: Solved, edges: np.ndarray, error: float) -> Solved:
        """From the last solution, more cautiously if that fails, and then from the first guess."""
        solved = self._solve(edges, last.path, last.scales, float(np.clip(error, _WARM, _COLD)))
        if not solved.converged and self.budget.left:
            solved = self._solve(edges, last.path, last.scales._replace(cost=None), _COLD)
        if not solved.converged and self.budget.left:
            span = np.interp(edges, edges[[0, -1]], self.guess.edges[[0, -1]])
            solved = self._solve(span, self.guess, self._prior, _COLD)
        return solved

    def _solve(
        self,
        edges: np.ndarray,
        guess: Path,
        scales: Scales,
        barrier: float,
        tolerance: float | None = None,
        exact_knots: bool = True,
    ) -> Solved:
        instance, pivot = self.instance, self.instance.start
        if exact_knots and len(knots := instance.breakpoints(edges[-1])):
            edges = mesh.with_breakpoints(edges, knots)
            if barrier < _COLD:
                pivot = knots[knots < 0.1 * pivot + 0.9 * edges[-1]].max(initial=pivot)
        try:
            program = NonlinearProgram(instance, edges, pivot, guess, scales)
        except FloatingPointError:
            raise not_finite(instance, guess, edges) from None
        tolerance = tolerance or max(1e-3 * self.tolerance, 1e-12)
        iterate = uno.minimize(program, tolerance, barrier, min(self.budget.left, _MOST_ITERATIONS))
        self.budget.spent += min(max(iterate.iterations, 1), self.budget.left)
        if iterate.outcome is Outcome.ITERATION_LIMIT and self.budget.left:
            iterate = iterate._replace(outcome=Outcome.NOT_CONVERGED)
        path = program.path(iterate.x, iterate.multipliers)
        cost = float(program.objective(iterate.x) / program.weight[0])
        sizes = abs(path.at(NODES)[: len(instance.lower)]).max((1, 2))
        parts = abs(program.nodes.values[0]).sum() + abs(program.end.values[0, 0])
        sizes = np.maximum(sizes, 1e-3 * self._prior.variables)
        return Solved(
            program, iterate, path, cost, Scales(sizes, max(parts, 1e-6 * program.nominal_cost))
        )

    def _assess(self, solved: Solved) -> Assessment:
        sizes, cost = solved.scales
        return assess(solved.program, solved.path, sizes, cost or 1.0, self.tolerance)

    @staticmethod
    def _well_scaled(solved: Solved) -> bool:
        """Whether the solver's absolute tolerance meant enough for a solution of this size."""
        program, (sizes, cost) = solved.program, solved.scales
        assumed = np.append(program.size[: program.n], program.intervals / program.weight[0])
        return bool((assumed < 20 * np.append(sizes[: program.n], cost or 1.0)).all())

    def _failure(self, solved: Solved, outcome: Outcome) -> Candidate:
        errors = self._assess(solved)
        cause = cause_of(outcome, self.instance, solved.cost, errors, solved.converged)
        return Candidate(solved.path, solved.cost, errors.residuals, outcome, "collocation", cause)
