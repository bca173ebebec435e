"""Every optimiser here works with the rest of torch as torch's own do.

To test another, add a function of (model, **options) that builds it to `ONE_GRADIENT`.
"""

import copy
import io
import math

import pytest
import sympy as sp
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.optim import lr_scheduler

import learning_laws as ll
import optcontrol as oc

t = sp.Symbol("t")
q = sp.Function("q")(t)
# It is anchored and varies in time, so that even a step with no gradient would show.
ANCHORED = ll.Action(q.diff(t) ** 2 / 2 - ll.V(t, q) - q**2 / 20, [q], kernel=(1 + t) ** 3).law()
ARC = ll.Action(sp.sqrt(1 + q.diff(t) ** 2) - ll.V(t, q), [q], kernel=sp.exp(2 * t)).law()


def following(law, **fixed):
    return lambda model, **options: ll.LawOptimizer(model.parameters(), law, **fixed, **options)


ONE_GRADIENT = {
    "linear law": following(ANCHORED),
    "nonlinear law": following(ARC, method="euler"),
}
OPTIMIZERS = ONE_GRADIENT | {"law with stages": following(ANCHORED, method="heun")}

every = pytest.mark.parametrize("build", OPTIMIZERS.values(), ids=OPTIMIZERS)
without_closure = pytest.mark.parametrize("build", ONE_GRADIENT.values(), ids=ONE_GRADIENT)

INPUTS = torch.linspace(-2, 2, 24).reshape(12, 2).cos()
TARGETS = INPUTS.prod(1, keepdim=True)


def start(build, seed=0, **options):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(2, 5), nn.Tanh(), nn.Linear(5, 1))
    return model, build(model, **options)


def loss_of(model):
    return (model(INPUTS) - TARGETS).square().mean()


def train(model, optimizer, steps, loss=loss_of, step=None):
    def closure():
        optimizer.zero_grad()
        value = loss(model)
        value.backward()
        return value

    for _ in range(steps):
        (step or optimizer.step)(closure)
    return model


def assert_same(found, expected, tolerance=0):
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=tolerance)


@every
def test_weight_decay_is_a_term_of_the_gradient(build):
    model, optimizer = start(build)
    for weight in model.parameters():
        weight.register_hook(lambda g, weight=weight: g + 0.5 * weight.detach())
    train(model, optimizer, 5)
    assert_same(train(*start(build, weight_decay=0.5), 5), model, 1e-6)
    by_group, optimizer = start(build)
    for group in optimizer.param_groups:
        group["weight_decay"] = 0.5
    assert_same(train(by_group, optimizer, 5), model, 1e-6)


@every
def test_maximize_climbs(build):
    model, optimizer = start(build, weight_decay=0.1)
    for group in optimizer.param_groups:
        group["maximize"] = True
    train(model, optimizer, 3, lambda model: -loss_of(model))
    assert_same(model, train(*start(build, weight_decay=0.1), 3), 1e-6)


def two(optimizer):
    return [lr_scheduler.ConstantLR(optimizer), lr_scheduler.ExponentialLR(optimizer, 0.9)]


SCHEDULERS = {
    "ChainedScheduler": lambda x: lr_scheduler.ChainedScheduler(two(x)),
    "CosineAnnealingLR": lambda x: lr_scheduler.CosineAnnealingLR(x, 3),
    "CosineAnnealingWarmRestarts": lambda x: lr_scheduler.CosineAnnealingWarmRestarts(x, 3),
    "CyclicLR": lambda x: lr_scheduler.CyclicLR(x, 0.1, 1.0),
    "LambdaLR": lambda x: lr_scheduler.LambdaLR(x, lambda k: k / 4),
    "LinearLR": lr_scheduler.LinearLR,
    "MultiStepLR": lambda x: lr_scheduler.MultiStepLR(x, [1]),
    "MultiplicativeLR": lambda x: lr_scheduler.MultiplicativeLR(x, lambda k: 0.9),
    "OneCycleLR": lambda x: lr_scheduler.OneCycleLR(x, 1.0, 10),
    "PolynomialLR": lr_scheduler.PolynomialLR,
    "ReduceLROnPlateau": lambda x: lr_scheduler.ReduceLROnPlateau(x, patience=0),
    "SequentialLR": lambda x: lr_scheduler.SequentialLR(x, two(x), [2]),
    "StepLR": lambda x: lr_scheduler.StepLR(x, 2),
    "SWALR": lambda x: torch.optim.swa_utils.SWALR(x, 0.1),
}


@every
def test_each_scheduler_sets_the_rate_and_nothing_else(build):
    for name, schedule in SCHEDULERS.items():
        (model, optimizer), (twin, by_hand) = start(build), start(build)
        scheduler, rates = schedule(optimizer), set()
        for _ in range(3):
            for own, scheduled in zip(by_hand.param_groups, optimizer.param_groups, strict=True):
                own["lr"] = scheduled["lr"]
                rates.add(own["lr"])
            train(model, optimizer, 1)
            train(twin, by_hand, 1)
            scheduler.step(*[1.0] * (name == "ReduceLROnPlateau"))
        assert len(rates) > 1, name
        assert_same(model, twin)


@every
def test_a_momentum_that_would_be_ignored_is_refused(build):
    _, optimizer = start(build)
    with pytest.raises(ValueError, match="no option momentum"):
        optimizer.add_param_group({"params": [nn.Parameter(torch.ones(2))], "momentum": 0.9})


