"""Equations solved for each coordinate's highest derivative."""

import sympy as sp

from learning_laws.laws.terms import terms
from optcontrol.calculus import Jet, gradient


def solve_for_highest(
    equations: list[sp.Expr], jet: Jet
) -> tuple[dict[sp.Expr, int], dict[sp.Expr, sp.Expr]]:
    """Each coordinate's order, and that derivative in the lower ones, all in the jet's symbols."""
    orders = jet.orders(sp.Tuple(*equations))
    if static := [str(q) for q, order in orders.items() if order == 0]:
        raise ValueError(
            f"The law is degenerate in {', '.join(static)}: no derivative of it appears, so it is "
            "constrained rather than moved. Give it a kinetic term, or eliminate it."
        )
    unknowns = [jet.symbol(q, order) for q, order in orders.items()]
    mass = sp.Matrix([gradient(equation, unknowns) for equation in equations])
    if mass.free_symbols & set(unknowns):
        raise ValueError("The law is not linear in its highest derivatives.")
    mass = mass.applyfunc(lambda entry: entry if entry.is_Atom else sp.simplify(entry))
    forces = -sp.Matrix(equations).xreplace(dict.fromkeys(unknowns, sp.S.Zero))
    if mass.is_diagonal() and all(mass.diagonal()):
        rates = [force / inertia for force, inertia in zip(forces, mass.diagonal(), strict=True)]
    elif directions := mass.nullspace(simplify=True):
        names = [str(q) for i, q in enumerate(orders) if any(d[i] != 0 for d in directions)]
        raise ValueError(
            f"The law is degenerate in {', '.join(names)}: its equations cannot be solved for "
            "their highest derivatives, because the kinetic energy is singular there."
        )
    else:
        # The adjugate divides by the determinant alone, where a pivot could pass through zero.
        rates = mass.adjugate() * forces / sp.simplify(mass.det())
    return orders, {
        q: sp.Add(*(c * term for term, c in terms(rate, jet).items()))
        for q, rate in zip(orders, rates, strict=True)
    }
