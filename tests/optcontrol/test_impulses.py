"""Steps in a Hamiltonian, against the closed forms of refraction and reflection."""

import numpy as np
import pytest
import sympy as sp
import torch

import optcontrol as oc

t, x, y, p, r, k = sp.symbols("t x y p r k")
STEPS = {
    "heaviside": 5 * sp.Heaviside(x),
    "mirrored": -5 * sp.Heaviside(-2 * x),
    "sign": 2.5 * sp.sign(x),
    "quotient": 5 * x / sp.Abs(x) / 2,
    "piecewise": sp.Piecewise((0, x < 0), (5, True)),
    "two spellings": sp.Piecewise((3, x >= 0), (0, True)) + 2 * sp.Heaviside(x),
    "staircase": 5 * sp.floor(x / 100),
}


def particle(potential):
    return oc.Hamiltonian(p**2 / 2 + potential, [x], [p])


@pytest.mark.parametrize("potential", STEPS.values(), ids=STEPS)
def test_a_particle_climbs_bounces_or_falls(potential):
    solution = oc.solve(particle(potential), (0, 3), [[-4, 4], [-1, 1], [1, -1]])
    expected = [[2 * 6**0.5, 6**0.5], [-2, -1], [-2 * 11**0.5, -(11**0.5)]]
    assert solution.y_final == pytest.approx(np.array(expected), rel=1e-6)
    assert solution.t_events == []


@pytest.mark.parametrize("options", [{"backend": "numpy"}, {"method": "verlet", "dt": 0.07}])
def test_infinite_walls_hold_a_particle(options):
    box = particle(sp.Piecewise((0, abs(x) < 1), (sp.oo, True)))
    solution = oc.solve(box, (0, 8.5), [0, 1], events=x, **options)
    assert solution.y_final == pytest.approx([0.5, 1], abs=1e-9)
    (crossings,) = solution.t_events
    assert crossings == pytest.approx([2, 4, 6, 8])


def test_a_disc_keeps_energy_and_angular_momentum():
    H = (p**2 + r**2) / 4 + (x**2 + y**2) / 2 + 0.3 * sp.Heaviside(1 - x**2 - y**2)
    solution = oc.solve(oc.Hamiltonian(H, [x, y], [p, r]), (0, 30), [2, 0, 0, 0.5], rtol=1e-11)
    radius = np.hypot(*solution[x, y])
    assert radius.min() < 0.9
    assert solution[H][abs(radius - 1) > 1e-6] == pytest.approx(2.0625, abs=1e-8)
    assert solution[x * r - y * p] == pytest.approx(1, abs=1e-8)


def test_a_moving_wall_gives_twice_its_speed():
    H = p**2 / 6 + 1000 * sp.Heaviside(x + t - 2)
    solution = oc.solve(oc.Hamiltonian(H, [x], [p], time=t), (0, 2), [0, 3])
    assert solution.y_final == pytest.approx([-2, -9])


def test_the_gradient_by_the_height_of_a_step_and_the_way_back():
    q = sp.Function("q")(t)
    system = oc.Hamiltonian.from_lagrangian(q.diff(t) ** 2 / 2 - k * sp.Heaviside(q), [q])
    height = torch.tensor(5.0, dtype=torch.float64, requires_grad=True)
    end = oc.solve(system, (0, 3), [-4, 4], params={k: height}).y_final
    end[0].backward()
    assert height.grad.item() == pytest.approx(-2 / 6**0.5)
    back = oc.solve(system, (3, 0), end.detach().numpy(), params={k: 5})
    assert back.y_final == pytest.approx([-4, 4])


@pytest.mark.parametrize(
    "potential",
    [
        k * (x - 1) ** 2 * sp.Heaviside(1 - x),
        abs(x - t) ** 3,
        -1 / abs(x),
        (sp.Mod(x, 2) - 1) ** 2,
        sp.Piecewise((1 / x**6 - 1 / 2.5**6, x < 2.5), (0, True)),
        x * sp.Heaviside(t - 1),
    ],
)
def test_a_continuous_potential_costs_no_event(potential):
    assert not oc.Hamiltonian(p**2 / 2 + potential, [x], [p], time=t).impulses


def test_an_unknown_impulse_is_an_error_only_where_h_jumps():
    system = oc.Hamiltonian(sp.sqrt(1 + p**2) + k * sp.Heaviside(x), [x], [p])
    assert oc.solve(system, (0, 3), [-1, 1], params={k: 0}).y_final[1] == 1
    with pytest.raises(oc.SolverError, match="H jumps where x = 0"):
        oc.solve(system, (0, 3), [-1, 1], params={k: 0.1})
