"""LawOptimizer follows its law: against momentum SGD, closed forms and scipy."""

import copy
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pytest
import sympy as sp
import torch
from scipy.integrate import solve_ivp
from scipy.linalg import expm
from scipy.special import j1

import learning_laws as ll
import optcontrol as oc
from learning_laws.optim import nonlinear

t = sp.Symbol("t")
q, w = sp.Function("q")(t), sp.Function("w")(t)
DAMPED = ll.damped_action(mass=2, friction=3).law()
GROWING = ll.growing_action(theta=4).law()
CUBIC = ll.Action(q.diff(t) ** 2 / 2 - ll.V(t, q), [q], kernel=t**3).law()
ONE_GRADIENT = ["imex_euler", "exponential_euler"]


def descend(law, loss, start, steps, **options):
    weight = torch.tensor(start, dtype=torch.float64, requires_grad=True)
    optimizer = ll.LawOptimizer([weight], law, **options)

    def closure():
        value = loss(weight).sum()
        optimizer.zero_grad()
        value.backward()
        return value

    for _ in range(steps):
        optimizer.step(closure)
    return weight.detach().numpy()


def bowl(weight):
    return weight**2 / 2


def test_the_second_order_law_is_momentum_sgd():
    torch.manual_seed(0)
    ours = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
    theirs = copy.deepcopy(ours.double())
    inputs = torch.randn(64, 3, dtype=torch.float64)
    targets = inputs.sum(1, keepdim=True).sin()
    dt, friction, gain = 0.4, 3 / 2, 0.8 / 2
    momentum = 1 / (1 + friction * dt)
    optimizers = {
        ours: ll.LawOptimizer(ours.parameters(), DAMPED, lr=0.8, dt=dt, weight_decay=0.01),
        theirs: torch.optim.SGD(theirs.parameters(), gain * dt**2 * momentum, momentum, 0, 0.01),
    }
    for model, optimizer in optimizers.items():
        losses = []
        for _ in range(200):
            optimizer.zero_grad()
            loss = (model(inputs) - targets).square().mean()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        assert losses[-1] < losses[0] / 2
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=1e-13)


@pytest.mark.parametrize("method", ONE_GRADIENT)
def test_gradient_flow_is_plain_sgd(method):
    mass = sp.Symbol("m")
    law = ll.damped_action(mass=mass, friction=2).law().limit(mass, 0)
    assert descend(law, bowl, 1.0, 10, dt=0.5, method=method) == pytest.approx(0.75**10)


@pytest.mark.parametrize(
    ("method", "shape", "layout", "threads"),
    [
        *((method, (2, 3, 4, 5), torch.contiguous_format, 1) for method in ONE_GRADIENT),
        # These are cut into blocks.
        ("exponential_euler", (1, 7, 211, 199), torch.contiguous_format, 1),
        ("imex_euler", (1, 7, 211, 199), torch.channels_last, 1),
        # These run in the native loop.
        ("imex_euler", (1, 25, 211, 199), torch.contiguous_format, 1),
        ("exponential_euler", (1, 25, 211, 199), torch.channels_last, 3),
    ],
)
def test_the_in_place_step_is_the_method_applied_to_the_law(
    method, shape, layout, threads, monkeypatch
):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    anchored = ll.growing_action(potential=lambda t, q: ll.V(t, q) + (q - 2) ** 2 / 32).law()
    system = np.zeros((6, 6))
    system[:3, 1:4] = np.eye(3)
    system[3] = [-1, -12, -19, -8, -16 * 0.7, 2]
    implicit = np.linalg.inv(np.eye(6) - 0.3 * system)
    step = implicit if method == "imex_euler" else expm(0.3 * system)

    torch.manual_seed(0)
    weight = torch.randn(shape).double().contiguous(memory_format=layout)
    expected = np.zeros((6, weight.numel()))
    expected[0], expected[5] = weight.flatten().numpy(), 1
    optimizer = ll.LawOptimizer([weight], anchored, lr=0.7, dt=0.3, method=method)
    for _ in range(3):
        weight.grad = torch.randn(shape).double().contiguous(memory_format=layout)
        expected[4] = weight.grad.flatten().numpy()
        optimizer.step()
        np.testing.assert_array_equal(weight.grad.flatten().numpy(), expected[4])
        expected = step @ expected
    np.testing.assert_allclose(weight.flatten().numpy(), expected[0], atol=1e-13, rtol=0)


