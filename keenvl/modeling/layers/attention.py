from dataclasses import replace

from torch import Tensor, nn

from keenvl.configuration.description import DecoderSpec
from keenvl.kernels.operands import Norm
from keenvl.modeling.layers.context import Context, is_bare
from keenvl.modeling.layers.norm import RMSNorm
from keenvl.modeling.layers.weights import Adaptable, format_of, projection_of, run_projections


class Attention(Adaptable):
    """Grouped-query attention with RoPE and an optional norm on each query and key head."""

    def __init__(self, decoder: DecoderSpec, layer: int) -> None:
        super().__init__()
        spec, eps = decoder.layers[layer].mixer, decoder.layers[layer].norm_eps
        self.head_width, self.window, self.rope = spec.head_width, spec.window, decoder.ropes.index(spec.rope)
        self.kv_layer = layer if spec.kv_layer is None else spec.kv_layer
        self.lends_kv = any(other.mixer.kv_layer == layer for other in decoder.layers)
        heads = {"q_proj": spec.heads}
        if spec.kv_layer is None:
            heads |= {"k_proj": spec.kv_heads, "v_proj": spec.kv_heads}
        self.widths = {name: count * spec.head_width for name, count in heads.items()}
        for name, width in self.widths.items():
            self.add_module(name, nn.Linear(decoder.hidden, width, bias=spec.bias))
        self.o_proj = nn.Linear(self.widths["q_proj"], decoder.hidden, bias=spec.bias)
        self.q_norm = RMSNorm(spec.head_width, eps) if spec.qk_norm else None
        self.k_norm = RMSNorm(spec.head_width, eps) if spec.qk_norm and spec.kv_layer is None else None

    @property
    def projections(self) -> list[nn.Module]:
        """Of the query, and of the key and the value unless those are an earlier layer's."""
        return [getattr(self, name) for name in self.widths]

    def forward(self, x: Tensor, context: Context) -> tuple[Tensor, None]:
        """A pair, as hooks written for transformers' attention expect."""
        mixed = self._attend(run_projections(x, self.projections, context.ops), context)
        return run_projections(mixed, (self.o_proj,), context.ops)[0], None

    def fused(self, hidden: Tensor, norm: RMSNorm, context: Context) -> Tensor | None:
        """`hidden + self(norm(hidden))` on the matrix-vector kernels."""
        found = [it for it in map(projection_of, (*self.projections, self.o_proj)) if it]
        if len(found) <= len(self.widths) or len({format_of(projection.weight) for projection in found[:-1]}) > 1:
            return None
        (*inputs, output), x, project = found, hidden.flatten(0, 1), context.triton.project
        qkv = project(x, [it.weight for it in inputs], norm.operand, adapters=[it.lora for it in inputs])
        heads = qkv.unflatten(0, hidden.shape[:2]).split_with_sizes(list(self.widths.values()), dim=-1)
        mixed = self._attend(list(heads), context).flatten(0, 1).contiguous()
        return project(mixed, [output.weight], residual=x, adapters=[output.lora]).view_as(hidden)

    def _attend(self, projected: list[Tensor], context: Context) -> Tensor:
        ops, rotation, rows = context.ops, context.rotations[self.rope], projected[0].shape[:2]
        query, *key_value = (x.reshape(rows.numel(), -1, self.head_width) for x in projected)
        norms: tuple[Norm, Norm] | None = None
        if self.q_norm is not None:
            key_norm = self.k_norm or self.q_norm
            if is_bare(self.q_norm, RMSNorm) and is_bare(key_norm, RMSNorm):
                norms = self.q_norm.operand, key_norm.operand
            else:
                query = self.q_norm(query, ops).to(query.dtype)
                key_value[:1] = [key_norm(key, ops).to(key.dtype) for key in key_value[:1]]

        plan, new = context.attention, (key_value[0], key_value[1]) if key_value else None
        if isinstance(plan, dict):
            table = plan[self.kv_layer].on(query.device)
            return ops.attend_paged(query, new, rotation, norms, table, self.kv_layer, self.window).view(*rows, -1)

        query = ops.rotate(query, rotation, norms and norms[0]).unflatten(0, rows)
        if new is None:
            key, value = context.shared_kv[self.kv_layer]
        else:
            key, value = ops.rotate(new[0], rotation, norms and norms[1]).unflatten(0, rows), new[1].unflatten(0, rows)
            if context.cache is not None:
                key, value = context.cache[self.kv_layer].append(key, value)
            if self.lends_kv:
                context.shared_kv[self.kv_layer] = key, value
        return ops.attend(query, key, value, replace(plan, window=self.window) if self.window else plan).flatten(2)
