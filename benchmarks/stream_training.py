"""One small recurrent network, trained on a stream by the learner and by its peers.

The network is h ← h + (tanh(W[h, z, 1]) − h)/2, with a linear readout. A method's runs, one for
each seed and setting, advance together, so that tuning a peer costs little more than one run.
"""

import harness  # isort: skip

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

import learning_laws as ll

TUNING_SEEDS = (100, 101)
PLAIN_RATES = (0.003, 0.01, 0.03, 0.1, 0.3, 1.0)
ADAM_RATES = (0.001, 0.003, 0.005, 0.01, 0.02, 0.03, 0.1)
WINDOW = 8
RESERVOIR, REPLAYED = 250, 7
CONSOLIDATION, RETENTION = 300, 0.9
SEEDS = (int, 5, "how many seeds are reported")


class Data(NamedTuple):
    inputs: torch.Tensor
    """(time, features)"""
    targets: torch.Tensor
    """(time,), with NaN where there is none."""


@dataclass(frozen=True)
class Stream:
    name: str
    data: Callable[[int], Data]
    """What is learned from, for a seed."""
    unseen: Callable[[int], list[Data]]
    """Other samples, of each task that the stream ends with knowing."""
    loss: Callable
    """Of predictions and targets, with torch's `reduction`."""
    error: Callable
    """Of arrays of predictions and targets, over their first axis."""
    units: int = 16
    warm_up: float = 1 / 3
    """The share of the stream that the online error leaves out."""
    block: int | None = None
    """If tasks take turns, for how many samples."""


def network(features, units, seed):
    torch.manual_seed(seed)
    return ll.from_cell(nn.RNNCell(features, units), nn.Linear(units, 1))


