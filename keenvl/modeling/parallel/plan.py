"""What is split among the ranks. Towers, routers and norms stay whole.

A rank's block is an ordinary one with fewer heads, columns or experts, so it runs on the same kernels. It gives a part
of the block's output, and the ranks add those up.
"""

from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from keenvl.configuration.description import AttentionSpec
from keenvl.engine.peers import Peers
from keenvl.kernels.packing import RUN
from keenvl.modeling.layers.attention import Attention
from keenvl.modeling.layers.delta import DeltaNet
from keenvl.modeling.layers.experts import Experts, Holding, IdentityExperts, SparseMLP
from keenvl.modeling.layers.mlp import MLP
from keenvl.modeling.layers.weights import weight_of
from keenvl.modeling.parallel.shards import Shard, hold_shard
from keenvl.modeling.parallel.vocabulary import SplitEmbedding, SplitHead


def part_of(count: int, index: int, parts: int) -> range:
    """The first parts are the larger, so rank 0, which plans an engine's memory, needs the most."""
    size, larger = divmod(count, parts)
    return range(index * size + min(index, larger), (index + 1) * size + min(index + 1, larger))


def _times(run: range, step: int, after: int = 0) -> range:
    return range(after + run.start * step, after + run.stop * step)


def heads_of(spec: AttentionSpec, rank: int, ranks: int) -> tuple[range, range] | None:
    """A rank's query heads, and the KV heads that those read. None if some rank would have none."""
    readers = spec.heads // spec.kv_heads
    if ranks <= spec.kv_heads:
        return _times(own := part_of(spec.kv_heads, rank, ranks), readers), own
    if ranks > spec.heads:
        return None
    head = next(head for head in range(spec.kv_heads) if rank in part_of(ranks, head, spec.kv_heads))
    holders = part_of(ranks, head, spec.kv_heads)
    return _times(part_of(readers, holders.index(rank), len(holders)), 1, head * readers), range(head, head + 1)


