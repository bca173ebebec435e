"""Running the steps on torch, after a look at the field shows what they must follow."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from optcontrol._core.autograd import differentiated
from optcontrol.adjoint.backpropagation import differentiable_stepper
from optcontrol.backends.interception import RandomState, keeping_draws
from optcontrol.backends.operations import Scalar
from optcontrol.integrate.eager import EagerDriver
from optcontrol.integrate.method_choice import sliding_if_needed
from optcontrol.integrate.posing.problem import Problem
from optcontrol.integrate.run import Run
from optcontrol.integrate.state import Plan
from optcontrol.integrate.stepsize.controller import TIME_ROUNDING
from optcontrol.nonsmooth.autograd import FirstOrder
from optcontrol.nonsmooth.in_torch.callables import TorchSwitches
from optcontrol.nonsmooth.in_torch.survey import Survey, SurveyOutdatedError, jumps
from optcontrol.nonsmooth.in_torch.switching import Call, Rate, Switch
from optcontrol.nonsmooth.modes import GraphSwitches
from optcontrol.nonsmooth.switches import MOST_KINKS
from optcontrol.steppers.base import Memory, Step, Stepper, Wrapper
from optcontrol.steppers.bdf import BDF
from optcontrol.steppers.field import Field
from optcontrol.systems.dynamics import Dynamics, GraphDynamics, SignalTerms

Drive = Callable[[EagerDriver], Run]


def run_on_torch(drive: Drive, problem: Problem) -> Run:
    """`drive` runs the driver that it is given, perhaps more than once."""
    model, plan, ops = problem.model, problem.plan, problem.model.layout.ops
    given, survey = model.eager()[0], Survey(model.layout.batch, MOST_KINKS)
    surveyed = plan.locates and given.calls_python
    if not (surveyed or (ops.recording and plan.check and (plan.adaptive or model.layout.batch))):
        return _sliding(drive, EagerDriver(problem))

    (t, terms), y, untouched = _start(problem), model.y0, RandomState(model.y0.device)
    rate: Rate = partial(given.rate, terms=terms)
    first, survey.calls = Call().run(rate, t, y) if surveyed else None, int(given.calls_python)
    value, switches = (first.value, jumps(first)) if first else (rate(t, y), {})
    sources = y, value, *(switch.x for switch in switches.values())
    flows, noisy = ops.recording and any(map(differentiated, sources)), False
    if flows and model.mass_matrix:
        raise ValueError(
            "Autograd cannot go back through the steps of a system with a mass matrix. Write it in "
            "sympy and leave backend= out, or use sensitivities=."
        )
    if flows and plan.adaptive and problem.options.method in ("bdf", BDF):
        # Only a one-step method's steps can be kept short enough for the derivatives.
        problem = problem._replace(options=problem.options._replace(method="radau5"))
    if flows:
        problem = problem._replace(plan=plan._replace(backpropagates=True))
    if given.calls_python and (untouched.outdated() or (flows and plan.adaptive)):
        settled, survey.calls = RandomState(y.device), 2
        noisy = bool((rate(t, y) - value).abs().max() > ops.epsilon**0.5 * value.abs().max())
        if settled.outdated():  # what only the first call draws, the field has kept
            untouched.restore()
    if first and (first.hidden or (switches and _unseen_by_graph(given, t, y, terms))):
        with suppress(SurveyOutdatedError), torch.no_grad():
            survey.learn(rate, t, y, survey.call(rate, t, y))

    def wrap(stepper: Stepper) -> Stepper:
        if flows:
            stepper = differentiable_stepper(problem, stepper, smooth=not (noisy or survey.kinks))
        return _UnlocatedSwitches(stepper, survey, given) if switches else stepper

    def follow(dynamics: Dynamics, plan: Plan) -> TorchSwitches:
        return TorchSwitches(survey, dynamics, plan.slides)

    draws, run = RandomState(y.device), None
    while run is None:
        try:
            run = _sliding(drive, EagerDriver(problem, wrap, follow if survey.width else None))
        except SurveyOutdatedError:
            draws.restore()
    survey.continuous.clear()  # the steps that checkpoints recompute are not tested again
    if survey.hidden and ops.recording and differentiated(run.y):
        run = run.map_states(partial(_NotDifferentiable.apply, survey.hidden))
    return run._replace(evaluations=run.evaluations + survey.calls)


def _sliding(drive: Drive, driver: EagerDriver) -> Run:
    return sliding_if_needed(lambda x: drive(replace(driver, problem=x)), driver.problem)


def _start(problem: Problem) -> tuple[Tensor, SignalTerms]:
    """The first time, a hair inside its segment as in the steps, and that segment's terms."""
    driver = EagerDriver(problem)
    start, ops = driver.initial_progress(), driver.ops
    t = ops.precise(start.t)
    if not problem.segments:
        return t, ()
    way = ops.precise(np.sign(problem.settings.t1 - problem.settings.t0))
    hair = (2 * TIME_ROUNDING * t.abs() + 1e-300) * (way[:, None] if way.ndim else way)
    return t + hair, driver.ports().segments.read(start.segment)[2:]


