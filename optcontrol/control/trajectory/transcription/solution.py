"""The path that the unknowns and the multipliers of one phase stand for."""

from __future__ import annotations

import numpy as np

from optcontrol.control.trajectory.nlp.kkt import Point
from optcontrol.control.trajectory.posing.switches import Modes
from optcontrol.control.trajectory.transcription import polynomials as radau
from optcontrol.control.trajectory.transcription.phase import Transcription, in_order_of_time
from optcontrol.control.trajectory.transcription.polynomials import DEGREE, Duals, Polynomials

_TRUE_JUMP = 1e-3  # of the costates' size


def path_of(phase: Transcription, point: Point, reach: float) -> Polynomials:
    """A control within `reach` of a bound that it presses on is taken to be on it."""
    instance, n, times = phase.instance, phase.n, phase.times(point.x)
    edges, x = phase.free_times.edges(times), _on_bounds(phase, point, reach) * phase.size
    multipliers = point.multipliers * phase.weight[1:] / phase.weight[0]
    duals = _duals(phase, point, multipliers, radau.cell_borders(edges))
    states = radau.FROM_EDGE_AND_NODES @ x[phase.layout.states]
    states[:, 0] += phase.scales.origin[:n, None]
    costates, steps = _costates(phase, point.x, multipliers)
    limits = np.full((2, len(instance.lower) + n, 1), np.inf) * [[[-1]], [[1]]]
    limits[:, n:-n, 0] = instance.lower[n:], instance.upper[n:]
    final = len(instance.problem.final_equalities) + len(instance.problem.final_inequalities)
    modes = None
    if phase.modes is not None:
        modes = Modes(duals.borders, in_order_of_time(phase.modes), phase.terms.switches.of_state)
    coefficients = np.array([*states, *_controls(phase, x), *costates])
    return Polynomials(
        edges, coefficients, duals.at_end[:final], limits, duals, steps, times[1:], modes
    )


def _on_bounds(phase: Transcription, point: Point, reach: float) -> np.ndarray:
    """A control that the barrier holds just off a bound is put just past it, to be clipped."""
    x = point.x.copy()
    controls = phase.layout.windows[phase.n : phase.terms.width - DEGREE * phase.n]
    pressures = point.bound_multipliers[controls]
    limits = phase.bounds[(pressures > 0).astype(int), controls] + 1e-12 * np.sign(pressures)
    near = abs(limits - x[controls]) < np.minimum(reach, abs(pressures))
    x[controls] = np.where(near, limits, x[controls])
    return x


def _controls(phase: Transcription, x: np.ndarray) -> list[np.ndarray]:
    controls, place = [], phase.n
    for k, linear in enumerate(phase.terms.linear, phase.n):
        basis = radau.FROM_ENDS if linear else radau.FROM_NODES
        values = x[phase.layout.windows[place : place + basis.shape[1]]]
        if k in phase.instance.turns and not linear:
            values = np.unwrap(values.T.ravel()).reshape(-1, DEGREE).T
        controls.append(basis @ values)
        controls[-1][0] += phase.scales.origin[k]
        place += basis.shape[1]
    return controls


def _costates(
    phase: Transcription, x: np.ndarray, multipliers: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Their coefficients, and their steps at the right edges.

    The multipliers are a discontinuous Galerkin solution, which is most exact at the left
    edges. To lift each step into its interval gains an order, unless it is a true jump.
    """
    costates = radau.FROM_NODES @ multipliers[phase.layout.defects].reshape(phase.n, DEGREE, -1)
    following = np.column_stack([costates[:, 0, 1:], phase.final_costates(x, multipliers)])
    steps, sizes = following - costates.sum(1), phase.scales.variables[: phase.n, None]
    small = abs(steps * sizes).max(0) < _TRUE_JUMP * abs(costates[:, 0] * sizes).max()
    return costates + radau.LIFT[:, None] * (steps * small)[:, None], steps


def _duals(
    phase: Transcription, point: Point, multipliers: np.ndarray, borders: np.ndarray
) -> Duals:
    of_bounds = point.bound_multipliers / phase.size / phase.weight[0]
    unknowns = phase.nodes.unknowns
    shares = of_bounds[unknowns] / np.bincount(unknowns.ravel())[unknowns]
    shares = in_order_of_time(np.vstack([shares, multipliers[phase.nodes.rows[1 + phase.n :] - 1]]))
    at_end = multipliers[phase.end.rows[1:, 0] - 1]
    return Duals(phase.shape, borders, shares, of_bounds[: phase.n], at_end)
