"""An experiment's predictions and their derivatives, for many values of the unknowns at once.

Both kinds give (rows, 1 + unknowns, measurements): the observed quantities, and then their
derivatives by each of the experiment's unknowns. A row whose solve fails is NaN.
"""

from __future__ import annotations

from dataclasses import replace
from enum import Enum, auto
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from optcontrol._core.errors import SolverError
from optcontrol._core.types import Floats
from optcontrol.backends.llvm.function import NativeFunction
from optcontrol.fitting.posing.setup import Setup
from optcontrol.fitting.posing.unknowns import Box
from optcontrol.graph.from_callable.recording import FAULT
from optcontrol.graph.memory import remembered
from optcontrol.graph.nodes import ZERO, Node, broadcast
from optcontrol.graph.program import Program
from optcontrol.integrate.native.compiled import Rerun, default_lanes, run_compiled
from optcontrol.integrate.output.solution import outputs
from optcontrol.integrate.posing.problem import Problem
from optcontrol.integrate.run import Run
from optcontrol.integrate.tracing.run import Trace
from optcontrol.sensitivities.differences import difference_quotient, tightened
from optcontrol.sensitivities.dispatch import compiled_with
from optcontrol.sensitivities.forward import Columns, widened
from optcontrol.systems.equations import Equations
from optcontrol.systems.layout import FLOAT64, flat_layout

_FEWEST_STEPS, _MORE_STEPS = 2e4, 30.0


class Effort(Enum):
    """How accurate a prediction must be. Compiled ones have exact derivatives at any effort."""

    ROUGH = auto()
    """To compare starts, as an ensemble."""
    QUICK = auto()
    """To get near a minimum."""
    FULL = auto()


class Samples(NamedTuple):
    """For each measurement, the index of its time among the outputs, and of what it observes."""

    instants: np.ndarray
    places: np.ndarray


class Predictions(Protocol):
    backend: str
    accuracy: float
    """That of the derivatives, relative to their size."""

    def __call__(self, values: np.ndarray, derivatives: bool, effort: Effort) -> np.ndarray:
        """The derivatives may come unasked."""


class _StepLimit:
    """A trial point that needs far more steps than any before it is given up, as a failure."""

    def __init__(self, problem: Problem) -> None:
        self._most, self._needed = problem.settings.max_steps, 0.0
        self._is_fixed = bool(problem.options.max_steps) or not problem.plan.adaptive

    def __call__(self, rough: bool) -> float:
        if self._is_fixed or not (rough or self._needed):
            return self._most
        return min(self._most, max(_FEWEST_STEPS, _MORE_STEPS * self._needed))

    def note(self, attempts: float) -> None:
        self._needed = max(attempts, 1.0)


class CompiledPredictions:
    """The system with its sensitivities, posed and traced once. The rows run as one ensemble.

    Raises:
        TracingError: At any call, once a Python function shows that it cannot be compiled.
    """

    backend = "llvm"

    def __init__(self, setup: Setup, problem: Problem, samples: Samples, box: Box) -> None:
        self._setup, self._posed, self._limit = setup, problem, _StepLimit(problem)
        self.accuracy, self._size = problem.settings.rtol, setup.y0.size
        compiled, columns, self._trace = compiled_with(problem, setup.variables())
        self._compiled = compiled._replace(equations=compiled.equations.with_tangents(columns))
        self._indices = [x.index for x in setup.unknowns]
        pairs = zip(columns, self._indices, strict=True)
        self._places = [(place, index) for place, index in pairs if place is not None]
        scales = zip(columns, box.scale[self._indices].tolist(), strict=True)
        magnitudes = [max(x, 1.0) if column is None else x for column, x in scales]
        self._wide = widened(problem, np.zeros(1), magnitudes)
        self._rerun, self._verified = Rerun(self._wide, self._compiled), False
        places = samples.places
        if setup.observed_states is None:
            assert problem.times is not None
            self._observation = nodes, parameters, own, _ = setup.observation(
                problem.model, box.start, problem.times
            )
            self._observe, width = _observer(nodes, len(parameters), self._size, own), len(nodes)
        else:
            places, width = np.take(setup.observed_states, places), self._size
        count = 1 + len(columns)
        self._gather = places + width * (np.arange(count)[:, None] + count * samples.instants)

    def __call__(self, values: np.ndarray, derivatives: bool, effort: Effort) -> np.ndarray:
        rough = effort is Effort.ROUGH
        parameters, numbers = (
            [*self._compiled.parameters],
            values.T if rough else values[0].tolist(),
        )
        for place, index in self._places:
            parameters[place] = numbers[index]
        problem = self._ensemble(len(values)) if rough else self._wide
        if not self._setup.has_fixed_start:
            start = problem.model.y0.reshape(len(values), -1, self._size)
            start[:, 0], start[:, 1:] = self._setup.initial(values)
        if rough:
            run = run_compiled(problem, self._compiled._replace(parameters=parameters), None)
        else:
            run = self._rerun(parameters, self._limit(rough))
        if self._trace:
            self._verify(self._trace, run)
        states = np.asarray(outputs(problem, run)[1])
        if not rough and run.status.item() >= 0:
            self._limit.note(run.steps.item() + run.rejected.item())
        else:
            states[:, run.status < 0] = np.nan
        if self._setup.observed_states is None:
            states = self._observed(states, values)
        return states.swapaxes(0, 1).reshape(len(values), -1).take(self._gather, 1)

    def _ensemble(self, rows: int) -> Problem:
        """It has one width of lanes, and so one kernel, however few rows are left."""
        problem, y0 = self._wide, self._wide.model.y0
        layout = flat_layout(FLOAT64, (rows,), y0.size)
        return problem._replace(
            model=replace(problem.model, layout=layout, y0=np.tile(y0, (rows, 1))),  # type: ignore[type-var]
            settings=problem.settings._replace(max_steps=self._limit(rough=True)),
            options=problem.options._replace(lanes=default_lanes(16, y0.size)),
        )

    def _verify(self, trace: Trace, run: Run) -> None:
        """Once, at the guess. Later, only a path that the trace could not follow is at fault."""
        data = trace.compiled.data
        assert data is not None
        if trace.whole:  # where Python's arithmetic would raise, the kernel's gave NaN
            data[FAULT] = 0.0
        if data[FAULT] or not self._verified:
            trace.verify(self._posed, run._replace(t=run.t[:1], y=run.y[:1, : self._size]))
            self._verified = True

    def _observed(self, states: np.ndarray, values: np.ndarray) -> np.ndarray:
        _, parameters, columns, data = self._observation
        points = np.empty((self._observe.inputs, len(values), len(states)))
        points[0] = self._posed.times
        for k, value in enumerate(parameters, 1):
            points[k] = value
        for place, index in zip(columns, self._indices, strict=True):
            if place is not None:
                points[1 + place] = values[:, index, None]
        points[1 + len(parameters) :] = states.T
        return self._observe(points, data).T


