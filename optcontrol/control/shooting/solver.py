"""Multiple shooting on Hamilton's equations (Stoer and Bulirsch, Numerical Analysis, 7.3.5)."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from optcontrol.control.evidence import check_ends, check_points, path_names
from optcontrol.control.guess import Moved
from optcontrol.control.instance import Instance
from optcontrol.control.path import (
    Budget,
    Candidate,
    Outcome,
    Path,
    Residuals,
    magnitudes,
    subdivided,
)
from optcontrol.control.problem import ControlProblem
from optcontrol.control.shooting.algebra import has_no_conjugate_point, newton_step
from optcontrol.control.shooting.extremals import Arcs, EndConditions, Extremals, advance

_FEWEST_ARCS = 16
_PHASE = 2.5  # radians or e-foldings on one arc; below π, so that no conjugate point hides in it
_LOOSE = 1e-4  # the tolerance of the sensitivities, and of Newton's first steps
_MOST_ITERATIONS = 25
_SHORTEST_STEP = 1 / 20


class ShootingFailed(Exception):
    """The message completes "Shooting failed because …"."""


def obstacle(instance: Instance) -> str | None:
    """Why this is no problem for shooting, if it is not."""
    if (instance.initial[0] < instance.initial[1]).any():
        return "an initial value is free"
    if instance.free_time and (
        instance.signals or len(instance.breakpoints(min(instance.end[1], instance.start + 1e6)))
    ):
        return "the final time is free and an input jumps or is sampled"
    return instance.derived(_obstacle)


def _obstacle(problem: ControlProblem) -> str | None:
    for u, kind in problem.pontryagin().kinds.items():
        if kind == "affine":
            return f"the Hamiltonian is affine in {u}, which is then bang-bang or singular"
        if kind == "numerical":
            return f"the minimising {u} has no closed form"
    mixed = (c.has(*problem.states) and c.has(*problem.controls) for c in problem.path_inequalities)
    if problem.path_equalities or any(mixed):
        return "a path constraint ties the state"
    return None


class _Linearization(NamedTuple):
    """At the unknowns (z and T at each node, ν), in units of `sizes`."""

    transitions: np.ndarray
    jumps: np.ndarray
    end: np.ndarray
    second: np.ndarray
    sizes: np.ndarray


@dataclass
class Shooting:
    """Newton's method on the states and costates at the nodes, ν, and the final time if free."""

    instance: Instance
    method: Any
    tolerance: float
    budget: Budget
    most_arcs: int

    def __post_init__(self) -> None:
        self.n, self.free = len(self.instance.problem.states), self.instance.free_time
        self.extremals = self.instance.derived(Extremals)
        self.conditions = self.instance.derived(EndConditions, self.free)

    def solve(self, guess: Path) -> Candidate:
        """Raises `ShootingFailed`, unless it finds a minimum or the budget runs out."""
        self.final, self.multipliers = guess.edges[-1], guess.multipliers
        earlier = guess.path if isinstance(guess, Moved) else None
        with np.errstate(all="ignore"):
            if isinstance(earlier, Arcs) and len(earlier.edges) == _FEWEST_ARCS + 1:
                self._place(guess, np.linspace(0, 1, _FEWEST_ARCS + 1))
                self.sizes = np.maximum(abs(self.nodes).max(0), earlier.sizes / 10)
            else:
                self._place(guess, np.linspace(0, 1, _FEWEST_ARCS + 1))
                while (pieces := self._pieces(0.7 * _PHASE)).max() > 1:
                    self._place(guess, subdivided(self.fractions, np.minimum(pieces, 8)))
            while True:
                candidate, last = self._newton()
                if last is None:
                    return candidate
                if self._pieces(_PHASE).max() == 1:
                    self._check_minimum(last)
                    return candidate
                self._place(candidate.path, subdivided(self.fractions, self._pieces(0.7 * _PHASE)))

    @property
    def edges(self) -> np.ndarray:
        return (1 - self.fractions) * self.instance.start + self.fractions * self.final

    def _place(self, guess: Path, fractions: np.ndarray) -> None:
        n, self.fractions = self.n, fractions
        rows = guess(self.edges)
        self.nodes = np.concatenate([rows[:n], rows[-n:]]).T.copy()
        self.nodes[0, :n] = self.instance.initial[0]
        sizes = np.array([magnitudes(self.nodes.T[:n]), magnitudes(self.nodes.T[n:])])
        self.sizes = np.maximum(sizes, 1e-6 * sizes.max(1, keepdims=True)).ravel()

    def _seeded(self, nodes: np.ndarray) -> np.ndarray:
        """(nodes, directions, (z, δz)): each node with a change in each of its components."""
        size = len(self.sizes)
        seeded = np.empty((len(nodes), size, 2 * size))
        seeded[..., :size], seeded[..., size:] = nodes[:, None], np.diag(self.sizes)
        return seeded

    def _rates(self, times: np.ndarray, seeded: np.ndarray) -> np.ndarray:
        return self.extremals.rates(self.instance.columns(times, seeded.T)).T

    def _pieces(self, phase: float) -> np.ndarray:
        """How many arcs each should become. ‖A¹⁶‖ bounds the spectral radius of the Jacobian A."""
        edges, size = self.edges, len(self.sizes)
        power = self._rates(edges, self._seeded(self.nodes))[..., size:] / self.sizes
        for _ in range(4):
            power = power @ power
        radius = np.einsum("kij,kij->k", power, power) ** (1 / 32)
        pieces = np.ceil(np.maximum(radius[:-1], radius[1:]) * (edges[1:] - edges[:-1]) / phase)
        if not pieces.sum() <= self.most_arcs:
            raise ShootingFailed(f"the problem is too sensitive for {self.most_arcs} arcs")
        return np.maximum(pieces, 1).astype(int)

    def _newton(self) -> tuple[Candidate, _Linearization | None]:
        """Halve a step until the residual falls, and integrate only as finely as the next needs."""
        tight, rtol, length = self.tolerance / 100, _LOOSE, 1.0
        accepted = None
        for _ in range(_MOST_ITERATIONS):
            if not self.budget.left:
                return self._candidate(Outcome.ITERATION_LIMIT), None
            now = self._linearize(max(rtol, tight))
            size = len(now.sizes)
            weights = 1 / np.maximum(abs(now.end[:, 1 : 1 + size]).max(1), 1e-300)
            residual = np.append(now.jumps, now.end[:, 0] * weights)
            norm = (residual @ residual) ** 0.5
            if accepted is None or norm < accepted[0] or norm < 100 * accepted[-1]:
                step = newton_step(now.transitions, now.jumps, now.end * weights[:, None], self.n)
                accepted = norm, self.nodes, self.final, self.multipliers, now.sizes, step, rtol
                length = min(1.0, 2 * length)
                self.budget.spent += 1
            else:
                length /= 2
            _, nodes, final, multipliers, sizes, step, used = accepted
            split = len(nodes) * size
            change = abs(step[:split]).max()
            if length < _SHORTEST_STEP or not change < np.inf:
                break
            moves = length * step[:split].reshape(-1, size) * sizes
            self.nodes, self.multipliers = (
                nodes + moves[:, : 2 * self.n],
                multipliers + length * step[split:],
            )
            self.final = final + moves[0, -1] if self.free else final
            if not self.instance.start < self.final:
                break
            rtol = min(_LOOSE, change**4) if change > 0.05 else tight
            if length == 1 and used <= tight and change * max(change, _LOOSE) < 3 * self.tolerance:
                candidate = self._candidate(Outcome.OPTIMAL)
                if candidate.outcome is Outcome.OPTIMAL:
                    return candidate, now
                if change < self.tolerance:
                    rtol = tight = tight / 10

            self._resize(now)
        raise ShootingFailed("Newton's iteration did not converge")

    def _resize(self, last: _Linearization) -> None:
        """A component is at least as large as a small part of the terms that make it up."""
        size = len(self.sizes)
        own = abs(self.nodes).max(0)
        made = (
            abs(last.transitions[:, :size, :size]).max(0)
            @ (own / last.sizes[:size])
            * last.sizes[:size]
        )
        sizes = np.maximum(own, 1e-3 * made)
        self.sizes = np.where(sizes > 0, sizes, self.sizes)

    def _linearize(self, rtol: float) -> _Linearization:
        instance, edges, sizes, size = self.instance, self.edges, self.sizes, len(self.sizes)
        starts = self._seeded(self.nodes[:-1])
        span = edges[:-1, None], edges[1:, None]
        atol = np.concatenate([rtol * sizes, _LOOSE * sizes])
        ends = advance(
            instance, self.extremals.tangent, span, starts, self.method, rtol=rtol, atol=atol
        )
        transitions = (ends[..., size:] / sizes).mT
        jumps = (ends[:, 0, :size] - self.nodes[1:]) / sizes
        if self.free:  # T is a constant state, which moves both ends of every arc
            duration = self.final - instance.start
            before, after = (
                self._rates(edges[k], x[:, :1])[:, 0, :size]
                * (self.fractions[k, None] * duration / sizes)
                for k, x in ((slice(-1), starts), (slice(1, None), ends))
            )
            widened = np.zeros((len(jumps), size + 1, size + 1))
            widened[:, :size, :size], widened[:, size, size] = transitions, 1
            widened[:, :size, size] = after - np.einsum("kij,kj->ki", transitions, before)
            transitions, sizes = widened, np.append(sizes, duration)
            jumps = np.column_stack([jumps, np.zeros(len(jumps))])
        end, second = self.conditions(
            instance.columns(self.final, np.append(self.nodes[-1], self.multipliers))
        )
        end[:, 1 : 1 + len(sizes)] *= sizes
        return _Linearization(transitions, jumps, end, second, sizes)

    def _candidate(self, outcome: Outcome) -> Candidate:
        """Run the arcs again with another method and a finer tolerance, and check every point."""
        instance, n, edges, nodes = self.instance, self.n, self.edges, self.nodes
        other = "dopri5" if self.method == "tsit5" else "tsit5"
        path = Arcs(
            instance, edges, nodes, self.multipliers, self.sizes, self.tolerance / 300, other
        )
        count, stops = len(edges) - 1, 12 if instance.problem.state_constrained else 2
        times = subdivided(edges, np.full(count, stops))[1:]
        reached = path.follow(np.arange(count).repeat(stops), times)
        ends = reached[:, stops - 1 :: stops]
        jumps = ends[:-1] - nodes[1:].T
        points, convexity = path.with_controls(times, reached[:-1])
        checked = check_points(instance, times, points)
        terminal, misses = check_ends(instance, nodes[0, :n], self.final, nodes[-1, :n])
        # The costates price what is left of the jumps, so the cost is right to second order.
        cost = terminal + ends[-1].sum() + np.vdot(nodes[1:, n:].T, jumps[:n])
        defects = abs(jumps).sum(1)
        violations = _peaks(checked.violations) if stops > 2 else checked.violations.max(1)
        gap = checked.gap @ np.diff(times, prepend=edges[0])
        residuals = Residuals(
            *map(float, (defects[:n].max(), misses.max(), max(violations.max(), 0), gap))
        )
        if outcome is Outcome.OPTIMAL:
            if not (defects <= self.tolerance * self.sizes).all():
                outcome = Outcome.NOT_CONVERGED
            elif not (convexity > 0).all():
                raise ShootingFailed("the Hamiltonian is not convex in the control")
            elif residuals.constraints > self.tolerance * self.sizes[:n].min():
                raise ShootingFailed(
                    f"the extremal breaks {path_names(instance.problem)[violations.argmax()]}"
                )
            elif not instance.end[0] <= self.final <= instance.end[1]:
                raise ShootingFailed("the extremal's final time is outside its bounds")
        return Candidate(path, float(cost), residuals, outcome, "shooting")

    def _check_minimum(self, last: _Linearization) -> None:
        """In units where each costate is a cost over its state, so that the arcs stay symplectic."""
        n, problem, sizes = self.n, self.instance.problem, last.sizes
        products = sizes[:n] * sizes[n : 2 * n]
        units = np.append(np.ones(n), products / products.max())
        transitions = last.transitions[:, : 2 * n, : 2 * n] * (units[:, None] / units)
        ends = np.append(sizes[:n], sizes[2 * n :])
        hessian, normals = last.second[: len(ends)] * ends, last.second[len(ends) :] * ends
        count = len(problem.final_equalities)
        held = self.multipliers * abs(normals).max(1) > 1e-6 * products.max()
        held[:count] = True
        if not has_no_conjugate_point(
            transitions, hessian * ends[:, None] / products.max(), normals[held]
        ):
            raise ShootingFailed("the extremal has a conjugate point, and may be no minimum")


def _peaks(rows: np.ndarray) -> np.ndarray:
    """The maximum of each row, allowing for a parabola through each local one."""
    left, middle, right = rows[:, :-2], rows[:, 1:-1], rows[:, 2:]
    rise = (right - left) ** 2 / (8 * (2 * middle - left - right))
    peaks = np.where((middle > left) & (middle >= right), middle + rise, -np.inf)
    return np.maximum(rows.max(1), peaks.max(1))
