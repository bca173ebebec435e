"""Refusing a path that crosses a jump of the Lagrangian, where a minimiser has a corner."""

import numpy as np
import sympy as sp
from sympy.core.function import AppliedUndef

import optcontrol as oc
from learning_laws.laws.impulses import TIME_OFFSET, generic, is_jump
from learning_laws.minimizer.jump_search import jump_times
from learning_laws.minimizer.path import Path
from learning_laws.minimizer.problem import Problem
from learning_laws.potential import V
from optcontrol.arguments import to_host
from optcontrol.calculus import Jet, may_jump, name_of


def require_no_crossing(problem: Problem, path: Path) -> None:
    """Refuse a path along which a written Lagrangian jumps with the coordinates."""
    jet, time = Jet(problem.action.coordinates), problem.action.time
    lagrangian = jet.to_symbols(problem.action.lagrangian)
    positions = [jet.symbol(q) for q in jet.coordinates]
    if lagrangian.has(V) or not may_jump(lagrangian, positions):
        return
    signals = {name_of(x): signal for x, signal in problem.inputs.items()}
    inputs = [x for x in lagrangian.atoms(sp.Symbol, AppliedUndef) if name_of(x) in signals]
    variables = [time, *inputs, *positions]
    function = oc.Function(generic(lagrangian, set(variables)), variables)

    def value(t: float, weights_at: float) -> float:
        known = [signals[name_of(x)](t) for x in inputs]
        return function(t, *known, *to_host(path(weights_at)).ravel()).item()

    for t in jump_times(lambda t: value(t, t), *problem.span).tolist():
        offset = 1000 * TIME_OFFSET * max(map(abs, problem.span))
        sides = np.clip(t + offset * np.array([-1, 1, -100, 100]), *problem.span)
        if is_jump(*(value(t, side) for side in sides)):
            raise oc.SolverError(
                f"At {time} = {t:.4g} the path crosses a jump of the Lagrangian in the weights, "
                "which derivatives cannot judge. Round the jump off, for example with tanh."
            )
