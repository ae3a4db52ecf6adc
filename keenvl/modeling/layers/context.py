"""What one forward pass hands to every layer."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor, nn

from keenvl.engine.cache import KVLayer
from keenvl.kernels.backends import Backends
from keenvl.kernels.operands import AttentionPlan, PageTable, Rotation
from keenvl.kernels.ops import Ops
from keenvl.kernels.recurrence import StateTable

if TYPE_CHECKING:
    from keenvl.kernels.fused.ops import TritonOps

# Up to here a matrix-vector kernel is at least as fast as a matrix product: the other tokens hit the L2 cache.
FEW_TOKENS = 4


@dataclass(frozen=True)
class Context:
    backends: Backends
    ops: Ops
    gradients: bool
    rotations: list[Rotation]  # for each of the decoder's `ropes`
    attention: AttentionPlan | dict[int, PageTable]  # for `forward`'s padded rows, or by layer for a `Batch`
    cache: list[KVLayer] | None = None  # with a plan
    is_visual: Tensor | None = None  # [N]: the tokens for the vision experts; None when there are none
    ahead: Tensor | None = None  # [N]: how many later tokens each sees where pictures attend both ways
    states: StateTable | None = None  # for the recurrent layers
    shared_kv: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)  # with a plan: for later layers

    def on(self, device: torch.device) -> "Context":
        """The same context, for a layer on `device`."""
        if self.rotations[0].cos.device == device:
            return self
        return replace(
            self,
            rotations=[rotation.on(device) for rotation in self.rotations],
            is_visual=None if self.is_visual is None else self.is_visual.to(device),
            ahead=None if self.ahead is None else self.ahead.to(device),
        )

    @property
    def triton(self) -> "TritonOps":
        return cast("TritonOps", self.ops)

    def takes_matvec(self, most_tokens: int = FEW_TOKENS) -> bool:
        return self.ops.fuses and self.rotations[0].cos.shape[0] <= most_tokens


def is_observed(module: nn.Module) -> bool:
    """Whether a hook or a replaced `forward` (accelerate's, say) relies on `module` being called."""
    if module._forward_pre_hooks or "forward" in vars(module):
        return True
    # Gradient checkpointing leaves a hook on the embeddings that does nothing without gradients.
    hooks = module._forward_hooks
    return bool(hooks) and any("inputs_require_grad" not in repr(hook) for hook in hooks.values())


def is_bare(module: Any, kind: type[nn.Module], with_bias: bool = False) -> bool:
    """Whether a kernel may read `module`'s weights without calling it: nothing wraps, watches or shards it."""
    if type(module) is not kind or is_observed(module) or (module._parameters.get("bias") is not None) != with_bias:
        return False
    weights = module._parameters.values()
    return all(weight is None or (type(weight) is nn.Parameter and weight.is_contiguous()) for weight in weights)
