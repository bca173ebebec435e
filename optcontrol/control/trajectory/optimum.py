"""What `optimize` returns."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import sympy as sp

from optcontrol._core.meshes import subdivided
from optcontrol._core.spans import within_span
from optcontrol._core.summary import summary
from optcontrol._core.types import ArrayLike, Key
from optcontrol.control.statement import Values, values_at
from optcontrol.control.trajectory.leg import Leg
from optcontrol.control.trajectory.path import Outcome, Residuals
from optcontrol.control.trajectory.perturbation.neighbours import neighbours
from optcontrol.control.trajectory.posing.residuals import hamiltonian
from optcontrol.control.trajectory.posing.standard_form import START, Posed
from optcontrol.graph.from_sympy import to_program
from optcontrol.integrate.posing.inputs import evaluate
from optcontrol.integrate.posing.keys import Keys
from optcontrol.systems.expressions import MATRICES, as_entries, read_shape
from optcontrol.systems.ode import as_written
from optcontrol.systems.signals import Signal

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from optcontrol.control.trajectory.perturbation.feedback import NeighbouringFeedback

_PLOTTED_POINTS = 400


@dataclass(frozen=True, eq=False)
class Optimum:
    """The path that `optimize` found: a local minimum, if `success`.

    `state(s)`, `control(s)` and `costate(s)` take any times s and add a last axis. `best[x]` is any
    expression in the states, controls, costates, parameters and time, at the times `best.t`. Over
    several phases the variables are those of any phase, and are NaN in a phase that lacks them.

    >>> x, u = sp.symbols("x u")
    >>> problem = oc.ControlProblem({x: u}, [u], x**2 + u**2, initial=[1], t_span=(0, 1))
    >>> best = oc.optimize(problem)
    >>> round(best.cost, 4), best.control(0).round(4)
    (0.7616, array([-0.7616]))
    """

    cost: float
    """The running cost's integral and the terminal cost, together."""
    residuals: Residuals
    """The errors in the path's constraints and conditions of optimality, in the problem's units.

    `defect` is how far the state misses when an integrator of higher order runs the control over
    each interval, summed. `boundary` is the largest miss of an initial value or a final constraint.
    `constraints` is the largest violation of a bound or a path constraint, between the nodes too.
    `gap` is ∫ ℋ(u) − min ℋ dt: to first order, what a better control could still save.
    """
    status: Outcome
    """How the search ended."""
    message: str
    """The same in words, with the likely cause of a failure."""
    transcription: str
    """"shooting" or "collocation": the one that gave this path."""
    iterations: int
    """Over all meshes and starts."""
    posed: Posed = field(repr=False)
    """The problem as it was solved, with the values that it was given."""
    whole: tuple[Leg, ...] = field(repr=False)
    """The path of every phase."""
    shown: range = field(repr=False)
    """Which of the phases this is about."""

    @property
    def legs(self) -> tuple[Leg, ...]:
        return self.whole[self.shown.start : self.shown.stop]

    @property
    def success(self) -> bool:
        return self.status is Outcome.OPTIMAL

    @property
    def t_final(self) -> float:
        return float(self.legs[-1].edges[-1])

    @property
    def params(self) -> dict[sp.Expr, float | Signal]:
        """The value of each parameter, whether it was given or found."""
        return {as_written(x): value for x, value in self._values.items()}

    @cached_property
    def phases(self) -> tuple[Optimum, ...]:
        """Each phase by itself, with its own variables, times and share of the cost."""
        return tuple(
            replace(self, cost=self.whole[k].cost, shown=range(k, k + 1)) for k in self.shown
        )

    @property
    def mesh(self) -> np.ndarray:
        """The edges of the collocation intervals or of the shooting arcs."""
        return np.concatenate([*(leg.edges[:-1] for leg in self.legs), [self.t_final]])

    @property
    def multipliers(self) -> np.ndarray:
        """ν, in the order of `Pontryagin.multipliers`, and phase after phase."""
        found = []
        for leg in self.legs:
            stated, own = leg.stated, leg.path.multipliers
            found += [own[: len(stated.final_equalities)]]
            found += [
                own[len(leg.instance.problem.final_equalities) :][: len(stated.final_inequalities)]
            ]
        return np.concatenate(found)

    @cached_property
    def t(self) -> np.ndarray:
        """Times that resolve the path: several in each interval of the mesh."""
        edges = self.mesh
        share = _PLOTTED_POINTS * np.diff(edges) / (edges[-1] - edges[0])
        return subdivided(edges, np.maximum(share, 4).astype(int))

    def state(self, times: ArrayLike) -> np.ndarray:
        """Where a link makes it jump, the value from then on."""
        return self._at(self.symbols("states"), self._within(times))

    def control(self, times: ArrayLike) -> np.ndarray:
        """Where it jumps, the value from then on."""
        return self._at(self.symbols("controls"), self._within(times))

    def costate(self, times: ArrayLike) -> np.ndarray:
        """The gradient of the cost to go by the state."""
        return self._at(self.symbols("costates"), self._within(times))

    def hamiltonian(self, times: ArrayLike) -> np.ndarray:
        """ℓ + p · f, which is constant in a phase that is autonomous."""
        values = self._by_leg(
            lambda leg, s: [hamiltonian(leg.instance, *leg.points(s))], 1, self._within(times)
        )
        return values[..., 0][()]

    def evaluate(self, expression: Key, times: ArrayLike) -> np.ndarray:
        """An expression, or a variable by its name, at any times."""
        return self._evaluate(expression, self._within(times))

    def _evaluate(
        self, expression: Key, times: np.ndarray, phase: np.ndarray | None = None
    ) -> np.ndarray:
        problem = self.legs[0].instance.problem
        variables = [x for kind in ("states", "controls", "costates") for x in self.symbols(kind)]
        inputs = (*variables, problem.time, *self._values)
        if isinstance(expression, str):
            expression = Keys(inputs, "name").named(expression)
        if not isinstance(expression, (sp.Basic, *MATRICES)):
            raise TypeError(f"Expected a sympy expression, as in best[x], not {expression!r}.")
        entries = as_entries(expression, map(as_written, inputs))
        program = to_program(map(self.legs[0].stated.system.in_symbols, entries.flat), inputs)
        rows = np.moveaxis(self._at(variables, times, phase), -1, 0)
        values = evaluate(program, [*rows, times, *values_at(self._values, times)])
        return values.reshape((*values.shape[:-1], *read_shape(entries)))[()]

    def __getitem__(self, expression: Key) -> np.ndarray:
        return self.evaluate(expression, self.t)

    def sensitivity(self, of: Key, by: Key, times: ArrayLike | None = None) -> np.ndarray:
        """The derivative of the optimum by a parameter, or by a state's initial value.

        It is a central difference of two more solves on the same mesh, which are kept. Constraints
        stay active as they were, and switching times move.

        Args:
            of: "cost", "t_final", or an expression as in `evaluate`, such as a free parameter.
            by: A parameter or a state, or its name.
            times: Those at which an expression is read, by default `t`.
        """
        self._check_optimal("sensitivity")
        by = Keys([*self.posed.params, *self.whole[0].stated.states], "parameter or state")[by]
        if not isinstance(by, sp.Symbol):
            raise ValueError("A sensitivity is by one number. Give an entry of the array.")
        if by not in self._neighbours:
            self._neighbours[by] = neighbours(self.posed, self.whole, by)
        *others, step = self._neighbours[by]
        times = self._within(self.t if times is None else times)

        def read(legs: list[Leg]) -> np.ndarray:
            other = replace(self, whole=tuple(legs), cost=sum(legs[k].cost for k in self.shown))
            if isinstance(of, str) and of in ("cost", "t_final"):
                return np.array(getattr(other, of))
            return other._evaluate(of, times, self._phase_at(times))

        return (read(others[1]) - read(others[0])) / step

    def feedback(self) -> NeighbouringFeedback:
        """The linear feedback that keeps a path optimal, to first order, after a disturbance."""
        from optcontrol.control.trajectory.perturbation.feedback import NeighbouringFeedback

        self._check_optimal("feedback law")
        if len(self.shown) > 1:
            raise ValueError("Each phase has its own feedback law: best.phases[k].feedback().")
        return NeighbouringFeedback.of(self.whole, self.shown.start)

    def _check_optimal(self, wanted: str) -> None:
        if not self.success:
            raise ValueError(f"This result is {self.status}, so it has no {wanted}.")

    @cached_property
    def _neighbours(self) -> dict[sp.Symbol, tuple[list[Leg], list[Leg], float]]:
        return {}

    def plot(self, *expressions: Key) -> Figure:
        """Draw the states, controls and costates, or the given expressions, against time."""
        from optcontrol.control.trajectory.plotting import plot_curves

        panels = {x: self.symbols(f"{x}s") for x in ("state", "control", "costate")}
        ends = np.array([leg.edges[0] for leg in self.legs[1:]])
        times = np.sort(np.append(self.t, np.nextafter(ends, -np.inf)))
        bounds = [
            pair
            for x in (leg.instance for leg in self.legs)
            for pair in zip(x.problem.bounds, zip(x.lower, x.upper, strict=True), strict=True)
        ]
        title = f"cost {self.cost:.7g}" + f" ({self.status})" * (not self.success)
        shown = {"": expressions} if expressions else {k: x for k, x in panels.items() if x}
        return plot_curves(times, self.evaluate, shown, bounds, ends, title)

    def symbols(self, kind: str) -> list[sp.Symbol]:
        """The "states", the "controls" or the "costates", in the order of the last axis."""
        return list(dict.fromkeys(x for leg in self.legs for x in getattr(leg.stated, kind)))

    @cached_property
    def _values(self) -> Values:
        return {x: value for leg in self.legs for x, value in leg.values.items() if x != START}

    def _within(self, times: ArrayLike) -> np.ndarray:
        """A free time is only as exact as the solve, so a little beyond it counts as it."""
        start, end = self.legs[0].edges[0], self.t_final
        free = self.legs[-1].instance.free_time or START in self.legs[-1].values
        return within_span(times, start, end, 1e-6 * (end - start) * free)

    def _at(
        self, symbols: list[sp.Symbol], times: np.ndarray, phase: np.ndarray | None = None
    ) -> np.ndarray:
        def rows(leg: Leg, times: np.ndarray) -> list[np.ndarray]:
            own = leg.variables(times)
            return [own[x] if x in own else np.nan * times for x in symbols]

        return self._by_leg(rows, len(symbols), times, phase)

    def _phase_at(self, times: np.ndarray) -> np.ndarray:
        return np.searchsorted([leg.edges[0] for leg in self.legs[1:]], times, "right")

    def _by_leg(
        self,
        rows: Callable[[Leg, np.ndarray], list[np.ndarray]],
        count: int,
        times: np.ndarray,
        phase: np.ndarray | None = None,
    ) -> np.ndarray:
        if len(self.legs) == 1:
            return np.array(rows(self.legs[0], times.ravel())).T.reshape(*times.shape, count)
        phase = self._phase_at(times) if phase is None else phase
        values = np.empty((*times.shape, count))
        for k, leg in enumerate(self.legs):
            if (own := phase == k).any() and count:
                values[own] = np.transpose(rows(leg, times[own]))
        return values

    def __repr__(self) -> str:
        numbers = {name: x for name, x in self.params.items() if isinstance(x, int | float)}
        return summary(
            f"Optimum by {self.transcription}, after {self.iterations} iterations",
            status=self.status if self.success else f"{self.status}: {self.message}",
            cost=self.cost,
            final_time=self.t_final,
            parameters=numbers or None,
            residuals={name: f"{x:.1e}" for name, x in vars(self.residuals).items()},
        )
