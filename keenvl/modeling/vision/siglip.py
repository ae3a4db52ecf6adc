"""SmolVLM's SigLIP tower, which reads square tiles, and its pixel-shuffle connector."""

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from keenvl.kernels.operands import AttentionPlan, Span, upload
from keenvl.kernels.ops import Ops
from keenvl.modeling.vision.blocks import BlockSpec, Grid, TowerBlock, TowerLinear, cut_patches, in_merge_order
from keenvl.modeling.vision.stack import BlockStack


class SiglipTower(nn.Module):
    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__()
        width, heads = config.hidden_size, config.num_attention_heads
        spec = BlockSpec(width, heads, config.intermediate_size, config.hidden_act, config.layer_norm_eps)
        self.patch, self.table_side = config.patch_size, config.image_size // config.patch_size
        self.patch_embed = TowerLinear(config.num_channels * self.patch**2, width)
        self.pos_embed = nn.Embedding(self.table_side**2, width)
        self.blocks = BlockStack(TowerBlock(spec) for _ in range(config.num_hidden_layers))
        self.ln = spec.norm()

    def _stretched(self, length: int, filled: int) -> Tensor:
        """The position table's row for each of `length` patches along a side, of which `filled` are real."""
        # Bucketed in float32, as in training; exact arithmetic would move a patch on an edge to the next bucket.
        step = 1 / self.table_side
        edges = torch.arange(step, 1.0, step, dtype=torch.float32, device="cpu")
        places = torch.arange(length, dtype=torch.float32, device="cpu")
        return torch.bucketize((places * (1 / torch.tensor(filled))).clamp(max=1 - 1e-6), edges, right=True)

    def forward(self, tiles: Tensor, filled: list[Grid], ops: Ops) -> Tensor:
        """[tiles, channels, height, width] to [tiles, rows, columns, width]. `filled` is each tile less its padding."""
        patches = cut_patches(tiles, self.patch)
        count, rows, columns = patches.shape[:3]
        slots = torch.zeros((count, rows, columns), dtype=torch.int64, device="cpu")
        real = torch.zeros_like(slots, dtype=torch.bool)
        for tile, (_, height, width) in enumerate(filled):
            real[tile, :height, :width] = True
            slots[tile] = self._stretched(rows, height)[:, None] * self.table_side + self._stretched(columns, width)

        x = self.patch_embed(patches.flatten(1, 2))
        x = x + self.pos_embed(upload((slots * real).flatten(1), x.device))
        mask = None if real.all() else upload(real.view(count, 1, 1, -1), x.device)
        plan = AttentionPlan([Span(tile, 0, rows * columns) for tile in range(count)], causal=False, mask=mask)
        (x,) = self.blocks.run(x, ops, plan)
        return self.ln(x).unflatten(1, (rows, columns))


class PixelShuffle(nn.Module):
    """Each square of `merge` x `merge` patches becomes one token."""

    def __init__(self, width: int, merge: int, hidden: int) -> None:
        super().__init__()
        self.merge = merge
        self.proj = TowerLinear(width * merge**2, hidden, bias=False)

    def forward(self, tiles: Tensor) -> Tensor:
        patches = in_merge_order(tiles.flatten(0, 1), self.merge)
        return self.proj(patches.unflatten(0, (-1, self.merge**2)).flatten(1))
