"""The `optical-flow evaluate` command."""

import csv
import io
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import islice
from pathlib import Path
from typing import Annotated

import typer
from tqdm import tqdm

from optical_flow.commands.terminal import Device, reported
from optical_flow.evaluation.layouts import find_scenes
from optical_flow.evaluation.methods import METHODS
from optical_flow.evaluation.metrics import Score, pooled
from optical_flow.evaluation.scenes import Scene
from optical_flow.evaluation.scoring import Evaluation
from optical_flow.evaluation.suite import STREAMS, generated_scene
from optical_flow.imaging.frames import Frame
from optical_flow.io.atomic import write_atomically

_COLUMNS = ("endpoint_error", "angular_error", "outliers", "seconds", "pairs", "pixels")
_HEADINGS = ("end-point error, px", "angular error, °", "outliers, %", "ms a pair")
_NUMBER_WIDTH = 7

_Results = list[tuple[Scene, dict[str, Score]]]


def evaluate(
    data: Annotated[
        Path | None,
        typer.Argument(
            metavar="[DATA]",
            help="A folder that holds Middlebury, Sintel or KITTI data, or several of them.",
            show_default="the generated streams",
        ),
    ] = None,
    method: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME,…", help=f"Only these of: {', '.join(METHODS)}."),
    ] = None,
    scene: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN", help="Only this scene or data set. May be repeated."),
    ] = None,
    frames: Annotated[
        int | None,
        typer.Option(metavar="N", min=2, help="N frames of a stream; at most N of other scenes."),
    ] = None,
    skip: Annotated[
        int, typer.Option(metavar="N", min=0, help="Do not score each scene's first N pairs.")
    ] = 0,
    lead_in: Annotated[
        bool, typer.Option("--lead-in", help="Also show the frames before the first true flow.")
    ] = False,
    non_occluded: Annotated[
        bool, typer.Option("--non-occluded", help="Score only the pixels that stay in view.")
    ] = False,
    keep_weights: Annotated[
        bool, typer.Option("--keep-weights", help="Carry what is learned from scene to scene.")
    ] = False,
    device: Device = "auto",
    table: Annotated[
        Path | None, typer.Option("--csv", metavar="FILE", help="Write every score to this file.")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace that file.")] = False,
) -> None:
    """Score the learner and the classical methods against true flow."""
    saved = 0

    def kept(error: BaseException) -> str:
        return f"{table} holds the {saved} finished scene{'s' * (saved > 1)}." if saved else ""

    with reported(table or Path(), kept):
        if table is not None:
            _require_writable(table, overwrite)
        scenes = _chosen(_scenes(data, frames, lead_in), scene or ["*"])
        methods = [name.strip() for names in method or METHODS for name in names.split(",")]
        evaluation = Evaluation(
            methods, device=device, keep_weights=keep_weights, non_occluded=non_occluded
        )
        if "learning" in methods:
            weights = "Weights carry over" if keep_weights else "The learner starts afresh"
            typer.echo(f"Pairs are scored before they are learned from. {weights} at each scene.\n")
        width = max(len(_HEADINGS[0]), *(len(each.label) for each in scenes))
        _print_row(_HEADINGS[0], width, evaluation.methods, evaluation.methods)
        results: _Results = []
        for each in scenes:
            scores = evaluation.score(_shown(each, frames), skip=skip)
            errors = (f"{score.endpoint_error:.3f}" for score in scores.values())
            _print_row(each.label, width, errors, evaluation.methods)
            results.append((each, scores))
            if table is not None:
                write_atomically(table, _as_csv(results).encode())
                saved += 1
        _print_summaries(results, evaluation.methods)


def _require_writable(table: Path, overwrite: bool) -> None:
    if not table.parent.is_dir():
        raise ValueError(f"{table} cannot be written: there is no folder {table.parent}.")
    if table.exists() and not table.is_file():
        raise ValueError(f"--csv takes an ordinary file, which {table} is not.")
    if os.path.lexists(table) and not overwrite:
        raise ValueError(f"{table} exists. Choose another name, or pass --overwrite.")


def _scenes(data: Path | None, frames: int | None, lead_in: bool) -> list[Scene]:
    if data is not None:
        return find_scenes(data, lead_in=lead_in)
    length = {} if frames is None else {"frames": frames}
    return [generated_scene(name, **length) for name in STREAMS]


def _chosen(scenes: Sequence[Scene], patterns: Sequence[str]) -> list[Scene]:
    def matches(scene: Scene, pattern: str) -> bool:
        names = [name.casefold() for name in (scene.label, scene.dataset, scene.name)]
        pattern = pattern.casefold()
        return pattern in names or any(fnmatchcase(name, pattern) for name in names)

    for pattern in patterns:
        if not any(matches(scene, pattern) for scene in scenes):
            labels = ", ".join(scene.label for scene in scenes[: len(STREAMS)])
            more = ", …" if len(scenes) > len(STREAMS) else "."
            raise ValueError(f"No scene matches {pattern!r}. There are {labels}{more}")
    return [scene for scene in scenes if any(matches(scene, pattern) for pattern in patterns)]


def _shown(scene: Scene, limit: int | None) -> Scene:
    """The scene's first frames, counted on the terminal."""

    def frames() -> Iterator[Frame]:
        first = islice(scene.frames(), limit)
        yield from tqdm(first, scene.label, unit=" frames", leave=False, disable=None)

    return replace(scene, frames=frames)


def _print_row(title: str, width: int, cells: Iterable[str], headings: Sequence[str]) -> None:
    widths = (max(_NUMBER_WIDTH, len(heading)) for heading in headings)
    typer.echo("  ".join([title.ljust(width), *map(str.rjust, cells, widths)]))


def _print_summaries(results: _Results, methods: Sequence[str]) -> None:
    for dataset in dict.fromkeys(scene.dataset for scene, _ in results):
        rows = [scores for scene, scores in results if scene.dataset == dataset]
        totals = {method: pooled(scores[method] for scores in rows) for method in methods}
        pairs = totals[methods[0]].pairs
        title = f"{dataset}, {pairs} pair{'s' if pairs > 1 else ''}"
        width = max(map(len, (title, *methods)))
        typer.echo()
        _print_row(title, width, _HEADINGS, _HEADINGS)
        for method, total in totals.items():
            cells = (
                f"{total.endpoint_error:.3f}",
                f"{total.angular_error:.2f}",
                f"{total.outliers:.2f}",
                f"{1e3 * total.seconds:.1f}",
            )
            _print_row(method, width, cells, _HEADINGS)


def _as_csv(results: _Results) -> str:
    """A label starts with our name for its data set, so no spreadsheet takes it for a formula."""
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(("scene", "method", *_COLUMNS))
    for scene, scores in results:
        for method, score in scores.items():
            writer.writerow((scene.label, method, *(getattr(score, name) for name in _COLUMNS)))
    return text.getvalue()
