"""A taped solve as one operation of autograd, whose backward pass is the adjoint's."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from optcontrol._core.autograd import is_batched
from optcontrol._core.types import Array
from optcontrol.adjoint.compiled.backward import integrate_back
from optcontrol.adjoint.compiled.inputs import Inputs
from optcontrol.adjoint.compiled.stops import Impulses
from optcontrol.integrate.output.dense import DenseOutput
from optcontrol.integrate.posing.models import Compiled
from optcontrol.integrate.posing.problem import Problem
from optcontrol.integrate.run import Records, Run

Backpropagate = Callable[[Tensor, list[Tensor]], tuple[Run, DenseOutput]]
"""Solves again on torch, from the initial state and the parts of the `Inputs`."""


class _Output(NamedTuple):
    """States (…, n), with the row, the time and the place of each. Those broadcast."""

    name: str
    states: np.ndarray
    rows: np.ndarray
    t: np.ndarray
    places: np.ndarray | float = np.nan

    def impulses(self, cotangents: np.ndarray) -> tuple[np.ndarray, ...]:
        """The parts of the `Impulses` at the states that the loss depends on."""
        shape, states = self.states.shape[:-1], self.states.reshape(cotangents.shape)
        where = np.empty((3, *shape))
        where[0], where[1], where[2] = self.rows, self.t, self.places
        used = cotangents.any(1) & np.isfinite(states).all(1)
        rows, t, places = where.reshape(3, -1)[:, used]
        return rows.astype(int), t, places, cotangents[used], states[used]


def _outputs(run: Run, times: np.ndarray | None, placed: bool) -> list[_Output]:
    rows = np.arange(len(run.y))
    found = [_Output("y", run.y, rows, run.t, np.inf if placed else np.nan)]
    if run.grid is not None and times is not None:
        found.append(_Output("grid", run.grid, rows, times[:, None]))
    for name, t in (("path", 0), ("events", 1)):
        if log := getattr(run, name):
            places = log.scalars[:, -1] if placed else np.nan
            if placed and name == "path":  # a step's first point is from before its resets
                steps = np.floor(places)
                places = np.where(np.diff(steps, prepend=np.nan) == 0, places, steps)
            found.append(_Output(name, log.vectors[:, 0], log.rows, log.scalars[:, t], places))
    return found


@dataclass(eq=False)
class _Solve:
    problem: Problem
    """On the host."""
    compiled: Compiled
    columns: tuple[int, ...]
    run: Run
    outputs: list[_Output]
    backpropagate: Backpropagate | None
    read: list[tuple[_Output, Tensor]] = field(default_factory=list)
    """The cotangents that this backward pass has found for calls of the dense output."""

    def gradient(self, outputs: list[_Output], cotangents: list[np.ndarray]) -> np.ndarray:
        """By each row's initial state and then its parameters."""
        size = self.run.y.shape[1]
        pairs = zip(outputs, cotangents, strict=True)
        parts = [output.impulses(x.reshape(-1, size)) for output, x in pairs]
        impulses = Impulses(
            *(map(np.concatenate, zip(*parts, strict=True)) if parts[1:] else parts[0])
        )
        return integrate_back(self.problem, self.compiled, self.columns, self.run, impulses)

    def pull_back(self, outputs: list[_Output], cotangents: list[Tensor]) -> Array:
        """`gradient` for tensors. Batched ones go through an operator, over which torch loops."""
        if any(map(is_batched, cotangents)):
            self._outputs, _SOLVES[id(self)] = outputs, self
            return _operator()(torch.cat([x.reshape(-1) for x in cotangents]), id(self))
        return self.gradient(outputs, [x.double().numpy(force=True) for x in cotangents])

    def from_flat(self, cotangents: Tensor) -> Tensor:
        parts = cotangents.split([output.states.size for output in self._outputs])
        return torch.as_tensor(self.pull_back(self._outputs, list(parts)))

    def differentiably(
        self, outputs: list[_Output], cotangents: list[Tensor], given: tuple[Tensor, ...]
    ) -> list[Tensor | None]:
        """The gradients with a graph of their own, for higher derivatives."""
        if self.backpropagate is None:
            raise RuntimeError(
                "create_graph=True needs backpropagation, which takes neither a numpy function nor "
                "a reset. The adjoint gives their first derivatives only."
            )
        y0 = given[0]  # it may have been changed in place since
        inputs = [
            y0 - y0.detach() + y0.new_tensor(self.problem.model.y0),
            *map(torch.clone, given[1:]),
        ]
        run, dense = self.backpropagate(inputs[0], inputs[1:])
        states: list[Any] = [
            getattr(run, x.name) if x.name in ("y", "grid") else dense.of_rows(x.rows, x.t)
            for x in outputs
        ]
        wanted = [x for x in inputs if x.requires_grad]
        found = iter(
            torch.autograd.grad(states, wanted, cotangents, create_graph=True, allow_unused=True)
        )
        return [next(found) if x.requires_grad else None for x in inputs]


