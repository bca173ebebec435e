"""Devices that lack float64, as Apple's MPS does."""

import numpy as np
import pytest
import sympy as sp
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

import learning_laws as ll
import optcontrol as oc
import optical_flow as of

x, v, t, k = sp.symbols("x v t k")


class NoDoubles(TorchFunctionMode):
    """The CPU as such a device. Only what was put on "cpu" by name counts as on the host."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result, given = func(*args, **(kwargs or {})), tree_leaves((args, kwargs))
        if func.__name__ == "cpu":
            result = result.clone()
        tensors = [a for a in given if torch.is_tensor(a)]
        named = func.__name__ == "cpu" or any(isinstance(a, str) and a == "cpu" for a in given)
        moved = any(isinstance(a, torch.device) for a in given)
        on_host = named or (tensors and not moved and all(hasattr(a, "on_host") for a in tensors))
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            if on_host:
                tensor.on_host = True
            elif tensor.dtype in (torch.float64, torch.complex128):
                raise TypeError("This device does not support float64.")
        return result


def assert_same(compute, tolerance=1e-4):
    with NoDoubles():
        found = compute()
    np.testing.assert_allclose(found.detach(), compute().detach(), atol=tolerance)


@pytest.mark.parametrize("method", ["auto", "radau5"])
def test_a_callable_with_outputs_an_event_and_a_gradient(method):
    def compute():
        y0 = torch.tensor([1.0, 2.0], requires_grad=True)
        options = {"t_eval": [0.3, 1], "dense": True, "events": lambda t, y: y[0] - 0.95}
        solution = oc.solve(lambda t, y: t.cos() - y**3, (0, 1), y0, method=method, **options)
        (slope,) = torch.autograd.grad(solution.y.sum() + solution(0.5).sum(), y0)
        return torch.cat([solution.y_final, slope])

    assert_same(compute, 1e-3)


@pytest.mark.parametrize(
    ("backend", "y0"), [("torch", [1.0, 0.0]), ("auto", [[1.0, 0.0], [2.0, 0.0]])]
)
def test_a_symbolic_system_with_switches_and_a_parameter(backend, y0):
    system = oc.ODE({x: v, v: -k * x - sp.Abs(v) * v + sp.Heaviside(t - 1.1)}, time=t)

    def compute():
        stiffness = torch.tensor(2.0, requires_grad=True)
        given = torch.tensor(y0)
        end = oc.solve(system, (0, 3), given, params={k: stiffness}, backend=backend).y_final
        return torch.cat([end.ravel(), torch.autograd.grad(end.sum(), stiffness)[0][None]])

    assert_same(compute, 1e-3)


def test_a_step_from_a_time_on_the_device():
    assert_same(lambda: oc.step(lambda t, y: t * y, torch.tensor(1.0), torch.ones(2), 0.1))


def test_rows_with_times_of_their_own_are_refused():
    with NoDoubles(), pytest.raises(ValueError, match="without batch_dims"):
        oc.solve(lambda t, y: -y, (0, 1), torch.ones(3, 2), batch_dims=1)


@pytest.mark.parametrize("method", ["imex_euler", "rk4"])
def test_the_optimizer(method):
    law = ll.damped_action(mass=1, friction=2).law()

    def compute():
        weights = torch.ones(3, requires_grad=True)
        optimizer = ll.LawOptimizer([weights], law, method=method)
        optimizer.step(lambda: weights.square().sum().backward())
        return weights

    assert_same(compute)


@pytest.mark.parametrize("learner", [of.FlowLearner, of.PaperLearner])
def test_the_flow_learners(learner):
    images = [frame.image for frame in of.translation_stream(frames=2, size=(24, 16))]

    def compute():
        step = learner(device="cpu").step
        return torch.tensor([step(image) for image in images][-1])

    assert_same(compute)
