"""Sampling in `generate` on one kernel, in place of the thirty or so that transformers' warpers and draw launch."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from keenvl.kernels.backends import triton_ops
from keenvl.kernels.operands import Warping

NOT_FINITE_MESSAGE = "The model's scores are not finite: it overflowed, or its input holds a NaN."
_WARPERS = {TemperatureLogitsWarper: "temperature", TopKLogitsWarper: "top_k", TopPLogitsWarper: "top_p"}


def _has_defaults(warper: Any) -> bool:
    return getattr(warper, "filter_value", -math.inf) == -math.inf and getattr(warper, "min_tokens_to_keep", 1) == 1


def split_off_warping(processors: Sequence[Any]) -> tuple[list[Any], Warping]:
    """The processors that must still run, and the settings of the last ones, which the kernel applies."""
    rest, found = list(processors), {}
    for kind, name in reversed(_WARPERS.items()):
        if rest and type(rest[-1]) is kind and _has_defaults(rest[-1]):
            found[name] = getattr(rest.pop(), name)
    return rest, Warping(**found)


class Drawing:
    """Stands in for a sampling loop's logits processors, so that a greedy loop takes the token drawn here."""

    def __init__(self, processors: Sequence[Any], rows: int, device: torch.device) -> None:
        rest, self._warping = split_off_warping(processors)
        self._processors = LogitsProcessorList(rest)
        self._failed = torch.zeros(rows, dtype=torch.bool, device=device)

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        scores = self._processors(input_ids, scores).float().contiguous()
        noise = torch.empty_like(scores).exponential_()  # what `torch.multinomial` draws, so a seed means the same
        tokens = triton_ops().draw(scores, noise, self._warping, self._failed)
        return noise.scatter_(1, tokens[:, None], math.inf)

    def has_failed(self, *unused: object, **also_unused: object) -> Tensor:
        """A stopping criterion, which ends a row that has nothing to draw from without making the host wait."""
        return self._failed

    def check(self) -> None:
        if self._failed.any():
            raise ValueError(NOT_FINITE_MESSAGE)
