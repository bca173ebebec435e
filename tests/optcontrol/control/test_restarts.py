"""Paths that pass every local test and are still wrong."""

import numpy as np
import pytest
import sympy as sp

import optcontrol as oc

t, x, y, u, w = sp.symbols("t x y u w")


@pytest.mark.parametrize(
    ("running", "terminal", "least"),
    [
        (u**2 - 2 * abs(u), 0, -1),
        (u**2 - 2 * abs(x), 0, -1 / 3),
        (u**2, -2 * abs(x), -1),
        (u**3, 0, -8),
        (0, x**3, -8),
        (x**2 - sp.log(1 - 1e4 * u**2), 0, 0),
        (u**2 + x**2, 0, 0),
    ],
)
def test_a_kink_or_an_inflection_at_the_guess_is_no_minimum(running, terminal, least):
    problem = oc.ControlProblem(
        {x: u}, [u], running, terminal, initial=[0], t_span=(0, 1), bounds={u: (-2, 2)}
    )
    assert oc.optimize(problem).cost == pytest.approx(least, abs=1e-6)


def test_an_inflection_with_a_way_down_is_not_optimal():
    problem = oc.ControlProblem({x: u}, [u], u**3, initial=[0], t_span=(0, 1))
    assert not oc.optimize(problem, on_failure="status").success


def test_a_minimum_among_nearby_controls_alone_is_not_optimal():
    problem = oc.ControlProblem({x: u}, [u], u**2 + u**3 / 5, initial=[0], t_span=(0, 1))
    with pytest.raises(oc.SolverError, match="Hamiltonian has no minimum"):
        oc.optimize(problem)
    assert oc.optimize(problem.replace(bounds={u: (-4, 4)})).cost == pytest.approx(0)


def test_one_control_on_a_kink_is_moved_off_it():
    cost = u**2 - 2 * abs(u) + w**2
    problem = oc.ControlProblem(
        {x: u, y: w}, [u, w], cost, initial=[0, 0], final={y: 2}, t_span=(0, 1)
    )
    assert oc.optimize(problem).cost == pytest.approx(3, abs=1e-6)


@pytest.mark.parametrize("width", [0.003, 0.01])
def test_a_brief_obstacle_is_not_stepped_over(width):
    """The path runs straight to the peak of 1, but for its rounded top, and stays there."""
    floor = 2 * sp.exp(-(((t - 3.33) / width) ** 2)) - 1
    problem = oc.ControlProblem(
        {x: u}, [u], u**2, initial=[0], t_span=(0, 10), constraints=[x >= floor], time=t
    )
    best = oc.optimize(problem)
    assert best.cost == pytest.approx(1 / 3.33, rel=1e-4)
    assert best.evaluate(x - floor, np.linspace(3.3, 3.36, 999)).min() > -1e-5


def test_a_free_initial_value_starts_from_its_guess():
    x, u = sp.symbols("x u")
    for well in (-1, 1):
        problem = oc.ControlProblem(
            {x: u},
            [u],
            running_cost=u**2 + (x**2 - 1) ** 2,
            initial={x: oc.Free(guess=0.8 * well)},
            t_span=(0, 1),
        )
        assert oc.optimize(problem)[x][0] == pytest.approx(well, abs=1e-4)


def unstable(running, end, rate=x, start=1, **stated):
    return oc.ControlProblem(
        {x: rate + u}, [u], running, initial=[start], t_span=(0, end), time=t, **stated
    )


@pytest.mark.parametrize(
    "problem",
    [
        unstable(u**2, 30),
        unstable(u**2, 1000),
        unstable(u**2, 60, bounds={x: (0, None)}),
        unstable(u**2 + sp.exp(-3 * t) * x**2, 40),
        unstable(-u, 40, bounds={u: (-2, 0)}),
        unstable(abs(u), 40, bounds={u: (-2, 2)}),
        oc.ControlProblem(
            {y: 2 * y + w + 1, x: x + u}, [u, w], u**2 + w**2 + y**2, initial=[1, 1], t_span=(0, 40)
        ),
    ],
)
def test_a_state_that_is_held_down_for_no_gain_is_no_optimum(problem):
    with pytest.raises(oc.SolverError, match="holds the unstable state x down for no gain"):
        oc.optimize(problem)


def test_such_a_state_is_let_go_where_it_comes_to_rest():
    best = oc.optimize(unstable(u**2, 40, x - x**3, 0.1, bounds={x: (-2, 2)}))
    assert (best.cost, *best.state(40)) == pytest.approx((0, 1), abs=1e-6)


@pytest.mark.parametrize(
    ("problem", "least"),
    [
        (unstable(u**2 + 1e-8 * x**2, 100), 2),
        (unstable(u**2, 100, bounds={x: (None, 10)}), 2),
        (unstable(u**2 + x**4, 100), (8**0.5 - 1) * 2 / 3 + 1),  # V′ = 2x + 2x √(1 + x²)
    ],
)
def test_a_state_that_is_held_down_for_a_reason_stays_so(problem, least):
    assert oc.optimize(problem).cost == pytest.approx(least, rel=1e-7)
