"""What light, lens and sensor do to a clip."""

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from optical_flow.imaging import filters, warping


def photograph(rng: np.random.Generator, images: Tensor, flows: Tensor) -> Tensor:
    """The (T, 3, H, W) images in 8 bits, with some of blur, shadow, haze, noise and JPEG."""
    generator = torch.Generator().manual_seed(int(rng.integers(2**62)))

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator)

    def clouds(count: int, cells: int) -> Tensor:
        return functional.interpolate(noise(count, 1, cells, cells), size, mode="bicubic")

    frames, size = len(images), images.shape[-2:]
    if rng.random() < 0.25:
        streak = filters.box(torch.cat([flows, flows[-1:]]), 2) * rng.uniform(0.05, 0.3)
        for share in (1 / 2, 1 / 6):
            images = sum((warping.warp(images, streak * s) for s in (share, -share)), images) / 3
    if rng.random() < 0.4:
        images = images.lerp(filters.box(filters.box(images, 1), 1), rng.uniform(0.2, 1))
    if rng.random() < 0.4:
        shadows = clouds(frames, int(rng.integers(2, 9))).mul_(np.exp(rng.uniform(0, 2))).tanh_()
        images = images * (1 + np.exp(rng.uniform(-5, -1.7)) * shadows)
    if rng.random() < 0.15:
        images = images.lerp(images.new_tensor(0.6), clouds(1, 4).sigmoid_() * rng.uniform(0, 0.8))
    if rng.random() < 0.25:
        gain, offset = noise(2, frames, 1, 1, 1) * np.exp(rng.uniform(-4.5, -1.6))
        images = images * gain.exp() + 0.3 * offset
    grey = rng.random() < 0.3
    if grey:
        images = images.mean(dim=1, keepdim=True)
    grain = noise(frames, images.shape[1] if rng.random() < 0.7 else 1, *size)
    if rng.random() < 0.3:
        grain = grain.lerp(2 * filters.box(grain, 1), rng.random())
    images = images + np.exp(rng.uniform(np.log(5e-4), np.log(0.025))) * grain
    levels = images.clamp_(0, 1).mul_(255).round_().byte().expand(-1, 3, -1, -1)
    if rng.random() < 0.12:
        quality = int(rng.integers(60, 96))
        levels = torch.stack([_compressed(image, quality) for image in levels])
    return levels / 255


def _compressed(image: Tensor, quality: int) -> Tensor:
    pixels = image.permute(1, 2, 0).contiguous().numpy()
    _, data = cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, quality])
    return torch.as_tensor(cv2.imdecode(data, cv2.IMREAD_COLOR)).permute(2, 0, 1)
