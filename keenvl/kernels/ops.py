"""The operations that layers and the sampler call, whatever the back end."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from keenvl.kernels.operands import (
    AttentionPlan,
    DrawParams,
    ExpertWeights,
    LowRank,
    Norm,
    PageTable,
    Rotation,
    Routing,
)
from keenvl.kernels.packing import Packed, Weight
from keenvl.kernels.recurrence import DeltaWeights, StateTable


class Ops(Protocol):
    name: str
    fuses: bool  # has the kernels that do several operations at once, which have no backward pass

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        """Normalise the last axis."""

    def activate(self, x: Tensor, activation: str, factor: Tensor | None = None) -> Tensor:
        """`activation(x)`, times `factor` in a gated MLP."""

    def rotate(self, x: Tensor, rotation: Rotation, norm: Norm | None = None) -> Tensor:
        """Apply RoPE to [N, heads, D], after normalising each head if there is a `norm`."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, plan: AttentionPlan) -> Tensor:
        """Attention of [B, T, Q, D] over [B, L, G, D]. Queries outside every span give zeros."""

    def attend_paged(
        self,
        query: Tensor,
        new: tuple[Tensor, Tensor] | None,
        rotation: Rotation,
        norms: tuple[Norm, ...] | None,
        table: PageTable,
        layer: int,
        window: int | None = None,
        scale: float | None = None,
        ahead: Tensor | None = None,
    ) -> Tensor:
        """Store a batch's `new` keys and values, and attend causally over each sequence's pages.

        Heads are [N, heads, D], before their norm and RoPE. With no `new`, an earlier layer has filled `layer`'s store.
        `norms` are the query's, the key's and perhaps the value's. The last three are as in an `AttentionPlan`.
        """

    def delta_rule(self, projected: Sequence[Tensor], weights: DeltaWeights, table: StateTable, layer: int) -> Tensor:
        """A gated DeltaNet between its projections. Each sequence's state goes from one slot to another.

        `projected` is [N, ...]: the queries, keys and values side by side; the output's gate; and for each value head,
        what sets the rate of its correction and the step of its decay.
        """

    def exponential_noise(self, seeds: Sequence[int], like: Tensor) -> Tensor:
        """Noise shaped like the float32 `like` [B, V], in which a row depends on its own seed alone."""

    def draw(self, scores: Tensor, noise: Tensor, params: Sequence[DrawParams]) -> Tensor:
        """A token for each row of contiguous float32 `scores` [B, V], or 0 if its best score is not finite.

        Of weights divided by exponential `noise`, each wins in proportion to its size.
        """

    def route(self, logits: Tensor, bias: Tensor | None, top_k: int, floor: float, members: Tensor | None) -> Routing:
        """Pick by probability plus `bias`, and weigh by probability alone. `members` marks this group's tokens."""

    def unpack(self, weight: Weight) -> Tensor:
        """The weight as floats."""

    def linear(self, x: Tensor, weight: Packed) -> Tensor:
        """`x @ weight.T`. The unpacked weight is not kept for the backward pass."""

    def project_with_lora(self, x: Tensor, weights: Sequence[Weight], loras: Sequence[LowRank]) -> list[Tensor]:
        """`x @ (weight + scale * up @ down).T` for each frozen weight."""

    def experts(self, x: Tensor, routing: Routing, weights: ExpertWeights) -> Tensor:
        """The weighted sum of each token's experts, [N, H]."""
