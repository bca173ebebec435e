"""Backpropagation that stores a few states and recomputes the steps between them.

The k-th stretch has k steps, so for N steps both the stored states and the largest graph grow as
√N. The gradient is exactly that of plain backpropagation.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from optcontrol.backends.interception import RandomState, Replacing, map_tensors
from optcontrol.backends.operations import Scalar, leaves, map_tree
from optcontrol.integrate.eager import EagerDriver, advance
from optcontrol.integrate.loop import Loop
from optcontrol.integrate.method_choice import Stage
from optcontrol.integrate.run import Run, Show
from optcontrol.integrate.state import RUNNING, SCALARS, Carry, Progress


class _Sources(TorchFunctionMode):
    """Finds every tensor from outside that needs a gradient, whether in a module or a closure."""

    def __init__(self) -> None:
        super().__init__()
        self.found: dict[int, Tensor] = {}
        self._made_inside = WeakIdKeyDictionary()

    def note(self, x: Tensor) -> None:
        if x.requires_grad and x not in self._made_inside:
            self.found[id(x)] = x

    def __torch_function__(
        self, func: Any, types: Sequence[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        map_tensors(self.note, (args, kwargs))
        result = func(*args, **kwargs or {})
        # A setter, as in `x.requires_grad = True`, has its result among its arguments.
        map_tensors(self._note_made, args if result is None else result)
        return result

    def _note_made(self, x: Tensor) -> None:
        if x.requires_grad and id(x) not in self.found:
            self._made_inside[x] = True


class _Stretch(NamedTuple):
    stage: Stage
    before: Progress | Carry
    """A bare `Progress` starts a stage."""
    steps: int
    random_state: RandomState
    end: Tensor
    """The state that it reached."""
    writes: list[int]
    """How many vectors each log held at the start."""


def _vectors(ports: Any) -> list[list[Tensor]]:
    return [[x for *_, vectors in log.writes for x in vectors] for log in ports[2:]]


@dataclass(frozen=True)
class _Recording(EagerDriver):
    """Runs the problem and keeps the start of each stretch."""

    stretches: list[_Stretch] = field(default_factory=list)

    def _take(self, loop: Loop, before: Progress | Carry, steps: int) -> Carry:
        carry = before if isinstance(before, Carry) else self.start(loop, before)
        return advance(loop, carry, steps)

    def run_stage(self, stage: Stage, ports: Any, progress: Progress, show: Show) -> Progress:
        loop = self.loop(stage, ports)
        before: Progress | Carry = progress
        for steps in itertools.count(1):
            random_state = RandomState(progress.y.device)
            counts = [log.vector_count for log in ports[2:]]
            carry = self._take(loop, before, steps)
            end = carry.progress.y
            self.stretches.append(_Stretch(stage, before, steps, random_state, end, counts))
            self.report(carry.progress, show)
            if not self.ops.any(carry.progress.status == RUNNING):
                break
            before = carry
        return carry.progress

    def replay(
        self, stretch: _Stretch, before: Progress | Carry
    ) -> tuple[Carry, list[list[Tensor]]]:
        ports = self.ports()
        with stretch.random_state.replayed():
            carry = self._take(self.loop(stretch.stage, ports), before, stretch.steps)
        ops, apart = self.ops, carry.progress.y - stretch.end
        if ops.any(ops.largest(apart) > ops.epsilon**0.5 * ops.largest(stretch.end)):
            raise RuntimeError(
                "The field gave other values when its steps were recomputed for the gradient. "
                "It must not change between the solve and backward()."
            )
        return carry, _vectors(ports)


def run_checkpointed(driver: EagerDriver, show: Show) -> Run:
    recording = _Recording(driver.problem, driver.wrap, driver.follow)
    sources = _Sources()
    sources.note(driver.problem.model.y0)
    with torch.no_grad(), sources:
        progress, ports, names = recording.integrate(show)
    written = _vectors(ports)
    values = [progress.y, *itertools.chain(*written)]
    if sources.found:
        outputs = iter(
            _Replayed.apply(recording, values, list(map(len, written)), *sources.found.values())
        )
        progress = progress._replace(y=next(outputs))
        for log in ports[2:]:
            log.writes = [
                (*head, [next(outputs) for _ in vectors]) for *head, vectors in log.writes
            ]
    return recording.collect(progress, ports, names)


class _Replayed(torch.autograd.Function):
    """The final state and everything logged, as a function of the sources."""

    @staticmethod
    def forward(
        ctx: Any, recording: _Recording, values: list[Tensor], counts: list[int], *sources: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.recording, ctx.counts, ctx.sources = recording, counts, sources
        ctx.save_for_backward(*sources)
        return tuple(value.detach().clone() for value in values)

    @staticmethod
    def backward(ctx: Any, final: Tensor, *logged: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("gradient='checkpoint' gives first derivatives only; leave it out.")
        ctx.saved_tensors  # noqa: B018 (raises if a source has been changed in place)
        # The graph is cut at the sources, so that none gets a gradient by way of another.
        detached = Replacing(
            {id(x): x if x.is_leaf else x.detach().requires_grad_() for x in ctx.sources}
        )
        sources = list(detached.by_id.values())
        replaced = [x for x in ctx.sources if not x.is_leaf]
        totals: list[Tensor | None] = [None] * len(sources)
        offsets = list(itertools.accumulate(ctx.counts, initial=0))
        # Gradients by the leaves of a carry. Those of a bare Progress are the first of them.
        later: list[Tensor | None] = [None] * SCALARS + [final]
        for number, stretch in reversed(list(enumerate(ctx.recording.stretches))):
            before = (
                _restarted(stretch.before) if number else map_tree(detached.replace, stretch.before)
            )
            with torch.enable_grad(), detached if replaced else nullcontext():
                after, written = ctx.recording.replay(stretch, before)
            pairs = list(zip(leaves(after), later, strict=False))
            for vectors, offset, start in zip(written, offsets, stretch.writes, strict=False):
                pairs += zip(vectors, logged[offset + start :], strict=False)
            starts = leaves(before) if number else []
            found = _pull_back(pairs, [*replaced, *sources, *starts])
            if any(gradient is not None for gradient in found[: len(replaced)]):
                raise RuntimeError(
                    "gradient='checkpoint' cannot follow a computed tensor from a closure straight "
                    "into a custom autograd.Function. Compute it inside the field."
                )
            del found[: len(replaced)]
            later = found[len(sources) :]
            totals = [
                b if a is None else a if b is None else a + b
                for a, b in zip(totals, found, strict=False)
            ]
        return None, None, None, *totals


def _restarted(before: Progress | Carry) -> Progress | Carry:
    """The same values, with the state and the stepper's memory as new leaves of a graph."""
    progress = before.progress if isinstance(before, Carry) else before
    shape = progress.y.shape

    def leaf(x: Scalar) -> Scalar:
        return x.detach().requires_grad_() if isinstance(x, Tensor) and x.shape == shape else x

    progress = progress._replace(y=leaf(progress.y))
    if not isinstance(before, Carry):
        return progress
    return Carry(progress, map_tree(leaf, before.memory), before.modes)


def _pull_back(
    pairs: Sequence[tuple[Tensor, Tensor | None]], inputs: Sequence[Tensor]
) -> list[Tensor | None]:
    """The gradients by `inputs`, given those of some outputs. Anything constant is passed over."""
    pairs = [(x, g) for x, g in pairs if g is not None and getattr(x, "requires_grad", False)]
    wanted = [x for x in inputs if getattr(x, "requires_grad", False)]
    if not pairs:
        return [None] * len(inputs)
    outputs, gradients = zip(*pairs, strict=True)
    found = iter(
        torch.autograd.grad(outputs, wanted, gradients, retain_graph=True, allow_unused=True)
    )
    return [next(found) if getattr(x, "requires_grad", False) else None for x in inputs]
