"""A recorded stream as a problem of optimal control, discretised as the learner steps."""

from typing import Any

import torch
from torch import Tensor

import optcontrol as oc
from learning_laws.hamiltonian.learner import HamiltonianLearner
from learning_laws.hamiltonian.model.stepping import Parts
from learning_laws.hamiltonian.model.transition import as_leaves, flatten, gradient

Sample = tuple[Any, Any, float]
"""The input as the model saw it, the target and dt."""


class RecordedProblem(oc.SampledProblem):
    """The state is (w, y), and the control is ẇ, or the next w if that has no mass.

    `dynamics` is the learner with the mass, and `inputs` are the samples.
    """

    def advance(self, k: int, y: Parts, u: Tensor) -> tuple[Parts, Tensor]:
        assert self.inputs is not None
        (learner, mass), sample = self.dynamics, self.inputs[k]
        loss, *state = _Step.apply(learner, sample, *y)
        _, _, dt = sample
        if not mass:
            return (u, *state), dt * loss
        return (y[0] + dt * u, *state), dt * (loss + mass / 2 * u.square().sum())


class _Step(torch.autograd.Function):
    """(w, y) ↦ (ℓ, the next y).

    The weights go into the model's own parameters, where a loss that refers to them finds them. So
    the step is taken again on the way back.
    """

    @staticmethod
    def forward(
        ctx: Any, learner: HamiltonianLearner, sample: Sample, weights: Tensor, *state: Tensor
    ) -> Parts:
        ctx.learner, ctx.sample = learner, sample
        ctx.save_for_backward(weights, *state)
        return _take(learner, sample, weights, state)

    @staticmethod
    def backward(ctx: Any, *costates: Tensor) -> tuple[Tensor | None, ...]:
        weights, state = ctx.saved_tensors[0], as_leaves(ctx.saved_tensors[1:])
        with torch.enable_grad():
            results = _take(ctx.learner, ctx.sample, weights, state)
        terms = list(zip(costates, results, strict=True))
        slopes = gradient(None, state + ctx.learner.controlled.parameters, terms)
        return None, None, flatten(slopes[len(state) :]), *slopes[: len(state)]


def _take(learner: HamiltonianLearner, sample: Sample, weights: Tensor, state: Parts) -> Parts:
    dynamics, (z, target, dt) = learner.dynamics, sample
    learner.controlled.load(weights)
    start = dynamics.transport(state, z)
    rate = dynamics.rate(start, z)
    end = dynamics.advance(start, z, dt, rate)
    _, loss = dynamics.score(start, end, rate, z, target)
    return (weights.new_zeros(()) if loss is None else loss.clone()), *end
