"""From an input's name to its files."""

import errno
import os
import re
from fnmatch import fnmatchcase
from pathlib import Path

from optical_flow.io.decoding.source import VideoError

IMAGE_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jfif", ".jp2", ".webp", ".bmp", ".tga"),
    *(".pbm", ".pgm", ".ppm", ".pnm", ".tif", ".tiff"),
)

# `Path` has made one slash of a URL's two. A single letter is a Windows drive.
_PROTOCOL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:[/\\]|(pipe|fd|file|concat|data|subfile|async):")
_WILDCARD = re.compile(r"[*?[]")


def input_files(path: str | os.PathLike[str]) -> list[Path]:
    """The one file that `path` names, or the images of a folder or a glob in natural order.

    A name that exists is never taken for a pattern.
    """
    path = Path(path)
    if path.parts[:1] == ("~",) and not path.exists():  # a shell leaves it in a quoted pattern
        path = path.expanduser()
    if path.is_file():
        return [path]
    if path.is_dir():
        found, nothing = _visible(path), "holds no images"
    elif path.exists():
        raise VideoError(f"{path} is a pipe or a device. Save the video to a file first.")
    elif _PROTOCOL.match(str(path)) and not Path(path.parts[0]).exists():
        raise VideoError("The input is a URL, and only local files are read. Download it first.")
    elif _WILDCARD.search(str(path)):
        found, nothing = _matches(path), "is not a file, and as a pattern it matches no images"
    else:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
    images = [file for file in found if _is_image(file)]
    if not images:
        raise VideoError(f"{path} {nothing} ({', '.join(IMAGE_SUFFIXES)}).")
    return sorted(images, key=_natural)


def _is_image(path: Path) -> bool:
    """A broken link counts, so that it is reported and leaves no silent gap."""
    return path.suffix.lower() in IMAGE_SUFFIXES and (path.is_file() or not path.exists())


def _visible(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if not path.name.startswith(".")]


def _matches(pattern: Path) -> list[Path]:
    """`glob`, in any letter case, with the folders that exist taken literally."""
    if pattern.exists():
        return [pattern]
    if pattern == pattern.parent:
        return []
    folders = filter(Path.is_dir, _matches(pattern.parent))
    paths = (path for folder in folders for path in _visible(folder))
    return [path for path in paths if fnmatchcase(path.name.casefold(), pattern.name.casefold())]


def _natural(path: Path) -> tuple[list[list[int | str]], Path]:
    """A key by which frame2 precedes Frame10."""
    parts = (re.split(r"(\d+)", part.casefold()) for part in path.with_suffix("").parts)
    return [[int(run) if k % 2 else run for k, run in enumerate(runs)] for runs in parts], path
