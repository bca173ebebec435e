"""Merging what `fit` says for all experiments with what each says for itself."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from optcontrol._core.arrays import as_dict, as_float, by_label
from optcontrol._core.free import Free
from optcontrol._core.naming import unknown
from optcontrol.fitting.posing.callables import CallableSetup
from optcontrol.fitting.posing.experiment import Experiment
from optcontrol.fitting.posing.measurements import Measurements, column_names
from optcontrol.fitting.posing.setup import Conditions, Setup
from optcontrol.fitting.posing.unknowns import Unknowns
from optcontrol.integrate.events.event import Event
from optcontrol.integrate.posing.problem import is_symbolic

if TYPE_CHECKING:
    from optcontrol._core.types import Key
    from optcontrol.systems.callables import System

_FAR = 5.0  # spans of the data, by which their first time may follow 0


class Marked(NamedTuple):
    """Conditions with an unknown for each `Free`, as lists to which an experiment adds its own."""

    y0: list[object]
    params: list[Mapping[Key, object]]


def pose_experiments(
    system: System,
    shared: Experiment,
    experiments: Sequence[Experiment],
    observe: Mapping[Key, object] | Sequence[Key] | None,
    time: Hashable,
    options: Mapping[str, Any],
) -> tuple[Sequence[Setup], Unknowns, Marked]:
    """The setups, the unknowns of them all, and the marked conditions that they share."""
    if observe is not None and not isinstance(observe, Mapping):
        observe = {key: key for key in ([observe] if isinstance(observe, str) else observe)}
    tables, unknowns = _tables(system, shared, experiments, observe, time), Unknowns()
    common, conditions = _marked(system, shared, unknowns, ""), []
    for k, (x, table) in enumerate(zip(experiments, tables, strict=True)):
        y0, params = _marked(system, x, unknowns, f" in experiment {k}" * (len(tables) > 1))
        if not (y0 or common.y0):
            raise ValueError("y0 is missing. Give it to fit, or to each oc.Experiment.")
        t0 = shared.t0 if x.t0 is None else x.t0
        start = _default_start(tables) if t0 is None else as_float(t0, "t0")
        events = Event.listed(shared.events) + Event.listed(x.events)
        conditions.append(Conditions(table, common.y0 + y0, common.params + params, events, start))
    if not unknowns:
        raise ValueError("There is nothing to fit. Mark the unknowns with oc.Free.")
    meanings = {str(key): x for key, x in (observe or {}).items()}
    if not is_symbolic(system):
        return [CallableSetup(system, x, options, meanings) for x in conditions], unknowns, common
    from optcontrol.fitting.posing.symbolic import symbolic_setups

    return symbolic_setups(system, conditions, options, meanings), unknowns, common


def _tables(
    system: System,
    shared: Experiment,
    experiments: Sequence[Experiment],
    observe: Mapping[Key, object] | None,
    time: Hashable,
) -> list[Measurements]:
    """A column that is named anywhere must be in some experiment's data."""
    weighting = [shared if x.weights is None and x.sigma is None else x for x in experiments]
    if len({x.sigma is None for x in weighting}) > 1:
        raise ValueError("Give sigma= for every experiment, or for none.")
    by_column = [observe, *(given for x in weighting for given in (x.weights, x.sigma))]
    if named := [key for given in by_column if isinstance(given, Mapping) for key in given]:
        columns = dict.fromkeys(name for x in experiments for name in column_names(x.data))
        if missing := [key for key in named if str(key) not in columns]:
            raise ValueError(unknown("column", missing[0], columns))
    label = system.time if time is None and is_symbolic(system) else time
    return [
        Measurements.of(x.data, label, observe, own.weights, own.sigma, time is not None)
        for x, own in zip(experiments, weighting, strict=True)
    ]


def _marked(system: System, experiment: Experiment, unknowns: Unknowns, suffix: str) -> Marked:
    def by_key(given: Mapping[Key, object], suffix: str) -> dict[Key, object]:
        values = ((key, _for_each_entry(system, key, x)) for key, x in given.items())
        return {key: unknowns.marked(x, str(key), suffix) for key, x in values}

    params, y0 = by_key(as_dict(experiment.params, "params"), suffix), by_label(experiment.y0)
    if y0 is None:
        return Marked([], [params])
    if is_symbolic(system) and not isinstance(y0, Mapping):
        entries = np.array(y0, object).ravel()
        if len(system.states) - len(entries) not in (0, len(system.algebraic)):
            raise ValueError(f"y0 has {len(entries)} values, for the {len(system.states)} states.")
        y0 = dict(zip(system.states, entries, strict=False))
    if isinstance(y0, Mapping):
        return Marked([by_key(y0, f" at t0{suffix}")], [params])
    return Marked([unknowns.marked(y0, "y0", suffix)], [params])


def _for_each_entry(system: System, key: object, value: object) -> object:
    """One `Free` for an array of symbols makes each of its entries an unknown."""
    if not (isinstance(value, Free) and is_symbolic(system)):
        return value
    from optcontrol.fitting.posing.symbolic import shape_of_key

    return np.full(shape, value) if (shape := shape_of_key(system, key)) else value


def _default_start(tables: Sequence[Measurements]) -> float:
    """Times that are far from 0, such as years, leave it open where the system starts."""
    first = min(float(np.fmin.reduce(x.t)) for x in tables)
    last = max(float(np.fmax.reduce(x.t)) for x in tables)
    if first > _FAR * (last - first) > 0:
        raise ValueError(
            f"The data run from t = {first:g} to {last:g}. Say when y0 holds: t0={first:g} for the "
            "first measurement, or t0=0."
        )
    return min(first, 0.0)
