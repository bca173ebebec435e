"""`odeint` and its relatives against torchdiffeq, in values and gradients, and closed forms."""

import inspect
import math

import pytest
import torch
import torchdiffeq
from torch import nn
from torch.testing import assert_close

import optcontrol as oc

BOTH = pytest.mark.parametrize("name", ["odeint", "odeint_adjoint"])
SQUARES = torch.linspace(0, 1, 5, dtype=torch.float64) ** 2


def double(value, grad=False):
    return torch.tensor(value, dtype=torch.float64, requires_grad=grad)


class Net(nn.Module):
    def __init__(self, size=2):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(size, 8), nn.Tanh(), nn.Linear(8, size)).double()

    def forward(self, t, y):
        return self.layers(y) * torch.cos(t)


class Flow(Net):
    """A continuous normalising flow: the log density changes by minus the trace."""

    def forward(self, t, state):
        z = state[0]
        with torch.enable_grad():
            z.requires_grad_(True)
            rate = super().forward(t, z)
            trace = sum(
                torch.autograd.grad(rate[:, i].sum(), z, create_graph=True)[0][:, i]
                for i in range(2)
            )
        return rate, -trace


class Latent(Net):
    def forward(self, t, state):
        z, context, _ = state
        rate = super().forward(t, z) + context
        return rate, -context, rate.square().sum()


def outcome(odeint, func, y0, t, inputs, **options):
    """The solution's parts, then the gradients of a loss on them."""
    y = odeint(func, y0, t, **options)
    parts = y if isinstance(y, tuple) else (y,)
    loss = sum(part.sin().sum() for part in parts)
    return *parts, *torch.autograd.grad(loss, inputs, retain_graph=True)


@pytest.mark.parametrize("name", ["odeint", "odeint_adjoint", "odeint_event"])
def test_the_signatures_are_torchdiffeqs(name):
    ours, theirs = (inspect.signature(getattr(x, name)).parameters for x in (oc, torchdiffeq))
    assert list(ours) == list(theirs)
    assert all(p.default == theirs[k].default for k, p in ours.items() if k != "odeint_interface")


@BOTH
@pytest.mark.parametrize("times", [[0, 0.3, 0.35, 1], [1, 0.8, 0.25, 0]])
@pytest.mark.parametrize(
    ("method", "options"),
    [
        *((method, None) for method in ("euler", "midpoint", "heun2", "heun3", "rk4")),
        ("rk4", {"step_size": 0.12}),
        ("rk4", {"step_size": 0.12, "interp": "cubic", "perturb": True}),
        ("midpoint", {"grid_constructor": lambda f, y, t: t[0] + (t[-1] - t[0]) * SQUARES}),
        ("explicit_adams", {"step_size": 0.125, "max_order": 5}),
    ],
)
def test_fixed_steps_give_torchdiffeqs_numbers(name, times, method, options):
    net, y0 = Net(), double([[1.0, -0.5]], True)
    arguments = net, y0, double(times), [y0, *net.parameters()]
    assert_close(
        outcome(getattr(oc, name), *arguments, method=method, options=options),
        outcome(torchdiffeq.odeint, *arguments, method=method, options=options),
        rtol=1e-10,
        atol=1e-12,
    )


def test_adams_steps_on_even_times():
    arguments = Net(), double([1.0, -0.5]), torch.linspace(0, 1, 21, dtype=torch.float64)
    ours, theirs = (x.odeint(*arguments, method="implicit_adams") for x in (oc, torchdiffeq))
    assert_close(ours, theirs, rtol=1e-7, atol=0)


@pytest.mark.parametrize(
    ("method", "options", "rtol"),
    [
        (None, None, 1e-7),
        ("dopri8", {"first_step": 0.1, "dtype": torch.float64, "max_step": 0.5}, 1e-7),
        ("bosh3", {"step_t": double([0.5]), "max_num_steps": 1000}, 1e-6),
        ("fehlberg2", None, 1e-5),
        ("adaptive_heun", None, 1e-4),
        ("tsit5", {"norm": lambda y: y.norm()}, 1e-7),
        ("gauss4", {"step_size": 0.1}, 1e-7),
    ],
)
def test_methods_and_gradients_by_the_times(method, options, rtol):
    net, y0, t = Net(), double([[1.0, -0.5], [0.2, 2.0]], True), double([1, 0.4, -0.5], True)
    arguments = net, y0, t, [y0, t, *net.parameters()]
    bound = 1e-2 if method == "fehlberg2" else 100 * rtol
    assert_close(
        outcome(oc.odeint, *arguments, method=method, options=options, rtol=rtol),
        outcome(torchdiffeq.odeint, *arguments, rtol=1e-10, atol=1e-11),
        rtol=bound,
        atol=bound,
    )


