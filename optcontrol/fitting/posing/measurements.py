"""Reading a table of measurements, with its gaps, repeated times and weights."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from optcontrol._core.arrays import to_host
from optcontrol._core.naming import unknown
from optcontrol.fitting.posing.experiment import ByColumn, Table

_TIME_NAMES = ("t", "time")


@dataclass(frozen=True)
class Measurements:
    """The columns lie side by side, and one with several entries to a row takes as many places."""

    t: np.ndarray
    """(rows,), as given."""
    shapes: dict[Hashable, tuple[int, ...]]
    """Of one row of each column."""
    values: np.ndarray
    """(rows, places), NaN in a gap."""
    factors: np.ndarray
    """What each residual is multiplied by: the root of its weight, or 0 in a gap."""
    has_sigma: bool

    @classmethod
    def of(
        cls,
        data: Table,
        time: Hashable,
        observed: Iterable[Hashable] | None,
        weights: ByColumn | None,
        sigma: ByColumn | None,
        time_is_given: bool,
    ) -> Measurements:
        """`time` names the column of times, which is otherwise sought by its usual names."""
        if weights is not None and sigma is not None:
            raise ValueError("Give weights= or sigma=, not both: a weight is 1/sigma².")
        columns, spread = _columns(data), weights if sigma is None else sigma
        t = _numbers(_take_times(columns, data, time, time_is_given), "The column of times")
        if t.ndim != 1:
            raise ValueError(f"The times must be one column, not of shape {t.shape}.")
        by_name = {str(key): key for key in columns}
        if observed is None:
            listed = spread.values() if isinstance(spread, Mapping) else [spread]
            auxiliary = {x for x in listed if isinstance(x, str)}
            names = [key for key in columns if str(key) not in auxiliary]
        else:
            names = [by_name[str(key)] for key in observed if str(key) in by_name]
        if not names:
            raise ValueError(f"The data has nothing to fit. Its columns are {[*columns]}.")
        blocks = [_numbers(columns[key], f"The column {key}") for key in names]
        for key, block in zip(names, blocks, strict=True):
            if block.shape[:1] != t.shape:
                raise ValueError(f"The column {key} has shape {block.shape}, for {len(t)} times.")
        values = np.column_stack([x.reshape(len(t), -1) for x in blocks]) if len(t) else t[:, None]
        present = (values == values) & (t == t)[:, None]
        factors = 1.0 * present
        if spread is not None and len(t):
            kind = "weights" if sigma is None else "sigma"
            given = np.hstack(
                [_spread(spread, kind, *x, columns) for x in zip(names, blocks, strict=True)]
            )[present]
            if not (np.isfinite(given) & (given >= 0 if sigma is None else given > 0)).all():
                wanted = "not negative" if sigma is None else "positive"
                raise ValueError(f"{kind} must be finite and {wanted} wherever there is a value.")
            factors[present] = np.sqrt(given) if sigma is None else 1 / given
        if not factors.any():
            raise ValueError("The data has no measurement: it is empty, all gaps or of no weight.")
        shapes = {key: x.shape[1:] for key, x in zip(names, blocks, strict=True)}
        return cls(t, shapes, values, factors, sigma is not None)

    def by_column(self, values: np.ndarray) -> dict[Hashable, np.ndarray]:
        """An array (rows, places) as the columns of a table."""
        ends = np.cumsum([int(np.prod(shape)) for shape in self.shapes.values()])
        parts = zip(self.shapes.items(), np.split(values, ends[:-1], axis=1), strict=True)
        return {key: part.reshape(len(values), *shape) for (key, shape), part in parts}


def column_names(data: Table) -> list[str]:
    return list(map(str, _columns(data)))


def _columns(data: Any) -> dict[Hashable, object]:
    if isinstance(data, Mapping):
        return dict(data)
    if not hasattr(data, "columns") and getattr(data, "name", None) is not None:
        return {data.name: data}  # a Series
    names = getattr(data, "columns", None)
    if names is None:
        names = getattr(getattr(data, "dtype", None), "names", None)
    if names is None:
        raise TypeError(
            "The data must be a dict {t: times, observed: values}, a DataFrame, or a list of those "
            f"or of oc.Experiment, not {type(data).__name__}."
        )
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"The data has two columns called {repeated[0]}.")
    return {name: data[name] for name in names}


def _take_times(
    columns: dict[Hashable, object], data: Table, time: Hashable, given: bool
) -> object:
    """Remove the column of times. A DataFrame's index serves, if it has a name or holds floats."""
    index, labels = getattr(data, "index", None), {str(key): key for key in columns}
    name, kind = getattr(index, "name", None), getattr(getattr(index, "dtype", None), "kind", None)
    if time is not None and str(time) in labels:
        return columns.pop(labels[str(time)])
    if name is not None and str(name) == str(time):
        return index
    if not given:
        if found := [key for label, key in labels.items() if label.lower() in _TIME_NAMES]:
            return columns.pop(found[0])
        if kind == "f" or name is not None:
            return index
    hint = "" if given else " Name the column of times with time=."
    raise ValueError(unknown("column", time if given else "t", labels) + hint)


def _numbers(column: Any, what: str) -> np.ndarray:
    """None, pandas's NA and masked entries are gaps, as NaN is."""
    if isinstance(column, np.ma.MaskedArray):
        column = np.ma.filled(column.astype(float), np.nan)
    array = column if hasattr(column, "detach") else np.asarray(column)
    if array.dtype == object:
        gaps = [x is None or type(x).__name__ == "NAType" for x in array.flat]
        array = np.where(np.reshape(gaps, array.shape), np.nan, array)
    try:
        array = to_host(array, what)
    except ValueError as error:
        raise ValueError(
            f"{what} must hold real numbers: {error}. To pass over a column, list the others in "
            "observe=."
        ) from None
    if np.isinf(array).any():
        raise ValueError(f"{what} has an infinite value. Mark a gap with NaN.")
    return array


def _spread(
    given: object, kind: str, key: Hashable, block: np.ndarray, columns: Mapping[Hashable, object]
) -> np.ndarray:
    """A column's weights or standard deviations, (rows, places)."""
    if isinstance(given, Mapping):
        by_name = {str(name): x for name, x in given.items()}
        if kind == "sigma" and str(key) not in by_name:
            raise ValueError(f"sigma has no value for the column {key}.")
        given = by_name.get(str(key), 1.0)
    if isinstance(given, str):
        if given not in columns:
            raise ValueError(unknown("column", given, map(str, columns)))
        given = columns[given]
    array = _numbers(given, f"The {kind} of {key}")
    try:
        by_row = array.reshape(array.shape + (1,) * (block.ndim - array.ndim))
        return np.broadcast_to(by_row, block.shape).reshape(len(block), -1)
    except ValueError:
        raise ValueError(
            f"The {kind} of {key} have shape {array.shape}, but its values {block.shape}."
        ) from None
