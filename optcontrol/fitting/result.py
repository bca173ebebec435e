"""What `fit` returns."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from optcontrol._core.arrays import to_host
from optcontrol._core.summary import summary
from optcontrol.fitting.posing.setup import Setup
from optcontrol.fitting.posing.unknowns import all_filled, filled, places
from optcontrol.integrate.output.solution import Solution, Values
from optcontrol.integrate.posing.variables import WHOLE_STATE

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from optcontrol._core.types import ArrayLike, Key

_CURVE_POINTS = 400


@dataclass(frozen=True, eq=False)
class _Estimates:
    """Parameters and initial values by the keys that they were given with."""

    _y0: Sequence[object] = field(repr=False)
    _params: Sequence[Mapping[Key, object]] = field(repr=False)
    values: np.ndarray = field(repr=False)
    """The estimates of all the unknowns, in the order of the fit's `names`."""
    covariance: np.ndarray = field(repr=False)
    """s² (JᵀJ)⁻¹, where J is the weighted Jacobian, and s² is the sum of squares per degree of
    freedom, or 1 with `sigma=`."""

    @cached_property
    def params(self) -> dict[Key, Values]:
        """All the parameters, with an estimate for each `Free`."""
        return all_filled(_merged(self._params), self.values)

    @cached_property
    def y0(self) -> Values:
        """The initial state, with an estimate for each `Free`. An `ODE`'s is a dict by state."""
        if self._y0 and not isinstance(self._y0[-1], Mapping):
            return filled(self._y0[-1], self.values)
        return all_filled(self._initial_values(), self.values) or None

    @cached_property
    def stderr(self) -> dict[Key, Values]:
        """The standard error of each estimate, by its parameter or its state.

        It is ∞ for one that the data do not see, and 0 for the fixed entries of an array.
        """
        errors, given = np.sqrt(self.covariance.diagonal()), _merged(self._params)
        given |= self._initial_values()
        return {key: filled(x, errors, 0.0) for key, x in given.items() if any(places(x))}

    def _initial_values(self) -> dict[Key, object]:
        if self._y0 and not isinstance(self._y0[-1], Mapping):
            return {WHOLE_STATE: self._y0[-1]}
        return _merged([x for x in self._y0 if isinstance(x, Mapping)])


def _merged(layers: Sequence[Mapping[Key, object]]) -> dict[Key, object]:
    """A later key replaces an earlier one of the same name."""
    return dict({str(key): (key, x) for layer in layers for key, x in layer.items()}.values())


@dataclass(frozen=True, eq=False)
class FittedExperiment(_Estimates):
    """One experiment at the estimates. Its `params` and `y0` include those that all share.

    >>> data = {"t": [1, 2, 3], "y": [0.5, 0.25, 0.125]}
    >>> found = oc.fit(lambda t, y, k: -k * y, data, 1.0, params={"k": oc.Free(0, guess=1)})
    >>> found.experiments[0].predict([4])["y"].round(4)
    array([0.0625])
    """

    _setup: Setup = field(repr=False)

    def predict(self, times: ArrayLike) -> dict[Hashable, np.ndarray]:
        """The model's value for each column of the data, at any times from the start on."""
        return self._setup.conditions.measurements.by_column(self._predicted(times))

    def _predicted(self, times: ArrayLike) -> np.ndarray:
        distinct, order = np.unique(to_host(times, "The times").ravel(), return_inverse=True)
        return self._setup.predict(self.values, distinct)[order]

    def solve(self, end: float | None = None, **options: Any) -> Solution:
        """The whole solution, by default up to the last measurement. It takes `solve`'s options."""
        if end is None:
            times = options.get("t_eval")
            end = np.nanmax(self._setup.conditions.measurements.t if times is None else times)
        return self._setup.solve(self.values, end, **options)

    @cached_property
    def residuals(self) -> dict[Hashable, np.ndarray]:
        """For each column, the data less the model, unweighted, row by row. A gap is NaN."""
        measurements, t0 = self._setup.conditions.measurements, self._setup.conditions.t0
        residuals = np.full(measurements.values.shape, np.nan)
        rows = (measurements.t >= t0) & np.isfinite(measurements.values).any(1)
        residuals[rows] = measurements.values[rows] - self._predicted(measurements.t[rows])
        return measurements.by_column(residuals)

    def _draw(self, ax: Axes, suffix: str) -> None:
        from optcontrol.integrate.output.plotting import math_label

        measurements, t0 = self._setup.conditions.measurements, self._setup.conditions.t0
        knots = np.unique(np.append(t0, measurements.t[measurements.factors.any(1)]))
        even = np.linspace(t0, knots[-1], _CURVE_POINTS)
        between = np.interp(np.linspace(0, len(knots) - 1, _CURVE_POINTS), range(len(knots)), knots)
        times = np.union1d(even, between)
        data = measurements.by_column(measurements.values)
        for key, curves in self.predict(times).items():
            name = getattr(key, "__name__", key if isinstance(key, str) else None)
            label = name or math_label(f"y_{{{key}}}" if isinstance(key, int) else key)
            for place in np.ndindex(curves.shape[1:]):
                (line,) = ax.plot(
                    times, curves[:, *place], label=f"{label}{list(place) or ''}{suffix}"
                )
                ax.plot(
                    measurements.t, data[key][:, *place], "o", color=line.get_color(), markersize=4
                )

    def __repr__(self) -> str:
        return summary("FittedExperiment", y0=self.y0, params=self.params or None)


