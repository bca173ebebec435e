"""The risk of a path of weights, with all the steps of a stream taken in one batched call.

A small model spends its time in Python, so a hundred steps at once cost little more than one. The
states are then unknowns, with yₖ₊₁ = F(yₖ, wₖ), and Newton's method finds them from those of the
last path. Each iteration is a linear recurrence in the steps' Jacobians, as the costate is.
"""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from learning_laws.hamiltonian.model.dynamics import Sample
from learning_laws.hamiltonian.model.parts import Parts, as_leaves, gradient
from learning_laws.hamiltonian.model.rows import Rows
from learning_laws.hamiltonian.model.trees import leaves, map_leaves
from learning_laws.hamiltonian.offline.sequential import SequentialRisk, by_parameter

_LEAST_BATCH = 8  # steps in a call, on average
_MOST_WORK = 4_000_000  # multiplications for a step's Jacobian, which take as long as its Python
_MOST_ENTRIES = 2**26  # of all the Jacobians
_MOST_ITERATIONS = 12
_RECURRENT = {
    getattr(torch, name + form): getattr(getattr(torch.ops.aten, name + form), overload)
    for name in ("rnn_tanh", "rnn_relu", "gru", "lstm")
    for form, overload in (("", "input"), ("_cell", "default"))
}

Risk = Callable[[Tensor], tuple[float, Tensor]]


def fastest_risk(sequential: SequentialRisk, path: Tensor) -> Risk:
    """The batched risk, if it is cheaper and agrees with the sequential one on this path.

    It does not if `torch.vmap` cannot run the model, or the loss holds a parameter by itself.
    """
    if len(path) <= _LEAST_BATCH or not path.is_cpu:
        return sequential
    expected, slopes = sequential(path)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "There is a performance drop")  # vmap would loop
            batched = _BatchedRisk(sequential, path)
            found = batched.attempt(path) if batched.pays else None
    except Exception:  # the sequential steps have just run, so it is the batching that fails
        return sequential
    close = torch.finfo(path.dtype).eps ** 0.5
    agrees = found and math.isclose(found[0], expected, rel_tol=close)
    if found and agrees and (found[1] - slopes)[1:].norm() <= close * slopes[1:].norm():
        return lambda path: batched.attempt(path) or sequential(path)
    return sequential


class _Batch(NamedTuple):
    """Steps whose samples differ only in their `data`, which is by the paths of their leaves."""

    steps: Tensor
    like: Sample
    data: dict[str, Tensor]


class _Step(nn.Module):
    """Holds the modules, so that `functional_call` can lend them weights."""

    def __init__(self, risk: SequentialRisk) -> None:
        super().__init__()
        self.held, self._step = nn.ModuleList(risk.modules), risk.step

    def forward(self, state: Parts, sample: Sample) -> tuple[Parts, Tensor | None]:
        with _Decomposed():
            return self._step(state, sample)


