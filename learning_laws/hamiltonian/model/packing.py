"""A sample of any common type as named tensors, which is all that a checkpoint holds."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from learning_laws.hamiltonian.model.parts import Memory

_ARRAYS = {"tensor": Tensor, "array": np.ndarray, "scalar": np.generic}
_SEQUENCES = {"tuple": tuple, "list": list}

# A checkpoint names a class, but never imports one: only those met in a sample are rebuilt.
_RECORDS: WeakValueDictionary[str, type] = WeakValueDictionary()


def pack(value: object, name: str) -> Memory:
    """A tensor is itself and None is nothing. Anything else is its arrays and a JSON outline."""
    if value is None or isinstance(value, Tensor):
        return {} if value is None else {name: value.detach()}
    tensors: Memory = {}

    def outline(x: Any) -> list[Any]:
        if kind := next((k for k, cls in _ARRAYS.items() if isinstance(x, cls)), None):
            key = f"{name}/{len(tensors)}"
            tensors[key] = x.detach() if kind == "tensor" else torch.from_numpy(np.array(x))
            return [kind, key]
        if x is None or isinstance(x, int | float | str):
            return ["value", x]
        if isinstance(x, Mapping):
            return ["dict", [[outline(key), outline(item)] for key, item in x.items()]]
        if type(x) in _SEQUENCES.values():
            return [type(x).__name__, [outline(item) for item in x]]
        record = f"{type(x).__module__}.{type(x).__qualname__}"
        content = {field: outline(getattr(x, field)) for field in _fields(x)}
        _RECORDS[record] = type(x)
        return [record, content]

    text = bytearray(json.dumps(outline(value)).encode())
    return tensors | {f"{name}/outline": torch.frombuffer(text, dtype=torch.uint8)}


def unpack(memory: Memory, name: str) -> Any:
    """The inverse of `pack`."""
    if f"{name}/outline" not in memory:
        return memory.get(name)

    def built(kind: str, content: Any) -> Any:
        if kind == "tensor":
            return memory[content]
        if kind in _ARRAYS:
            return memory[content].numpy(force=True)[() if kind == "scalar" else ...]
        if kind == "value":
            return content
        if kind == "dict":
            return {built(*key): built(*item) for key, item in content}
        if kind in _SEQUENCES:
            return _SEQUENCES[kind](built(*item) for item in content)
        if kind not in _RECORDS:
            raise ValueError(f"The saved learner holds a {kind}, but no sample since has had one.")
        return _RECORDS[kind](**{field: built(*item) for field, item in content.items()})

    return built(*json.loads(bytes(memory[f"{name}/outline"].tolist())))


def _fields(record: object) -> list[str]:
    if dataclasses.is_dataclass(record):
        return [field.name for field in dataclasses.fields(record) if field.init]
    if isinstance(record, tuple) and hasattr(record, "_fields"):
        return list(record._fields)
    raise TypeError(
        f"The learner cannot keep a {type(record).__name__}, but only tensors, arrays, numbers, "
        "text or None, alone or in tuples, lists, dicts and dataclasses. RecedingHorizon keeps the "
        "last samples, and other policies keep none."
    )
