"""A torch model read as the state equation ẏ = f(y, w, z), and stepped by optcontrol."""

from typing import Any

import torch
from torch import Tensor, nn

import optcontrol as oc

State = Tensor | tuple[Tensor, ...]
Parts = tuple[Tensor, ...]
"""A state as a tuple, whatever form the model gives it."""

_GROWTH_TOLERANCE = 1e-6


def as_parts(state: State) -> Parts:
    parts = tuple(state) if isinstance(state, tuple | list) else (state,)
    if not parts or not all(isinstance(p, Tensor) and p.is_floating_point() for p in parts):
        raise TypeError("A state, like its rate, is a floating-point tensor or a tuple of them.")
    return parts


class Dynamics:
    """The model's `forward`, `linear`, `transport` and `readout`, on states given as parts."""

    def __init__(self, model: nn.Module, method: str | oc.Stepper, state: State) -> None:
        self.model = model
        self.stepper = oc.get_stepper(method)
        self._is_tuple = not isinstance(state, Tensor)
        self._stable_dt: float | None = None

    def as_state(self, parts: Parts) -> State:
        return parts if self._is_tuple else parts[0]

    def rate(self, y: Parts, z: Any) -> Parts:
        return _shaped_like(y, self.model(self.as_state(y), z), "The model's rate")

    def transport(self, y: Parts, z: Any) -> Parts:
        transport = getattr(self.model, "transport", None)
        if transport is None:
            return y
        return _shaped_like(y, transport(self.as_state(y), z), "The transported state")

    def readout(self, y: Parts) -> Any:
        readout = getattr(self.model, "readout", None)
        return self.as_state(y) if readout is None else readout(self.as_state(y))

    def linear(self, y: Parts, *, transposed: bool = False) -> tuple[Any, ...] | None:
        """L for each part of y, or None if the model declares none."""
        declared = getattr(self.model, "linear", None)
        if declared is None or isinstance(declared, nn.Module):  # a layer that has this name
            return None
        blocks = declared if isinstance(declared, tuple) else (declared,) * len(y)
        if len(blocks) != len(y):
            raise ValueError(f"The state has {len(y)} parts, but model.linear has {len(blocks)}.")

        def prepared(block: Any, part: Tensor) -> Any:
            if isinstance(block, int | float):
                return block
            given = block.values if isinstance(block, oc.Diagonal) else block
            values = torch.as_tensor(given, dtype=part.dtype, device=part.device).detach()
            if isinstance(block, oc.Diagonal) or values.ndim == 0:
                return oc.Diagonal(values)
            if values.shape != part.shape[-1:] * 2:
                raise ValueError(
                    f"model.linear has shape {tuple(values.shape)} for a state of shape "
                    f"{tuple(part.shape)}. Give a number, a square matrix, or optcontrol.Diagonal."
                )
            return values.T if transposed else values

        return tuple(map(prepared, blocks, y))

    @torch.no_grad()
    def advance(self, y: Parts, z: Any, dt: float, rate: Parts) -> Parts:
        """The state after dt. `rate` is f(y, z), so a one-stage method calls the model no more."""
        linear = self.linear(y)
        if linear is not None:
            self._require_stable(linear, dt)
        unused = [] if self.stepper.traits.implicit else [rate]

        def remainder(t: Any, stage: Parts) -> Parts:
            whole = unused.pop() if unused else self.rate(stage, z)
            if linear is None:
                return whole
            return tuple(map(torch.sub, whole, map(_apply, linear, stage)))

        system = oc.Semilinear(linear or 0.0, remainder)
        return oc.step(system, 0.0, y, dt, method=self.stepper, check=False)

    def _require_stable(self, linear: tuple[Any, ...], dt: float) -> None:
        """Refuse a step that amplifies a mode which the linear part itself does not."""
        if self.stepper.traits.a_stable or dt == self._stable_dt:
            return
        rates = torch.cat([_spectrum(block) for block in linear])
        rates = rates[rates.real <= _GROWTH_TOLERANCE * rates.abs()]
        if len(rates):
            modes = oc.Semilinear(oc.Diagonal(rates), lambda t, y: torch.zeros_like(y))
            ones = torch.ones_like(rates)
            stepped = oc.step(modes, 0.0, ones, dt, method=self.stepper, check=False)
            growth = float(stepped.abs().max())
            if not growth <= 1 + _GROWTH_TOLERANCE:
                raise ValueError(
                    f"This method is unstable for the model's linear part at dt = {dt:g}: each "
                    f"step would multiply the state by {growth:.4g}. Use method='imex_euler' or "
                    "'exponential_euler', or a smaller dt."
                )
        self._stable_dt = dt


def _apply(block: Any, y: Tensor) -> Tensor:
    if isinstance(block, Tensor):
        return y @ block.T
    return y * (block.values if isinstance(block, oc.Diagonal) else block)


def _spectrum(block: Any) -> Tensor:
    values = block.values if isinstance(block, oc.Diagonal) else block
    values = torch.as_tensor(values, dtype=torch.complex128, device="cpu")
    return torch.linalg.eigvals(values) if isinstance(block, Tensor) else values.flatten()


def _shaped_like(y: Parts, result: State, what: str) -> Parts:
    parts = as_parts(result)
    expected, found = ([tuple(part.shape) for part in state] for state in (y, parts))
    if found != expected:
        raise ValueError(f"{what} has shapes {found}, but the state has {expected}.")
    return parts
