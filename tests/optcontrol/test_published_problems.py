"""End states from the Test Set for IVP Solvers (Mazzia and Magherini), and Arenstorf's orbit."""

from functools import cache

import numpy as np
import pytest
import sympy as sp

import optcontrol as oc


@cache
def hires():
    y = y1, y2, y3, y4, y5, y6, y7, y8 = sp.symbols("y1:9")
    rates = [
        -1.71 * y1 + 0.43 * y2 + 8.32 * y3 + 0.0007,
        1.71 * y1 - 8.75 * y2,
        -10.03 * y3 + 0.43 * y4 + 0.035 * y5,
        8.32 * y2 + 1.71 * y3 - 1.12 * y4,
        -1.745 * y5 + 0.43 * y6 + 0.43 * y7,
        -280 * y6 * y8 + 0.69 * y4 + 1.71 * y5 - 0.43 * y6 + 0.69 * y7,
        280 * y6 * y8 - 1.81 * y7,
        -280 * y6 * y8 + 1.81 * y7,
    ]
    end = [
        0.0007371312573325668,
        0.0001442485726316185,
        5.888729740967575e-05,
        0.001175651343283149,
        0.002386356198831331,
        0.006238968252742796,
        0.002849998395185769,
        0.002850001604814231,
    ]
    return oc.ODE(dict(zip(y, rates, strict=True))), 321.8122, [1, 0, 0, 0, 0, 0, 0, 0.0057], end


@cache
def robertson():
    a, b, c = sp.symbols("a b c")
    rates = {a: -0.04 * a + 1e4 * b * c, b: 0.04 * a - 1e4 * b * c - 3e7 * b**2, c: 3e7 * b**2}
    return (
        oc.ODE(rates),
        1e11,
        [1, 0, 0],
        [2.083340149701255e-08, 8.333360770334713e-14, 0.999999979166505],
    )


@cache
def van_der_pol():
    x, v = sp.symbols("x v")
    system = oc.ODE({x: v, v: 1000 * (1 - x**2) * v - x})
    return system, 2000, [2, 0], [1.706167732170469, -0.0008928097010248125]


@cache
def oregonator():
    a, b, c = sp.symbols("a b c")
    rates = {
        a: 77.27 * (b + a * (1 - 8.375e-6 * a - b)),
        b: (c - (1 + a) * b) / 77.27,
        c: 0.161 * (a - c),
    }
    return oc.ODE(rates), 360, [1, 2, 3], [1.000814870318523, 1228.178521549917, 132.0554942846706]


@cache
def pleiades():
    x, y, u, v = (sp.symbols(f"{name}:7") for name in "xyuv")

    def pull(i, along):
        return sum(
            (j + 1) * (along[j] - along[i]) / ((x[i] - x[j]) ** 2 + (y[i] - y[j]) ** 2) ** 1.5
            for j in range(7)
            if j != i
        )

    rates = [*u, *v, *(pull(i, along) for along in (x, y) for i in range(7))]
    # fmt: off
    start = [3, 3, -1, -3, 2, -2, 2, 3, -3, 2, 0, 0, -4, 4,
             0, 0, 0, 0, 0, 1.75, -1.5, 0, 0, 0, -1.25, 1, 0, 0]
    end = [
        0.3706139143970502, 3.237284092057233, -3.222559032418324, 0.659709145577531,
        0.3425581707156584, 1.562172101400631, -0.7003092922212495, -3.943437585517392,
        -3.27138097397255, 5.225081843456543, -2.59061243497747, 1.198213693392275,
        -0.2429682344935824, 1.09144924042898, 3.417003806314313, 1.354584501625501,
        -2.590065597810775, 2.025053734714242, -1.155815100160448, -0.8072988170223021,
        0.595239635420871, -3.74124496123401, 0.377345968575063, 0.9386858869551074,
        0.3667922227200571, -0.347404635380849, 2.344915448180937, -1.947020434263292,
    ]
    # fmt: on
    return oc.ODE(dict(zip(x + y + u + v, rates, strict=True))), 3, start, end


@cache
def arenstorf():
    x, y, u, v = sp.symbols("x y u v")
    moon, earth = 0.012277471, 0.987722529
    near, far = ((x + moon) ** 2 + y**2) ** 1.5, ((x - earth) ** 2 + y**2) ** 1.5
    rates = {
        x: u,
        y: v,
        u: x + 2 * v - earth * (x + moon) / near - moon * (x - earth) / far,
        v: y - 2 * u - earth * y / near - moon * y / far,
    }
    start = [0.994, 0, 0, -2.0015851063790824]
    return oc.ODE(rates), 17.065216560157964, start, start


def digits(problem, **options):
    system, end, start, published = problem()
    solution = oc.solve(system, (0, end), start, **options)
    assert solution.stats.backend == "llvm"
    scale = np.where(np.equal(published, 0), 1, np.abs(published))
    return -np.log10((abs(solution.y_final - published) / scale).max()), solution


@pytest.mark.parametrize("method", ["rodas4", "radau5", "bdf"])
@pytest.mark.parametrize("problem", [hires, robertson, van_der_pol, oregonator])
def test_stiff_problems_match_to_six_digits(problem, method):
    assert digits(problem, method=method, rtol=1e-9, atol=1e-20)[0] > 6


@pytest.mark.parametrize(
    ("problem", "method"), [(pleiades, "dop853"), (arenstorf, "dopri5"), (arenstorf, "dop853")]
)
def test_orbits_match_to_six_digits(problem, method):
    assert digits(problem, method=method, rtol=1e-11, atol=1e-12)[0] > 6


@pytest.mark.parametrize("problem", [hires, robertson, van_der_pol])
def test_auto_turns_implicit_on_stiff_problems(problem):
    correct, solution = digits(problem)
    assert correct > 6
    assert solution.stats.methods[:2] == ("dop853", "radau5")
    assert solution.stats.steps < 5000


@pytest.mark.parametrize("problem", [pleiades, arenstorf])
def test_auto_stays_explicit_on_orbits(problem):
    correct, solution = digits(problem)
    assert correct > 4
    assert solution.stats.methods == ("dop853",)


def test_rounding_in_the_rates_does_not_stall_a_tight_stiff_solve():
    correct, solution = digits(robertson, rtol=1e-12, atol=1e-22)
    assert correct > 11
    assert solution.stats.steps < 50_000
