"""The tables and pictures of docs/case-study.md.

    python benchmarks/case_study.py [PART ...] [--out DIR]

Each run is kept in DIR and resumed, so the script may be stopped at any time.
"""

import io
import sys
import time
from collections.abc import Iterable
from dataclasses import asdict, replace
from itertools import accumulate
from pathlib import Path

from harness import command_line, print_table

# isort: split

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

import optical_flow as of
from optical_flow.cli import app
from optical_flow.io.folder import METRICS
from optical_flow.paper.experiment import figures, report
from optical_flow.paper.experiment.results import Results
from optical_flow.paper.experiment.source import Source
from optical_flow.paper.experiment.study import Study
from optical_flow.paper.frozen import DIAGONALS, baseline_errors
from optical_flow.paper.tile import DIRECTIONS, PRESETS

IMAGES = Path(__file__).parents[1] / "docs" / "images"
PAPER, SMALL = PRESETS["paper"], PRESETS["small"]
RECOMMENDED = of.PaperConfig.recommended()
# The network and the settings were chosen on seeds below 15, at 0.6, 1 and 1.7 pixels a frame.
SEEDS, SPEEDS = range(20, 25), (0.4, 1.0, 1.3, 2.0)
STEPS = (
    {},
    {"architecture": "least_squares", "precision": "float32"},
    {"rate": 1e-3},
    {"costate": "quasi_steady"},
    {"smoothness": 0.02},
    {"modify_input": False},
    {"weights": "velocity", "rate": 1e-2},
    {"mass_growth": 8.0},
)
SWAPS = (
    {},
    {"architecture": "paper", "rate": 1e-3, "precision": "auto"},
    {"smoothness": 1.0},
    {"modify_input": True},
    *({"costate": name} for name in ("forward", "zero", "flipped", "receding_horizon")),
    {"method": "exponential_euler"},
)
PAPER_RUNS = ("averaged", 0), ("attached", 0), ("attached", 1), ("attached", 2)
QUANTITIES = ("modulus", "loss", "intensity", "costate", "steps")
HEADER = ["While learning", *report.HEADER]


def studied(out: Path, scene: of.TileScene, config: of.PaperConfig, checks: int = 1) -> Study:
    """Three laps. The seed gives the first weights, the tile's texture and the unseen one."""
    changes = [f"{k}={x}" for k, x in asdict(config).items() if x != getattr(of.PaperConfig, k)]
    folder = out / ",".join([f"size={scene.size}", f"checks={checks}", *changes])
    source = replace(Source.of(replace(scene, seed=config.seed)), checks=checks)
    study = Study(of.PaperLearner(config=config), source, folder, resume=True)
    study.run(progress=sys.stderr.isatty())
    return study


def scores(study: Study) -> list[str]:
    """The mean angle on the second lap, while learning, and then the frozen errors."""
    results = study.results
    return [f"{np.mean(results.by_leg('angle')):.1f}°", *report.cells(results.learned)]


def label(settings: dict) -> str:
    return " ".join(f"`{name}={value}`" for name, value in settings.items()) or "None"


def publish(source: Path | io.BytesIO, name: str) -> None:
    """Copy a picture to the manual, at a size and in a palette that keep it small."""
    picture = Image.open(source).convert("RGB")
    picture.thumbnail((1100, 1000), Image.Resampling.LANCZOS)
    picture.quantize(96, Image.Quantize.FASTOCTREE).save(IMAGES / name, optimize=True)


def publish_figure(figure: Figure, name: str) -> None:
    picture = io.BytesIO()
    figure.savefig(picture, dpi=150)
    publish(picture, name)


def command(*arguments: object) -> None:
    if app([*map(str, arguments), "--resume"], standalone_mode=False):
        sys.exit(1)


def recorded(folder: Path, scene: of.TileScene) -> Results:
    table = np.genfromtxt(folder / METRICS, delimiter=",", names=True)
    return Results({name: table[name] for name in table.dtype.names}, {}, scene)


def worst(runs: Iterable[dict], speed: float) -> list[str]:
    """Over the runs and the motions: the angle, and the end-point error as a share of the speed."""
    runs = list(runs)
    groups = ([run[x] for run in runs for x in names] for names in (DIRECTIONS, DIAGONALS))
    largest = (np.max(group, axis=0) for group in groups)
    still = max(run["still"].endpoint_error for run in runs)
    return [*(f"{angle:.1f}° {error / speed:.2f}" for angle, error in largest), f"{still:.2f}"]