def test_scipy_solver():
    options = {"method": "scipy_solver", "options": {"solver": "BDF"}}
    t = double([0, 0.5, 1])
    assert_close(
        oc.odeint(lambda t, y: -y, double(1.0), t, **options), (-t).exp(), rtol=1e-5, atol=0
    )


@BOTH
@pytest.mark.parametrize("needs_gradient", [True, False])
def test_a_normalising_flow(name, needs_gradient):
    flow, z = Flow(), double([[1.0, -0.5], [0.2, 2.0], [0.0, 0.3]], needs_gradient)
    inputs = [*flow.parameters(), *[z] * needs_gradient]
    arguments = flow, (z, z.new_zeros(3, 1)), double([1, 0]), inputs
    ours = outcome(getattr(oc, name), *arguments, atol=[1e-9, 1e-8], rtol=[1e-7, 1e-7])
    assert z.requires_grad == needs_gradient
    assert_close(ours, outcome(getattr(torchdiffeq, name), *arguments), rtol=1e-5, atol=1e-5)


@BOTH
def test_a_latent_ode_with_a_tuple_state(name):
    latent, encoder = Latent(), nn.Linear(3, 2).double()
    z, t = encoder(torch.randn(4, 3, dtype=torch.float64)), double([0, 0.2, 0.9, 1.5], True)
    y0 = z, z.mean(0), double(0.0)
    arguments = latent, y0, t, [t, *latent.parameters(), *encoder.parameters()]
    ours, theirs = (outcome(getattr(x, name), *arguments) for x in (oc, torchdiffeq))
    assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


def test_a_field_that_counts_on_grad_mode():
    stiffness, y0 = double(4.0, True), double([1.0, 0.0], True)

    def field(t, y):
        energy = (stiffness * y[0] ** 2 + y[1] ** 2) / 2
        return torch.autograd.grad(energy, y, create_graph=True)[0].flip(0) * double([1, -1])

    oc.odeint(field, y0, double([0, 1]))[-1, 0].backward()
    assert stiffness.grad.item() == pytest.approx(-math.sin(2) / 4, rel=1e-5)


def test_the_adjoint_finds_tensors_in_a_closure_and_meets_its_own_tolerance():
    a = double(1.0, True)
    y = oc.odeint_adjoint(
        lambda t, y: a * y,
        double(1.0),
        double([0, 1]),
        rtol=1e-2,
        adjoint_rtol=1e-9,
        adjoint_atol=1e-10,
        adjoint_method="dopri8",
        adjoint_options={"norm": "seminorm"},
        adjoint_params=(),
    )
    y[-1].backward()
    assert a.grad.item() == pytest.approx(math.e, rel=1e-7)


def test_the_field_sees_the_times_that_torchdiffeq_shows_it():
    def times(odeint, dtype):
        seen = []
        t = torch.tensor([1, 0.7, 0.5, 0], dtype=dtype)
        odeint(lambda t, y: seen.append(t) or -y, t[:1], t, method="heun2")
        return torch.stack(seen[-6:])  # after a first call that looks for switches

    for dtype in (torch.float32, torch.float64):
        assert_close(times(oc.odeint, dtype), times(torchdiffeq.odeint, dtype), rtol=0, atol=0)


@pytest.mark.parametrize(
    "options",
    [
        {"options": {"jump_t": double([0.3])}},
        {"method": "rk4", "options": {"perturb": True}},
        {"method": "rk4", "options": {"perturb": True, "step_size": 0.15}},
    ],
)
def test_jumps_are_not_rounded_across_in_float32(options):
    calls = []

    def field(t, y):
        calls.append(t)
        return (t - 0.3).sign()

    y = oc.odeint(field, torch.zeros(()), torch.tensor([0, 0.3, 1]), **options)
    assert_close(y, torch.tensor([0, -0.3, 0.4]))
    assert all(t != 0.3 for t in calls)


