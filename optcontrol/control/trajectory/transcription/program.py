"""The nonlinear program of all the phases, which their links join."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from optcontrol.control.trajectory.nlp.kkt import Point, Sparsity
from optcontrol.control.trajectory.posing.guess import Moved
from optcontrol.control.trajectory.transcription.phase import Transcription
from optcontrol.control.trajectory.transcription.polynomials import BENDING, DEGREE, RIPPLE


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
        self.phases = phases
        self._unknowns, self._rows = (
            [slice(*ends) for ends in pairwise(accumulate(sizes, initial=0))]
            for sizes in ([len(x.size) for x in phases], [len(x.floor) for x in phases])
        )
        self.nominal_cost = sum(x.nominal_cost for x in phases) or 1.0
        self.cost_size = max(x.scales.cost for x in phases) or self.nominal_cost
        if isinstance(phases[0].guess, Moved):
            self.cost_size = self.size_of_cost([x.x for x in phases])
        self.unit = self.cost_size / sum(x.intervals for x in phases)
        starts = [x.weigh_cost(1 / self.unit) for x in phases]
        self.start = Point(*map(np.concatenate, zip(*starts, strict=True)))
        is_inequality = np.concatenate([x.floor for x in phases]) < 0
        self.inequalities = np.flatnonzero(is_inequality)
        give, bounds = (
            relaxation / 10 * (not any(x.strict for x in phases)),
            np.hstack([x.bounds for x in phases]),
        )
        self.bounds = bounds + [[-give], [give]] * (bounds[0] < bounds[1]).astype(float)
        clearance = np.concatenate([x.clearance for x in phases])
        self._offsets = np.append(
            0, 1.5 * relaxation * clearance - give * np.concatenate([x.stated for x in phases])
        )
        pairs = zip(phases, self._unknowns, strict=True)
        self._curved = np.concatenate(
            [x.curved + own.start for x, own in pairs], axis=None
        ).reshape(-1, DEGREE)
        lengths = [np.diff(x.free_times.edges(x.free_times.times)) for x in phases]
        span, count = sum(map(sum, lengths)), sum(map(len, lengths))
        shares = (
            np.concatenate(
                [np.tile(h, len(x.curved)) for x, h in zip(phases, lengths, strict=True)]
            )
            / span
        )
        self._penalty = (count * shares**2)[:, None, None] * RIPPLE + smoothing * BENDING
        self._link()

    def _link(self) -> None:
        """A link's row has the target's initial state subtracted from it."""
        size, jacobians, hessians, orders, links = len(self.start.x), [], [], list[np.ndarray](), []
        for phase, unknowns, rows in zip(self.phases, self._unknowns, self._rows, strict=True):
            (i, j), own = phase.jacobian_pattern, phase.instance.links
            jacobians.append([i + rows.start * (i > 0), j + unknowns.start])
            hessians.append(phase.hessian_pattern + unknowns.start)
            orders.insert(0, phase.order(unknowns.start, size + rows.start))
            last = phase.end.rows[1 + len(phase.instance.problem.final_equalities) - len(own) :, 0]
            for row, (k, state, _) in zip(last, own, strict=False):
                slope = -phase.weight[row] * self.phases[k].size[state]
                self._offsets[rows.start + row] -= phase.weight[row] * self.phases[k].origin[state]
                links.append((rows.start + row, self._unknowns[k].start + state, slope))
        *places, self._link_slopes = np.reshape(links, (-1, 3)).T
        self._links = np.array(places, int)
        curved, lower = self._curved.ravel(), np.tril_indices(DEGREE)
        jacobian = np.hstack([*jacobians, self._links, [0 * curved, curved]])
        hessians.append(self._curved[:, lower].transpose(1, 0, 2).reshape(2, -1))
        self._penalty_curvatures = self._penalty[:, *lower].ravel()
        self.hessian_pattern = np.hstack(hessians)
        self.sparsity = Sparsity.of(jacobian, self.hessian_pattern, np.concatenate(orders), size)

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
            states.append(phase.states[:, 1:] + unknowns.start)
            defects.append(phase.defects.reshape(phase.n, DEGREE, -1) + rows.start)
        return states, defects

    def split(self, point: Point) -> list[Point]:
        """Each phase's part."""
        return [
            Point(point.x[unknowns], point.multipliers[rows], point.bound_multipliers[unknowns])
            for unknowns, rows in zip(self._unknowns, self._rows, strict=True)
        ]
