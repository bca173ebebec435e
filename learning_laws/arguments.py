"""Checking what a user gives: parameters and their values, spans and weights."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import sympy as sp
import torch

from optcontrol.arguments import as_array, span_ends, to_host, unknown

if TYPE_CHECKING:
    from learning_laws.action import Action


def named(key: object, parameters: Iterable[sp.Symbol]) -> sp.Symbol:
    """The parameter that a symbol or a name means. A lookalike, which matches nothing, raises."""
    by_name = {symbol.name: symbol for symbol in parameters}
    if (symbol := by_name.get(getattr(key, "name", key))) is None:
        raise ValueError(unknown("parameter", key, sorted(by_name)))
    if not isinstance(key, str) and key != symbol:
        raise ValueError(f"The parameter is {sp.srepr(symbol)}, not {sp.srepr(key)}.")
    return symbol


def exact(expression: sp.Expr) -> sp.Expr:
    """Read each float as the fraction it was written for, so that 0.1 cancels exactly."""
    return expression.xreplace({x: sp.Rational(repr(float(x))) for x in expression.atoms(sp.Float)})


def real_number(name: str, value: object, hint: str = "") -> sp.Expr:
    """A finite real number or a symbolic expression, made `exact`."""
    try:
        number = sp.sympify(value, strict=True)
    except sp.SympifyError:
        number = None
    if not isinstance(number, sp.Expr):
        raise TypeError(f"{name} must be a number or a sympy expression, not {value!r}.")
    if number.is_number and not number.is_real:
        raise ValueError(f"{name} must be real and finite, not {value}{hint}.")
    return exact(number)


def forward_span(t_span: Any) -> tuple[float, float]:
    start, end = span_ends(t_span)
    if not (isinstance(start, float) and isinstance(end, float) and start < end):
        raise ValueError(f"t_span must be two numbers, the smaller first, not {t_span}.")
    return start, end


def weights_of(name: str, given: Any, shape: tuple[int, ...]) -> np.ndarray:
    """Finite real numbers, broadcast to the shape and flattened."""
    array = as_array(given)
    is_complex = array.is_complex() if torch.is_tensor(array) else np.iscomplexobj(array)
    if is_complex or not np.isfinite(values := to_host(array)).all():
        raise ValueError(f"{name} must be real and finite.")
    fits = values.squeeze().shape in (tuple(n for n in shape if n != 1), (math.prod(shape),))
    if values.ndim and not fits:
        raise ValueError(f"{name} has shape {values.shape}, where {tuple(shape)} is needed.")
    return np.broadcast_to(values.ravel(), math.prod(shape))


def with_numbers(action: Action, numbers: Mapping[Any, Any]) -> Action:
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
