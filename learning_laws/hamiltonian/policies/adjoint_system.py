"""Solving (shift · I − f_yᵀ) p = b, where autograd gives the products f_yᵀv.

The rows of a batch are usually independent, so the matrix has a block for each, and one batched
backward pass gives them all. That is exact however slowly a mode decays, as an LSTM's cell does
once its forget gate saturates. GMRES is cheaper for a wide state whose modes all decay fast, so it
goes first, for as many products as the blocks would cost.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from learning_laws.hamiltonian.model.parts import Parts, or_zeros, pullback
from learning_laws.hamiltonian.model.rows import Rows

_FEWEST_PRODUCTS = 30  # in which GMRES could converge
_RESTART, _MOST_PRODUCTS = 40, 8000
_MOST_ENTRIES = 2**27  # of all the blocks
_ENTRIES_AT_ONCE = 2**20  # of the vectors in one backward pass


@torch.no_grad()
def solve_adjoint(rate: Parts, state: Parts, shift: float, b: Parts) -> Parts:
    """p, or NaN if there is none. `rate` is f, with its graph from `state`."""
    system = _System(rate, state, shift)
    rows = system.rows
    storable = rows.size * rows.width <= _MOST_ENTRIES
    budget = _products_for_blocks(rows) if storable else _MOST_PRODUCTS
    target = rows.joined(b)
    solution = system.by_gmres(target, budget) if budget >= _FEWEST_PRODUCTS else None
    if solution is None:
        solution = system.by_blocks(target) if storable else target * math.nan
    return rows.parted(solution)


def _products_for_blocks(rows: Rows) -> int:
    """About how many single products take as long as forming and factoring the blocks.

    An entry costs 150 multiplications beside those of the matrix products, and a call 8 million.
    """
    entries = rows.size * rows.width
    return entries * (rows.width + 150) // (8_000_000 + entries)


class _System:
    """A vector is a tensor (rows, width) in float32 or wider, and the rows do not interact."""

    def __init__(self, rate: Parts, state: Parts, shift: float) -> None:
        self._rate, self._state, self._shift = rate, state, shift
        self.rows = Rows.one(state)
        if _products_for_blocks(self.rows) > 4:  # as many as it takes to look
            self.rows = Rows.independent(state, self._pullback)

    def by_blocks(self, b: Tensor) -> Tensor:
        chunks = self.rows.units(b).split(max(1, _ENTRIES_AT_ONCE // self.rows.size))
        columns = torch.cat(list(map(self._products, chunks)))
        blocks = columns.neg_().permute(1, 2, 0)
        blocks.diagonal(dim1=1, dim2=2).add_(self._shift)
        return torch.linalg.solve_ex(blocks, b[..., None]).result[..., 0]

    def by_gmres(self, b: Tensor, products: int) -> Tensor | None:
        """None if it does not converge. Each row is scaled, so that all are solved as closely."""
        from scipy.sparse.linalg import LinearOperator, gmres

        def product(vector: np.ndarray) -> np.ndarray:
            v = torch.from_numpy(vector).to(b.device).view(b.shape)
            return (self._shift * v - self._product(v)).cpu().numpy()

        scale = b.abs().amax(1, keepdim=True)
        if not scale.isfinite().all():
            return b * math.nan
        target = (b / scale.where(scale > 0, 1)).cpu().numpy().ravel()
        cycles = math.ceil(products / _RESTART)
        with np.errstate(all="ignore"):
            solution, failure = gmres(
                LinearOperator((target.size,) * 2, product, dtype=target.dtype),
                target,
                rtol=max(torch.finfo(dtype).eps for dtype in self.rows.dtypes) ** 0.6,
                restart=products // cycles,
                maxiter=cycles,
            )
        return None if failure else scale * torch.from_numpy(solution).to(b.device).view(b.shape)

    def _products(self, vectors: Tensor) -> Tensor:
        """f_yᵀv for each v along the first axis."""
        try:
            return self.rows.joined(self._pullback(self.rows.parted(vectors), batched=True))
        except RuntimeError:  # a backward pass that cannot be batched
            return torch.stack(list(map(self._product, vectors)))

    def _product(self, vector: Tensor) -> Tensor:
        return self.rows.joined(self._pullback(self.rows.parted(vector)))

    def _pullback(self, seeds: Sequence[Tensor], batched: bool = False) -> Parts:
        terms = zip(seeds, self._rate, strict=True)
        slopes = pullback(terms, self._state, retain_graph=True, is_grads_batched=batched)
        return or_zeros(slopes, seeds)
