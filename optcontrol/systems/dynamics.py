"""A system bound to a back end and to the values of its parameters."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from optcontrol.backends.differences import differenced_jacobian
from optcontrol.backends.eager import DenseMatrix, EagerOperations
from optcontrol.backends.lowering import Program
from optcontrol.backends.operations import Jacobian, Operations, Scalar, Vector
from optcontrol.backends.sparse import SparseJacobian, is_sparse
from optcontrol.systems.callables import CallableHamiltonian, Semilinear
from optcontrol.systems.equations import Equations
from optcontrol.systems.layout import Layout, as_array
from optcontrol.systems.linear import DeclaredPart, LinearPart, MatrixPart

SignalTerms = Sequence[Scalar]


class Dynamics(ABC):
    """What the `Field` needs from a system. `terms` are the current pieces of its signals."""

    ops: Any

    @abstractmethod
    def rate(self, t: Scalar, y: Vector, terms: SignalTerms) -> Vector: ...

    def jacobian(self, t: Scalar, y: Vector, terms: SignalTerms, rtol: float) -> Jacobian:
        """∂f/∂y. If it is too large to store, its systems are solved well within `rtol`."""
        return self.ops.jacobian(lambda x: self.rate(t, x, terms), y, rtol)

    def time_derivative(self, t: Scalar, y: Vector, terms: SignalTerms) -> Vector | None:
        """∂f/∂t, if it is known exactly."""
        return None

    def halves(self) -> tuple[Dynamics, Dynamics]:
        """The field with only the positions moving, and with only the momenta."""
        raise ValueError(
            "This method needs positions and momenta: give the system as an oc.Hamiltonian, or "
            "use method='gauss4', which is symplectic and takes any system."
        )

    def separable(self, t: Scalar, y: Vector) -> bool:
        return False

    def semilinear(self, y: Vector) -> tuple[LinearPart, Dynamics]:
        """L and N. L is constant; y shows only the kind of vector that it acts on."""
        raise ValueError(
            "This method needs y′ = Ly + N(t, y): give the callable as "
            "oc.Semilinear(linear, nonlinear), or the system in sympy."
        )


@dataclass(frozen=True)
class SymbolicDynamics(Dynamics):
    """A parameter's value is a scalar, or for feedback a function of (t, y) that returns one."""

    ops: Operations
    equations: Equations
    parameters: Sequence[Any]

    def _inputs(self, t: Scalar, y: Vector, terms: SignalTerms) -> list[Scalar]:
        return [t, *(x(t, y) if callable(x) else x for x in self.parameters), *terms]

    @property
    def _closed_form(self) -> bool:
        return not any(map(callable, self.parameters))

    def scalar(self, program: Program, t: Scalar, y: Vector, terms: SignalTerms) -> Scalar:
        return self.ops.scalars(program, y, self._inputs(t, y, terms))[0]

    def rate(self, t: Scalar, y: Vector, terms: SignalTerms) -> Vector:
        return self.ops.vector(self.equations.rate, y, self._inputs(t, y, terms))

    def jacobian(self, t: Scalar, y: Vector, terms: SignalTerms, rtol: float) -> Jacobian:
        if not self._closed_form:
            return super().jacobian(t, y, terms, rtol)
        return self.ops.matrix(*self.equations.jacobian, y, self._inputs(t, y, terms))

    def time_derivative(self, t: Scalar, y: Vector, terms: SignalTerms) -> Vector | None:
        if not self._closed_form:
            return None
        return self.ops.vector(self.equations.time_derivative, y, self._inputs(t, y, terms))

    def halves(self) -> tuple[Dynamics, Dynamics]:
        if self.equations.partition is None:
            return super().halves()
        velocity, force = self.equations.halves
        return replace(self, equations=velocity), replace(self, equations=force)

    def separable(self, t: Scalar, y: Vector) -> bool:
        return self.equations.separable and self._closed_form

    def semilinear(self, y: Vector) -> tuple[LinearPart, Dynamics]:
        program, pattern, remainder = self.equations.semilinear
        constants = [0.0 if callable(x) else x for x in self.parameters]
        inputs = [0.0, *constants, *(0.0 for _ in self.equations.signal_terms)]
        matrix = self.ops.matrix(program, pattern, y, inputs)
        return MatrixPart(self.ops, matrix), replace(self, equations=remainder)


