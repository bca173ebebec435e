"""The numbers that a fit estimates, and their places among the arguments."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple, TypeVar

import numpy as np

from optcontrol._core.free import Free

Label = TypeVar("Label")


@dataclass(eq=False)
class Unknown:
    """Stands where a `Free` stood."""

    name: str
    index: int
    lower: float
    upper: float
    guess: float | None

    @property
    def start(self) -> float:
        """The guess, or else a plain value within the bounds."""
        lower, upper = self.lower, self.upper
        if self.guess is not None:
            return self.guess
        if math.isfinite(upper - lower):
            return math.sqrt(lower * upper) if lower > 0 else lower + 0.6 * (upper - lower)
        if math.isfinite(lower):
            return max(1.0, 2 * lower)
        return min(1.0 if upper > 1 else -1.0, 2 * upper)


class Unknowns(list[Unknown]):
    def marked(self, value: object, name: str, suffix: str) -> object:
        """With a new unknown for each `Free`. A list that holds any becomes an array of objects."""
        if isinstance(value, Free):
            self.append(Unknown(name + suffix, len(self), value.lower, value.upper, value.guess))
            return self[-1]
        if isinstance(value, Mapping) and any(map(_holds_free, value.values())):
            raise TypeError(f"A Free cannot be inside the dict {name}. Make it a parameter itself.")
        if not _holds_free(value):
            return value
        entries = np.array(value, object)
        for place in product(*map(range, entries.shape)):
            entries[place] = self.marked(entries[place], f"{name}{list(place)}", suffix)
        return entries


def _holds_free(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype == object and any(map(_holds_free, value.flat))
    if isinstance(value, list | tuple):
        return any(map(_holds_free, value))
    return isinstance(value, Free)


def places(value: object) -> Iterator[tuple[int, Unknown]]:
    """Each unknown in a marked value, with its flat index."""
    if isinstance(value, Unknown):
        yield 0, value
    elif isinstance(value, np.ndarray) and value.dtype == object:
        yield from ((k, x) for k, x in enumerate(value.flat) if isinstance(x, Unknown))


def filled(value: object, numbers: np.ndarray, others: float | None = None) -> object:
    """A marked value with numbers for its unknowns, and `others`, if given, for the rest of it."""
    if isinstance(value, Unknown):
        return float(numbers[value.index])
    if not isinstance(value, np.ndarray) or not (found := list(places(value))):
        return value
    entries = value.copy() if others is None else np.full(value.shape, others, object)
    for k, x in found:
        entries.flat[k] = numbers[x.index]
    return (
        entries.astype(float) if all(isinstance(x, float | int) for x in entries.flat) else entries
    )


def all_filled(values: Mapping[Label, object], numbers: np.ndarray) -> dict[Label, object]:
    return {key: filled(value, numbers) for key, value in values.items()}


class Box(NamedTuple):
    """The bounds and first values of all the unknowns, as arrays."""

    lower: np.ndarray
    upper: np.ndarray
    start: np.ndarray
    scale: np.ndarray
    """The size that each is thought to have."""

    @classmethod
    def of(cls, unknowns: Sequence[Unknown]) -> Box:
        rows = [
            (x.lower, x.upper, x.start, abs(x.start) or min(1.0, x.upper - x.lower))
            for x in unknowns
        ]
        return cls(*np.array(rows).T)

    def units(self, values: np.ndarray) -> np.ndarray:
        """What counts as a large change in each: itself, if it is moved by factors."""
        return np.where(self.is_logarithmic(values), values, np.maximum(abs(values), self.scale))

    def is_logarithmic(self, values: np.ndarray) -> np.ndarray:
        """Which values have a sign that they cannot change, and so are moved by factors."""
        return ((self.lower >= 0) | (self.upper <= 0)) & (values != 0)
