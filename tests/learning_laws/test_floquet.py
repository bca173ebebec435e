"""Periodic laws, against Mathieu's characteristic values, closed forms and training."""

import math
import pickle

import numpy as np
import pytest
import sympy as sp
import torch
from scipy.optimize import brentq
from scipy.special import mathieu_a, mathieu_b

import learning_laws as ll

t = sp.Symbol("t")
q, x, y = (sp.Function(name)(t) for name in "qxy")


def periodic(gain=1, kernel=1, spring=0):
    """q̈ + (ḣ/h) q̇ + spring · q + gain · V_q = 0."""
    return ll.Action((q.diff(t) ** 2 - spring * q**2) / 2 - gain * ll.V(t, q), [q], kernel).law()


@pytest.mark.parametrize("depth", [1, 5])
def test_the_verdict_changes_at_mathieus_characteristic_values(depth):
    stability = periodic(spring=-2 * depth * sp.cos(2 * t)).stability()
    assert (stability.period, stability.verdict) == (math.pi, "undetermined")
    for order in range(3):
        low, high = mathieu_a(order, depth), mathieu_b(order + 1, depth)
        verdicts = [stability.verdict_at(k + e) for k in (low, high) for e in (-1e-6, 1e-6)]
        assert verdicts == ["unstable", "marginal", "marginal", "unstable"]
        assert stability.verdict_at(high) == "unstable"  # in proportion to time
    assert stability.max_curvature == pytest.approx(mathieu_b(2, depth))


@pytest.mark.parametrize(
    "gain",
    [
        sp.Piecewise((9, sp.Mod(t, 2) < 1), (1, True)),
        5 + 4 * sp.sign(sp.sin(sp.pi * t)),
        5 + 4 * (-1) ** sp.floor(t),
    ],
)
def test_meissners_equation(gain):
    def half_trace(k):
        a, b = 3 * np.sqrt(k), np.sqrt(k)
        return np.cos(a) * np.cos(b) - (3 + 1 / 3) / 2 * np.sin(a) * np.sin(b)

    law = periodic(gain)
    for k in (0.2, 0.7):
        found = law.stability(k).multipliers
        np.testing.assert_allclose([found.sum() / 2, found.prod()], [half_trace(k), 1], rtol=1e-9)
    edge = brentq(lambda k: half_trace(k) + 1, 0.2, 0.7)
    assert law.stability().max_curvature == pytest.approx(edge, rel=1e-8)
    assert law.stability(math.pi**2).verdict == "marginal"  # M = I


def test_a_resonance_far_narrower_than_the_samples_is_found():
    limit = periodic(1 + sp.cos(t) / 10_000).stability().max_curvature
    assert limit == pytest.approx((1 - 1 / 20_000) / 4, rel=1e-7)
    assert periodic(1 + sp.cos(t) / 2, sp.exp(t)).stability().max_curvature == math.inf


def test_frozen_coefficients_can_say_the_opposite():
    law = periodic(1 + sp.cos(t) / 2, sp.exp(t / 10))
    assert {law.stability(0.25, at=now).verdict for now in range(7)} == {"stable"}
    stability = pickle.loads(pickle.dumps(law.stability(0.25)))
    assert stability.verdict == "unstable"
    assert stability.multipliers.prod() == pytest.approx(math.exp(-2 * math.pi / 10))


def test_multipliers_beyond_a_float():
    flow = ll.Law([q.diff(t) + (1 + 3 * sp.cos(t)) * ll.V(t, q).diff(q)], [q])
    assert np.log(flow.stability(100).multipliers) == pytest.approx(-200 * math.pi)
    assert [flow.stability(k).verdict for k in (1000, -1000)] == ["stable", "unstable"]


@pytest.mark.parametrize(("speed", "verdict"), [(0.9, "unstable"), (1.1, "marginal")])
def test_a_rotating_saddle_traps_above_its_critical_speed(speed, verdict):
    saddle = (x**2 - y**2) * sp.cos(2 * speed * t) / 2 + x * y * sp.sin(2 * speed * t)
    law = ll.Action((x.diff(t) ** 2 + y.diff(t) ** 2) / 2 - saddle, [x, y]).law()
    assert law.stability().verdict == verdict


