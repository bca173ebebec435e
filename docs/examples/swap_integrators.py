"""A thousand Kepler orbits by three methods: the symplectic ones keep the energy from drifting."""

import numpy as np
import sympy as sp

import optcontrol as oc

x, y, px, py = sp.symbols("x y px py")
kepler = oc.Hamiltonian((px**2 + py**2) / 2 - 1 / sp.sqrt(x**2 + y**2), q=[x, y], p=[px, py])

for method in ("rk4", "yoshida4", "gauss4"):
    orbit = oc.solve(kepler, (0, 2000 * np.pi), [0.4, 0, 0, 2], method=method, dt=0.05)
    error = abs(kepler.energy(orbit) + 0.5)
    early = error[orbit.t < 20 * np.pi]
    print(f"{method:9} energy error {early.max():.1e} in 10 orbits, {error.max():.1e} in 1000")
