"""The format of a learner's `state_dict`: a flat dictionary of tensors, whose names never change.

`torch.distributed.checkpoint` loads into the entries that a new learner has. So whatever comes,
goes or changes shape with the stream is serialised in the one entry "varying". Version 1 had those
tensors among the others.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from learning_laws.hamiltonian.controls.controlled import ControlledWeights
from learning_laws.hamiltonian.controls.optimizers import OptimizedWeights
from learning_laws.hamiltonian.model.inspection import without_wrappers
from learning_laws.hamiltonian.model.packing import pack, unpack
from learning_laws.hamiltonian.model.parts import Memory, copied

VERSION = 2


def version_of(saved: Mapping[str, Tensor]) -> int:
    if not 1 <= (version := int(saved.get("version", 0))) <= VERSION:
        raise ValueError(f"The saved learner has format version {version}, not 1 to {VERSION}.")
    return version


@dataclass(frozen=True)
class Contents:
    """All that a learner's next step depends on."""

    modules: Mapping[str, nn.Module]
    memories: Mapping[str, Memory]
    controls: Mapping[str, ControlledWeights]
    resizable: set[str]
    """The memories in which every entry may vary. In the others, those whose names have a "/"."""
    device: torch.device

    def saved(self) -> Memory:
        varying = {
            f"{group}.{name}": x
            for group, memory in self._memories().items()
            for name, x in memory.items()
            if self._varies(group, name)
        }
        for group, optimized in self._optimized().items():
            varying |= pack(optimized.state_dict(), f"{group}.optimizer")
        varying |= pack(self._extra_states() or None, "extra")
        version = torch.tensor(VERSION)
        return {"version": version, **copied(self._fixed()), "varying": _serialized(varying)}

    @torch.no_grad()
    def load(self, saved: Mapping[str, Tensor]) -> None:
        given = {without_wrappers(name): x for name, x in saved.items() if name != "version"}
        if version_of(saved) > 1:
            given |= _deserialized(given.pop("varying", None))
        memories, fixed, optimized = self._memories(), self._fixed(), self._optimized()
        roots = [f"{group}.{key}/" for group, memory in memories.items() for key in memory]
        roots += [f"{group}.optimizer/" for group in optimized]
        roots += [f"{group}." for group in self.resizable]
        grown = [name for name in given if name.startswith((*roots, "extra/"))]
        absent = [f"{x}.optimizer" for x in optimized if f"{x}.optimizer/outline" not in given]
        misfits = {name.partition("/")[0] for name in fixed.keys() ^ (given.keys() - grown)}
        if misfits := misfits.union(absent) or {
            name for name, x in fixed.items() if x.shape != given[name].shape
        }:
            names = ", ".join(sorted(misfits))
            raise ValueError(f"The saved learner differs from this one in {names}.")
        for group, control in optimized.items():
            control.load_state_dict(unpack(given, f"{group}.optimizer"))
        for group, extra in (unpack(given, "extra") or {}).items():
            self.modules[group].load_state_dict(extra, strict=False)
        for name, tensor in fixed.items():
            tensor.copy_(given[name])
        for group, memory in memories.items():
            for key in [key for key in memory if self._varies(group, key)]:
                del memory[key]
        for name in sorted(grown, key=lambda name: (len(name), name)):
            group, _, key = name.partition(".")
            if group in memories and group not in optimized:
                memories[group][key] = given[name].to(self.device, copy=True)

    def _varies(self, group: str, name: str) -> bool:
        return "/" in name or group in self.resizable

    def _memories(self) -> dict[str, Memory]:
        return {**self.memories, **{group: x.memory for group, x in self.controls.items()}}

    def _optimized(self) -> dict[str, OptimizedWeights]:
        return {k: x for k, x in self.controls.items() if isinstance(x, OptimizedWeights)}

    def _extra_states(self) -> dict[str, dict[str, Any]]:
        """The entries of the modules' own `state_dict` that are not tensors."""
        found = {
            group: {name: x for name, x in module.state_dict().items() if not isinstance(x, Tensor)}
            for group, module in self.modules.items()
        }
        return {group: entries for group, entries in found.items() if entries}

    def _fixed(self) -> Memory:
        tensors = {
            without_wrappers(name): x
            for group, module in self.modules.items()
            for name, x in module.state_dict(prefix=f"{group}.").items()
            if isinstance(x, Tensor)
        }
        for name in (name for name, x in tensors.items() if is_lazy(x)):
            raise ValueError(f"{name} is lazy, and has no shape yet. Call predict(x) once first.")
        for group, memory in self._memories().items():
            tensors |= {f"{group}.{k}": x for k, x in memory.items() if not self._varies(group, k)}
        return tensors


class _Bytes(Tensor):
    """A tensor that `torch.distributed.checkpoint` stores as an object, which may change size."""

    def __create_write_items__(self, name: str, _: Tensor) -> list[Any]:
        from torch.distributed.checkpoint.metadata import MetadataIndex
        from torch.distributed.checkpoint.planner import WriteItem, WriteItemType

        return [WriteItem(MetadataIndex(name), WriteItemType.BYTE_IO)]

    def __reduce_ex__(self, protocol: object) -> Any:
        """Pickled as a plain tensor, which `torch.load` accepts."""
        return self.as_subclass(Tensor).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict) -> Tensor:
        return self.clone().as_subclass(_Bytes)


def _serialized(tensors: Memory) -> Tensor:
    import safetensors.torch  # not on import, so that learning needs only torch

    data = safetensors.torch.save(copied({k: x.to_dense().cpu() for k, x in tensors.items()}))
    return torch.frombuffer(bytearray(data), dtype=torch.uint8).as_subclass(_Bytes)


def _deserialized(data: Tensor | None) -> Memory:
    import safetensors.torch

    try:
        return safetensors.torch.load(b"" if data is None else data.cpu().numpy().tobytes())
    except safetensors.SafetensorError as error:
        raise ValueError("The saved learner's entry 'varying' is missing or damaged.") from error
