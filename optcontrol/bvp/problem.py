"""A field and its conditions at two ends, evaluated at many points on the host."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import TypeAlias

import numpy as np
import sympy as sp
from scipy import sparse

from optcontrol._core.arrays import as_array, as_float, by_label, to_host
from optcontrol._core.types import Array, ArrayLike, ExprLike, Key
from optcontrol.backends.eager import DenseMatrix, EagerOperations
from optcontrol.backends.operations import Jacobian, Pattern
from optcontrol.graph.derivatives import jacobian
from optcontrol.graph.from_sympy import to_program
from optcontrol.graph.program import Program
from optcontrol.integrate.posing.binding import initial_state, state_keys
from optcontrol.integrate.posing.inputs import Inputs, evaluate
from optcontrol.integrate.posing.models import CallableModel
from optcontrol.integrate.posing.options import GivenJacobian, Parameters
from optcontrol.linalg import jacobians
from optcontrol.linalg.krylov import DENSE_LIMIT
from optcontrol.linalg.sparse import SparseJacobian
from optcontrol.systems.callables import System
from optcontrol.systems.dynamics import Dynamics
from optcontrol.systems.expressions import ARRAYS, MATRICES, flattened
from optcontrol.systems.ode import ODE, as_expression
from optcontrol.systems.symbolic import SymbolicEquations

Rates = Callable[[np.ndarray, np.ndarray], np.ndarray]
Jacobians = Callable[[np.ndarray, np.ndarray], sparse.coo_array]
WrittenConditions: TypeAlias = "Mapping[Key, ExprLike] | sp.Basic | Sequence[sp.Basic] | None"
CallableConditions: TypeAlias = "Mapping[int, float] | Callable[..., ArrayLike] | Conditions | None"
GivenConditions: TypeAlias = "WrittenConditions | CallableConditions"

_DENSE_ENTRIES = 2**21  # in the Jacobians that a vectorised callable is asked for at once


@dataclass(frozen=True)
class Conditions:
    """The conditions g(y) = 0 at one end of a callable system, with their exact Jacobian.

    Both take the state as a numpy vector. `values` returns g, (m,), and `slopes` ∂g/∂y, (m, n).

    >>> on_parabola = oc.Conditions(lambda y: y**2 - 4, lambda y: np.diag(2 * y))
    >>> oc.solve_bvp(lambda t, y: 0 * y + 1, (0, 1), final=on_parabola, guess=[1.0])(0).round(6)
    array([1.])
    """

    values: Callable[[np.ndarray], np.ndarray]
    slopes: Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class TwoPointProblem:
    rtol: float
    atol: np.ndarray
    rates: Rates
    """From times (k,) and states (k, n) to (k, n)."""
    jacobians: Jacobians
    """From the same to a COO matrix with k diagonal blocks."""
    initial: Conditions
    final: Conditions

    def tolerance(self, magnitude: np.ndarray) -> np.ndarray:
        return self.atol + self.rtol * magnitude


def written_conditions(system: ODE, given: GivenConditions) -> tuple[sp.Expr, ...]:
    """Expressions that are zero, from {state or expression: value}, equations or expressions."""
    given = by_label(given)
    if isinstance(given, np.ndarray) and given.dtype != object:
        values = to_host(initial_state(system, given, {}, 0.0)).tolist()
        given = dict(zip(system.states, values, strict=True))
    if isinstance(given, Mapping):
        keys = state_keys(system)
        sides = {x: value for x, value in given.items() if _is_formula(x)}
        sides |= keys.spread({x: value for x, value in given.items() if x not in sides})
        given = [as_expression(left) - as_expression(right) for left, right in sides.items()]
    elif isinstance(given, (sp.Basic, *MATRICES)):
        given = [given]
    elif callable(given) or isinstance(given, Conditions):
        raise TypeError("The conditions of an ODE are a dict, or sympy equations or expressions.")
    conditions, states = [], set(system.equations.states)
    for item in flattened(x.lhs - x.rhs if isinstance(x, sp.Eq) else x for x in given or ()):
        condition = system.in_symbols(item)
        if not isinstance(condition, sp.Expr) or not condition.free_symbols & states:
            raise ValueError(f"The condition {item} is not an equation in the states.")
        conditions.append(condition)
    return tuple(conditions)


def _is_formula(key: object) -> bool:
    return isinstance(key, sp.Expr) and not isinstance(key, ARRAYS)


def diagonal_blocks(entries: np.ndarray, pattern: Pattern, n: int) -> sparse.coo_array:
    """From a row of entries for each block, without those that are zero."""
    points, places = entries.nonzero()
    rows, columns = (n * points + x[places] for x in pattern)
    return sparse.coo_array((entries[points, places], (rows, columns)), (n * len(entries),) * 2)


def symbolic_field(equations: SymbolicEquations, inputs: Inputs) -> tuple[Rates, Jacobians]:
    program, pattern = equations.graph.jacobian

    def run(program: Program, t: np.ndarray, y: np.ndarray) -> np.ndarray:
        return evaluate(program, [t, *inputs.at(t, equations.parameters), *y.T])

    def jacobians(t: np.ndarray, y: np.ndarray) -> sparse.coo_array:
        return diagonal_blocks(run(program, t, y), pattern, y.shape[1])

    return partial(run, equations.graph.rate), jacobians


@lru_cache(maxsize=128)
def _lowered(
    equations: SymbolicEquations, conditions: tuple[sp.Expr, ...]
) -> tuple[Program, Program, tuple[np.ndarray, ...], list[sp.Symbol]]:
    known = {*equations.states, equations.time}
    parameters = list(set().union(*(x.free_symbols for x in conditions)) - known)
    symbols = [*equations.states, equations.time, *parameters]
    program = to_program(conditions, symbols)
    rows, columns, entries = jacobian(program.outputs, range(len(equations.states)))
    return program, Program(entries), (rows, columns), parameters


def symbolic_conditions(
    equations: SymbolicEquations, conditions: tuple[sp.Expr, ...], inputs: Inputs, t: float
) -> Conditions:
    program, entries, places, parameters = _lowered(equations, conditions)
    constants = [t, *inputs.at(t, parameters)]

    def slopes(y: np.ndarray) -> np.ndarray:
        matrix = np.zeros((len(conditions), len(y)))
        matrix[places] = evaluate(entries, [*y, *constants])
        return matrix

    return Conditions(lambda y: evaluate(program, [*y, *constants]), slopes)


def callable_field(model: CallableModel) -> tuple[Rates, Jacobians]:
    ops, (dynamics, _) = model.layout.ops, model.eager()

    def points(t: np.ndarray, y: np.ndarray) -> Iterator[tuple[float, Array]]:
        return zip(t.tolist(), ops.array(y), strict=True)

    def rates(t: np.ndarray, y: np.ndarray) -> np.ndarray:
        return np.array([to_host(ops.array(dynamics.rate(s, x, ()))) for s, x in points(t, y)])

    def jacobians(t: np.ndarray, y: np.ndarray) -> sparse.coo_array:
        blocks = (_stored(dynamics.jacobian(s, x, (), ops.epsilon)) for s, x in points(t, y))
        return _joined(blocks, y.shape[1])

    return rates, jacobians


def vectorized_field(
    system: System, ops: EagerOperations, params: Parameters, jacobian: GivenJacobian | None
) -> tuple[Rates, Jacobians]:
    """The points are the rows of a batch, as with `batch_dims=1` in `solve`."""

    def batch(t: np.ndarray, y: np.ndarray) -> tuple[Dynamics, Array, Array]:
        states = ops.array(y)
        dynamics, _ = CallableModel.of(system, states, params, (), 1, jacobian).eager()
        return dynamics, ops.array(t[:, None]), states

    def rates(t: np.ndarray, y: np.ndarray) -> np.ndarray:
        dynamics, times, states = batch(t, y)
        return to_host(ops.array(dynamics.rate(times, states, ())))

    def blocks(t: np.ndarray, y: np.ndarray) -> Iterator[np.ndarray]:
        n = y.shape[1]
        size = max(1, _DENSE_ENTRIES // n**2)
        for first in range(0, len(t), size):
            dynamics, times, states = batch(t[first : first + size], y[first : first + size])
            stored = _stored(dynamics.jacobian(times, states, (), ops.epsilon))
            yield np.broadcast_to(stored, (len(times), n, n)).reshape(-1, n)

    return rates, lambda t, y: _joined(blocks(t, y), y.shape[1])


def _joined(parts: Iterable[np.ndarray | sparse.sparray], n: int) -> sparse.coo_array:
    """The block-diagonal matrix of parts that each hold one or more blocks, one under another."""
    found, size = [], 0
    for part in parts:
        if sparse.issparse(part):
            rows, columns, entries = sparse.find(part)
        else:
            rows, columns = (part != 0).nonzero()
            entries = part[rows, columns]
        found.append((entries, size + rows, size + rows // n * n + columns))
        size += part.shape[0]
    entries, rows, columns = map(np.concatenate, zip(*found, strict=True))
    return sparse.coo_array((entries, (rows, columns)), (size, size))


def callable_conditions(model: CallableModel, given: GivenConditions) -> Conditions:
    """From {index: value} or a function of the state that must be zero, if not made already."""
    if isinstance(given, Conditions):
        return given
    ops, n = model.layout.ops, len(model.y0)
    if not callable(given):
        given = {} if given is None else by_label(given)
        if isinstance(given, np.ndarray) and given.shape == (n,):
            given = dict(enumerate(given))
        if not isinstance(given, Mapping) or not all(index in range(-n, n) for index in given):
            raise ValueError(
                "The conditions of a callable are a function g(y), or a dict from indices of the "
                f"{n} states to values, not {given!r}."
            )
        indices, targets = (
            list(given),
            np.array([as_float(x, "A condition") for x in given.values()]),
        )
        return Conditions(lambda y: y[indices] - targets, lambda y: np.eye(n)[indices])

    def values(y: Array) -> Array:
        return ops.array(as_array(given(y))).reshape(-1)

    def slopes(y: np.ndarray) -> np.ndarray:
        state = ops.array(y)
        count = len(values(state))

        def square(x: Array) -> Array:
            return ops.xp.concatenate([values(x), 0 * x[count:]])

        return _stored(jacobians.Jacobians().of_function(ops, square, state, ops.epsilon))[:count]

    return Conditions(lambda y: to_host(values(ops.array(y.copy()))), slopes)


def _stored(jacobian: Jacobian) -> np.ndarray | sparse.sparray:
    if isinstance(jacobian, SparseJacobian):
        return jacobian.matrix
    if isinstance(jacobian, DenseMatrix):
        return to_host(jacobian.entries)
    raise ValueError(
        f"Above {DENSE_LIMIT} states, a callable needs jacobian=, and its conditions as dicts."
    )
