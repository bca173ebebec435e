"""What holds with every weight control, laws and torch's optimisers among them."""

import copy
import io
import math
from functools import partial
from itertools import cycle

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.nn.functional import mse_loss
from torch.nn.utils import parameters_to_vector
from torch.optim import lr_scheduler

import learning_laws as ll

from_module = ll.HamiltonianLearner.from_module
LAW = ll.damped_action(mass=1, friction=2).law()
OPTIMIZERS = {
    "adamw": partial(torch.optim.AdamW, lr=0.01),
    "nesterov": lambda weights: torch.optim.SGD(weights, 0.05, 0.9, nesterov=True, foreach=True),
    "lbfgs": partial(torch.optim.LBFGS, lr=0.1, max_iter=2),
    "rk4": partial(ll.LawOptimizer, law=LAW, method="rk4"),
}
CONTROLS = {
    "default": None,
    "inner": ll.InnerMinimization(0.01, min_steps=2, max_steps=2),
    "cost-to-come": ll.CostToCome(),
    "layer filter": ll.CostToComeOptimizer,
    "law": LAW,
    **OPTIMIZERS,
}
every_control = pytest.mark.parametrize("name", CONTROLS)


def network(seed=0, middle=nn.Tanh):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(2, 4), middle(), nn.Linear(4, 1))


def recurrent(seed=0):
    return network(seed, partial(nn.GRUCell, 4, 4))


def samples(count, seed=0):
    inputs = torch.randn(count, 5, 2, generator=torch.Generator().manual_seed(seed))
    return [(x, x.prod(1, keepdim=True)) for x in inputs]


def feed(learner, count, seed=0):
    return [learner.step(*sample).loss for sample in samples(count, seed)]


def vector(module):
    return parameters_to_vector(module.parameters()).detach()


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize("name", [*OPTIMIZERS, "law", "instance"])
def test_an_optimiser_steps_as_in_its_own_loop(name):
    twin, module = network(), network()
    make = OPTIMIZERS.get(name, partial(ll.LawOptimizer, law=LAW))
    optimizer = make(twin.parameters())
    for x, target in samples(4):

        def closure(x=x, target=target):
            optimizer.zero_grad()
            (loss := mse_loss(twin(x), target)).backward()
            return loss

        optimizer.step(closure)
    weights = make(module.parameters()) if name == "instance" else CONTROLS[name]
    feed(from_module(module, mse_loss, weights), 4)
    torch.testing.assert_close(vector(module), vector(twin))
    assert all(p.grad is None for p in module.parameters())


def test_the_layer_filter_is_given_the_module_and_sees_its_inputs():
    twin, module = network(), network()
    optimizer = ll.CostToComeOptimizer(twin)
    for x, target in samples(20):
        optimizer.zero_grad()
        mse_loss(twin(x), target).backward()
        optimizer.step()
    feed(from_module(module, mse_loss, ll.CostToComeOptimizer), 20)
    torch.testing.assert_close(vector(module), vector(twin))


def test_an_optimiser_answers_a_costate():
    def trained(weights):
        torch.manual_seed(0)
        model = ll.from_cell(nn.GRUCell(2, 1))
        state, costate = torch.zeros(5, 1), ll.Forward(average=100)
        feed(ll.HamiltonianLearner(model, mse_loss, state, costate=costate, weights=weights), 5)
        return vector(model)

    momentum = math.exp(-0.1)
    sgd = partial(torch.optim.SGD, lr=100 * (1 - momentum), momentum=momentum)
    torch.testing.assert_close(trained(sgd), trained(ll.WeightVelocity(0.01)))


def test_an_optimiser_keeps_to_the_parameters_that_it_was_given():
    module, offset = network(), nn.Parameter(torch.zeros(()))
    before = vector(module[0])
    optimizer = torch.optim.SGD([*module[2].parameters(), offset], 0.1)
    learner = from_module(module, lambda y, target: mse_loss(y + offset, target), optimizer)
    feed(learner, 2)
    module[2] = nn.Linear(4, 1)
    feed(learner, 2)
    assert vector(module[0]).equal(before)
    assert offset != 0


def through_torch(learner, resumed, folder):
    torch.save(learner.state_dict(), file := io.BytesIO())
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue())))


def through_safetensors(learner, resumed, folder):
    resumed.load_state_dict(safetensors.torch.load(safetensors.torch.save(learner.state_dict())))


def through_distributed(learner, resumed, folder):
    dcp.save({"learner": learner}, checkpoint_id=folder, no_dist=True)
    dcp.load({"learner": resumed}, checkpoint_id=folder, no_dist=True)


