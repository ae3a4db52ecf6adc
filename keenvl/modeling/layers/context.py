"""What one forward pass hands to every layer."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor, nn

from keenvl.engine.cache import KVLayer
from keenvl.kernels.backends import Backends
from keenvl.kernels.operands import AttentionPlan, CacheTable, Rotation
from keenvl.kernels.reference import ReferenceOps

if TYPE_CHECKING:
    from keenvl.kernels.fused.ops import TritonOps

# Up to here a matrix-vector kernel is at least as fast as a matrix product: the other tokens hit the L2 cache.
FEW_TOKENS = 4


@dataclass(frozen=True)
class Context:
    backends: Backends
    ops: ReferenceOps
    gradients: bool
    rotation: Rotation
    attention: AttentionPlan | CacheTable  # a table for a decode step, whose kernel finds the cache by address
    cache: list[KVLayer] | None = None
    is_visual: Tensor | None = None  # [N]: the tokens for the vision experts; None when there are none

    def on(self, device: torch.device) -> "Context":
        """The same context, for a layer on `device`."""
        if self.rotation.cos.device == device:
            return self
        is_visual = None if self.is_visual is None else self.is_visual.to(device)
        return replace(self, rotation=self.rotation.on(device), is_visual=is_visual)

    @property
    def triton(self) -> "TritonOps":
        return cast("TritonOps", self.ops)

    def takes_matvec(self, most_tokens: int = FEW_TOKENS) -> bool:
        return self.ops.fuses and self.rotation.cos.shape[0] <= most_tokens


def is_observed(module: nn.Module) -> bool:
    """Whether a hook or a replaced `forward` (accelerate's, say) relies on `module` being called."""
    if module._forward_pre_hooks or "forward" in vars(module):
        return True
    # Gradient checkpointing leaves a hook on the embeddings that does nothing without gradients.
    hooks = module._forward_hooks
    return bool(hooks) and any("inputs_require_grad" not in repr(hook) for hook in hooks.values())


def is_bare(module: Any, kind: type[nn.Module]) -> bool:
    """Whether a kernel may read `module`'s weights without calling it: nothing wraps, watches or shards it."""
    if type(module) is not kind or is_observed(module) or module._parameters.get("bias") is not None:
        return False
    weights = module._parameters.values()
    return all(weight is None or (type(weight) is nn.Parameter and weight.is_contiguous()) for weight in weights)
