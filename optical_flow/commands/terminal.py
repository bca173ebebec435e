"""What the commands share: common options, and failures as one line."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

Out = Annotated[Path, typer.Option(metavar="DIR", help="The folder for the results.")]
Resize = Annotated[str | None, typer.Option(metavar="WxH", help="Resize the frames first.")]
Frames = Annotated[int | None, typer.Option(metavar="N", min=2, help="Read only N frames.")]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda, cuda:1, ...")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace the results that DIR holds.")]

_INTERRUPTED = 130


@contextmanager
def reported(out: Path, kept: Callable[[BaseException], str]) -> Iterator[None]:
    """End the command with one line if the block fails. `kept` says what survives the failure."""
    try:
        yield
    # torch's out-of-memory errors are RuntimeErrors.
    except (KeyboardInterrupt, OSError, MemoryError, ValueError, RuntimeError) as error:
        typer.echo(f"Error: {_describe(error, out)} {kept(error)}".rstrip(), err=True)
        raise typer.Exit(_INTERRUPTED if isinstance(error, KeyboardInterrupt) else 1) from None


def say(text: str) -> None:
    """Print a line that names a file. A byte of the name that is not UTF-8 is shown as �."""
    typer.echo(typer.format_filename(text))


def _describe(error: BaseException, out: Path) -> str:
    if isinstance(error, KeyboardInterrupt):
        return "Interrupted."
    if isinstance(error, MemoryError):
        return "Out of memory. Make the frames smaller with --resize."
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename or out}: {error.strerror}."
    return str(error).partition("\n")[0] or repr(error)


def parse_size(text: str | None, max_pixels: int) -> tuple[int, int] | None:
    if text is None:
        return None
    match = re.fullmatch(r"([1-9]\d*)[xX×]([1-9]\d*)", text)
    if match is None:
        raise ValueError(f"--resize takes a width and a height, such as 640x360, not '{text}'.")
    width, height = int(match[1]), int(match[2])
    if width * height > max_pixels:
        raise ValueError(f"--resize {text} is too large: the limit is {max_pixels:,} pixels.")
    return width, height
