"""The options of `solve`, checked."""

from __future__ import annotations

import math
import sys
from numbers import Integral
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from optcontrol._core.arrays import as_float
from optcontrol._core.naming import unknown
from optcontrol.linalg.solvers import LinearSolver, check_choice
from optcontrol.steppers.base import Stepper
from optcontrol.steppers.controllers import Controller

if TYPE_CHECKING:
    from collections.abc import Callable, Mapping, Sequence
    from concurrent.futures import Executor

    import sympy as sp
    from scipy.sparse import sparray

    from optcontrol._core.types import ArrayLike, Key, StateLike
    from optcontrol.integrate.events.event import Event

InitialState: TypeAlias = "StateLike | Mapping[Key, object]"
"""A dict that mixes numbers and arrays is one of objects to a type checker."""
Parameters: TypeAlias = "Mapping[Key, object]"
"""An `ODE` takes numbers, arrays, signals and feedback, and a callable whatever it likes."""
Tolerance: TypeAlias = "ArrayLike | tuple[ArrayLike, ...]"
"""One number, one for each component, or either for each part of a tuple state."""
EventLike: TypeAlias = "Event | sp.Basic | Callable[..., ArrayLike]"
GivenJacobian: TypeAlias = "Callable[..., ArrayLike | sparray] | str"

_CHOICES = {
    "backend": ("auto", "llvm", "numpy", "torch"),
    "on_failure": ("raise", "status"),
    "gradient": ("auto", "adjoint", "forward", "checkpoint"),
}
_ELSEWHERE = {"args": "params", "jac": "jacobian", "dense_output": "dense", "step_size": "dt"}


class Options(NamedTuple):
    """See `solve`. A named tuple, because a small compiled solve takes only microseconds."""

    method: str | Stepper = "auto"
    dt: float | None = None
    rtol: Any = None
    atol: Tolerance | None = None
    max_step: float | None = None
    max_steps: float | None = None
    t_eval: Any = None
    dense: bool = False
    events: EventLike | Sequence[EventLike] | None = None
    breakpoints: ArrayLike | None = None
    params: Parameters | None = None
    jacobian: GivenJacobian | None = None
    batch_dims: int | None = None
    backend: str = "auto"
    gradient: str = "auto"
    on_failure: str = "raise"
    progress: bool = False
    threads: int | None = None
    lanes: int | None = None
    executor: Executor | None = None
    chunks: int | None = None
    first_step: float | None = None
    min_step: float | None = None
    sensitivities: object = None
    controller: Controller | None = None
    linear_solver: LinearSolver | str = "auto"
    jac_sparsity: ArrayLike | sparray | None = None
    mass: object = None

    def check(self) -> None:
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise ValueError(unknown(name, getattr(self, name), choices))
        for name in ("dt", "max_step", "max_steps", "threads", "first_step", "min_step"):
            value = getattr(self, name)
            if value is None or (type(value) is float and value > 0):
                continue
            if not as_float(value, name) > 0:
                hint = " The span sets the direction." if name == "dt" else ""
                raise ValueError(f"{name} must be positive, not {value}.{hint}")
        check_choice(self.linear_solver)
        if self.lanes not in (None, 1, 2, 4, 8, 16, 32):
            raise ValueError(f"lanes must be a power of two up to 32, not {self.lanes}.")
        if self.chunks is not None:
            if self.executor is None:
                raise ValueError("chunks= divides a batch for an executor, so it needs executor=.")
            if not isinstance(self.chunks, Integral) or self.chunks < 1:
                raise ValueError(f"chunks must be a whole number, 1 or more, not {self.chunks!r}.")
        if self.rtol is not None:
            for rtol in (self.rtol,) if type(self.rtol) is float else np.ravel(self.rtol).tolist():
                if not 0 <= rtol < 1:
                    raise ValueError(f"rtol must be at least 0 and below 1, not {self.rtol}.")
        if self.dt is not None and not (self.dt < math.inf and self.max_step is None):
            raise ValueError("dt= asks for fixed steps: it must be finite, and without max_step=.")
        if self.controller is not None:
            if not isinstance(self.controller, Controller) or isinstance(self.controller, type):
                raise TypeError(
                    f"controller must have the methods start and adapt, as oc.PID() does, not "
                    f"{self.controller!r}."
                )
            if self.dt is not None:
                raise ValueError("controller= is for adaptive steps; leave dt= out.")
            if isinstance(self.method, str) and (":" in self.method or self.method == "bdf"):
                raise ValueError(f"{self.method} chooses its own steps; leave controller= out.")
        if self.first_step or self.min_step:
            if self.dt is not None:
                raise ValueError("first_step= and min_step= are for adaptive steps; leave dt= out.")
            if not (self.min_step or 0) <= (self.max_step or sys.float_info.max):
                raise ValueError(
                    f"min_step must be finite and at most max_step, not {self.min_step}."
                )


def refuse_unknown(name: str) -> None:
    hint = f" Here it is called {_ELSEWHERE[name]!r}." if name in _ELSEWHERE else ""
    raise TypeError(unknown("option", name, Options._fields) + hint)
