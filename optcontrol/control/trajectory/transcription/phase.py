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
from optcontrol.control.trajectory.transcription.layout import Places, recent_layouts
from optcontrol.control.trajectory.transcription.polynomials import (
    DEGREE,
    NODES,
    SLOPES,
    WEIGHTS,
    Polynomials,
)
from optcontrol.control.trajectory.transcription.scales import Scales
from optcontrol.control.trajectory.transcription.slacks import slacks_of
from optcontrol.control.trajectory.transcription.terms import MESH_DATA, Terms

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


def by_node(rows: np.ndarray) -> np.ndarray:
    """Undo `in_order_of_time`."""
    return rows.reshape(len(rows), -1, DEGREE).mT.reshape(rows.shape)


def in_order_of_time(rows: np.ndarray) -> np.ndarray:
    """The program has the first nodes of all the intervals, then the second ones, and so on."""
    return rows.reshape(len(rows), DEGREE, -1).mT.reshape(rows.shape)


class _Points:
    """One set of terms, with room for their inputs and their results at each of their points."""

    def __init__(self, places: Places) -> None:
        self.terms, self.unknowns, self.rows = terms, unknowns, _ = places
        count = unknowns.shape[1]
        self.inputs = np.zeros((terms.first.inputs, count))
        self.data = self.inputs[terms.variables : -terms.count]
        first, self.curvatures = (np.empty((f.outputs, count)) for f in (terms.first, terms.second))
        self.values, self.slopes = first[: terms.count], first[terms.count :]
        self.evaluate = terms.first.bind(self.inputs, first)
        self.differentiate = terms.second.bind(self.inputs, self.curvatures)


class Transcription:
    """A cost, constraints that are zero or at most zero, and bounds on x, all scaled to be near 1.

    The `switching` times are unknowns: see `FreeTimes`. With `modes`, which change at those times,
    every switch is frozen and the program is smooth.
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
        owners = tuple(self.free_times.owners.ravel().tolist())
        self.layout = layout = instance.derived(recent_layouts)(
            self.terms, free, len(switching), owners, tuple(instance.turns)
        )
        self.nodes, self.end = _Points(layout.nodes), _Points(layout.end)
        self.size, self.inequalities = np.ones(layout.size), layout.inequalities.copy()
        self._unknown_times = slice(not free, None)
        self._set_free_times(edges)
        self.clearance = np.zeros(len(self.inequalities))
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
        self.inequalities[last[causes]], self.clearance[last[causes]] = False, -1e-3

    def terms_on(self, modes: np.ndarray, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """On other modes: the values (terms, nodes), and their slopes by all but the times."""
        nodes, (row, variable) = self.nodes, self.nodes.terms.jacobian
        nodes.data[-len(modes) :], self._at = modes, b""
        with np.errstate(all="ignore"), suppress(FloatingPointError):
            self._move(x)
        slopes = np.zeros((len(nodes.values), *nodes.unknowns.shape))
        slopes[row, variable] = nodes.slopes * self.size[nodes.unknowns[variable]]
        nodes.data[-len(modes) :], self._at = self.modes, b""
        return nodes.values.copy(), slopes[:, : len(nodes.unknowns) - self.terms.timed]

    def times(self, x: np.ndarray) -> np.ndarray:
        """The final time, and then the switching times."""
        times = self.free_times.times.copy()
        times[self._unknown_times] = x[self.layout.times] * self.size[self.layout.times]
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
        for slacks, places in self.layout.slacks:
            if places.size:
                count = places.shape[1]
                columns = self.instance.columns(times[-count:], points[:, -count:])
                x[places], self.size[places] = slacks.start(columns, sizes)
        x[self.layout.times] = self.free_times.times[self._unknown_times]
        self.size[self.layout.times] = self.free_times.size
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
        bounds[0, self.layout.positive] = 0
        bounds[:, self.layout.times] = self.free_times.bounds[:, self._unknown_times]
        return bounds

    def _scale_rows(self, scales: Scales) -> None:
        """A defect is measured by its state, and any other row by its slopes at the start."""
        self._move(self.x)
        self.weight = np.ones(1 + len(self.inequalities))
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
        self.weight[self.layout.defects + 1] = 1 / scales.variables[: self.n, None]
        if self.terms.equalities:
            self.weight[self.nodes.rows[1 + self.n :][kept_equalities(self.instance)]] *= _IGNORED

    def weigh_cost(self, weight: float) -> Point:
        """Complete the scaling, and return the start with the multipliers that the guess has."""
        self.weight[0] = weight
        self._slope_scale = (
            self.weight[self.layout.nonlinear[0]] * self.size[self.layout.nonlinear[1]]
        )
        self._curvature_scale = self.size[self.layout.hessian].prod(0)
        self._linear = np.repeat(np.tile(_DIFFERENCES.ravel(), self.n), self.intervals)
        of_rows, of_bounds = np.zeros(len(self.weight)), 0 * self.size
        earlier = self.guess.path if isinstance(self.guess, Moved) else self.guess
        duals = earlier.duals if isinstance(earlier, Polynomials) else None
        if duals and duals.shape == self.shape:
            edges = self.free_times.edges(self.free_times.times)
            borders = radau.cell_borders(edges)
            if isinstance(self.guess, Moved):
                borders = self.guess.earlier(borders)
            shares = by_node(duals.within(borders))
            count = len(self.nodes.unknowns)
            of_bounds += np.bincount(
                self.nodes.unknowns.ravel(), shares[:count].ravel(), len(self.x)
            )
            of_rows[self.nodes.rows[1 + self.n :]] = shares[count:]
            of_bounds[: self.n], of_rows[self.end.rows[1:, 0]] = duals.at_start, duals.at_end
        of_rows[self.layout.defects + 1] = self._costates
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
        self.rows = np.bincount(self.layout.rows, values)
        """The cost and then the constraints, unscaled."""
        self.rows[self.layout.defects + 1] += (_DIFFERENCES @ moves[self.layout.states]).reshape(
            self.n, -1
        )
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
