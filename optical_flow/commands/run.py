"""`optical-flow run`. torch is imported only once the input has been found."""

import hashlib
import warnings
from collections.abc import Callable, Generator
from contextlib import closing
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import numpy as np
import typer
from tqdm import tqdm

import optical_flow as of
from optical_flow.commands import terminal
from optical_flow.commands.recording import repair
from optical_flow.commands.recording import resume as resuming
from optical_flow.commands.recording.journal import Format, Settings
from optical_flow.commands.recording.pipeline import record
from optical_flow.commands.recording.results import Results
from optical_flow.imaging.frames import Frame
from optical_flow.io.decoding.paths import input_files
from optical_flow.io.decoding.source import MAX_DECODED
from optical_flow.io.folder import CHECKPOINT, METRICS, existing_results, require_apart
from optical_flow.io.kitti import KITTI_RANGE

if TYPE_CHECKING:
    from optical_flow.learner.online import FlowLearner

Inputs = Annotated[
    list[str],
    typer.Argument(
        metavar="INPUT",
        help="A video, a GIF, a multi-page TIFF, a folder of images, or a glob in quotes.",
    ),
]
Start = Annotated[
    int, typer.Option(metavar="N", min=0, help="Skip N frames. The files are numbered from N.")
]
FlowFormat = Annotated[Format, typer.Option("--format", help="How each pair's flow is stored.")]
Occlusion = Annotated[
    bool, typer.Option("--occlusion", help="Write a mask of each pair's occluded pixels.")
]
MaxSpeed = Annotated[
    float | None,
    typer.Option(
        metavar="PIXELS",
        help="The speed shown in full colour.",
        show_default="1.5% of the diagonal",
    ),
]
Weights = Annotated[
    Path | None,
    typer.Option(metavar="CHECKPOINT", help="Start from what an earlier run has learned."),
]
FromScratch = Annotated[
    bool, typer.Option("--from-scratch", help="Start untrained, without the shipped weights.")
]
Frozen = Annotated[bool, typer.Option("--frozen", help="Do not learn, which is quicker.")]
Resume = Annotated[bool, typer.Option("--resume", help="Go on with the interrupted run in DIR.")]


def run(
    inputs: Inputs,
    out: terminal.Out,
    resize: terminal.Resize = None,
    start: Start = 0,
    frames: terminal.Frames = None,
    flow_format: FlowFormat = Format.flo,
    occlusion: Occlusion = False,
    max_speed: MaxSpeed = None,
    weights: Weights = None,
    from_scratch: FromScratch = False,
    frozen: Frozen = False,
    device: terminal.Device = "auto",
    resume: Resume = False,
    overwrite: terminal.Overwrite = False,
) -> None:
    """Learn the flow of a video, and write it with a colour video, metrics and a checkpoint."""
    results: Results | None = None
    with terminal.reported(out, lambda error: _kept(error, results)), warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="PIL")  # it remarks on tags that are not used
        video = _one(inputs)
        if resume and overwrite:
            raise ValueError("Pass either --resume or --overwrite, not both.")
        if weights and from_scratch:
            raise ValueError("Pass either --weights or --from-scratch, not both.")
        if max_speed is not None and not 1e-6 <= max_speed <= 1e6:
            raise ValueError(f"--max-speed takes a positive number of pixels, not {max_speed}.")
        size = terminal.parse_size(resize, MAX_DECODED)
        settings = Settings(
            resize=f"{size[0]}x{size[1]}" if size else None,
            start=start,
            format=flow_format,
            occlusion=occlusion,
            max_speed=max_speed,
            from_scratch=from_scratch,
            frozen=frozen,
            weights=_digest(weights) if weights else None,
        )
        info = of.video_info(video)
        require_apart(out, input_files(video), weights)
        if not (resume or overwrite) and existing_results(out):
            raise FileExistsError(
                f"{out} already holds results. Pass --resume or --overwrite, or another folder."
            )

        read = partial(of.read_video, video, size=size)
        rows = _rows_to_resume(out, settings, read, frames) if resume else None
        new_learner = partial(_new_learner, device, weights, from_scratch)
        if rows is not None and (out / CHECKPOINT).exists():
            learner = _load(out / CHECKPOINT, device)
            resuming.require_whole(out, rows, learner.pairs)
            _repair(out, settings, rows[: learner.pairs], read, new_learner)
        else:
            learner = new_learner()
        terminal.parse_size(resize, learner.config.max_pixels)

        done = learner.pairs
        results = Results(out, settings, info, None if rows is None else rows[:done])
        source = read(start=start + done, max_pixels=learner.config.max_pixels)
        counts = [n - 1 for n in (frames, (info.frames or 0) - start) if n and n > done]
        with closing(source), _progress(initial=done, total=min(counts, default=None)) as bar:
            record(learner, islice(source, frames and frames - done), results, bar.update)
        _summarize(results)


