"""The learner's state, loss, risk, checkpoints and failures."""

import math

import pytest
import torch
from torch import nn

import optcontrol as oc
from learning_laws import (
    DivergenceError,
    HamiltonianLearner,
    QuasiSteady,
    WeightVelocity,
)


class Follower(nn.Module):
    """ẏ = c (w z − y)."""

    def __init__(self, c=2.0, w=1.0):
        super().__init__()
        self.linear = -c
        self.w = nn.Parameter(torch.tensor(w, dtype=torch.float64))
        self.calls = 0

    def forward(self, y, z):
        self.calls += 1
        return self.linear * (y - self.w * z)


def scalar(value):
    return torch.tensor([value], dtype=torch.float64)


def follower(loss=None, c=2.0, **options):
    return HamiltonianLearner(Follower(c), loss or nn.MSELoss(), scalar(0.0), **options)


def assert_same(first, second, *, but=()):
    assert first.keys() == second.keys()
    for name in first.keys() - set(but):
        assert torch.equal(first[name], second[name]), name


@pytest.mark.parametrize(
    ("method", "decay"),
    [
        ("euler", 1 - 0.6),
        ("imex_euler", 1 / 1.6),
        ("backward_euler", 1 / 1.6),
        ("exponential_euler", math.exp(-0.6)),
        ("rk4", sum((-0.6) ** k / math.factorial(k) for k in range(5))),
    ],
)
@pytest.mark.parametrize("learn", [False, True])
def test_the_state_follows_the_chosen_method(method, decay, learn):
    learner = follower(method=method)
    for steps in (1, 2, 3):
        output = learner.step(3.0, dt=0.3, learn=learn)
        assert float(output.prediction) == pytest.approx(3 * (1 - decay**steps))


def test_a_one_stage_method_calls_the_model_once_a_step():
    learner = follower(costate=QuasiSteady())
    learner.step(1.0, scalar(2.0))
    assert learner.model.calls == 1


@pytest.mark.parametrize("method", ["euler", "rk4"])
def test_a_method_that_is_unstable_for_the_linear_part_is_refused(method):
    learner = follower(c=50.0, method=method)
    learner.step(1.0, dt=0.01)
    with pytest.raises(ValueError, match=r"unstable.*dt = 1"):
        learner.step(1.0, dt=1.0)


def test_stability_is_judged_by_a_matrix_s_eigenvalues():
    class Spiral(nn.Module):
        linear = torch.tensor([[-0.1, 5.0], [-5.0, -0.1]])

        def __init__(self):
            super().__init__()
            self.push = nn.Parameter(torch.zeros(2))

        def forward(self, y, z):
            return self.linear @ y + self.push

    start = torch.tensor([1.0, 0.0])
    with pytest.raises(ValueError, match="unstable"):
        HamiltonianLearner(Spiral(), nn.MSELoss(), start, "euler").step(None, dt=0.5)
    output = HamiltonianLearner(Spiral(), nn.MSELoss(), start, "exponential_euler").step(None)
    torch.testing.assert_close(output.prediction, torch.matrix_exp(Spiral.linear) @ start)


def test_a_tuple_state_with_transport_and_readout():
    class Pair(nn.Module):
        linear = (-1.0, oc.Diagonal([-1.0, -3.0]))

        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.tensor(2.0))

        def transport(self, y, z):
            return y[0] + z, y[1].flip(0)

        def forward(self, y, z):
            return -y[0], torch.tensor([-1.0, -3.0]) * y[1]

        def readout(self, y):
            return self.gain * (y[0] + y[1].sum())

    state = torch.tensor(1.0), torch.tensor([4.0, 8.0])
    learner = HamiltonianLearner(Pair(), nn.MSELoss(), state, weights=WeightVelocity(mass=1e3))
    output = learner.step(5.0, torch.tensor(0.0))
    torch.testing.assert_close(learner.state, (torch.tensor(3.0), torch.tensor([4.0, 1.0])))
    assert float(output.prediction) == 16
    assert learner.model.gain < 2


def test_prediction_and_loss_precede_learning():
    frozen, learning = follower(), follower()
    expected = frozen.step(1.0, scalar(5.0), learn=False)
    output = learning.step(1.0, scalar(5.0))
    assert (output.prediction, output.loss) == (expected.prediction, expected.loss)
    assert not output.prediction.requires_grad
    assert frozen.model.w == 1
    assert learning.model.w > 1


