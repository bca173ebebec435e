"""`Action.minimize` against closed forms, published values and direct minimisation."""

import matplotlib.pyplot as plt
import numpy as np
import pytest
import sympy as sp
import torch
from scipy.optimize import minimize

import learning_laws as ll
import optcontrol as oc

t = sp.Symbol("t")
q, w, z = (sp.Function(name)(t) for name in "qwz")
TIMES = np.concatenate([np.linspace(0, 5, 101), 5 - np.geomspace(1e-5, 0.1, 9)])


def bowl(t, q):
    return q**2 / 2


def modes(polynomial, conditions, q0=1, v0=0, forcing=0):
    """q on TIMES for P(d/dt) q = forcing · sin t, where each C(d/dt) q vanishes at T = 5."""
    roots = np.roots(polynomial).astype(complex)
    response = forcing / np.polyval(polynomial, 1j)
    origin = np.where(roots.real > 0, 5, 0)
    rows = [(0, [1], q0), (0, [1, 0], v0), *((5, c, 0) for c in conditions)]
    matrix = [np.polyval(c, roots) * np.exp(roots * (s - origin)) for s, c, _ in rows]
    right = [x - (np.polyval(c, 1j) * response * np.exp(1j * s)).imag for s, c, x in rows]
    free = np.exp(roots * (TIMES[:, None] - origin)) @ np.linalg.solve(matrix, right)
    return free.real + (response * np.exp(1j * TIMES)).imag


def decaying_modes(e, k=1, **options):
    """Equations 23 to 25 with ρ = ν = 1."""
    return modes([e**2, -2 * e, 1 - e, 1, k], [[1, 0, 0], [-e, 0, 1, 0]], **options)


def growing_modes(theta, k=1, **options):
    """Equations 18 to 20 with α₁ = α₂ = γ = 1."""
    polynomial = np.poly([0, -theta, -1, 1 - theta]) / theta**2 + [0, 0, 0, 0, k]
    return modes(polynomial, [[1, 1, 0], [-1, 0, 1, 0]], **options)


@pytest.mark.parametrize(
    ("epsilon", "times", "values"),
    [
        (0.1, [1, 5], [0.69795550506137, -0.0843179660780416]),
        (1e-3, [1, 5], [0.660107325519738, -0.0747445910176947]),
        (0, 1, 0.6597001533917017),
    ],
)
def test_reference_values(epsilon, times, values):
    path = ll.decaying_action(epsilon, potential=bowl).minimize((0, 5), q0=1, v0=0)
    np.testing.assert_allclose(path(times), values, atol=1e-9, rtol=0)


def test_the_minimiser_approaches_equation_26_with_slope_one():
    limit = ll.decaying_action(0, potential=bowl).minimize((0, 5), 1)(TIMES)
    epsilons, errors = np.array([1e-1, 1e-2, 1e-3, 1e-4]), []
    for epsilon in epsilons:
        path = ll.decaying_action(epsilon, potential=bowl).minimize((0, 5), 1)(TIMES)
        np.testing.assert_allclose(path, decaying_modes(epsilon), atol=1e-8, rtol=0)
        errors.append(abs(path - limit).max())
    assert np.polyfit(np.log(epsilons), np.log(errors), 1)[0] == pytest.approx(1, abs=0.05)
    assert errors[-1] / epsilons[-1] == pytest.approx(1.02, abs=0.01)


@pytest.mark.parametrize(("nu", "low", "high"), [(1, 1.0, 1.04), (0, 10, 50)])
def test_remark_1_holds_for_the_minimiser_only_without_friction(nu, low, high):
    times = np.linspace(0, 40, 400)
    paths = [
        ll.decaying_action(epsilon, nu=nu, potential=bowl).minimize((0, 40), 1)(times)
        for epsilon in (1e-3, 0)
    ]
    assert low < abs(paths[0] - paths[1]).max() / 1e-3 < high


def test_the_limit_does_not_satisfy_the_boundary_conditions():
    action = ll.decaying_action(1e-3, potential=bowl)
    assert action.minimize((0, 5), 1)(5, derivative=2) == pytest.approx(0, abs=1e-8)
    limit = ll.decaying_action(0, potential=bowl).minimize((0, 5), 1)
    assert abs(limit(5) + limit(5, derivative=1)) > 0.01


def test_the_growing_minimiser_collapses_instead_of_following_equation_21():
    path = ll.growing_action(1000, potential=bowl).minimize((0, 5), 1)
    assert abs(path(np.linspace(0.05, 5))).max() < 1e-8


