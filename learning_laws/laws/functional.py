"""An action's integrand, and the law that its variation gives."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import sympy as sp

from learning_laws.arguments import (
    Numbers,
    forward_span,
    named,
    real_number,
)
from learning_laws.laws.impulses import require_continuous
from learning_laws.laws.law import Law
from learning_laws.laws.substitution import substituted
from learning_laws.laws.terms import collect, terms
from optcontrol.calculus import Jet, boundary_terms, euler_lagrange, gradient


@dataclass(frozen=True)
class Functional:
    """The integral ∫ kernel · lagrangian dt. `Action` adds the ways to minimise it."""

    lagrangian: sp.Expr
    coordinates: Sequence[sp.Expr]
    kernel: sp.Expr = sp.S.One
    dissipation: sp.Expr = sp.S.Zero

    def __post_init__(self) -> None:
        object.__setattr__(self, "coordinates", Jet(self.coordinates).coordinates)
        for name in ("lagrangian", "kernel", "dissipation"):
            value = getattr(self, name)
            if not isinstance(value, sp.Expr | int | float):
                raise TypeError(
                    f"{name} must be a sympy expression or a number, not {type(value).__name__}."
                )
            object.__setattr__(self, name, sp.sympify(value))
        self.friction()

    @property
    def time(self) -> sp.Symbol:
        """The symbol that the coordinates are functions of."""
        return self.coordinates[0].args[0]

    def subs(self, old: object, new: object = None) -> Self:
        """Replace parameters or the loss, as `Law.subs` does."""
        parts = sp.Tuple(self.lagrangian, self.kernel, self.dissipation)
        lagrangian, kernel, dissipation = substituted(
            parts, old, new, Jet(self.coordinates), "action"
        )
        return replace(self, lagrangian=lagrangian, kernel=kernel, dissipation=dissipation)

    def friction(self) -> list[sp.Expr]:
        """The force −∂R/∂q̇ on each coordinate, for Rayleigh's dissipation function R."""
        jet = Jet(self.coordinates)
        dissipation = jet.to_symbols(self.dissipation)
        if dissipation != 0 and max(jet.orders(dissipation).values()) != 1:
            raise ValueError(
                "dissipation must hold the velocities and no higher derivative, as c·q̇²/2 does "
                f"for the friction c; it is {self.dissipation}."
            )
        velocities = [jet.symbol(q, 1) for q in self.coordinates]
        return [-jet.to_functions(slope) for slope in gradient(dissipation, velocities)]

    def law(self, t_span: tuple[float, float] | None = None) -> Law:
        """Derive the Euler–Lagrange equations and the natural boundary conditions.

        Each equation is signed so that its highest derivative has no leading minus. An action whose
        kernel or kinetic energy jumps in time, after t = 0 or within `t_span`, is refused. To
        change the friction at some time, give the kernel a kink, as exp(max(t, 3t − 10)) has.

        With a dissipation function R they are Lagrange's equations, d/dt ∂L/∂q̇ − ∂L/∂q + ∂R/∂q̇ = 0
        for a kernel of 1. Those make no action stationary, so they have no boundary conditions.
        """
        variations = euler_lagrange(self.lagrangian, self.coordinates, self.kernel)
        equations = [x + force for x, force in zip(variations, self.friction(), strict=True)]
        momenta = boundary_terms(self.lagrangian, self.coordinates, self.kernel)
        jet = Jet(self.coordinates)
        conditions = [collect(momentum, jet) for row in momenta for momentum in row]
        span = None if t_span is None else forward_span(t_span)
        for condition in conditions:
            require_continuous(self.kernel * jet.to_symbols(condition), self.time, span)
        return Law(
            equations=[collect(_leading_plus(equation, jet), jet) for equation in equations],
            coordinates=self.coordinates,
            boundary_conditions=[x for x in conditions if x != 0 and self.dissipation == 0],
        )


def with_numbers(action: Functional, numbers: Numbers) -> Functional:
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
