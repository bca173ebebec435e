"""The tables and pictures of docs/case-study.md.

    python benchmarks/case_study.py [PART ...] [--out DIR]

Each run is kept in DIR and resumed, so the script may be stopped at any time.
"""

import io
import sys
from dataclasses import replace
from pathlib import Path

from harness import command_line, print_table

# isort: split

import numpy as np
from PIL import Image

import optical_flow as of
from optical_flow.cli import app
from optical_flow.io.folder import METRICS
from optical_flow.paper.experiment import figures
from optical_flow.paper.experiment.results import Results
from optical_flow.paper.experiment.source import Source
from optical_flow.paper.experiment.study import Study
from optical_flow.paper.tile import PRESETS

IMAGES = Path(__file__).parents[1] / "docs" / "images"
PAPER, SMALL = PRESETS["paper"], PRESETS["small"]
POLICIES = ("forward", "zero", "flipped", "quasi_steady", "receding_horizon")
LIGHT = {"smoothness": 0.02, "weights": "velocity", "rate": 3e-4}
STEADY = {"costate": "quasi_steady", "smoothness": 0.02, "lambda_der": 0.0, "rate": 1e-4}
SLOW = {"c": 10.0, "lambda_der": 1.0, "rate": 1e-4, "grain": 1.0}
VARIATIONS = (
    {},
    {"grain": 1.0},
    {"init_scale": 2.0},
    {"tolerance": 0.0, "max_steps": 10},
    {"smoothness": 0.02},
    SLOW,
    STEADY,
    {"precision": "float32"},
)
QUANTITIES = ("modulus", "loss", "intensity", "costate", "steps")
HEADER = ["down", "right", "up", "left", "mean ‖v‖", "error, pixels"]


def run(out: Path, scene: of.TileScene, settings: dict) -> Results:
    """Two laps of a scene. The settings are those of `PaperConfig`, and the scene's `grain`."""
    config = of.PaperConfig(**{name: x for name, x in settings.items() if name != "grain"})
    scene = replace(scene, grain=settings.get("grain", scene.grain))
    changes = [f"{k}={x}" for k, x in settings.items() if x != getattr(of.PaperConfig, k, None)]
    folder = out / ",".join([f"size={scene.size}", *changes])
    source = Source.of(scene, 2 * scene.lap + 1)
    return Study(of.PaperLearner(config=config), source, folder, resume=True).run(progress=True)


def scores(results: Results) -> list:
    """The second lap: the angle on each leg, the frame's mean speed, and the error on the tile."""
    means = (np.mean(results.by_leg(name)) for name in ("modulus", "endpoint_error"))
    return [*(f"{x:.0f}°" for x in results.by_leg("angle")), *(f"{x:.2g}" for x in means)]


def label(settings: dict) -> str:
    return " ".join(f"`{name}={value}`" for name, value in settings.items()) or "None"


def publish(source: Path | io.BytesIO, name: str) -> None:
    """Copy a picture to the manual, at a size and in a palette that keep it small."""
    picture = Image.open(source).convert("RGB")
    picture.thumbnail((1100, 1000), Image.Resampling.LANCZOS)
    picture.quantize(96, Image.Quantize.FASTOCTREE).save(IMAGES / name, optimize=True)


def publish_figure1(results: Results, name: str) -> None:
    picture = io.BytesIO()
    figures.figure1(results).savefig(picture, dpi=150)
    publish(picture, name)


def command(*arguments: object) -> None:
    if app([*map(str, arguments), "--resume"], standalone_mode=False):
        sys.exit(1)


def recorded(folder: Path, scene: of.TileScene) -> Results:
    table = np.genfromtxt(folder / METRICS, delimiter=",", names=True)
    return Results({name: table[name] for name in table.dtype.names}, {}, scene)


def paper(out: Path) -> None:
    command("paper", "--out", out / "paper")
    results = recorded(out / "paper", PAPER)
    print_table(
        ["Quantity", "Second lap's mean", "Last frame", "Largest"],
        (
            [x, np.mean(results.by_leg(x)), results.table[x][-1], results.table[x].max()]
            for x in QUANTITIES
        ),
    )
    print(f"The first leg is learned to {results.by_leg('angle', lap=1)[0]:.0f}°.\n")
    publish(out / "paper" / "figure1.png", "case-study-frames.png")
    publish(out / "paper" / "figure2.png", "case-study-quantities.png")


def sweep(out: Path) -> None:
    command("sweep", "--out", out / "sweep", "--preset", "small", "--frames", 2 * SMALL.lap + 1)
    runs = {
        x.parent.name: recorded(x.parent, SMALL) for x in sorted(out.glob(f"sweep/*/{METRICS}"))
    }
    print_table(
        ["Second lap's mean", *QUANTITIES],
        ([name, *(np.mean(run.by_leg(x)) for x in QUANTITIES)] for name, run in runs.items()),
    )
    publish(out / "sweep" / "figure2.png", "case-study-sweep.png")


def divergence(out: Path) -> None:
    """Three laps at c = 10⁴, and equation 17 as printed."""
    for name, settings in {"c=1e4": {"c": 1e4}, "printed": {"reading": "printed"}}.items():
        learner = of.PaperLearner(config=of.PaperConfig(**settings))
        study = Study(learner, Source.of(SMALL, 3 * SMALL.lap + 1), out / name, resume=True)
        try:
            print(f"{label(settings)}: {study.run(progress=True).summary()}\n")
        except of.CostateOverflow as error:
            print(f"{label(settings)}: {error}\n")


def policies(out: Path) -> None:
    for settings in (LIGHT, {}):
        rows = ([name, *scores(run(out, SMALL, settings | {"costate": name}))] for name in POLICIES)
        print(f"Changes: {label(settings)}\n")
        print_table(["Costate", *HEADER], rows)


def variations(out: Path) -> None:
    rows = ([label(settings), *scores(run(out, SMALL, settings))] for settings in VARIATIONS)
    print_table(["Changes", *HEADER], rows)


def reproduction(out: Path) -> None:
    """At the paper's size, where the forward costate needs a lower rate to stay steady."""
    chosen = {"quasi-steady": LIGHT | {"costate": "quasi_steady"}, "forward": SLOW | {"rate": 4e-5}}
    runs = {name: run(out, PAPER, settings) for name, settings in chosen.items()}
    print_table(["Changes", *HEADER], ([label(chosen[k]), *scores(x)] for k, x in runs.items()))
    for name, results in runs.items():
        publish_figure1(results, f"case-study-{name}.png")


if __name__ == "__main__":
    parts = {x.__name__: x for x in (paper, sweep, divergence, policies, variations, reproduction)}
    arguments = command_line(
        __doc__, parts, out=(Path, "out/case-study", "the folder for the runs")
    )
    for name in arguments.parts:
        parts[name](arguments.out)
