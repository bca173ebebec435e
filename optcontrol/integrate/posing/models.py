"""A system together with its initial state, parameters and events, checked and flattened."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from optcontrol._core.arrays import as_array, is_tensor, to_host
from optcontrol._core.errors import TracingError
from optcontrol._core.types import Array, ArrayLike, Key, State
from optcontrol.backends.eager import EagerOperations
from optcontrol.backends.operations import Scalar, Vector
from optcontrol.integrate.events.event import Event, EventFunction, ResetFunction
from optcontrol.integrate.posing.options import GivenJacobian, InitialState, Parameters
from optcontrol.linalg.krylov import DENSE_LIMIT
from optcontrol.linalg.sparse import is_sparse
from optcontrol.steppers.base import Stepper
from optcontrol.systems.callable_dynamics import (
    CallableDynamics,
    HamiltonianDynamics,
    SemilinearDynamics,
    flat_field,
)
from optcontrol.systems.callables import CallableHamiltonian, Semilinear, System
from optcontrol.systems.dynamics import Dynamics
from optcontrol.systems.equations import Equations
from optcontrol.systems.layout import FLOAT64, Layout, operations_for
from optcontrol.systems.linear import DeclaredPart
from optcontrol.systems.mass import MassMatrix
from optcontrol.systems.signals import Feedback, Signal

if TYPE_CHECKING:
    from scipy.sparse import sparray

Function = Callable[..., object]
_Result = TypeVar("_Result")


class Compiled(NamedTuple):
    """What a kernel needs from a model."""

    equations: Equations
    parameters: Sequence[float | np.ndarray]
    """Each is a float, or has one value for each row."""
    data: np.ndarray | None = None
    """The numbers that all rows share."""
    check: Callable[[Stepper], None] | None = None
    """It sees each stepper before that is compiled, and may refuse it by raising."""


class Variable(NamedTuple):
    """One number that each row is differentiated by."""

    parameter: Hashable
    """A plain symbol or a callable's keyword, or None for the initial state."""
    entry: int = 0
    """Its place in the flat state, or in a row's part of the parameter."""


class PythonFunctions(NamedTuple):
    """Those of a model, each of the time and the state."""

    events: Sequence[Function | None]
    """None for each that is symbolic."""
    resets: Sequence[Function | None]
    field: Function | None = None
    jacobian: Function | None = None
    params: Mapping[str, object] = MappingProxyType({})
    """The keyword arguments of those two."""
    feedback: Sequence[tuple[int, Function]] = ()
    """Each law with the index of the symbolic system's parameter that it sets."""


