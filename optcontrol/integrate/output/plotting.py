"""Drawing a solution."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import islice

import matplotlib.pyplot as plt
import numpy as np
import sympy as sp
from matplotlib.axes import Axes

from optcontrol._core.arrays import to_host
from optcontrol._core.trajectory import Trajectory
from optcontrol._core.types import Array, Key
from optcontrol.integrate.posing.models import Model
from optcontrol.integrate.posing.symbolic import SymbolicModel

_MOST_CURVES = 12
_MOST_ROWS = 200


def plot_solution(
    solution: Trajectory, model: Model, expressions: Sequence[Key], ax: Axes | None
) -> Axes:
    """One colour for each quantity, with a line for each of the first rows of a batch."""
    ax = ax or plt.subplots(layout="constrained")[1]
    t, rows = to_host(solution.t), model.layout.rows
    if isinstance(model, SymbolicModel) or expressions:
        shown = expressions or model.system.states[:_MOST_CURVES]  # type: ignore[attr-defined]
        leading = 1 + len(model.layout.batch)
        curves = [curve for x in shown for curve in _by_entry(x, solution[x], leading)]
    else:
        parts = [x.real.reshape(len(t), rows, -1) for x in model.layout.parts(solution.y)]
        columns = [part[..., i] for part in parts for i in range(part.shape[-1])[:_MOST_CURVES]]
        curves = [(f"$y_{{{i}}}$", column) for i, column in enumerate(columns[:_MOST_CURVES])]
    times = np.broadcast_to(t.reshape(len(t), -1), (len(t), rows))[:, :_MOST_ROWS]
    for k, (label, values) in enumerate(curves):
        values = to_host(values).reshape(len(t), rows)[:, :_MOST_ROWS]
        lines = ax.plot(times, values, color=f"C{k}", alpha=max(0.15, rows**-0.5))
        lines[0].set_label(label)
    ax.set_xlabel("$t$")
    for handle in ax.legend().legend_handles:
        if handle is not None:
            handle.set_alpha(1)
    return ax


def _by_entry(expression: Key, values: Array, leading: int) -> list[tuple[str, Array]]:
    """A label and a curve, or for an array one of each for its first entries."""
    label, places = math_label(expression), islice(np.ndindex(values.shape[leading:]), _MOST_CURVES)
    return [(f"{label}{list(k) or ''}", values[(..., *k)]) for k in places]


def math_label(expression: Key) -> str:
    """LaTeX where matplotlib can set it, and plain text where it cannot."""
    from matplotlib.mathtext import MathTextParser

    label = f"${expression if isinstance(expression, str) else sp.latex(expression)}$"
    try:
        MathTextParser("path").parse(label)
    except ValueError:
        return str(expression).replace("$", r"\$")
    return label
