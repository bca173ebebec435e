"""A double pendulum from its Lagrangian. Its mass depends on the angles, so H is not separable."""

import sympy as sp

import optcontrol as oc

t, g = sp.symbols("t g")
a, b = sp.Function("a")(t), sp.Function("b")(t)
x1, y1 = sp.sin(a), -sp.cos(a)
x2, y2 = x1 + sp.sin(b), y1 - sp.cos(b)
L = sum(z.diff(t) ** 2 for z in (x1, y1, x2, y2)) / 2 - g * (y1 + y2)

pendulum = oc.Hamiltonian.from_lagrangian(L, [a, b])
start = {a: 1.5, b: 1.5, a.diff(t): 0, b.diff(t): 0}

for method in ("rk4", "gauss4"):  # gauss4 is symplectic for any H
    swing = oc.solve(pendulum, (0, 2000), start, params={g: 9.81}, method=method, dt=0.01)
    energy = pendulum.energy(swing)
    error = abs(energy - energy[0])
    early = error[swing.t < 20]
    print(f"{method:6} energy error {early.max():.1e} by t = 20, {error.max():.1e} by t = 2000")

x, y = swing[x2, y2]
print(f"the tip swings out to x = {abs(x).max():.3f}, and rises to y = {y.max():.3f}")
