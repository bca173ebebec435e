"""What holds with every policy: resuming, discarding a step, freezing and constant memory."""

import math
import pickle
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import learning_laws as ll

INNER = ll.InnerMinimization(min_steps=2, max_steps=2)
SETTINGS = {
    "default": {},
    "waiting horizon": {"costate": ll.RecedingHorizon(4, every=3)},
    "horizon, inner loop, modified": {"weights": INNER, "modified": True},
    "forward, inner loop, modified": {
        "costate": ll.Forward(1e4),
        "weights": INNER,
        "modified": True,
    },
    "flipped": {"costate": ll.Flipped()},
    "quasi-steady": {"costate": ll.QuasiSteady(linear_only=True)},
    "riccati": {"costate": ll.Riccati()},
}
every_policy = pytest.mark.parametrize("name", SETTINGS)


class Stiff(nn.Module):
    linear = -50.0

    def __init__(self):
        super().__init__()
        self.u = nn.Parameter(torch.randn(2))

    def forward(self, y, z):
        return 50 * (self.u + z - y)


def build(name, seed=0, device="cpu"):
    torch.manual_seed(seed)
    model, settings = Stiff().to(device), dict(SETTINGS[name])
    if settings.pop("modified", False):
        settings["modification"] = ll.InputModification(nn.Linear(2, 2, device=device))

    def loss(y, target):
        return (y - target).square().sum() + model.u.square().sum()

    return ll.HamiltonianLearner(model, loss, torch.zeros(2, device=device), **settings)


def feed(learner, steps, **options):
    for k in steps:
        z, target = torch.tensor([math.sin(k), 1.0]), None if k % 5 == 3 else math.cos(k)
        learner.step(z, target, dt=0.5 + k % 3, learn=k % 7 != 5, **options)


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "cut"),
    [*((name, 11) for name in SETTINGS), *product(["waiting horizon", "riccati"], [0, 2])],
)
def test_a_saved_learner_resumes_exactly(name, cut):
    learner, resumed = build(name), build(name, seed=1)
    feed(learner, range(cut))
    feed(resumed, range(3))
    saved = safetensors.torch.save(learner.state_dict())
    resumed.load_state_dict(safetensors.torch.load(saved))
    feed(learner, range(cut, 16))
    feed(resumed, range(cut, 16), check=False)
    assert_same(learner.state_dict(), resumed.state_dict())


@every_policy
@pytest.mark.parametrize(
    ("check", "z", "target", "cause"), [(False, math.nan, 0, "state"), (True, 0, math.inf, "loss")]
)
def test_a_discarded_step_leaves_no_trace(name, check, z, target, cause):
    def stumble():
        learner.step(torch.full((2,), float(z)), target, check=check)
        learner.check()

    learner, unharmed = build(name), build(name)
    feed(learner, range(4))
    with pytest.raises(ll.DivergenceError) as failure:
        stumble()
    error = pickle.loads(pickle.dumps(failure.value))
    assert (error.step, error.cause) == (4, cause)
    feed(learner, range(4, 9))
    feed(unharmed, range(9))
    assert_same(
        learner.state_dict() | {"totals.steps": 9}, unharmed.state_dict() | {"totals.steps": 9}
    )


@every_policy
def test_frozen_steps_move_the_state_and_no_weights(name):
    learner = build(name)
    feed(learner, range(5))
    before = learner.state_dict()
    learner.step(torch.ones(2), 3.0, learn=False)
    changed = [k for k, x in before.items() if not x.equal(learner.state_dict().get(k, x))]
    assert {key.split(".")[0] for key in changed} - {"costate", "varying"} == {"state", "totals"}


@every_policy
def test_memory_is_constant_and_holds_no_graph(name):
    learner, sizes = build(name), []
    for _ in range(2):
        feed(learner, range(24))
        sizes.append(sum(x.numel() for x in learner.state_dict().values()))
    assert sizes[0] == sizes[1]
    assert not any(x.requires_grad for x in learner._costate_memory.values())
    assert math.isfinite(learner.risk)


