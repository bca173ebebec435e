"""The nonlinear program of Radau collocation on one mesh.

With nodes of weight w and the differentiation matrix D, it minimises g + Σ h w ℓ subject to
w (h f − D y) = 0 at each node. The multipliers of those defects are the costates (Garg, Patterson,
Hager, Rao, Benson and Huntington, Automatica 46, 2010).
"""

from __future__ import annotations

import numpy as np

from optcontrol.control.trajectory.collocation import polynomials as radau
from optcontrol.control.trajectory.collocation.free_times import NO_LEAPS, FreeTimes
from optcontrol.control.trajectory.collocation.kinks import convex_kinks
from optcontrol.control.trajectory.collocation.polynomials import (
    DEGREE,
    NODES,
    SLOPES,
    WEIGHTS,
    Polynomials,
)
from optcontrol.control.trajectory.collocation.scales import Scales
from optcontrol.control.trajectory.collocation.terms import Differentiated, Terms
from optcontrol.control.trajectory.instance import Instance
from optcontrol.control.trajectory.path import Path

_DIFFERENCES = -WEIGHTS[:, None] * SLOPES


class _Points:
    """One set of terms at its points, with the unknowns and the rows that each involves."""

    def __init__(self, terms: Differentiated, unknowns: np.ndarray, rows: np.ndarray) -> None:
        """Row 0 is the objective, and row k + 1 is constraint k."""
        self.terms, self.unknowns, self.rows = terms, unknowns, rows
        count = unknowns.shape[1]
        self.inputs = np.zeros((terms.first.inputs, count))
        self.data = self.inputs[terms.variables : -terms.count]
        first, self.curvatures = (np.empty((f.outputs, count)) for f in (terms.first, terms.second))
        self.values, self.slopes = first[: terms.count], first[terms.count :]
        self.evaluate = terms.first.bind(self.inputs, first)
        self.differentiate = terms.second.bind(self.inputs, self.curvatures)
        self.jacobian = np.stack([rows[terms.jacobian[0]], unknowns[terms.jacobian[1]]]).reshape(
            2, -1
        )
        self.hessian = unknowns[terms.hessian].reshape(2, -1)