@pytest.mark.parametrize(
    ("name", "move"),
    [
        *zip(CONTROLS, cycle([through_distributed, through_safetensors, through_torch])),
        ("default", through_safetensors),
        ("lbfgs", through_distributed),
        ("law", through_torch),
    ],
)
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_new_learner_resumes_exactly(name, move, tmp_path):
    learner, resumed = (from_module(recurrent(k), mse_loss, CONTROLS[name]) for k in (0, 1))
    feed(learner, 3)
    move(learner, resumed, tmp_path)
    assert feed(resumed, 3, seed=1) == feed(learner, 3, seed=1)


@pytest.mark.parametrize(
    "scheduler",
    [
        partial(lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=9),
        partial(lr_scheduler.MultiStepLR, milestones=[2, 5]),
        partial(lr_scheduler.LambdaLR, lr_lambda=lambda k: 1 / (1 + k)),
        partial(lr_scheduler.ReduceLROnPlateau, patience=0),
    ],
)
def test_a_scheduler_steps_with_the_weights_and_is_saved(scheduler):
    twin, rates = torch.optim.Adam(network().parameters()), []
    own = scheduler(twin)
    learner, resumed = (
        from_module(network(k), mse_loss, torch.optim.Adam, scheduler=scheduler) for k in (0, 1)
    )
    for k, (x, target) in enumerate(samples(7)):
        if k == 3:
            through_safetensors(learner, resumed, None)
            learner = resumed
        learner.step(x)
        loss = learner.step(x, target).loss
        twin.step()
        own.step(*[loss] * isinstance(own, lr_scheduler.ReduceLROnPlateau))
        rates.append(learner.weights.param_groups[0]["lr"])
        assert rates[-1] == twin.param_groups[0]["lr"]
    assert len(set(rates)) > 1


@every_control
@pytest.mark.parametrize("make", [network, recurrent])
def test_a_gradient_that_is_not_finite_raises_and_changes_nothing(name, make):
    def loss(y, target):
        return mse_loss(y, target) + (y * target).square().sum().sqrt()

    learner = from_module(make(), loss, CONTROLS[name])
    feed(learner, 2)
    before = learner.state_dict()
    with pytest.raises(ll.DivergenceError, match="its weights"):
        learner.step(torch.ones(5, 2), torch.zeros(5, 1))
    assert_same(learner.state_dict(), before | {"totals.steps": torch.tensor(3)})


def test_an_optimiser_s_own_overflow_is_undone():
    learner = from_module(network(), lambda y, target: (y * target).sum(), torch.optim.Adam)
    feed(learner, 1)
    before = learner.state_dict()
    with pytest.raises(ll.DivergenceError):
        learner.step(torch.ones(2), torch.tensor(1e30))
    assert_same(learner.state_dict(), before | {"totals.steps": torch.tensor(2)})


class Uncertain(nn.Module):
    def forward(self, y, target):
        spread = getattr(self, "log_spread", torch.zeros(()))
        return mse_loss(y, target) / 2 / (2 * spread).exp() + spread


@pytest.mark.parametrize("name", [name for name in CONTROLS if name != "lbfgs"])
def test_the_weights_are_those_that_are_trainable_at_each_step(name):
    def changed(module, loss):
        module[0].requires_grad_(True), module[1].requires_grad_(False)
        module[2], loss.log_spread = nn.Linear(4, 1), nn.Parameter(torch.zeros(()))
        return module, loss

    module, loss = recurrent(), Uncertain()
    module[0].requires_grad_(False)
    learner = from_module(module, loss, CONTROLS[name])
    feed(learner, 2)
    parts = [module[2], *changed(module, loss)[0], loss]
    before = list(map(vector, parts))
    feed(learner, 3)
    moved = [not vector(part).equal(old) for part, old in zip(parts, before, strict=True)]
    assert moved == [False, True, False, True, True]
    resumed = from_module(*changed(recurrent(1), Uncertain()), CONTROLS[name])
    resumed.load_state_dict(learner.state_dict())
    assert feed(resumed, 3, seed=1) == feed(learner, 3, seed=1)


def test_the_plain_learner_takes_up_a_replaced_readout():
    model = ll.from_cell(nn.GRUCell(2, 4), nn.Linear(4, 1))
    learner = ll.HamiltonianLearner(model, mse_loss, torch.zeros(5, 4))
    feed(learner, 2)
    model.head = nn.Linear(4, 1)
    before = vector(model.head)
    feed(learner, 1)
    assert (vector(model.head) != before).all()


