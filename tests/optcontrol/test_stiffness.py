"""When `auto` hands a row to its stiff method."""

import numpy as np
import pytest

import optcontrol as oc


def spiral(t, y, damping):
    x, v = y - 1
    return [-damping * x + v, -x - damping * v]


@pytest.mark.parametrize("rtol", [1e-3, 1e-6, 1e-8])
@pytest.mark.parametrize(
    ("field", "params", "rest"),
    [
        (lambda t, y: [1 - y[0] * y[1], y[0] * y[1] - 2 * y[1]], {}, [2, 0.5]),
        (lambda t, y: [y[0] * (1 - y[0] / 5 - y[1]), y[1] * (y[0] - 1)], {}, [1, 0.8]),
        *((spiral, {"damping": damping}, [1, 1]) for damping in (1.0, 0.2, 0.05)),
    ],
)
def test_a_spiral_into_equilibrium_takes_few_steps(field, params, rest, rtol):
    solution = oc.solve(field, (0, 1e9), [1.5, 1], params=params, rtol=rtol)
    assert solution.y_final == pytest.approx(rest, rel=rtol)
    assert solution.stats.steps < 2000


@pytest.mark.parametrize("rtol", [1e-2, 1e-3, 1e-6, 1e-8])
@pytest.mark.parametrize("frequency", [0.01, 1.0, 100.0])
def test_an_oscillation_that_matters_stays_explicit(frequency, rtol):
    def oscillator(t, y):
        return [y[1], -(frequency**2) * y[0]]

    def van_der_pol(t, y):
        return frequency * np.array([y[1], (1 - y[0] ** 2) * y[1] - y[0]])

    for field in (oscillator, van_der_pol):
        assert len(oc.solve(field, (0, 1000 / frequency), [2, 0], rtol=rtol).stats.methods) == 1
