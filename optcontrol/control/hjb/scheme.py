"""Steps of ∂V/∂τ = H(y, ∇V, t) in the time to go, τ = T − t, with Lax–Friedrichs dissipation."""

from __future__ import annotations

import math
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

import numpy as np

from optcontrol._core.types import Floats
from optcontrol.control.hjb.codegen import Term, Trace, Traced
from optcontrol.control.hjb.differences import Differences, first_order, weno5
from optcontrol.control.hjb.equation import Equation
from optcontrol.control.hjb.grid import GHOSTS
from optcontrol.control.hjb.stencil import fill_ghosts, stage_kernel

_NODES_A_THREAD = 50_000  # fewer would not repay waking it


@dataclass(frozen=True)
class Scheme:
    differences: Differences
    reach: int
    """The nodes that the differences read on each side."""
    stages: tuple[tuple[float, float], ...]
    """For each Euler step, when it starts and the share of the step's first value that it keeps."""
    monotone: bool
    """Whether the dissipation covers every gradient on the grid, and not just those at the node."""


# Crandall and Lions (1984); Osher and Shu (1991), with their third-order TVD Runge–Kutta method.
SCHEMES = {
    "weno5": Scheme(weno5, 3, ((0, 0), (1, 3 / 4), (1 / 2, 1 / 3)), monotone=False),
    "monotone": Scheme(first_order, 1, ((0, 0),), monotone=True),
}


@dataclass(frozen=True)
class _Pass:
    """The stencil at one time."""

    body: tuple[str, ...]
    tables: list[np.ndarray]
    speed: float | None
    """The greatest Σ speed/spacing, unless it depends on the gradient."""


