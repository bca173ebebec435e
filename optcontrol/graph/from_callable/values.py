"""What a traced function holds in place of numbers and numpy arrays."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

import numpy as np

from optcontrol._core.errors import TracingError
from optcontrol.graph.from_callable import terms
from optcontrol.graph.from_callable.boxes import boxed, has_boxes, unboxed, unboxed_scalar
from optcontrol.graph.from_callable.recording import check_size, current
from optcontrol.graph.from_callable.rules import Complex
from optcontrol.graph.from_callable.terms import Plain, Shape, Term, recorded
from optcontrol.graph.nodes import (
    Node,
    apply,
    concat,
    element,
    is_small_power,
    number,
    power,
    truth,
)

Held: TypeAlias = Any
"""Whatever the user's code may hold."""

METHODS: dict[str, Callable[..., Held]] = {}
"""The methods of an array, and what `@` and an index that is traced do. `arrays` fills it."""

_DTYPES: dict[type, np.dtype] = {Node: np.dtype(float), Complex: np.dtype(complex)}
_PYTHON_NUMBERS = (float, int, bool)
_RAISING = frozenset({"divide", "floor_divide", "remainder", "power"})


def refusal(what: str) -> Callable[..., NoReturn]:
    def refuse(*_: object, **__: object) -> NoReturn:
        raise TracingError(f"it {what}")

    return refuse


def _unary(name: str) -> Callable[[Held], Held]:
    return lambda self: _operate(name, self)


def _binary(name: str) -> Callable[[Held, Held], Held]:
    return lambda self, other: _operate(name, self, other)


def _reflected(name: str) -> Callable[[Held, Held], Held]:
    return lambda self, other: _operate(name, other, self)


class _Operators:
    __slots__ = ()
    __array_ufunc__ = None  # numpy's scalars then leave the operation to us
    __hash__ = None  # type: ignore[assignment]

    __add__, __radd__ = _binary("add"), _reflected("add")
    __sub__, __rsub__ = _binary("subtract"), _reflected("subtract")
    __mul__, __rmul__ = _binary("multiply"), _reflected("multiply")
    __truediv__, __rtruediv__ = _binary("divide"), _reflected("divide")
    __floordiv__, __rfloordiv__ = _binary("floor_divide"), _reflected("floor_divide")
    __mod__, __rmod__ = _binary("remainder"), _reflected("remainder")
    __pow__, __rpow__ = _binary("power"), _reflected("power")
    __and__, __rand__ = _binary("bitwise_and"), _reflected("bitwise_and")
    __or__, __ror__ = _binary("bitwise_or"), _reflected("bitwise_or")
    __xor__, __rxor__ = _binary("bitwise_xor"), _reflected("bitwise_xor")
    __lt__, __le__ = _binary("less"), _binary("less_equal")
    __gt__, __ge__ = _binary("greater"), _binary("greater_equal")
    __eq__, __ne__ = _binary("equal"), _binary("not_equal")
    __neg__, __pos__ = _unary("negative"), _unary("positive")
    __abs__, __invert__ = _unary("absolute"), _unary("invert")
    __repr__ = __str__ = __format__ = refusal("turns a value into text")

    def __divmod__(self, other: Held) -> tuple[Held, Held]:
        return _operate("floor_divide", self, other), _operate("remainder", self, other)


def _quick(op: str, name: str, reflected: bool = False) -> Callable[[Scalar, Held], Held]:
    """Most of a trace is arithmetic between two numbers, which needs no more than this."""

    def method(self: Scalar, other: Held) -> Held:
        kind, node = type(other), self.node
        if kind is Array:
            return NotImplemented
        if node.boolean or (other.node.boolean if kind is Scalar else kind not in _QUICK):
            return _operate(name, other, self) if reflected else _operate(name, self, other)
        if kind is Scalar:
            second, python = other.node, self.python and other.python
        else:
            second, python = current.get().number(other), self.python and kind is not np.float64
        node = apply(op, second, node) if reflected else apply(op, node, second)
        if python and op == "div":
            current.get().require_finite(node)
        return Scalar(node, python)

    return method


