"""The embeddings and the head, of which each rank holds a run of the tokens."""

from collections.abc import Sequence

from torch import Tensor, nn

from keenvl.engine.peers import Peers
from keenvl.modeling.layers.embedding import ScaledEmbedding


class SplitEmbedding(ScaledEmbedding):
    def __init__(self, whole: nn.Embedding, own: range, peers: Peers) -> None:
        with whole.weight.device:
            super().__init__(whole.num_embeddings, whole.embedding_dim, None, getattr(whole, "embed_scale", 1.0))
        self.weight, self.own, self.peers = whole.weight, own, peers

    def forward(self, ids: Tensor) -> Tensor:
        places = (ids - self.own.start).clamp(0, len(self.own) - 1)
        return self.peers.add_up(super().forward(places) * (places + self.own.start == ids)[..., None])


class SplitHead(nn.Linear):
    def __init__(self, whole: nn.Linear, counts: Sequence[int], peers: Peers) -> None:
        """`counts` has each rank's number of tokens."""
        super().__init__(whole.in_features, whole.out_features, bias=False, device=whole.weight.device)
        self.weight, self.counts, self.peers = whole.weight, counts, peers

    def forward(self, hidden: Tensor) -> Tensor:
        return self.peers.concatenate(super().forward(hidden), self.counts)
