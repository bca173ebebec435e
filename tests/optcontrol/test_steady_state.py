"""`steady_state`, against closed forms."""

import pickle

import numpy as np
import pytest
import sympy as sp
from numpy.testing import assert_allclose
from scipy import optimize, sparse

import optcontrol as oc

x, y, z, t, a, b = sp.symbols("x y z t a b")
BRUSSELATOR = oc.ODE({x: a - (b + 1) * x + x**2 * y, y: b * x - x**2 * y})


@pytest.fixture(params=["auto", "numpy"])
def backend(request):
    return request.param


@pytest.mark.parametrize(("value", "stable"), [(1.5, True), (2, False), (3, False)])
@pytest.mark.parametrize("guess", [[0, 0], [1e4, 1e-3]])
def test_either_side_of_a_hopf_bifurcation(value, stable, guess):
    found = oc.steady_state(BRUSSELATOR, guess, params={a: 1, b: value})
    assert_allclose(found.y, [1, value])
    assert_allclose(found.eigenvalues, np.roots([1, 2 - value, 1]), atol=1e-12)
    assert (found.stable, found.marginal, len(found.conserved)) == (stable, value == 2, 0)
    assert pickle.loads(pickle.dumps(found))[b * x, y] == pytest.approx((value, value))


@pytest.mark.parametrize("unit", [1, 1e-9])
def test_binding_keeps_its_totals_and_its_signs(unit, backend):
    def binding(t, y):
        return np.array([-1, -1, 1]) * (y[0] * y[1] / unit - y[2])

    for guess in ([3, 4, 0], [0, 1, 3]):
        found = oc.steady_state(binding, unit * np.array(guess, float), backend=backend)
        assert_allclose(found.y, unit * np.array([1, 2, 2]))
        assert_allclose(found.eigenvalues, [-4], 1e-6)
        assert found.stable
        assert_allclose(found.conserved @ [-1, -1, 1], [0, 0], atol=1e-12)


def test_a_law_with_volumes_and_a_slow_leak_that_breaks_it():
    system = oc.ODE({x: (y - x) / a, y: x - (1 + b) * y})
    closed = oc.steady_state(system, {x: 4, y: 0}, params={a: 3, b: 0})
    assert_allclose(closed.y, [3, 3])
    assert_allclose(closed.conserved / closed.conserved[0, 1], [[3, 1]])
    leaking = oc.steady_state(system, {x: 4, y: 0}, params={a: 3, b: 1e-9})
    assert_allclose(leaking.y, 0, atol=1e-12)
    assert leaking.stable


def test_a_dae_and_a_mass_matrix(backend):
    tanks = oc.DAE({x: -z, y: z}, algebraic={z: z + z**3 - (x - 2 * y)})
    found = oc.steady_state(tanks, [3, 0], stable=True)
    assert_allclose([*found.y, *found.eigenvalues], [2, 1, 0, -3], atol=1e-12)
    found = oc.steady_state(lambda t, y: y[::-1] - y, [4.0, 0], mass=[3, 1], backend=backend)
    assert_allclose([*found.y, *found.eigenvalues], [3, 3, -4 / 3], 1e-7)


@pytest.mark.parametrize("power", [2, 3, 4])
def test_a_degenerate_root(power):
    found = oc.steady_state(oc.ODE({x: -(x**power)}), [1])
    assert abs(found.y) < 1e-14
    assert found.marginal


def test_of_a_continuum_it_is_the_one_that_the_motion_reaches():
    epidemic = oc.ODE({x: -2 * x * y, y: 2 * x * y - y, z: y})
    spared = optimize.brentq(lambda s: s - 0.99 * np.exp(-2 * (1 - s)), 0, 0.5, xtol=1e-14)
    assert_allclose(
        oc.steady_state(epidemic, [0.99, 0.01, 0]).y, [spared, 0, 1 - spared], atol=1e-7
    )


def test_the_stable_one_on_request(backend):
    def switch(t, y):
        return y - y**3

    near = oc.steady_state(switch, [-0.1], backend=backend)
    assert (near.y, near.stable) == (pytest.approx(0), False)
    assert oc.steady_state(switch, [-0.1], stable=True, backend=backend).y == pytest.approx(-1)


def test_a_guess_at_which_the_field_is_flat():
    found = oc.steady_state(lambda t, y: -np.tanh(y - 50) - 0.5, [0.0], backend="numpy")
    assert found.y == pytest.approx(50 - np.arctanh(0.5))


@pytest.mark.parametrize(
    ("field", "message"),
    [
        (lambda t, y: 1 + y**2, "blows up"),
        (lambda t, y: np.exp(-y), r"y\[0\] is still changing"),
        (lambda t, y: [y[1] - y[0], y[0] - y[1] + 1e-3], "No steady state"),
    ],
)
def test_there_is_none(field, message):
    with pytest.raises(oc.SolverError, match=message):
        oc.steady_state(field, [1.0, 1.0], backend="numpy")


def test_mistakes_are_named(backend):
    with pytest.raises(ValueError, match="depends on the time"):
        oc.steady_state(lambda t, y: np.sin(t) - y, [1.0], backend=backend)
    with pytest.raises(ValueError, match="not finite at the guess"):
        oc.steady_state(lambda t, y: np.log(y), [-1.0], backend=backend)
    with pytest.raises(ValueError, match="in a loop"):
        oc.steady_state(BRUSSELATOR, [1, 1], params={a: [1, 2], b: 1})


@pytest.mark.parametrize("given", [None, "jacobian", "jac_sparsity"])
def test_diffusion_on_a_large_ring(given):
    size = 5000
    ring = sparse.diags_array(
        [1.0, 1, -2, 1, 1], offsets=[1 - size, -1, 0, 1, size - 1], shape=(size, size)
    )
    known = {"jacobian": lambda t, u: ring, "jac_sparsity": ring}
    options = {"backend": "numpy", given: known[given]} if given else {}
    guess = np.linspace(0, 1, size) ** 2
    found = oc.steady_state(lambda t, u: np.roll(u, 1) - 2 * u + np.roll(u, -1), guess, **options)
    assert_allclose(found.y, guess.mean())
    assert_allclose(found.conserved, np.ones((1, size)))
    assert found.eigenvalues[0] == pytest.approx(-4 * np.sin(np.pi / size) ** 2, 1e-5)
    assert found.stable


@pytest.mark.parametrize("growth", [-0.01, 0.01])
def test_an_oscillation_far_from_the_slow_modes_of_a_large_system(growth):
    def field(t, y):
        u, (p, q) = y[:-2], y[-2:]
        return np.concatenate(
            [np.diff(u, 2, prepend=1, append=0), [growth * p - 5 * q, 5 * p + growth * q + u[0]]]
        )

    assert oc.steady_state(field, np.zeros(1002)).stable == (growth < 0)
