"""An experiment's system, conditions and observed quantities, as functions of the unknowns."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from optcontrol._solve import solve
from optcontrol.fitting.posing.measurements import Measurements
from optcontrol.fitting.posing.unknowns import Unknown, all_filled, filled, places
from optcontrol.graph.nodes import Node
from optcontrol.integrate.events.event import Event
from optcontrol.integrate.output.solution import Solution
from optcontrol.integrate.posing.models import Model
from optcontrol.integrate.posing.variables import Variables
from optcontrol.sensitivities.forward import Columns

if TYPE_CHECKING:
    from optcontrol._core.types import ArrayLike, Floats, Key
    from optcontrol.systems.callables import System


class Conditions(NamedTuple):
    """What the fit and an experiment say between them, with each `Free` marked."""

    measurements: Measurements
    y0: Sequence[object]
    """The fit's and then the experiment's, as far as they are given."""
    params: Sequence[Mapping[Key, object]]
    """The fit's, and then the experiment's."""
    events: list[Event]
    t0: float


class Observation(NamedTuple):
    """The observed quantities as a graph of the time, these parameters and the state."""

    nodes: tuple[Node, ...]
    parameters: Sequence[Floats]
    """Each a number, or one for each time."""
    columns: Columns
    """For each of the experiment's unknowns, its place among the parameters."""
    data: np.ndarray | None = None


class Setup(ABC):
    """`values` are always those of all the fit's unknowns, in their last axis."""

    unknowns: list[Unknown]
    """Those that this experiment depends on."""
    y0: np.ndarray
    """In the state's shape. It holds objects if any are unknowns."""
    params: Mapping[Key, object]
    """Those that the solve takes."""
    observed_states: list[int] | None
    """For each place in the measurements the index of its state, if all are states."""

    def __init__(self, system: System, conditions: Conditions, options: Mapping[str, Any]) -> None:
        self.system, self.conditions, self.options = system, conditions, options

    def guess_initial_values(self, states: Sequence[int | None]) -> None:
        """An unknown initial value that is measured starts from its earliest measurement."""
        t, values = self.conditions.measurements.t, self.conditions.measurements.values
        for state, x in places(self.y0):
            if x.guess is None and state in states:
                column = values[:, states.index(state)]
                if (known := np.isfinite(column + t)).any():
                    x.guess = float(column[known][t[known].argmin()].clip(x.lower, x.upper))

    def initial(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The flat initial states (rows, n), and their derivatives (rows, unknowns, n)."""
        y0 = np.empty((len(values), self.y0.size))
        y0[:] = np.ravel(filled(self.y0, values[0]))  # type: ignore[call-overload]
        seeds = np.zeros((len(values), len(self.unknowns), self.y0.size))
        for state, x in places(self.y0):
            y0[:, state], seeds[:, self.unknowns.index(x), state] = values[:, x.index], 1.0
        return y0, seeds

    @property
    def has_fixed_start(self) -> bool:
        return self.y0.dtype != object

    def arguments(self, values: np.ndarray) -> tuple[np.ndarray, dict[str, Any]]:
        """The initial state and the options of a solve."""
        y0 = (
            self.y0
            if self.has_fixed_start
            else self.initial(values[None])[0].reshape(self.y0.shape)
        )
        params, events = all_filled(self.params, values), self.conditions.events or None
        return y0, {**self.options, "params": params, "events": events}

    def solve(self, values: np.ndarray, end: float, **options: Any) -> Solution:
        y0, own = self.arguments(values)
        return solve(self.system, (self.conditions.t0, end), y0, **own | options)

    def predict(self, values: np.ndarray, times: ArrayLike, **options: Any) -> np.ndarray:
        """The observed quantities (times, places), at ascending times."""
        end = float(np.max(times, initial=self.conditions.t0))
        return self.observe(self.solve(values, end, t_eval=times, **options), values)

    @abstractmethod
    def observe(self, solution: Solution, values: np.ndarray) -> np.ndarray:
        """The observed quantities (times, places), computed eagerly."""

    @abstractmethod
    def variables(self) -> Variables:
        """What each of the unknowns is to the solve."""

    @abstractmethod
    def observation(self, model: Model, values: np.ndarray, times: np.ndarray) -> Observation:
        """It raises `TracingError` if a Python function is in the way."""
