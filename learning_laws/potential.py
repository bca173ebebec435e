"""The abstract loss."""

from collections.abc import Callable

import sympy as sp

V = sp.Function("V")
"""The loss as a potential, V(t, q). `LawOptimizer` supplies its gradient from a torch model."""

Potential = Callable[..., sp.Expr]
"""`V`, or any function of (t, q) that returns a sympy expression."""


def loss_derivatives(expression: sp.Expr) -> set[sp.Derivative]:
    """The derivatives of `V` in an expression."""
    return {term for term in expression.atoms(sp.Derivative) if term.expr.func == V}