@every
@pytest.mark.filterwarnings("ignore:The .grad attribute")  # torch's compiler hides it from users
def test_a_compiled_step_is_the_same_step(build):
    model, optimizer = start(build)
    train(model, optimizer, 3, step=torch.compile(optimizer.step, backend="eager"))
    assert_same(model, train(*start(build), 3))


@every
def test_autocast_changes_the_model_and_not_the_step(build):
    def cast(model):
        with torch.autocast("cpu"):
            return loss_of(model)

    def already_cast(model):
        assert torch.is_autocast_enabled("cpu")
        return loss_of(model)

    with torch.autocast("cpu"):
        inside = train(*start(build), 4, already_cast)
    assert_same(inside, train(*start(build), 4, cast))
    assert_same(inside, train(*start(build), 4), 0.05)


@without_closure
def test_a_gradient_scaler_skips_an_overflow_and_changes_nothing_else(build):
    model, optimizer = start(build, weight_decay=0.1)
    scaler = torch.amp.GradScaler("cpu")
    for factor in (1, 1, math.inf, 1):
        optimizer.zero_grad()
        scaler.scale(factor * loss_of(model)).backward()
        scaler.step(optimizer)
        scaler.update()
    assert_same(model, train(*start(build, weight_decay=0.1), 3), 1e-6)


@every
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_gradient_that_is_not_finite_raises_and_changes_nothing(build, bad):
    model, optimizer = start(build)
    train(model, optimizer, 2)
    with pytest.raises(oc.SolverError, match=r"gradient of parameter \S+ of shape \(1,\)"):
        train(model, optimizer, 1, lambda model: loss_of(model) + bad * model[2].bias.sum())
    assert_same(train(model, optimizer, 2), train(*start(build), 4))


@every
def test_a_sparse_parameter_is_refused_by_name(build):
    _, optimizer = start(build)
    groups = len(optimizer.param_groups)
    sparse = nn.Parameter(torch.eye(3).to_sparse())
    named = "param_names" in optimizer.param_groups[0]
    with pytest.raises(ValueError, match=r"parameter \S+ of shape \(3, 3\) must be dense"):
        optimizer.add_param_group({"params": [("table", sparse) if named else sparse]})
    assert len(optimizer.param_groups) == groups


@every
def test_a_sparse_gradient_acts_as_a_dense_one(build):
    def trained(sparse):
        torch.manual_seed(0)
        table = nn.Embedding(4, 2, sparse=sparse)
        rows = torch.tensor([1, 1, 3])
        return train(table, build(table, weight_decay=0.1), 3, lambda x: x(rows).square().mean())

    assert_same(trained(True), trained(False))


@every
def test_resuming_from_a_file_is_exact_with_a_scheduler(build):
    def run(model, optimizer, scheduler, steps):
        for _ in range(steps):
            train(model, optimizer, 1)
            scheduler.step()

    def parts(seed, **options):
        model, optimizer = start(build, seed, **options)
        return model, optimizer, SCHEDULERS["OneCycleLR"](optimizer)

    first, second, file = parts(0, weight_decay=0.1), parts(1), io.BytesIO()
    run(*first, 3)
    torch.save([part.state_dict() for part in first], file)
    file.seek(0)
    for part, state in zip(second, torch.load(file), strict=True):
        part.load_state_dict(state)
    run(*first, 3)
    run(*second, 3)
    assert_same(second[0], first[0])


@every
@pytest.mark.parametrize(
    "options",
    [{}, {"flatten_optimizer_state_dict": True}, {"full_state_dict": True}],
    ids=["plain", "flattened", "full"],
)
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_distributed_checkpoint_resumes_exactly(build, options, tmp_path):
    options = StateDictOptions(**options)
    model, optimizer = start(build, weight_decay=0.1)
    train(model, optimizer, 3)
    saved = get_optimizer_state_dict(model, optimizer, options=options)
    dcp.save({"optimizer": saved}, checkpoint_id=tmp_path)

    resumed, fresh = start(build, seed=1)
    resumed.load_state_dict(model.state_dict())
    loaded = {"optimizer": get_optimizer_state_dict(resumed, fresh, options=options)}
    dcp.load(loaded, checkpoint_id=tmp_path)
    set_optimizer_state_dict(resumed, fresh, loaded["optimizer"], options=options)
    assert_same(train(resumed, fresh, 3), train(model, optimizer, 3))


@every
def test_asking_for_a_distributed_state_takes_no_step(build):
    model, optimizer = start(build)
    assert len(get_optimizer_state_dict(model, optimizer)["state"]) == 4
    assert_same(train(model, optimizer, 2), train(*start(build), 2))


@every
def test_a_state_that_does_not_fit_is_refused_whole(build):
    model, optimizer = start(build)
    train(model, optimizer, 2)
    future, reshaped = (copy.deepcopy(optimizer.state_dict()) for _ in range(2))
    for group in future["param_groups"]:
        group["record"] = group["record"].replace('"version": ', '"version": 9')
    reshaped["state"] = {
        key: {name: x.new_ones(7, 7) for name, x in state.items()}
        for key, state in reshaped["state"].items()
    }
    foreign = torch.optim.SGD(model.parameters()).state_dict()
    for message, state in {
        "version 9": future,
        "saved with": reshaped,
        "not saved": foreign,
    }.items():
        with pytest.raises(ValueError, match=message):
            optimizer.load_state_dict(state)
    assert_same(train(model, optimizer, 2), train(*start(build), 4))
