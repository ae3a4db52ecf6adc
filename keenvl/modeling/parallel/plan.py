"""What is split among the ranks, in the styles of transformers' plans. Towers, routers and norms stay whole."""

import re
from dataclasses import dataclass
from math import gcd

from torch import Tensor, nn

from keenvl.configuration.description import AttentionSpec, DecoderSpec
from keenvl.kernels.operands import ExpertWeights, Routing
from keenvl.modeling.decoder import Decoder
from keenvl.modeling.layers.attention import Attention
from keenvl.modeling.layers.context import Context
from keenvl.modeling.layers.experts import Experts
from keenvl.modeling.layers.experts_backends import run_experts
from keenvl.modeling.layers.mlp import MLP
from keenvl.modeling.parallel.peers import Peers
from keenvl.modeling.parallel.shards import shard_of

Styles = dict[type[nn.Module], dict[str, str]]

TENSOR_STYLES: Styles = {
    Decoder: {"embed_tokens": "embedding_rowwise"},
    # The unit styles keep heads whole, and give several ranks the same ones where they do not go round.
    Attention: dict.fromkeys(("q_proj", "k_proj", "v_proj"), "unit_colwise") | {"o_proj": "unit_rowwise"},
    MLP: {"gate_proj": "colwise", "up_proj": "colwise", "down_proj": "rowwise"},
    Experts: {"gate_up_proj": "packed_colwise", "down_proj": "rowwise"},
}
HEAD_RULE = {"lm_head": "colwise_gather_output"}
EXPERT_STYLES: Styles = {Experts: {"gate_up_proj": "grouped_gemm", "down_proj": "grouped_gemm"}}


def rules_for(model: nn.Module, styles: Styles) -> dict[str, str]:
    return {
        f"{name}.{part}": style
        for name, module in model.named_modules()
        for part, style in styles.get(type(module), {}).items()
    }


def for_any_layer(rules: dict[str, str]) -> dict[str, str]:
    return {re.sub(r"\.\d+\.", ".*.", name): style for name, style in rules.items()}


def _heads_divide(spec: AttentionSpec, ranks: int) -> bool:
    """Whether each rank's query heads come with the KV heads that they read, and with no others."""
    kv_shards = gcd(spec.kv_heads, ranks)
    return kv_shards in (spec.kv_heads, gcd(spec.heads, ranks))


def obstacle_to_splitting(spec: DecoderSpec, ranks: int, splits_dense: bool, whole_experts: bool) -> str | None:
    for mixer in spec.attentions:
        if splits_dense and not _heads_divide(mixer, ranks):
            return f"{mixer.heads} query heads with {mixer.kv_heads} KV heads do not divide among {ranks} ranks"
    for layer in spec.sparse_layers:
        if whole_experts and layer.experts % ranks:
            return f"{layer.experts} experts do not divide among {ranks} ranks"
        for group in layer.groups:
            if not whole_experts and group.width and group.width % ranks:
                return f"An expert's width of {group.width} does not divide among {ranks} ranks"
    return None


@dataclass(frozen=True)
class SplitExperts:
    """The `forward` of experts of which a rank holds some, or a slice of each. All ranks see all tokens.

    transformers' styles for this shard the weights, but their `forward` cannot hand a `Context` on.
    """

    experts: Experts
    peers: Peers

    def __call__(self, x: Tensor, ids: Tensor, shares: Tensor, context: Context, loras: object = None) -> Tensor:
        weights = ExpertWeights(shard_of(self.experts.gate_up_proj), shard_of(self.experts.down_proj))
        if (count := weights.down.shape[0]) < self.experts.down_proj.shape[0]:
            ids = ids - self.peers.rank * count
            is_mine = (ids >= 0) & (ids < count)
            ids, shares = ids.where(is_mine, count), shares * is_mine
        return self.peers.add_up(run_experts(context.backends, x, Routing(ids, shares), weights, context.gradients))