@pytest.mark.parametrize("name", ["forward, inner loop, modified", "flipped", "quasi-steady"])
def test_a_policy_with_fixed_memory_never_reads_the_device(name):
    z = torch.zeros(2, device="meta")
    assert build(name, device="meta").step(z, z, check=False).costate.is_meta


def test_a_checkpoint_of_another_policy_is_refused():
    learner = build("default")
    feed(learner, range(2))
    for other in ("quasi-steady", "waiting horizon"):
        with pytest.raises(ValueError, match=r"costate\.window"):
            build(other).load_state_dict(learner.state_dict())


@dataclass(frozen=True)
class Reading:
    value: torch.Tensor
    unit: str


class Extras(NamedTuple):
    gain: float
    offsets: list


def test_the_horizon_keeps_its_own_copy_of_any_sample():
    class Nested(Stiff):
        def forward(self, y, z):
            reading, (gain, offsets) = z["reading"], z[0]
            value = reading.value * {"m": 1, "km": 1000}[reading.unit]
            return super().forward(y, gain * value + sum(int(x or 0) for x in offsets))

    learners, reused = [], torch.zeros(2)
    for model in (Nested, Stiff):
        torch.manual_seed(0)
        learners.append(ll.HamiltonianLearner(model(), lambda y: y.pow(4).sum(), torch.zeros(2)))
    for k in range(5):
        reading = Reading(reused.fill_(k), "m")
        learners[0].step({"reading": reading, 0: Extras(0.5, [None, np.int64(1)] * k)}, dt=0.01)
        learners[1].step(torch.full((2,), 1.5 * k), dt=0.01)
    assert_same(learners[0].model.u, learners[1].model.u)


def test_a_sample_that_cannot_be_kept_is_refused():
    learner = ll.HamiltonianLearner(Stiff(), nn.MSELoss(), torch.zeros(2))
    learner.model.forward = lambda y, z: -y
    with pytest.raises(TypeError, match="cannot keep a set"):
        learner.step({1})


def test_replays_do_not_count_toward_the_model_s_buffers():
    class Normalised(nn.BatchNorm1d):
        def forward(self, y, z):
            return super().forward(z) - y

    learner = ll.HamiltonianLearner(Normalised(1), nn.MSELoss(), torch.zeros(2, 1))
    for _ in range(3):
        learner.step(torch.tensor([[0.0], [1.0]]), torch.zeros(2, 1))
    assert learner.model.num_batches_tracked == 3


@pytest.mark.parametrize("kind", [nn.RNNCell, nn.GRUCell, nn.LSTMCell])
def test_an_euler_step_of_a_cell_is_its_own_update(kind):
    torch.manual_seed(0)
    cell, head, zero = kind(2, 3), nn.Linear(3, 1), torch.zeros(4, 3)
    state = (zero, zero) if kind is nn.LSTMCell else zero
    model = ll.from_cell(cell, head, time_constant=2.0)
    learner = ll.HamiltonianLearner(model, nn.MSELoss(), state, "euler")
    for z in torch.randn(3, 4, 2):
        state = cell(z, state)
        expected = head(state[0] if kind is nn.LSTMCell else state)
        output = learner.step(z, torch.ones(4, 1), dt=2.0)
        torch.testing.assert_close((learner.state, output.prediction), (state, expected))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ll.from_cell(nn.GRU(1, 1)), TypeError, "GRUCell"),
        (lambda: ll.from_cell(nn.GRUCell(1, 1), time_constant=0), ValueError, "time_constant"),
        (lambda: ll.RecedingHorizon(2.5), ValueError, "whole number"),
        (lambda: ll.RecedingHorizon(2, every=3), ValueError, "every"),
        (lambda: ll.Forward(average=0), ValueError, "average"),
        (lambda: ll.Flipped(damping=-1), ValueError, "damping"),
        (lambda: ll.InnerMinimization(method="adan"), ValueError, "adam"),
    ],
)
def test_bad_settings_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
