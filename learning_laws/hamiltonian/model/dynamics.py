"""A torch model and a loss, read as the state equation ẏ = f(y, w, z) and the running cost ℓ."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import optcontrol as oc
from learning_laws.hamiltonian.model.loss import RunningLoss, Score
from learning_laws.hamiltonian.model.parts import Parts, State, as_leaves, as_parts, shaped_like
from learning_laws.hamiltonian.model.stepping import Block, Linear, advance, apply

_GROWTH_TOLERANCE = 1e-6


class Sample(NamedTuple):
    z: object
    target: object
    dt: float


class Dynamics:
    """The model's `forward`, `linear`, `transport` and `readout`, on states given as parts."""

    fixed_shapes = True
    """Whether the state keeps its shapes from sample to sample."""
    parameters: Parts = ()
    """The weights w, which the learner keeps up to date."""
    autocast: Callable[[], AbstractContextManager] = nullcontext
    """The precision in which the model and the loss are called."""

    def __init__(
        self, model: nn.Module, loss: Callable[..., Tensor], method: str | oc.Stepper, state: State
    ) -> None:
        self.model, self.loss, self.method = model, RunningLoss(loss), method
        self._traits = oc.get_stepper(method).traits
        # A layer may happen to have this name.
        self.declares_linear = not isinstance(getattr(model, "linear", None), nn.Module | None)
        self.scores_start = self.loss.sees_rate
        """Whether the loss depends on the state at the start of a step, and not only at its end."""
        self._transports = hasattr(model, "transport")
        self._is_tuple = not isinstance(state, Tensor)
        self._stable_dt: float | None = None
        self._fastest_growth: float | None = None

    def as_state(self, parts: Parts) -> State:
        return parts if self._is_tuple else parts[0]

    def as_parts(self, state: State) -> Parts:
        return as_parts(state)

    def has_state(self, z: object) -> bool:
        return True

    def rate(self, y: Parts, z: object) -> Parts:
        with self.autocast():
            return shaped_like(y, self.model(self.as_state(y), z), "The model's rate")

    def transport(self, y: Parts, z: object) -> Parts:
        if not self._transports:
            return y
        transport: Any = self.model.transport
        with self.autocast():
            return shaped_like(y, transport(self.as_state(y), z), "The transported state")

    def linear(self, y: Parts) -> Linear:
        """L for each part of y, which is zero if the model declares none."""
        declared: Any = self.model.linear if self.declares_linear else 0.0
        blocks = declared if isinstance(declared, tuple) else (declared,) * len(y)
        if len(blocks) != len(y):
            raise ValueError(f"The state has {len(y)} parts, but model.linear has {len(blocks)}.")
        return tuple(map(_prepared, blocks, y))

    def advance(self, y: Parts, z: object, dt: float, rate: Parts | None = None) -> Parts:
        """The state after dt. Given `rate`, f(y, z), a one-stage method calls the model no more."""
        return advance(lambda x: self.rate(x, z), self.linear(y), y, dt, self.method, rate)

    def take(self, start: Parts, sample: Sample, graph: bool) -> tuple[Parts, Parts, Score]:
        """A step's end, its rate and its score. No graph leads through the integrator."""
        z, target, dt = sample
        with torch.set_grad_enabled(graph):
            rate = self.rate(start, z)
        end = as_leaves(self.advance(start, z, dt, rate))
        with torch.set_grad_enabled(graph):
            return end, rate, self.score(start, end, rate, z, target)

    def replay(self, y: Parts, samples: Sequence[Sample], scored: Sequence[bool]) -> list[Score]:
        """The chosen scores of several steps, in one graph. y has been transported to the first."""
        scores = []
        for index, (z, target, dt) in enumerate(samples):
            start = self.transport(y, z) if index else y
            rate = self.rate(start, z)
            y = self.advance(start, z, dt, rate)
            if scored[index]:
                scores.append(self.score(start, y, rate, z, target))
        return scores

    def predict(self, y: Parts, z: object, dt: float) -> object:
        return self._readout(self.advance(self.transport(y, z), z, dt))

    def _readout(self, y: Parts) -> object:
        state, readout = self.as_state(y), getattr(self.model, "readout", None)
        with self.autocast():
            return state if readout is None else readout(state)

    def score(self, start: Parts, end: Parts, rate: Parts, z: object, target: object) -> Score:
        """The prediction and the loss of a step. `rate` is f at its start."""
        prediction = self._readout(end)
        if not self.loss.sees_rate:
            return self._scored(prediction, None, z, target)
        if self.declares_linear:
            settled = map(apply, self.linear(end), map(torch.sub, end, start))
            rate = tuple(map(torch.add, rate, settled))
        return self._scored(prediction, self.as_state(rate), z, target)

    def _scored(self, prediction: object, rate: object, z: object, target: object) -> Score:
        loss_at = partial(self._loss_at, z, target)
        return Score(prediction, rate, loss_at(prediction, rate), loss_at)

    def _loss_at(
        self, z: object, target: object, prediction: object, rate: object
    ) -> Tensor | None:
        with self.autocast():
            return self.loss(prediction, target, z, rate)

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


def _prepared(block: Block, part: Tensor) -> Block:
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


def _spectrum(block: Block) -> Tensor:
    values = block.values if isinstance(block, oc.Diagonal) else block
    values = values.cpu() if isinstance(values, Tensor) else values  # its device may lack doubles
    values = torch.as_tensor(values, dtype=torch.complex128, device="cpu")
    return torch.linalg.eigvals(values) if isinstance(block, Tensor) else values.flatten()
