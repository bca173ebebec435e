"""Swing a pole up on a cart that moves one metre, with the least effort and a limited force.

python docs/examples/cart_pole.py [PICTURE]
"""

import sys

import matplotlib.pyplot as plt
import numpy as np
import sympy as sp

import optcontrol as oc

x, theta, v, omega, u = sp.symbols("x theta v omega u")
cart, pole, length, gravity = 1.0, 0.3, 0.5, 9.81
sin, cos = sp.sin(theta), sp.cos(theta)
push, mass = u + pole * length * omega**2 * sin, cart + pole * sin**2

swing_up = oc.ControlProblem(
    dynamics={
        x: v,
        theta: omega,
        v: (push + pole * gravity * sin * cos) / mass,
        omega: -(push * cos + (cart + pole) * gravity * sin) / (length * mass),
    },
    controls=[u],
    running_cost=u**2,
    initial=[0, 0, 0, 0],
    final={x: 1, theta: sp.pi, v: 0, omega: 0},
    t_span=(0, 2),
    bounds={u: (-10, 10)},
)
best = oc.optimize(swing_up)
print(best)

figure, axes = plt.subplot_mosaic("AB;AC", figsize=(10, 3.8), layout="constrained")
times = np.linspace(0, 2, 21)
for shade, (position, angle, *_) in zip(times / 2, best.state(times), strict=True):
    rod = [position, position + length * np.sin(angle)], [0, -length * np.cos(angle)]
    axes["A"].plot(*rod, "-o", color=plt.cm.viridis(shade), markersize=4)
axes["A"].set(aspect="equal", xlabel="$x$, m", title="Every 0.1 s, from dark to light")
axes["B"].plot(best.t, best[theta])
axes["B"].set(ylabel=r"$\theta$, rad", xticklabels=[])
axes["C"].plot(best.t, best[u], "C1")
axes["C"].set(xlabel="$t$, s", ylabel="$u$, N")
figure.savefig(sys.argv[1], dpi=90) if sys.argv[1:] else plt.show()
