"""Hooks that record each map's inputs, for those calls that a backward pass reaches."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from learning_laws.cost_to_come import compiled
from learning_laws.cost_to_come.calibration import output_moments
from learning_laws.cost_to_come.layer_filter import Counts
from learning_laws.cost_to_come.layers import (
    Affine,
    Convolution,
    Inputs,
    affine_maps,
    ends_in_convolution,
    merge,
    sample,
)

_MOST_PARTS = 64


class Recorder:
    """Watches a model's affine maps. It is keyed by their weights.

    Attributes:
        biases: Each watched weight's bias, or None if it has none that is its alone.
        counts: Those of each weight's filter, which say what its next step needs.
        parts: The inputs of each call since the gradients were cleared.
        convolutional: The convolutions make the model's outputs, and not a dense layer's inputs. So
            each learns as a linear layer would that is applied to every patch.
    """

    def __init__(self) -> None:
        self.biases: dict[Tensor, Tensor | None] = {}
        self.counts: dict[Tensor, Counts] = defaultdict(Counts)
        self.parts: dict[Tensor, list[Inputs]] = defaultdict(list)
        self._handles: list[RemovableHandle] = []
        self.convolutional = self._recompiled = False

    def watch(self, model: nn.Module, parameters: set[Tensor]) -> None:
        """Hook the modules that own these parameters, in place of any hooked before."""
        self.release()
        self.convolutional = ends_in_convolution(model)
        partners: dict[Tensor | None, set[Tensor | None]] = defaultdict(set)
        weights = []
        for module in model.modules():
            maps = [each for each in affine_maps(module) if each.weight in parameters]
            for each in maps:
                weights.append(each.weight)
                partners[each.weight].add(each.bias)
                partners[each.bias].add(each.weight)
            if maps:
                hook = Hook(self, module, maps)
                self._handles.append(module.register_forward_hook(hook, with_kwargs=True))
        for weight in weights:
            bias, *others = partners[weight]
            alone = not others and bias in parameters and len(partners[bias]) == 1
            self.biases[weight] = bias if alone else None

    def release(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._handles, self.biases, self.counts = [], {}, defaultdict(Counts)

    def recompile(self) -> None:
        """Have compiled code made again, once, because the hooks did not run.

        Torch reuses what it compiled for a model without hooks, and does not check for new ones.
        """
        if not self._recompiled:
            self._recompiled = True
            torch.compiler.reset()

    def add(self, weight: Tensor, inputs: Inputs) -> None:
        parts = self.parts[weight]
        parts.append(inputs)
        if len(parts) > _MOST_PARTS:
            parts[:] = [merge(parts)]

    def take(self) -> dict[Tensor, list[Inputs]]:
        """What was recorded since the last call."""
        parts, self.parts = self.parts, defaultdict(list)
        return parts


class Hook:
    """A module's forward hook. A copy of the model gets one that does nothing."""

    def __init__(self, recorder: Recorder, module: nn.Module, maps: list[Affine]) -> None:
        self.recorder, self.module, self.maps = recorder, module, maps
        self.key = compiled.register(self)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return CopiedHook, ()

    def __call__(
        self, module: nn.Module, args: tuple[object, ...], kwargs: dict[str, object], output: object
    ) -> object:
        if not torch.is_grad_enabled() or torch.compiler.is_exporting():
            return None
        sources = [each.find(args, kwargs, output) for each in self.maps]
        if not torch.compiler.is_compiling():
            self._watch(sources, output)
        elif isinstance(module, nn.RNNBase | nn.RNNCellBase):
            torch.compiler.disable(self._watch)(sources, output)
        else:
            return compiled.tapped(self.key, sources[0], output)
        return None

    def _watch(self, sources: list[object], output: object) -> None:
        """Sample the inputs now, and record them if a gradient comes back to the output."""
        self.before_call()
        wanted = [each for each in zip(self.maps, sources, strict=True) if self._wants(each[0])]
        if not wanted or torch.jit.is_tracing():
            return
        # A hook on a view is lost if the view is then changed in place.
        results = [z if z._base is None else z._base for z in _tensors(output) if z.requires_grad]
        samples = [
            (each, self._sample(each, given, not given.is_leaf))
            for each, source in wanted
            for given in islice(_tensors(source), 1 if results else 0)
        ]
        values = results[0].detach().clone() if samples and self._calibrating() else None

        def record(slope: Tensor | None) -> None:
            while samples:
                self._record(*samples.pop(), values, slope)

        for z in results:
            z.register_hook(record)

    def before_call(self) -> None:
        """Drop the inputs of any gradients that were cleared without the optimiser."""
        for each in self.maps:
            if each.weight.grad is None:
                self.recorder.parts.pop(each.weight, None)

    def on_backward(self, given: Tensor, learned: bool, output: Tensor, slope: Tensor) -> None:
        """Sample and record at once, for a compiled model."""
        if self._wants(only := self.maps[0]):
            inputs = self._sample(only, given, learned)
            self._record(only, inputs, output if self._calibrating() else None, slope)

    def _wants(self, each: Affine) -> bool:
        return each.weight.requires_grad and self.recorder.counts[each.weight].want_inputs()

    def _calibrating(self) -> bool:
        calibrated = self.recorder.counts[self.maps[0].weight].calibrated
        return not calibrated and (isinstance(self.module, nn.Linear) or self._by_patch())

    def _by_patch(self) -> bool:
        return self.recorder.convolutional and isinstance(self.module, Convolution)

    def _sample(self, each: Affine, given: Tensor, learned: bool) -> Inputs | None:
        seed = self.recorder.counts[each.weight].examples
        inputs = sample(self.module, each.weight, given, learned, seed)
        return replace(inputs, positions=1) if inputs and self._by_patch() else inputs

    def _record(
        self, each: Affine, inputs: Inputs | None, output: Tensor | None, slope: Tensor | None
    ) -> None:
        if inputs is None:
            return
        if output is not None and slope is not None and _is_plain(slope) and not slope.is_meta:
            inputs = replace(inputs, moments=output_moments(output, slope))
        self.recorder.add(each.weight, inputs)


class CopiedHook:
    """Pickles of whole models name this class, so it must stay where it is."""

    def __call__(self, *_: object) -> None:
        return None


def _tensors(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        if _is_plain(value):
            yield value
    elif isinstance(value, tuple | list):
        for each in value:
            yield from _tensors(each)


def _is_plain(tensor: Tensor) -> bool:
    """Whether it may be kept, which one inside a transform of `torch.func` may not."""
    return torch.func.debug_unwrap(tensor, recurse=False) is tensor
