"""`from_module` against the training loops that one would write by hand."""

import copy
import math
import pickle
from collections import UserDict
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss

import learning_laws as ll

from_module = ll.HamiltonianLearner.from_module
SGD = partial(torch.optim.SGD, lr=0.1)
WINDOW = 3


class Explicit(nn.Module):
    def __init__(self, encoded=False):
        super().__init__()
        self.head, self.encoder = nn.Linear(4, 2), nn.Linear(3, 3) if encoded else nn.Identity()
        self.lstm = nn.LSTM(3, 4, 2, batch_first=True)

    def forward(self, x, memory=None):
        output, memory = self.lstm(self.encoder(x), memory)
        return self.head(output[:, -1]), memory


class Implicit(Explicit):
    def forward(self, x):
        return super().forward(x)[0]


class Peeking(Explicit):
    """Its output depends on the last state not only through the layer."""

    def forward(self, x, memory=None):
        output, end = super().forward(x, memory)
        return output if memory is None else output + memory[1][0, :, :2], end


class OwnCell(nn.Module):
    """With a state of its own making, which starts from a learned value."""

    def __init__(self):
        super().__init__()
        self.mix, self.first = nn.Linear(5, 2), nn.Parameter(torch.ones(2))

    def forward(self, x, state=None):
        h = self.first.expand(len(x), 2) if state is None else state["h"]
        h = torch.tanh(self.mix(torch.cat([x, h], 1)))
        return 2 * h, {"h": h}


def by_layer(layer, x, state):
    time = int(layer.batch_first)
    output, state = layer(x.unsqueeze(time), state)
    return output.squeeze(time), state


def by_cell(cell, x, state):
    state = cell(x, state)
    return state[0] if isinstance(state, tuple) else state, state


def by_sequence(layers, x, state):
    first, second = state or (None, None)
    x, first = by_layer(layers[1], layers[0](x), first)
    x, second = by_cell(layers[2], x, second)
    return layers[3](x), (first, second)


def stack():
    return nn.Sequential(nn.Linear(3, 3), nn.GRU(3, 4), nn.LSTMCell(4, 3), nn.Linear(3, 2))


# The module, how to step it by hand, and the shape of one row of x.
RECURRENT = {
    "rnn": (partial(nn.RNN, 3, 2, 2), by_layer, (3,)),
    "gru": (partial(nn.GRU, 3, 2, batch_first=True), by_layer, (3,)),
    "projected lstm": (partial(nn.LSTM, 3, 5, 2, proj_size=2), by_layer, (3,)),
    "gru cell": (partial(nn.GRUCell, 3, 2), by_cell, (3,)),
    "lstm cell": (partial(nn.LSTMCell, 3, 2), by_cell, (3,)),
    "sequential": (stack, by_sequence, (3,)),
    "explicit": (Explicit, Explicit.forward, (1, 3)),
    "explicit, in chunks": (Explicit, Explicit.forward, (2, 3)),
    "explicit, encoded": (partial(Explicit, True), Explicit.forward, (1, 3)),
    "explicit, peeking": (Peeking, Peeking.forward, (1, 3)),
    "implicit": (Implicit, Explicit.forward, (1, 3)),
    "own cell": (OwnCell, OwnCell.forward, (3,)),
}
every_recurrent = pytest.mark.parametrize("name", RECURRENT)


def built(make, seed=0):
    torch.manual_seed(seed)
    return make().double()


def stream(shape, sizes):
    generator = torch.Generator().manual_seed(1)
    draw = partial(torch.randn, generator=generator, dtype=torch.float64)
    return [(draw(size, *shape), draw(size, 2)) for size in sizes]


@every_recurrent
def test_a_recurrent_module_learns_by_truncated_backpropagation(name):
    make, call, shape = RECURRENT[name]
    learner = from_module(built(make), mse_loss, SGD, costate=ll.RecedingHorizon(WINDOW))
    twin, samples, states = built(make), stream(shape, [5] * 6), [None]
    optimizer = SGD(twin.parameters())
    for k, (x, target) in enumerate(samples):
        with torch.no_grad():
            prediction, state = call(twin, x, states[k])
        states.append(state)
        first = max(0, k + 1 - WINDOW)
        state = states[first]
        for past, _ in samples[first : k + 1]:
            output, state = call(twin, past, state)
        optimizer.zero_grad()
        mse_loss(output, target).backward()
        optimizer.step()
        torch.testing.assert_close(learner.predict(x), prediction)
        torch.testing.assert_close(learner.step(x, target).prediction, prediction)
    torch.testing.assert_close(learner.model.state_dict(), twin.state_dict())
    torch.testing.assert_close(learner.state, states[-1])


