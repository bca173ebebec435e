"""Python callables bound to the layout of their state."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from optcontrol._core.arrays import as_array
from optcontrol._core.types import Array, ArrayLike, State
from optcontrol.backends.eager import DenseMatrix, EagerOperations
from optcontrol.backends.operations import Jacobian, Mask, Scalar, Vector
from optcontrol.linalg.sparse import is_sparse
from optcontrol.systems.callables import CallableHamiltonian
from optcontrol.systems.dynamics import Dynamics, SignalTerms
from optcontrol.systems.layout import Layout
from optcontrol.systems.linear import LinearPart
from optcontrol.systems.mass import MassMatrix

if TYPE_CHECKING:
    from scipy.sparse import sparray


def flat_field(
    layout: Layout, function: Callable[[Scalar, State], object]
) -> Callable[[Scalar, np.ndarray], np.ndarray]:
    """A numpy function on flat states. The usual results skip the checks of `pack`."""
    shape = layout.plain_shape
    if shape is None or len(shape) != 1 or layout.batch:
        return lambda t, y: layout.pack(function(layout.time(t), layout.lend(y)))
    array, dtype, usual = np.array, layout.ops.dtype, (list, np.ndarray, tuple)

    def rate(t: Scalar, y: np.ndarray) -> np.ndarray:
        value = function(t, y.copy())
        if type(value) in usual:
            result = array(value)
            if result.dtype is dtype and result.shape == shape:
                return result
        return layout.pack(value)

    return rate


@dataclass(frozen=True)
class CallableDynamics(Dynamics):
    """`function(t, y)` on the user's own state, with a `jacobian` as `solve` takes it."""

    layout: Layout
    function: Callable[[Any, Any], Any]
    given_jacobian: Callable[..., ArrayLike | sparray] | str | None = None
    mass_matrix: MassMatrix | None = field(default=None, kw_only=True)
    ops: EagerOperations = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "ops", self.layout.ops)

    def rate(self, t: Scalar, y: Any, terms: SignalTerms) -> Any:
        layout = self.layout
        if type(y) is np.ndarray and not layout.batch:
            return self.single_rate(t, y)
        value = self.function(layout.time(t), layout.lend(y))
        recorded = getattr(value, "grad_fn", None) is not None
        if recorded and value.shape == layout.plain_shape and value.dtype is y.dtype:
            return value.reshape(y.shape)
        return layout.pack(value)

    @cached_property
    def single_rate(self) -> Callable[[Scalar, np.ndarray], np.ndarray]:
        return flat_field(self.layout, self.function)

    def jacobian(self, t: Scalar, y: Any, terms: SignalTerms, rtol: float) -> Jacobian:
        ops, layout = self.ops, self.layout
        if self.given_jacobian is None:
            return super().jacobian(t, y, terms, rtol)
        if isinstance(self.given_jacobian, str):
            rate = partial(self.rate_for_jacobian, t, terms=terms)
            return self.jacobians.of_function(ops, rate, y, rtol, by_differences=True)
        matrix: Any = self.given_jacobian(layout.time(t), layout.lend(y))
        sparse = is_sparse(matrix) and y.ndim == 1 and not self._differentiated(t, y)
        matrix = matrix if sparse else as_array(matrix.toarray() if is_sparse(matrix) else matrix)
        size = y.shape[-1] // 2 if all(layout.complex) else y.shape[-1]
        if tuple(matrix.shape) not in ((size, size), (*layout.batch, size, size)):
            raise ValueError(
                f"The Jacobian has shape {tuple(matrix.shape)}, but the flattened state needs "
                f"{(*layout.batch, size, size)}."
            )
        if any(layout.complex):
            whole = self._complex_jacobian(matrix.toarray() if sparse else matrix)
            return self.jacobians.as_chosen(whole, rtol)
        if sparse:
            return self.jacobians.of_sparse(ops, matrix, rtol)
        return self.jacobians.as_chosen(DenseMatrix(ops, self._by_row(matrix)), rtol)

    def _differentiated(self, t: Scalar, y: Any) -> bool:
        return self.ops.recording and (
            y.requires_grad or self.rate_for_jacobian(t, y, ()).requires_grad
        )

    def _by_row(self, matrix: Array) -> Array:
        matrix = self.ops.array(matrix)
        return matrix.reshape(-1, *matrix.shape[-2:]) if matrix.ndim > 2 else matrix

    def _complex_jacobian(self, matrix: Array) -> Jacobian:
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
    """Autograd gives both halves of the field at once, so the last evaluation is kept."""

    autonomous: bool = False
    _last: list[Any] = field(default_factory=lambda: [None] * 4, init=False)

    @cached_property
    def _masks(self) -> tuple[Mask, Mask]:
        """Which components of a row are positions, and which are momenta."""
        row = replace(self.layout, batch=())
        with self.ops.xp.inference_mode(False):
            marks = row.join(self.ops.array(np.zeros(shape)) for shape in row.shapes)
            CallableHamiltonian.halves(marks)[0].fill_(1)
            return row.pack(marks) == 1, row.pack(marks) == 0

    def _recall(self, t: Scalar, y: Vector) -> Vector:
        last_t, last_y, recorded, rate = self._last
        same_time = self.autonomous or t is last_t
        if not (y is last_y and same_time and recorded == self.ops.recording):
            rate = self.rate(t, y, ())
            self._last[:] = t, y, self.ops.recording, rate
        return rate

    def halves(self) -> tuple[Dynamics, Dynamics]:
        positions, momenta = self._masks
        return _Half(self.ops, self._recall, positions), _Half(self.ops, self._recall, momenta)

    def separable(self, t: Scalar, y: Any) -> bool:
        """Near y, at a point in general position, the velocity must not feel the positions."""
        import torch

        with torch.inference_mode(False), torch.enable_grad():
            jitter = self.ops.array(np.random.default_rng(0).uniform(0.01, 0.1, (3, *y.shape)))
            point = (y.detach() * (1 + jitter[0]) + jitter[1]).requires_grad_()
            rate = self.rate(t, point, ())
            if not rate.requires_grad:
                return True
            weights = jitter[2] * self._masks[0]
            (slopes,) = torch.autograd.grad(rate, point, weights, materialize_grads=True)
        return not (slopes.nan_to_num(0) * self._masks[0]).any()

    def separable_along(self, t: Scalar, before: Vector, after: Vector) -> bool:
        ops, first, last = self.ops, self._recall(t, before), self._recall(t, after)
        if not ops.any(changed := (first != last) & self._masks[0]):
            return True
        rounding = 100 * ops.epsilon * (abs(first) + ops.largest(after))
        return not ops.any(changed & (abs(last - first) > rounding))


@dataclass(frozen=True)
class _Half(Dynamics):
    """A field with only some of its components moving."""

    ops: EagerOperations
    whole: Callable[[Scalar, Vector], Vector]
    moving: Mask

    def rate(self, t: Scalar, y: Vector, terms: SignalTerms) -> Vector:
        return self.ops.where(self.moving, self.whole(t, y), 0.0)
