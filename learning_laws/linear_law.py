"""Laws that are linear in the derivatives of q and in the gradient of the loss."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import sympy as sp
from sympy.core.function import AppliedUndef

from learning_laws.law import Law
from learning_laws.potential import V, loss_derivatives
from learning_laws.terms import terms
from optcontrol.systems.euler_lagrange import Jet


@dataclass(frozen=True)
class LinearLaw:
    """q⁽ⁿ⁾ + aₙ₋₁ q⁽ⁿ⁻¹⁾ + … + a₀ q + gain · V_q + forcing = 0; each factor may vary in time.

    `coefficients` is (a₀, …, aₙ₋₁).
    """

    coefficients: tuple[sp.Expr, ...]
    gain: sp.Expr
    forcing: sp.Expr
    time: sp.Symbol

    @classmethod
    def from_law(cls, law: Law) -> "LinearLaw":
        """Read the factors off a law in one coordinate, or say why it has no such form."""
        if len(law.coordinates) != 1:
            raise ValueError(
                "the law must have one coordinate, which stands for each weight in turn, "
                f"not {len(law.coordinates)}"
            )
        (q,), jet = law.coordinates, Jet(law.coordinates)
        equation = jet.to_symbols(law.equations[0])
        factors = terms(equation, jet)
        slopes = [x for x in loss_derivatives(equation) if x.variables == (jet.symbol(q),)]
        if len(slopes) != 1:
            raise ValueError(
                f"the law {law} must hold the gradient of one abstract loss V(t, q), which is "
                "where a model's gradient enters. Leave the action's potential as V"
            )
        order = max(jet.order(term, q) for term in factors)
        if order == 0:
            raise ValueError(f"the law {law} has no derivative of {q}, so it moves nothing")
        linear = [*(jet.symbol(q, k) for k in range(order + 1)), *slopes, sp.S.One]
        if others := [jet.to_functions(term) for term in factors if term not in linear]:
            raise ValueError(
                f"the law must be linear in {q}, its derivatives and the gradient of {V}, "
                f"but it has the term {others[0]}"
            )
        *coefficients, leading, gain, forcing = (factors.get(term, sp.S.Zero) for term in linear)
        return cls(
            tuple(sp.factor_terms(a / leading) for a in coefficients),
            sp.factor_terms(gain / leading),
            sp.factor_terms(forcing / leading),
            law.time,
        )

    @property
    def order(self) -> int:
        """n, the order of the highest derivative."""
        return len(self.coefficients)

    @property
    def factors(self) -> sp.Tuple:
        """(a₀, …, aₙ₋₁, gain, forcing)."""
        return sp.Tuple(*self.coefficients, self.gain, self.forcing)

    @cached_property
    def varies(self) -> bool:
        """Whether any factor depends on time."""
        return self.factors.has(self.time)

    def first_order(self, t: float) -> np.ndarray:
        """The n × (n + 2) matrix that gives ẏ from (y, V_q, 1), where y = (q, q̇, …, q⁽ⁿ⁻¹⁾)."""
        try:
            factors = [float(factor) for factor in self._evaluate(t)]
        except (ArithmeticError, TypeError, ValueError):
            factors = [math.nan]
        if not all(map(math.isfinite, factors)):
            raise ValueError(
                f"the law's coefficients {self.factors} are not all real and finite at "
                f"{self.time} = {t}. Start from a later t0"
            )
        matrix = np.eye(self.order, self.order + 2, k=1)
        matrix[-1] = np.negative(factors)
        return matrix

    @cached_property
    def _evaluate(self) -> Callable[[float], tuple[float, ...]]:
        return sp.lambdify(self.time, self.factors, "mpmath")

    def unknowns(self) -> list[sp.Expr]:
        """The symbols and abstract functions that stand between the factors and numbers."""
        symbols = self.factors.free_symbols - {self.time}
        return sorted(symbols | self.factors.atoms(AppliedUndef), key=str)

    def __reduce__(self) -> tuple[Any, ...]:
        # The generated function does not pickle, and is rebuilt on demand.
        return type(self), (self.coefficients, self.gain, self.forcing, self.time)
