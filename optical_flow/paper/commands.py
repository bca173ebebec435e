"""`optical-flow paper` and `optical-flow sweep`. torch is imported only once they run."""

import math
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import typer

import optcontrol as oc
from optcontrol.naming import unknown
from optical_flow import terminal
from optical_flow.paper import tile
from optical_flow.paper.config import PaperConfig
from optical_flow.pipeline import CHECKPOINT, existing_results

if TYPE_CHECKING:
    from optical_flow.paper.study import Results, Source, Study

FIGURE_1, FIGURE_2 = "figure1.png", "figure2.png"
GRID = ("lambda_p=1e8,1e9,1e10", "c=1e2,1e3,1e4", "lambda_der=1e-3,1e-2,1e-1")

_DIVERGED = 100.0
_TYPES = {field.name: field.type for field in fields(PaperConfig)}

Video = Annotated[
    Path | None, typer.Argument(metavar="VIDEO", help="A video file, in place of the tile.")
]
Preset = Annotated[str, typer.Option(help="The tile stream: paper (256²) or small (80²).")]
Network = Annotated[
    str | None, typer.Option(metavar="MODULE:FACTORY", help="Makes the flow network F.")
]
Method = Annotated[str, typer.Option(help="The state's integrator, or MODULE:FACTORY.")]
Costate = Annotated[
    str,
    typer.Option(help="forward, flipped, quasi_steady, receding_horizon, zero or MODULE:FACTORY."),
]
Weights = Annotated[str, typer.Option(help="inner, velocity or MODULE:FACTORY.")]
Reading = Annotated[str, typer.Option(help="p·f is averaged over pixels, or summed as printed.")]
Settings = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="NAME=VALUE", help=f"Any of: {', '.join(_TYPES)}."),
]
Resume = Annotated[bool, typer.Option("--resume", help="Go on from the checkpoint in DIR.")]
CudaGraph = Annotated[
    bool, typer.Option("--cuda-graph", help="Replay frames as a CUDA graph. Needs max_steps=5.")
]


def paper(
    video: Video = None,
    out: terminal.Out = Path("out/paper"),
    preset: Preset = "paper",
    resize: terminal.Resize = None,
    frames: terminal.Frames = None,
    reading: Reading = PaperConfig.reading,
    method: Method = PaperConfig.method,
    costate: Costate = PaperConfig.costate,
    weights: Weights = PaperConfig.weights,
    network: Network = None,
    settings: Settings = None,
    device: terminal.Device = "auto",
    cuda_graph: CudaGraph = False,
    resume: Resume = False,
    overwrite: terminal.Overwrite = False,
) -> None:
    """Run the case study of "Continual Learning through Hamilton Equations", with its figures."""
    with terminal.reported(out, lambda error: _kept(error, out)):
        from optical_flow.paper import figures

        config = _config(settings, reading=reading, method=method, costate=costate, weights=weights)
        source = _source(video, preset, frames, resize, config)
        runner = _Runner(source, network, device, cuda_graph, resume, overwrite)
        study = runner.prepare(config, out)
        results = runner.run(study, out)
        figures.save(figures.figure2({"": {"": results}}), out / FIGURE_2)
    typer.echo(_summary(results))
    typer.echo(f"Wrote the figures and metrics of {source.frames} frames to {out}.")


def sweep(
    video: Video = None,
    out: terminal.Out = Path("out/sweep"),
    vary: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=A,B,…", help="A column of the figure.", show_default=" ".join(GRID)
        ),
    ] = None,
    preset: Preset = "paper",
    resize: terminal.Resize = None,
    frames: terminal.Frames = None,
    reading: Reading = PaperConfig.reading,
    method: Method = PaperConfig.method,
    costate: Costate = PaperConfig.costate,
    weights: Weights = PaperConfig.weights,
    network: Network = None,
    settings: Settings = None,
    device: terminal.Device = "auto",
    cuda_graph: CudaGraph = False,
    resume: Resume = False,
    overwrite: terminal.Overwrite = False,
) -> None:
    """Run the case study with one setting varied at a time, and draw the paper's Figure 2."""
    with terminal.reported(out, lambda error: _kept(error, out)):
        from optical_flow.paper import figures

        base = _config(settings, reading=reading, method=method, costate=costate, weights=weights)
        columns = {
            name: {text: replace(base, **{name: _value(name, text)}) for text in values.split(",")}
            for name, values in _pairs(vary or GRID).items()
        }
        folders = {
            config: out / ("base" if config == base else f"{name}={text}".replace(":", "."))
            for name, column in columns.items()
            for text, config in column.items()
        }
        source = _source(video, preset, frames, resize, base)
        runner = _Runner(source, network, device, cuda_graph, resume, overwrite)
        if existing_results(out) or ((out / FIGURE_2).exists() and not (resume or overwrite)):
            raise FileExistsError(
                f"{out} already holds results. Pass another folder, or --resume or --overwrite if "
                "they are a sweep's."
            )
        # Every run is checked before the first begins.
        studies = {config: runner.prepare(config, folder) for config, folder in folders.items()}
        results = {}
        for config, folder in folders.items():
            study = studies.pop(config)
            try:
                outcome = _summary(runner.run(study, folder))
            except oc.SolverError as error:
                outcome = str(error)
            results[config] = study.results
            typer.echo(f"{folder.name}: {outcome}")
        lines = {
            name: {text: results[config] for text, config in column.items()}
            for name, column in columns.items()
        }
        figures.save(figures.figure2(lines), out / FIGURE_2)
    typer.echo(f"Wrote {out / FIGURE_2}, and a folder for each of the {len(results)} runs.")


