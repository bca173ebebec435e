"""A torch model and a loss, read as the state equation ẏ = f(y, w, z) and the running cost ℓ."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import optcontrol as oc
from learning_laws.hamiltonian.model.loss import RunningLoss
from learning_laws.hamiltonian.model.stepping import Linear, Parts, advance, apply

State = Tensor | tuple[Tensor, ...]

_GROWTH_TOLERANCE = 1e-6


def as_parts(state: State) -> Parts:
    parts = tuple(state) if isinstance(state, tuple | list) else (state,)
    if not parts or not all(isinstance(p, Tensor) and p.is_floating_point() for p in parts):
        raise TypeError("A state, like its rate, is a floating-point tensor or a tuple of them.")
    return parts


def shaped_like(y: Parts, result: State, what: str) -> Parts:
    parts = as_parts(result)
    if [part.shape for part in parts] != [part.shape for part in y]:
        expected, found = ([tuple(part.shape) for part in state] for state in (y, parts))
        raise ValueError(f"{what} has shapes {found}, but the state has {expected}.")
    return parts


def trainable(module: nn.Module, what: str) -> Parts:
    if parameters := tuple(p for p in module.parameters() if p.requires_grad):
        return parameters
    raise ValueError(f"{what} has no trainable parameters, so nothing can be learned.")


class Dynamics:
    """The model's `forward`, `linear`, `transport` and `readout`, on states given as parts."""

    def __init__(
        self, model: nn.Module, loss: Callable[..., Tensor], method: str | oc.Stepper, state: State
    ) -> None:
        self.model, self.loss, self.method = model, RunningLoss(loss), method
        self.parameters = trainable(model, "The model")
        self._traits = oc.get_stepper(method).traits
        self._transport = getattr(model, "transport", None)
        self._readout = getattr(model, "readout", None)
        # A layer may happen to have this name.
        self.declares_linear = not isinstance(getattr(model, "linear", None), nn.Module | None)
        self._is_tuple = not isinstance(state, Tensor)
        self._stable_dt: float | None = None
        self._fastest_growth: float | None = None

    def as_state(self, parts: Parts) -> State:
        return parts if self._is_tuple else parts[0]

    def rate(self, y: Parts, z: Any) -> Parts:
        return shaped_like(y, self.model(self.as_state(y), z), "The model's rate")

    def transport(self, y: Parts, z: Any) -> Parts:
        if self._transport is None:
            return y
        return shaped_like(y, self._transport(self.as_state(y), z), "The transported state")

    def linear(self, y: Parts) -> Linear:
        """L for each part of y, which is zero if the model declares none."""
        declared = self.model.linear if self.declares_linear else 0.0
        blocks = declared if isinstance(declared, tuple) else (declared,) * len(y)
        if len(blocks) != len(y):
            raise ValueError(f"The state has {len(y)} parts, but model.linear has {len(blocks)}.")
        return tuple(map(_prepared, blocks, y))

    def advance(self, y: Parts, z: Any, dt: float, rate: Parts | None = None) -> Parts:
        """The state after dt. Given `rate`, f(y, z), a one-stage method calls the model no more."""
        return advance(lambda x: self.rate(x, z), self.linear(y), y, dt, self.method, rate)

    def score(
        self, start: Parts, end: Parts, rate: Parts, z: Any, target: Any
    ) -> tuple[Any, Tensor | None]:
        """The prediction and the loss of a step. `rate` is f at its start."""
        state = self.as_state(end)
        prediction = state if self._readout is None else self._readout(state)
        if self.loss.sees_rate and self.declares_linear:
            settled = map(apply, self.linear(end), map(torch.sub, end, start))
            rate = tuple(map(torch.add, rate, settled))
        return prediction, self.loss(prediction, target, z, self.as_state(rate))

    @torch.no_grad()
    def require_stable(self, y: Parts, dt: float) -> None:
        """Refuse a step that grows where the linear part decays, or the other way round."""
        if dt == self._stable_dt or not self.declares_linear:
            return
        if self._traits.a_stable:
            self._require_growth(y, dt)
        else:
            self._require_decay(y, dt)
        self._stable_dt = dt

    def _require_growth(self, y: Parts, dt: float) -> None:
        """An implicit step has a pole, past which it flips a growing mode. L is read only once."""
        if self._fastest_growth is None:
            blocks = () if y[0].is_meta else self.linear(y)
            self._fastest_growth = max([0.0, *(float(_spectrum(x).real.max()) for x in blocks)])
        rate = self._fastest_growth
        if rate * dt >= 1 and not 1 < self._factors(_spectrum(rate), dt).real < math.inf:
            raise ValueError(
                f"The model's linear part grows at the rate {rate:g}, which this method cannot "
                f"follow at dt = {dt:g}. Use method='exponential_euler', or a smaller dt."
            )

    def _require_decay(self, y: Parts, dt: float) -> None:
        rates = torch.cat([_spectrum(block) for block in self.linear(y)])
        rates = rates[rates.real <= _GROWTH_TOLERANCE * rates.abs()]
        if len(rates):
            growth = float(self._factors(rates, dt).abs().max())
            if not growth <= 1 + _GROWTH_TOLERANCE:
                raise ValueError(
                    f"This method is unstable for the model's linear part at dt = {dt:g}: each "
                    f"step would multiply the state by {growth:.4g}. Use method='imex_euler' or "
                    "'exponential_euler', or a smaller dt."
                )

    def _factors(self, rates: Tensor, dt: float) -> Tensor:
        """What one step multiplies each mode by."""
        modes = oc.Semilinear(oc.Diagonal(rates), lambda t, y: torch.zeros_like(y))
        return oc.step(modes, 0.0, torch.ones_like(rates), dt, method=self.method, check=False)


def _prepared(block: Any, part: Tensor) -> Any:
    if isinstance(block, int | float):
        return block
    given = block.values if isinstance(block, oc.Diagonal) else block
    values = torch.as_tensor(given, dtype=part.dtype, device=part.device)
    if isinstance(block, oc.Diagonal) or values.ndim == 0:
        return oc.Diagonal(values)
    if values.shape != part.shape[-1:] * 2:
        raise ValueError(
            f"model.linear has shape {tuple(values.shape)} for a state of shape "
            f"{tuple(part.shape)}. Give a number, a square matrix, or optcontrol.Diagonal."
        )
    return values


def _spectrum(block: Any) -> Tensor:
    values = block.values if isinstance(block, oc.Diagonal) else block
    values = values.cpu() if isinstance(values, Tensor) else values  # its device may lack doubles
    values = torch.as_tensor(values, dtype=torch.complex128, device="cpu")
    return torch.linalg.eigvals(values) if isinstance(block, Tensor) else values.flatten()
