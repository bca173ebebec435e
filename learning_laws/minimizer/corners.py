"""Refusing actions whose minimisers have corners.

Where the momentum h ∂L/∂q̇ jumps in time, or L jumps with q, the velocity jumps too (Weierstrass
and Erdmann). The law holds on each side and says nothing of that, so its smooth solution is wrong.
"""

import numpy as np
import sympy as sp
from sympy.core.function import AppliedUndef

import optcontrol as oc
from learning_laws.minimizer.path import Path
from learning_laws.minimizer.problem import Problem
from learning_laws.minimizer.scan import jump_times
from learning_laws.potential import V
from optcontrol.backends.lowering import Program
from optcontrol.control.inputs import evaluate
from optcontrol.integrate.schedule import to_host
from optcontrol.systems.euler_lagrange import Jet
from optcontrol.systems.jumps import Jumps, switches_in
from optcontrol.systems.ode import name_of

_DIGITS = 40
_HAIR, _ROUNDING = 1e-14, 1e-10  # of the time, and of a value


def require_continuous_momenta(problem: Problem) -> None:
    action, (start, end) = problem.action, problem.span
    jet, time = Jet(action.coordinates), action.time
    for condition in problem.law.boundary_conditions:
        momentum = action.kernel * jet.to_symbols(condition)
        if inputs := [x for x in momentum.atoms(AppliedUndef) if x.func != V]:
            raise ValueError(
                f"the input {inputs[0]} is in the kernel or the kinetic energy, where the law "
                "needs its derivatives. Write it there as an expression in the time"
            )
        if momentum.has(V) or not any(switches_in(momentum)):
            continue
        momentum = _generic(momentum, {time})
        jumps = Jumps(oc.ODE({sp.Dummy(): momentum}, time=time).equations, frozenset())
        hair = _HAIR * max(abs(start), abs(end))
        for instant in jumps.times([], start + hair, end - hair).ravel().tolist():
            sides = (sp.Float(instant + k * hair, _DIGITS) for k in (-1, 1, -100, 100))
            if _jumps(*(momentum.subs(time, t) for t in sides)):
                raise ValueError(
                    f"the momentum jumps at {time} = {instant:g}, so the minimiser has a corner "
                    "there, which minimize does not find. Make the kernel and the kinetic energy "
                    "smooth in time; the potential may jump"
                )


def require_no_crossing(problem: Problem, path: Path) -> None:
    """Refuse a path along which a written Lagrangian jumps with the coordinates."""
    jet, time = Jet(problem.action.coordinates), problem.action.time
    lagrangian = jet.to_symbols(problem.action.lagrangian)
    positions = [jet.symbol(q) for q in jet.coordinates]
    steps = (x.argument for x in switches_in(lagrangian) if not x.continuous)
    if lagrangian.has(V) or not any(x.has(*positions) for x in steps):
        return
    signals = {name_of(x): signal for x, signal in problem.inputs.items()}
    inputs = [x for x in lagrangian.atoms(sp.Symbol, AppliedUndef) if name_of(x) in signals]
    variables = [time, *inputs, *positions]
    program = Program([_generic(lagrangian, set(variables))], variables)

    def value(t: float, weights_at: float) -> float:
        known = [signals[name_of(x)](t) for x in inputs]
        return evaluate(program, [t, *known, *to_host(path(weights_at)).ravel()]).item()

    for t in jump_times(lambda t: value(t, t), *problem.span).tolist():
        hair = 1000 * _HAIR * max(map(abs, problem.span))
        sides = np.clip(t + hair * np.array([-1, 1, -100, 100]), *problem.span)
        if _jumps(*(value(t, side) for side in sides)):
            raise oc.SolverError(
                f"At {time} = {t:.4g} the path crosses a jump of the Lagrangian in the weights, "
                "which derivatives cannot judge. Round the jump off, for example with tanh."
            )


def _generic(expression: sp.Expr, kept: set[sp.Expr]) -> sp.Expr:
    """With numbers of no special kind for the other symbols."""
    others = sorted(expression.free_symbols - kept, key=str)
    return expression.subs({x: 1 / sp.sqrt(k + 5.0) for k, x in enumerate(others)})


def _jumps(before: float, after: float, earlier: float, later: float) -> bool:
    """Only across a jump is the change as large over a far shorter time."""
    return bool(abs(after - before) > abs(later - earlier) / 2 + _ROUNDING * abs(before))
