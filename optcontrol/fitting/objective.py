"""The weighted residuals of all the experiments, and their Jacobian."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.linalg.lapack import dgesvd

from optcontrol.fitting.posing.setup import Setup
from optcontrol.fitting.posing.unknowns import Box
from optcontrol.fitting.predictions import (
    CompiledPredictions,
    EagerPredictions,
    Effort,
    Predictions,
    Samples,
)
from optcontrol.integrate.posing.options import Options
from optcontrol.integrate.posing.problem import pose
from optcontrol.sensitivities.dispatch import may_compile

_MOST_NUMBERS = 2**24  # in the outputs of one ensemble


class Decomposition(NamedTuple):
    """The singular values of a Jacobian whose columns are scaled to length 1."""

    norms: np.ndarray
    singular: np.ndarray
    axes: np.ndarray
    """The right singular vectors, as rows."""
    projections: np.ndarray
    """Those of the residuals on the left singular vectors."""

    @classmethod
    def of(cls, point: Point, left_out: np.ndarray | bool = False) -> Decomposition:
        """A column that is zero or left out has the norm ∞."""
        norms = np.where(left_out | (point.norms == 0), np.inf, point.norms)
        left, singular, axes, _ = dgesvd(point.jacobian / norms, full_matrices=False)
        return cls(norms, singular, axes, point.residuals @ left)


@dataclass(frozen=True)
class Point:
    """The objective at some values of the unknowns."""

    values: np.ndarray
    residuals: np.ndarray
    """The model's values less the measured ones, weighted."""
    jacobian: np.ndarray | None
    cost: float
    """The sum of their squares, or ∞ where a solve fails."""

    @cached_property
    def norms(self) -> np.ndarray:
        """Those of the Jacobian's columns."""
        assert self.jacobian is not None
        return np.sqrt(np.vecdot(self.jacobian.T, self.jacobian.T))

    @cached_property
    def decomposition(self) -> Decomposition:
        return Decomposition.of(self)


class _Term:
    """One experiment. Its solves report each measured time once, in order."""

    def __init__(self, setup: Setup, box: Box, compiled: bool) -> None:
        measurements, t0 = setup.conditions.measurements, setup.conditions.t0
        rows, self._places = measurements.factors.nonzero()
        times = np.unique(measurements.t[rows])
        if times[0] < t0:
            raise ValueError(f"The data has the time {times[0]:g}, before the start t0 = {t0:g}.")
        self.instants = times.searchsorted(measurements.t[rows])
        self._factors = measurements.factors[rows, self._places]
        values = measurements.values[rows, self._places]
        self.measured = self._factors * values
        self.units = abs(values).max() or 1.0, times[-1] - t0 or 1.0
        self.indices = [x.index for x in setup.unknowns]
        y0, arguments = setup.arguments(box.start)
        options = Options(**arguments, t_eval=times)
        options.check()
        problem = pose(setup.system, (t0, times.item(-1)), y0, options)
        if problem.model.layout.batch or problem.model.layout.ops.xp is not np:
            raise ValueError(
                "Each parameter of a fit is one number, and no batch or tensor. For several "
                "conditions, give a list of oc.Experiment."
            )
        self.rtol = problem.settings.rtol
        self.numbers = len(times) * y0.size * (1 + len(self.indices))
        kind = CompiledPredictions if compiled and may_compile(problem) else EagerPredictions
        self.predictions: Predictions = kind(
            setup, problem, Samples(self.instants, self._places), box
        )

    @property
    def variation(self) -> float:
        sums = np.bincount(self._places, self.measured * self._factors)
        weights = np.bincount(self._places, self._factors**2)
        return float(self.measured @ self.measured - sums**2 @ (1 / (weights + (weights == 0))))

    def __call__(self, values: np.ndarray, derivatives: bool, effort: Effort) -> np.ndarray:
        """(rows, 1 + unknowns, measurements): the residuals, and then any derivatives."""
        weighted = self.predictions(values, derivatives, effort) * self._factors
        weighted[:, 0] -= self.measured
        return weighted


class Objective:
    def __init__(self, setups: Sequence[Setup], box: Box, compiled: bool) -> None:
        self.box, self._terms = box, [_Term(setup, box, compiled) for setup in setups]
        measured = np.concatenate([term.measured for term in self._terms])
        self.count, self.size = len(measured), float(np.sqrt(measured @ measured))
        """How many measurements there are, and the norm of their weighted values."""
        self.rtol = self._terms[0].rtol
        self.tolerance = min(max(self.rtol / 100, 1e-14), 1e-7)
        """The share of the cost that a descent may leave ungained."""
        self.accuracy = max(term.predictions.accuracy for term in self._terms)
        self.backend = max(term.predictions.backend for term in self._terms)
        self.evaluations = 0
        self._is_whole = [x.indices for x in self._terms] == [[*range(len(box.start))]]

    def at(
        self, values: np.ndarray, derivatives: bool = True, effort: Effort = Effort.FULL
    ) -> Point:
        found = self._stacked(values[None], derivatives, effort)[0]
        residuals, flat = found[0], found.ravel()
        cost = float(residuals.dot(residuals)) if flat.dot(flat) < np.inf else np.inf
        return Point(values, residuals, found[1:].T if len(found) > 1 else None, cost)

    def ensemble(
        self, values: np.ndarray, derivatives: bool = True, used: np.ndarray | slice = np.s_[:]
    ) -> tuple[np.ndarray, np.ndarray]:
        """For each row the cost of the `used` measurements, and those as a term gives them."""
        numbers = len(values) * max(term.numbers for term in self._terms)
        parts = np.array_split(values, min(len(values), 1 + numbers // _MOST_NUMBERS))
        found = np.concatenate([self._stacked(part, derivatives, Effort.ROUGH) for part in parts])
        solved, found = np.isfinite(found).all((1, 2)), found[..., used]
        return np.where(solved, (found[:, 0] ** 2).sum(1), np.inf), found

    @cached_property
    def elapsed(self) -> np.ndarray:
        """For each measurement, the share of its experiment's times that lie before it."""
        return np.concatenate([x.instants / (x.instants.max() + 1) for x in self._terms])

    @property
    def units(self) -> np.ndarray:
        """The largest measurement, and the longest duration."""
        return np.max([term.units for term in self._terms], 0)

    def negligible(self, point: Point) -> float:
        """A change in the cost that is not worth a step, or that the solves cannot resolve."""
        return self.tolerance * point.cost + (self.rtol * self.size) ** 2 / 1e4

    @property
    def variation(self) -> float:
        """The cost of a model that is constant in each column."""
        return sum(term.variation for term in self._terms)

    def _stacked(self, values: np.ndarray, derivatives: bool, effort: Effort) -> np.ndarray:
        self.evaluations += len(values)
        if self._is_whole:
            return self._terms[0](values, derivatives, effort)
        width = 1 + values.shape[1] * (derivatives or self.backend == "llvm")
        found, first = np.zeros((len(values), width, self.count)), 0
        for term in self._terms:
            part = term(values, derivatives, effort)
            own = [0, *(1 + k for k in term.indices)][:width]
            found[:, own, first : first + part.shape[2]] = part[:, :width]
            first += part.shape[2]
        return found
