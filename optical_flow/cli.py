"""The `optical-flow` command."""

import re
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Annotated, NoReturn

import typer
from tqdm import tqdm

import optical_flow as of
from optical_flow.pipeline import METRICS, VIDEO, Recording

_INTERRUPTED = 130

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback()
def main() -> None:
    """Optical flow, learned online from the video itself."""


@app.command()
def run(
    video: Annotated[Path, typer.Argument(metavar="INPUT", help="A video file.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder for the results.")],
    resize: Annotated[
        str | None, typer.Option(metavar="WxH", help="Resize the frames first.")
    ] = None,
    frames: Annotated[
        int | None, typer.Option(metavar="N", min=2, help="Read only the first N frames.")
    ] = None,
    device: Annotated[str, typer.Option(help="auto, cpu, cuda, cuda:1, ...")] = "auto",
    max_speed: Annotated[
        float | None,
        typer.Option(
            metavar="PIXELS",
            min=0.001,
            help="The speed shown in full colour.",
            show_default="1.5% of the diagonal",
        ),
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace the results that DIR holds.")
    ] = False,
) -> None:
    """Learn the flow of a video, and write .flo files, a colour video, metrics and a checkpoint."""
    recording = None
    try:
        info = of.video_info(video)
        learner = of.FlowLearner(device)
        size = None if resize is None else _parse_size(resize, learner.config.max_pixels)
        if video.resolve() == (out / VIDEO).resolve():
            raise ValueError(f"{video} would be replaced by the output. Choose another folder.")
        recording = Recording(learner, out, info.rate, max_speed=max_speed, overwrite=overwrite)
        total = min(filter(None, (frames, info.frames)), default=None)
        with (
            closing(of.read_video(video, size=size)) as source,
            tqdm(islice(source, frames), total=total, unit="frame", leave=False) as progress,
        ):
            recording.record(progress)
    except KeyboardInterrupt:
        _fail("Interrupted.", recording, out, _INTERRUPTED)
    except OSError as error:
        named = f"{error.filename or out}: {error.strerror}." if error.strerror else str(error)
        _fail(named, recording, out)
    except MemoryError:
        _fail("Out of memory. Make the frames smaller with --resize.", recording, out)
    except (ValueError, RuntimeError) as error:  # torch's out-of-memory errors are RuntimeErrors
        _fail(str(error).partition("\n")[0] or repr(error), recording, out)
    typer.echo(f"Wrote the flow of {recording.pairs} pairs to {out}.")
    if recording.cuts:
        typer.echo(f"Scene cuts, with zero flow and a mark in {METRICS}: {recording.cuts}")


def _parse_size(text: str, max_pixels: int) -> tuple[int, int]:
    match = re.fullmatch(r"([1-9]\d*)[xX×]([1-9]\d*)", text)
    if match is None:
        raise ValueError(f"--resize takes a width and a height, such as 640x360, not '{text}'.")
    width, height = int(match[1]), int(match[2])
    if width * height > max_pixels:
        raise ValueError(f"--resize {text} is too large: the limit is {max_pixels:,} pixels.")
    return width, height


def _fail(message: str, recording: Recording | None, out: Path, code: int = 1) -> NoReturn:
    if recording is not None and recording.pairs:
        message += f" The {recording.pairs} finished pairs are kept in {out}."
    typer.echo(f"Error: {message}", err=True)
    raise typer.Exit(code)
