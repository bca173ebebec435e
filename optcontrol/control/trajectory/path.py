"""A solver's result: a path, the residuals of its conditions, and how the search ended."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Protocol, TypeVar

import numpy as np

Item = TypeVar("Item")


class Path(Protocol):
    """States, controls and costates as functions of time."""

    @property
    def edges(self) -> np.ndarray:
        """The mesh, from the start to the final time."""

    @property
    def multipliers(self) -> np.ndarray:
        """Those of the final constraints."""

    def __call__(self, times: np.ndarray) -> np.ndarray:
        """Rows (y, u, p), with a column for each time within the mesh."""


class Outcome(StrEnum):
    """How a search by `optimize` ended. Each member equals its name in lower case.

    Some problems end as "not_converged" from any start:

    - The best control is an impulse, or chatters between two minima of ℋ.
    - It pays to slide along a jump with the state, as when dry friction sticks. Round the jump
      off, as with `tanh`.
    - A barrier or a constraint's spike in the state is both tall and narrow. Widen it.
    - ℋ has no minimum, as with u³. Bound the control.
    - An unstable state that nothing limits grows by more than 1/`rtol`. Use its logarithm.
    - A free final time rests on a jump in time of a rate or the running cost. Bound it there.

    >>> oc.Outcome.NOT_CONVERGED == "not_converged"
    True
    """

    OPTIMAL = "optimal"
    """A local minimum, checked to second order."""
    ITERATION_LIMIT = "iteration_limit"
    """`max_iterations` ran out."""
    INFEASIBLE = "infeasible"
    """No start led to an admissible path. The message names the constraint violated most."""
    UNBOUNDED = "unbounded"
    """The cost falls without end."""
    NOT_A_MINIMUM = "not_a_minimum"
    """A saddle point that the search could not leave."""
    NOT_CONVERGED = "not_converged"
    """The solver or the mesh did not settle, or the time ran out."""


@dataclass(frozen=True)
class Residuals:
    """How far a path is from admissible and optimal, in the problem's own units."""

    defect: float
    """The state's miss when an adaptive integrator runs the control, summed over the mesh."""
    boundary: float
    """The largest miss of an initial value or a final constraint."""
    constraints: float
    """The largest violation of a bound or a path constraint, also between the mesh's points."""
    gap: float
    """∫ ℋ(u) − min ℋ dt: to first order, what a better control could still save."""

    @classmethod
    def of_phases(cls, parts: Iterable[Residuals]) -> Residuals:
        defects, boundaries, constraints, gaps = zip(
            *(vars(x).values() for x in parts), strict=True
        )
        return cls(sum(defects), max(boundaries), max(constraints), sum(gaps))


@dataclass(frozen=True, eq=False)
class Candidate:
    """What a search found, with a path and a cost for each phase."""

    paths: Sequence[Path]
    costs: Sequence[float]
    residuals: Residuals
    outcome: Outcome
    transcription: str
    cause: str = ""
    """Why it is not optimal, and what to try."""

    @property
    def cost(self) -> float:
        return sum(self.costs)


@dataclass
class Budget:
    """The iterations and the time that all parts of a search share."""

    limit: int
    deadline: float = math.inf
    """On the clock of `time.monotonic`."""
    report: Callable[[float, float], None] | None = None
    """Takes the cost and the largest scaled violation at each iteration."""
    spent: int = 0

    @property
    def expired(self) -> bool:
        return time.monotonic() > self.deadline

    @property
    def left(self) -> int:
        return 0 if self.expired else self.limit - self.spent

    def spend(self, cost: float, violation: float) -> None:
        self.spent += 1
        if self.report:
            self.report(cost, violation)


def replaced(items: Sequence[Item], k: int, item: Item) -> list[Item]:
    """What each phase has, with something else for phase k."""
    return [*items[:k], item, *items[k + 1 :]]


def magnitudes(rows: np.ndarray) -> np.ndarray:
    """The size of each row. One that is all zero takes that of the largest, or else 1."""
    sizes = abs(rows).max(-1)
    return np.where(sizes > 0, sizes, min(sizes.max(), 1.0) or 1.0)


def evenly(path: Path, intervals: int) -> np.ndarray:
    """The edges of so many equal intervals over a path's span."""
    return np.linspace(path.edges[0], path.edges[-1], intervals + 1)
