"""Where the entries of M − h (J ⊗ block) lie."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from optcontrol.backends.operations import Block, Mass, Pattern, as_complex


class ShiftedPattern(NamedTuple):
    """Stage r of state i is unknown i · stages + r. An *entry* is an index into `pattern`."""

    states: int
    size: int
    weight: complex
    """The number that the block stands for, or 1 if it stands for none."""
    pattern: Pattern
    """In order of column, and then of row."""
    state_pattern: Pattern
    """That of J and M."""
    terms: list[tuple[float, np.ndarray]]
    """For each weight in the block, the entry to which each of J's goes."""
    mass_entries: np.ndarray
    mass_values: np.ndarray

    def column_starts(self) -> np.ndarray:
        return self.pattern[1].searchsorted(np.arange(self.size + 1))

    @classmethod
    def of(cls, states: int, jacobian: Pattern, block: Block, mass: Mass | None) -> ShiftedPattern:
        stages = len(block)
        size, diagonal = stages * states, np.arange(states)
        *of_mass, values = mass or (diagonal, diagonal, np.ones(states))

        def keys(pattern: Pattern | list[np.ndarray], r: int, c: int) -> np.ndarray:
            rows, columns = (x.astype(np.int64) for x in pattern)
            return (columns * stages + c) * size + rows * stages + r

        terms = [
            (weight, keys(jacobian, r, c))
            for r, row in enumerate(block)
            for c, weight in enumerate(row)
            if weight
        ]
        masses = np.column_stack([keys(of_mass, r, r) for r in range(stages)]).ravel()
        every = np.sort(np.concatenate([masses, *(x for _, x in terms)]))
        every = every[np.diff(every, prepend=-1) != 0]
        rows, columns = map(np.append, jacobian, of_mass)
        return cls(
            states,
            size,
            as_complex(block) or 1.0,
            (every % size, every // size),
            (rows, columns),
            [(weight, every.searchsorted(x)) for weight, x in terms],
            every.searchsorted(masses),
            np.repeat(values.astype(float), stages),
        )