@pytest.mark.parametrize("name", [name for name in CONTROLS if name != "lbfgs"])
@pytest.mark.parametrize("make", [network, recurrent])
def test_autocast_changes_only_the_rounding(name, make):
    plain, mixed = (from_module(make(), mse_loss, CONTROLS[name]) for _ in range(2))
    x = samples(1)[0][0]
    with torch.autocast("cpu", torch.bfloat16):
        mixed.model[0](x)
        losses = feed(mixed, 4)
        assert mixed.predict(x).dtype == torch.bfloat16
        assert mixed.model[0](x).equal(copy.deepcopy(mixed.model[0])(x))
    torch.testing.assert_close(losses, feed(plain, 4), rtol=0.1, atol=0.01)
    torch.testing.assert_close(mixed.predict(x), plain.predict(x), rtol=0.1, atol=0.1)


@pytest.mark.parametrize(
    "control",
    [ll.InnerMinimization(0.25, "gradient"), ll.InnerMinimization(method="newton", max_steps=1)],
)
def test_the_inner_loop_finds_its_minimum_under_autocast(control):
    learner, one = from_module(nn.Linear(1, 1, bias=False), mse_loss, control), torch.ones(1, 1)
    with torch.autocast("cpu", torch.bfloat16):
        learner.step(one, one)
    assert learner.model.weight.item() == pytest.approx(1, abs=0.005)


@pytest.mark.parametrize("name", ["default", "inner", "cost-to-come", "adamw"])
def test_a_compiled_module_learns_alike_and_shares_checkpoints(name):
    compiled = from_module(torch.compile(network(), backend="aot_eager"), mse_loss, CONTROLS[name])
    plain = from_module(network(), mse_loss, CONTROLS[name])
    torch.testing.assert_close(feed(compiled, 3), feed(plain, 3))
    plain.load_state_dict(compiled.state_dict())
    torch.testing.assert_close(feed(compiled, 2), feed(plain, 2))


@pytest.mark.parametrize("costate", [ll.RecedingHorizon(2), ll.Forward(), ll.QuasiSteady()])
@pytest.mark.filterwarnings("ignore:The .grad attribute")  # which the compiler hides from users
def test_a_compiled_state_equation_learns_alike(costate):
    def losses(wrap):
        torch.manual_seed(0)
        model = wrap(ll.from_cell(nn.Bilinear(2, 3, 3), nn.Linear(3, 1)))
        return feed(ll.HamiltonianLearner(model, mse_loss, torch.ones(5, 3), costate=costate), 3)

    compiled = losses(partial(torch.compile, backend="aot_eager"))
    torch.testing.assert_close(compiled, losses(lambda model: model))


@pytest.mark.parametrize(
    ("control", "peer"),
    [
        (
            ll.WeightVelocity(adaptive=True, weight_decay=0.5),
            partial(torch.optim.Adam, lr=0.01, betas=(math.exp(-0.1), math.exp(-1e-3))),
        ),
        (
            ll.InnerMinimization(0.1, "gradient", max_steps=1, weight_decay=0.5),
            partial(torch.optim.SGD, lr=0.1),
        ),
    ],
)
def test_weight_decay_is_torch_s(control, peer):
    ours, theirs = network(), network()
    feed(from_module(ours, mse_loss, control), 5)
    feed(from_module(theirs, mse_loss, partial(peer, weight_decay=0.5)), 5)
    torch.testing.assert_close(vector(ours), vector(theirs))


def test_a_checkpoint_of_another_control_is_refused_and_changes_nothing():
    saved = from_module(network(1), mse_loss, torch.optim.Adam).state_dict()
    for weights, message in ((None, "weights.optimizer"), (torch.optim.SGD, "has Adam, not SGD")):
        learner = from_module(network(), mse_loss, weights)
        with pytest.raises(ValueError, match=message):
            learner.load_state_dict(saved)
        assert vector(learner.model).equal(vector(network()))
    with pytest.raises(ValueError, match="damaged"):
        learner.load_state_dict(saved | {"varying": saved["varying"][:-9]})


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"weights": torch.optim.SGD(network().parameters())}, ValueError, "none of the model"),
        ({"weights": list}, TypeError, "not a torch optimiser"),
        ({"weights": ll.CostToCome}, TypeError, "an object with init"),
        ({"weights": ll.damped_action()}, TypeError, "a Law"),
        ({"scheduler": lr_scheduler.ConstantLR}, TypeError, "needs a law or a torch optimiser"),
    ],
)
def test_bad_controls_are_named(options, error, message):
    with pytest.raises(error, match=message):
        from_module(network(), mse_loss, **options)