@dataclass(frozen=True, eq=False, repr=False)
class Fit(_Estimates):
    """The estimates that `fit` found. `params`, `y0` and `stderr` hold what the experiments share.

    Print it for a table of all the unknowns, and for what the data leave open.

    >>> data = {"t": [1, 2, 3], "y": [0.51, 0.24, 0.13]}
    >>> oc.fit(lambda t, y, k: -k * y, data, 1.0, params={"k": oc.Free(0, guess=1)})
    Fit with the sum of squares 0.000219536 and 2 degrees of freedom
      k = 0.690241 ± 0.013
    """

    names: tuple[str, ...]
    """The unknowns, in the order of `values` and `covariance`."""
    sum_of_squares: float
    """Of the weighted residuals. With `sigma=` it is χ²."""
    degrees_of_freedom: int
    """The measurements that are left over once the unknowns are determined."""
    success: bool
    """Whether the search ended at a minimum."""
    undetermined: tuple[tuple[str, ...], ...]
    """The unknowns that the data cannot determine, grouped with those that make up for them.

    They do not move the residuals, or their error is over three times their estimate and their
    guess. The other errors remain valid.
    """
    at_bounds: tuple[str, ...]
    """The unknowns that a bound holds back."""
    message: str
    """What is wrong with the fit, if anything is."""
    experiments: tuple[FittedExperiment, ...]
    evaluations: int
    """At how many values of the unknowns the experiments were solved."""
    backend: str
    """"llvm" with exact derivatives, or "numpy" with differences."""
    eager_reason: str | None
    """Why a Python function was not compiled."""
    _is_list: bool

    @property
    def residuals(self) -> Values:
        """For each column, the data less the model. For a list of experiments, a list of those."""
        found = [x.residuals for x in self.experiments]
        return found if self._is_list else found[0]

    def predict(self, times: ArrayLike) -> Values:
        """The model's value for each column. For a list of experiments, a list of those."""
        found = [x.predict(times) for x in self.experiments]
        return found if self._is_list else found[0]

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw the measurements as points, and the fitted model as curves."""
        import matplotlib.pyplot as plt

        ax = ax or plt.subplots(layout="constrained")[1]
        for k, experiment in enumerate(self.experiments):
            experiment._draw(ax, f", experiment {k}" if len(self.experiments) > 1 else "")
        ax.set_xlabel("$t$")
        ax.legend()
        return ax

    def __repr__(self) -> str:
        width, errors = max(map(len, self.names)), np.sqrt(self.covariance.diagonal())
        lines = [
            f"Fit with the sum of squares {self.sum_of_squares:.6g} and "
            f"{self.degrees_of_freedom} degrees of freedom"
        ]
        for name, value, error in zip(self.names, self.values, errors, strict=True):
            note = ", at its bound" if name in self.at_bounds else ""
            lines.append(f"  {name:{width}} = {value:.6g} ± {error:.2g}{note}")
        return "\n".join([*lines, self.message]).rstrip()
