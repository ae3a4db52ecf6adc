import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from keenvl.configuration.description import SparseSpec
from keenvl.engine.graphs import step_lock
from keenvl.kernels.operands import ExpertWeights, LowRank, Routing
from keenvl.kernels.packing import Packed, is_ordered
from keenvl.modeling.layers.context import Context, is_bare
from keenvl.modeling.layers.experts_backends import run_experts, takes_hub
from keenvl.modeling.layers.mlp import MLP
from keenvl.modeling.layers.norm import RMSNorm
from keenvl.modeling.layers.offloading import ExpertCache
from keenvl.modeling.layers.router import Router, Scores
from keenvl.modeling.layers.weights import Adaptable, unwrap_experts, weight_of


class Holding(NamedTuple):
    """A rank's experts, among `total`."""

    own: range
    total: int


class Experts(nn.Module):
    """One group's gated MLPs, stacked."""

    cache: ExpertCache | None = None  # when the weights are offloaded
    holding: Holding | None = None  # when each rank has experts of its own

    def __init__(self, count: int, hidden: int, width: int, activation: str = "silu") -> None:
        super().__init__()
        self.activation = activation
        self.gate_up_proj = nn.Parameter(torch.empty(count, 2 * width, hidden))
        self.down_proj = nn.Parameter(torch.empty(count, hidden, width))

    def __getattr__(self, name: str) -> Any:
        value: Any = super().__getattr__(name)
        if (packing := vars(self).get("packings", {}).get(name)) and value.dtype == torch.uint8:
            value.ds_shape = Packed(value, packing).shape  # where PEFT looks for a parameter's logical shape
        return value

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        if self.cache is None:
            return super()._apply(fn, recurse)
        probe = self.cache.matrices[0].new_empty(0)
        if (moved := fn(probe)).dtype != probe.dtype or moved.device != probe.device:
            raise ValueError("A model with offloaded experts cannot be moved or cast: load it again as you want it.")
        return self

    @property
    def operand(self) -> ExpertWeights:
        return ExpertWeights(weight_of(self, "gate_up_proj"), weight_of(self, "down_proj"), activation=self.activation)

    def own(self, routing: Routing, groups: int = 1, is_dense: bool = False) -> Routing:
        """With this rank's numbers for the experts of so many `groups`, and a weight of 0 for those of other ranks.

        Kernels skip those picks by their id, unless the routing must be dense: then they fall on the nearest expert.
        """
        if self.holding is None:
            return routing
        (own, total), ids = self.holding, routing.ids
        group, place = ids // total, ids % total - own.start
        nearest = place.clamp(0, len(own) - 1)
        is_own = (nearest == place) & (group < groups)
        ids = nearest if is_dense else (group * len(own) + place).where(is_own, groups * len(own))
        return Routing(ids, routing.weights * is_own)

    @contextlib.contextmanager
    def on_device(self, routing: Routing, context: Context) -> Iterator[tuple[ExpertWeights, Routing]]:
        if self.cache is None:
            yield self.operand, routing
            return
        with step_lock:  # or another thread's step could evict an expert before this one has used it
            yield self.cache.fetch(self.operand, routing, context.is_visual is None and not context.gradients)

    def forward(
        self, x: Tensor, ids: Tensor, shares: Tensor, context: Context, loras: dict[str, LowRank] | None = None
    ) -> Tensor:
        with self.on_device(self.own(Routing(ids, shares)), context) as (weights, routing):
            if loras:
                weights = weights._replace(gate_up_lora=loras.get("gate_up_proj"), down_lora=loras.get("down_proj"))
            # Merging unpacks to the dtype of loading, and `prepare_model_for_kbit_training` widens all else.
            was_merged = "packings" in vars(self) and isinstance(weights.down, Tensor)
            narrowed = x.to(weights.down.dtype) if was_merged else x
            out = run_experts(context.backends, narrowed, routing, weights, context.gradients)
            return out.to(x.dtype) if was_merged else out


class IdentityExperts(nn.Module):
    """What ERNIE has in a layer outside a modality's range: each expert hands its token back."""

    counts = True  # in a split model, on one rank alone

    def forward(self, x: Tensor, ids: Tensor, shares: Tensor, **unused: object) -> Tensor:
        return (x * shares.sum(-1, keepdim=True)).to(x.dtype) if self.counts else torch.zeros_like(x)


class ExpertGroup(Adaptable):
    """A router and its experts."""

    gate: Router
    experts: Experts

    def route_and_run(self, x: Tensor, context: Context, members: Tensor | None) -> tuple[Tensor, Tensor]:
        logits, routing = self.gate(x, context, members)
        experts, loras = unwrap_experts(self.experts)
        return experts(x, *routing, context=context, loras=loras), logits


