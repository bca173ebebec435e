"""The full cost-to-come filter, at its defaults, beside tuned optimisers, replay and online EWC.

    python benchmarks/streams.py [PART ...] [--data DIR] [--seeds N]

DIR/streams holds elec2.csv (Harries, 1999, as in scikit-multiflow's streaming-datasets) and co2.csv
(Keeling and Whorf, 2004, as in statsmodels). The recurring tasks are generated.

Every method trains the same recurrent network from the same weights, one sample at a time. The
online error is that of each prediction before its sample is learned from, over the last two thirds
of the stream. The frozen error is that of the final weights, on samples that they have not seen.
Each peer takes the setting with the least online error on two seeds that are not reported. Cells
are the mean and standard deviation over the seeds.
"""

import harness  # isort: skip

import csv
import datetime
import math
import sys
import time
from functools import cache, partial

import numpy as np
import stream_training as training
import torch
from stream_training import Data, Method, Optimized, Stream
from torch.nn.functional import binary_cross_entropy_with_logits, mse_loss

import learning_laws as ll

LEARNED_DAYS, UNSEEN_DAYS = 90, 14
UNSEEN_WEEKS = 260
TASKS, ROUNDS, BLOCK = 3, 3, 300


def root_mean_square(predictions, targets):
    return np.sqrt(np.mean((predictions - targets) ** 2, 0))


def percent_wrong(logits, labels):
    return 100 * np.mean((logits > 0) != labels, 0)


def recorded(name, inputs, targets, unseen, loss, error):
    """A stream whose last samples are held out."""
    inputs, targets = (torch.tensor(x).float() for x in (inputs, targets))
    learned, later = (Data(inputs[part], targets[part]) for part in np.s_[:-unseen, -unseen:])
    return Stream(name, lambda seed: learned, lambda seed: [later], loss, error)


def electricity(path):
    """Whether the price is up, from the market's figures and the last label."""
    table = np.loadtxt(path, delimiter=",", skiprows=1, max_rows=48 * (LEARNED_DAYS + UNSEEN_DAYS))
    figures, labels, first = table[:, :-1], table[:, -1], table[: 48 * LEARNED_DAYS // 3, :-1]
    figures = (figures - first.mean(0)) / np.where(first.std(0) > 1e-9, first.std(0), 1)
    inputs = np.column_stack([figures, 2 * np.append(0, labels[:-1]) - 1])
    loss = binary_cross_entropy_with_logits
    return recorded("Electricity, % wrong", inputs, labels, 48 * UNSEEN_DAYS, loss, percent_wrong)


def carbon_dioxide(path):
    """The change since the last known week, from the change before that and the season."""
    with path.open(newline="") as file:
        (_, level), *weeks = list(csv.reader(file))[1:]
    level, change, inputs, changes = float(level), 0.0, [], []
    for date, value in weeks:
        season = 2 * math.pi * datetime.date.fromisoformat(date).timetuple().tm_yday / 365.25
        inputs.append([change, math.sin(season), math.cos(season)])
        changes.append(float(value) - level if value else math.nan)
        level, change = (float(value), changes[-1]) if value else (level, 0.0)
    return recorded("CO₂, RMS ppm", inputs, changes, UNSEEN_WEEKS, mse_loss, root_mean_square)


def recurring_tasks():
    """Blocks of three regressions in turn. The input says which, so one network can hold all."""

    def samples(tasks, key):
        points = np.random.default_rng(key).normal(size=(len(tasks), 2))
        angles = 2 * math.pi * tasks / TASKS
        targets = np.tanh(points[:, 0] * np.cos(angles) + points[:, 1] * np.sin(angles))
        inputs = np.column_stack([points, np.eye(TASKS)[tasks]])
        return Data(torch.tensor(inputs).float(), torch.tensor(targets).float())

    return Stream(
        "Recurring tasks, RMS",
        cache(partial(samples, np.arange(TASKS * ROUNDS * BLOCK) // BLOCK % TASKS)),
        cache(lambda seed: [samples(np.full(100, k), (seed, 1 + k)) for k in range(TASKS)]),
        mse_loss,
        root_mean_square,
        block=BLOCK,
    )


def methods():
    """A plain rate is the step under a steady unit gradient, so all four try the same speeds."""
    second, fourth = ll.damped_action(mass=1, friction=0.5).law(), ll.growing_action().law()
    plain = {
        "SGD, 1 step": partial(torch.optim.SGD, lr=1.0),
        "Momentum 0.9, 1 step": partial(torch.optim.SGD, lr=0.1, momentum=0.9),
        "Second-order law, 1 step": partial(ll.LawOptimizer, law=second, lr=0.5, dt=1),
        "Fourth-order law, 1 step": partial(ll.LawOptimizer, law=fourth, lr=0.75, dt=1),
    }
    rates = training.rates(training.PLAIN_RATES)
    peers = {k: Method(Optimized, {"optimizer": x, "window": 1}, rates) for k, x in plain.items()}
    return peers | training.ADAMS | training.CONTINUAL | training.FILTER


# Each part's stream and file, and the most that its scores may be, over the best Adam's.
PARTS = {
    "electricity": (electricity, "elec2.csv", {"online error": 1.1}),
    "co2": (carbon_dioxide, "co2.csv", {"online error": 1.0}),
    "recurring": (recurring_tasks, None, {"online error": 0.6, "forgetting": 0.6}),
}


def main():
    arguments = harness.command_line(__doc__, PARTS, data=harness.DATA, seeds=training.SEEDS)
    streams, verdicts = [], []
    for make, file, limits in map(PARTS.get, arguments.parts):
        if file and not (arguments.data and (arguments.data / "streams" / file).is_file()):
            sys.exit(f"This benchmark needs --data DIR, with streams/{file} in it.")
        streams.append((make(arguments.data / "streams" / file) if file else make(), limits))
    print(harness.machine(), end="\n\n")
    for stream, limits in streams:
        verdicts += training.verdicts(training.compare(stream, methods(), arguments.seeds), limits)
    print(f"CPU time: {time.process_time():.0f} s")
    return all(verdicts)


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
