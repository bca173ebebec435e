"""One fused pass over the grid: differences, Hamiltonian, dissipation and Runge–Kutta update.

Arrays are flat, with their ghost nodes. The innermost loop runs over the last two axes as one,
ghosts and all, so that it is long enough for SIMD whatever the grid's shape.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any

import numba
import numpy as np

from optcontrol.control.hjb.codegen import Trace
from optcontrol.control.hjb.differences import Differences
from optcontrol.control.hjb.grid import GHOSTS

_jit = numba.njit(nogil=True, error_model="numpy", fastmath={"contract"}, forceinline=True)


@_jit
def _select(mask: bool, a: float, b: float) -> float:
    return a if mask else b


def _compile(
    lines: Sequence[str], dtype: np.dtype, **functions: Callable[..., int]
) -> Callable[..., int]:
    bits = np.dtype(f"i{dtype.itemsize}").type
    scope: dict[str, Any] = {"math": math, "real": dtype.type, "bits": bits, "index": np.uint64}
    scope |= {"select": _select, **functions}
    exec("\n".join(lines), scope)
    return _jit(scope["function"])


@cache
def _one_sided(differences: Differences, reach: int, dtype: np.dtype) -> Callable[..., int]:
    trace = Trace()
    ahead, behind = ([f"u[k {sign} s{m}]" for m in range(1, reach + 1)] for sign in "+-")
    values = [trace.emit(code) for code in (*reversed(behind), "u[k]", *ahead)]
    left, right = map(trace.spell, differences(*values))
    body = [
        *(f"s{m} = index({m}) * stride" for m in range(1, reach + 1)),
        *trace.lines,
        f"return {left}, {right}",
    ]
    return _compile(["def function(u, k, stride):", *_indented(body)], dtype)


def _indented(lines: Sequence[str]) -> list[str]:
    return ["    " + line for line in lines]


@lru_cache(maxsize=64)
def stage_kernel(
    differences: Differences,
    reach: int,
    dtype: np.dtype,
    size: int,
    body: tuple[str, ...],
    variation: tuple[tuple[bool, bool, bool], ...],
) -> Callable[..., int]:
    """Compile out = u + dt·rate + keep·(base − u − dt·rate), for nodes first to last of axis 0.

    `body` makes `rate` and `speed` from the one-sided differences `left0`, `right0`, …, from
    `numbers` and from the coefficients. Each of those is an array over the outer two axes and the
    plane, and `variation` says along which it varies. The kernel returns the bits of the greatest
    speed: they are ordered as the speeds are, and a maximum of integers runs in SIMD lanes.
    """
    per_plane: list[str] = []
    per_node: list[str] = []
    for c, (by_first, by_second, in_plane) in enumerate(variation):
        place = f"{'i0' if by_first else 0}, {'i1' if by_second else 0}, {'j' if in_plane else 0}"
        (per_node if in_plane else per_plane).append(f"c{c} = table{c}[{place}]")
    strides = [*(f"s{axis}" for axis in range(size - 1)), "index(1)"]
    per_node += [
        "k = origin + j",
        *(f"left{a}, right{a} = one_sided(u, k, {stride})" for a, stride in enumerate(strides)),
        *body,
        "moved = u[k] + dt * rate",
        "out[k] = moved + keep * (base[k] - moved)",
        "fastest = max(fastest, real(speed).view(bits))",
    ]
    outer = max(0, size - 2)
    corner = [f"(i{axis} + {GHOSTS}) * strides[{axis}]" for axis in range(outer)]
    nodes = "0, shape[-2] * strides[-2]" if outer else "first * strides[0], last * strides[0]"
    lines = [
        f"origin = index({' + '.join([*corner, f'{GHOSTS} * strides[{outer}]'])})",
        *per_plane,
        f"start, stop = {nodes}",
        "for j in range(index(start), index(stop)):",
        *_indented(per_node),
    ]
    for axis in reversed(range(outer)):
        lines = [
            f"for i{axis} in range({'shape[1]' if axis else 'first, last'}):",
            *_indented(lines),
        ]
    tables = "".join(f", table{c}" for c in range(len(variation)))
    lines = [
        *(f"s{axis} = index(strides[{axis}])" for axis in range(size - 1)),
        "fastest = bits(0)",
        *lines,
        "return fastest",
    ]
    header = f"def function(u, base, out, keep, dt, first, last, shape, strides, numbers{tables}):"
    one_sided = _one_sided(differences, reach, dtype)
    return _compile([header, *_indented(lines)], dtype, one_sided=one_sided)


@numba.njit(nogil=True)
def fill_ghosts(
    u: np.ndarray, first: int, last: int, periodic: bool, floor: float, ceiling: float
) -> None:
    """Continue u[first:last] along its middle axis: round, or by extrapolation.

    Extrapolation keeps the curvature that the last five nodes agree on, if it is convex. That is
    exact for a quadratic, and linear past a kink. A concave extension could reach −∞ in finite
    time where the true value does not.

    A slope that leads down and out would draw paths off the grid, and steepen for ever. It is
    eased until the parabola's fall is no more than twice the height above `floor`. One that leads
    up is eased so as not to pass `ceiling`.
    """
    size = u.shape[1] - 2 * GHOSTS
    for i in range(first, last):
        for edge, outward in ((GHOSTS, -1), (GHOSTS + size - 1, 1)):
            if periodic:
                for m in range(1, GHOSTS + 1):
                    to, source = (
                        np.uint64(edge + m * outward),
                        np.uint64(edge + (m - size) * outward),
                    )
                    for j in range(u.shape[2]):
                        u[i, to, j] = u[i, source, j]
                continue
            a, inward = np.uint64(edge), np.uint64(-outward)  # unsigned indices need no checks
            b, x = a + inward, a - inward
            c, y = b + inward, x - inward
            d, z = c + inward, y - inward
            e = d + inward
            for j in range(u.shape[2]):
                slope, second = u[i, a, j] - u[i, b, j], u[i, b, j] - u[i, c, j]
                third, fourth = u[i, c, j] - u[i, d, j], u[i, d, j] - u[i, e, j]
                bend = min(slope - second, second - third, third - fourth)
                bend = _select(bend > 0, bend, bend - bend)
                steepest = 4 * bend * max(u[i, a, j] - floor, 0.0)  # NaN or ∞ if there is no floor
                if slope < 0 and slope * slope > steepest:
                    slope = -math.sqrt(steepest)
                room = max(ceiling - u[i, a, j], 0.0)
                if slope > 0 and 3 * slope + 6 * bend > room:
                    slope, bend = min(slope, room / 3), bend - bend
                u[i, x, j] = near = u[i, a, j] + (slope + bend)
                u[i, y, j] = far = near + (slope + bend + bend)
                u[i, z, j] = far + (slope + bend + bend + bend)