@every_recurrent
@pytest.mark.parametrize("costate", [ll.RecedingHorizon(4, every=2), ll.Flipped()])
def test_batches_change_size_and_a_new_learner_resumes_exactly(name, costate):
    make, _, shape = RECURRENT[name]
    learner, resumed = (from_module(built(make, k), mse_loss, costate=costate) for k in (0, 1))
    samples = stream(shape, [4, 4, 2, 2, 5, 5, 1, 4])
    for sample in samples[:3]:
        learner.step(*sample)
    resumed.load_state_dict(learner.state_dict())
    for sample in samples[3:]:
        assert learner.step(*sample).loss == resumed.step(*sample).loss
    torch.testing.assert_close(learner.state_dict(), resumed.state_dict(), rtol=0, atol=0)


def test_leading_rows_go_on_and_new_ones_start_from_zero():
    layer = built(partial(nn.LSTM, 3, 2, 2))
    learner, samples = from_module(layer, mse_loss), stream((3,), [3, 1, 2])
    *_, last = (learner.step(x, learn=False).prediction for x, _ in samples)
    whole = layer(torch.stack([x[0] for x, _ in samples]))[0][-1]
    torch.testing.assert_close(last, torch.stack([whole, layer(samples[-1][0][1:])[0][0]]))
    learner.reset_state()
    assert learner.state is None


@pytest.mark.parametrize("batch_first", [False, True])
def test_a_layer_takes_single_vectors_and_chunks_of_a_stream(batch_first):
    layer = built(partial(nn.GRU, 3, 2, batch_first=batch_first))
    x, time = torch.randn(6, 6, 3, dtype=torch.float64), int(batch_first)
    expected, learner = layer(x)[0], from_module(layer, mse_loss)
    chunks = [learner.step(part, learn=False).prediction for part in x.split([1, 3, 2], time)]
    torch.testing.assert_close(torch.cat(chunks, time), expected)
    learner.reset_state()
    rows = [learner.step(row, learn=False).prediction for row in x.select(1 - time, 0)]
    torch.testing.assert_close(torch.stack(rows), expected.select(1 - time, 0))


class Attending(nn.Module):
    """Its second argument and its second result are no state."""

    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(3, 2, batch_first=True)

    def forward(self, x, mask=None):
        output, _ = self.gru(x)
        return output[:, -1], output.softmax(1)


def normalised():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 2))


def first(result):
    return result[0] if isinstance(result, tuple) else result


@pytest.mark.parametrize(
    ("make", "shape", "options"),
    [
        (normalised, (3,), {}),
        (normalised, (3,), {"costate": ll.Forward()}),
        (partial(nn.LazyLinear, 2), (3,), {}),
        (Implicit, (4, 3), {}),
        (Implicit, (1, 3), {"stateful": False}),
        (Attending, (4, 3), {}),
        (partial(nn.GRU, 3, 1, bidirectional=True), (3,), {}),
    ],
)
def test_a_module_without_a_state_learns_as_in_a_plain_loop(make, shape, options):
    samples, twin = stream(shape, [5, 5, 3, 7]), built(make)
    optimizer = torch.optim.Adam(twin.parameters(), 0.01, (math.exp(-0.1), math.exp(-1e-3)))
    for x, target in samples:
        optimizer.zero_grad()
        mse_loss(first(twin(x)), target).backward()
        optimizer.step()
    learner = from_module(built(make), lambda y, target: mse_loss(first(y), target), **options)
    for sample in samples:
        learner.step(*sample)
    torch.testing.assert_close(learner.model.state_dict(), twin.state_dict())
    assert learner.state is None


@pytest.mark.parametrize("target", [None, torch.ones(2, 2)])
def test_an_input_that_is_not_finite_leaves_the_buffers_alone(target):
    learner = from_module(normalised(), mse_loss)
    with pytest.raises(ll.DivergenceError, match="Check the input"):
        learner.step(torch.full((2, 3), math.nan), target)
    assert not learner.model[1].running_mean.any()


