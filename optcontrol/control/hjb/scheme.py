"""Steps of ∂V/∂τ = H(y, ∇V, t) in the time to go, τ = T − t, with Lax–Friedrichs dissipation."""

from __future__ import annotations

import math
from collections.abc import Callable
from concurrent.futures import Executor

import numpy as np

from optcontrol.backends.llvm.ufunc import bind
from optcontrol.control.hjb.equation import Equation
from optcontrol.control.hjb.grid import GHOSTS
from optcontrol.control.hjb.stencil import (
    EXTRAPOLATED_FROM,
    Scheme,
    Stencil,
    extrapolation,
    wrapping,
)
from optcontrol.systems.layout import FLOAT64

_NODES_A_THREAD = 50_000  # fewer would not repay waking it

_Pass = Callable[[], float]


class Marcher:
    """Holds the values at one time, and steps them back.

    Arrays are flat, with their ghost nodes. The innermost loop runs over the last two axes as one,
    ghosts and all, so that it is long enough for SIMD whatever the grid's shape.
    """

    def __init__(self, equation: Equation, scheme: Scheme, dtype: np.dtype, threads: int) -> None:
        self._equation, self._scheme, self._dtype = equation, scheme, dtype
        grid = self._grid = equation.grid
        self._mesh = equation.mesh(GHOSTS * (len(grid.axes) > 1))
        self._inside = (slice(GHOSTS, -GHOSTS),) * len(grid.axes)
        self._strides = tuple(math.prod(grid.padded_shape[k + 1 :]) for k in range(len(grid.axes)))
        self.threads = max(1, min(threads, grid.shape[0], math.prod(grid.shape) // _NODES_A_THREAD))
        cuts = np.linspace(0, grid.shape[0], self.threads + 1).astype(int).tolist()
        self._slabs = [(cuts[k], cuts[k + 1]) for k in range(self.threads)]
        self._arrays = [np.zeros(math.prod(grid.padded_shape), dtype) for _ in range(3)]
        self._stencil = stencil = equation.problem.derived(Stencil, scheme)
        self._scales = [0.5 / axis.spacing for axis in grid.axes]
        self._limits = np.zeros(2, dtype)
        self._numbers = np.zeros(2 + 2 * len(grid.axes) + stencil.scalars, dtype)
        """keep, dt, the box of gradients and the scalar coefficients."""
        self._is_real = np.pad(np.ones(grid.shape[-1]), GHOSTS * (len(grid.axes) > 1))
        self._tables = list(map(self._table, stencil.tables))
        self._speed: float | None = None
        """The greatest Σ speed/spacing, unless it depends on the gradient."""
        self._set_coefficients(sum(equation.t_span) / 2)
        self._sweeps: dict[tuple[int, ...], list[_Pass]] = {}
        """For each choice of the three arrays, a pass over each slab."""
        self._ghosts = {id(u): self._ghost_passes(u) for u in self._arrays}

    def __reduce__(self) -> tuple[type, tuple[Equation, Scheme, np.dtype, int]]:
        return Marcher, (self._equation, self._scheme, self._dtype, self.threads)

    @property
    def values(self) -> np.ndarray:
        return self._nodes(self._arrays[0])

    @property
    def speeds_are_known(self) -> bool:
        """Whether they depend on neither the gradient nor the time."""
        return self._speed is not None and self._equation.autonomous

    def load(self, values: np.ndarray, t: float) -> None:
        self._set_limits(t)
        self.values[...] = values
        for passes in self._ghosts[id(self._arrays[0])]:
            for fill in passes:
                fill()

    def probe(self, start: float, end: float, pool: Executor) -> tuple[float, np.ndarray]:
        """The greatest Σ speed/spacing now, and values that are finite wherever the rate is."""
        base, out, _ = self._arrays
        self._move_to(start, start, end)
        return self._stage(base, base, out, 0, 0, pool), self._nodes(out)

    def attempt(self, start: float, end: float, pool: Executor) -> float:
        """Step from `start` back to `end`. Return the greatest Σ speed/spacing that was met."""
        base, *spare = self._arrays
        source, speeds = base, []
        self._set_limits(end)
        for k, (fraction, keep) in enumerate(self._scheme.stages):
            self._move_to(start + fraction * (end - start), start, end)
            speeds.append(self._stage(source, base, spare[k % 2], keep, start - end, pool))
            source = spare[k % 2]
        return _greatest(speeds)

    def accept(self) -> None:
        """Every scheme has an odd number of stages, and so ends in the same array."""
        self._arrays[:2] = self._arrays[1::-1]

    def _nodes(self, u: np.ndarray) -> np.ndarray:
        return u.reshape(self._grid.padded_shape)[self._inside]

    def _move_to(self, t: float, start: float, end: float) -> None:
        """Take the coefficients at t, on this step's side of a jump at either end."""
        if not self._equation.autonomous:
            margin = min(128 * math.ulp(max(abs(start), abs(end))), (start - end) / 2)
            self._set_coefficients(min(max(t, end + margin), start - margin))

    def _stage(
        self,
        u: np.ndarray,
        base: np.ndarray,
        out: np.ndarray,
        keep: float,
        dt: float,
        pool: Executor,
    ) -> float:
        if (key := (id(u), id(base), id(out))) not in self._sweeps:
            self._sweeps[key] = self._bind_sweeps(u, base, out)
        sweeps, ghosts = self._sweeps[key], self._ghosts[id(out)]
        self._numbers[0], self._numbers[1] = keep, dt
        if self._scheme.monotone and self._speed is None:
            self._set_box(u)

        def sweep(slab: int) -> float:
            fastest = sweeps[slab]()
            for fill in ghosts[slab]:
                fill()
            return fastest

        others = [pool.submit(sweep, slab) for slab in range(1, self.threads)]
        speeds = [sweep(0), *(future.result() for future in others)]
        for fill in ghosts[-1]:
            fill()
        return _greatest(speeds) if self._speed is None else self._speed

    def _set_limits(self, t: float) -> None:
        limits = self._equation.limits(t)
        with np.errstate(over="ignore"):
            self._limits[:] = limits

    def _set_box(self, u: np.ndarray) -> None:
        """The centre and half-width of the range of the slopes along each axis."""
        padded, size = u.reshape(self._grid.padded_shape), len(self._scales)
        for k, scale in enumerate(self._scales):
            wider = (*self._inside[:k], slice(GHOSTS - 1, 1 - GHOSTS), *self._inside[k + 1 :])
            rises = np.diff(padded[wider], axis=k)
            low, high = float(rises.min()), float(rises.max())
            self._numbers[2 + k] = (high + low) * scale
            self._numbers[2 + size + k] = (high - low) * scale

    def _set_coefficients(self, t: float) -> None:
        known, stencil = self._equation.known(t, self._mesh), self._stencil
        self._equation.require_convex(known)
        with np.errstate(all="ignore"):
            values = stencil.coefficients(FLOAT64, [*known, *self._scales, self._is_real])
            self._numbers[len(self._numbers) - stencil.scalars :] = values[: stencil.scalars]
            for table, value in zip(self._tables, values[stencil.scalars :], strict=False):
                table[...] = value
        self._speed = None if stencil.measures_speed else float(np.max(values[-1]))

    def _table(self, reads: set[int]) -> np.ndarray:
        """Room for a coefficient: along the outer axes that it varies on, and the whole plane."""
        size, last = len(self._mesh), 1 + len(self._equation.values) + 2 * len(self._mesh)
        varies = [1 + k in reads for k in range(size)]
        varies[-2:] = [any(varies[-2:]) or last in reads] * min(size, 2)
        shape = [x.size if own else 1 for x, own in zip(self._mesh, varies, strict=True)]
        return np.empty(shape, self._dtype)

    def _bind_sweeps(self, u: np.ndarray, base: np.ndarray, out: np.ndarray) -> list[_Pass]:
        outer, itemsize = max(0, len(self._strides) - 2), self._dtype.itemsize
        shape = (*self._grid.shape[:outer], self._grid.shape[outer] * self._strides[outer])
        origin = GHOSTS * sum(self._strides[: outer + 1])

        def window(array: np.ndarray, reach: int = 0, stride: int = 0) -> np.ndarray:
            """A row for each of a node's neighbours along one axis, itself included."""
            offset = itemsize * (origin - reach * stride)
            strides = [itemsize * x for x in (stride, *self._strides[:outer], 1)]
            return np.ndarray((2 * reach + 1, *shape), self._dtype, array.data, offset, strides)

        nodes = [window(base), *(window(u, self._scheme.reach, x) for x in self._strides)]
        tables = [x.reshape(1, *x.shape[:outer], -1) for x in self._tables]
        arrays, unit = (
            [*nodes, self._numbers, *tables, window(out)],
            shape[0] // self._grid.shape[0],
        )
        sweeps = []
        for first, last in self._slabs:
            *sources, target = (
                x[:, first * unit : last * unit] if x.ndim > 1 and x.shape[1] > 1 else x
                for x in arrays
            )
            sweeps.append(bind(self._stencil.update, sources, [target], registers=2))
        return sweeps

    def _ghost_passes(self, u: np.ndarray) -> list[list[_Pass]]:
        """Those within each slab, and then those along the first axis, which need all slabs."""
        axes = range(len(self._strides) - 1, 0, -1)
        within = [
            [fill for axis in axes for fill in self._bind_ghosts(u, axis, slice(*slab))]
            for slab in self._slabs
        ]
        return [*within, self._bind_ghosts(u, 0, slice(None))]

    def _bind_ghosts(self, u: np.ndarray, axis: int, slab: slice) -> list[_Pass]:
        """At the nodes of the earlier axes, and at the nodes and ghosts of the later ones."""
        along, later = self._grid.axes[axis], [-1] * (self._strides[axis] > 1)
        block = u.reshape(*self._grid.padded_shape[: axis + 1], *later)[self._inside[:axis]]
        lines = np.moveaxis(block[slab], axis, 0)
        if along.periodic:
            sources = [lines[-2 * GHOSTS : -GHOSTS], lines[GHOSTS : 2 * GHOSTS]]
            return [bind(wrapping(), sources, [lines[:GHOSTS], lines[-GHOSTS:]])]
        inner, ghosts = slice(GHOSTS, GHOSTS + EXTRAPOLATED_FROM), slice(GHOSTS - 1, None, -1)
        return [
            bind(extrapolation(), [x[inner], self._limits], [x[ghosts]])
            for x in (lines, lines[::-1])
        ]


def _greatest(speeds: list[float]) -> float:
    return math.nan if math.isnan(sum(speeds)) else max(speeds)
