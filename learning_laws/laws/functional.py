"""An action's integrand, and the law that its variation gives."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import sympy as sp

from learning_laws.arguments import forward_span, named, real_number
from learning_laws.laws.impulses import require_continuous
from learning_laws.laws.law import Law
from learning_laws.laws.terms import collect, terms
from optcontrol.calculus import Jet, boundary_terms, euler_lagrange


@dataclass(frozen=True)
class Functional:
    """The integral ∫ kernel · lagrangian dt. `Action` adds the ways to minimise it."""

    lagrangian: sp.Expr
    coordinates: Sequence[sp.Expr]
    kernel: sp.Expr = sp.S.One

    def __post_init__(self) -> None:
        object.__setattr__(self, "coordinates", Jet(self.coordinates).coordinates)
        for name in ("lagrangian", "kernel"):
            value = getattr(self, name)
            if not isinstance(value, sp.Expr | int | float):
                raise TypeError(
                    f"{name} must be a sympy expression or a number, not {type(value).__name__}."
                )
            object.__setattr__(self, name, sp.sympify(value))

    @property
    def time(self) -> sp.Symbol:
        """The symbol that the coordinates are functions of."""
        return self.coordinates[0].args[0]

    def law(self, t_span: tuple[float, float] | None = None) -> Law:
        """Derive the Euler–Lagrange equations and the natural boundary conditions.

        Each equation is signed so that its highest derivative has no leading minus. An action whose
        kernel or kinetic energy jumps in time, after t = 0 or within `t_span`, is refused.
        """
        equations = euler_lagrange(self.lagrangian, self.coordinates, self.kernel)
        momenta = boundary_terms(self.lagrangian, self.coordinates, self.kernel)
        jet = Jet(self.coordinates)
        conditions = [collect(momentum, jet) for row in momenta for momentum in row]
        span = None if t_span is None else forward_span(t_span)
        for condition in conditions:
            require_continuous(self.kernel * jet.to_symbols(condition), self.time, span)
        return Law(
            equations=[collect(_leading_plus(equation, jet), jet) for equation in equations],
            coordinates=self.coordinates,
            boundary_conditions=[condition for condition in conditions if condition != 0],
        )


def with_numbers(action: Functional, numbers: Mapping[Any, Any]) -> Functional:
    """The action with its parameters, given by symbol or by name, replaced."""
    symbols = sp.Tuple(action.lagrangian, action.kernel).free_symbols - {action.time}
    values = {named(x, symbols): real_number(str(x), value) for x, value in numbers.items()}
    lagrangian, kernel = action.lagrangian.xreplace(values), action.kernel.xreplace(values)
    if sp.Tuple(lagrangian, kernel).has(sp.zoo, sp.nan):
        raise ValueError(
            f"The action is singular at {values}. For ε = 0, use decaying_action(epsilon=0), or "
            "integrate action.law().limit(epsilon, 0).to_ode()."
        )
    return replace(action, lagrangian=lagrangian, kernel=kernel)


def _leading_plus(equation: sp.Expr, jet: Jet) -> sp.Expr:
    coefficient = next(iter(terms(jet.to_symbols(equation), jet).values()))
    return -equation if coefficient.could_extract_minus_sign() else equation
