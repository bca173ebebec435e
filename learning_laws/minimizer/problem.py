"""The arguments of `Action.minimize`, checked, with the action in numbers."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import sympy as sp
import torch
from numpy.typing import ArrayLike
from sympy.core.function import AppliedUndef

import optcontrol as oc
from learning_laws.arguments import Inputs, Key, forward_span, weights_of
from learning_laws.laws.exponentials import without_overflow
from learning_laws.laws.functional import Functional, with_numbers
from learning_laws.laws.terms import tidy
from learning_laws.minimizer.motion import Motion, SymbolicMotion
from learning_laws.potential import V
from optcontrol.arguments import as_array, unknown
from optcontrol.calculus import Jet, growth_rate, name_of

if TYPE_CHECKING:
    from learning_laws.laws.law import Law
    from learning_laws.minimizer.loss import Loss

MOST_WEIGHTS = 100


@dataclass(frozen=True, eq=False)
class Problem:
    action: Functional
    law: Law
    span: tuple[float, float]
    start: np.ndarray
    """q0 and v0, as (2, weights)."""
    like: np.ndarray | torch.Tensor
    """q0 in float64, with its own shape and kind."""
    loss: Loss | None
    inputs: Mapping[Key, float | oc.Signal]
    """Signals and numbers, by symbol or by name."""
    breakpoints: ArrayLike | None

    def motion(self, law: Law) -> Motion:
        """Bind a law in the action's coordinates to the loss and the inputs."""
        if self.loss is None:
            return SymbolicMotion(law, self.inputs, self.breakpoints)
        from learning_laws.minimizer.loss_motion import LossMotion

        return LossMotion(law, self.loss, self.inputs, self.breakpoints)

    @cached_property
    def own_motion(self) -> Motion:
        """That of the action's law."""
        return self.motion(self.law)

    @cached_property
    def orders(self) -> np.ndarray:
        """The highest derivative of each weight in the Lagrangian."""
        jet = Jet(self.action.coordinates)
        orders = jet.orders(jet.to_symbols(self.action.lagrangian))
        return np.broadcast_to(list(orders.values()), self.start.shape[1])

    @cached_property
    def growth(self) -> sp.Expr:
        """ḣ/h."""
        return tidy(growth_rate(Jet(self.action.coordinates), self.action.kernel))

    @cached_property
    def growth_samples(self) -> np.ndarray:
        """ḣ/h across the inside of the span."""
        if missing := self.growth.free_symbols - {self.action.time}:
            raise ValueError(f"The action has no value for {missing.pop()}; give one in params.")
        time, times = self.action.time, np.linspace(*self.span, 201)[1::2]
        return oc.Function(without_overflow(self.growth, time), [time])(times)


def pose(
    action: Functional,
    t_span: tuple[float, float],
    q0: ArrayLike,
    v0: ArrayLike,
    loss: Callable[..., torch.Tensor] | None,
    params: Inputs | None,
    breakpoints: ArrayLike | None,
) -> Problem:
    span, like = forward_span(t_span), as_array(q0)
    start = np.stack([weights_of("q0", q0, like.shape), weights_of("v0", v0, like.shape)])
    like = like.detach().double() if torch.is_tensor(like) else like.astype(float)
    count = start.shape[1]
    if not 1 <= count <= MOST_WEIGHTS:
        raise ValueError(
            f"minimize takes from 1 to {MOST_WEIGHTS} weights, not {count}: its time grows as "
            "their cube. Train a larger model with LawOptimizer."
        )
    signals = {x: value for x, value in (params or {}).items() if isinstance(value, oc.Signal)}
    action = with_numbers(action, {x: v for x, v in (params or {}).items() if x not in signals})
    read = sp.Tuple(action.lagrangian, action.kernel).atoms(sp.Symbol, AppliedUndef)
    inputs = set(map(name_of, read - {action.time, *action.coordinates})) - {V.name}
    if unread := set(map(name_of, signals)) - inputs:
        raise ValueError(unknown("input", unread.pop(), sorted(inputs)))
    if action.lagrangian.has(V) != (loss is not None):
        raise ValueError(
            "The action holds the abstract loss V. Pass a torch function as loss=, or build the "
            "action with a potential such as lambda t, q: q**2 / 2."
            if loss is None
            else "loss= stands for V, which this action does not hold. Leave its potential as V."
        )
    if loss is None:
        bound = None
        if len(action.coordinates) == 1 < count:
            action = _copies(action, count)
        if len(action.coordinates) != count:
            raise ValueError(f"q0 has {count} numbers, for {len(action.coordinates)} coordinates.")
    else:
        from learning_laws.minimizer.loss import Loss

        bound = Loss(loss, like, span[0])
        breakpoints = bound.jumps(*span) if breakpoints is None else breakpoints
    return Problem(action, action.law(span), span, start, like, bound, signals, breakpoints)


def _copies(action: Functional, count: int) -> Functional:
    """The sum of an action in one coordinate over weights that do not interact."""
    (q,) = action.coordinates
    copies = [sp.Function(f"{q.name}[{i}]")(action.time) for i in range(count)]
    lagrangian = sp.Add(*(action.lagrangian.xreplace({q: copy}) for copy in copies))
    return replace(action, lagrangian=lagrangian, coordinates=copies)
