"""FlowLearner's frames a second at 1080p, by the wall clock.

    python benchmarks/flow_gpu.py [PART ...]
    python benchmarks/flow_gpu.py --device cpu --size 96x64 --frames 10

"step" takes RGB frames from the host and returns their flow to it, once its kernels are chosen and
its graph is captured. "command" is a whole `optical-flow run` on an H.264 file, with its start, its
decoding and its writing; it needs PyAV, and 17 MB of temporary space a frame. The exit status is 1
if an H100 misses the target.
"""

import harness  # isort: skip

import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, redirect_stderr, redirect_stdout
from importlib.util import find_spec
from io import StringIO
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import torch

import optical_flow as of
from optical_flow.commands.terminal import parse_size
from optical_flow.devices import usable

H100_RATE, FULL_HD = 60.0, (1920, 1080)
DISTINCT, WARM_UP = 16, 10


def clip(size: tuple[int, int], frames: int) -> list[np.ndarray]:
    """A short stream played forward and back, since generating one is slower than the learner."""
    stream = of.layered_stream(frames=DISTINCT, size=size, speed=min(size) / 100, color=True)
    images = [frame.image for frame in stream]
    return list(islice(cycle(images + images[-2:0:-1]), frames))


def step(images: list[np.ndarray], device: str) -> Iterator[tuple[str, float]]:
    for label, learn in (("learning", True), ("frozen", False)):
        learner = of.FlowLearner(device)
        for image in images[:WARM_UP]:
            learner.step(image, learn=learn)
        started = time.perf_counter()
        for image in images[WARM_UP:]:
            learner.step(image, learn=learn)
        yield f"`step`, {label}", time.perf_counter() - started


def command(images: list[np.ndarray], device: str) -> Iterator[tuple[str, float]]:
    if find_spec("av") is None:
        print("The command is left out, since PyAV is not installed.", file=sys.stderr)
        return
    with tempfile.TemporaryDirectory() as folder:
        video = Path(folder) / "clip.mp4"
        with closing(of.VideoWriter(video)) as writer:
            for image in images:
                writer.write(image)
        for options in ([], ["--format", "none"], ["--format", "none", "--frozen"]):
            arguments = [str(video), "--device", device, *options]
            run(arguments, WARM_UP)
            label = " ".join(["optical-flow run", *options])
            yield f"`{label}`", run(arguments, len(images) - WARM_UP + 1)


def run(arguments: list[str], frames: int) -> float:
    from optical_flow.cli import app

    with tempfile.TemporaryDirectory() as out:
        arguments, log = ["run", *arguments, "--frames", str(frames), "--out", out], StringIO()
        started = time.perf_counter()
        with redirect_stdout(log), redirect_stderr(log):
            failed = app(arguments, standalone_mode=False)
        if failed:
            sys.exit(log.getvalue().splitlines()[-1])
        return time.perf_counter() - started


def main() -> bool:
    parts = {part.__name__: part for part in (step, command)}
    arguments = harness.command_line(
        __doc__,
        parts,
        device=(usable, "cuda", "the learner's device"),
        size=(lambda text: parse_size(text, 4096**2), FULL_HD, "the frames' size, as WxH"),
        frames=(int, 400, "how many frames are timed"),
    )
    device, size, frames = arguments.device, arguments.size, arguments.frames
    on_gpu = device.type == "cuda"
    card = torch.cuda.get_device_name(device) if on_gpu else "No GPU"
    print(f"{card}; {harness.machine()}, torch {torch.__version__}\n")
    images, rates = clip(size, WARM_UP + frames), {}

    def rows() -> Iterator[list]:
        for name in arguments.parts:
            for label, seconds in parts[name](images, str(device)):
                rates[label] = frames / seconds
                yield [label, rates[label], 1e3 * seconds / frames]

    harness.print_table(["{}×{}".format(*size), "frames a second", "ms a frame"], rows())
    if on_gpu:
        print(f"Peak GPU memory: {torch.cuda.max_memory_reserved(device) / 1e9:.1f} GB")
    rate = rates.get("`step`, learning")
    if rate is None or "H100" not in card or size != FULL_HD:
        return True
    verdict = "met" if rate >= H100_RATE else "**missed**"
    print(f"{H100_RATE:g} frames a second, learning included: {verdict}")
    return rate >= H100_RATE


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
