"""The costate of a linear-quadratic problem, from Riccati's equation and a forecast."""

from dataclasses import dataclass, fields
from typing import ClassVar

import numpy as np
import torch
from scipy.linalg import solve_discrete_are
from torch import Tensor

import optcontrol as oc
from learning_laws.hamiltonian.checks import require_count, require_positive
from learning_laws.hamiltonian.controls.weights import InnerMinimization, WeightControl
from learning_laws.hamiltonian.model.parts import (
    Memory,
    Parts,
    as_leaves,
    flatten,
    gradient,
    unflatten,
)
from learning_laws.hamiltonian.model.stepping import apply
from learning_laws.hamiltonian.model.transition import Transition
from learning_laws.hamiltonian.policies.forecast import Forecast

_MOST_STATES, _MOST_WEIGHTS = 32, 256
_ROUNDING = 1e-12


@dataclass(frozen=True)
class Riccati:
    """The costate p = 2Py + q of a model that is linear, and a loss that is quadratic, in y and w.

    Autograd reads ẏ = Ay + Bw + d(t) and the loss's Hessian from the first sample, and
    `optcontrol.lqr` gives P and the gain K. Whatever comes from the stream, targets and inputs
    alike, then enters as one signal s:

        −q̇ = (A − BK)ᵀq + s,    s = H_y − KᵀH_w + 2Pf  at  p = 2Py.

    For ẏ = w and ℓ = (y − z)² + w² this is p = 2 (y − z̄), with z̄ the discounted future target. q
    is forecast from `filters` averages of s. Old evidence fades at `forgetting` times the closed
    loop's slowest rate.

    The weights are held for a whole step, so y is taken where the learner's next step will leave
    it. That keeps long steps, stiff models and growing modes stable; where it would not, the
    feedback is that of the discrete regulator for such steps. The weights must minimise H exactly,
    as they do by default, so the loss must put a cost on each. It takes up to 32 states and 256
    weights.

    >>> class Cart(nn.Module):
    ...     def __init__(self):
    ...         super().__init__()
    ...         self.speed = nn.Parameter(torch.zeros(1))
    ...
    ...     def forward(self, y, z):
    ...         return self.speed
    >>> effort = lambda y, target, rate: (y - target) ** 2 + rate**2
    >>> learner = ll.HamiltonianLearner(Cart(), effort, torch.zeros(1), costate=ll.Riccati())
    >>> for _ in range(20):
    ...     output = learner.step(None, 1.0, dt=0.5)
    >>> round(output.prediction.item(), 1)
    1.0
    """

    filters: int = 8
    forgetting: float = 1e-3

    full_precision: ClassVar[bool] = True
    default_weights: ClassVar[WeightControl] = InnerMinimization(method="newton", max_steps=1)

    def __post_init__(self) -> None:
        require_count(self, "filters", least=0)
        require_positive(self, "forgetting", or_zero=True)

    def init(self, state: Parts) -> Memory:
        """The number of losses so far and the time since the last. The matrices go beneath it."""
        return {"tracker": torch.zeros(2, dtype=torch.float64, device="cpu")}

    def observe(self, memory: Memory, transition: Transition) -> Memory:
        tracker = memory["tracker"]
        return memory | {"tracker": tracker + tracker.new_tensor([0, transition.dt])}

    def update(self, memory: Memory, transition: Transition) -> tuple[Parts, Memory]:
        if transition.loss is None:
            return transition.loss_gradient, self.observe(memory, transition)
        y, (count, idle) = _host(flatten(transition.end)), memory["tracker"].tolist()
        if not (np.isfinite(y).all() and transition.loss.isfinite()):
            return transition.loss_gradient, memory  # the learner discards this step
        kept = {name.removeprefix("tracker/"): _host(x) for name, x in memory.items()}
        resting = transition.again(transition.z, as_leaves(transition.end))
        found = {} if count else _regulator(resting)
        kept |= found
        if int(count).bit_count() == 1:  # at ever longer intervals, since it is costly
            _require_unchanged(resting, kept)
        if kept.get("dt") != (dt := transition.dt):
            response = _response(transition, kept["jacobian"][:, : len(y)])
            found |= {"dt": np.array(dt), "lead": np.ascontiguousarray(_lead(kept, response, dt))}
            kept |= found

        P, K, closed = kept["P"], kept["K"], kept["closed"]
        terms = resting.reaction(_like(2 * P @ y, resting.end))
        slopes = _host(flatten(gradient(resting.loss, _variables(resting), terms)))
        signal = slopes[: len(y)] - K.T @ slopes[len(y) :] + 2 * P @ _host(flatten(resting.rate))
        if count:
            forecast = Forecast(*(kept[field.name] for field in fields(Forecast)))
            forecast = forecast.seen(signal, idle + dt, self.forgetting)
        else:
            forecast = Forecast.start(closed.T, self.filters, signal)
        q = forecast.value()

        # The rate under the weights that minimise H at p = 2Py + q, all else being as it is now.
        push = slopes[len(y) :] + kept["B"].T @ q
        rate = _host(flatten(resting.rate)) - kept["B"] @ np.linalg.solve(2 * kept["R"], push)
        costate = _like(2 * P @ y + q + 2 * kept["lead"] @ rate, transition.end)

        entries = {f"tracker/{k}": torch.from_numpy(x) for k, x in (found | vars(forecast)).items()}
        return costate, memory | entries | {"tracker": memory["tracker"].new_tensor([count + 1, 0])}


