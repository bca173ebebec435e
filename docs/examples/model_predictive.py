"""Make a pendulum follow a recorded angle, with limited torque and a model that lacks its friction.

python docs/examples/model_predictive.py [PICTURE]
"""

import sys

import matplotlib.pyplot as plt
import numpy as np
import sympy as sp

import optcontrol as oc

t, theta, omega, u = sp.symbols("t theta omega u")
wanted = sp.Function("wanted")(t)
record = oc.Signal([0, 1, 6, 11, 20], [0, 0.6, -0.4, 0.2, 0.2], kind="previous")

tracking = oc.ControlProblem(
    dynamics={theta: omega, omega: u - sp.sin(theta)},
    controls=[u],
    running_cost=(theta - wanted) ** 2 + 0.1 * omega**2 + 0.01 * u**2,
    t_span=(0, 3),
    bounds={u: (-0.8, 0.8)},
    time=t,
)
plant = oc.ODE({theta: omega, omega: u - sp.sin(theta) - 0.3 * omega})

y, best, period, log = np.array([-1.0, 0.0]), None, 0.1, []
for now in np.arange(0, 15, period):
    window = (now, now + 3)
    best = oc.optimize(tracking, params={wanted: record}, initial=y, t_span=window, guess=best)
    (torque,) = best.control(now)
    log.append((now, y[0], torque, best.iterations))
    y = oc.solve(plant, (now, now + period), y, params={u: torque}).y_final

times, angles, torques, iterations = np.transpose(log)
print(f"{len(log)} solves, with a median of {np.median(iterations):.0f} iterations")

figure, (above, below) = plt.subplots(2, sharex=True, figsize=(8, 3.8), layout="constrained")
above.step(times, record(times), ":", where="post", color="grey", label="wanted")
above.plot(times, angles, label="reached")
above.set(ylabel=r"$\theta$, rad")
above.legend(frameon=False)
below.step(times, torques, "C1", where="post")
below.set(xlabel="$t$, s", ylabel="$u$")
figure.savefig(sys.argv[1], dpi=90) if sys.argv[1:] else plt.show()
