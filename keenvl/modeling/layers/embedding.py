"""Token embeddings that are scaled, and those that each layer has of its own."""

import functools

import torch
from torch import Tensor, nn

from keenvl.engine.tokens import UNKNOWN

_TELLING_CHANNELS = 64


@functools.cache
def _rounded(scale: float, dtype: torch.dtype) -> float:
    return torch.tensor(scale, device="cpu").to(dtype).item()


class ScaledEmbedding(nn.Embedding):
    def __init__(self, vocabulary: int, width: int, pad_token_id: int | None, scale: float) -> None:
        super().__init__(vocabulary, width, pad_token_id)
        self.embed_scale = scale  # under the name by which PEFT scales an adapter too

    def forward(self, ids: Tensor) -> Tensor:
        """The scale is rounded to the weights' dtype first, as it was in training."""
        return super().forward(ids) * _rounded(self.embed_scale, self.weight.dtype)


@torch.no_grad()
def ids_of(embeddings: Tensor, table: nn.Embedding, vocabulary: int) -> Tensor:
    """The token that each of `embeddings` [..., H] was looked up from, or UNKNOWN."""

    def hashes(rows: Tensor) -> Tensor:
        bits = rows[..., :_TELLING_CHANNELS].float().view(torch.int32).long()
        return (bits * torch.arange(1, bits.shape[-1] + 1, device=bits.device) ** 5).sum(-1)

    every_id = torch.arange(vocabulary, device=embeddings.device)
    known, order = torch.cat([hashes(table(ids).to(embeddings)) for ids in every_id.split(2**14)]).sort(stable=True)
    ids = order[torch.searchsorted(known, hashes(embeddings)).clamp(max=len(order) - 1)]
    return ids.where((table(ids).to(embeddings) == embeddings).all(-1), UNKNOWN)