class Model(ABC):
    layout: Layout
    y0: Any
    """Flat, as the layout packs it."""
    events: Sequence[Event]
    signals: Sequence[Signal]
    """All of them. The span must lie in their records, and their knots are breakpoints."""
    on_numpy = False
    """Its functions take numpy arrays, though its results are tensors."""
    mass_matrix: MassMatrix | None = None

    def with_mass(self, mass: MassMatrix) -> Model:
        return replace(self, mass_matrix=mass)  # type: ignore[type-var]

    def state_name(self, index: int) -> str:
        return f"y[{index}]"

    def equation_name(self, index: int) -> str:
        return f"equation {index}"

    @property
    def tabulated_signals(self) -> Sequence[Signal]:
        """Those whose pieces the field reads from the table of segments."""
        return ()

    @property
    def reported_events(self) -> int:
        """How many of the events, which come first, are the user's."""
        return len(self.events)

    def jumps(self, low: float, high: float) -> np.ndarray | None:
        """The times of the switches that no state moves, for a solver that cannot locate them."""
        return None

    def pulses(self, low: float, high: float) -> np.ndarray | None:
        """Times on and about each narrow pulse, for a solver that has no guard."""
        return None

    @property
    def calls_python(self) -> bool:
        return True

    def compiled(self) -> Compiled | None:
        """The part that is written in sympy, if any is."""
        return None

    def python_functions(self) -> PythonFunctions:
        """What is left to trace. It raises `TracingError` if the model is not one to trace."""
        raise NotImplementedError

    def python_values(self) -> list[Function]:
        """The field, laws, events and resets that are in Python, on the flat state."""
        raise NotImplementedError

    def on(self, ops: EagerOperations) -> Model:
        """The same model on another eager back end, if it is symbolic."""
        raise NotImplementedError

    @abstractmethod
    def eager(self) -> tuple[Dynamics, list[EventFunction]]:
        """The field and the event functions on the layout's back end."""

    def resets(self, dynamics: Dynamics) -> list[ResetFunction | None]:
        """For each event, on the back end of the dynamics that `eager` gave."""
        return [
            flat_reset(self.layout, x.reset) if callable(x.reset) else None for x in self.events
        ]

    def evaluate(self, expression: Key, t: Array, y: Array) -> Array:
        """An expression at times (k,) or (k, *batch), and states (k, *batch, n)."""
        raise TypeError(
            "Only the solution of a symbolic system can be indexed; use sol.y, whose first axis "
            "is time."
        )

    def variation(
        self, of: object, t: np.ndarray, y: np.ndarray, change: State, parameter: Hashable
    ) -> State:
        """How part of a trajectory changes, with this change in y and a unit one in a parameter."""
        leading = (slice(None),) * (1 + len(self.layout.batch))
        index: Any = of if isinstance(change, tuple) else (*leading, *np.index_exp[of])
        try:
            return change[index]
        except (IndexError, TypeError):
            raise ValueError(
                f"{of!r} is no index into a state of shape {self.layout.join(self.layout.shapes)}."
            ) from None

    def for_reading(self) -> Model:
        """Without the Python functions that only solving needs, and which may not pickle."""
        return self

    def flat_tolerance(self, atol: Any, name: str = "atol") -> np.ndarray:
        """A tolerance for each component, (n,), from one that broadcasts against a row's state."""
        layout, pieces = self.layout, []
        parts = (
            atol if layout.is_tuple and isinstance(atol, tuple) else (atol,) * len(layout.shapes)
        )
        try:
            for part, shape, paired in zip(parts, layout.shapes, layout.complex, strict=True):
                pieces += [np.broadcast_to(to_host(part), shape).ravel()] * (1 + paired)
        except ValueError:
            shapes = layout.join(layout.shapes)
            raise ValueError(f"{name} must broadcast against one row's state, {shapes}.") from None
        return np.concatenate(pieces)

    def flat_sparsity(self, given: ArrayLike | sparray) -> sparray:
        """The pattern on the flat state, in which a complex number is two real ones."""
        from scipy.sparse import csr_array

        layout, first, parts = self.layout, 0, []
        for shape, paired in zip(layout.shapes, layout.complex, strict=True):
            parts += [np.arange(first, first := first + math.prod(shape))] * (1 + paired)
        matrix: Any = given if is_sparse(given) else to_host(given, "jac_sparsity")
        if matrix.shape != (first, first):
            raise ValueError(
                f"jac_sparsity has shape {matrix.shape}, but the flattened state needs "
                f"{(first, first)}."
            )
        places = np.concatenate(parts)
        return csr_array(matrix != 0)[places][:, places]

    def suspicion(self) -> str:
        """What in the system could make a step fail, if anything is known to."""
        return ""


