"""Parameters that are tensors, kept in whole arrays: autograd's work goes by the operation."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence, Set
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import sympy as sp

from optcontrol._core.arrays import to_host
from optcontrol.systems.symbolic import SymbolicEquations

if TYPE_CHECKING:
    from torch import Tensor

Values = dict[sp.Symbol, Any]


class Columns(NamedTuple):
    symbols: Sequence[sp.Symbol]
    values: Tensor
    """(*batch, symbols)"""
    members: frozenset[sp.Symbol]
    """The symbols again. Sets hand on their hashes, which sympy would compute in Python."""

    @classmethod
    def of(cls, symbols: Sequence[sp.Symbol], values: Tensor) -> Columns:
        return cls(symbols, values, frozenset(symbols))

    def without(self, symbols: Set[sp.Symbol]) -> Columns:
        if self.members.isdisjoint(symbols):
            return self
        kept = [k for k, x in enumerate(self.symbols) if x not in symbols]
        return Columns.of([self.symbols[k] for k in kept], self.values[..., kept])


class TensorValues(Mapping[sp.Symbol, Any]):
    """Values by symbol. The `arrays` are split into their entries only when one is asked for."""

    def __init__(self, arrays: Sequence[Columns], others: Values) -> None:
        self.arrays, self.others = arrays, others

    @classmethod
    def of(
        cls, arrays: list[Columns], tensors: Values, entries: Values, others: Values
    ) -> TensorValues:
        """The `tensors` and the `others` were given alone, and override those of any array.

        Single tensors of one kind are stacked. `entries` are from arrays that are not tensors, and
        came later than any of the `arrays` that has them too.
        """
        import torch

        entries = {x: value for x, value in entries.items() if x not in tensors} | others
        taken, kept = {*tensors, *entries}, []
        for array in reversed(arrays):
            kept.append(array.without(taken))
            taken |= array.members
        alike: dict[object, list[sp.Symbol]] = {}
        for symbol, x in tensors.items():
            alike.setdefault((x.shape, x.dtype, x.device, x.requires_grad), []).append(symbol)
        stacked = (Columns.of(x, torch.stack([tensors[k] for k in x], -1)) for x in alike.values())
        return cls([*(x for x in kept[::-1] if x.symbols), *stacked], entries)

    @cached_property
    def _entries(self) -> Values:
        import torch

        with torch.enable_grad():  # the first to ask may be under no_grad
            pairs = [zip(symbols, x.unbind(-1), strict=True) for symbols, x, _ in self.arrays]
        return dict(chain(*pairs)) | self.others

    def __getitem__(self, symbol: sp.Symbol) -> Any:
        return self._entries[symbol]

    def __iter__(self) -> Iterator[sp.Symbol]:
        return chain(*(x.symbols for x in self.arrays), self.others)

    def __len__(self) -> int:
        return sum(len(x.symbols) for x in self.arrays) + len(self.others)

    @cached_property
    def samples(self) -> list[Any]:
        return [
            *(x.values.new_empty(x.values.shape[:-1]) for x in self.arrays),
            *self.others.values(),
        ]

    def in_order(self, equations: SymbolicEquations) -> list[Any]:
        """The values of its parameters, with floats and numpy arrays in place of the tensors."""
        found: list[Any] = [None] * len(equations.parameters)
        for symbols, tensor, _ in self.arrays:
            (own, used), x = places(equations, symbols), to_host(tensor)
            x = x if used is None else x[..., used]
            for k, value in zip(
                own, np.moveaxis(x, -1, 0) if x.ndim > 1 else x.tolist(), strict=True
            ):
                found[k] = value
        if self.others:
            found = [*map(self.others.get, equations.parameters, found)]
        return found


def places(
    equations: SymbolicEquations, symbols: Sequence[sp.Symbol]
) -> tuple[tuple[int, ...], list[int] | None]:
    """Among the equations' parameters, of the symbols that they use; and which, unless all."""
    cache = equations.cache.setdefault(places, {})
    if (known := cache.get(symbols[0])) is None or known[0] != symbols:
        place = {x: k for k, x in enumerate(equations.parameters)}
        used = [k for k, x in enumerate(symbols) if x in place]
        own = tuple(place[symbols[k]] for k in used)
        known = cache[symbols[0]] = symbols, own, None if len(used) == len(symbols) else used
    return known[1], known[2]


def given_symbols(values: Mapping[sp.Symbol, Any]) -> set[sp.Symbol]:
    if isinstance(values, TensorValues):
        return set(values.others).union(*(x.members for x in values.arrays))
    return set(values)


def samples(values: Mapping[sp.Symbol, Any]) -> Collection[Any]:
    """At least one value of each kind, shape and precision. A tensor is only a blank."""
    return values.samples if isinstance(values, TensorValues) else values.values()
