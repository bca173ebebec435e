"""The Jacobian options of `solve_ivp`. Only a function that runs eagerly needs them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from optcontrol.compat.scipy.arguments import with_args
from optcontrol.linalg.sparse import is_sparse

if TYPE_CHECKING:
    from numpy.typing import ArrayLike


def check_shape(name: str, matrix: ArrayLike, size: int) -> None:
    if (shape := np.shape(matrix)) != (size, size):
        raise ValueError(
            f"`{name}` is expected to have shape {(size, size)}, but actually has {shape}."
        )


def eager_options(size: int, args: tuple[object, ...], options: dict[str, Any]) -> dict[str, Any]:
    """Those for `solve`. A Jacobian packed by bands gives way to differences on the band."""
    jac, lower, upper = map(options.get, ("jac", "lband", "uband"))
    if lower is not None or upper is not None:
        from scipy.sparse import diags_array

        offsets = range(-min(lower or 0, size - 1), min(upper or 0, size - 1) + 1)
        return {
            "jac_sparsity": diags_array([1.0] * len(offsets), offsets=offsets, shape=(size, size))
        }
    if jac is None:
        return {"jac_sparsity": options.get("jac_sparsity")}
    if callable(jac):
        return {"jacobian": with_args(jac, args)}
    constant = jac if is_sparse(jac) else np.asarray(jac)
    return {"jacobian": lambda t, y: constant}
