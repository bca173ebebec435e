"""The model of a symbolic system: its equations, with values for all that they leave open."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any

import numpy as np
import sympy as sp

from optcontrol._core.arrays import is_sympy, is_tensor, to_host
from optcontrol._core.types import Array, Floats, Key, State
from optcontrol.backends.eager import EagerOperations
from optcontrol.graph.derivatives import directional
from optcontrol.graph.from_sympy import to_program
from optcontrol.graph.nodes import Node, stretch
from optcontrol.graph.program import Program
from optcontrol.graph.ranges import readings
from optcontrol.integrate.events.event import Event, EventFunction, ResetFunction
from optcontrol.integrate.posing.binding import (
    Bound,
    bind_parameters,
    common_batch,
    initial_state,
    require_values,
    state_keys,
)
from optcontrol.integrate.posing.keys import Block, Keys
from optcontrol.integrate.posing.models import (
    Compiled,
    Function,
    Model,
    PythonFunctions,
    Variable,
    flat_reset,
    per_row,
    python_resets,
)
from optcontrol.integrate.posing.options import InitialState, Parameters
from optcontrol.integrate.posing.schedule import Segments
from optcontrol.integrate.posing.tensor_values import TensorValues, samples
from optcontrol.nonsmooth.functions import GraphFunction, GraphScalar
from optcontrol.nonsmooth.times import pulse_times, switching_times
from optcontrol.systems.dynamics import Dynamics, GraphDynamics
from optcontrol.systems.expressions import MATRICES, as_entries, free_symbols, read_shape
from optcontrol.systems.impulses import DIRECTION
from optcontrol.systems.layout import FLOAT64, Layout, flat_layout, operations_for
from optcontrol.systems.mass import MassMatrix
from optcontrol.systems.ode import ODE, as_written
from optcontrol.systems.signals import Feedback, Signal
from optcontrol.systems.symbolic import SymbolicEquations


@dataclass
class SymbolicModel(Model):
    system: ODE
    equations: SymbolicEquations
    """With events, signals and symbolic feedback written in."""
    layout: Layout
    y0: Any
    values: Mapping[sp.Symbol, Any]
    """Each a float, an array that broadcasts against the batch, a Signal or a Feedback."""
    events: Sequence[Event]
    signals: Sequence[Signal]
    mass_matrix: MassMatrix | None = None

    @classmethod
    def of(
        cls,
        system: ODE,
        y0: InitialState,
        params: Parameters,
        events: Sequence[Event],
        times: Sequence[float | Array],
    ) -> SymbolicModel:
        """`times` are the ends of the span as given, which can widen the batch or need autograd."""
        events = [x if x.times is None else replace(x, condition=sp.S.One) for x in events]
        events += [Event(x.condition, reset=x.reset) for x in system.impulses]
        if any(not x.refusal for x in system.impulses):
            params = {**params, DIRECTION: np.sign(to_host(times[1]) - to_host(times[0]))}
        equations, values = bind_parameters(system, params, events)
        kinds = samples(values)
        numbers = {float}.issuperset(map(type, kinds))
        signals = [] if numbers else [x for x in kinds if isinstance(x, Signal)]
        require_values(equations, values)
        y0 = initial_state(system, y0, values, times[0])
        arrays = [x for x in (times if numbers else (*kinds, *times)) if hasattr(x, "shape")]
        batch, precise = tuple(y0.shape[:-1]), [y0]
        if arrays or signals:
            shapes = [x.shape for x in arrays] + [x.values.shape[1:] for x in signals]
            batch = common_batch(batch, shapes)
            if not (is_tensor(y0) and y0.is_floating_point()):
                precise += filter(is_tensor, arrays)
        ops = operations_for(precise)
        layout, y0 = flat_layout(ops, batch, y0.shape[-1]), ops.array(y0)
        if batch:
            y0 = ops.xp.broadcast_to(y0, batch + y0.shape[-1:]).reshape(-1, y0.shape[-1])
        return cls(system, equations, layout, y0, values, events, signals, equations.mass)

    def with_mass(self, mass: MassMatrix) -> SymbolicModel:
        return replace(self, equations=self.equations.with_mass(mass), mass_matrix=mass)

    def state_name(self, index: int) -> str:
        return str(self.system.states[index])

    def equation_name(self, index: int) -> str:
        system = self.system
        return f"{system.rates[index]} = 0" if system.algebraic else super().equation_name(index)

    @property
    def tabulated_signals(self) -> Sequence[Signal]:
        return self.signals

    @property
    def reported_events(self) -> int:
        return len(self.events) - len(self.system.impulses)

    @property
    def calls_python(self) -> bool:
        if self.events and (
            len(self.events) > len(self.equations.events) or any(python_resets(self.events))
        ):
            return True
        return Feedback in map(type, samples(self.values)) and bool(
            self.python_functions().feedback
        )

    def compiled(self) -> Compiled:
        """A parameter that a Python function sets is 0."""
        equations, given = self.equations, self.values
        if isinstance(given, TensorValues):
            values = given.in_order(equations)
        else:
            values = list(map(given.__getitem__, equations.parameters))
        if not {float}.issuperset(map(type, values)):
            values = [0.0 if isinstance(x, Feedback) else self._by_row(x) for x in values]
            if not self.layout.batch:
                values = [np.asarray(x).item() for x in values]
        return Compiled(equations.graph, values)

    def python_functions(self) -> PythonFunctions:
        events = [None if is_sympy(x.condition) else x.condition for x in self.events]
        values = map(self.values.__getitem__, self.equations.parameters)
        laws = [(k, x.policy) for k, x in enumerate(values) if isinstance(x, Feedback)]
        return PythonFunctions(events, python_resets(self.events), feedback=laws)

    def python_values(self) -> list[Function]:
        python = self.python_functions()
        functions = [*(law for _, law in python.feedback), *filter(None, python.events)]
        resets = (flat_reset(self.layout, x) for x in python.resets if x)
        return [*(per_row(self.layout, function, "A function") for function in functions), *resets]

    def on(self, ops: EagerOperations) -> SymbolicModel:
        y0 = to_host(self.y0) if ops is FLOAT64 else self.y0
        return replace(self, layout=replace(self.layout, ops=ops), y0=ops.array(y0))

    def for_reading(self) -> SymbolicModel:
        return replace(self, events=())

    def by_row(self, symbol: sp.Symbol) -> Floats:
        """A constant parameter on the host: a float, or one value for each row."""
        return self._by_row(self.values[symbol])

    def _by_row(self, value: float | Array) -> Floats:
        return (
            value
            if isinstance(value, float)
            else np.broadcast_to(to_host(value), self.layout.batch).ravel()
        )

    def column(self, symbol: sp.Symbol) -> Any:
        """A parameter as a scalar of the layout's back end, or as a function that gives one."""
        value, layout = self.values[symbol], self.layout
        if isinstance(value, Feedback):
            return per_row(layout, value.policy, f"The feedback for {symbol}")
        # What may be compared with the time needs the time's precision.
        value = layout.ops.array(value) if self.equations.autonomous else layout.ops.precise(value)
        return (
            layout.ops.xp.broadcast_to(value, layout.batch).reshape(-1, 1) if value.ndim else value
        )

    def eager(self) -> tuple[Dynamics, list[EventFunction]]:
        equations = self.equations
        parameters = [self.column(symbol) for symbol in equations.parameters]
        dynamics = GraphDynamics(self.layout.ops, equations.graph, parameters)
        conditions = iter(equations.graph.events)
        return dynamics, [
            GraphScalar(dynamics, (next(conditions),))
            if isinstance(event.condition, sp.Basic)
            else per_row(self.layout, event.condition, "An event")
            for event in self.events
        ]

    def resets(self, dynamics: Dynamics) -> list[ResetFunction | None]:
        assert isinstance(dynamics, GraphDynamics)
        pairs = zip_longest(dynamics.equations.resets, super().resets(dynamics))
        return [GraphFunction(dynamics, nodes) if nodes else python for nodes, python in pairs]

    def jumps(self, low: float, high: float) -> np.ndarray | None:
        return self._times(switching_times, low, high)

    def pulses(self, low: float, high: float) -> np.ndarray | None:
        return self._times(pulse_times, low, high)

    def _times(self, find: Callable[..., np.ndarray], low: float, high: float) -> np.ndarray | None:
        """Those of all the rows together."""
        if self.equations.autonomous:
            return None
        graph, parameters = self.equations.graph, self.compiled().parameters
        values = map(self.values.__getitem__, self.equations.parameters)
        unknown = {*graph.states, *(k for k, x in enumerate(values, 1) if isinstance(x, Feedback))}
        knots = [signal.times[None] for signal in self.signals]
        tables = Segments.of(knots, self.signals, self.layout.batch, low, high).table
        edges = np.append(low, tables[0, :, 1].clip(low, high))
        columns = np.broadcast_arrays(np.arange(len(tables)), *parameters)

        def in_row(table: float, *row: float) -> np.ndarray:
            def known(t: np.ndarray) -> list[np.ndarray | float]:
                return [*row, *tables[int(table), edges[1:-1].searchsorted(t), 2:].T]

            return find([*graph.rates, *graph.events], unknown, known, edges)

        return np.unique(
            np.concatenate([in_row(*x) for x in np.unique(np.transpose(columns), axis=0)])
        )

    def evaluate(self, expression: Key, t: Array, y: Array) -> Array:
        """An array's own axes come last."""
        return self._read(expression, y, lambda expressions: self._columns(expressions, t, y))

    def variation(
        self, of: object, t: np.ndarray, y: np.ndarray, change: State, parameter: Hashable
    ) -> State:
        if isinstance(of, tuple | list):
            return tuple(self.variation(x, t, y, change, parameter) for x in of)  # type: ignore[misc]
        changes = dict(
            zip(self.equations.states, np.moveaxis(np.asarray(change), -1, 0), strict=True)
        )

        def columns(expressions: list[sp.Expr]) -> list[np.ndarray]:
            if all(x in changes for x in expressions):
                return [changes[x] for x in expressions]
            nodes, inputs = self._graph(expressions, t, y)
            if laws := [x for x in inputs if isinstance(self.values.get(x), Feedback)]:
                raise ValueError(f"A Python function sets {laws[0]}, so it has no sensitivity.")
            rates = [changes.get(x, float(x == parameter)) for x in inputs]
            varied = [k for k, x in enumerate(inputs) if x in changes or x == parameter]
            slopes = directional(nodes, {k: stretch("input", len(inputs) + k) for k in varied})
            with np.errstate(all="ignore"):
                values = Program(slopes)(FLOAT64, [*inputs.values(), *rates])
            return [value + 0 * y[..., 0] for value in values]

        return self._read(of, y, columns)

    def _read(
        self, expression: object, y: Array, columns: Callable[[list[sp.Expr]], Sequence[Array]]
    ) -> Array:
        system = self.system
        if isinstance(expression, str):
            expression = self._keys().named(expression)
        if not isinstance(expression, (sp.Basic, *MATRICES)):
            raise TypeError("Index a solution with a sympy expression, as in sol[x]; use sol.y[k].")
        entries = as_entries(expression, [*system.states, *system.parameters])
        values = columns(list(map(system.in_symbols, entries.flat)))
        if not (shape := read_shape(entries)):
            return values[0]
        stacked: Array = self.layout.ops.xp.stack(values, -1).reshape(*y.shape[:-1], *shape)
        return stacked

    def _keys(self) -> Keys:
        return Keys([*self.equations.states, *self.values], "name")

    def _columns(self, expressions: list[sp.Expr], t: Array, y: Array) -> list[Any]:
        ops = self.layout.ops
        places = {x: k for k, x in enumerate(self.equations.states)}
        if all(x in places for x in expressions):
            return [y[..., places[x]] for x in expressions]
        nodes, inputs = self._graph(expressions, t, y)
        with np.errstate(all="ignore"):
            values = Program(nodes)(ops, list(inputs.values()))
        return [
            value if x.is_Boolean or x.is_Relational else ops.array(value) + 0 * y[..., 0]
            for x, value in zip(expressions, values, strict=True)
        ]

    def _graph(
        self, expressions: list[sp.Expr], t: Array, y: Array
    ) -> tuple[Sequence[Node], dict[sp.Symbol, Array]]:
        """The expressions as nodes, and the values of their inputs along a trajectory."""
        ops, equations = self.layout.ops, self.equations
        laws = {x: v.policy for x, v in self.values.items() if isinstance(v, Feedback)}
        laws = {x: policy for x, policy in laws.items() if isinstance(policy, sp.Basic)}
        expressions = [x.xreplace(laws) for x in expressions]
        t = t.reshape(t.shape + (1,) * (y.ndim - 1 - t.ndim))
        symbols = free_symbols(expressions)
        inputs = {equations.time: t}
        inputs |= {x: y[..., k] for k, x in enumerate(equations.states) if x in symbols}
        for symbol in symbols & self.values.keys():
            # The NaN of a row that has ended must not reach the gradient of a shared parameter.
            inputs[symbol] = ops.gate(
                y[..., 0] == y[..., 0], self._along(self.values[symbol], t, y)
            )
        return to_program(expressions, list(inputs), strict=True).outputs, inputs

    def variables(self, key: object) -> np.ndarray:
        """The parameters or initial values that a key names, in its shape. Unused ones are None."""
        found, states = self._keys()[key], {x: k for k, x in enumerate(self.equations.states)}
        block = found if isinstance(found, Block) else Block(key, (), [found], [0])
        variables = np.full(block.shape, None)
        for place, symbol in zip(block.places, block.symbols, strict=True):
            if isinstance(value := self.values.get(symbol), Signal | Feedback):
                raise TypeError(
                    f"A sensitivity is by a number, but {symbol} is a {type(value).__name__}."
                )
            variable = Variable(None, states[symbol]) if symbol in states else Variable(symbol)
            variables.reshape(-1)[place] = variable
        return variables.reshape(read_shape(variables))

    def starts_from_velocities(self, y0: Mapping[Key, object]) -> bool:
        keys = state_keys(self.system)
        found = (keys[key] for key in y0)
        given = {x for item in found for x in (item.symbols if isinstance(item, Block) else [item])}
        return not given <= set(self.equations.states)

    def seed_from_velocities(self, variable: Variable, t0: Floats) -> np.ndarray:
        """The derivative of the initial states (rows, n), with the velocities held fixed."""
        system, (name, entry) = self.system, variable
        momenta = list(system.momenta.values())  # type: ignore[attr-defined]
        if name is None and entry >= len(momenta):
            raise ValueError(f"y0 gives velocities, so it has no value of {system.states[entry]}.")
        held = {x: sp.Dummy() for x in system.velocities}  # type: ignore[attr-defined]
        by = system.states[entry] if name is None else as_written(name)
        start = [*system.states[: len(momenta)], *(x.xreplace(held) for x in momenta)]
        slopes = sp.Array([x.diff(by).xreplace({v: k for k, v in held.items()}) for x in start])
        t, y = np.reshape(t0, (1, *self.layout.batch * np.ndim(t0))), self.layout.unpack(self.y0)
        return np.reshape(self.evaluate(slopes, t, y[None]), (self.layout.rows, -1))

    def _along(self, value: Bound, t: Array, y: Array) -> Array:
        """A parameter's values along a trajectory."""
        layout, ops = self.layout, self.layout.ops
        if isinstance(value, Signal):
            return ops.array(value.elementwise(to_host(t)))
        if isinstance(value, Feedback):
            policy = per_row(layout, value.policy, "The feedback")
            times = [s.reshape(-1, 1) if layout.batch else float(s) for s in t]
            columns = [
                policy(s, state) + 0 * state.reshape(layout.rows, -1)[:, :1]
                for s, state in zip(times, y, strict=True)
            ]
            return ops.array(ops.xp.stack(columns)).reshape(y.shape[:-1])
        return ops.precise(value)

    def suspicion(self) -> str:
        pieces = {piece for rate in self.equations.rates for piece in rate.atoms(sp.Piecewise)}
        gaps = sorted(str(piece) for piece in pieces if piece.args[-1].cond is not sp.true)
        causes = [f"{x} is NaN where no branch applies." for x in gaps]
        causes += [x.refusal for x in self.system.impulses if x.refusal]
        if readings(self.equations.graph.rates):
            causes.append("A table is NaN outside its axes, unless it has extrapolate=True.")
        return f" {causes[0]}" if causes else ""
