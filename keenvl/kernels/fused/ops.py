"""The Triton back end for inference."""

from collections.abc import Sequence

from torch import Tensor

from keenvl.kernels.fused.attention import attend
from keenvl.kernels.fused.dequantize import unpack
from keenvl.kernels.fused.elementwise import SIGMOID_SLOPES, activate, add_and_layer_norm, add_normed, rms_norm
from keenvl.kernels.fused.experts import experts, results_unread, run_groups
from keenvl.kernels.fused.fetching import assign_slots, copy_experts
from keenvl.kernels.fused.few_rows import feed_forward, project, suits
from keenvl.kernels.fused.joint import joint_product, suits_joint
from keenvl.kernels.fused.launch import warm_up
from keenvl.kernels.fused.packed import MOST_DENSE_TOKENS, WIDEST_TILE, dense_product
from keenvl.kernels.fused.paged_attention import attend_paged
from keenvl.kernels.fused.recurrence import delta_rule
from keenvl.kernels.fused.rotary import rotate
from keenvl.kernels.fused.routing import route, route_groups, route_scaled, router_logits, sort_picks
from keenvl.kernels.fused.sampling import draw, exponential_noise
from keenvl.kernels.operands import AttentionPlan, ExpertWeights, Norm, Rotation, Routing
from keenvl.kernels.packing import Packed, Weight, format_of
from keenvl.kernels.reference import ReferenceOps


class TritonOps(ReferenceOps):
    name = "triton"
    fuses = True

    # Fusions of several reference operations, for decoding.
    project = staticmethod(project)
    feed_forward = staticmethod(feed_forward)
    suits_few_rows = staticmethod(suits)
    add_normed = staticmethod(add_normed)
    route_scaled = staticmethod(route_scaled)
    # And for prompts.
    add_and_layer_norm = staticmethod(add_and_layer_norm)
    router_logits = staticmethod(router_logits)
    route_groups = staticmethod(route_groups)
    run_groups = staticmethod(run_groups)

    attend_paged = staticmethod(attend_paged)
    delta_rule = staticmethod(delta_rule)
    draw = staticmethod(draw)
    exponential_noise = staticmethod(exponential_noise)
    assign_slots = staticmethod(assign_slots)
    sort_picks = staticmethod(sort_picks)
    copy_experts = staticmethod(copy_experts)
    warm_up = staticmethod(warm_up)
    results_unread = staticmethod(results_unread)

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        return rms_norm(x, norm)

    def activate(self, x: Tensor, activation: str, factor: Tensor | None = None) -> Tensor:
        if activation in SIGMOID_SLOPES:
            return activate(x, activation, factor)
        return super().activate(x, activation, factor)

    def gate_in_place(self, gate: Tensor, activation: str, up: Tensor) -> Tensor:
        """`activate`, for a `gate` that nothing else holds. A long prompt's memory peaks here."""
        if activation in SIGMOID_SLOPES:
            return activate(gate, activation, up, reuses=True)
        return self.activate(gate, activation, up)

    def rotate(self, x: Tensor, rotation: Rotation, norm: Norm | None = None) -> Tensor:
        return rotate(x, rotation, norm)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, plan: AttentionPlan) -> Tensor:
        if plan.mask is None and plan.window is None and plan.ahead is None:
            return attend(query, key, value, plan)
        return super().attend(query, key, value, plan)

    def route(self, logits: Tensor, bias: Tensor | None, top_k: int, floor: float, members: Tensor | None) -> Routing:
        return route(logits, bias, top_k, floor, members)

    def unpack(self, weight: Weight) -> Tensor:
        return unpack(weight)

    def linear(self, x: Tensor, weight: Packed) -> Tensor:
        return self.linears(x, [weight])[0]

    def linears(self, x: Tensor, weights: Sequence[Packed]) -> list[Tensor]:
        """`linear` by each matrix, several to a kernel where they suit. The results may be slices of one tensor."""
        heights, linear = [weight.shape[0] for weight in weights], super().linear
        if not 0 < x.shape[:-1].numel() <= MOST_DENSE_TOKENS:
            return [linear(x, weight) for weight in weights]
        are_alike = len(set(map(format_of, weights))) == 1 and not any(height % WIDEST_TILE for height in heights[:-1])
        if len(weights) > 3 or not are_alike:
            half = len(weights) // 2
            return self.linears(x, weights[:half]) + self.linears(x, weights[half:])
        out = dense_product(x.reshape(-1, x.shape[-1]).to(weights[0].dtype).contiguous(), weights)
        return list(out.to(x.dtype).view(*x.shape[:-1], -1).split_with_sizes(heights, dim=-1))

    def joint_linears(self, x: Tensor, weights: Sequence[Tensor]) -> list[Tensor] | None:
        """The same for matrices that are not quantised; None if they are best multiplied one by one."""
        if not suits_joint(tokens := x.reshape(-1, x.shape[-1]), weights):
            return None
        out = joint_product(tokens, weights).view(*x.shape[:-1], -1)
        return list(out.split_with_sizes(list(map(len, weights)), dim=-1))

    def experts(self, x: Tensor, routing: Routing, weights: ExpertWeights) -> Tensor:
        return experts(x, routing, weights, gradients=False)
