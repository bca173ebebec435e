"""Radau collocation of one phase on one mesh.

With nodes of weight w and the differentiation matrix D, it minimises g + Σ h w ℓ subject to
w (h f − D y) = 0 at each node. The multipliers of those defects are the costates (Garg, Patterson,
Hager, Rao, Benson and Huntington, Automatica 46, 2010).
"""

from __future__ import annotations

from contextlib import suppress
from typing import NamedTuple

import numpy as np

from optcontrol.control.trajectory.nlp.kkt import Point
from optcontrol.control.trajectory.path import Path
from optcontrol.control.trajectory.posing.guess import Moved
from optcontrol.control.trajectory.posing.instance import Instance
from optcontrol.control.trajectory.posing.invariants import kept_equalities
from optcontrol.control.trajectory.posing.switches import Modes
from optcontrol.control.trajectory.transcription import polynomials as radau
from optcontrol.control.trajectory.transcription.free_times import NO_TIMES, FreeTimes
from optcontrol.control.trajectory.transcription.polynomials import (
    DEGREE,
    NODES,
    SLOPES,
    WEIGHTS,
    Polynomials,
)
from optcontrol.control.trajectory.transcription.scales import Scales
from optcontrol.control.trajectory.transcription.slacks import slacks_of
from optcontrol.control.trajectory.transcription.terms import MESH_DATA, Differentiated, Terms

_JUMP = 1e-4  # of a term's size
_IGNORED = 1e-30  # the weight of a row that is redundant
_DIFFERENCES = -WEIGHTS[:, None] * SLOPES


class Start(NamedTuple):
    """A phase with a mesh and a guess."""

    instance: Instance
    edges: np.ndarray
    guess: Path
    scales: Scales | None = None
    """If the guess is a solution, which shows them."""
    switching: np.ndarray = NO_TIMES
    modes: Modes | None = None


def _by_node(rows: np.ndarray) -> np.ndarray:
    """Undo `in_order_of_time`."""
    return rows.reshape(len(rows), -1, DEGREE).mT.reshape(rows.shape)


def in_order_of_time(rows: np.ndarray) -> np.ndarray:
    """The program has the first nodes of all the intervals, then the second ones, and so on."""
    return rows.reshape(len(rows), DEGREE, -1).mT.reshape(rows.shape)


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


