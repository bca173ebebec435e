"""Calling a torch callable's field outside the steps, to learn what kind of field it is."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import Tensor

from optcontrol._core.autograd import differentiated
from optcontrol.backends.continuity import Survey
from optcontrol.backends.interception import RandomState
from optcontrol.backends.operations import Scalar
from optcontrol.integrate.controller import TIME_ROUNDING
from optcontrol.integrate.eager import EagerDriver
from optcontrol.integrate.posing.problem import Problem


class Probe:
    """Takes a first look at the start. Its times are (rows, 1), and its rates (rows, n)."""

    def __init__(self, problem: Problem) -> None:
        model, driver = problem.model, EagerDriver(problem)
        self._problem, self._layout, self._dynamics = problem, model.layout, model.eager()[0]
        self._segments, self._device = driver.ports().segments, model.y0.device
        self._draws: RandomState | None = None
        """If the field draws random numbers, those that it gets in every call from here."""
        self.survey = survey = Survey()
        self.noisy = False
        """Whether the field gives other values when it is called again."""

        start, untouched = driver.initial_progress(), RandomState(self._device)
        rate, t = self.field(start.segment), self.time(start.t, start.segment)
        first, settled = survey.call(rate, t, start.y), RandomState(self._device)
        self.differentiated = differentiated(model.y0) or differentiated(first)
        """Whether a derivative flows from the start."""
        if not (self.differentiated or survey.sources or untouched.outdated()):
            return
        first, again = first.detach(), survey.look(rate, t, start.y).detach()
        self.noisy = bool((again - first).abs().max() > survey.epsilon**0.5 * first.abs().max())
        if settled.outdated():  # what only the first call draws, the field has kept
            self._draws = untouched
            untouched.restore()

    @property
    def repeatable(self) -> bool:
        return self._draws is not None or not self.noisy

    def column(self, x: Scalar) -> Tensor:
        return self._layout.ops.precise(x).reshape(-1, 1).expand(self._layout.rows, 1)

    def time(self, t: Scalar, segment: Scalar) -> Tensor:
        """Kept a hair inside the segment, as it is in the steps."""
        t = self.column(t)
        if not self._problem.segments:
            return t
        t0, t1 = map(self.column, self._problem.settings[:2])
        (low, high, *_), hair = self._segments.read(segment), 2 * TIME_ROUNDING * t.abs() + 1e-300
        first = t0.minimum(t1).maximum(self.column(low))
        last = t0.maximum(t1).minimum(self.column(high))
        return t.clamp(first + hair, last - hair)

    def field(self, segment: Scalar) -> Callable[[Tensor, Tensor], Tensor]:
        layout = self._layout
        terms = self._segments.read(segment)[2:] if self._problem.segments else ()

        def rate(t: Tensor, y: Tensor) -> Tensor:
            at = (t, y) if layout.batch else (t.reshape(()), y.reshape(-1))
            if self._draws:
                self._draws.restore()
            return layout.ops.array(self._dynamics.rate(*at, terms)).reshape(layout.rows, -1)

        return rate

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Leave the random numbers of the solve as they are."""
        untouched = RandomState(self._device)
        yield
        if untouched.outdated():
            self._draws = self._draws or untouched
            untouched.restore()
