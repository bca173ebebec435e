"""The `optical-flow` command."""

from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Annotated

import typer
from tqdm import tqdm

import optical_flow as of
from optical_flow.paper import commands
from optical_flow.pipeline import METRICS, VIDEO, Recording
from optical_flow.terminal import Device, Frames, Out, Overwrite, Resize, parse_size, reported

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback()
def main() -> None:
    """Optical flow, learned online from the video itself."""


@app.command()
def run(
    video: Annotated[Path, typer.Argument(metavar="INPUT", help="A video file.")],
    out: Out,
    resize: Resize = None,
    frames: Frames = None,
    device: Device = "auto",
    max_speed: Annotated[
        float | None,
        typer.Option(
            metavar="PIXELS",
            min=0.001,
            help="The speed shown in full colour.",
            show_default="1.5% of the diagonal",
        ),
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Learn the flow of a video, and write .flo files, a colour video, metrics and a checkpoint."""
    recording: Recording | None = None

    def kept(error: BaseException) -> str:
        pairs = recording.pairs if recording else 0
        return f"The {pairs} finished pairs are kept in {out}." if pairs else ""

    with reported(out, kept):
        info = of.video_info(video)
        learner = of.FlowLearner(device)
        size = parse_size(resize, learner.config.max_pixels)
        if video.resolve() == (out / VIDEO).resolve():
            raise ValueError(f"{video} would be replaced by the output. Choose another folder.")
        recording = Recording(learner, out, info.rate, max_speed=max_speed, overwrite=overwrite)
        total = min(filter(None, (frames, info.frames)), default=None)
        with (
            closing(of.read_video(video, size=size)) as source,
            tqdm(islice(source, frames), total=total, unit="frame", leave=False) as progress,
        ):
            recording.record(progress)
    typer.echo(f"Wrote the flow of {recording.pairs} pairs to {out}.")
    if recording.cuts:
        typer.echo(f"Scene cuts, with zero flow and a mark in {METRICS}: {recording.cuts}")


app.command()(commands.paper)
app.command()(commands.sweep)
