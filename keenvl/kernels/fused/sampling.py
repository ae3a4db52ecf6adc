"""Temperature, top-k, top-p and the draw in one kernel, without sorting the vocabulary.

Tokens race as they do in `torch.multinomial`: each one's probability is divided by exponential noise, and the largest
wins. If the likelier tokens already make up top-p, the winner is outside the nucleus, and only they stay in the race.
So the same noise gives the token that masking first would, and most rows need two rounds.
"""

import functools
from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from keenvl.kernels.fused.launch import blocks_of, launch, power_of_two
from keenvl.kernels.operands import DrawParams, upload

INF = tl.constexpr(float("inf"))
LANES, WARPS = 8192, 32


@triton.jit
def _split(values, pivot):
    higher = values > pivot
    return higher.to(tl.int32), tl.where(higher, values, INF), tl.where(higher, -INF, values)


@triton.jit
def _kth_best(held, scores, k, low, high, V: tl.constexpr, LANES: tl.constexpr):
    """The k-th best, which lies from `low` to `high`: of the row at `scores`, or if that is None, of `held`."""
    steps = 0 if scores is None else 3  # a row's `low` is within a few scores of the answer, so step before halving
    while low < high:
        middle = low / 2 + high / 2
        pivot = tl.where((steps <= 0) & (low < middle) & (middle < high), middle, low)
        if scores is None:
            counts, above, below = _split(held, pivot)
        else:
            counts, above, below = _split(tl.full((LANES,), -INF, tl.float32), pivot)
            for start in range(0, V, LANES):
                tokens = start + tl.arange(0, LANES)
                count, over, under = _split(tl.load(scores + tokens, mask=tokens < V, other=-INF), pivot)
                counts, above, below = counts + count, tl.minimum(above, over), tl.maximum(below, under)
        if tl.sum(counts) >= k:
            low = tl.min(above)
        else:
            high = tl.max(below)
        steps -= 1
    return low


@triton.jit
def _race(scores, noise, peak, sharpness, floor, last, V: tl.constexpr, LANES: tl.constexpr):
    """The winner and the total weight of the tokens that rank above token `last`, whose score is `floor`.

    Of equal scores, the later token ranks higher, as in transformers' top-p.
    """
    weights, best = tl.zeros((LANES,), tl.float32), tl.zeros((LANES,), tl.float32)
    best_token = tl.zeros((LANES,), tl.int32)
    for start in range(0, V, LANES):
        tokens = start + tl.arange(0, LANES)
        score = tl.load(scores + tokens, mask=tokens < V, other=-INF)
        racing = tl.where(tokens > last, score >= floor, score > floor)
        weight = tl.where(racing, tl.exp((score - peak) * sharpness), 0.0)
        speed = weight / tl.load(noise + tokens, mask=tokens < V, other=1)
        weights += weight
        best, best_token = tl.where(speed > best, speed, best), tl.where(speed > best, tokens, best_token)
    return tl.min(tl.where(best == tl.max(best), best_token, V)), tl.sum(weights)


@triton.jit
def _draw_kernel(scores, noise, settings, winners, V: tl.constexpr, LANES: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    scores, noise, settings = scores + row * V, noise + row * V, settings + row * 3
    sharpness, top_k, top_p = tl.load(settings), tl.load(settings + 1).to(tl.int32), tl.load(settings + 2)
    peaks = tl.full((LANES,), -INF, tl.float32)
    for start in range(0, V, LANES):
        tokens = start + tl.arange(0, LANES)
        score = tl.load(scores + tokens, mask=tokens < V, other=-INF)
        peaks = tl.maximum(peaks, tl.where(score == score, score, INF))
    peak = tl.max(peaks)
    if tl.abs(peak) == INF:
        tl.store(winners + row, 0)
        return

    floor = tl.full((), -INF, tl.float32)
    if top_k < V:  # the best k seldom share a lane, so the lanes' k-th best is close below the row's
        floor = _kth_best(peaks, scores, top_k, _kth_best(peaks, None, top_k, floor, peak, V, LANES), peak, V, LANES)
    winner, total = _race(scores, noise, peak, sharpness, floor, -1, V, LANES)
    outside = top_p < 1
    while outside:
        rival, likelier = _race(scores, noise, peak, sharpness, tl.load(scores + winner), winner, V, LANES)
        outside = (likelier >= top_p * total) & (likelier > 0)
        winner = tl.where(outside, rival, winner)
    tl.store(winners + row, winner)


@functools.lru_cache(maxsize=8)
def _on_device(params: tuple[DrawParams, ...], vocabulary: int, device: torch.device, stream: object) -> Tensor:
    """A batch keeps its settings from step to step. A copy is valid only on the stream that made it."""
    rows = {row: (row.sharpness, min(row.top_k or vocabulary, vocabulary), float(row.top_p)) for row in set(params)}
    return upload(np.array([rows[row] for row in params], np.float32), device)


def draw(scores: Tensor, noise: Tensor, params: Sequence[DrawParams]) -> Tensor:
    rows, vocabulary = scores.shape
    stream = torch._C._cuda_getCurrentRawStream(scores.get_device()) if scores.is_cuda else None
    table = _on_device(tuple(params), vocabulary, scores.device, stream)
    winners, lanes = scores.new_empty(rows, dtype=torch.int64), min(LANES, power_of_two(vocabulary))
    launch(_draw_kernel, (rows,), scores, noise, table, winners, vocabulary, lanes, num_warps=WARPS)
    return winners


@triton.jit
def _noise_kernel(seeds, out, V: tl.constexpr, BLOCK: tl.constexpr):
    row, tokens = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    # Philox's rounds are most of the time, and each counter gives four numbers.
    a, b, c, d = tl.rand4x(tl.load(seeds + row), tl.program_id(1) * (BLOCK // 4) + tl.arange(0, BLOCK // 4))
    uniform = tl.join(tl.join(a, b), tl.join(c, d)).reshape(BLOCK) + 2.0**-32
    # Small values decide the race, and `1 - uniform` would round them away.
    noise = tl.where(uniform < 1e-3, uniform + uniform * uniform / 2, -tl.log(1 - tl.maximum(uniform, 1e-3)))
    tl.store(out + row * V + tokens, noise, mask=tokens < V)


def exponential_noise(seeds: Sequence[int], like: Tensor) -> Tensor:
    out, (rows, vocabulary) = like.new_empty(like.shape), like.shape
    launch(_noise_kernel, (rows, blocks_of(vocabulary, 1024)), upload(seeds, like.device), out, vocabulary, 1024)
    return out
