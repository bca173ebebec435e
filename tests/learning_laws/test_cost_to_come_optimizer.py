"""The layer filter: its algebra, what it learns, and its place in a training loop."""

import copy
import gc
import io
import math
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint import state_dict as checkpoints
from torch.nn.functional import cross_entropy, mse_loss
from torch.nn.utils import parameters_to_vector

import learning_laws as ll
import optcontrol as oc
from learning_laws.cost_to_come.layer_filter import LayerFilter
from learning_laws.cost_to_come.layers import Inputs, sample


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def perceptron(outputs=1, inputs=6):
    return nn.Sequential(nn.Linear(inputs, 32), nn.ReLU(inplace=True), nn.Linear(32, outputs))


def regression(n):
    x = torch.randn(n, 6)
    return x, x[:, :1] - x[:, 1:2] / 2 + x[:, 2:3].abs()


def train(model, optimizer, x, y, batch=16, loss=mse_loss):
    for inputs, targets in zip(x.split(batch), y.split(batch), strict=True):
        optimizer.zero_grad()
        loss(model(inputs), targets).backward()
        optimizer.step()
    return weights(model)


def weights(model):
    return parameters_to_vector(model.parameters()).detach()


def twins(model, **options):
    return [
        (each, ll.CostToComeOptimizer(each, **options)) for each in (model, copy.deepcopy(model))
    ]


def filled(rank, a):
    riccati = LayerFilter.blank(a.new_zeros(3, a.shape[1]), rank)
    for rows in a.split(5):
        riccati.step(a.new_ones(3, a.shape[1]), a.new_ones(3), Inputs(rows, len(rows)), math.inf)
    return riccati


def test_at_full_rank_the_mass_is_a_diagonal_prior_plus_the_scatter():
    a = torch.randn(60, 4).double() @ torch.randn(4, 4).double() + 3
    riccati = filled(4, a)
    v, w = riccati.directions, riccati.whitening
    prior = torch.linalg.inv(w[:, None] * (torch.eye(4) - v.T @ v) * w) - 59 * a.T.cov()
    torch.testing.assert_close(prior, prior.diag().diag())
    assert (prior.diag() > 0).all()
    torch.testing.assert_close(riccati.mean, a.mean(0))


def test_a_low_rank_keeps_the_diagonal_and_the_main_directions():
    a = torch.randn(200, 2).double() @ torch.randn(2, 30).double() + torch.randn(200, 30) / 10
    riccati, scatter = filled(3, a), 199 * a.T.cov()
    kept = riccati.sketch.T @ riccati.sketch + riccati.dropped.diag()
    torch.testing.assert_close(kept.diag(), scatter.diag())
    assert (kept - scatter).norm() < 0.01 * scatter.norm()


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv1d(2, 1, 4, padding="same", bias=False), (2, 9)),
        (nn.Conv2d(2, 1, (3, 2), 2, (1, 2), (2, 1), 1, False, "reflect"), (2, 2, 7, 6)),
        (nn.Conv3d(2, 1, 2, padding="valid", bias=False), (1, 2, 3, 4, 3)),
    ],
)
def test_the_patches_are_those_that_a_convolution_sees(layer, shape):
    x = torch.randn(shape)
    rows = sample(layer, layer.weight, x, False, 0).rows
    torch.testing.assert_close(rows @ layer.weight.flatten(), layer(x).flatten())


@pytest.mark.parametrize("scale", [1, 255, 1e-3, 10 ** torch.linspace(-3, 3, 40)])
def test_classes_that_come_in_turn_are_remembered_at_any_scale(scale):
    labels = torch.arange(6).repeat_interleave(100)
    centers = torch.randn(6, 40)
    x, unseen = ((centers[labels] + torch.randn(600, 40)) * scale for _ in range(2))
    order = torch.cat([task[torch.randperm(200)] for task in torch.arange(600).chunk(3)])
    model = perceptron(6, 40)
    train(model, ll.CostToComeOptimizer(model), x[order], labels[order], 10, cross_entropy)
    assert (model(unseen).argmax(1) == labels).float().mean() > 0.8


