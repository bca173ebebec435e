"""The parts of Algorithm 1 that can be swapped, from their names."""

import math
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeVar, cast

import torch
from torch import Tensor, nn

import learning_laws as ll
import optcontrol as oc
from learning_laws import CostatePolicy, Transition, WeightControl
from optcontrol.arguments import unknown
from optical_flow.devices import seeded
from optical_flow.paper import networks
from optical_flow.paper.config import PIXELS, PaperConfig
from optical_flow.paper.least_squares import LeastSquaresFlow

# At the paper's cΔt the state keeps 1/51 of itself a frame, so a longer window adds nothing.
_WINDOW = 2

Memory = dict[str, Tensor]
Part = TypeVar("Part")


class Zero:
    """p = 0, so that the weights answer the loss alone. It shows what a costate adds."""

    def init(self, state: tuple[Tensor, ...]) -> Memory:
        return {}

    def update(self, memory: Memory, transition: Transition) -> tuple[tuple[Tensor, ...], Memory]:
        return tuple(map(torch.zeros_like, transition.end)), memory


@dataclass(frozen=True)
class GrowingMass:
    """An adaptive weight velocity whose mass, after a time t, is 1 + growth t times its first.

    The steps then shrink as 1/t, as in stochastic approximation, so that the weights settle on
    what suits the whole stream, and do not follow its last few frames.
    """

    velocity: WeightControl
    growth: float

    def init(self, weights: Tensor) -> Memory:
        return self.velocity.init(weights)

    def update(
        self, memory: Memory, weights: Tensor, gradient: Callable[[Tensor], Tensor], dt: float
    ) -> tuple[Tensor, Memory]:
        moved, memory = self.velocity.update(memory, weights, gradient, dt)
        return torch.lerp(weights, moved, 1 / (1 + self.growth * memory["age"])), memory


def _made_by(name: str, kind: type[Part]) -> Part:
    """The result of calling `module:factory`."""
    try:
        factory = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"Cannot find '{name}' as module:factory: {error}.") from error
    try:
        part = factory()
    except TypeError as error:
        raise ValueError(f"Cannot call '{name}' without arguments: {error}.") from error
    if not isinstance(part, kind):
        raise ValueError(f"'{name}' must make a {kind.__name__}, not a {type(part).__name__}.")
    return part


def network(name: str | None, seed: int) -> nn.Module | None:
    with seeded(seed):
        return None if name is None else _made_by(name, nn.Module)


def architecture(config: PaperConfig) -> nn.Module:
    if config.architecture == "least_squares":
        return LeastSquaresFlow(config.interval, config.init_scale)
    return networks.flow_network(config.init_scale)


def costate_policy(config: PaperConfig) -> CostatePolicy:
    policies: dict[str, Callable[[], CostatePolicy]] = {
        "forward": lambda: ll.Forward(config.average),
        "flipped": ll.Flipped,
        "quasi_steady": lambda: ll.QuasiSteady(linear_only=True),
        "receding_horizon": lambda: ll.RecedingHorizon(_WINDOW),
        "zero": Zero,
    }
    return _chosen("costate policy", config.costate, policies)


def weight_control(config: PaperConfig, pixels: int) -> WeightControl:
    """H_w is a sum over the frame's `pixels`, so the tolerance on its square follows them."""
    controls: dict[str, Callable[[], WeightControl]] = {
        "inner": lambda: ll.InnerMinimization(
            config.rate,
            min_steps=config.min_steps,
            max_steps=config.max_steps,
            tolerance=config.tolerance * (pixels / PIXELS) ** 2,
            slow_after=config.slow_after,
        ),
        "velocity": lambda: _velocity(config),
    }
    return _chosen("weight control", config.weights, controls)


def input_control(config: PaperConfig) -> WeightControl:
    if config.input_method == "adam":
        return _adam(config.input_rate, config.dt)
    return ll.InnerMinimization(config.input_rate, "gradient", min_steps=1, max_steps=1)


def integrator(config: PaperConfig) -> str | oc.Stepper:
    """The state's method, unless it would amplify the state, which decays at the rate c."""
    method: str | oc.Stepper = config.method
    if ":" in config.method:
        method = _made_by(config.method, oc.Stepper)  # type: ignore[type-abstract]
    traits = oc.get_stepper(method).traits
    if traits.splitting:
        raise ValueError(f"{config.method} needs positions and momenta, and the flow has neither.")
    limit = math.inf if traits.a_stable else oc.stability(method).max_step(-config.c)
    if config.dt > limit:
        raise ValueError(
            f"{config.method} is unstable at c·dt = {config.c * config.dt:g}: its largest stable "
            f"step is {limit:.4g} s, and a frame lasts {config.dt:g} s. Use imex_euler or "
            f"exponential_euler, or c below {limit * config.c / config.dt:.4g}."
        )
    return method


def _velocity(config: PaperConfig) -> WeightControl:
    velocity = _adam(config.rate, config.dt)
    return GrowingMass(velocity, config.mass_growth) if config.mass_growth else velocity


def _adam(rate: float, dt: float) -> WeightControl:
    """The weights' velocity with the mass and friction that make each frame a step of Adam."""
    return ll.WeightVelocity(
        dt / rate, -math.log(0.9) / dt, adaptive=True, forgetting=-math.log(0.999) / dt
    )


def _chosen(kind: str, name: str, known: Mapping[str, Callable[[], Part]]) -> Part:
    if name in known:
        return known[name]()
    if ":" not in name:
        raise ValueError(unknown(kind, name, known))
    part = _made_by(name, object)
    if not (hasattr(part, "init") and hasattr(part, "update")):
        raise ValueError(f"'{name}' made no {kind}: that has the methods init and update.")
    return cast(Part, part)
