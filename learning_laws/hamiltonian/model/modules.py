"""Any torch module as a state equation, in which one call is one step."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from learning_laws.hamiltonian.model.dynamics import Dynamics, Sample
from learning_laws.hamiltonian.model.inspection import evaluating
from learning_laws.hamiltonian.model.loss import Score
from learning_laws.hamiltonian.model.parts import Parts, as_leaves
from learning_laws.hamiltonian.model.recurrence import Recurrence, recurrence_of
from learning_laws.hamiltonian.model.stepping import Linear
from learning_laws.hamiltonian.model.trees import flat, map_leaves, snapshot

_REMEMBERED_SHAPES = 256
_ONE_SIZE = (
    "If the state= that was given fits only one size of batch, give a function of x in its place, "
    "such as lambda x: torch.zeros(len(x), width)."
)


class ModuleDynamics(Dynamics):
    """(prediction, y′) = module(z, y), which is an Euler step of ẏ = y′ − y over a unit of time.

    The prediction comes from the state at the start of the step. A state at rest has no parts: the
    module gets `rest` in its place, or `rest(z)` if that is a function. The state of a module
    that has none stays so.
    """

    fixed_shapes = False

    def __init__(
        self, module: nn.Module, loss: Callable[..., Tensor], rest: object, stateful: bool | None
    ) -> None:
        if not isinstance(module, nn.Module):
            raise TypeError(f"module must be a torch.nn.Module, not {type(module).__name__}.")
        super().__init__(module, loss, "euler", ())
        if self.loss.sees_rate:
            raise TypeError("A module has no ẏ to give to the loss as `rate`.")
        if rest is not None and stateful is False:
            raise ValueError("A state was given for a module that is not stateful.")
        self.declares_linear = self.scores_start = True
        self._rest, self._stateful = snapshot(rest), stateful if rest is None else True
        self._recurrence: Recurrence | None = None
        self._states: dict[tuple, Parts] = {}
        self._structure: Any = None

    def as_state(self, parts: Parts) -> Any:
        if not parts:
            return None if callable(self._rest) else self._rest
        if self._structure in (None, 0, (0, 0)):  # it is None after loading, until the next sample
            return parts if len(parts) > 1 else parts[0]
        waiting = iter(parts)
        return map_leaves(lambda *_: next(waiting), self._structure)

    def as_parts(self, state: object) -> Parts:
        return () if state is None else super().as_parts(tuple(flat(state)))

    def has_state(self, z: object) -> bool:
        return self._found(z).carries_state

    def transport(self, y: Parts, z: object) -> Parts:
        """Fit the state to z's batch. The leading rows go on, and any new ones start from zero."""
        like = self._zero_state(z)
        if [part.ndim for part in y] != [part.ndim for part in like]:
            return ()
        return tuple(map(_fitted, y, like))

    def linear(self, y: Parts) -> Linear:
        return (-1.0,) * len(y)

    def require_stable(self, y: Parts, dt: float) -> None:
        """A step does not depend on dt."""

    def rate(self, y: Parts, z: object) -> Parts:
        return tuple(map(torch.sub, self._call(y, z)[1], y)) if y else ()

    def advance(self, y: Parts, z: object, dt: float, rate: Parts | None = None) -> Parts:
        return tuple(map(torch.add, y, rate)) if rate else self._call(y, z)[1]

    def take(self, start: Parts, sample: Sample, graph: bool) -> tuple[Parts, Parts, Score]:
        z, target, _ = sample
        with torch.set_grad_enabled(graph):
            prediction, end = self._call(start, z)
            if start and [x.shape for x in start] != [x.shape for x in end]:
                raise ValueError("A step changed the shape of the module's state.")
            if not start:  # a new stream, for which a layer may have been given another size
                self._states.clear()
            rate = tuple(map(torch.sub, end, start)) if graph else ()
            return as_leaves(end), rate, self._scored(prediction, None, z, target)

    def replay(self, y: Parts, samples: Sequence[Sample], scored: Sequence[bool]) -> list[Score]:
        scores: list[Score] = []
        steps = zip(samples, scored, strict=True)
        for _, group in groupby(steps, lambda step: _shapes(step[0].z)):
            alike, wanted = zip(*group, strict=True)
            inputs, first = [sample.z for sample in alike], (*wanted, True).index(True)
            state = self._state_for(self.transport(y, inputs[0]), inputs[0])
            with self.autocast():
                outputs, state = self._found(inputs[0]).run(inputs, state, first)
            y = self.as_parts(state)
            scores += [
                self._scored(output, None, z, target)
                for output, (z, target, _), kept in zip(
                    outputs, alike[first:], wanted[first:], strict=True
                )
                if kept
            ]
        return scores

    def predict(self, y: Parts, z: object, dt: float) -> Any:
        recurrence = self._recurrence  # which is for the first step to choose
        try:
            return self._call(self.transport(y, z), z)[0]
        finally:
            self._recurrence = recurrence

    def score(self, start: Parts, end: Parts, rate: Parts, z: object, target: object) -> Score:
        return self._scored(self._call(start, z)[0], None, z, target)

    def _call(self, y: Parts, z: object) -> tuple[Any, Parts]:
        recurrence = self._found(z)
        with self.autocast():
            output, state = recurrence(z, self._state_for(y, z))
        return output, self.as_parts(state)

    def _state_for(self, y: Parts, z: object) -> Any:
        return self._rest(z) if callable(self._rest) and not y else self.as_state(y)

    def _found(self, z: object) -> Recurrence:
        if self._recurrence is None:
            with evaluating(self.model), self.autocast():
                rest = self._state_for((), z)
                self._recurrence = recurrence_of(self.model, z, rest, self._stateful)
        return self._recurrence

    def _zero_state(self, z: object) -> Parts:
        """Zeros like the state that goes with an input of z's shapes, by one call for each."""
        recurrence = self._found(z)
        if not recurrence.carries_state:
            return ()
        key = _shapes(z), self.autocast is nullcontext
        if key not in self._states:
            with evaluating(self.model), self.autocast():
                recurrence.require_step(z)
                try:
                    _, state = recurrence.run([z], self._state_for((), z), 0)
                except RuntimeError as error:
                    if self.as_state(()) is not None:
                        error.add_note(_ONE_SIZE)
                    raise
            if len(self._states) == _REMEMBERED_SHAPES:
                self._states.clear()
            self._states[key] = tuple(x.new_zeros(()).expand_as(x) for x in self.as_parts(state))
            self._structure = map_leaves(lambda *_: 0, state)
        return self._states[key]


def _shapes(z: object) -> tuple:
    if isinstance(z, Tensor):
        return z.shape, z.dtype
    return tuple(getattr(x, "shape", None) for x in flat(z))


def _fitted(part: Tensor, zeros: Tensor) -> Tensor:
    if part.shape == zeros.shape:
        return part.to(zeros.dtype)
    shared = tuple(slice(min(sizes)) for sizes in zip(part.shape, zeros.shape, strict=True))
    result = zeros.clone(memory_format=torch.contiguous_format)
    result[shared] = part[shared]
    return result
