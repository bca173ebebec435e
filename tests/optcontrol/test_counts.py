"""`stats.evaluations` against a callable that counts its own calls."""

import numpy as np
import pytest
import torch

import optcontrol as oc


@pytest.fixture(autouse=True)
def _without_autograd():
    with torch.no_grad():
        yield


class Reactions:
    """Stiff, with a component that starts at zero."""

    calls = 0

    def __call__(self, t, y):
        self.calls += 1
        return -300 * (y - y.mean(-1)[..., None]) - y**3


def start(library, *shape):
    return library.asarray(np.linspace(0, 1, np.prod(shape)).reshape(shape))


@pytest.mark.parametrize("library", [np, torch])
@pytest.mark.parametrize(
    "options",
    [
        {"method": "auto", "rtol": 1e-5},
        {"method": "dop853", "t_eval": [0.1, 1.7], "rtol": 1e-3, "max_step": 0.2},
        {"method": "radau5", "rtol": 1e-4, "dense": True},
        {"method": "radau5", "rtol": 1e-4, "jacobian": "differences", "breakpoints": [1.0]},
        {"method": "rodas4", "rtol": 1e-4, "events": lambda t, y: y[0] - 0.2},
        {"method": "backward_euler", "dt": 0.5},
        {"method": "gauss4", "rtol": 1e-2},
        {"method": "scipy:Radau", "rtol": 1e-3},
    ],
    ids=lambda options: options["method"],
)
def test_every_call_of_the_field_is_counted(options, library):
    field = Reactions()
    stats = oc.solve(field, (0, 3), start(library, 4), backend=library.__name__, **options).stats
    assert stats.evaluations == field.calls


@pytest.mark.parametrize("library", [np, torch])
@pytest.mark.parametrize(("shape", "batch_dims"), [((700,), 0), ((3, 4), 1)])
def test_matrix_free_products_and_batches_are_counted(shape, batch_dims, library):
    field, options = (
        Reactions(),
        {"method": "radau5", "backend": library.__name__, "batch_dims": batch_dims},
    )
    stats = oc.solve(field, (0, 1), start(library, *shape), rtol=1e-3, **options).stats
    assert np.max(stats.evaluations) == field.calls
    assert np.all(stats.jacobian_evaluations >= stats.jacobians)


def test_nfev_leaves_out_the_calls_for_jacobians_as_in_scipy():
    field = Reactions()
    result = oc.solve_ivp(field, (0, 1), start(np, 40), "Radau")
    assert result.backend == "numpy"
    assert 0 < result.nfev <= field.calls - 40