@pytest.mark.parametrize(
    ("inputs", "targets"),
    [(1, 1), (255, 1), (1e-3, 1), (10 ** torch.linspace(-3, 3, 6), 1), (1, 300)],
)
def test_regression_at_any_scale(inputs, targets):
    (x, y), model = regression(4000), perceptron()
    train(model, ll.CostToComeOptimizer(model), x[500:] * inputs, y[500:] * targets, 32)
    assert mse_loss(model(x[:500] * inputs) / targets, y[:500]) < 0.15 * y.var()


@pytest.mark.parametrize("batch", [1, 400])
def test_a_linear_model_finds_its_coefficients(batch):
    x, truth, model = (
        torch.randn(max(600, 60 * batch), 3),
        torch.tensor([3, -2, 0.5]),
        nn.Linear(3, 1),
    )
    found = train(model, ll.CostToComeOptimizer(model), x, (x @ truth + 1)[:, None], batch)
    torch.testing.assert_close(found, torch.tensor([3, -2, 0.5, 1]), atol=0.05, rtol=0)


def test_it_still_learns_after_many_examples():
    x, model = torch.randn(2000, 3), nn.Linear(3, 1)
    optimizer = ll.CostToComeOptimizer(model)
    for sign in [1] * 150 + [-1] * 100:
        train(model, optimizer, x, sign * x[:, :1], 2000)
    assert model.weight[0, 0].item() == pytest.approx(-1, abs=0.1)


@pytest.mark.parametrize("factor", [16, 2.0**-60, 2.0**80])
def test_the_scale_of_the_loss_changes_nothing(factor):
    (x, y), (one, other) = regression(320), twins(nn.Sequential(nn.LayerNorm(6), perceptron()))
    scaled = train(*other, x, y, loss=lambda z, t: factor * mse_loss(z, t))
    torch.testing.assert_close(scaled, train(*one, x, y), atol=1e-4, rtol=0)


def test_accumulation_equals_one_batch_and_other_calls_leave_no_trace():
    (x, y), (one, (model, optimizer)) = regression(480), twins(perceptron().double(), rank=32)
    x, y = x.double(), y.double()
    for inputs, targets in zip(x.split(16), y.split(16), strict=True):
        model(inputs * 9).sum().backward()
        model.zero_grad()
        for k in range(2):
            model(inputs * 9)
            with torch.no_grad():
                model(inputs * 9)
            mse_loss(model(inputs[k * 8 :][:8]), targets[k * 8 :][:8]).backward()
        optimizer.step()
    torch.testing.assert_close(weights(model), train(*one, x, y))


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(5, 8, sparse=True)
        self.convolution = nn.Conv1d(8, 8, 3, padding=1, groups=2, bias=False)
        self.norm, self.lstm = nn.BatchNorm1d(8), nn.LSTM(8, 8, 2, batch_first=True)
        self.attention = nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True)
        self.cell, self.lazy = nn.GRUCell(8, 8), nn.LazyLinear(8)
        self.twice, self.tied, self.uncalled = (nn.Linear(8, 8) for _ in range(3))
        self.tied.weight = self.twice.weight
        self.frozen, self.head = nn.Linear(8, 8).requires_grad_(False), nn.Linear(8, 5)
        self.bare, self.phase = nn.Parameter(torch.tensor(1.0)), nn.Linear(8, 8, dtype=torch.cfloat)

    def forward(self, tokens):
        h = self.embedding(tokens)
        h = self.attention(h + self.norm(self.convolution(h.mT)).mT)
        h = h[:, 0] + self.lstm(h)[1][0][-1] + self.cell(h[:, 0]) + self.lazy(input=h).relu_()[:, 0]
        h = h + self.tied(self.twice(self.twice(h).tanh())) + self.frozen(h)
        h = h + (h @ self.uncalled.weight + self.uncalled.bias) + self.phase(h + 0j).real
        return {"logits": self.head(h) * self.bare, "other": (h, None)}


