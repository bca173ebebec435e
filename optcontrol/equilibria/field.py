"""An autonomous field and its Jacobian, on flat states in numpy."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np
from scipy import sparse

from optcontrol._core.errors import TracingError
from optcontrol.backends.llvm.function import NativeFunction
from optcontrol.equilibria.matrices import LARGEST_DENSE, Matrix, dense, identity_like, stacked
from optcontrol.graph.nodes import TooLargeError
from optcontrol.integrate.posing.models import CallableModel, Compiled
from optcontrol.integrate.posing.problem import Problem
from optcontrol.integrate.run import Run
from optcontrol.integrate.tracing.run import Trace
from optcontrol.linalg.coloring import Coloring, found_pattern
from optcontrol.linalg.differences import dense_differences
from optcontrol.linalg.jacobians import SEARCHED
from optcontrol.systems.layout import FLOAT64
from optcontrol.systems.mass import MassMatrix

_MOST_DIFFERENCES = 3000  # states of a function whose Jacobian is dense
_TIMES = 0.0, 0.618, 27.1, 3141.0  # at which such a function must give the same rates
_DEPENDS_ON_TIME = (
    "The field depends on the time, so it has no steady state. Give a constant in place of what "
    "varies."
)


class AutonomousField(ABC):
    accuracy = 100 * FLOAT64.epsilon
    """That of the Jacobian, relative to its size."""
    mass: MassMatrix | None
    """The M of M y′ = f(y), or None for the identity."""

    def mass_like(self, jacobian: Matrix) -> Matrix:
        """M, dense or sparse as the Jacobian is."""
        if self.mass is None:
            return identity_like(jacobian)
        rows, columns, values = self.mass.entries
        matrix = sparse.csr_array((values, (rows, columns)), jacobian.shape)
        return dense(matrix) if isinstance(jacobian, np.ndarray) else matrix

    @abstractmethod
    def rate(self, y: np.ndarray) -> np.ndarray:
        """NaN outside the field's domain."""

    @abstractmethod
    def jacobian(self, y: np.ndarray) -> Matrix: ...

    def directions(self, y: np.ndarray) -> Matrix:
        """As rows, ways in which the field moves the state near y, exact but for rounding."""
        return stacked([self.jacobian(y).T, self.rate(y)[None]])


def field_of(problem: Problem) -> tuple[AutonomousField, str | None]:
    """Compiled if it can be, and otherwise eager, with the reason."""
    model = problem.model
    if model.signals:
        raise ValueError(_DEPENDS_ON_TIME)
    if problem.options.backend == "numpy" and model.calls_python:
        return _EagerField(problem), None
    try:
        compiled = _traced(problem) if model.calls_python else model.compiled()
        assert compiled is not None
        return _CompiledField(compiled), None
    except (TracingError, TooLargeError) as error:
        if problem.options.backend == "llvm":
            raise
        return _EagerField(problem), str(error)


def _traced(problem: Problem) -> Compiled:
    trace, nothing = Trace(problem), np.zeros(1)
    trace.verify(problem, Run(nothing, problem.model.y0[None], *[nothing] * 6, (), "llvm"))  # type: ignore[call-arg,arg-type]
    if not trace.whole:  # the search goes far afield, and would meet that path
        raise TracingError("one of its paths raises, or cannot be traced")
    return trace.compiled


