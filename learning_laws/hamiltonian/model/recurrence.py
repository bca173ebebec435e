"""Calling any torch module as (x, state) ↦ (output, next state). At rest, the state is None."""

import inspect
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from learning_laws.hamiltonian.model.inspection import uncompiled
from learning_laws.hamiltonian.model.trees import flat, map_leaves

_STATE_NAME = re.compile(r"h[x0c]?|.*(hidden|state|carry).*")
_RECURRENT = {x.forward for x in (nn.RNN, nn.GRU, nn.LSTM, nn.RNNCell, nn.GRUCell, nn.LSTMCell)}


class Recurrence:
    """A module without a state. A tuple or a dict that fits its arguments is spread over them."""

    carries_state = False

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        forward = _forward(uncompiled(module))
        found = list(inspect.signature(forward).parameters.values())[1:] if forward else []
        self.arguments = {p.name: p for p in found if p.kind is p.POSITIONAL_OR_KEYWORD}

    def spreads(self, x: object) -> bool:
        if type(x) is tuple:
            return 1 < len(x) <= len(self.arguments)
        named = isinstance(x, Mapping) and x.keys() <= self.arguments.keys()
        return named and len(self.arguments) > 1

    def require_step(self, x: object) -> None:
        """Raise if x contradicts what the first sample suggested about the state."""

    def __call__(self, x: Any, state: object) -> tuple[object, object]:
        if not self.spreads(x):
            return self.module(x), None
        return (self.module(**x) if isinstance(x, Mapping) else self.module(*x)), None

    def run(self, xs: Sequence[object], state: object, first: int) -> tuple[list[object], object]:
        """The outputs for `xs[first:]`, and the last state. The inputs have the same shapes."""
        outputs = []
        for x in xs:
            output, state = self(x, state)
            outputs.append(output)
        return outputs[first:], state


class Layers(Recurrence):
    """A recurrent layer or cell, or an `nn.Sequential` that has some among its layers."""

    def __init__(self, module: nn.Module, stateful: bool | None) -> None:
        super().__init__(module)
        backward = any(getattr(layer, "bidirectional", False) for layer in _sequence(module))
        if backward and stateful:
            raise ValueError("A bidirectional layer needs the future, so it cannot be stateful.")
        self.carries_state = stateful is not False and not backward

    def __call__(self, x: object, state: object) -> tuple[object, object]:
        if self.carries_state:
            (output,), state = self.run([x], state, 0)
            return output, state
        for layer in _sequence(self.module):
            x = layer(x)
            x = x[0] if _returns_pair(layer) else x
        return x, None

    def run(self, xs: Sequence[Any], state: object, first: int) -> tuple[list[object], object]:
        """Layer by layer, so that an `nn.LSTM` or the like takes all the steps in one call."""
        layers, ends = _sequence(self.module), []
        starts = _each(state, sum(map(_is_recurrent, layers)))
        for layer in layers:
            if _is_recurrent(layer):
                skipped = first if len(starts) == 1 else 0
                xs, end = _through(layer, xs, starts.pop(0), skipped)
                ends.append(end)
            else:
                xs = [layer(x) for x in xs]
        return list(xs), _joined(ends)


class ExplicitState(Recurrence):
    """A module whose `forward(x, state)` returns `(output, state)`."""

    carries_state = True

    def __call__(self, x: object, state: object) -> tuple[object, object]:
        return self.module(x, state)


class ImplicitState(Recurrence):
    """A module that makes `count` calls of recurrent layers without a state. Hooks supply one."""

    carries_state = True

    def __init__(self, module: nn.Module, count: int, stateful: bool) -> None:
        super().__init__(module)
        self._count, self._stateful = count, stateful

    def require_step(self, x: object) -> None:
        if _calls_from_rest(Recurrence(self.module), x, self._stateful) != self._count:
            raise ValueError(
                "The module called its recurrent layers on single steps in the first sample, so "
                "their state was carried on, but calls them otherwise in this one. Pass "
                "stateful=False if each sample is a whole sequence. With stateful=True, a call "
                "may take several steps, but each sample must make the same number of calls."
            )

    def __call__(self, x: object, state: object) -> tuple[object, object]:
        with _watching(self.module, _each(state, self._count)) as calls:
            output, _ = super().__call__(x, None)
        return output, _joined([call.end for call in calls])


