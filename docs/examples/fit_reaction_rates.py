"""Fit the three rates of Robertson's stiff reaction, nine decades apart, to noisy data."""

import sympy as sp
import torch

import optcontrol as oc

A, B, C, k1, k2, k3 = sp.symbols("A B C k1 k2 k3")
r1, r2, r3 = k1 * A, k2 * B**2, k3 * B * C
reaction = oc.ODE({A: r3 - r1, B: r1 - r2 - r3, C: r2})
times = torch.logspace(-3, 4, 30, dtype=torch.float64)


def log_concentrations(log_rates):
    params = dict(zip((k1, k2, k3), log_rates.exp(), strict=True))
    return oc.solve(reaction, (0, 1e4), [1, 0, 0], params=params, t_eval=times).y.log()


torch.manual_seed(0)
true = torch.tensor([0.04, 3e7, 1e4], dtype=torch.float64)
data = log_concentrations(true.log()) + 0.02 * torch.randn(len(times), 3)  # 2% noise

guess = torch.tensor([0.2, 1e6, 1e5], dtype=torch.float64).log().requires_grad_()
optimizer = torch.optim.LBFGS([guess], max_iter=100, line_search_fn="strong_wolfe")


def closure():
    optimizer.zero_grad()
    loss = (log_concentrations(guess) - data).square().mean()
    loss.backward()
    return loss


optimizer.step(closure)
for name, fitted, rate in zip((k1, k2, k3), guess.detach().exp(), true, strict=True):
    print(f"{name} = {fitted:.3g} (true: {rate:.3g})")
