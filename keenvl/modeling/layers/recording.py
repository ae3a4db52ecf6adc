"""`output_hidden_states` and `output_attentions`, for the decoder and the towers alike."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from keenvl.kernels.operands import AttentionPlan
from keenvl.kernels.ops import Ops
from keenvl.kernels.reference import ReferenceOps, with_keys_ahead


def _allowed_keys(plan: AttentionPlan, rows: int, new: int, length: int, device: torch.device) -> Tensor:
    """[B, 1, T, L]. Padding, which is in no span, attends to nothing."""
    allowed = torch.zeros((rows, 1, new, length), dtype=torch.bool, device=device)
    for row, start, stop in plan.spans:
        allowed[row, :, max(0, start + new - length) : max(0, stop + new - length), start:stop] = True
    return allowed.tril(length - new) if plan.causal else allowed


class _WithWeights(ReferenceOps):
    """Attention written out in full, since no fast kernel ever holds the weights."""

    def __init__(self) -> None:
        self.weights: list[Tensor] = []

    def attend(self, query: Tensor, key: Tensor, value: Tensor, plan: AttentionPlan) -> Tensor:
        (rows, new, heads, width), length = query.shape, key.shape[1]
        key, value = (it.repeat_interleave(heads // it.shape[2], dim=2) for it in (key, value))
        scores = torch.einsum("bqhd,bkhd->bhqk", query, key).float() * (plan.scale or width**-0.5)
        allowed = _allowed_keys(plan, rows, new, length, query.device) if plan.mask is None else plan.mask
        allowed = with_keys_ahead(allowed.to(query.device), plan.ahead)
        if allowed.is_floating_point():
            scores, allowed = scores + allowed.to(query.device), torch.ones_like(allowed, dtype=torch.bool)
        if plan.window is not None:
            allowed = allowed.triu(length - new - plan.window + 1)
        weights = scores.masked_fill(~allowed.to(query.device), torch.finfo(scores.dtype).min).softmax(-1)
        self.weights.append(weights.to(query.dtype))
        return torch.einsum("bhqk,bkhd->bqhd", self.weights[-1], value)


class Recording:
    """The operations for a pass through `depth` layers, and what the caller asked it to keep."""

    def __init__(self, ops: Ops, depth: int, hidden_states: Any = False, attentions: bool | None = False) -> None:
        """`hidden_states` may be the indices of those that are wanted, the input's being 0. The others are None."""
        self._weights = _WithWeights() if attentions else None
        self.ops: Ops = self._weights or ops
        if isinstance(hidden_states, bool | None):
            hidden_states = range(depth + 1 if hidden_states else 0)
        chosen = [hidden_states] if isinstance(hidden_states, int) else hidden_states
        self._wanted = {index + depth + 1 if index < 0 else index for index in chosen}
        self._states: list[Tensor | None] = []

    @property
    def is_on(self) -> bool:
        return bool(self._wanted) or self._weights is not None

    def keep(self, state: Tensor) -> None:
        """The input, and then each layer's output."""
        if self._wanted:
            self._states.append(state if len(self._states) in self._wanted else None)

    def outputs(self, last: Tensor | None = None) -> dict[str, Any]:
        """`last`, the output of a final norm, takes the place of the last layer's own."""
        states = self._states
        if last is not None and states and states[-1] is not None:
            states = [*states[:-1], last]
        attentions = None if self._weights is None else tuple(self._weights.weights)
        return {"hidden_states": tuple(states) or None, "attentions": attentions}


def asked_for(name: str, arguments: Mapping[str, Any], *configs: Any) -> Any:
    """A flag such as `output_attentions`: the call's choice, or else the first that a config makes."""
    if (choice := arguments.get(name)) is not None:
        return choice
    return next(filter(None, (getattr(config, name, None) for config in configs)), False)
