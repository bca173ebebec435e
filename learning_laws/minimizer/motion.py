"""A law as a first-order system in numbers, here with a potential that is written in sympy."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
import sympy as sp
from numpy.typing import ArrayLike
from sympy.core.function import AppliedUndef

import optcontrol as oc
from learning_laws.arguments import Inputs
from learning_laws.laws.exponentials import without_overflow
from optcontrol.calculus import Jet, gradient, name_of

if TYPE_CHECKING:
    from learning_laws.laws.law import Law


class Motion(ABC):
    """What `optcontrol`'s solvers need to know of a law."""

    system: oc.ODE | Callable[[ArrayLike, np.ndarray], np.ndarray]
    options: dict[str, Any]
    """For `solve` and `solve_bvp`."""
    places: np.ndarray
    """Where in the state each weight's derivatives lie, (order, weights); −1 past its own order."""

    @property
    def size(self) -> int:
        """The number of states."""
        return int(self.places.max()) + 1

    @property
    def columns(self) -> list[np.ndarray]:
        """The rows of `places` that every weight has."""
        return [row for row in self.places if row.min() >= 0]

    def state(self, derivatives: np.ndarray) -> np.ndarray:
        """From (…, order, weights) to states. Derivatives that are not given are zero."""
        places = self.places[: derivatives.shape[-2]]
        state = np.zeros((*derivatives.shape[:-2], self.size))
        state[..., places[places >= 0]] = derivatives[..., : len(places), :][..., places >= 0]
        return state

    def derivatives(self, states: np.ndarray) -> np.ndarray:
        """The inverse of `state`."""
        return np.where(self.places >= 0, states[..., self.places], 0.0)

    @abstractmethod
    def fixed(self, values: Mapping[int, float]) -> Mapping[sp.Expr | int, float]:
        """Conditions for `solve_bvp` that fix these entries of the state."""

    @abstractmethod
    def vanishing(self, conditions: Sequence[sp.Expr], t: float) -> list[sp.Expr] | oc.Conditions:
        """Conditions for `solve_bvp` that make these expressions zero at time t."""

    @abstractmethod
    def hessians(
        self, lagrangian: sp.Expr, order: int, times: np.ndarray, states: np.ndarray
    ) -> Iterator[np.ndarray]:
        """∂²L/∂qₐ⁽ʲ⁾∂q_b⁽ᵏ⁾ at each point, indexed [j, a, k, b] for j and k up to `order`."""


class SymbolicMotion(Motion):
    """`inputs` may hold more than this law reads."""

    system: oc.ODE

    def __init__(self, law: Law, inputs: Inputs, breakpoints: ArrayLike | None) -> None:
        self.system = law.to_ode()
        names = set(map(name_of, self.system.parameters))
        read = {x: value for x, value in inputs.items() if name_of(x) in names}
        self.options = {"params": read, "breakpoints": breakpoints}
        self._inputs = {name_of(x): value for x, value in inputs.items()}
        self._coordinates = tuple(law.coordinates)
        jet, self._time = Jet(law.coordinates), law.time
        keys = [next(iter(jet.variables(jet.to_symbols(x)).values())) for x in self.system.states]
        self.places = np.full((1 + max(k for _, k in keys), len(law.coordinates)), -1)
        self._keys = [(k, law.coordinates.index(q)) for q, k in keys]
        self.places[tuple(np.transpose(self._keys))] = np.arange(len(keys))

    def fixed(self, values: Mapping[int, float]) -> Mapping[sp.Expr | int, float]:
        return {self.system.states[i]: value for i, value in values.items()}

    def vanishing(self, conditions: Sequence[sp.Expr], t: float) -> list[sp.Expr] | oc.Conditions:
        return [without_overflow(x, self._time) for x in conditions]

    def hessians(
        self, lagrangian: sp.Expr, order: int, times: np.ndarray, states: np.ndarray
    ) -> Iterator[np.ndarray]:
        function, inputs, where = _hessian(lagrangian, self._coordinates, tuple(self._keys))
        if missing := [x for x in inputs if name_of(x) not in self._inputs]:
            raise ValueError(f"The action has no value for {missing[0]}; give one in params.")
        given = (self._inputs[name_of(x)] for x in inputs)
        known = [x(times) if isinstance(x, oc.Signal) else x for x in given]
        for values in function(times, *known, *states.T):
            hessian = np.zeros((order + 1, self.places.shape[1]) * 2)
            hessian[where] = values
            yield hessian


@lru_cache(maxsize=16)
def _hessian(
    lagrangian: sp.Expr, coordinates: tuple[sp.Expr, ...], keys: tuple[tuple[int, int], ...]
) -> tuple[oc.Function, list[sp.Expr], tuple[np.ndarray, ...]]:
    """The entries that are not zero, the inputs that they read, and their indices [j, a, k, b].

    The function takes the time, those inputs and the states, whose (order, coordinate) are `keys`.
    """
    jet = Jet(coordinates)
    states = {jet.symbol(coordinates[a], j): (j, a) for j, a in keys}

    def slopes(expression: sp.Expr) -> Iterator[tuple[tuple[int, int], sp.Expr]]:
        present = list(jet.variables(expression))
        pairs = zip(present, gradient(expression, present), strict=True)
        return ((states[x], slope) for x, slope in pairs if slope != 0)

    written = jet.to_symbols(without_overflow(lagrangian, jet.time))
    entries = {(*row, *column): x for row, first in slopes(written) for column, x in slopes(first)}
    read = sp.Tuple(*entries.values()).atoms(sp.Symbol, AppliedUndef)
    inputs = sorted(read - {jet.time, *states}, key=str)
    function = oc.Function(entries.values(), [jet.time, *inputs, *states])
    return function, inputs, tuple(np.transpose(list(entries)))