@pytest.mark.parametrize("route", ["sympy", "torch"])
@pytest.mark.parametrize(
    ("build", "exact", "parameter"),
    [(ll.decaying_action, decaying_modes, 1e-4), (ll.growing_action, growing_modes, 4)],
)
def test_a_moving_target_is_followed_under_both_kernels(build, exact, parameter, route):
    if route == "sympy":
        action = build(parameter, potential=lambda t, q: (q - sp.sin(t)) ** 2)
        path = action.minimize((0, 5), 2, -1)
    else:
        path = build(parameter).minimize((0, 5), 2, -1, loss=lambda t, w: (w - t.sin()) ** 2)
    expected = exact(parameter, k=2, q0=2, v0=-1, forcing=2)
    np.testing.assert_allclose(path(TIMES), expected, atol=1e-7, rtol=0)


@pytest.mark.parametrize(("epsilon", "count"), [(0.1, 6), (0, 100)])
def test_coupled_weights_of_a_torch_loss(epsilon, count):
    generator = np.random.default_rng(0)
    axes = np.linalg.qr(generator.normal(size=(count, count)))[0]
    curvatures, start = np.linspace(0.5, 3, count), generator.normal(size=count)
    hessian = torch.from_numpy(axes * curvatures @ axes.T)
    q0 = torch.from_numpy(start).reshape(2, -1)
    with torch.no_grad():
        path = ll.decaying_action(epsilon).minimize(
            (0, 5), q0, loss=lambda t, w: w.flatten() @ hessian @ w.flatten() / 2
        )
    each = [decaying_modes(epsilon, k) if epsilon else modes([1, 1, k], []) for k in curvatures]
    expected = np.transpose(each) * (start @ axes) @ axes.T
    torch.testing.assert_close(
        path(TIMES), torch.from_numpy(expected).reshape(-1, *q0.shape), atol=1e-7, rtol=0
    )


def test_several_weights_of_a_sympy_potential():
    coupled = ll.decaying_action(
        potential=lambda t, a, b: (a - b) ** 2 / 2 + bowl(t, a) + bowl(t, b), weights=2
    )
    together, apart = decaying_modes(0.1, 1), decaying_modes(0.1, 3)
    expected = np.stack([together + apart, together - apart], -1)
    np.testing.assert_allclose(coupled.minimize((0, 5), [2, 0])(TIMES), expected, atol=1e-7)
    path = ll.decaying_action(potential=bowl).minimize((0, 5), [1, -3])
    np.testing.assert_allclose(path(TIMES), together[:, None] * [1, -3], atol=1e-7)
    assert len(path.plot().lines) == 2
    plt.close()
    assert path.q.shape == (len(path.t), 2)


def test_a_stream_is_a_signal_a_step_function_or_a_loss_with_breakpoints():
    stream = oc.Signal([0, 2, 5], [0, 1, 1], kind="previous")
    epsilon = sp.Symbol("epsilon")
    reading = ll.decaying_action(epsilon, potential=lambda t, q: bowl(t, q - z))
    written = ll.decaying_action(potential=lambda t, q: bowl(t, q - sp.Heaviside(t - 2)))
    paths = [
        reading.minimize((0, 5), 0, params={z: stream, "epsilon": 0.1}),
        written.minimize((0, 5), 0),
        ll.decaying_action().minimize(
            (0, 5), 0, loss=lambda t, w: bowl(t, w - float(t > 2)), breakpoints=[2]
        ),
    ]
    np.testing.assert_allclose([x(TIMES) for x in paths[1:]], [paths[0](TIMES)] * 2, atol=1e-7)
    assert paths[0](2) > 1e-3  # it moves before the data does
    assert paths[0](5) > 1


def test_a_first_order_lagrangian_and_a_kernel_of_ones_own():
    path = ll.Action((q.diff(t) ** 2 + q**2) / 2, [q], kernel=t**2).minimize((1, 3), 1)
    # The solutions are exp(±t)/t, and q̇(3) = 0.
    times = np.linspace(1, 3)
    exact = (2 * np.exp(times - 3) + np.exp(3 - times)) / times
    np.testing.assert_allclose(path(times), exact / exact[0], atol=1e-8)


def test_coordinates_may_differ_in_order():
    action = ll.decaying_action(potential=bowl)
    mixed = ll.Action(action.lagrangian + w.diff(t) ** 2 + 11 * w**2, [q, w], action.kernel)
    values = mixed.minimize((0, 5), [1, 1])(TIMES)
    np.testing.assert_allclose(values[:, 0], decaying_modes(0.1), atol=1e-8)
    np.testing.assert_allclose(
        values[:, 1], np.exp(-TIMES) + np.exp(11 * TIMES - 60) / 11, atol=1e-8
    )


