"""FlowLearner beside OpenCV's DIS: end-point error, the gain from learning, and time.

    python benchmarks/flow.py DATA

DATA may hold any of these, and what is missing is left out:

    middlebury/<scene>/frameNN.png, with flow10.flo
    sintel/final/<scene>/frame_NNNN.png, with sintel/flow/<scene>/frame_NNNN.flo
    video/bikes.mp4

Every estimator gets the same 8-bit grey frames, on one thread, and each pair is scored before it
is learned from. The exit status is 1 if a target is missed.
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import torch

import optical_flow as of
from optical_flow.cli import app

Estimator = Callable[[np.ndarray], np.ndarray | None]

FRAMES, SCORED = 300, 150
SEEDS = (0, 1, 2)
STREAMS = {
    "slow": {"speed": 1.5},
    "default": {},
    "fast": {"speed": 7.0},
    "noisy": {"speed": 2.0, "noise": 0.03},
    "shaky": {"speed": 2.0, "shake": 1.0},
}


class Dis:
    """DIS (Kroeger et al., ECCV 2016): the medium preset, with some settings changed."""

    def __init__(self, *, warm: bool = False, **settings: float) -> None:
        self._dis = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
        for name, value in settings.items():
            getattr(self._dis, f"set{name}")(value)
        self._warm = warm
        self._image = self._flow = None

    def __call__(self, image: np.ndarray) -> np.ndarray | None:
        if self._image is not None:
            self._flow = self._dis.calc(self._image, image, self._flow if self._warm else None)
        self._image = image
        return self._flow


TUNED = {
    "FinestScale": 0,
    "PatchSize": 4,
    "PatchStride": 3,
    "VariationalRefinementIterations": 25,
    "VariationalRefinementAlpha": 60,
    "UseMeanNormalization": False,
}
ESTIMATORS: dict[str, Callable[[], Estimator]] = {
    "DIS medium": Dis,
    "DIS full": partial(Dis, FinestScale=0),
    "DIS tuned": partial(Dis, **TUNED),
    "DIS tuned, warm": partial(Dis, warm=True, **TUNED),
    "not learning": lambda: partial(of.FlowLearner("cpu").step, learn=False),
    "learning": lambda: of.FlowLearner("cpu").step,
}


def errors(frames: Sequence[of.Frame]) -> dict[str, float]:
    """Each estimator's mean error, starting afresh, on the frames that come with a truth."""
    means = {}
    for name, make in ESTIMATORS.items():
        estimate, scores = make(), []
        for frame in frames:
            flow = estimate(frame.image)
            if frame.flow is not None:
                scores.append(of.endpoint_error(flow, frame.flow, frame.valid))
        means[name] = float(np.mean(scores))
    return means


def load(image: Path, truth: Path | None = None) -> of.Frame:
    grey = cv2.cvtColor(cv2.imread(str(image)), cv2.COLOR_BGR2GRAY)
    return of.Frame(grey, 0.0, of.read_flo(truth) if truth and truth.exists() else None)


def real_cases(data: Path) -> Iterator[tuple[str, list[of.Frame]]]:
    for truth in sorted(data.glob("middlebury/*/flow10.flo")):
        scene = truth.parent
        before = [load(path) for path in sorted(scene.glob("frame0?.png"))]
        pair = [load(scene / "frame10.png"), load(scene / "frame11.png", truth)]
        yield scene.name, pair
        if before:
            yield f"{scene.name}, from frame {10 - len(before):02d}", before + pair
    for scene in sorted(data.glob("sintel/final/*")):
        images = sorted(scene.glob("*.png"))
        truths = [data / "sintel/flow" / scene.name / f"{path.stem}.flo" for path in images]
        yield f"Sintel {scene.name}", list(map(load, images, [None, *truths]))


def generated_errors(settings: dict[str, float]) -> list[dict[str, float]]:
    results = []
    for seed in SEEDS:
        frames = list(of.layered_stream(frames=FRAMES, seed=seed, **settings))
        results.append(errors([replace(f, flow=None) for f in frames[:-SCORED]] + frames[-SCORED:]))
    return results


def milliseconds(size: tuple[int, int]) -> dict[str, float]:
    """The median CPU time of a frame."""
    images = [frame.image for frame in of.layered_stream(frames=25, size=size)]
    medians = {}
    for name, make in ESTIMATORS.items():
        estimate, stamps = make(), []
        for image in images:
            estimate(image)
            stamps.append(time.process_time())
        medians[name] = 1e3 * float(np.median(np.diff(stamps)))
    return medians


def command_completes(video: Path) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        started = time.process_time()
        code = app(["run", str(video), "--out", folder, "--device", "cpu"], standalone_mode=False)
        print(f"optical-flow run {video.name}: {time.process_time() - started:.0f} s of CPU time")
        pairs = len(list(Path(folder).glob("flow/*.flo")))
    return not code and pairs + 1 == of.video_info(video).frames


def heading(title: str, *extra: str) -> None:
    columns = [title, *ESTIMATORS, *extra]
    print(f"\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")


def row(title: str, values: dict[str, float], *extra: str, digits: int = 3) -> None:
    cells = [title, *(f"{value:.{digits}f}" for value in values.values()), *extra]
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path, help="the folder of test data")
    data = parser.parse_args().data
    if not data.is_dir():
        parser.error(f"{data} is not a folder")
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    targets = {}

    heading("Error in pixels", "learning / DIS medium")
    for name, frames in real_cases(data):
        result = errors(frames)
        ratio = result["learning"] / result["DIS medium"]
        row(name, result, f"{ratio:.2f}")
        if name.startswith("RubberWhale"):
            targets[f"{name}: below DIS medium"] = ratio < 1

    heading("Generated stream", "gain from learning, by seed")
    gains = []
    for name, settings in STREAMS.items():
        results = generated_errors(settings)
        by_seed = [1 - result["learning"] / result["not learning"] for result in results]
        means = {key: float(np.mean([result[key] for result in results])) for key in ESTIMATORS}
        row(name, means, ", ".join(f"{gain:.0%}" for gain in by_seed))
        gains += by_seed
    targets[f"Learning gains {np.mean(gains):.0%} on average: at least 10%"] = np.mean(gains) >= 0.1

    heading("ms a frame", "learning / DIS tuned")
    for width, height in ((256, 256), (640, 272)):
        result = milliseconds((width, height))
        row(
            f"{width}×{height}", result, f"{result['learning'] / result['DIS tuned']:.2f}", digits=0
        )

    print()
    if (video := data / "video/bikes.mp4").exists():
        targets[f"optical-flow run {video.name} completes"] = command_completes(video)
    for target, met in targets.items():
        print(f"{'met   ' if met else 'MISSED'}  {target}")
    return 0 if all(targets.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
