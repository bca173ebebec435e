"""The band that holds the entries of a sparse matrix."""

import numpy as np

from optcontrol.backends.operations import Pattern

_REORDER_LIMIT = 40


def band_of(size: int, pattern: Pattern) -> tuple[int, int, np.ndarray | None]:
    """The diagonals below and above the main one, and each index's rank if they are reordered."""
    rows, columns = (np.append(0, indices) for indices in pattern)
    ranks = _narrower_band(size, rows, columns) if size > _REORDER_LIMIT else None
    offsets = rows - columns if ranks is None else ranks[rows] - ranks[columns]
    return int(offsets.max()), -int(offsets.min()), ranks


def _narrower_band(size: int, rows: np.ndarray, columns: np.ndarray) -> np.ndarray | None:
    """Each index's rank in the reverse Cuthill–McKee order, if that halves the band."""
    width = abs(rows - columns).max()
    if width < 8 or np.bincount(rows).max() > width:  # no order could halve it
        return None
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import reverse_cuthill_mckee

    graph = csr_array((np.ones(len(rows)), (rows, columns)), shape=(size, size))
    ranks = np.argsort(reverse_cuthill_mckee(graph))
    return ranks if 2 * abs(ranks[rows] - ranks[columns]).max() < width else None
