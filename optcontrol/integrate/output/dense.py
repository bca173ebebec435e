"""The solution at any time, from the interpolants of its steps."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from optcontrol._core.arrays import is_tensor, rounding_slack, to_host
from optcontrol._core.types import Array, ArrayLike, Floats
from optcontrol.integrate.posing.schedule import extent
from optcontrol.integrate.run import Derivatives, Records
from optcontrol.systems.layout import Layout


@dataclass(frozen=True)
class DenseOutput:
    layout: Layout
    pieces: Records
    """(t, dt; y, coefficients…) in order of row, then of integration. Every row has one."""
    t0: np.ndarray
    t_final: np.ndarray
    jumps: bool = False
    """Resets make the state jump, and at such a time it is the earlier one."""
    derivatives: Derivatives | None = None

    @classmethod
    def of(
        cls,
        layout: Layout,
        pieces: Records | None,
        y0: Array,
        t0: Floats,
        t_final: np.ndarray,
        jumps: bool,
        derivatives: Derivatives | None = None,
    ) -> DenseOutput:
        """A constant first piece serves the rows that took no step."""
        rows, t0 = np.arange(layout.rows), np.broadcast_to(t0, t_final.shape)
        y0 = y0.detach() if derivatives else y0  # type: ignore[union-attr]
        start = Records(rows, np.column_stack([t0, np.ones(len(t0))]), y0.reshape(len(rows), 1, -1))
        joined = Records.join([start, pieces] if pieces else [start], layout.ops.xp)
        return cls(layout, joined.sorted_by_row(), t0, t_final, jumps, derivatives)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"derivatives": None}

    def __call__(self, times: ArrayLike) -> Any:
        """States with shape (*times.shape, *y0.shape), NaN outside a row's own span."""
        if isinstance(times, float) and self._plain_span[0] <= times <= self._plain_span[1]:
            return self.layout.unpack(self.at(times))
        layout, ops, pieces = self.layout, self.layout.ops, self.pieces
        host, (low, high) = to_host(times, "The time"), extent(self.t0, self.t_final)
        slack = rounding_slack(times, low, high)
        s = host.reshape(-1, 1)
        inside = (s >= np.minimum(self.t0, self.t_final) - slack) & (
            s <= np.maximum(self.t0, self.t_final) + slack
        )
        if outside := s[~((s >= low - slack) & (s <= high + slack))].tolist():
            raise ValueError(f"The solution is asked for at {outside[0]}, outside [{low}, {high}].")
        index = self._piece(s)
        start, length = (ops.precise(x) for x in np.moveaxis(pieces.scalars[index], -1, 0))
        s = ops.precise(times if is_tensor(times) and ops.xp is not np else host).reshape(-1, 1)
        fraction = ops.array(ops.where(ops.array(inside, bool), (s - start) / length, 0.0))
        y = self._polynomial(index, fraction[..., None])
        y = y + ops.array(np.where(inside, 0, np.nan))[..., None]
        if self.derivatives:
            y = y + self.derivatives(host.reshape(-1, 1).copy(), to_host(y))
        return layout.unpack(y, host.shape + layout.batch)

    def of_rows(self, rows: np.ndarray, t: np.ndarray) -> Array:
        """The flat states of these rows at these times, which broadcast. The ends are continued."""
        index = self._piece(t, rows)
        start, length = np.moveaxis(self.pieces.scalars[index], -1, 0)
        return self._polynomial(index, self.layout.ops.array(((t - start) / length)[..., None]))

    def slopes(self, t: np.ndarray, rows: np.ndarray) -> Array:
        """The rate of change of each of these flat rows, at its own time."""
        ops, index = self.layout.ops, self._piece(t, rows)
        (start, length), powers = self.pieces.scalars[index].T, self.pieces.vectors[index, 1:]
        k = np.arange(powers.shape[1])
        weights = (k + 1) * ((t - start) / length)[:, None] ** k / length[:, None]
        return (ops.array(weights)[..., None] * powers).sum(1)

    def step_starts(self) -> np.ndarray:
        """Of a single trajectory. If it took no step, its start stands for one."""
        starts = self.pieces.scalars[:, 0]
        return starts[1:] if len(starts) > 1 else starts

    def at(self, t: float) -> np.ndarray:
        """`of_rows` at one time of a single trajectory on numpy, in a tenth of the time."""
        index = self._piece_of_single(t)
        start, length = self.pieces.scalars[index].tolist()
        return np.dot(((t - start) / length) ** self._exponents, self.pieces.vectors[index])

    @cached_property
    def _plain_span(self) -> tuple[float, float]:
        """The times that `at` serves: none, unless there is one trajectory of float64 on numpy."""
        is_plain = self.layout.ops.dtype == np.float64 and not self.layout.batch
        return extent(self.t0, self.t_final) if is_plain else (math.inf, -math.inf)

    @cached_property
    def _exponents(self) -> np.ndarray:
        return np.arange(float(self.pieces.vectors.shape[1]))

    @cached_property
    def _starts(self) -> tuple[float, np.ndarray]:
        """A single trajectory's direction, and in that direction the starts of its steps."""
        sign = -1.0 if self.t_final[0] < self.t0[0] else 1.0
        starts = sign * self.pieces.scalars[1:, 0]
        if not self.jumps:
            starts[:1] = -math.inf  # the first step is continued backward
        return sign, starts

    def _polynomial(self, index: np.ndarray, fraction: Array) -> Array:
        *_, width, size = self.pieces.vectors.shape
        flat, first = self.pieces.vectors.reshape(-1, size), index * width
        rows = partial(flat.take, axis=0) if isinstance(flat, np.ndarray) else flat.__getitem__
        y = rows(first + (width - 1))
        for power in reversed(range(width - 1)):
            y = y * fraction + rows(first + power)
        return y

    def _piece_of_single(self, s: Floats) -> np.ndarray:
        sign, starts = self._starts
        return starts.searchsorted(sign * s, "left" if self.jumps else "right")

    def _piece(self, s: np.ndarray, rows: np.ndarray | None = None) -> np.ndarray:
        """For every time and row at once, bisect for the last piece that starts by that time."""
        rows = np.arange(self.layout.rows) if rows is None else rows
        if self.layout.rows == 1:
            return self._piece_of_single(s) + rows  # which are 0, but may widen the shape
        starts, direction = self.pieces.scalars[:, 0], np.sign(self.t_final - self.t0)[rows]
        low, high = (
            np.searchsorted(self.pieces.rows, rows, side) + np.zeros(s.shape, int)
            for side in ("left", "right")
        )
        while (high - low > 1).any():
            middle = (low + high) // 2
            elapsed = direction * (s - starts[middle])
            begun = elapsed > 0 if self.jumps else elapsed >= 0
            low, high = (
                np.where(begun, middle, low),
                np.where(begun, high, np.maximum(middle, low + 1)),
            )
        return low
