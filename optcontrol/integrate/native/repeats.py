"""Solving a symbolic system again from another initial state, or with other parameters.

That is the inner loop of a fit or of shooting. Posing the problem anew would cost such a solve as
much as a hundred compiled steps, so the last one that a system had is kept.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from optcontrol.integrate.posing.models import Compiled
from optcontrol.integrate.posing.options import Options
from optcontrol.integrate.posing.problem import Problem, has_small_component
from optcontrol.integrate.run import Run, Show
from optcontrol.systems.layout import FLOAT64

if TYPE_CHECKING:
    from optcontrol.integrate.posing.symbolic import SymbolicModel
    from optcontrol.systems.ode import ODE

_PLAIN = frozenset({type(None), bool, int, float, str, bytes, np.float64})
_REAL = frozenset({float, np.float64})
_SEQUENCES = (tuple, list)
_TIMES, _PARAMS = map(Options._fields.index, ("t_eval", "params"))
_MOST_TIMES = 1000


class _Last(NamedTuple):
    key: list[Hashable]
    problem: Problem
    model: SymbolicModel
    run: Callable[[Problem, Compiled, Show], Run]


def _key(t_span: object, options: Options) -> list[Hashable] | None:
    """The span and the options but `params`, if they are all plain numbers and names."""
    key: list[Any] = [*options]
    times = options.t_eval
    key[_TIMES], key[_PARAMS] = times is None, None
    if type(times) is np.ndarray and times.size <= _MOST_TIMES:
        key += times.tobytes(), times.dtype.str, times.ndim
    elif type(times) in _SEQUENCES and len(times) <= _MOST_TIMES:
        key += times
    elif times is not None:
        return None
    if not isinstance(t_span, _SEQUENCES):
        return None
    key += *t_span, len(t_span)
    return key if _PLAIN.issuperset(map(type, key)) else None


def remember(problem: Problem, t_span: object, run: Run) -> None:
    """Keep a problem in which the numbers of the state and the parameters shape nothing else."""
    model: SymbolicModel = problem.model  # type: ignore[assignment]
    layout, options = model.layout, problem.options
    if run.backend != "llvm" or layout.batch or layout.ops is not FLOAT64 or model.calls_python:
        return
    plain = model.equations is model.system.equations and model.equations.autonomous
    if (
        plain
        and not (options.progress or problem.variables)
        and (key := _key(t_span, options)) is not None
    ):
        from optcontrol.integrate.native.compiled import run_compiled

        times = None if problem.times is None else problem.times.copy()
        model.equations.cache[_Last] = _Last(
            key, problem._replace(times=times), model, run_compiled
        )


def repeat(system: ODE, t_span: object, y0: object, options: Options) -> tuple[Problem, Run] | None:
    """None unless the call differs from the system's last in those numbers alone."""
    equations = system.equations
    last: _Last | None = equations.cache.get(_Last)
    if last is None or _key(t_span, options) != last.key:
        return None
    _, (_, plan, settings, segments, times, *_), like, run = last
    values = {} if options.params is None else options.params
    if type(y0) in _SEQUENCES and _REAL.issuperset(map(type, y0)):  # type: ignore[call-overload]
        y0 = np.array(y0)
    if not (
        type(y0) is np.ndarray
        and y0.dtype is FLOAT64.dtype
        and y0.shape == like.y0.shape
        and type(values) is dict
        and values.keys() == like.values.keys()
        and _REAL.issuperset(map(type, values.values()))
    ):
        return None
    model = type(like)(system, equations, like.layout, y0, values.copy(), (), (), like.mass_matrix)
    if options.atol is None and plan.adaptive and has_small_component(model) != plan.scale_atol:
        return None
    times = None if times is None else times.copy()
    problem = Problem(model, plan, settings, segments, times, options)
    parameters = [*map(values.__getitem__, equations.parameters)]
    return problem, run(problem, Compiled(equations.graph, parameters), None)
