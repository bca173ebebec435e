"""The Jacobian options of `solve_ivp`. Only a function that runs eagerly needs them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from optcontrol.compat.scipy.arguments import Function, with_args
from optcontrol.linalg.differences import SparseDifferences
from optcontrol.linalg.sparse import is_sparse
from optcontrol.systems.layout import FLOAT64

if TYPE_CHECKING:
    from numpy.typing import ArrayLike


def check_shape(name: str, matrix: ArrayLike, size: int) -> None:
    if (shape := np.shape(matrix)) != (size, size):
        raise ValueError(
            f"`{name}` is expected to have shape {(size, size)}, but actually has {shape}."
        )


def eager_jacobian(
    field: Function, y0: np.ndarray, args: tuple[object, ...], options: dict[str, Any]
) -> Function | None:
    """`jacobian=` for `solve`. A Jacobian packed by bands gives way to differences on the band."""
    jac, pattern = options.get("jac"), options.get("jac_sparsity")
    lower, upper = options.get("lband"), options.get("uband")
    if lower is not None or upper is not None:
        from scipy.sparse import diags_array

        offsets = range(-min(lower or 0, len(y0) - 1), min(upper or 0, len(y0) - 1) + 1)
        pattern = diags_array([1.0] * len(offsets), offsets=offsets, shape=(len(y0), len(y0)))
    elif callable(jac):
        return with_args(jac, args)
    elif jac is not None:
        constant = jac if is_sparse(jac) else np.asarray(jac)
        return lambda t, y: constant
    if pattern is None or y0.dtype.kind == "c":
        return None
    differences = SparseDifferences(pattern)
    return lambda t, y: differences(FLOAT64, lambda x: np.array(field(t, x.copy()), float), y)