def test_a_loss_that_is_not_convex_leads_to_a_minimum():
    action = ll.Action(q.diff(t) ** 2 / 2 + (q**2 - 1) ** 2, [q], kernel=sp.exp(t))
    discrete = action.discretize((0, 2), 400)
    direct = minimize(
        lambda x: discrete.value(np.append(0.01, x)),
        np.ones(400),
        jac=lambda x: discrete.gradient(np.append(0.01, x))[1:],
        method="L-BFGS-B",
        tol=1e-11,
    )
    # From the second guess, Newton's method alone finds the saddle near q = 0.
    for guess in (None, 0.01):
        path = action.minimize((0, 2), 0.01, guess=guess)
        np.testing.assert_allclose(path(discrete.times[1:]), direct.x, atol=5e-3)
    assert action.minimize((0, 2), 0, guess=lambda t: -t / 2)(2) < -0.9


@pytest.mark.parametrize(("scale", "guess"), [(1e-9, None), (1e9, None), (1, 1e12), (0, 1)])
def test_the_error_is_relative_to_the_path(scale, guess):
    path = ll.decaying_action(potential=bowl).minimize((0, 5), scale, guess=guess)
    expected = scale * decaying_modes(0.1)
    np.testing.assert_allclose(path(TIMES), expected, atol=1e-8 * scale + 1e-25, rtol=0)


def test_the_action_of_mechanics_has_a_minimum_only_before_its_focal_point():
    action = ll.damped_action(friction=0, potential=bowl)
    assert action.minimize((0, 1.55), 1)(1.55) == pytest.approx(1 / np.cos(1.55))
    with pytest.raises(oc.SolverError, match="No minimum"):
        action.minimize((0, 1.6), 1)


@pytest.mark.parametrize("epsilon", [0, 0.1])
@pytest.mark.parametrize(("rho", "nu"), [(-1, 1), (0, -1)])
def test_a_concave_kinetic_energy_has_no_minimum_even_in_the_limit(epsilon, rho, nu):
    with pytest.raises(oc.SolverError, match="concave"):
        ll.decaying_action(epsilon, rho, nu, bowl).minimize((0, 2), 1)


BOWL = ll.decaying_action(potential=bowl)
ABSTRACT = ll.decaying_action()
c = sp.Symbol("c")


@pytest.mark.parametrize(
    ("action", "options", "message"),
    [
        (BOWL, {"t_span": (5, 0)}, "the smaller first"),
        (BOWL, {"q0": np.nan}, "q0 must be real and finite"),
        (BOWL, {"q0": np.ones(101)}, "from 1 to 100 weights"),
        (BOWL, {"q0": [1, 2], "v0": [1, 2, 3]}, "v0 has shape"),
        (BOWL, {"loss": bowl}, "does not hold"),
        (BOWL, {"params": {c: 1}}, "Unknown parameter 'c'"),
        (BOWL, {"params": {z: oc.Signal([0, 5], [0, 1])}}, "Unknown input 'z'"),
        (ll.Action(q.diff(t) ** 2 + q**2, [q], kernel=t**3), {}, "must be positive"),
        (BOWL, {"rtol": 0}, "rtol must be"),
        (ABSTRACT, {}, "holds the abstract loss"),
        (ABSTRACT, {"q0": [1, 2], "loss": bowl}, "tensor with one number"),
        (ABSTRACT, {"q0": [1, 2], "loss": lambda t, w: torch.ones(2) @ w}, "in float64"),
        (ll.decaying_action(c, potential=bowl), {}, "no value for c"),
        (ll.decaying_action(rho=c), {"loss": bowl}, "no value for c"),
        (ll.decaying_action(c, potential=bowl), {"params": {c: 0}}, r"epsilon=0"),
        (ll.decaying_action(rho=0, potential=bowl), {"v0": 1}, "v0 cannot be chosen"),
        (ll.Action(q.diff(t) ** 2 + w.diff(t) ** 2, [q, w]), {}, "1 numbers, for 2 coordinates"),
        (ll.Action(q.diff(t) ** 2 + q**2, [q], kernel=2 - t), {}, "must be positive"),
        (ll.Action(q * q.diff(t, 2) + q**2, [q]), {}, "degenerate"),
    ],
)
def test_bad_problems_are_refused(action, options, message):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        action.minimize(**{"t_span": (0, 5), "q0": 1} | options)
