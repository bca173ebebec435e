"""One trajectory of a numpy function: its written-out loop, and the Jacobian that it keeps."""

import copy
from collections import Counter

import numpy as np
import pytest

import optcontrol as oc

GENERAL = [
    name for name, traits in oc.methods().items() if not (traits.splitting or traits.semilinear)
]
EVENTS = [
    lambda t, y: y[0],
    oc.Event(lambda t, y: y[1], direction=-1, at_start=True),
    oc.Event(lambda t, y: np.sin(3 * t), terminal=2),
]


def duffing(t, y):
    return [y[1], np.cos(t) * (t < 1) - y[0] ** 3 - 0.1 * y[1]]


@pytest.mark.parametrize("method", GENERAL)
@pytest.mark.parametrize(
    "options",
    [
        {"dt": 0.1, "t_eval": [0, 0.25, 2]},
        {"rtol": 1e-2, "y0": [1e-3, 0]},
        {"rtol": [1e-2, 1e-3], "atol": [1e-2, 1e-3], "first_step": 0.1, "min_step": 1e-6},
        {"rtol": 1e-2, "atol": 1e-2, "events": EVENTS, "dense": True, "breakpoints": [1]},
    ],
)
def test_a_built_in_method_gives_the_bits_of_the_general_loop(method, options):
    """A copy of a stepper counts as a user's, whose Python code runs at every step."""
    call = {"y0": [1.5, 0], "backend": "numpy", "on_failure": "status"} | options
    written, general = (
        oc.solve(duffing, (0, 2.5), method=x, **call)
        for x in (method, copy.copy(oc.get_stepper(method)))
    )
    assert written.status == general.status >= 0
    assert np.array_equal(written.t, general.t)
    assert np.array_equal(written.y, general.y)
    assert list(map(list, written.t_events)) == list(map(list, general.t_events))
    for count in ("steps", "rejected", "evaluations", "jacobians", "factorizations"):
        assert getattr(written.stats, count) == getattr(general.stats, count)


def test_a_function_may_solve_inside_a_solve_with_the_same_method():
    options = {"method": "dopri5", "backend": "numpy"}

    def outer(t, y):
        return oc.solve(lambda s, x: -x, (0, t), [1.0], **options).y_final

    assert oc.solve(outer, (0, 1), [0.0], **options).y_final == pytest.approx([1 - np.exp(-1)])


def test_a_linear_system_needs_one_jacobian():
    rates = np.logspace(0, 6, 20)
    options = {"method": "radau5", "backend": "numpy"}
    solution = oc.solve(lambda t, y: -rates * (y - 1), (0, 1), np.full(20, 2.0), **options)
    assert solution.stats.jacobians == 1
    assert solution.y_final == pytest.approx(1 + np.exp(-rates))


@pytest.mark.parametrize("rtol", [1e-3, 1e-6])
def test_a_component_that_stops_being_stiff_is_not_held_by_an_old_jacobian(rtol):
    def released(t, y):
        return [1 - 1e12 * (y[0] - 1) * (t < 1), y[2], -y[1]]

    options = {"method": "radau5", "backend": "numpy", "breakpoints": [1], "rtol": rtol}
    solution = oc.solve(released, (0, 3), [1, 1, 0], **options)
    assert solution.y_final == pytest.approx([3, np.cos(3), -np.sin(3)], abs=10 * rtol)


def chain(t, u):
    return 400 * np.diff(u, 2, prepend=1, append=0) + 30 * u * (1 - u)


def ring(t, u):
    return 400 * (np.roll(u, 1) - 2 * u + np.roll(u, -1)) + 30 * u * (1 - u)


def upwind(t, u):
    return -200 * np.diff(u**3, prepend=1)


def two_species(t, y):
    u, v = y.reshape(2, -1)
    return np.concatenate([chain(t, u) - 50 * u * v, ring(t, v) + 50 * u * v])


def late_coupling(t, u):
    """Its Jacobian leaves the pattern that it had at first."""
    return chain(t, u) + 1e4 * max(t - 0.1, 0) * (u.mean() - u)


@pytest.mark.parametrize("field", [chain, ring, upwind, two_species, late_coupling])
def test_a_sparse_jacobian_is_found_in_any_order_of_the_states(field):
    y0, calls = np.linspace(0.3, 0.01, 120), []

    def counted(t, y):
        calls.append(t)
        return field(t, y)

    options = {"backend": "numpy", "rtol": 1e-5}
    solution = oc.solve(counted, (0, 0.2), y0, method="radau5", **options)
    exact = oc.solve(field, (0, 0.2), y0, method="dop853", **options | {"rtol": 1e-9})
    assert solution.y_final == pytest.approx(exact.y_final, rel=1e-4, abs=1e-6)
    stats = solution.stats
    assert stats.jacobians > 2
    assert stats.rejected < stats.steps
    if field is not late_coupling:  # only the first takes a call for each column
        assert [t for t, count in Counter(calls).items() if count >= len(y0)] == [0]
