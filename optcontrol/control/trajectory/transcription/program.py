"""The nonlinear program of all the phases, which their links join."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise

import numpy as np

from optcontrol.control.problem import ControlProblem
from optcontrol.control.trajectory.nlp.kkt import Point, Sparsity
from optcontrol.control.trajectory.posing.guess import Moved
from optcontrol.control.trajectory.transcription.layout import Layout
from optcontrol.control.trajectory.transcription.phase import Transcription
from optcontrol.control.trajectory.transcription.polynomials import BENDING, DEGREE, RIPPLE

Entries = tuple[tuple[int, int], ...]
"""Rows and columns of the Jacobian."""

_LOWER = np.tril_indices(DEGREE)


class NonlinearProgram:
    """The phases' unknowns lie end to end, and so do their constraints."""

    def __init__(
        self, phases: Sequence[Transcription], relaxation: float, smoothing: float
    ) -> None:
        """A path keeps clear of a switch by about the `relaxation`. Bounds and inequalities give
        way by a tenth of it, so that they leave an interior.

        Radau's quadrature can reward a ripple in a control. A penalty on it, as small as the
        method's own error, takes that reward away. `smoothing` weighs a stronger one on all of a
        control's bending within an interval, for a mesh that is too coarse.
        """
        self.phases, layouts = phases, tuple(x.layout for x in phases)
        self._unknowns, self._rows = _slices(layouts)
        self.nominal_cost = sum(x.nominal_cost for x in phases) or 1.0
        self.cost_size = max(x.scales.cost for x in phases) or self.nominal_cost
        if isinstance(phases[0].guess, Moved):
            self.cost_size = self.size_of_cost([x.x for x in phases])
        self.unit = self.cost_size / sum(x.intervals for x in phases)
        starts = [x.weigh_cost(1 / self.unit) for x in phases]
        self.start = Point(*map(np.concatenate, zip(*starts, strict=True)))
        self.inequalities = np.flatnonzero(np.concatenate([x.inequalities for x in phases]))
        give = relaxation / 10 * (not any(x.strict for x in layouts))
        bounds = np.hstack([x.bounds for x in phases])
        self.bounds = bounds + [[-give], [give]] * (bounds[0] < bounds[1]).astype(float)
        clearance = np.concatenate([x.clearance for x in phases])
        stated = np.concatenate([x.stated for x in layouts])
        self._offsets = np.append(0, 1.5 * relaxation * clearance - give * stated)
        links = self._link()
        structure = phases[0].instance.derived(_recent_structures)(layouts, links)
        self._curved, self.hessian_pattern, self.sparsity = structure
        lengths = [np.diff(x.free_times.edges(x.free_times.times)) for x in phases]
        span, count = sum(map(sum, lengths)), sum(map(len, lengths))
        each = [np.tile(h, len(x.curved)) for x, h in zip(layouts, lengths, strict=True)]
        shares = np.concatenate(each) / span
        self._penalty = (count * shares**2)[:, None, None] * RIPPLE + smoothing * BENDING
        self._penalty_curvatures = self._penalty[:, *_LOWER].ravel()

    def _link(self) -> Entries:
        """A link's row has the target's initial state subtracted from it."""
        places, slopes = [], []
        for phase, rows in zip(self.phases, self._rows, strict=True):
            own = phase.instance.links
            last = phase.end.rows[1 + len(phase.instance.problem.final_equalities) - len(own) :, 0]
            for row, (k, state, _) in zip(last.tolist(), own, strict=False):
                self._offsets[rows.start + row] -= phase.weight[row] * self.phases[k].origin[state]
                places.append((rows.start + row, self._unknowns[k].start + state))
                slopes.append(-phase.weight[row] * self.phases[k].size[state])
        self._links, self._link_slopes = np.array(places, int).reshape(-1, 2).T, np.array(slopes)
        return tuple(places)

    def values(self, x: np.ndarray) -> np.ndarray:
        values = self._offsets.copy()
        for phase, unknowns, rows in zip(self.phases, self._unknowns, self._rows, strict=True):
            own = phase.values(x[unknowns])
            values[0] += own[0]
            values[1:][rows] += own[1:]
        values[self._links[0]] += self._link_slopes * x[self._links[1]]
        values[0] += np.vdot(x[self._curved], self._penalty_slopes(x)) / 2
        return values

    def _penalty_slopes(self, x: np.ndarray) -> np.ndarray:
        return np.einsum("kij,kj->ki", self._penalty, x[self._curved])

    def slopes(self, x: np.ndarray) -> np.ndarray:
        own = (phase.slopes(x[k]) for phase, k in zip(self.phases, self._unknowns, strict=True))
        return np.concatenate([*own, self._link_slopes, self._penalty_slopes(x)], axis=None)

    def curvatures(self, x: np.ndarray, weights: np.ndarray) -> np.ndarray:
        own = (
            phase.curvatures(x[unknowns], np.concatenate([weights[:1], weights[1:][rows]]))
            for phase, unknowns, rows in zip(self.phases, self._unknowns, self._rows, strict=True)
        )
        return np.concatenate([*own, weights[0] * self._penalty_curvatures])

    def size_of_cost(self, unknowns: Sequence[np.ndarray]) -> float:
        """At these values of each phase's unknowns. Each part of the cost counts as positive."""
        size = sum(phase.cost(x)[1] for phase, x in zip(self.phases, unknowns, strict=True))
        return max(size, 1e-6 * self.nominal_cost)

    def states_and_defects(self) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """For each phase, the indices (states, nodes, intervals) of those unknowns and rows."""
        states, defects = [], []
        for phase, unknowns, rows in zip(self.phases, self._unknowns, self._rows, strict=True):
            states.append(phase.layout.states[:, 1:] + unknowns.start)
            defects.append(phase.layout.defects.reshape(phase.n, DEGREE, -1) + rows.start)
        return states, defects

    def split(self, point: Point) -> list[Point]:
        """Each phase's part."""
        return [
            Point(point.x[unknowns], point.multipliers[rows], point.bound_multipliers[unknowns])
            for unknowns, rows in zip(self._unknowns, self._rows, strict=True)
        ]


