"""Writing a file, or an addition to one, whole or not at all."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A hidden file to write, which takes the place of `path` if the block succeeds."""
    partial = partial_name(path)
    try:
        with _named(path):
            yield partial
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def partial_name(path: Path) -> Path:
    """Where `path` lies while it is written, and where a killed process leaves it."""
    return path.with_name(f".{path.name}.partial")


def write_atomically(path: str | os.PathLike[str], data: bytes, *, durable: bool = False) -> None:
    """Replace `path` by `data`. A failure or an interrupt leaves what was there before.

    With `durable`, the data reach the disk before they take the name, so a power cut is safe too.
    """
    with replacing(Path(path)) as partial, partial.open("wb") as file:
        file.write(data)
        if durable:
            file.flush()
            os.fsync(file.fileno())


def append_atomically(path: Path, data: bytes) -> None:
    """Add `data` to the end of a file. If the disk takes only a part, that part is cut off."""
    with _named(path):
        size = path.stat().st_size
        try:
            with path.open("ab") as file:
                file.write(data)
        except OSError:
            os.truncate(path, size)
            raise


@contextmanager
def _named(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