_SOLVES: WeakValueDictionary[int, _Solve] = WeakValueDictionary()


@cache
def _operator() -> Callable[[Tensor, int], Tensor]:
    name = "optcontrol::adjoint"
    torch.library.define(name, "(Tensor cotangents, int solve) -> Tensor")
    torch.library.impl(name, "default", lambda x, solve: _SOLVES[solve].from_flat(x))
    operator: Callable[[Tensor, int], Tensor] = torch.ops.optcontrol.adjoint
    return operator


class _Taped(torch.autograd.Function):
    """Gives a scalar whose gradient counts the calls of the dense output, and then the outputs."""

    @staticmethod
    def forward(ctx: Any, solve: _Solve, y0: Tensor, *parts: Tensor) -> tuple[Tensor, ...]:
        ctx.solve, ctx.given = solve, (y0, *parts)
        ctx.set_materialize_grads(False)
        arrays = [np.zeros(()), *(output.states.copy() for output in solve.outputs)]
        return tuple(torch.as_tensor(x, dtype=y0.dtype, device=y0.device) for x in arrays)

    @staticmethod
    def backward(
        ctx: Any, reads: Tensor | None, *given: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        solve: _Solve = ctx.solve
        pairs = [*zip(solve.outputs, given, strict=True)]
        pairs += [] if reads is None else solve.read[-int(reads) :]  # not an interrupted pass's
        solve.read.clear()
        outputs = [output for output, x in pairs if x is not None]
        cotangents = [x for _, x in pairs if x is not None]
        if not outputs:
            return (None,) * len(ctx.needs_input_grad)
        if torch.is_grad_enabled():
            return None, *solve.differentiably(outputs, cotangents, ctx.given)
        gradient, first, found = solve.pull_back(outputs, cotangents), 0, []
        for x, wanted in zip(ctx.given, ctx.needs_input_grad[1:], strict=True):
            own, first = gradient[:, first : first + x.shape[-1]], first + x.shape[-1]
            own = own if x.ndim > 1 else own.sum(0)
            found.append(torch.as_tensor(own, dtype=x.dtype, device=x.device) if wanted else None)
        return None, *found


class _Read(torch.autograd.Function):
    """Zeros that carry the derivatives of the dense output. They join the solve's one pass back."""

    @staticmethod
    def forward(ctx: Any, token: Tensor, solve: _Solve, output: _Output) -> Tensor:
        ctx.solve, ctx.output, ctx.one = solve, output, torch.ones_like(token)
        return token.new_zeros(output.states.shape)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, None, None]:
        ctx.solve.read.append((ctx.output, cotangent))
        return ctx.one, None, None


def with_adjoint(
    problem: Problem, host: Problem, inputs: Inputs, run: Run, backpropagate: Backpropagate | None
) -> Run:
    """A taped run of the `host` problem, with its states as tensors that lead to the adjoint."""
    placed = any(inputs.compiled.equations.resets)
    outputs = _outputs(run, problem.times, placed)
    solve = _Solve(host, *inputs[:2], run, outputs, None if placed else backpropagate)
    token, *tensors = _Taped.apply(solve, problem.model.y0, *inputs.parts)
    changes: dict[str, Any] = {"tape": (), "gradient": "adjoint"}
    for (name, *_), states in zip(outputs, tensors, strict=True):
        if isinstance(log := getattr(run, name), Records):
            states = Records(log.rows, log.scalars[:, : -1 if placed else None], states[:, None])
        changes[name] = states
    if run.pieces:
        rows = np.arange(len(run.y))
        changes["pieces"] = run.pieces._replace(
            vectors=problem.model.layout.ops.array(run.pieces.vectors)
        )
        changes["derivatives"] = lambda t, y: _Read.apply(
            token, solve, _Output("dense", y, rows, t)
        )
    return run._replace(**changes)
