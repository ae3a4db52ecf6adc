"""Two or three projections of one input in one launch, for up to a few hundred tokens in 16 bits.

At this size cuBLAS takes 5 to 7 us for any matrix of a small model, which is mostly starting and ending.
"""

from collections.abc import Sequence
from itertools import accumulate

import triton
import triton.language as tl
from torch import Tensor

from keenvl.kernels.fused.launch import blocks_of, launch, stages_that_fit, take_turn

_MOST_TOKENS, _MOST_BYTES = 256, 2**26  # beyond these, starting is little of the time
_TOKENS, _ROWS, _DEPTH, _STAGES = 64, 128, 128, 4  # the best of eleven tiles on an H100


@triton.jit(do_not_specialize=["tokens"])
def _joint_kernel(
    x, first, second, third, out, tokens, first_end, second_end, outputs, width,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    # No size is a constant, so a model compiles this once.
    take_turn(OVERLAP)
    places, row = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None], tl.program_id(1) * BLOCK_N
    if row < first_end:
        weights = first + row.to(tl.int64) * width
    elif row < second_end:
        weights = second + (row - first_end).to(tl.int64) * width
    else:
        weights = third + (row - second_end).to(tl.int64) * width
    rows, lanes = tl.arange(0, BLOCK_N)[None, :], tl.arange(0, BLOCK_K)
    x, weights = x + places * width + lanes[None, :], weights + rows * width + lanes[:, None]
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, width, BLOCK_K):
        total = tl.dot(tl.load(x + start, mask=places < tokens, other=0), tl.load(weights + start), total)
    tl.store(out + places * outputs + row + rows, total, mask=places < tokens)


def suits_joint(x: Tensor, weights: Sequence[Tensor]) -> bool:
    """`x` is [tokens, H]. A card with too little shared memory for the whole pipeline is left to cuBLAS."""
    if not (0 < len(x) <= _MOST_TOKENS and 1 < len(weights) <= 3 and x.element_size() == 2):
        return False
    are_alike = all((it.dtype, it.device, it.shape[1]) == (x.dtype, x.device, x.shape[1]) for it in weights)
    has_whole_tiles = x.shape[1] % _DEPTH == 0 and all(len(it) % _ROWS == 0 for it in weights)
    is_small = sum(it.nbytes for it in weights) <= _MOST_BYTES
    return are_alike and has_whole_tiles and is_small and _stages(x) == _STAGES


def _stages(x: Tensor) -> int:
    return stages_that_fit(x.device, (_TOKENS + _ROWS) * _DEPTH * x.element_size(), _STAGES)


def joint_product(x: Tensor, weights: Sequence[Tensor]) -> Tensor:
    """`x @ cat(weights).T`, where that `suits_joint`."""
    (tokens, width), ends = x.shape, [*accumulate([*map(len, weights), 0, 0][:3])]
    out = x.new_empty((tokens, ends[2]))
    launch(
        _joint_kernel, (blocks_of(tokens, _TOKENS), ends[2] // _ROWS),
        x.contiguous(), *(*weights, *weights, *weights)[:3], out, tokens, *ends, width, _TOKENS, _ROWS, _DEPTH,
        num_stages=_stages(x),
    )  # fmt: skip
    return out
