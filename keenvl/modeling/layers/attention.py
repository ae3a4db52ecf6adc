from torch import Tensor, nn

from keenvl.configuration.description import DecoderSpec
from keenvl.kernels.operands import CacheTable
from keenvl.modeling.layers.context import Context, is_bare
from keenvl.modeling.layers.norm import RMSNorm
from keenvl.modeling.layers.weights import Adaptable, format_of, projection_of, run_projections


class Attention(Adaptable):
    """Grouped-query attention with RoPE and an optional norm on each query and key head."""

    def __init__(self, spec: DecoderSpec, layer: int) -> None:
        super().__init__()
        self.layer, self.head_width = layer, spec.head_width
        self.widths = [heads * spec.head_width for heads in (spec.heads, spec.kv_heads, spec.kv_heads)]
        self.q_proj = nn.Linear(spec.hidden, self.widths[0], bias=spec.attention_bias)
        self.k_proj = nn.Linear(spec.hidden, self.widths[1], bias=spec.attention_bias)
        self.v_proj = nn.Linear(spec.hidden, self.widths[2], bias=spec.attention_bias)
        self.o_proj = nn.Linear(self.widths[0], spec.hidden, bias=spec.attention_bias)
        self.q_norm = RMSNorm(spec.head_width, spec.norm_eps) if spec.qk_norm else None
        self.k_norm = RMSNorm(spec.head_width, spec.norm_eps) if spec.qk_norm else None

    def forward(self, x: Tensor, context: Context) -> Tensor:
        query, key, value = run_projections(x, (self.q_proj, self.k_proj, self.v_proj), context.ops)
        return run_projections(self._attend(query, key, value, context), (self.o_proj,), context.ops)[0]

    def fused(self, hidden: Tensor, norm: RMSNorm, context: Context) -> Tensor | None:
        """`hidden + self(norm(hidden))` on the matrix-vector kernels."""
        found = [it for it in map(projection_of, (self.q_proj, self.k_proj, self.v_proj, self.o_proj)) if it]
        if len(found) < 4 or len({format_of(projection.weight) for projection in found[:3]}) > 1:
            return None
        x, project, (weights, loras) = hidden.flatten(0, 1), context.triton.project, zip(*found, strict=True)
        qkv = project(x, weights[:3], norm.operand, adapters=loras[:3])
        query, key, value = qkv.unflatten(0, hidden.shape[:2]).split(self.widths, dim=-1)
        mixed = self._attend(query, key, value, context).flatten(0, 1)
        return project(mixed.contiguous(), weights[3:], residual=x, adapters=loras[3:]).view_as(hidden)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, context: Context) -> Tensor:
        ops, rotation, rows = context.ops, context.rotation, query.shape[:2]
        query, key, value = (x.reshape(rows.numel(), -1, self.head_width) for x in (query, key, value))
        norms = None
        if self.q_norm is not None and self.k_norm is not None:
            if is_bare(self.q_norm, RMSNorm) and is_bare(self.k_norm, RMSNorm):
                norms = self.q_norm.operand, self.k_norm.operand
            else:
                query, key = self.q_norm(query, ops).to(value.dtype), self.k_norm(key, ops).to(value.dtype)

        if isinstance(context.attention, CacheTable):
            mixed = context.triton.decode_attend(query, key, value, rotation, norms, context.attention, self.layer)
            return mixed.view(*rows, -1)

        if ops.fuses and context.cache is not None:
            cache = context.cache[self.layer]
            past = cache.make_room(key, *rows)
            query = context.triton.rotate_into(cache.buffer, past, query, key, value, rotation, norms)
            return ops.attend(query, *cache.contents(), context.attention).flatten(2)

        query_norm, key_norm = norms or (None, None)
        query = ops.rotate(query, rotation, query_norm).unflatten(0, rows)
        key = ops.rotate(key, rotation, key_norm).unflatten(0, rows)
        value = value.unflatten(0, rows)
        if context.cache is not None:
            key, value = context.cache[self.layer].append(key, value)
        return ops.attend(query, key, value, context.attention).flatten(2)
