"""Recording the switching operations in one call of a torch field, and choosing their branches."""

from __future__ import annotations

import inspect
import math
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from types import FrameType
from typing import Any, NamedTuple, Self, TypeGuard

import torch
from torch import Tensor
from torch.func import debug_unwrap
from torch.overrides import TorchFunctionMode

from optcontrol.backends.interception import uncompiled
from optcontrol.nonsmooth.in_torch.branches import CONSTANT, RULES, Cell, from_modes

Rate = Callable[[Tensor, Tensor], Any]

_LEAVING = {"__float__", "__array__", "item", "numpy", "tolist"}
_MIXING = "linear", "matmul", "rmatmul", "mm", "bmm", "addmm", "einsum", "conv"
_ASSIGNING = {"__setitem__", "__ifloordiv__", "__imod__", "__idiv__", "__ipow__"}


class Switch(NamedTuple):
    """An operation that takes one branch for each element of x. A mode names the branch."""

    name: str
    x: Tensor
    natural: Tensor
    cell: Cell
    """The least and the greatest x that belong to each mode."""
    kink: bool
    operand: Tensor
    """The field's own tensor that x is made from, and which changes by `gain` for each 1 of x."""
    gain: Tensor | float

    def distances(self, mode: Tensor) -> tuple[Tensor, Tensor]:
        """How far x is inside the lower and the upper end of its cell."""
        low, high = self.cell(mode)
        return self.x.double() - low, high - self.x.double()

    def argument(self, mode: Tensor) -> Tensor:
        """x, from the nearer end of its cell."""
        below, above = self.distances(mode)
        return torch.where(below <= above, below, -above)


Choose = Callable[[Hashable, Switch], Tensor | None]
"""The modes for the switch at a place in the code, or None to leave its operation as it is."""


class _Value(NamedTuple):
    """A tensor that depends on the time or the state. Those computed alike have one number."""

    tensor: Tensor
    number: int
    clamps: frozenset[Hashable]
    """The kinks that could hold it constant."""