def test_it_learns_a_gain_even_under_no_grad():
    learner = follower(c=50.0, weights=WeightVelocity(mass=10.0))
    with torch.no_grad():
        for k in range(200):
            z = math.sin(0.05 * k) + 1.5
            learner.step(z, scalar(-0.7 * z))
    assert learner.model.w.item() == pytest.approx(-0.7, abs=0.01)


def test_risk_is_the_time_average_over_labelled_samples():
    learner = follower()
    assert math.isnan(learner.risk)
    first = learner.step(1.0, scalar(2.0), dt=0.5).loss
    weight = learner.model.w.item()
    assert learner.step(1.0, None, dt=7.0).loss is None
    assert learner.model.w == weight
    second = learner.step(1.0, scalar(-1.0), dt=1.5).loss
    assert learner.risk == pytest.approx(float(0.5 * first + 1.5 * second) / 2)


def test_the_loss_gets_the_input_and_the_rate_if_it_names_them():
    output = follower(lambda y, rate, z: rate.sum() + 100 * z).step(3.0)
    assert float(output.loss) == pytest.approx(300 + float(output.prediction))  # ẏ = Δy / dt
    output = follower(lambda y, z, target: (0 * y + z * target).sum()).step(3.0, scalar(5.0))
    assert float(output.loss) == 15


def test_reset_keeps_the_weights():
    learner = follower()
    learner.step(1.0, scalar(2.0))
    weight = learner.model.w.item()
    learner.reset_state()
    assert learner.state == 0
    assert learner.model.w == weight != 1


def test_a_checkpoint_that_does_not_fit_changes_nothing():
    learner = follower()
    before = learner.state_dict()
    wrong = before | {"model.w": torch.tensor(9.0), "state.0": torch.zeros(3)}
    with pytest.raises(ValueError, match=r"state\.0"):
        learner.load_state_dict(wrong)
    assert_same(learner.state_dict(), before)


@pytest.mark.parametrize("linear_only", [False, True])
@pytest.mark.parametrize(
    ("z", "target", "cause"),
    [(math.nan, 1.0, "state"), (1.0, math.inf, "loss"), (1.0, 0.0, "costate")],
)
def test_a_step_that_is_not_finite_raises_and_changes_nothing(z, target, cause, linear_only):
    learner = follower(
        lambda y, target: (y * target).abs().sqrt().sum(),
        costate=QuasiSteady(linear_only=linear_only),
    )
    learner.step(1.0, scalar(1.0))
    before = learner.state_dict()
    with pytest.raises(DivergenceError, match=f"Step 1 .* its {cause} "):
        learner.step(z, scalar(target))
    assert_same(learner.state_dict(), before, but=["totals.steps"])
    assert learner.step(1.0, scalar(1.0)).loss.isfinite()


def test_an_unchecked_failure_waits_for_check():
    learner = follower()
    for z in (1.0, math.nan, math.nan, 1.0):
        learner.step(z, scalar(1.0), check=False)
    with pytest.raises(DivergenceError, match="Step 1 "):
        learner.check()
    learner.check()
    assert learner.state.isfinite().all()


def test_a_discarded_step_leaves_the_model_s_buffers_alone():
    class Normalised(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(1)

        def forward(self, y, z):
            return self.norm(z) - y

    learner = HamiltonianLearner(Normalised(), nn.MSELoss(), torch.zeros(2, 1))
    with pytest.raises(DivergenceError):
        learner.step(torch.full((2, 1), math.nan), torch.zeros(2, 1))
    assert learner.model.norm.running_mean == 0


def test_a_step_on_the_meta_device_reads_nothing_back():
    state = torch.zeros(3, dtype=torch.float64, device="meta")
    learner = HamiltonianLearner(
        Follower().to("meta"), nn.MSELoss(), state, costate=QuasiSteady(linear_only=True)
    )
    assert learner.step(state, state, check=False).prediction.is_meta


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: follower().step(1.0, dt=0), ValueError, "dt must be positive"),
        (lambda: follower().step(torch.ones(4)), ValueError, r"\(4,\).*\(1,\)"),
        (lambda: follower(method="imex_eulr"), ValueError, "imex_euler"),
        (lambda: follower(lambda y: y.repeat(2)).step(1.0), ValueError, "one element"),
        (lambda: follower(lambda y: y.sum()).step(1.0, 2.0), TypeError, "no parameter"),
        (lambda: follower().reset_state(torch.tensor([1])), TypeError, "floating-point"),
        (lambda: HamiltonianLearner(nn.Tanh(), nn.MSELoss(), scalar(0)), ValueError, "trainable"),
        (lambda: WeightVelocity(mass=0), ValueError, "mass"),
        (lambda: QuasiSteady(horizon=math.inf), ValueError, "horizon"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