class NonlinearProgram:
    """Minimise objective(x) with floor ≤ constraints(x) ≤ 0 and bounds on x, all scaled near 1.

    The unknowns are the intervals' windows, which overlap in the states at the edges, then the
    slacks at the end, the final time if that is free, and the `leaps`: see `FreeTimes`.
    """

    def __init__(
        self,
        instance: Instance,
        edges: np.ndarray,
        pivot: float,
        guess: Path,
        scales: Scales,
        straight: bool = False,
        leaps: np.ndarray = NO_LEAPS,
    ) -> None:
        problem, free, leaping = instance.problem, instance.free_time, len(leaps) > 0
        self.instance, self.n, self.intervals = instance, len(problem.states), len(edges) - 1
        self._moving = instance.signals if free or leaping else {}
        self.terms = instance.derived(
            Terms, free, tuple(self._moving), convex_kinks(instance, edges[-1]), straight, leaping
        )
        self.free_times = FreeTimes(instance, edges, pivot, leaps)
        self._lay_out()
        self._set_free_times(edges[-1])
        start = self._sample(guess, edges, scales.variables)
        self.bounds = self._bounds() / self.size
        self.start = np.clip(start / self.size, *self.bounds)
        self._at = b""
        try:
            self._move(self.start)
        except FloatingPointError:  # perhaps only on a bound, which the solver keeps away from
            push = np.minimum(1e-2, (self.bounds[1] - self.bounds[0]) / 2)
            self.start = np.clip(self.start, self.bounds[0] + push, self.bounds[1] - push)
        self._scale_rows(scales)
        costates = np.zeros(len(self.weight))
        costates[self._defects + 1] = guess(self._node_times(self.free_times.times))[-self.n :]
        self.start_multipliers = (costates * self.weight[0] / self.weight)[1:]

    def _lay_out(self) -> None:
        terms, n, count, free = self.terms, self.n, self.intervals, self.instance.free_time
        self.stride, per_node = terms.width - n, terms.node.count - 1
        in_windows = n + count * self.stride
        total = in_windows + len(terms.end_slacks.symbols)
        self.windows = np.arange(terms.width + terms.timed)[:, None] + self.stride * np.arange(
            count
        )
        self.windows[terms.width :] = total + np.maximum(self.free_times.owner - (not free), 0)
        self._timing, self._unknown_times = slice(total, None), slice(not free, None)
        self.size = np.ones(total + free + len(self.free_times.times) - 1)
        by_interval = np.arange(count * DEGREE * per_node).reshape(count, DEGREE, per_node)
        rows = by_interval.T.reshape(per_node, -1)
        final = rows.size + np.arange(terms.end.count - 1)
        self.nodes = _Points(
            terms.node,
            self.windows[terms.places].reshape(len(terms.places), -1),
            np.vstack([np.zeros_like(rows[0]), rows + 1]),
        )
        last = np.arange(in_windows - n, total + free)[:, None]
        self.end = _Points(terms.end, last, np.append(0, final + 1)[:, None])
        first = len(terms.places) - terms.timed - len(terms.slacks.symbols)
        self._slacks = (
            (terms.slacks, self.nodes.unknowns[first : len(terms.places) - terms.timed]),
            (terms.end_slacks, last[n : len(last) - free]),
        )
        self.positive = np.concatenate([x[own.of_norms].ravel() for own, x in self._slacks])
        """The unknowns that must stay strictly above zero."""
        self.strict = bool(self.positive.size or terms.end_slacks.symbols)
        """Whether no bound may be relaxed, since a slack would then divide by zero or cheat."""
        self._defects = rows[:n]
        self._states = self.windows[np.column_stack([np.arange(n), terms.places[:n]])]
        self.floor = np.zeros(rows.size + len(final))
        self.floor[rows[n + terms.equalities :]] = -np.inf
        self.floor[final[len(self.instance.problem.final_equalities) :]] = -np.inf
        self._rows = np.append(self.nodes.rows, self.end.rows)
        entries = np.hstack([self.nodes.jacobian, self.end.jacobian])
        self._of_cost, self._of_rows = (
            np.flatnonzero(x) for x in (entries[0] == 0, entries[0] > 0)
        )
        self._entries = entries
        defects = self._defects.reshape(n, DEGREE, 1, count)
        linear = np.reshape(np.broadcast_arrays(defects, self._states[:, None]), (2, -1))
        self.jacobian_pattern = np.hstack([entries[:, self._of_rows] - [[1], [0]], linear])
        self.hessian_pattern = np.hstack([self.nodes.hessian, self.end.hessian])

    def _set_free_times(self, end: float) -> None:
        """A node on a right edge lies a hair before it, where a jump has yet to happen."""
        free_times = np.stack([self.free_times.anchor, self.free_times.stretch])
        steps, data = np.diff(free_times), self.nodes.data[:6].reshape(6, DEGREE, -1)
        data[:2] = free_times[:, None, :-1] + NODES[:, None] * steps[:, None]
        data[0, -1] -= 16 * np.spacing(max(abs(end), abs(self.instance.start)))
        data[2:4], data[4], data[5] = steps[:, None], NODES[:, None], WEIGHTS[:, None]
        self._read_inputs(self.free_times.times)

    def times(self, x: np.ndarray) -> np.ndarray:
        """The final time, and then those of the leaps."""
        times = self.free_times.times.copy()
        times[self._unknown_times] = x[self._timing] * self.size[self._timing]
        times[0] = min(max(times[0], self.instance.end[0]), self.instance.end[1])
        return times

    def _node_times(self, times: np.ndarray) -> np.ndarray:
        a, b = self.nodes.data[:2].reshape(2, DEGREE, -1)
        return (a + b * times[self.free_times.owner]).ravel()

    def _read_inputs(self, times: np.ndarray) -> None:
        for data, t in ((self.nodes.data[6:], self._node_times(times)), (self.end.data, times[:1])):
            t = np.maximum(t, self.instance.start)
            data[: 1 + len(self.instance.values)] = self.instance.columns(t, np.empty((0, len(t))))
            for k, signal in enumerate(self._moving.values()):
                piece, row = signal.piece(t), 1 + len(self.instance.values) + 2 * k
                for order in (1, 2):
                    slopes = np.polynomial.polynomial.polyder(signal.coefficients[:, piece], order)
                    data[row + order - 1] = np.polynomial.polynomial.polyval(
                        t - signal.times[piece], slopes, False
                    )

    def _spread(self, out: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Give every unknown the value of the state or control that it belongs to."""
        repeats = [1] * self.n + [1 + linear for linear in self.terms.linear]
        out[self.nodes.unknowns[: sum(repeats)]] = np.repeat(values, repeats)[:, None]
        out[: self.n] = values[: self.n]
        return out

    def _sample(self, guess: Path, edges: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """The guess as unknowns. Sets their sizes too."""
        n, unknowns = self.n, self.nodes.unknowns
        times = self._node_times(self.free_times.times)
        points, x = guess(times)[: len(sizes)], np.full(len(self.size), edges[-1])
        x[:n], x[unknowns[:n]], row = guess(edges[:1])[:n, 0], points[:n], n
        for control, linear in zip(points[n:], self.terms.linear, strict=True):
            if linear:
                ends = radau.TO_LINE @ control.reshape(DEGREE, -1)
                x[unknowns[row : row + 2, : self.intervals]] = ends
            else:
                x[unknowns[row]] = control
            row += 1 + linear
        self._spread(self.size, sizes)
        for slacks, places in self._slacks:
            if places.size:
                count = places.shape[1]
                columns = self.instance.columns(times[-count:], points[:, -count:])
                x[places], self.size[places] = slacks.start(columns, sizes)
        x[self._timing] = self.free_times.times[self._unknown_times]
        self.size[self._timing] = self.free_times.sizes[self._unknown_times]
        return x

    def _bounds(self) -> np.ndarray:
        instance, n = self.instance, self.n
        bounds = np.full((2, len(self.size)), np.inf) * [[-1], [1]]
        for side, limits in zip(bounds, (instance.lower, instance.upper), strict=True):
            self._spread(side, limits)
        fixed = instance.initial[0] == instance.initial[1]
        bounds[:, :n] = np.where(fixed, instance.initial, np.clip(bounds[:, :n], *instance.initial))
        # A bound on which a final value lies would leave the barrier no interior.
        inside = [
            k for k, x in instance.targets.items() if instance.lower[k] <= x <= instance.upper[k]
        ]
        bounds[:, self.end.unknowns[inside, 0]] = [[-np.inf], [np.inf]]
        bounds[0, self.positive] = 0
        bounds[:, self._timing] = self.free_times.bounds[:, self._unknown_times]
        return bounds

    def _scale_rows(self, scales: Scales) -> None:
        """A defect is measured by its state, and any other row by its slopes at the start."""
        self._move(self.start)
        self.weight = np.ones(1 + len(self.floor))
        cost = 0.0
        for points in (self.nodes, self.end):
            terms, size = points.terms, self.size[points.unknowns]
            reach = np.zeros(points.values.shape)
            np.add.at(reach, terms.jacobian[0], abs(points.slopes) * size[terms.jacobian[1]])
            sizes = np.maximum(reach, abs(points.values)).max(1)
            self.weight[points.rows] = 1 / np.where(sizes > 0, sizes, 1)[:, None]
            points.inputs[-terms.count :] = np.eye(terms.count, 1)
            points.differentiate()
            cost += reach[0].sum() + (abs(points.curvatures) * size[terms.hessian].prod(0)).sum()
        self._nominal_cost, self._floor = cost or 1.0, scales.floor
        self.cost_unit = scales.cost or self._nominal_cost
        self.weight[self._defects + 1] = 1 / scales.variables[: self.n, None]
        self.weight[0] = self.intervals / self.cost_unit
        self._slope_scale = self.weight[self._entries[0]] * self.size[self._entries[1]]
        self._curvature_scale = self.size[self.hessian_pattern].prod(0)
        self._linear = np.repeat(np.tile(_DIFFERENCES.ravel(), self.n), self.intervals)

    def _move(self, x: np.ndarray) -> None:
        """Evaluate the terms and their first derivatives, unless they are already those at x."""
        if (key := x.tobytes()) == self._at:
            return
        self._at, self._x = b"", x * self.size
        if self._moving:
            self._read_inputs(self.times(x))
        for points in (self.nodes, self.end):
            self._x.take(points.unknowns, out=points.inputs[: len(points.unknowns)], mode="clip")
            points.evaluate()
        values = np.concatenate([self.nodes.values, self.end.values], axis=None)
        self.rows = np.bincount(self._rows, values)
        """The cost and then the constraints, unscaled."""
        self.rows[self._defects + 1] += (_DIFFERENCES @ self._x[self._states]).reshape(self.n, -1)
        if not abs(self.rows.sum()) < np.inf:
            raise FloatingPointError("The problem is not finite at this point.")
        self._slopes = np.concatenate([self.nodes.slopes, self.end.slopes], axis=None)
        self._at = key

    def objective(self, x: np.ndarray) -> float:
        self._move(x)
        return self.rows[0] * self.weight[0]

    def constraints(self, x: np.ndarray) -> np.ndarray:
        self._move(x)
        return self.rows[1:] * self.weight[1:]

    def gradient(self, x: np.ndarray) -> np.ndarray:
        self._move(x)
        slopes = (self._slopes * self._slope_scale)[self._of_cost]
        return np.bincount(self._entries[1, self._of_cost], slopes, len(x))

    def jacobian(self, x: np.ndarray) -> np.ndarray:
        self._move(x)
        return np.concatenate([(self._slopes * self._slope_scale)[self._of_rows], self._linear])

    def hessian(self, x: np.ndarray, of_cost: float, multipliers: np.ndarray) -> np.ndarray:
        self._move(x)
        weights = np.concatenate([[of_cost], multipliers]) * self.weight
        for points in (self.nodes, self.end):
            weights.take(points.rows, out=points.inputs[-len(points.rows) :], mode="clip")
            points.differentiate()
        curvatures = np.concatenate([self.nodes.curvatures, self.end.curvatures], axis=None)
        return curvatures * self._curvature_scale

    def cost(self, x: np.ndarray, path: Polynomials) -> tuple[float, Scales]:
        """The cost, and the sizes of a solution. That of the cost counts each part as positive."""
        self._move(x)
        sizes = np.maximum(abs(path.at(NODES)[: -self.n]).max((1, 2)), self._floor)
        parts = abs(self.nodes.values[0]).sum() + abs(self.end.values[0, 0])
        return float(self.rows[0]), Scales(
            sizes, self._floor, max(parts, 1e-6 * self._nominal_cost)
        )

    def path(self, x: np.ndarray, multipliers: np.ndarray) -> Polynomials:
        """The polynomials through the unknowns and the multipliers."""
        edges = self.free_times.edges(self.times(x))
        instance, n, x = self.instance, self.n, x * self.size
        multipliers = multipliers * self.weight[1:] / self.weight[0]
        at_nodes = multipliers[self._defects].reshape(n, DEGREE, -1)
        costates = np.concatenate([_DIFFERENCES[:, :1].T @ at_nodes, at_nodes], axis=1)
        controls, place = [], n
        for k, linear in enumerate(self.terms.linear, n):
            basis = radau.FROM_ENDS if linear else radau.FROM_NODES
            values = x[self.windows[place : place + basis.shape[1]]]
            if k in instance.turns and not linear:
                values = np.unwrap(values.T.ravel()).reshape(-1, DEGREE).T
            controls.append(basis @ values)
            place += basis.shape[1]
        states, costates = radau.FROM_EDGE_AND_NODES @ np.array([x[self._states], costates])
        limits = np.full((2, len(instance.lower) + n, 1), np.inf) * [[[-1]], [[1]]]
        limits[:, n:-n, 0] = instance.lower[n:], instance.upper[n:]
        final = len(instance.problem.final_equalities) + len(instance.problem.final_inequalities)
        return Polynomials(
            edges,
            np.concatenate([states, controls, costates]),
            multipliers[self.end.rows[1 : 1 + final, 0] - 1],
            limits,
        )
