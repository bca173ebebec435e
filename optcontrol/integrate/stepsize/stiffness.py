"""When `auto` hands a row from one of its steppers to the next."""

from __future__ import annotations

from dataclasses import dataclass

from optcontrol.backends.operations import ZERO, Mask, Operations, Scalar
from optcontrol.integrate.state import HAND_OVER, RUNNING, LoopSettings, Plan, Progress
from optcontrol.integrate.stepsize.controller import Verdict
from optcontrol.steppers.base import Step
from optcontrol.steppers.bdf import BDF
from optcontrol.steppers.traits import Traits

TIGHT = 1e-6
"""Below this tolerance the explicit stepper is the one of higher order."""
LARGE = 20
"""From so many states on, `bdf` is usually quicker than `radau5`."""

# A step that lasts more than one e-folding of a decaying mode, or two radians of any, is not
# following it. A run of such steps, with many more to go, makes a problem stiff.
_STIFF_STEP, _STIFF_COUNT, _STEPS_TO_GO = 1.0, 20.0, 200.0

# The implicit stepper measures the stiffness once in so many steps. It hands a row back when the
# steps that it need not have taken have cost about twice a hand-over there and back.
_INTERVAL, _WAIT = 50.0, 300.0
_SAVED = 4.0  # implicit steps that one explicit step is worth

# Fast oscillations can hold the higher orders of BDF to tiny steps, and the stiffness may end. So
# after a long run the others get a trial, in which Radau's steps must be much longer to pay.
_RUN, _TRIAL, _LONGER = 2000.0, 100.0, 15.0


@dataclass(frozen=True)
class _Watch:
    ops: Operations
    settings: LoopSettings

    def after_attempt(self, before: Progress, verdict: Verdict, status: Scalar) -> Scalar:
        return status

    def _status(self, progress: Progress, t: Scalar, due: Mask) -> Scalar:
        """Hand over those of the rows that are due which have many steps to go from the time t."""
        far = abs(self.settings.t1 - t) > _STEPS_TO_GO * progress.dt
        return self.ops.where(due & far & (progress.status == RUNNING), HAND_OVER, progress.status)


@dataclass(frozen=True)
class ExplicitWatch(_Watch):
    """Hands over the rows in which stability, and not accuracy, limits the steps."""

    has_min_step: bool

    def after_attempt(self, before: Progress, verdict: Verdict, status: Scalar) -> Scalar:
        """The status, changed where not even one explicit step was possible."""
        ops, stuck = self.ops, (verdict.strain > 0) & (before.ideal == 0)
        if self.has_min_step:
            stuck = stuck | (ops.invert(verdict.accepted) & (before.dt <= self.settings.min_step))
        return ops.where(stuck, HAND_OVER, status)

    def after_step(self, progress: Progress, t: Scalar, step: Step) -> Progress:
        """Count an accepted step, which ends at t."""
        assert step.stiffness is not None
        ops = self.ops
        excess = step.stiffness() - _STIFF_STEP  # for a complex pair it swings with the phase
        change = ops.where(excess > 0, 1.0, ops.where(excess > -1, 2 * excess, -2.0))
        count = ops.clip(progress.stiffness + change, 0.0, _STIFF_COUNT)
        status = self._status(progress, t, count >= _STIFF_COUNT)
        return progress._replace(status=status, stiffness=count, backoff=progress.backoff - _SAVED)


@dataclass(frozen=True)
class ImplicitWatch(_Watch):
    """Hands back the rows whose steps have long been following the fastest mode.

    Each return makes the next wait longer, and only explicit steps shorten it again. So a row
    that keeps turning stiff at once is handed back ever more rarely.
    """

    may_be_on_trial: bool
    """A row may have come from `bdf`, and stays only if its steps here are much longer."""

    def after_step(self, progress: Progress, t: Scalar, step: Step) -> Progress:
        """Count an accepted step, which ends at t."""
        ops, count = self.ops, self.ops.floor(progress.stiffness) + 1

        def measured() -> tuple[Scalar, Scalar, Scalar]:
            assert step.stiffness is not None
            # The explicit method is of higher order, so its steps would be longer by about this.
            gain = 1 / ops.dyadic_power(self.settings.rtol, 1 / 8)
            gain = ops.where(self.settings.rtol < TIGHT, gain, ops.sqrt(gain))
            run = ops.where(gain * step.stiffness() < 2 * _STIFF_STEP, count, 0.0)
            wait = _WAIT + ops.maximum(progress.backoff, 0.0)
            status = self._status(progress, t, (run >= wait) & (progress.strain == 0))
            return ops.select(
                status == HAND_OVER, (status, ZERO, 4 * wait), (status, run, progress.backoff)
            )

        due = count == _INTERVAL * ops.floor(count / _INTERVAL)
        status, run, backoff = ops.when(due, measured, (progress.status, count, progress.backoff))
        progress = progress._replace(status=status, stiffness=run, backoff=backoff)
        return self._tried(progress, t, count) if self.may_be_on_trial else progress

    def _tried(self, progress: Progress, t: Scalar, count: Scalar) -> Progress:
        ops, over = self.ops, (progress.bdf_step > 0) & (count >= _TRIAL)
        lost = over & (progress.dt < _LONGER * progress.bdf_step)
        return progress._replace(
            status=self._status(progress, t, lost),
            stiffness=ops.where(over, 0.0, progress.stiffness),
            bdf_step=ops.where(over, 0.0, progress.bdf_step),
        )


@dataclass(frozen=True)
class MultistepWatch(_Watch):
    """Lets go of the rows that have had a long run and have as far to go, ever more rarely."""

    def after_step(self, progress: Progress, t: Scalar, step: Step) -> Progress:
        """Count an accepted step, which ends at t."""
        ops, count = self.ops, progress.stiffness + 1
        wait = _RUN + ops.maximum(progress.backoff, 0.0)
        due = (count >= wait) & (abs(self.settings.t1 - t) > _RUN * progress.dt)
        status = self._status(progress, t, due & (progress.strain == 0))
        leaving = progress._replace(
            status=status, stiffness=0.0, backoff=4 * wait, bdf_step=progress.dt
        )
        return ops.select(status == HAND_OVER, leaving, progress._replace(stiffness=count))


def stiffness_watch(
    ops: Operations, settings: LoopSettings, plan: Plan, traits: Traits
) -> ExplicitWatch | ImplicitWatch | MultistepWatch | None:
    """The watch that a stepper with these traits needs under this plan, if any."""
    if not plan.watch_stiffness:
        return None
    if traits == BDF.traits:
        return MultistepWatch(ops, settings)
    if traits.implicit:
        return ImplicitWatch(ops, settings, plan.large)
    return ExplicitWatch(ops, settings, plan.has_min_step)