class Transcription:
    """A cost, constraints with floor ≤ c(x) ≤ 0, and bounds on x, all scaled to be near 1.

    The unknowns are the intervals' windows, which overlap in the states at the edges, then the
    slacks at the end, the final time if that is free, and the `switching` times: see `FreeTimes`.
    With `modes`, which change at those times, every switch is frozen and the program is smooth.
    """

    def __init__(self, start: Start, scales: Scales, pivot: float) -> None:
        instance, edges, guess, _, switching, modes = start
        self.scales = scales
        problem, free, switches = instance.problem, instance.free_time, len(switching) > 0
        self.instance, self.n, self.intervals = instance, len(problem.states), len(edges) - 1
        self._moving = instance.signals if free or switches else {}
        form = tuple(self._moving), slacks_of(instance, edges[-1]), switches
        self.terms = instance.derived(
            Terms, free, *form, modes is not None, bool(instance.final_modes)
        )
        self.free_times = FreeTimes(instance, edges, pivot, switching)
        self._lay_out()
        self._set_free_times(edges)
        self.clearance = np.zeros(len(self.floor))
        """Which constraints must hold with a little to spare, or if negative, just fail."""
        self.modes = modes and modes(self._node_times(self.free_times.times))
        if self.modes is not None:
            self._freeze(self.modes)
        if count := len(instance.final_modes):
            self.end.data[-count:, 0] = instance.final_modes
            self.clearance[-count:] = self.terms.end_switches.jumps
        self.guess, x = guess, self._sample(guess, edges, scales.variables)
        self.origin = self._spread(np.zeros(len(x)), scales.origin)
        self.bounds = (self._bounds() - self.origin) / self.size
        self.x = np.clip((x - self.origin) / self.size, *self.bounds)
        """The guess."""
        self._at = b""
        try:
            self._move(self.x)
        except FloatingPointError:  # perhaps only on a bound, which the solver keeps away from
            push = np.minimum(1e-2, (self.bounds[1] - self.bounds[0]) / 2)
            self.x = np.clip(self.x, self.bounds[0] + push, self.bounds[1] - push)
        self._scale_rows(scales)

    def _lay_out(self) -> None:
        terms, n, count, free = self.terms, self.n, self.intervals, self.instance.free_time
        self.stride, per_node = terms.width - n, terms.node.count - 1
        in_windows = n + count * self.stride
        total = in_windows + len(terms.end_slacks.inputs)
        self.windows = np.arange(terms.width + terms.timed)[:, None] + self.stride * np.arange(
            count
        )
        self.windows[terms.width :] = total + self.free_times.owners[: terms.timed] - (not free)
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
        first = len(terms.places) - terms.timed - len(terms.slacks.inputs)
        self._slacks = (
            (terms.slacks, self.nodes.unknowns[first : len(terms.places) - terms.timed]),
            (terms.end_slacks, last[n : len(last) - free]),
        )
        self.positive = np.concatenate([x[own.of_norms].ravel() for own, x in self._slacks])
        """The unknowns that must stay strictly above zero."""
        self.strict = bool(self.positive.size or terms.end_slacks.inputs)
        """Whether no bound may be relaxed, since a slack would then divide by zero or cheat."""
        curved = [
            k + sum(terms.linear[: k - n])
            for k, linear in enumerate(terms.linear, n)
            if not (linear or k in self.instance.turns)
        ]
        self.curved = self.nodes.unknowns[curved].reshape(-1, DEGREE, count).mT
        """The unknowns (controls, intervals, nodes) of those that are no lines or angles."""
        self.defects = rows[:n]
        self.states = self.windows[np.column_stack([np.arange(n), terms.places[:n]])]
        self.floor = np.zeros(rows.size + len(final))
        self.floor[rows[n + terms.equalities :]] = -np.inf
        self.floor[final[len(self.instance.problem.final_equalities) :]] = -np.inf
        problem, self.stated = self.instance.problem, np.zeros(len(self.floor), bool)
        """Which constraints are the problem's own inequalities."""
        self.stated[rows[n + terms.equalities :][: len(problem.path_inequalities)]] = True
        self.stated[final[len(problem.final_equalities) :][: len(problem.final_inequalities)]] = (
            True
        )
        self._rows = np.append(self.nodes.rows, self.end.rows)
        entries = np.hstack([self.nodes.jacobian, self.end.jacobian])
        self._entries = entries
        defects = self.defects.reshape(n, DEGREE, 1, count)
        linear = np.reshape(np.broadcast_arrays(defects + 1, self.states[:, None]), (2, -1))
        self.jacobian_pattern = np.hstack([entries, linear])
        self.hessian_pattern = np.hstack([self.nodes.hessian, self.end.hessian])

    def order(self, unknowns: int, rows: int) -> np.ndarray:
        """That of elimination, if the unknowns and the constraints are numbered from these on.

        It runs back from the end, as Riccati's equation does. Each state goes with its defect.
        """
        n, by_interval = self.n, (-1, self.intervals)
        pairs = self.states[:, 1:] + unknowns, self.defects.reshape(n, DEGREE, -1) + rows
        stages = np.vstack(
            [
                self.nodes.rows[1 + n :].reshape(by_interval) + (rows - 1),
                np.stack(pairs, axis=2).reshape(by_interval),
                self.windows[n : self.terms.width - DEGREE * n] + unknowns,
            ]
        )
        first = np.zeros(len(self.size), int)  # the first interval that an unknown enters
        first[self.windows[self.terms.width :]] = self.intervals
        for times in self.windows[self.terms.width :]:
            np.minimum.at(first, times, np.arange(self.intervals))
        others = np.append(
            np.arange(n + self.intervals * self.stride, len(self.size)), np.arange(n)
        )
        first[self.end.unknowns] = 0
        chain = np.insert(
            stages.T[::-1], (self.intervals - first[others]) * len(stages), others + unknowns
        )
        return np.append(self.end.rows[1:, 0] + (rows - 1), chain)

    def _set_free_times(self, edges: np.ndarray) -> None:
        """A node on a right edge lies a hair before it, where a jump has yet to happen."""
        coefficients, lengths = self.free_times.coefficients, self.free_times.lengths
        steps = np.diff(coefficients, axis=1)
        data = self.nodes.data[:MESH_DATA].reshape(MESH_DATA, DEGREE, -1)
        data[:3] = coefficients[:, :1] + NODES[:, None] * steps
        data[0, -1] -= 16 * np.spacing(max(abs(edges[-1]), abs(edges[0])))
        data[3:6], data[6], data[7] = steps, NODES[:, None], WEIGHTS[:, None]
        data[8], data[9] = lengths / np.diff(edges), self.free_times.shortest
        self._read_inputs(self.free_times.times)

    def _freeze(self, modes: np.ndarray) -> None:
        """Where the mode of a surface in the state changes at an unknown time, the path is on it.

        It is just past it in fact, and a control stays just clear of a jump, so that a simulation
        takes the same branches. Only the innermost switch that changes is the cause.
        """
        switches, count = self.terms.switches, len(modes)
        self.nodes.data[-count:] = modes
        self.side_rows = self.nodes.rows[: len(self.nodes.rows) - (self.terms.timed > 1)][-count:]
        self.clearance[self.side_rows[switches.jumps] - 1] = 1
        self.clearance[self.side_rows[switches.of_state, -1] - 1] = 0  # a target may lie there
        last = self.side_rows[:, -self.intervals : -1] - 1
        changed = modes[:, -self.intervals : -1] != modes[:, 1 : self.intervals]
        changed &= self.free_times.coefficients[1, 1, :-1] == 1
        self.clearance[last[changed & switches.of_state[:, None]]] = -10
        causes = changed & (changed.cumsum(0) == 1) & switches.of_state[:, None]
        self.floor[last[causes]], self.clearance[last[causes]] = 0, -1e-3

    def change_beyond(
        self, x: np.ndarray, multipliers: np.ndarray, modes: np.ndarray
    ) -> np.ndarray:
        """Two rows for other modes at the nodes: whether a term jumps, and the Lagrangian's change.

        That is its jump, or else its slope out through the surface. Multiplier 0 is the cost's.
        """
        nodes, sides = self.nodes, np.isin(self.nodes.rows[:, 0], self.side_rows)
        (row, variable), own = nodes.terms.jacobian, nodes.data[-len(modes) :].copy()
        weights = (multipliers * self.weight)[nodes.rows]
        found = []
        for given in (modes, own):
            nodes.data[-len(modes) :], self._at = given, b""
            with np.errstate(all="ignore"), suppress(FloatingPointError):
                self._move(x)
            slopes = np.zeros((len(weights), *nodes.unknowns.shape))
            slopes[row, variable] = nodes.slopes * self.size[nodes.unknowns[variable]]
            found.append(
                (nodes.values[~sides], slopes[:, : len(nodes.unknowns) - self.terms.timed])
            )
        (values, slopes), (own_values, own_slopes) = found
        steps, normals = values - own_values, own_slopes[sides] * (modes != own)[:, None]
        lengths = np.tile(np.diff(self.free_times.edges(self.times(x))), DEGREE)
        shares = np.where(np.arange(len(steps))[:, None] <= self.n, nodes.data[7] * lengths, 1)
        sizes = np.maximum(abs(own_values), abs(values)) / shares
        jumps = (abs(steps) / shares > _JUMP * sizes.max(1, keepdims=True)).any(0)
        # A state has terms in the defects too, which balance these at a solution.
        balance = (weights[:, None] * own_slopes).sum(0)[: self.n]
        weights[sides] *= modes == own
        gradient = (weights[:, None] * slopes).sum(0)
        gradient[: self.n] -= balance
        slope = (gradient * normals.sum(0)).sum(0)
        slope /= np.maximum(np.linalg.norm(normals.sum(0), axis=0), 1e-300)
        step = (weights[~sides] * steps).sum(0)
        barred = (np.minimum(values, steps)[1 + self.n :] > _JUMP).any(0)
        change = np.where(jumps & (abs(step) > _JUMP * abs(slope)), step, slope)
        return np.array([jumps, np.where(barred, np.inf, change)])

    def times(self, x: np.ndarray) -> np.ndarray:
        """The final time, and then the switching times."""
        times = self.free_times.times.copy()
        times[self._unknown_times] = x[self._timing] * self.size[self._timing]
        times[0] = min(max(times[0], self.instance.end[0]), self.instance.end[1])
        return times

    def _node_times(self, times: np.ndarray) -> np.ndarray:
        return self.free_times.at(self.nodes.data[:3].reshape(3, DEGREE, -1), times).ravel()

    def _read_inputs(self, times: np.ndarray) -> None:
        along = self.nodes.data[MESH_DATA:], self._node_times(times)
        for data, t in (along, (self.end.data, times[:1])):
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
        rows, x = guess(np.append(edges[0], times)), np.full(len(self.size), edges[-1])
        points, self._costates = rows[: len(sizes), 1:], rows[len(sizes) :, 1:]
        x[:n], x[unknowns[:n]], row = rows[:n, 0], points[:n], n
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
        self.size[self._timing] = self.free_times.size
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
        self._move(self.x)
        self.weight = np.ones(1 + len(self.floor))
        cost = 0.0
        for points in (self.nodes, self.end):
            terms, size = points.terms, self.size[points.unknowns]
            reach = np.zeros(points.values.shape)
            np.add.at(reach, terms.jacobian[0], abs(points.slopes) * size[terms.jacobian[1]])
            sizes = np.maximum(reach, abs(points.values)).max(1)
            self.weight[points.rows] = 1 / np.where(sizes > 0, sizes, 1)[:, None]
            crossing = (np.append(0, self.clearance)[points.rows] < 0) & (reach > 0)
            self.weight[points.rows[crossing]] = 1 / reach[crossing]
            points.inputs[-terms.count :] = np.eye(terms.count, 1)
            points.differentiate()
            cost += reach[0].sum() + (abs(points.curvatures) * size[terms.hessian].prod(0)).sum()
        self.nominal_cost = cost
        """How much the cost may change as the unknowns do by their sizes."""
        self.weight[self.defects + 1] = 1 / scales.variables[: self.n, None]
        if self.terms.equalities:
            self.weight[self.nodes.rows[1 + self.n :][kept_equalities(self.instance)]] *= _IGNORED

    def weigh_cost(self, weight: float) -> Point:
        """Complete the scaling, and return the start with the multipliers that the guess has."""
        self.weight[0] = weight
        self._slope_scale = self.weight[self._entries[0]] * self.size[self._entries[1]]
        self._curvature_scale = self.size[self.hessian_pattern].prod(0)
        self._linear = np.repeat(np.tile(_DIFFERENCES.ravel(), self.n), self.intervals)
        of_rows, of_bounds = np.zeros(len(self.weight)), 0 * self.size
        earlier = self.guess.path if isinstance(self.guess, Moved) else self.guess
        duals = earlier.duals if isinstance(earlier, Polynomials) else None
        if duals and duals.shape == self.shape:
            edges = self.free_times.edges(self.free_times.times)
            borders = radau.cell_borders(edges)
            if isinstance(self.guess, Moved):
                borders = self.guess.earlier(borders)
            shares = _by_node(duals.within(borders))
            count = len(self.nodes.unknowns)
            of_bounds += np.bincount(
                self.nodes.unknowns.ravel(), shares[:count].ravel(), len(self.x)
            )
            of_rows[self.nodes.rows[1 + self.n :]] = shares[count:]
            of_bounds[: self.n], of_rows[self.end.rows[1:, 0]] = duals.at_start, duals.at_end
        of_rows[self.defects + 1] = self._costates
        return Point(self.x, (of_rows * weight / self.weight)[1:], of_bounds * self.size * weight)

    @property
    def shape(self) -> tuple[int, ...]:
        """Tells whether another program's multipliers fit this one."""
        return len(self.nodes.unknowns), len(self.nodes.rows), len(self.end.rows)

    def _move(self, x: np.ndarray) -> None:
        """Evaluate the terms and their first derivatives, unless they are already those at x."""
        if (key := x.tobytes()) == self._at:
            return
        self._at, moves = b"", x * self.size
        unscaled = moves + self.origin
        if self._moving:
            self._read_inputs(self.times(x))
        for points in (self.nodes, self.end):
            unscaled.take(points.unknowns, out=points.inputs[: len(points.unknowns)], mode="clip")
            points.evaluate()
        values = np.concatenate([self.nodes.values, self.end.values], axis=None)
        self.rows = np.bincount(self._rows, values)
        """The cost and then the constraints, unscaled."""
        self.rows[self.defects + 1] += (_DIFFERENCES @ moves[self.states]).reshape(self.n, -1)
        if not abs(self.rows).max() < np.inf:
            raise FloatingPointError("The problem is not finite at this point.")
        self._slopes = np.concatenate([self.nodes.slopes, self.end.slopes], axis=None)
        self._at = key

    def values(self, x: np.ndarray) -> np.ndarray:
        """The cost, and then the constraints."""
        self._move(x)
        return self.rows * self.weight

    def slopes(self, x: np.ndarray) -> np.ndarray:
        self._move(x)
        return np.concatenate([self._slopes * self._slope_scale, self._linear])

    def curvatures(self, x: np.ndarray, weights: np.ndarray) -> np.ndarray:
        self._move(x)
        weights = weights * self.weight
        for points in (self.nodes, self.end):
            weights.take(points.rows, out=points.inputs[-len(points.rows) :], mode="clip")
            points.differentiate()
        curvatures = np.concatenate([self.nodes.curvatures, self.end.curvatures], axis=None)
        return curvatures * self._curvature_scale

    def cost(self, x: np.ndarray) -> tuple[float, float]:
        """The cost, and its size, in which each part counts as positive."""
        self._move(x)
        parts = abs(self.nodes.values[0]).sum() + abs(self.end.values[0, 0])
        return float(self.rows[0]), float(parts)

    def final_costates(self, x: np.ndarray, multipliers: np.ndarray) -> np.ndarray:
        """The slopes of the terms at the end, weighted by the unscaled multipliers."""
        self._move(x)
        row, variable = self.end.terms.jacobian
        weights = np.append(1, multipliers)[self.end.rows[row, 0]]
        return np.bincount(variable, weights * self.end.slopes[:, 0], self.n)[: self.n]
