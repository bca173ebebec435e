"""Between the user's state, of any shape, and the flat real rows that the solver works on."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from optcontrol._core.arrays import as_array, common_format, is_complex, is_tensor
from optcontrol._core.types import Array, ArrayLike, State
from optcontrol.backends.eager import EagerOperations
from optcontrol.backends.numpy_operations import NumpyOperations
from optcontrol.backends.operations import Scalar

if TYPE_CHECKING:
    import torch

_numpy_operations = cache(NumpyOperations)
FLOAT64 = _numpy_operations(np.dtype(np.float64))


def operations_for(arrays: Iterable[Array]) -> EagerOperations:
    """The eager back end that holds these arrays without losing precision."""
    arrays = list(arrays)
    if len(arrays) == 1 and arrays[0].dtype is FLOAT64.dtype:
        return FLOAT64
    if tensors := [x for x in arrays if is_tensor(x)]:
        from optcontrol.backends.torch_operations import TorchOperations

        return TorchOperations(*common_format(tensors))
    if all(np.asarray(x).dtype.char in "fF" for x in arrays):
        return _numpy_operations(np.dtype(np.float32))
    return FLOAT64


@dataclass(frozen=True)
class Layout:
    """The parts of a state lie side by side, a complex one as its real and imaginary halves."""

    ops: EagerOperations
    batch: tuple[int, ...]
    shapes: tuple[tuple[int, ...], ...]
    """The shape of each part, without the batch."""
    complex: tuple[bool, ...] = (False,)
    is_tuple: bool = False
    dtypes: tuple[torch.dtype, ...] = ()
    """Those of tensors that differ in precision, which the solver holds at the highest."""

    @classmethod
    def of(cls, y: Any, batch_dims: int) -> Layout:
        """A tuple that holds an array is a state of several parts; anything else is one array."""
        if (
            type(y) is np.ndarray
            and y.ndim == 1
            and y.dtype.char in "dl"
            and y.size
            and not batch_dims
        ):
            return flat_layout(FLOAT64, (), y.size)
        is_tuple = isinstance(y, tuple) and any(
            isinstance(x, np.ndarray) or is_tensor(x) for x in y
        )
        parts = [as_array(part, "y0") for part in (y if is_tuple else (y,))]
        shapes = [tuple(part.shape) for part in parts]
        batch = shapes[0][:batch_dims]
        if len(batch) != batch_dims or any(shape[:batch_dims] != batch for shape in shapes):
            raise ValueError(
                f"batch_dims={batch_dims} needs that many common leading axes, but y0 has shape "
                f"{tuple(shapes) if is_tuple else shapes[0]}."
            )
        if not sum(map(math.prod, shapes)):
            raise ValueError(f"y0 is empty: its shape is {shapes[0]}.")
        inner = tuple(shape[batch_dims:] for shape in shapes)
        inexact = [
            x.dtype for x in parts if is_tensor(x) and (x.is_floating_point() or x.is_complex())
        ]
        mixed = len(inexact) == len(parts) and len({dtype.to_real() for dtype in inexact}) > 1
        paired = tuple(map(is_complex, parts))
        return cls(operations_for(parts), batch, inner, paired, is_tuple, tuple(inexact) * mixed)

    @cached_property
    def rows(self) -> int:
        return math.prod(self.batch)

    @cached_property
    def plain_shape(self) -> tuple[int, ...] | None:
        """The shape of a state that is one real array."""
        return None if self.is_tuple or self.complex[0] else self.batch + self.shapes[0]

    def parts(self, y: Any) -> Any:
        return y if self.is_tuple else (y,)

    def join(self, parts: Iterable[Any]) -> Any:
        return tuple(parts) if self.is_tuple else next(iter(parts))

    def pack(self, y: Any, what: str = "The field's result") -> Any:
        """Check a value against the state's shape, and flatten it to (n,) or (rows, n)."""
        ops, leading = self.ops, (self.rows,) if self.batch else ()
        if type(y) is np.ndarray and y.dtype is ops.dtype and y.shape == self.plain_shape:
            return y.copy().reshape(*leading, -1)
        if self.is_tuple and not (isinstance(y, tuple | list) and len(y) == len(self.shapes)):
            raise ValueError(f"{what} must be a tuple of {len(self.shapes)} parts, as y0 is.")
        pieces = []
        for part, inner, paired in zip(self.parts(y), self.shapes, self.complex, strict=True):
            recorded = getattr(part, "grad_fn", None) is not None and part.dtype is ops.dtype
            if recorded and not paired and part.shape == self.batch + inner:
                pieces.append(ops.array(part.reshape(*leading, math.prod(inner))))
                continue
            if part is None:
                raise TypeError(f"{what} is None. Is a return statement missing?")
            part, shape = as_array(part, what), self.batch + inner
            if part.shape != shape and not math.prod(part.shape) == math.prod(shape) == 1:
                raise ValueError(
                    f"{what} has shape {tuple(part.shape)}, but the state has shape {shape}."
                )
            if is_tensor(part) and ops.xp is np:
                raise TypeError(f"{what} is a tensor, but y0 is not. Give y0 as a tensor.")
            if is_complex(part) and not paired:
                raise TypeError(f"{what} is complex, but y0 is real. Give a complex y0.")
            part = part.reshape(*leading, math.prod(inner))
            if paired:
                part = part + 0j
            pieces += [ops.array(x) for x in ((part.real, part.imag) if paired else (part,))]
        if len(pieces) == 1 and getattr(pieces[0], "grad_fn", None) is not None:
            return pieces[0]
        return ops.xp.concatenate(pieces, axis=-1)  # a copy, since callables reuse their buffers

    def unpack(self, flat: Any, leading: tuple[int, ...] | None = None) -> Any:
        """The inverse of `pack`. The result's leading axes are the batch unless they are given."""
        leading = self.batch if leading is None else leading
        if not self.is_tuple and not self.complex[0]:
            return flat.reshape(leading + self.shapes[0])
        parts, start = [], 0
        for shape, paired in zip(self.shapes, self.complex, strict=True):
            size = math.prod(shape)
            part = flat[..., start : start + size]
            if paired:
                part = part + 1j * flat[..., start + size : start + 2 * size]
            parts.append(part.reshape(leading + shape))
            start += size * (1 + paired)
        if self.dtypes:
            parts = [part.to(dtype) for part, dtype in zip(parts, self.dtypes, strict=True)]
        return self.join(parts)

    def lend(self, flat: Any) -> State:
        """The state for a user's function, which is free to overwrite it."""
        return self.unpack(flat.copy() if self.ops.xp is np else flat.clone())

    def time(self, t: Scalar) -> Scalar:
        """The time as a callable gets it: float64, and in a batch shaped to broadcast with y."""
        ops = self.ops
        if not self.batch:
            return t if ops.xp is np else ops.precise(t)
        column = ops.xp.broadcast_to(ops.precise(t), (self.rows, 1))
        return column.reshape(self.batch + (1,) * len(self.shapes[0]))

    def per_row(self, value: ArrayLike, what: str) -> Array:
        """A scalar from what a callable returned, which must be one number for each row."""
        value = self.ops.precise(as_array(value, what))
        if math.prod(value.shape) == 1:
            return value.reshape((1, 1) if self.batch else ())
        if math.prod(value.shape) != self.rows:
            raise ValueError(
                f"{what} has shape {tuple(value.shape)}, but must be one number for each row of "
                f"the batch {self.batch}."
            )
        return value.reshape(self.rows, 1)


@lru_cache(maxsize=256)
def flat_layout(ops: EagerOperations, batch: tuple[int, ...], size: int) -> Layout:
    """That of one real vector in each row, which repeated solves share."""
    return Layout(ops, batch, ((size,),))
