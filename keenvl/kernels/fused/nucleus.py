"""Top-p sampling in one Triton kernel, without sorting the vocabulary.

Tokens race: each one's probability is divided by exponential noise, and the largest wins. If the likelier tokens
already make up top-p, the winner is outside the nucleus, and only they stay in the race. Most rows need two passes.
"""

import triton
import triton.language as tl
from torch import Tensor

from keenvl.kernels.fused.launch import launch, power_of_two


@triton.jit
def _exponential(seed, offsets):
    uniform = tl.rand(seed, offsets) + 2.0**-32
    # Small values decide the race, and `1 - uniform` would round them away.
    return tl.where(uniform < 1e-3, uniform + uniform * uniform / 2, -tl.log(1 - tl.maximum(uniform, 1e-3)))


@triton.jit
def _nucleus_kernel(probabilities, seeds, tokens, top_p, V: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    probabilities += row.to(tl.int64) * V
    seed, lanes = tl.load(seeds + row), tl.arange(0, BLOCK)
    winner, floor, searching = tl.full((), -1, tl.int32), tl.full((), 0, tl.float32), tl.full((), 1, tl.int1)
    while searching:
        above = tl.zeros((BLOCK,), tl.float32)
        best, best_token = tl.full((BLOCK,), -1, tl.float32), tl.zeros((BLOCK,), tl.int32)
        for start in range(0, V, BLOCK):
            token = start + lanes
            probability = tl.load(probabilities + token, mask=token < V, other=0)
            above += tl.where(probability > floor, probability, 0)
            speed = tl.where(probability > floor, probability / _exponential(seed, token), -1)
            best, best_token = tl.maximum(best, speed), tl.where(speed > best, token, best_token)
        likelier = tl.sum(above)
        searching = (winner < 0) | ((likelier >= top_p) & (likelier > 0))
        winner = tl.where(searching, tl.max(tl.where(best == tl.max(best), best_token, 0)), winner)
        floor = tl.load(probabilities + winner)
    tl.store(tokens + row, winner)


def draw_from_nucleus(probabilities: Tensor, seeds: Tensor, top_p: float) -> Tensor:
    """One token for each row of float32 [B, V]. Tokens that tie at the edge of the nucleus are all inside it."""
    rows, vocabulary = probabilities.shape
    tokens, block = seeds.new_empty(rows), min(4096, power_of_two(vocabulary))
    launch(_nucleus_kernel, (rows,), probabilities.contiguous(), seeds, tokens, top_p, vocabulary, block, num_warps=16)
    return tokens