def _response(transition: Transition, A: np.ndarray) -> np.ndarray:
    """The Γ with which the learner's step of ẏ = Ay + b is y ← y + Γẏ."""
    units, blocks = np.eye(len(A)), transition.linear
    columns = (flatten(map(apply, blocks, _like(unit, transition.end))) for unit in units)
    linear = np.stack([_host(column) for column in columns], axis=1)
    system = oc.Semilinear(linear, lambda t, y: y @ (A - linear).T + units)
    method = transition.dynamics.method
    return oc.step(system, 0.0, 0 * units, transition.dt, method=method, check=False).T


def _lead(kept: dict[str, np.ndarray], response: np.ndarray, dt: float) -> np.ndarray:
    """The M for which adding 2Mẏ to the costate makes a step of the closed loop contract."""
    P, B, R, closed = kept["P"], kept["B"], kept["R"], kept["closed"]
    identity, reach = np.eye(len(P)), response @ B @ np.linalg.solve(R, B.T)
    try:
        change = np.linalg.solve(identity + reach @ P, response)
        if abs(np.linalg.eigvals(identity + change @ closed)).max() <= 1 + _ROUNDING:
            return P @ change
        # The distance e from rest is closed⁻¹ ẏ. Spend the least Σ eᵀPe + dt δwᵀRδw on it.
        free = identity + response @ closed
        value = response.T @ solve_discrete_are(free, response @ B, P, dt * R) / dt
        return value @ np.linalg.solve(identity + reach @ value, free) @ np.linalg.inv(closed)
    except np.linalg.LinAlgError as error:
        raise ValueError(
            f"No weights can hold this model in steps of dt = {dt:g}. Use a smaller dt, or declare "
            "its matrix as `linear` and use method='exponential_euler'."
        ) from error


def _variables(transition: Transition) -> Parts:
    return transition.start + transition.dynamics.parameters


@torch.enable_grad()
def _derivatives(resting: Transition) -> dict[str, np.ndarray]:
    """The Jacobian of f and the Hessian of ℓ, by y and then w."""
    variables = _variables(resting)

    def jacobian(values: Parts) -> np.ndarray:
        return np.array([_host(flatten(gradient(x, variables))) for x in flatten(values)])

    slopes = gradient(resting.loss, variables, create_graph=True)
    return {"jacobian": jacobian(resting.rate), "hessian": jacobian(slopes)}


def _regulator(resting: Transition) -> dict[str, np.ndarray]:
    n, m = (len(flatten(parts)) for parts in (resting.start, resting.dynamics.parameters))
    if n > _MOST_STATES or m > _MOST_WEIGHTS:
        raise ValueError(
            f"Riccati takes up to {_MOST_STATES} states and {_MOST_WEIGHTS} weights, not {n} and "
            f"{m}. Use RecedingHorizon()."
        )
    if hasattr(resting.dynamics.model, "transport"):
        raise ValueError("Riccati's equation has no place for a model's `transport`.")
    found = _derivatives(resting)
    A, B = np.hsplit(found["jacobian"], [n])
    cost = (found["hessian"] + found["hessian"].T) / 4
    Q, N, R = cost[:n, :n], cost[:n, n:], cost[n:, n:]
    if not np.linalg.eigvalsh(R)[0] > 0:
        raise ValueError(
            "Riccati needs a loss with a quadratic cost on every weight, such as the square of "
            "`rate` or of the weights themselves."
        )
    regulator = oc.lqr(A, B, Q, R, N=N)
    K = regulator.gain()
    matrices = found | {"P": regulator.riccati(), "K": K, "closed": A - B @ K, "B": B, "R": R}
    return {name: np.ascontiguousarray(x) for name, x in matrices.items()}


def _require_unchanged(resting: Transition, kept: dict[str, np.ndarray]) -> None:
    tolerance = torch.finfo(resting.start[0].dtype).eps ** 0.5
    for name, now in _derivatives(resting).items():
        if abs(now - kept[name]).max() > tolerance * abs(kept[name]).max():
            what = "model is not linear" if name == "jacobian" else "loss is not quadratic"
            raise ValueError(
                f"Riccati does not apply: the {what} in the state and the weights, with constant "
                "coefficients. Use RecedingHorizon()."
            )


def _host(x: Tensor) -> np.ndarray:
    return x.detach().cpu().double().numpy()


def _like(vector: np.ndarray, state: Parts) -> Parts:
    return tuple(map(Tensor.to, unflatten(torch.from_numpy(vector), state), state))