class AroundLayer(Recurrence):
    """A module with one `nn.LSTM` or the like, and no other recurrent layer.

    If the last step gave that layer the input and the state untouched, and took the next state
    from it, steps whose outputs are not needed join the next one on its way into the layer.
    """

    carries_state = True

    def __init__(self, inner: Recurrence) -> None:
        super().__init__(inner.module)
        self._inner = inner
        self._layer: nn.Module | None = None

    def require_step(self, x: object) -> None:
        self._inner.require_step(x)

    def __call__(self, x: object, state: object) -> tuple[object, object]:
        with _watching(self.module) as calls:
            output, end = self._inner(x, state)
        self._layer = None
        if len(calls) == 1 and isinstance(x, Tensor) and state is not None:
            layer, given, start, result = calls[0]
            if given is x and _same(start, state) and _same(result, end):
                self._layer = layer
        return output, end

    def run(self, xs: Sequence[Any], state: object, first: int) -> tuple[list[object], object]:
        if self._layer is None or state is None or not 0 < first < len(xs):
            return self._inner.run(xs, state, first)
        time, (x, *later) = _time(self._layer, xs[0]), xs[first:]

        def before(layer: nn.Module, *_: object) -> tuple[tuple, dict]:
            return (torch.cat([*xs[:first], x], time), state), {}

        def after(layer: nn.Module, args: tuple, result: tuple) -> tuple:
            return result[0].narrow(time, -x.shape[time], x.shape[time]), result[1]

        # The state before x is never formed. If the module reads it too, its output will show NaN.
        unknown = map_leaves(lambda _, part: torch.full_like(part, math.nan), state)
        with (
            self._layer.register_forward_pre_hook(before, with_kwargs=True),
            self._layer.register_forward_hook(after),
        ):
            output, end = self._inner(x, unknown)
        if any(isinstance(part, Tensor) and part.isnan().any() for part in flat(output)):
            return self._inner.run(xs, state, first)
        outputs, end = self._inner.run(later, end, 0)
        return [output, *outputs], end


def recurrence_of(module: nn.Module, x: object, rest: object, stateful: bool | None) -> Recurrence:
    """The way in which the module keeps a state. If it may have one, it is called on x to see."""
    plain = uncompiled(module)
    if any(map(_is_recurrent, _sequence(plain))) and not _unpacks_pairs(plain, x):
        if isinstance(x, PackedSequence) and stateful:
            raise ValueError("A PackedSequence holds whole sequences, so it cannot be stateful.")
        return Layers(plain, False if isinstance(x, PackedSequence) else stateful)
    if stateful is False:
        return Recurrence(module)
    layers = list(filter(_is_recurrent, plain.modules()))
    around = len(layers) == 1 and isinstance(layers[0], nn.RNNBase)
    found: Recurrence
    if _passes_state(Recurrence(plain), x, rest, bool(stateful), bool(layers)):
        found = ExplicitState(plain if around else module)
    elif layers and (count := _calls_from_rest(Recurrence(plain), x, bool(stateful))):
        found = ImplicitState(plain, count, bool(stateful))
    elif stateful:
        raise ValueError(
            "No state was found in the module. Give it a forward(x, state) that returns "
            "(output, state), or let it call torch's recurrent layers without a state."
        )
    else:
        return Recurrence(module)
    return AroundLayer(found) if around else found


def _unpacks_pairs(sequential: nn.Module, x: object) -> bool:
    """Whether its own layers take the pairs that recurrent ones return, so it runs as written."""
    if not any(map(_returns_pair, _sequence(sequential)[:-1])):
        return False
    try:
        sequential(x)
    except Exception:
        return False
    return True


def _passes_state(
    plain: Recurrence, x: object, rest: object, stateful: bool, has_layers: bool
) -> bool:
    """Whether the second argument and the second result are a state, and not, say, a mask."""
    if len(plain.arguments) < 2:
        return False
    second = list(plain.arguments.values())[1]
    named = rest is not None or bool(_STATE_NAME.fullmatch(second.name))
    if plain.spreads(x) and not named:
        return False
    declared = named or stateful or second.default is second.empty
    if not (declared or has_layers):
        return False
    try:
        with _watching(plain.module) as calls:
            result = plain.module(x, rest)
    except Exception as error:
        if rest is None:
            error.add_note(
                f"The module was given {second.name}=None. If it needs one, pass state=."
            )
        raise
    if not (isinstance(result, tuple | list) and len(result) == 2):
        if second.default is second.empty:
            raise TypeError(f"A forward(x, {second.name}) must return (output, {second.name}).")
        return False
    parts = flat(result[1])
    if not all(isinstance(part, Tensor) for part in parts):
        return False
    return declared or _same(result[1], [call.end for call in calls])


