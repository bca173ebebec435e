"""`check_law` passes true certificates, and shrinks the failure of false ones."""

import math

import pytest
import sympy as sp
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import learning_laws as ll
import optcontrol as oc
from learning_laws import testing

t = sp.Symbol("t")
q = sp.Function("q")(t)
DAMPED, GROWING = ll.damped_action().law(), ll.growing_action(theta=4).law()
PULSED = ll.damped_action(1, 0.1, lambda t, q: (1 + sp.cos(sp.pi * t) / 2) * ll.V(t, q)).law()
CUBIC = ll.Action(q.diff(t) ** 2 / 2 - ll.V(t, q), [q], t**3).law()


@pytest.mark.parametrize(
    ("law", "method", "dt"),
    [
        (DAMPED, "rk4", 0.5),
        (GROWING, "exponential_euler", 1),
        (ll.damped_action(friction=0).law(), "imex_euler", 1),
        (ll.damped_action(hessian_damping=0.5).law(), "imex_euler", 0.5),
        # The step is singular.
        (ll.decaying_action(epsilon=0.1).law(), "imex_euler", 0.1),
        # The pendulum's pull is explicit in a step, and the spring's implicit.
        (ll.damped_action(1, 1, lambda t, q: ll.V(t, q) + q**2 - sp.cos(q)).law(), "imex_euler", 1),
        (PULSED, "imex_euler", 0.3),
    ],
)
def test_the_certificates_of_laws_hold(law, method, dt):
    testing.check_law(law, method, dt, examples=2)


@settings(max_examples=3, deadline=None, derandomize=True, database=None)
@given(testing.actions(), st.sampled_from(["imex_euler", "exponential_euler", "heun"]))
def test_the_certificates_of_drawn_actions_hold(action, method):
    testing.check_law(action.law(), method, 0.5, examples=1)


@pytest.mark.parametrize(
    ("law", "dt", "certificate", "says"),
    [
        (GROWING, 1, GROWING.stability(), "curvature 2 the certificate says unstable"),
        (GROWING, 1, 2.41, "curvature 2.40759 the certificate says stable"),
        (DAMPED, 1, lambda k: True, "curvature 10 the certificate says stable"),
        (DAMPED, 0.1, lambda k: "marginal", "curvature 1 the certificate says marginal"),
        (PULSED, 0.5, PULSED.stability(None, "imex_euler", 0.5, at=0), "certificate says stable"),
    ],
)
def test_a_wrong_certificate_fails_on_one_weight_with_code_that_reproduces_it(
    law, dt, certificate, says
):
    with pytest.raises(AssertionError, match=says) as caught:
        testing.check_law(law, dt=dt, certificate=certificate, examples=3)
    names = {}
    with pytest.raises(AssertionError, match=says):
        exec(str(caught.value).split("run this:")[1], names)
    assert len(names["loss"].curvatures) == 1
    assert names["law"].equations == law.equations


def test_a_failure_that_needs_two_weights_shrinks_to_them():
    class Faulty(oc.Stepper):
        """Euler's method on one weight and its copy at rest, but three times as far on more."""

        traits = oc.Traits(order=1)

        def step(self, f, t, y, dt):
            several = isinstance(y, torch.Tensor) and y.numel() > 2
            return y + (3 if several else 1) * dt * f(t, y)

    flow = ll.Law([q.diff(t) + ll.V(t, q).diff(q)], [q])
    with pytest.raises(AssertionError, match=r"curvatures=\(1.0, 1.0\), angle=0.0"):
        testing.check_law(flow, Faulty(), dt=1, certificate=2)


def test_certificates_of_ones_own_that_are_right():
    testing.check_law(DAMPED, dt=1, certificate=8, examples=1)  # 2 (2 + a dt) / dt²
    late = CUBIC.stability(method="imex_euler", dt=0.5, at=sp.oo)
    testing.check_law(CUBIC, dt=0.5, t0=1e9, certificate=late, examples=1)


@settings(max_examples=10, deadline=None, derandomize=True, database=None)
@given(testing.quadratic_losses(max_size=4))
def test_a_drawn_loss_has_its_curvatures(loss):
    hessian = torch.autograd.functional.hessian(loss, torch.ones(len(loss.curvatures)).double())
    assert torch.linalg.eigvalsh(hessian).tolist() == pytest.approx(sorted(loss.curvatures))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: testing.check_law(CUBIC), "undetermined at every curvature.*at=sp.oo"),
        (lambda: testing.check_law(DAMPED, examples=0), "at least 1"),
        (lambda: testing.check_law(DAMPED, certificate=math.nan), "negative or NaN"),
        (lambda: testing.check_law(DAMPED, certificate=lambda k: "fine"), "A verdict is"),
        (lambda: testing.check_law(ll.damped_action(sp.Symbol("m")).law()), "no value for"),
        (lambda: testing.assert_verdict(DAMPED, testing.QuadraticLoss((1,)), {2: True}), "name"),
    ],
)
def test_bad_questions_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
