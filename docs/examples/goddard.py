"""Goddard's rocket: full thrust, a singular arc, a ride along the speed limit, and a coast.

python docs/examples/goddard.py [PICTURE]
"""

import sys

import matplotlib.pyplot as plt
import sympy as sp

import optcontrol as oc

r, v, m, u = sp.symbols("r v m u")
drag = 310 * v**2 * sp.exp(-500 * (r - 1))

rocket = oc.ControlProblem(
    dynamics={r: v, v: (3.5 * u - drag) / m - 1 / r**2, m: -7 * u},
    controls=[u],
    terminal_cost=1 - r,
    initial={r: 1, v: 0, m: 1},
    final={m: 0.6},
    t_span=(0, oc.Free(0.01, 1)),
    bounds={u: (0, 1), r: (1, None), v: (0, 0.1), m: (0.6, 1)},
)
best = oc.optimize(rocket)
print(f"It climbs {-best.cost:.7f} by t = {best.t_final:.5f}, on {len(best.mesh) - 1} intervals.")

figure = best.plot(u, m, 10 * v)
figure.savefig(sys.argv[1], dpi=90) if sys.argv[1:] else plt.show()