def vector(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def unrolled(weights, h, inputs):
    """Each run's last prediction and state. h is (runs, batch, units); inputs have time first."""
    runs, _, n = h.shape
    sizes = n * inputs.shape[-1], n * n, n, n, n, 1
    feed, recur, bias, second_bias, head, offset = weights.split(sizes, 1)
    drives = inputs @ feed.view(runs, n, -1).mT + (bias + second_bias)[:, None]
    recur = recur.view(runs, n, n).mT
    for drive in drives:
        h = torch.lerp(h, torch.baddbmm(drive, h, recur).tanh(), 0.5)
    return (h * head[:, None]).sum(2) + offset, h


class Learners:
    """A `HamiltonianLearner` for each run."""

    def __init__(self, stream, models, settings, **options):
        state = torch.zeros(stream.units)
        self.learners = [ll.HamiltonianLearner(x, stream.loss, state, **options) for x in models]

    @property
    def weights(self):
        return torch.stack([vector(learner.model) for learner in self.learners])

    def step(self, inputs, targets):
        known = [None] * len(inputs) if targets[0].isnan() else targets[:, None]
        samples = zip(self.learners, inputs, known, strict=True)
        return torch.cat([learner.step(z, target).prediction for learner, z, target in samples])


class Optimized:
    """A torch optimiser on the gradient through the last `window` steps, at the present weights.

    The optimiser has the rate 1, and a run's weights take that run's rate times its moves.
    """

    def __init__(self, stream, models, settings, optimizer, window=WINDOW):
        self.loss, self.window = stream.loss, window
        self.first, self.rates = torch.stack(list(map(vector, models))), settings[:, :1]
        self.moves = torch.zeros_like(self.first)
        self.optimizer = optimizer([self.moves])
        self.h, self.past = torch.zeros(len(models), 1, stream.units), []

    @property
    def weights(self):
        return torch.addcmul(self.first, self.rates, self.moves)

    def step(self, inputs, targets):
        weights, inputs = self.weights, inputs[:, None]
        self.past = [*self.past, (self.h, inputs)][-self.window :]
        predictions, self.h = unrolled(weights, self.h, inputs[None])
        if not targets[0].isnan():
            window = torch.stack([z for _, z in self.past])
            self.moves.grad = self.gradient(weights, self.past[0][0], window, targets[:, None])
            self.optimizer.step()
        return predictions[:, 0]

    def gradient(self, weights, h, window, targets):
        """Zero for a run that has diverged, which keeps its error and stops no other."""
        weights = weights.requires_grad_()
        losses = self.loss(unrolled(weights, h, window)[0], targets, reduction="none")
        return torch.autograd.grad(losses.mean(1).sum(), weights)[0].nan_to_num_(0, 0, 0)


class Replay(Optimized):
    """Each window joins a batch drawn from a reservoir of earlier ones (Chaudhry et al., 2019)."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.random, self.reservoir, self.count = np.random.default_rng(0), [], 0

    def gradient(self, weights, h, window, targets):
        batch = [(h, window, targets)]
        if len(window) == self.window:
            drawn = self.random.permutation(len(self.reservoir))[:REPLAYED]
            batch += [self.reservoir[k] for k in drawn]
            self.count += 1
            if len(self.reservoir) < RESERVOIR:
                self.reservoir.append(batch[0])
            elif (place := self.random.integers(self.count)) < RESERVOIR:
                self.reservoir[place] = batch[0]
        states, windows, targets = zip(*batch, strict=True)
        joined = torch.cat(states, 1), torch.cat(windows, 2), torch.cat(targets, 1)
        return super().gradient(weights, *joined)


class OnlineEWC(Optimized):
    """A penalty on leaving earlier weights, by Fisher's diagonal (Schwarz et al., 2018).

    It consolidates at each change of the recurring tasks, and as often on the other streams.
    """

    def __init__(self, stream, models, settings, **options):
        super().__init__(stream, models, settings, **options)
        self.strength, self.anchor, self.count = settings[:, 1:], self.first, 0
        self.fisher, self.recent = torch.zeros(2, *self.first.shape)

    def gradient(self, weights, *window):
        if self.count and self.count % CONSOLIDATION == 0:
            self.fisher = RETENTION * self.fisher + self.recent / CONSOLIDATION
            self.anchor, self.recent = weights.clone(), torch.zeros_like(weights)
        spring = self.strength * self.fisher * (weights - self.anchor)
        slope = super().gradient(weights, *window)
        self.recent += slope.square()
        self.count += 1
        return slope + spring


@dataclass(frozen=True)
class Method:
    kind: type
    options: dict
    settings: list = field(default_factory=lambda: [()])
    """Those among which it is tuned."""


def adam(weights):
    return torch.optim.Adam(weights, 1.0, fused=True)


def rates(values):
    return [(rate,) for rate in values]


ADAMS = {
    "Adam, 1 step": Method(Optimized, {"optimizer": adam, "window": 1}, rates(ADAM_RATES)),
    "Adam, 8 steps": Method(Optimized, {"optimizer": adam}, rates(ADAM_RATES)),
}
CONTINUAL = {
    "Replay": Method(Replay, {"optimizer": adam}, rates((0.001, 0.003, 0.01, 0.03))),
    "Online EWC": Method(
        OnlineEWC,
        {"optimizer": adam},
        list(itertools.product((0.003, 0.01, 0.03), (0.1, 1.0, 10.0))),
    ),
}
FILTER = {"CostToCome()": Method(Learners, {"weights": ll.CostToCome()})}


def frozen_error(stream, weights, data):
    """On samples that were never learned from, starting at rest."""
    h, predictions = torch.zeros(len(weights), 1, stream.units), []
    for inputs in data.inputs:
        prediction, h = unrolled(weights, h, inputs[None, :, None])
        predictions.append(prediction[:, 0])
    return error_of(stream, torch.stack(predictions), data.targets)


def error_of(stream, predictions, targets):
    known = ~targets[:, 0].isnan()
    errors = stream.error(predictions[known].double().numpy(), targets[known].numpy())
    return np.where(predictions.isfinite().all(0), errors, math.inf)


def together(each):
    """Several runs' data, with the runs on the second axis."""
    return Data(*(torch.stack(parts, 1) for parts in zip(*each, strict=True)))


def trained(method, stream, runs):
    """For each run (seed, setting), its online error, its frozen error and any forgetting."""
    seeds = [seed for seed, _ in runs]
    data = together(map(stream.data, seeds))
    unseen = list(map(together, zip(*map(stream.unseen, seeds), strict=True)))
    models = [network(data.inputs.shape[-1], stream.units, seed) for seed in seeds]
    settings = torch.tensor([setting for _, setting in runs])
    trainer = method.kind(stream, models, settings, **method.options)
    predictions, learned, rises, block = [], {}, [], stream.block or len(data.inputs)
    for turn, part in enumerate(zip(*(x.split(block) for x in data), strict=True)):
        task = turn % len(unseen)
        if task in learned:
            rises.append(frozen_error(stream, trainer.weights, unseen[task]) - learned[task])
        predictions += map(trainer.step, *part)
        if stream.block:
            learned[task] = frozen_error(stream, trainer.weights, unseen[task])
    scored = slice(int(stream.warm_up * len(predictions)), None)
    online = error_of(stream, torch.stack(predictions)[scored], data.targets[scored])
    frozen = np.mean([frozen_error(stream, trainer.weights, task) for task in unseen], 0)
    return np.stack([online, frozen, *([np.mean(rises, 0)] if rises else [])], 1)


def tuned(method, stream, seeds):
    """The scores on `seeds`, a row for each, at the setting that is best on other seeds."""
    others = TUNING_SEEDS if len(method.settings) > 1 else ()
    runs = [(seed, setting) for setting in method.settings for seed in (*others, *seeds)]
    with np.errstate(all="ignore"):  # of runs that diverge
        scores = trained(method, stream, runs)
    scores = scores.reshape(len(method.settings), len(others) + len(seeds), -1)
    best = scores[:, : len(others), 0].sum(1).argmin()
    return scores[best, len(others) :], method.settings[best]


def compare(stream, methods, seeds):
    """Print a table, and return the filter's mean scores over those of the best Adam."""
    means = {}

    def rows():
        for name, method in methods.items():
            scores, setting = tuned(method, stream, range(seeds))
            means[name] = scores.mean(0)
            cells = (f"{x.mean():#.3g} ± {x.std():.1g}" for x in scores.T)
            yield [name, *cells, ", ".join(f"{x:g}" for x in setting)]

    header = [stream.name, "Online", "Frozen", *["Forgetting"] * bool(stream.block), "Setting"]
    harness.print_table(header, rows())
    return means["CostToCome()"] / np.min([means[name] for name in ADAMS], 0)


def verdicts(ratios, limits):
    found = dict(zip(("online error", "frozen error", "forgetting"), ratios, strict=False))
    return [
        harness.verdict(found[k] <= most, f"{k} at most {most:g} times Adam's ({found[k]:.2f})")
        for k, most in limits.items()
    ]
