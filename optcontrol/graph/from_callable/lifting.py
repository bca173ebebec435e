"""The stand-in for each object that a traced function reaches outside itself.

Numbers stay as they are. Containers and arrays become read-only, the user's own functions are
rebuilt around stand-ins, and known functions of the libraries are replaced. Anything else refuses
to be used, so no side effect can happen.
"""

from __future__ import annotations

import builtins
import linecache
import sys
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator
from enum import Enum, EnumType, IntEnum
from functools import partial
from inspect import getattr_static
from pathlib import PurePath
from types import (
    CellType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np

from optcontrol._core.errors import TracingError
from optcontrol.graph.from_callable import arrays, libraries, scalars
from optcontrol.graph.from_callable.algebra import Sparse
from optcontrol.graph.from_callable.branches import UnlikeResultsError, explore
from optcontrol.graph.from_callable.bytecode import scan
from optcontrol.graph.from_callable.recording import current
from optcontrol.graph.from_callable.values import (
    Array,
    Held,
    Scalar,
    as_array,
    moved,
    original,
    plain,
    refusal,
)

BY_TYPE: dict[type, Callable[[Any], Held]] = {}
"""How to make the stand-ins for instances of further classes."""

_IMMUTABLE = frozenset(
    {int, float, bool, complex, str, bytes, type(None), slice, range, type(...), np.float64}
)
_LIBRARIES = frozenset({*sys.stdlib_module_names, "numpy", "scipy", "sympy", "torch", "pandas"})
_MISSING = object()


class LocatedError(TracingError):
    """Its message names the line."""


def lift(x: object) -> Held:
    if type(x) in _IMMUTABLE:
        return x
    if (known := _STAND_INS.get(id(x))) is not None:
        return known
    lifted = current.get().lifted
    if (found := lifted.get(id(x))) is None:
        found = lifted[id(x)] = x, _stand_in(x)
    return found[1]


def _stand_in(x: Any) -> Held:
    kind = type(x)
    if kind is ModuleType:
        return _Instance(x)
    if kind is np.ndarray and x.dtype.kind in "biufc":
        view = x.view()
        view.flags.writeable = False
        return Array(view, frozen=True)
    if kind in (tuple, list, set, frozenset):
        return (tuple if kind is tuple else _List if kind is list else _Set)(map(lift, x))
    if kind in (dict, OrderedDict, defaultdict, MappingProxyType):  # a missing key is an error
        return _Dict(zip(map(lift, x), map(lift, x.values()), strict=True))
    if kind is MethodType:
        return partial(lift(x.__func__), lift(x.__self__))
    if kind is partial:
        return partial(lift(x.func), *lift(x.args), **lift(x.keywords))
    if kind is FunctionType and _is_own(x):
        return _function(x)
    if kind in BY_TYPE:
        return BY_TYPE[kind](x)
    if isinstance(x, np.number | np.bool_ | np.dtype) or (
        isinstance(x, type) and x.__module__ == "builtins" and issubclass(x, Exception)
    ):
        return x
    if kind is np.vectorize and x.signature is None and not x.excluded and _are_floats(x.otypes):
        return partial(arrays.vectorized, lift(x.pyfunc))
    if kind.__bases__ == (IntEnum,) and not _has_code(kind):
        return x
    return libraries.stand_in(x) or _Instance(x)


def _are_floats(types: Iterable[str] | None) -> bool:
    return [np.dtype(kind) for kind in types or ()] == [float]


def _is_own(function: FunctionType) -> bool:
    """Judged by its globals, since `functools.wraps` copies `__module__`."""
    return str(function.__globals__.get("__name__")).partition(".")[0] not in _LIBRARIES


def _has_code(kind: type) -> bool:
    """Whether the user gave an enumeration or a named tuple methods or properties."""
    functions = (
        getattr(x, "fget", getattr(x, "__func__", x))
        for name, x in vars(kind).items()
        if name != "__new__"
    )
    return any(isinstance(x, FunctionType) and _is_own(x) for x in functions)


class _List(list[Held]):
    append = extend = insert = remove = pop = clear = sort = reverse = refusal(
        "changes a list outside the function"
    )
    __setitem__ = __delitem__ = __iadd__ = __imul__ = append

    def __getitem__(self, key: Held) -> Held:
        return as_array(self)[key] if type(key) is Scalar else super().__getitem__(key)


class _Set(frozenset[Held]):
    __ior__ = __iand__ = __isub__ = __ixor__ = refusal("changes a set outside the function")


class _Dict(dict[Held, Held]):
    pop = popitem = clear = update = setdefault = refusal("changes a dict outside the function")
    __setitem__ = __delitem__ = __ior__ = pop


class _Instance:
    """Gives stand-ins for an object's attributes, as far as reading them runs no unknown code."""

    __slots__ = ("_Instance__object", "__dict__")

    def __init__(self, x: object) -> None:
        self.__object = x

    @staticmethod
    def object_of(x: Held) -> Held:
        return x.__object if type(x) is _Instance else x

    def __getattr__(self, name: str) -> Held:
        x = self.__object
        if name.startswith("__"):
            raise AttributeError(name)
        if type(x) is ModuleType:
            value = vars(self)[name] = lift(getattr(x, name))
            return value
        if isinstance(x, EnumType) and name in x.__members__:
            return lift(x[name])
        if isinstance(x, Enum) and name in ("name", "value"):
            name = f"_{name}_"
        kinds = x.__mro__ if isinstance(x, type) else type(x).__mro__
        if not isinstance(x, type) and isinstance(type(x).__getattribute__, FunctionType):
            raise TracingError(f"it reads {name} of a {type(x).__name__}")
        found = next((vars(kind)[name] for kind in kinds if name in vars(kind)), _MISSING)
        if isinstance(found, property) and not isinstance(x, type):
            return lift(found.fget)(self)
        own = {} if isinstance(x, type) else getattr(x, "__dict__", {})
        if name in own and not hasattr(type(found), "__set__"):
            value = lift(own[name])
        elif isinstance(found, FunctionType):
            value = lift(found) if isinstance(x, type) else partial(lift(found), self)
        elif isinstance(found, staticmethod | classmethod | MemberDescriptorType) or (
            isinstance(x, tuple) and name in getattr(x, "_fields", ())
        ):
            value = lift(getattr(x, name))
        elif found is not _MISSING and not hasattr(type(found), "__get__"):
            value = lift(found)
        else:
            raise TracingError(f"it uses {name} of a {type(x).__name__}")
        vars(self)[name] = value
        return value

    def __special(self, name: str, otherwise: str) -> Held:
        x = self.__object
        method = getattr(type(x), name, None)
        if isinstance(method, FunctionType) and type(stand_in := lift(method)) is not _Instance:
            return partial(stand_in, self)
        if isinstance(x, tuple) and method is getattr(tuple, name, _MISSING):  # a named tuple
            return getattr(tuple(map(lift, x)), name)
        raise TracingError(f"it {otherwise} {getattr(x, '__name__', None) or type(x).__name__}")

    def __call__(self, *arguments: Held, **options: Held) -> Held:
        x = self.__object
        if (
            type(x) is type
            and x.__bases__ == (tuple,)
            and hasattr(x, "_fields")
            and not _has_code(x)
        ):
            defaults = lift(x._field_defaults)  # type: ignore[attr-defined]
            rest = {k: defaults[k] for k in x._fields[len(arguments) :] if k in defaults}
            return x(*arguments, **rest | options)  # a named tuple
        return self.__special("__call__", "calls")(*arguments, **options)

    def __getitem__(self, key: Held) -> Held:
        if self.__object is np.r_:
            return _concatenated(key)
        return self.__special("__getitem__", "indexes a")(key)

    def __iter__(self) -> Iterator[Held]:
        return iter(self.__special("__iter__", "loops over a")())

    def __len__(self) -> int:
        return int(self.__special("__len__", "takes the length of a")())

    def __bool__(self) -> bool:
        kind = type(self.__object)
        if hasattr(kind, "__bool__"):
            return bool(self.__special("__bool__", "tests a")())
        return not hasattr(kind, "__len__") or len(self) > 0

    def __eq__(self, other: object) -> bool:
        if type(self.__object).__eq__ is not object.__eq__:
            raise TracingError(f"it compares a {type(self.__object).__name__}")
        return self is other

    __hash__ = object.__hash__
    __repr__ = __str__ = __format__ = refusal("turns an object into text")


class _Super:
    """Stands for `super()`, and finds the methods and properties of the classes further on."""

    def __init__(self, *arguments: Held) -> None:
        if not arguments:
            frame = sys._getframe(1)
            arguments = frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]]
        kind, self.__instance = arguments
        kinds = type(_Instance.object_of(self.__instance)).__mro__
        self.__kinds = kinds[kinds.index(_Instance.object_of(kind)) + 1 :]

    def __getattr__(self, name: str) -> Held:
        found = next((vars(kind)[name] for kind in self.__kinds if name in vars(kind)), None)
        if isinstance(found, property):
            return lift(found.fget)(self.__instance)
        if not isinstance(found, FunctionType):
            raise TracingError(f"it uses {name} of super()")
        return partial(lift(found), self.__instance)


