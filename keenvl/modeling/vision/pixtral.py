"""LightOnOCR's Pixtral tower and its projector."""

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from keenvl.configuration.description import RopeSpec, base_frequencies
from keenvl.kernels.ops import Ops
from keenvl.modeling.layers.norm import RMSNorm
from keenvl.modeling.vision.blocks import (
    BlockSpec,
    Grid,
    TowerBlock,
    TowerLinear,
    TowerMLP,
    cut_patches,
    in_merge_order,
    patch_rotation,
    within_frames,
)
from keenvl.modeling.vision.stack import BlockStack

NORM_EPS = 1e-5


class PixtralTower(nn.Module):
    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__()
        width, heads = config.hidden_size, config.num_attention_heads
        spec = BlockSpec(width, heads, config.intermediate_size, config.hidden_act, NORM_EPS, llama_style=True)
        self.patch = config.patch_size
        # The even frequencies follow the row, and the odd ones the column.
        frequencies = base_frequencies(config.rope_parameters["rope_theta"], width // heads)
        by_row, by_column = frequencies[::2], frequencies[1::2]
        self.rope = RopeSpec(by_row + by_column, (0,) * len(by_row) + (1,) * len(by_column))
        self.patch_embed = TowerLinear(config.num_channels * self.patch**2, width, bias=False)
        self.ln_pre = spec.norm()
        self.blocks = BlockStack(TowerBlock(spec) for _ in range(config.num_hidden_layers))

    def forward(self, pictures: list[Tensor], grids: list[Grid], ops: Ops) -> Tensor:
        patches = torch.cat([cut_patches(picture, self.patch).flatten(0, 1) for picture in pictures])
        x = self.ln_pre(self.patch_embed(patches), ops)[None]
        plan, rotation = within_frames(grids), patch_rotation(self.rope, grids, 1, x.device)
        (x,) = self.blocks.run(x, ops, plan, rotation)
        return x[0]


class Projector(nn.Module):
    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__()
        width, hidden = config.vision_config.hidden_size, config.text_config.hidden_size
        self.merge = config.spatial_merge_size
        self.norm = RMSNorm(width, config.text_config.rms_norm_eps)
        self.merger = TowerLinear(width * self.merge**2, width, bias=False)
        self.mlp = TowerMLP((width, hidden, hidden), "gelu", bias=False)

    def forward(self, patches: Tensor, grids: list[Grid], ops: Ops) -> Tensor:
        pictures = self.norm(patches, ops).split([rows * columns for _, rows, columns in grids])
        squares = []
        for picture, (_, rows, columns) in zip(pictures, grids, strict=True):
            whole = picture.view(rows, columns, -1)[: rows - rows % self.merge, : columns - columns % self.merge]
            # The merger's weights expect a square's values channel by channel, not patch by patch.
            squares.append(in_merge_order(whole, self.merge).unflatten(0, (-1, self.merge**2)).mT.flatten(1))
        return self.mlp(self.merger(torch.cat(squares)), ops)