def held_out(out: Path, scene: of.TileScene, checks: int) -> list[Study]:
    """The recommended settings, on seeds and at speeds that played no part in choosing them."""
    studies, seconds = [], []
    for seed in SEEDS:
        started = time.process_time()
        studies.append(studied(out, scene, RECOMMENDED.replace(seed=seed), checks))
        seconds.append(time.process_time() - started)
    runs = [(x.learner, x.source.scene) for x in studies]
    rows = [["Learned", x, *worst((of.frozen_errors(*run, x) for run in runs), x)] for x in SPEEDS]
    untrained = (of.frozen_errors(of.PaperLearner(config=x.config), own) for x, own in runs)
    rows.append(["Before learning", 1.0, *worst(untrained, 1.0)])
    for name in ("zero flow", "Horn–Schunck"):
        rows.append([name, 1.0, *worst((baseline_errors(own)[name] for _, own in runs), 1.0)])
    print_table([f"{scene.size}², the worst", "Speed", "Lap", "Diagonals", "Still, pixels"], rows)
    own, later = np.concatenate([x.results.forgetting() for x in studies]).swapaxes(0, 1)
    print_table(
        [f"Forgetting in the second lap, {checks} checks a side", "Angle", "End-point error"],
        [
            ["Largest ratio", *(later / own).max(axis=0)],
            ["Largest rise", *(later - own).max(axis=0)],
        ],
    )
    print(f"The longest run took {max(seconds):.0f} s of CPU, less anything that was resumed.\n")
    return studies


def small(out: Path) -> None:
    held_out(out, SMALL, checks=SMALL.leg)


def full(out: Path) -> None:
    results = held_out(out, PAPER, checks=Source.checks)[0].results
    publish_figure(figures.figure1(results), "case-study-recommended.png")
    publish_figure(figures.forgetting(results), "case-study-forgetting.png")


def steps(out: Path) -> None:
    """From the paper's settings to the recommended ones. Each row keeps the changes above it."""
    _, *configs = accumulate(STEPS, lambda x, y: x.replace(**y), initial=of.PaperConfig())
    assert configs[-1] == RECOMMENDED
    runs = (studied(out, SMALL, config.replace(seed=SEEDS[0])) for config in configs)
    print_table(["Change", *HEADER], ([label(x), *scores(next(runs))] for x in STEPS))


def swaps(out: Path) -> None:
    """The recommended settings, with one part changed."""
    base = RECOMMENDED.replace(seed=SEEDS[0])
    rows = ([label(x), *scores(studied(out, SMALL, base.replace(**x)))] for x in SWAPS)
    print_table(["Change", *HEADER], rows)


def paper(out: Path) -> None:
    """The paper's settings at its size, in two readings. Only the first seed has a third lap."""
    runs = {}
    for reading, seed in PAPER_RUNS:
        folder = out / f"{reading}-{seed}"
        length = ["--frames", 2 * PAPER.lap + 1] if seed else []
        command("paper", "--out", folder, "--reading", reading, "--set", f"seed={seed}", *length)
        runs[folder.name] = recorded(folder, PAPER)
    print_table(
        ["Second lap", *DIRECTIONS, *QUANTITIES, "most steps", "last costate"],
        (
            [
                name,
                *run.by_leg("angle"),
                *(np.mean(run.by_leg(x)) for x in QUANTITIES),
                run.table["steps"].max(),
                run.table["costate"][-1],
            ]
            for name, run in runs.items()
        ),
    )
    publish(out / "attached-0" / "figure1.png", "case-study-frames.png")
    publish(out / "attached-0" / "figure2.png", "case-study-quantities.png")


def sweep(out: Path) -> None:
    options = ["--preset", "small", "--frames", 2 * SMALL.lap + 1]
    command("sweep", "--out", out / "sweep", *options)
    runs = {
        x.parent.name: recorded(x.parent, SMALL) for x in sorted(out.glob(f"sweep/*/{METRICS}"))
    }
    print_table(
        ["Second lap's mean", *QUANTITIES],
        ([name, *(np.mean(run.by_leg(x)) for x in QUANTITIES)] for name, run in runs.items()),
    )
    publish(out / "sweep" / "figure2.png", "case-study-sweep.png")


if __name__ == "__main__":
    parts = {x.__name__: x for x in (small, full, steps, swaps, paper, sweep)}
    arguments = command_line(
        __doc__, parts, out=(Path, "out/case-study", "the folder for the runs")
    )
    for name in arguments.parts:
        parts[name](arguments.out)
