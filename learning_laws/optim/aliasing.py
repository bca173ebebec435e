"""Recognising a friction that oscillates faster than the steps can follow.

A step reads each coefficient at a few instants. Past the Nyquist frequency π/dt those say nothing
of its mean over the step, which is what acts on the motion.
"""

from functools import lru_cache

import numpy as np
import sympy as sp

import optcontrol as oc
from learning_laws.laws.exponentials import without_overflow
from learning_laws.laws.weight_law import WeightLaw

_WINDOWS = 2.0 ** np.arange(4, 28)  # the steps at which they start
_STEPS, _SAMPLES = 64, 32  # in a window, and in a step
# At the Nyquist frequency, a sinusoid's mean changes from step to step by this many times its
# standard deviation within a step. It is more for slower ones, and less for faster.
_NYQUIST = 4 / np.sqrt(np.pi**2 - 4)
_NEGLIGIBLE = 1e-3  # of a velocity, in one step


@lru_cache(maxsize=64)
def aliasing(law: WeightLaw, t0: float, dt: float) -> str | None:
    """Why steps of dt from t0 would misread the law, and a remedy; None if they would not.

    A ripple that is small beside its coefficient's mean is let through, since any one reading is
    then near that mean. So are the gain and the forcing, which are sampled as a data stream is.
    """
    frictions = [without_overflow(a * dt ** (law.order - k), law.time) for k, a in _varying(law)]
    if not frictions:
        return None
    try:
        function = oc.Function(frictions, [law.time])
    except ValueError:  # a special function that has no numerical form
        return None
    # At random, so that no oscillation keeps step with the samples.
    within = (np.arange(_SAMPLES) + np.random.default_rng(0).random((_STEPS, _SAMPLES))) / _SAMPLES
    steps = _WINDOWS[:, None, None] + np.arange(_STEPS)[:, None] + within
    values = function(t0 + dt * steps)
    with np.errstate(all="ignore"):
        means, swing = values.mean(2), np.median(values.std(2), axis=1)
        fast = np.median(abs(np.diff(means, axis=1)), axis=1) < _NYQUIST * swing
        large = swing > np.maximum(abs(np.median(means, axis=1)) / 2, _NEGLIGIBLE)
    if not (misread := (fast & large).any(1)).any():
        return None
    return (
        f"by {law.time} = {t0 + dt * _WINDOWS[misread.argmax()]:.3g} its friction oscillates "
        f"faster than steps of dt = {dt:g} can follow, so they would read it at random and could "
        "diverge. Use a kernel that oscillates at a bounded frequency, with several steps to each "
        "period, or integrate law.to_ode() with an adaptive method"
    )


def _varying(law: WeightLaw) -> list[tuple[int, sp.Expr]]:
    """The factors of q̇, q̈, … that depend on time, each with its order."""
    return [(k, a) for k, a in enumerate(law.coefficients) if k and a.has(law.time)]
