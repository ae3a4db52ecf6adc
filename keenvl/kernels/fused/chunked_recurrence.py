"""The gated delta rule for prompts, a chunk of tokens at a time, on the tensor cores.

Within a chunk, each token's correction depends linearly on the earlier ones. One kernel solves that for all chunks at
once. A second walks along the chunks with the state, and needs only matrix products.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from keenvl.kernels.fused.launch import blocks_of, dot_width, launch
from keenvl.kernels.recurrence import DeltaWeights

_ROWS, _MOST_SHARES = 32, 16


@triton.jit
def sequence_at(sequences, index, addresses, layer, SIZE: tl.constexpr):
    """Its first token and their count; the slots that it reads and writes; and whether it has each."""
    row, store = sequences + 4 * index, tl.load(addresses + layer).to(tl.pointer_type(tl.float32))
    source, target, store = tl.load(row + 2), tl.load(row + 3), tl.multiple_of(store, 16)
    return (
        tl.load(row),
        tl.load(row + 1).to(tl.int32),
        store + source * SIZE,
        store + target * SIZE,
        source >= 0,
        target >= 0,
    )


@triton.jit
def softplus(x):
    return tl.maximum(x, 0.0) + tl.log(1 + tl.exp(-tl.abs(x)))


@triton.jit
def _inverse(below, CHUNK: tl.constexpr, PRECISION: tl.constexpr):
    """Of `below` plus the identity, in blocks that double. A series in its powers would lose all digits."""
    rows, columns = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    apart = rows ^ columns  # its highest bit is the size of the blocks that part them
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -below, 0.0))
    size = 2
    while size < CHUNK:
        corners = tl.where((apart >= size) & (apart < 2 * size), below, 0.0)
        inverse -= tl.dot(tl.dot(inverse, corners, input_precision=PRECISION), inverse, input_precision=PRECISION)
        size *= 2
    return inverse


@triton.jit
def _solve_kernel(
    x, rates, steps, log_rate, step_bias, factors, decays, sequences,
    RATE_STRIDE: tl.constexpr, STEP_STRIDE: tl.constexpr, C: tl.constexpr, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr,
    DK: tl.constexpr, FEWEST: tl.constexpr, CHUNK: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    # For each token and head, `factors` gets two rows over its chunk: from the state's errors to its correction, and
    # from the corrections to its output. `decays` gets the logarithm of its decay since the chunk began.
    head, sequence = tl.program_id(1), sequences + 4 * tl.program_id(2)
    first, count = tl.load(sequence), tl.load(sequence + 1).to(tl.int32)
    if count < FEWEST:
        return
    fading, bias = -tl.exp(tl.load(log_rate + head).to(tl.float32)), tl.load(step_bias + head).to(tl.float32)
    places, lanes = tl.arange(0, CHUNK), tl.arange(0, BLOCK)[None, :]
    for start in range(tl.program_id(0) * CHUNK, count, tl.num_programs(0) * CHUNK):
        tokens, live = first + start + places, start + places < count
        queries = x + tokens[:, None] * C + head // (HEADS // KEY_HEADS) * DK + lanes
        inside = live[:, None] & (lanes < DK)
        query, key = tl.load(queries, mask=inside, other=0), tl.load(queries + KEY_HEADS * DK, mask=inside, other=0)
        rate = tl.sigmoid(tl.load(rates + tokens * RATE_STRIDE + head, mask=live, other=0).to(tl.float32))
        step = tl.load(steps + tokens * STEP_STRIDE + head, mask=live, other=0).to(tl.float32)
        decay = tl.cumsum(tl.where(live, fading * softplus(step + bias), 0.0), axis=0)
        between = tl.exp(tl.where(places[:, None] >= places[None, :], decay[:, None] - decay[None, :], float("-inf")))
        targets = factors + (tokens[:, None] * HEADS + head) * (2 * CHUNK) + places[None, :]
        tl.store(targets + CHUNK, tl.dot(query, key.T, input_precision="ieee") * between, mask=live[:, None])
        tl.store(decays + tokens * HEADS + head, decay, mask=live)

        overlaps = rate[:, None] * tl.dot(key, key.T, input_precision="ieee") * between
        below = tl.where(places[:, None] > places[None, :], overlaps, 0.0)
        inverse = _inverse(below, CHUNK, "ieee" if key.dtype == tl.float32 else "tf32")
        tl.store(targets, inverse * rate[None, :], mask=live[:, None])


@triton.jit(do_not_specialize=["layer"])
def _chunks_kernel(
    x, factors, decays, out, sequences, addresses, layer, scale,
    C: tl.constexpr, TAIL: tl.constexpr, SIZE: tl.constexpr, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr,
    DK: tl.constexpr, DV: tl.constexpr, FEWEST: tl.constexpr, CHUNK: tl.constexpr, BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
):  # fmt: skip
    # A program takes some rows of a head's matrix, and holds them as columns.
    head = tl.program_id(1)
    first, count, source, target, reads, writes = sequence_at(sequences, tl.program_id(2), addresses, layer, SIZE)
    if count < FEWEST:
        return
    places, lanes, rows = (
        tl.arange(0, CHUNK),
        tl.arange(0, BLOCK),
        tl.program_id(0) * ROWS + tl.arange(0, ROWS)[None, :],
    )
    cells, in_state = TAIL + (head * DV + rows) * DK + lanes[:, None], (lanes[:, None] < DK) & (rows < DV)
    state = tl.load(source + cells, mask=in_state & reads, other=0)
    dtype: tl.constexpr = x.dtype.element_ty
    for start in range(0, count, CHUNK):
        tokens, live = (first + start + places)[:, None], (start + places < count)[:, None]
        queries = x + tokens * C + head // (HEADS // KEY_HEADS) * DK + lanes[None, :]
        inside, in_value = live & (lanes[None, :] < DK), live & (rows < DV)
        query, key = tl.load(queries, mask=inside, other=0), tl.load(queries + KEY_HEADS * DK, mask=inside, other=0)
        value = tl.load(x + tokens * C + 2 * KEY_HEADS * DK + head * DV + rows, mask=in_value, other=0)
        own = factors + (tokens * HEADS + head) * (2 * CHUNK) + places[None, :]
        solved, scores = tl.load(own, mask=live, other=0), tl.load(own + CHUNK, mask=live, other=0)
        whole = tl.load(decays + (first + tl.minimum(start + CHUNK, count) - 1) * HEADS + head)
        decay = tl.load(decays + tokens * HEADS + head, mask=live, other=0)

        held = state.to(dtype)
        errors = value - tl.exp(decay) * tl.dot(key, held, input_precision="ieee")
        corrections = tl.dot(solved, errors.to(dtype), input_precision="ieee")
        read = tl.exp(decay) * tl.dot(query, held, input_precision="ieee")
        read = tl.dot(scores, corrections.to(dtype), read, input_precision="ieee")
        tl.store(out + (tokens * HEADS + head) * DV + rows, read * scale, mask=in_value)
        lasting = (corrections * tl.exp(whole - decay)).to(dtype)
        state = tl.dot(key.T, lasting, state * tl.exp(whole), input_precision="ieee")
    tl.store(target + cells, state, mask=in_state & writes)


def run_chunks(
    x: Tensor,
    rate: Tensor,
    step: Tensor,
    out: Tensor,
    weights: DeltaWeights,
    where: tuple[Tensor, Tensor, int],
    sizes: tuple[int, int],
    fewest: int,
) -> None:
    """Fill `out` for the sequences of `fewest` tokens or more. `sizes` are a slot's, without its matrices and whole."""
    (tokens, channels), heads, count = x.shape, len(weights.log_rate), len(where[0])
    chunk, value_width = 16 if x.dtype == torch.float32 else 64, out.shape[1] // heads  # which has no tensor cores
    factors, decays = x.new_empty((tokens, heads, 2 * chunk)), x.new_empty((tokens, heads), dtype=torch.float32)
    shape, tiles = (weights.key_heads, heads, weights.key_width), (fewest, chunk, dot_width(weights.key_width))
    launch(
        _solve_kernel, (min(_MOST_SHARES, blocks_of(tokens, chunk)), heads, count),
        x, rate, step, weights.log_rate, weights.step_bias, factors, decays, where[0],
        rate.stride(0), step.stride(0), channels, *shape, *tiles, num_stages=1,
    )  # fmt: skip
    launch(
        _chunks_kernel, (blocks_of(value_width, _ROWS), heads, count),
        x, factors, decays, out, *where, weights.key_width**-0.5, channels, *sizes, *shape, value_width, *tiles, _ROWS,
        num_stages=2,
    )  # fmt: skip
