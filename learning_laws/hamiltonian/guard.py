"""Committing a step whole or not at all, without waiting for the device."""

import math
from collections.abc import Iterable
from functools import reduce

import torch
from torch import Tensor

import optcontrol as oc
from learning_laws.hamiltonian.model.transition import Memory, copied

_REMEDIES = {
    "state": "Check the input, and declare any stiff part of the model as `linear`.",
    "loss": "Check the target, and the loss at this prediction.",
    "costate": (
        "Check that the loss has a finite slope and that the model's state is stable. A forward "
        "costate grows as fast as the state decays: average it, or use another policy."
    ),
    "weights": (
        "Check that the model has finite gradients, and raise the mass or lower the rate. Newton's "
        "method needs H to be convex in the weights, and a forward costate may have grown too far. "
        "So may the state, if a stiff part of the model is not declared as `linear`."
    ),
    "input modification": "Lower its penalty, or the rate at which it learns.",
}


class DivergenceError(oc.SolverError):
    """A step was not finite. It was discarded, so the learner holds its last good values."""

    def __init__(self, step: int, cause: str) -> None:
        super().__init__(
            f"Step {step} was discarded: its {cause} would not be finite. {_REMEDIES[cause]}"
        )
        self.step, self.cause = step, cause

    def __reduce__(self) -> tuple[type, tuple[int, str]]:
        return type(self), (self.step, self.cause)


class Proposal:
    """What a step would change, and what must be finite for that, by the name of the quantity."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.required: dict[str, list[Tensor]] = {name: [] for name in _REMEDIES}
        self.writes: list[tuple[Tensor, Tensor]] = []
        self.replacements: list[tuple[Memory, Memory]] = []

    def require(self, name: str, values: Iterable[Tensor]) -> None:
        self.required[name].extend(values)

    def write(self, old: Iterable[Tensor], new: Iterable[Tensor]) -> None:
        self.writes.extend(zip(old, new, strict=True))

    def remember(self, name: str, old: Memory, new: Memory) -> None:
        fixed = [key for key in old if "/" not in key]
        if misfits := [key for key in fixed if key not in new or new[key].shape != old[key].shape]:
            raise ValueError(f"The memory of the {name} lost or reshaped its entry {misfits[0]!r}.")
        changed = [key for key in fixed if new[key] is not old[key]]
        self.require(name, (new[key] for key in changed))
        if len(old) == len(new) == len(fixed) and all(
            old[key].device == self._device for key in changed
        ):
            self.writes.extend((old[key], new[key]) for key in changed)
        else:
            fresh = copied({key: x for key, x in new.items() if x is not old.get(key)})
            self.replacements.append((old, new | fresh))


class Guard:
    """Counts steps, and remembers on the device the first one to fail."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.steps = torch.zeros((), dtype=torch.int64, device=device)
        self._zero = torch.zeros((), dtype=dtype, device=device)
        # The step, and then the sum of each quantity, which is finite only if all its terms are.
        self._fault = self._zero.new_zeros(1 + len(_REMEDIES))

    def commit(self, proposal: Proposal, wait: bool) -> None:
        """Apply the proposal if it is finite: by reading that if we may `wait`, or by a mask."""
        sums = [self._sum(values) for values in proposal.required.values()]
        record = torch.stack([self.steps, *sums]).to(self._fault.dtype)
        self.steps += 1
        if (wait or proposal.replacements) and math.isfinite(sum(record.tolist())):
            _write(proposal.writes, [new.clone() for _, new in proposal.writes])
            for memory, entries in proposal.replacements:
                memory.clear()
                memory.update(entries)
            return
        finite = record.sum().isfinite()
        _write(proposal.writes, [torch.where(finite, new, old) for old, new in proposal.writes])
        self._fault.copy_(torch.where(self._fault.sum().isfinite(), record, self._fault))

    def _sum(self, values: list[Tensor]) -> Tensor:
        sums = [x.sum(dtype=torch.float32 if x.itemsize < 4 else None) for x in values]
        return reduce(torch.add, sums).to(self._zero.device) if sums else self._zero

    def check(self) -> None:
        """Raise for the first failure since the last check. This waits for the device."""
        step, *sums = self._fault.tolist()
        for name, total in zip(_REMEDIES, sums, strict=True):
            if not math.isfinite(total):
                self._fault.zero_()
                raise DivergenceError(int(step), name)


def _write(writes: list[tuple[Tensor, Tensor]], copies: list[Tensor]) -> None:
    """A new value may be an old tensor, so all of them are copied before any is written."""
    for (old, _), value in zip(writes, copies, strict=True):
        old.copy_(value)
