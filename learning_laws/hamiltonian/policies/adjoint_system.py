"""Solving (shift · I − f_yᵀ) p = b, where autograd gives the products f_yᵀv.

The rows of a batch are usually independent, so the matrix has a block for each, and one batched
backward pass gives them all. That is exact however slowly a mode decays, as an LSTM's cell does
once its forget gate saturates. GMRES is cheaper for a wide state whose modes all decay fast, so it
goes first, for as many products as the blocks would cost.
"""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from learning_laws.hamiltonian.model.stepping import Parts

_FEWEST_PRODUCTS = 20  # in which GMRES could converge
_RESTART, _MOST_PRODUCTS = 40, 8000
_MOST_ENTRIES = 2**27  # of all the blocks
_ENTRIES_AT_ONCE = 2**20  # of the vectors in one backward pass


@torch.no_grad()
def solve_adjoint(rate: Parts, state: Parts, shift: float, b: Parts) -> Parts:
    """p, or NaN if there is none. `rate` is f, with its graph from `state`."""
    system = _System(rate, state, shift)
    if _products_for_blocks(system.size, system.size) > 4:
        system.find_rows()
    storable = system.size * system.width <= _MOST_ENTRIES
    budget = _products_for_blocks(system.size, system.width) if storable else _MOST_PRODUCTS
    target = system.joined(b)
    solution = system.by_gmres(target, budget) if budget >= _FEWEST_PRODUCTS else None
    if solution is None:
        solution = system.by_blocks(target) if storable else target * math.nan
    return system.parted(solution)


def _products_for_blocks(size: int, width: int) -> int:
    """About how many single products take as long as forming and factoring the blocks.

    An entry costs 150 multiplications beside those of the matrix products, and a call 8 million.
    """
    entries = size * width
    return entries * (width + 150) // (8_000_000 + entries)


class _System:
    """A vector is a tensor (rows, width) in float32 or wider, and the rows do not interact."""

    def __init__(self, rate: Parts, state: Parts, shift: float) -> None:
        self._rate, self._state, self._shift = rate, state, shift
        self.size = self.width = sum(part.numel() for part in state)
        self._axes: tuple[int, ...] = ()
        self._rows = 1
        self._eps = max(torch.finfo(part.dtype).eps for part in state)

    def find_rows(self) -> None:
        """Find the axes along which f_y has no coupling, since it commutes with a scaling there."""
        first = self._state[0]
        probe = [_noise(x.numel(), x.dtype, x.device).view(x.shape) - 1.5 for x in self._state]
        image, axes = self._pullback(probe), []
        for axis, length in enumerate(first.shape):
            if length == 1 or any(x.shape[axis : axis + 1] != (length,) for x in self._state):
                continue
            found = self._pullback(_scaled(probe, axis))
            if all(
                (x - y).norm() <= 16 * self._eps * y.norm()
                for x, y in zip(found, _scaled(image, axis), strict=True)
            ):
                axes.append(axis)
        self._axes, self._rows = tuple(axes), math.prod(first.shape[axis] for axis in axes)
        self.width = self.size // self._rows

    def by_blocks(self, b: Tensor) -> Tensor:
        units = torch.eye(self.width, dtype=b.dtype, device=b.device)[:, None].expand(-1, *b.shape)
        count = max(1, _ENTRIES_AT_ONCE // max(1, self.size))
        columns = torch.cat([self._products(chunk) for chunk in units.split(count)])
        blocks = columns.neg_().permute(1, 2, 0)
        blocks.diagonal(dim1=1, dim2=2).add_(self._shift)
        return torch.linalg.solve_ex(blocks, b[..., None]).result[..., 0]

    def by_gmres(self, b: Tensor, products: int) -> Tensor | None:
        """None if it does not converge. Each row is scaled, so that all are solved as closely."""
        from scipy.sparse.linalg import LinearOperator, gmres

        def product(vector: np.ndarray) -> np.ndarray:
            v = torch.from_numpy(vector).to(b.device).view(b.shape)
            return (self._shift * v - self.joined(self._pullback(self.parted(v)))).cpu().numpy()

        scale = b.abs().amax(1, keepdim=True)
        if not scale.isfinite().all():
            return b * math.nan
        target = (b / scale.where(scale > 0, 1)).cpu().numpy().ravel()
        cycles = math.ceil(products / _RESTART)
        with np.errstate(all="ignore"):
            solution, failure = gmres(
                LinearOperator((self.size,) * 2, product, dtype=target.dtype),
                target,
                rtol=self._eps**0.6,
                restart=products // cycles,
                maxiter=cycles,
            )
        return None if failure else scale * torch.from_numpy(solution).to(b.device).view(b.shape)

    def _products(self, vectors: Tensor) -> Tensor:
        """f_yᵀv for each v along the first axis."""
        try:
            return self.joined(self._pullback(self.parted(vectors), len(vectors)), 1)
        except RuntimeError:  # a backward pass that cannot be batched
            return torch.stack([self.joined(self._pullback(self.parted(v))) for v in vectors])

    def _pullback(self, seeds: Sequence[Tensor], batch: int = 0) -> Parts:
        pairs = [(f, v) for f, v in zip(self._rate, seeds, strict=True) if f.requires_grad]
        slopes: Sequence[Tensor | None] = [None] * len(seeds)
        if pairs:
            rates, used = zip(*pairs, strict=True)
            slopes = torch.autograd.grad(
                rates, self._state, used, True, allow_unused=True, is_grads_batched=bool(batch)
            )
        pulled = zip(slopes, seeds, strict=True)
        return tuple(torch.zeros_like(v) if slope is None else slope for slope, v in pulled)

    def joined(self, parts: Sequence[Tensor], leading: int = 0) -> Tensor:
        sources = tuple(axis + leading for axis in self._axes)
        places = tuple(range(leading, leading + len(sources)))
        rows = [
            x.movedim(sources, places).reshape(*x.shape[:leading], self._rows, -1) for x in parts
        ]
        vector = torch.cat(rows, -1)
        return vector.float() if vector.itemsize < 4 else vector

    def parted(self, vector: Tensor) -> Parts:
        leading = vector.shape[:-2]
        sources = tuple(axis + len(leading) for axis in self._axes)
        places = tuple(range(len(leading), len(leading) + len(sources)))
        pieces = vector.split([x.numel() // self._rows for x in self._state], -1)
        parts = []
        for piece, x in zip(pieces, self._state, strict=True):
            order = [*self._axes, *(axis for axis in range(x.ndim) if axis not in self._axes)]
            shape = (*leading, *(x.shape[axis] for axis in order))
            parts.append(piece.reshape(shape).movedim(places, sources).to(x.dtype))
        return tuple(parts)


def _scaled(parts: Sequence[Tensor], axis: int) -> list[Tensor]:
    return [
        x * _noise(x.shape[axis], x.dtype, x.device).view(-1, *[1] * (x.ndim - axis - 1))
        for x in parts
    ]


@lru_cache(maxsize=16)
def _noise(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Fixed numbers between 1 and 2, which take nothing from the user's random stream."""
    return torch.tensor(1 + np.random.default_rng(0).random(size), dtype=dtype, device=device)
