"""How a solve ends, and the errors that it raises."""

from enum import IntEnum


class Status(IntEnum):
    """How a row ended. Failures are negative."""

    FINISHED = 0
    EVENT = 1
    """A terminal event stopped it."""
    NOT_FINITE_AT_START = -1
    STEP_FAILED = -2
    """The new state was not finite, or an implicit step had no solution."""
    STEP_TOO_SMALL = -3
    TOO_MANY_STEPS = -4
    POLE = -5
    """A compiled field has a pole in time here."""
    ZENO = -6
    """Resets or switches pile up here: endlessly many happen in a finite time."""
    INCONSISTENT = -7
    """No state was found that satisfies the algebraic equations here."""


class SolverError(RuntimeError):
    """The integration could not go on. `t` and `row` say where, if they are known."""

    def __init__(
        self,
        message: str,
        t: float | None = None,
        row: int | tuple[int, ...] | None = None,
        status: Status | None = None,
    ) -> None:
        super().__init__(message)
        self.t, self.row, self.status = t, row, status


class TracingError(ValueError):
    """A Python function cannot be compiled faithfully. The message names the line and the cause."""
