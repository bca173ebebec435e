"""Which files in a folder are a run's, so that nothing else is ever replaced."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

FLOW_FOLDER = "flow"
OCCLUSION_FOLDER = "occlusion"
VIDEO = "flow.mp4"
METRICS = "metrics.csv"
PLOT = "metrics.png"
CHECKPOINT = "checkpoint.safetensors"
JOURNAL = "journal.bin"

# In the order of removal, so that a half-cleared folder is never taken for a run to resume.
_SINGLE = (CHECKPOINT, JOURNAL, VIDEO, METRICS, PLOT)
_NUMBER = r"([0-9]{6}|[1-9][0-9]{6,})"
_NAMES = {
    "": "|".join(map(re.escape, _SINGLE)),
    FLOW_FOLDER: rf"{_NUMBER}\.(flo|png)",
    OCCLUSION_FOLDER: rf"{_NUMBER}\.png",
}


def numbered(folder: Path, pair: int, suffix: str) -> Path:
    return folder / f"{pair:06d}{suffix}"


def existing_results(folder: Path) -> list[Path]:
    """The files in `folder` that a run writes."""
    single = [folder / name for name in _SINGLE if (folder / name).exists()]
    return single + sorted(path for path in _matching(folder, "{}") if path.parent != folder)


def clear(folder: Path, *, from_pair: int | None = None) -> None:
    """Remove a run's files, or only those numbered from a pair on, and what a kill left undone."""
    for path in existing_results(folder):
        if from_pair is None or (path.parent != folder and int(path.stem) >= from_pair):
            path.unlink()
    for path in list(_matching(folder, r"\.+({})(\.partial)+")):
        path.unlink()


def require_apart(folder: Path, frames: Sequence[Path], weights: Path | None) -> None:
    """Refuse inputs that a run would remove, or images among which it would put its own."""
    inputs = [*frames, weights] if weights else frames
    results = {_identity(path) for path in existing_results(folder) if path.exists()}
    for path in inputs if results else ():
        if path.exists() and _identity(path) in results:
            raise ValueError(f"{path} would be replaced by the output. Choose another folder.")
    written = [folder / name for name in _NAMES if (folder / name).is_dir()]
    for parent in {path.parent for path in frames} if len(frames) > 1 else ():
        if any(map(parent.samefile, written)):
            raise ValueError(
                f"The output would mix with the images in {parent}. Choose another folder."
            )


def _matching(folder: Path, form: str) -> Iterator[Path]:
    for name, pattern in _NAMES.items():
        if (folder / name).is_dir():
            ours = re.compile(form.format(pattern))
            yield from (path for path in (folder / name).iterdir() if ours.fullmatch(path.name))


def _identity(path: Path) -> tuple[int, int]:
    """What is the same for a file under any name, link or letter case."""
    status = path.stat()
    return status.st_dev, status.st_ino