_QUICK = frozenset({float, int, np.float64})


class Scalar(_Operators):
    """A real number or truth value. A `python` one may be Python's, which raises where numpy's
    gives NaN or ∞."""

    __slots__ = ("node", "python")
    shape, ndim, size = (), 0, 1

    def __init__(self, node: Node, python: bool = False) -> None:
        self.node, self.python = node, python

    __add__, __radd__ = _quick("add", "add"), _quick("add", "add", True)
    __sub__, __rsub__ = _quick("sub", "subtract"), _quick("sub", "subtract", True)
    __mul__, __rmul__ = _quick("mul", "multiply"), _quick("mul", "multiply", True)
    __truediv__, __rtruediv__ = _quick("div", "divide"), _quick("div", "divide", True)
    __lt__, __gt__ = _quick("lt", "less"), _quick("lt", "less", True)
    __le__, __ge__ = _quick("le", "less_equal"), _quick("le", "less_equal", True)
    __float__ = __complex__ = __array__ = refusal("needs the time or the state as a plain number")
    __int__ = __index__ = refusal("needs the time or the state as an integer")

    def __neg__(self) -> Held:
        return _operate("negative", self) if self.node.boolean else Scalar(-self.node, self.python)

    def __pow__(self, exponent: Held) -> Held:
        if self.node.boolean or type(exponent) not in (int, float) or not is_small_power(exponent):
            return _operate("power", self, exponent)
        node = power(self.node, terms.fixed(exponent))
        if self.python:
            current.get().require_finite(node)
        return Scalar(node, self.python)

    def __bool__(self) -> bool:
        return current.get().decide(truth(self.node))

    def __round__(self, digits: int | None = None) -> Scalar:
        if digits is not None:
            if self.python:
                raise TracingError("it rounds a Python float to decimal places, unlike np.round")
            return Scalar(self.round(digits).node)
        current.get().require_finite(number(self.node))
        return Scalar(apply("rint", number(self.node)), python=True)

    def __getitem__(self, key: Held) -> Held:
        return Array(Term(self.node, ()))[key]

    __iter__ = None

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Held: ...


def _in_place(name: str) -> Callable[[Array, Held], Held]:
    def method(self: Array, other: Held) -> Held:
        result = _operate(name, self, other)
        if not self.shape and self.dtype.kind == "c":  # it stands for a scalar, which is immutable
            return result
        self.update(result)
        return self

    return method