def test_a_norm_of_the_users_judges_the_steps():
    def error(options):
        y = oc.odeint(lambda t, y: (-y[0], -9 * y[1]), (one, one), double([0, 1]), options=options)
        return abs(y[1][-1] - math.exp(-9))

    one = double(1.0)
    assert error({"norm": lambda parts: parts[0].abs()}) > 100 * error(None)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("odeint", {}),
        ("odeint_adjoint", {}),
        ("odeint", {"method": "rk4", "options": {"step_size": 0.01}}),
    ],
)
def test_the_bouncing_ball(name, options):
    def second_bounce(library):
        class Ball(nn.Module):
            def forward(self, t, state):
                return state[1], -self.gravity

        ball = Ball()
        ball.gravity = nn.Parameter(double([9.8]))
        t, state = start, (height, double([0.0]))
        for _ in range(2):
            t, (position, velocity) = library.odeint_event(
                ball,
                state,
                t,
                event_fn=lambda t, state: state[0],
                odeint_interface=getattr(library, name),
                **options,
            )
            state = position[-1] + 1e-7, -0.8 * velocity[-1]
        return t, *torch.autograd.grad(t, (start, height, ball.gravity))

    start, height = double(0.5, True), double([1.0], True)
    flight, bound = 2.6 * math.sqrt(2 / 9.8), 1e-3 if options else 1e-6
    ours = second_bounce(oc)
    exact = [0.5 + flight, 1, flight / 2, -flight / 19.6]
    assert [x.item() for x in ours] == pytest.approx(exact, rel=bound)
    if not options:  # with fixed steps, torchdiffeq's gradient by the start is 2.5% off
        assert_close(ours, second_bounce(torchdiffeq), rtol=1e-5, atol=0)


def test_events_backward_of_several_components_at_the_start_and_never():
    def run(event_fn):
        return oc.odeint_event(
            lambda t, y: torch.ones(2),
            torch.zeros(2),
            torch.tensor(1.0),
            event_fn=event_fn,
            reverse_time=True,
        )

    assert_close(
        run(lambda t, y: y + torch.tensor([70.0, 30.0])),
        (torch.tensor(-29.0), torch.tensor([[0.0, 0], [-30, -30]])),
    )
    assert run(lambda t, y: y)[0] == 1
    with pytest.raises(oc.SolverError, match="did not reach zero"):
        run(lambda t, y: y - 1)


@pytest.mark.parametrize("method", ["dopri5", "rk4"])
def test_one_time_gives_the_initial_state(method):
    y = oc.odeint(lambda t, y: -y, torch.ones(2), torch.zeros(1), method=method)
    assert y.tolist() == [[1, 1]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"method": "dopri"}, "Did you mean 'dopri"),
        ({"method": "rk4", "options": {"stepsize": 0.1}}, "Did you mean 'step_size'"),
        ({"method": "rk4", "options": {"interp": "cubical"}}, "Did you mean 'cubic'"),
        ({"options": {"step_size": 0.1}}, "Unknown dopri5 option 'step_size'"),
        ({"method": "rk4", "options": {"step_size": 0}}, "step_size must be positive"),
        ({"method": "auto", "options": {"norm": torch.norm}}, "cannot take the option 'norm'"),
        ({"options": {"min_step": 0.1}}, "min_step"),
        ({"method": "fixed_adams"}, "equal steps"),
        ({"t": double([0, 2, 1])}, "strictly"),
        ({"event_fn": lambda t, y: y}, "not 3 times"),
        ({"t": double([0, 1]), "method": "rk4", "event_fn": lambda t, y: y}, "step_size"),
        ({"options": {"jump_t": double([0.5], True)}}, "no gradient"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        oc.odeint(lambda t, y: -y, double(1.0), **{"t": double([0, 1, 3])} | arguments)


def test_limits_and_callbacks_are_not_ignored():
    net, y0, t = Net(), double([1.0, 0.0]), double([0, 50])
    with pytest.raises(oc.SolverError, match="5 steps"):
        oc.odeint(net, y0, t, options={"max_num_steps": 5})
    net.callback_step = print
    with pytest.raises(ValueError, match="callback_step"):
        oc.odeint(net, y0, t)
