"""A primal–dual interior-point method with a filter line search.

It follows Wächter and Biegler (Mathematical Programming 106, 2006), with Mehrotra's predictor and
corrector (SIAM Journal on Optimization 2, 1992) where Newton's steps succeed, and a trust region
where they do not. Unlike a library's solver, it starts from all of an earlier solution's
multipliers, and factors its matrix stage by stage.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from optcontrol.control.trajectory.nlp.convergence import (
    FAR,
    NEAR,
    ConvergenceTest,
    Errors,
    Progress,
)
from optcontrol.control.trajectory.nlp.filter import Filter, Score
from optcontrol.control.trajectory.nlp.iterate import Direction, Iterate, Trial
from optcontrol.control.trajectory.nlp.kkt import Point, Program
from optcontrol.control.trajectory.path import Budget, Outcome

COLD_BARRIER = 0.1
_WARM_BARRIER = 1e-2  # the most that a warm start raises μ to
_DIVERGED = 1e10  # the unknowns are scaled to be near 1
_FLAT = 1e-6  # curvature that is less negative than this counts as none
_STATIONARY = 1e-7  # the slope of a violation that can fall no further
_BLOCKED, _RAISES = 0.4, 4  # a step that bounds cut to this raises μ, so many times at most
_JAMMED, _JAMS = 0.01, 6  # so many steps as short as this call for restoration
_INFLATED = 1e5  # as do multipliers that grow by this much
_SETTLING = 0.1  # a shift that lets the directions across a flat valley settle
_LEAST_RADIUS = 0.1  # after one shortened step
_BACKTRACKS = 5  # so many shortened steps in a row empty the filter


class Options(NamedTuple):
    barrier: float
    """The first barrier parameter. A small one says that the start is near the solution."""
    tolerance: float
    iterations: int
    enough: float = 0.0
    """A violation and a complementarity that will do if the gradient does not settle."""


class Result(NamedTuple):
    point: Point
    outcome: Outcome
    stalled: bool
    """Whether it is only near a stationary point, short of the tolerance."""
    convex: bool
    """Whether it passes the second-order test for a minimum."""
    miss: float
    slackness: float
    """The greatest of the constraints' misses, and of the gaps times their multipliers."""


def minimize(program: Program, options: Options, budget: Budget) -> Result:
    """From `program.start`. Raises `FloatingPointError` if the program is not finite there."""
    with np.errstate(all="ignore"):
        return _Search(program, options, budget).run()


