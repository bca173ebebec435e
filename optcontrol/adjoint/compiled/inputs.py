"""A problem on tensors as compiled equations, with the parameters that it is differentiated by."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import torch
from torch import Tensor

from optcontrol._core.arrays import is_tensor, to_host
from optcontrol.integrate.posing.models import CallableModel, Compiled
from optcontrol.integrate.posing.problem import Problem
from optcontrol.integrate.posing.symbolic import SymbolicModel
from optcontrol.integrate.posing.tensor_values import Columns, TensorValues, places
from optcontrol.integrate.posing.variables import Variables
from optcontrol.integrate.run import Run
from optcontrol.systems.layout import FLOAT64, flat_layout

if TYPE_CHECKING:
    from optcontrol.integrate.tracing.run import Trace


def needs_gradient(x: object) -> bool:
    return is_tensor(x) and x.requires_grad and torch.is_grad_enabled()


def on_host(problem: Problem) -> Problem:
    """The same problem in float64 numpy arrays. A symbolic one's parameters stay as they are."""
    model = problem.model
    y0 = to_host(model.y0).copy()
    changes: dict[str, Any] = {"y0": y0}
    if isinstance(model, CallableModel):
        changes["layout"] = replace(model.layout, ops=FLOAT64, dtypes=())
        changes["params"] = {k: _as_numbers(x) for k, x in model.params.items()}
    else:
        changes["layout"] = flat_layout(FLOAT64, model.layout.batch, y0.shape[-1])
    return problem._replace(model=replace(model, **changes))  # type: ignore[type-var]


def _as_numbers(value: object) -> object:
    if not is_tensor(value):
        return value
    array = to_host(value) if needs_gradient(value) else value.numpy(force=True)
    return array.copy() if array.ndim else array.item()


def moving_arrays(values: Mapping[Any, object]) -> list[Columns]:
    """Those of a symbolic system's parameters that need a gradient."""
    if isinstance(values, TensorValues):
        return [x for x in values.arrays if needs_gradient(x.values)]
    return [Columns.of([k], x[..., None]) for k, x in values.items() if needs_gradient(x)]  # type: ignore[index]


class Inputs(NamedTuple):
    compiled: Compiled
    columns: tuple[int, ...]
    """The indices of the parameters that need a gradient."""
    parts: list[Tensor]
    """Their values side by side. A part is (rows, k), or (k,) if the rows share it."""
    trace: Trace | None

    @classmethod
    def of(cls, problem: Problem) -> Inputs:
        """Raises `TracingError` for a Python function that cannot be compiled."""
        model, trace, variables = problem.model, None, None
        if model.calls_python:
            from optcontrol.integrate.tracing.run import Trace

            host = on_host(problem)
            if isinstance(model, CallableModel):
                names = [name for name, x in model.params.items() if needs_gradient(x)]
                variables = Variables.of(host.model, names, None) if names else None
            trace = Trace(host, variables)
        compiled = trace.compiled if trace else model.compiled()
        assert compiled is not None
        parts: list[Tensor] = []
        columns: tuple[int, ...] = ()
        batch = model.layout.batch
        if isinstance(model, SymbolicModel):
            for symbols, values, _ in moving_arrays(model.values):
                own, used = places(model.equations, symbols)
                values, columns = values if used is None else values[..., used], columns + own
                parts.append(
                    values.expand(*batch, -1).flatten(0, -2) if values.ndim > 1 else values
                )
        elif variables and trace:
            assert isinstance(model, CallableModel)
            columns = tuple(trace.places.values())
            for name, (_, by_row) in variables.keywords.items():
                shape = (model.layout.rows, -1) if by_row else (-1,)
                parts.append(cast(Tensor, model.params[name]).reshape(shape))
        return cls(compiled, columns, parts, trace)

    def values(self, rows: int, convert: Callable[[Tensor], Tensor]) -> Tensor:
        """The parts in one format, as (rows, columns)."""
        parts = [convert(x).expand(rows, -1) for x in self.parts or [torch.empty(0)]]
        return torch.cat(parts, 1) if parts[1:] else parts[0]

    def verify(self, problem: Problem, run: Run) -> None:
        """Raise `TracingError` unless Python functions would have done as in this compiled run."""
        if self.trace:
            self.trace.verify(on_host(problem), run)
