"""CostToComeOptimizer with its defaults, against tuned Adam, replay and online EWC.

    python benchmarks/continual.py [PART ...] --data DIR

Each learner sees 4,000 digits, and is then scored, frozen, on 1,000 others. A seed draws that
division, the order, the classes of each task and the weights. The peers' settings are chosen for
each stream on a seed of their own; the table has the mean and the range over five others.
"""

import harness  # isort: skip

import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss

import learning_laws as ll

SEEDS, TUNING_SEED, TASKS = range(5), 100, 5
RATES = (3e-4, 1e-3, 3e-3, 1e-2)


def perceptron(width=100):
    layers = [nn.Linear(784, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(width, 10))


def convolutional():
    layers = [nn.Conv2d(1, 8, 5, 2, 2), nn.ReLU(), nn.Conv2d(8, 16, 3, 2, 1), nn.ReLU()]
    return nn.Sequential(nn.Unflatten(1, (1, 28, 28)), *layers, nn.Flatten(), nn.Linear(784, 10))


class Recurrent(nn.Module):
    """An LSTM that reads a digit four rows at a time."""

    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(112, 32, batch_first=True), nn.Linear(32, 10)

    def forward(self, x):
        return self.head(self.lstm(x.view(-1, 7, 112))[0][:, -1])


@dataclass(frozen=True)
class Stream:
    order: str
    network: Callable[[], nn.Module] = perceptron
    batch: int = 10
    epochs: int = 1
    white: float = 1.0  # the value of a white pixel
    all_peers: bool = False

    def draw(self, digits, seed):
        """The tasks, each a list of batches, and the test set."""
        torch.manual_seed(seed)
        digits = digits[torch.randperm(len(digits))]
        pixels, labels = digits[:, :-1] * (self.white / 255), digits[:, -1].long()
        test, x, y = (pixels[:1000], labels[:1000]), pixels[1000:], labels[1000:]
        if self.order == "split":
            task = torch.randperm(10)[y] // 2
            tasks = [(x[task == k], y[task == k]) for k in range(TASKS)]
        elif self.order == "permuted":
            orders = [torch.randperm(784) for _ in range(TASKS)]
            parts = zip(x.chunk(TASKS), y.chunk(TASKS), orders, strict=True)
            tasks = [(images[:, order], classes) for images, classes, order in parts]
            test = torch.cat([test[0][:, order] for order in orders]), test[1].repeat(TASKS)
        else:
            tasks = [(x, y)]
        return [self._batches(*task) for task in tasks], test

    def _batches(self, x, y):
        epochs = (torch.randperm(len(x)).split(self.batch) for _ in range(self.epochs))
        return [(x[rows], y[rows]) for epoch in epochs for rows in epoch]


STREAMS = {
    "split": Stream("split", all_peers=True),
    "permuted": Stream("permuted", all_peers=True),
    "raw": Stream("split", white=255),
    "faint": Stream("split", white=1e-3),
    "convolutional": Stream("split", convolutional, all_peers=True),
    "recurrent": Stream("split", Recurrent, all_peers=True),
    "shuffled": Stream("shuffled", batch=64, epochs=10),
}


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def plain(make, model, tasks):
    optimizer = make(model)
    for task in tasks:
        for x, y in task:
            descend(optimizer, cross_entropy(model(x), y))


def replay(make, capacity, model, tasks):
    """Each batch is joined by as many images from a reservoir sample of the past."""
    optimizer, seen, random = make(model), 0, np.random.default_rng(torch.initial_seed())
    images, labels = torch.zeros(capacity, 784), torch.zeros(capacity, dtype=torch.long)
    for task in tasks:
        for x, y in task:
            old = torch.randperm(min(seen, capacity))[: len(x)]
            both = torch.cat([x, images[old]]), torch.cat([y, labels[old]])
            descend(optimizer, cross_entropy(model(both[0]), both[1]))
            for image, label in zip(x, y, strict=True):
                if (place := seen if seen < capacity else random.integers(seen + 1)) < capacity:
                    images[place], labels[place] = image, label
                seen += 1


def online_ewc(make, strength, model, tasks):
    """Schwarz et al. (2018), with no decay. It is told where each task ends, and sees it again."""
    optimizer, weights = make(model), list(model.parameters())
    fishers, anchors = [torch.zeros_like(w) for w in weights], [w.detach() for w in weights]
    for task in tasks:
        for x, y in task:
            optimizer.zero_grad()
            cross_entropy(model(x), y).backward()
            for w, fisher, anchor in zip(weights, fishers, anchors, strict=True):
                w.grad.addcmul_(fisher, w.detach() - anchor, value=strength)
            optimizer.step()
        for x, _ in task:
            logits = model(x[:1])
            loss = cross_entropy(logits, logits.softmax(1).multinomial(1)[0])
            for fisher, slope in zip(fishers, torch.autograd.grad(loss, weights), strict=True):
                fisher.addcmul_(slope, slope, value=1 / len(task))
        anchors = [w.detach().clone() for w in weights]


def adam(lr):
    return lambda model: torch.optim.Adam(model.parameters(), lr)


def sgd(lr):
    return lambda model: torch.optim.SGD(model.parameters(), lr)


def state_bytes(model):
    """All that CostToComeOptimizer keeps from one step to the next."""
    state = ll.CostToComeOptimizer(model).state_dict()["state"]
    return sum(tensor.nbytes for each in state.values() for tensor in each.values())


def accuracy(stream, digits, learn, seed):
    tasks, (x, y) = stream.draw(digits, seed)
    model = stream.network()
    learn(model, tasks)
    with torch.no_grad():
        return 100 * (model(x).argmax(1) == y).float().mean().item()


def compare(name, digits):
    """Print a stream's table, and return each learner's mean accuracy."""
    stream = STREAMS[name]
    kept = state_bytes(stream.network())
    weights = sum(w.nbytes for w in stream.network().parameters())
    capacity = kept // 785  # a byte for each pixel and the label; its optimiser's state is free
    learners = {
        "CostToComeOptimizer": ({"defaults": partial(plain, ll.CostToComeOptimizer)}, kept),
        "Adam": ({f"lr {lr}": partial(plain, adam(lr)) for lr in RATES}, 2 * weights),
    }
    if stream.all_peers:
        makers = {f"Adam {lr}": adam(lr) for lr in RATES}
        makers |= {f"SGD {lr}": sgd(lr) for lr in (0.1, 0.3, 0.5)}
        replays = {
            f"{capacity} images, {k}": partial(replay, m, capacity) for k, m in makers.items()
        }
        penalties = {
            f"λ {strength}, {k}": partial(online_ewc, makers[k], strength)
            for k, strengths in {"Adam 0.001": (1, 10, 100), "SGD 0.1": (1, 10)}.items()
            for strength in strengths
        }
        learners |= {"Replay": (replays, kept), "Online EWC": (penalties, 2 * weights)}
    score, means, rows = partial(accuracy, stream, digits), {}, []
    for learner, (settings, memory) in learners.items():
        best = next(iter(settings))
        if len(settings) > 1:
            best = max(settings, key=lambda k, settings=settings: score(settings[k], TUNING_SEED))
        scores = [score(settings[best], seed) for seed in SEEDS]
        means[learner] = statistics.mean(scores)
        span = f"{min(scores):.1f}–{max(scores):.1f}"
        rows.append([learner, best, means[learner], span, round(memory / 1000)])
    harness.print_table([name, "Settings", "Accuracy, %", "Range", "Memory, kB"], rows)
    return means


def regression():
    """Twenty shuffled epochs of a smooth function of eight inputs, where nothing is forgotten."""

    def error(make, seed):
        torch.manual_seed(seed)
        x = torch.randn(3000, 8)
        y = (2 * x[:, :1]).sin() + x[:, 1:2] * x[:, 2:3] + x[:, 3:] @ torch.randn(5, 1) / 2
        model = nn.Sequential(nn.Linear(8, 100), *perceptron()[1:-1], nn.Linear(100, 1))
        optimizer = make(model)
        for _ in range(20):
            for rows in torch.randperm(2000).split(100):
                descend(optimizer, mse_loss(model(x[rows]), y[rows]))
        with torch.no_grad():
            return 100 * (mse_loss(model(x[2000:]), y[2000:]) / y.var()).item()

    lr = min((*RATES, 3e-2), key=lambda lr: error(adam(lr), TUNING_SEED))
    makers = {
        "CostToComeOptimizer": ll.CostToComeOptimizer,
        "The same, horizon 1,000": partial(ll.CostToComeOptimizer, horizon=1000),
        f"Adam, lr {lr}": adam(lr),
    }
    rows = [[k, statistics.mean(error(m, seed) for seed in SEEDS)] for k, m in makers.items()]
    harness.print_table(["regression", "Squared error, % of the variance"], rows)


def step_ratios(digits):
    """A whole turn of the training loop, over Adam's. The two take turns, to share any noise."""
    rows = []
    for name, network, batch, steps in [
        ("784–100–100–10", perceptron, 10, 400),
        ("784–100–100–10", perceptron, 256, 120),
        ("784–2048–2048–10", partial(perceptron, 2048), 64, 40),
        ("Convolutional", convolutional, 10, 400),
        ("LSTM", Recurrent, 10, 400),
    ]:
        (task,), _ = Stream("shuffled", batch=batch, epochs=1 + steps * batch // 4000).draw(
            digits, 0
        )
        models = network(), network()
        optimizers, spent = (ll.CostToComeOptimizer(models[0]), adam(1e-3)(models[1])), [0.0, 0.0]
        for start in range(0, steps, 20):
            for k in (0, 1):
                started = time.process_time()
                for x, y in task[start : start + 20]:
                    descend(optimizers[k], cross_entropy(models[k](x), y))
                spent[k] += time.process_time() - started
        rows.append([name, batch, *(1e3 * each / steps for each in spent), spent[0] / spent[1]])
    harness.print_table(["Network", "Batch", "Ours, ms", "Adam, ms", "Ratio"], rows)
    return [row[-1] for row in rows]


def main():
    arguments = harness.command_line(__doc__, [*STREAMS, "regression", "step"], data=harness.DATA)
    if arguments.data is None:
        sys.exit("This needs --data, a folder with streams/mnist_5k.csv.gz.")
    table = np.loadtxt(arguments.data / "streams" / "mnist_5k.csv.gz", np.uint8, delimiter=",")
    digits, met = torch.from_numpy(table), []
    accuracy(Stream("shuffled", batch=500), digits, partial(plain, ll.CostToComeOptimizer), 0)
    for part in arguments.parts:
        if part == "step":
            met.append(harness.verdict(max(step_ratios(digits)) < 2.5, "under 2.5 times Adam's"))
            continue
        if part == "regression":
            regression()
            continue
        means = compare(part, digits)
        ours = means["CostToComeOptimizer"]
        if part == "split":
            ahead = ours >= 78 and ours > means["Replay"]
            met.append(harness.verdict(ahead, "78%, and ahead of replay at equal memory"))
        elif part == "permuted":
            met.append(harness.verdict(ours >= means["Adam"] + 4, "4 points above Adam"))
    return all(met)


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
