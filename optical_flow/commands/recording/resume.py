"""The checks that a folder's run can be continued. None of them changes the folder."""

from collections.abc import Iterable
from dataclasses import asdict
from itertools import islice
from pathlib import Path

import numpy as np

from optical_flow.commands.recording.journal import ROW, Settings, checksum, read_journal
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


def require_same_input(folder: Path, rows: np.ndarray, frames: Iterable[Frame]) -> bool:
    """Refuse unless `frames` begin with the very images that the rows came from.

    Returns whether their times are the same too, which a better decoder may have changed.
    """
    frames = islice(frames, len(rows) + 1)
    first, same_times = next(frames), True

    def different(row: np.void) -> ValueError:
        return ValueError(
            f"The run in {folder} had a different input: the pair that starts at frame "
            f"{row['pair']} is not the same. {_REMEDY}"
        )

    for row in rows:
        later = next(frames, None)
        if later is None or checksum(Frame(later.image, row["time"])) != row["checksums"][1]:
            raise different(row)
        same_times &= bool(later.time == row["time"])
    # The journal lacks the first frame's time, which is known only where that is frame 0.
    for row in rows[:1]:
        if (same_times or row["pair"] == 0) and checksum(first) != row["checksums"][0]:
            raise different(row)
    return same_times


def require_whole(folder: Path, rows: np.ndarray, pairs: int) -> None:
    """Refuse unless the folder still has the journal and the video of its checkpoint's `pairs`."""
    if pairs > len(rows):
        raise ValueError(f"{folder / CHECKPOINT} is not from the run in {folder}. {_REMEDY}")
    if not (folder / VIDEO).exists():
        raise ValueError(f"{folder / VIDEO} is missing, so the run cannot be resumed. {_REMEDY}")