@remembered(64)
def _observer(
    nodes: tuple[Node, ...], parameters: int, size: int, columns: Columns
) -> NativeFunction:
    """The nodes and their variations, from the time, the parameters and the widened state."""
    equations = Equations((broadcast(ZERO, size),), parameters=parameters).with_tangents(columns)
    changes = (x for column in equations.variations(nodes) for x in column)
    return NativeFunction(Program([*nodes, *changes]), equations.states.stop)


class EagerPredictions:
    """A solve for each row, and differences of further solves for its derivatives."""

    backend = "numpy"

    def __init__(self, setup: Setup, problem: Problem, samples: Samples, box: Box) -> None:
        assert problem.times is not None
        self._setup, self._times, self._samples, self._box = setup, problem.times, samples, box
        self._posed, self._limit, self._adaptive = (
            problem,
            _StepLimit(problem),
            problem.plan.adaptive,
        )
        rtol = problem.settings.rtol if self._adaptive else 1e-13
        self._rtols = {Effort.ROUGH: 1e-6, Effort.QUICK: rtol, Effort.FULL: tightened(rtol)}
        self.accuracy = 10 * tightened(rtol) ** (2 / 3)
        self._last: tuple[tuple[bytes, Effort], np.ndarray] | None = None

    def __call__(self, values: np.ndarray, derivatives: bool, effort: Effort) -> np.ndarray:
        return np.stack([self._row(x, derivatives, effort) for x in values])

    def _row(self, values: np.ndarray, derivatives: bool, effort: Effort) -> np.ndarray:
        if self._last is None or self._last[0] != (values.tobytes(), effort):
            self._last = (values.tobytes(), effort), self._predict(values, effort)
        columns = [base := self._last[1]]
        sizes, units = np.nanmax(abs(base), 0, initial=FLOAT64.tiny), self._box.units(values)
        for x in self._setup.unknowns if derivatives else ():
            move, value = np.zeros(len(values)), values[x.index]
            unit = np.copysign(units[x.index], (x.upper - value >= value - x.lower) - 0.5)
            move[x.index] = unit  # away from the nearer bound
            moved = partial(self._moved, values, move, effort)
            if effort is Effort.FULL:
                slope = difference_quotient(moved, base, sizes, self._rtols[effort])
            else:
                share = 0.1 * self._rtols[effort] ** 0.5
                slope = (moved(share) - base) / share
            columns.append(slope / unit)
        return np.stack(columns)[:, *self._samples]

    def _moved(
        self, values: np.ndarray, move: np.ndarray, effort: Effort, share: float
    ) -> np.ndarray:
        return self._predict(values + share * move, effort)

    def _predict(self, values: np.ndarray, effort: Effort) -> np.ndarray:
        setup, times = self._setup, self._times
        options: dict[str, Floats] = {"max_steps": self._limit(effort is Effort.ROUGH)}
        if self._adaptive:
            options["rtol"] = rtol = self._rtols[effort]
            if self._posed.options.atol is not None:
                atol = self._posed.settings.atol * min(1.0, rtol / self._posed.settings.rtol)
                options["atol"] = np.reshape(atol, setup.y0.shape) if np.ndim(atol) else atol
        try:
            solution = setup.solve(values, times[-1], t_eval=times, **options)
            self._limit.note(solution.stats.steps + solution.stats.rejected)
            return setup.observe(solution, values)
        except (SolverError, ArithmeticError, ValueError):
            return np.full((len(times), setup.conditions.measurements.values.shape[1]), np.nan)
