"""Whether a law can be run forward in time at all.

Near a minimum of curvature k, a linear law's solutions are exp(st) with

    P(s) + gain · k = 0,    P(s) = sⁿ + aₙ₋₁ sⁿ⁻¹ + … + a₀.
"""

import numpy as np
import sympy as sp
from numpy.polynomial import Polynomial

from learning_laws.linear_law import LinearLaw

# A root whose real part is a smaller fraction of its size counts as a pure oscillation.
_MARGIN = 1e-7


def forward_instability(law: LinearLaw) -> str | None:
    """Why the law runs away from the minimum of every loss, and a remedy; None if it need not.

    Coefficients that vary in time are judged by their limits as t → ∞, and given the benefit of
    the doubt where they have none.
    """
    if law.gain.subs(law.time, sp.Dummy(positive=True)).is_negative:
        return (
            "the potential has the wrong sign, so the weights climb the loss. The right sign flips "
            "with the order: q̇²/2 − V, but q̈²/2 + V. Reverse the sign of V in the action"
        )
    *coefficients, gain = (_final_value(x, law.time) for x in (*law.coefficients, law.gain))
    if not (np.isfinite([*coefficients, gain]).all() and gain > 0):
        return None
    polynomial = Polynomial([*coefficients, 1.0])
    if not all(_grows(polynomial + load) for load in _representative_loads(polynomial)):
        return None
    return (
        "its characteristic polynomial has a root with a positive real part at every curvature of "
        "the loss, so the weights grow exponentially. Choose parameters that damp the motion, or "
        "take a limit that does, such as law.limit(epsilon, 0) for a decaying kernel"
    )


def _final_value(coefficient: sp.Expr, time: sp.Symbol) -> float:
    """The limit as t → ∞, or NaN if none is known."""
    try:
        return float(sp.limit(coefficient, time, sp.oo))
    except (NotImplementedError, TypeError, ValueError, sp.PoleError):
        return np.nan


def _representative_loads(polynomial: Polynomial) -> np.ndarray:
    """A value of c > 0 from each interval on which the stability of P(s) + c cannot change.

    It changes only where a root iω crosses the imaginary axis, so that Im P(iω) = 0, or where two
    roots meet on the axis and leave it, so that Re P(iω) is stationary. Then c = −Re P(iω).
    """
    on_axis = polynomial.coef * np.resize([1, 1j, -1, -1j], len(polynomial.coef))
    real, imaginary = Polynomial(on_axis.real), Polynomial(on_axis.imag)
    frequencies = np.concatenate([imaginary.trim().roots(), real.deriv().trim().roots()]).real
    loads = -real(frequencies)
    edges = np.unique([0.0, *loads[loads > 0]])
    return np.append((edges[:-1] + edges[1:]) / 2, 2 * edges[-1] + 1)


def _grows(polynomial: Polynomial) -> bool:
    roots = polynomial.roots()
    return bool(np.any(roots.real > _MARGIN * np.abs(roots)))
