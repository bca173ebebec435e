"""The tables and pictures of docs/case-study.md.

    python benchmarks/case_study.py [PART ...] [--out DIR]

Each run is kept in DIR and resumed, so the script may be stopped at any time.
"""

import argparse
import io
from dataclasses import replace
from pathlib import Path

from harness import print_table

# isort: split

import numpy as np
from PIL import Image

import optical_flow as of
from optical_flow.cli import app
from optical_flow.paper import figures
from optical_flow.paper.results import Results
from optical_flow.paper.source import Source
from optical_flow.paper.study import Study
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


def paper(out: Path) -> None:
    app(["paper", "--out", str(out / "paper"), "--resume"], standalone_mode=False)
    publish(out / "paper" / "figure1.png", "case-study-frames.png")
    publish(out / "paper" / "figure2.png", "case-study-quantities.png")


def sweep(out: Path) -> None:
    options = ["--preset", "small", "--frames", str(2 * SMALL.lap + 1), "--resume"]
    app(["sweep", "--out", str(out / "sweep"), *options], standalone_mode=False)
    publish(out / "sweep" / "figure2.png", "case-study-sweep.png")


def policies(out: Path) -> None:
    for settings in (LIGHT, {}):
        rows = ([name, *scores(run(out, SMALL, settings | {"costate": name}))] for name in POLICIES)
        print(f"Changes: {label(settings)}\n")
        print_table(["Costate", *HEADER], rows)


def variations(out: Path) -> None:
    rows = ([label(settings), *scores(run(out, SMALL, settings))] for settings in VARIATIONS)
    print_table(["Changes", *HEADER], rows)


def reproduction(out: Path) -> None:
    """At the paper's size, with the settings that served on the small preset."""
    chosen = {"quasi-steady": LIGHT | {"costate": "quasi_steady"}, "forward": SLOW}
    runs = {name: run(out, PAPER, settings) for name, settings in chosen.items()}
    print_table(["Changes", *HEADER], ([label(chosen[k]), *scores(x)] for k, x in runs.items()))
    for name, results in runs.items():
        publish_figure1(results, f"case-study-{name}.png")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (paper, sweep, policies, variations, reproduction)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(parts)}")
    parser.add_argument("--out", type=Path, default=Path("out/case-study"))
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"unknown parts: {', '.join(unknown)}")
    for name in arguments.parts or parts:
        parts[name](arguments.out)
