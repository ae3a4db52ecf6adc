"""The SigLIP tower, which reads square tiles, with SmolVLM's connector and Gemma 3's."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.utils import can_return_tuple

from keenvl.kernels.operands import AttentionPlan, Span, upload
from keenvl.kernels.ops import Ops
from keenvl.kernels.reference import REFERENCE
from keenvl.modeling.layers.norm import RMSNorm
from keenvl.modeling.vision.blocks import BlockNames, BlockSpec, TowerBlock
from keenvl.modeling.vision.stack import BlockStack
from keenvl.modeling.vision.tower import PatchConv2d, Tower, TowerLinear, TowerOutput, cut_patches, in_merge_order

NAMES = BlockNames(("layer_norm1", "layer_norm2"), "self_attn", ("q_proj", "k_proj", "v_proj", "out_proj"))


class TileEmbeddings(nn.Module):
    def __init__(self, config: PreTrainedConfig, stretches: bool) -> None:
        """If it `stretches`, a tile's real patches are spread over the whole position table."""
        super().__init__()
        self.stretches = stretches
        self.patch, self.table_side = config.patch_size, config.image_size // config.patch_size
        self.patch_embedding = PatchConv2d(config.num_channels, config.hidden_size, self.patch, self.patch)
        self.position_embedding = nn.Embedding(self.table_side**2, config.hidden_size)

    def _stretched(self, length: int, filled: int) -> Tensor:
        """The position table's row for each of `length` patches along a side, of which `filled` are real."""
        if not self.stretches:
            return torch.arange(length, device="cpu")
        # Bucketed in float32, as in training; exact arithmetic would move a patch on an edge to the next bucket.
        step = 1 / self.table_side
        edges = torch.arange(step, 1.0, step, dtype=torch.float32, device="cpu")
        places = torch.arange(length, dtype=torch.float32, device="cpu")
        return torch.bucketize((places * (1 / torch.tensor(filled))).clamp(max=1 - 1e-6), edges, right=True)

    def forward(self, tiles: Tensor, real: Tensor) -> Tensor:
        """`real` [tiles, rows, columns] marks the patches that are not padding."""
        real = real.cpu()
        (count, rows, columns), heights, widths = real.shape, real[:, :, 0].sum(1), real[:, 0].sum(1)
        slots = [
            self._stretched(rows, height)[:, None] * self.table_side + self._stretched(columns, width)
            for height, width in zip(heights.tolist(), widths.tolist(), strict=True)
        ]
        x = self.patch_embedding(cut_patches(tiles, self.patch).flatten(0, 2)).view(count, rows * columns, -1)
        return x + self.position_embedding(upload((torch.stack(slots) * real).flatten(1), x.device))


class SiglipTower(Tower):
    def __init__(self, config: PreTrainedConfig, stretches: bool = True) -> None:
        super().__init__(config)
        width, heads = config.hidden_size, config.num_attention_heads
        spec = BlockSpec(width, heads, config.intermediate_size, config.hidden_act, config.layer_norm_eps, NAMES)
        self.embeddings = TileEmbeddings(config, stretches)
        blocks = BlockStack(TowerBlock(spec) for _ in range(config.num_hidden_layers))
        self.encoder: Any = nn.ModuleDict({"layers": blocks})
        self.post_layernorm = spec.norm()

    @can_return_tuple
    def forward(self, pixel_values: Tensor, patch_attention_mask: Tensor | None = None, **options: Any) -> TowerOutput:
        """[tiles, channels, height, width] to [tiles, patches, width]."""
        blocks, count, sides = self.encoder.layers, len(pixel_values), pixel_values.shape[2:]
        real = torch.ones(count, *(side // self.patch_size for side in sides), dtype=torch.bool, device="cpu")
        real = real if patch_attention_mask is None else patch_attention_mask.bool().cpu()
        x, record = self.embeddings(pixel_values, real), self.recording(len(blocks), options)
        mask = None if real.all() else upload(real.view(count, 1, 1, -1), x.device)
        plan = AttentionPlan([Span(tile, 0, x.shape[1]) for tile in range(count)], causal=False, mask=mask)
        x = self.post_layernorm(*blocks.run(x, record, plan, None))
        return TowerOutput(last_hidden_state=x, **record.outputs())


class ModalityProjection(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.proj = TowerLinear(width, hidden, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.proj(x)


class PixelShuffle(nn.Module):
    """Each square of `merge` x `merge` patches becomes one token."""

    def __init__(self, width: int, merge: int, hidden: int) -> None:
        super().__init__()
        self.merge = merge
        self.modality_projection = ModalityProjection(width * merge**2, hidden)

    def forward(self, tiles: Tensor, columns: int | None = None) -> Tensor:
        """[tiles, patches, width] to [tiles, tokens, H]. Without `columns`, the tiles are square."""
        grid = tiles.reshape(-1, columns or math.isqrt(tiles.shape[1]), tiles.shape[2])
        squares = in_merge_order(grid, self.merge).view(len(tiles), -1, self.merge**2 * tiles.shape[2])
        return self.modality_projection(squares)


class PoolingProjector(nn.Module):
    """Each square of `side` x `side` patches is averaged into one token."""

    def __init__(self, config: PreTrainedConfig, side: int, hidden: int) -> None:
        super().__init__()
        self.side = side
        self.mm_input_projection_weight = nn.Parameter(torch.zeros(config.hidden_size, hidden))
        self.mm_soft_emb_norm = RMSNorm(config.hidden_size, config.layer_norm_eps, offset=1.0)

    def forward(self, tiles: Tensor, ops: Ops = REFERENCE) -> Tensor:
        """[tiles, patches, width] to [tiles, tokens, H]."""
        squares = in_merge_order(tiles.reshape(-1, math.isqrt(tiles.shape[1]), tiles.shape[2]), self.side)
        pooled = self.mm_soft_emb_norm(squares.view(len(tiles), -1, self.side**2, tiles.shape[2]).mean(2), ops)
        return pooled.to(self.mm_input_projection_weight.dtype) @ self.mm_input_projection_weight
