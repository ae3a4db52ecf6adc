"""What the towers share outside their blocks.

Their modules have the names and parameter shapes of transformers' own, so state dicts and adapters move both ways.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.modeling_outputs import BaseModelOutputWithPooling

from keenvl.kernels.reference import REFERENCE
from keenvl.modeling.layers.recording import Recording, asked_for
from keenvl.modeling.part import Part

Grid = tuple[int, int, int]  # frames, rows, columns


@dataclass
class TowerOutput(BaseModelOutputWithPooling):
    deepstack_features: list[Any] | None = None  # what each of the first decoder layers adds


class Tower(Part):
    """`forward` takes and gives what transformers' tower does. The model also passes `ops`, and grids as lists."""

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__()
        self.config, self.patch_size = config, config.patch_size

    def recording(self, depth: int, options: Mapping[str, Any]) -> Recording:
        """Other options are passed by: scripts hand on a model's whole arguments, as transformers' towers allow."""
        flags = (asked_for(name, options, self.config) for name in ("output_hidden_states", "output_attentions"))
        return Recording(options.get("ops", REFERENCE), depth, *flags)


def as_grids(grid_thw: Tensor | list[Grid]) -> list[Grid]:
    return list(map(tuple, grid_thw.tolist())) if isinstance(grid_thw, Tensor) else grid_thw


class TowerLinear(nn.Linear):
    """Casts its input, as pixels and a kbit model's float32 norms need."""

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight
        return F.linear(x if x.dtype == weight.dtype else x.to(weight.dtype), weight, self.bias)


def _as_product(convolution: Any, patches: Tensor) -> Tensor:
    """Over patches of the kernel's own size, a convolution is a matrix product, which is many times faster."""
    weight = convolution.weight
    out = F.linear(patches.flatten(1).to(weight.dtype), weight.flatten(1), convolution.bias)
    return out.view(*out.shape, *[1] * len(convolution.kernel_size))


class PatchConv2d(nn.Conv2d):
    def forward(self, pixels: Tensor) -> Tensor:
        return _as_product(self, pixels) if pixels.shape[2:] == self.kernel_size else super().forward(pixels)


class PatchConv3d(nn.Conv3d):
    def forward(self, pixels: Tensor) -> Tensor:
        return _as_product(self, pixels) if pixels.shape[2:] == self.kernel_size else super().forward(pixels)


class PatchEmbedding(nn.Module):
    """[patches, values] to [patches, width]."""

    def __init__(self, proj: nn.Module, patch_shape: tuple[int, ...]) -> None:
        super().__init__()
        self.proj, self.patch_shape = proj, patch_shape

    def forward(self, patches: Tensor) -> Tensor:
        return self.proj(patches.reshape(-1, *self.patch_shape)).flatten(1)


def in_merge_order(values: Tensor, merge: int) -> Tensor:
    """Flatten [rows, columns, C] so that each `merge` x `merge` square of patches is consecutive."""
    return values.unflatten(1, (-1, merge)).unflatten(0, (-1, merge)).transpose(1, 2).flatten(0, 3)


def cut_patches(pixels: Tensor, side: int) -> Tensor:
    """[..., channels, height, width] to [..., rows, columns, channels, side, side]."""
    return pixels.unfold(-2, side, side).unfold(-2, side, side).movedim(-5, -3)
