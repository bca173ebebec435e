"""What FlowLearner gains and loses by watching video, with no true flow.

    python benchmarks/flow_learning.py [PART ...] --data DIR [--seeds 5] [--minutes 60]

Learners have their default settings, and are scored frozen on frames that they have not seen. The
parts "scratch", "safety" and "hour" need the data. The exit status is 1 if a target is missed.
"""

import harness  # isort: skip

import io
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import count, islice
from pathlib import Path
from statistics import fmean, geometric_mean

import av
import cv2
import numpy as np
import torch

import optical_flow as of
from optical_flow.evaluation import Evaluation, find_scenes, generated_scene
from optical_flow.evaluation.methods import estimators

SMALL, TINY, TINIEST = (320, 136), (192, 96), (96, 48)
PASSES = 10
WATCHED, UNSEEN = 300, 20  # frames, after which the rest of a stream is scored
STREAM = partial(of.layered_stream, frames=WATCHED + UNSEEN + 40, color=True, speed=2.0)

Video = list[of.Frame]


def watch(learner: of.FlowLearner, images: Iterable[np.ndarray]) -> None:
    learner.reset_state()
    for image in images:
        learner.step(image)


def frozen_error(learner: of.FlowLearner, video: Video) -> float:
    learner.reset_state()
    flows = [learner.step(frame.image, learn=False) for frame in video]
    pairs = zip(flows[1:], video[1:], strict=True)
    return fmean(of.endpoint_error(v, x.flow, x.valid) for v, x in pairs if x.flow is not None)


@cache
def real_scenes(data: Path) -> list[tuple[Video, float]]:
    """The frames of each Middlebury and Sintel scene, and the best DIS's error on them."""
    scenes = [x for x in find_scenes(data) if x.label.startswith(("middlebury", "sintel"))]
    peers = Evaluation(["dis-full", "dis-tuned"])
    return [
        (list(scene.frames()), min(x.endpoint_error for x in peers.score(scene).values()))
        for scene in scenes
    ]


def real_error(learner: of.FlowLearner, data: Path) -> float:
    """The geometric mean of the frozen error over the best DIS's."""
    return geometric_mean(frozen_error(learner, video) / dis for video, dis in real_scenes(data))


def bikes(data: Path, size: tuple[int, int] | None) -> list[np.ndarray]:
    return [frame.image for frame in of.read_video(data / "video" / "bikes.mp4", size=size)]


def report(title: str, rows: dict[str, tuple[list[float], float | None]]) -> bool:
    """Print each row's figure by seed and its limit, and say whether all are within theirs."""
    table, met = [], True
    for name, (values, limit) in rows.items():
        within = limit is None or max(values) <= limit
        target = "" if limit is None else f"{limit:g}" + ("" if within else ", **missed**")
        table.append([name, *(f"{x:.2f}" for x in values), target])
        met &= within
    harness.print_table([title, *(f"Seed {k}" for k in range(len(values))), "At most"], table)
    return met


def scratch(data: Path, seeds: range) -> bool:
    untrained, rows = real_error(of.FlowLearner("cpu", pretrained=False), data), {}
    for size in (SMALL, None):
        images, first, last = bikes(data, size), [], []
        for seed in seeds:
            learner = of.FlowLearner("cpu", seed, pretrained=False)
            watch(learner, images)
            first.append(real_error(learner, data) / untrained)
            for _ in range(PASSES - 1):
                watch(learner, images)
            last.append(real_error(learner, data))
        name = "{1}×{0}".format(*images[0].shape)
        rows[f"One pass at {name}, over untrained"] = first, 0.9
        rows[f"{PASSES} passes at {name}, over the best DIS"] = last, 1.0
    print(
        f"Untrained, the error on Middlebury and Sintel is {untrained:.2f} times the best DIS's.\n"
    )
    return report("From scratch, on bikes.mp4", rows)


def spoiled(image: np.ndarray, noise: np.ndarray) -> np.ndarray:
    return np.rint(image + 255 * noise).clip(0, 255).astype(np.uint8)


def banded(seed: int) -> Iterator[of.Frame]:
    """With an error in the level of each row, as from a sensor's readout."""
    rng = np.random.default_rng(seed)
    for frame in STREAM(seed=seed):
        yield replace(frame, image=spoiled(frame.image, rng.normal(0, 0.05, (128, 1, 1))))


def compressed(seed: int) -> Iterator[of.Frame]:
    """By H.264, at a constant rate factor of 30."""
    frames, file = list(STREAM(seed=seed)), io.BytesIO()
    with av.open(file, "w", format="matroska") as movie:
        stream = movie.add_stream("libx264", 25, {"crf": "30", "threads": "1"})
        stream.height, stream.width = frames[0].image.shape[:2]
        for frame in frames:
            movie.mux(stream.encode(av.VideoFrame.from_ndarray(frame.image, "rgb24")))
        movie.mux(stream.encode())
    with av.open(io.BytesIO(file.getvalue())) as movie:
        for frame, decoded in zip(frames, movie.decode(video=0), strict=True):
            yield replace(frame, image=decoded.to_ndarray(format="rgb24"))


def adaptation(seeds: range) -> bool:
    streams: dict[str, Callable[..., Iterator[of.Frame]]] = {
        "A weave under noise of 0.05": partial(STREAM, texture="weave", noise=0.05),
        "Rows that flicker by 0.05": banded,
        "Clouds under noise of 0.08": partial(STREAM, noise=0.08),
        "Clouds in H.264": compressed,
        "Dots and stripes, with no noise": partial(STREAM, texture="dots", noise=0.0),
    }
    rows = {}
    for name, stream in streams.items():
        ratios = []
        for seed in seeds:
            learner, video = of.FlowLearner("cpu", seed), list(stream(seed=1000 + seed))
            before = frozen_error(learner, video[WATCHED + UNSEEN :])
            watch(learner, (frame.image for frame in video[:WATCHED]))
            ratios.append(frozen_error(learner, video[WATCHED + UNSEEN :]) / before)
        rows[name] = ratios, 0.85
    return report(f"After {WATCHED} frames, over the error before", rows)


