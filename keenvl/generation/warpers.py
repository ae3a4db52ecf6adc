"""transformers' top-k and top-p on Triton, which for a few rows takes less of the GPU's time than their sorting."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import TopKLogitsWarper, TopPLogitsWarper

from keenvl.kernels.backends import triton_ops

MOST_ROWS = 4  # the kernels are built for latency: each row adds hundreds of programs


@dataclass(frozen=True)
class FusedWarper:
    stock: Any
    kernel: Callable[[Tensor, Any], Tensor]
    limit: float
    device: torch.device

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if len(scores) > MOST_ROWS or scores.dtype != torch.float32 or scores.device != self.device:
            return self.stock(input_ids, scores)
        return self.kernel(scores, self.limit)


def fuse(processor: Any, device: torch.device) -> Any:
    """A logits processor with the same result, for scores on a `device` that runs Triton."""
    if type(processor) is TopKLogitsWarper and processor.filter_value == -math.inf:
        return FusedWarper(processor, triton_ops().keep_top_k, processor.top_k, device)
    if type(processor) is TopPLogitsWarper and (processor.filter_value, processor.min_tokens_to_keep) == (-math.inf, 1):
        return FusedWarper(processor, triton_ops().keep_top_p, processor.top_p, device)
    return processor
