"""Putting back into an exponential the constant that sympy took out of it.

Sympy writes exp(885.0 − x) as 2e384·exp(−x), and neither factor fits in a float.
"""

from __future__ import annotations

import math
from functools import lru_cache

import sympy as sp

_EXTREME = 64  # a logarithm near the end of float32's range
_QUANTUM = 32  # shifts are multiples of it, so terms that differ by a modest factor share one
_DIGITS = 20


def is_extreme(number: sp.Expr, value: float) -> bool:
    """Whether a number, which rounds to `value`, is so far from 1 that it is worth moving."""
    return not math.exp(-_EXTREME) < abs(value) < math.exp(_EXTREME) and _excess(number) != 0


def balanced(product: sp.Expr) -> sp.Expr:
    """The same product, with its extreme constants inside its exponentials, if it has any."""
    return _times_exp(product, 0.0) if _excess(product) is None else product


def _logarithm(x: sp.Expr) -> sp.Expr | None:
    """That of exp(u), of cᵘ with a positive number c, and of their powers. Otherwise None."""
    if x.is_number:
        return None
    if isinstance(x, sp.exp):
        return x.exp
    if not x.is_Pow:
        return None
    base = sp.log(x.base) if x.base.is_number and x.base.is_positive else _logarithm(x.base)
    return None if base is None else base * x.exp


@lru_cache(maxsize=2**14)
def _excess(x: sp.Expr) -> float | None:
    """The logarithm of the extreme constant that x has as a factor; None if it can absorb any."""
    if x.is_number:
        size = abs(x.evalf(_DIGITS))
        logarithm = float(sp.log(size)) if size.is_Float and size else 0.0
        return _QUANTUM * round(logarithm / _QUANTUM) if abs(logarithm) > _EXTREME else 0.0
    if _logarithm(x) is not None:
        return None
    if x.is_Pow and x.exp.is_Number:
        base = _excess(x.base)
        return None if base is None else base * float(x.exp)
    if not (x.is_Add or x.is_Mul):
        return 0.0
    known = [excess for excess in map(_excess, x.args) if excess is not None]
    if x.is_Add:
        return max(known, default=None)
    return sum(known) if len(known) == len(x.args) else None


def _times_exp(x: sp.Expr, shift: float) -> sp.Expr:
    """x·exp(shift), left unevaluated so that sympy does not split it again."""
    if x.is_Mul and not x.is_number:
        return _product_times_exp(x.args, shift)
    if not shift:
        return x
    if (logarithm := _logarithm(x)) is not None:
        return sp.exp(logarithm + shift, evaluate=False)
    if x.is_Add and not x.is_number:
        return sp.Add(*(_times_exp(term, shift) for term in x.args), evaluate=False)
    if x.is_Pow and x.exp.is_Number and not x.is_number:
        return sp.Pow(_times_exp(x.base, shift / float(x.exp)), x.exp, evaluate=False)
    factor = sp.exp(sp.Float(shift, _DIGITS))
    return (factor * x).evalf(_DIGITS) if x.is_number else sp.Mul(factor, x, evaluate=False)


def _product_times_exp(factors: tuple[sp.Expr, ...], shift: float) -> sp.Expr:
    """Each factor gives up its excess, and the exponentials, joined into one, take it all."""
    excesses = [_excess(x) for x in factors]
    shift += sum(excess or 0.0 for excess in excesses)
    parts = [_times_exp(x, -e) if e else x for x, e in zip(factors, excesses, strict=True)]
    if shift:
        logarithms = [_logarithm(x) for x in parts]
        if exponents := [x for x in logarithms if x is not None]:
            parts = [x for x, other in zip(parts, logarithms, strict=True) if other is None]
            parts.append(sp.exp(sp.Add(*exponents, shift), evaluate=False))
        else:
            taker = excesses.index(None) if None in excesses else 0
            parts[taker] = _times_exp(parts[taker], shift)
    return sp.Mul(*parts, evaluate=False)
