"""scipy's SuperLU: for an order of elimination that keeps the fill small, and to factor."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from scipy.sparse import csc_array

_ORDER = "MMD_AT_PLUS_A"  # on meshes it leaves half the fill of the default
_PIVOT_THRESHOLD, _DROPPED = 0.1, 1e-2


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


def factored(matrix: csc_array, incomplete: bool = False) -> Callable[[np.ndarray], np.ndarray]:
    """b ↦ matrix⁻¹ b, with rows exchanged as the numbers require. It is NaN if that is singular.

    An `incomplete` factorisation drops its small entries.
    """
    from scipy.sparse.linalg import spilu, splu

    order = _ORDER if matrix.diagonal().all() else "COLAMD"
    factor = partial(spilu, drop_tol=_DROPPED) if incomplete else splu
    settings = {
        "diag_pivot_thresh": _PIVOT_THRESHOLD,
        "options": {"SymmetricMode": order == _ORDER},
    }
    if np.isfinite(matrix.data).all():
        with suppress(RuntimeError):
            return factor(matrix, permc_spec=order, **settings).solve
    return lambda b: b * np.nan
