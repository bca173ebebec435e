"""Swing a pendulum up with a weak motor, from every state at once.

python docs/examples/value_function.py [PICTURE]
"""

import sys

import matplotlib.pyplot as plt
import numpy as np
import sympy as sp

import optcontrol as oc

theta, omega, u = sp.symbols("theta omega u")
problem = oc.ControlProblem(
    dynamics={theta: omega, omega: u - sp.sin(theta)},
    controls=[u],
    running_cost=1 + sp.cos(theta) + omega**2 / 10 + u**2,
    bounds={u: (-0.5, 0.5)},
    t_span=(0, 15),
)
grid = {theta: (-np.pi, np.pi, 120), omega: (-4, 4, 121)}
value = oc.solve_hjb(problem, grid, periodic=[theta])

start = [0.3, 0]
path = oc.solve(problem.system, (0, 15), start, params=value.feedback(), method="rk4", dt=0.05)
print(f"The least cost from {start} is {value(0, start):.3f}.")
print(f"Under the policy, the pendulum ends at the height {path[-sp.cos(theta)][-1]:.3f}.")

figure, axes = plt.subplots(1, 2, figsize=(9, 3.5), layout="constrained")
value.plot(ax=axes[0])
value.plot(u, ax=axes[1])
angle = (path[theta] + np.pi) % (2 * np.pi) - np.pi
axes[0].plot(angle, path[omega], ".", color="white", markersize=2, scalex=False)
if len(sys.argv) > 1:
    figure.savefig(sys.argv[1], dpi=90)
else:
    plt.show()
