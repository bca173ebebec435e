"""Checking what a user gives: parameters and their values, spans, weights and methods."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from typing import TypeAlias

import numpy as np
import sympy as sp
import torch
from numpy.typing import ArrayLike

import optcontrol as oc
from optcontrol.arguments import as_array, span_ends, to_host, unknown

Key: TypeAlias = sp.Basic | str
"""A symbol or a function of the time, or its name."""
Numbers: TypeAlias = Mapping[Key, sp.Expr | float]
Inputs: TypeAlias = Mapping[Key, sp.Expr | float | oc.Signal]
GivenGuess: TypeAlias = ArrayLike | Callable[[float], ArrayLike]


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


def forward_span(t_span: tuple[float, float]) -> tuple[float, float]:
    start, end = span_ends(t_span)
    if not (isinstance(start, float) and isinstance(end, float) and start < end):
        raise ValueError(f"t_span must be two numbers, the smaller first, not {t_span}.")
    return start, end


def weights_of(name: str, given: ArrayLike, shape: tuple[int, ...]) -> np.ndarray:
    """Finite real numbers, broadcast to the shape and flattened."""
    array = as_array(given)
    is_complex = array.is_complex() if torch.is_tensor(array) else np.iscomplexobj(array)
    if is_complex or not np.isfinite(values := to_host(array)).all():
        raise ValueError(f"{name} must be real and finite.")
    fits = values.squeeze().shape in (tuple(n for n in shape if n != 1), (math.prod(shape),))
    if values.ndim and not fits:
        raise ValueError(f"{name} has shape {values.shape}, where {tuple(shape)} is needed.")
    return np.broadcast_to(values.ravel(), math.prod(shape))


def stepper_for(method: str | oc.Stepper) -> oc.Stepper:
    """The stepper, if it can run a law."""
    stepper = oc.get_stepper(method)
    if stepper.traits.splitting:
        raise ValueError(
            f"The method {method} needs a Hamiltonian's positions and momenta, which a law "
            "does not have. Use 'imex_euler', or 'implicit_midpoint' for a symplectic method."
        )
    return stepper
