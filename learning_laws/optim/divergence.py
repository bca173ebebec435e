"""Recognising laws that no loss could be trained with, and steps too long for a law."""

from contextlib import suppress
from functools import lru_cache

import numpy as np
import sympy as sp

import optcontrol as oc
from learning_laws.laws.exponentials import without_overflow
from learning_laws.laws.law import Law
from learning_laws.laws.weight_law import WeightLaw
from learning_laws.stability.analysis import LawStability
from learning_laws.stability.linearization import limit_in_time
from optcontrol.arguments import label

_LATE_TIMES = (1e6, 1e4, 1e2)
_GRID_SIZES = (4001, 5003, 6007, 7001)  # primes, so that no oscillation keeps step with them all
_ROUNDING = 1e-3
# Steps may amplify for a while, as under the friction 3/t at first: this many, and by this much.
_TRANSIENT_STEPS, _TRANSIENT_GROWTH = 64, 100


@lru_cache(maxsize=64)
def forward_instability(law: Law) -> str | None:
    """Why a law runs away from the minimum of every loss, and a remedy; None if it need not.

    Coefficients that vary in time are judged by the constant or periodic ones that they tend to,
    and given the benefit of the doubt where there are none, or where the pull of the loss fades
    away. Volumes of states grow as exp(−∫ aₙ₋₁ dt) whatever the loss (Liouville), so where the law
    has no period, aₙ₋₁ must not end with a mean below −c/t.
    """
    stability = law.stability()
    _, friction, *_ = coefficients = sp.Poly(stability.polynomial, stability.s).all_coeffs()
    gain = coefficients[-1].diff(stability.curvature)
    if gain.subs(law.time, sp.Dummy(positive=True)).is_negative or _ends_negative(gain, law.time):
        return (
            "the potential has the wrong sign, so the weights climb the loss. The right sign flips "
            "with the order: q̇²/2 − V, but q̈²/2 + V. Reverse the sign of V in the action"
        )
    eventual = law.stability(at=sp.oo)
    if eventual.verdict == "unstable" and eventual.max_curvature is not None:
        cause = (
            "its characteristic polynomial has a root with a positive real part at every curvature "
            "of the loss, so the weights grow exponentially"
        )
    elif eventual.period is not None and _never_stable(eventual):
        cause = (
            "it has a Floquet multiplier above 1 at every curvature of the loss, as when its "
            "friction or its gain is negative on average"
        )
    elif stability.period is not None and stability.verdict_at(1) != "undetermined":
        return None
    elif not friction.has(stability.curvature) and _ends_negative_on_average(friction, law.time):
        cause = "its friction ends negative on average, so motions grow without bound"
    else:
        return None
    return (
        f"{cause}. Train with a limit that damps the motion, such as law.limit(epsilon, 0) for a "
        "decaying kernel, or find the action's true minimiser with action.minimize. "
        "law.stability().conditions shows which parameters would be stable"
    )


@lru_cache(maxsize=64)
def unstable_steps(law: Law, stepper: oc.Stepper, t0: float, dt: float) -> tuple[bool, str | None]:
    """Whether Floquet's multipliers judge these steps; and why they run away, or None.

    Steps of a law with constant coefficients are judged too, but for flat directions.
    """
    periodic = (exact := law.stability(0)).period is not None
    if (not periodic and WeightLaw.from_law(law).varies) or _stability(stepper).multistep:
        return False, None
    steps = law.stability(0, stepper, dt, t0=t0)
    if _never_stable(steps):
        where = "on every loss"
    elif periodic and steps.verdict == "unstable" and exact.verdict != "unstable":
        where = "along the flat directions of a loss"
    else:
        return periodic and steps.verdict != "undetermined", None
    return periodic, (
        f"steps of {label(stepper)} with dt = {dt:g} amplify motions {where}. Use a smaller dt, a "
        "kernel that grows faster, or another method"
    )


def _never_stable(stability: LawStability) -> bool:
    """Most laws are cleared by one curvature, without the search through all."""
    return stability.verdict_at(0.01) == "unstable" and stability.max_curvature == 0