def test_every_kind_of_parameter_learns_and_resumes_exactly():
    def loss(output, target):
        return cross_entropy(output["logits"], target)

    model, x = Everything(), torch.randint(5, (900, 4))
    optimizer = ll.CostToComeOptimizer(model)
    model(x[:2])
    before = copy.deepcopy(model)
    train(model, optimizer, x[:640], x[:640, 0], loss=loss)
    for (name, new), old in zip(model.named_parameters(), before.parameters(), strict=True):
        assert torch.equal(new, old) == name.startswith("frozen"), name
    resumed, file = copy.deepcopy(model), io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    fresh = ll.CostToComeOptimizer(resumed)
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    rest = x[640:800], x[640:800, 0], 16, loss
    assert torch.equal(train(model, optimizer, *rest), train(resumed, fresh, *rest))
    assert (model.eval()(x[800:])["logits"].argmax(1) == x[800:, 0]).float().mean() > 0.9


def test_hooks_stay_out_of_copies_and_end_with_the_optimizer():
    (x, y), model = regression(64), perceptron()
    size = len(pickle.dumps(model))
    optimizer = ll.CostToComeOptimizer(model)
    train(model, optimizer, x, y)
    pair = pickle.loads(pickle.dumps((model, optimizer)))
    assert len(pickle.dumps(model)) < size + 500
    copy.deepcopy(model)(x).sum().backward()
    assert torch.equal(train(model, optimizer, x, y), train(*pair, x, y))
    del optimizer
    gc.collect()
    assert not any(module._forward_hooks for module in model.modules())


def test_a_gradient_that_is_not_finite_changes_nothing():
    (x, y), (one, other) = regression(64), twins(perceptron())
    with pytest.raises(oc.SolverError, match=r"0\.weight"):
        train(*one, x * math.nan, y)
    assert torch.equal(train(*one, x, y), train(*other, x, y))


def test_a_scaler_and_autocast():
    (x, y), ((model, optimizer), other) = regression(640), twins(perceptron())
    scaler = torch.amp.GradScaler("cpu", 2.0**30, 2, 2.0**-10)
    for inputs, targets in zip(x.split(16), y.split(16), strict=True):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = mse_loss(model(inputs), targets)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        before = scaler.get_scale()
        scaler.update()
        if scaler.get_scale() == before:  # the step was not skipped
            train(*other, inputs, targets)
    assert scaler.get_scale() < 2.0**30
    assert mse_loss(model(x), other[0](x)) < 0.005 * y.var()


def test_groups_decay_and_schedulers():
    (x, y), model = regression(160), perceptron()
    twin, still = copy.deepcopy(model), model[0].bias.clone()

    def run(model, loss, **options):
        groups = [{"params": [model[0].weight, *model[2].parameters()]}]
        optimizer = ll.CostToComeOptimizer(model, groups, **options)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1.0, total_steps=10)
        optimizer.register_step_post_hook(lambda *_: schedule.step())
        return train(model, optimizer, x, y, loss=loss)

    def penalized(z, t):
        return mse_loss(z, t) + sum(p.square().sum() for p in twin.parameters()) / 20

    decayed = run(model, mse_loss, weight_decay=0.1)
    torch.testing.assert_close(decayed, run(twin, penalized), atol=1e-4, rtol=0)
    assert torch.equal(model[0].bias, still)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_compiled_model_is_one_graph_and_learns_alike():
    (x, y), (one, (model, optimizer)) = regression(480), twins(perceptron())
    optimizer.step = torch.compile(optimizer.step, backend="aot_eager")
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(train(compiled, optimizer, x * 50, y), train(*one, x * 50, y))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_model_that_was_compiled_earlier_is_seen():
    (x, y), model = regression(64), nn.Sequential(nn.Linear(6, 1))
    compiled = torch.compile(model, backend="aot_eager")
    compiled(x[:16])
    optimizer = ll.CostToComeOptimizer(compiled)
    train(compiled, optimizer, x, y)
    assert optimizer.state[model[0].weight]["sketch"].any()