@dataclass
class _Splitter:
    peers: Peers
    shards: dict[tuple[nn.Module, str], Shard] = field(default_factory=dict)

    def cut(self, module: nn.Module, name: str, axis: int, *runs: range) -> None:
        self.shards[module, name] = hold_shard(module, name, axis, runs)

    def outputs(self, linear: Any, *runs: range) -> int:
        for name in list(dict(linear.named_parameters())):
            self.cut(linear, name, 0, *runs)
        linear.out_features = sum(map(len, runs))
        return linear.out_features

    def inputs(self, linear: Any, run: range) -> None:
        self.cut(linear, "weight", 1, run)
        linear.in_features = len(run)
        if linear.bias is not None and self.peers.rank:  # or it would be added once for each rank
            self.cut(linear, "bias", 0)

    def own(self, count: int, what: str) -> range:
        if count < self.peers.size:
            raise ValueError(f"{count} {what} do not go round {self.peers.size} ranks. Use {count} ranks at most.")
        return part_of(count, self.peers.rank, self.peers.size)

    def columns(self, module: nn.Module, name: str) -> range:
        """Of an MLP's last matrix. A quantised one is cut between the runs of weights that share a scale."""
        width = weight_of(module, name).shape[-1]
        unit = RUN if "packings" in vars(module) and not width % RUN and width >= RUN * self.peers.size else 1
        return _times(self.own(width // unit, "columns of an MLP"), unit)

    def attention(self, block: Attention) -> None:
        spec = block.spec
        if (heads := heads_of(spec, self.peers.rank, self.peers.size)) is None:
            return
        queries, keys = heads
        for name, width in block.widths.items():
            run = _times(queries, width // spec.heads) if name == "q_proj" else _times(keys, spec.head_width)
            block.widths[name] = self.outputs(getattr(block, name), run)
        self.inputs(block.o_proj, _times(queries, spec.head_width))
        block.spec, block.peers = replace(spec, heads=len(queries), kv_heads=len(keys)), self.peers

    def delta_net(self, block: DeltaNet) -> None:
        spec = block.spec
        if spec.key_heads < self.peers.size:
            return
        keys = self.own(spec.key_heads, "heads")
        values, all_keys = _times(keys, spec.value_heads // spec.key_heads), spec.key_heads * spec.key_width
        channels = [_times(keys, spec.key_width, after) for after in (0, all_keys)]
        channels.append(_times(values, spec.value_width, 2 * all_keys))
        runs = channels, [_times(values, spec.value_width)], [values], [values]
        for name, own in zip(block.widths, runs, strict=True):
            block.widths[name] = self.outputs(getattr(block, name), *own)
        self.cut(block.conv1d, "weight", 0, *channels)
        for name in ("dt_bias", "A_log"):
            self.cut(block, name, 0, values)
        self.inputs(block.out_proj, _times(values, spec.value_width))
        block.spec, block.peers = replace(spec, key_heads=len(keys), value_heads=len(values)), self.peers

    def mlp(self, block: MLP) -> None:
        self.inputs(block.down_proj, own := self.columns(block.down_proj, "weight"))
        self.outputs(block.gate_proj, own)
        self.outputs(block.up_proj, own)

    def experts(self, experts: Experts | IdentityExperts, whole: bool) -> None:
        if isinstance(experts, IdentityExperts):
            experts.counts = not self.peers.rank
            return
        count, _, width = experts.operand.down.shape
        if whole:
            experts.holding = Holding(own := self.own(count, "experts"), count)
            self.cut(experts, "gate_up_proj", 0, own)
            self.cut(experts, "down_proj", 0, own)
        else:
            self.cut(experts, "down_proj", 2, own := self.columns(experts, "down_proj"))
            self.cut(experts, "gate_up_proj", 1, own, _times(own, 1, width))

    def layer(self, layer: Any, splits_dense: bool, whole_experts: bool) -> None:
        if splits_dense:
            (self.attention if isinstance(layer.mixer, Attention) else self.delta_net)(layer.mixer)
            layer.spec = replace(layer.spec, mixer=layer.mixer.spec)
        for group in layer.expert_groups:
            self.experts(group.experts, whole_experts)
        is_sparse = isinstance(layer.mlp, SparseMLP)
        if is_sparse or splits_dense:  # shared experts are added up with the routed ones
            if (dense := layer.mlp.shared if is_sparse else layer.mlp) is not None:
                self.mlp(dense)
            layer.mlp.peers = self.peers
        layer.peers = self.peers

    def vocabulary(self, model: Any) -> None:
        decoder, ranks = model.model.decoder, self.peers.size
        own = self.own(count := decoder.embed_tokens.num_embeddings, "tokens")
        decoder.embed_tokens = SplitEmbedding(decoder.embed_tokens, own, self.peers)
        model.lm_head = SplitHead(model.lm_head, [len(part_of(count, it, ranks)) for it in range(ranks)], self.peers)
        for module in (decoder.embed_tokens, model.lm_head):
            self.cut(module, "weight", 0, own)


def split(model: Any, peers: Peers, splits_dense: bool, whole_experts: bool) -> dict[str, Shard]:
    """Give a model whose weights are not loaded yet one rank's shapes. Returns what is to be read, by parameter."""
    splitter, decoder = _Splitter(peers), model.model.decoder
    if whole_experts and not decoder.spec.has_experts:
        raise ValueError("ep_size was given, and this model has no experts. Pass tp_size alone.")
    for layer in decoder.layers:
        splitter.layer(layer, splits_dense, whole_experts)
    if splits_dense:
        splitter.vocabulary(model)
    decoder._spec = replace(decoder.spec, layers=tuple(layer.spec for layer in decoder.layers))
    model.model.peers, names = peers, {module: name for name, module in model.named_modules()}
    return {f"{names[module]}.{name}": shard for (module, name), shard in splitter.shards.items()}
