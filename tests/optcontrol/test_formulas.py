"""`Function`, `calculus`, and the other names that libraries on top of this one use."""

import math
import os
import pickle

import numpy as np
import pytest
import sympy as sp
import torch
from scipy import special

import optcontrol as oc
from optcontrol import arguments

t, x, y = sp.symbols("t x y")
z = sp.Function("z")(t)


def test_values_broadcast_and_a_list_adds_the_last_axis():
    a, b = np.linspace(0, 1, 4)[:, None], np.array([1.0, 2.0, 3.0])
    function = pickle.loads(pickle.dumps(oc.Function([sp.sin(x) * y, x, 2], [x, y])))
    expected = np.stack(np.broadcast_arrays(np.sin(a) * b, a, 2), -1)
    np.testing.assert_allclose(function(a, b), expected)
    np.testing.assert_allclose(function(torch.tensor(a), b), expected)
    assert oc.Function(x, [x, y])(a, b).shape == (4, 3)
    assert oc.Function(sp.Matrix([t, z**2]), [t, z])(2, 3).tolist() == [2, 9]
    assert oc.Function([], [x])(b).shape == oc.Function([], [x])(torch.ones(3)).shape == (3, 0)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_an_update_reads_the_old_values_and_writes_nothing_else(dtype):
    step = oc.Function([y + t * sp.sin(x), sp.gamma(x) * z, x > 1], [x, y, z, t])
    old = np.random.default_rng(0).uniform(0.5, 2, (3, 200)).astype(dtype)
    new, pieces = old.copy(), [slice(1, 1), slice(2, 3), slice(4, 36), slice(37, 198)]
    step.update([tuple(new[:, piece]) for piece in pieces], [0.1])
    expected, (a, b, c) = old.copy(), old
    for piece in pieces:
        expected[:, piece] = np.array([b + 0.1 * np.sin(a), special.gamma(a) * c, a > 1])[:, piece]
    np.testing.assert_allclose(new, expected, rtol=4 * np.finfo(dtype).eps)


def test_the_largest_value_sees_every_entry_and_any_nan():
    root, groups = oc.Function(z * sp.sqrt(x), [x, z]), [(np.ones(5, np.float32),), (np.ones(75),)]
    for (array,) in groups:
        for k in (0, -1):
            array[k] = 4
            assert root.largest(groups, [3]) == 6
            array[k] = -1
            assert np.isnan(root.largest(groups, [3]))
            array[k] = 1
    assert root.largest(groups, [-1]) == root.largest([], [1]) == 0


@pytest.mark.parametrize(
    ("arrays", "error", "message"),
    [
        ([np.ones(3)], ValueError, "a value for each"),
        ([np.ones(3), np.ones(4)], ValueError, "one shape"),
        ([np.ones(3), np.ones(3, np.float32)], ValueError, "one dtype"),
        ([np.ones(3, int), np.ones(3, int)], TypeError, "float32 or float64"),
        ([np.ones(3), np.ones(6)[::2]], ValueError, "contiguous"),
        ([np.frombuffer(bytes(24)), np.ones(3)], ValueError, "writeable"),
    ],
)
def test_an_update_names_what_is_wrong_with_its_arrays(arrays, error, message):
    with pytest.raises(error, match=message):
        oc.Function(x + y, [x, y]).update([arrays])


def test_tensors_keep_their_precision_and_gradient():
    weights = torch.tensor([-1.0, 4.0], requires_grad=True)
    root = sp.Piecewise((sp.sqrt(x), x > 0), (0, True))
    result = oc.Function(root * sp.log(1 + sp.exp(t)), [t, x])(200.0, weights)
    result.sum().backward()
    torch.testing.assert_close(result, torch.tensor([0.0, 400.0]))
    torch.testing.assert_close(weights.grad, torch.tensor([0.0, 50.0]))


def test_outside_the_domain_there_is_no_warning():
    np.testing.assert_equal(oc.Function([sp.log(x - 1), 1 / x], [x])(0), [np.nan, np.inf])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: oc.Function(x + y, [x]), ValueError, "y has no value"),
        (lambda: oc.Function(x, [x, x]), ValueError, "listed twice"),
        (lambda: oc.Function(x, [x])(1, 2), TypeError, "but got 2"),
        (lambda: oc.Function(x, [x])(1j), TypeError, "complex"),
        (lambda: oc.calculus.switching_times(abs(t - x), t, (0, 1)), ValueError, "not on x"),
        (lambda: oc.stability_limit(np.abs, np.zeros(1)), ValueError, "positive"),
        (lambda: arguments.span_ends((0, 1, 2)), ValueError, "pair"),
    ],
)
def test_bad_input_names_its_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_derivatives_are_real_and_hold_no_impulses():
    assert oc.calculus.gradient(abs(x) * y, [x, y, t]) == [y * sp.sign(x), abs(x), 0]
    assert oc.calculus.derivative(x * sp.Heaviside(x - 1), x) == sp.Heaviside(x - 1)
    assert oc.calculus.growth_rate(oc.calculus.Jet([z]), t**3) == 3 / t


def test_jumps_are_told_from_kinks_and_located():
    expression = sp.floor(t) * abs(x) + sp.Max(y, 0)
    assert oc.calculus.may_jump(expression, [t])
    assert not oc.calculus.may_jump(expression, [x, y])
    times = oc.calculus.switching_times(sp.sign(sp.sin(t)) + abs(t - 1), t, (0.5, 7))
    assert times == pytest.approx([1, math.pi, 2 * math.pi])
    assert oc.calculus.switching_times(sp.Heaviside(t - 9), t, (0, 1)).size == 0


def test_the_stability_limit_of_eulers_method():
    assert oc.stability_limit(lambda h: abs(1 - 50 * h), np.array([50])) == pytest.approx(0.04)
    assert oc.stability_limit(lambda h: 1 / (1 + h), np.ones(1)) == math.inf


def test_conditions_bring_their_own_jacobian():
    final = oc.Conditions(lambda y: y[:1] ** 3 - 8, lambda y: np.array([[3 * y[0] ** 2, 0]]))
    line = oc.solve_bvp(lambda t, y: np.array([y[1], 0]), (0, 1), {0: 0}, final, guess=[1.0, 1.0])
    assert line(0.5) == pytest.approx([1, 2])


def test_arguments_are_read_as_solve_reads_them():
    mixed = [torch.tensor(1.0, requires_grad=True), 2]
    assert arguments.as_array(mixed).requires_grad
    np.testing.assert_array_equal(arguments.to_host(mixed), [1.0, 2.0], strict=True)
    assert arguments.span_ends((0, torch.tensor(2))) == (0.0, 2.0)
    assert 1 <= arguments.available_cores() <= os.cpu_count()


def test_things_are_named_as_the_user_wrote_them():
    assert arguments.label(oc.get_stepper("rk4")) == "rk4"
    assert "Did you mean 'euler'?" in arguments.unknown("method", "Eular", ["rk4", "euler"])
    assert list(map(oc.calculus.name_of, [x, z])) == ["x", "z"]