@dataclass(frozen=True)
class CallableDynamics(Dynamics):
    """`function(t, y)` on the user's own state, with a `jacobian` as `solve` takes it."""

    layout: Layout
    function: Callable[[Any, Any], Any]
    given_jacobian: Any = None
    ops: EagerOperations = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "ops", self.layout.ops)

    def rate(self, t: Scalar, y: Vector, terms: SignalTerms) -> Vector:
        """Small problems spend their time here, so the usual results skip the checks of `pack`."""
        layout = self.layout
        if type(y) is np.ndarray and y.shape == layout.plain_shape and not layout.batch:
            value = self.function(t, y.copy())
            if type(value) is list or type(value) is np.ndarray:
                result = np.array(value)
                if result.shape == y.shape and result.dtype is y.dtype:
                    return result
            return layout.pack(value)
        value = self.function(layout.time(t), layout.lend(y))
        recorded = getattr(value, "grad_fn", None) is not None
        if recorded and value.shape == layout.plain_shape and value.dtype is y.dtype:
            return value.reshape(y.shape)
        return layout.pack(value)

    def jacobian(self, t: Scalar, y: Vector, terms: SignalTerms, rtol: float) -> Jacobian:
        ops, layout = self.ops, self.layout
        if self.given_jacobian is None:
            return super().jacobian(t, y, terms, rtol)
        if isinstance(self.given_jacobian, str):
            return differenced_jacobian(ops, lambda x: self.rate(t, x, terms), y, rtol)
        matrix = self.given_jacobian(layout.time(t), layout.lend(y))
        sparse = is_sparse(matrix) and y.ndim == 1 and not self._differentiated(t, y)
        matrix = matrix if sparse else as_array(matrix.toarray() if is_sparse(matrix) else matrix)
        size = y.shape[-1] // 2 if all(layout.complex) else y.shape[-1]
        if tuple(matrix.shape) not in ((size, size), (*layout.batch, size, size)):
            raise ValueError(
                f"The Jacobian has shape {tuple(matrix.shape)}, but the flattened state needs "
                f"{(*layout.batch, size, size)}."
            )
        if any(layout.complex):
            return self._complex_jacobian(matrix.toarray() if sparse else matrix)
        if sparse:
            return SparseJacobian(ops, matrix)
        return DenseMatrix(ops, self._by_row(matrix))

    def _differentiated(self, t: Scalar, y: Vector) -> bool:
        return self.ops.recording and (y.requires_grad or self.rate(t, y, ()).requires_grad)

    def _by_row(self, matrix: Any) -> Any:
        matrix = self.ops.array(matrix)
        return matrix.reshape(-1, *matrix.shape[-2:]) if matrix.ndim > 2 else matrix

    def _complex_jacobian(self, matrix: Any) -> Jacobian:
        if self.layout.is_tuple:
            raise ValueError("jacobian= cannot describe a tuple with complex parts; leave it out.")
        real, imaginary = self._by_row((matrix + 0j).real), self._by_row((matrix + 0j).imag)
        join = self.ops.xp.concatenate
        rows = [join([real, -imaginary], axis=-1), join([imaginary, real], axis=-1)]
        return DenseMatrix(self.ops, join(rows, axis=-2))


@dataclass(frozen=True)
class SemilinearDynamics(CallableDynamics):
    """Here `function` is N alone."""

    linear: Any = None

    def rate(self, t: Scalar, y: Vector, terms: SignalTerms) -> Vector:
        return self.linear(y) + super().rate(t, y, terms)

    def semilinear(self, y: Vector) -> tuple[LinearPart, Dynamics]:
        return self.linear, CallableDynamics(self.layout, self.function)


@dataclass(frozen=True)
class HamiltonianDynamics(CallableDynamics):
    def halves(self) -> tuple[Dynamics, Dynamics]:
        return self._half(0), self._half(1)

    def _half(self, moving: int) -> Dynamics:
        xp = self.ops.xp

        def function(t: Any, y: Any) -> Any:
            rates = CallableHamiltonian.halves(self.function(t, y))
            kept = tuple(x if k == moving else xp.zeros_like(x) for k, x in enumerate(rates))
            return kept if self.layout.is_tuple else xp.concatenate(kept, axis=-1)

        return CallableDynamics(self.layout, function)

    def separable(self, t: Scalar, y: Vector) -> bool:
        """Near y, at a point in general position, the velocity must not feel the positions."""
        import torch

        with torch.inference_mode(False), torch.enable_grad():
            jitter = self.ops.array(np.random.default_rng(0).uniform(0.01, 0.1, (3, *y.shape)))
            point = (y.detach() * (1 + jitter[0]) + jitter[1]).requires_grad_()
            velocity = self._half(0).rate(t, point, ())
            if not velocity.requires_grad:
                return True
            (slopes,) = torch.autograd.grad(velocity, point, jitter[2], materialize_grads=True)
        by_positions, _ = CallableHamiltonian.halves(self.layout.unpack(slopes))
        return not by_positions.nan_to_num(0).any()


def callable_dynamics(
    system: Any, layout: Layout, bind: Callable[[Any], Any], jacobian: Any
) -> CallableDynamics:
    """The dynamics of any system that is not symbolic. `bind` gives a callable its parameters."""
    jacobian = bind(jacobian) if callable(jacobian) else jacobian
    if isinstance(system, Semilinear):
        linear = DeclaredPart(layout, system.linear)
        return SemilinearDynamics(layout, bind(system.nonlinear), jacobian, linear)
    kind = HamiltonianDynamics if isinstance(system, CallableHamiltonian) else CallableDynamics
    return kind(layout, bind(system), jacobian)
