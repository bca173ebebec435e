"""`optical-flow paper` and `optical-flow sweep`. torch is imported only once they run."""

import csv
import io
import sys
from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import optcontrol as oc
from optical_flow.commands import terminal
from optical_flow.io.atomic import write_atomically
from optical_flow.io.folder import CHECKPOINT, existing_results
from optical_flow.paper import tile
from optical_flow.paper.config import PaperConfig
from optical_flow.paper.experiment.source import Source
from optical_flow.paper.settings import TYPES, configured, varied

if TYPE_CHECKING:
    from optical_flow.paper.experiment.study import Study

GRID = ("lambda_p=1e8,1e9,1e10", "c=1e2,1e3,1e4", "lambda_der=1e-3,1e-2,1e-1")
RUNS = "runs.csv"

Video = Annotated[
    Path | None,
    typer.Argument(metavar="VIDEO", help="A video or a folder of images, in place of the tile."),
]
Preset = Annotated[str, typer.Option(help="The tile stream: paper (256²) or small (80²).")]
Network = Annotated[
    str | None, typer.Option(metavar="MODULE:FACTORY", help="Makes the flow network F.")
]
Recommended = Annotated[
    bool,
    typer.Option("--recommended", help="Start from settings that learn flow, not the paper's."),
]
Method = Annotated[str | None, typer.Option(help="The state's integrator, or MODULE:FACTORY.")]
Costate = Annotated[
    str | None,
    typer.Option(help="forward, flipped, quasi_steady, receding_horizon, zero or MODULE:FACTORY."),
]
Weights = Annotated[str | None, typer.Option(help="inner, velocity or MODULE:FACTORY.")]
Reading = Annotated[str | None, typer.Option(help="Of Algorithm 1: averaged, printed or attached.")]
Settings = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="NAME=VALUE", help=f"Any of: {', '.join(TYPES)}."),
]
Resume = Annotated[bool, typer.Option("--resume", help="Go on from the checkpoint in DIR.")]
CudaGraph = Annotated[
    bool, typer.Option("--cuda-graph", help="Replay frames as a CUDA graph. Needs max_steps=5.")
]


def paper(
    video: Video = None,
    out: terminal.Out = Path("out/paper"),
    recommended: Recommended = False,
    preset: Preset = "paper",
    resize: terminal.Resize = None,
    frames: terminal.Frames = None,
    reading: Reading = None,
    method: Method = None,
    costate: Costate = None,
    weights: Weights = None,
    network: Network = None,
    settings: Settings = None,
    device: terminal.Device = "auto",
    cuda_graph: CudaGraph = False,
    resume: Resume = False,
    overwrite: terminal.Overwrite = False,
) -> None:
    """Run the case study of "Continual Learning through Hamilton Equations", with its figures."""
    with terminal.reported(out, lambda error: _kept(error, out)):
        from optical_flow.paper.experiment import figures, report
        from optical_flow.paper.experiment.study import FIGURE_2

        if resume and overwrite:
            raise ValueError("Pass either --resume or --overwrite, not both.")
        if not (resume or overwrite) and existing_results(out):
            raise FileExistsError(
                f"{out} already holds results. Pass --resume or --overwrite, or another folder."
            )
        config = configured(
            settings or (),
            recommended,
            reading=reading,
            method=method,
            costate=costate,
            weights=weights,
        )
        source = _source(video, preset, frames, resize, config)
        study = _study(config, source, out, network, resume, device, cuda_graph)
        results = study.run(progress=True)
        _draw(study, out)
        figures.save(figures.figure2({"": {"": results}}), out / FIGURE_2)
        assert results.learned is not None
        typer.echo(report.frozen_table({"learned": results.learned}, source.test_scene))
    typer.echo(_outcome(study, config))
    terminal.say(f"Wrote the figures and metrics of {source.frames} frames to {out}.")


