"""Checkpoints: tensors and JSON settings in one versioned safetensors file, with no pickle."""

import json
import os
from collections.abc import Mapping
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

from optical_flow.io.atomic import write_atomically

_FORMAT = "optical-flow checkpoint"
_VERSION = "1"


def write_checkpoint(
    path: str | os.PathLike[str], tensors: Mapping[str, Tensor], settings: Mapping[str, Any]
) -> None:
    """Write the file atomically: an earlier checkpoint survives any failure."""
    on_host = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    text = json.dumps(settings, default=lambda number: number.item())  # numpy's scalars
    metadata = {"format": _FORMAT, "version": _VERSION, "settings": text}
    write_atomically(path, safetensors.torch.save(on_host, metadata), durable=True)


def read_checkpoint(path: str | os.PathLike[str]) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors, on the CPU, and the settings."""
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            metadata, names = file.metadata() or {}, file.keys()
            if metadata.get("format") != _FORMAT:
                raise ValueError(f"{path} is not an {_FORMAT}.")
            if metadata["version"] != _VERSION:
                raise ValueError(
                    f"{path} has format version {metadata['version']}; "
                    f"this release reads version {_VERSION}."
                )
            return {name: file.get_tensor(name) for name in names}, json.loads(metadata["settings"])
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is damaged or is not an {_FORMAT}: {error}") from error
