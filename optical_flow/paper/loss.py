"""Equation 16, with central differences in space and backward differences in time."""

from typing import NamedTuple

import torch
from torch import Tensor

from optical_flow.imaging import filters
from optical_flow.paper.config import PIXELS


class Signal(NamedTuple):
    """A brightness b and its derivatives, each (1, channels, H, W)."""

    b: Tensor
    b_t: Tensor
    b_tt: Tensor
    gradient: Tensor
    """b_x, b_y."""
    gradient_t: Tensor
    """b_xt, b_yt."""
    hessian: Tensor
    """b_xx, b_xy, b_yy."""


def differentiate(frame: Tensor, history: Tensor, interval: float = 1.0) -> Signal:
    """The signal at `frame`. `history` holds the frames one and two `interval`s before it."""
    last, before_last = history.split(1)
    b_t, gradient = (frame - last) / interval, filters.gradient(frame)
    right, left, below, above = filters.shifted(frame, filters.AXES, 1)
    b_xy = filters.gradient(gradient[:, :1])[:, 1:]
    hessian = torch.cat([right + left - 2 * frame, b_xy, below + above - 2 * frame], dim=1)
    b_tt = (b_t - (last - before_last) / interval) / interval
    return Signal(frame, b_t, b_tt, gradient, filters.gradient(b_t), hessian)


def first_order(v: Tensor, z: Signal) -> Tensor:
    """db(γ(s), s)/ds = b_t + v·Db, along the path γ that the flow v carries."""
    return z.b_t + _dot(v, z.gradient)


def second_order(v: Tensor, v_t: Tensor, dv: Tensor, z: Signal) -> Tensor:
    """d²b(γ(s), s)/ds² = b_tt + v·D²b v + 2 Db_t·v + Db·(v_t + v·Dv). `dv` is Dv."""
    (v1, v2), (v_x, v_y) = v.split(1, dim=1), dv.split(2, dim=1)
    bent = v1 * z.hessian[:, :2] + v2 * z.hessian[:, 1:]
    acceleration = v_t + v1 * v_x + v2 * v_y
    return z.b_tt + _dot(v, bent + 2 * z.gradient_t) + _dot(z.gradient, acceleration)


def flow_loss(
    v: Tensor, z: Signal, rate: Tensor, *, lambda_der: float, smoothness: float
) -> Tensor:
    """ℓ = Σ (|first order| + smoothness |Dv| + λ_der |second order|) / P, with f as `rate`."""
    dv = filters.gradient(v)
    total = _norm(first_order(v, z)) + smoothness * _norm(dv)
    if lambda_der:
        total = total + lambda_der * _norm(second_order(v, rate, dv, z))
    return total / PIXELS


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(dim=1, keepdim=True)


def _norm(x: Tensor) -> Tensor:
    """The L1 norm. With `abs`, a second derivative would send zeros back through all of F."""
    return (x * x.detach().sign()).sum()
