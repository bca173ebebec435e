"""A law in one coordinate, obeyed by every weight of a torch loss."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import sympy as sp
import torch
from scipy import sparse

import optcontrol as oc
from learning_laws.minimizer.motion import Motion
from learning_laws.minimizer.scan import jump_times
from learning_laws.potential import V
from learning_laws.weight_law import WeightLaw
from optcontrol.backends.lowering import Program
from optcontrol.control.inputs import evaluate
from optcontrol.integrate.schedule import to_host
from optcontrol.systems.calculus import gradient
from optcontrol.systems.euler_lagrange import Jet
from optcontrol.systems.ode import name_of

if TYPE_CHECKING:
    from learning_laws.law import Law

_MOST_TIMES = 4096


class Loss:
    """The gradient and Hessian of `function(t, weights)`, on flat numpy vectors."""

    def __init__(self, function: Callable[..., torch.Tensor], like: Any, start: float) -> None:
        if not callable(function) or isinstance(function, sp.Basic):
            raise TypeError(f"loss must be a torch function of (t, weights), not {function!r}.")
        self._function, self._like = function, torch.as_tensor(like)
        self.size = self._like.numel()
        try:
            self.gradient(start, to_host(like).ravel())
        except (RuntimeError, TypeError) as error:
            error.add_note("The loss is called as loss(t, weights), with tensors in float64.")
            raise

    @torch.inference_mode(False)
    @torch.enable_grad()
    def gradient(self, t: float, q: np.ndarray) -> np.ndarray:
        return to_host(self._slope(t, self._like.new_tensor(q).requires_grad_()))

    @torch.inference_mode(False)
    @torch.enable_grad()
    def derivatives(self, t: float, q: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The gradient and the Hessian."""
        weights = self._like.new_tensor(q).requires_grad_()
        slope, hessian = self._slope(t, weights, create_graph=True), None
        if slope.requires_grad:
            units = torch.eye(self.size, dtype=slope.dtype, device=slope.device)
            (hessian,) = torch.autograd.grad(
                slope, weights, units, is_grads_batched=True, allow_unused=True
            )
        return to_host(slope), np.zeros((self.size,) * 2) if hessian is None else to_host(hessian)

    def jumps(self, start: float, end: float) -> np.ndarray:
        """The times at which the loss jumps, as seen from near the first weights."""
        weights = _nudged(self._like.flatten())
        return jump_times(lambda t: self._value(t, weights).item(), start, end)

    def _slope(self, t: float, weights: torch.Tensor, create_graph: bool = False) -> torch.Tensor:
        value = self._value(t, weights)
        if value.requires_grad:
            return torch.autograd.grad(
                value, weights, create_graph=create_graph, materialize_grads=True
            )[0]
        if abs(self._value(t, _nudged(weights)) - value) > 0:
            raise ValueError(
                "The loss changes with the weights but has no gradient. Compute it in "
                "torch, without detach(), item(), numpy or no_grad()."
            )
        return torch.zeros_like(weights)  # a gap in the stream

    def _value(self, t: float, weights: torch.Tensor) -> torch.Tensor:
        value = self._function(self._like.new_tensor(t), weights.reshape(self._like.shape))
        if not isinstance(value, torch.Tensor) or value.numel() != 1:
            found = f"shape {tuple(value.shape)}" if torch.is_tensor(value) else repr(value)
            raise TypeError(f"The loss must return a tensor with one number, not {found}.")
        return value.reshape(())


def _nudged(weights: torch.Tensor) -> torch.Tensor:
    """Nearby weights that share no symmetry of the loss, as zeros would."""
    direction = weights.new_tensor(np.random.default_rng(0).uniform(0.5, 1, len(weights)))
    return weights + direction * (weights.abs().max() or 1.0) / 10


class LossMotion(Motion):
    """The state is all the weights, then their velocities, and so on."""

    def __init__(self, law: Law, loss: Loss, inputs: Mapping[Any, Any], breakpoints: Any) -> None:
        lowered, named = WeightLaw.from_law(law), {name_of(x): v for x, v in inputs.items()}
        self._unknowns = lowered.unknowns()
        if missing := [x for x in self._unknowns if name_of(x) not in named]:
            raise ValueError(f"The action has no value for {missing[0]}; give one in params.")
        values = [named[name_of(x)] for x in self._unknowns]
        self._loss, self._jet = loss, Jet(law.coordinates)
        self._symbols = [self._jet.symbol(law.coordinates[0], k) for k in range(lowered.order)]
        arguments = [law.time, *self._unknowns, *lowered.variables]
        self._highest = Program([lowered.highest], arguments)
        self._slopes = Program(gradient(lowered.highest, lowered.variables), arguments)
        self.places = np.arange(lowered.order * loss.size).reshape(-1, loss.size)
        self.system = self._rate
        knots = [x.times for x in values if isinstance(x, oc.Signal)]
        knots.append(np.ravel([] if breakpoints is None else to_host(breakpoints)))
        self.options = {"jacobian": self._jacobian, "breakpoints": np.concatenate(knots)}
        # Newton's method returns to the same times in each iteration.
        self._known = lru_cache(_MOST_TIMES)(partial(_known, values))

    def _rate(self, t: float, y: np.ndarray) -> np.ndarray:
        rows = y.reshape(self.places.shape)
        inputs = [*self._known(t), *rows, self._loss.gradient(t, rows[0])]
        return np.concatenate([y[self._loss.size :], evaluate(self._highest, inputs)[:, 0]])

    def _jacobian(self, t: float, y: np.ndarray) -> Any:
        rows, count = y.reshape(self.places.shape), self._loss.size
        slope, hessian = self._loss.derivatives(t, rows[0])
        *slopes, gain = evaluate(self._slopes, [*self._known(t), *rows, slope]).T
        matrix = np.eye(len(y), k=count)
        matrix[-count:, :count] = gain[:, None] * hessian
        matrix[self.places[-1], self.places] += slopes
        return sparse.coo_array(matrix)

    def fixed(self, values: Mapping[int, float]) -> Any:
        return dict(values)

    def vanishing(self, conditions: Sequence[sp.Expr], t: float) -> Any:
        program = self._program(list(map(self._jet.to_symbols, conditions)))
        known = self._known(t)
        return lambda y: evaluate(program, [*known, *y.reshape(self.places.shape)]).T.ravel()

    def hessians(
        self, lagrangian: sp.Expr, order: int, times: np.ndarray, states: np.ndarray
    ) -> Iterator[np.ndarray]:
        loss, variables = sp.Dummy(), self._symbols[: order + 1]
        plain = self._jet.to_symbols(lagrangian).replace(V, lambda *_: loss)
        entries = [x for first in gradient(plain, variables) for x in gradient(first, variables)]
        program, each = self._program([plain.diff(loss), *entries]), self.places[0]
        for t, derivatives in zip(times.tolist(), states[:, self.places], strict=True):
            values = evaluate(program, [*self._known(t), *derivatives])
            hessian = np.zeros((order + 1, len(each)) * 2)
            hessian[:, each, :, each] = values[:, 1:].reshape(-1, order + 1, order + 1)
            hessian[0, :, 0] += values[:, :1] * self._loss.derivatives(t, derivatives[0])[1]
            yield hessian

    def _program(self, expressions: Sequence[sp.Expr]) -> Program:
        return Program(expressions, [self._jet.time, *self._unknowns, *self._symbols])


def _known(values: Sequence[Any], t: float) -> tuple[Any, ...]:
    return t, *(x(t) if isinstance(x, oc.Signal) else x for x in values)