class Call(TorchFunctionMode):
    """One call of a field. `shifts` are added to the values that have those numbers."""

    value: Tensor

    def __init__(self, choose: Choose | None = None, shifts: dict[int, Tensor] | None = None):
        super().__init__()
        self.switches: dict[Hashable, Switch] = {}
        self.modes: dict[Hashable, Tensor] = {}
        """Those that were chosen."""
        self.differentiates = False
        """The field calls autograd itself, which makes a jump of a kink."""
        self.leaves_torch = False
        self.gates: set[Hashable] = set()
        """The kinks that could hold a jump's argument on its surface, as in relu(x) > 0."""
        self._clamps: frozenset[Hashable] = frozenset()
        self.hidden: dict[bool, str] = {}
        """An operation that cannot be followed, by whether it is a kink."""
        self._choose, self._shifts = choose, shifts or {}
        self._chosen = self._reads = 0
        self._values: dict[int, _Value] = {}
        self._numbers: dict[Hashable, int] = {}
        self._origins: dict[int, tuple[str, Sequence[Any]]] = {}
        self._surfaces: dict[Hashable, Hashable] = {}
        self._visits: Counter[Hashable] = Counter()

    def run(self, rate: Rate, t: Tensor, y: Tensor) -> Self:
        def entry(t: Tensor, y: Tensor) -> Tensor:
            self._entry = inspect.currentframe()
            try:
                return rate(t, y)
            finally:
                self._entry = None

        self._depth = max(_depth(t), _depth(y), _depth(y.new_empty(0)))
        self.value = uncompiled(self, entry, self._noted(t, "t"), self._noted(y, "y"))
        return self

    def number(self, x: object) -> int | None:
        """None if it depends on neither the time nor the state."""
        if not isinstance(x, Tensor):
            return None
        if value := self._values.get(id(plain := debug_unwrap(x))):
            self._clamps |= value.clamps
            return value.number
        if plain._base is not None and id(plain._base) in self._values:  # a buffer, filled since
            return self.number(self._noted(x, id(x), shifted=False))
        return None

    def origin(self, x: object) -> tuple[str, Sequence[Any]]:
        """The function that made a value and its arguments, if nothing has been overwritten."""
        return self._origins.get(id(x), ("", ()))

    def _noted(self, x: Tensor, signature: Hashable, shifted: bool = True) -> Tensor:
        number = self._numbers.setdefault(signature, len(self._numbers))
        if shifted and number in self._shifts:
            x = x + self._shifts[number]
        self._values[id(debug_unwrap(x))] = _Value(x, number, self._clamps)
        return x

    def _copied(self, x: Any) -> Tensor:
        """The same value, which autograd can keep while x is overwritten."""
        copy = x.clone()
        if value := self._values.get(id(debug_unwrap(x))):
            self._values[id(debug_unwrap(copy))] = value._replace(tensor=copy)
        return copy

    def _label(self, x: object) -> Hashable:
        if isinstance(x, Tensor):
            if (number := self.number(x)) is None:
                return "constant", id(x)
            self._reads += 1
            return "value", number
        if isinstance(x, (tuple, list)):
            return tuple(map(self._label, x))
        return x if isinstance(x, (int, float)) else repr(x) if type(x) is slice else id(x)

    def __torch_function__(
        self, func: Any, types: Sequence[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, spelling = kwargs or {}, getattr(func, "__name__", "")
        if spelling == "__get__" and not isinstance(attribute := func(*args), Tensor):
            return attribute
        name, reads, chosen = spelling.strip("_"), self._reads, self._chosen
        self._clamps = frozenset()
        read = args[:1] if name == "to" or name.endswith("_as") else (*args, *kwargs.values())
        signature = func, self._label(read)
        if reads == self._reads or name.endswith("_like") or name.startswith("new_"):
            return func(*args, **kwargs)
        self.differentiates |= name in ("grad", "backward")
        self.leaves_torch |= spelling in _LEAVING
        in_place = kwargs.get("inplace") or spelling == f"{name}_" or spelling in _ASSIGNING
        target = args[0] if in_place and args else kwargs.get("out")

        operands = (self._copied(target), *args[1:]) if in_place and name in RULES else args
        result = from_modes(self, func, name, operands, kwargs)
        if result is None or chosen == self._chosen:
            result = func(*args, **kwargs)
        elif target is not None:
            result = target.copy_(result)

        if name.startswith(_MIXING):
            self._clamps = frozenset()
        if isinstance(target, Tensor):
            self._origins.clear()
            for x in filter(_inexact, (target, target._base)):
                self._noted(x, (signature, id(x)), shifted=False)
        elif _inexact(result) and name not in CONSTANT:
            result = self._noted(result, signature)
            self._origins.setdefault(id(result), (name, read))
        elif isinstance(result, (tuple, list)):
            parts = [
                self._noted(x, (signature, k)) if _inexact(x) else x for k, x in enumerate(result)
            ]
            result = type(result)(parts) if self._shifts else result
        return result

    def _place(self, shape: torch.Size) -> Hashable:
        """The lines of Python that lead here, which are the same in every call that does."""
        frame: FrameType | None = inspect.currentframe()
        lines = []
        while frame and frame is not self._entry:
            lines.append((id(frame.f_code), frame.f_lineno))
            frame = frame.f_back
        self._visits[place := hash((*lines, shape))] += 1
        return place, self._visits[place]

    def _mode(self, switch: Switch, surface: Hashable) -> Tensor:
        """Record a switch. A surface that has been met before is the same switch."""
        if _depth(switch.x) > self._depth:
            self.hidden[switch.kink] = f"{switch.name} inside a transform of torch.func"
            return switch.natural
        key = self._surfaces.get(surface)
        if key is None or not _same(self.switches[key].x, switch.x):
            self.switches[key := self._place(switch.x.shape)] = switch
            if self._choose and (mode := self._choose(key, switch)) is not None:
                self.modes[key] = mode
            self._surfaces[surface] = key
        if not switch.kink:
            self.gates |= self._clamps
        elif switch.name == "clamp":
            self._clamps |= {key}
        self._chosen += key in self.modes
        return self.modes.get(key, switch.natural)

    def side(self, name: str, a: Tensor | float, b: Tensor | float, kink: bool = False) -> Tensor:
        """0, ½ or 1 for a below, at or above b."""
        labels = self._label(a), self._label(b)
        if mirrored := self.number(a) is None or (kink, *labels[::-1]) in self._surfaces:
            a, b, labels = b, a, labels[::-1]
        x = torch.as_tensor(a - b)
        natural = torch.where(x == x, x.detach().sign().double().add(1).div(2), math.nan)
        switch = Switch(name, x, natural, _half_line, kink, torch.as_tensor(a), 1.0)
        mode = self._mode(switch, (kink, *labels))
        return 1 - mode if mirrored else mode

    def stair(
        self, name: str, x: Tensor, natural: Tensor, cell: Cell, *made_from: Tensor | float
    ) -> Tensor:
        """x may be made from an operand and a divisor."""
        operand, gain = made_from or (x, 1.0)
        operand = torch.as_tensor(operand)
        switch = Switch(name, x, natural.detach().double(), cell, False, operand, gain)
        return self._mode(switch, (cell, self._label(operand), self._label(gain)))


def _inexact(x: object) -> TypeGuard[Tensor]:
    return isinstance(x, Tensor) and (x.is_floating_point() or x.is_complex())


def _half_line(mode: Tensor) -> tuple[Tensor, Tensor]:
    return torch.where(mode < 0.5, -math.inf, 0.0), torch.where(mode > 0.5, math.inf, 0.0)


def _same(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and bool(((a == b) | a.isnan()).all())


def _depth(x: Tensor) -> int:
    """How many transforms of torch.func it is in."""
    inner = debug_unwrap(x, recurse=False)
    return 0 if inner is x else 1 + _depth(inner)
