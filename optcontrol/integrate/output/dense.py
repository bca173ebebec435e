"""The solution at any time, from the interpolants of its steps."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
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
        fraction = ops.array(ops.where(ops.array(inside, bool), (s - start) / length, 0.0))[
            ..., None
        ]
        y = self._polynomial(index, fraction) + ops.array(np.where(inside, 0, np.nan))[..., None]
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

    def extrapolated(self, times: np.ndarray) -> np.ndarray:
        """The states of a single trajectory on numpy, with its first and last steps continued."""
        sign, later = self._later_starts
        index = later.searchsorted(sign * times, "right") + (len(self.pieces.rows) > 1)
        start, length = self.pieces.scalars[index].T
        y = self._polynomial(index, ((times - start) / length)[..., None])
        return self.layout.unpack(y, times.shape)

    @cached_property
    def _later_starts(self) -> tuple[float, np.ndarray]:
        """The direction of time, and in that direction the start of each step after the first."""
        sign = -1.0 if self.t_final[0] < self.t0[0] else 1.0
        return sign, sign * self.step_starts()[1:]

    def _polynomial(self, index: np.ndarray, fraction: Any) -> Any:
        vectors = self.pieces.vectors
        y = vectors[index, -1]
        for power in reversed(range(vectors.shape[1] - 1)):
            y = y * fraction + vectors[index, power]
        return y

    def _piece(self, s: np.ndarray, rows: np.ndarray | None = None) -> np.ndarray:
        """For every time and row at once, bisect for the last piece that starts by that time."""
        rows = np.arange(self.layout.rows) if rows is None else rows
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
