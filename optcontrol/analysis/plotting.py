"""Drawing stability regions and work–precision diagrams."""

import math
from collections.abc import Callable, Mapping, Sequence

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes

StabilityFunction = Callable[[np.ndarray | float], np.ndarray]

_PIXELS = 400


def plot_region(
    stability: StabilityFunction,
    name: str,
    limit: float | None,
    points: np.ndarray,
    ax: Axes | None,
) -> Axes:
    """Shade where |R(z)| ≤ 1, or if that has no area the imaginary axis up to ±`limit`."""
    ax = ax or plt.subplots(layout="constrained")[1]
    (line,) = ax.plot([], [], label=name)
    color = line.get_color()
    outline = _outline(stability) if limit is None else np.array([1j * limit])
    shown = np.concatenate([outline[np.isfinite(outline)], points, [-1, 1 + 1j]])
    left, right, top = (
        1.2 * x for x in (shown.real.min(), shown.real.max(), abs(shown.imag).max())
    )
    if limit is not None:
        reach = min(limit, top)
        line.set(data=([0, 0], [-reach, reach]), linewidth=4, solid_capstyle="butt", alpha=0.6)
        left, right = -top, top
    else:
        if abs(stability(-1e9)) <= 1:  # an unbounded region: show plenty of it
            left, right, top = min(left, -right, -4), max(right, 4), max(top, 4)
        wide = 3 * max(right - left, top) * np.sinh(np.linspace(-4, 4, _PIXELS // 2)) / math.sinh(4)
        x = np.union1d(np.linspace(left, right, _PIXELS), wide)
        y = np.union1d(np.linspace(-top, top, _PIXELS), wide)
        growth = np.fmin(abs(stability(x + 1j * y[:, None])), 2)
        limits, ax.dataLim = ax.dataLim, ax.dataLim.frozen()
        ax.contourf(x, y, growth, [0, 1], colors=[color], alpha=0.15)
        ax.contour(x, y, growth, [1], colors=[color])
        ax.dataLim = limits
    ax.scatter(points.real, points.imag, marker="x", color=color)
    ax.update_datalim([(left, -top), (right, top)])
    ax.set(xlim=ax.dataLim.intervalx, ylim=ax.dataLim.intervaly, xlabel="Re $z$", ylabel="Im $z$")
    ax.set_aspect("equal" if ax.dataLim.width < 4 * ax.dataLim.height else "auto")
    ax.grid(True, alpha=0.3)
    ax.legend(loc="upper left", fontsize="small")
    return ax


def _outline(stability: StabilityFunction) -> np.ndarray:
    """Points on the region's edge: all of it, or the part near the origin if it has no end."""
    radii = np.geomspace(0.1, 1e5, 600)
    rays = radii * np.exp(1j * np.linspace(0, np.pi, 180))[:, None]
    stable = abs(stability(rays)) <= 1
    crossings = stable[:, 1:] != stable[:, :-1]
    edge = rays[:, 1:][crossings]
    return edge if not stable[:, -1].any() or stable[:, -1].all() else edge[abs(edge) < 6]


def plot_work_precision(
    curves: Mapping[str, Sequence[tuple[float, float]]], work: str, ax: Axes | None
) -> Axes:
    """Draw each method's pairs (error, work) on logarithmic axes."""
    ax = ax or plt.subplots(layout="constrained")[1]
    for method, pairs in curves.items():
        ax.plot(*np.reshape(pairs, (-1, 2)).T, "o-", label=method)
    ax.set(xscale="log", yscale="log", xlabel="error", ylabel=work)
    ax.grid(True, alpha=0.3)
    ax.legend()
    return ax
