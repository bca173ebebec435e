"""Elements of nodes kept in float64 arrays, as the payloads of NaNs.

numpy moves such a box about as it does any number. So views, indexing, assignment and every
function that only rearranges an array work on traced values exactly as they do on plain ones.
"""

from __future__ import annotations

import sys
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from optcontrol.graph.from_callable.recording import check_size, current
from optcontrol.graph.nodes import Node, Table, concat, element, take

# A negative quiet NaN with a bit that no CPU sets, then the node's number and the element's index.
_BOX, _INDEX_BITS = 0xFFFC << 48, 24
_INDEX = 2**_INDEX_BITS - 1
_PLAIN = np.uint64(_BOX - 1)
_MOST_REMEMBERED = 2**14  # elements


def boxed(node: Node) -> np.ndarray:
    """A flat, read-only array with a box for each element."""
    recording = current.get()
    number = recording.box_numbers.setdefault(node, len(recording.boxed))
    if number == len(recording.boxed):
        recording.boxed.append(node)
    return (_boxes if node.size <= _MOST_REMEMBERED else _boxes.__wrapped__)(number, node.size)


@lru_cache(maxsize=2048)
def _boxes(number: int, size: int) -> np.ndarray:
    cells = (np.arange(size, dtype=np.uint64) + (_BOX + (number << _INDEX_BITS))).view(float)
    cells.flags.writeable = False
    return cells


def unboxed_scalar(cell: np.float64) -> Node | None:
    """The element in a cell, if that is a box."""
    if cell == cell or (bits := int.from_bytes(cell.tobytes(), sys.byteorder) - _BOX) < 0:
        return None
    return element(current.get().boxed[bits >> _INDEX_BITS], bits & _INDEX)


def has_boxes(cells: np.ndarray) -> bool:
    if cells.dtype == complex:
        return has_boxes(cells.real) or has_boxes(cells.imag)
    return cells.dtype == float and bool(np.count_nonzero(cells.view(np.uint64) > _PLAIN))


class _Gather(NamedTuple):
    numbers: list[int]
    """Those of the nodes that the boxes refer to, in the order in which they first do."""
    indices: list[Table]
    """The elements that are taken from each."""
    plain: np.ndarray
    """Where the cells are plain numbers, which follow the elements."""
    order: Table | None


def unboxed(cells: np.ndarray) -> Node | None:
    """The flat vector in a float64 array, if that has any boxes."""
    pattern = np.maximum(cells.view(np.uint64), _PLAIN).tobytes()
    gather = (_gather if cells.size <= _MOST_REMEMBERED else _gather.__wrapped__)(pattern)
    if gather is None:
        return None
    recording = current.get()
    parts = list(map(take, map(recording.boxed.__getitem__, gather.numbers), gather.indices))
    if len(gather.plain):
        parts.append(recording.vector(cells.take(gather.plain)))
    return concat(parts) if gather.order is None else take(concat(parts), gather.order)


@lru_cache(maxsize=512)
def _gather(pattern: bytes) -> _Gather | None:
    bits = np.frombuffer(pattern, np.uint64)
    is_box = bits > _PLAIN
    if not is_box.any():
        return None
    check_size(len(bits))
    payloads = (bits - _BOX).view(np.int64)
    numbers = payloads >> _INDEX_BITS
    if is_box.all() and (numbers == numbers[0]).all():
        return _Gather([int(numbers[0])], [Table(payloads & _INDEX)], np.empty(0, int), None)
    places = np.flatnonzero(is_box)
    places = places[np.argsort(numbers[places], kind="stable")]
    groups = np.split(places, np.flatnonzero(np.diff(numbers[places])) + 1)
    groups.sort(key=lambda group: group[0])
    plain = np.flatnonzero(~is_box)
    return _Gather(
        [int(numbers[group[0]]) for group in groups],
        [Table(payloads[group] & _INDEX) for group in groups],
        plain,
        Table(np.argsort(np.concatenate([*groups, plain]))),
    )
