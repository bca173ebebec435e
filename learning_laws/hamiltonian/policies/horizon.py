"""The receding horizon: the true costate of the last few steps."""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from learning_laws.hamiltonian.checks import require_count
from learning_laws.hamiltonian.model.dynamics import Sample
from learning_laws.hamiltonian.model.loss import Score
from learning_laws.hamiltonian.model.packing import pack, unpack
from learning_laws.hamiltonian.model.parts import Memory, Parts
from learning_laws.hamiltonian.model.transition import Transition, Window


@dataclass(frozen=True)
class RecedingHorizon:
    """Solve ṗ = −ℓ_y − f_yᵀp backward over the last `steps` steps, from p = 0 at the present.

    The window is replayed at the current weights, and only the losses since the last sweep drive
    p, so each counts once. The weights get ∫ H_w dt over the window. The costate is that of the
    steps as the learner's method takes them, so it is as stable as the state, and the whole is
    truncated backpropagation through time (Williams and Peng, 1990).

    A sweep costs `steps` calls of the model. With `every`, losses wait up to that many steps to
    share one, and the weights rest meanwhile.

    The samples are copied. They may be tensors, arrays, numbers, text or None, in tuples, lists,
    dicts and dataclasses. Whatever the model remembers must be in its state, since a replay does
    not rewind its buffers.

    >>> model, costate = ll.from_cell(nn.RNNCell(1, 1)), ll.RecedingHorizon(4)
    >>> learner = ll.HamiltonianLearner(model, nn.MSELoss(), torch.zeros(1), costate=costate)
    >>> learner.step(torch.ones(1), torch.ones(1), dt=0.1).prediction.shape
    torch.Size([1])
    """

    steps: int = 8
    every: int = 1

    needs_graph: ClassVar[bool] = False

    def __post_init__(self) -> None:
        require_count(self, "steps", "every")
        if self.every > self.steps:
            raise ValueError(f"every = {self.every} must not be more than steps = {self.steps}.")

    def init(self, state: Parts) -> Memory:
        """A ring of slots, with a row for each: its step's dt, and whether its loss is waiting.

        The last row counts the steps so far. Each slot's state and sample go beneath.
        """
        return _table([[0.0, 0.0]] * (self.steps + 1))

    def observe(self, memory: Memory, transition: Transition) -> Memory:
        memory, rows = self._record(memory, transition, waiting=False)
        return memory | _table(rows)

    def update(self, memory: Memory, transition: Transition) -> tuple[Window, Memory]:
        memory, rows = self._record(memory, transition, waiting=transition.loss is not None)
        count = int(rows[-1][0])
        slots = [k % self.steps for k in range(max(0, count - self.steps), count)]
        if not any(rows[slot][1] for slot in slots[: max(0, len(slots) - self.every + 1)]):
            return Window(), memory | _table(rows)
        steps = [_Step(f"window/{slot}/", *rows[slot]) for slot in slots]
        duration = sum(step.dt for step in steps if step.waiting)
        shares = [step.dt / duration for step in steps if step.waiting]
        scores = partial(_replay, memory, steps, transition)
        window = Window(lambda: _mean(scores(), shares), duration, scores)
        return window, memory | _table([[first, 0.0] for first, _ in rows])

    def _record(
        self, memory: Memory, transition: Transition, waiting: bool
    ) -> tuple[Memory, list[list[float]]]:
        """Put this step in the oldest slot."""
        rows = memory["window"].tolist()
        count = int(rows[-1][0])
        slot = f"window/{count % self.steps}/"
        rows[count % self.steps], rows[-1] = [transition.dt, waiting], [count + 1, 0.0]
        kept = {name: x for name, x in memory.items() if not name.startswith(slot)}
        kept |= {f"{slot}y/{k}": part for k, part in enumerate(transition.start)}
        kept |= pack(transition.z, f"{slot}z")
        return kept | pack(transition.target if waiting else None, f"{slot}target"), rows


class _Step(NamedTuple):
    slot: str
    dt: float
    waiting: float


def _table(rows: list[list[float]]) -> Memory:
    return {"window": torch.from_numpy(np.array(rows, dtype=float))}


def _replay(memory: Memory, steps: list[_Step], transition: Transition) -> list[Score]:
    """The scores of the losses that wait, at the weights in the model."""
    names = (f"{steps[0].slot}y/{k}" for k in range(len(transition.end)))
    y = tuple(memory[name].detach() for name in names if name in memory)
    samples = [
        Sample(unpack(memory, f"{slot}z"), unpack(memory, f"{slot}target") if waiting else None, dt)
        for slot, dt, waiting in steps
    ]
    return transition.dynamics.replay(y, samples, [bool(step.waiting) for step in steps])


def _mean(scores: list[Score], shares: list[float]) -> Tensor:
    losses = [score.loss for score in scores if score.loss is not None]
    if len(losses) == 1:
        return losses[0]
    return torch.stack([share * loss for share, loss in zip(shares, losses, strict=True)]).sum()
