"""Map the bistable response of a driven Duffing oscillator, on several processes."""

from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import sympy as sp

import optcontrol as oc

t, x, v, omega = sp.symbols("t x v omega")
duffing = oc.ODE({x: v, v: sp.cos(omega * t) / 2 - v / 10 - x - x**3 / 4}, time=t)
frequencies = np.linspace(1, 2, 6)[:, None]
starts = np.random.default_rng(0).uniform(-5, 5, (500, 2))

if __name__ == "__main__":  # the workers import this file
    # With Dask, the executor is distributed.Client(address).get_executor().
    with ProcessPoolExecutor(2, get_context("spawn")) as executor:
        sol = oc.solve(duffing, (0, 200), starts, params={omega: frequencies}, executor=executor)
    amplitudes = sol[sp.sqrt(x**2 + (v / omega) ** 2)][-1]
    for frequency, row in zip(frequencies[:, 0], amplitudes, strict=True):
        print(
            f"ω = {frequency:.1f}: amplitudes from {row.min():.2f} to {row.max():.2f}, "
            f"and {(row > 1.5).mean():.0%} of the starts end above 1.5"
        )
