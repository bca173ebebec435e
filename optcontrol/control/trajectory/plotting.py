"""Drawing an optimum."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.figure import Figure

from optcontrol._core.types import Key
from optcontrol.control.trajectory.instance import Instance
from optcontrol.integrate.output.plotting import math_label
from optcontrol.systems.ode import as_written


def plot_optimum(
    instance: Instance,
    t: np.ndarray,
    evaluate: Callable[[Key], np.ndarray],
    expressions: Sequence[Key],
    title: str,
) -> Figure:
    """A panel for each kind of variable. A bound is dotted in if the path comes near it."""
    problem = instance.problem
    panels = {"": expressions}
    if not expressions:
        costates = problem.pontryagin().costates
        panels = {"state": problem.states, "control": problem.controls, "costate": costates}
    bounds = dict(zip(problem.bounds, np.transpose([instance.lower, instance.upper]), strict=True))
    figure, axes = plt.subplots(
        len(panels),
        sharex=True,
        squeeze=False,
        layout="constrained",
        figsize=(6.4, 1.2 + 1.6 * len(panels)),
    )
    for ax, (name, shown) in zip(axes[:, 0], panels.items(), strict=True):
        for expression in shown:
            values = evaluate(expression)
            label = math_label(
                expression if isinstance(expression, str) else as_written(expression)
            )
            (line,) = ax.plot(t, values, label=label)
            for bound in bounds.get(expression, ()):
                if abs(values - bound).min() <= 0.25 * np.ptp(values):
                    ax.axhline(bound, color=line.get_color(), linestyle=":", linewidth=1)
        ax.set_ylabel(name)
        ax.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    axes[0, 0].set_title(title)
    axes[-1, 0].set_xlabel("$t$")
    return figure