def test_several_inputs_are_spread_over_the_arguments():
    learner, x = from_module(nn.Bilinear(2, 2, 1), mse_loss), torch.ones(2)
    expected = learner.model(x, -x)
    assert learner.predict({"input2": -x, "input1": x}) == expected
    assert learner.step((x, -x), torch.ones(1)).prediction == expected


def test_a_module_that_needs_a_state_is_given_one():
    class Summing(nn.Linear):
        def forward(self, x, total):
            return super().forward(total + x), total + x

    with pytest.raises(TypeError, match="pass state="):
        from_module(Summing(1, 1), mse_loss).step(torch.ones(1))
    learner = from_module(Summing(1, 1), mse_loss, state=torch.ones(1))
    for _ in range(3):
        learner.step(torch.ones(1), torch.ones(1))
    assert learner.state == 4


def test_predict_changes_nothing():
    module = nn.Sequential(normalised(), nn.Dropout(), nn.GRUCell(2, 2)).double()
    module[0][2].eval()
    learner, ((x, target), (other, _)) = from_module(module, mse_loss), stream((3,), [4, 1])
    learner.step(x, target)
    saved, random = learner.state_dict(), torch.get_rng_state()
    assert learner.predict(other).equal(learner.predict(other))
    assert not learner.predict(x).requires_grad
    torch.testing.assert_close(learner.state_dict(), saved, rtol=0, atol=0)
    assert torch.get_rng_state().equal(random)
    assert [layer.training for layer in module[0]] == [True, True, False, True]


def test_the_plain_learner_predicts_what_its_next_step_does():
    model = ll.from_cell(nn.GRUCell(1, 3), nn.Linear(3, 1))
    learner, z = ll.HamiltonianLearner(model, mse_loss, torch.ones(3), "rk4"), torch.ones(1)
    assert learner.predict(z, dt=0.3) == learner.step(z, z, dt=0.3).prediction


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("weights", [None, SGD, ll.CostToCome()])
def test_a_copy_goes_on_alike(duplicate, weights):
    learner = from_module(built(stack), mse_loss, weights)
    samples = stream((3,), [2] * 4)
    learner.step(*samples[0])
    other = duplicate(learner)
    assert [learner.step(*x).loss for x in samples] == [other.step(*x).loss for x in samples]


def test_a_module_s_extra_state_is_saved():
    class Noting(nn.Linear):
        note = None

        def get_extra_state(self):
            return self.note

        def set_extra_state(self, state):
            self.note = state

    learner, resumed = (from_module(Noting(1, 1), mse_loss) for _ in range(2))
    learner.model.note = {"epoch": 3}
    resumed.load_state_dict(learner.state_dict())
    assert resumed.model.note == {"epoch": 3}


def test_a_new_stream_may_have_a_recurrent_layer_of_another_size():
    module, x = nn.Sequential(nn.GRU(1, 2), nn.Linear(2, 1)), torch.ones(3, 1)
    learner = from_module(module, mse_loss)
    for size in (2, 4):
        module[0], module[1] = nn.GRU(1, size), nn.Linear(size, 1)
        learner.reset_state()
        for _ in range(3):
            learner.step(x, x)
        assert learner.state.shape == (1, 3, size)


def test_regret_takes_a_module():
    learner, samples = from_module(built(stack), mse_loss), stream((3,), [2] * 3)
    result = ll.regret(learner, samples, max_iterations=2)
    assert result.offline < result.online


def test_a_module_learns_to_remember():
    torch.manual_seed(0)
    learner = from_module(nn.Sequential(nn.RNN(1, 8), nn.Linear(8, 1)), mse_loss)
    noise = torch.randn(252, 8, 1)
    losses = [learner.step(noise[k], noise[k - 2], learn=k < 200).loss for k in range(2, 252)]
    assert torch.stack(losses[-40:]).mean() < 0.1


class Growing(nn.Linear):
    def forward(self, x, state=None):
        return super().forward(x), x if state is None else torch.cat([state, x])


