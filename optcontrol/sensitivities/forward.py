"""The sensitivity equations s′ = (∂f/∂y) s + ∂f/∂p, compiled together with the system's own.

The sensitivities are states like any other, so the error control covers them. Switches and resets
add their saltation terms in the loop.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from optcontrol._core.arrays import to_host
from optcontrol.integrate.posing.models import Compiled
from optcontrol.integrate.posing.problem import Problem
from optcontrol.integrate.run import Run, Show
from optcontrol.systems.layout import FLOAT64, flat_layout

Columns = tuple[int | None, ...]
"""For each sensitivity the index of its parameter, or None if only the initial state changes."""


def widened(
    problem: Problem, seeds: np.ndarray, magnitudes: Sequence[float] | np.ndarray
) -> Problem:
    """The problem whose state is followed by its derivatives, in float64.

    Args:
        seeds: The derivatives of the initial state, (rows, columns, n) or (columns, n).
        magnitudes: Those of the variables. A derivative's atol is the state's divided by this.
    """
    model, settings = problem.model, problem.settings
    rows, size, count = model.layout.rows, model.y0.shape[-1], 1 + len(magnitudes)
    start = np.empty((rows, count, size))
    start[:, 0], start[:, 1:] = to_host(model.y0), seeds
    atol = np.empty((count, size))
    atol[:] = settings.atol
    atol[1:] /= np.asarray(magnitudes)[:, None]
    rtols = None if settings.rtols is None else np.tile(settings.rtols, count)
    layout = flat_layout(FLOAT64, model.layout.batch, count * size)
    y0 = start.reshape(*model.y0.shape[:-1], count * size)
    return problem._replace(
        model=replace(model, layout=layout, y0=y0),  # type: ignore[type-var]
        settings=settings._replace(atol=np.maximum(atol.ravel(), FLOAT64.tiny), rtols=rtols),
    )


def run_widened(problem: Problem, compiled: Compiled, columns: Columns, show: Show) -> Run:
    """Run a `widened` problem, given the system's own equations."""
    from optcontrol.integrate.native.compiled import run_compiled

    equations = compiled.equations.with_tangents(columns)
    return run_compiled(problem, compiled._replace(equations=equations), show)


def parameter_magnitudes(compiled: Compiled, columns: Columns) -> list[float]:
    """A derivative by a large parameter is small, and so must its tolerance be."""
    values = (1.0 if k is None else compiled.parameters[k] for k in columns)
    return [np.nanmax(np.abs(x), initial=1.0) for x in values]
