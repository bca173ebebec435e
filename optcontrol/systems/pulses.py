"""The times at which a symbolic field has a smooth pulse, which a long step could pass over."""

from __future__ import annotations

from collections.abc import Iterator

import sympy as sp

from optcontrol.systems.calculus import derivative
from optcontrol.systems.equations import Equations
from optcontrol.systems.jumps import switches_in

_BELLS_AND_EDGES = (sp.sech, sp.sinc, sp.tanh, sp.erf, sp.erfc, sp.atan)


def _arguments(node: sp.Basic, squeezed: bool = False) -> Iterator[sp.Expr]:
    """Those that vanish at the middle of a bell, or at an edge of a rounded box.

    Powers count only where an exponent or a denominator squeezes them into a bell.
    """
    if isinstance(node, _BELLS_AND_EDGES) or (squeezed and isinstance(node, sp.cosh | sp.exp)):
        yield node.args[0]
    if isinstance(node, sp.Pow):
        if squeezed and node.exp.is_positive:
            yield node.base
        if node.exp.is_negative and isinstance(node.base, sp.Add | sp.cosh):
            squeezed = True
        yield from _arguments(node.base, squeezed)
        yield from _arguments(node.exp, True)
    else:
        for argument in node.args:
            yield from _arguments(argument, squeezed or isinstance(node, sp.exp))


def pulse_centres(equations: Equations, constants: frozenset[sp.Symbol]) -> list[sp.Expr]:
    """In terms of the constant parameters, for the pulses whose argument is linear in time."""
    time, centres = equations.time, []
    timed = [rate for rate in equations.rates if rate.has(time)]
    for argument in dict.fromkeys(x for rate in timed for x in _arguments(rate)):
        if time in argument.free_symbols <= {time, *constants} and not any(switches_in(argument)):
            slope = derivative(argument, time)
            if slope != 0 and not slope.has(time):
                centres.append(-argument.xreplace({time: sp.S.Zero}) / slope)
    return list(dict.fromkeys(centres))
