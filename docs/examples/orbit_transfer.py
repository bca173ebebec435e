"""Steer a low-thrust probe from the Earth's orbit to that of Mars in the least time, in SI units.

python docs/examples/orbit_transfer.py [PICTURE]
"""

import sys

import matplotlib.pyplot as plt
import numpy as np
import sympy as sp

import optcontrol as oc

r, theta, v, w, m, phi = sp.symbols("r theta v w m phi")
sun, earth, mars, day = 1.32712e20, 1.496e11, 2.2794e11, 86400
thrust, flow = 3.78, 5.85 / day

transfer = oc.ControlProblem(
    dynamics={
        r: v,
        theta: w / r,
        v: thrust / m * sp.sin(phi) + w**2 / r - sun / r**2,
        w: thrust / m * sp.cos(phi) - v * w / r,
        m: -flow,
    },
    controls=[phi],
    running_cost=1,
    initial={r: earth, theta: 0, v: 0, w: np.sqrt(sun / earth), m: 4536},
    final={r: mars, v: 0, w: np.sqrt(sun / mars)},
    t_span=(0, oc.Free(30 * day, 500 * day)),
)
best = oc.optimize(transfer)
print(f"It takes {best.t_final / day:.1f} days, and {best[m][-1]:.0f} kg arrive.")

figure, axes = plt.subplots(figsize=(5, 3.4), layout="constrained")
for radius in (1, mars / earth):
    axes.add_patch(plt.Circle((0, 0), radius, fill=False, color="grey", linestyle=":"))
position = [r * sp.cos(theta) / earth, r * sp.sin(theta) / earth]
heading = [sp.sin(phi - theta), sp.cos(phi - theta)]
times = np.linspace(0, best.t_final, 20)
axes.plot(*(best[x] for x in position))
axes.quiver(*(best.evaluate(x, times) for x in position + heading), color="C1", width=0.005)
axes.set(aspect="equal", ylim=(-0.2, 1.7), xlabel="au", title="The path, and the thrust")
figure.savefig(sys.argv[1], dpi=90) if sys.argv[1:] else plt.show()