@pytest.mark.parametrize(
    ("module", "options", "error", "message"),
    [
        (torch.sin, {}, TypeError, "nn.Module"),
        (nn.Tanh(), {}, ValueError, "no trainable"),
        (nn.Linear(1, 1), {"stateful": True}, ValueError, "No state was found"),
        (nn.GRU(1, 1, bidirectional=True), {"stateful": True}, ValueError, "future"),
        (nn.GRU(1, 1), {"stateful": False, "state": torch.ones(1)}, ValueError, "not stateful"),
        (Growing(1, 1), {}, ValueError, "changed the shape"),
    ],
)
def test_bad_modules_are_named(module, options, error, message):
    def train():
        learner = from_module(module, mse_loss, **options)
        for _ in range(2):
            learner.step(torch.ones(1), torch.ones(1))

    with pytest.raises(error, match=message):
        train()


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def test_a_sequential_that_unpacks_its_lstm_runs_as_written():
    module = nn.Sequential(
        nn.LSTM(3, 4, batch_first=True), Apply(lambda pair: pair[0][:, -1]), nn.Linear(4, 2)
    )
    x, target = torch.randn(4, 4, 3), torch.zeros(4, 2)
    whole, stepwise = from_module(module, mse_loss), from_module(module, mse_loss)
    for k in range(4):
        torch.testing.assert_close(whole.step(x, target, learn=False).prediction, module(x))
        last = stepwise.step(x[:, k : k + 1], target, learn=False).prediction
    torch.testing.assert_close(last, module(x))


def test_sequences_after_a_first_of_one_step_are_not_silently_joined():
    learner = from_module(Implicit(), mse_loss)
    learner.step(torch.randn(2, 1, 3), torch.zeros(2, 2))
    with pytest.raises(ValueError, match="stateful=False"):
        learner.step(torch.randn(2, 5, 3), torch.zeros(2, 2))


def test_packed_sequences_stand_alone():
    layer, x = nn.GRU(2, 3), nn.utils.rnn.pack_sequence([torch.ones(3, 2), torch.ones(1, 2)])
    learner = from_module(layer, lambda packed: packed.data.square().sum(), SGD)
    for _ in range(2):
        expected = layer(x)[0].data
        torch.testing.assert_close(learner.step(x).prediction.data, expected)


class NeedsState(OwnCell):
    def forward(self, x, state):
        output, state = super().forward(x, {"h": state})
        return output, state["h"]


def test_a_first_state_may_follow_the_size_of_the_batch():
    module = NeedsState()
    twin = OwnCell()
    twin.load_state_dict(module.state_dict())
    twin.first.requires_grad_(False)
    given = from_module(module, mse_loss, SGD, state=lambda x: torch.ones(len(x), 2))
    own = from_module(twin, mse_loss, SGD)
    for size in (3, 3, 1, 5):
        sample = torch.randn(size, 3), torch.zeros(size, 2)
        torch.testing.assert_close(given.step(*sample).loss, own.step(*sample).loss)
    fixed = from_module(module, mse_loss, state=torch.ones(5, 2))
    fixed.step(*sample)
    with pytest.raises(RuntimeError, match="function of x"):
        fixed.step(torch.randn(2, 3), torch.zeros(2, 2))


class Fields(UserDict):
    @property
    def logits(self):
        return self["logits"]


class Keywords(nn.Linear):
    def forward(self, inputs, mask=None):
        return Fields(logits=super().forward(inputs))


@pytest.mark.parametrize("weights", [None, ll.CostToCome()])
def test_mappings_keep_their_class(weights):
    module = Keywords(2, 1)
    learner = from_module(module, lambda out, target: mse_loss(out.logits, target), weights)
    x, target = UserDict(inputs=torch.ones(1, 2)), torch.full((1, 1), 3.0)
    before, after = learner.step(x, target).prediction, learner.predict(x)
    assert abs(after.logits - 3) < abs(before.logits - 3)


def test_complex_weights_learn_by_a_torch_optimiser():
    module, x = nn.Linear(1, 1, bias=False, dtype=torch.cfloat), torch.ones(1) + 0j
    with pytest.raises(TypeError, match="real weights only"):
        from_module(module, mse_loss)
    learner = from_module(module, lambda y: (y - 1j).abs().square().sum(), SGD)
    for _ in range(50):
        learner.step(x)
    assert module.weight.item() == pytest.approx(1j, abs=1e-3)


def test_lazy_layers_resume_after_one_prediction():
    first, second = (from_module(nn.LazyLinear(1), mse_loss) for _ in range(2))
    sample = torch.ones(2, 3), torch.ones(2, 1)
    first.step(*sample)
    with pytest.raises(ValueError, match="predict"):
        second.load_state_dict(first.state_dict())
    second.predict(sample[0])
    second.load_state_dict(first.state_dict())
    for _ in range(2):
        assert first.step(*sample).loss == second.step(*sample).loss
