"""Finding the flow files and masks that a run has lost, and writing them again."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from optical_flow.commands.recording.journal import UNRECORDED, Settings, file_checksum
from optical_flow.commands.recording.results import pair_files, write_pair_files
from optical_flow.imaging.frames import Frame
from optical_flow.io.flo import read_flo
from optical_flow.io.png import decode_image

if TYPE_CHECKING:
    from optical_flow.learner.online import FlowLearner


def damaged_rows(folder: Path, settings: Settings, rows: Iterable[np.void]) -> Iterator[int]:
    """The indices of the rows with a file that is missing, or is not as it was written."""
    for index, row in enumerate(rows):
        files = zip(pair_files(folder, settings, row["pair"]), row["files"], strict=True)
        if not all(_is_whole(path, checksum) for path, checksum in files if path):
            yield index


def _is_whole(path: Path, checksum: int) -> bool:
    """A file without a checksum must at least open."""
    try:
        if checksum != UNRECORDED:
            return bool(file_checksum(path) == checksum)
        (read_flo if path.suffix == ".flo" else decode_image)(path)
    except (FileNotFoundError, ValueError):
        return False
    return True


def write_again(
    folder: Path,
    settings: Settings,
    rows: np.ndarray,
    damaged: set[int],
    learner: "FlowLearner",
    frames: Iterable[Frame],
) -> None:
    """Write the files of the damaged rows, and put their checksums in `rows`.

    A pair's flow depends on all that was learned before it, so a new learner goes through the
    run's frames from the first.
    """
    for index, frame in enumerate(frames, start=-1):
        flow = learner.step(frame.image, learn=not settings.frozen)
        if index in damaged:
            assert flow is not None
            assert learner.occlusion is not None
            pair = rows["pair"][index]
            for path in filter(None, pair_files(folder, settings, pair)):
                path.parent.mkdir(exist_ok=True)
            _, rows["files"][index] = write_pair_files(
                folder, settings, pair, flow, learner.occlusion
            )
