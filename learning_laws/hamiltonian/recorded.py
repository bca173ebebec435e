"""A recorded stream as a problem of optimal control, discretised as the learner steps."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

import optcontrol as oc
from learning_laws.hamiltonian.model.dynamics import Dynamics, Sample, as_leaves
from learning_laws.hamiltonian.model.stepping import Parts


@dataclass(frozen=True, eq=False)
class RecordedProblem(oc.SampledProblem):
    """The state is w, and the control is ẇ, or the next w if that has no mass.

    The model's own state follows from the weights' path, and is left out. `dynamics` is the
    learner's, and `inputs` are the samples, with each input as the model saw it.
    """

    mass: float = 0.0
    parameters: Parts = ()
    first_state: Parts = ()

    @torch.no_grad()
    def sweep(self, controls: Tensor | Parts) -> oc.Sweep:
        assert self.inputs is not None
        assert isinstance(controls, Tensor)
        assert isinstance(self.initial, Tensor)
        first, dt = self.initial[None], controls.new_tensor([x.dt for x in self.inputs])[:, None]
        later = first + (dt * controls).cumsum(0) if self.mass else controls
        path = torch.cat([first, later])
        cost, slopes = _risk(
            self.dynamics, self.parameters, path[:-1], self.first_state, self.inputs
        )
        costates = torch.cat([slopes, torch.zeros_like(first)])
        gradient = costates[1:]
        if self.mass:
            costates = costates.flip(0).cumsum(0).flip(0)
            gradient = dt * costates[1:].add(controls, alpha=self.mass)
            speeds = controls.square().sum(1) * dt[:, 0]
            cost += self.mass / 2 * math.fsum(speeds.tolist())
        if not math.isfinite(cost + gradient.sum().item()):
            raise oc.SolverError(
                "The stream's cost, or its gradient by the weights, is not finite."
            )
        return oc.Sweep(cost, controls, path, costates, gradient)


def _risk(
    dynamics: Dynamics, parameters: Parts, path: Tensor, state: Parts, samples: Sequence[Sample]
) -> tuple[float, Tensor]:
    """Σ ℓ dt when sample k meets the weights `path[k]`, and its gradient by them.

    The weights go into the model's own parameters, where a loss that refers to them finds them. So
    each step has a graph of its own, and gets its weights back before that is differentiated.
    """
    columns = path.split([p.numel() for p in parameters], 1)
    pieces = zip(parameters, columns, strict=True)
    rows = zip(*(x.to(p.dtype).view(-1, *p.shape).unbind() for p, x in pieces), strict=True)
    steps, slopes = [], []
    with _restoring(parameters), torch.inference_mode(False), torch.enable_grad():
        for weights, sample in zip(rows, samples, strict=True):
            _point(parameters, weights)
            start = as_leaves(state)
            state, loss = _step(dynamics, start, sample)
            steps.append((weights, start, state, loss, sample.dt))
        terms = [float(loss.detach()) * dt for *_, loss, dt in steps if loss is not None]
        costate: Sequence[Tensor | None] = [None] * len(state)
        while steps:
            weights, start, end, loss, dt = steps.pop()
            _point(parameters, weights)
            seed = None if loss is None else torch.full_like(loss, dt)
            found = _pullback((loss, *end), (seed, *costate), start + parameters)
            costate = found[: len(start)]
            slopes.append(found[len(start) :])
    by_parameter = zip(parameters, zip(*reversed(slopes), strict=True), strict=True)
    blocks = [
        torch.stack([torch.zeros_like(p) if x is None else x.to_dense() for x in column])
        for p, column in by_parameter
    ]
    return sum(terms), torch.cat([x.reshape(len(path), -1) for x in blocks], 1).to(path.dtype)


def _step(dynamics: Dynamics, state: Parts, sample: Sample) -> tuple[Parts, Tensor | None]:
    z, target, dt = sample
    start = dynamics.transport(state, z)
    rate = dynamics.rate(start, z)
    end = dynamics.advance(start, z, dt, rate)
    return end, dynamics.score(start, end, rate, z, target)[1]


def _pullback(
    outputs: Sequence[Tensor | None], seeds: Sequence[Tensor | None], inputs: Parts
) -> Sequence[Tensor | None]:
    """None stands for zero."""
    pairs = [
        (x, seed)
        for x, seed in zip(outputs, seeds, strict=True)
        if x is not None and seed is not None and x.requires_grad
    ]
    if not pairs:
        return [None] * len(inputs)
    roots, used = zip(*pairs, strict=True)
    return torch.autograd.grad(roots, inputs, used, allow_unused=True)


def _point(parameters: Parts, values: Sequence[Tensor]) -> None:
    """Let the parameters use other memory. Unlike a copy, that spoils no graph."""
    for parameter, value in zip(parameters, values, strict=True):
        parameter.data = value


@contextmanager
def _restoring(parameters: Parts) -> Iterator[None]:
    own = [parameter.data for parameter in parameters]
    try:
        yield
    finally:
        _point(parameters, own)
