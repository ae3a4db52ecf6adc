"""Bringing picked experts from pinned host memory to the GPU, with no part for the host to play.

The GPU reads host memory directly and keeps the cache's books itself, so a step with offloaded experts can be captured.
"""

import triton
import triton.language as tl
from torch import Tensor

from keenvl.kernels.fused.launch import blocks_of, launch, power_of_two

COPY_BYTES = 32 * 1024  # for one program


@triton.jit(do_not_specialize=["picks"])
def _assign_kernel(ids, holders, last_used, tally, slots_out, missed, picks, SLOTS: tl.constexpr, BLOCK: tl.constexpr):
    slots = tl.arange(0, BLOCK)
    held = tl.load(holders + slots, mask=slots < SLOTS, other=-1)
    used = tl.load(last_used + slots, mask=slots < SLOTS, other=2**62)
    now = tl.max(tl.where(slots < SLOTS, used, 0)) + 1
    for pick in range(picks):  # first, so that no expert which this step needs is evicted
        used = tl.where(held == tl.load(ids + pick), now, used)
    misses = 0
    for pick in range(picks):
        expert = tl.load(ids + pick)
        slot = tl.argmin(tl.where(held == expert, -1, used), axis=0)
        is_miss = tl.max((held == expert).to(tl.int32)) == 0
        held, used = tl.where(slots == slot, expert, held), tl.where(slots == slot, now, used)
        tl.store(slots_out + pick, slot)
        tl.store(missed + pick, tl.where(is_miss, expert, -1))
        misses += is_miss.to(tl.int32)
    tl.store(holders + slots, held, mask=slots < SLOTS)
    tl.store(last_used + slots, used, mask=slots < SLOTS)
    tl.atomic_add(tally, picks)
    tl.atomic_add(tally + 1, misses)


def assign_slots(ids: Tensor, holders: Tensor, last_used: Tensor, tally: Tensor) -> tuple[Tensor, Tensor]:
    """Give each pick a slot, evicting the least recently used. There must be no more picks than slots.

    Returns the slots, shaped like `ids`, and for each pick the expert to copy there, or -1. `holders` has each slot's
    expert, and `tally` counts picks and misses.
    """
    slots, missed, count = ids.new_empty(ids.shape), ids.new_empty(ids.numel()), holders.numel()
    tensors = ids, holders, last_used, tally, slots, missed
    launch(_assign_kernel, (1,), *tensors, ids.numel(), count, power_of_two(count), num_warps=1)
    return slots, missed


@triton.jit
def _copy_kernel(target, source, target_rows, source_rows, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.load(source_rows + tl.program_id(1))
    if row >= 0:
        offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        values = tl.load(source + row * SIZE + offsets, mask=offsets < SIZE)
        tl.store(target + tl.load(target_rows + tl.program_id(1)) * SIZE + offsets, values, mask=offsets < SIZE)


def copy_experts(target: Tensor, source: Tensor, target_rows: Tensor, source_rows: Tensor) -> None:
    """`target[target_rows] = source[source_rows]`, skipping negative source rows. `source` may be pinned memory."""
    size, block = target.stride(0), COPY_BYTES // target.element_size()
    grid = blocks_of(size, block), source_rows.numel()
    launch(_copy_kernel, grid, target, source, target_rows, source_rows, size, block, num_warps=8)
