"""`x[mask]` for a traced mask, whose length is not known while tracing."""

from __future__ import annotations

import operator
from collections.abc import Callable

import numpy as np

from optcontrol._core.errors import TracingError
from optcontrol.graph.from_callable.recording import current
from optcontrol.graph.from_callable.terms import recorded
from optcontrol.graph.from_callable.values import (
    Array,
    Held,
    Places,
    as_array,
    elementwise,
    refusal,
)
from optcontrol.graph.nodes import Node

_UNKNOWN_LENGTH = "makes an array whose length depends on the time or the state"


class Selection:
    """It computes with all the elements, and applies the mask when they are stored or summed."""

    __array_ufunc__ = None
    __array__ = __bool__ = __len__ = __iter__ = __getitem__ = refusal(_UNKNOWN_LENGTH)

    def __init__(self, values: Array, mask: Array) -> None:
        self._values, self._mask = values, mask

    def sum(self, axis: None = None, out: None = None) -> Held:
        return elementwise("where", np.where, self._mask, self._values, 0.0).sum()

    def mean(self, axis: None = None, dtype: None = None, out: None = None) -> Held:
        return self.sum() / self._mask.sum()


def _masked(array: Array, key: Held) -> tuple[Array, Array]:
    """For one traced mask among plain integers and slices: a view, and the mask on its axes."""
    items = [x.mask if isinstance(x, Places) else x for x in (key if type(key) is tuple else [key])]
    others = [k for k, x in enumerate(items) if type(x) not in (int, slice)]
    if len(others) == 1 and type(mask := items[others[0]]) is Array and mask.boolean:
        before, after = items[: others[0]], items[others[0] + 1 :]
        view = array[(*before, *[slice(None)] * mask.ndim, *after, ...)]
        first = sum(type(x) is slice for x in before)
        if view.shape[first:][: mask.ndim] == mask.shape:
            rest = view.ndim - first - mask.ndim
            return view, mask[(..., *[None] * rest)] if rest else mask
    raise TracingError("it indexes an array by the time or the state")


def selected(array: Array, key: Held) -> Selection:
    view, mask = _masked(array, key)
    if mask.shape != view.shape:
        raise TracingError(f"it {_UNKNOWN_LENGTH}")
    return Selection(Array(recorded(view.read())), Array(recorded(mask.read())))


def assigned(array: Array, key: Held, value: Held) -> Array:
    """What the array holds after `array[key] = value`."""
    result: Array = array.copy()
    view, mask = _masked(result, key)
    view[...] = elementwise("where", np.where, mask, whole(value, mask), view)
    return result


def whole(x: Held, mask: Array) -> Held:
    """What a scalar, or a selection by this mask, gives for every element."""
    if type(x) is not Selection:
        if not as_array(x).shape:
            return x
    elif x._mask.shape == mask.shape:
        first, second = (recorded(each.read()).value for each in (x._mask, mask))
        assert isinstance(first, Node)
        assert isinstance(second, Node)
        if _equal(first, second):
            return x._values
    raise TracingError(f"it {_UNKNOWN_LENGTH}")


def _equal(a: Node, b: Node) -> bool:
    """Whether they are the same formula of the same numbers."""
    if a is b:
        return True
    if (a.op, a.size, len(a.args)) != (b.op, b.size, len(b.args)):
        return False
    if a.op == "data":
        data = current.get().data()
        return np.array_equal(data[a.start :][: a.size], data[b.start :][: b.size])
    return a.detail == b.detail and all(map(_equal, a.args, b.args))


def mapped(function: Callable[..., Held], *arguments: Held) -> Selection:
    """An elementwise function of selections and scalars."""
    mask = next(x._mask for x in arguments if type(x) is Selection)
    return Selection(function(*(whole(x, mask) for x in arguments)), mask)


def _forward(name: str) -> Callable[..., Selection]:
    return lambda *arguments: mapped(getattr(operator, f"__{name}__"), *arguments)


def _in_place(name: str) -> Callable[[Selection, Held], Selection]:
    def method(self: Selection, other: Held) -> Selection:
        self._values = _forward(name)(self, other)._values
        return self

    return method


for _name in ("add", "sub", "mul", "truediv", "pow", "mod"):
    setattr(Selection, f"__{_name}__", _forward(_name))
    setattr(Selection, f"__r{_name}__", lambda a, b, name=_name: _forward(name)(b, a))
    setattr(Selection, f"__i{_name}__", _in_place(_name))
for _name in ("neg", "abs", "lt", "le", "gt", "ge", "eq", "ne"):
    setattr(Selection, f"__{_name}__", _forward(_name))
