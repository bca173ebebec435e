"""Refusing actions whose laws would need an impulse.

Where the momentum h ∂L/∂q̇ jumps in time, the velocity of a stationary path jumps too (Weierstrass
and Erdmann). The law holds on each side and says nothing of that, so its smooth solution is wrong.
"""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np
import sympy as sp
from sympy.core.function import AppliedUndef

from optcontrol.calculus import may_jump, switching_times

_OFFSET = 1e-14  # of the time
_ROUNDING = 1e-10  # of a value
_DIGITS = 40
_KINKED = (sp.Abs, sp.Max, sp.Min, sp.atan2)
# With no span, the first switches after t = 0 stand for all of them.
_FIRST_SWITCHES = 20
_HORIZONS = (1.0, 1e3, 1e6, 1e9)

Values = TypeVar("Values", sp.Expr, np.ndarray)


def require_continuous(
    momentum: sp.Expr, time: sp.Symbol, span: tuple[float, float] | None
) -> None:
    """Of a momentum in a jet's symbols, the kernel included."""
    if momentum.has(AppliedUndef) or (switches := switches_of(momentum, [time])) == 0:
        return
    momentum, switches = generic(sp.Tuple(momentum, switches), {time})
    for instant in _times_to_check(switches, time, span).tolist():
        offset = _OFFSET * (abs(instant) or 1.0)
        sides = (sp.Float(instant + k * offset, _DIGITS) for k in (-1, 1, -100, 100))
        if is_jump(*(momentum.subs(time, t) for t in sides)):
            raise ValueError(
                f"The momentum jumps at {time} = {instant:g}, so a stationary path has a corner "
                "there, which no differential equation gives. Make the kernel and the kinetic "
                "energy continuous in time, or give a t_span on one side. The potential may jump."
            )


def _times_to_check(
    switches: sp.Expr, time: sp.Symbol, span: tuple[float, float] | None
) -> np.ndarray:
    if span is not None:
        offset = _OFFSET * max(map(abs, span))
        return switching_times(switches, time, (span[0] + offset, span[1] - offset))
    for horizon in _HORIZONS:
        if len(times := switching_times(switches, time, (_OFFSET, horizon))) >= _FIRST_SWITCHES:
            break
    return times[:_FIRST_SWITCHES]


def switches_of(expression: sp.Expr, variables: Sequence[sp.Expr]) -> sp.Expr:
    """What changes branch wherever it can jump or have a kink in the variables, or else 0.

    It can also do so where a divisor or a radicand vanishes, as atan(1/x) and √(x²) do.
    """
    found = []
    for x in (x for x in expression.atoms(sp.Function, sp.Pow, *_KINKED) if x.has(*variables)):
        if x.is_Pow and x.base.has(*variables) and not (x.exp.is_Integer and x.exp > 0):
            found += [x, abs(sp.UnevaluatedExpr(x.base))]
        elif isinstance(x, _KINKED) or may_jump(x, variables):
            found.append(x)
    return sp.Add(*found)


def generic(expressions: sp.Tuple, kept: set[sp.Expr]) -> sp.Tuple:
    """With numbers of no special kind for the other symbols and inputs."""
    others = sorted(expressions.atoms(sp.Symbol, AppliedUndef) - kept, key=str)
    return expressions.xreplace({x: 1 / sp.sqrt(k + 5.0) for k, x in enumerate(others)})


def is_jump(before: Values, after: Values, earlier: Values, later: Values) -> Values:
    """Only across a jump is the change larger than over the far longer stretches beside it."""
    beside = abs(later - after) + abs(before - earlier)
    return abs(after - before) > beside + _ROUNDING * abs(before)
