"""Refusing a path that meets a switch of the Lagrangian which its law cannot judge.

Where the Lagrangian or a momentum jumps with the weights, a minimiser has a corner (Weierstrass and
Erdmann). And a path that rests on a concave kink is stationary only because sign(0) is 0.
"""

from collections.abc import Callable
from functools import partial
from typing import NoReturn

import numpy as np
import sympy as sp
from sympy.core.function import AppliedUndef

import optcontrol as oc
from learning_laws.laws.impulses import generic, is_jump, switches_of
from learning_laws.minimizer.guesses import Guess
from learning_laws.minimizer.problem import Problem
from learning_laws.potential import V
from optcontrol.calculus import Jet, gradient, name_of, switching_times

_NUDGES = 1e-11 * np.array([-1, 1, -100, 100])[:, None, None]  # of each variable's size

Terms = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""From times (k,) and variables (…, k, n) to the Lagrangian and then any momenta, (…, k, terms)."""


def require_no_corner(problem: Problem, path: Guess) -> None:
    """The path's mesh must be fine enough to interpolate on."""
    _check_formula(problem, path)
    if (loss := problem.loss) is not None:
        known = problem.own_motion.options["breakpoints"]
        switches = loss.jumps(*problem.span, path.weights, known)
        _check(lambda t, q: loss.values(t, q)[..., None], switches, path, path.weights)


def _check_formula(problem: Problem, path: Guess) -> None:
    jet, time = Jet(problem.action.coordinates), problem.action.time
    lagrangian = jet.to_symbols(problem.action.lagrangian).replace(V, lambda *_: sp.S.One)
    orders = jet.variables(lagrangian)
    lagrangian = sp.Add(*(x for x in sp.Add.make_args(lagrangian) if x.has(*orders)))
    if (switches := switches_of(lagrangian, list(orders))) == 0:
        return
    given = {name_of(x): signal for x, signal in problem.inputs.items() if callable(signal)}
    read = lagrangian.atoms(sp.Symbol, AppliedUndef)
    signals = {x: given[name_of(x)] for x in read if name_of(x) in given}
    lagrangian, switches = generic(sp.Tuple(lagrangian, switches), {time, *signals, *orders})
    momenta = gradient(lagrangian, [x for x, (_, order) in orders.items() if order])
    function = oc.Function([lagrangian, *momenta], [time, *signals, *orders])

    def terms(t: np.ndarray, values: np.ndarray) -> np.ndarray:
        return function(t, *(x(t) for x in signals.values()), *np.moveaxis(values, -1, 0))

    rows, columns = np.transpose([(k, jet.coordinates.index(q)) for q, k in orders.values()])
    # The highest derivative in the Lagrangian of an action with ε = 0 may not be a state.
    samples = np.pad(path.derivatives(path.mesh), [(0, 0), (0, rows.max()), (0, 0)])
    for weight in range(0, samples.shape[-1], len(jet.coordinates)):
        along = [oc.Signal(path.mesh, x, "cubic") for x in samples[:, rows, weight + columns].T]
        inputs = signals | dict(zip(orders, along, strict=True))
        params = {x: signal for x, signal in inputs.items() if switches.has(x)}
        times = switching_times(switches, time, problem.span, params)
        _check(terms, times, path, partial(_columns, along))


def _columns(signals: list[oc.Signal], t: np.ndarray) -> np.ndarray:
    return np.transpose([x(t) for x in signals])


def _check(
    terms: Terms, switches: np.ndarray, path: Guess, along: Callable[[np.ndarray], np.ndarray]
) -> None:
    """Nudge the variables each way at the ends and at each switch, with the time held."""
    times, sizes = np.union1d(switches, path.mesh[[0, -1]]), abs(along(path.mesh)).max(0)
    direction = np.random.default_rng(0).uniform(0.5, 1, len(sizes)) * np.where(sizes, sizes, 1)
    points = along(times)
    jumps = is_jump(*terms(times, points + _NUDGES * direction))
    jumps[0, 1:] = False  # the start is given, so its momentum is free
    for k, term in np.argwhere(jumps)[:1]:
        _refuse(times[k], f"crosses a jump of the {'momentum' if term else 'Lagrangian'}")
    steps = 1e3 * np.append(_NUDGES, 0)[:, None, None] * direction
    values = terms(times[-1:], points[-1] + steps)[:, 0, 0]
    near, far = (values[:4] - values[4]).reshape(2, 2).sum(1)
    if near < min(far / 200, -1e-13 * abs(values[4])):
        _refuse(times[-1], "rests on a concave kink of the Lagrangian")


def _refuse(t: float, event: str) -> NoReturn:
    raise oc.SolverError(
        f"At t = {t:.4g} the path {event} in the weights, which derivatives cannot judge. Round it "
        "off, for example with tanh, or give a guess= that keeps away from it."
    )
