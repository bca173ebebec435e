"""`fit`."""

from __future__ import annotations

import warnings
from collections.abc import Hashable, Mapping, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np

from optcontrol._core.errors import SolverError, TracingError
from optcontrol._core.naming import unknown
from optcontrol.fitting.descent import Minimum, descend
from optcontrol.fitting.multistart import best_of_starts
from optcontrol.fitting.objective import Objective
from optcontrol.fitting.posing.arguments import pose_experiments
from optcontrol.fitting.posing.experiment import ByColumn, Experiment, Table
from optcontrol.fitting.posing.setup import Setup
from optcontrol.fitting.posing.unknowns import Box, Unknowns
from optcontrol.fitting.result import Fit, FittedExperiment
from optcontrol.fitting.uncertainty import Uncertainty, described
from optcontrol.graph.nodes import TooLargeError
from optcontrol.integrate.posing.options import Options

if TYPE_CHECKING:
    from optcontrol._core.types import Key
    from optcontrol.integrate.posing.options import EventLike, Parameters
    from optcontrol.systems.callables import System

_STARTS = {"llvm": 16, "numpy": 6}
_UNEXPLAINED = 0.05  # of the data's variation; a minimum that leaves more may be a local one
_OWN_TO_A_SOLVE = {"t_eval", "dense", "gradient", "sensitivities", "on_failure", "progress"}
_OWN_TO_A_SOLVE |= {"batch_dims", "lanes", "executor", "chunks"}
_PASSED_ON = [name for name in Options._fields if name not in _OWN_TO_A_SOLVE]


def fit(
    system: System,
    data: Table | Sequence[Table | Experiment],
    y0: object = None,
    *,
    params: Parameters | None = None,
    observe: Mapping[Key, object] | Sequence[Key] | None = None,
    weights: ByColumn | None = None,
    sigma: ByColumn | None = None,
    events: EventLike | Sequence[EventLike] | None = None,
    t0: float | None = None,
    time: Hashable = None,
    starts: int | None = None,
    seed: int = 0,
    **options: Any,
) -> Fit:
    """Estimate each `Free` among the parameters and initial values from measurements.

    It minimises Σ w (model − data)² within the bounds, with the Jacobian from the sensitivities.
    The descent is scipy's Levenberg–Marquardt method, and its trust-region reflective one at a
    bound. It steps back from a point where the solve fails or needs 30 times the steps.

    A function that stays eager, the field or an observed one, is fitted with differences of whole
    solves. That takes some hundred times as long, and `eager_reason` says why. States must be real.

    Args:
        system: An `ODE`, a `DAE`, or a function `f(t, y, **params)` of numpy arrays.
        data: A dict, a DataFrame or a structured array with a column of times and one for each
            observed quantity, or a list of those or of `Experiment`s. Times may repeat and come in
            any order, and NaN, None and NA are gaps. A column's key is an expression or a state's
            name. For a function it is an index into the state, "y" for all of it, or a function
            `g(t, y, **params)`. An observed quantity may have parameters of its own.
        y0: As for `solve`, with `Free` for what is unknown. An `ODE`'s may hold expressions in the
            parameters. For a function, a dict names the states, in its order.
        params: As for `solve`, with `Free` for what is unknown, and a list for an array.
        observe: {column: what it measures}, or a list of columns. All others are passed over.
        weights: The w of all columns or by column: a number, one for each row, or a column's name.
        sigma: In place of those, the known standard deviations. Then w = 1/sigma², and the
            covariance is not scaled by the scatter of the residuals. For relative errors, give
            them in proportion or observe a logarithm.
        events: As for `solve`, such as doses. Their expressions may hold unknown parameters. A
            measurement at the very time of a dose is one from before it.
        t0: The time of y0. By default 0, or the first time if that is negative. Data whose
            times are far from 0, such as years, need it.
        time: The column of times. By default the system's time, "t", "time" or the index.
        starts: Descend from this many points, as one ensemble. By default the guess alone, and 16
            points (6 if eager) if a `Free` has no guess, or the guess's minimum is in doubt: it
            leaves an unknown undetermined, or 5% of the data's variation unexplained. They are
            drawn across the bounds or the decades about the guess. 1 turns that off.
        seed: For drawing those points. No number of them proves a minimum global.
        **options: Those of `solve`, such as `method` and `rtol`.

    Warns:
        UserWarning: If the data cannot determine an unknown, or the search does not converge.

    Raises:
        SolverError: If the system can be solved at no point that was tried.

    >>> data = {"t": [1, 2, 3], "y": [0.5, 0.25, 0.125]}
    >>> found = oc.fit(lambda t, y, k: -k * y, data, 1.0, params={"k": oc.Free(0, guess=1)})
    >>> round(found.params["k"], 6)
    0.693147
    """
    for name in options:
        if name not in _PASSED_ON:
            known = [*_PASSED_ON, "observe", "weights", "sigma", "t0", "time", "starts", "seed"]
            raise TypeError(unknown("option", name, known))
    if starts is not None and not (isinstance(starts, Integral) and starts >= 1):
        raise ValueError(f"starts must be a whole number, 1 or more, not {starts!r}.")
    is_list = isinstance(data, list | tuple)
    listed = data if isinstance(data, list | tuple) else [data]
    experiments = [x if isinstance(x, Experiment) else Experiment(x) for x in listed]
    if not experiments:
        raise ValueError("The list of experiments is empty.")
    shared = Experiment(None, y0, params=params, events=events, t0=t0, weights=weights, sigma=sigma)
    setups, unknowns, common = pose_experiments(system, shared, experiments, observe, time, options)

    reason, box = None, Box.of(unknowns)
    with np.errstate(all="ignore"):
        try:
            objective = Objective(setups, box, compiled=True)
            minimum, uncertainty = _search(objective, setups, unknowns, starts, seed)
        except (TracingError, TooLargeError) as error:
            if options.get("backend") == "llvm":
                raise
            objective, reason = Objective(setups, box, compiled=False), str(error)
            minimum, uncertainty = _search(objective, setups, unknowns, starts, seed)
        names = tuple(x.name for x in unknowns)
        faults = [described(objective, minimum.point, x, names) for x in uncertainty.groups]
    if not minimum.converged:
        faults.append("The search stopped before it reached a minimum.")
    if faults:
        warnings.warn(" ".join(faults), stacklevel=2)
    estimates = minimum.point.values, uncertainty.covariance
    return Fit(
        *common,
        *estimates,
        names,
        minimum.point.cost,
        uncertainty.degrees_of_freedom,
        minimum.converged,
        tuple(tuple(names[k] for k in group) for group in uncertainty.groups),
        tuple(name for name, held in zip(names, minimum.at_bound, strict=True) if held),
        " ".join(faults),
        tuple(
            FittedExperiment(x.conditions.y0, x.conditions.params, *estimates, x) for x in setups
        ),
        objective.evaluations,
        objective.backend,
        reason,
        is_list,
    )


