"""The risk of a path of weights on a recorded stream, one step after another, for any model."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from learning_laws.hamiltonian.model.dynamics import Dynamics, Sample
from learning_laws.hamiltonian.model.parts import Parts, as_leaves, or_zeros, pullback


class SequentialRisk:
    """Σ ℓ dt when sample k meets the weights `path[k]`, and its gradient by them.

    The weights go into the model's own parameters, where a loss that refers to them finds them. So
    each step has a graph of its own, and gets its weights back before that is differentiated.
    """

    def __init__(
        self, dynamics: Dynamics, parameters: Parts, state: Parts, samples: Sequence[Sample]
    ) -> None:
        self._dynamics, self._state = dynamics, state
        self.parameters, self.samples = parameters, samples
        self.modules = [x for x in (dynamics.model, dynamics.loss.module) if x is not None]
        self.states: list[Parts] = []
        """The start of each step on the last path."""
        self.terms: list[float] = []
        """Each ℓ dt on it."""

    def step(self, state: Parts, sample: Sample) -> tuple[Parts, Tensor | None]:
        dynamics, (z, target, dt) = self._dynamics, sample
        start = dynamics.transport(state, z)
        rate = dynamics.rate(start, z)
        end = dynamics.advance(start, z, dt, rate)
        return end, dynamics.score(start, end, rate, z, target).loss

    def __call__(self, path: Tensor) -> tuple[float, Tensor]:
        parameters, state, steps, slopes = self.parameters, self._state, [], []
        rows = zip(*(x.unbind() for x in by_parameter(path, parameters)), strict=True)
        with _restoring(parameters), torch.enable_grad():
            for weights, sample in zip(rows, self.samples, strict=True):
                _point(parameters, weights)
                start = as_leaves(state)
                state, loss = self.step(start, sample)
                steps.append((weights, start, state, loss, sample.dt))
            self.states = [start for _, start, *_ in steps]
            self.terms = [0.0 if loss is None else loss.item() * dt for *_, loss, dt in steps]
            costate: Sequence[Tensor | None] = [None] * len(state)
            while steps:
                weights, start, end, loss, dt = steps.pop()
                _point(parameters, weights)
                seed = None if loss is None else torch.full_like(loss, dt)
                terms = zip((seed, *costate), (loss, *end), strict=True)
                found = pullback([(p, x) for p, x in terms if p is not None], start + parameters)
                costate = found[: len(start)]
                slopes.append(or_zeros(found[len(start) :], parameters))
        blocks = map(torch.stack, zip(*reversed(slopes), strict=True))
        gradient = torch.cat([x.reshape(len(path), -1) for x in blocks], 1)
        return sum(self.terms), gradient.to(path.dtype)


def by_parameter(path: Tensor, parameters: Parts) -> Parts:
    """Each parameter's values, with the steps along a first axis."""
    columns = zip(parameters, path.split([p.numel() for p in parameters], 1), strict=True)
    return tuple(x.to(p.dtype).view(len(path), *p.shape) for p, x in columns)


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
