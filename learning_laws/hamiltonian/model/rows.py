"""A state as rows that a map does not mix, such as the samples of a batch."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
import torch
from torch import Tensor

from learning_laws.hamiltonian.model.parts import Parts


@dataclass(frozen=True)
class Rows:
    """There is a row for each index along the `axes`, which all the parts of the state share."""

    shapes: tuple[torch.Size, ...]
    dtypes: tuple[torch.dtype, ...]
    axes: tuple[int, ...] = ()

    @classmethod
    def one(cls, state: Parts) -> "Rows":
        return cls(tuple(x.shape for x in state), tuple(x.dtype for x in state))

    @classmethod
    def independent(cls, state: Parts, linear: Callable[[Sequence[Tensor]], Parts]) -> "Rows":
        """A linear map mixes nothing along an axis if it commutes with a scaling there."""
        whole, eps = cls.one(state), max(torch.finfo(x.dtype).eps for x in state)
        probe = [_noise(x.numel(), x.dtype, x.device).view(x.shape) - 1.5 for x in state]
        image = linear(probe)

        def commutes(axis: int, length: int) -> bool:
            if length == 1 or any(x.shape[axis : axis + 1] != (length,) for x in state):
                return False
            pairs = zip(linear(_scaled(probe, axis)), _scaled(image, axis), strict=True)
            return all((x - y).norm() <= 16 * eps * y.norm() for x, y in pairs)

        axes = tuple(axis for axis, length in enumerate(state[0].shape) if commutes(axis, length))
        return cls(whole.shapes, whole.dtypes, axes)

    @cached_property
    def count(self) -> int:
        return math.prod(self.shapes[0][axis] for axis in self.axes)

    @cached_property
    def size(self) -> int:
        return sum(shape.numel() for shape in self.shapes)

    @property
    def width(self) -> int:
        return self.size // self.count

    def joined(self, parts: Sequence[Tensor]) -> Tensor:
        """(…, count, width), in float32 or wider. The parts may have more axes in front."""
        leading = parts[0].shape[: parts[0].ndim - len(self.shapes[0])]
        moved = (x.movedim(*self._moves(len(leading))) for x in parts)
        vector = torch.cat([x.reshape(*leading, self.count, -1) for x in moved], -1)
        return vector.float() if vector.itemsize < 4 else vector

    def parted(self, vector: Tensor) -> Parts:
        """The inverse of `joined`."""
        leading, parts = vector.shape[:-2], []
        pieces = vector.split([shape.numel() // self.count for shape in self.shapes], -1)
        for piece, shape, dtype in zip(pieces, self.shapes, self.dtypes, strict=True):
            order = [*self.axes, *(axis for axis in range(len(shape)) if axis not in self.axes)]
            moved = piece.reshape((*leading, *(shape[axis] for axis in order)))
            parts.append(moved.movedim(*self._moves(len(leading))[::-1]).to(dtype))
        return tuple(parts)

    def units(self, like: Tensor) -> Tensor:
        """(width, count, width): each unit vector, in every row at once."""
        identity = torch.eye(self.width, dtype=like.dtype, device=like.device)
        return identity[:, None].expand(-1, self.count, -1)

    def _moves(self, leading: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        places = tuple(range(leading, leading + len(self.axes)))
        return tuple(axis + leading for axis in self.axes), places


def _scaled(parts: Sequence[Tensor], axis: int) -> list[Tensor]:
    return [
        x * _noise(x.shape[axis], x.dtype, x.device).view(-1, *[1] * (x.ndim - axis - 1))
        for x in parts
    ]


@lru_cache(maxsize=16)
def _noise(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Fixed numbers between 1 and 2, which take nothing from the user's random stream."""
    return torch.tensor(1 + np.random.default_rng(0).random(size), dtype=dtype, device=device)
