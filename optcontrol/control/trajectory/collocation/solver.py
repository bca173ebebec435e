"""Solving on finer and finer meshes, until the errors are within the tolerance."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from optcontrol.control.trajectory.collocation import diagnosis, mesh
from optcontrol.control.trajectory.collocation.assessment import Assessment, assess
from optcontrol.control.trajectory.collocation.descent import Descent, hidden_descent
from optcontrol.control.trajectory.collocation.restructuring import (
    at_rest,
    follow,
    structure_of,
    with_best_modes,
)
from optcontrol.control.trajectory.collocation.single_mesh import COLD, WARM, MeshSolver, Solved
from optcontrol.control.trajectory.collocation.structure import Structure, chatters
from optcontrol.control.trajectory.path import Budget, Candidate, Outcome, Path, Residuals, evenly
from optcontrol.control.trajectory.posing.guess import (
    Guess,
    Moved,
    perturbed,
    simulated,
    with_offsets,
)
from optcontrol.control.trajectory.posing.instance import Instance
from optcontrol.control.trajectory.transcription.free_times import NO_TIMES
from optcontrol.control.trajectory.transcription.phase import Start
from optcontrol.control.trajectory.transcription.scales import Scales, with_finite_bounds

_SMOOTHING = 30.0
_SWITCHING = WARM._replace(iterations=100)  # if free times do not converge soon, fixed ones may
_FIRST_INTERVALS, _FIRST_VALUES = (6, 20), 160  # fewer intervals where there are more states
_MOST_INTERVALS = 10_000
_MOST_MESHES = 25
_LEEWAY = 100  # tolerances by which the initial state may break a constraint, as in a closed loop
_MISLEADING = 0.2  # a solution with such errors is a worse start than the guess
_STALLS = 5  # meshes on which the solver may stop short of its tolerance
_GROWN = 1e3  # times the guess's span
_MISSCALED = 1e3
_ESCAPES = 2  # attempts to leave a saddle point
_WORTHWHILE = 4  # tolerances that other minima must save, to be worth a visit


class _OtherMinima(NamedTuple):
    """What the other minima of the Hamiltonian would save, and a structure that visits them."""

    gap: float = 0.0
    phase: int = 0
    lower: Structure | None = None


class Collocation:
    """The search from one guess. `instances` and `guesses` have an item for each phase."""

    def __init__(
        self,
        instances: Sequence[Instance],
        guesses: Sequence[Path],
        tolerance: float,
        budget: Budget,
    ) -> None:
        self._instances, self._guesses = instances, guesses
        self._solver = MeshSolver(tolerance, budget)
        self._tolerance, self._budget = tolerance, budget

    def solve(self) -> Candidate:
        solver, tolerance = self._solver, self._tolerance
        solved, escapes, stalls, visits, totals = self._first(), 0, 0, list[int](), list[float]()
        for _ in range(_MOST_MESHES):
            solved, errors = self._restructured(solved)
            stalls += solved.stalled
            if not solved.converged or stalls > _STALLS or self._is_barred(solved, errors):
                break
            excesses = [mesh.excess(*x.beyond(*solved.noise), tolerance) for x in errors]
            totals.append(max(x.total for x in excesses))
            coarse = not (all(x.is_met for x in excesses) or mesh.has_stagnated(totals))
            jumps = sum(len(x.path.switching) for x in solved.parts if not x.lines.any())
            minima = _OtherMinima()
            # On a coarse mesh, errors and late switches would pass for other minima.
            if jumps or visits or not coarse:
                # Where a short visit has left no jump to move, every other one is a long one.
                minima = self._other_minima(
                    solved, errors, len(visits) % 2 == 1 and visits[-1] == jumps
                )
            residuals = _residuals(errors, minima)
            # A gap that is less than the errors of the mesh may come from them.
            clear = max(1, residuals.gap / solved.cost_size / tolerance)
            if minima.lower and all(x.smooth.max() <= clear for x in excesses):
                visits.append(jumps)
                if chatters(visits) or not self._budget.left:
                    break
                solved = follow(solver, solved, minima.phase, minima.lower, minima.gap) or solved
            elif coarse:
                if not (starts := _refined(solved, excesses)):
                    break
                at_kinks = max(x.at_kinks for x in errors) > tolerance
                solved = self._continue(solved, starts, max(x.worst for x in errors), at_kinks)
            elif not solved.exact:
                solved = self._continue(solved, solved.as_starts(), 0)
            elif self._slides(solved, residuals):
                break
            elif self._recedes(solved):
                return self._failure(solved, Outcome.UNBOUNDED)
            elif (descent := hidden_descent(solved, tolerance)) and (
                cheaper := self._descended(solved, descent)
            ):
                solved = cheaper
            elif descent and descent.admissible:
                failure = self._failure(solved, Outcome.NOT_CONVERGED)
                return replace(failure, cause=diagnosis.unresolved_growth(solved, descent))
            elif solved.convex:
                pairs = zip(solved.parts, excesses, strict=True)
                paths = [replace(part.path, spare=excess.spare) for part, excess in pairs]
                costs = [part.cost for part in solved.parts]
                return Candidate(paths, costs, residuals, Outcome.OPTIMAL, "collocation")
            elif escapes < _ESCAPES:
                escapes += 1
                solved = solver([_shaken(x, escapes) for x in solved.as_starts()], COLD) or solved
            else:
                return self._failure(solved, Outcome.NOT_A_MINIMUM)
        outcome = Outcome.NOT_CONVERGED if solved.converged else solved.outcome
        spent = outcome is Outcome.NOT_CONVERGED and not self._budget.left
        return self._failure(solved, Outcome.ITERATION_LIMIT if spent else outcome)

    def _is_barred(self, solved: Solved, errors: list[Assessment]) -> bool:
        """Whether the path stays on a jump, or its start breaks a constraint: no mesh helps."""
        on_jump = any(x.contacts and x.contacts.time_on_jump() is not None for x in solved.parts)
        return on_jump or max(x.at_start.max() for x in errors) > _LEEWAY * self._tolerance

    def _recedes(self, solved: Solved) -> bool:
        """Whether a final time without a bound grew until the cost was too small to resolve."""
        spans = (
            (np.ptp(x.path.edges), np.ptp(y.edges), x.program.instance.end[1])
            for x, y in zip(solved.parts, self._guesses, strict=True)
        )
        grown = any(own > _GROWN * guessed and end == np.inf for own, guessed, end in spans)
        return grown and 0 < abs(solved.cost) < solved.cost_size / 10

    def _slides(self, solved: Solved, residuals: Residuals) -> bool:
        """Whether a better path would stay on a jump."""
        wide = residuals.gap > self._tolerance**0.5 * solved.cost_size
        contacts = (part.contacts for part in solved.parts if part.contacts)
        return any(wide or x.sliding_time() is not None for x in contacts)

    def _descended(self, solved: Solved, descent: Descent) -> Solved | None:
        """From a simulation of the cheaper controls, unless it outgrows what can be resolved."""
        starts = []
        for part, path in zip(solved.parts, descent.paths, strict=True):
            instance = part.program.instance
            guess = with_offsets(instance, path, np.zeros(len(instance.lower)))
            sizes = Scales.estimated(instance, guess).variables
            if not (self._tolerance * sizes < part.scales.variables).all():
                return None
            starts.append(Start(instance, path.edges, guess))
        other = self._solver(starts, COLD._replace(barrier=1e-3))
        cheaper = other and other.converged and other.cost < solved.cost - descent.saving / 2
        return other if cheaper else None

    def _restructured(self, solved: Solved) -> tuple[Solved, list[Assessment]]:
        """With the errors, if it converged. Jumps in a path that is far off are left alone."""
        errors = self._assess(solved) if solved.converged else []
        if any(x.worst > _MISLEADING for x in errors) and not any(x.contacts for x in solved.parts):
            return solved, errors
        if (moved := with_best_modes(self._solver, at_rest(self._solver, solved))) is solved:
            return solved, errors
        return moved, self._assess(moved) if moved.converged else []

    def _assess(self, solved: Solved) -> list[Assessment]:
        firsts = [part.path.coefficients[:, 0, 0] for part in solved.parts]
        return [
            assess(part, [firsts[k][state] for k, state, _ in instance.links])
            for part, instance in zip(solved.parts, self._instances, strict=True)
        ]

    def _other_minima(
        self, solved: Solved, errors: list[Assessment], whole: bool = False
    ) -> _OtherMinima:
        """Those of the phase in which they would save the most."""
        found = _OtherMinima()
        for k, part in enumerate(solved.parts):
            if part.minima:
                structure = structure_of(part, solved.exact and not errors[k].riding)
                rivals = part.minima.rivals(structure.times, structure.points)
                gap = float(rivals.savings @ np.diff(structure.borders))
                if gap > found.gap:
                    worthwhile = gap > _WORTHWHILE * self._tolerance * solved.cost_size
                    found = _OtherMinima(
                        gap, k, structure.visiting(rivals, whole) if worthwhile else None
                    )
        return found

    def _first(self) -> Solved:
        """The first attempt that converges, or else the last with a verdict."""
        tried = self._until_converged(self._attempts())
        if not tried:
            raise diagnosis.not_finite(self._instances, self._guesses)
        if not (self._budget.left or tried[-1].converged):  # another start might have succeeded
            return tried[-1].failed()
        # A search that took a variable for far smaller than another did has not tried its range.
        sizes = np.array([np.hstack([y.program.scales.variables for y in x.parts]) for x in tried])
        scaled = (sizes.max(0) < _MISSCALED * sizes).all(1)
        pairs = zip(tried, scaled, strict=True)
        tried = [
            x.failed() if x.outcome is Outcome.INFEASIBLE and not fair else x for x, fair in pairs
        ]
        verdicts = [x for x in tried if x.outcome is not Outcome.NOT_CONVERGED]
        return (verdicts or tried)[-1]

    def _attempts(self) -> Iterator[Solved | None]:
        """The start, the mesh, a runaway iterate or too little time may be the whole trouble."""
        solver, pairs = self._solver, list(zip(self._instances, self._guesses, strict=True))
        states = len(self._instances[0].problem.states)
        intervals = max(4, int(np.clip(_FIRST_VALUES // states, *_FIRST_INTERVALS)) // len(pairs))

        def evenly_cut(pairs: Sequence[tuple[Instance, Path]], fineness: int) -> list[Start]:
            return [Start(x, evenly(guess, fineness * intervals), guess) for x, guess in pairs]

        if moved := [(x, guess) for x, guess in pairs if isinstance(guess, Moved)]:
            starts = [mesh.inherited(x, y, intervals) for x, y in moved]
            if any(len(x.switching) for x in starts):
                yield solver(starts, _SWITCHING)
            yield solver([x._replace(switching=NO_TIMES) for x in starts], WARM)
            yield solver(evenly_cut(pairs, 1), COLD)
            if any(x.free_time for x, _ in moved):
                yield solver(
                    evenly_cut([(x, Guess.of(x, {x.problem.time: y.end})) for x, y in moved], 1),
                    COLD,
                )
            pairs = [(x, Guess.of(x, {})) for x, _ in moved]
        yield solver(evenly_cut(pairs, 1), COLD)
        others = [(x, simulated(x, perturbed(x, guess, 0.1, seed=0))) for x, guess in pairs]
        yield solver(evenly_cut(others, 3), COLD)
        yield self._continued_from(evenly_cut([(with_finite_bounds(x, y), y) for x, y in pairs], 3))
        for stretch in (4, 20, 1e3, 1e5):
            if not any(guess.edges[-1] < x.end[1] for x, guess in others):
                break
            others = [(x, perturbed(x, guess, 0.1, 0, stretch)) for x, guess in pairs]
            unhurried = [
                (replace(x, end=(max(x.end[0], float(y.edges @ [0.1, 0.9])), x.end[1])), y)
                for x, y in others
            ]
            yield self._continued_from(evenly_cut(unhurried, 3))
        yield solver(evenly_cut([(x, perturbed(x, y, 0.3, seed=1)) for x, y in pairs], 8), COLD)

    def _continue(
        self, last: Solved, onward: list[Start], error: float, at_kinks: bool = False
    ) -> Solved:
        """Solve on a new mesh. `error` is that of the last solution, relative to its size."""
        solver = replace(self._solver, freezing=at_kinks and error <= _MISLEADING)
        afresh = [
            Start(x.instance, np.interp(x.edges, x.edges[[0, -1]], guess.edges[[0, -1]]), guess)
            for x, guess in zip(onward, self._guesses, strict=True)
        ]

        def attempts() -> Iterator[Solved | None]:
            # A loose solve leaves room under the slack of a norm, which would pass for an error.
            norms = any(part.program.layout.positive.size for part in last.parts)
            options = COLD._replace(
                barrier=float(np.clip(error**2, 1e-8, 1e-3)),
                tolerance=10 * self._tolerance
                if error > 1e5 * self._tolerance and not norms
                else 0.0,
            )
            if any(len(x.switching) for x in onward):
                yield solver(onward, _SWITCHING._replace(tolerance=options.tolerance))
            fixed = [x._replace(switching=NO_TIMES) for x in onward]
            if error > _MISLEADING:
                yield replace(solver, smoothing=_SMOOTHING)(
                    afresh, options._replace(barrier=COLD.barrier)
                )
                yield solver(afresh, options._replace(barrier=COLD.barrier))
            yield solver(fixed, options)
            yield solver([x._replace(scales=None) for x in fixed], COLD)
            yield self._continued_from(
                [x._replace(instance=with_finite_bounds(x.instance, x.guess)) for x in afresh]
            )
            if error <= _MISLEADING:
                yield solver(afresh, COLD)

        tried = self._until_converged(attempts())
        if not tried or (self._budget.expired and not tried[-1].converged):
            return last.failed()
        return tried[-1] if tried[-1].converged or not self._budget.left else tried[0]

    def _until_converged(self, attempts: Iterator[Solved | None]) -> list[Solved]:
        """The last is the one to go on from. A runaway serves only if no other converges."""
        tried = []
        for solved in filter(None, attempts):
            tried.append(solved)
            if solved.converged and not solved.runaway:
                return tried
            if not self._budget.left:
                break
        return tried + [x for x in tried if x.converged][:1]

    def _continued_from(self, narrower: list[Start]) -> Solved | None:
        """Solve with less freedom, and then from there with all of it."""
        held = replace(self._solver, smoothing=_SMOOTHING)(narrower, COLD)
        if not (held and held.converged):
            return None
        pairs = zip(held.as_starts(), self._instances, strict=True)
        starts = [x._replace(instance=whole, switching=NO_TIMES) for x, whole in pairs]
        return self._solver(starts, COLD._replace(barrier=1e-3))

    def _failure(self, solved: Solved, outcome: Outcome) -> Candidate:
        """The cause is looked for in the phase with the worst violation."""
        errors = self._assess(solved)
        minima = _OtherMinima() if self._budget.expired else self._other_minima(solved, errors)
        residuals, tolerance = _residuals(errors, minima), self._tolerance
        slides = [x.contacts.sliding_time() if x.contacts else None for x in solved.parts]
        ranks = [
            (x.at_start.max() > _LEEWAY * tolerance, time is not None, x.violation)
            for x, time in zip(errors, slides, strict=True)
        ]
        k = ranks.index(max(ranks))
        instance, own = self._instances[k], replace(errors[k], residuals=residuals)
        spans = (
            sum(np.ptp(x.edges) for x in y) for y in ([x.path for x in solved.parts], self._guesses)
        )
        if ranks[k][0]:
            outcome, cause = Outcome.INFEASIBLE, diagnosis.infeasible_start(instance.problem, own)
        elif outcome is Outcome.ITERATION_LIMIT:
            cause = f"So far {diagnosis.worst_miss(solved.parts[k], own)}."
        elif next(spans) < 1e-9 * next(spans):
            cause = "The final time shrinks to the start. Give oc.Free a later lower bound."
        elif outcome is Outcome.NOT_CONVERGED and (time := slides[k]) is not None:
            cause = diagnosis.sliding(instance.problem, time)
        elif minima.lower and solved.converged and outcome is Outcome.NOT_CONVERGED:
            jumps = len(solved.parts[minima.phase].path.switching)
            k, cause = minima.phase, diagnosis.chattering(jumps, solved.cost, residuals.gap)
        else:
            settled = solved.converged and not solved.stalled
            cause = diagnosis.cause_of(outcome, solved.parts[k], solved.cost, own, settled)
        paths, costs = zip(*((part.path, part.cost) for part in solved.parts), strict=True)
        where = f" That is in phase {k}." * (len(paths) > 1 and " in phase " not in cause)
        return Candidate(paths, costs, residuals, outcome, "collocation", cause + where)


def _refined(solved: Solved, excesses: list[mesh.Excess]) -> list[Start]:
    """Empty if the mesh can grow no finer."""
    starts = []
    for part, excess in zip(solved.parts, excesses, strict=True):
        start = part.as_start()
        edges, jumps = mesh.refined(part.path, excess, part.lines, start.switching)
        jumps = start.instance.off_breakpoints(jumps, edges[-1])
        starts.append(start._replace(edges=edges, switching=np.union1d(start.switching, jumps)))
    before, after = sum(len(x.path.edges) for x in solved.parts), sum(len(x.edges) for x in starts)
    knots = sum(len(x.instance.breakpoints(x.edges[-1])) for x in starts)
    return starts if before < after <= _MOST_INTERVALS + 4 * knots else []


def _shaken(start: Start, attempt: int) -> Start:
    guess = perturbed(start.instance, start.guess, 0.1 * attempt**2, seed=attempt)
    return Start(start.instance, start.edges, guess)


def _residuals(errors: list[Assessment], minima: _OtherMinima) -> Residuals:
    residuals = Residuals.of_phases(x.residuals for x in errors)
    return replace(residuals, gap=max(residuals.gap, minima.gap))