def _search(
    objective: Objective, setups: Sequence[Setup], unknowns: Unknowns, starts: int | None, seed: int
) -> tuple[Minimum, Uncertainty]:
    """The guess keeps its minimum unless other starts find a lower one."""
    has_sigma = setups[0].conditions.measurements.has_sigma
    found = None
    if minimum := descend(objective, objective.box.start):
        found = minimum, Uncertainty.of(objective, minimum, has_sigma)
        poor = minimum.point.cost > _UNEXPLAINED * objective.variation
        settled = minimum.converged and not (poor or found[1].groups)
        if starts is None and settled and all(x.guess is not None for x in unknowns):
            return found
    starts = starts or _STARTS[objective.backend]
    values = None if starts == 1 else best_of_starts(objective, unknowns, starts, seed)
    if values is not None and (minimum := descend(objective, values)):
        margin = (100 * objective.rtol * objective.size) ** 2
        if found is None or minimum.point.cost + margin < (1 - 1e-5) * found[0].point.cost:
            found = minimum, Uncertainty.of(objective, minimum, has_sigma)
    if found is None:
        raise _failure(setups, objective.box.start)
    return found


def _failure(setups: Sequence[Setup], guess: np.ndarray) -> SolverError:
    """What went wrong at the guess. An error in the user's own function passes through."""
    opening = "The fit found no point at which the model has values. At the guess"
    for k, setup in enumerate(setups):
        where = f", in experiment {k}" if len(setups) > 1 else ""
        measurements = setup.conditions.measurements
        times = np.unique(measurements.t[measurements.factors.any(1)])
        try:
            setup.predict(guess, times)
        except SolverError as error:
            return SolverError(f"{opening}{where}: {error}", error.t, None, error.status)
    return SolverError(
        f"{opening}, an observed quantity or its derivative is not finite at a measured time, or "
        "a terminal event comes before one."
    )
