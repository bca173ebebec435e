import numpy as np
import pytest
import sympy as sp
import torch
from torch.autograd import forward_ad

import optcontrol as oc

t, x, v, a, u = sp.symbols("t x v a u")
PENDULUM = oc.Hamiltonian(v**2 / 2 - a * sp.cos(x) + x * sp.sin(t), [x], [v], t)
ROUTES = {
    "compiled": {"backend": "llvm"},
    "backpropagation": {"backend": "torch"},
    "checkpoint": {"backend": "torch", "gradient": "checkpoint"},
}
every_route = pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)


def leaf(value):
    return torch.tensor(value, dtype=torch.float64, requires_grad=True)


def assert_gradient_matches_differences(function, *inputs, tolerance=1e-6):
    """Compare along one random direction for each input."""
    gradients = torch.autograd.grad(function(*inputs), inputs)
    generator = torch.Generator().manual_seed(0)
    for k, gradient in enumerate(gradients):
        step = 1e-5 * torch.randn(gradient.shape, dtype=gradient.dtype, generator=generator)
        with torch.no_grad():
            ahead, behind = (
                function(*inputs[:k], inputs[k] + s, *inputs[k + 1 :]) for s in (step, -step)
            )
        expected = float(ahead - behind) / 2
        assert float((gradient * step).sum()) == pytest.approx(
            expected, abs=tolerance * float(step.norm())
        )


@every_route
@pytest.mark.parametrize(
    "method", ["rk4", "dopri5", "backward_euler", "gauss4", "rodas4", "verlet", "imex_euler"]
)
def test_fixed_steps_have_the_gradient_of_the_steps(method, route):
    def loss(y0, gravity):
        options = {"method": method, "dt": 0.25, "t_eval": [0.3, 1], **route}
        return (oc.solve(PENDULUM, (0, 1), y0, params={a: gravity}, **options).y ** 2).sum()

    assert_gradient_matches_differences(loss, leaf([[1.0, 0.2], [0.0, 2.0]]), leaf(2.0))


@every_route
@pytest.mark.parametrize("y0", [[1.0, 0.2], [[1.0, 0.2], [0.5, -1.0]]])
def test_gradients_by_state_parameters_and_times(y0, route):
    def loss(y0, gravity, start, end, times):
        options = {"t_eval": times, "dense": True, "rtol": 1e-10, **route}
        solution = oc.solve(PENDULUM, (start, end), y0, params={a: gravity}, **options)
        return (solution.y**2).sum() + solution.y_final.sum() + solution(times[0] + 0.1).sum()

    assert_gradient_matches_differences(
        loss, leaf(y0), leaf(2.0), leaf(0.1), leaf(1.5), leaf([0.4, 1.2])
    )


@every_route
@pytest.mark.parametrize("y0", [[1.0], [[1.0], [2.0]]])
def test_the_last_output_moves_with_the_end_time(y0, route):
    end = leaf(1.0)
    solution = oc.solve(oc.ODE({x: -x}), (0, end), y0, **route)
    (gradient,) = torch.autograd.grad(solution.y[-1].sum(), end)
    assert float(gradient) == pytest.approx(-np.sum(y0) * np.exp(-1))


@every_route
def test_gradients_through_events(route):
    height, gravity = leaf([1.0, 4.0]), leaf(2.0)
    events = [oc.Event(x, terminal=True), v + 1]
    system = oc.ODE({x: v, v: -a})
    solution = oc.solve(
        system, (0, 5), {x: height, v: 0}, params={a: gravity}, events=events, **route
    )
    found = solution.t_final.sum() + solution.y_final.sum() + solution.t_events[1].sum()
    exact = ((2 * height / gravity).sqrt() - (2 * height * gravity).sqrt() + 1 / gravity).sum()
    torch.testing.assert_close(*(torch.autograd.grad(y, (height, gravity)) for y in (found, exact)))


@every_route
@pytest.mark.parametrize(
    "options", [{}, {"method": "dopri5", "rtol": 1e-4}, {"method": "rodas4", "rtol": 1e-4}]
)
def test_the_gradient_at_an_equilibrium(options, route):
    y0 = leaf([0.0])
    oc.solve(oc.ODE({x: -x}), (0, 10), y0, **options, **route).y_final.backward()
    assert float(y0.grad) == pytest.approx(np.exp(-10), rel=0.02)


@pytest.mark.parametrize("method", ["auto", "dopri5", "radau5"])
def test_a_fast_mode_at_rest_does_not_spoil_the_gradient(method):
    y0, rates = leaf([0.0, 0.0, 1.0]), torch.tensor([300, 1, 0.01], dtype=torch.float64)
    oc.solve(lambda t, y: -rates * y, (0, 3), y0, method=method, rtol=1e-5).y_final.sum().backward()
    torch.testing.assert_close(y0.grad, torch.exp(-3 * rates), rtol=0.02, atol=1e-3)


