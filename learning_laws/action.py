"""Actions: integrals over time whose stationary paths are laws of learning."""

from collections.abc import Sequence
from dataclasses import dataclass

import sympy as sp

from learning_laws.law import Law
from learning_laws.terms import collect, terms
from optcontrol.systems.euler_lagrange import Jet, boundary_terms, euler_lagrange


@dataclass(frozen=True)
class Action:
    """The integral ∫ kernel(t) · lagrangian(t, q, q̇, q̈, …) dt.

    The coordinates are functions of time, such as `sp.Function("q")(t)`. The Lagrangian may hold
    their derivatives of any order, and `V` for a loss that is given later. See equations 6 and 10
    of Betti and Gori, "On the Role of Time in Learning".
    """

    lagrangian: sp.Expr
    coordinates: Sequence[sp.Expr]
    kernel: sp.Expr = sp.S.One

    def __post_init__(self) -> None:
        object.__setattr__(self, "coordinates", Jet(self.coordinates).coordinates)
        for name in ("lagrangian", "kernel"):
            value = getattr(self, name)
            if not isinstance(value, sp.Expr | int | float):
                raise TypeError(
                    f"{name} must be a sympy expression or a number, not {type(value).__name__}"
                )
            object.__setattr__(self, name, sp.sympify(value))

    @property
    def time(self) -> sp.Symbol:
        """The symbol that the coordinates are functions of."""
        return self.coordinates[0].args[0]

    def law(self) -> Law:
        """Derive the Euler–Lagrange equations and the natural boundary conditions.

        Each equation is signed so that its highest derivative has no leading minus.
        """
        equations = euler_lagrange(self.lagrangian, self.coordinates, self.kernel)
        momenta = boundary_terms(self.lagrangian, self.coordinates, self.kernel)
        jet = Jet(self.coordinates)
        conditions = [collect(momentum, jet) for row in momenta for momentum in row]
        return Law(
            equations=[collect(_leading_plus(equation, jet), jet) for equation in equations],
            coordinates=self.coordinates,
            boundary_conditions=[condition for condition in conditions if condition != 0],
        )


def _leading_plus(equation: sp.Expr, jet: Jet) -> sp.Expr:
    coefficient = next(iter(terms(jet.to_symbols(equation), jet).values()))
    return -equation if coefficient.could_extract_minus_sign() else equation
