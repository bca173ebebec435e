"""How the error falls as a method works harder: its observed order, and work against precision."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import sympy as sp

from optcontrol._core.arrays import is_tensor
from optcontrol._core.errors import SolverError
from optcontrol._core.naming import unknown
from optcontrol._core.types import ArrayLike, Span, StateLike
from optcontrol._solve import solve
from optcontrol.analysis.labels import label
from optcontrol.backends.operations import leaves
from optcontrol.integrate.output.solution import Solution
from optcontrol.integrate.posing.schedule import span_ends
from optcontrol.steppers.base import Stepper
from optcontrol.steppers.registry import get_stepper
from optcontrol.systems.callables import System
from optcontrol.systems.hamiltonian import Hamiltonian

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_TOLERANCES = tuple(10.0**-k for k in range(3, 11))
_STEP_COUNTS = tuple(2**k for k in range(17))
_ENOUGH_STEPS = 1024  # from here on, an order that has settled is believed
_TIMING_SECONDS, _MOST_TIMINGS = 0.01, 20

Solver = Callable[..., Solution]


def _flat(state: StateLike) -> np.ndarray:
    parts = (x.numpy(force=True) if is_tensor(x) else x for x in leaves(state))
    return np.concatenate([np.ravel(part) for part in parts])


def _solver(system: System, t_span: Span, y0: StateLike, options: Mapping[str, Any]) -> Solver:
    if taken := sorted({"method", "dt", "rtol"} & options.keys()):
        raise TypeError(f"{taken[0]}= is what this comparison varies, so it is not an option here.")
    return partial(solve, system, t_span, y0, **{"t_eval": np.empty(0), **options})


def _reference(run: Solver, exact: StateLike | None, rtol: float = 1e-13) -> np.ndarray:
    if exact is not None:
        return _flat(exact)
    try:
        return _flat(run(rtol=rtol, atol=1e-3 * rtol, max_steps=None).y_final)
    except SolverError as error:
        error.add_note("This was the reference solve. exact= gives the final state in its place.")
        raise


def _error(solution: Solution, reference: np.ndarray) -> float:
    final = _flat(solution.y_final)
    if final.shape != reference.shape:
        raise ValueError(f"exact has {reference.size} components, but the state has {final.size}.")
    return float(abs(final - reference).max())


def _driven_particle() -> tuple[Hamiltonian, tuple[float, float], list[float]]:
    """Nonlinear and time-dependent, and of a form that every family of methods accepts."""
    t, q, p = sp.symbols("t q p")
    H = p**2 / 2 + sp.exp(q) - q * sp.cos(t)
    return Hamiltonian(H, q=[q], p=[p], time=t), (0.0, 4.0), [0.0, 2.0]


def observed_order(
    method: str | Stepper,
    system: System | None = None,
    t_span: Span | None = None,
    y0: StateLike | None = None,
    *,
    exact: StateLike | None = None,
    **options: Any,
) -> float:
    """The p with which the error at the end falls as dtᵖ, as fixed steps are halved.

    Halving stops when p has settled, or before the error reaches rounding. Methods of order 5 and
    above can reach rounding first, and then read a few tenths off, or more on your own problem.

    Args:
        method: A name from `methods()`, or a `Stepper`.
        system, t_span, y0, options: As for `solve`. By default, H = p²/2 + exp(q) − q cos t.
        exact: The true final state. By default it comes from a solve at a tight tolerance.

    Raises:
        ValueError: If neither happens within 65,536 steps.

    >>> round(oc.observed_order("rk4"))
    4
    """
    stepper = get_stepper(method)
    if system is None and t_span is None and y0 is None:
        system, t_span, y0 = _driven_particle()
    elif system is None or t_span is None or y0 is None:
        raise TypeError("Give all of system, t_span and y0, or none of them.")
    run, (t0, t1) = _solver(system, t_span, y0, options), span_ends(t_span)
    length, reference = float(np.max(np.abs(t1 - t0))), _reference(run, exact)
    doubt = abs(reference - _reference(run, exact, rtol=1e-12)).max()
    errors: list[float] = []
    for count in _STEP_COUNTS:
        try:
            solution = run(method=stepper, dt=length / count or 1.0)
        except SolverError:
            errors.clear()
            continue
        size = max(abs(_flat(state)).max() for state in (reference, solution.y_final))
        rounding = np.finfo(_flat(solution.y_final).dtype).eps * size * (50 + count**0.5)
        if (error := _error(solution, reference)) <= max(rounding, 2 * doubt):
            if len(errors) < 2:
                raise ValueError(
                    f"With {count} steps the error is already down to rounding, so it shows no "
                    "order. Use a harder problem, a longer span or float64."
                )
            return math.log2(errors[-2] / errors[-1])
        errors.append(error)
        orders = -np.diff(np.log2(errors[-4:]))
        if count >= _ENOUGH_STEPS and len(orders) == 3 and np.ptp(orders) < 0.05:
            return float(orders[-1])
    raise ValueError(
        f"The error has not settled into a power of dt after {_STEP_COUNTS[-1]} steps. The problem "
        "may be too stiff for the method, chaotic or not smooth; try a shorter span."
    )


@dataclass(frozen=True)
class Measurement:
    """One solve. If it failed, `failure` says why, and its figures are NaN."""

    method: str
    setting: float
    """Its rtol, or its dt."""
    error: float = math.nan
    """The largest absolute error in the final state."""
    seconds: float = math.nan
    """The best of several warm solves, so without compilation."""
    evaluations: float = math.nan
    steps: float = math.nan
    failure: str | None = None


@dataclass(frozen=True, repr=False)
class WorkPrecision:
    """What `work_precision` measured. It prints as a table.

    >>> table = oc.work_precision(lambda t, y: -y, (0, 1), 1.0, ["heun"], dt=[0.5])
    >>> round(table.measurements[0].error, 3)
    0.023
    """

    varied: str
    """"rtol" or "dt"."""
    measurements: tuple[Measurement, ...]
    """The error and the cost of each method at each setting."""

    def by_method(self) -> dict[str, list[Measurement]]:
        groups: dict[str, list[Measurement]] = {}
        for measurement in self.measurements:
            groups.setdefault(measurement.method, []).append(measurement)
        return groups

    def __repr__(self) -> str:
        width = max(len(name) for name in ("method", *self.by_method()))
        columns = (self.varied, "error", "seconds", "evaluations", "steps")
        lines = ["method".ljust(width) + "".join(f"{name:>13}" for name in columns)]
        for m in self.measurements:
            figures = f"{m.error:13.2e}{m.seconds:13.2e}{m.evaluations:13.0f}{m.steps:13.0f}"
            outcome = f"{'failed':>13}" if m.failure else figures
            lines.append(f"{m.method:{width}}{m.setting:13.3g}{outcome}")
        return "\n".join(lines)

    def plot(self, work: str = "seconds", ax: Axes | None = None) -> Axes:
        """Draw "seconds", "evaluations" or "steps" against the error."""
        from optcontrol.analysis.plotting import plot_work_precision

        if work not in (kinds := ("seconds", "evaluations", "steps")):
            raise ValueError(unknown("kind of work", work, kinds))
        curves = {
            method: [(m.error, getattr(m, work)) for m in measurements if m.error > 0]
            for method, measurements in self.by_method().items()
        }
        return plot_work_precision(curves, work, ax)


def work_precision(
    system: System,
    t_span: Span,
    y0: StateLike,
    methods: Sequence[str | Stepper] | Mapping[str, str | Stepper],
    *,
    rtol: ArrayLike | None = None,
    dt: ArrayLike | None = None,
    exact: StateLike | None = None,
    **options: Any,
) -> WorkPrecision:
    """Solve one problem with several methods and settings, measuring each solve's error and cost.

    The error is the largest absolute one in the final state, and times leave out compilation. A
    solve that fails is a row of the table, with the reason in its `failure`.

    Args:
        system, t_span, y0, options: As for `solve`.
        methods: Whatever `solve` takes as `method`, in a list or by label.
        rtol: The tolerances to try; by default 1e-3, 1e-4, …, 1e-10.
        dt: Fixed steps to try in their place.
        exact: The true final state. By default it comes from a solve at a tight tolerance.

    >>> table = oc.work_precision(lambda t, y: -y, (0, 1), 1.0, ["heun", "rk4"], dt=[0.5, 0.25])
    >>> list(table.by_method())
    ['heun', 'rk4']
    """
    if rtol is not None and dt is not None:
        raise ValueError("Give either the tolerances rtol= or the fixed steps dt=, not both.")
    varied, given = ("rtol", _TOLERANCES if rtol is None else rtol) if dt is None else ("dt", dt)
    settings, labelled = np.ravel(given).astype(float).tolist(), _labelled(methods)
    if not (settings and labelled):
        raise ValueError(f"A comparison needs at least one method and one {varied}.")
    run = _solver(system, t_span, y0, options)
    reference = _reference(run, exact)
    measurements = (
        _measure(name, setting, partial(run, method=method, **{varied: setting}), reference)
        for name, method in labelled.items()
        for setting in settings
    )
    return WorkPrecision(varied, tuple(measurements))


def _labelled(
    methods: Sequence[str | Stepper] | Mapping[str, str | Stepper],
) -> Mapping[str, str | Stepper]:
    if isinstance(methods, Mapping):
        return methods
    labelled: dict[str, str | Stepper] = {}
    for method in [methods] if isinstance(methods, str | Stepper) else methods:
        name = method if isinstance(method, str) else label(get_stepper(method))
        labelled[f"{name} ({len(labelled) + 1})" if name in labelled else name] = method
    return labelled


def _measure(method: str, setting: float, run: Solver, reference: np.ndarray) -> Measurement:
    try:
        solution = run()
    except SolverError as error:
        return Measurement(method, setting, failure=str(error))
    timings: list[float] = []
    while sum(timings) < _TIMING_SECONDS and len(timings) < _MOST_TIMINGS:
        started = time.perf_counter()
        run()
        timings.append(time.perf_counter() - started)
    evaluations, steps = (
        int(np.sum(x)) for x in (solution.stats.evaluations, solution.stats.steps)
    )
    return Measurement(
        method, setting, _error(solution, reference), min(timings), evaluations, steps
    )
