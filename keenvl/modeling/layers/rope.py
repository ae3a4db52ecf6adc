"""Rotary position tables, for the decoder and the towers alike."""

import functools

import torch
from torch import Tensor

from keenvl.configuration.description import RopeSpec
from keenvl.kernels.operands import Rotation, upload


# Not module buffers, which `model.to(dtype)` would round. Never evicted, because CUDA graphs point at them.
@functools.cache
def _channels(spec: RopeSpec, device: torch.device) -> tuple[Tensor, Tensor]:
    """Each channel's axis and frequency. A pair's first frequency is negated, which gives its sine the minus sign."""
    count = len(spec.axes)
    run = 1 if spec.adjacent else spec.span // 2 or count
    channels = [(first + it, sign) for first in range(0, count, run) for sign in (-1, 1) for it in range(run)]
    with torch.inference_mode(False):
        axes = upload([spec.axes[pair] for pair, _ in channels], device)
        return axes, upload([sign * spec.frequencies[pair] for pair, sign in channels], device, torch.float32)


def rotation_for(spec: RopeSpec, positions: Tensor) -> Rotation:
    """`positions` is [N, axes]."""
    axes, frequencies = _channels(spec, positions.device)
    angles = (positions[:, axes] if spec.is_spatial else positions[:, :1]) * frequencies
    cos, sin = angles.cos(), angles.sin()
    if spec.scale != 1.0:
        cos, sin = (cos * spec.scale).where(frequencies != 0, cos) if spec.span else cos * spec.scale, sin * spec.scale
    return Rotation(cos, sin, spec.adjacent, spec.span)
