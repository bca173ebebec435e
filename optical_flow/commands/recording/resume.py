"""The checks that a folder's run can be continued. None of them changes the folder."""

from collections.abc import Iterable
from dataclasses import asdict
from itertools import islice, pairwise
from pathlib import Path

import numpy as np

from optical_flow.commands.recording.journal import ROW, Settings, checksum, read_journal
from optical_flow.commands.recording.results import pair_files
from optical_flow.imaging.frames import Frame
from optical_flow.io.folder import CHECKPOINT, JOURNAL, VIDEO, existing_results

_REMEDY = "Choose another folder, or pass --overwrite to start again."


def finished_rows(folder: Path, settings: Settings) -> np.ndarray:
    """The journal's rows, if its run had these settings. An unused folder has none."""
    if not existing_results(folder):
        return np.empty(0, ROW)
    if not (folder / JOURNAL).exists():
        raise ValueError(f"{folder} holds results, but no {JOURNAL} to resume from. {_REMEDY}")
    earlier, rows = read_journal(folder / JOURNAL)
    changes = [
        _option(name, value)
        for name, value in asdict(earlier).items()
        if value != getattr(settings, name)
    ]
    if changes:
        raise ValueError(
            f"The run in {folder} had other settings: it was started {' and '.join(changes)}."
        )
    return rows


def _option(name: str, value: object) -> str:
    flag = f"--{name.replace('_', '-')}"
    if not value:
        return f"without {flag}"
    if name == "weights":
        return f"with {flag} from another checkpoint"
    return f"with {flag}" if value is True else f"with {flag} {value}"


def require_same_input(folder: Path, rows: np.ndarray, frames: Iterable[Frame]) -> None:
    """Refuse unless `frames` begin with the very frames that the rows came from."""
    found = pairwise(map(checksum, islice(frames, len(rows) + 1)))
    for row in rows:
        if next(found, None) != tuple(row["checksums"]):
            raise ValueError(
                f"The run in {folder} had a different input: the pair that starts at frame "
                f"{row['pair']} is not the same. {_REMEDY}"
            )


def require_whole(folder: Path, settings: Settings, rows: np.ndarray, pairs: int) -> None:
    """Refuse unless the folder still holds the results of its checkpoint's `pairs`."""
    if pairs > len(rows):
        raise ValueError(f"{folder / CHECKPOINT} is not from the run in {folder}. {_REMEDY}")
    files = (path for pair in rows["pair"][:pairs] for path in pair_files(folder, settings, pair))
    for path in (folder / VIDEO, *files):
        if path and not path.exists():
            raise ValueError(f"{path} is missing, so the run cannot be resumed. {_REMEDY}")
