"""Where a path with frozen modes meets a switching surface, and whether it should go on beyond it.

A mode changes where its side constraint is active, as in an active-set method.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from optcontrol._core.meshes import times_within
from optcontrol.control.argmin import spread
from optcontrol.control.trajectory.nlp.kkt import Point
from optcontrol.control.trajectory.posing.residuals import hamiltonians
from optcontrol.control.trajectory.posing.switches import Modes
from optcontrol.control.trajectory.transcription.phase import (
    Transcription,
    by_node,
    in_order_of_time,
)
from optcontrol.control.trajectory.transcription.polynomials import (
    DEGREE,
    NODES,
    WEIGHTS,
    Polynomials,
)
from optcontrol.control.trajectory.transcription.scales import Scales

_JUMP = 1e-4  # of a term's size
_ON = 1e-6  # the distance from a surface, in the sizes of the variables
_ACTIVE = 1e-3  # multiplier over margin. It is about 1 where nothing presses on the surface
_DESCENT = 1e-6  # of the scaled Lagrangian
_SAVING = 1e-3  # of the mean rate of the cost. What it would gain in all is about its square
_STAY = 0.01  # of the span
_TRIALS, _MOST_POINTS = 100, 16


class Contacts:
    """Arrays have a row for each switch, and a column for the start and then for each node."""

    def __init__(
        self,
        program: Transcription,
        iterate: Point,
        path: Polynomials,
        scales: Scales,
        feasible: bool,
    ) -> None:
        """Unless the solution is `feasible`, only its violation counts, and not its cost."""
        assert path.modes
        self._program, self._iterate, self._scales = program, iterate, scales
        self._feasible = feasible
        self._switches, edges = program.terms.switches, path.edges
        nodes = times_within(edges, NODES).ravel() - 16 * np.spacing(abs(edges).max())
        self._times = times = np.append(edges[0], nodes)
        self._points, self._modes, self._cells = path(times), path.modes(times), path.modes
        count, sizes = len(scales.variables), np.append(scales.variables, np.ptp(edges))
        steps = 1e-7 * np.eye(count + 1, count + 2, 1) * sizes[:, None]
        steps[-1] *= -1  # back in time, which stays within the interval
        columns = program.instance.columns(
            np.maximum(times + steps[-1, :, None], edges[0]),
            self._points[:count, None] + steps[:-1, :, None],
        )
        sides = self._switches.sides_at(columns, self._modes)
        slopes = (sides[:, 1:] - sides[:, :1]) / 1e-7
        norms = np.maximum(np.linalg.norm(slopes[:, :-1], axis=1), 1e-300)
        self._normals = slopes[:, :-1] / norms[:, None]
        self._speeds = -slopes[:, -1] / norms / sizes[-1]
        with np.errstate(over="ignore"):
            self._distances = abs(sides[:, 0]) / norms
        rows = self._in_order(program.side_rows - 1)
        multipliers, margins = iterate.multipliers[rows], -program.values(iterate.x)[1:][rows]
        self._held, pressed = multipliers > margins, multipliers > _ACTIVE * margins
        pressed[:, 0] = False
        self._on = pressed | (self._distances < _ON)
        crossing = np.where(program.clearance[rows] < 0, times, np.nan)
        before, after = np.fmax.accumulate(crossing, 1), np.fmin.accumulate(crossing[:, ::-1], 1)
        apart = np.fmin(times - before, after[:, ::-1] - times)
        self.resting = self._on & ~(apart < _STAY / 10 * sizes[-1])
        """Where the path is on the surface, and not on its way across."""
        self.resting[:, 0] = False
        self._starts = self._on & self._switches.of_state[:, None] & (times == times[0])

    @property
    def on_state_surfaces(self) -> np.ndarray:
        """(surfaces that no control enters, intervals): whether the path rests on them."""
        resting = self.resting[self._switches.of_state, 1:]
        return resting.reshape(len(resting), self._program.intervals, DEGREE).any(2)

    def _in_order(self, rows: np.ndarray) -> np.ndarray:
        """The first node stands for the start too."""
        ordered = in_order_of_time(rows)
        return np.hstack([ordered[:, :1], ordered])

    def _beside(self, k: int, way: int) -> np.ndarray:
        """The points just beyond surface k, or with a `way` of −1 just short of it."""
        points, sizes = self._points.copy(), self._scales.variables[:, None]
        reach = 2 * np.where(self._on[k], self._distances[k], 0) + _ON / 10
        points[: len(sizes)] += way * reach * self._normals[k] * sizes
        return points

    def _beyond(self, k: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The modes beyond surface k where the path is on it, and the rows of `_change_beyond`."""
        program = self._program
        beyond, short = (
            self._switches.modes_at(
                program.instance.columns(self._times, self._beside(k, way)[: -program.n])
            )
            for way in (1, -1)
        )
        other = np.where(
            (self.resting[k] | self._starts[k]) & (beyond != short), beyond, self._modes
        )
        jumps, change = self._in_order(self._change_beyond(by_node(other[:, 1:])))
        return other, jumps, change

    def _change_beyond(self, modes: np.ndarray) -> np.ndarray:
        """Two rows for other modes at the nodes: whether a term jumps, and the Lagrangian's change.

        That is its jump, or else its slope out through the surface.
        """
        program, (x, multipliers, _) = self._program, self._iterate
        n, own, rows = program.n, program.modes, program.nodes.rows
        assert own is not None
        sides = np.isin(rows[:, 0], program.side_rows)
        weights = (np.append(self._feasible, multipliers) * program.weight)[rows]
        (values, slopes), (own_values, own_slopes) = (program.terms_on(m, x) for m in (modes, own))
        values, own_values = values[~sides], own_values[~sides]
        steps = values - own_values
        quadrature = np.outer(WEIGHTS, np.diff(program.free_times.edges(program.times(x)))).ravel()
        shares = np.where(np.arange(len(steps))[:, None] <= n, quadrature, 1)
        sizes = np.maximum(abs(own_values), abs(values)) / shares
        jumps = (abs(steps) / shares > _JUMP * sizes.max(1, keepdims=True)).any(0)
        # A state has terms in the defects too, which balance these at a solution.
        balance = (weights[:, None] * own_slopes).sum(0)[:n]
        weights[sides] *= modes == own
        gradient = (weights[:, None] * slopes).sum(0)
        gradient[:n] -= balance
        normal = (own_slopes[sides] * (modes != own)[:, None]).sum(0)
        slope = (gradient * normal).sum(0) / np.maximum(np.linalg.norm(normal, axis=0), 1e-300)
        step = (weights[~sides] * steps).sum(0)
        barred = (np.minimum(values, steps)[1 + n :] > _JUMP).any(0)
        change = np.where(jumps & (abs(step) > _JUMP * abs(slope)), step, slope)
        return np.array([jumps, np.where(barred, np.inf, change)])

    def alternatives(self) -> Iterator[tuple[Modes, bool]]:
        """Modes that may cost less, each with whether that is certain.

        Beyond a jump with the state, only a solve can tell.
        """
        switches = self._switches
        for k in np.flatnonzero((self.resting | self._starts).any(1)).tolist():
            other, jumps, change = self._beyond(k)
            changed = (other != self._modes).any(0) & self.resting[k]
            doubtful = changed & (jumps > 0) & switches.of_state[k]
            falls = np.where(changed & ~doubtful, -change, 0)
            # Where every control is held, the multipliers are not unique, and overstate the gain.
            for least in (_DESCENT, falls.max() / 3) * bool(falls.max() > _DESCENT):
                modes = np.where(falls > least, other, self._modes)
                yield self._cells._replace(values=modes[:, 1:]), True
            stretches = np.diff(doubtful, prepend=False).cumsum() * doubtful
            for stretch in np.unique(stretches[doubtful]):
                modes = np.where(stretches == stretch, other, self._modes)
                yield self._cells._replace(values=modes[:, 1:]), False
            if self._starts[k, 0]:  # it may set out on either side
                first_phase = np.logical_and.accumulate(self._modes[k] == self._modes[k, 0])
                modes = np.where(
                    first_phase & (other != self._modes)[:, :1], other[:, :1], self._modes
                )
                yield self._cells._replace(values=modes[:, 1:]), False

    def time_on_jump(self) -> float | None:
        """The start of a long stay on a jump with the state, which no simulation would repeat."""
        for k in np.flatnonzero(self._switches.of_state & self.resting.any(1)).tolist():
            on = self.resting[k] & self._held[k] & (self._beyond(k)[1] > 0)
            stays = on[1:] & on[:-1]
            if np.diff(self._times) @ stays > _STAY * np.ptp(self._times):
                return float(self._times[stays.argmax()])
        return None

    def sliding_time(self) -> float | None:
        """A time at which it would pay to stay on a jump, by going back and forth across it.

        That is Filippov's motion. Its ℋ is the mean of those on either side, with the weights at
        which the speeds towards the surface cancel.
        """
        if (time := self.time_on_jump()) is not None:
            return time
        instance, n, sizes = self._program.instance, self._program.n, self._scales.variables
        lower, upper, reach = instance.lower[n:], instance.upper[n:], 2 * sizes[n:]
        around = np.vstack([0 * reach, spread(-reach, reach, _TRIALS)]).T[..., None]
        anywhere = spread(lower, upper, _TRIALS).T[..., None]
        for k in np.flatnonzero(
            self._switches.jumps & self._switches.of_state & self._on.any(1)
        ).tolist():
            on = np.flatnonzero(self._on[k])
            on = on[:: 1 + len(on) // _MOST_POINTS]
            times, own = self._times[on], self._points[n:-n, None, on]
            trials = np.hstack([own + around, own + around / 10, anywhere + 0 * own])
            trials = np.clip(trials.T, lower, upper).T
            levels, speeds = [], []
            for way in (-1, 1):
                points = self._beside(k, way)[:, on]
                levels.append(hamiltonians(instance, times, points, trials))
                points[-n:] += self._normals[k, :n][:, on] / sizes[:n, None] * self._scales.cost
                with np.errstate(invalid="ignore"):
                    change = hamiltonians(instance, times, points, trials) - levels[-1]
                towards = -way * (change / self._scales.cost + self._speeds[k, on])
                speeds.append(np.where(towards > 0, towards, np.nan))
            share = speeds[0][:, None] / (speeds[0][:, None] + speeds[1])
            mixed = np.fmin.reduce((1 - share) * levels[0][:, None] + share * levels[1], (0, 1))
            pays = mixed < levels[0][0] - _SAVING * self._scales.cost / np.ptp(self._times)
            if pays.any():
                return float(times[pays.argmax()])
        return None
