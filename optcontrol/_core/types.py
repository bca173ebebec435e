"""Names for the kinds of argument that recur. Importing them loads neither torch nor sympy."""

from typing import TYPE_CHECKING, TypeAlias

import numpy as np

if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

    import numpy.typing as npt
    import sympy as sp
    from torch import Tensor

Floats: TypeAlias = float | np.ndarray
"""A number, or a numpy array of them."""
Array: TypeAlias = "np.ndarray | Tensor"
ArrayLike: TypeAlias = "npt.ArrayLike"
"""A number, an array, a tensor or a nested sequence of those."""
State: TypeAlias = "Array | tuple[Array, ...]"
"""A state in the user's shape: one array, or one for each of its parts."""
ExprLike: TypeAlias = "sp.Basic | float"
Key: TypeAlias = "sp.Basic | str"
"""A symbol, a function of time, or the name of either."""
StateLike: TypeAlias = "ArrayLike | tuple[ArrayLike, ...] | Mapping[Key, ArrayLike]"
"""A state as it may be given: whole, in parts, or by symbol."""
Span: TypeAlias = "Sequence[ArrayLike] | Array"
"""The start and the end of a solve, each one number or one for each row."""
