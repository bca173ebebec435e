"""`solve_bvp`."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext

import numpy as np

from optcontrol._core.arrays import as_dict, is_complex, to_host
from optcontrol._core.errors import SolverError
from optcontrol._core.meshes import subdivided
from optcontrol._core.options import checks_options
from optcontrol._core.types import ArrayLike, Span
from optcontrol.bvp import problem as posing
from optcontrol.bvp.collocation import Residuals, collocate
from optcontrol.bvp.estimate import errors, missed_times
from optcontrol.bvp.features import RoughTerms
from optcontrol.bvp.guess import GivenGuess, Guess, as_function, first_state
from optcontrol.bvp.mesh import parts_for, with_breakpoints, with_layers
from optcontrol.bvp.polynomials import Spline
from optcontrol.bvp.problem import (
    Conditions,
    GivenConditions,
    Jacobians,
    Rates,
    TwoPointProblem,
)
from optcontrol.bvp.solution import BoundaryValueSolution
from optcontrol.bvp.traced import TracedField
from optcontrol.integrate.posing.inputs import Inputs, breakpoints_within
from optcontrol.integrate.posing.models import CallableModel, Model
from optcontrol.integrate.posing.options import GivenJacobian, Parameters
from optcontrol.integrate.posing.schedule import span_ends
from optcontrol.integrate.posing.symbolic import SymbolicModel
from optcontrol.systems.callables import System
from optcontrol.systems.layout import FLOAT64
from optcontrol.systems.ode import ODE
from optcontrol.systems.signals import Params

_STAGES = 6
_FIRST_INTERVALS = 10
_FRESH_STARTS = 3  # on ever finer meshes, when Newton's method fails
_RETRIES = 16  # with nodes at the switches, before that
_MOST_REFINEMENTS = 60
_MEMORY = 4e9  # bytes, which set the default of max_intervals
_Parts = tuple[Rates, Jacobians, Conditions, Conditions]


@checks_options
def solve_bvp(
    system: System,
    t_span: Span,
    initial: GivenConditions = None,
    final: GivenConditions = None,
    *,
    guess: GivenGuess = None,
    mesh: ArrayLike | None = None,
    params: Parameters | None = None,
    jacobian: GivenJacobian | None = None,
    vectorized: bool = False,
    breakpoints: ArrayLike | None = None,
    rtol: float = 1e-8,
    atol: ArrayLike | None = None,
    max_intervals: int | None = None,
) -> BoundaryValueSolution:
    """Solve y′ = f(t, y) with conditions at both ends of `t_span`, as many as there are states.

    The method is collocation at six Gauss points an interval (de Boor and Swartz, 1973). The mesh
    is refined until collocation at five points agrees with it everywhere, within the tolerance.
    Time and memory are proportional to the number of intervals, and for n states grow as n³ and n².

    A condition cannot tie the two ends together. For a periodic one, add a constant state that
    equals the value at each end.

    Args:
        system: An `ODE`, or a callable `f(t, y)` on a numpy or torch vector in float64. A pure
            function of numpy arrays is traced and compiled, as in `solve`.
        initial, final: For an `ODE`, a dict {state: value}, or sympy equations or expressions
            that are zero. For a callable, a dict {index: value}, a function `g(y)` that is zero,
            or `Conditions`, which add its Jacobian.
        guess: One state, a state for each time of `mesh`, a function of the time, or an earlier
            solution. For an `ODE` it is optional, and may be a dict of expressions in the time.
        mesh: The times to start from, ends included. Boundary layers are graded unasked.
        params, jacobian, breakpoints: As in `solve`, for one problem and not a batch. By default
            a callable's Jacobian is exact if it is compiled or the guess is a tensor, and otherwise
            comes from differences.
        vectorized: Call `system`, `jacobian` and `guess`, where they are functions, on k points at
            once, with times (k, 1) and states (k, n). Jacobians are then dense, (k, n, n).
        rtol, atol: Keep each component's error within atol + rtol max|y|. atol, which may be given
            by component, defaults to rtol/100.
        max_intervals: Fail beyond this many; by default 50,000, or what fits in about 4 GB.

    Raises:
        SolverError: With the residual and the likely cause.

    >>> x, v = sp.symbols("x v")
    >>> sol = oc.solve_bvp(oc.ODE({x: v, v: -x}), (0, np.pi / 2), {x: 0}, {x: 1})
    >>> round(float(sol[v][0]), 8)
    1.0
    """
    start, end = span_ends(t_span)
    if not (isinstance(start, float) and isinstance(end, float) and start < end):
        raise ValueError(f"t_span must be two numbers, the smaller first, not {t_span}.")
    if not 1e-14 <= rtol < 1:
        raise ValueError(f"rtol must be at least 1e-14 and below 1, not {rtol}.")
    posed = (start, end), (initial, final), as_dict(params, "params"), jacobian
    model, parts, rough = (
        _symbolic(system, *posed)
        if isinstance(system, ODE)
        else _callable(system, *posed, guess, vectorized)
    )
    atol, size = model.flat_tolerance(rtol / 100 if atol is None else atol), len(model.y0)
    if not ((atol >= 0) & (atol < np.inf)).all():
        raise ValueError(f"atol must be finite and not negative, not {atol}.")
    problem = TwoPointProblem(rtol, np.maximum(atol, 1e-150), *parts)
    if max_intervals is None:
        max_intervals = int(min(50_000, _MEMORY / (100 * size**2)))
    mesh = _first_mesh(mesh, guess, start, end)
    pulses = Inputs(model).pulses(start, end) if isinstance(model, SymbolicModel) else None
    times = breakpoints, model.jumps(start, end), pulses
    known = breakpoints_within(start, end, model.signals, *times)

    no_graph = nullcontext if model.layout.ops.xp is np else model.layout.ops.xp.no_grad
    with np.errstate(all="ignore"), no_graph():
        function = as_function(guess, mesh, size, system, problem, vectorized)
        first, last = function(np.array([start, end]))
        counts = len(problem.initial.values(first)), len(problem.final.values(last))
        if sum(counts) != size:
            raise ValueError(
                f"{size} states need {size} conditions, but there are {counts[0]} at the start "
                f"and {counts[1]} at the end."
            )
        mesh = with_layers(with_breakpoints(mesh, known), known, problem, function)
        if len(mesh) > max_intervals + 1:
            raise ValueError(
                f"The first mesh has {len(mesh) - 1} intervals, but max_intervals is "
                f"{max_intervals} for {size} states. Raise it if there is the memory."
            )
        path, error = _refine(problem, rough, function, mesh, max_intervals)
        *_, at_start, at_end = Residuals.of(problem, path)
    residual = float(abs(np.concatenate([at_start, at_end])).max())
    return BoundaryValueSolution(path.mesh, error, residual, path, model)


def _symbolic(
    system: ODE,
    span: tuple[float, float],
    ends: Sequence[GivenConditions],
    params: Params,
    jacobian: GivenJacobian | None,
) -> tuple[Model, _Parts, RoughTerms]:
    if jacobian is not None:
        raise ValueError("A symbolic system's Jacobian is derived; leave jacobian= out.")
    written = [posing.written_conditions(system, given) for given in ends]
    inputs, equations = Inputs.of(system, params, [*written[0], *written[1]]), system.equations
    initial, final = [
        posing.symbolic_conditions(equations, group, inputs, t)
        for group, t in zip(written, span, strict=True)
    ]
    parts = (*posing.symbolic_field(equations, inputs), initial, final)
    return inputs.model.on(FLOAT64), parts, RoughTerms.of_formula(equations, inputs)


def _callable(
    system: System,
    span: tuple[float, float],
    ends: Sequence[GivenConditions],
    params: Parameters,
    jacobian: GivenJacobian | None,
    guess: GivenGuess,
    vectorized: bool,
) -> tuple[Model, _Parts, RoughTerms]:
    state = first_state(guess, np.full((1, 1), span[0]) if vectorized else span[0])
    if is_complex(state):
        raise TypeError("The guess is complex. Split the state into real and imaginary parts.")
    state = state.astype(float) if isinstance(state, np.ndarray) else state.detach().double()
    model = CallableModel.of(system, state, params, (), 0, jacobian)
    initial, final = [posing.callable_conditions(model, given) for given in ends]
    if vectorized:
        field = posing.vectorized_field(system, model.layout.ops, params, jacobian)
        called = CallableModel.of(system, state[None], params, (), 1, jacobian)
    else:
        field, called = posing.callable_field(model), model
    if not (traced := TracedField.of(called, *field)):
        return model, (*field, initial, final), RoughTerms()
    parts = traced.rates, field[1] if jacobian else traced.jacobians, initial, final
    return model, parts, RoughTerms.of_function(traced.equations.rates, traced.data)


def _first_mesh(given: ArrayLike | None, guess: GivenGuess, start: float, end: float) -> np.ndarray:
    if given is None:
        if isinstance(guess, BoundaryValueSolution) and (*guess.mesh[[0, -1]],) == (start, end):
            return guess.mesh
        return np.linspace(start, end, _FIRST_INTERVALS + 1)
    mesh = np.array(to_host(given, "mesh"))
    if mesh.ndim != 1 or len(mesh) < 2 or not (np.diff(mesh) > 0).all():
        raise ValueError("mesh must be two or more times that increase strictly.")
    if abs(mesh[[0, -1]] - (start, end)).max() > 4 * np.spacing(max(-start, end)):
        raise ValueError(f"mesh runs from {mesh[0]} to {mesh[-1]}, not from {start} to {end}.")
    mesh[[0, -1]] = start, end
    return mesh


def _refine(
    problem: TwoPointProblem, terms: RoughTerms, guess: Guess, mesh: np.ndarray, max_intervals: int
) -> tuple[Spline, np.ndarray]:
    """The solution, and the error of each component."""
    latest, fresh_starts, retries, met = guess, 0, 0, ""
    for _ in range(_MOST_REFINEMENTS + _RETRIES):
        rough, failure = path, _ = collocate(problem, Spline.through(latest, mesh, _STAGES - 1))
        if not failure:
            path, failure = collocate(problem, Spline.through(rough, mesh, _STAGES))
        if failure and retries < _RETRIES and 0 < len(times := terms.switches(path)) < len(mesh):
            # A Gauss point on a switch can leave the equations with no solution.
            met, latest, retries = met or terms.first_met(path), path, retries + 1
            mesh = with_breakpoints(mesh, np.union1d(mesh[[0, -1]], times))
            continue
        if failure:
            latest, parts = guess, np.full(len(mesh) - 1, 3)
            fresh_starts += 1
            if fresh_starts > _FRESH_STARTS or parts.sum() > max_intervals:
                raise SolverError(
                    f"The boundary-value solve failed: {failure}. The largest residual is "
                    f"{Residuals.of(problem, path).largest():.3g}. The conditions may allow no "
                    "solution, or no isolated one. Otherwise give a better guess=, such as the "
                    "solution of an easier problem, or loosen rtol= if rounding is the limit."
                    + (met or terms.first_met(path))
                )
        else:
            overall, local = errors(problem, path, rough)
            latest, worst, where = path, overall.max(), float(mesh[local.argmax()])
            if worst <= 1:
                if not len(missed := missed_times(problem, path, terms.times(path))):
                    return path, overall * problem.tolerance(path.largest())
                met, where = met or terms.first_met(path), float(missed[0])
                mesh, worst = with_breakpoints(mesh, np.union1d(mesh[[0, -1]], missed)), np.inf
            parts = parts_for(local, _STAGES) if worst < np.inf else np.ones(len(mesh) - 1, int)
            if parts.sum() > max_intervals:
                break
        mesh = np.unique(subdivided(mesh, parts))
    raise SolverError(
        f"The boundary-value solve failed: on {len(mesh) - 1} intervals the error is still "
        f"{worst:.3g} times the tolerance, and is made mostly near t = {where:.6g}. The "
        f"largest residual is {Residuals.of(problem, path).largest():.3g}. The problem "
        "may have no solution, or a singular one. If the field jumps there, name the time "
        "in breakpoints=; otherwise loosen rtol= or raise max_intervals=."
        + (met or terms.first_met(path)),
        where,
    )
