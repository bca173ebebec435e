"""A solve does not depend on which solve of its system came before."""

import numpy as np
import pytest
import sympy as sp

import optcontrol as oc

x, k = sp.symbols("x k")
DECAY = oc.ODE({x: -k * x})
FIRST = {"t_span": (0, 1), "y0": [1.0], "params": {k: 1.0}, "t_eval": [0.5, 1], "method": "tsit5"}


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"y0": [3.0]},
        {"y0": np.array([1e-9])},
        {"y0": np.ones((3, 1))},
        {"y0": np.ones(1, np.float32)},
        {"params": {k: np.float64(2)}},
        {"params": {"k": 2}},
        {"params": {k: np.array([1.0, 2.0])}},
        {"t_span": (0, 2)},
        {"t_eval": [0.25, 1]},
        {"t_eval": np.array([0.5, 1])},
        {"rtol": 1e-4},
        {"atol": np.array([1e-3])},
    ],
    ids=str,
)
def test_a_second_solve_is_that_of_a_fresh_start(change):
    oc.solve(DECAY, **FIRST)
    second = oc.solve(DECAY, **FIRST | change)
    oc.solve(DECAY, **FIRST | {"max_steps": 999})
    fresh = oc.solve(DECAY, **FIRST | change)
    for name in ("t", "y", "t_final", "y_final"):
        np.testing.assert_array_equal(getattr(second, name), getattr(fresh, name), strict=True)
    np.testing.assert_array_equal(second[k * x], fresh[k * x])


def test_what_the_user_holds_is_not_kept():
    times, params = np.array([0.5, 1.0]), {k: 1.0}
    given = FIRST | {"t_eval": times, "params": params}
    solutions = [oc.solve(DECAY, **given) for _ in range(2)]
    params[k] = 2.0
    assert solutions[1][k] == pytest.approx([1, 1])
    for solution in solutions:
        solution.t[:] = 0
    assert oc.solve(DECAY, **given).y[:, 0] == pytest.approx(np.exp([-1, -2]))
    times[0] = 0.25
    assert oc.solve(DECAY, **given).y[:, 0] == pytest.approx(np.exp([-0.5, -2]))


def test_a_repeated_solve_still_fails_and_refuses():
    oc.solve(DECAY, **FIRST)
    with pytest.raises(oc.SolverError, match="y0 is not finite"):
        oc.solve(DECAY, **FIRST | {"y0": [np.nan]})
    with pytest.raises(ValueError, match="k has no value"):
        oc.solve(DECAY, **FIRST | {"params": {}})
