"""The discrete action: equations 2, 3 and 5."""

import numpy as np
import pytest
import sympy as sp

import learning_laws as ll
import optcontrol as oc

t = sp.Symbol("t")
q, w = sp.Function("q")(t), sp.Function("w")(t)
TRACKING = ll.Action((q.diff(t) ** 2 + (q - sp.sin(t)) ** 2) / 2, [q], kernel=sp.exp(-t / 2))
COUPLED = ll.Action(
    (2 + sp.cos(w)) * q.diff(t) ** 2 + q * w.diff(t) + w.diff(t) ** 2 - t * q * w, [q, w], 1 + t
)


def test_the_value_is_the_papers_sum():
    discrete = ll.Action(t * q + q.diff(t) ** 2, [q], kernel=t).discretize((1, 2), 2)
    assert discrete.value([1, 2, 4]) == pytest.approx((1 + 2**2 + 1.5 * (1.5 * 2 + 4**2)) / 2)


def test_the_gradient_matches_differences_of_the_value():
    discrete = COUPLED.discretize((0, 1), 4)
    path, nudges = np.random.default_rng(0).normal(size=(5, 2)), 1e-6 * np.eye(10).reshape(-1, 5, 2)
    differences = [(discrete.value(path + x) - discrete.value(path - x)) / 2e-6 for x in nudges]
    np.testing.assert_allclose(discrete.gradient(path).ravel(), differences, atol=1e-6)


@pytest.mark.parametrize(
    ("action", "q0", "v0"),
    [
        (TRACKING, 1, -0.5),
        (COUPLED, [1, 0.5], [0.3, -1]),
        (ll.Action(sp.sqrt(1 + q.diff(t) ** 2) - q**2 / 2, [q], kernel=sp.exp(t)), 0.5, 0.2),
    ],
)
def test_marching_makes_the_action_stationary_between_the_ends(action, q0, v0):
    discrete = action.discretize((0.1, 2), 30)
    path = discrete.march(q0, v0)
    np.testing.assert_allclose([path[0], (path[1] - path[0]) / discrete.dt], [q0, v0])
    np.testing.assert_allclose(discrete.gradient(path)[1:-1], 0, atol=1e-8)
    assert abs(discrete.gradient(path)[-1]).max() > 0.01


def test_equation_3_tends_to_the_law_at_first_order():
    action = ll.damped_action(potential=lambda t, q: q**2 / 2)
    ends = np.array([action.discretize((0, 3), steps).march(1)[-1] for steps in (200, 400)])
    coarse, fine = abs(ends - 4 * np.exp(-3))
    assert np.log2(coarse / fine) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("free_end", [True, False])
def test_the_gradient_flow_reaches_a_solution_of_equation_3(free_end):
    discrete = TRACKING.discretize((0, 2), 8)
    start = np.ones(9)
    moved = discrete.gradient_flow(start, 0.1, 1, free_end=free_end)
    np.testing.assert_allclose(moved[1:-1], (start - 0.1 * discrete.gradient(start))[1:-1])
    path = discrete.gradient_flow(start, 0.12, 1500, free_end=free_end)
    np.testing.assert_allclose(discrete.march(1, (path[1] - 1) / discrete.dt), path, atol=1e-8)
    # A free end adds L_p = 0 on the last interval.
    assert path[-1] == pytest.approx(path[-2] if free_end else 1, abs=1e-9)


def test_a_long_rate_is_named_as_the_cause():
    with pytest.raises(oc.SolverError, match=r"diverged in iteration .* Lower the rate"):
        TRACKING.discretize((0, 2), 8).gradient_flow(np.ones(9), 10, 1000)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: TRACKING.discretize((0, 1), 0.1), "steps must be an integer"),
        (lambda: TRACKING.discretize((1, 0), 4), "the smaller first"),
        (lambda: TRACKING.discretize((0, 1), 4).value(np.ones(4)), "a row for each time"),
        (lambda: TRACKING.discretize((0, 1), 4).gradient_flow(np.ones(5), -1, 1), "rate must be"),
        (lambda: TRACKING.discretize((0, 1e4), 4).march(1), "forms the kernel"),
        (lambda: ll.damped_action().discretize((0, 1), 4).march(1), "abstract loss"),
        (lambda: ll.growing_action().discretize((0, 1), 4), "first derivative only"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
