"""FlowLearner beside the classical methods, and where each of its targets stands.

    python benchmarks/flow.py [PART ...] [--data DIR]

The parts "real" and "video" need the data. Every method runs on one thread with its defaults, each
scene gets a fresh learner, and each pair is scored before it is learned from. The exit status is 1
if a target is missed.
"""

import harness  # isort: skip

import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import cv2
import torch

import optical_flow as of
from optical_flow.cli import app
from optical_flow.evaluation import (
    STREAMS,
    Evaluation,
    Scene,
    Score,
    find_scenes,
    generated_scene,
    pooled,
)

SEEDS, TIMED_SEEDS = 2, 5
TIMED_FRAMES, WARM_UP = 31, 6
TIMED_SIZES = ((256, 256), (640, 480))
LARGE_SIZES = ((1920, 1080), (3840, 2160))
DIS = ("dis-medium", "dis-full", "dis-tuned")

Scores = dict[str, Score]


@dataclass(frozen=True)
class Target:
    """A figure, and the most that it may be."""

    subject: str
    value: float
    limit: float

    @property
    def met(self) -> bool:
        return self.value <= self.limit


def score(scene: Scene, methods: Iterable[str], skip: int = 0) -> Scores:
    return Evaluation(methods, device="cpu", clock=time.process_time).score(scene, skip=skip)


def together(rows: Iterable[Scores]) -> Scores:
    rows = list(rows)
    return {method: pooled(row[method] for row in rows) for method in rows[0]}


def ratio(scores: Scores) -> float:
    """The learner's error over that of the best DIS."""
    return scores["learning"].endpoint_error / min(scores[peer].endpoint_error for peer in DIS)


def print_errors(title: str, rows: dict[str, Scores]) -> None:
    methods = next(iter(rows.values()))
    harness.print_table(
        [title, *methods, "learning ÷ the best DIS"],
        (
            [name, *(f"{x.endpoint_error:.3f}" for x in row.values()), f"{ratio(row):.2f}"]
            for name, row in rows.items()
        ),
    )


def real(data: Path | None) -> Iterator[Target]:
    """Seeds hardly matter here: only one scene is long enough for a training step, and for one."""
    if data is None:
        print("The real scenes are left out, since there is no --data.\n")
        return
    methods = ("zero", "farneback", *DIS, "untrained", "learning")
    rows = {scene.label: score(scene, methods) for scene in find_scenes(data)}
    print_errors("Error in pixels", rows)
    if ratios := [ratio(row) for name, row in rows.items() if not name.startswith("kitti")]:
        yield Target("Middlebury and Sintel ÷ the best DIS", geometric_mean(ratios), 0.7)
    if driving := [row for name, row in rows.items() if name.startswith("kitti")]:
        yield Target("KITTI, pixels", together(driving)["learning"].endpoint_error, 15)


def generated() -> Iterator[Target]:
    rows, methods = {}, (*DIS, "untrained", "learning")
    for name, stream in STREAMS.items():
        seeds = (stream.keywords["seed"] + 100 * k for k in range(SEEDS))
        rows[name] = together(score(generated_scene(name, seed=seed), methods) for seed in seeds)
    print_errors(f"Error in pixels, {SEEDS} seeds", rows)
    yield Target("The worst generated stream ÷ the best DIS", max(map(ratio, rows.values())), 0.8)


def speed() -> Iterator[Target]:
    """The mean CPU time of a colour frame. The methods take each frame in turn."""
    methods, rows = ("dis-medium", "dis-tuned", "frozen", "learning"), []
    for size in TIMED_SIZES:
        name = "{}×{}".format(*size)
        runs = [
            score(
                generated_scene("color", frames=TIMED_FRAMES, size=size, seed=k), methods, WARM_UP
            )
            for k in range(TIMED_SEEDS)
        ]
        rows.append([name, *(1e3 * x.seconds for x in together(runs).values())])
        for method, limit in (("learning", 0.8), ("frozen", 0.5)):
            worst = max(run[method].seconds / run["dis-tuned"].seconds for run in runs)
            yield Target(f"Time at {name}, {method} ÷ dis-tuned, worst seed", worst, limit)
    harness.print_table([f"ms a frame, {TIMED_SEEDS} seeds", *methods], rows)


def video(data: Path | None) -> Iterable[Target]:
    """The whole command, with its decoding and writing."""
    if data is None or not (clip := data / "video" / "bikes.mp4").exists():
        print("The command is left out, since there is no video/bikes.mp4.\n")
        return ()
    with tempfile.TemporaryDirectory() as out:
        started = time.process_time()
        if app(["run", str(clip), "--out", out, "--device", "cpu"], standalone_mode=False):
            sys.exit(1)
        print(f"optical-flow run {clip.name}: {time.process_time() - started:.0f} s of CPU time\n")
    return ()


def memory() -> Iterable[Target]:
    rows = []
    for width, height in LARGE_SIZES:
        # A child of the fork server does not inherit this process's peak.
        with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
            rows.append([f"{width}×{height}", pool.submit(peak_gigabytes, width, height).result()])
    harness.print_table(["Learning", "Peak memory of the process, GB"], rows)
    return ()


def peak_gigabytes(width: int, height: int) -> float:
    learner = of.FlowLearner("cpu")
    for frame in STREAMS["color"](frames=3):
        learner.step(cv2.resize(frame.image, (width, height)))
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


def print_targets(targets: Iterable[Target]) -> None:
    rows = ([x.subject, x.value, x.limit, "met" if x.met else "**missed**"] for x in targets)
    harness.print_table(["Target", "Figure", "At most", ""], rows)


def main() -> bool:
    parts = {part.__name__: part for part in (real, generated, speed, video, memory)}
    arguments = harness.command_line(__doc__, parts, data=harness.DATA)
    parts |= {part.__name__: partial(part, arguments.data) for part in (real, video)}
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    print(f"{harness.machine()}, torch {torch.__version__}, OpenCV {cv2.__version__}\n")
    targets = [target for name in arguments.parts for target in parts[name]()]
    if targets:
        print_targets(targets)
    return all(target.met for target in targets)


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
