"""A torch callable's switches, as the loop sees them. Each question costs a call of the field."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from optcontrol.backends.interception import keeping_draws
from optcontrol.backends.operations import Mask, Scalar, Vector
from optcontrol.linalg.products import Linearized
from optcontrol.linalg.zeros import PROBE
from optcontrol.nonsmooth.crossings import Modes, Switches
from optcontrol.nonsmooth.in_torch.survey import Survey
from optcontrol.nonsmooth.in_torch.switching import Call, Switch
from optcontrol.nonsmooth.switches import MOST_KINKS
from optcontrol.steppers.path import Hull
from optcontrol.systems.dynamics import Dynamics, SignalTerms

_NEAR = 2.0**-8  # of a step: the sample that shows how the margins set off


class TorchSwitches(Switches):
    """A switch that the field does not come to has the mode NaN."""

    may_stick = costly_margins = True
    modes: list[Any]

    def __init__(self, survey: Survey, given: Dynamics, slides: bool) -> None:
        self._survey, self._ops, self._slides, self._rate = survey, given.ops, slides, given.rate
        self.modes, self.dynamics = [], copy.copy(given)
        # Its Jacobian and its halves are made from its rate, so they are frozen too.
        vars(self.dynamics)["rate"] = self._frozen_rate
        self.arguments = lambda t, *at: self._arguments(self._aside(self.f.confine(t), *at))

    def _call(
        self, t: Any, y: Any, terms: SignalTerms, mode: Tensor, old: Call | None = None
    ) -> Call:
        """A switch whose argument is not what it was in the `old` call takes its natural mode."""

        def choose(key: Hashable, switch: Switch) -> Tensor | None:
            if key not in self._survey.slots:
                return None
            own = self._survey.read(mode, key, switch.x)
            kept = ~(own.isnan() | switch.x.isnan())
            if old is not None:
                kept = kept & (key in old.switches and old.switches[key].x == switch.x)
            return torch.where(kept, own, switch.natural)

        rate, t = partial(self._rate, terms=terms), self._ops.precise(t)
        try:
            return Call(choose).run(rate, t, y)
        except (ArithmeticError, AssertionError, LookupError, ValueError):
            mode = mode * math.nan  # Python may refuse a branch past its switch
            return Call(choose).run(rate, t, y)

    def _aside(
        self, t: Any, y: Any, terms: SignalTerms, mode: Any = None, old: Call | None = None
    ) -> Call:
        """A call that is no part of the steps, by default in the current modes."""
        self._survey.calls += 1
        with keeping_draws(y.device):
            call = self._call(t, y, terms, self.modes[0] if mode is None else mode, old)
        if torch.is_grad_enabled() or not self._survey.has_new_switches(call):
            return call
        self._survey.learn(partial(self._rate, terms=terms), self._ops.precise(t), y, call)
        return self._aside(t, y, terms, mode, old)

    def _arguments(self, call: Call) -> Tensor:
        return self._survey.vector(call, lambda k, x: x.argument(call.modes[k]).nan_to_num(0), 0)

    def _modes(self, call: Call) -> Tensor:
        return self._survey.vector(call, lambda key, _: call.modes[key], math.nan)

    def _frozen_rate(self, t: Scalar, y: Any, terms: SignalTerms) -> Tensor:
        call = self._call(t, y, terms, self.modes[0])
        if not (finite := call.value.isfinite().all(-1, keepdim=True)).all():
            # A branch such as √x may not exist past its switch.
            call = self._call(t, y, terms, torch.where(finite, self.modes[0], math.nan))
        return self._sliding(t, y, terms, call)[0]

    def _sliding(self, t: Scalar, y: Any, terms: SignalTerms, call: Call) -> tuple[Tensor, Any]:
        """Filippov's field, and the share of the other side for each surface that it slides on."""
        mode, other = self.modes[0], self.modes[-1]
        if not (self._slides and (sliding := (mode - other).abs() > 0).any()):
            return call.value, math.nan
        if (count := int(sliding.sum(-1).max())) > MOST_KINKS:
            raise ValueError(
                f"The motion slides along {count} surfaces at once, and the limit for a torch "
                f"callable is {MOST_KINKS}. Give batch_dims=, or smooth the jumps with tanh."
            )
        surfaces = [sliding & (sliding.cumsum(-1) == k + 1) for k in range(count)]
        across = (self._aside(t, y, terms, torch.where(x, other, mode), call) for x in surfaces)
        jumps = [x.value - call.value for x in across]
        with torch.set_grad_enabled(any(x.requires_grad for x in (*jumps, self._arguments(call)))):
            along, picks = self._derivative(t, y, terms), torch.stack(surfaces, -2).double()
            matrix = picks @ torch.stack([along(0.0, jump) for jump in jumps], -1)
            alike = _parallel(
                picks @ torch.stack([along(*way) for way in _two_ways(y)], -1).detach()
            )
            shares = (
                -alike
                @ torch.linalg.pinv(matrix.nan_to_num(0, 0, 0) @ alike)
                @ picks
                @ along(1.0, call.value)[..., None]
            )
        field = call.value + (torch.stack(jumps, -1) @ shares.to(y.dtype))[..., 0]
        return field, torch.where(sliding, (shares * picks).sum(-2), math.nan)

    def _derivative(self, t: Any, y: Any, terms: SignalTerms) -> Callable[[float, Any], Tensor]:
        """The arguments' derivative along a change of the time and the state."""
        ops, context, t = self._ops, self.f.context, self._ops.precise(t)

        def arguments(shift: Tensor, t: Any = t) -> Tensor:
            later = t + (shift[:, :1] if y.ndim > 1 else shift[0])
            return self._arguments(self._aside(later, y + shift[..., 1:].to(y.dtype), terms))

        def differenced(way: Tensor) -> Tensor:
            """For a field that autograd cannot see through, as with math.sin(t)."""
            scale = ops.minimum(abs(context.latest - context.earliest), 1.0)
            step = ops.epsilon ** (1 / 3) * scale + 1e-10 * t.abs()
            inside = ops.clip(t, context.earliest + 2 * step, context.latest - 2 * step)
            return (arguments(step * way, inside) - arguments(-step * way, inside)) / (2 * step)

        product: Callable[..., Tensor] = differenced
        if not self._survey.leaves_torch:
            shape = *y.shape[:-1], 1 + y.shape[-1]
            zero = torch.zeros(shape, dtype=torch.float64, device=y.device, requires_grad=True)
            with torch.inference_mode(False), torch.enable_grad():  # so y's past is not searched
                linearized = Linearized(arguments, zero + 0 * y[..., :1].nan_to_num(0), True)
            product = differenced if linearized.transposition[0] is None else linearized.product
        return lambda dt, dy: product(torch.nn.functional.pad(dy.double(), (1, 0), value=dt))

    def natural(self, t: Scalar, y: Any, terms: SignalTerms) -> Modes:
        unset = y.new_full((*y.shape[:-1], self._survey.width), math.nan, dtype=torch.float64)
        return (self._modes(self._aside(self.f.confine(t), y, terms, unset)),) * (1 + self._slides)

    def changed(self, t: Scalar, y: Vector, terms: SignalTerms, marks: Any) -> Modes:
        t = self.f.confine(t)
        old, mode, other = self._aside(t, y, terms), self.modes[0], self.modes[-1]
        share = self._sliding(t, y, terms, old)[1] + torch.zeros_like(mode)
        crossed = torch.where(share > 0.5, other, torch.where(share <= 0.5, mode, math.nan))
        new = self._modes(self._aside(t, y, terms, torch.where(marks > 0, crossed, mode), old))
        return (new, torch.where((marks > 0) | (new != mode), new, other))[: 1 + self._slides]

    def margins(self, t: Scalar, y: Vector, terms: SignalTerms) -> Tensor:
        def margin(key: Hashable, switch: Switch) -> Tensor:
            mode = self._survey.read(self.modes[0], key, switch.x)
            inside = (
                torch.minimum(*switch.distances(mode.nan_to_num(0))) + self._survey.slots[key].slack
            )
            return torch.where(mode.isnan(), -1.0, inside).where(switch.x.isfinite(), 1.0)

        call = self._aside(t := self.f.confine(t), y, terms)
        margins, share = self._survey.vector(call, margin, 1), self._sliding(t, y, terms, call)[1]
        if isinstance(share, float):
            return margins
        return torch.where(share.isnan(), margins, share.minimum(1 - share))

    def noise(self, t: Scalar, y: Any, terms: SignalTerms, error: Any) -> Tensor:
        uneven = 0.5 + torch.arange(y.shape[-1], device=y.device) * math.pi % 1
        moved = y + (error * uneven).to(y.dtype)
        return (self.margins(t, moved, terms) - self.margins(t, y, terms)).abs()

    def speeds(self, t: Scalar, y: Vector, terms: SignalTerms, slope: Vector) -> Tensor:
        return self._derivative(self.f.confine(t), y, terms)(1.0, slope).detach()

    def ranks(self, t: Scalar, y: Vector, terms: SignalTerms) -> Tensor:
        return torch.ones_like(self.modes[0]).cumsum(-1)

    def slope(self, t: Scalar, y: Any) -> Vector:
        with keeping_draws(y.device):
            return self.f(t, y)

    def may_cross(self, hull: Hull, terms: SignalTerms) -> Mask:
        """Not if each margin sets off toward where it ends, and stays near that line."""

        def margins(s: float) -> Tensor:
            a, b, c, d = hull.points
            y = a + (d - a) * (s * s * (3 - 2 * s))
            y = y + 2 * s * (1 - s) * ((1 - s) * (b - a) + s * (c - d))
            return self.margins(hull.start + s * (hull.end - hull.start), y, terms)

        with torch.no_grad():
            start, near, inner, end = map(margins, (0.0, _NEAR, PROBE, 1.0))
        bend = ((near - start) / _NEAR - (end - start)).abs()
        bend = bend + 4 * ((inner - start) - PROBE * (end - start)).abs()
        doubtful = ~(2 * bend <= start.minimum(end))
        return self._ops.flag(doubtful, start) > 0


def _two_ways(y: Tensor) -> list[tuple[float, Tensor]]:
    """Changes of the time and the state, in general position."""
    ranks = torch.arange(1, 1 + y.shape[-1], device=y.device, dtype=y.dtype).expand(y.shape)
    return [(k, (k * ranks * ranks).sin()) for k in (1.0, 2**0.5)]


def _parallel(normals: Tensor) -> Tensor:
    """1 for each pair of surfaces that are one, written in two ways. They have one share."""
    products = normals[..., :, None, 0] * normals[..., None, :, 1]
    return ((products - products.mT).abs() < 1e-6 * products.abs()).double()
