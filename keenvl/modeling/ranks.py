"""What a distributed run asks of a forward pass: each rank must use the same parameters, whatever its batch holds.

DDP waits for a gradient of every trainable parameter. FSDP also gathers a block's weights, trainable or not, from all
ranks each time the block is called.
"""

from collections.abc import Iterable

import torch
from torch import Tensor, nn


def _is_distributed() -> bool:
    distributed = torch.distributed
    return distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1


def shares_gradients(module: nn.Module) -> bool:
    """Whether other ranks may wait for the gradients of this pass."""
    return module.training and torch.is_grad_enabled() and _is_distributed()


def is_sharded(modules: Iterable[nn.Module]) -> bool:
    """Whether calling `modules` takes every rank."""
    if not _is_distributed():
        return False
    from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

    return any(isinstance(part, FSDPModule | FullyShardedDataParallel) for top in modules for part in top.modules())


def device_of(weight: Tensor) -> torch.device:
    """Where `weight` is computed with. Between uses, FSDP may keep its shards on the host."""
    mesh = getattr(weight, "device_mesh", None)
    return weight.device if mesh is None or mesh.device_type == weight.device.type else torch.device(mesh.device_type)
