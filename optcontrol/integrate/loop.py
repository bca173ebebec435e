"""The integration loop, written once for every back end."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import cast

from optcontrol.backends.operations import ZERO, Mask, Operations, Scalar, Vector
from optcontrol.integrate.consistency import Consistency
from optcontrol.integrate.events.event import EventFunction, ResetFunction
from optcontrol.integrate.events.resets import Outcome, Resets
from optcontrol.integrate.events.search import EventSearch
from optcontrol.integrate.recorder import Recorder
from optcontrol.integrate.state import (
    FINISHED,
    INCONSISTENT,
    NOT_FINITE_AT_START,
    POLE,
    RUNNING,
    SLIDES,
    STEP_TOO_SMALL,
    TOO_MANY_STEPS,
    ZENO,
    Carry,
    LoopSettings,
    Plan,
    Ports,
    Progress,
)
from optcontrol.integrate.stepsize.chatter import ChatterWatch
from optcontrol.integrate.stepsize.controller import (
    TIME_ROUNDING,
    AdaptiveSteps,
    Attempt,
    FixedSteps,
    Verdict,
    trusted_growth,
)
from optcontrol.integrate.stepsize.quiet import QuietWatch
from optcontrol.integrate.stepsize.stiffness import stiffness_watch
from optcontrol.integrate.stepsize.tolerance import default_tolerance
from optcontrol.integrate.tape import Tape
from optcontrol.integrate.timeline import Segment, Timeline
from optcontrol.nonsmooth.crossings import Crossing, Crossings, Switches
from optcontrol.nonsmooth.functions import GraphFunction
from optcontrol.nonsmooth.guard import Guard
from optcontrol.nonsmooth.modes import GraphSwitches
from optcontrol.nonsmooth.saltation import Tangents
from optcontrol.steppers.base import Memory, Step, Stepper
from optcontrol.steppers.field import Context, Field
from optcontrol.steppers.path import Path
from optcontrol.systems.dynamics import Dynamics, GraphDynamics

_MOST_PILED = 40.0  # switches in a row with no time between them
_JUMP = 100.0  # tolerances, beyond the error with which a step leaves an algebraic state
_STALLED = 1e-3  # the share of the last good step to which rejections have brought the next
_RETREAT, _REGROWTH = 0.25, 3.0  # of the limit that the guard sets on the steps


def _soonest(ops: Operations, pileup: Scalar) -> Scalar:
    """The least share of a step at which a switch is placed, so that rounding cannot stall it."""
    return ops.when(pileup > 0, lambda: 2.0**-52 * ops.exp(math.log(2) * pileup), ZERO)


class Loop:
    """Advances every row at its own pace. It can be stopped after any step, and resumed."""

    def __init__(
        self,
        dynamics: Dynamics,
        events: Sequence[EventFunction],
        stepper: Stepper,
        plan: Plan,
        settings: LoopSettings,
        ports: Ports,
        y0: Vector,
        resets: Sequence[ResetFunction | None] = (),
        switches: Switches | None = None,
        tape: Tape | None = None,
    ) -> None:
        """`switches` are those of a field that is not a graph."""
        self.ops = ops = dynamics.ops
        self.stepper, self.plan = stepper, plan
        if tape:
            ports = tape.placing(ports)
        self.settings, self.ports, self.tape = settings, ports, tape
        t0, t1, traits = settings.t0, settings.t1, stepper.traits
        self.timeline = Timeline(ops, plan, settings, ports.segments)
        direction = self.timeline.direction
        self.context = Context(
            settings.rtol, settings.atol, plan.adaptive, ops.tally(), y0, *self.timeline.span[:2]
        )
        self.context.rtols, self.context.implicit = settings.rtols, traits.implicit
        if traits.implicit:
            self.context.jacobians, self.context.factorizations = ops.tally(), ops.tally()

        rates = None
        if plan.locates and isinstance(dynamics, GraphDynamics):
            own = None if switches else GraphSwitches.of(dynamics, plan.slides)
            switches = switches or own
            rates = own.rates if own else GraphFunction(dynamics, dynamics.equations.own_rates)
        self.f = Field(switches.dynamics if switches else dynamics, self.context, traits.semilinear)
        if tape:
            tape.f = self.f
        mass = dynamics.mass_matrix
        self.consistent = Consistency(dynamics, self.context) if mass and mass.singular else None
        frozen = self.consistent and Consistency(self.f.dynamics, self.context)
        self.consistent_in_modes = frozen
        tangents = cast("Tangents | None", tape)  # a taped solve has only functions that are graphs
        self.crossings = (
            Crossings(self.f, switches, traits.order, tangents, frozen) if switches else None
        )
        if rates and mass:
            rates = replace(rates, nodes=tuple(mass.scaled(rates.nodes)))
        self.guard = rates and Guard(self.f, rates, t0, t1)
        self.timeline.open |= bool(self.guard and self.guard.has_poles)
        self.resets = Resets(self.f, events, resets, self.crossings, tangents, self.consistent)
        self.events = EventSearch(self.f, events, plan.events, self.resets, ports.events, t0)
        watches_graph = self.events and any(isinstance(g, GraphFunction) for g in events)
        self._needs_hull = bool(watches_graph or switches or (self.guard and plan.adaptive))

        order = traits.error_order or traits.order
        self.tolerance = default_tolerance(self.f, settings) if plan.scale_atol else None
        self.stiffness = stiffness_watch(ops, settings, plan, traits)
        eager = plan.adaptive and dynamics.calls_python
        self.chatter = ChatterWatch(self.f, settings, plan, events) if eager else None
        self.watch = QuietWatch(self.f, settings, trusted_growth(order)) if eager else None
        self.controller = (
            AdaptiveSteps(self.f, settings, direction, order, self.watch, plan.backpropagates)
            if plan.adaptive
            else FixedSteps(self.f, settings, direction)
        )
        self.recorder = Recorder(ops, plan, ports, direction, self.controller.slack())

    def start(self, progress: Progress) -> Carry:
        """Set the running rows off from where they stand."""
        ops, running = self.ops, progress.status == RUNNING
        segment, t, y = self.timeline[progress.segment], progress.t, progress.y
        self.timeline.enter(self.context, segment, 0.0)
        untouched, over = running & (progress.evaluations == 0), t == self.settings.t1
        if self.consistent:
            progress = self._made_consistent(running, progress)
            y, vague = progress.y, running & ops.invert(self.consistent.is_isolated(t, progress.y))
            progress = progress._replace(status=ops.where(vague, INCONSISTENT, progress.status))
        if self.tape:
            self.tape.start(untouched, t, y)
        self.recorder.record_point(untouched, t, y, first=True)
        output = self.recorder.record_state(running, progress.output, t, y)
        started = self._at_given_times(untouched & ops.invert(over), segment, progress)
        y, ended = started.y, ops.where(over & (started.status >= 0), FINISHED, started.status)
        modes = self.crossings.restart(t, y) if self.crossings else ()
        memory = self._start_stepper(True, t, y)
        started = self.tolerance.start(started) if self.tolerance else started
        slope = partial(self.stepper.slope, self.f, t, y, memory)
        started = self.controller.start(started, segment.end, slope)
        status = ops.where(ended == RUNNING, started.status, ended)
        if self.plan.check:
            status = ops.where(ops.finite(y), status, NOT_FINITE_AT_START)
        evaluations = progress.evaluations + self.context.calls.take()
        started = started._replace(status=status, output=output, evaluations=evaluations)
        return Carry(ops.select(running, started, progress), memory, modes)

    def _made_consistent(self, rows: Mask, progress: Progress) -> Progress:
        assert self.consistent
        y, found = self.consistent(rows, progress.t, progress.y)
        lost = rows & self.ops.invert(found)
        return progress._replace(y=y, status=self.ops.where(lost, INCONSISTENT, progress.status))

    def _start_stepper(self, rows: Mask, t: Scalar, y: Vector) -> Memory:
        if self.context.implicit:
            self.f.jacobian.discard(rows)
        return self.stepper.start(self.f, t, y)

    def advance(self, carry: Carry, may_go_on: Callable[[], Mask]) -> Carry:
        """Step until every row has ended, or `may_go_on` says to pause."""
        return self.ops.while_loop(
            lambda carry: (carry.progress.status == RUNNING) & may_go_on(), self._attempt, carry
        )

    def _attempt(self, carry: Carry, active: Mask) -> Carry:
        ops, (before, memory, modes) = self.ops, carry
        segment = self.timeline[before.segment]
        if self.crossings:
            self.crossings.use(modes)
        if self.tolerance:
            self.tolerance.use(before)
        attempt = self.controller.propose(before, segment.end)
        if self.guard:
            t_new = before.t + self.timeline.direction * before.limit
            limited = Attempt(t_new - before.t, t_new, False)
            attempt = ops.select(before.limit < 0.99 * abs(attempt.h), limited, attempt)
        self.timeline.enter(self.context, segment, attempt.h)
        if not self.plan.has_segments:  # a tableau may have nodes outside its step
            self.context.reach = 0.01 * abs(attempt.h) + 2 * TIME_ROUNDING * abs(attempt.t_new)
        dt = ops.like_state(ops.where(active, attempt.h, 0.0))
        step = self.stepper.resume(self.f, before.t, before.y, dt, memory)
        advance = partial(self._shorter_step, before, memory)
        sound = step.success & ops.finite(step.y) if self.plan.check else True
        reads_error_again = self.tolerance or self.guard or self.crossings
        if reads_error_again and step.error is not None:
            step = step._replace(error=step.local_error())
        verdict = self.controller.judge(before, attempt, step, sound)
        slope = partial(self.stepper.slope, self.f, before.t, before.y, memory)
        if self.watch:
            dt = self.watch.after(before, attempt.h, step.y, slope, verdict.accepted, verdict.dt)
            verdict = verdict._replace(dt=dt)

        end = attempt.t_new, ops.like_state(step.y)
        path = Path(ops, active, before.t, before.y, attempt.h, *end, step, advance, self.f.scale)
        path, guarded, crossing = path.with_hull() if self._needs_hull else path, before, None
        if self.guard:
            verdict, guarded = self._guarded(self.guard, before, path, verdict)
        if self.crossings:
            soonest = _soonest(ops, before.pileup)
            crossing = self.crossings.first(path._replace(rows=active & verdict.accepted), soonest)
            if self.plan.adaptive:
                retry = Verdict(False, RUNNING, abs(attempt.h) / 2, before.ideal, before.strain)
                verdict = ops.select(crossing.poor > 0, retry, verdict)

        judged = self._judged(guarded, verdict)
        if self.tolerance:
            judged = self.tolerance.after(before, judged, verdict.accepted, step, slope)
        if self.chatter:
            judged = self.chatter.review(before, judged)
        carry = Carry(ops.select(active, judged, before), memory, modes)
        path = path._replace(rows=active & verdict.accepted)
        after = ops.when(
            path.rows, lambda: self._accept(carry, path, attempt.lands, crossing), carry
        )
        if self.consistent and self.plan.adaptive:
            stalled = active & ops.invert(verdict.accepted) & (verdict.dt < _STALLED * before.ideal)
            restart = partial(self._restart_consistent, after, attempt.h, stalled)
            after = ops.when(stalled, restart, after)
        return after._replace(progress=self._count_work(after.progress, active))

    def _restart_consistent(self, carry: Carry, h: Scalar, rows: Mask) -> Carry:
        """Solve the algebraic equations again: no step is short enough to mend an error there."""
        assert self.consistent_in_modes
        self.timeline.enter(self.context, self.timeline[carry.progress.segment], h)
        if self.crossings:
            self.crossings.use(carry.modes)
        t, progress = carry.progress.t, carry.progress._replace(ideal=0.0)
        y, _ = self.consistent_in_modes(rows, t, progress.y)
        return Carry(progress._replace(y=y), self._start_stepper(rows, t, y), carry.modes)

    def _shorter_step(self, before: Progress, memory: Memory, dt: Scalar) -> Step:
        """Step to a time within the last step, without changing the steps that follow."""
        with self.f.jacobian.frozen() if self.context.implicit else nullcontext():
            return self.stepper.resume(self.f, before.t, before.y, dt, memory)

    def _guarded(
        self, guard: Guard, before: Progress, path: Path, verdict: Verdict
    ) -> tuple[Verdict, Progress]:
        """The verdict after the guard's, and the progress with what that has learnt."""
        ops, rows = self.ops, path.rows
        checked = path._replace(rows=rows & verdict.accepted) if self.plan.adaptive else path
        rejected, clear = guard.review(checked, self.settings.min_step, before.clear)
        limit = ops.where(verdict.accepted, _REGROWTH * before.limit, before.limit)
        retry = Verdict(False, RUNNING, before.dt, before.ideal, before.strain)
        verdict = ops.select(rejected, retry, verdict)
        if guard.has_poles:
            pole = guard.at_pole(path, rejected)
            verdict = ops.select(pole, retry._replace(status=POLE), verdict)
        limit = ops.where(rejected, _RETREAT * abs(path.h), limit)
        return verdict, before._replace(limit=limit, clear=clear)

    def _judged(self, before: Progress, verdict: Verdict) -> Progress:
        ops, status = self.ops, verdict.status
        if self.plan.has_min_step:
            shortest = self.settings.min_step
            stuck = ops.invert(verdict.accepted) & (before.dt <= shortest)
            status = ops.where(stuck, STEP_TOO_SMALL, status)
            verdict = verdict._replace(dt=ops.maximum(verdict.dt, shortest))
        if self.stiffness:
            status = self.stiffness.after_attempt(before, verdict, status)
        exhausted = before.steps + before.rejected + 1 >= self.settings.max_steps
        return before._replace(
            status=ops.where(exhausted, TOO_MANY_STEPS, status),
            rejected=ops.where(verdict.accepted, before.rejected, before.rejected + 1),
            dt=verdict.dt,
            ideal=verdict.ideal,
            strain=verdict.strain,
        )

    def _count_work(self, progress: Progress, rows: Mask) -> Progress:
        where, context = self.ops.where, self.context
        evaluations = progress.evaluations + where(rows, context.calls.take(), 0.0)
        if not context.implicit:
            return progress._replace(evaluations=evaluations)
        return progress._replace(
            evaluations=evaluations,
            jacobians=progress.jacobians + where(rows, context.jacobians.take(), 0.0),
            factorizations=progress.factorizations
            + where(rows, context.factorizations.take(), 0.0),
        )

    def _accept(self, carry: Carry, path: Path, lands: Mask, crossing: Crossing | None) -> Carry:
        """Go to the end of a step, or to the first switch, reset or terminal event in it."""
        ops, progress, aim = self.ops, carry.progress, path.t_new
        if self.stiffness:
            progress = self.stiffness.after_step(progress, aim, path.step)
        if self.plan.dense or self.tape:
            path = path.with_polynomial()
        crossed: Mask = False
        if crossing:
            crossed = crossing.share <= 1
            path = path._replace(
                t_new=crossing.t, y_new=crossing.y, last=ops.minimum(crossing.share, 1.0)
            )
        if self.tape:
            self.tape.step(path, progress.evaluations, progress.segment)
        end = self.resets.outcome(path.t_new, path.y_new, progress.occurrences)
        if self.events:
            end = self.events(path, progress, self.timeline.last_terms(progress))
            crossed = crossed & (end.share > 1)
        t, reset = end.t, end.reset > 0 if self.resets else False
        status = ops.where(t == self.settings.t1, FINISHED, progress.status)
        status = ops.where(end.ended != 0, end.ended, status)
        progress = progress._replace(status=status, occurrences=end.occurrences)

        no_time = abs(t - path.t) <= 4 * TIME_ROUNDING * ops.maximum(abs(t), abs(path.h))
        counts = ops.invert(crossed & no_time & (t != aim)) if crossing else True
        self.recorder.record_point(path.rows & counts, t, end.reached)
        if self.resets:
            self.recorder.record_point(path.rows & reset, t, end.y)
        progress = progress._replace(
            output=self.recorder.record_step(path, progress.output, t, end.reached),
            steps=ops.where(counts, progress.steps + 1, progress.steps),
        )
        if self.events and self.plan.adaptive:
            dt = ops.where(end.crowded > 0, ops.minimum(progress.dt, abs(path.h)), progress.dt)
            progress = progress._replace(dt=dt)
        if crossing or self.resets:
            progress = self._after_cut(progress, path, end, crossed, reset)
        after = Carry(progress._replace(t=t, y=end.y), path.step.memory, carry.modes)
        if not (crossing or self.resets or self.plan.has_segments):
            return after
        landed = self.plan.has_segments and lands & (t == aim) & (t != self.settings.t1)
        going_on = path.rows & (end.ended == 0)

        def restart() -> Carry:
            marks = crossing and crossing.marks
            return self._restart(after, path.h, going_on & landed, going_on & crossed, marks, reset)

        return ops.when(going_on & (landed | crossed | reset), restart, after)

    def _after_cut(
        self, progress: Progress, path: Path, end: Outcome, crossed: Mask, reset: Mask
    ) -> Progress:
        """Choose the next step where one was cut short, and end the rows whose cuts pile up."""
        ops, t = self.ops, end.t
        soonest = 2 * ops.maximum(_soonest(ops, progress.pileup), 2.0**-40)
        piled = (abs(t - path.t) <= 256 * TIME_ROUNDING * abs(t)) | (end.piled > 0)
        piled = (piled & (crossed | reset)) | (crossed & (path.last <= soonest))
        weight = ops.where(reset, _MOST_PILED / (4 + len(self.plan.events)), 1.0)
        pileup = ops.where(piled, progress.pileup + weight, 0.0)
        status = ops.where(pileup > _MOST_PILED, ZENO, progress.status)
        shortened = self.controller.after_cut(progress, t, path.h)
        return ops.select(crossed | reset, shortened, progress)._replace(
            pileup=pileup, status=status
        )

    def _restart(
        self,
        carry: Carry,
        h: Scalar,
        landed: Mask,
        crossed: Mask,
        marks: Vector | None,
        reset: Mask,
    ) -> Carry:
        """Go on past a switch, a reset or a breakpoint, where the stepper's memory fails."""
        ops, crossings, (progress, _, modes) = self.ops, self.crossings, carry
        t, y, status, afresh = progress.t, progress.y, progress.status, landed | crossed | reset
        if crossings and marks is not None:
            cross = partial(crossings.cross, t, y, marks, progress.steps == 0)
            y, modes, sticks = ops.when(crossed, cross, (y, modes, ZERO))
            if not self.plan.slides:
                status = ops.where((sticks > 0) & (status >= RUNNING), SLIDES, status)
        progress = progress._replace(y=y, status=status, clear=0.0)
        if self.plan.has_segments:
            index = ops.where(landed, progress.segment + self.timeline.direction, progress.segment)
            self.timeline.enter(self.context, segment := self.timeline[index], h)
            progress = self._at_given_times(landed, segment, progress._replace(segment=index))
            reset = reset | (landed & bool(segment.terms or segment.due))
            if self.plan.adjoint and self.context.implicit:
                pushed = partial(self._first_step, progress)
                dt = ops.when(landed & (segment.due[0] == t), pushed, progress.dt)
                progress = progress._replace(dt=dt)
        unsettled = afresh
        if crossings and self.consistent_in_modes:  # algebraic states may jump past other switches
            crossings.use(modes)
            y, found = self.consistent_in_modes(afresh & ops.invert(reset), t, progress.y)
            fits = found & ops.invert(crossings.is_past(t, y, _JUMP * self.f.scale(y, y)))
            progress = progress._replace(y=ops.where(fits, y, progress.y))
            reset = unsettled = afresh & ops.invert(fits)
        if self.consistent:
            progress = self._made_consistent(unsettled, progress)
        if crossings:
            modes = crossings.use(ops.when(reset, partial(crossings.restart, t, progress.y), modes))
        return Carry(progress, self._start_stepper(afresh, t, progress.y), modes)

    def _first_step(self, progress: Progress) -> Scalar:
        """As at a start, which is cheaper than shrinking to a stiff transient by rejections."""
        slope = partial(self.f, progress.t, progress.y)
        estimate = self.controller.start(progress._replace(dt=0.0), self.settings.t1, slope).dt
        return self.ops.where(estimate < progress.dt, estimate, progress.dt)

    def _at_given_times(self, entering: Mask, segment: Segment, progress: Progress) -> Progress:
        """After the events that are due as these rows enter a segment."""
        if not segment.due:
            return progress
        times = zip(self.timeline.timed, segment.due, strict=True)
        end = self.events.at_given_times(
            {k: entering & (progress.t == t) for k, t in times}, progress
        )
        self.recorder.record_point(end.reset > 0, end.t, end.y)
        status = self.ops.where(end.ended != 0, end.ended, progress.status)
        return progress._replace(y=end.y, status=status, occurrences=end.occurrences)
