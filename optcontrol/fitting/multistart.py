"""Descending from many starts at once. Each iteration solves them all as one ensemble."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from scipy.special import ndtri

from optcontrol.fitting.objective import Objective
from optcontrol.fitting.posing.unknowns import Unknown

_CANDIDATES = 4  # that are drawn for each start
_DECADES = 8.0  # on either side of the guess
_SHARES = 0.125, 0.25, 0.5
_ITERATIONS = 60
_LONGEST_STEP = 1.5  # in the logarithm of an unknown, or relative to its size
_SETTLED = 1e-5  # the share of its cost that a start still gains in a step


def best_of_starts(
    objective: Objective, unknowns: Sequence[Unknown], count: int, seed: int
) -> np.ndarray | None:
    """The lowest point that they reach, or None if every solve fails. The guess is one start."""
    rng, total = np.random.default_rng(seed), _CANDIDATES * count
    # Another unit of time would change all rates alike, so half the candidates move together.
    together = np.linspace(-_DECADES, _DECADES, total) * (np.arange(total) % 2)
    candidates = np.column_stack([_draw(x, together, rng) for x in unknowns])
    candidates[0] = objective.box.start
    if any(x.guess is None for x in unknowns):
        columns = [_draw_in_units(x, objective.units, _CANDIDATES * total, rng) for x in unknowns]
        candidates = np.vstack([candidates, np.column_stack(columns)])
    costs = objective.ensemble(candidates, derivatives=False)[0]
    if not (usable := int(np.isfinite(costs).sum())):
        return None
    costs[0] *= 0 if np.isfinite(costs[0]) else 1
    values = candidates[costs.argsort()[: min(count, usable)]]
    # An oscillation that drifts out of phase has many minima, and its first part few. So the guess
    # and every other start fit a growing share of the data first.
    early = np.concatenate([values[:1], values[1::2]])
    for share in _SHARES:
        early = _descend_together(objective, early, objective.elapsed <= share, _ITERATIONS // 6)[0]
    values = np.concatenate([early, values[2::2]])
    values, costs = _descend_together(objective, values, objective.elapsed <= 1, _ITERATIONS)
    return values[costs.argmin()] if np.isfinite(costs.min()) else None


def _draw(unknown: Unknown, together: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """One axis of a Latin hypercube: across the bounds, or over the decades about the guess."""
    lower, upper, start, count = unknown.lower, unknown.upper, unknown.start, len(together)
    share, other = (rng.permutation(count) + rng.random(count)) / count, rng.random(count)
    if 0 < lower * upper < np.inf:
        return lower * (upper / lower) ** share
    spread = np.where(together, 0.5, np.geomspace(0.2, 3.0, count))
    decades = together + spread * ndtri(share)
    values = (start or min(1.0, upper - lower)) * 10**decades * np.where(other < 0.25, -1, 1)
    values = np.where((lower < values) & (values < upper), values, -values)
    if np.isfinite(upper - lower):
        inside = (lower < values) & (values < upper) & (rng.random(count) < 0.75)
        return np.where(inside, values, lower + rng.random(count) * (upper - lower))
    inward = lower + abs(values) if np.isfinite(lower) else upper - abs(values)
    return np.where((lower < values) & (values < upper), values, inward)


def _draw_in_units(
    unknown: Unknown, units: np.ndarray, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Without a guess, near the data's size to the power −1, 0 or 1, or that per duration."""
    values = _draw(unknown, np.zeros(count), rng)
    if unknown.guess is not None:
        return values
    size, duration = units
    scales = size ** rng.choice([-1, 0, 0, 1, 1], count) / duration ** rng.choice(2, count)
    scaled = np.sign(values) * scales * 10 ** rng.normal(0, 0.4, count)
    return np.where((unknown.lower < scaled) & (scaled < unknown.upper), scaled, values)


def _descend_together(
    objective: Objective, values: np.ndarray, used: np.ndarray, iterations: int
) -> tuple[np.ndarray, np.ndarray]:
    """Projected Levenberg–Marquardt steps, toward each row's minimum for the `used` measurements.

    scipy's optimisers each drive one start, so they could not share the solves.
    """
    box, (costs, found) = objective.box, objective.ensemble(values, used=used)
    damping, going = np.full(len(values), 1e-2), np.isfinite(costs)
    floor = (objective.rtol * objective.size) ** 2
    for _ in range(iterations):
        if not (rows := np.flatnonzero(going)).size or costs.min() <= floor:
            break
        here = values[rows]
        logarithmic = box.is_logarithmic(here)
        units = box.units(here)
        gradient = (found[rows, 1:] @ found[rows, 0, :, None])[..., 0]
        units[here == np.where(gradient > 0, box.lower, box.upper)] = 0.0
        slopes = found[rows, 1:] * (units / np.sqrt(costs[rows, None]))[..., None]
        step = _damped_step(slopes, gradient * units / costs[rows, None], damping[rows])
        trial = np.where(logarithmic, here * np.exp(step), here + units * step)
        trial = trial.clip(box.lower, box.upper)
        trial_costs, trial_found = objective.ensemble(trial, used=used)
        gain = 1 - trial_costs / costs[rows]
        better = gain > 0
        kept = rows[better]
        values[kept], costs[kept], found[kept] = (
            trial[better],
            trial_costs[better],
            trial_found[better],
        )
        going[rows] = np.where(
            better, (gain > _SETTLED) | (damping[rows] > 1e-3), damping[rows] < 1e3
        )
        damping[rows] = np.maximum(damping[rows] * np.where(better, 0.2, 8.0), 1e-13)
    return values, costs


def _damped_step(slopes: np.ndarray, gradient: np.ndarray, damping: np.ndarray) -> np.ndarray:
    """For each row, −(JᵀJ + λI)⁻¹ g, where λ is relative to the largest curvature, or to 1."""
    curvatures, axes = np.linalg.eigh(np.nan_to_num(slopes @ slopes.mT, posinf=0, neginf=0))
    shift = damping[:, None] * curvatures[:, -1:].clip(1e-300, 1.0) + 1e-15 * curvatures[:, -1:]
    along = (axes.mT @ gradient[..., None])[..., 0] / (abs(curvatures) + shift)
    step = -np.nan_to_num(axes @ along[..., None])[..., 0]
    return step / np.maximum(1.0, abs(step).max(1, keepdims=True) / _LONGEST_STEP)