class _Search:
    def __init__(self, program: Program, options: Options, budget: Budget) -> None:
        self._options, self._budget, self._unit = options, budget, program.unit
        self._left = min(options.iterations, budget.left)
        self._at = at = Iterate(program, options.barrier)
        self._filter = Filter(at.here.violation, options.tolerance)
        self._radius, self._length, self._jams, self._raises = 1.0, 1.0, 0, 0
        self._backtracks = int(options.barrier >= COLD_BARRIER)
        """How many steps in a row had to be shortened. A cold start counts as one."""
        self._dearest = _INFLATED * max(abs(at.multipliers).max(), 100)
        self._best = np.inf, np.inf, program.start
        self._raise_mu(0.03 * (at.duals * at.here.gaps).max(initial=0))

    def run(self) -> Result:
        at, test = self._at, ConvergenceTest(self._options.tolerance, self._options.enough)
        while True:
            progress = test(errors := Errors.at(at), at.here.objective)
            if progress not in (Progress.GOING, Progress.CREEPING):
                flat = 30 * errors.slope * (progress is Progress.SETTLED)
                return self._result(Outcome.OPTIMAL, progress is Progress.STALLED, flat)
            if not abs(at.here.w).max() < _DIVERGED:
                return self._result(Outcome.UNBOUNDED)
            if not self._spend(errors.miss):
                return self._result(Outcome.NOT_CONVERGED)
            at.pose()
            give = 1e-10 * at.mu**0.25 / errors.scale  # lets constraints be redundant
            factored = at.equations.factor(give, _SETTLING * (progress is Progress.CREEPING))
            if factored and self._step(give, max(errors.slope, errors.miss)):
                if not self._is_jammed(errors):
                    continue
            elif errors.miss <= test.acceptable:  # there is no feasibility to restore
                shift = max(100 * at.equations.shift, 1e-4)
                if at.equations.factor(give, shift) and self._advance(at.newton(at.here.misses)):
                    continue
                outcome = Outcome.OPTIMAL if errors.worst < NEAR else Outcome.NOT_CONVERGED
                return self._result(outcome, stalled=errors.worst > test.acceptable)
            if verdict := self._restore():
                return self._result(verdict)
            self._jams, self._dearest = 0, 10 * self._dearest

    def _is_jammed(self, errors: Errors) -> bool:
        """Whether the bounds keep the point from becoming feasible, although μ was raised."""
        if self._length < _BLOCKED and not self._backtracks and self._raises < _RAISES:
            self._raises += self._raise_mu(min(30 * self._at.mu, 0.01 * errors.worst))
        self._jams = (self._jams + 1) * (self._length < _JAMMED and errors.miss > FAR)
        inflated = errors.miss > FAR and abs(self._at.multipliers).max() > self._dearest
        return inflated or self._jams == _JAMS

    def _spend(self, miss: float) -> bool:
        """Count an iteration, if one is left. The best point is the cheapest of those feasible."""
        rank = max(miss, NEAR), self._at.here.objective
        if self._budget.deadline < np.inf and rank < self._best[:2]:
            self._best = *rank, self._at.point
        if self._left <= 0 or not self._budget.left:
            return False
        self._left -= 1
        self._budget.spend(self._at.here.objective * self._unit, miss)
        return True

    def _result(self, outcome: Outcome, stalled: bool = False, flat: float = 0.0) -> Result:
        at = self._at
        convex = outcome is Outcome.OPTIMAL and at.equations.shift <= _FLAT
        if outcome is Outcome.OPTIMAL and not convex:
            at.pose()
            convex = at.equations.is_convex(max(flat, _FLAT), 1e-14)
        late = outcome is Outcome.NOT_CONVERGED and self._budget.expired
        return Result(
            self._best[2] if late else at.point,
            outcome,
            stalled,
            convex,
            abs(at.here.misses).max(),
            (at.duals * at.here.gaps).max(initial=0),
        )

    def _set_mu(self, mu: float) -> None:
        if mu != self._at.mu:
            self._at.mu, self._filter.entries = mu, []

    def _lower_mu(self, error: float, least: float) -> None:
        """For as long as its own problem is nearly solved."""
        products = self._at.duals * self._at.here.gaps
        high, low = products.max(initial=0), products.min(initial=np.inf)
        while least < (mu := self._at.mu) and max(error, high - mu, mu - low) <= 10 * mu:
            self._set_mu(max(least, min(0.2 * mu, mu**1.5)))

    def _raise_mu(self, mu: float) -> bool:
        """A point that hugs the wrong bounds can only creep, so it is moved away from them."""
        at, mu = self._at, min(mu, _WARM_BARRIER)
        if raised := mu > 3 * at.mu:
            self._set_mu(mu)
            at.centre(at.here.w, at.duals)
        return raised

    def _step(self, give: float, error: float) -> bool:
        at, least = self._at, self._options.tolerance / 11
        if len(at.duals) and not self._backtracks:
            mu, entries = at.mu, self._filter.entries
            bold = self._mehrotra(error, least)
            if at.extent(bold.step) <= self._radius and self._advance(bold, patient=False):
                return True
            at.mu, self._filter.entries = mu, entries
        self._lower_mu(error, least)
        return (direction := self._trusted(give)) is not None and self._advance(direction)

    def _mehrotra(self, error: float, least: float) -> Direction:
        """μ follows from how far a step towards μ = 0 could go, but keeps pace with the error."""
        at = self._at
        now, (length, then, errors) = at.duals @ at.here.gaps / len(at.duals), at.predict()
        left = error * min(1, 1 - length + error)
        self._set_mu(min(max(then**3 / now**2, min(at.mu, 0.01 * left), least), COLD_BARRIER))
        return at.newton(at.here.misses, at.mu - errors)

    def _trusted(self, give: float) -> Direction | None:
        """Newton's direction, shifted until its part along the constraints is within the radius."""
        at, misses = self._at, self._at.here.misses
        direction = at.newton(misses)
        for _ in range(3):
            if (extent := at.extent(direction.step)) <= self._radius:
                break
            tangent = at.equations.step(direction.gradient, 0 * misses)[0]
            if (along := at.extent(tangent)) < max(self._radius, extent / 2):
                break
            curvature = abs(direction.gradient @ tangent) / (tangent @ tangent)
            shift = at.equations.shift + curvature * (2 * along / self._radius - 1)
            if not at.equations.factor(give, shift):
                return None
            direction = at.newton(misses)
        return direction

    def _score(self, trial: Trial) -> Score:
        return Score(trial.violation, trial.objective - self._at.mu * trial.logs)

    def _advance(self, direction: Direction, patient: bool = True) -> bool:
        """Take a step that the filter accepts. Unless `patient`, only the longest is tried."""
        at, misses, old = self._at, self._at.here.misses, self._score(self._at.here)
        descent, extent = at.descent(direction, misses), at.extent(direction.step)
        for step in at.steps(direction, misses, self._radius / extent):
            if not patient and (step.backtracked or step.length < _JAMMED):
                return False
            if extent < 1e-13 or self._filter.takes(
                old, self._score(step.trial), step.length, descent
            ):
                break
        else:
            return False
        of_multipliers = step.direction.of_multipliers
        # Moving against a shift would inflate the multipliers, and they the next shift.
        if at.equations.shift and abs(misses).max() > FAR:
            of_multipliers = at.equations.step(step.direction.gradient, 0 * misses)[1]
        at.move(step, of_multipliers)
        self._length, moved = step.length, step.length * extent
        self._backtracks = (self._backtracks + 1) * step.backtracked
        if self._backtracks == _BACKTRACKS:  # it may be an old entry that bars the way
            self._filter.entries = []
        if step.backtracked:
            self._radius = max(2 * moved, _LEAST_RADIUS / self._backtracks**2)
        elif abs(step.trial.violation - (1 - step.length) * old.violation) < NEAR**2:
            self._radius = max(self._radius, 30 * moved)  # the constraints are linear
        elif step.trial.violation < max(old.violation, 1):
            self._radius = max(self._radius, 3 * moved)
        return True

    def _restore(self) -> Outcome | None:
        """Lower the violation until the filter takes the point, or say why that failed.

        It is Levenberg and Marquardt's method on the squared misses, within the barrier.
        """
        at, start, mu = self._at, self._at.here, self._at.mu
        entries = [*self._filter.entries, self._score(start)]
        give = abs(start.misses).max()
        shift = 1e-3
        at.mu, at.duals = min(1e-2 * give, mu), np.minimum(at.duals, 1)
        at.centre(start.w, at.duals)
        nothing, curved = 0 * start.misses, False

        def score(trial: Trial) -> Score:
            return Score(0.0, trial.misses @ trial.misses / (2 * give) - at.mu * trial.logs)

        while True:
            at.multipliers = at.here.misses / give
            slope = at.linearize(0.0)
            if max(slope, at.mu) < _STATIONARY * abs(at.multipliers).max():
                return Outcome.INFEASIBLE
            self._lower_mu(slope, 1e-14)
            at.pose(curved)
            if not (self._spend(abs(at.here.misses).max()) and at.equations.factor(give, shift)):
                return Outcome.NOT_CONVERGED
            direction, old = at.newton(nothing), score(at.here)
            descent = at.descent(direction, nothing)
            steps = at.steps(direction, nothing, 1 / at.extent(direction.step))
            step = next(
                (x for x in steps if score(x.trial).descends_from(old, x.length * descent)), None
            )
            if not step:
                if shift > 1e6:
                    return Outcome.INFEASIBLE if slope < NEAR else Outcome.NOT_CONVERGED
                shift = 100 * at.equations.shift
                continue
            # Near a least violation that is not zero, the constraints' curvature decides.
            curved = slope < 1e-2 and step.trial.violation > 0.99 * at.here.violation
            at.move(step, nothing)
            shift = max(at.equations.shift * (4 if step.backtracked else 0.1), 1e-12)
            here, self._filter.entries = at.here, entries
            new = Score(here.violation, here.objective - mu * here.logs)
            if here.violation < start.violation / 2 and self._filter.admits(new):
                at.mu, at.multipliers, at.duals = mu, nothing, np.minimum(mu / here.gaps, 1e3)
                self._backtracks = 1
                at.equations.forget()
                return None