class Array(_Operators):
    """An array of plain or traced elements, or both.

    A result stays a term until it is indexed or rearranged. From then on it is `cells`, which its
    views share. Traced truth values are `boolean`, and their cells are 1 and 0.
    """

    __slots__ = ("_cells", "_term", "boolean", "frozen")

    def __init__(
        self, content: Term | np.ndarray, boolean: bool = False, frozen: bool = False
    ) -> None:
        """A `frozen` array is plain, and nothing can write to it."""
        self.frozen = frozen
        if isinstance(content, Term):
            self._term: Term | None = content
            self.boolean = type(content.value) is Node and content.value.boolean
        else:
            self._term, self._cells, self.boolean = None, content, boolean

    @property
    def cells(self) -> np.ndarray:
        if self._term is not None:
            value, shape = self._term
            if isinstance(value, Complex):
                self._cells = np.empty(shape, complex)
                self._cells.real, self._cells.imag = (boxed(x).reshape(shape) for x in value)
            else:
                self._cells = boxed(number(value)).reshape(shape).copy()
            self._term = None
        return self._cells

    def read(self) -> Term | np.ndarray:
        """What it now holds: a term, or the numbers if they are all plain."""
        if self._term is not None:
            return self._term
        cells = self._cells
        if self.frozen or cells.dtype.char not in "dD":
            return cells
        if cells.dtype.char == "d":
            if (node := unboxed(cells)) is None:
                return cells.astype(bool) if self.boolean else cells
            return Term(truth(node) if self.boolean else node, cells.shape)
        nodes = [(unboxed(part), part) for part in (cells.real, cells.imag)]
        if all(node is None for node, _ in nodes):
            return cells
        return Term(Complex(*(x or current.get().vector(part) for x, part in nodes)), cells.shape)

    def is_read_only(self) -> bool:
        return self._term is None and not self._cells.flags.writeable

    def update(self, result: Held) -> None:
        """Take the result of an operation, as `out=` does."""
        given, own = result.dtype, self.dtype
        if result.shape != self.shape or not (given == own or np.can_cast(given, own, "same_kind")):
            raise TracingError("it updates an array with values of another shape or type")
        if self._term is not None and given == own:
            self._term = recorded(operand(result))
        else:
            self[...] = result

    @property
    def shape(self) -> Shape:
        return self._cells.shape if self._term is None else self._term.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> np.dtype:
        if self.boolean:
            return np.dtype(bool)
        if self._term is None:
            return self._cells.dtype
        return _DTYPES[type(self._term.value)]

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of unsized object")
        return self.shape[0]

    def __iter__(self) -> Iterator[Held]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, key: Held) -> Held:
        term = self._term
        if type(key) is int:
            if term is not None and not self.boolean:
                node, shape = term
                if len(shape) == 1 and 0 <= key < shape[0] and type(node) is Node:
                    return Scalar(element(node, key))
        elif isinstance(key, Scalar):
            return METHODS["__getitem__"](self, key)
        else:
            try:
                key = _index(key)
            except TracingError:
                return METHODS["__getitem__"](self, key)
        return held(self.cells[key], self.boolean, self.frozen)

    def __setitem__(self, key: Held, value: Held) -> None:
        cells = self.cells
        if not cells.flags.writeable:
            raise TracingError("it writes to an array outside the function")
        if (
            type(value) is Scalar
            and type(key) is int
            and cells.dtype.char == "d"
            and not self.boolean
        ):
            cells[key] = boxed(number(value.node))[0]
            return
        try:
            key = _index(key)
        except TracingError:
            value, key = METHODS["__setitem__"](self, key, value), ...
        if self.boolean:
            value = as_array(value) != 0
        traced: list[bool | None] = []
        given = cells_of(value, traced)
        if set(traced) - {False} and cells.dtype.char not in "dD":
            raise TracingError(f"it stores the time or the state in an array of {self.dtype}")
        cells[key] = given

    __iadd__, __isub__ = _in_place("add"), _in_place("subtract")
    __imul__, __itruediv__ = _in_place("multiply"), _in_place("divide")
    __ifloordiv__, __imod__ = _in_place("floor_divide"), _in_place("remainder")
    __ipow__, __iand__ = _in_place("power"), _in_place("bitwise_and")
    __ior__, __ixor__ = _in_place("bitwise_or"), _in_place("bitwise_xor")
    __imatmul__ = refusal("uses @=")

    def __matmul__(self, other: Held) -> Held:
        return (
            METHODS["__matmul__"](self, other) if isinstance(other, _OPERANDS) else NotImplemented
        )

    def __rmatmul__(self, other: Held) -> Held:
        return METHODS["__matmul__"](other, self)

    def __bool__(self) -> bool:
        if self.size != 1:
            raise ValueError("The truth value of an array with more than one element is ambiguous.")
        return bool(self[(0,) * self.ndim])

    def __contains__(self, value: Held) -> bool:
        return bool((self == value).any())

    def __index__(self) -> int:
        return operator.index(plain(self))

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(plain(self), dtype, copy=copy)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Held: ...


def define_methods(methods: Mapping[str, Callable[..., Held]]) -> None:
    """Give arrays and scalars all the attributes of numpy's. Those without a rule refuse.

    A `__getattr__` would slow every other attribute that the operators read.
    """
    METHODS.update(methods)
    for name in dir(np.ndarray):
        if name.startswith("_"):
            continue
        rule = methods.get(name, refusal(f"uses an array's {name}"))
        is_method = name in methods and callable(getattr(np.ndarray, name))
        if not hasattr(Array, name):
            setattr(Array, name, property(partial(partial, rule) if is_method else rule))
        if not hasattr(Scalar, name):
            setattr(Scalar, name, property(partial(_of_scalar, name)))