@pytest.mark.parametrize("method", ["tsit5", "dop853"])
@pytest.mark.parametrize("rtol", [1e-3, 1e-5])
@pytest.mark.parametrize("rate", [2.0, 8.0, 40.0])
def test_one_mode_at_rest_among_many_lively_ones_keeps_its_gradient(method, rtol, rate):
    y0, rates = torch.ones(500), torch.linspace(0.1, 1, 500)
    y0[0], rates[0] = 0, rate
    end = oc.solve(lambda t, y: -rates * y, (0, 2), y0.requires_grad_(), method=method, rtol=rtol)
    end.y_final.sum().backward()
    torch.testing.assert_close(y0.grad, torch.exp(-2 * rates), rtol=0, atol=30 * rtol)


@pytest.mark.parametrize("size", [1, 500])
def test_a_loose_tolerance_still_holds_the_gradient_at_an_equilibrium(size):
    y0 = torch.zeros(size, requires_grad=True)
    oc.solve(lambda t, y: -y, (0, 10), y0, rtol=1e-3, atol=1e-3).y_final.sum().backward()
    assert y0.grad.numpy() == pytest.approx(np.exp(-10), rel=0.02)


def test_a_network_is_called_about_once_more_a_step_for_its_gradient():
    torch.manual_seed(1)
    network = torch.nn.Sequential(torch.nn.Linear(3, 32), torch.nn.Tanh(), torch.nn.Linear(32, 3))
    y0 = torch.randn(128, 3)
    solution = oc.solve(lambda t, y: 4 * network(y), (0, 3), y0, rtol=1e-3, atol=1e-3)
    stats, lengths = solution.stats, np.diff(solution.t)
    assert stats.evaluations <= 4 + 7 * (stats.steps + stats.rejected)
    assert lengths[-1] > lengths[-2] / 2


def test_the_gradient_at_an_equilibrium_in_float32():
    y0 = torch.zeros(3, requires_grad=True)
    oc.solve(lambda t, y: -y, (0, 10), y0).y_final.sum().backward()
    assert y0.grad.numpy() == pytest.approx(np.exp(-10), rel=0.02)


@pytest.mark.parametrize("gradient", ["auto", "checkpoint"])
def test_tensors_in_a_closure_get_their_gradients(gradient):
    rate = leaf(1.0)
    doubled = 2 * rate

    def field(t, y):
        return (rate if t < 0.5 else doubled - rate) * y

    y0 = torch.ones(1, dtype=torch.float64)
    oc.solve(field, (0, 1), y0, gradient=gradient).y_final.backward()
    assert float(rate.grad) == pytest.approx(np.e)


@every_route
def test_gradients_survive_the_switch_to_a_stiff_method(route):
    rate = leaf(1.0)
    system = oc.ODE({x: -a * x, v: 1e5 * (x - v)})
    solution = oc.solve(system, (0, 1), [1, 1], params={a: rate}, rtol=1e-6, **route)
    solution.y_final[1].backward()
    assert len(solution.stats.methods) == 2
    assert float(rate.grad) == pytest.approx(-np.exp(-1), rel=1e-4)


def test_checkpoints_store_far_less_than_backpropagation():
    def peak_saved(steps, gradient):
        alive, peak = [0], [0]

        class Saved:
            def __init__(self, tensor):
                self.tensor = tensor.detach()
                alive[0] += 1
                peak[0] = max(peak[0], alive[0])

            def __del__(self):
                alive[0] -= 1

        with torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.tensor):
            options = {"method": "euler", "dt": 1 / steps, "t_eval": [1], "gradient": gradient}
            oc.solve(lambda t, y: y.sin(), (0, 1), leaf([1.0]), **options).y.sum().backward()
        return peak[0]

    assert peak_saved(800, "auto") >= 800
    assert peak_saved(800, "checkpoint") < 5 * peak_saved(50, "checkpoint") < 200


def test_checkpoints_replay_a_random_field_exactly():
    def gradient(mode):
        torch.manual_seed(0)
        net = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Dropout(0.5), torch.nn.Tanh())
        options = {"method": "rk4", "dt": 0.1, "gradient": mode}
        oc.solve(lambda t, y: net(y), (0, 1), torch.ones(3), **options).y.sum().backward()
        return net[0].weight.grad

    torch.testing.assert_close(gradient("checkpoint"), gradient("auto"))


