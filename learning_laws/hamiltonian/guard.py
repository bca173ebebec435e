"""Keeping non-finite values out of a learner without waiting for the device."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

import optcontrol as oc

_REMEDIES = {
    "state": "Check the input, and declare any stiff part of the model as `linear`.",
    "loss": "Check the target, and the loss at this prediction.",
    "costate": "Check that the loss has a finite slope and that the model's state is stable.",
    "weights": "Check that the model has finite gradients, or raise the mass.",
}


class DivergenceError(oc.SolverError):
    """A step was not finite. It was discarded, so the learner holds its last good values."""


class Guard:
    """Counts steps, and remembers on the device the first one to fail."""

    def __init__(self, device: torch.device) -> None:
        self.steps = torch.zeros((), dtype=torch.int64, device=device)
        self._fault = torch.zeros(2, dtype=torch.int64, device=device)  # 1 + quantity, step

    def admit(self, quantities: Mapping[str, Iterable[Tensor]]) -> Tensor:
        """Whether this step's state, loss, costate and weights are all finite."""
        cause = torch.zeros_like(self.steps)
        for code, name in reversed(list(enumerate(_REMEDIES, start=1))):
            for values in quantities.get(name, ()):
                cause = torch.where(values.isfinite().all(), cause, code)
        fault = torch.stack([cause, self.steps])
        self._fault.copy_(torch.where(self._fault[0] > 0, self._fault, fault))
        self.steps += 1
        return cause == 0

    def check(self) -> None:
        """Raise for the first failure since the last check. This waits for the device."""
        code, step = self._fault.tolist()
        if code:
            self._fault.zero_()
            name = list(_REMEDIES)[code - 1]
            raise DivergenceError(
                f"Step {step} was discarded: its {name} would not be finite. {_REMEDIES[name]}"
            )
