"""`law.stability()` against closed forms and against simulation."""

import math
from itertools import pairwise

import matplotlib.pyplot as plt
import numpy as np
import pytest
import sympy as sp
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import learning_laws as ll
import optcontrol as oc

t = sp.Symbol("t")
q, w = sp.Function("q")(t), sp.Function("w")(t)
theta, r, gamma, k, eps, rho, nu = sp.symbols("theta r gamma k epsilon rho nu", positive=True)
GROWING = ll.growing_action(theta=4).law()
CUBIC = ll.Action(q.diff(t) ** 2 / 2 - ll.V(t, q), [q], kernel=t**3).law()
quick = settings(max_examples=25, deadline=None, derandomize=True, database=None)


def eighths(low, high):
    return st.integers(8 * low, 8 * high).map(lambda n: sp.Rational(n, 8))


def linear_law(*coefficients):
    """q⁽ⁿ⁾ + … + V_q = 0, from (aₙ₋₁, …, a₀)."""
    terms = (a * q.diff(t, n) for n, a in enumerate(reversed([1, *coefficients])))
    return ll.Law([sp.Add(*terms) + ll.V(t, q).diff(q)], [q])


def test_the_stable_region_of_equation_18():
    a2 = sp.Symbol("a2", positive=True)
    stability = ll.growing_action(theta, r * a2, a2, gamma).law().stability(k)
    limit = r * (theta - r) * (theta + r) * (2 * theta - r) / (4 * theta**2)
    assert sp.cancel(stability.max_curvature - limit * a2**2 / gamma) == 0
    assert stability.verdict == "undetermined"
    holds = sp.lambdify((theta, r, k), [x.subs({a2: 1, gamma: 1}) for x in stability.conditions])
    points = np.random.default_rng(0).uniform(0, [[4], [12], [2]], (3, 2000))
    expected = (points[1] < points[0]) & (points[2] < sp.lambdify((theta, r), limit)(*points[:2]))
    assert 50 < expected.sum() < 1000
    np.testing.assert_array_equal(np.all(holds(*points), axis=0), expected)


@pytest.mark.parametrize(
    ("law", "curvature", "verdict", "roots"),
    [
        (GROWING, 1 / 8, "stable", -2 + np.array([-(3**0.5), -(2**0.5), 2**0.5, 3**0.5])),
        (
            GROWING,
            105 / 64,
            "marginal",
            [x + y * 1j * 6**0.5 / 2 for x in (-4, 0) for y in (-1, 1)],
        ),
        (
            ll.decaying_action(0.1, 1, 3).law(),
            2,
            "unstable",
            5 + np.array([-(45**0.5), -(35**0.5), 35**0.5, 45**0.5]),
        ),
        (ll.damped_action(1, 2).law(), 1, "stable", [-1, -1]),
        (ll.damped_action(1, 2).law(), 0, "marginal", [-2, 0]),
        (ll.damped_action(1, 2).law(), -3, "unstable", [-3, 1]),
        (ll.damped_action(1, 0).law(), 2.25, "marginal", [-1.5j, 1.5j]),
        (ll.damped_action(1, 0).law(), 0, "unstable", [0, 0]),
        (linear_law(0, 2, 0, 0), 1, "unstable", [-1j, -1j, 1j, 1j]),
        (ll.damped_action(1, sp.sqrt(8)).law(), 1, "stable", [-(2**0.5) - 1, 1 - 2**0.5]),
    ],
)
def test_roots_and_verdicts(law, curvature, verdict, roots):
    stability = law.stability(curvature)
    assert stability.verdict == verdict
    assert all(stability.conditions) == (verdict == "stable")
    np.testing.assert_allclose(stability.roots, roots, atol=1e-12)


@pytest.mark.parametrize(
    ("law", "verdict", "limit"),
    [
        (GROWING, "undetermined", 105 / 64),
        (ll.damped_action().law(), "stable", math.inf),
        (ll.damped_action(rho, nu).law(), "stable", math.inf),
        (ll.damped_action(friction=0).law(), "marginal", math.inf),
        (linear_law(0, 1, 0, 0), "undetermined", 1 / 4),
        (linear_law(3, 2, -1), "undetermined", 7),
        (ll.decaying_action(1e-4).law(), "unstable", 0),
        (ll.decaying_action(eps, rho, nu).law(), "unstable", 0),
    ],
)
def test_a_verdict_on_every_curvature(law, verdict, limit):
    stability = law.stability()
    assert stability.verdict == verdict
    assert float(stability.max_curvature) == limit