class _CompiledField(AutonomousField):
    def __init__(self, compiled: Compiled) -> None:
        equations, self._data = compiled.equations, compiled.data
        if not equations.autonomous:
            raise ValueError(_DEPENDS_ON_TIME)
        self.mass, (entries, self._pattern) = equations.mass, equations.jacobian
        if _CompiledField not in equations.cache:
            programs = equations.rate, entries
            count = equations.states.stop
            equations.cache[_CompiledField] = [NativeFunction(x, count, lanes=1) for x in programs]
        self._rate, self._entries = equations.cache[_CompiledField]
        self._constants = np.array([0.0, *compiled.parameters])

    def _call(self, function: NativeFunction, y: np.ndarray) -> np.ndarray:
        return function(np.concatenate([self._constants, y])[:, None], self._data)[:, 0]

    def rate(self, y: np.ndarray) -> np.ndarray:
        return self._call(self._rate, y)

    def jacobian(self, y: np.ndarray) -> Matrix:
        entries, size = self._call(self._entries, y), len(y)
        if size > LARGEST_DENSE and len(entries) < size**2 / 10:
            return sparse.csr_array((entries, self._pattern), (size, size))
        matrix = np.zeros((size, size))
        matrix[self._pattern] = entries
        return matrix


class _EagerField(AutonomousField):
    """Its Jacobian is the user's, or from differences."""

    def __init__(self, problem: Problem) -> None:
        model = problem.model
        self._model, (self._dynamics, _), self.mass = model, model.eager(), model.mass_matrix
        given = model.jacobian if isinstance(model, CallableModel) else None
        self._given: Callable[..., Matrix] | None = given if callable(given) else None
        self._coloring: Coloring | None = None
        if not self._given:
            self.accuracy, self._coloring = 1e-9, self._sparsity(problem)
        first, *later = (np.asarray(self._dynamics.rate(t, model.y0, ())) for t in _TIMES)
        if not all(np.array_equal(first, x, equal_nan=True) for x in later):
            raise ValueError(_DEPENDS_ON_TIME)

    def _sparsity(self, problem: Problem) -> Coloring | None:
        """As given, or as found for a large system."""
        y, given = problem.model.y0, problem.options.jac_sparsity
        if len(y) <= LARGEST_DENSE:
            return None
        if given is not None:
            return Coloring(len(y), sparse.coo_array(given).nonzero())
        places = found_pattern(FLOAT64, self.rate, y, len(y) / 10) if len(y) in SEARCHED else None
        if places is not None:
            return Coloring(len(y), (places % len(y), places // len(y)))
        if len(y) > _MOST_DIFFERENCES:
            raise ValueError(
                f"A function of {len(y)} states that stays eager needs jac_sparsity=, or a sparse "
                "jacobian=."
            )
        return None

    def _differences(self, function: Callable[[np.ndarray], np.ndarray], y: np.ndarray) -> Matrix:
        if not (coloring := self._coloring):
            return dense_differences(FLOAT64, function, y).entries
        (entries,) = coloring.entries(FLOAT64, function, y)
        return sparse.csr_array((entries, coloring.pattern), (len(y), len(y)))

    def rate(self, y: np.ndarray) -> np.ndarray:
        try:
            return np.asarray(self._dynamics.rate(0.0, y, ()))
        except (ArithmeticError, ValueError):
            return np.full(len(y), np.nan)

    def jacobian(self, y: np.ndarray) -> Matrix:
        if not self._given:
            return self._differences(self.rate, y)
        assert isinstance(self._model, CallableModel)
        try:
            matrix = self._given(0.0, self._model.layout.lend(y), **self._model.params)
        except (ArithmeticError, ValueError):
            return np.full((len(y), len(y)), np.nan)
        matrix = sparse.csr_array(matrix) if sparse.issparse(matrix) else np.array(matrix, float)
        if matrix.shape != (len(y), len(y)):
            raise ValueError(f"The Jacobian has shape {matrix.shape}, for {len(y)} states.")
        return matrix if len(y) > LARGEST_DENSE else dense(matrix)

    def directions(self, y: np.ndarray) -> Matrix:
        """Short differences have too few digits, so these are the field's values, or long ones."""
        if self._given:
            return super().directions(y)
        if not self._coloring:
            return np.array([self.rate(x) for x in (y, *(y + np.diag(y)))])
        secants = self._differences(lambda x: self.rate(y + abs(y).max() * np.sign(x - y)), y)
        return stacked([secants.T, self.rate(y)[None]])
