"""Fit the three rates of Robertson's stiff reaction, nine decades apart, to noisy data."""

import numpy as np
import sympy as sp

import optcontrol as oc

A, B, C, k1, k2, k3 = sp.symbols("A B C k1 k2 k3")
r1, r2, r3 = k1 * A, k2 * B**2, k3 * B * C
reaction = oc.ODE({A: r3 - r1, B: r1 - r2 - r3, C: r2})

true, times = {k1: 0.04, k2: 3e7, k3: 1e4}, np.logspace(-3, 4, 30)
exact = oc.solve(reaction, (0, 1e4), [1, 0, 0], params=true, t_eval=times)
rng = np.random.default_rng(0)
# The noise is 2% of each value, so the logarithms are what has an even scatter.
data = {sp.log(x): np.log(exact[x]) + 0.02 * rng.standard_normal(len(times)) for x in (A, B, C)}

rates = {k1: oc.Free(0, guess=0.2), k2: oc.Free(0, guess=1e6), k3: oc.Free(0, guess=1e5)}
fit = oc.fit(reaction, {"t": times, **data}, [1, 0, 0], params=rates)
print(fit)
print("True:", true)

ax = fit.plot()
ax.set_xscale("log")
ax.figure.savefig("reaction_rates.png")
