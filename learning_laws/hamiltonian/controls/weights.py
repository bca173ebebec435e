"""How the weights answer the Hamiltonian H = ℓ + p·f."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from learning_laws.hamiltonian.checks import require_count, require_positive
from learning_laws.hamiltonian.model.parts import Memory, copied
from learning_laws.hamiltonian.model.stepping import gain
from optcontrol.arguments import unknown

_INNER_METHODS = ("adam", "gradient", "newton")
_MOST_NEWTON_WEIGHTS = 1000


class WeightControl(Protocol):
    """A rule for the weights, which it sees as one vector. It changes none of its arguments.

    When the trainable parameters change, it begins afresh from `init`. To keep what it knows, it
    may have `carry(memory, fresh, sources)`, which returns the memory for the new weights. `fresh`
    is what `init` gave for them, and `sources` has the old place of each, or −1.

    >>> class Descent:
    ...     def init(self, weights):
    ...         return {}
    ...
    ...     def update(self, memory, weights, gradient, dt):
    ...         return weights - 0.1 * dt * gradient(weights), memory
    >>> model, weights = ll.from_cell(nn.RNNCell(1, 1)), Descent()
    >>> learner = ll.HamiltonianLearner(model, nn.MSELoss(), torch.zeros(1), weights=weights)
    >>> learner.step(torch.ones(1), torch.ones(1), dt=0.1).prediction.shape
    torch.Size([1])
    """

    def init(self, weights: Tensor) -> Memory:
        """The memory before any learning."""

    def update(
        self, memory: Memory, weights: Tensor, gradient: Callable[[Tensor], Tensor], dt: float
    ) -> tuple[Tensor, Memory]:
        """The new weights and memory. `gradient(w)` is ∂H/∂w at this step's state and costate."""


@dataclass(frozen=True)
class WeightVelocity:
    """The weights are states too, and the control is their velocity, at a cost of m‖ẇ‖²/2.

    This is the closing proposal of "Continual Learning through Hamilton Equations". H is then
    least at an explicit velocity, so one backward pass a step is enough. With the weights' costate
    flipped to run forward, and damped at the rate θ = `friction`,

        ẇ = −p_w / m,    ṗ_w = θ (H_w − p_w).

    A fixed mass makes this SGD with momentum exp(−θ dt) and rate dt/m on the averaged gradient.
    An `adaptive` mass is `mass` times the root mean square of H_w, remembered at the rate
    `forgetting`, plus `epsilon`. That is Adam (Kingma and Ba, 2015), for steps of any length.

    One gradient acts for the whole of dt, so a long gap in a stream throws the weights far.
    `max_rate` bounds dt/m, which with an adaptive mass is about the most that a weight moves.
    `weight_decay` adds that much of ‖w‖²/2 to H, as it does in torch's SGD and Adam.

    >>> model, weights = ll.from_cell(nn.RNNCell(1, 1)), ll.WeightVelocity(mass=1)
    >>> learner = ll.HamiltonianLearner(model, nn.MSELoss(), torch.zeros(1), weights=weights)
    >>> learner.step(torch.ones(1), torch.ones(1), dt=0.1).prediction.shape
    torch.Size([1])
    """

    mass: float = 100.0
    friction: float = 0.1
    adaptive: bool = False
    forgetting: float = 1e-3
    epsilon: float = 1e-8
    max_rate: float = math.inf
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        require_positive(self, "mass", "friction", "forgetting", "epsilon")
        require_positive(self, "weight_decay", or_zero=True)
        if not self.max_rate > 0:
            raise ValueError(f"max_rate must be positive, not {self.max_rate}.")

    def init(self, weights: Tensor) -> Memory:
        memory = {"costate": torch.zeros_like(weights)}
        if self.adaptive:
            memory |= {"power": torch.zeros_like(weights), "age": weights.new_zeros(())}
        return memory

    def update(
        self, memory: Memory, weights: Tensor, gradient: Callable[[Tensor], Tensor], dt: float
    ) -> tuple[Tensor, Memory]:
        return self.answer(memory, weights, _decaying(gradient, self.weight_decay)(weights), dt)

    def answer(
        self, memory: Memory, weights: Tensor, force: Tensor, dt: float
    ) -> tuple[Tensor, Memory]:
        """`update`, given H_w."""
        weights, memory = weights.clone(), copied(memory)
        self.move(memory, [weights], [force], dt)
        return weights, memory

    def move(self, memory: Memory, weights: list[Tensor], forces: list[Tensor], dt: float) -> None:
        """`answer` in place, for weights that lie in several tensors."""
        rate, sizes = self.rate(dt), [part.numel() for part in weights]
        costates = memory["costate"].split_with_sizes(sizes)
        friction = _share(self.friction, dt)
        if not self.adaptive:
            for part, force, costate in zip(weights, forces, costates, strict=True):
                part.sub_(costate.view_as(part).lerp_(force, friction), alpha=rate)
            return
        # Both averages start from zero, and are divided by how far they have filled.
        age, share = memory["age"].add_(dt), _share(self.forgetting, dt)
        filled = (-self.friction * age).expm1_().neg_()
        slope = filled * (-self.forgetting * age).expm1_().neg_().rsqrt_()
        least, powers = filled * self.epsilon, memory["power"].split_with_sizes(sizes)
        for part, force, costate, power in zip(weights, forces, costates, powers, strict=True):
            power = power.view_as(part).mul_(1 - share).addcmul_(force, force, value=share)
            inertia = power.sqrt().mul_(slope).add_(least)
            part.addcdiv_(costate.view_as(part).lerp_(force, friction), inertia, value=-rate)

    def rate(self, dt: float) -> float:
        return min(dt / self.mass, self.max_rate)


