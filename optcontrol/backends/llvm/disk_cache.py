"""Compiled code kept on disk, which any number of processes may read and write at once.

An entry is one file, named by the hash of its key: a SHA-256 checksum, and then the content. It
appears by an atomic rename. An entry that is missing, damaged or cannot be written is a miss.
"""

from __future__ import annotations

import hashlib
import os
import tempfile
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path

_FORMAT = "kernels-1"
MOST_BYTES = 2**28
_SHARDS = 16  # folders, each bounded for itself so that a write never lists the whole cache
_CHECKSUM = 32  # bytes


def _path(key: str) -> Path | None:
    folder = os.environ.get("OPTCONTROL_CACHE_DIR")
    if folder == "":
        return None
    name = hashlib.sha256(key.encode()).hexdigest()
    root = user_cache_path("optcontrol", appauthor=False) if folder is None else Path(folder)
    return root / _FORMAT / name[0] / name


def _checksum(path: Path, content: bytes) -> bytes:
    """It covers the name too, so that one entry's file cannot pass for another's."""
    return hashlib.sha256(path.name.encode() + content).digest()


def read(key: str) -> bytes | None:
    if (path := _path(key)) is None:
        return None
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    content = stored[_CHECKSUM:]
    if stored[:_CHECKSUM] != _checksum(path, content):
        return None
    with suppress(OSError):
        os.utime(path)
    return content


def write(key: str, content: bytes) -> None:
    room = MOST_BYTES // _SHARDS - _CHECKSUM - len(content)
    if (path := _path(key)) is None or room < 0:
        return
    with suppress(OSError):
        path.parents[1].mkdir(mode=0o700, parents=True, exist_ok=True)
        path.parent.mkdir(exist_ok=True)
        _evict(path.parent, room)
        descriptor, temporary = tempfile.mkstemp(dir=path.parent)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(_checksum(path, content) + content)
            Path(temporary).replace(path)
        finally:
            Path(temporary).unlink(missing_ok=True)


def _evict(shard: Path, room: int) -> None:
    """Keep as many of the files that were used last as fit in `room` bytes."""
    files = []
    for file in shard.iterdir():
        with suppress(FileNotFoundError):  # another process may be evicting too
            status = file.stat()
            files.append((status.st_mtime_ns, status.st_size, file))
    for _, size, file in sorted(files, reverse=True):
        room -= size
        if room < 0:
            file.unlink(missing_ok=True)