def test_checkpoints_take_no_tensor_that_the_field_makes_for_a_source():
    stiffness = leaf(0.5)

    def descent(t, y):
        with torch.enable_grad():
            probe = torch.ones_like(y)
            probe.requires_grad = True
            (slope,) = torch.autograd.grad((stiffness * probe).sum(), probe, create_graph=True)
        return -slope * y

    options = {"method": "rk4", "dt": 0.05, "gradient": "checkpoint"}
    end = oc.solve(descent, (0, 1), torch.ones(1).double(), **options).y_final
    assert len(end.grad_fn.next_functions) == 1
    end.backward()
    assert float(stiffness.grad) == pytest.approx(-np.exp(-0.5))


def test_a_rejected_nan_in_one_row_does_not_poison_the_gradient():
    rate, y0 = leaf(1.0), torch.tensor([[1.0], [9.0]], dtype=torch.float64)
    options = {"batch_dims": 1, "method": "dopri5", "rtol": 1e-3}
    solution = oc.solve(lambda t, y: -rate * y.sqrt(), (0, 1.99), y0, **options)
    solution.y_final.sum().backward()
    assert solution.stats.rejected[0] > 0
    assert float(rate.grad) == pytest.approx(-1.99 * (4 - 1.99), rel=1e-2)


@pytest.mark.parametrize("method", ["rk4", "backward_euler", "rodas4"])
def test_second_derivatives_on_torch(method):
    def step(y):
        return oc.step(lambda t, y: -(y**3) + y.flip(0), 0, y, 0.5, method=method)

    assert torch.autograd.gradgradcheck(step, leaf([0.7, -0.2]))


@pytest.mark.parametrize("method", ["backward_euler", "rodas4"])
def test_gradients_of_matrix_free_steps(method):
    def loss(y0, rate):
        def field(t, y):
            return rate * (y.roll(1) - y) - y**3

        return (oc.step(field, 0, y0, 0.2, method=method) ** 2).sum()

    assert_gradient_matches_differences(
        loss, leaf(np.sin(np.arange(700.0))), leaf(9.0), tolerance=1e-4
    )


def test_the_compiled_route_refuses_what_it_would_get_wrong():
    y0 = leaf([1.0, 0])
    solution = oc.solve(PENDULUM, (0, 1), y0, params={a: 1})
    assert solution.stats.backend == "llvm"
    with pytest.raises(RuntimeError, match="backend='torch'"):
        torch.autograd.grad(solution.y_final.sum(), y0, create_graph=True)


@pytest.mark.parametrize("method", ["radau5", "rodas4", "imex_euler"])
def test_compiled_gradients_with_a_parameter_in_a_denominator(method):
    def loss(mass):
        system = oc.ODE({x: v / a, v: -x / (1 + x**2)})
        return oc.solve(
            system, (0, 1), [1, 0.3], params={a: mass}, method=method, dt=0.01
        ).y_final.sum()

    assert_gradient_matches_differences(loss, leaf(1.3))


@pytest.mark.parametrize("backend", ["llvm", "torch"])
@pytest.mark.parametrize(
    ("rate", "start"),
    [
        (-x + 1 / (1 + sp.exp(-1000 * (x - 2))), 1.0),
        (-x * (1 + sp.sqrt(x**2 + v**2)), 0.0),
        (-x * sp.sinc(x), 0.0),
    ],
)
def test_a_singular_term_does_not_take_the_rest_of_a_slope_with_it(rate, start, backend):
    y0 = leaf([start, 0.0])
    oc.solve(oc.ODE({x: rate, v: 0}), (0, 1), y0, backend=backend).y_final[0].backward()
    assert float(y0.grad[0]) == pytest.approx(np.exp(-1), rel=1e-4)


def test_the_gradient_by_a_large_parameter_is_controlled():
    level = leaf(1e14)
    oc.solve(
        oc.ODE({x: -5 * (x - 1e-14 * a)}), (0, 10), [1.0], params={a: level}
    ).y_final.backward()
    assert 1e14 * float(level.grad) == pytest.approx(1)


@pytest.mark.parametrize("y0", [[1.0], [[1.0], [1.0]]])
def test_output_times_carry_their_gradients(y0):
    system, start, end, times = oc.ODE({x: -x}, time=t), leaf(0.2), leaf(1.5), leaf([0.5, 1.0])

    def ends(start, end):
        return oc.solve(system, (start, end), y0)[x * t][[0, -1]].sum()

    assert_gradient_matches_differences(ends, start, end)
    assert_gradient_matches_differences(
        lambda s: oc.solve(system, (0, 2), y0, t_eval=s)[x * t].sum(), times
    )