def _unseen_by_graph(dynamics: Dynamics, t: Any, y: Any, terms: SignalTerms) -> bool:
    """Whether the field has switches that a symbolic system's own graph cannot locate."""
    own = GraphSwitches.of(dynamics, False) if isinstance(dynamics, GraphDynamics) else None
    if own is None:
        return True
    with torch.no_grad(), keeping_draws(y.device):
        own.modes[:] = own.natural(t, y, terms)
        return bool(jumps(Call().run(partial(own.dynamics.rate, terms=terms), t, y)))


@dataclass(frozen=True)
class _UnlocatedSwitches(Wrapper):
    """Sees to the switches that are too many to land on, once a step.

    If a kink's argument goes from g₀ to g₁ across zero, a share w = max(g₀, g₁) / |g₁ − g₀| of the
    step is on its positive side. The saltation terms of all the kinks are then dt Σ ∂f/∂mode δw.
    """

    survey: Survey
    given: Dynamics

    def resume(self, f: Field, t: Scalar, y: Any, dt: Any, memory: Memory) -> Step:
        step, survey, ops = self.inner.resume(f, t, y, dt, memory), self.survey, self.given.ops
        if not (survey.continuous or (survey.kinks and ops.recording)):
            return step
        kept = step.success & ops.finite(step.y)
        if step.error is not None and f.context.adaptive:
            step = step._replace(error=step.local_error())
            kept = kept & (ops.largest(step.local_error() / f.scale(y, step.y)) <= 1)
        if not ops.any(kept):
            return step
        rate, end = partial(self.given.rate, terms=f.context.terms), ops.where(kept, step.y, y)
        times = [ops.precise(f.confine(t + share * dt)) for share in (0.0, 0.5, 1.0)]
        if survey.continuous:
            with torch.no_grad():
                survey.recheck(rate, times[2], end)
        if not (survey.kinks and ops.recording):
            return step
        before, after = survey.call(rate, times[0], y), survey.call(rate, times[2], end)

        def relaxed(key: Hashable, switch: Switch) -> Tensor | None:
            if not (key in survey.kinks and key in before.switches and key in after.switches):
                return None
            g0, g1 = before.switches[key].x, after.switches[key].x
            crossed = (g0 > 0) != (g1 > 0)
            share = g0.maximum(g1) * crossed / torch.where(crossed, g1 - g0, 1.0).abs()
            return (switch.x > 0) + (share - share.detach())

        def plain(key: Hashable, switch: Switch) -> Tensor | None:
            return (switch.x > 0).to(switch.x) if key in survey.kinks else None

        middle = (y + end).detach() / 2
        new, old = (survey.call(rate, times[1], middle, x).value for x in (relaxed, plain))
        return _moved(step, dt * FirstOrder.apply(new - old))


def _moved(step: Step, change: Tensor) -> Step:
    """The change is spread evenly over the step."""

    def spread(powers: Sequence[Any]) -> list[Any]:
        return [powers[0] + change, *powers[1:]]

    if interpolant := step.interpolant:
        step = step._replace(interpolant=lambda: spread(interpolant()))
    return step._replace(y=step.y + change, trial_interpolant=None)


class _NotDifferentiable(torch.autograd.Function):
    """States that can be read, but not differentiated."""

    generate_vmap_rule = True

    @staticmethod
    def forward(reason: str, states: Tensor) -> Tensor:
        return states.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[str, Tensor], output: Tensor) -> None:
        ctx.reason = inputs[0]

    @staticmethod
    def backward(ctx: Any, *_: Tensor | None) -> None:
        raise ValueError(
            f"The gradient is not available: the field has {ctx.reason}, whose jumps cannot be "
            "located. Write it with comparisons on each row's own tensors, or smooth it."
        )

    jvp = backward
