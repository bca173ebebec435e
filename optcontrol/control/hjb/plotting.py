"""Drawing a value function."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Protocol

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes

from optcontrol._core.types import ArrayLike, Key, StateLike
from optcontrol.control.hjb.grid import Grid
from optcontrol.control.problem import ControlProblem
from optcontrol.integrate.output.plotting import math_label
from optcontrol.systems.ode import as_written


class GridValues(Protocol):
    """A value function on a grid, with its gradient and its policy."""

    @property
    def problem(self) -> ControlProblem: ...

    @property
    def grid(self) -> Grid: ...

    def __call__(self, s: ArrayLike, y: StateLike) -> np.ndarray: ...

    def gradient(self, s: ArrayLike, y: StateLike) -> np.ndarray: ...

    def policy(self, s: ArrayLike, y: StateLike) -> np.ndarray: ...


def plot_value(
    value: GridValues,
    quantity: Key | None,
    s: float,
    at: Mapping[Key, float] | None,
    ax: Axes | None,
) -> Axes:
    """A curve over one state, or filled contours over two."""
    problem, axes = value.problem, value.grid.axes
    held = problem.by_state(at)
    shown = [axis for axis in axes if axis.state not in held][:2]
    if not shown:
        raise ValueError("at= holds every state, which leaves nothing to draw against.")
    mesh = np.meshgrid(*(np.linspace(x.lower, x.upper, x.size + x.periodic) for x in shown))
    states = {axis.state: (axis.lower + axis.upper) / 2 for axis in axes} | held
    states |= {axis.state: nodes for axis, nodes in zip(shown, mesh, strict=True)}
    if quantity is None:
        heights, title = value(s, states), "$V$"
    else:
        symbol = problem.resolve(quantity, (*problem.states, *problem.controls), "state or control")
        title = math_label(as_written(symbol))
        if symbol in problem.controls:
            heights = value.policy(s, states)[..., problem.controls.index(symbol)]
        else:
            heights = value.gradient(s, states)[..., problem.states.index(symbol)]
            title = rf"$\partial V/\partial${title}"
    ax = ax or plt.subplots(layout="constrained")[1]
    if len(shown) == 1:
        ax.plot(mesh[0], heights)
    else:
        colours = "viridis" if quantity is None else "coolwarm"
        ax.figure.colorbar(ax.contourf(*mesh, heights, levels=20, cmap=colours), ax=ax)
        ax.set_ylabel(math_label(as_written(shown[1].state)))
    ax.set(xlabel=math_label(as_written(shown[0].state)), title=f"{title} at $t$ = {s:g}")
    return ax