def _calls_from_rest(plain: Recurrence, x: object, stateful: bool) -> int:
    """How many calls of recurrent layers the module makes, if all are for a state to be added to.

    A layer that is given several steps at once has a whole sequence, unless it is `stateful`.
    """
    with _watching(plain.module) as calls:
        plain(x, None)
    for layer, given, start, _ in calls:
        if start is not None or getattr(layer, "bidirectional", False):
            return 0
        single = isinstance(given, Tensor) and given.shape[_time(layer, given)] == 1
        if isinstance(layer, nn.RNNBase) and not (single or stateful):
            return 0
    return len(calls)


class _Call(NamedTuple):
    layer: nn.Module
    input: object
    start: object
    end: object


@contextmanager
def _watching(module: nn.Module, starts: Iterable[object] = ()) -> Iterator[list[_Call]]:
    """List the calls of the recurrent layers inside. In turn, they begin from the `starts`."""
    calls: list[_Call] = []
    waiting = iter(starts)

    def before(layer: nn.Module, args: tuple, named: dict) -> tuple[tuple, dict]:
        given = dict(zip(("input", "hx"), args, strict=False)) | named
        return (given["input"], next(waiting, given.get("hx"))), {}

    def after(layer: nn.Module, args: tuple, result: Tensor | tuple) -> None:
        end = result[1] if isinstance(layer, nn.RNNBase) else result
        calls.append(_Call(layer, args[0], args[1], end))

    layers = list(filter(_is_recurrent, module.modules()))
    hooks = [x.register_forward_pre_hook(before, prepend=True, with_kwargs=True) for x in layers]
    hooks += [layer.register_forward_hook(after) for layer in layers]
    try:
        yield calls
    finally:
        for hook in hooks:
            hook.remove()


def _through(
    layer: nn.Module, xs: Sequence[Tensor], state: object, first: int
) -> tuple[list, object]:
    """A layer's outputs for `xs[first:]`, and its last state. Only an x of three axes has time."""
    if not isinstance(layer, nn.RNNBase):
        outputs = []
        for x in xs:
            state = layer(x, state)
            outputs.append(state[0] if isinstance(state, tuple) else state)
        return outputs[first:], state
    time = int(layer.batch_first and xs[0].ndim > 1)
    if xs[0].ndim < 3:
        output, state = layer(torch.stack(list(xs), time), state)
        return [output.select(time, k) for k in range(first, len(xs))], state
    output, state = layer(torch.cat(list(xs), time), state)
    return list(output.chunk(len(xs), time)[first:]), state


def _time(layer: nn.Module, sequence: Tensor) -> int:
    return int(getattr(layer, "batch_first", False) and sequence.ndim == 3)


def _forward(module: nn.Module) -> Callable[..., object] | None:
    """That of its class, which a scripted module does not have."""
    return getattr(type(module), "forward", None)


def _is_recurrent(layer: nn.Module) -> bool:
    return _forward(layer) in _RECURRENT


def _returns_pair(layer: nn.Module) -> bool:
    return _is_recurrent(layer) and isinstance(layer, nn.RNNBase | nn.LSTMCell)


def _sequence(module: nn.Module) -> list[nn.Module]:
    if _forward(module) is not nn.Sequential.forward:
        return [module]
    assert isinstance(module, nn.Sequential)
    return [layer for child in module for layer in _sequence(child)]


def _joined(states: list[object]) -> object:
    return states[0] if len(states) == 1 else tuple(states)


def _each(state: Any, count: int) -> list[object]:
    """The inverse of `_joined`."""
    return [state] * count if state is None or count == 1 else list(state)


def _same(first: object, second: object) -> bool:
    """Whether both hold the very same tensors."""
    return list(map(id, flat(first))) == list(map(id, flat(second)))
