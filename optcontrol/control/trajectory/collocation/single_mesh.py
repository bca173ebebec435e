"""Solving the nonlinear program on one mesh."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from optcontrol.control.trajectory.collocation import mesh
from optcontrol.control.trajectory.collocation.contacts import Contacts
from optcontrol.control.trajectory.collocation.local_minima import LocalMinima
from optcontrol.control.trajectory.nlp.interior_point import COLD_BARRIER, Options, minimize
from optcontrol.control.trajectory.nlp.kkt import Point
from optcontrol.control.trajectory.path import Budget, Outcome
from optcontrol.control.trajectory.posing.guess import Moved
from optcontrol.control.trajectory.posing.switches import Switches
from optcontrol.control.trajectory.transcription.free_times import NO_TIMES
from optcontrol.control.trajectory.transcription.phase import Start, Transcription
from optcontrol.control.trajectory.transcription.polynomials import NODES, Polynomials
from optcontrol.control.trajectory.transcription.program import NonlinearProgram
from optcontrol.control.trajectory.transcription.scales import Scales
from optcontrol.control.trajectory.transcription.slacks import slacks_of
from optcontrol.control.trajectory.transcription.solution import path_of

COLD = Options(barrier=COLD_BARRIER, tolerance=0.0, iterations=400)
WARM = COLD._replace(barrier=1e-5)
_RUNAWAY = 10  # times its scale
_REPAIRS = 3  # changes of modes that admit no path
_MISSCALED = 20
_BRIEF = 1e-6  # of the span


class Fitted(NamedTuple):
    """A start with edges at the breakpoints and the switching times."""

    start: Start
    pivot: float
    """Once a free final time is roughly known, the mesh stays on the jumps that come before it.
    This is the last of those."""
    anchored: bool
    """Whether there is no jump that the mesh may yet leave."""


class Part(NamedTuple):
    """The solution in one phase."""

    program: Transcription
    point: Point
    path: Polynomials
    cost: float
    scales: Scales
    """As the solution shows them."""
    minima: LocalMinima | None
    """None if the Hamiltonian has only one."""
    contacts: Contacts | None
    """None unless the switches were frozen."""

    @property
    def lines(self) -> np.ndarray:
        """The controls whose jumps are given free times. Other searches see to any others'."""
        return np.array(self.program.terms.linear, bool) & (not (self.minima or self.contacts))

    @property
    def shrinkage(self) -> float:
        """By what factor a state turned out smaller than it was scaled for."""
        return max(
            (self.program.scales.variables / self.scales.variables)[: self.program.n].max(), 1
        )

    @property
    def squeezed(self) -> np.ndarray:
        return self.program.free_times.squeezed(self.path.edges)

    @property
    def switching(self) -> np.ndarray:
        """The times that should stay free."""
        if not (len(times := self.path.switching) and self.lines.any()):
            return times
        return np.intersect1d(times, mesh.bang_bang_edges(self.path, self.lines))

    def as_start(self) -> Start:
        path = self.path
        return Start(
            self.program.instance, path.edges, path, self.scales, self.switching, path.modes
        )


class Solved(NamedTuple):
    """The solution on one mesh."""

    program: NonlinearProgram
    parts: list[Part]
    outcome: Outcome
    stalled: bool
    """Whether it is only near a stationary point, short of the tolerance."""
    convex: bool
    """Whether it passes the second-order test for a minimum."""
    exact: bool
    """Whether the program was posed and solved well enough to stand as the result."""
    noise: tuple[float, float]
    """If it was not: what that may add to an interval's relative errors in a state and the cost."""

    @property
    def cost(self) -> float:
        return sum(part.cost for part in self.parts)

    @property
    def cost_size(self) -> float:
        return self.parts[0].scales.cost

    @property
    def converged(self) -> bool:
        return self.outcome is Outcome.OPTIMAL

    @property
    def runaway(self) -> bool:
        """Whether it stalled far beyond its scales, as on a spike that only this mesh rewards."""
        return self.stalled and any(abs(part.point.x).max() > _RUNAWAY for part in self.parts)

    def failed(self) -> Solved:
        return self._replace(outcome=Outcome.NOT_CONVERGED)

    def as_starts(self) -> list[Start]:
        return [part.as_start() for part in self.parts]