@dataclass(frozen=True)
class _Runner:
    """The options that all the runs of one command share."""

    source: "Source"
    network: str | None
    device: str
    cuda_graph: bool
    resume: bool
    overwrite: bool

    def prepare(self, config: PaperConfig, folder: Path) -> "Study":
        """Check everything that can be checked, and leave the folder alone."""
        from optical_flow.paper import parts
        from optical_flow.paper.learner import PaperLearner
        from optical_flow.paper.study import Study

        if self.resume and self.overwrite:
            raise ValueError("Pass either --resume or --overwrite, not both.")
        if not (self.resume or self.overwrite) and existing_results(folder):
            raise FileExistsError(
                f"{folder} already holds results. Pass --resume or --overwrite, or another folder."
            )
        if self.resume and existing_results(folder) and not (folder / CHECKPOINT).exists():
            raise FileNotFoundError(
                f"{folder} holds results but no checkpoint to resume from. Pass --overwrite."
            )
        if "" not in sys.path:
            sys.path.append("")  # so that MODULE may be a file in the working folder
        network = None if self.network is None else parts.network(self.network, config.seed)
        learner = PaperLearner(network, None, config, self.device, cuda_graph=self.cuda_graph)
        return Study(learner, self.source, folder, resume=self.resume, network=self.network)

    def run(self, study: "Study", folder: Path) -> "Results":
        from optical_flow.paper import figures

        try:
            results = study.run(progress=True)
        finally:  # the old pictures go only once the run has replaced the data behind them
            if self.overwrite and len(study.results.table["frame"]):
                for name in (FIGURE_1, FIGURE_2):
                    (folder / name).unlink(missing_ok=True)
        if results.pictures:
            figures.save(figures.figure1(results), folder / FIGURE_1)
        return results


def _source(
    video: Path | None, preset: str, frames: int | None, resize: str | None, config: PaperConfig
) -> "Source":
    from optical_flow.paper.study import Source

    scene = tile.preset(preset)
    if video is None and resize is not None:
        raise ValueError("--resize is for a video. For a smaller tile, pass --preset small.")
    if video is not None and preset != "paper":
        raise ValueError("--preset is for the tile. For a smaller video, pass --resize.")
    return Source.of(video or scene, frames, terminal.parse_size(resize, config.max_pixels))


def _config(settings: Iterable[str] | None, **options: Any) -> PaperConfig:
    changes = {name: _value(name, text) for name, text in _pairs(settings or ()).items()}
    for name in changes.keys() & options.keys():
        if options[name] not in (changes[name], getattr(PaperConfig, name)):
            raise ValueError(f"--{name} and --set {name} disagree. Give one of them.")
    return PaperConfig(**options | changes)


def _pairs(assignments: Iterable[str]) -> Mapping[str, str]:
    pairs = {}
    for assignment in assignments:
        name, equals, text = assignment.partition("=")
        if not equals:
            raise ValueError(f"A setting is written NAME=VALUE, not '{assignment}'.")
        if name not in _TYPES:
            raise ValueError(unknown("setting", name, _TYPES))
        if name in pairs:
            raise ValueError(f"The setting {name} is given twice.")
        pairs[name] = text
    return pairs


def _value(name: str, text: str) -> Any:
    kind: Any = _TYPES[name]
    try:
        return {"true": True, "false": False}[text.lower()] if kind is bool else kind(text)
    except (KeyError, ValueError):
        expected = {bool: "true or false", int: "a whole number", float: "a number"}[kind]
        raise ValueError(f"{name} takes {expected}, not '{text}'.") from None


def _summary(results: "Results") -> str:
    last = {name: column[-1] for name, column in results.table.items()}
    text = f"At the last frame the loss is {last['loss']:.3g}, and mean ‖v‖ {last['modulus']:.3g}."
    if last["loss"] > _DIVERGED * np.median(results.table["loss"]):
        text = f"The run is diverging: its loss is far above its median. {text}"
    if results.scene and all(map(math.isfinite, angles := results.by_leg("angle"))):
        text += f" Second-lap errors in direction: {', '.join(f'{x:.0f}°' for x in angles)}."
    return text


def _kept(error: BaseException, out: Path) -> str:
    if not any(any(out.glob(pattern)) for pattern in (CHECKPOINT, f"*/{CHECKPOINT}")):
        return ""
    if isinstance(error, KeyboardInterrupt):
        return "To go on, repeat the command with --resume."
    return f"The frames before it are kept in {out}." if isinstance(error, oc.SolverError) else ""
