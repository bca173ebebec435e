"""Finding a steady state: by Newton's method from the guess, along the motion, and from afar."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from optcontrol._core.errors import SolverError, Status
from optcontrol.equilibria.conservation import Laws
from optcontrol.equilibria.field import AutonomousField
from optcontrol.equilibria.newton import Balance, Root
from optcontrol.equilibria.spectrum import Spectrum

Motion = Callable[[np.ndarray, float, np.ndarray], tuple[np.ndarray, Status]]
"""From a state, a duration and an atol to the states at even times, as far as it gets."""

_ITERATIONS, _FEW_ITERATIONS = 150, 20
_DECADES = 32  # of time
_RESTARTS = 12
_NEAR, _ARRIVED = 1e-3, 1e-8


class Search:
    def __init__(
        self, field: AutonomousField, guess: np.ndarray, motion: Motion, name: Callable[[int], str]
    ) -> None:
        self._field, self._guess, self._motion, self._name = field, guess, motion, name
        self._sizes = sizes = np.where(guess != 0, abs(guess), abs(guess).max() or 1.0)
        self.balance = Balance(field, Laws.of(field, [guess], sizes), guess, sizes)
        self._outcome = ""

    def any_state(self) -> Root:
        """A root that the motion could not reach, or one of a continuum, is the last resort."""
        balance, others = self.balance, []
        if root := balance.newton(self._guess, _ITERATIONS):
            if (root.isolated and self._keeps_signs(root.y)) or self._within(
                root, self._guess, _ARRIVED
            ):
                return root
            others.append(root)
        for y, at_rest in self._along_the_motion():
            root = self.balance.newton(y, _ITERATIONS if at_rest else _FEW_ITERATIONS)
            if root and (
                self._within(root, y, _ARRIVED) or (root.isolated and self._keeps_signs(root.y))
            ):
                return root
            if at_rest and (root := self.balance.at_rest(y)):
                return root
        rng = np.random.default_rng(0)
        for k in range(_RESTARTS):
            signs = np.where(rng.random(len(self._guess)) < k % 3 / 2, -1, 1)
            factors = signs * 10 ** rng.normal(0, 1 + k // 6) * rng.uniform(0.5, 2, len(signs))
            start = factors * np.where(self._guess < 0, -self._sizes, self._sizes)
            if (root := self.balance.newton(start, _ITERATIONS // 3)) and root.isolated:
                if self._keeps_signs(root.y):
                    return root
                others.append(root)
        if others:
            return others[0]
        raise SolverError(
            "No steady state was found, by Newton's method or along the motion from the guess, "
            f"{self._outcome}. There may be none for these parameters."
        )

    def attractor(self) -> Root:
        """Where the motion from the guess ends."""
        for y, at_rest in self._along_the_motion():
            root = self.balance.newton(y, _ITERATIONS if at_rest else _FEW_ITERATIONS)
            if not (root and self._within(root, y, _NEAR if root.isolated else _ARRIVED)):
                root = self.balance.at_rest(y) if at_rest else None
            if root and not (spectrum := Spectrum.of(self.balance, root)).unstable:
                if spectrum.stable or at_rest:
                    return root
            elif root and at_rest:
                self._outcome = "which stays at an unstable one"
        raise SolverError(
            f"No stable steady state was found along the motion from the guess, {self._outcome}. "
            "Without stable=True, an unstable one may be found."
        )

    def _within(self, root: Root, y: np.ndarray, share: float) -> bool:
        return bool(
            (abs(root.y - y) <= share * (abs(y) + np.minimum(self._sizes, abs(y).max()))).all()
        )

    def _keeps_signs(self, y: np.ndarray) -> bool:
        """False if the field cannot take some state below 0, as with concentrations, yet it is."""
        guess, rng = self._guess, np.random.default_rng(0)
        negative = (y < -_ARRIVED * np.minimum(self._sizes, abs(y).max())) & (guess >= 0)
        if self._field.mass:  # only a state whose row of M is its own has a rate of its own
            mass = self.balance.laws.mass
            negative &= (mass.diagonal() > 0) & (abs(mass) @ np.ones(len(y)) == mass.diagonal())
        for state in np.flatnonzero(negative)[:8]:
            points = (
                np.where(guess < 0, -1, 1) * self._sizes * 10 ** rng.uniform(-2, 2, (8, len(y)))
            )
            points[:, state] = 0.0
            if not any(self._field.rate(point)[state] < 0 for point in points):
                return False
        return True

    def _along_the_motion(self) -> Iterator[tuple[np.ndarray, bool]]:
        """The state after ever longer times, and whether it has stopped moving."""
        y, sizes, elapsed = self._guess, self._sizes, 0.0
        speeds = (abs(self._field.jacobian(y)) @ sizes + abs(self._field.rate(y))) / sizes
        duration = 1 / (np.nan_to_num(speeds, posinf=0).max() or 1.0)
        for _ in range(_DECADES):
            duration *= 10
            path, status = self._motion(y, duration, 1e-14 * sizes)
            moved = abs(path - y).max(0) / (abs(path[-1]) + _NEAR * sizes)
            name, y, elapsed = self._name(int(moved.argmax())), path[-1], elapsed + duration
            self._review_laws(y)
            if status == Status.TOO_MANY_STEPS:
                self._outcome = f"in which {name} keeps moving, as on a cycle"
                yield from ((x, False) for x in (path.mean(0), *path[:: len(path) // 4 + 1]))
                return
            if status < 0 or abs(y).max() > 1e100:
                self._outcome = (
                    f"which blows up or leaves the field's domain before t = {elapsed:.3g}"
                )
                return
            still = moved.max() <= _ARRIVED
            self._outcome = (
                "which stops where the rates do not vanish, as on a switch"
                if still
                else f"in which {name} is still changing at t = {elapsed:.3g}"
            )
            yield y, still

    def _review_laws(self, y: np.ndarray) -> None:
        """A field with branches may conserve a total about the guess, and not where it has gone."""
        weights = self.balance.laws.weights
        if (
            abs(weights @ (y - self._guess)) > 1e-5 * (abs(weights) @ (abs(y) + self._sizes))
        ).any():
            laws = Laws.of(self._field, [self._guess, y], self._sizes)
            self.balance = replace(self.balance, laws=laws)
