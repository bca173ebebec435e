"""Derive the law of a new kernel, choose a safe gain, and train a network with it against Adam.

Under the kernel cosh²(at) the friction starts at zero and settles at 2a.
"""

import sympy as sp
import torch
from torch import nn

import learning_laws as ll

t, a = sp.Symbol("t"), sp.Symbol("a", positive=True)
q = sp.Function("q")(t)
family = ll.Action(q.diff(t) ** 2 / 2 - ll.V(t, q), [q], kernel=sp.cosh(a * t) ** 2).law()
print("Law:", family)
print("At late times:", family.stability(at=sp.oo).verdict)

law, dt = family.subs(a, 0.1), 0.3
limit = law.stability(method="imex_euler", dt=dt, at=sp.oo).max_curvature
print(f"In steps of {dt}, lr times the curvature must stay below {limit:.1f}")

inputs = torch.linspace(-2, 2, 64)[:, None]
targets = (2 * inputs).sin()
curvature = 30  # a generous guess at the largest eigenvalue of this loss's Hessian
optimizers = {
    "The law": lambda weights: ll.LawOptimizer(weights, law, lr=limit / curvature, dt=dt),
    "Adam": lambda weights: torch.optim.Adam(weights, lr=0.03),
}
for name, make in optimizers.items():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 1))
    optimizer = make(model.parameters())
    for _ in range(300):
        optimizer.zero_grad()
        loss = (model(inputs) - targets).square().mean()
        loss.backward()
        optimizer.step()
    print(f"{name}: loss {loss.item():.1e} after 300 steps")
