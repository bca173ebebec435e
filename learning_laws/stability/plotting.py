"""Drawing where a law is stable."""

from __future__ import annotations

import math
from collections.abc import Mapping

import matplotlib.pyplot as plt
import numpy as np
import sympy as sp
from matplotlib.axes import Axes
from matplotlib.typing import ColorType

from learning_laws.arguments import Key
from learning_laws.stability.amplification import Amplification
from learning_laws.stability.motions import Motions
from optcontrol.arguments import label

_PIXELS = 400
_DEFAULT_RANGE = (0.0, 5.0)


def steps(amplification: Amplification, curvature: float | None, ax: Axes | None) -> Axes:
    """The plane of step and curvature. Several methods on one `ax` are compared."""
    ax = ax or plt.subplots(layout="constrained")[1]
    limit = amplification.max_curvature()
    middle = limit if 0 < limit < math.inf else curvature or amplification.scales().min()
    lengths = amplification.dt * np.geomspace(1 / 30, 10, 150)
    curvatures = middle * np.geomspace(1e-2, 1e2, 150)
    radii = np.stack([amplification.radius(curvatures, dt) for dt in lengths], -1)
    margin = np.clip(1 + 1e-12 - np.nan_to_num(radii, nan=2), -1, 1)
    color = _shade(ax, lengths, curvatures, margin, label(amplification.method.stepper))
    if curvature is not None:
        ax.scatter(amplification.dt, curvature, marker="x", color=color)
    ax.set(xscale="log", yscale="log", xlabel="step", ylabel="curvature")
    return ax


def parameters(
    symbols: list[sp.Symbol],
    conditions: list[sp.Basic],
    ranges: Mapping[Key, tuple[float, float]],
    ax: Axes | None,
) -> Axes:
    """Where the conditions hold, in the plane of two symbols or on the line of one."""
    spans = {str(name): span for name, span in ranges.items()}
    if not 1 <= len(symbols) <= 2 or spans.keys() - {x.name for x in symbols}:
        raise ValueError(
            f"A region is drawn over one or two symbols, and these are {symbols}. "
            "Give the others numbers with law.subs, and name only these in ranges."
        )
    ax = ax or plt.subplots(layout="constrained")[1]
    limits = [spans.get(x.name, _DEFAULT_RANGE) for x in symbols]
    axes = [np.linspace(low, high, _PIXELS) for low, high in limits]
    x, y = np.meshgrid(axes[0], axes[1] if len(axes) == 2 else [0.0, 1.0])
    margin = np.ones_like(x)
    with np.errstate(all="ignore"):
        for condition in conditions:
            side = -1 if condition is sp.false else condition.gts - condition.lts
            values = sp.lambdify(symbols, side, "numpy", dummify=True)(*(x, y)[: len(symbols)])
            margin = np.minimum(margin, np.nan_to_num(values, nan=-1).clip(-1, 1))
    _shade(ax, x, y, margin, "stable")
    for axis, symbol in zip((ax.xaxis, ax.yaxis), symbols, strict=False):
        axis.set_label_text(f"${sp.latex(symbol)}$")
    ax.yaxis.set_visible(len(symbols) == 2)
    return ax


def locus(motions: Motions, limit: float | None, roots: np.ndarray | None, ax: Axes | None) -> Axes:
    """The left half-plane, and the roots as the curvature grows to twice its limit."""
    ax = ax or plt.subplots(layout="constrained")[1]
    top = 2 * limit if limit and limit < math.inf else 10.0
    points = np.linalg.eigvals(motions.at(0.0, np.linspace(0, top, _PIXELS))).ravel()
    ax.scatter(points.real, points.imag, s=2, label=f"curvature from 0 to {top:.3g}")
    if roots is not None:
        ax.scatter(roots.real, roots.imag, marker="x", color="black", label="roots")
    ax.axvline(0, color="black", linewidth=0.8)
    left, right = ax.get_xlim()
    ax.axvspan(left, 0, alpha=0.15, linewidth=0)
    ax.set(xlim=(left, right), xlabel="Re $s$", ylabel="Im $s$")
    ax.legend(loc="upper left", fontsize="small")
    return ax


def _shade(ax: Axes, x: np.ndarray, y: np.ndarray, margin: np.ndarray, name: str) -> ColorType:
    """Fill where the margin is positive, in the next colour, which is returned."""
    (line,) = ax.plot([], [], label=name)
    ax.contourf(x, y, margin, [0, 2], colors=[line.get_color()], alpha=0.15)
    if margin.min() < 0 < margin.max():
        ax.contour(x, y, margin, [0], colors=[line.get_color()])
    ax.grid(True, alpha=0.3)
    ax.legend(loc="upper right", fontsize="small")
    return line.get_color()
