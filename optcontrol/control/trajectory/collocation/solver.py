"""Solving on finer and finer meshes, until the errors are within the tolerance."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from optcontrol.control.trajectory.collocation import mesh, uno
from optcontrol.control.trajectory.collocation.assessment import Assessment, assess
from optcontrol.control.trajectory.collocation.contacts import Contacts
from optcontrol.control.trajectory.collocation.curvature import is_minimum
from optcontrol.control.trajectory.collocation.diagnosis import (
    cause_of,
    chattering,
    infeasible_start,
    not_finite,
    sliding,
)
from optcontrol.control.trajectory.collocation.free_times import NO_TIMES
from optcontrol.control.trajectory.collocation.local_minima import LocalMinima
from optcontrol.control.trajectory.collocation.polynomials import Polynomials
from optcontrol.control.trajectory.collocation.program import NonlinearProgram
from optcontrol.control.trajectory.collocation.scales import Scales, with_finite_bounds
from optcontrol.control.trajectory.collocation.slacks import slacks_of
from optcontrol.control.trajectory.collocation.structure import Structure, chatters
from optcontrol.control.trajectory.guess import Guess, Moved, perturbed, simulated
from optcontrol.control.trajectory.instance import Instance
from optcontrol.control.trajectory.path import Budget, Candidate, Outcome, Path, Residuals, evenly
from optcontrol.control.trajectory.switches import Modes, Switches

_FIRST_INTERVALS = 12
_SKETCH_INTERVALS = 6
_MOST_INTERVALS = 10_000
_MOST_MESHES = 25
_LEEWAY = 100  # tolerances by which the initial state may break a constraint, as in a closed loop
_MISLEADING = 0.2  # a solution with such errors is a worse start than the guess
_STALLS = 5  # meshes on which the solver may stop short of its tolerance
_RUNAWAY = 10  # times its scale
_ESCAPES = 2  # attempts to leave a saddle point
_DEEPER = 4  # tolerances that other wells must save, to be worth a visit
_MOVES = 24  # meshes on which the switching times may move, before the errors are looked at again
_REPAIRS = 3  # changes of modes that admit no path
_COLD = uno.RunOptions(barrier=0.1, tolerance=0.0, iterations=400)
_WARM = _COLD._replace(barrier=1e-5)
_SKETCH = uno.RunOptions(barrier=0.1, tolerance=1e-3, iterations=60)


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
    minima: LocalMinima | None
    """None if the Hamiltonian has only one."""
    contacts: Contacts | None
    """None unless the switches were frozen."""

    @property
    def switching(self) -> np.ndarray:
        """The switching times that were free to move."""
        return self.program.times(self.iterate.x)[1:]

    def sliding_time(self) -> float | None:
        return self.contacts.sliding_time() if self.contacts else None

    def failed(self) -> Solved:
        return self._replace(iterate=self.iterate._replace(outcome=Outcome.NOT_CONVERGED))

    @property
    def converged(self) -> bool:
        return self.iterate.outcome is Outcome.OPTIMAL

    @property
    def runaway(self) -> bool:
        """Whether it stalled far beyond its scales, as on a spike that only this mesh rewards."""
        return self.iterate.stalled and bool(abs(self.iterate.x).max() > _RUNAWAY)


@dataclass(frozen=True)
class Collocation:
    instance: Instance
    guess: Path
    tolerance: float
    budget: Budget
    straight: bool = False
    """Whether each control is a line on each interval, too stiff to exploit a coarse mesh."""

    def coarse_solution(self) -> Solved | None:
        """A rough solution, quickly: enough to start shooting from."""
        return self._solve(evenly(self.guess, _SKETCH_INTERVALS), self.guess, _SKETCH)

    def refinements(self) -> Iterator[Solved | Candidate]:
        """The solution on each mesh that is too coarse, and then the result."""
        solved, escapes, stalls, visits = self._first(), 0, 0, list[int]()
        for _ in range(_MOST_MESHES):
            solved = self._with_best_modes(self._at_rest(solved))
            stalls += solved.iterate.stalled
            if not solved.converged or stalls > _STALLS:
                break
            if solved.contacts and solved.contacts.time_on_jump() is not None:
                break
            errors, edges = self._assess(solved), solved.path.edges
            if errors.at_start.max() > _LEEWAY * self.tolerance:
                break
            path = replace(solved.path, riding=errors.riding)
            smooth, gap = mesh.excess(errors, self.tolerance)
            residuals, deeper = errors.residuals, None
            coarse = max(smooth.max(), gap.max()) > 1
            # On a coarse mesh, the late switch of a linear control would pass for another well.
            if len(solved.switching) or not (coarse and any(solved.program.terms.linear)):
                # Where a short visit has left no leap to move, every other one is a long one.
                whole = len(visits) % 2 == 1 and visits[-1] == len(solved.switching)
                residuals, deeper = self._with_other_minima(solved, errors, whole)
            # A gap that is less than the errors of the mesh may come from them.
            allowed = max(1, residuals.gap / solved.scales.cost / self.tolerance)
            if deeper and smooth.max() <= allowed:
                visits.append(len(solved.switching))
                if chatters(visits) or not self.budget.left:
                    break
                solved = self._follow(deeper, solved) or solved
            elif coarse:
                yield solved._replace(path=path)
                edges = mesh.refined(edges, smooth, gap)
                knots = len(self.instance.breakpoints(edges[-1]))
                if not len(path.edges) < len(edges) <= _MOST_INTERVALS + 4 * knots:
                    break
                solved = self._continue(solved, edges, errors.pointwise.max())
            elif not solved.exact:
                solved = self._continue(solved, edges, 0)
            elif solved.contacts and (
                residuals.gap > self.tolerance**0.5 * solved.scales.cost
                or solved.sliding_time() is not None
            ):
                break
            elif is_minimum(solved.program, solved.iterate):
                path = replace(path, spare=np.maximum(smooth, gap) < 1e-3)
                yield Candidate(path, solved.cost, residuals, Outcome.OPTIMAL, "collocation")
                return
            elif escapes < _ESCAPES:
                escapes += 1
                away = perturbed(self.instance, path, 0.1 * escapes**2, seed=escapes)
                solved = self._solve(edges, away, _COLD) or solved
            else:
                yield self.failure(solved, Outcome.NOT_A_MINIMUM)
                return
        outcome = Outcome.NOT_CONVERGED if solved.converged else solved.iterate.outcome
        spent = outcome is Outcome.NOT_CONVERGED and not self.budget.left
        yield self.failure(solved, Outcome.ITERATION_LIMIT if spent else outcome)

    def _structure(self, solved: Solved, fine: bool = False) -> Structure:
        return Structure.of(solved.program, solved.path, solved.minima, fine)

    def _at_rest(self, solved: Solved) -> Solved:
        """Give each switching time an edge of its own, and free it to move until it rests."""
        for _ in range(_MOVES):
            if not ((solved.minima or solved.contacts) and solved.converged):
                return solved
            squeezed = solved.program.free_times.squeezed(solved.path.edges)
            structure = self._structure(solved).without(squeezed, solved.switching)
            if not len(squeezed) and np.array_equal(structure.switching_times(), solved.switching):
                return solved
            if not (self.budget.left and (moved := self._follow(structure, solved))):
                break
            solved = moved
        return solved.failed() if solved.contacts else solved

    def _with_best_modes(self, solved: Solved) -> Solved:
        """Go on beyond each surface that the path rests on, for as long as that costs less."""
        for _ in range(_MOVES):
            if not (solved.contacts and solved.converged):
                return solved
            for modes, certain in solved.contacts.alternatives():
                noise = self.tolerance * solved.scales.cost * (0.01 if certain else 1)
                other = self._follow(replace(self._structure(solved), modes=modes), solved)
                if other and (other := self._at_rest(other)).cost < solved.cost - noise:
                    solved = other
                    break
                if not self.budget.left or (certain and not other):
                    return solved.failed()
            else:
                return solved
        return solved.failed()

    def _follow(self, structure: Structure, last: Solved) -> Solved | None:
        times = structure.switching_times()
        solved = self._solve(structure.edges, structure, _WARM, last.scales, times)
        return solved if solved and solved.converged else None

    def _with_other_minima(
        self, solved: Solved, errors: Assessment, whole: bool = False
    ) -> tuple[Residuals, Structure | None]:
        """The residuals with other wells in view, and a path that visits any that are deeper."""
        if not solved.minima:
            return errors.residuals, None
        structure = self._structure(solved, solved.exact and not errors.riding)
        rivals = solved.minima.rivals(structure.times, structure.points)
        gap = float(rivals.savings @ np.diff(structure.borders))
        residuals = replace(errors.residuals, gap=max(errors.residuals.gap, gap))
        settled = gap <= _DEEPER * self.tolerance * solved.scales.cost
        return residuals, None if settled else structure.visiting(rivals, whole)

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
        other = simulated(instance, perturbed(instance, guess, 0.1, seed=0))
        yield self._solve(evenly(other, 3 * intervals), other, _COLD)
        yield self._continued_from(
            with_finite_bounds(instance, guess), evenly(guess, 3 * intervals), guess
        )
        for stretch in (4, 20, 1e3, 1e5):
            if not other.edges[-1] < instance.end[1]:
                break
            other = perturbed(instance, guess, 0.1, seed=0, stretch=stretch)
            earliest = max(instance.end[0], float(other.edges @ [0.1, 0.9]))
            unhurried = replace(instance, end=(earliest, instance.end[1]))
            yield self._continued_from(unhurried, evenly(other, 3 * intervals), other)
        other = perturbed(instance, guess, 0.3, seed=1)
        yield self._solve(evenly(other, 8 * intervals), other, _COLD)

    def _continue(self, last: Solved, edges: np.ndarray, error: float) -> Solved:
        """Solve on a new mesh. `error` is that of the last solution, relative to its size."""

        def attempts() -> Iterator[Solved | None]:
            # A loose solve leaves room under the slack of a norm, which would pass for an error.
            loose = error > 1e5 * self.tolerance and not last.program.positive.size
            run_options = _COLD._replace(
                barrier=float(np.clip(error, _WARM.barrier, _COLD.barrier)),
                tolerance=10 * self.tolerance if loose else 0.0,
            )
            span = np.interp(edges, edges[[0, -1]], self.guess.edges[[0, -1]])
            if len(last.switching):
                gentle = run_options._replace(barrier=_WARM.barrier)
                yield self._solve(edges, last.path, gentle, last.scales, last.switching)
            if error > _MISLEADING:
                yield self._continued_from(self.instance, span, self.guess)
                yield self._solve(span, self.guess, run_options)
            warm = run_options._replace(lenient=last.iterate.lenient)
            yield self._solve(edges, last.path, warm, last.scales)
            yield self._solve(edges, last.path, _COLD)
            yield self._continued_from(
                with_finite_bounds(self.instance, self.guess), span, self.guess
            )
            if error <= _MISLEADING:
                yield self._solve(span, self.guess, _COLD)

        tried = self._until_converged(attempts())
        if not tried:
            return last.failed()
        return tried[-1] if tried[-1].converged or not self.budget.left else tried[0]

    def _until_converged(self, attempts: Iterator[Solved | None]) -> list[Solved]:
        """The last is the one to go on from. A runaway serves only if no other converges."""
        tried = []
        for solved in filter(None, attempts):
            tried.append(solved)
            if solved.converged and not solved.runaway:
                return tried
            if not self.budget.left:
                break
        return tried + [x for x in tried if x.converged][:1]

    def _continued_from(self, narrower: Instance, edges: np.ndarray, guess: Path) -> Solved | None:
        """Solve with less freedom, and then from there with all of it."""
        held = replace(self, instance=narrower, straight=True)._solve(edges, guess, _COLD)
        if not (held and held.converged):
            return None
        return self._solve(held.path.edges, held.path, _COLD._replace(barrier=1e-3), held.scales)

    def _solve(
        self,
        edges: np.ndarray,
        guess: Path,
        run_options: uno.RunOptions,
        scales: Scales | None = None,
        switching: np.ndarray = NO_TIMES,
    ) -> Solved | None:
        """None if the problem is not finite at the guess. `scales` come with a solution.

        Switches that the controls throw are frozen from the start. Those of the state are once the
        solver has failed with them free, or has met a jump.
        """
        instance = self.instance
        switches = instance.derived(Switches, slacks_of(instance, edges[-1])[0].terms)
        solve = partial(self._solve_with, run_options=run_options, scales=scales)
        modes = getattr(guess, "modes", None)
        if modes or run_options is _SKETCH or not switches.modes:
            return solve(modes, edges, guess, switching)

        def frozen(start: Path, times: np.ndarray) -> Solved | None:
            span = np.interp(edges, edges[[0, -1]], start.edges[[0, -1]])
            found = solve(switches.modes_along(instance, start), span, start, times)
            for _ in range(_REPAIRS):
                if not (found and found.contacts and found.iterate.outcome is Outcome.INFEASIBLE):
                    break
                if self.budget.left and (other := next(found.contacts.alternatives(), None)):
                    found = solve(other[0], found.path.edges, found.path, NO_TIMES)
            return found if found and (found.converged or not self.budget.left) else None

        at_once = not switches.of_state.any()
        if at_once and (solved := frozen(guess, switching)):
            return solved
        solved = solve(None, edges, guess, switching)
        starts = [] if at_once else [(guess, switching)]
        if solved and solved.converged and not solved.iterate.stalled:
            if switches.are_harmless(instance, solved.path):
                return solved
            starts, solved = [(solved.path, solved.switching), *starts], solved.failed()
        elif solved and solved.iterate.outcome is not Outcome.UNBOUNDED:
            starts.append((solved.path, solved.switching))
        return next(filter(None, (frozen(*x) for x in starts if self.budget.left)), solved)

    def _solve_with(
        self,
        modes: Modes | None,
        edges: np.ndarray,
        guess: Path,
        switching: np.ndarray,
        run_options: uno.RunOptions,
        scales: Scales | None,
    ) -> Solved | None:
        instance, budget, end = self.instance, self.budget, edges[-1]
        knots = instance.breakpoints(end)
        if len(knots) and (run_options is not _SKETCH or len(knots) < _FIRST_INTERVALS):
            edges = mesh.with_breakpoints(edges, knots)
        # Once the final time is roughly known, the mesh stays on the jumps that come before it.
        jumps = instance.breakpoints(end, interpolated=False) if instance.free_time else knots[:0]
        settled = jumps[jumps < end - 1e-3 * (end - edges[0])] if scales else jumps[:0]
        if modes:
            switching = instance.off_breakpoints(np.union1d(switching, modes.crossings), end)
        if len(switching):
            edges = mesh.with_breakpoints(edges, np.union1d(knots, switching))
        pivot, anchored = settled.max(initial=edges[0]), bool(scales) or not len(jumps)
        scales, finest = (
            scales or Scales.estimated(instance, guess),
            max(1e-3 * self.tolerance, 1e-13),
        )
        run_options = run_options._replace(
            tolerance=max(run_options.tolerance, finest),
            iterations=min(run_options.iterations, budget.left),
        )
        try:
            program = NonlinearProgram(
                instance, edges, pivot, guess, scales, self.straight, switching, modes
            )
            iterate = uno.minimize(program, run_options)
            budget.spent += min(max(iterate.iterations, 1), budget.left)
            path = program.path(iterate.x, iterate.multipliers)
            cost, shown = program.cost(iterate.x, path)
        except FloatingPointError:
            return None
        if len(switching) and not (np.diff(path.edges) > 0).all():
            return None
        if iterate.outcome is Outcome.ITERATION_LIMIT and budget.left:
            iterate = iterate._replace(outcome=Outcome.NOT_CONVERGED)
        shrunk = (scales.variables / shown.variables)[: program.n].max()
        well_scaled = max(shrunk, program.cost_unit / shown.cost) < 20
        held_back = len(settled) > 0 and path.edges[-1] < pivot + 0.01 * (end - pivot)
        tight = run_options.tolerance == finest and not iterate.stalled
        exact = tight and well_scaled and anchored and not held_back
        minima = LocalMinima.along(instance, path, shown.cost, program.terms)
        contacts = Contacts(program, iterate, path, shown) if modes else None
        return Solved(program, iterate, path, cost, shown, exact, minima, contacts)

    def _assess(self, solved: Solved) -> Assessment:
        return assess(solved.program, solved.path, solved.scales, self.tolerance, solved.contacts)

    def failure(self, solved: Solved, outcome: Outcome) -> Candidate:
        errors = self._assess(solved)
        residuals, deeper = self._with_other_minima(solved, errors)
        errors = replace(errors, residuals=residuals)
        if errors.at_start.max() > _LEEWAY * self.tolerance:
            outcome, cause = Outcome.INFEASIBLE, infeasible_start(self.instance.problem, errors)
        elif np.ptp(solved.path.edges) < 1e-9 * np.ptp(self.guess.edges):
            cause = "The final time shrinks to the start. Give oc.Free a later lower bound."
        elif outcome is Outcome.NOT_CONVERGED and (time := solved.sliding_time()) is not None:
            cause = sliding(self.instance.problem, time)
        elif deeper and solved.converged and outcome is Outcome.NOT_CONVERGED:
            cause = chattering(len(solved.switching), solved.cost, residuals.gap)
        else:
            settled = solved.converged and not solved.iterate.stalled
            cause = cause_of(outcome, self.instance.problem, solved.cost, errors, settled)
        return Candidate(solved.path, solved.cost, errors.residuals, outcome, "collocation", cause)
