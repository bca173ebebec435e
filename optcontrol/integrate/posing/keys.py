"""Which variables a key of a dict means: itself, one by name, or all those in an array."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar, cast

import numpy as np
import sympy as sp

from optcontrol._core.naming import unknown
from optcontrol._core.types import Array, Key
from optcontrol.systems.expressions import (
    ARRAYS,
    ENTRIES,
    Base,
    Shape,
    as_entries,
    paired,
    place_of,
    shape_of,
    vector_shape,
)
from optcontrol.systems.ode import as_written, name_of

Value = TypeVar("Value")


@dataclass(frozen=True)
class Block:
    """The variables in an array, which may have other entries too."""

    key: object
    shape: Shape
    symbols: list[sp.Symbol]
    places: list[int]
    """Where each symbol is in the flattened array."""

    @cached_property
    def members(self) -> frozenset[sp.Symbol]:
        return frozenset(self.symbols)

    def select(self, values: Array) -> Array:
        """(*batch, symbols), from a number for all, or from (*batch, *shape)."""
        shape, size = tuple(values.shape), math.prod(self.shape)
        if not shape:
            return values.reshape(1)[[0] * len(self.places)]
        for own in (self.shape, vector_shape(self.shape)):
            if shape[-len(own) :] == own:
                flat = values.reshape(*shape[: -len(own)], size) if own[1:] else values
                return flat if self.places == [*range(size)] else flat[..., self.places]
        inferred = isinstance(self.key, sp.IndexedBase) and self.key.shape is None
        raise ValueError(
            f"{self.key} has shape {self.shape}, but its value has shape {shape}. A batch goes in "
            "the leading axes."
            + f" If {self.key} is longer than its entries in use show, give it a shape=."
            * inferred
        )

    def pairs(self, value: Value) -> Iterable[tuple[sp.Symbol, Value]]:
        """Each symbol with its entry of a value, which may hold objects of any kind."""
        entries = [cast(Value, x) for _, x in paired(self.key, np.empty(self.shape), value)]
        return zip(self.symbols, (entries[k] for k in self.places), strict=True)


class Keys:
    """Finds plain symbols, which errors call by their `kind`."""

    def __init__(self, symbols: Iterable[sp.Symbol], kind: str) -> None:
        self._symbols = {as_written(symbol): symbol for symbol in symbols}
        self._kind = kind
        self.plain = frozenset(self._symbols.values())
        self._found: dict[object, sp.Symbol | Block] = {x: x for x in self.plain}
        self._found.update(self._symbols)

    def __getitem__(self, key: object) -> sp.Symbol | Block:
        found = self._found.get(key)
        if found is None:
            found = self._found[key] = self._find(key)
        return found

    def spread(self, given: Mapping[Key, Value]) -> dict[sp.Symbol, Value]:
        """The dict by plain symbol. An entry that is given alone overrides its array's."""
        found = [(self[key], value) for key, value in given.items()]
        wholes = (pair for x, value in found if isinstance(x, Block) for pair in x.pairs(value))
        return dict(wholes) | {x: value for x, value in found if not isinstance(x, Block)}

    def named(self, name: str) -> sp.Basic:
        """The variable or the array that has this name."""
        if name not in self._names:
            raise ValueError(unknown(self._kind, name, self._names))
        return self._names[name]

    @cached_property
    def _entries(self) -> dict[Base, list[sp.Expr]]:
        entries: dict[Base, list[sp.Expr]] = {}
        for variable in self._symbols:
            if isinstance(variable, ENTRIES):
                entries.setdefault(variable.args[0], []).append(variable)
        return entries

    @cached_property
    def _names(self) -> dict[str, sp.Basic]:
        return {name_of(x): x for x in (*self._entries, *self._symbols)}

    def _find(self, key: object) -> sp.Symbol | Block:
        if key in self._entries:
            entries = self._entries[key]
            shape = shape_of(key, entries)
            places = np.ravel_multi_index(
                tuple(np.transpose([place_of(x)[1] for x in entries])), shape
            )
            return Block(key, shape, [self._symbols[x] for x in entries], places.tolist())
        if isinstance(key, ARRAYS) and not isinstance(key, Base):
            return self._block(key)
        name = key if isinstance(key, str) else name_of(key)
        variable = self.named(name)
        if isinstance(key, str | sp.FunctionClass):
            return self[variable]
        raise ValueError(
            f"Two different symbols are called {name}: {sp.srepr(key)} and the system's "
            f"{sp.srepr(variable)}. Create it once and use it throughout."
        )

    def _block(self, key: object) -> Block:
        """A symbol that the system does not use is passed over."""
        entries, places = as_entries(key), {}
        for place, entry in enumerate(entries.flat):
            if (
                not (isinstance(entry, str) or getattr(entry, "_diff_wrt", False))
                or entry in places
            ):
                raise ValueError(f"The entries of the key {key} must be distinct variables.")
            places[entry] = place
        used = [x for x in places if name_of(x) in self._names] or list(places)
        return Block(key, entries.shape, [self[x] for x in used], [places[x] for x in used])
