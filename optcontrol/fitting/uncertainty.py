"""The covariance of the estimates, and the unknowns that the data do not determine."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from optcontrol.fitting.descent import Minimum
from optcontrol.fitting.objective import Decomposition, Objective, Point

_INVOLVED = 1e-3  # an unknown's share in a direction that the data do not see
_VAGUE = 3.0  # a standard error of this many times the unknown's size says nothing
_CORRELATED = 0.99


class Uncertainty(NamedTuple):
    covariance: np.ndarray
    """An unknown that the data do not see has the variance ∞, and the covariances NaN."""
    degrees_of_freedom: int
    groups: list[list[int]]
    """Undetermined unknowns, together with those that make up for a change in them."""

    @classmethod
    def of(cls, objective: Objective, minimum: Minimum, has_sigma: bool) -> Uncertainty:
        """s² (JᵀJ)⁺, with s² the cost per degree of freedom, or 1 if the deviations are known."""
        point, values, cost = minimum.point, minimum.point.values, minimum.point.cost
        sizes = np.maximum(abs(values), objective.box.scale)
        idle = point.norms * sizes <= min(objective.accuracy, 1e-6) * objective.size
        norms, singular, axes, _ = (
            Decomposition.of(point, idle) if idle.any() else point.decomposition
        )
        seen = singular > min(100 * objective.accuracy, 1e-5)
        axes, freedom = axes[seen], objective.count - int(seen.sum())
        variance = 1.0 if has_sigma else cost / freedom if freedom else math.nan
        root = axes / singular[seen, None] / norms
        covariance = variance * (root.T @ root)
        errors = np.sqrt(covariance.diagonal())
        vague = (errors > _VAGUE * sizes) & ~minimum.at_bound
        vague &= (objective.box.start != 0) | objective.box.is_logarithmic(
            values
        )  # else it has no size
        if len(axes) == len(values) and not vague.any():
            return cls(covariance, freedom, [])

        unseen = abs(np.eye(len(values)) - axes.T @ axes) > _INVOLVED**2
        hidden = unseen.diagonal()
        linked = unseen | (abs(covariance) > _CORRELATED * np.outer(errors, errors))
        covariance[hidden], covariance[:, hidden] = math.nan, math.nan
        covariance[hidden, hidden] = math.inf
        return cls(covariance, freedom, _groups(linked, np.flatnonzero(hidden | vague)))


def _groups(linked: np.ndarray, members: np.ndarray) -> list[list[int]]:
    from scipy.sparse.csgraph import connected_components

    count, labels = connected_components(linked[np.ix_(members, members)], directed=False)
    return [members[labels == k].tolist() for k in range(count)]


def described(objective: Objective, point: Point, group: list[int], names: Sequence[str]) -> str:
    own = [names[k] for k in group]
    if len(own) == 1:
        return f"The data cannot determine {own[0]}."
    listed = f"{', '.join(own[:-1])} and {own[-1]}"
    if combination := _combination(objective, point, group, own):
        return f"The data determine only {combination}, and not {listed} themselves."
    return f"The data cannot determine {listed} separately."


def _combination(objective: Objective, point: Point, group: list[int], names: list[str]) -> str:
    """The product of powers or the sum through which alone these unknowns act, if there is one.

    The Jacobian gives the candidates. A long move that keeps one constant tells which is true.
    """
    assert point.jacobian is not None
    columns, values, box = point.jacobian[:, group], point.values[group], objective.box
    slopes = columns[:, 0] @ columns
    for is_product in (True, False):
        weights = slopes * values if is_product else slopes
        if not (np.isfinite(weights).all() and weights.all()):
            continue
        weights = weights / abs(weights).min() * np.sign(weights[0])
        simple = [Fraction(x).limit_denominator(3) for x in weights]
        if abs(weights).max() > 10 or not np.allclose(weights, np.array(simple, float), 0.02):
            continue
        weights, way = np.array(simple, float), np.cos(np.arange(len(group)))
        way -= weights * (weights @ way) / (weights @ weights)
        moved, way = point.values.copy(), 0.5 * way / abs(way).max()
        moved[group] = values * np.exp(way) if is_product else values + way * abs(values).min()
        if (moved < box.lower).any() or (moved > box.upper).any():
            continue
        change = np.linalg.norm(objective.at(moved, False).residuals - point.residuals)
        if change < 0.02 * np.linalg.norm(columns * (moved[group] - values), axis=0).max():
            return _written(names, simple, is_product)
    return ""


def _written(names: list[str], weights: list[Fraction], is_product: bool) -> str:
    common, text = math.lcm(*(x.denominator for x in weights)), ""
    for name, weight in zip(names, (int(x * common) for x in weights), strict=True):
        size = abs(weight)
        if is_product:
            text += "*/"[weight < 0] + (name if size == 1 else f"{name}**{size}")
        else:
            text += f" {'+-'[weight < 0]} " + (name if size == 1 else f"{size}*{name}")
    return text.lstrip("*+ ")
