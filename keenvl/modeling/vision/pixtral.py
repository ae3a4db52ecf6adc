"""LightOnOCR's Pixtral tower and its projector."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.utils import can_return_tuple

from keenvl.configuration.description import RopeSpec, base_frequencies
from keenvl.kernels.ops import Ops
from keenvl.kernels.reference import REFERENCE
from keenvl.modeling.layers.norm import RMSNorm
from keenvl.modeling.vision.blocks import BlockNames, BlockSpec, TowerBlock, TowerMLP, patch_rotation, within_frames
from keenvl.modeling.vision.stack import BlockStack
from keenvl.modeling.vision.tower import PatchConv2d, Tower, TowerLinear, TowerOutput, cut_patches, in_merge_order

NORM_EPS = 1e-5
NAMES = BlockNames(
    ("attention_norm", "ffn_norm"),
    "attention",
    ("q_proj", "k_proj", "v_proj", "o_proj"),
    "feed_forward",
    ("gate_proj", "up_proj", "down_proj"),
)


def _in_patches(image_sizes: Any, patch: int) -> list[tuple[int, int]]:
    return [(height // patch, width // patch) for height, width in torch.as_tensor(image_sizes, device="cpu").tolist()]


class PixtralTower(Tower):
    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__(config)
        width, heads = config.hidden_size, config.num_attention_heads
        spec = BlockSpec(width, heads, config.intermediate_size, config.hidden_act, NORM_EPS, NAMES, llama_style=True)
        # The even frequencies follow the row, and the odd ones the column.
        frequencies = base_frequencies(config.rope_parameters["rope_theta"], width // heads)
        by_row, by_column = frequencies[::2], frequencies[1::2]
        self.rope = RopeSpec(by_row + by_column, (0,) * len(by_row) + (1,) * len(by_column))
        self.patch_conv = PatchConv2d(config.num_channels, width, self.patch_size, self.patch_size, bias=False)
        self.ln_pre = spec.norm()
        blocks = BlockStack(TowerBlock(spec) for _ in range(config.num_hidden_layers))
        self.transformer: Any = nn.ModuleDict({"layers": blocks})

    @can_return_tuple
    def forward(self, pixel_values: Tensor | Sequence[Tensor], image_sizes: Any = None, **options: Any) -> TowerOutput:
        """All pictures' patches make one row. `image_sizes` tells a picture from its padding."""
        blocks, patch = self.transformer.layers, self.patch_size
        sizes = _in_patches([it.shape[1:] for it in pixel_values] if image_sizes is None else image_sizes, patch)
        pictures = zip(pixel_values, sizes, strict=True)
        patches = [cut_patches(picture, patch)[:rows, :columns].flatten(0, 1) for picture, (rows, columns) in pictures]
        record, grids = self.recording(len(blocks), options), [(1, *size) for size in sizes]
        x = self.ln_pre(self.patch_conv(torch.cat(patches)).flatten(1), record.ops)[None]
        (x,) = blocks.run(x, record, within_frames(grids), patch_rotation(self.rope, grids, 1, x.device))
        return TowerOutput(last_hidden_state=x, **record.outputs())


class PatchMerger(nn.Module):
    def __init__(self, width: int, merge: int) -> None:
        super().__init__()
        self.merge = merge
        self.merging_layer = TowerLinear(width * merge**2, width, bias=False)

    def forward(self, patches: Tensor, sizes: list[tuple[int, int]]) -> Tensor:
        squares, merge = [], self.merge
        for picture, (rows, columns) in zip(patches.split(list(map(prod, sizes))), sizes, strict=True):
            whole = picture.view(rows, columns, -1)[: rows - rows % merge, : columns - columns % merge]
            # The weights expect a square's values channel by channel, not patch by patch.
            squares.append(in_merge_order(whole, merge).unflatten(0, (-1, merge**2)).mT.flatten(1))
        return self.merging_layer(torch.cat(squares))


class Projector(TowerMLP):
    def __init__(self, config: PreTrainedConfig) -> None:
        width, hidden = config.vision_config.hidden_size, config.text_config.hidden_size
        super().__init__((width, hidden, hidden), "gelu", ("linear_1", "linear_2"), bias=False)
        self.patch_size = config.vision_config.patch_size
        self.norm = RMSNorm(width, config.text_config.rms_norm_eps)
        self.patch_merger = PatchMerger(width, config.spatial_merge_size)

    def forward(self, patches: Tensor, image_sizes: Any, ops: Ops = REFERENCE) -> Tensor:  # type: ignore[override]
        merged = self.patch_merger(self.norm(patches, ops), _in_patches(image_sizes, self.patch_size))
        return super().forward(merged, ops)
