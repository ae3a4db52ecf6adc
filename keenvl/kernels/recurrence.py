"""The gated delta rule: its operands, and its definition in PyTorch.

Each value head keeps a matrix S [value width, key width]. For every token, S decays, is corrected so that it maps the
token's key nearer to its value, and is then read with its query.
"""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from keenvl.kernels.operands import Norm

NO_SLOT = -1
UNIT_EPS = 1e-6  # in scaling queries and keys to unit length
_CHUNK = 64


class DeltaWeights(NamedTuple):
    convolution: Tensor  # [channels, taps], over the queries, the keys and the values side by side
    log_rate: Tensor  # [value heads]
    step_bias: Tensor  # [value heads]
    norm: Norm  # of each head's output
    key_heads: int
    key_width: int


def state_size(channels: int, taps: int, heads: int, key_width: int, value_width: int) -> int:
    """A slot holds float32: the convolution's last inputs [taps - 1, channels], and then each head's matrix."""
    return (taps - 1) * channels + heads * value_width * key_width


@dataclass(frozen=True)
class StateTable:
    """Where the sequences of a pass keep their state. No sequence writes the slot that any reads."""

    stores: Sequence[Tensor]  # contiguous [..., size], one for each layer
    host: np.ndarray  # [sequences, 4]: first token, count of tokens, and the slots to read and to write, or NO_SLOT
    # int64, on the device, so that one CUDA graph serves any cache.
    addresses: Tensor  # [layers]: of the stores
    sequences: Tensor  # `host`, which may end in rows of no tokens
    is_decoding: bool  # no sequence has more than one token
    real: Tensor | None = None  # in padded rows, the tokens that the sequences are made of

    def on(self, device: torch.device) -> "StateTable":
        if self.sequences.device == device:
            return self
        real = None if self.real is None else self.real.to(device)
        return replace(self, addresses=self.addresses.to(device), sequences=self.sequences.to(device), real=real)


def _scan(
    query: Tensor, key: Tensor, value: Tensor, rate: Tensor, decay: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """The outputs and the last state, for [B, heads, T, width]. `rate` and the logarithm `decay` have width 1.

    Within a chunk each correction depends linearly on the earlier ones, so one triangular system gives them all.
    """
    length = query.shape[2]
    size = min(length, _CHUNK)
    padded = (F.pad(it, (0, 0, 0, -length % size)) for it in (query, key, value, rate, decay))  # which changes no state
    query, key, value, rate, decay = (it.unflatten(2, (-1, size)) for it in padded)
    since_start = decay.cumsum(3)
    is_later = torch.ones(size, size, dtype=torch.bool, device=key.device).triu(1)
    between = (since_start - since_start.mT).masked_fill(is_later, -torch.inf).exp()
    sides = rate * torch.cat([value, key * since_start.exp()], dim=-1)
    solved = torch.linalg.solve_triangular(rate * (key @ key.mT) * between, sides, upper=False, unitriangular=True)
    from_values, from_state = solved.split([value.shape[-1], key.shape[-1]], dim=-1)
    whole = since_start[..., -1:, :]
    parts = (
        from_values,
        from_state,
        query * since_start.exp(),
        query @ key.mT * between,
        key * (whole - since_start).exp(),
    )

    outputs = []
    for fresh, recalled, reading, scores, writing, fade in zip(
        *(it.unbind(2) for it in (*parts, whole.exp())), strict=True
    ):
        corrections = fresh - recalled @ state.mT
        outputs.append(reading @ state.mT + scores @ corrections)
        state = state * fade + corrections.mT @ writing
    return torch.cat(outputs, dim=2)[:, :, :length], state


def _run(mixed: Tensor, rate: Tensor, step: Tensor, weights: DeltaWeights, before: Tensor) -> tuple[Tensor, Tensor]:
    """Sequences of one length, [B, T, ...], from their slots `before` to those after."""
    (channels, taps), heads, length = weights.convolution.shape, len(weights.log_rate), mixed.shape[1]
    tail, state = before.tensor_split([(taps - 1) * channels], dim=1)
    inputs = torch.cat([tail.view(len(tail), taps - 1, channels), mixed], dim=1)
    convolved = F.conv1d(inputs.mT, weights.convolution.to(inputs)[:, None], groups=channels).mT
    keys = weights.key_heads * weights.key_width
    query, key, value = F.silu(convolved).tensor_split([keys, 2 * keys], dim=-1)

    def unit_heads(x: Tensor) -> Tensor:
        x = x.unflatten(-1, (-1, weights.key_width))
        x = x * torch.rsqrt(x.square().sum(-1, keepdim=True) + UNIT_EPS)
        return x.repeat_interleave(heads // weights.key_heads, dim=2)

    decay = -weights.log_rate.to(step).exp() * F.softplus(step + weights.step_bias)
    by_head = unit_heads(query) * weights.key_width**-0.5, unit_heads(key), value.unflatten(-1, (heads, -1))
    query, key, value, rate, decay = (
        it.transpose(1, 2) for it in (*by_head, rate.sigmoid()[..., None], decay[..., None])
    )
    out, state = _scan(query, key, value, rate, decay, state.view(len(state), heads, -1, weights.key_width))
    return out.transpose(1, 2), torch.cat([inputs[:, length:].flatten(1), state.flatten(1)], dim=1)


def delta_rule(projected: Sequence[Tensor], weights: DeltaWeights, table: StateTable, layer: int) -> Tensor:
    mixed, gate, rate, step = projected
    wide, kind, heads = torch.promote_types(mixed.dtype, torch.float32), mixed.device.type, len(weights.log_rate)
    channels, taps = weights.convolution.shape
    size = state_size(channels, taps, heads, weights.key_width, gate.shape[1] // heads)
    store, outputs = table.stores[layer].view(-1, size), []
    with torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else contextlib.nullcontext():
        for count, group in groupby(table.host.tolist(), lambda sequence: sequence[1]):
            firsts, _, sources, targets = zip(*group, strict=True)
            tokens = slice(firsts[0], firsts[-1] + count)
            before = [mixed.new_zeros(size, dtype=wide) if it == NO_SLOT else store[it].to(wide) for it in sources]
            rows = (it[tokens].to(wide).unflatten(0, (len(firsts), count)) for it in (mixed, rate, step))
            out, after = _run(next(rows), next(rows), next(rows), weights, torch.stack(before))
            outputs.append(out.flatten(0, 1))
            for target, state in zip(targets, after, strict=True):
                if target != NO_SLOT:
                    store[target] = state
        out = F.rms_norm(torch.cat(outputs), (gate.shape[1] // heads,), weights.norm.weight.to(wide), weights.norm.eps)
        return (F.pad(out.flatten(1), (0, 0, 0, len(gate) - len(out))) * F.silu(gate.to(wide))).to(gate.dtype)
