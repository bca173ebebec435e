"""Algorithm 1 at 256², as it runs by default, beside its plain form: float32, channels first.

    python benchmarks/paper.py   # one CPU thread; the target needs native bfloat16

The exit status is 1 if the target is missed.
"""

import sys
import time
from dataclasses import replace
from itertools import islice

from harness import command_line, machine, print_table

# isort: split

import numpy as np
import torch

import optical_flow as of

SPEED_UP = 2.0
WARM_UP, TIMED = 2, 6
DEFAULT = of.PaperConfig()
FLOAT32 = replace(DEFAULT, precision="float32")
FORMS = {
    "plain float32": {"config": FLOAT32, "channels_last": False},
    "float32, channels last": {"config": FLOAT32},
    "default": {"config": DEFAULT},
}


def main() -> bool:
    """The forms take each frame in turn, so that they meet the same load."""
    learners = {name: of.PaperLearner(device="cpu", **form) for name, form in FORMS.items()}
    seconds, flows = {name: [] for name in FORMS}, {}
    for frame in islice(of.tile_stream(), WARM_UP + TIMED):
        for name, learner in learners.items():
            started = time.process_time()
            flows[name] = learner.step(frame.image)
            seconds[name].append(time.process_time() - started)
    best = {name: min(times[WARM_UP:]) for name, times in seconds.items()}
    plain, size = flows["plain float32"], np.linalg.norm
    print(f"{machine()}, torch {torch.__version__}\n")
    print_table(
        ["Form", "ms a frame", "inner steps", "speed-up", "relative difference in the last flow"],
        [
            [
                name,
                1e3 * best[name],
                learners[name].quantities.steps,
                best["plain float32"] / best[name],
                float(size(flows[name] - plain) / size(plain)),
            ]
            for name in FORMS
        ],
    )
    if not of.PaperLearner(device="cpu").bfloat16:
        print("This CPU has no native bfloat16, so the target does not apply.")
        return True
    return best["plain float32"] >= SPEED_UP * best["default"]


if __name__ == "__main__":
    command_line(__doc__)
    sys.exit(0 if main() else 1)
