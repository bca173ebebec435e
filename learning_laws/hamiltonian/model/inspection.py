"""What a torch module holds now, and calling one without changing it."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

_COMPILED = "_orig_mod"  # what torch.compile calls the module inside its wrapper


def uncompiled(module: nn.Module) -> nn.Module:
    return dict(module.named_children()).get(_COMPILED, module)


def without_wrappers(name: str) -> str:
    """The name that an entry of a `state_dict` would have without `torch.compile`."""
    return name.replace(f"{_COMPILED}.", "")


def named_parameters(modules: Mapping[str, nn.Module]) -> dict[str, Tensor]:
    """Each parameter once, frozen ones too, by the name of its module and its own."""
    found: dict[int, tuple[str, Tensor]] = {}
    for prefix, module in modules.items():
        for name, parameter in module.named_parameters(prefix, remove_duplicate=False):
            found.setdefault(id(parameter), (name, parameter))
    return dict(found.values())


class Buffers:
    """The modules' buffers, which get back their present values when the block ends."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self.tensors = [x for module in modules for x in module.buffers() if not is_lazy(x)]

    def values(self) -> list[Tensor]:
        return [x.detach().clone() for x in self.tensors]

    def __enter__(self) -> "Buffers":
        self._before = self.values()
        return self

    def __exit__(self, *_: object) -> None:
        for buffer, value in zip(self.tensors, self._before, strict=True):
            buffer.detach().copy_(value)


@contextmanager
def evaluating(*modules: nn.Module) -> Iterator[None]:
    """Evaluation mode, without a graph. Each layer then gets back its own mode and its buffers."""
    training = [layer for module in modules for layer in module.modules() if layer.training]
    try:
        for layer in training:
            layer.training = False
        with Buffers(modules), torch.no_grad():
            yield
    finally:
        for layer in training:
            layer.training = True