@lru_cache(maxsize=64)
def imex_instability(law: WeightLaw, dt: float) -> str | None:
    """Why `imex_euler` runs away from every minimum where a law with no period need not; else None.

    Its step divides volumes of states by 1 + aₙ₋₁ dt + … + a₀ dtⁿ, whatever the loss. So a friction
    that swings about its mean takes less from the motion than it gives back. Volumes that grow
    more slowly than t do not count: a swing that dies out leaves such growth, of order dt.
    """
    if law.order < 2 or not law.varies or law.hessian_damping != 0:
        return None
    shrinking = sp.Add(1, *(a * dt ** (law.order - k) for k, a in enumerate(law.coefficients)))
    if not _mean_is_negative(law.time * sp.log(shrinking**2) / (2 * dt) + 1, law.time):
        return None
    return (
        f"its friction swings so far that steps of imex_euler with dt = {dt:g} amplify motions on "
        "every loss. Use a smaller dt, a kernel that grows faster, or method='exponential_euler'"
    )


@lru_cache(maxsize=256)
def step_too_long(law: WeightLaw, stepper: oc.Stepper, t: float, dt: float) -> str | None:
    """Why steps from the time t amplify a motion that the law itself damps; None if they do not.

    Along a flat direction of the loss, a step multiplies the motion exp(st) by R(s dt), where R is
    the method's stability function. A semilinear method never amplifies there.
    """
    if stepper.traits.semilinear:
        return None
    method, growth = _stability(stepper), 1.0
    for k in range(_TRANSIENT_STEPS if law.varies else 1):
        rates = np.linalg.eigvals(law.first_order(t + k * dt)[:, : law.order])
        rates = rates[rates.real <= 1e-9 * abs(rates)]
        factor = abs(method(dt * rates)).max(initial=0.0)
        if factor < 1 + 1e-9:
            return None
        if (growth := growth * factor) > _TRANSIENT_GROWTH:
            break
    longest = method.max_step(rates)
    return (
        f"{f'from {law.time} = {t:.3g}, ' * law.varies}steps of dt = {dt:g} are too long for this "
        f"method, and multiply a motion that should not grow by {factor:.3g} each. Use "
        f"{f'dt below {longest:.3g}, or ' * bool(longest > _ROUNDING * dt)}method='imex_euler'"
    )


_stability = lru_cache(maxsize=16)(oc.stability)


def _ends_negative(coefficient: sp.Expr, time: sp.Symbol) -> bool:
    """Whether a coefficient is known to stay below some negative number as t → ∞."""
    value = limit_in_time(coefficient, time, sp.oo)
    return bool((value.max if isinstance(value, sp.AccumBounds) else value).is_extended_negative)


def _ends_negative_on_average(friction: sp.Expr, time: sp.Symbol) -> bool:
    """Whether t · friction ends negative, or has a negative mean if it has no limit."""
    limit = limit_in_time(time * friction, time, sp.oo)
    return bool(limit < 0) if limit.is_comparable else _mean_is_negative(time * friction, time)


def _mean_is_negative(expression: sp.Expr, time: sp.Symbol) -> bool:
    """Whether it clearly is, over [T, 2T], for the latest T at which nothing overflows.

    A smooth window cancels oscillations, as in a weighted Birkhoff average, and the spread between
    grids shows what is left of them.
    """

    def mean(start: float, size: int) -> float:
        x = np.arange(1, size) / size
        values = formula(start * (1 + x))
        window = np.exp(-1 / (x * (1 - x)))
        return np.average(values, weights=window) if abs(values).max() < 1e300 else np.nan

    with suppress(ValueError):  # a special function that has no numerical form
        formula = oc.Function(without_overflow(expression, time), [time])
        for start in _LATE_TIMES:
            if np.isfinite(means := [mean(start, size) for size in _GRID_SIZES]).all():
                return bool(np.mean(means) + 5 * np.ptp(means) < -_ROUNDING)
    return False
