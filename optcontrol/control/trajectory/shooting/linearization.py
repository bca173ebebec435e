"""The equations of multiple shooting, linearised about a set of arcs."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from optcontrol.control.trajectory.shooting.algebra import has_no_conjugate_point, newton_step
from optcontrol.control.trajectory.shooting.arcs import Arcs, Batch
from optcontrol.control.trajectory.shooting.extremals import EndConditions, Extremals
from optcontrol.steppers.base import Stepper

LOOSE = 1e-4
"""The tolerance of the sensitivities."""


class Linearization(NamedTuple):
    """In the unknowns y, p and, if it is free, T at each node, over their `sizes`; and then ν."""

    arcs: Arcs
    sizes: np.ndarray
    transitions: np.ndarray
    """The derivative of each arc's end by its start."""
    jumps: np.ndarray
    """From each node back to the end of the arc before it."""
    end: np.ndarray
    """Rows (residual, gradient) of the conditions at the final time."""
    second_variation: np.ndarray
    """The end's Hessian above the normals of its constraints, unscaled."""

    def residual(self, sizes: np.ndarray) -> float:
        """In other units, so that two can be compared."""
        jumps = (self.jumps * (self.sizes / sizes)).ravel()
        return float(jumps @ jumps + self.end[:, 0] @ self.end[:, 0]) ** 0.5

    def step(self) -> tuple[np.ndarray, np.ndarray]:
        """Newton's: for the nodes, still scaled, and for the multipliers."""
        step = newton_step(self.transitions, self.jumps, self.end, len(self.arcs.sizes) // 2)
        split = len(self.arcs.nodes) * len(self.sizes)
        return step[:split].reshape(-1, len(self.sizes)), step[split:]

    def is_minimum(self) -> bool:
        """In units where each state and its costate have one size, and arcs stay symplectic."""
        n, sizes = len(self.arcs.sizes) // 2, self.sizes
        costs = sizes[:n] * sizes[n : 2 * n]
        cost = costs.max()
        shares = np.sqrt(np.concatenate([costs, costs]) / cost)
        transitions = self.transitions[:, : 2 * n, : 2 * n] * (shares[:, None] / shares)
        ends = np.concatenate([sizes[:n] / shares[:n], sizes[2 * n :]])
        second = self.second_variation * ends
        hessian, normals = second[: len(ends)] * (ends[:, None] / cost), second[len(ends) :]
        if self.arcs.instance.problem.final_inequalities:
            held = self.arcs.multipliers * abs(normals).max(1) > 1e-6 * cost
            held[: len(self.arcs.instance.problem.final_equalities)] = True
            normals = normals[held]
        return has_no_conjugate_point(transitions, hessian, normals)


class Linearizer:
    """Runs each arc once for each component of its start, with the tangent along that component."""

    def __init__(self, method: str | Stepper) -> None:
        self._method = method
        self._batch: tuple[np.ndarray, Batch] | None = None

    def __call__(self, arcs: Arcs, rtol: float) -> Linearization:
        instance, edges, sizes, size = arcs.instance, arcs.edges, arcs.sizes, len(arcs.sizes)
        if self._batch is None or self._batch[0] is not edges:
            span = edges[:-1].repeat(size), edges[1:].repeat(size)
            system = instance.derived(Extremals).canonical
            self._batch = edges, Batch(instance, system, span, self._method, tangent=True)
        starts, atol = _seeded(arcs)[:-1], np.concatenate([rtol * sizes, LOOSE * sizes])
        ends = self._batch[1](starts.reshape(-1, 2 * size), rtol, atol).reshape(starts.shape)
        transitions = (ends[..., size:] / sizes).mT
        jumps = (ends[:, 0, :size] - arcs.nodes[1:]) / sizes
        if instance.free_time:  # T is a constant state, which moves both ends of every arc
            before, after = (
                _rates(arcs, times, z[:, :1])[:, 0, :size] * (times[:, None] - edges[0]) / sizes
                for times, z in ((edges[:-1], starts), (edges[1:], ends))
            )
            widened = np.zeros((len(jumps), size + 1, size + 1))
            widened[:, :size, :size], widened[:, size, size] = transitions, 1
            widened[:, :size, size] = after - np.einsum("kij,kj->ki", transitions, before)
            transitions, sizes = widened, np.append(sizes, edges[-1] - edges[0])
            jumps = np.column_stack([jumps, np.zeros(len(jumps))])
        return Linearization(arcs, sizes, transitions, jumps, *end_conditions(arcs, sizes))


def end_conditions(arcs: Arcs, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The last two fields of a `Linearization`. Each condition is measured by its slopes."""
    instance = arcs.instance
    columns = instance.columns(arcs.edges[-1], np.concatenate([arcs.nodes[-1], arcs.multipliers]))
    end, second_variation = instance.derived(EndConditions, instance.free_time)(columns)
    slopes = end[:, 1 : 1 + len(sizes)]
    slopes *= sizes
    reach = abs(slopes).max(1, keepdims=True)
    return end / np.where(reach > 0, reach, sizes.max()), second_variation


def phases(arcs: Arcs) -> np.ndarray:
    """Each arc's length in radians or e-foldings. ‖A¹⁶‖ bounds the eigenvalues of the Jacobian."""
    edges, sizes = arcs.edges, arcs.sizes
    power = _rates(arcs, edges, _seeded(arcs))[..., len(sizes) :] / sizes
    for _ in range(4):
        power = power @ power
    radius = np.einsum("kij,kij->k", power, power) ** (1 / 32)
    return np.maximum(radius[:-1], radius[1:]) * (edges[1:] - edges[:-1])


def _seeded(arcs: Arcs) -> np.ndarray:
    """(nodes, directions, (z, δz)): each node with a change in each of its components."""
    size = len(arcs.sizes)
    seeded = np.empty((len(arcs.nodes), size, 2 * size))
    seeded[..., :size], seeded[..., size:] = arcs.nodes[:, None], np.diag(arcs.sizes)
    return seeded


def _rates(arcs: Arcs, times: np.ndarray, seeded: np.ndarray) -> np.ndarray:
    instance = arcs.instance
    return instance.derived(Extremals).rates(instance.columns(times, seeded.T)).T