def test_distributed_checkpoints():
    (x, y), (model, optimizer) = regression(400), twins(perceptron())[0]
    train(model, optimizer, x, y)
    resumed = copy.deepcopy(model)
    fresh = ll.CostToComeOptimizer(resumed)
    state = checkpoints.get_optimizer_state_dict(model, optimizer)
    checkpoints.set_optimizer_state_dict(resumed, fresh, state)
    assert torch.equal(train(model, optimizer, x, y), train(resumed, fresh, x, y))


def test_replicas_step_as_one_process_would(monkeypatch):
    """A second process is played by a twin of the model, and the collective by a list."""
    x, y = (each.double() for each in regression(480))
    whole, (model, optimizer) = twins(perceptron().double(), rank=32)
    expected, twin = train(*whole, x, y), copy.deepcopy(model)
    watcher = ll.CostToComeOptimizer(twin, rank=32)

    def all_gather(received, sent, group):
        layers = [twin[0].weight, twin[2].weight]
        parts = watcher._recorder.take()
        received[:] = [sent, {k: parts[w][0] for k, w in enumerate(layers) if w in parts}]

    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    monkeypatch.setattr(dist, "get_world_size", lambda group=None: 2)
    monkeypatch.setattr(dist, "all_gather_object", all_gather)
    with pytest.raises(ValueError, match="DistributedDataParallel"):
        ll.CostToComeOptimizer(model)
    assert ll.CostToComeOptimizer(perceptron(), local=True).local
    monkeypatch.setattr(optimizer, "_processes", object)
    for inputs, targets in zip(x.split(16), y.split(16), strict=True):
        twin.load_state_dict(model.state_dict())
        watcher.load_state_dict(optimizer.state_dict())
        optimizer.zero_grad(), watcher.zero_grad()
        (
            mse_loss(model(inputs[:8]), targets[:8]) + mse_loss(twin(inputs[8:]), targets[8:])
        ).backward()
        for own, other in zip(model.parameters(), twin.parameters(), strict=True):
            own.grad += other.grad
        optimizer.step()
    torch.testing.assert_close(weights(model), expected)


@pytest.mark.parametrize(("device", "dtype"), [("meta", torch.float32), ("cpu", torch.bfloat16)])
def test_the_state_is_on_the_device_in_single_precision(device, dtype):
    model = perceptron().to(device, dtype)
    optimizer = ll.CostToComeOptimizer(model)
    train(model, optimizer, *(each.to(device, dtype) for each in regression(600)), 300)
    sketch = optimizer.state[model[0].weight]["sketch"]
    assert (sketch.device.type, sketch.dtype) == (device, torch.float32)


def test_bad_arguments():
    with pytest.raises(TypeError, match="the model itself"):
        ll.CostToComeOptimizer(perceptron().parameters())
    for name, value in {"rank": 0, "horizon": math.nan, "lr": -1}.items():
        with pytest.raises(ValueError, match=name):
            ll.CostToComeOptimizer(perceptron(), **{name: value})


@pytest.mark.parametrize("scale", [1, 200])
def test_a_network_of_convolutions_alone_learns(scale):
    torch.manual_seed(3)
    model = nn.Sequential(nn.Conv1d(2, 8, 3, padding=1), nn.ReLU(), nn.Conv1d(8, 1, 1))
    optimizer = ll.CostToComeOptimizer(model)
    for _ in range(80):
        x = torch.randn(8, 2, 20)
        optimizer.zero_grad()
        loss = (model(scale * x) - (x[:, :1] - x[:, 1:]).abs()).square().mean()
        loss.backward()
        optimizer.step()
    assert loss < 0.1  # of a batch that it had not seen; the targets' variance is 0.73
