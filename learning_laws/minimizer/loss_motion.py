"""A law in one coordinate, obeyed by every weight of a torch loss."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np
import sympy as sp
from numpy.typing import ArrayLike
from scipy import sparse

import optcontrol as oc
from learning_laws.arguments import Inputs
from learning_laws.laws.exponentials import without_overflow
from learning_laws.laws.law import Law
from learning_laws.laws.weight_law import WeightLaw
from learning_laws.minimizer.motion import Motion
from learning_laws.potential import V
from optcontrol.arguments import to_host
from optcontrol.calculus import Jet, gradient, name_of

if TYPE_CHECKING:
    from learning_laws.minimizer.loss import Loss

_MOST_ENTRIES = 2**20  # in the Hessians that are held at once


class LossMotion(Motion):
    """The state is all the weights, then their velocities, and so on.

    The system and its Jacobian take one point, or a batch of them.
    """

    def __init__(self, law: Law, loss: Loss, inputs: Inputs, breakpoints: ArrayLike | None) -> None:
        order, self._unknowns, self._highest, self._slopes = _lowered(law)
        named = {name_of(x): value for x, value in inputs.items()}
        if missing := [x for x in self._unknowns if name_of(x) not in named]:
            raise ValueError(f"The action has no value for {missing[0]}; give one in params.")
        self._values = [named[name_of(x)] for x in self._unknowns]
        self._loss, self._jet = loss, Jet(law.coordinates)
        self._symbols = [self._jet.symbol(law.coordinates[0], k) for k in range(order)]
        self.places = np.arange(order * loss.size).reshape(-1, loss.size)
        self.system = self._rate
        knots = [x.times for x in self._values if isinstance(x, oc.Signal)]
        knots.append(np.ravel([] if breakpoints is None else to_host(breakpoints)))
        self.options = {"jacobian": self._jacobian, "breakpoints": np.concatenate(knots)}

    def _points(
        self, t: ArrayLike, y: np.ndarray
    ) -> tuple[np.ndarray, list[np.ndarray | float], np.ndarray]:
        """The times (k,), what is known at them, and the derivatives as (order, k, weights)."""
        times = np.ravel(t)
        known = [
            x(times).reshape(len(times), -1) if isinstance(x, oc.Signal) else x
            for x in self._values
        ]
        return times, [times[:, None], *known], y.reshape(-1, *self.places.shape).swapaxes(0, 1)

    def _rate(self, t: ArrayLike, y: np.ndarray) -> np.ndarray:
        times, known, rows = self._points(t, y)
        highest = self._highest(*known, *rows, self._loss.gradients(times, rows[0]))
        return np.hstack([*rows[1:], highest]).reshape(y.shape)

    def _jacobian(self, t: ArrayLike, y: np.ndarray) -> np.ndarray | sparse.coo_array:
        (times, known, rows), count = self._points(t, y), self._loss.size
        gradients, hessians = self._loss.derivatives(times, rows[0])
        slopes = self._slopes(*known, *rows, gradients)
        matrices = np.tile(np.eye(self.size, k=count), (len(times), 1, 1))
        matrices[:, -count:, :count] = slopes[..., -1:] * hessians
        matrices[:, self.places[-1], self.places] += slopes[..., :-1].mT
        return matrices if y.ndim > 1 else sparse.coo_array(matrices[0])

    def fixed(self, values: Mapping[int, float]) -> dict[int, float]:
        return dict(values)

    def vanishing(self, conditions: Sequence[sp.Expr], t: float) -> oc.Conditions:
        written = list(map(self._jet.to_symbols, conditions))
        function = self._function(written)
        entries = self._function([x for each in written for x in gradient(each, self._symbols)])

        def run(function: oc.Function, y: np.ndarray) -> np.ndarray:
            _, known, rows = self._points(t, y)
            return function(*known, *rows)[0].T

        def slopes(y: np.ndarray) -> np.ndarray:
            diagonals = run(entries, y).reshape(len(written), 1, *self.places.shape)
            return (diagonals * np.eye(self._loss.size)[:, None]).reshape(-1, self.size)

        return oc.Conditions(lambda y: run(function, y).ravel(), slopes)

    def hessians(
        self, lagrangian: sp.Expr, order: int, times: np.ndarray, states: np.ndarray
    ) -> Iterator[np.ndarray]:
        loss, variables = sp.Dummy(), self._symbols[: order + 1]
        plain = self._jet.to_symbols(lagrangian).replace(V, lambda *_: loss)
        entries = [x for first in gradient(plain, variables) for x in gradient(first, variables)]
        function, each = self._function([plain.diff(loss), *entries]), self.places[0]
        size = _MOST_ENTRIES // len(each) ** 2
        for k in range(0, len(times), size):
            some, known, rows = self._points(times[k : k + size], states[k : k + size])
            _, curvatures = self._loss.derivatives(some, rows[0])
            factors = function(*known, *rows)
            for values, curvature in zip(factors, curvatures, strict=True):
                hessian = np.zeros((order + 1, len(each)) * 2)
                hessian[:, each, :, each] = values[:, 1:].reshape(-1, order + 1, order + 1)
                hessian[0, :, 0] += values[:, :1] * curvature
                yield hessian

    def _function(self, expressions: Sequence[sp.Expr]) -> oc.Function:
        time = self._jet.time
        finite = [without_overflow(x, time, self._symbols) for x in expressions]
        return oc.Function(finite, [time, *self._unknowns, *self._symbols])


@lru_cache(maxsize=16)
def _lowered(given: Law) -> tuple[int, list[sp.Expr], oc.Function, oc.Function]:
    """The order, the unknowns, and functions for the highest derivative and for its slopes."""
    law = WeightLaw.from_law(given)
    highest, unknowns = without_overflow(law.highest, law.time, law.variables), law.unknowns()
    arguments = [law.time, *unknowns, *law.variables]
    slopes = gradient(highest, law.variables)
    return law.order, unknowns, oc.Function(highest, arguments), oc.Function(slopes, arguments)
