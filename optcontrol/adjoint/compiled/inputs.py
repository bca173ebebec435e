"""A problem on tensors as compiled equations, with the parameters that it is differentiated by."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from optcontrol._core.arrays import is_tensor, to_host
from optcontrol.integrate.posing.models import CallableModel, Compiled
from optcontrol.integrate.posing.problem import Problem
from optcontrol.integrate.posing.symbolic import SymbolicModel
from optcontrol.integrate.posing.tensor_values import Columns, TensorValues, places
from optcontrol.integrate.posing.variables import Variables
from optcontrol.integrate.run import Run
from optcontrol.systems.layout import FLOAT64

if TYPE_CHECKING:
    from optcontrol.integrate.tracing.run import Trace


def needs_gradient(x: object) -> bool:
    return is_tensor(x) and x.requires_grad and torch.is_grad_enabled()


def on_host(problem: Problem) -> Problem:
    """The same problem in float64 numpy arrays. A symbolic one's parameters stay as they are."""
    model = problem.model
    layout = replace(model.layout, ops=FLOAT64, dtypes=())
    changes: dict[str, Any] = {"layout": layout, "y0": to_host(model.y0).copy()}
    if isinstance(model, CallableModel):
        changes["params"] = {k: _as_numbers(x) for k, x in model.params.items()}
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
    return [Columns([k], x[..., None]) for k, x in values.items() if needs_gradient(x)]  # type: ignore[index]


class Inputs(NamedTuple):
    compiled: Compiled
    columns: tuple[int, ...]
    """The indices of the parameters that need a gradient."""
    values: Tensor
    """Theirs, as (rows, columns), or (1, columns) if the rows share them all."""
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
            for symbols, values in moving_arrays(model.values):
                own, used = places(model.equations, symbols)
                values, columns = values if used is None else values[..., used], columns + own
                parts.append(
                    values.expand(*batch, -1).flatten(0, -2) if values.ndim > 1 else values[None]
                )
        elif variables and trace:
            assert isinstance(model, CallableModel)
            columns = tuple(trace.places.values())
            for name, (_, by_row) in variables.keywords.items():
                parts.append(model.params[name].reshape(model.layout.rows if by_row else 1, -1))  # type: ignore[attr-defined]
        return cls(compiled, columns, _side_by_side(parts, model.y0), trace)

    def verify(self, problem: Problem, run: Run) -> None:
        """Raise `TracingError` unless Python functions would have done as in this compiled run."""
        if self.trace:
            self.trace.verify(on_host(problem), run)


def _side_by_side(parts: list[Tensor], like: Tensor) -> Tensor:
    if len(parts) < 2:
        return parts[0] if parts else like.new_empty(1, 0)
    rows = max(map(len, parts))
    if len({(len(x), x.device) for x in parts}) > 1:
        parts = [x.to(like.device).expand(rows, -1) for x in parts]
    return torch.cat(parts, 1)