def _slices(layouts: Sequence[Layout]) -> tuple[list[slice], list[slice]]:
    """Each phase's unknowns, and its constraints."""
    unknowns, rows = (
        [slice(*ends) for ends in pairwise(accumulate(sizes, initial=0))]
        for sizes in ([x.size for x in layouts], [len(x.stated) for x in layouts])
    )
    return unknowns, rows


def _structure(
    layouts: Sequence[Layout], links: Entries
) -> tuple[np.ndarray, np.ndarray, Sparsity]:
    """The unknowns of each curved control on each interval, the Hessian's pattern, and the rest."""
    size, jacobians, hessians, orders, controls = sum(x.size for x in layouts), [], [], [], []
    for layout, unknowns, rows in zip(layouts, *_slices(layouts), strict=True):
        i, j = layout.jacobian
        jacobians.append([i + rows.start * (i > 0), j + unknowns.start])
        hessians.append(layout.hessian + unknowns.start)
        orders.append(layout.order(unknowns.start, size + rows.start))
        controls.append(layout.curved + unknowns.start)
    curved = np.concatenate(controls, axis=None)
    jacobian = np.hstack([*jacobians, np.array(links, int).reshape(-1, 2).T, [0 * curved, curved]])
    curved = curved.reshape(-1, DEGREE)
    hessian = np.hstack([*hessians, curved[:, _LOWER].transpose(1, 0, 2).reshape(2, -1)])
    return curved, hessian, Sparsity.of(jacobian, hessian, np.concatenate(orders[::-1]), size)


def _recent_structures(_: ControlProblem) -> Callable[..., tuple[np.ndarray, np.ndarray, Sparsity]]:
    return lru_cache(maxsize=2)(_structure)
