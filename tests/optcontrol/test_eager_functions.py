"""One trajectory of a numpy function: its written-out loop, and the Jacobian that it keeps."""

import copy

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