class Marcher:
    """Holds the values at one time, and steps them back."""

    def __init__(self, equation: Equation, scheme: Scheme, dtype: np.dtype, threads: int) -> None:
        self._equation, self._scheme, self._dtype = equation, scheme, dtype
        grid = self._grid = equation.grid
        self._mesh = grid.open_mesh(GHOSTS * (len(grid.axes) > 1))
        self._inside = (slice(GHOSTS, -GHOSTS),) * len(grid.axes)
        self._strides = tuple(math.prod(grid.padded_shape[k + 1 :]) for k in range(len(grid.axes)))
        self.threads = max(1, min(threads, grid.shape[0], math.prod(grid.shape) // _NODES_A_THREAD))
        cuts = np.linspace(0, grid.shape[0], self.threads + 1).astype(int).tolist()
        self._slabs = [(cuts[k], cuts[k + 1]) for k in range(self.threads)]
        self._arrays = [np.zeros(math.prod(grid.padded_shape), dtype) for _ in range(3)]
        self._pass = self._trace(sum(equation.t_span) / 2)
        variation = tuple(tuple(size > 1 for size in x.shape) for x in self._pass.tables)
        self._kernel = stage_kernel(
            scheme.differences, scheme.reach, dtype, len(grid.axes), self._pass.body, variation
        )

    def __reduce__(self) -> Any:
        return Marcher, (self._equation, self._scheme, self._dtype, self.threads)

    @property
    def values(self) -> np.ndarray:
        return self._nodes(self._arrays[0])

    @property
    def speeds_are_known(self) -> bool:
        """Whether they depend on neither the gradient nor the time."""
        return self._pass.speed is not None and self._equation.autonomous

    def load(self, values: np.ndarray, t: float) -> None:
        self._limits = self._equation.limits(t)
        self.values[...] = values
        self._fill_slab(self._arrays[0], 0, self._grid.shape[0])
        self._fill(self._arrays[0], 0, 0, 1)

    def probe(self, start: float, end: float, pool: Executor) -> tuple[float, np.ndarray]:
        """The greatest Σ speed/spacing now, and values that are finite wherever the rate is."""
        base, out, _ = self._arrays
        self._move_to(start, start, end)
        return self._stage(base, base, out, 0, 0, pool), self._nodes(out)

    def attempt(self, start: float, end: float, pool: Executor) -> float:
        """Step from `start` back to `end`. Return the greatest Σ speed/spacing that was met."""
        base, *spare = self._arrays
        source, speeds, self._limits = base, [], self._equation.limits(end)
        for k, (fraction, keep) in enumerate(self._scheme.stages):
            self._move_to(start + fraction * (end - start), start, end)
            speeds.append(self._stage(source, base, spare[k % 2], keep, start - end, pool))
            source = spare[k % 2]
        return math.nan if math.isnan(sum(speeds)) else max(speeds)

    def accept(self) -> None:
        """Every scheme has an odd number of stages, and so ends in the same array."""
        self._arrays[:2] = self._arrays[1::-1]

    def _nodes(self, u: np.ndarray) -> np.ndarray:
        return u.reshape(self._grid.padded_shape)[self._inside]

    def _move_to(self, t: float, start: float, end: float) -> None:
        """Take the coefficients at t, on this step's side of a jump at either end."""
        if not self._equation.autonomous:
            margin = min(128 * math.ulp(max(abs(start), abs(end))), (start - end) / 2)
            self._pass = self._trace(min(max(t, end + margin), start - margin))

    def _stage(
        self,
        u: np.ndarray,
        base: np.ndarray,
        out: np.ndarray,
        keep: float,
        dt: float,
        pool: Executor,
    ) -> float:
        real, shape = self._dtype.type, self._grid.shape
        numbers = tuple(map(real, self._numbers(u)))

        def sweep(first: int, last: int) -> int:
            fastest = self._kernel(
                *(u, base, out, real(keep), real(dt)),
                *(first, last, shape, self._strides, numbers, *self._pass.tables),
            )
            self._fill_slab(out, first, last)
            return fastest

        others = [pool.submit(sweep, *slab) for slab in self._slabs[1:]]
        fastest = max([sweep(*self._slabs[0]), *(future.result() for future in others)])
        self._fill(out, 0, 0, 1)
        if self._pass.speed is not None:
            return self._pass.speed
        return float(np.array(fastest, f"i{self._dtype.itemsize}").view(real))

    def _numbers(self, u: np.ndarray) -> list[float]:
        """1/2h for each axis, then the centre and half-width of the range of its slopes."""
        axes = self._grid.axes
        numbers = [0.5 / axis.spacing for axis in axes]
        if self._scheme.monotone and self._pass.speed is None:
            padded = u.reshape(self._grid.padded_shape)
            for k in range(len(axes)):
                wider = (*self._inside[:k], slice(GHOSTS - 1, 1 - GHOSTS), *self._inside[k + 1 :])
                rises = np.diff(padded[wider], axis=k)
                low, high = float(rises.min()), float(rises.max())
                numbers += [(high + low) * numbers[k], (high - low) * numbers[k]]
        return numbers

    def _fill_slab(self, u: np.ndarray, first: int, last: int) -> None:
        for axis in range(len(self._strides) - 1, 0, -1):
            lines = self._strides[0] // self._strides[axis - 1]
            self._fill(u, axis, (first + GHOSTS) * lines, (last + GHOSTS) * lines)

    def _fill(self, u: np.ndarray, axis: int, first: int, last: int) -> None:
        along = self._grid.axes[axis]
        lines = u.reshape(-1, along.size + 2 * GHOSTS, self._strides[axis])
        fill_ghosts(lines, first, last, along.periodic, *self._limits)

    def _trace(self, t: float) -> _Pass:
        """H at the mean of the one-sided gradients, plus each speed times half their gap."""
        trace, size = Trace(), len(self._grid.axes)
        means, gaps, centres, widths = [], [], [], []
        for k in range(size):
            left, right, scale = map(trace.named, (f"left{k}", f"right{k}", f"numbers[{k}]"))
            means.append((left + right) * scale)
            gaps.append((right - left) * scale)
            overall = (trace.named(f"numbers[{size + 2 * k + j}]") for j in (0, 1))
            centre, width = overall if self._scheme.monotone else (means[k], abs(gaps[k]))
            centres.append(centre)
            widths.append(width)
        known = self._equation.known(t, self._mesh)
        self._equation.require_convex(known)
        with np.errstate(all="ignore"):
            program = self._equation.hamiltonian.program
            rate, *speeds = program(trace, [*known, *means, *centres, *widths])
            total: Term = np.float64(0)
            for axis, speed, gap in zip(self._grid.axes, speeds, gaps, strict=True):
                rate, total = rate + speed * gap, total + speed * np.float64(1 / axis.spacing)
        greatest = None if isinstance(total, Traced) else float(np.max(total))
        measured = 0.0 if greatest is not None else trace.where(self._real_nodes(), total, 0.0)
        ending = f"rate, speed = {trace.spell(rate)}, {trace.spell(measured)}"
        return _Pass((*trace.lines, ending), list(map(self._table, trace.coefficients)), greatest)

    def _real_nodes(self) -> bool | np.ndarray:
        """Which places in the innermost loop are not ghosts."""
        if len(self._mesh) == 1:
            return True
        return np.pad(np.ones(self._grid.shape[-1], bool), GHOSTS).reshape(self._mesh[-1].shape)

    def _table(self, coefficient: Floats) -> np.ndarray:
        """Over the outer two axes and the plane, where it varies along them."""
        shape = np.shape(coefficient) or (1,) * len(self._mesh)
        plane = [x.size for x in self._mesh[-2:]] if math.prod(shape[-2:]) > 1 else shape[-2:]
        table = np.empty((*shape[:-2], *plane), self._dtype)
        table[...] = coefficient
        return table.reshape(*(*shape[:-2], 1, 1)[:2], -1)