@dataclass
class CallableModel(Model):
    """`params` reach the field and its Jacobian as keyword arguments."""

    system: Any
    layout: Layout
    y0: Any
    params: Parameters
    events: Sequence[Event]
    signals: Sequence[Signal]
    jacobian: GivenJacobian | None
    mass_matrix: MassMatrix | None = None

    @classmethod
    def of(
        cls,
        system: System,
        y0: InitialState,
        params: Parameters,
        events: Sequence[Event],
        batch_dims: int,
        jacobian: GivenJacobian | None,
    ) -> CallableModel:
        if hasattr(system, "ninputs"):  # python-control's, whose call is the frequency response
            raise TypeError(
                f"A {type(system).__name__} has inputs, so it is no f(t, y). Give them, as in "
                "lambda t, y: system.A @ y + system.B @ u."
            )
        if not (callable(system) or isinstance(system, Semilinear)):
            raise TypeError(
                f"The system must be an oc.ODE or a callable f(t, y), not {type(system).__name__}."
                " Wrap a dict of sympy rates in oc.ODE."
            )
        if isinstance(y0, Mapping) or (params and not all(isinstance(x, str) for x in params)):
            raise TypeError("A callable takes y0 as an array, and params by keyword name.")
        if events and not all(callable(event.condition) for event in events):
            raise TypeError("The events of a callable must be callables g(t, y).")
        if events and not all(x.reset is None or callable(x.reset) for x in events):
            raise TypeError(
                "A callable's reset must be a callable (t, y) that gives the new state."
            )
        differences = isinstance(jacobian, str) and jacobian == "differences"
        if not (jacobian is None or callable(jacobian) or differences):
            raise TypeError("jacobian must be a callable (t, y) or 'differences'.")
        y0 = as_array(y0, "y0") if isinstance(y0, list) else y0
        layout = Layout.of(y0, batch_dims)
        if isinstance(system, CallableHamiltonian) and layout.ops.xp is np:
            raise TypeError("A callable Hamiltonian needs torch's autograd: give y0 as tensors.")
        signals = [value for value in params.values() if isinstance(value, Signal)]
        model = cls(system, layout, layout.pack(y0, "y0"), params, events, signals, jacobian)
        if layout.ops.xp is np and any(is_tensor(x) and x.requires_grad for x in params.values()):
            import torch

            model.y0, model.on_numpy = torch.from_numpy(model.y0), True
            model.layout = replace(layout, ops=operations_for([model.y0]))
        return model

    def suspicion(self) -> str:
        if self.y0.shape[-1] <= DENSE_LIMIT or callable(self.jacobian):
            return ""
        return (
            " An implicit step of this size may rely on GMRES, which can stall if it is stiff: "
            "jac_sparsity= or a sparse jacobian= avoids that."
        )

    def for_reading(self) -> CallableModel:
        return replace(self, system=None, params={}, events=(), jacobian=None)

    def _bind(self, function: Callable[..., _Result]) -> Callable[[Scalar, State], _Result]:
        if not self.params:
            return function

        def value(given: object, t: Any, y: State) -> object:
            if isinstance(given, Signal):
                if not self.layout.batch:
                    return self.layout.ops.array(given(t))
                times = t if given.values.ndim == 1 else t.reshape(self.layout.batch)
                return self.layout.ops.array(given(times))
            return given.policy(t, y) if isinstance(given, Feedback) else given

        return lambda t, y: function(t, y, **{k: value(x, t, y) for k, x in self.params.items()})

    def _dynamics(self) -> Dynamics:
        system, layout = self.system, self.layout
        jacobian = self._bind(self.jacobian) if callable(self.jacobian) else self.jacobian
        if isinstance(system, Semilinear):
            linear = DeclaredPart(layout, system.linear)
            return SemilinearDynamics(
                layout, self._bind(system.nonlinear), jacobian, linear, mass_matrix=self.mass_matrix
            )
        if isinstance(system, CallableHamiltonian):
            driven = any(isinstance(x, Signal | Feedback) for x in self.params.values())
            autonomous = not (system.time or driven)
            return HamiltonianDynamics(
                layout, self._bind(system), jacobian, autonomous, mass_matrix=self.mass_matrix
            )
        return CallableDynamics(layout, self._bind(system), jacobian, mass_matrix=self.mass_matrix)

    def eager(self) -> tuple[Dynamics, list[EventFunction]]:
        events = [per_row(self.layout, event.condition, "An event") for event in self.events]
        return self._dynamics(), events

    def python_functions(self) -> PythonFunctions:
        if isinstance(self.system, Semilinear) or isinstance(self.jacobian, str):
            raise TracingError("oc.Semilinear and jacobian='differences' ask for Python's calls")
        events, resets = [x.condition for x in self.events], python_resets(self.events)
        return PythonFunctions(events, resets, self.system, self.jacobian, self.params)

    def python_values(self) -> list[Function]:
        field = flat_field(self.layout, self._bind(self.system))
        events = (per_row(self.layout, x.condition, "An event") for x in self.events)
        return [
            field,
            *events,
            *(flat_reset(self.layout, x) for x in python_resets(self.events) if x),
        ]


def python_resets(events: Sequence[Event]) -> list[Function | None]:
    return [x.reset if callable(x.reset) else None for x in events]


def flat_reset(layout: Layout, reset: Function) -> Callable[..., Vector]:
    return lambda t, y, *_: layout.pack(reset(layout.time(t), layout.lend(y)), "A reset's result")


def per_row(layout: Layout, function: Callable[..., Any], what: str) -> Callable[..., Scalar]:
    """A user's function of (t, y), as a function from the solver's values to a scalar."""
    if (
        layout.ops is FLOAT64
        and layout.plain_shape
        and len(layout.plain_shape) == 1
        and not layout.batch
    ):

        def single(t: float, y: np.ndarray, *_: object) -> Scalar:
            value = function(t, y.copy())
            return float(value) if isinstance(value, float) else layout.per_row(value, what)

        return single
    return lambda t, y, *_: layout.per_row(function(layout.time(t), layout.lend(y)), what)