def _of_scalar(name: str, x: Scalar) -> Held:
    return getattr(Array(Term(x.node, ())), name)


class Places:
    """What `np.where` gives for a traced mask alone. It serves only as an index."""

    __array__ = __bool__ = __iter__ = __eq__ = refusal("needs the places where a mask is true")

    def __init__(self, mask: Array) -> None:
        self.mask = mask

    def __getitem__(self, axis: int) -> Places:
        if self.mask.ndim > 1 or axis:
            raise TracingError("it needs the places where a mask is true")
        return _Indices(self.mask)


class _Indices(Places):
    __getitem__ = refusal("needs the places where a mask is true")


def held(x: object, boolean: bool = False, frozen: bool = False) -> Held:
    """What stands for a result of numpy's, which may have boxes in it."""
    if isinstance(x, np.ndarray):
        if type(x) is not np.ndarray or x.dtype.kind not in "biufc":
            raise TracingError(f"it makes a {type(x).__name__} of {x.dtype}")
        return Array(x, boolean, frozen and not x.flags.writeable)
    if type(x) is np.float64:
        if (node := unboxed_scalar(x)) is None:
            return np.bool_(x) if boolean else x
        return Scalar(truth(node) if boolean else node)
    if type(x) is np.complex128 and x != x:
        return Array(np.array(x))
    if isinstance(x, (list, tuple)):
        return (list if type(x) is list else tuple)(held(item, boolean) for item in x)
    return x


def is_traced(x: Held) -> bool:
    """Whether anything in it depends on the time or the state."""
    kind = type(x)
    if kind is Array:
        return x._term is not None or (not x.frozen and has_boxes(x.cells))
    return kind is Scalar or (isinstance(x, (list, tuple)) and any(map(is_traced, x)))


def from_term(term: Term) -> Held:
    return Scalar(term.value) if not term.shape and type(term.value) is Node else Array(term)


def cells_of(x: Held, kinds: list[bool | None]) -> Held:
    """The same, with boxes for traced values. For each array or scalar that may hold some, `kinds`
    gets True if it is a number and None if it is a truth value; for any other array, False."""
    if type(x) is Scalar:
        kinds.append(None if x.node.boolean else True)
        return boxed(number(x.node))[0]
    if type(x) is Array:
        kinds.append(None if x.boolean else is_traced(x))
        return x.cells
    if isinstance(x, (list, tuple)):
        return (list if isinstance(x, list) else tuple)(cells_of(item, kinds) for item in x)
    return original(x)


def original(x: Held) -> Held:
    """The function or type that a stand-in replaces, as where `float` names a dtype."""
    return getattr(x, "__wrapped__", x) if type(x) is type(original) else x


def plain(x: Held) -> Held:
    """The same without stand-ins, if nothing in it is traced."""
    if type(x) is Array or type(x) is Scalar:
        if isinstance(content := operand(x), Term):
            raise TracingError("it needs the time or the state as plain numbers")
        return content
    if isinstance(x, (list, tuple)):
        return (list if isinstance(x, list) else tuple)(map(plain, x))
    return original(x)


def _index(key: Held) -> Held:
    if type(key) is slice:
        return key
    return plain(key.mask if isinstance(key, Places) else key)


def as_array(x: Held) -> Array:
    """A new array from nested sequences, or the array itself."""
    if type(x) is Array:
        return x
    if type(x) is Scalar:
        return Array(Term(x.node, ()))
    if type(x) in (list, tuple) and x:
        kinds = set(map(type, x))
        if Scalar in kinds and kinds - _QUICK == {Scalar}:
            record = current.get().number
            nodes = [item.node if type(item) is Scalar else record(item) for item in x]
            if not any(node.boolean for node in nodes):
                return Array(Term(concat(nodes), (len(nodes),)))
    result: Array = moved(np.array, x)
    return result


