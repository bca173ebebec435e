"""The modes of y′ = Ay + Bu that no control reaches, by an orthogonal staircase."""

from __future__ import annotations

import math

import numpy as np
from scipy.linalg import matrix_balance

_ROUNDING = 1000 * math.ulp(1.0)
_WEAKEST = 1e-9  # coupling that counts: each stair magnifies the rounding of those before it


def why_unstabilizable(a: np.ndarray, b: np.ndarray) -> str | None:
    """Name a mode that neither decays nor feels the controls, if there is one."""
    a, (scales, _) = matrix_balance(a, permute=False, separate=True)
    b, size = b / scales[:, None], float(np.linalg.norm(a, 2))
    noise = _ROUNDING * size
    reached, least = b / np.maximum(np.linalg.norm(b, axis=0), math.ulp(0.0)), _WEAKEST
    rest = np.eye(len(a))  # a basis of what has not been reached yet
    while rest.size:
        directions, sizes, _ = np.linalg.svd(rest.T @ reached)
        if not (rank := int((sizes > least).sum())):
            break
        reached, rest = a @ rest @ directions[:, :rank], rest @ directions[:, rank:]
        least = _WEAKEST * size
    if not rest.size:
        return None
    rates, vectors = np.linalg.eig(rest.T @ a.T @ rest)
    if rates[k := rates.real.argmax()].real < -noise:
        return None
    weights = rest @ vectors[:, k] / scales
    weights = (weights / weights[abs(weights).argmax()]).real
    terms = " ".join(f"{w:+.3g}·y[{i}]" for i, w in enumerate(weights) if abs(w) > 1e-6)
    # A repeated eigenvalue is known only to the square root of the rounding.
    real, imaginary = (x * (abs(x) > 1e5 * noise) for x in (rates[k].real, abs(rates[k].imag)))
    return (
        f"The combination {terms.lstrip('+')} of the states cannot be stabilised: no control "
        f"reaches it, and it does not decay (its eigenvalue is {real:z.3g} ± {imaginary:.3g}i)."
    )
