"""What a driver returns, and how it reports on the way."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from optcontrol._core.types import Array

Show = Callable[[np.ndarray], None] | None
"""Takes the time that each row has reached."""
Derivatives = Callable[[np.ndarray, np.ndarray], Any]
"""From times (k, 1) and the states there (k, rows, n), zeros with the derivatives of those."""


class Records(NamedTuple):
    """What was written to a sink. Each row's records are in the order of integration."""

    rows: np.ndarray
    scalars: np.ndarray
    """(records, scalars)"""
    vectors: Any
    """(records, vectors, n)"""

    @classmethod
    def join(cls, parts: Sequence[Records], xp: ModuleType) -> Records:
        """Interpolants of lower degree than the others are padded with zeros."""
        if len(parts) == 1:
            return parts[0]
        width = max(part.vectors.shape[1] for part in parts)
        vectors = [
            xp.concatenate([x] + [xp.zeros_like(x[:, :1])] * (width - x.shape[1]), axis=1)
            if x.shape[1] < width
            else x
            for *_, x in parts
        ]
        rows, scalars = (np.concatenate([part[k] for part in parts]) for k in (0, 1))
        return cls(rows, scalars, xp.concatenate(vectors))

    def sorted_by_row(self) -> Records:
        order = np.argsort(self.rows, kind="stable")
        return Records(self.rows[order], self.scalars[order], self.vectors[order])


class Stretch(NamedTuple):
    """A part of a tape."""

    records: Callable[[], np.ndarray]
    """(records, width), as they were kept, or from the steps taken again."""
    method: str
    implicit: bool


class Run(NamedTuple):
    """What a driver returns. Times and counts are numpy arrays (rows,)."""

    t: Any
    y: Any
    """(rows, n)"""
    status: np.ndarray
    steps: np.ndarray
    rejected: np.ndarray
    evaluations: np.ndarray
    jacobians: np.ndarray
    factorizations: np.ndarray
    methods: tuple[str, ...]
    backend: str
    grid: Any = None
    """(times, rows, n), NaN where a row did not get to."""
    path: Records | None = None
    events: Records | None = None
    pieces: Records | None = None
    event_times: Any = None
    """The times of `events` as a tensor, if they carry a gradient."""
    eager_reason: str | None = None
    jacobian_evaluations: np.ndarray | None = None
    """Those of `evaluations` that made Jacobians, if the field ran in Python."""
    slid: bool = False
    """Some row stuck to a surface, where its slope is not the field's."""
    sensitivities: np.ndarray | None = None
    """(outputs, rows, variables, n)"""
    tape: Sequence[Stretch] = ()
    """If the plan is `taped`. Each row's records are in the order of integration."""
    derivatives: Derivatives | None = None
    """Those of the dense output, if the `pieces` do not carry them."""
    gradient: str | None = None
    """The route that autograd's derivatives take."""

    @classmethod
    def join(cls, runs: Sequence[Run], xp: ModuleType) -> Run:
        """The run of a batch, from those of its consecutive parts."""
        by_row = "t", *cls._fields[cls._fields.index("status") : cls._fields.index("methods")]
        joined: dict[str, Any] = {
            name: np.concatenate([getattr(run, name) for run in runs]) for name in by_row
        }
        calls = [run.jacobian_evaluations for run in runs]
        if any(x is not None for x in calls):
            joined["jacobian_evaluations"] = np.concatenate(
                [0 * run.steps if x is None else x for run, x in zip(runs, calls, strict=True)]
            )
        joined["y"] = xp.concatenate([run.y for run in runs])
        joined["methods"] = tuple(dict.fromkeys(name for run in runs for name in run.methods))
        for name in ("grid", "sensitivities"):
            if getattr(runs[0], name) is not None:
                joined[name] = xp.concatenate([getattr(run, name) for run in runs], axis=1)
        firsts = np.cumsum([0, *(len(run.y) for run in runs[:-1])])
        for name in ("path", "events", "pieces"):
            logs = zip(firsts, (getattr(run, name) for run in runs), strict=True)
            parts = [log._replace(rows=log.rows + first) for first, log in logs if log]
            joined[name] = Records.join(parts, xp) if parts else None
        return runs[0]._replace(**joined)

    def map_states(self, function: Callable[..., Array], *, with_rows: bool = False) -> Run:
        """Transform every array of states. `with_rows` also passes the row of each state."""

        def transform(states: Array, rows: np.ndarray) -> Array:
            return function(states, rows) if with_rows else function(states)

        every = np.arange(len(self.y))
        changes: dict[str, Any] = {"y": transform(self.y, every)}
        if self.grid is not None:
            changes["grid"] = transform(self.grid, every)
        for name in ("path", "events", "pieces"):
            if records := getattr(self, name):
                vectors = transform(records.vectors, records.rows[:, None])
                changes[name] = records._replace(vectors=vectors)
        return self._replace(**changes)
