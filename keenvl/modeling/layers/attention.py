from dataclasses import replace

from torch import Tensor, nn

from keenvl.configuration.description import AttentionSpec, DecoderSpec
from keenvl.kernels.operands import Norm
from keenvl.kernels.packing import format_of
from keenvl.modeling.layers.context import Context, is_bare
from keenvl.modeling.layers.norm import RMSNorm, WeightlessNorm
from keenvl.modeling.layers.weights import Adaptable, projection_of, run_projections


class Attention(Adaptable):
    """Grouped-query attention with RoPE and an optional norm on each head."""

    def __init__(self, decoder: DecoderSpec, layer: int) -> None:
        super().__init__()
        spec, eps = decoder.layers[layer].mixer, decoder.layers[layer].norm_eps
        assert isinstance(spec, AttentionSpec)
        self.spec, self.rope, has_kv = spec, decoder.ropes.index(spec.rope), spec.kv_layer is None
        self.head_width, self.window = spec.head_width, spec.window
        self.kv_layer = layer if spec.kv_layer is None else spec.kv_layer
        self.lends_kv = any(other.kv_layer == layer for other in decoder.attentions)
        heads = {"q_proj": spec.heads * (2 if spec.gated else 1)}
        if has_kv:
            heads |= dict.fromkeys(("k_proj",) if spec.keys_as_values else ("k_proj", "v_proj"), spec.kv_heads)
        self.widths = {name: count * spec.head_width for name, count in heads.items()}
        for name, width in self.widths.items():
            self.add_module(name, nn.Linear(decoder.hidden, width, bias=spec.bias))
        self.o_proj = nn.Linear(spec.heads * spec.head_width, decoder.hidden, bias=spec.bias)
        self.q_norm = RMSNorm(spec.head_width, eps, decoder.norm_offset) if spec.qk_norm else None
        self.k_norm = RMSNorm(spec.head_width, eps, decoder.norm_offset) if spec.qk_norm and has_kv else None
        self.v_norm = WeightlessNorm(eps) if spec.value_norm and has_kv else None

    @property
    def projections(self) -> list[nn.Module]:
        """Of the query, and of the key and the value unless those come from elsewhere."""
        return [getattr(self, name) for name in self.widths]

    def forward(self, x: Tensor, context: Context) -> tuple[Tensor, None]:
        """A pair, as hooks written for transformers' attention expect."""
        mixed = self._attend(run_projections(x, self.projections, context.ops), context)
        return self.summed(run_projections(mixed, (self.o_proj,), context.ops)[0]), None

    def fused(self, hidden: Tensor, norm: RMSNorm, context: Context, adds_input: bool = True) -> Tensor | None:
        """`hidden + self(norm(hidden))` on the matrix-vector kernels."""
        found = [it for it in map(projection_of, (*self.projections, self.o_proj)) if it]
        if len(found) <= len(self.widths) or len({format_of(projection.weight) for projection in found[:-1]}) > 1:
            return None
        (*inputs, output), x, project = found, hidden.flatten(0, 1), context.triton.project
        if not (context.takes_matvec() or context.triton.suits_few_rows(x, norm.operand, *zip(*found, strict=True))):
            return None
        qkv = project(x, [it.weight for it in inputs], norm.operand, adapters=[it.lora for it in inputs])
        heads = qkv.unflatten(0, hidden.shape[:2]).split_with_sizes(list(self.widths.values()), dim=-1)
        mixed = self._attend(list(heads), context).flatten(0, 1).contiguous()
        residual = x if adds_input else None
        return project(mixed, [output.weight], residual=residual, adapters=[output.lora]).view_as(hidden)

    def _with_norms(self, heads: list[Tensor], context: Context) -> tuple[Norm, ...] | None:
        """The norms of the query, the key and the value, for the kernel. Those that must be called are, in place."""
        if self.q_norm is None:
            return None
        key_norm, value_norm = self.k_norm or self.q_norm, self.v_norm
        if value_norm is not None and not (isinstance(context.attention, dict) and is_bare(value_norm, WeightlessNorm)):
            heads[2], value_norm = value_norm(heads[2], context.ops), None
        if is_bare(self.q_norm, RMSNorm) and is_bare(key_norm, RMSNorm):
            norms = self.q_norm.operand, key_norm.operand
            return norms if value_norm is None else (*norms, value_norm.operand_for(heads[2]))
        for index, norm in zip(range(len(heads)), filter(None, (self.q_norm, key_norm, value_norm)), strict=False):
            heads[index] = norm(heads[index], context.ops).to(heads[index].dtype)
        return None

    def _attend(self, projected: list[Tensor], context: Context) -> Tensor:
        if not self.spec.gated:
            return self._mix(projected, context)
        query, gate = projected[0].unflatten(-1, (-1, 2, self.head_width)).unbind(-2)
        return (self._mix([query, *projected[1:]], context).view_as(gate) * gate.sigmoid()).flatten(2)

    def _mix(self, projected: list[Tensor], context: Context) -> Tensor:
        spec, rows, device = self.spec, projected[0].shape[:2], projected[0].device
        heads = [x.reshape(rows.numel(), -1, self.head_width) for x in projected]
        if len(heads) == 2:
            heads.append(heads[1])
        norms, plan = self._with_norms(heads, context), context.attention
        query, new = heads[0], (heads[1], heads[2]) if heads[1:] else None
        if (
            isinstance(plan, dict)
            and new is None
            and (store := plan[self.kv_layer].stores[self.kv_layer]).device != device
        ):
            query, context = query.to(store.device), context.on(store.device)  # the kernel runs where the keys are
            norms = norms and tuple(norm._replace(weight=norm.weight.to(store.device)) for norm in norms)
        ops, rotation, ahead = context.ops, context.rotations[self.rope], context.ahead if spec.both_ways else None
        if isinstance(plan, dict):
            table = plan[self.kv_layer].on(query.device)
            mixed = ops.attend_paged(query, new, rotation, norms, table, self.kv_layer, self.window, spec.scale, ahead)
            return mixed.view(*rows, -1).to(device)

        query = ops.rotate(query, rotation, norms[0] if norms else None).unflatten(0, rows)
        if new is None:
            key, value = (it.to(device) for it in context.shared_kv[self.kv_layer])
        else:
            key = ops.rotate(new[0], rotation, norms[1] if norms else None).unflatten(0, rows)
            value = new[1].unflatten(0, rows)
            if context.cache is not None:
                key, value = context.cache[self.kv_layer].append(key, value)
            if self.lends_kv:
                context.shared_kv[self.kv_layer] = key, value
        if self.window or spec.scale or ahead is not None:
            window = None if plan.is_callers else self.window
            plan = replace(plan, window=window, scale=spec.scale, ahead=None if ahead is None else ahead.view(rows))
        return ops.attend(query, key, value, plan).flatten(2)