def moved(function: Callable[..., object], *arguments: Held, **options: Held) -> Held:
    """Call a function of numpy's that only moves its arguments' elements about."""
    kinds: list[bool | None] = []
    given = [cells_of(x, kinds) for x in arguments]
    result = function(*given, **{name: cells_of(x, kinds) for name, x in options.items()})
    boolean = False
    if None in kinds:  # the result's type is the one that it has for real truth values
        blank = function(*_blank(arguments), **{name: _blank(x) for name, x in options.items()})
        results = blank if isinstance(blank, list | tuple) else [blank]
        truths = {np.asarray(x).dtype == bool for x in results}
        if len(truths) > 1:
            raise TracingError("it rearranges traced truth values and numbers together")
        boolean = True in truths
    if (any(kinds) or None in kinds) and isinstance(result, np.ndarray):
        check_size(result.size or 1)
        if result.dtype.char not in "dD":
            raise TracingError(f"it converts the time or the state to {result.dtype}")
    return held(result, boolean)


def _blank(x: Held) -> Held:
    """The same shapes and types, with zeros for what is traced."""
    if isinstance(x, (list, tuple)):
        return (list if isinstance(x, list) else tuple)(map(_blank, x))
    return np.zeros(x.shape, x.dtype)[()] if is_traced(x) else plain(x)


def read_only(x: Held) -> Held:
    """For a new array that stands for one that others can see, so a write to it would be lost."""
    if type(x) is Array and x.shape:
        x.cells.flags.writeable = False
    return x


def operand(x: Held) -> Term | Plain:
    kind = type(x)
    if kind is Scalar:
        return Term(x.node, ())
    if kind is Array:
        return x._term or x.read()
    if isinstance(x, (list, tuple)):
        return as_array(x).read()
    if isinstance(x, (int, float, complex, np.generic, np.ndarray)):
        return x
    raise TypeError(f"{kind.__name__} is not a number or an array")


_OPERANDS = (_Operators, int, float, complex, np.generic, np.ndarray, list, tuple)


def elementwise(name: str, function: Callable[..., object], *arguments: Held) -> Held:
    """The rule with this name, or else the function itself if nothing is traced."""
    given = [*map(operand, arguments)]
    if Term not in map(type, given):
        return held(function(*given))
    for x in given:
        if type(x) is np.ndarray and not x.size:
            return Array(np.zeros(np.broadcast_shapes(*(getattr(y, "shape", ()) for y in given))))
    if name == "power" or name == "float_power":
        given[1] = terms.exponent(given[1])
    return from_term(terms.elementwise(name, *map(recorded, given)))


def _operate(name: str, *arguments: Held) -> Held:
    """An operator, which on Python's own numbers does what Python does."""
    first, last = arguments[0], arguments[-1]
    if not (isinstance(first, _OPERANDS) and isinstance(last, _OPERANDS)):
        return NotImplemented
    if type(first) is Array or type(last) is Array:
        return elementwise(name, getattr(np, name), *arguments)
    if any(isinstance(x, (list, tuple)) for x in arguments):
        raise TracingError("it combines a number with a list")
    if not all(x.python if type(x) is Scalar else type(x) in _PYTHON_NUMBERS for x in arguments):
        return elementwise(name, getattr(np, name), *arguments)
    truths = all(x.node.boolean if type(x) is Scalar else type(x) is bool for x in arguments)
    if truths and name == "invert":
        raise TracingError("it inverts a truth value, where Python and numpy differ")
    if truths and name == "add":  # True + True is 2 to Python, and True to numpy
        current.get().fault += number(elementwise("multiply", np.multiply, *arguments).node)
    result = elementwise(name, getattr(np, name), *arguments)
    if name in _RAISING:
        current.get().require_finite(result.node)
    return Scalar(result.node, python=True)