def test_a_large_model_is_momentum_sgd_whatever_its_tensors():
    torch.manual_seed(0)
    ours = [torch.randn(2**20 + 3), torch.randn(9, 4)[::2], torch.randn(()), torch.randn(0)]
    ours.append(torch.randn(5).half())
    theirs = [weight.clone() for weight in ours]
    for a, b in zip(ours, theirs, strict=True):
        a.grad = b.grad = torch.randn_like(a)
    stale = ours[0].requires_grad_().square().sum()
    options = {"weight_decay": 0.5, "maximize": True}
    optimizers = (
        ll.LawOptimizer(ours, DAMPED, dt=0.4, **options),
        torch.optim.SGD(theirs, 0.05, 1 / 1.6, **options),
    )
    for optimizer in optimizers * 3:
        optimizer.step()
    torch.testing.assert_close(ours[:-1], theirs[:-1])
    torch.testing.assert_close(ours[-1], theirs[-1], atol=5e-3, rtol=0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_the_fourth_order_law_is_sgd_on_three_moving_averages():
    theta, r, dt = 4, 1, 0.3
    position, averages = 1.0, [0.0, 0.0, 0.0]
    for _ in range(30):
        signal = np.sinh(position)
        for i, pole in enumerate((theta, r, theta - r)):
            signal = averages[i] = (averages[i] + dt * pole * signal) / (1 + dt * pole)
        position -= dt * theta / (r * (theta - r)) * signal
    assert descend(GROWING, torch.cosh, 1.0, 30, dt=dt) == pytest.approx(position, abs=1e-13)


@pytest.mark.parametrize(
    ("method", "order"),
    [("imex_euler", 1), ("exponential_euler", 1), ("euler", 1), ("heun", 2), ("rk4", 4)],
)
def test_each_method_shows_its_order_on_a_nonlinear_law(method, order):
    law = ll.Action(sp.sqrt(1 + q.diff(t) ** 2) - ll.V(t, q), [q], kernel=t**3).law()

    def field(t, y):
        stretch = 1 + y[1] ** 2
        return [y[1], -3 / t * y[1] * stretch - 0.8 * np.sinh(y[0]) * stretch**1.5]

    exact = solve_ivp(field, (1, 3), [1, 0], method="DOP853", rtol=1e-13, atol=1e-14).y[0, -1]
    coarse, fine = (
        abs(descend(law, torch.cosh, 1.0, n, lr=0.8, dt=2 / n, t0=1, method=method) - exact)
        for n in (20, 40)
    )
    assert np.log2(coarse / fine) > order - 0.25


@pytest.mark.parametrize("method", ["imex_euler", "euler"])
def test_a_nonlinear_law_trains_with_one_gradient_and_no_closure(method):
    torch.manual_seed(0)
    law = ll.Action(sp.sqrt(1 + q.diff(t) ** 2) - ll.V(t, q), [q], kernel=sp.exp(2 * t)).law()
    model, inputs = torch.nn.Linear(3, 1), torch.randn(64, 3)
    groups = [{"params": [model.weight]}, {"params": [model.bias], "dt": 0.2}]
    optimizer = ll.LawOptimizer(groups, law, lr=0.5, method=method)
    for _ in range(150):
        optimizer.zero_grad()
        (model(inputs) - inputs[:, :1] + 0.5).square().mean().backward()
        optimizer.step()
    torch.testing.assert_close(model.weight, torch.eye(1, 3), atol=1e-3, rtol=0)
    assert model.bias.item() == pytest.approx(-0.5, abs=1e-3)


@pytest.mark.parametrize(
    ("method", "order"),
    [
        ("imex_euler", 1),
        ("exponential_euler", 1),
        ("euler", 1),
        ("backward_euler", 1),
        ("rk4", 4),
        ("dopri5", 5),
    ],
)
def test_each_method_shows_its_order_on_a_time_varying_law(method, order):
    def field(t, y):
        return [y[1], -3 / t * y[1] - np.sinh(y[0])]

    exact = solve_ivp(field, (1, 3), [1, 0], method="DOP853", rtol=1e-13, atol=1e-14).y[0, -1]
    coarse, fine = (
        abs(descend(CUBIC, torch.cosh, 1.0, n, dt=2 / n, t0=1, method=method) - exact)
        for n in (20, 40)
    )
    assert np.log2(coarse / fine) > order - 0.25


@pytest.mark.parametrize("method", ONE_GRADIENT)
def test_the_cubic_kernel_starts_from_its_singular_point(method):
    assert descend(CUBIC, bowl, 1.0, 300, dt=0.01, method=method) == pytest.approx(
        2 * j1(3) / 3, abs=5e-3
    )


def test_an_explicit_method_names_the_singular_point():
    with pytest.raises(ValueError, match=r"t = 0\.0\. Start from a later t0"):
        descend(CUBIC, bowl, 1.0, 1, method="rk4")


@pytest.mark.parametrize("size", [3, 400])
def test_backward_euler_is_implicit_in_the_gradient(size):
    curvature = np.resize([1.0, 1e2, 1e4], size)
    position, velocity = np.ones(size), np.zeros(size)
    for _ in range(3):
        velocity = (2 * velocity - curvature * position) / (2 + 3 + curvature)
        position = position + velocity
    stiffness = torch.from_numpy(curvature)
    end = descend(
        DAMPED, lambda w: stiffness * bowl(w), np.ones(size), 3, dt=1, method="backward_euler"
    )
    np.testing.assert_allclose(end, position, atol=1e-7)


def test_an_implicit_method_trains_a_float32_network_where_one_gradient_diverges():
    inputs = torch.linspace(-2, 2, 32)[:, None]

    def final_loss(method):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(1, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
        optimizer = ll.LawOptimizer(model.parameters(), DAMPED, lr=4, dt=1, method=method)

        def closure():
            optimizer.zero_grad()
            loss = (model(inputs) - inputs.sin()).square().mean()
            loss.backward()
            return loss

        return [optimizer.step(closure) for _ in range(8)][-1].item()

    assert final_loss("backward_euler") < 0.02
    assert final_loss("imex_euler") > 1


def test_a_users_stepper_runs_through_the_closure():
    @dataclass(frozen=True)
    class Midpoint(oc.Stepper):
        traits = oc.Traits(order=2)

        def step(self, f, t, y, dt):
            return y + dt * f(t + dt / 2, y + dt / 2 * f(t, y))

    field = 0.1 * np.array([[0, 1], [-1 / 2, -3 / 2]])
    expected = np.linalg.matrix_power(np.eye(2) + field + field @ field / 2, 10)[0, 0]
    assert descend(DAMPED, bowl, 1.0, 10, method=Midpoint()) == pytest.approx(expected, abs=1e-13)


def test_a_users_semilinear_stepper_is_given_the_laws_linear_part():
    class Own(type(oc.get_stepper("imex_euler"))):
        pass

    own, built_in = (
        descend(GROWING, torch.cosh, [1.0, 2.0], 5, method=x) for x in (Own(), "imex_euler")
    )
    np.testing.assert_allclose(own, built_in, atol=1e-13, rtol=0)


KINETIC = q.diff(t) ** 2 / 2


def action(lagrangian, kernel):
    return ll.Action(lagrangian, [q], kernel=kernel)


@pytest.mark.parametrize(
    ("unstable", "reason"),
    [
        (ll.decaying_action(epsilon=0.1), r"every curvature.*limit\(epsilon, 0\).*minimize"),
        (ll.decaying_action(epsilon=1e-6), "every curvature"),
        (ll.growing_action(theta=1, alpha1=2), "every curvature"),
        (ll.growing_action(theta=1, alpha1=1), "every curvature"),
        (ll.damped_action(friction=-0.01), "every curvature"),
        (action(q.diff(t) ** 2 / 2 - ll.V(t, q), t * sp.exp(-t)), "every curvature"),
        (action(sp.sqrt(1 + q.diff(t) ** 2) - ll.V(t, q), sp.exp(-t)), "every curvature"),
        (action(sp.sqrt(1 + q.diff(t) ** 2) + ll.V(t, q), sp.exp(t)), "wrong sign"),
        (action(KINETIC - ll.V(t, q), sp.exp(3 * sp.sin(t) - t / 2)), "negative on average"),
        (action(KINETIC - ll.V(t, q), (2 + sp.sin(7 * t)) * sp.exp(-t / 100)), "on average"),
        (action(KINETIC - ll.V(t, q), sp.exp(sp.sin(2 * sp.pi * t)) / (1 + t)), "on average"),
        (ll.growing_action(gamma=-1), "wrong sign"),
        (action(q.diff(t) ** 2 / 2 + ll.V(t, q), sp.exp(t)), "wrong sign"),
        (action(q.diff(t) ** 2 / 2 + ll.V(t, q), t**3), "wrong sign"),
    ],
)
def test_a_law_that_diverges_on_every_loss_is_refused(unstable, reason):
    with pytest.raises(ValueError, match=f"unstable forward.*{reason}.*allow_unstable=True"):
        descend(unstable.law(), bowl, 1.0, 0)


def test_steps_that_turn_a_swinging_friction_into_growth_are_refused():
    law = action(KINETIC - ll.V(t, q), sp.exp(t / 10) * (2 + sp.sin(5 * t))).law()
    with pytest.raises(ValueError, match=r"imex_euler with dt = 0.1 amplify"):
        descend(law, bowl, 1.0, 0, dt=0.1)
    assert abs(descend(law, bowl, 1.0, 600, dt=0.1, allow_unstable=True)) > 2
    assert abs(descend(law, bowl, 1.0, 600, dt=0.1, method="exponential_euler")) < 1
    assert abs(descend(law, bowl, 1.0, 100, dt=0.02)) < 1


@pytest.mark.parametrize(
    ("law", "method", "longest"),
    [
        (ll.growing_action(theta=30).law(), "euler", 2 / 30),
        (ll.growing_action(theta=30).law(), "rk4", 2.7853 / 30),
        (ll.damped_action(friction=50).law(), "heun", 2 / 50),
        (action(sp.sqrt(1 + q.diff(t) ** 2) - ll.V(t, q), sp.exp(25 * t)).law(), "euler", 2 / 25),
        # The roots −1 ± 3i leave the disc of Euler's method at dt = 2/10.
        (ll.damped_action(potential=lambda t, q: ll.V(t, q) + 5 * q**2).law(), "euler", 0.2),
    ],
)
def test_a_step_too_long_for_the_law_is_refused(law, method, longest):
    def end(dt, **options):
        return abs(descend(law, lambda w: bowl(w) / 100, 1.0, 30, dt=dt, method=method, **options))

    with pytest.raises(ValueError, match=rf"too long.*dt below {longest:.3g},"):
        end(1.01 * longest)
    assert end(0.99 * longest) < 1
    with suppress(oc.SolverError):  # a nonlinear law overflows first
        assert end(1.3 * longest, allow_unstable=True) > 2


def test_a_friction_that_outgrows_the_step_stops_training_there():
    law = action(KINETIC - ll.V(t, q), sp.exp(t**2)).law()
    assert 0 < descend(law, bowl, 1.0, 100, method="euler") < 1
    with pytest.raises(ValueError, match=r"from t = 10\.1, steps of dt = 0\.1 are too long"):
        descend(law, bowl, 1.0, 102, method="euler")
    # The friction 3/t is too much for the first step alone.
    assert abs(descend(CUBIC, bowl, 1.0, 100, t0=0.1, method="euler")) < 0.2


RELATIVISTIC = action(-sp.sqrt(1 - q.diff(t) ** 2) - ll.V(t, q), sp.exp(t)).law()


@pytest.mark.parametrize("method", ["imex_euler", "exponential_euler", "euler", "rk4"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_step_past_the_speed_limit_raises_and_moves_no_group(method, dtype):
    slow, fast = (torch.ones(3, dtype=dtype, requires_grad=True) for _ in range(2))
    optimizer = ll.LawOptimizer(
        [{"params": [slow]}, {"params": [fast]}], RELATIVISTIC, method=method
    )

    def pulled_by(force):
        optimizer.zero_grad()
        optimizer.step(lambda: (slow.sum() + force * fast[-1]).backward())

    pulled_by(1)
    before = copy.deepcopy([slow, fast, optimizer.state_dict()["state"]])
    with pytest.raises(oc.SolverError, match="speed limit"):
        pulled_by(50)
    torch.testing.assert_close(
        [slow, fast, optimizer.state_dict()["state"]], before, rtol=0, atol=0
    )
    assert [group["time"] for group in optimizer.param_groups] == [0.1, 0.1]
    pulled_by(1)
    assert fast[-1] < 1


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16])
def test_a_speed_that_grows_without_bound_raises_while_the_weights_are_finite(dtype):
    law = action(sp.sqrt(1 + q.diff(t) ** 2) - ll.V(t, q), sp.exp(2 * t)).law()
    weight = torch.zeros(2, dtype=dtype)
    weight.grad = torch.full_like(weight, 5)
    optimizer = ll.LawOptimizer([weight], law)
    with pytest.raises(oc.SolverError, match="leave the states"):  # noqa: PT012
        for _ in range(50):
            optimizer.step()
    assert weight.isfinite().all()


@pytest.mark.parametrize("native", [True, False])
def test_a_nonlinear_step_is_its_formula_whatever_the_tensors(native, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    if not native:  # as on an accelerator
        monkeypatch.setattr(nonlinear, "are_plain", lambda registers: False)
    torch.manual_seed(0)
    weights = [torch.randn(2**18 + 3), torch.randn(9, 4)[::2], torch.randn(()), torch.randn(0)]
    weights += [torch.randn(2, 3, 4, 5).double().to(memory_format=torch.channels_last)]
    law = action(-sp.sqrt(1 - q.diff(t) ** 2) - ll.V(t, q), sp.exp(t) + sp.exp(2 * t)).law()
    optimizer = ll.LawOptimizer(weights, law, lr=0.5, t0=200, weight_decay=0.2)
    positions, speeds = [x.clone() for x in weights], [torch.zeros_like(x) for x in weights]
    for _ in range(3):
        for weight, x, v in zip(weights, positions, speeds, strict=True):
            weight.grad = torch.rand_like(weight)
            remainder = 0.5 * (weight.grad + 0.2 * x) * (1 - v**2) ** 1.5 - 2 * v**3
            x += 0.1 * v.sub_(0.1 * remainder).div_(1.2)
        optimizer.step()
    torch.testing.assert_close(weights, positions)


@pytest.mark.parametrize("method", ["euler", "exponential_euler", "heun"])
def test_steps_that_amplify_at_every_curvature_are_refused(method):
    weights, frictionless = [torch.ones(1, requires_grad=True)], ll.damped_action(friction=0).law()
    with pytest.raises(ValueError, match="amplify motions on every loss"):
        ll.LawOptimizer(weights, frictionless, method=method)
    ll.LawOptimizer(weights, frictionless, method=method, allow_unstable=True)
    ll.LawOptimizer(weights, ll.damped_action(friction=1e-6).law(), method=method)


def test_an_undamped_law_of_fourth_order_needs_a_method_that_suits_it():
    """It is bounded for curvatures below 1/4. Steps of imex_euler amplify its slow mode."""
    law = action(q.diff(t, 2) ** 2 / 2 - q.diff(t) ** 2 / 2 + ll.V(t, q), 1).law()
    assert abs(descend(law, lambda w: bowl(w) / 5, 1.0, 100, method="rk4")) < 3
    with pytest.raises(ValueError, match="on every loss"):
        descend(law, bowl, 1.0, 0)


def test_an_unstable_law_runs_when_asked_to():
    law = ll.decaying_action(epsilon=0.1).law()
    assert abs(descend(law, bowl, 1.0, 300, dt=0.01, allow_unstable=True)) > 1e6


@pytest.mark.parametrize(
    "bounded",
    [
        ll.damped_action(friction=0),
        ll.growing_action(theta=1e5),
        # The pull of the loss fades away.
        action(q.diff(t) ** 2 / 2 - ll.V(t, q) / (1 + t), (1 + t) ** 3),
        ll.decaying_action(epsilon=0),
        # The friction is negative at times, but not on average.
        action(KINETIC - ll.V(t, q), sp.exp(t / 2 + sp.sin(3 * t) / 2)),
        action(KINETIC - ll.V(t, q), sp.exp(t / 5 + abs(sp.sin(3 * t)) / 4)),
        action(KINETIC - ll.V(t, q), sp.exp(sp.besselj(0, 5 * t))),
        # Stable for curvatures above 1/10 only.
        ll.damped_action(potential=lambda t, q: ll.V(t, q) - q**2 / 20),
    ],
)
def test_a_law_that_suits_some_loss_is_accepted(bounded):
    assert abs(descend(bounded.law(), lambda w: bowl(w) / 5, 1.0, 150)) < 3


@pytest.mark.parametrize(
    ("law", "error", "message"),
    [
        (ll.damped_action(), TypeError, r"action\.law\(\)"),
        (ll.damped_action(friction=sp.Symbol("c")).law(), ValueError, r"no value for \[c\]"),
        (ll.damped_action(potential=lambda t, q: q**2).law(), ValueError, "abstract loss"),
        (action(q.diff(t) ** 4 - ll.V(t, q), 1).law(), ValueError, "singular at rest"),
        (action(q.diff(t) ** 2 * ll.V(t, q), 1).law(), ValueError, "nothing else of V"),
        (action(ll.V(t, q), 1).law(), ValueError, "moves nothing"),
        (ll.Action(q.diff(t) * w.diff(t) - ll.V(t, q), [q, w]).law(), ValueError, "one coordinate"),
    ],
)
def test_a_law_that_is_no_optimiser_says_why(law, error, message):
    with pytest.raises(error, match=message):
        descend(law, bowl, 1.0, 0)
