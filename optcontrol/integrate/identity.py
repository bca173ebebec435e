"""What a traced stepper depends on, so that its kernel is reused only while that is unchanged."""

from __future__ import annotations

import dis
from collections.abc import Hashable, Iterator
from dataclasses import fields, is_dataclass
from functools import lru_cache
from numbers import Number
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from optcontrol.steppers.base import Stepper
from optcontrol.steppers.registry import STEPPERS

_BUILT_IN = frozenset(map(id, STEPPERS.values()))


def identity(stepper: Stepper) -> Any:
    """Its class, its attributes, and the numbers that its methods read from outside."""
    if id(stepper) in _BUILT_IN:
        return id(stepper)
    return _snapshot(stepper)


def _snapshot(value: Any, depth: int = 8) -> Any:
    """A hashable copy of a value, through containers, arrays and the attributes of objects."""
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, dict):
        value = list(value.items())
    if isinstance(value, list | tuple):
        return tuple(_snapshot(item, depth) for item in value)
    if depth and (isinstance(value, Stepper) or _is_data(value)) and hasattr(value, "__dict__"):
        names = [field.name for field in fields(value)] if is_dataclass(value) else vars(value)
        shared = [
            name for kind in type(value).__mro__ for name, x in vars(kind).items() if _is_data(x)
        ]
        attributes = [
            (name, getattr(value, name)) for name in (*names, *shared) if name[:2] != "__"
        ]
        return type(value), _snapshot([attributes, *_outside_numbers(type(value))], depth - 1)
    return value if isinstance(value, Hashable) else repr(value)


def _is_data(value: Any) -> bool:
    return not (callable(value) or hasattr(value, "__get__") or isinstance(value, ModuleType))


def _outside_numbers(kind: type) -> Iterator[Any]:
    for method, names in _outside_names(kind):
        cells = dict(zip(method.__code__.co_freevars, method.__closure__ or (), strict=True))
        for name in names:
            value = cells[name].cell_contents if name in cells else method.__globals__.get(name)
            if isinstance(value, Number | np.ndarray | tuple):
                yield value


@lru_cache(maxsize=256)
def _outside_names(kind: type) -> list[tuple[FunctionType, list[str]]]:
    """The methods that a user wrote, each with the outside names that it only reads."""
    found = []
    for owner in kind.__mro__ if issubclass(kind, Stepper) else ():
        for name, method in vars(owner).items():
            own = not (owner.__module__.startswith("optcontrol.") or name.startswith("__"))
            if own and isinstance(method, FunctionType):
                uses = list(_instructions(method.__code__))
                read = {x.argval for x in uses if x.opname == "LOAD_GLOBAL"}
                written = {x.argval for x in uses if x.opname in ("STORE_GLOBAL", "STORE_DEREF")}
                found.append((method, sorted(read.union(method.__code__.co_freevars) - written)))
    return found


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _instructions(inner)