def test_conditions_are_written_as_bounds():
    assert GROWING.stability(k).conditions == [k < sp.Rational(105, 64)]
    free = sp.Symbol("c")
    assert GROWING.stability(free).conditions == [free < sp.Rational(105, 64), free > 0]
    climbing = ll.damped_action(potential=lambda t, q: r * q**2 / 2 - ll.V(t, q)).law()
    assert climbing.stability().max_curvature == r


def test_the_polynomial_of_equation_23():
    stability = ll.decaying_action(eps, rho, nu).law().stability(k)
    u = stability.s * (eps * stability.s - 1)
    assert sp.expand(stability.polynomial * eps**2 * rho - (rho * u**2 - nu * u + k)) == 0
    assert ll.decaying_action(0.01).law().stability(1).roots.sum() == pytest.approx(200)


def test_coefficients_that_vary_decide_nothing_until_they_are_frozen():
    stability = CUBIC.stability(1)
    assert (stability.verdict, stability.max_curvature) == ("undetermined", None)
    with pytest.raises(ValueError, match="needs a number for t"):
        stability.roots  # noqa: B018
    assert CUBIC.stability(1, "rk4", 0.1).verdict == "undetermined"
    np.testing.assert_allclose(CUBIC.stability(2, at=1).roots, [-2, -1])
    verdicts = [CUBIC.stability(1, at=at).verdict for at in (-1, 0, 1, math.inf)]
    assert verdicts == ["unstable", "undetermined", "stable", "marginal"]


def test_a_written_potential_sets_its_own_curvature():
    law = ll.damped_action(potential=lambda t, q: (q**2 - 1) ** 2).law()
    verdicts = [law.stability(at=at).verdict for at in (None, {q: 0}, {q: 1})]
    assert verdicts == ["undetermined", "unstable", "stable"]
    tracking = ll.growing_action(potential=lambda t, q: (q - sp.sin(t)) ** 2 / 2).law()
    assert tracking.stability().verdict == "stable"
    assert tracking.stability(method="euler", dt=1).verdict == "unstable"


def test_a_nonlinear_law_is_judged_near_rest():
    law = ll.Action(sp.sqrt(1 + q.diff(t) ** 2) - ll.V(t, q), [q], kernel=sp.exp(3 * t)).law()
    np.testing.assert_allclose(law.stability(2).roots, [-2, -1])


def test_coordinates_that_share_a_frequency_do_not_resonate():
    kinetic = (q.diff(t) ** 2 + w.diff(t) ** 2) / 2
    assert ll.Action(kinetic - ll.V(t, q, w), [q, w]).law().stability().verdict == "marginal"
    coupled = ll.Action(kinetic - (q**2 + w**2) / 2 - k * q * w, [q, w], sp.exp(t)).law()
    verdicts = [coupled.subs(k, x).stability().verdict for x in (0.9, 1, 1.1)]
    assert verdicts == ["stable", "marginal", "unstable"]
    assert coupled.stability().max_curvature is None


def test_a_chain_of_coordinates_has_the_frequencies_of_a_string():
    xs = [sp.Function(f"x{i}")(t) for i in range(6)]
    springs = sum((a - b) ** 2 for a, b in pairwise([0, *xs, 0])) / sp.sqrt(8)
    stability = ll.Action(sum(x.diff(t) ** 2 for x in xs) / 2 - springs, xs).law().stability()
    assert stability.verdict == "marginal"
    frequencies = 2 * np.sin(np.arange(1, 7) * np.pi / 14) / 2**0.25
    np.testing.assert_allclose(np.sort(stability.roots.imag)[6:], frequencies)


def test_the_published_limits_of_one_gradient_a_step():
    limits = [
        GROWING.stability(method=m, dt=1).max_curvature for m in ("exponential_euler", "imex_euler")
    ]
    np.testing.assert_allclose(limits, [0.869, 2.398], atol=5e-4)


def test_the_limits_of_gradient_descent_and_momentum():
    flow = linear_law(0).stability(4, "euler", 0.1)
    assert (flow.max_curvature, flow.max_step) == pytest.approx((20, 0.5))
    heavy_ball = ll.damped_action(1, 2).law().stability(8, "imex_euler", 1e-3)
    assert (heavy_ball.max_curvature, heavy_ball.max_step) == pytest.approx((4.004e6, 1))
    assert linear_law(2, 0).stability(method="backward_euler", dt=1).max_curvature == math.inf


