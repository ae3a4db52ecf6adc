"""The gated delta rule in three kernels: the convolution, the recurrence, and the gated norm.

A head's matrix stays in registers while its program walks along a sequence. Long ones go in chunks.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from keenvl.kernels.fused.chunked_recurrence import run_chunks, sequence_at, softplus
from keenvl.kernels.fused.intrinsics import rsqrt
from keenvl.kernels.fused.launch import await_previous, blocks_of, launch, power_of_two, release_next, with_dense_rows
from keenvl.kernels.recurrence import UNIT_EPS, DeltaWeights, StateTable

_FEWEST_IN_CHUNKS = 8  # tokens


@triton.jit
def _input_at(places, x, tail, has_tail, live, stride, C: tl.constexpr, TAPS: tl.constexpr):
    """The convolution's inputs. Those before the sequence's first token are in the state's `tail`."""
    new = tl.load(x + places.to(tl.int64) * stride, mask=live & (places >= 0), other=0).to(tl.float32)
    return new + tl.load(tail + (places + TAPS - 1) * C, mask=live & (places < 0) & has_tail, other=0)


@triton.jit(do_not_specialize=["layer"])
def _convolve_kernel(
    x, weight, out, sequences, addresses, layer, eps, stride,
    C: tl.constexpr, TAPS: tl.constexpr, SIZE: tl.constexpr, KEY_HEADS: tl.constexpr,
    DK: tl.constexpr, DV: tl.constexpr, TOKENS: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    # A program takes one head of the queries, the keys or the values, and every so-manieth block of tokens.
    release_next(OVERLAP)
    head, lanes = tl.program_id(0), tl.arange(0, BLOCK)[None, :]
    first, count, source, target, reads, writes = sequence_at(sequences, tl.program_id(1), addresses, layer, SIZE)
    is_value = head >= 2 * KEY_HEADS
    channels = tl.where(is_value, 2 * KEY_HEADS * (DK - DV) + head * DV, head * DK) + lanes
    inside = lanes < tl.where(is_value, DV, DK)
    x, out, source = x + first * stride + channels, out + first * C + channels, source + channels
    await_previous(OVERLAP)
    for start in range(tl.program_id(2) * TOKENS, count, tl.num_programs(2) * TOKENS):
        places = start + tl.arange(0, TOKENS)[:, None]
        live, total = inside & (places < count), tl.zeros((TOKENS, BLOCK), tl.float32)
        for tap in tl.static_range(TAPS):
            factor = tl.load(weight + channels * TAPS + tap, mask=inside, other=0).to(tl.float32)
            total += factor * _input_at(places + (tap + 1 - TAPS), x, source, reads, live, stride, C, TAPS)
        total *= tl.sigmoid(total)
        total *= tl.where(is_value, 1.0, rsqrt(tl.sum(total * total, axis=1, keep_dims=True) + eps))
        tl.store(out + places.to(tl.int64) * C, total, mask=live)
    if writes & (count > 0) & (tl.program_id(2) == 0):
        kept = tl.arange(0, triton.next_power_of_2(TAPS))[:, None]
        is_kept = inside & (kept < TAPS - 1)
        last = _input_at(count + kept + (1 - TAPS), x, source, reads, is_kept, stride, C, TAPS)
        tl.store(target + kept * C + channels, last, mask=is_kept)


@triton.jit
def _token(query, key, value, rate, step, in_key, in_value, live):
    heads = tl.load(query, mask=in_key & live, other=0), tl.load(key, mask=in_key & live, other=0)
    scalars = tl.load(rate, mask=live, other=0), tl.load(step, mask=live, other=0)
    return heads[0], heads[1], tl.load(value, mask=in_value & live, other=0), scalars[0], scalars[1]


@triton.jit(do_not_specialize=["layer"])
def _recurrence_kernel(
    x, rates, steps, log_rate, step_bias, out, sequences, addresses, layer, scale,
    RATE_STRIDE: tl.constexpr, STEP_STRIDE: tl.constexpr, C: tl.constexpr, TAIL: tl.constexpr, SIZE: tl.constexpr,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr,
    TOO_MANY: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    # The rows of a head's matrix do not depend on each other, so a program takes a few.
    release_next(OVERLAP)
    head = tl.program_id(1)
    first, count, source, target, reads, writes = sequence_at(sequences, tl.program_id(2), addresses, layer, SIZE)
    count = tl.where(count < TOO_MANY, count, 0)
    rows, lanes = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    in_key, in_value, cells = lanes < DK, rows < DV, TAIL + (head * DV + rows) * DK + lanes
    # An earlier step wrote the state, so it is read while the kernel before this one ends.
    state = tl.load(source + cells, mask=in_key & in_value & reads & (count > 0), other=0)
    fading, bias = -tl.exp(tl.load(log_rate + head).to(tl.float32)), tl.load(step_bias + head).to(tl.float32)
    await_previous(OVERLAP)

    queries = x + first * C + head // (HEADS // KEY_HEADS) * DK + lanes
    values = x + first * C + 2 * KEY_HEADS * DK + head * DV + rows
    rates, steps = rates + first * RATE_STRIDE + head, steps + first * STEP_STRIDE + head
    out += (first * HEADS + head) * DV + rows
    query, key, value, rate, step = _token(
        queries, queries + KEY_HEADS * DK, values, rates, steps, in_key, in_value, count > 0
    )
    for token in range(count):
        q, k, v, r, s = (
            query.to(tl.float32),
            key.to(tl.float32),
            value.to(tl.float32),
            rate.to(tl.float32),
            step.to(tl.float32),
        )
        queries, values, rates, steps = queries + C, values + C, rates + RATE_STRIDE, steps + STEP_STRIDE
        # The next token is fetched while this one is worked on.
        query, key, value, rate, step = _token(
            queries, queries + KEY_HEADS * DK, values, rates, steps, in_key, in_value, token + 1 < count
        )
        state *= tl.exp(fading * softplus(s + bias))
        state += tl.sigmoid(r) * (v - tl.sum(state * k, axis=1, keep_dims=True)) * k
        tl.store(out, tl.sum(state * q, axis=1, keep_dims=True) * scale, mask=in_value)
        out += HEADS * DV
    tl.store(target + cells, state, mask=in_key & in_value & writes & (count > 0))


@triton.jit
def _gated_norm_kernel(
    x, gate, weight, out, eps, STRIDE: tl.constexpr, HEADS: tl.constexpr, D: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    release_next(OVERLAP)
    token, heads = tl.program_id(0).to(tl.int64), tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    lanes = tl.arange(0, BLOCK)[None, :]
    scale = tl.load(weight + lanes, mask=lanes < D, other=0).to(tl.float32)
    await_previous(OVERLAP)
    channels, inside = heads * D + lanes, (heads < HEADS) & (lanes < D)
    values = tl.load(x + token * HEADS * D + channels, mask=inside, other=0).to(tl.float32)
    gates = tl.load(gate + token * STRIDE + channels, mask=inside, other=0).to(tl.float32)
    values *= rsqrt(tl.sum(values * values, axis=1, keep_dims=True) / D + eps) * scale
    tl.store(out + token * HEADS * D + channels, values * gates * tl.sigmoid(gates), mask=inside)


def delta_rule(projected: Sequence[Tensor], weights: DeltaWeights, table: StateTable, layer: int) -> Tensor:
    mixed, gate, rate, step = map(with_dense_rows, projected)
    (channels, taps), heads, (tokens, width) = weights.convolution.shape, len(weights.log_rate), gate.shape
    key_heads, key_width, value_width = weights.key_heads, weights.key_width, width // heads
    tail, count = (taps - 1) * channels, len(table.sequences)
    size, where = tail + width * key_width, (table.sequences, table.addresses, layer)

    convolved, read = mixed.new_empty((tokens, channels)), gate.new_empty((tokens, width))
    block, shares, warps = (1, 1, 1) if table.is_decoding else (16, 8, 4)
    launch(
        _convolve_kernel, (2 * key_heads + heads, count, shares),
        mixed, weights.convolution.contiguous(), convolved, *where, UNIT_EPS, mixed.stride(0), channels, taps, size,
        key_heads, key_width, value_width, block, power_of_two(max(key_width, value_width)), num_warps=warps,
    )  # fmt: skip
    if not table.is_decoding:
        run_chunks(convolved, rate, step, read, weights, where, (tail, size), _FEWEST_IN_CHUNKS)
    launch(
        _recurrence_kernel, (blocks_of(value_width, 16), heads, count),
        convolved, rate, step, weights.log_rate, weights.step_bias, read, *where, key_width**-0.5,
        rate.stride(0), step.stride(0), channels, tail, size, key_heads, heads, key_width, value_width,
        _FEWEST_IN_CHUNKS, 16, power_of_two(key_width), num_stages=1,
    )  # fmt: skip
    launch(
        _gated_norm_kernel, (tokens, blocks_of(heads, 8)),
        read, gate, weights.norm.weight, read, weights.norm.eps, gate.stride(0), heads, value_width, 8,
        power_of_two(value_width),
    )  # fmt: skip
    return read