class SparseMLP(ExpertGroup):
    """Routed experts, in one group or one for each modality, and shared experts that see every token.

    A token's modality is a mask on the device and never a branch, so the host does not wait for it.
    """

    def __init__(self, hidden: int, spec: SparseSpec) -> None:
        super().__init__()
        self.group_names = [group.name for group in spec.groups]
        for group in spec.groups:
            if group.name:
                self.add_module(group.name, ExpertGroup())
            holder = self.get_submodule(group.name)
            holder.gate = Router(hidden, spec)
            holder.experts = Experts(spec.experts, hidden, group.width) if group.width else IdentityExperts()
        shared, self.gates_shared = MLP(hidden, spec.shared) if spec.shared else None, spec.gates_shared
        if spec.gates_shared:
            self.shared_expert, self.shared_expert_gate = shared, Scores(hidden, 1, bias=False)
        else:
            self.shared_experts = shared

    @property
    def shared(self) -> MLP | None:
        return self.shared_expert if self.gates_shared else self.shared_experts

    def _run_shared(self, x: Tensor, context: Context, before_norm: tuple[Tensor, RMSNorm] | None = None) -> Tensor:
        mlp = self.shared
        assert mlp is not None
        out = mlp.fused(*before_norm, context, adds_input=False) if before_norm and is_bare(mlp, MLP) else None
        out = mlp(x, context) if out is None else out
        return out * self.shared_expert_gate(x).sigmoid() if self.gates_shared else out

    @property
    def groups(self) -> list[ExpertGroup]:
        return [getattr(self, name) if name else self for name in self.group_names]

    def forward(self, x: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        """The output, and each token's router logits [N, E] within its own group."""
        tokens, (first, *others), is_visual = x.flatten(0, 1), self.groups, context.is_visual
        out, logits = first.route_and_run(tokens, context, None if is_visual is None else ~is_visual)
        if is_visual is not None:
            visual_out, visual_logits = others[0].route_and_run(tokens, context, is_visual)
            out, logits = out + visual_out, torch.where(is_visual[:, None], visual_logits, logits)
        out = out.view_as(x)
        return self.summed(out if self.shared is None else out + self._run_shared(x, context)), logits

    def fused(self, hidden: Tensor, norm: RMSNorm, context: Context, adds_input: bool = True) -> Tensor | None:
        """`hidden + self(norm(hidden))` in fewer kernels; None if a router or a group of experts has to be called."""
        if not context.backends.allows_triton_experts:
            return None
        parts = []
        for group in self.groups[: 1 if context.is_visual is None else None]:
            router, (experts, loras) = group.gate, unwrap_experts(group.experts)
            if loras or not (is_bare(router, Router) and is_bare(experts, Experts)):
                return None
            parts.append((router, experts))
        if context.takes_matvec() and context.is_visual is None:
            return self._on_matvec(hidden, norm, context, *parts[0], adds_input)
        return self._in_one_pass(hidden, norm, context, parts, adds_input)

    def _on_matvec(
        self, hidden: Tensor, norm: RMSNorm, context: Context, router: Router, experts: Experts, adds_input: bool
    ) -> Tensor | None:
        shared = self.shared.operand() if self.shared and is_bare(self.shared, MLP) else None
        if (self.shared is not None and shared is None) or any(map(is_ordered, experts.operand.matrices)):
            return None

        gates = [self.shared_expert_gate] if self.gates_shared else []
        if not all(is_bare(it, Scores) and it.weight.dtype == router.weight.dtype for it in gates):
            return None

        x, gate = hidden.flatten(0, 1), None
        logits = context.triton.project(
            x, [router.weight, *(it.weight for it in gates)], norm.operand, dtype=torch.float32
        )
        if gates:
            logits, gate = logits[:, :-1].contiguous(), logits[:, -1].clone()
        context.backends.record("experts", "triton")
        with experts.on_device(experts.own(router.pick(logits, context), is_dense=True), context) as routed:
            return context.triton.feed_forward(x, norm.operand, shared, routed, adds_input, gate).view_as(hidden)

    def _in_one_pass(
        self, hidden: Tensor, norm: RMSNorm, context: Context, parts: list[tuple[Router, Experts]], adds_input: bool
    ) -> Tensor | None:
        """Both groups share one routing, one sort and one sum, which also adds the shared experts and the residual."""
        ops, norm_operand, spec = context.triton, norm.operand, parts[0][0].spec
        groups, flat = [experts.operand for _, experts in parts], hidden.flatten(0, 1)
        for (_, experts), weights in zip(parts, groups, strict=True):
            same_dtype = weights.down.dtype == norm_operand.weight.dtype == hidden.dtype
            if not same_dtype or experts.cache is not None or takes_hub(context.backends, flat, weights):
                return None

        normed = ops.rms_norm(hidden, norm_operand)
        x = normed.flatten(0, 1)
        scores = [(router.score(x, context), router.offsets()) for router, _ in parts]
        routing = ops.route_groups(scores, spec.top_k, spec.weight_floor, context.is_visual)
        context.backends.record("experts", "triton")

        def shared() -> Tensor:
            return self._run_shared(normed, context, (hidden, norm)).expand_as(hidden).contiguous()

        routing, residual = parts[0][1].own(routing, len(parts)), hidden if adds_input else None
        return ops.run_groups(x, routing, groups, None if self.shared is None else shared, residual).view_as(hidden)
