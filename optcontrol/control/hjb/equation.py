"""A game with its parameters' values and a grid."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from optcontrol._core.types import Floats
from optcontrol._solve import solve
from optcontrol.control.argmin import spread
from optcontrol.control.hjb.game import Game
from optcontrol.control.hjb.grid import Grid
from optcontrol.control.hjb.hamiltonian import GridHamiltonian
from optcontrol.control.hjb.sets import LevelSets
from optcontrol.control.problem import ControlProblem
from optcontrol.control.statement import Values, values_at
from optcontrol.control.terms.breakpoints import stops_within
from optcontrol.graph.program import Program
from optcontrol.integrate.posing.inputs import evaluate
from optcontrol.systems.layout import FLOAT64
from optcontrol.systems.signals import Signal

_SAMPLES = 32
_SURVEY, _SLACK = 1024, 0.05  # samples of a cost, and the share of its range that they may miss
_FEWEST_STEPS = 64  # of a problem that varies, so that a quiet start does not hide what follows
_TIME_TOLERANCE = 1e-5
_SEAM_TOLERANCE = 1e-2
_TINY = float(FLOAT64.tiny)
_FAR = 1e30  # stands for a state or a signal of any size
_HAIR = 1e-11  # of an axis


@dataclass(frozen=True, eq=False)
class Equation:
    """Its fields are the level-set function W, if there are sets, and then the value V."""

    game: Game
    values: Values
    grid: Grid
    t_span: tuple[float, float]
    """On an infinite horizon, any finite one from its start: the march goes back from its end."""
    infinite: bool
    discount: float
    sets: LevelSets = field(default_factory=LevelSets)

    def with_sets(self) -> Equation:
        """They are scaled to the present grid."""
        if not self.game.sets:
            return self
        times = self.sample_times(set() if self.autonomous else {0})
        return replace(self, sets=LevelSets.of(self.game, self.grid, self.known, times))

    @property
    def problem(self) -> ControlProblem:
        return self.game.problem

    @property
    def hamiltonian(self) -> GridHamiltonian:
        return self.problem.derived(GridHamiltonian, self.game)

    @property
    def has_level(self) -> bool:
        return bool(self.game.sets)

    @cached_property
    def has_value(self) -> bool:
        """Not for the least time, which the arrival of W's zero level gives more accurately."""
        cost, final = self.problem.running_cost, self.problem.terminal_cost
        timed = self.has_arrivals and cost.is_number and cost.is_positive and final.is_zero
        return self.game.has_cost and not timed

    @property
    def has_arrivals(self) -> bool:
        """Whether the time to reach the target depends on the state alone."""
        return "target" in self.game.sets and self.autonomous

    def duration(self, times: Floats) -> Floats:
        """What a unit cost adds up to in these times, with the discount."""
        return -np.expm1(-self.discount * times) / self.discount if self.discount else times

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
        at_end_only = terminal and "target" not in self.game.sets
        if at_end_only or reads.isdisjoint([0, *(k for k, x in inputs if isinstance(x, Signal))]):
            return np.array(self.t_span[1:])
        middles = (self.breakpoints[:-1] + self.breakpoints[1:]) / 2
        return np.union1d(middles[:: 1 + len(middles) // _SAMPLES], np.linspace(*self.t_span, 9))

    def terminal_values(self) -> np.ndarray:
        """(fields, *shape)."""
        known = self.known(self.t_span[1], self.mesh())
        return np.stack([evaluate(x, known)[..., 0] for x in self._finals])

    @property
    def _finals(self) -> list[Program]:
        level = [self.sets.final] if self.has_level else []
        return level + [self.hamiltonian.terminal] * self.has_value

    def limits(self, t: float) -> tuple[list[list[float]], float]:
        """What each field seems to stay between at t, and what the value is proved to stay above.

        A limit is infinite if a cost has none.
        """
        *finals, running = self._ranges
        if not self.has_value:
            return finals, -math.inf
        left = max(self.t_span[1] - t, _TINY)
        decay, duration = max(math.exp(-self.discount * left), _TINY), float(self.duration(left))
        ends, rates = (*finals[-1], self._least_costs[0]), (*running, self._least_costs[1])
        low, high, floor = (
            decay * g + duration * cost for g, cost in zip(ends, rates, strict=True)
        )
        if self.sets.target:  # a path may end at once
            low, high, floor = min(low, ends[0]), max(high, ends[1]), min(floor, ends[2])
        return [*finals[:-1], [low, high]], floor

    @cached_property
    def _least_costs(self) -> list[float]:
        """Bounds on the terminal and the running one, by intervals or else from the nodes."""
        hamiltonian, anything = self.hamiltonian, (-_FAR, _FAR)
        ranges = [self.t_span, *[anything] * len(self.grid.axes)]
        ranges += [anything if isinstance(x, Signal) else (x, x) for x in self.values.values()]
        bounds = evaluate(hamiltonian.lower_bounds, [*np.array(ranges, float).T.ravel()])
        least, known = np.fmax(bounds, -np.inf).tolist(), self.known(self.t_span[1], self.mesh())
        for k, cost in enumerate([hamiltonian.terminal, hamiltonian.running]):
            steady = len(self.sample_times(cost.reads, terminal=not k)) == 1
            if steady and least[k] < self._ranges[k - 2][0]:
                least[k] = max(least[k], self.grid.least_between(evaluate(cost, known)[..., 0]))
        return least

    @cached_property
    def _ranges(self) -> list[list[float]]:
        """From samples of the costs, on the grid and in a box three times as wide."""
        axes = self.grid.axes
        lower, upper = np.array([self.t_span, *((x.lower, x.upper) for x in axes)]).T
        margin = (upper - lower) * [0, *(not axis.periodic for axis in axes)]
        boxes = [spread(lower - k * margin, upper + k * margin, _SURVEY) for k in (0, 1)]
        times, *states = np.stack(boxes).transpose(2, 0, 1)
        ends = [self.t_span[1]] * self.has_level + [times if self.sets.target else self.t_span[1]]
        finals = [
            evaluate(x, self.known(t, states)) for x, t in zip(self._finals, ends, strict=False)
        ]
        running = evaluate(self.hamiltonian.running, self.known(times, states))
        return [[_floor(*x[..., 0]), -_floor(*-x[..., 0])] for x in (*finals, running)]

    def require_convex(self, known: Sequence[Floats]) -> None:
        hamiltonian = self.hamiltonian
        with np.errstate(all="ignore"):
            outputs = hamiltonian.positive(FLOAT64, known)
        convexity = hamiltonian.cost.convexity
        for expression, value in zip(convexity, outputs, strict=False):
            if not np.all(value > 0):
                raise ValueError(
                    "The cost is not convex in the controls, or not concave in the disturbances: "
                    f"{expression} must be positive on the whole grid, but falls to "
                    f"{np.min(value):g}."
                )
        if not all(np.all(radius >= 0) for radius in outputs[len(convexity) :]):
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

    def _sampled(self, terms: Program, t: Floats, states: Iterable[Floats]) -> np.ndarray:
        """With the sampled controls: (…, k, terms)."""
        return evaluate(terms, [*self.known(t, states), *self._samples[1]])

    def require_periodic(self) -> None:
        """The problem must look the same from the two ends of a periodic axis."""
        times, sampled = np.linspace(*self.t_span, _SAMPLES), self._samples[0]

        def data(states: Iterable[Floats]) -> np.ndarray:
            final = evaluate(self.hamiltonian.terminal, self.known(self.t_span[1], states))
            return np.hstack([self._sampled(self.hamiltonian.terms, times, states), final])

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

        def terms(t: Floats, _: object = None) -> np.ndarray:
            values = self._sampled(self.hamiltonian.changing, t, states)
            return np.nan_to_num(values, posinf=0, neginf=0)

        survey = terms(np.linspace(start, end, 101)[:, None])
        scale = abs(survey).max((0, 1))
        return solve(
            terms,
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
