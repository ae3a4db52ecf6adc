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
    pairs = range(len(spec.axes))
    if spec.adjacent:
        channels = [(pair, sign) for pair in pairs for sign in (-1, 1)]
    else:
        channels = [(pair, sign) for sign in (-1, 1) for pair in pairs]
    with torch.inference_mode(False):
        axes = upload([spec.axes[pair] for pair, _ in channels], device)
        return axes, upload([sign * spec.frequencies[pair] for pair, sign in channels], device, torch.float32)


def rotation_for(spec: RopeSpec, positions: Tensor) -> Rotation:
    """`positions` is [N, axes]."""
    axes, frequencies = _channels(spec, positions.device)
    angles = (positions[:, axes] if spec.is_spatial else positions[:, :1]) * frequencies
    cos, sin = angles.cos(), angles.sin()
    if spec.scale != 1.0:
        cos, sin = cos * spec.scale, sin * spec.scale
    return Rotation(cos, sin, spec.adjacent)
