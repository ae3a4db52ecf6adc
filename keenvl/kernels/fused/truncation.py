"""Top-k and top-p as masks, without sorting the vocabulary.

Both keep the best scores until a weight is reached: a count for top-k, a probability for top-p. The last score kept is
found a byte at a time, and each pass makes a histogram of the weights by its byte. The histograms hold integers, so the
order in which programs add to them changes nothing.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from keenvl.kernels.fused.launch import await_previous, blocks_of, launch, release_next

BYTES, VALUES = tl.constexpr(4), tl.constexpr(256)
ONE = tl.constexpr(2.0**32)  # the weight of the best score, in fixed point
WARPS, BLOCK = tl.constexpr(4), tl.constexpr(256)


@triton.jit
def _key_of(score):
    """An integer that sorts as the float32 does. Both zeros are one key, and NaNs come highest."""
    bits = score.to(tl.int32, bitcast=True)
    return tl.where(score < 0, ~bits, bits | -(2**31)).to(tl.uint32, bitcast=True)


@triton.jit
def _weight_of(score, peaks):
    return 1.0 if peaks is None else tl.exp(score - tl.load(peaks + tl.program_id(1)))


@triton.jit
def _find_edge(histograms, passes, limit, IS_SHARE: tl.constexpr):
    """The highest key at which the limit is reached, as far as `passes` have found it, and the weight to spare."""
    places, values = tl.arange(0, BYTES), tl.arange(0, VALUES)[None, :]
    descending = histograms + places[:, None] * VALUES + (255 - values)
    above = tl.cumsum(tl.load(descending, mask=places[:, None] < passes, other=0), axis=1)
    whole = tl.max(above).to(tl.float32) if IS_SHARE else ONE
    spare = above - tl.maximum((whole * limit).to(tl.int64), 1)
    found = tl.max(tl.where(spare >= 0, 255 - values, 0), axis=1)
    is_edge = (places[:, None] == passes - 1) & (255 - values == found[:, None])
    return tl.sum(found << (24 - 8 * places)).to(tl.uint32, bitcast=True), tl.sum(tl.where(is_edge, spare, 0))


@triton.jit(do_not_specialize=["place"])
def _histogram_kernel(scores, peaks, histograms, place, limit, V: tl.constexpr, OVERLAP: tl.constexpr):
    release_next(OVERLAP)
    scores, histograms = scores + tl.program_id(1) * V, histograms + tl.program_id(1) * BYTES * VALUES
    tokens = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK).reshape(WARPS, BLOCK // WARPS)
    await_previous(OVERLAP)
    score = tl.load(scores + tokens, mask=tokens < V, other=0)
    edge, _ = _find_edge(histograms, place, limit, peaks is not None)
    # Scores above the range that earlier passes chose go to the last bin, and those below it weigh nothing.
    byte = tl.minimum((_key_of(score) - edge) >> tl.cast(24 - 8 * place, tl.uint32), 255).to(tl.int32)
    weight = tl.where((tokens < V) & (_key_of(score) >= edge), _weight_of(score, peaks), 0.0)

    # A bin is a high and a low half-byte, so a warp's histogram is a product of two one-hot matrices.
    halves = tl.arange(0, 16)
    high = tl.where(byte[:, None, :] >> 4 == halves[None, :, None], weight[:, None, :], 0.0)
    low = tl.where(byte[:, :, None] & 15 == halves[None, None, :], 1.0, 0.0)
    histogram = (tl.sum(tl.dot(high, low, input_precision="tf32x3"), axis=0) * ONE).to(tl.int64)
    bins = place * VALUES + halves[:, None] * 16 + halves[None, :]
    tl.atomic_add(histograms + bins, histogram, mask=histogram > 0, sem="relaxed")


@triton.jit
def _mask_kernel(scores, peaks, histograms, out, limit, V: tl.constexpr, OVERLAP: tl.constexpr):
    release_next(OVERLAP)
    scores, histograms = scores + tl.program_id(1) * V, histograms + tl.program_id(1) * BYTES * VALUES
    first = tl.program_id(0) * BLOCK
    tokens = first + tl.arange(0, BLOCK)
    await_previous(OVERLAP)
    score = tl.load(scores + tokens, mask=tokens < V, other=float("nan"))
    edge, spare = _find_edge(histograms, BYTES, limit, peaks is not None)
    dropped = _key_of(score) < edge

    if peaks is not None:  # of the tokens at the edge, top-p drops the first ones while it has weight to spare
        ties = (_key_of(score) == edge).to(tl.int32)
        tied = tl.max(tl.where(ties == 1, score, float("-inf")))
        earlier = tl.zeros((16 * BLOCK,), tl.int32)
        for start in range(0, first * tl.max(ties), 16 * BLOCK):
            others = start + tl.arange(0, 16 * BLOCK)
            earlier += (tl.load(scores + others, mask=others < first, other=float("nan")) == tied).to(tl.int32)
        lost = (tl.sum(earlier) + tl.cumsum(ties, 0)).to(tl.float32) * _weight_of(tied, peaks) * ONE
        dropped |= (ties == 1) & (lost.to(tl.int64) <= spare)
    tl.store(out + tl.program_id(1) * V + tokens, tl.where(dropped, float("-inf"), score), mask=tokens < V)


def _truncate(scores: Tensor, peaks: Tensor | None, limit: float) -> Tensor:
    rows, vocabulary = scores.shape
    scores, grid = scores.contiguous(), (blocks_of(vocabulary, BLOCK.value), rows)
    histograms, out = scores.new_zeros((rows, BYTES.value, VALUES.value), dtype=torch.int64), torch.empty_like(scores)
    for place in range(BYTES.value):
        launch(_histogram_kernel, grid, scores, peaks, histograms, place, limit, vocabulary, num_warps=WARPS.value)
    launch(_mask_kernel, grid, scores, peaks, histograms, out, limit, vocabulary, num_warps=WARPS.value)
    return out


def keep_top_k(scores: Tensor, k: int) -> Tensor:
    """Float32 [B, V] with minus infinity in place of whatever is below a row's k-th best."""
    return _truncate(scores, None, float(k))


def keep_top_p(scores: Tensor, p: float) -> Tensor:
    """Float32 [B, V] with only each row's fewest best tokens whose probability reaches `p`."""
    return _truncate(scores, scores.amax(dim=1), float(p))