def _concatenated(key: Held) -> Held:
    items = key if type(key) is tuple else (key,)
    if any(isinstance(item, slice | str) for item in items):
        return moved(np.r_.__getitem__, plain(key))
    return moved(np.concatenate, [moved(np.atleast_1d, item) for item in items])


def _isinstance(x: Held, kinds: Held) -> bool:
    if type(x) is Scalar or (type(x) is Array and not x.frozen):
        raise TracingError("it asks for the type of the time or the state")
    x = x.cells if type(x) is Array else x.matrix if type(x) is Sparse else x
    given = kinds if type(kinds) is tuple else (kinds,)
    real: dict[int, Any] = {id(stand_in): own for own, stand_in in current.get().lifted.values()}
    classes: Any = tuple(real.get(id(k), original(k)) for k in given)
    return isinstance(real.get(id(x), x), classes)


def _callable(x: Held) -> bool:
    return callable(_Instance.object_of(x))


def _getattr(x: Held, name: str, *default: Held) -> Held:
    if type(x) is not _Instance or name.startswith("__"):
        raise TracingError(f"it looks for {name} by its name")
    return default[0] if default and not _hasattr(x, name) else getattr(x, name)


def _hasattr(x: Held, name: str) -> bool:
    own = _Instance.object_of(x)
    if type(x) is _Instance and not hasattr(type(own), "__getattr__"):
        if type(own) is not ModuleType and getattr_static(own, name, _MISSING) is _MISSING:
            return False
    elif type(x) in _IMMUTABLE:
        return hasattr(x, name)
    _getattr(x, name)
    return True


