"""scipy's SuperLU: for an order of elimination that keeps the fill small, and to factor."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from scipy.sparse import csc_array

_ORDER = "MMD_AT_PLUS_A"  # on meshes it leaves half the fill of the default
_PIVOT_THRESHOLD = 0.1


def minimum_degree(graph: csc_array) -> np.ndarray:
    """The vertices of a symmetric pattern in Liu's multiple minimum degree order.

    Those with very many neighbours would make the search quadratic, and are simply put last.
    """
    from scipy.sparse import diags_array
    from scipy.sparse.linalg import spilu

    degrees = np.diff(graph.indptr)
    crowded = degrees > 10 * len(degrees) ** 0.5
    if not len(others := np.flatnonzero(~crowded)):
        return np.arange(len(degrees))
    # The order comes only with a factorisation. One that drops every entry costs next to nothing.
    dominant = (graph != 0)[others][:, others] + diags_array(10.0 + 10 * degrees[others])
    options = {"SymmetricMode": True}
    ranks = spilu(dominant.tocsc(), 0.9, 1, permc_spec=_ORDER, options=options).perm_c
    return np.append(others[np.argsort(ranks)], np.flatnonzero(crowded))


def factored(matrix: csc_array) -> Callable[[np.ndarray], np.ndarray]:
    """b ↦ matrix⁻¹ b, with rows exchanged as the numbers require. It is NaN if that is singular."""
    from scipy.sparse.linalg import splu

    if np.isfinite(matrix.data).all():
        order = _ORDER if matrix.diagonal().all() else "COLAMD"
        options = {"SymmetricMode": order == _ORDER}
        try:
            return splu(matrix, order, _PIVOT_THRESHOLD, options=options).solve
        except RuntimeError:
            pass
    return lambda b: b * np.nan
