"""Measuring what one step of a method does, for many lengths at once."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import numpy as np

from optcontrol._solve import solve
from optcontrol.analysis.memory import is_multistep
from optcontrol.backends.operations import Scalar, Vector
from optcontrol.steppers.base import Step, Stepper
from optcontrol.steppers.field import Field
from optcontrol.steppers.registry import get_stepper
from optcontrol.steppers.traits import Traits
from optcontrol.systems.ode import ODE

START = 0.5
"""The time from which steps are taken."""

LENGTHS = 2.0 ** -np.arange(0, 20, 0.25)
"""From long to short."""

_MARGIN = 8  # in steps: the field is held inside the span, and stages may lie outside their step
_REFERENCE_STEPS = (1 / 16,) * 16


def initial_state(system: ODE) -> np.ndarray:
    """1, 1/2, 1/3, …"""
    return 1 / np.arange(1, len(system.states) + 1)


def needs_start_up(stepper: Stepper) -> bool:
    """Whether it is a multistep method. One that cannot be traced is held to one-step standards."""
    try:
        return is_multistep(stepper)
    except (ValueError, TypeError, AttributeError):
        return False


def global_errors(stepper: Stepper, system: ODE, counts: np.ndarray) -> np.ndarray:
    """After each number of equal steps over a unit of time: the larger, forward or backward."""
    span = START, START + np.array([1.0, -1.0])
    y0 = np.tile(initial_state(system), (2, 1))
    run = partial(solve, system, span, y0, backend="numpy", t_eval=np.empty(0))
    exact = run(method="dop853", dt=1 / 32).y_final
    runs = (run(method=stepper, dt=1 / count, on_failure="status") for count in counts)
    return np.array([abs(x.y_final - exact).max() if np.all(x.success) else np.inf for x in runs])


def interpolate(y: Vector, result: Step, theta: float) -> Vector:
    assert result.interpolant is not None
    return y + sum(c * theta**k for k, c in enumerate(result.interpolant(), 1))


@dataclass  # not frozen, so that its kernel is not kept: the inner stepper may change
class Probe(Stepper):
    """Takes steps over the given fractions of a length, and returns one part of the last of them.

    The parts are "state", "error", "interpolant" (at `theta`), and "all" of those added up.
    """

    inner: Stepper
    part: str = "state"
    fractions: tuple[float, ...] = (1.0,)
    theta: float = 0.5

    @property
    def traits(self) -> Traits:
        return self.inner.traits

    def step(self, f: Field, t: Scalar, y: Vector, dt: Scalar) -> Vector:
        length = dt / (2 * _MARGIN)
        t = t + dt / 2
        result = Step(y, memory=self.inner.start(f, t, y))
        success = result.success
        for fraction in self.fractions:
            y = result.y
            result = self.inner.resume(f, t, y, fraction * length, result.memory)
            t, success = t + fraction * length, success & result.success
        parts = [result.y] if self.part in ("state", "all") else []
        if self.part in ("error", "all") and result.error is not None:
            parts.append(result.local_error())
        if self.part in ("interpolant", "all") and result.interpolant is not None:
            parts.append(interpolate(y, result, self.theta))
        if not parts:
            raise MissingPart
        return sum(parts) + f.ops.where(success, 0.0, np.nan)

    def __call__(
        self, system: ODE, lengths: np.ndarray, y0: np.ndarray | None = None, backend: str = "numpy"
    ) -> np.ndarray:
        """Run from states y0 (..., n) that broadcast against the lengths. A failure gives NaN."""
        y0 = initial_state(system) if y0 is None else y0
        batch = np.broadcast_shapes(lengths.shape, y0.shape[:-1])
        reach = np.broadcast_to(_MARGIN * lengths, batch)
        y0 = np.broadcast_to(y0, (*batch, y0.shape[-1])).copy()
        span, dt = (START - reach, START + reach), 4 * float(abs(reach).max())
        run = solve(system, span, y0, method=self, dt=dt, backend=backend, on_failure="status")
        return run.y[-1]


class MissingPart(Exception):
    """The stepper gives no error estimate, or no interpolant."""


BOTH_WAYS = LENGTHS[:, None] * [1, -1]
"""Forward and backward, the leading term of an error cannot be cancelled by the next in both."""


def exact_states(system: ODE, fraction: float = 1.0) -> np.ndarray:
    """The solution after this fraction of each of `BOTH_WAYS`."""
    key, cache = (exact_states, fraction), system.equations.cache
    if key not in cache:
        reference = Probe(get_stepper("dop853"), fractions=_REFERENCE_STEPS)
        cache[key] = reference(system, fraction * BOTH_WAYS)
    return cache[key]
