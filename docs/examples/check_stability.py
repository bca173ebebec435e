"""Write a method, test what it claims, and compare it with built-in ones.

python docs/examples/check_stability.py [PICTURE]
"""

import sys
from dataclasses import dataclass

import matplotlib.pyplot as plt
import sympy as sp

import optcontrol as oc
from optcontrol.testing import check_stepper


@dataclass(frozen=True)
class Theta(oc.Stepper):
    theta: float
    traits = oc.Traits(order=1, a_stable=True)

    def step(self, f, t, y, dt):
        return f.implicit(t + dt, y + (1 - self.theta) * dt * f(t, y), self.theta * dt)


check_stepper(Theta(0.6))
print(oc.stability(Theta(0.6)))

try:
    check_stepper(Theta(0.4))
except AssertionError as failure:
    print(f"\n{failure}\n")

x, v = sp.symbols("x v")
van_der_pol = oc.ODE({x: v, v: (1 - x**2) * v - x})
comparison = oc.work_precision(van_der_pol, (0, 20), [2, 0], ["bosh3", "rk4", "tsit5", "dop853"])
print(comparison)

figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4.2), layout="constrained")
for method in [*comparison.by_method(), Theta(0.4)]:
    oc.stability(method).plot(ax=left)
comparison.plot("evaluations", ax=right)
if len(sys.argv) > 1:
    figure.savefig(sys.argv[1], dpi=90)
else:
    plt.show()