def _import(name: str, _: object, __: object, names: tuple[str, ...] | None, level: int) -> Held:
    if level or name not in sys.modules:
        raise TracingError(f"it imports {name}")
    return lift(sys.modules[name if names else name.partition(".")[0]])


_STAND_INS = {
    id(function): stand_in
    for function, stand_in in (
        arrays.STAND_INS
        | scalars.STAND_INS
        | {isinstance: _isinstance, callable: _callable}
        | {getattr: _getattr, hasattr: _hasattr, super: _Super}
    ).items()
}
_BUILTINS = {"__import__": _import}


def _function(function: FunctionType) -> Callable[..., Held]:
    """It is rebuilt at its first call. Given only what cannot change, it joins its own paths."""
    rebuilt: FunctionType | None = None
    branches = False

    def stand_in(*arguments: Held, **options: Held) -> Held:
        nonlocal rebuilt, branches
        if rebuilt is None:
            rebuilt, branches = _rebuilt(function)
        if branches and _cannot_change((*arguments, *options.values())):
            try:
                return explore(partial(rebuilt, *arguments, **options))
            except UnlikeResultsError:
                branches = False  # so they are its caller's
        return rebuilt(*arguments, **options)

    return stand_in


def _cannot_change(x: Held) -> bool:
    kind = type(x)
    if kind is tuple:
        return all(map(_cannot_change, x))
    return (
        x.frozen
        if kind is Array
        else kind in _IMMUTABLE or kind in (Scalar, _Instance, _Dict, _List)
    )


def _rebuilt(function: FunctionType) -> tuple[FunctionType, bool]:
    code, outer = function.__code__, function.__globals__
    names, branches, objection = scan(code)
    if objection:
        raise LocatedError(located(code, *objection))
    scope = {"__builtins__": _BUILTINS}
    for name in names:
        value = outer.get(name, _MISSING)
        if (
            value := vars(builtins).get(name, _MISSING) if value is _MISSING else value
        ) is not _MISSING:
            scope[name] = lift(value)
    defaults = function.__defaults__ and tuple(map(lift, function.__defaults__))
    closure = tuple(CellType(lift(cell.cell_contents)) for cell in function.__closure__ or ())
    rebuilt = FunctionType(code, scope, None, defaults, closure)
    if function.__kwdefaults__:
        rebuilt.__kwdefaults__ = {name: lift(x) for name, x in function.__kwdefaults__.items()}
    return rebuilt, branches


def located(code: CodeType, line: int, reason: str) -> str:
    source = linecache.getline(code.co_filename, line).strip()
    place = f"{PurePath(code.co_filename).name}, line {line}"
    return f"{place}, `{source}`: {reason}" if source else f"{place}: {reason}"


def explained(error: Exception) -> str:
    """Why tracing failed, with the last line of the user's that the error passed through."""
    reason = str(error) if isinstance(error, TracingError) else f"it raises {error!r}"
    place, frames = None, error.__traceback__
    while frames:
        frame = frames.tb_frame
        if frame.f_globals.get("__builtins__") is _BUILTINS:
            place = frame.f_code, frames.tb_lineno
        frames = frames.tb_next
    return reason if place is None or isinstance(error, LocatedError) else located(*place, reason)
