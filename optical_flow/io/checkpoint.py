"""Checkpoints: tensors and JSON settings in one safetensors file, with a checksum and no pickle."""

import json
import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from optical_flow.io.atomic import write_atomically

_FORMAT = "optical-flow checkpoint"
_VERSION, _WITHOUT_CHECKSUM = "2", "1"


def write_checkpoint(
    path: str | os.PathLike[str], tensors: Mapping[str, Tensor], settings: Mapping[str, Any]
) -> None:
    """Write the file atomically: an earlier checkpoint survives any failure."""
    import safetensors.torch

    on_host = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    text = json.dumps(settings, default=lambda number: number.item())  # numpy's scalars
    metadata = {"format": _FORMAT, "version": _VERSION, "settings": text}
    metadata["checksum"] = _checksum(on_host, text)
    write_atomically(path, safetensors.torch.save(on_host, metadata), durable=True)


def read_checkpoint(path: str | os.PathLike[str]) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors, on the CPU, and the settings."""
    import safetensors.torch

    data = Path(path).read_bytes()  # safetensors itself opens only names that are UTF-8
    try:
        tensors = safetensors.torch.load(data)
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is damaged or is not an {_FORMAT}: {error}") from error
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    metadata = header.get("__metadata__") or {}
    if metadata.get("format") != _FORMAT:
        raise ValueError(f"{path} is not an {_FORMAT}.")
    version, text = metadata.get("version"), metadata.get("settings", "")
    if version not in (_WITHOUT_CHECKSUM, _VERSION):
        raise ValueError(
            f"{path} has format version {version}; "
            f"this release reads {_WITHOUT_CHECKSUM} and {_VERSION}."
        )
    if version == _VERSION and metadata.get("checksum") != _checksum(tensors, text):
        raise ValueError(f"{path} is damaged: its contents do not match its checksum.")
    return tensors, json.loads(text)


def _checksum(tensors: Mapping[str, Tensor], settings: str) -> str:
    """The CRC-32 of the settings and of each tensor's name, type, shape and bytes."""
    total = zlib.crc32(settings.encode())
    for name, tensor in sorted(tensors.items()):
        kind = str(tensor.dtype).removeprefix("torch.")
        total = zlib.crc32(json.dumps([name, kind, list(tensor.shape)]).encode(), total)
        if tensor.numel():
            values = tensor.detach().as_strided((tensor.numel(),), (1,))
            total = zlib.crc32(values.view(torch.uint8).numpy().data, total)
    return f"{total:08x}"
