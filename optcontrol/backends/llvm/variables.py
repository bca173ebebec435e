"""Values that pass through branches and loops, and so live in memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from optcontrol.backends.llvm.emitter import Array, Emitter
from optcontrol.backends.llvm.linear.dense import DenseMatrix
from optcontrol.backends.llvm.values import Mask
from optcontrol.backends.llvm.vectors import UNROLL_LIMIT, Looped, Operand, Vector, components
from optcontrol.backends.operations import Lasting, Tree, leaves, map_tree


class Variable(Lasting[Tree]):
    """Memory for nested tuples of values shaped like an example.

    `place(size)` returns the array and the offset in it for each leaf in turn; by default they
    are new.
    """

    def __init__(
        self,
        emitter: Emitter,
        example: Tree,
        place: Callable[[int], tuple[Array, int]] | None = None,
    ) -> None:
        self._emitter, self._example, self._own = emitter, example, place is None
        self._region = emitter.regions[-1]
        self._places: list[Any] = []
        for leaf in leaves(example):
            size = leaf.size if isinstance(leaf, Vector) else 1
            if isinstance(leaf, DenseMatrix):
                self._places.append(leaf.blank())
            elif place:
                self._places.append(place(size))
            else:
                self._places.append((Array.allocate(emitter, size, size <= UNROLL_LIMIT), 0))

    def load(self) -> Tree:
        places = iter(self._places)

        def read(example: Operand | DenseMatrix) -> Operand | DenseMatrix:
            if isinstance(example, DenseMatrix):
                return next(places)
            array, start = next(places)
            if isinstance(example, Looped) and self._own:
                return _Held(array, example.size, self._region)
            if isinstance(example, Vector):
                return Vector.read(array, example.size, start)
            return array[start] != 0 if isinstance(example, Mask | bool) else array[start]

        return map_tree(read, self._example)

    def store(self, tree: Tree) -> Variable[Tree]:
        vectors: list[tuple[Vector, Array]] = []
        for leaf, place in zip(leaves(tree), self._places, strict=True):
            if isinstance(leaf, Vector):
                vectors.append((leaf, place[0].after(place[1]) if place[1] else place[0]))
            elif isinstance(leaf, DenseMatrix):
                if leaf is not place:
                    place.clear().add(leaf)
            elif isinstance(leaf, Mask | bool):
                place[0][place[1]] = self._emitter.where(leaf, 1.0, 0.0)
            else:
                place[0][place[1]] = leaf
        store_vectors(vectors)
        return self


class _Held(Looped):
    """A long vector in memory that is its alone, and was set aside in this region."""

    def __init__(self, array: Array, size: int, region: object) -> None:
        super().__init__(array.emitter, size, lambda i, _: array[i])
        self.array, self.region = array, region

    def in_memory(self) -> Array:
        return self.array


def store_vectors(pairs: Sequence[tuple[Vector, Array]]) -> None:
    """Vectors may be expressions in the old contents: one loop reads and writes them all."""
    moved = [(x, array) for x, array in pairs if not (isinstance(x, _Held) and x.array is array)]
    for size in dict.fromkeys(x.size for x, _ in moved):
        vectors, arrays = zip(*(pair for pair in moved if pair[0].size == size), strict=True)
        for i, values in components(vectors):
            for array, value in zip(arrays, values, strict=True):
                array[i] = value


def branched(emitter: Emitter, mask: Mask, compute: Callable[[], Tree], otherwise: Tree) -> Tree:
    """What `compute` gives if the mask holds in any lane, and else `otherwise`.

    A long vector is written on only one of the two ways, and not at all if both give the same.
    One that already lies in a variable of the branch stays there.
    """
    olds, around = leaves(otherwise), list(emitter.regions)
    short = tuple(x for x in olds if not isinstance(x, Looped))
    variable = Variable(emitter, short).store(short)
    changed: dict[int, Array] = {}
    with emitter.branch(taken := emitter.any(mask)):
        news = leaves(compute())
        variable.store(
            tuple(x for x, old in zip(news, olds, strict=True) if not isinstance(old, Looped))
        )
        for k, (new, old) in enumerate(zip(news, olds, strict=True)):
            if isinstance(old, Looped) and new is not old:
                inside = isinstance(new, _Held) and not any(new.region is x for x in around)
                stays = inside and new.array not in changed.values()
                changed[k] = new.array if stays else old.allocate()
        store_vectors([(news[k], array) for k, array in changed.items()])
    if changed:
        with emitter.branch(emitter.builder.not_(taken)):
            store_vectors([(olds[k], array) for k, array in changed.items()])
    held = {k: _Held(array, olds[k].size, around[-1]) for k, array in changed.items()}
    loaded = iter(variable.load())
    results = (
        held.get(k, x) if isinstance(x, Looped) else next(loaded) for k, x in enumerate(olds)
    )
    return map_tree(lambda _: next(results), otherwise)
