"""Replacing the parameters and the loss of a law or an action."""

from collections.abc import Mapping

import sympy as sp

from learning_laws.arguments import named
from optcontrol.calculus import Jet


def substituted(expressions: sp.Tuple, old: object, new: object, jet: Jet, owner: str) -> sp.Tuple:
    """As `Law.subs` describes. The `owner` is what errors call the expressions."""
    pairs = {old: new} if new is not None else old
    if not isinstance(pairs, Mapping | list | tuple):
        raise TypeError("subs takes an old and a new value, or a dict or list of such pairs.")
    pairs, known = dict(pairs), expressions.free_symbols
    for key in pairs:
        if key in (jet.time, *jet.coordinates) or isinstance(key, sp.Derivative):
            raise ValueError(f"{key} is a variable of the {owner}, not a parameter or a loss.")
    values = {key: x for key, x in pairs.items() if isinstance(key, str | sp.Symbol)}
    # The loss goes first, so that parameters which it brings in are replaced too.
    for key in (key for key in pairs if key not in values):
        expressions = _replace(expressions, key, pairs[key], jet, owner)
    for key, value in values.items():
        known = (known | expressions.free_symbols) - {jet.time}
        expressions = _replace(expressions, named(key, known), value, jet, owner)
    if is_infinite(expressions):
        raise ValueError(f"The {owner} is singular at {pairs}; take the law's `limit` instead.")
    return expressions


def _replace(expressions: sp.Tuple, old: object, new: object, jet: Jet, owner: str) -> sp.Tuple:
    """Replace among the jet's symbols, where a derivative of V is plainly a partial one."""
    before = jet.to_symbols(expressions)
    if isinstance(old, sp.FunctionClass):
        if not callable(new) or (isinstance(new, sp.Expr) and not isinstance(new, sp.Lambda)):
            raise TypeError(f"{old} must be replaced by a function, such as lambda t, q: q**2 / 2.")
        after = before.replace(old, lambda *args: sp.sympify(new(*args), strict=True))
        found = before.has(old)
    else:
        sides = [jet.to_symbols(sp.sympify(side, strict=True)) for side in (old, new)]
        after = before.subs(*sides)
        found = sides[0].is_Symbol or before.has(sides[0]) or after != before
    if not found:
        raise ValueError(f"The {owner} holds no {old} to replace.")
    return jet.to_functions(after)


def is_infinite(expression: sp.Expr) -> bool:
    """Whether an infinity is a value in the expression, and not just a bound in a condition."""
    if isinstance(expression, sp.logic.boolalg.Boolean) and not expression.is_Symbol:
        return False
    return expression in (sp.oo, -sp.oo, sp.zoo, sp.nan) or any(map(is_infinite, expression.args))
