"""How often a solve on tensors reads them, which on a GPU makes the host wait."""

import pytest
import sympy as sp
import torch

import optcontrol as oc
from optical_flow.replay import Synchronizations

x, v = sp.symbols("x v")
SMOOTH = oc.ODE({x: v, v: (1 - x**2) * v - x})
GUARDED = oc.ODE({x: v, v: -x - sp.tanh(x)})
ONE, BATCH = [2.0, 0.0], [[2.0, 0.0], [1.0, 0.0]]


@pytest.mark.parametrize(
    ("system", "y0", "options", "most"),
    [
        (SMOOTH, ONE, {"method": "rk4", "dt": 0.1}, 1),
        (SMOOTH, ONE, {"method": "dopri5"}, 2),
        (SMOOTH, ONE, {}, 4),
        (GUARDED, ONE, {}, 4.5),
        (SMOOTH, BATCH, {"method": "rk4", "dt": 0.1}, 3),
        (SMOOTH, BATCH, {}, 6),
    ],
)
def test_reads_in_a_step(system, y0, options, most):
    y0 = torch.tensor(y0, dtype=torch.float64)
    with Synchronizations(y0.device) as waits:
        stats = oc.solve(system, (0, 10), y0, backend="torch", t_eval=[10], **options).stats
    attempts = torch.as_tensor(stats.steps + stats.rejected).max()
    assert 1 <= len(waits.calls) / attempts < most + 0.6