class _Decomposed(TorchFunctionMode):
    """Runs torch's recurrent layers as the operations that they are made of, which vmap knows."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _RECURRENT:
            return func(*args, **(kwargs or {}))
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
            return _RECURRENT[func].decompose(*args, **(kwargs or {}))


class _BatchedRisk:
    """The first step's weights are given, so it is taken once, and its slope is left at zero."""

    def __init__(self, sequential: SequentialRisk, path: Tensor) -> None:
        self._module, self._parameters = _Step(sequential), sequential.parameters
        names = {id(p): name for name, p in self._module.named_parameters()}
        self._names = [names[id(parameter)] for parameter in self._parameters]
        later = sequential.samples[1:]
        self._batches = _batches(later)
        self._order = torch.cat([batch.steps for batch in self._batches]).argsort()
        self._first_cost, states = sequential.terms[0], sequential.states[1:]
        self._rows = self._independent_rows(path[1], states[0], later[0])
        stacked = [torch.stack(column) for column in zip(*states, strict=True)]
        self._states = self._joined(stacked, path[1:])
        self._jacobians: Tensor | None = None
        self._least = math.inf
        entries = self._rows.size * self._rows.width
        self.pays = (
            len(self._batches) * _LEAST_BATCH <= len(later)
            and self._rows.size * path.shape[1] + 50 * entries <= _MOST_WORK
            and entries * len(later) <= _MOST_ENTRIES
        )

    def attempt(self, path: Tensor) -> tuple[float, Tensor] | None:
        """As the sequential risk, or None if Newton's method does not converge."""
        pieces = [by_parameter(path[1 + x.steps], self._parameters) for x in self._batches]
        starts, jacobians, cost = self._states, self._jacobians, self._first_cost
        costates = torch.zeros_like(starts)
        if starts.numel():
            if (settled := self._settled(pieces)) is None:
                return None
            starts = settled
            ends, jacobians, forcing = self._over_time(self._linearized, pieces, starts)
            costates[:-1] = _recurrence(jacobians[1:].mT, forcing[1:], backward=True)
            # To first order, this is what the states' remaining misses would add.
            cost += float((costates[:-1] * (ends[:-1] - starts[1:])).sum())
        terms, slopes = self._over_time(self._slope, pieces, starts, costates)
        cost += float(terms.double().sum())
        if cost < self._least:  # the descent goes on from its best path
            self._least, self._states, self._jacobians = cost, starts, jacobians
        return cost, torch.cat([torch.zeros_like(path[:1]), slopes.to(path.dtype)])

    def _settled(self, weights: Sequence[Parts]) -> Tensor | None:
        """The start of each step, to over half the digits. Jacobians are kept while they serve."""
        starts, jacobians, before = self._states.clone(), self._jacobians, math.inf
        for _ in range(_MOST_ITERATIONS):
            misses = self._over_time(self._end, weights, starts)[0][:-1] - starts[1:]
            miss = float((misses.abs() / (starts.abs().amax(0) + 1e-30)).max())
            if not math.isfinite(miss):
                break
            if jacobians is None or miss > before / 5:
                jacobians = self._over_time(self._linearized, weights, starts)[1]
            starts[1:] += _recurrence(jacobians[:-1], misses)
            if (before := miss) <= torch.finfo(starts.dtype).eps ** 0.5:
                return starts
        return None

    def _over_time(
        self, function: Callable[..., Parts], weights: Sequence[Parts], *columns: Tensor
    ) -> list[Tensor]:
        """`function(sample, its data, its weights, *a row of each column)` at every step."""
        results = [
            torch.vmap(partial(function, like))(data, own, *(x[steps] for x in columns))
            for (steps, like, data), own in zip(self._batches, weights, strict=True)
        ]
        if len(results) == 1:
            return list(results[0])
        return [torch.cat(parts)[self._order] for parts in zip(*results, strict=True)]

    def _step(
        self, like: Sample, data: dict[str, Tensor], weights: Parts, start: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The next state and ℓ dt."""
        sample = map_leaves(data.get, like)
        state = self._rows.parted(start) if start.numel() else ()
        lent = dict(zip(self._names, weights, strict=True))
        end, loss = torch.func.functional_call(self._module, lent, (state, sample))
        term = start.new_zeros(()) if loss is None else like.dt * loss
        return self._rows.joined(end) if end else start, term

    def _end(self, *arguments: Any) -> Parts:
        return self._step(*arguments)[:1]

    def _linearized(self, *arguments: Any) -> Parts:
        """F, ∂F/∂y as (rows, width, width), and ∂(ℓ dt)/∂y."""
        *given, start = arguments
        (end, term), pullback, *_ = torch.func.vjp(partial(self._step, *given), start)
        seeds = torch.cat([self._rows.units(start), start.new_zeros(1, *start.shape)])
        last = (torch.arange(len(seeds)) == len(seeds) - 1).to(term.dtype)
        (slopes,) = torch.vmap(pullback)((seeds, last))
        return end, slopes[:-1].transpose(0, 1), slopes[-1]

    def _slope(
        self, like: Sample, data: dict[str, Tensor], weights: Parts, start: Tensor, costate: Tensor
    ) -> Parts:
        """ℓ dt, and ∂(ℓ dt + p·F)/∂w."""
        (_, term), pullback, *_ = torch.func.vjp(
            lambda w: self._step(like, data, w, start), weights
        )
        (slopes,) = pullback((costate, torch.ones_like(term)))
        return term, torch.cat([slope.flatten() for slope in slopes])

    def _independent_rows(self, weights: Tensor, state: Parts, sample: Sample) -> Rows:
        if not state:
            return Rows((torch.Size([0]),), (weights.dtype,))
        own = [x[0] for x in by_parameter(weights[None], self._parameters)]
        start, lent = as_leaves(state), dict(zip(self._names, own, strict=True))
        with torch.enable_grad():
            end, _ = torch.func.functional_call(self._module, lent, (start, sample))
        return Rows.independent(start, lambda v: gradient(None, start, [*zip(v, end, strict=True)]))

    def _joined(self, parts: Sequence[Tensor], weights: Tensor) -> Tensor:
        return self._rows.joined(parts) if parts else weights.new_zeros(len(weights), 1, 0)


def _batches(samples: Sequence[Sample]) -> list[_Batch]:
    found = [leaves(sample[:2]) for sample in samples]
    alike: dict[Hashable, list[int]] = defaultdict(list)
    for k, (sample, own) in enumerate(zip(samples, found, strict=True)):
        alike[sample.dt, *((path, _kind(x)) for path, x in own.items())].append(k)

    def batch(steps: list[int]) -> _Batch:
        varying = [path for path, x in found[steps[0]].items() if isinstance(x, Tensor | float)]
        data = {path: torch.stack([_tensor(found[k][path]) for k in steps]) for path in varying}
        return _Batch(torch.tensor(steps), samples[steps[0]], data)

    return list(map(batch, alike.values()))


def _kind(leaf: object) -> object:
    if isinstance(leaf, Tensor):
        return leaf.shape, leaf.dtype
    return float if isinstance(leaf, float) else leaf


def _tensor(leaf: Tensor | float) -> Tensor:
    return leaf if isinstance(leaf, Tensor) else torch.tensor(leaf, dtype=torch.float64)


def _recurrence(matrices: Tensor, forcing: Tensor, backward: bool = False) -> Tensor:
    """xₖ = Aₖ xₖ₋₁ + bₖ in each row, from rest, or the same with k + 1 for k − 1."""
    result, order = forcing.clone(), slice(None, None, -1 if backward else 1)
    steps = result.numpy()[order, ..., None]
    with np.errstate(all="ignore"):
        for matrix, (before, now) in zip(matrices.numpy()[order][1:], pairwise(steps), strict=True):
            now += matrix @ before
    return result
