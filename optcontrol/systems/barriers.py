"""The places in the state space where a symbolic field can change with no sign from afar."""

from __future__ import annotations

from collections.abc import Sequence

import sympy as sp

from optcontrol.graph.derivatives import jacobian
from optcontrol.graph.from_sympy import to_program
from optcontrol.graph.nodes import ZERO
from optcontrol.graph.program import Program
from optcontrol.systems.equations import Barrier
from optcontrol.systems.expressions import instances, subexpressions
from optcontrol.systems.jumps import switches_in

MOST_BARRIERS = 32

# Away from a zero of the argument, these or their quotients are flat to rounding.
_LEVELLING = (sp.exp, sp.tanh, sp.cosh, sp.sinh, sp.sech, sp.erf, sp.erfc)


def find_barriers(
    rates: Sequence[sp.Expr],
    inputs: Sequence[sp.Symbol],
    states: range,
    signal_terms: Sequence[sp.Symbol],
) -> list[Barrier] | None:
    """Those that the state or a signal places, or None if they are too many to watch."""
    placing = {*inputs[states.start :], *signal_terms}
    levelling = (x.args[0] for x in instances(subexpressions(rates), *_LEVELLING))
    sharp = (x.argument for x in switches_in(*rates) if not x.periodic)
    found = set()
    for group in (levelling, sharp):
        for argument in group:
            if argument.free_symbols & placing:
                signed = argument if group is sharp else _signed(argument, placing)
                if not signed.has(sp.I):
                    found.add((signed, group is sharp))
                if len(found) > MOST_BARRIERS:
                    return None

    def barrier(argument: sp.Expr, is_sharp: bool) -> Barrier:
        program = to_program([argument], inputs)
        slopes = jacobian(program.outputs, states).entries
        return Barrier(program, Program([sum(map(abs, slopes), ZERO)]), is_sharp)

    return [barrier(*x) for x in sorted(found, key=sp.default_sort_key)]


def _signed(argument: sp.Expr, placing: set[sp.Symbol]) -> sp.Expr:
    """The signed square root of an even power, whose zero then shows however the path bends."""
    factor, rest = argument.as_independent(*argument.free_symbols & placing, as_Add=False)
    base, power = rest.as_base_exp()
    if not (power.is_Integer and power.is_even and power > 0):
        return argument
    return sp.sqrt(abs(factor)) * base * sp.Abs(base, evaluate=False) ** (power // 2 - 1)
