"""A law in one coordinate, solved for its highest derivative, as each weight obeys it."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, cast

import mpmath
import numpy as np
import sympy as sp
from sympy.core.function import AppliedUndef

import optcontrol as oc
from learning_laws.laws.exponentials import without_overflow
from learning_laws.laws.normal_form import solve_for_highest
from learning_laws.laws.terms import terms
from learning_laws.potential import V, loss_derivatives
from learning_laws.stability.linearization import Equations
from optcontrol.calculus import Jet, derivative, gradient

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class WeightLaw:
    """q⁽ⁿ⁾ + aₙ₋₁ q⁽ⁿ⁻¹⁾ + … + a₀ q + gain · V_q + forcing + remainder = 0.

    `coefficients` is (a₀, …, aₙ₋₁), and each factor may vary in time. The remainder is what is not
    linear, in the `variables` (q, …, q⁽ⁿ⁻¹⁾, V_q).

    A further term β V_qq q̇ is β times the rate of V_q, and so needs no Hessian: z = q⁽ⁿ⁻¹⁾ + β V_q
    takes the place of q⁽ⁿ⁻¹⁾ above, and of the `variables`. Then q⁽ⁿ⁻²⁾ has the rate z − β V_q.
    """

    coefficients: tuple[sp.Expr, ...]
    gain: sp.Expr
    forcing: sp.Expr
    remainder: sp.Expr
    variables: tuple[sp.Symbol, ...]
    time: sp.Symbol
    hessian_damping: sp.Expr = sp.S.Zero
    """β."""

    @staticmethod
    @lru_cache(maxsize=64)
    def from_law(law: Equations) -> WeightLaw:
        """Read the factors off a law in one coordinate, or say why it has no such form."""
        if len(law.coordinates) != 1:
            raise ValueError(
                "The law must have one coordinate, which stands for each weight in turn, "
                f"not {len(law.coordinates)}."
            )
        (q,), jet, slope = law.coordinates, Jet(law.coordinates), sp.Dummy("g", real=True)
        equation = jet.to_symbols(law.equations[0])
        slopes = [x for x in loss_derivatives(equation) if x.variables == (jet.symbol(q),)]
        if len(slopes) != 1:
            raise _more_than_a_gradient(law)
        if jet.order(equation, q) == 0:
            raise ValueError(f"The law {law} has no derivative of {q}, so it moves nothing.")
        orders, highest = solve_for_highest([equation], jet)
        state = [jet.symbol(q, k) for k in range(orders[q])]
        parts, linear = terms(-highest[q], jet), [*state, *slopes, sp.S.One]
        *coefficients, gain, forcing = (sp.factor_terms(parts.get(x, sp.S.Zero)) for x in linear)
        damping = sp.S.Zero
        if len(state) > 1:
            damping = parts.pop(slopes[0].diff(state[0]) * state[1], damping)
            # The rate of the gradient may be written in full, with the loss's own change in time.
            if parts.get(drift := slopes[0].diff(law.time)) == damping:
                del parts[drift]
        remainder = sp.Add(*(c * term for term, c in parts.items() if term not in linear))
        remainder = remainder.xreplace({slopes[0]: slope})
        if remainder.has(V):
            raise _more_than_a_gradient(law)

        rest = dict.fromkeys(state[1:], sp.S.Zero)
        if remainder.subs(rest).has(sp.zoo, sp.nan):
            raise ValueError(
                f"The law {law} is singular at rest, where training starts. "
                "Add a quadratic term to the kinetic energy."
            )
        # The friction at rest joins the linear part, which semilinear methods keep stable.
        for k, factor in enumerate(gradient(remainder, state[1:]), 1):
            if not (factor := factor.subs(rest)).has(*state, slope, sp.zoo, sp.nan):
                coefficients[k] += factor
                remainder -= factor * state[k]
        if damping != 0:
            gain -= derivative(damping, law.time) + coefficients[-1] * damping
            remainder = remainder.xreplace({state[-1]: state[-1] - damping * slope})
        return WeightLaw(
            tuple(coefficients), gain, forcing, remainder, (*state, slope), law.time, damping
        )

    @property
    def linear(self) -> bool:
        """Whether there is no remainder."""
        return self.remainder == 0

    @property
    def order(self) -> int:
        """n, the order of the highest derivative."""
        return len(self.coefficients)

    @property
    def factors(self) -> sp.Tuple:
        """(a₀, …, aₙ₋₁, gain, forcing, β)."""
        return sp.Tuple(*self.coefficients, self.gain, self.forcing, self.hessian_damping)

    @property
    def highest(self) -> sp.Expr:
        """q⁽ⁿ⁾, in the time and the `variables`."""
        return -sp.Matrix(self.factors[:-1]).dot([*self.variables, 1]) - self.remainder

    @cached_property
    def varies(self) -> bool:
        """Whether the law depends on time."""
        return self.factors.has(self.time) or self.remainder.has(self.time)

    def first_order(self, t: float) -> np.ndarray:
        """The n × (n + 2) matrix of ẏ's linear part in (y, V_q, 1), for y = (q, …, q⁽ⁿ⁻¹⁾)."""
        try:
            factors = [float(factor) for factor in self._evaluate(mpmath.mpf(t))]
        except (ArithmeticError, TypeError, ValueError):
            factors = [math.nan]
        if not all(map(math.isfinite, factors)):
            raise ValueError(
                f"The law's coefficients {self.factors} are not all real and finite at "
                f"{self.time} = {t}. Start from a later t0."
            )
        matrix = np.eye(self.order, self.order + 2, k=1)
        matrix[-1] = np.negative(factors[:-1])
        if factors[-1]:
            matrix[-2, self.order] = -factors[-1]
        return matrix

    @cached_property
    def _evaluate(self) -> Callable[[mpmath.mpf], tuple[mpmath.mpf, ...]]:
        """In mpmath, whose numbers do not overflow, and which has every special function."""
        return sp.lambdify(self.time, self.factors, "mpmath", dummify=True)

    def remainder_at(self, t: float, y: Tensor, slope: Tensor) -> Tensor:
        """The remainder for states (n, weights) and gradients (weights,)."""
        return cast("Tensor", self._remainder(t, *y, slope))

    @cached_property
    def _remainder(self) -> oc.Function:
        remainder = without_overflow(self.remainder, self.time, self.variables)
        return oc.Function(remainder, [self.time, *self.variables])

    def unknowns(self) -> list[sp.Expr]:
        """The symbols and abstract functions that stand between the law and numbers."""
        parts = sp.Tuple(self.factors, self.remainder)
        symbols = parts.free_symbols - {self.time, *self.variables}
        return sorted(symbols | parts.atoms(AppliedUndef), key=str)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        # The generated function does not pickle, and is rebuilt on demand.
        return type(self), tuple(getattr(self, field.name) for field in fields(self))


def _more_than_a_gradient(law: Equations) -> ValueError:
    return ValueError(
        f"The law {law} must hold the gradient of one abstract loss V(t, q), and nothing else of "
        "V, as that is all that a model gives. Leave the action's potential as V. Only a law of "
        "order 2 or more may add the Hessian-driven damping V_qq*q', with a factor that "
        "depends on time alone."
    )
