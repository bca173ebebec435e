"""The values that the loop is given and carries, and the codes it ends with."""

from __future__ import annotations

import math
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

from optcontrol._core.errors import Status
from optcontrol._core.types import Floats
from optcontrol.backends.operations import Scalar, Sink, Table, Vector

# Inside the loop every number is a float. A row can also be under way, be waiting for `auto`'s
# other stepper, or have stuck to a surface under a plan that does not slide.
FINISHED, EVENT, *_FAILURES = map(float, Status)
NOT_FINITE_AT_START, STEP_FAILED, STEP_TOO_SMALL, TOO_MANY_STEPS, POLE, ZENO, INCONSISTENT = (
    _FAILURES
)
RUNNING, HAND_OVER, SLIDES = 2.0, 3.0, 4.0


class EventKind(NamedTuple):
    """What a kernel knows about an event, beside its condition. See `Event`."""

    direction: int
    terminal: int
    at_start: bool
    resets: bool
    timed: bool


class Plan(NamedTuple):
    """What is fixed when a kernel is compiled."""

    adaptive: bool
    keep_steps: bool = False
    has_times: bool = False
    dense: bool = False
    has_segments: bool = False
    events: tuple[EventKind, ...] = ()
    may_double: bool = False
    """A stepper without an error estimate gets one by step doubling."""
    scale_atol: bool = False
    """atol is the default, and some component starts small enough to scale it down."""
    watch_stiffness: bool = False
    """Rows that this stepper does not suit are handed over to the other one."""
    check: bool = True
    """A state that is not finite is a failure. Checking makes a GPU synchronise."""
    locates: bool = True
    """The loop locates the field's switches, and guards against its narrow features."""
    slides: bool = False
    """The field is Filippov's. That costs more, so a solve takes it only once a row has stuck."""
    has_min_step: bool = False
    has_rtols: bool = False
    adjoint: bool = False
    """It is an adjoint's way back. Its resets are not logged, and each may start a transient."""
    taped: bool = False
    """The steps and the jumps are written to a `Tape`, for an adjoint."""
    backpropagates: bool = False
    """Autograd records the steps, so a kept one costs far more than a rejected one."""
    large: bool = False
    """The linear algebra outweighs the rest of a stiff step, so `auto` tries `bdf` first."""
    keep_start: bool = False
    """Of the steps, only the start is kept, since a DAE's may differ from y0."""
    linear_solver: str = "auto"
    """The name of one that compiled code has built in, or "python" for one that it calls."""

    @property
    def sizes(self) -> int:
        """How many vectors `Progress.sizes` has."""
        return 3 if self.scale_atol else 0


Varying = TypeVar("Varying")
Shared = TypeVar("Shared")


class Settings(NamedTuple, Generic[Varying, Shared]):
    """The span, the step and the tolerances: given at run time, and constant during a solve."""

    t0: Varying
    t1: Varying
    dt: Shared
    """The fixed step, or the longest adaptive one."""
    min_step: Shared
    max_steps: Shared
    rtol: Shared
    """The least of any component."""
    atol: Varying
    rtols: Varying | None = None
    """That of each component, if they differ."""


HostSettings: TypeAlias = Settings[Floats, float]
LoopSettings: TypeAlias = Settings[Scalar, Scalar]


class Progress(NamedTuple):
    """Where each row stands."""

    t: Scalar
    status: Scalar = RUNNING
    steps: Scalar = 0.0
    rejected: Scalar = 0.0
    evaluations: Scalar = 0.0
    jacobians: Scalar = 0.0
    factorizations: Scalar = 0.0
    segment: Scalar = 0.0
    """The index of the stretch between breakpoints that it is in."""
    output: Scalar = 0.0
    """The index of the next output time."""
    dt: Scalar = 0.0
    """Adaptive: the length of the next step. Fixed: how many whole steps lie behind."""
    ideal: Scalar = 0.0
    """The length that the last accepted step should have had, or 0 if this segment has none."""
    stiffness: Scalar = 0.0
    """A running count of the recent steps that `auto`'s other stepper would have suited better."""
    backoff: Scalar = 0.0
    """How many more such steps an implicit stepper waits for, after returns that did not pay."""
    bdf_step: Scalar = 0.0
    """The step of `bdf` that `radau5` must outrun to keep the row, or 0 if it is not on trial."""
    unit: Scalar = 0.0
    """What atol is scaled by: the size of a small state, or else 1. It is 0 before the start."""
    rescale: Scalar = 0.0
    """The number of attempts after which atol is next scaled, or ∞ once nothing is small."""
    chatter: Scalar = 0.0
    """A running count of the checks that have found it chattering across a jump."""
    strain: Scalar = 0.0
    """The work spent here on steps too short to move the time."""
    limit: Scalar = math.inf
    """The guard's, on the length of the next step."""
    clear: Scalar = 0.0
    """The time ahead in which the guard has found nothing steep."""
    pileup: Scalar = 0.0
    """A weighted count of the switches and resets in a row that had no time between them."""
    occurrences: Scalar = 0.0
    """How often each event with a count has happened, as the digits of a mixed-radix number."""
    y: Any = None
    sizes: tuple[Vector, ...] = ()
    """If the plan scales atol: each component's atol, its least, and the largest it has been."""


SCALARS = Progress._fields.index("y")
"""How many of the fields of `Progress`, which come first, are scalars."""


class Carry(NamedTuple):
    progress: Progress
    memory: Any
    modes: tuple[Vector, ...] = ()
    """Those of the field's switches."""


class Ports(NamedTuple):
    """The tables that the loop reads and the sinks that it writes, as far as the plan has them."""

    segments: Table
    """Rows (from, to, signal terms…, times of events…), in ascending time."""
    times: Table
    """The output times in the order of integration, then NaN."""
    grid: Sink
    """(index of the output time; y)"""
    steps: Sink
    """(t; y)"""
    events: Sink
    """(index of the event, t; y)"""
    pieces: Sink
    """(t, dt; y, coefficients of the interpolant…)"""