@dataclass(frozen=True)
class MeshSolver:
    """Takes a `Start` for each phase. The result is None if the problem is not finite there."""

    tolerance: float
    budget: Budget
    smoothing: float = 0.0
    """See `NonlinearProgram`."""
    freezing: bool = False
    """Whether to freeze the state's switches at once, which finds the times of their crossings."""

    def __call__(self, starts: Sequence[Start], options: Options) -> Solved | None:
        """Switches that the controls throw are frozen from the start. Those of the state are once
        the solver has failed with them free, or has met a jump.
        """
        switches = [
            x.instance.derived(Switches, slacks_of(x.instance, x.edges[-1])[0].terms)
            for x in starts
        ]
        if any(x.modes for x in starts) or not any(x.modes for x in switches):
            return self._solve(starts, options)
        at_once = self.freezing or not any(x.of_state.any() for x in switches)
        if at_once and (solved := self._frozen(starts, switches, options)):
            return solved
        solved, others = self._solve(starts, options), [] if at_once else [starts]
        if solved and solved.converged and not solved.stalled:
            pairs = zip(switches, solved.parts, strict=True)
            if all(
                not x.modes or x.are_harmless(part.program.instance, part.path) for x, part in pairs
            ):
                return solved
            others, solved = [solved.as_starts(), *others], solved.failed()
        elif solved and solved.outcome is not Outcome.UNBOUNDED:
            ends = zip(solved.as_starts(), starts, strict=True)
            others.append([x._replace(scales=y.scales) for x, y in ends])
        frozen = (self._frozen(x, switches, options) for x in others if self.budget.left)
        return next(filter(None, frozen), solved)

    def _frozen(
        self, starts: Sequence[Start], switches: list[Switches], options: Options
    ) -> Solved | None:
        """On the modes of the guess, or on others if those admit no path."""
        modes = (
            y.modes_along(x.instance, x.guess) if y.modes else None
            for x, y in zip(starts, switches, strict=True)
        )
        starts = [x._replace(modes=own) for x, own in zip(starts, modes, strict=True)]
        found = self._solve(starts, options)
        for _ in range(_REPAIRS):
            if not (found and found.outcome is Outcome.INFEASIBLE and self.budget.left):
                break
            others = [
                next(x.contacts.alternatives(), None) if x.contacts else None for x in found.parts
            ]
            if not any(others):
                break
            repaired = [
                part.as_start()._replace(
                    scales=x.scales,
                    switching=NO_TIMES,
                    modes=other[0] if other else part.path.modes,
                )
                for x, part, other in zip(starts, found.parts, others, strict=True)
            ]
            found = self._solve(repaired, options)
        return found if found and (found.converged or not self.budget.left) else None

    def _solve(self, starts: Sequence[Start], options: Options) -> Solved | None:
        finest = max(1e-2 * self.tolerance, 1e-13)
        tolerance = max(options.tolerance, finest)
        try:
            program, fitted = transcribed(starts, min(1e-8, 10 * tolerance), self.smoothing)
            phases = program.phases
            # At the tip of a norm rounding blurs the slope, so the other errors must decide.
            tips = sum(x.layout.positive.size for x in phases)
            enough = 50 * tolerance * max(1, program.cost_size / program.unit / tips) if tips else 0
            found = minimize(
                program, options._replace(tolerance=tolerance, enough=enough), self.budget
            )
            points = program.split(found.point)
            cost_size = program.size_of_cost([x.x for x in points])
        except FloatingPointError:
            return None
        smoothed = bool(self.smoothing) and any(x.layout.curved.size for x in phases)
        parts = []
        for phase, point in zip(phases, points, strict=True):
            instance, path = phase.instance, path_of(phase, point, 10 * finest)
            if len(path.switching) and not (np.diff(path.edges) > 0).all():
                return None
            scales = phase.scales.shown_by(instance, path.at(NODES)[: -phase.n], cost_size, finest)
            minima = None if smoothed else LocalMinima.along(instance, path, cost_size, phase.terms)
            feasible = found.outcome is not Outcome.INFEASIBLE
            contacts = Contacts(phase, point, path, scales, feasible) if path.modes else None
            parts.append(Part(phase, point, path, phase.cost(point.x)[0], scales, minima, contacts))
        shrinkage = max(x.shrinkage for x in parts)
        scaled = max(shrinkage, program.cost_size / cost_size) < _MISSCALED
        exact = scaled and tolerance == finest and not (found.stalled or smoothed)
        exact &= not any(map(_is_held_back, parts, fitted))
        noise = 4 * found.miss * shrinkage, 10 * found.slackness * program.unit / cost_size
        noise = (0, 0) if exact else noise
        return Solved(program, parts, found.outcome, found.stalled, found.convex, exact, noise)


def _is_held_back(part: Part, fitted: Fitted) -> bool:
    """Whether the mesh kept a free time from going as far as it would."""
    (start, pivot, anchored), edges = fitted, part.path.edges
    on_pivot = pivot > start.edges[0] and edges[-1] < pivot + 0.01 * (start.edges[-1] - pivot)
    squeezed = part.lines.any() and (np.diff(part.squeezed) > _BRIEF * np.ptp(edges)).any()
    return bool(on_pivot or squeezed or not anchored)


def transcribed(
    starts: Sequence[Start], relaxation: float, smoothing: float = 0.0
) -> tuple[NonlinearProgram, list[Fitted]]:
    fitted = list(map(_fitted, starts))
    phases = [
        Transcription(x.start, own, x.pivot) for x, own in zip(fitted, _scales(starts), strict=True)
    ]
    return NonlinearProgram(phases, relaxation, smoothing), fitted


def _scales(starts: Sequence[Start]) -> list[Scales]:
    """A rough guess says little of one phase, so a state takes its greatest size in any."""
    scales = [x.scales or Scales.estimated(x.instance, x.guess) for x in starts]
    if len(starts) > 1 and not (starts[0].scales or isinstance(starts[0].guess, Moved)):
        sizes = [
            dict(zip(x.instance.problem.states, y.variables, strict=False))
            for x, y in zip(starts, scales, strict=True)
        ]
        for own, states in zip(scales, sizes, strict=True):
            own.variables[: len(states)] = [max(other.get(x, 0) for other in sizes) for x in states]
    return scales


def _fitted(start: Start) -> Fitted:
    instance, edges, _, scales, switching, modes = start
    knots = instance.breakpoints(end := edges[-1])
    jumps = instance.breakpoints(end, interpolated=False) if instance.free_time else knots[:0]
    settled = jumps[jumps < end - 1e-3 * (end - edges[0])] if scales else jumps[:0]
    if modes:
        switching = instance.off_breakpoints(
            np.union1d(switching, modes.crossings[modes.crossings > edges[0]]), end
        )
    if len(knots) or len(switching):
        edges = mesh.with_breakpoints(edges, np.union1d(knots, switching))
    anchored = bool(scales) or not len(jumps)
    return Fitted(
        start._replace(edges=edges, switching=switching), settled.max(initial=edges[0]), anchored
    )
