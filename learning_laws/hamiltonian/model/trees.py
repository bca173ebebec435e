"""Samples and predictions, which may nest tensors in tuples, lists, dicts and dataclasses."""

import dataclasses
from collections.abc import Callable, MutableMapping
from copy import copy
from typing import Any, TypeVar

from torch import Tensor

Tree = TypeVar("Tree")


def map_leaves(function: Callable[[str, Any], Any], tree: Any, path: str = "") -> Any:
    """The same structure, with `function(path, leaf)` for each leaf."""
    if tree is None or isinstance(tree, Tensor):
        return function(path, tree)
    if isinstance(tree, MutableMapping):
        mapping = copy(tree)  # of its own class, whose entries may also be attributes
        for key, item in tree.items():
            mapping[key] = map_leaves(function, item, f"{path}/{key}")
        return mapping
    if isinstance(tree, tuple | list):
        items = [map_leaves(function, item, f"{path}/{k}") for k, item in enumerate(tree)]
        return getattr(tree, "_make", type(tree))(items)
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        result = copy(tree)
        for name in (field.name for field in dataclasses.fields(tree)):
            item = map_leaves(function, getattr(tree, name), f"{path}/{name}")
            object.__setattr__(result, name, item)
        return result
    return function(path, tree)


def leaves(tree: object, path: str = "") -> dict[str, Any]:
    """Each leaf by its path."""
    found: dict[str, object] = {}
    map_leaves(found.setdefault, tree, path)
    return found


def flat(tree: Any) -> list[Any]:
    """The leaves, in order."""
    if isinstance(tree, Tensor):
        return [tree]
    if type(tree) in (tuple, list):
        return [leaf for item in tree for leaf in flat(item)]
    return list(leaves(tree).values())


def snapshot(tree: Tree) -> Tree:
    """The same structure, with copies of its tensors that carry no graph."""
    return map_leaves(_copy, tree)


def _copy(_: str, x: object) -> object:
    return x.detach().clone() if isinstance(x, Tensor) else x
