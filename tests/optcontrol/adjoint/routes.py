"""Taking a gradient by each route."""

import numpy as np
import torch

import optcontrol as oc


def leaf(value):
    return torch.tensor(value, dtype=torch.float64, requires_grad=True)


def gradient(route, system, span, y0, params, loss, **options):
    y0, params = leaf(y0), {key: leaf(value) for key, value in params.items()}
    sol = oc.solve(system, span, y0, params=params, gradient=route, **options)
    parts = torch.autograd.grad(loss(sol), [y0, *params.values()], materialize_grads=True)
    return torch.cat([part.ravel() for part in parts]).numpy()


def assert_close(found, expected, tolerance):
    assert np.linalg.norm(found - expected) <= tolerance * np.linalg.norm(expected)


def assert_routes_agree(*arguments, tolerance=1e-7, **options):
    found, expected = (gradient(route, *arguments, **options) for route in ("adjoint", "forward"))
    assert_close(found, expected, tolerance)


def squares(sol):
    return sol.y.square().nansum()


def took_adjoint(sol):
    return sol.stats.gradient == "adjoint"
