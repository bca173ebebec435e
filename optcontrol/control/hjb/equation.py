"""A control problem with its parameters' values and a grid."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from optcontrol._core.types import Floats
from optcontrol._solve import solve
from optcontrol.control.argmin import spread
from optcontrol.control.breakpoints import stops_within
from optcontrol.control.hjb.grid import Grid
from optcontrol.control.hjb.hamiltonian import GridHamiltonian
from optcontrol.control.problem import ControlProblem
from optcontrol.control.statement import Values, values_at
from optcontrol.graph.program import Program
from optcontrol.integrate.posing.inputs import evaluate
from optcontrol.systems.layout import FLOAT64
from optcontrol.systems.signals import Signal

_SAMPLES = 32
_SURVEY, _SLACK = 1024, 0.05  # samples of a cost, and the share of its range that they may miss
_FEWEST_STEPS = 64  # of a problem that varies, so that a quiet start does not hide what follows
_TIME_TOLERANCE = 1e-5
_SEAM_TOLERANCE = 1e-2
_HAIR = 1e-11  # of an axis


@dataclass(frozen=True, eq=False)
class Equation:
    problem: ControlProblem
    values: Values
    grid: Grid
    t_span: tuple[float, float]

    @cached_property
    def hamiltonian(self) -> GridHamiltonian:
        return self.problem.derived(GridHamiltonian)

    @cached_property
    def _signals(self) -> list[Signal]:
        along = self.hamiltonian.symbols
        return [x for symbol, x in self.values.items() if isinstance(x, Signal) and symbol in along]

    @cached_property
    def autonomous(self) -> bool:
        return not self._signals and self.problem.time not in self.hamiltonian.symbols

    def known(self, t: Floats, states: Iterable[Floats]) -> list[Floats]:
        """The first inputs of each program: the time, the states and the parameters."""
        return [np.asarray(x, float) for x in (t, *states, *values_at(self.values, t))]

    def mesh(self, padding: int = 0) -> list[np.ndarray]:
        """The grid's open mesh, moved by a hair off any switch, where x/|x| has no value."""
        mesh = self.grid.open_mesh(padding)
        if not self.hamiltonian.switches:
            return mesh
        return [x + _HAIR * (x.min() + np.ptp(x) / np.e - x) for x in mesh]

    def sample_times(self, reads: set[int], terminal: bool = False) -> np.ndarray:
        """A few that stand for all, for a term that reads these inputs."""
        inputs = enumerate(self.values.values(), 1 + len(self.grid.axes))
        if terminal or reads.isdisjoint([0, *(k for k, x in inputs if isinstance(x, Signal))]):
            return np.array(self.t_span[1:])
        middles = (self.breakpoints[:-1] + self.breakpoints[1:]) / 2
        return np.union1d(middles[:: 1 + len(middles) // _SAMPLES], np.linspace(*self.t_span, 9))

    def terminal_values(self) -> np.ndarray:
        known = self.known(self.t_span[1], self.mesh())
        return evaluate(self.hamiltonian.terminal, known)[..., 0]

    def limits(self, t: float) -> tuple[float, float]:
        """Levels that V(t, ·) stays between. One is infinite if a cost seems to have no bound."""
        (terminal, running), left = self._cost_ranges, max(self.t_span[1] - t, FLOAT64.tiny)
        return terminal[0] + left * running[0], terminal[1] + left * running[1]

    @cached_property
    def _cost_ranges(self) -> list[tuple[float, float]]:
        """From samples of the costs, on the grid and in a box three times as wide."""
        axes = self.grid.axes
        lower, upper = np.array([self.t_span, *((x.lower, x.upper) for x in axes)]).T
        margin = (upper - lower) * [0, *(not axis.periodic for axis in axes)]
        boxes = [spread(lower - k * margin, upper + k * margin, _SURVEY) for k in (0, 1)]
        times, *states = np.stack(boxes).transpose(2, 0, 1)
        terminal = evaluate(self.hamiltonian.terminal, self.known(self.t_span[1], states))
        running = evaluate(Program([self.hamiltonian.least_cost]), self.known(times, states))
        return [(_floor(*x[..., 0]), -_floor(*-x[..., 0])) for x in (terminal, running)]

    def require_convex(self, known: Sequence[Floats]) -> None:
        hamiltonian = self.hamiltonian
        with np.errstate(all="ignore"):
            outputs = hamiltonian.positive(FLOAT64, known)
        for expression, value in zip(hamiltonian.convexity, outputs, strict=False):
            if not np.all(value > 0):
                raise ValueError(
                    f"The cost is not convex in the controls: {expression} must be positive on the "
                    f"whole grid, but falls to {np.min(value):g}."
                )
        if not all(np.all(radius >= 0) for radius in outputs[len(hamiltonian.convexity) :]):
            raise ValueError("The constraint on the controls leaves none somewhere on the grid.")

    def rates(self, t: float, y: np.ndarray, controls: np.ndarray) -> np.ndarray:
        """At states (k, n), under controls (k, m) or (m,)."""
        return evaluate(self.hamiltonian.terms, [*self.known(t, y.T), *controls.T])[:, : y.shape[1]]

    def drift(self, t: float, y: np.ndarray) -> np.ndarray:
        return self.rates(t, y, self._idle_controls)

    @cached_property
    def _idle_controls(self) -> np.ndarray:
        """As near to zero as their bounds allow."""
        return np.clip(0, *self.problem.box(self.values))[len(self.grid.axes) :]

    @cached_property
    def generic_controls(self) -> np.ndarray:
        """Within their bounds, and of no special kind."""
        return self._samples[1] @ np.linspace(0, 2 / _SAMPLES, _SAMPLES)

    @cached_property
    def _samples(self) -> tuple[np.ndarray, np.ndarray]:
        """States (n, k) across the grid, and moderate controls (m, k)."""
        axes = self.grid.axes
        lower, upper = (end[len(axes) :] for end in self.problem.box(self.values))
        centre = self._idle_controls
        points = spread(
            np.concatenate([[axis.lower for axis in axes], np.maximum(lower, centre - 1)]),
            np.concatenate([[axis.upper for axis in axes], np.minimum(upper, centre + 1)]),
            _SAMPLES,
        ).T
        return points[: len(axes)], points[len(axes) :]

    def _terms(self, t: Floats, states: Iterable[Floats]) -> np.ndarray:
        """The rates and the running cost, with the sampled controls: (…, k, terms)."""
        return evaluate(self.hamiltonian.terms, [*self.known(t, states), *self._samples[1]])

    def require_periodic(self) -> None:
        """The problem must look the same from the two ends of a periodic axis."""
        times, sampled = np.linspace(*self.t_span, _SAMPLES), self._samples[0]

        def data(states: Iterable[Floats]) -> np.ndarray:
            final = evaluate(self.hamiltonian.terminal, self.known(self.t_span[1], states))
            return np.hstack([self._terms(times, states), final])

        for k, axis in enumerate(self.grid.axes):
            if axis.periodic:
                ends = [
                    data([*sampled[:k], np.full(_SAMPLES, x), *sampled[k + 1 :]])
                    for x in (axis.lower, axis.upper)
                ]
                scale = abs(np.vstack([data(sampled), *ends])).max(0)
                if (abs(ends[0] - ends[1]) > _SEAM_TOLERANCE * scale).any():
                    raise ValueError(
                        f"The problem is not periodic in {axis.state}: a rate or a cost differs "
                        f"between {axis.lower:g} and {axis.upper:g}."
                    )

    @cached_property
    def breakpoints(self) -> np.ndarray:
        return stops_within(self.problem, self.values, *self.t_span, self._signals)

    def resolving_times(self, longest: float) -> np.ndarray:
        """Times that follow the problem's own changes, of which the CFL condition knows nothing.

        They are the steps that an adaptive method of third order takes to integrate its terms.
        """
        start, end = self.t_span
        if self.autonomous:
            return np.array([start, end])
        states, longest = self._samples[0], min(longest, (end - start) / _FEWEST_STEPS)
        survey = np.nan_to_num(
            self._terms(np.linspace(start, end, 101)[:, None], states), posinf=0, neginf=0
        )
        scale = abs(survey).max((0, 1))
        return solve(
            lambda t, _: np.nan_to_num(self._terms(t, states), posinf=0, neginf=0),
            self.t_span,
            np.zeros(survey.shape[1:]),
            method="bosh3",
            rtol=0,
            atol=_TIME_TOLERANCE * longest * np.where(scale > 0, scale, 1),
            max_step=longest,
            breakpoints=self.breakpoints,
        ).t


def _floor(inside: np.ndarray, around: np.ndarray) -> float:
    """A little below the samples, or −∞ if they fall as much off the grid as a line's would."""
    inside = inside[np.isfinite(inside)]
    if not inside.size:
        return -np.inf
    least, extent = np.fmin.reduce(around, initial=inside.min()), np.ptp(inside)
    return float(least - _SLACK * extent) if least >= inside.min() - extent / 2 else -np.inf
