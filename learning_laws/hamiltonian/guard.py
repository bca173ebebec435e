"""Committing a step whole or not at all, without waiting for the device."""

import math
from collections.abc import Callable, Iterable
from functools import reduce

import torch
from torch import Tensor

import optcontrol as oc
from learning_laws.hamiltonian.model.parts import Memory, copied

_REMEDIES = {
    "state": "Check the input, and declare any stiff part of the model as `linear`.",
    "loss": "Check the input and the target, and the loss at this prediction.",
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
    """A step was not finite. It was discarded, so the learner holds its last good values.

    `step` is its number, and `cause` names the quantity that was not finite.

    >>> learner = ll.HamiltonianLearner.from_module(nn.Linear(1, 1), nn.MSELoss())
    >>> try:
    ...     learner.step(torch.ones(1), torch.tensor([1e30]))
    ... except ll.DivergenceError as error:
    ...     print(error.cause)
    loss
    """

    def __init__(self, step: int, cause: str) -> None:
        super().__init__(
            f"Step {step} was discarded: its {cause} would not be finite. {_REMEDIES[cause]}"
        )
        self.step, self.cause = step, cause

    def __reduce__(self) -> tuple[type, tuple[int, str]]:
        return type(self), (self.step, self.cause)


class Proposal:
    """What a step would change, and what must be finite for that, by the name of the quantity."""

    def __init__(self, device: torch.device, wait: bool) -> None:
        self._device = device
        self.wait = wait
        """Whether the commit may wait for the device, and so can run `on_success`."""
        self.sums: dict[str, list[Tensor]] = {name: [] for name in _REMEDIES}
        """The sum of each tensor, which is finite only if all its terms are."""
        self.writes: list[tuple[Tensor, Tensor]] = []
        """Old tensors and their new values, which share no memory with any old one."""
        self.fresh_entries: list[tuple[Memory, str, Tensor]] = []
        """Entries that can take the old ones' places, since nothing else refers to them."""
        self.replacements: list[tuple[Memory, Memory]] = []
        self.on_success: list[Callable[[], object]] = []
        self.on_failure: list[Callable[[], object]] = []

    def require(self, name: str, values: Iterable[Tensor]) -> None:
        self.sums[name] += map(_sum, values)

    def is_finite(self) -> bool:
        """This waits for the device."""
        return math.isfinite(sum([x.item() for sums in self.sums.values() for x in sums]))

    def write(self, old: Iterable[Tensor], new: Iterable[Tensor]) -> None:
        self.writes += zip(old, new, strict=True)

    def remember(self, name: str, old: Memory, new: Memory, *, fresh: bool = False) -> None:
        fixed = [key for key in old if "/" not in key]
        if misfits := [key for key in fixed if key not in new or new[key].shape != old[key].shape]:
            raise ValueError(f"The memory of the {name} lost or reshaped its entry {misfits[0]!r}.")
        changed = [key for key in fixed if new[key] is not old[key]]
        self.require(name, [new[key] for key in changed])
        if len(old) != len(fixed) or len(new) != len(fixed) or self._elsewhere(old, changed):
            self.replace(old, new)
        elif fresh:
            self.fresh_entries += [(old, key, new[key]) for key in changed]
        else:  # a rule may return one old entry as another's new value
            self.writes += [(old[key], new[key].clone()) for key in changed]

    def replace(self, old: Memory, new: Memory) -> None:
        """Give a memory other entries, of any shapes. The commit must then wait."""
        copies = copied({key: x for key, x in new.items() if x is not old.get(key)})
        self.replacements.append((old, new | copies))

    def __enter__(self) -> None:
        """Whatever has been done in place is undone at the block's end, unless it is committed."""

    def __exit__(self, *_: object) -> None:
        while self.on_failure:
            self.on_failure.pop()()

    def _elsewhere(self, memory: Memory, keys: list[str]) -> bool:
        return any(memory[key].device != self._device for key in keys)


class Guard:
    """Counts steps, and remembers on the device the first one to fail."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.steps = torch.zeros((), dtype=torch.int64, device=device)
        self._zero = torch.zeros((), dtype=dtype, device=device)
        # The step, and then the sum of each quantity.
        self._fault = self._zero.new_zeros(1 + len(_REMEDIES))
        self._in_place = False  # once a step has not waited, a CUDA graph may hold the addresses

    def commit(self, proposal: Proposal) -> None:
        """Apply the proposal if it is finite: by reading that if we may wait, or by a mask."""
        self._in_place |= not proposal.wait
        if (proposal.wait or proposal.replacements or proposal.on_failure) and proposal.is_finite():
            self._apply(proposal)
        else:
            self._apply_masked(proposal)
        self.steps += 1

    def _apply(self, proposal: Proposal) -> None:
        for old, new in proposal.writes:
            old.copy_(new)
        for memory, key, new in proposal.fresh_entries:
            memory[key] = memory[key].copy_(new) if self._in_place else new
        for memory, entries in proposal.replacements:
            memory.clear()
            memory.update(entries)
        proposal.on_failure.clear()
        for action in proposal.on_success:
            action()

    def _apply_masked(self, proposal: Proposal) -> None:
        totals = (
            reduce(torch.add, sums).to(self._zero.device) if sums else self._zero
            for sums in proposal.sums.values()
        )
        record = torch.stack([self.steps, *totals]).to(self._fault.dtype)
        finite = record.sum().isfinite()
        entries = [(memory[key], new) for memory, key, new in proposal.fresh_entries]
        for old, new in proposal.writes + entries:
            torch.where(finite, new.to(old), old, out=old)
        self._fault.copy_(torch.where(self._fault.sum().isfinite(), record, self._fault))

    def check(self) -> None:
        """Raise for the first failure since the last check. This waits for the device."""
        step, *sums = self._fault.tolist()
        for name, total in zip(_REMEDIES, sums, strict=True):
            if not math.isfinite(total):
                self._fault.zero_()
                raise DivergenceError(int(step), name)


def _sum(x: Tensor) -> Tensor:
    if x.is_complex():
        return _sum(torch.view_as_real(x.resolve_conj()))
    if x.itemsize < 4:
        return x.sum(dtype=torch.float32)
    return x.sum() if x.ndim else x
