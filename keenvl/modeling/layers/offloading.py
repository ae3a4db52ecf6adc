"""Experts that live in pinned host memory, with the recently used ones kept on the GPU."""

import weakref

import torch
from torch import Tensor

from keenvl.kernels.backends import triton_ops
from keenvl.kernels.operands import ExpertWeights, Routing
from keenvl.kernels.packing import stored, with_data


def pin_in_place(tensor: Tensor) -> None:
    """Not `pin_memory()`, which copies, and rounds the size up to a power of two."""
    runtime = torch.cuda.cudart()
    if int(runtime.cudaHostRegister(tensor.data_ptr(), tensor.nbytes, 0)):
        raise RuntimeError("The host could not pin memory for offloaded experts. Quantise them, or free some memory.")
    weakref.finalize(tensor.untyped_storage(), runtime.cudaHostUnregister, tensor.data_ptr()).atexit = False


def _held_in(matrices: list[Tensor], host: ExpertWeights) -> ExpertWeights:
    return host._replace(gate_up=with_data(host.gate_up, matrices[0]), down=with_data(host.down, matrices[1]))


class ExpertCache:
    """Slots on the GPU for one group's experts. Only the experts that the router picked ever move."""

    def __init__(self, host: ExpertWeights, slots: int, device: torch.device) -> None:
        self.slots = slots
        self.matrices = [self._room(stored(weight), slots, device) for weight in host.matrices]
        self.holders = torch.full((slots,), -1, device=device)
        self.last_used = torch.zeros(slots, dtype=torch.int64, device=device)
        self.tally = torch.zeros(2, dtype=torch.int64, device=device)  # picks served from slots, and their misses

    def __deepcopy__(self, memo: object) -> "ExpertCache":
        raise TypeError("A model with offloaded experts cannot be copied: load it again.")

    @staticmethod
    def _room(host: Tensor, count: int, device: torch.device) -> Tensor:
        return torch.empty((count, *host.shape[1:]), dtype=host.dtype, device=device)

    def fetch(self, host: ExpertWeights, routing: Routing, through_slots: bool) -> tuple[ExpertWeights, Routing]:
        """Weights on the GPU that hold every picked expert, and the routing into them.

        What comes `through_slots` lasts until the next call, and needs every token to belong to this group.
        """
        ops, device = triton_ops(), self.holders.device
        if through_slots and routing.ids.numel() <= self.slots:
            slots, missed = ops.assign_slots(routing.ids, self.holders, self.last_used, self.tally)
            for matrix, weight in zip(self.matrices, host.matrices, strict=True):
                ops.copy_experts(matrix, stored(weight), slots, missed)
            return _held_in(self.matrices, host), routing._replace(ids=slots)

        # A prompt picks more experts than there are slots, so it gets a stack of its own for the length of the call.
        experts = torch.arange(host.down.shape[0], device=device)
        is_picked = ops.sort_picks(routing.ids, len(experts)).counts > 0
        slot = ((experts[:, None] == self.holders) * torch.arange(1, self.slots + 1, device=device)).sum(1) - 1
        from_host, from_slot = torch.where(is_picked & (slot < 0), experts, -1), torch.where(is_picked, slot, -1)
        stacks = [self._room(stored(weight), len(experts), device) for weight in host.matrices]
        for stack, matrix, weight in zip(stacks, self.matrices, host.matrices, strict=True):
            ops.copy_experts(stack, stored(weight), experts, from_host)
            if self.slots:
                ops.copy_experts(stack, matrix, experts, from_slot)
        return _held_in(stacks, host), routing
