"""Write an action, derive its law, see where it is stable, and train with it.

python docs/examples/derive_a_law.py [PICTURE]
"""

import sys

import matplotlib.pyplot as plt
import sympy as sp
import torch

import learning_laws as ll

t, r = sp.Symbol("t"), sp.Symbol("r", positive=True)
q = sp.Function("q")(t)
kinetic = (r * q.diff(t) + q.diff(t, 2)) ** 2 / 32
action = ll.Action(kinetic + ll.V(t, q), coordinates=[q], kernel=sp.exp(4 * t))
print("Law:", action.law())
print("Stable if:", action.law().stability().conditions)

law = action.law().subs(r, 1)
print(
    "Largest curvature in steps of 0.1:", law.stability(method="imex_euler", dt=0.1).max_curvature
)


def loss(t, weights):
    return (weights - 1).cosh().sum() / 4


weights = torch.zeros(1, requires_grad=True)
optimizer = ll.LawOptimizer([weights], law, dt=0.1)
for _ in range(30):
    optimizer.zero_grad()
    loss(optimizer.param_groups[0]["time"], weights).backward()
    optimizer.step()
minimizer = action.minimize((0, 3), q0=0, loss=loss, params={r: 1})
print(f"At t = 3 the learner is at {weights.item():.3f}, and the minimiser at {minimizer(3):.3f}")

figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
action.law().stability().plot({r: (0, 5), "k": (0, 4)}, ax=left).set_title("Exact motion, θ = 4")
for method in ("imex_euler", "exponential_euler", "rk4"):
    law.stability(method=method, dt=0.3).plot(ax=right)
right.set(title="In steps, r = 1: stable below the line", ylim=(0.1, 10))
if len(sys.argv) > 1:
    figure.savefig(sys.argv[1], dpi=90)
else:
    plt.show()
