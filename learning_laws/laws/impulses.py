"""Refusing actions whose laws would need an impulse.

Where the momentum h ∂L/∂q̇ jumps in time, the velocity of a stationary path jumps too (Weierstrass
and Erdmann). The law holds on each side and says nothing of that, so its smooth solution is wrong.
"""

import numpy as np
import sympy as sp
from sympy.core.function import AppliedUndef

from optcontrol.calculus import may_jump, switching_times

TIME_OFFSET = 1e-14  # of the time
_ROUNDING = 1e-10  # of a value
_DIGITS = 40
# With no span, the first switches after t = 0 stand for all of them.
_FIRST_SWITCHES = 20
_HORIZONS = (1.0, 1e3, 1e6, 1e9)


def require_continuous(
    momentum: sp.Expr, time: sp.Symbol, span: tuple[float, float] | None
) -> None:
    """Of a momentum in a jet's symbols, the kernel included."""
    if momentum.has(AppliedUndef) or not may_jump(momentum, [time]):
        return
    momentum = generic(momentum, {time})
    for instant in _times_to_check(momentum, time, span).tolist():
        offset = TIME_OFFSET * (abs(instant) or 1.0)
        sides = (sp.Float(instant + k * offset, _DIGITS) for k in (-1, 1, -100, 100))
        if is_jump(*(momentum.subs(time, t) for t in sides)):
            raise ValueError(
                f"The momentum jumps at {time} = {instant:g}, so a stationary path has a corner "
                "there, which no differential equation gives. Make the kernel and the kinetic "
                "energy continuous in time, or give a t_span on one side. The potential may jump."
            )


def _times_to_check(
    momentum: sp.Expr, time: sp.Symbol, span: tuple[float, float] | None
) -> np.ndarray:
    if span is not None:
        offset = TIME_OFFSET * max(map(abs, span))
        return switching_times(momentum, time, (span[0] + offset, span[1] - offset))
    for horizon in _HORIZONS:
        if len(times := switching_times(momentum, time, (TIME_OFFSET, horizon))) >= _FIRST_SWITCHES:
            break
    return times[:_FIRST_SWITCHES]


def generic(expression: sp.Expr, kept: set[sp.Expr]) -> sp.Expr:
    """With numbers of no special kind for the other symbols."""
    others = sorted(expression.free_symbols - kept, key=str)
    return expression.subs({x: 1 / sp.sqrt(k + 5.0) for k, x in enumerate(others)})


def is_jump(before: float, after: float, earlier: float, later: float) -> bool:
    """Only across a jump is the change as large over a far shorter time."""
    return bool(abs(after - before) > abs(later - earlier) / 2 + _ROUNDING * abs(before))