def sweep(
    video: Video = None,
    out: terminal.Out = Path("out/sweep"),
    vary: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=A,B,…", help="A column of the figure.", show_default=" ".join(GRID)
        ),
    ] = None,
    recommended: Recommended = False,
    preset: Preset = "paper",
    resize: terminal.Resize = None,
    frames: terminal.Frames = None,
    reading: Reading = None,
    method: Method = None,
    costate: Costate = None,
    weights: Weights = None,
    network: Network = None,
    settings: Settings = None,
    device: terminal.Device = "auto",
    cuda_graph: CudaGraph = False,
    scheduler: Annotated[
        str | None,
        typer.Option(metavar="ADDRESS", help="A Dask scheduler, in place of local processes."),
    ] = None,
    workers: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=1, help="The most runs at once.", show_default="one a GPU, or a core"
        ),
    ] = None,
    resume: Annotated[
        bool,
        typer.Option("--resume/--overwrite", help="Keep or replace the runs that DIR holds."),
    ] = True,
) -> None:
    """Run the case study with one setting varied at a time, and draw the paper's Figure 2."""
    with terminal.reported(out, lambda error: _kept(error, out)):
        from optical_flow.paper.experiment import figures, report
        from optical_flow.paper.experiment.study import FIGURE_2
        from optical_flow.paper.experiment.sweep import run_studies
        from optical_flow.paper.experiment.workers import dask_workers, local_workers

        base = configured(
            settings or (),
            recommended,
            reading=reading,
            method=method,
            costate=costate,
            weights=weights,
        )
        columns = varied(base, vary or GRID)
        names = {
            config: "base" if config == base else f"{name}={text}".replace(":", ".")
            for name, column in columns.items()
            for text, config in column.items()
        }
        foreign = any((out / name).exists() for name in (FIGURE_2, RUNS)) and not _has_runs(out)
        if existing_results(out) or (foreign and resume):
            raise FileExistsError(f"{out} already holds results, not a sweep's. Choose another.")
        source = _source(video, preset, frames, resize, base)
        with (
            local_workers(device, workers)
            if scheduler is None
            else dask_workers(scheduler, device, workers, _own_modules(names, network))
        ) as pool:
            # Every run is checked before the first begins. Here its learner only holds the state.
            precision = "bfloat16" if all(x.device.bfloat16 for x in pool) else "float32"

            def opened(config: PaperConfig, units: str) -> "Study":
                settled = _resolved(config, precision).replace(units=units)
                return _study(settled, source, out / names[config], network, resume)

            studies = {config: opened(config, config.units) for config in names}
            # A run that joins a stored sweep takes its units, so that the curves can be compared.
            stored = {study.learner.config.units for study in studies.values()} - {base.units}
            if stored and "units" not in columns:
                studies = {config: opened(config, *stored) for config in names}
            with closing(run_studies([*studies.values()], pool, cuda_graph=cuda_graph)) as ended:
                for study in ended:
                    assert study.folder is not None
                    study.score()
                    _draw(study, study.folder)
        lines = {
            name: {text: studies[config].results for text, config in column.items()}
            for name, column in columns.items()
        }
        figures.save(figures.figure2(lines), out / FIGURE_2)
        runs = {names[config]: study for config, study in studies.items()}
        _write_runs(out / RUNS, runs)
        learned = {name: errors for name, x in runs.items() if (errors := x.results.learned)}
        typer.echo(report.frozen_table(learned, source.test_scene))
    for config, study in studies.items():
        typer.echo(f"{names[config]}: {_outcome(study, config)}")
    terminal.say(
        f"Wrote {out / FIGURE_2}, {RUNS} and a folder for each of the {len(studies)} runs."
    )


def _study(
    config: PaperConfig,
    source: Source,
    folder: Path,
    network: str | None,
    resume: bool,
    device: str = "cpu",
    cuda_graph: bool = False,
) -> "Study":
    """Check everything that can be checked, and leave the folder alone."""
    from optical_flow.paper import parts
    from optical_flow.paper.experiment.study import Study
    from optical_flow.paper.learner import PaperLearner

    if resume and existing_results(folder) and not (folder / CHECKPOINT).exists():
        raise FileNotFoundError(
            f"{folder} holds results but no checkpoint to resume from. Pass --overwrite."
        )
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)  # so that MODULE may be a file in the working folder
    flow_network = parts.network(network, config.seed)
    learner = PaperLearner(flow_network, None, config, device, cuda_graph=cuda_graph)
    return Study(learner, source, folder, resume=resume, network=network)


def _draw(study: "Study", folder: Path) -> None:
    """The figures that a run has by itself. It removes them whenever it has new data."""
    from optical_flow.paper.experiment import figures
    from optical_flow.paper.experiment.study import FIGURE_1, FORGETTING

    results = study.results
    if results.pictures and not (folder / FIGURE_1).exists():
        figures.save(figures.figure1(results), folder / FIGURE_1)
    if results.scene and results.frozen and not (folder / FORGETTING).exists():
        figures.save(figures.forgetting(results), folder / FORGETTING)


def _outcome(study: "Study", asked: PaperConfig) -> str:
    text, units = study.failure or study.results.summary(), study.learner.config.units
    return text if units == asked.units else f"{text} It kept the stored units={units}."


def _source(
    video: Path | None, preset: str, frames: int | None, resize: str | None, config: PaperConfig
) -> Source:
    scene = tile.preset(preset)
    if video is None and resize is not None:
        raise ValueError("--resize is for a video. For a smaller tile, pass --preset small.")
    if video is not None and preset != "paper":
        raise ValueError("--preset is for the tile. For a smaller video, pass --resize.")
    size = terminal.parse_size(resize, config.max_pixels)
    return Source.of(video or scene, frames, size, config.max_pixels)


def _resolved(config: PaperConfig, precision: str) -> PaperConfig:
    return replace(config, precision=precision) if config.precision == "auto" else config


def _own_modules(configs: Iterable[PaperConfig], network: str | None) -> set[Path]:
    """The files in the working folder that a MODULE:FACTORY names."""
    names = [network or "", *(name for x in configs for name in (x.method, x.costate, x.weights))]
    paths = (Path(name.partition(":")[0] + ".py") for name in names if ":" in name)
    return {path for path in paths if path.is_file()}


def _write_runs(path: Path, studies: dict[str, "Study"]) -> None:
    table = io.StringIO()
    rows = csv.writer(table, lineterminator="\n")
    rows.writerow(["run", "status", "frames", "cause"])
    for name, study in studies.items():
        status = "diverged" if study.failure else "finished"
        rows.writerow([name, status, 1 + len(study.results.table["frame"]), study.failure])
    write_atomically(path, table.getvalue().encode())


def _has_runs(out: Path) -> bool:
    return any(out.glob(f"*/{CHECKPOINT}"))


def _kept(error: BaseException, out: Path) -> str:
    if not ((out / CHECKPOINT).exists() or _has_runs(out)):
        return ""
    if isinstance(error, KeyboardInterrupt):
        return "To go on, repeat the command with --resume."
    return f"The frames before it are kept in {out}." if isinstance(error, oc.SolverError) else ""
