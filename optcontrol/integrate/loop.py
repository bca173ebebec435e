"""The integration loop, written once for every back end."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from optcontrol.backends.operations import Mask, Operations, Scalar, Vector
from optcontrol.integrate.chatter import ChatterWatch
from optcontrol.integrate.controller import (
    TIME_ROUNDING,
    AdaptiveSteps,
    Attempt,
    FixedSteps,
    trusted_growth,
)
from optcontrol.integrate.events import EventFunction, find_events
from optcontrol.integrate.quiet import QuietWatch
from optcontrol.integrate.recorder import AcceptedStep, Recorder
from optcontrol.integrate.state import (
    EVENT,
    FINISHED,
    NOT_FINITE_AT_START,
    POLE,
    RUNNING,
    STEP_TOO_SMALL,
    TOO_MANY_STEPS,
    Carry,
    LoopSettings,
    Plan,
    Ports,
    Progress,
)
from optcontrol.integrate.stiffness import stiffness_watch
from optcontrol.integrate.tolerance import ScaledTolerance
from optcontrol.integrate.tunnelling import BarrierWatch
from optcontrol.steppers.base import Step, Stepper
from optcontrol.steppers.field import Context, Field
from optcontrol.steppers.wrappers import Interpolating, StepDoubling
from optcontrol.systems.divergence import APPROACH, closest, diverges
from optcontrol.systems.dynamics import Dynamics, SignalTerms


class _Segment(NamedTuple):
    """A stretch of the span in which the field is smooth."""

    low: Scalar
    high: Scalar
    end: Scalar
    terms: SignalTerms


def _as_near_as_possible(ops: Operations, progress: Progress, segment: _Segment) -> Mask:
    """Whether a row is at the end of its segment, or near it with steps that rounding stalls."""
    size = ops.maximum(abs(segment.end), ops.minimum(segment.high - segment.low, 1.0))
    return abs(segment.end - progress.t) <= ops.where(progress.strain > 0, 1e-6, 1e-12) * size


def equip(stepper: Stepper, plan: Plan) -> Stepper:
    """Add what the plan needs and the stepper may lack."""
    if plan.may_double:
        stepper = StepDoubling(stepper)
    return Interpolating(stepper) if plan.dense or plan.events else stepper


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
    ) -> None:
        self.ops = ops = dynamics.ops
        self.events, self.stepper, self.plan = events, stepper, plan
        self.settings, self.ports = settings, ports
        t0, t1, traits = settings.t0, settings.t1, stepper.traits
        self.direction = ops.where(t1 < t0, -1.0, 1.0)
        self.span = _Segment(ops.minimum(t0, t1), ops.maximum(t0, t1), t1, ())
        self.context = Context(
            settings.rtol, settings.atol, plan.adaptive, ops.tally(), y0, *self.span[:2]
        )
        self.context.rtols, self._implicit = settings.rtols, traits.implicit
        if traits.implicit:
            self.context.jacobians, self.context.factorizations = ops.tally(), ops.tally()
        self.f = Field(dynamics, self.context, traits.semilinear)
        order = traits.error_order or traits.order
        self.tolerance = ScaledTolerance(self.f, settings) if plan.scale_atol else None
        self.stiffness = stiffness_watch(ops, settings, plan, traits)
        eager = plan.adaptive and dynamics.calls_python
        self.chatter = ChatterWatch(self.f, settings, plan, events) if eager else None
        blind = plan.adaptive and dynamics.opaque
        self.watch = QuietWatch(self.f, settings, trusted_growth(order)) if blind else None
        barriers = dynamics.barriers if plan.adaptive else ()
        self.barriers = BarrierWatch(self.f, barriers, t0, traits.a_stable) if barriers else None
        self.controller = (
            AdaptiveSteps(self.f, settings, self.direction, order, self.watch)
            if plan.adaptive
            else FixedSteps(self.f, settings, self.direction)
        )
        self.recorder = Recorder(ops, plan, ports, self.direction, self.controller.slack())

    def start(self, progress: Progress) -> Carry:
        """Set the running rows off from where they stand."""
        ops, running = self.ops, progress.status == RUNNING
        segment = self._segment(progress.segment)
        self._enter(segment, 0.0)
        memory = self.stepper.start(self.f, progress.t, progress.y)
        slope = partial(self.stepper.slope, self.f, progress.t, progress.y, memory)
        scaled = self.tolerance.start(progress) if self.tolerance else progress
        started = self.controller.start(scaled, segment.end, slope)
        status = ops.where(progress.t == self.settings.t1, FINISHED, started.status)
        if self.plan.check:
            status = ops.where(ops.finite(progress.y), status, NOT_FINITE_AT_START)
        if self.plan.keep_steps:
            untouched = running & (progress.evaluations == 0)
            ops.when(untouched, lambda: self.recorder.record_start(untouched, progress), ())
        started = started._replace(
            status=status,
            output=self.recorder.record_state(running, progress.output, progress.t, progress.y),
            evaluations=progress.evaluations + self.context.calls.take(),
        )
        return Carry(ops.select(running, started, progress), memory)

    def advance(self, carry: Carry, may_go_on: Callable[[], Mask]) -> Carry:
        """Step until every row has ended, or `may_go_on` says to pause."""
        return self.ops.while_loop(
            lambda carry: (carry.progress.status == RUNNING) & may_go_on(), self._attempt, carry
        )

    def _segment(self, index: Scalar) -> _Segment:
        if not self.plan.has_segments:
            return self.span
        ops, (low, high, *terms) = self.ops, self.ports.segments.read(index)
        low, high = ops.maximum(low, self.span.low), ops.minimum(high, self.span.high)
        return _Segment(low, high, ops.where(self.direction > 0, high, low), terms)

    def _enter(self, segment: _Segment, h: Scalar) -> None:
        """Keep the field a hair inside the segment, so that it never sees across a jump."""
        if self.plan.has_segments:
            context, hair = self.context, 1e-13 * abs(h) + 1e-300
            context.earliest = segment.low + (TIME_ROUNDING * abs(segment.low) + hair)
            context.latest = segment.high - (TIME_ROUNDING * abs(segment.high) + hair)
            context.terms = segment.terms

    def _attempt(self, carry: Carry, active: Mask) -> Carry:
        ops, (before, memory) = self.ops, carry
        segment = self._segment(before.segment)
        if self.tolerance:
            self.tolerance.use(before)
        attempt = self.controller.propose(before, segment.end)
        if self.plan.has_poles:
            there = _as_near_as_possible(ops, before, segment)
            barred = self._ends_at_pole(segment, before.y, active & (attempt.lands | there))
            half = before.t + attempt.h / 2  # so the outputs and events before the pole are found
            attempt = ops.select(barred, Attempt(half - before.t, half, False), attempt)
        self._enter(segment, attempt.h)
        if not self.plan.has_segments:  # a tableau may have nodes outside its step
            self.context.reach = 0.01 * abs(attempt.h) + 2 * TIME_ROUNDING * abs(attempt.t_new)
        h = ops.like_state(ops.where(active, attempt.h, 0.0))
        step = self.stepper.resume(self.f, before.t, before.y, h, memory)
        sound = step.success & ops.finite(step.y) if self.plan.check else True
        if self.tolerance and step.error is not None:  # it is read twice
            step = step._replace(error=step.local_error())
        verdict = self.controller.judge(before, attempt, step, sound)
        slope = partial(self.stepper.slope, self.f, before.t, before.y, memory)
        if self.barriers:
            verdict = self.barriers.review(verdict, before, attempt, step.y, slope)
        if self.watch:
            dt = self.watch.after(before, attempt.h, step.y, slope, verdict.accepted, verdict.dt)
            verdict = verdict._replace(dt=dt)

        status = verdict.status
        if self.plan.has_min_step:
            shortest = self.settings.min_step
            stuck = ops.invert(verdict.accepted) & (before.dt <= shortest)
            status = ops.where(stuck, STEP_TOO_SMALL, status)
            verdict = verdict._replace(dt=ops.maximum(verdict.dt, shortest))
        if self.stiffness:
            status = self.stiffness.after_attempt(before, verdict, status)
        if self.plan.has_poles:
            status = ops.where(barred & (there | (status < 0)), POLE, status)
        exhausted = before.steps + before.rejected + 1 >= self.settings.max_steps
        judged = before._replace(
            status=ops.where(exhausted, TOO_MANY_STEPS, status),
            rejected=ops.where(verdict.accepted, before.rejected, before.rejected + 1),
            dt=verdict.dt,
            ideal=verdict.ideal,
            strain=verdict.strain,
        )
        if self.tolerance:
            judged = self.tolerance.after(before, judged, verdict.accepted, step, slope)
        if self.chatter:
            judged = self.chatter.review(before, judged)
        carry = Carry(ops.select(active, judged, before), memory)
        accepted = active & verdict.accepted
        after, memory = ops.when(
            accepted, lambda: self._accept(carry, accepted, attempt, step), carry
        )
        return Carry(self._count_work(after, active), memory)

    def _count_work(self, progress: Progress, rows: Mask) -> Progress:
        where, context = self.ops.where, self.context
        evaluations = progress.evaluations + where(rows, context.calls.take(), 0.0)
        if not self._implicit:
            return progress._replace(evaluations=evaluations)
        return progress._replace(
            evaluations=evaluations,
            jacobians=progress.jacobians + where(rows, context.jacobians.take(), 0.0),
            factorizations=progress.factorizations
            + where(rows, context.factorizations.take(), 0.0),
        )

    def _accept(self, carry: Carry, accepted: Mask, attempt: Attempt, step: Step) -> Carry:
        ops, plan, progress = self.ops, self.plan, carry.progress
        t, y = attempt.t_new, ops.like_state(step.y)
        if self.stiffness:
            progress = self.stiffness.after_step(progress, t, step)
        status = ops.where(t == self.settings.t1, FINISHED, progress.status)

        def shorter(h: Scalar) -> Vector:
            return self.stepper.resume(self.f, progress.t, progress.y, h, carry.memory).y

        taken = AcceptedStep(
            ops, accepted, progress.t, progress.y, attempt.h, t, y, step, shorter, self.f.scale
        )
        if plan.dense or plan.events:
            taken = taken.with_polynomial()
        if plan.events:
            before, t0, sink = self._last_terms(progress), self.settings.t0, self.ports.events
            stopped, t, y, occurrences = find_events(
                self.f, self.events, plan.events, taken, t0, before, sink, progress.occurrences
            )
            progress = progress._replace(occurrences=occurrences)
            status = ops.where(stopped, EVENT, status)
        output = self.recorder.record_step(taken, progress.output, t, y)
        progress = progress._replace(
            t=t, y=y, status=status, steps=progress.steps + 1, output=output
        )
        carry = Carry(progress, step.memory)
        if not plan.has_segments:
            return carry
        crossing = accepted & attempt.lands & (t != self.settings.t1) & (status != EVENT)
        return ops.when(crossing, lambda: self._cross(progress, crossing, attempt.h), carry)

    def _last_terms(self, progress: Progress) -> SignalTerms:
        """The pieces of the signals in the step that ended here."""
        if not self.context.terms:
            return ()
        ops, index, t = self.ops, progress.segment, progress.t
        segment = self._segment(index)
        entering = ((t == segment.low) | (t == segment.high)) & (t != segment.end)
        earlier = ops.where(entering & (t != self.settings.t0), index - self.direction, index)
        return self._segment(earlier).terms

    def _cross(self, progress: Progress, crossing: Mask, h: Scalar) -> Carry:
        """Move on to the next segment, where what the stepper remembers no longer holds."""
        ops = self.ops
        if self.plan.has_poles:  # the last step may have entered the branch that has it
            barred = self._ends_at_pole(self._segment(progress.segment), progress.y, crossing)
            progress = progress._replace(status=ops.where(barred, POLE, progress.status))
        index = ops.where(crossing, progress.segment + self.direction, progress.segment)
        self._enter(self._segment(index), h)
        memory = self.stepper.start(self.f, progress.t, progress.y)
        return Carry(progress._replace(segment=index), memory)

    def _ends_at_pole(self, segment: _Segment, y: Vector, rows: Mask) -> Mask:
        """In which of these rows the field at y diverges there. The span's ends never count."""
        ops, end, rate = self.ops, segment.end, self.f.dynamics.rate

        def look() -> Scalar:
            step = closest(ops, end, segment.high - segment.low)
            earlier, later = (
                diverges([rate(end + side * k * step, y, segment.terms) for k in APPROACH])
                for side in (-1.0, 1.0)
            )
            return ops.flag(earlier | later, y)

        margin = ops.minimum(end - self.span.low, self.span.high - end)
        return ops.when(rows & (margin > 2 * TIME_ROUNDING * abs(end)), look, 0.0) > 0