def test_checkpoints_never_lose_a_gradient_silently():
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, factor, y):
            ctx.save_for_backward(factor, y)
            return factor * y

        @staticmethod
        def backward(ctx, gradient):
            factor, y = ctx.saved_tensors
            return gradient * y, gradient * factor

    y0, rate, options = (
        torch.ones(1).double(),
        2 * leaf([1.0]),
        {"gradient": "checkpoint", "dt": 0.1},
    )
    with pytest.raises(RuntimeError, match="custom autograd"):
        oc.solve(lambda t, y: Scale.apply(rate, y), (0, 1), y0, **options).y_final.backward()
    solution = oc.solve(lambda t, y: rate * y, (0, 1), y0, **options)
    rate = leaf([3.0])
    with pytest.raises(RuntimeError, match="must not change"):
        solution.y_final.backward()


@pytest.mark.parametrize("start", [np.nan, -1.0])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"gradient": "checkpoint"},
        {"method": "backward_euler", "dt": 0.25},
        {"events": lambda t, y: y - 3},
    ],
)
def test_a_row_that_cannot_start_leaves_the_gradient_alone(start, options):
    def solve(y0):
        rate, y0 = leaf(1.0), torch.tensor(y0, dtype=torch.float64)[:, None]
        more = {"batch_dims": 1, "on_failure": "status", "t_eval": [0, 1], "rtol": 1e-5}
        solution = oc.solve(lambda t, y: -rate * y.sqrt(), (0, 1), y0, **options, **more)
        return solution, torch.autograd.grad(solution.y_final[-1].sum(), rate)

    (solution, gradient), (_, alone) = solve([start, 4.0]), solve([4.0])
    torch.testing.assert_close(gradient, alone)
    assert solution.status.tolist() == [oc.Status.NOT_FINITE_AT_START, oc.Status.FINISHED]
    assert solution.t_final.tolist() == [0, 1]
    assert solution.y[:, 0, 0].tolist() == pytest.approx([start, np.nan], nan_ok=True)


@every_route
def test_a_row_with_a_bad_parameter_leaves_the_gradient_alone(route):
    rate, system = leaf(1.0), oc.ODE({x: -a * sp.sqrt(v) * x})
    params = {a: rate, v: [-1.0, 4.0]}
    solution = oc.solve(system, (0, 1), [1.0], params=params, on_failure="status", **route)
    solution[a * x][-1, 1].backward()
    assert float(rate.grad) == pytest.approx(-np.exp(-2), rel=1e-5)


def test_a_gradient_across_a_kink_is_right():
    system = oc.ODE({x: v, v: -a * x - sp.sign(v) * v**2 + u})
    push = oc.Signal([0, 1, 6], [0, 0.2, 0])

    def loss(stiffness):
        params = {a: stiffness, u: push}
        return oc.solve(system, (0, 6), [[1, 0], [0, 2]], params=params, rtol=1e-11).y_final.sum()

    assert_gradient_matches_differences(loss, leaf(2.0), tolerance=1e-4)


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_forward_mode_is_right_or_refused():
    def tangent(function):
        with forward_ad.dual_level():
            one = torch.ones((), dtype=torch.float64)
            return forward_ad.unpack_dual(function(forward_ad.make_dual(one, one))).tangent

    def implicit(rate):
        return oc.step(lambda t, y: -rate * y, 0, 1 + 0 * rate, 1.0, method="backward_euler")

    def compiled(rate):
        return oc.solve(oc.ODE({x: -a * x}), (0, 1), [1.0], params={a: rate}).y_final

    assert tangent(implicit) == pytest.approx(-0.25)
    at_rest = tangent(lambda y0: oc.solve(lambda t, y: -y, (0, 10), y0 - 1).y_final)
    assert at_rest == pytest.approx(np.exp(-10), rel=0.02)
    for function in (compiled, lambda end: oc.solve(lambda t, y: -y, (0, end), 1 + 0 * end).y):
        with pytest.raises(RuntimeError, match="Forward-mode"):
            tangent(function)
    with pytest.raises(RuntimeError, match=r"torch\.autograd\.functional"):
        torch.func.jacrev(compiled)(torch.tensor(1.0))


@pytest.mark.parametrize(
    "rate", [lambda x, p: 1 - x**p, lambda x, p: 1 + sp.exp(-p / x)], ids=["power", "arrhenius"]
)
def test_the_gradient_by_a_parameter_where_the_state_is_singular(rate):
    x, p = sp.symbols("x p")
    system, value = oc.ODE({x: rate(x, p)}), torch.tensor(2.0, dtype=torch.float64)

    def end(value):
        return oc.solve(system, (0, 1), [0.0], params={p: value}, method="rk4", dt=0.1).y_final[0]

    (slope,) = torch.autograd.grad(end(value.requires_grad_()), value)
    assert slope.item() == pytest.approx((end(2 + 1e-6) - end(2 - 1e-6)) / 2e-6, rel=1e-6)
