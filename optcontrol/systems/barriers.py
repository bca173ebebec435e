"""The places in the state space where a symbolic field can change with no sign from afar."""

from __future__ import annotations

from typing import NamedTuple

import sympy as sp

from optcontrol.backends.lowering import Program
from optcontrol.systems.equations import Equations, regular
from optcontrol.systems.jumps import switches_in

MOST_BARRIERS = 32

# Away from a zero of the argument, these or their quotients are flat to rounding.
_LEVELLING = (sp.exp, sp.tanh, sp.cosh, sp.sinh, sp.sech, sp.erf, sp.erfc)


class Barrier(NamedTuple):
    """It lies where an argument is near zero, or if it is `sharp`, where that changes sign."""

    argument: Program
    sensitivity: Program
    """The sum of the magnitudes of the argument's slopes by the states."""
    sharp: bool


def barriers_of(equations: Equations) -> list[Barrier] | None:
    """Those that the state or a signal places, or None if they are too many to watch."""
    if Barrier not in equations.cache:
        equations.cache[Barrier] = _find(equations)
    return equations.cache[Barrier]


def _find(equations: Equations) -> list[Barrier] | None:
    own = equations.states[: len(equations.states) - equations.tangents]
    rates, placing = equations.rates[: len(own)], {*own, *equations.signal_terms}
    steep = {_signed(x.args[0], placing) for rate in rates for x in rate.atoms(*_LEVELLING)}
    sharp = {x.argument for rate in rates for x in switches_in(rate) if not x.periodic}
    found = [
        (argument, group is sharp)
        for group in (steep, sharp)
        for argument in group
        if argument.free_symbols & placing and not argument.has(sp.I)
    ]
    if len(found) > MOST_BARRIERS:
        return None

    def sensitivity(argument: sp.Expr) -> sp.Expr:
        slopes = equations.partials([_plain(argument)], own).values()
        return sp.Add(*(sp.Abs(regular(slope), evaluate=False) for slope in slopes))

    return [
        Barrier(equations.lower([argument]), equations.lower([sensitivity(argument)]), is_sharp)
        for argument, is_sharp in sorted(found, key=sp.default_sort_key)
    ]


def _plain(argument: sp.Expr) -> sp.Expr:
    """Without what sympy would leave undifferentiated, or differentiate in the complex plane."""
    argument = argument.replace(sp.UnevaluatedExpr, lambda x: x)
    return argument.replace(sp.Abs, lambda x: x * sp.sign(x, evaluate=False))


def _signed(argument: sp.Expr, placing: set[sp.Symbol]) -> sp.Expr:
    """The signed square root of an even power, whose zero then shows however the path bends."""
    factor, rest = argument.as_independent(*argument.free_symbols & placing, as_Add=False)
    base, power = rest.as_base_exp()
    if not (power.is_Integer and power.is_even and power > 0):
        return argument
    return sp.sqrt(abs(factor)) * base * sp.Abs(base, evaluate=False) ** (power // 2 - 1)
