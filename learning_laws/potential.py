"""The abstract loss."""

from collections.abc import Callable, Sequence

import sympy as sp

from optcontrol.calculus import Jet, gradient

V = sp.Function("V")
"""The loss as a potential, V(t, q). `LawOptimizer` supplies its gradient from a torch model."""

Potential = Callable[..., sp.Expr]
"""`V`, or any function of (t, q) that returns a sympy expression."""


def loss_derivatives(expression: sp.Expr) -> set[sp.Derivative]:
    """The derivatives of `V` in an expression."""
    return {term for term in expression.atoms(sp.Derivative) if term.expr.func == V}


def hessian_dissipation(loss: sp.Expr, coordinates: Sequence[sp.Expr]) -> sp.Expr:
    """q̇ᵀ ∇²V q̇ / 2 for a loss such as `V(t, q)`: the dissipation function of the friction ∇²V q̇.

    See Alvarez, Attouch, Bolte and Redont, "A second-order gradient-like dissipative dynamical
    system with Hessian-driven damping", 2002.
    """
    jet = Jet(coordinates)
    positions, velocities = ([jet.symbol(q, k) for q in jet.coordinates] for k in (0, 1))
    form = jet.to_symbols(sp.sympify(loss, strict=True))
    for _ in range(2):
        form = sp.Matrix(gradient(form, positions)).dot(velocities)
    return jet.to_functions(form / 2)
