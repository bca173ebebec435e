"""Gamma and Bessel functions in control and boundary-value problems, against scipy's."""

import numpy as np
import pytest
import sympy as sp
from scipy import integrate, special

import optcontrol as oc

t, x, v, u = sp.symbols("t x v u")
GAIN = sp.gamma(x) + sp.besselj(0, x)


def gain(y):
    return special.gamma(y) + special.j0(y)


@pytest.mark.parametrize("transcription", ["shooting", "collocation"])
def test_optimize(transcription):
    """In the coordinate ∫ dx/gain the control is the speed, which is best kept constant."""
    problem = oc.ControlProblem(
        {x: GAIN * u}, [u], u**2, initial={x: 1}, final={x: 3}, t_span=(0, 1)
    )
    distance = integrate.quad(lambda y: 1 / gain(y), 1, 3)[0]
    best = oc.optimize(problem, transcription=transcription)
    assert best.cost == pytest.approx(distance**2, rel=1e-6)


def test_solve_hjb():
    """The best path goes down at full speed."""
    problem = oc.ControlProblem({x: GAIN * u}, [u], 0, x, t_span=(0, 0.2), bounds={u: (-1, 1)})
    value = oc.solve_hjb(problem, {x: (0.5, 3, 101)}, widen=False)
    starts = np.linspace(1.5, 2.5, 5)
    ends = integrate.solve_ivp(lambda _, y: -gain(y), (0, 0.2), starts, rtol=1e-10).y[:, -1]
    np.testing.assert_allclose(value(0, starts[:, None]), ends, atol=1e-5)


def test_solve_bvp():
    exact = 2 + sp.sin(t)
    system = oc.ODE({x: v, v: GAIN - GAIN.subs(x, exact) - sp.sin(t)}, time=t)
    ends = {x: 2}, [sp.gamma(x) - special.gamma(2 + np.sin(1))]
    sol = oc.solve_bvp(system, (0, 1), *ends, guess={x: 2.5, v: 0})
    np.testing.assert_allclose(sol[x], 2 + np.sin(sol.t), atol=1e-7)
