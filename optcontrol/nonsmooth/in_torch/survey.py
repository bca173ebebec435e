"""The switches that a torch field has shown, and where each lies in a row's vector of modes."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from optcontrol.backends.interception import keeping_draws
from optcontrol.nonsmooth.in_torch.switching import Call, Choose, Rate, Switch

_SPARE = 8  # places for switches that a branch has yet to reveal
_REPEATS = 8  # of a call that draws random numbers, to see which switches they move


class SurveyOutdatedError(Exception):
    """The switches have changed in a way that needs the solve to start again."""


class Slot(NamedTuple):
    """Flattened, a switch's elements go from one row to the next after every `stride`."""

    place: slice
    stride: int
    slack: float
    """How far past its surface it is crossed: near a 0/0, a derivative is all rounding."""


class Survey:
    """Switches with a slot are landed on. Kinks get none if there are more than `most`."""

    def __init__(self, batch: tuple[int, ...], most: int) -> None:
        self.slots: dict[Hashable, Slot] = {}
        self.width = self.calls = 0
        self.kinks: set[Hashable] = set()
        """Those without a slot, in a field that calls autograd and so jumps at them."""
        self.continuous: list[Hashable] = []
        """Large switches at which the field has not been seen to jump: kinks written by hand."""
        self.hidden = ""
        """An operation at which the field may jump, and which cannot be followed."""
        self.leaves_torch = False
        self._batch, self._rows, self._most, self._used = batch, math.prod(batch), most, 0
        self._known: set[Hashable] = set()
        self._random = np.random.default_rng(0)

    def call(self, rate: Rate, t: Tensor, y: Tensor, choose: Choose | None = None) -> Call:
        """A call that is no part of the steps."""
        self.calls += 1
        with keeping_draws(y.device):
            return Call(choose).run(rate, t, y)

    def has_new_switches(self, call: Call) -> bool:
        """Note what it shows of the field, and tell whether it has switches to `learn`."""
        self.hidden = self.hidden or call.hidden.get(False, "")
        self.hidden = self.hidden or (call.hidden.get(True, "") if call.differentiates else "")
        self.leaves_torch |= call.leaves_torch
        return not self._known.issuperset(jumps(call))

    def learn(self, rate: Rate, t: Tensor, y: Tensor, call: Call) -> None:
        """Take in any new switches of a call at (t, y)."""
        if not self.has_new_switches(call):
            return
        new = {k: x for k, x in jumps(call).items() if k not in self._known}
        self._known.update(new)
        width = self.width
        with torch.no_grad():
            noisy, moved = self._noisy(rate, t, y, call), self._moved(rate, t, y, call)
            kinks = sum(x.x.numel() for x in new.values() if x.kink) / self._rows
            for key, switch in new.items():
                stride, size = self._stride(switch.x, moved.get(key)), switch.x.numel()
                if key in call.gates and key not in noisy:
                    self._place(key, switch, stride)
                elif switch.kink and (kinks > self._most or key in noisy or not stride):
                    self.kinks |= {key} - call.gates
                elif key in noisy or not size:
                    continue
                elif size > max(self._most, self._rows) and self._holds(rate, t, y, call, key):
                    self.continuous.append(key)
                else:
                    self._place(key, switch, stride)
        if self.width != width:
            raise SurveyOutdatedError

    def _place(self, key: Hashable, switch: Switch, stride: int) -> None:
        x, slack = switch.x, 0.0
        if switch.name == "a divisor":
            slack = torch.finfo(x.dtype).eps ** (2 / 3) * x.abs().max().item()
        if not stride:
            self.hidden = f"a switch of shape {tuple(x.shape)} that mixes the rows of the batch"
            return
        start, self._used = self._used, self._used + x.numel() // self._rows
        self.slots[key] = Slot(slice(start, self._used), stride, slack)
        if self._used > self.width:
            self.width = self._used + max(_SPARE, self.width)

    def recheck(self, rate: Rate, t: Tensor, y: Tensor) -> None:
        """Test the next of the `continuous` switches here. One that jumps is landed on instead."""
        self.continuous.append(key := self.continuous.pop(0))
        self.learn(rate, t, y, call := self.call(rate, t, y))
        if key in call.switches and not self._holds(rate, t, y, call, key):
            self.continuous.remove(key)
            switch, moved = call.switches[key], self._moved(rate, t, y, call).get(key)
            self._place(key, switch, self._stride(switch.x, moved))
            raise SurveyOutdatedError

    def _noisy(self, rate: Rate, t: Tensor, y: Tensor, call: Call) -> set[Hashable]:
        """The switches whose arguments are random."""
        noisy: set[Hashable] = set()
        with keeping_draws(y.device) as draws:
            for _ in range(_REPEATS):
                self.calls += 1
                changes = _changes(call, Call(_as_in(call)).run(rate, t, y))
                noisy.update(key for key, changed in changes.items() if changed.any())
                if not draws.outdated():
                    break
        return noisy

    def _moved(self, rate: Rate, t: Tensor, y: Tensor, call: Call) -> dict[Hashable, Tensor]:
        """The elements of each switch that the first row moves."""
        if self._rows == 1:
            return {}
        first = y[:1] + 1e-3 * self._uniform(y[:1]) * (y[:1].abs() + 1e-3)
        return _changes(call, self.call(rate, t, torch.cat([first, y[1:]]), _as_in(call)))

    def _uniform(self, like: Tensor) -> Tensor:
        return torch.as_tensor(self._random.random(like.shape)).to(like)

    def _stride(self, x: Tensor, moved: Tensor | None) -> int:
        """0 if the elements do not each belong to one row."""
        rows, size = self._rows, x.numel()
        ends = [k + 1 for k, n in enumerate(x.shape) if rows > 1 and n in (rows, self._batch[-1])]
        for stride in (*(math.prod(x.shape[k:]) for k in ends), size // rows):
            fits = stride and not size % (rows * stride)
            if fits and (moved is None or not moved.reshape(-1, rows, stride)[:, 1:].any()):
                return stride
        return 0

    def _holds(self, rate: Rate, t: Tensor, y: Tensor, call: Call, key: Hashable) -> bool:
        """Whether both branches give one field, with a random half put on the surface."""
        switch = call.switches[key]
        number = call.number(switch.operand)
        if number is None or switch.operand.shape != switch.x.shape:
            return False
        half, (below, above) = self._uniform(switch.x) < 0.5, switch.distances(switch.natural)
        shift = torch.where(half, -switch.argument(switch.natural) * switch.gain, 0.0)
        across = switch.natural + half * torch.where(below <= above, -1.0, 1.0)

        def field(mode: Tensor) -> Tensor:
            self.calls += 1
            shifted = Call(lambda k, _: mode if k == key else None, {number: shift.to(switch.x)})
            with keeping_draws(y.device):
                return shifted.run(rate, t, y).value

        try:
            own, other = field(switch.natural), field(across)
        except (ArithmeticError, AssertionError, LookupError, RuntimeError, ValueError):
            return False  # the surface is outside the field's domain
        rounding = 64 * torch.finfo(switch.x.dtype).eps * own.abs().max()
        return bool(((own - other).abs() <= rounding).all())

    def read(self, vector: Tensor, key: Hashable, like: Tensor) -> Tensor:
        """A switch's part of a vector, in the switch's own shape."""
        place, stride, _ = self.slots[key]
        by_row = vector.reshape(self._rows, -1)[:, place]
        return by_row.reshape(self._rows, -1, stride).transpose(0, 1).reshape(like.shape)

    def vector(self, call: Call, part: Callable[[Hashable, Switch], Tensor], fill: float) -> Tensor:
        """The inverse of `read`, with `fill` for the switches that the call did not come to."""
        shape = self._rows, self.width
        vector = torch.full(shape, fill, dtype=torch.float64, device=call.value.device)
        for key in call.switches.keys() & self.slots.keys():
            place, stride, _ = self.slots[key]
            by_row = part(key, call.switches[key]).reshape(-1, self._rows, stride).transpose(0, 1)
            vector[:, place] = by_row.reshape(self._rows, -1)
        return vector if self._batch else vector[0]


def jumps(call: Call) -> dict[Hashable, Switch]:
    """The switches at which the field could jump."""
    return {
        key: switch
        for key, switch in call.switches.items()
        if not switch.kink or key in call.gates or (call.differentiates and switch.x.requires_grad)
    }


def _as_in(call: Call) -> Choose:
    return lambda key, _: call.modes.get(key)


def _changes(call: Call, other: Call) -> dict[Hashable, Tensor]:
    """Where the arguments differ, for each switch that both calls have."""
    return {
        key: (switch.x - other.switches[key].x).abs() > 0
        for key, switch in call.switches.items()
        if key in other.switches
    }