def poor_videos(images: list[np.ndarray], seed: int) -> dict[str, Iterable[np.ndarray]]:
    rng, shape = np.random.default_rng(seed), images[0].shape
    page = np.full((8 * shape[0], *shape[1:]), 255, np.uint8)
    for y in range(12, len(page), 14):
        line = "".join(rng.choice(list("etaoin shrdlu"), rng.integers(30)))
        cv2.putText(page, line, (4, y), cv2.FONT_HERSHEY_PLAIN, 0.8, (0, 0, 0))
    tops = np.cumsum(rng.choice([0, 0, 0, 1, 14], len(images))) % (len(page) - shape[0])
    still, starts = images[rng.integers(len(images))], rng.integers(len(images) - 3, size=80)
    return {
        "Clean": images,
        "Static": (spoiled(still, rng.normal(0, 0.02, shape)) for _ in images),
        "Dark": (spoiled(0.06 * image, rng.normal(0, 0.005, shape)) for image in images),
        "Noisy": (spoiled(image, rng.normal(0, 0.1, shape)) for image in images),
        "A cut every third frame": (image for k in starts for image in images[k : k + 3]),
        "Scrolling text": (page[top : top + shape[0]] for top in tops),
    }


def scorers_of_other_scenes(data: Path) -> dict[str, Callable[[of.FlowLearner], float]]:
    noisy = list(generated_scene("noisy", frames=20).frames())
    return {
        "Middlebury and Sintel": partial(real_error, data=data),
        "a noisy stream": partial(frozen_error, video=noisy),
    }


def safety(data: Path, seeds: range) -> bool:
    images, scorers = bikes(data, TINY), scorers_of_other_scenes(data)
    before = {name: score(of.FlowLearner("cpu")) for name, score in scorers.items()}
    rows: dict[str, tuple[list[float], float | None]] = {}
    for seed in seeds:
        for kind, video in poor_videos(images, seed).items():
            watch(learner := of.FlowLearner("cpu", seed), video)
            for name, score in scorers.items():
                ratios, _ = rows.setdefault(f"{kind}, then {name}", ([], 1.03))
                ratios.append(score(learner) / before[name])
    return report("After poor video, over the error before", rows)


def hour(data: Path, minutes: float) -> bool:
    """One learner watches each kind of poor video in turn, at 25 frames a second."""
    images, scorers = bikes(data, TINIEST), scorers_of_other_scenes(data)
    learner, rows = of.FlowLearner("cpu"), []
    before, kinds = [score(learner) for score in scorers.values()], list(poor_videos(images, 0))
    for kind in kinds:
        video = (image for seed in count() for image in poor_videos(images, seed)[kind])
        watch(learner, islice(video, round(minutes * 60 * 25 / len(kinds))))
        rows.append(
            [kind, *(f(learner) / x for f, x in zip(scorers.values(), before, strict=True))]
        )
    harness.print_table([f"After {minutes / len(kinds):g} more minutes of", *scorers], rows)
    return harness.verdict(max(max(row[1:]) for row in rows) <= 1.03, "at most 1.03")


def speed() -> bool:
    """The mean CPU time of a noisy colour frame. The methods take each frame in turn."""
    rows, warm_up = [], 10
    for size in ((256, 256), (640, 480)):
        steps = [
            estimators("dis-tuned", "cpu")[0].step,
            partial(of.FlowLearner("cpu").step, learn=False),
            of.FlowLearner("cpu").step,
            of.FlowLearner("cpu", pretrained=False).step,
        ]
        seconds = np.zeros(len(steps))
        for index, frame in enumerate(STREAM(frames=warm_up + 40, size=size, noise=0.05)):
            for k, step in enumerate(steps):
                started = time.process_time()
                step(frame.image)
                seconds[k] += (time.process_time() - started) * (index >= warm_up)
        rows.append(["{}×{}".format(*size), *map(float, seconds[1:] / seconds[0])])
    harness.print_table(
        ["Time of a frame, over tuned DIS's", "Frozen", "Learning", "From scratch"], rows
    )
    met = all(frozen <= 0.5 and learning <= 0.8 for _, frozen, learning, _ in rows)
    return harness.verdict(met, "at most 0.5 frozen, and 0.8 with learning")


def main() -> bool:
    arguments = harness.command_line(
        __doc__,
        ["scratch", "adaptation", "safety", "hour", "speed"],
        data=harness.DATA,
        seeds=(int, 5, "how many seeds"),
        minutes=(float, 60, "how long the video of the part 'hour' is"),
    )
    data, seeds = arguments.data, range(arguments.seeds)
    parts = {"adaptation": partial(adaptation, seeds), "speed": speed}
    if data is None:
        print("The parts 'scratch', 'safety' and 'hour' are left out, since there is no --data.\n")
    else:
        parts["scratch"] = partial(scratch, data, seeds)
        parts["safety"] = partial(safety, data, seeds)
        parts["hour"] = partial(hour, data, arguments.minutes)
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    print(f"{harness.machine()}, torch {torch.__version__}, OpenCV {cv2.__version__}\n")
    verdicts = [parts[name]() for name in arguments.parts if name in parts]
    return all(verdicts)


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
