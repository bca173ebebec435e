"""The costate sweep and its descent, against differences and closed forms."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import optcontrol as oc

DOUBLE = torch.float64


def regulator(times, dtype=DOUBLE, **options):
    """ẏ = u at cost ½∫ y² + u², for which p(t) = sinh(T − t)/cosh T."""
    return oc.SampledProblem(
        lambda t, y, u, z: u,
        lambda t, y, u, z: (y**2 + u**2).sum() / 2,
        torch.ones(1, dtype=dtype),
        times,
        **options,
    )


def network(method, quadrature):
    """The weights are states, and the control is their velocity and a bias."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape):
        return torch.randn(shape, generator=generator, dtype=DOUBLE)

    def nonlinear(t, y, u, z):
        return torch.tanh(y[1] @ y[0] + z + u[1]) * torch.cos(t), u[0]

    problem = oc.SampledProblem(
        oc.Semilinear((-2.0, 0.0), nonlinear),
        lambda t, y, u, z: (y[0] - z).square().sum() + u[0].square().sum(),
        (random(2), random(2, 2)),
        [0, 0.1, 0.35, 0.4],
        inputs=random(3, 2),
        terminal_cost=lambda y: y[0].prod(),
        transport=lambda t, y, u, z: (y[0].flip(0), y[1]),
        method=method,
        quadrature=quadrature,
    )
    return problem, (random(3, 2, 2), random(3, 2))


def moved(parts, direction, size):
    return tuple(x + size * d for x, d in zip(parts, direction, strict=True))


def pairing(a, b):
    return float(sum((x * y).sum() for x, y in zip(a, b, strict=True)))


@pytest.mark.parametrize(
    ("method", "quadrature"),
    [
        ("rk4", "method"),
        ("imex_euler", "method"),
        ("exponential_euler", "end"),
        ("backward_euler", "start"),
        ("radau5", "method"),
    ],
)
def test_the_gradient_and_the_costate_match_differences(method, quadrature):
    problem, controls = network(method, quadrature)
    sweep, h = problem.sweep(controls), 1e-5
    direction = tuple(u.cos() for u in controls)
    up, down = (problem.sweep(moved(controls, direction, s)).cost for s in (h, -h))
    assert pairing(sweep.gradient, direction) == pytest.approx((up - down) / (2 * h), rel=1e-5)
    direction = tuple(y.cos() for y in problem.initial)
    up, down = (
        replace(problem, initial=moved(problem.initial, direction, s)).sweep(controls).cost
        for s in (h, -h)
    )
    first = tuple(p[0] for p in sweep.costates)
    assert pairing(first, direction) == pytest.approx((up - down) / (2 * h), rel=1e-5)
    torch.testing.assert_close(sweep.costates[0][-1], sweep.states[0][-1].flip(0))


def test_the_optimum_on_irregular_steps_approaches_the_closed_form():
    times = np.linspace(0, 1, 21) ** 1.5
    best = regulator(times).optimize(torch.zeros(20, 1, dtype=DOUBLE))
    assert best.converged
    assert best.cost == pytest.approx(np.tanh(1) / 2, rel=2e-4)
    np.testing.assert_allclose(best.costates[:, 0], np.sinh(1 - times) / np.cosh(1), atol=5e-4)


def test_single_precision_converges_and_stays_single():
    with torch.no_grad():
        best = regulator(np.linspace(0, 1, 11), torch.float32).optimize(torch.zeros(10, 1))
    assert best.controls.dtype == best.costates.dtype == torch.float32
    assert best.cost == pytest.approx(np.tanh(1) / 2, rel=2e-3)


def test_bounds_saturate_the_control():
    problem = regulator(np.linspace(0, 1, 11), terminal_cost=lambda y: 5 * y)
    best = problem.optimize(torch.zeros(10, 1, dtype=DOUBLE), bounds=(-0.5, None))
    np.testing.assert_allclose(best.controls, -0.5)
    assert best.cost == pytest.approx(2.5 + 1 / 8 + 7 / 24)


def test_a_trial_that_blows_up_only_shortens_the_step():
    start = torch.tensor(0.01, dtype=DOUBLE)
    problem = oc.SampledProblem(
        lambda t, y, u, z: u, None, start, [0, 1], terminal_cost=lambda y: 1000 * y - y.log()
    )
    best = problem.optimize(torch.zeros(1, dtype=DOUBLE))
    assert best.states[-1] == pytest.approx(1e-3, rel=1e-4)


def test_a_symplectic_method_steps_a_controlled_hamiltonian():
    system = oc.Hamiltonian(lambda q, p, u, z: (p**2 / 2 - u * q).sum())
    rest = torch.zeros(1, dtype=DOUBLE), torch.zeros(1, dtype=DOUBLE)
    options = {"terminal_cost": lambda y: y[0], "method": "verlet", "quadrature": "start"}
    sweep = oc.SampledProblem(system, None, rest, [0, 1, 2], **options).sweep(
        torch.ones(2).double()
    )
    np.testing.assert_allclose(sweep.gradient, [1.5, 0.5])


def test_an_unfinished_descent_raises_or_says_so():
    problem, controls = network("euler", "end")
    with pytest.raises(oc.SolverError, match="did not converge"):
        problem.optimize(controls, max_iterations=2)
    best = problem.optimize(controls, max_iterations=2, on_failure="status")
    assert not best.converged
    assert best.cost < best.initial_cost == problem.sweep(controls).cost


def test_a_cost_that_is_unbounded_below_does_not_converge():
    problem = regulator(np.linspace(0, 3, 3), method="euler", quadrature="end")
    problem = replace(problem, running_cost=lambda t, y, u, z: u**2 - y**2)
    start = torch.zeros(2, 1, dtype=DOUBLE)
    assert not problem.optimize(start, max_iterations=10, on_failure="status").converged
    assert not problem.optimize(start, on_failure="status").converged  # as far as overflow


def test_failure_and_bad_input_are_named():
    problem = regulator([0, 1, 2])
    with pytest.raises(oc.SolverError, match="state is not finite at step 2"):
        problem.sweep(torch.tensor([[0], [np.inf]]))
    with pytest.raises(ValueError, match="2 steps"):
        problem.sweep(torch.zeros(3, 1))
    with pytest.raises(ValueError, match="3 inputs"):
        replace(problem, inputs=[1, 2, 3])
    with pytest.raises(ValueError, match="increase"):
        replace(problem, times=[0, 1, 1])
    with pytest.raises(ValueError, match="one number"):
        replace(problem, terminal_cost=lambda y: y.repeat(2)).sweep(torch.zeros(2, 1))
