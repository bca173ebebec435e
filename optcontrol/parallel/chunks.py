"""A batch cut into chunks of consecutive rows, each a problem of its own."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from optcontrol._core.arrays import is_tensor
from optcontrol._core.types import Array
from optcontrol.integrate.posing.models import CallableModel, Model
from optcontrol.integrate.posing.problem import Problem
from optcontrol.integrate.posing.schedule import Segments
from optcontrol.integrate.posing.symbolic import SymbolicModel
from optcontrol.systems.callables import Diagonal, Linear, Semilinear


def split(problem: Problem, count: int, group: int) -> Iterator[tuple[slice, Problem]]:
    """At most `count` chunks of nearly equal size, each with its rows of the flattened batch.

    Chunks hold whole groups of `group` rows. Python functions see the batch's axes, so their
    batch is cut along the first axis that is longer than 1.
    """
    layout = problem.model.layout
    bare = problem.options._replace(t_eval=None, events=None, breakpoints=None, params=None)
    problem = problem._replace(options=bare)  # the rest of the problem holds what these said
    if layout.rows < 2:
        yield slice(None), problem
        return
    batch = layout.batch if problem.model.calls_python else (layout.rows,)
    axis = next(k for k, length in enumerate(batch) if length > 1)
    groups = math.ceil(batch[axis] / group)
    count = min(count, groups)
    for first, last in pairwise(groups * k // count * group for k in range(count + 1)):
        chunk = _Chunk(batch, axis, first, min(last, batch[axis]))
        yield chunk.rows, chunk.of(problem)


@dataclass(frozen=True)
class _Chunk:
    """From `first` to `last` along an axis of the batch. Any axes before it have length 1."""

    batch: tuple[int, ...]
    axis: int
    first: int
    last: int

    @property
    def rows(self) -> slice:
        stride = math.prod(self.batch[self.axis + 1 :])
        return slice(self.first * stride, self.last * stride)

    def of(self, problem: Problem) -> Problem:
        settings, segments = problem.settings, problem.segments
        t0, t1 = (t if isinstance(t, float) else t[self.rows] for t in (settings.t0, settings.t1))
        if segments and len(segments.table) > 1:
            segments = Segments(segments.table[self.rows])
        return problem._replace(
            model=self._model(problem.model),
            settings=settings._replace(t0=t0, t1=t1),
            segments=segments,
        )

    def _model(self, model: Model) -> Model:
        assert isinstance(model, SymbolicModel | CallableModel)
        batch = (*self.batch[: self.axis], self.last - self.first, *self.batch[self.axis + 1 :])
        part = replace(
            model, layout=replace(model.layout, batch=batch), y0=_own(model.y0[self.rows])
        )
        if isinstance(part, SymbolicModel):  # its signals are in the table of segments
            values = {x: self._value(part.values[x], model) for x in part.equations.parameters}
            return replace(part, values=values, signals=())
        system = part.system
        if isinstance(system, Semilinear):
            system = replace(system, linear=self._linear(system.linear))
        params = {name: self._argument(value) for name, value in part.params.items()}
        return replace(part, system=system, params=params)

    def _value(self, value: Any, model: Model) -> Any:
        """A symbol's value broadcasts against the batch."""
        if not getattr(value, "ndim", 0):
            return value
        shape = model.layout.batch
        spread = value.expand(shape) if is_tensor(value) else np.broadcast_to(value, shape)
        return self._argument(spread.reshape(self.batch))

    def _argument(self, value: Any) -> Any:
        """An array is taken to be by row if its leading axes are the batch's, or have length 1."""
        if not (isinstance(value, np.ndarray) or is_tensor(value)):
            return value
        leading = value.shape[: len(self.batch)]
        by_row = (
            len(leading) == len(self.batch)
            and leading[self.axis] > 1
            and all(n in (1, length) for n, length in zip(leading, self.batch, strict=True))
        )
        index = (*[slice(None)] * self.axis, slice(self.first, self.last))
        return _own(value[index]) if by_row else value

    def _linear(self, linear: Linear) -> Linear:
        if isinstance(linear, tuple):
            return tuple(map(self._linear, linear))
        return Diagonal(self._argument(linear.values)) if isinstance(linear, Diagonal) else linear


def _own(part: Array) -> Array:
    """A view of a tensor would take the whole of its storage along when pickled."""
    return part.clone() if is_tensor(part) else part