def _one(inputs: list[str]) -> str:
    """A shell sorts frame10 before frame2, and that cannot be told from an order that is meant."""
    if len(inputs) > 1:
        raise ValueError(
            f"run takes one input, not {len(inputs)}. Put a pattern in quotes: 'frames/*.png'."
        )
    if not inputs[0]:
        raise ValueError("The input's name is empty.")
    return inputs[0]


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _load(path: Path, device: str) -> "FlowLearner":
    try:
        return of.FlowLearner.load(path, device)
    except (KeyError, TypeError) as error:
        raise ValueError(f"{path} is not a checkpoint of optical-flow run.") from error


def _new_learner(device: str, weights: Path | None, from_scratch: bool) -> "FlowLearner":
    if weights is None:
        return of.FlowLearner(device, pretrained=not from_scratch)
    learner = _load(weights, device)
    learner.reset_state()
    return learner


def _rows_to_resume(
    out: Path,
    settings: Settings,
    read: Callable[..., Generator[Frame, None, None]],
    frames: int | None,
) -> np.ndarray | None:
    """None if the frames' times have changed, so that the run starts again."""
    rows = resuming.finished_rows(out, settings)
    if frames is not None and frames <= len(rows):
        raise ValueError(f"The run in {out} has read {len(rows) + 1} frames, more than --frames.")
    with (
        closing(read(start=settings.start)) as source,
        _progress(source, desc="Checking the input", total=len(rows) + 1, unit="frame") as checked,
    ):
        return rows if resuming.require_same_input(out, rows, checked) else None


def _repair(
    out: Path,
    settings: Settings,
    rows: np.ndarray,
    read: Callable[..., Generator[Frame, None, None]],
    new_learner: Callable[[], "FlowLearner"],
) -> None:
    with _progress(rows, desc="Checking the results") as checked:
        damaged = set(repair.damaged_rows(out, settings, checked))
    if not damaged:
        return
    count = max(damaged) + 2
    with (
        closing(read(start=settings.start)) as source,
        _progress(islice(source, count), desc="Repairing", total=count, unit="frame") as frames,
    ):
        repair.write_again(out, settings, rows, damaged, new_learner(), frames)
    typer.echo(f"Pairs whose files were missing or damaged, and are written again: {len(damaged)}")


_progress = partial(tqdm, unit="pair", leave=False)


def _kept(error: BaseException, results: Results | None) -> str:
    if results is None or results.pairs == 0:
        return ""
    pairs = "finished pair is" if results.pairs == 1 else f"{results.pairs} finished pairs are"
    advice = isinstance(error, KeyboardInterrupt | OSError)
    return f"The {pairs} kept in {results.folder}{'; --resume continues the run' * advice}."


def _summarize(results: Results) -> None:
    rows = results.rows()
    terminal.say(f"Wrote the flow of {len(rows)} pair{'s' * (len(rows) > 1)} to {results.folder}.")
    if cuts := np.count_nonzero(rows["scene_cut"]):
        typer.echo(f"Scene cuts, with zero flow and a mark in {METRICS}: {cuts}")
    if vectors := rows["out_of_range"].sum():
        typer.echo(
            f"{vectors:,} vectors pass KITTI's ±{KITTI_RANGE} pixels, and are marked invalid. "
            "--format flo keeps them."
        )