@pytest.mark.parametrize(
    ("law", "method", "dt"),
    [
        (GROWING, "imex_euler", 1),
        (GROWING, "exponential_euler", 1),
        (GROWING, "rk4", 0.5),
        (linear_law(1, 0), "euler", 0.8),
        (linear_law(3, 2, -1), "imex_euler", 1),
    ],
)
def test_training_diverges_within_one_percent_of_the_limit(law, method, dt):
    curvatures = law.stability(method=method, dt=dt).max_curvature * np.array([0.99, 1.01])
    verdicts = [law.stability(x, method, dt).verdict for x in curvatures]
    assert verdicts == ["stable", "unstable"]
    weight, stiffness = torch.ones(2, dtype=torch.float64), torch.from_numpy(curvatures)
    optimizer, sizes = ll.LawOptimizer([weight], law, dt=dt, method=method), []
    for _ in range(200):
        optimizer.step(lambda: setattr(weight, "grad", stiffness * weight))
        sizes.append(abs(weight.numpy()))
    early, late = np.max(sizes[50:100], axis=0), np.max(sizes[150:], axis=0)
    assert late[0] < early[0]
    assert late[1] > early[1]


def simulated_growth(system, params):
    """The exponential rate of the fastest-growing motion, between two late times."""
    count = len(system.states)
    options = {"params": params, "t_eval": [20, 40], "atol": 1e-200, "rtol": 1e-6}
    early, late = abs(oc.solve(system, (0, 40), np.eye(count) + 0.1, **options).y).max((1, 2))
    return math.log(late / early) / 20


SYMBOLIC = ll.growing_action(theta, r).law()
SYMBOLIC_SYSTEM = SYMBOLIC.subs(ll.V, lambda t, q: k * q**2 / 2).to_ode()
SYMBOLIC_CONDITIONS = SYMBOLIC.stability(k).conditions


@quick
@given(st.tuples(eighths(2, 5), eighths(0, 4).filter(bool), eighths(0, 2).filter(bool)))
def test_the_symbolic_conditions_agree_with_simulation(values):
    params = dict(zip((theta, r, k), values, strict=True))
    growth = simulated_growth(SYMBOLIC_SYSTEM, {x: float(v) for x, v in params.items()})
    assume(abs(growth) > 0.06)
    assert all(x.subs(params) for x in SYMBOLIC_CONDITIONS) == (growth < 0)


@quick
@given(st.lists(eighths(0, 3), min_size=1, max_size=4), eighths(-1, 3))
def test_the_verdict_on_any_linear_law_agrees_with_simulation(coefficients, curvature):
    names = sp.symbols(f"a:{len(coefficients)}")
    system = linear_law(*names).subs(ll.V, lambda t, q: k * q**2 / 2).to_ode()
    values = map(float, [*coefficients, curvature])
    growth = simulated_growth(system, dict(zip([*names, k], values, strict=True)))
    assume(abs(growth) > 0.06)
    assert linear_law(*coefficients).stability(curvature).verdict == (
        "stable" if growth < 0 else "unstable"
    )


def test_each_kind_of_region_is_drawn():
    _, axes = plt.subplots(1, 4)
    GROWING.stability(1).plot(ax=axes[0])
    GROWING.stability(1, "imex_euler", 1).plot(ax=axes[1])
    ll.growing_action(4, r).law().stability().plot({r: (0, 5), "k": (0, 4)}, ax=axes[2])
    ll.growing_action(4, r).law().stability(1).plot(ax=axes[3])
    plt.close()
    assert [ax.get_xlabel() for ax in axes] == ["Re $s$", "step", "$r$", "$r$"]
    for ax, inside, outside in ((axes[1], (1, 2.3), (1, 2.5)), (axes[2], (1, 1.6), (1, 1.7))):
        (region,) = ax.collections[0].get_paths()
        assert region.contains_points([inside, outside]).tolist() == [True, False]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: GROWING.stability(method="rk4"), "method and dt together"),
        (lambda: GROWING.stability(method="rk4", dt=0), "dt must be positive"),
        (lambda: GROWING.stability(method="verlet", dt=1), "positions and momenta"),
        (lambda: GROWING.stability(math.nan), "curvature must be real and finite"),
        (lambda: GROWING.stability(at={w: 1}), "takes the time and the coordinates"),
        (lambda: GROWING.stability().roots, "needs a number for k"),
        (lambda: GROWING.stability(1).max_step, "needs an integrator"),
        (lambda: SYMBOLIC.stability(1, "rk4", 1).max_curvature, "needs a number for r, theta"),
        (lambda: SYMBOLIC.stability().plot(), "one or two symbols"),
        (lambda: CUBIC.stability().plot(), "freeze them with at="),
        (lambda: GROWING.subs(ll.V, lambda t, q: q**2).stability(1), "its own potential"),
    ],
)
def test_bad_questions_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_loss_of_transformed_coordinates_gets_no_verdict():
    law = ll.damped_action(potential=lambda t, q: ll.V(t, 2 * q)).law()
    with pytest.raises(ValueError, match="no linearisation"):
        law.stability(1, at={law.coordinates[0]: 0})