DEFAULT_WEIGHTS = WeightVelocity(adaptive=True, max_rate=0.03)


@dataclass(frozen=True)
class InnerMinimization:
    """The weights are the control, and descend H at each step, with the state and costate held.

    This is steps 3 and 4 of Algorithm 1 in "Continual Learning through Hamilton Equations", whose
    footnote 5 has these defaults but for `rate=1e-5`. The descent stops after `max_steps`, or after
    `min_steps` once the mean square of H_w is within `tolerance`; if those counts are equal, it
    never waits for the device. After `slow_after` steps the rate falls to a tenth.

    `method` is "adam", begun afresh at each sample, plain "gradient" descent, or "newton". Newton's
    method needs no rate, takes one gradient for each weight, and needs H to be convex in them.
    `weight_decay` adds that much of ‖w‖²/2 to H.

    >>> model, weights = ll.from_cell(nn.RNNCell(1, 1)), ll.InnerMinimization(0.01)
    >>> learner = ll.HamiltonianLearner(model, nn.MSELoss(), torch.zeros(1), weights=weights)
    >>> learner.step(torch.ones(1), torch.ones(1), dt=0.1).prediction.shape
    torch.Size([1])
    """

    rate: float = 1e-3
    method: str = "adam"
    min_steps: int = 5
    max_steps: int = 60
    tolerance: float = 3e-5
    slow_after: int = 30
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        require_positive(self, "rate")
        require_positive(self, "tolerance", "weight_decay", or_zero=True)
        require_count(self, "min_steps", "max_steps", "slow_after")
        if self.method not in _INNER_METHODS:
            raise ValueError(unknown("method", self.method, _INNER_METHODS))

    @property
    def full_precision(self) -> bool:
        """Differences of gradients would be lost in the rounding of `torch.autocast`."""
        return self.method == "newton"

    def init(self, weights: Tensor) -> Memory:
        """The number of steps that the last sample took."""
        if self.method == "newton" and len(weights) > _MOST_NEWTON_WEIGHTS:
            raise ValueError(
                f"Newton's method takes up to {_MOST_NEWTON_WEIGHTS} weights, not {len(weights)}."
            )
        return {"steps": weights.new_zeros((), dtype=torch.int64)}

    def update(
        self, memory: Memory, weights: Tensor, gradient: Callable[[Tensor], Tensor], dt: float
    ) -> tuple[Tensor, Memory]:
        gradient = _decaying(gradient, self.weight_decay)
        moments = _adam(self.rate).init(weights) if self.method == "adam" else {}
        for count in range(1, self.max_steps + 1):
            force = gradient(weights)
            rate = self.rate if count <= self.slow_after else self.rate / 10
            if self.method == "adam":
                weights, moments = _adam(rate).answer(moments, weights, force, 1.0)
            elif self.method == "gradient":
                weights = torch.sub(weights, force, alpha=rate)
            else:
                weights = weights - _newton_step(weights, force, gradient)
            # A gradient that is not finite stops the descent too.
            if self.min_steps <= count < self.max_steps and not (
                force.square().mean() > self.tolerance
            ):
                break
        return weights, {"steps": torch.full_like(memory["steps"], count)}


def _adam(rate: float) -> WeightVelocity:
    return WeightVelocity(1 / rate, -math.log(0.9), adaptive=True, forgetting=-math.log(0.999))


def _newton_step(weights: Tensor, force: Tensor, gradient: Callable[[Tensor], Tensor]) -> Tensor:
    """H_ww⁻¹ H_w, with H_ww from differences, or NaN if that is not positive definite."""
    sizes = torch.finfo(weights.dtype).eps ** 0.25 * (1 + weights.abs())
    rows = torch.stack([gradient(weights + shift) - force for shift in sizes.diag()])
    factor, failure = torch.linalg.cholesky_ex(rows / sizes[:, None])
    return torch.where(failure == 0, torch.cholesky_solve(force[:, None], factor)[:, 0], math.nan)


def _decaying(gradient: Callable[[Tensor], Tensor], decay: float) -> Callable[[Tensor], Tensor]:
    return (lambda w: torch.add(gradient(w), w, alpha=decay)) if decay else gradient


def _share(rate: float, dt: float) -> float:
    """How far toward its goal the exact step of ẋ = rate (goal − x) goes."""
    return rate * gain("exponential_euler", -rate, dt)