@pytest.mark.parametrize(
    ("law", "period"),
    [
        (periodic(1 + sp.cos(t) ** 2), math.pi),
        (periodic(2 + sp.cos(0.4 * t + 1), sp.exp(sp.sin(0.6 * t))), 10 * math.pi),
        (periodic(kernel=sp.exp(t + abs(sp.Mod(t, 2) - 1))), 2),
        (periodic(3 + sp.cos(t) + sp.cos(sp.sqrt(2) * t)), None),
        (periodic(2 + sp.cos(t**2)), None),
        (periodic(1 + sp.floor(t)), None),
        (periodic(), None),
    ],
)
def test_periods(law, period):
    assert law.stability().period == (period and pytest.approx(period))


def test_a_law_that_becomes_periodic():
    law = periodic(1 + sp.cos(t) / 2, t**3 * sp.exp(t / 10))
    assert law.stability(0.25).verdict == "undetermined"
    assert [law.stability(k, at=sp.oo).verdict for k in (0.1, 0.25)] == ["stable", "unstable"]


@pytest.mark.parametrize("gain", [sp.tan(t) ** 2, 2 + sp.cos(t / 10**7)])
def test_a_period_that_cannot_be_integrated_gets_no_verdict(gain):
    stability = periodic(gain, sp.exp(t)).stability(1)
    assert (stability.verdict, stability.max_curvature) == ("undetermined", None)
    with pytest.raises(ValueError, match="cannot be integrated"):
        stability.multipliers  # noqa: B018


@pytest.mark.parametrize(
    ("method", "dt", "t0"),
    [("imex_euler", 0.7, 0), ("exponential_euler", math.pi / 2, 1), ("heun", 0.9, 0)],
)
def test_training_resonates_where_the_steps_multipliers_say(method, dt, t0):
    law = periodic(1 + sp.cos(t) / 2, sp.exp(t / 10 + sp.sin(t) / 10))
    stability = law.stability(method=method, dt=dt, t0=t0)
    curvatures = stability.max_curvature * np.array([0.97, 1.03])
    assert list(map(stability.verdict_at, curvatures)) == ["stable", "unstable"]
    weight, stiffness = torch.ones(2, dtype=torch.float64), torch.from_numpy(curvatures)
    optimizer, sizes = ll.LawOptimizer([weight], law, dt=dt, t0=t0, method=method), []
    for _ in range(250):
        optimizer.step(lambda: setattr(weight, "grad", stiffness * weight))
        sizes.append(abs(weight.numpy()))
    early, late = np.max(sizes[50:150], axis=0), np.max(sizes[150:], axis=0)
    assert late[0] < early[0]
    assert late[1] > early[1]


def test_steps_that_land_on_jumps_get_no_verdict():
    law = periodic(sp.Piecewise((1, sp.Mod(t, 2) < 1), (3, True)), sp.exp(t))
    steps = [(0.1, 0), (0.1, 0.03), (math.sqrt(0.011), 0)]
    verdicts = [law.stability(1, "imex_euler", dt, t0=t0).verdict for dt, t0 in steps]
    assert verdicts == ["undetermined", "stable", "stable"]


def test_steps_at_which_motion_grows_in_proportion_to_time():
    law = ll.damped_action(friction=0).law()
    verdicts = [law.stability(k, "imex_euler", 1).verdict for k in (0, 1e-8, 3.99, 4)]
    assert verdicts == ["unstable", "marginal", "marginal", "unstable"]
    twins = ll.damped_action(friction=0, weights=2).law()
    assert twins.stability(1, "gauss4", 1).verdict == "marginal"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: periodic().stability(1).multipliers, "not periodic"),
        (lambda: periodic(sp.cos(t)).stability().multipliers, "needs a number for k"),
        (lambda: periodic(sp.cos(t)).stability(1, "rk4", 1).max_step, "the time with at="),
        (lambda: periodic().stability(1, "rk4", 1, t0=math.nan), "t0 must be finite"),
    ],
)
def test_bad_questions_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
