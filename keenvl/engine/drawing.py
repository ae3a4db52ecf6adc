"""Sampling in `generate` on one kernel, in place of the thirty or so that transformers' warpers and draw launch."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper
from transformers.generation import BaseStreamer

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

    def __init__(self, processors: Sequence[Any]) -> None:
        rest, self._warping = split_off_warping(processors)
        self._processors = LogitsProcessorList(rest)
        self._failures: list[Tensor] = []  # for each step, the rows that had nothing to draw from

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        scores = self._processors(input_ids, scores).float().contiguous()
        noise = torch.empty_like(scores).exponential_()  # what `torch.multinomial` draws, so a seed means the same
        tokens, failed = triton_ops().draw(scores, noise, self._warping)
        self._failures.append(failed)
        return noise.scatter_(1, tokens[:, None], math.inf)

    def has_failed(self, *unused: object, **also_unused: object) -> Tensor:
        """A stopping criterion, which makes a failed step the last without making the host wait."""
        return self._failures[-1].any()

    def check(self, step: int) -> None:
        """Steps count from 1. The loop may run one past the end and take it back, and that one is free to fail."""
        if self._failures[step - 1].any():
            raise ValueError(NOT_FINITE_MESSAGE)


class CheckedStreamer(BaseStreamer):
    """Raises in place of passing on a failed step's tokens, or an end that would make the answer look whole."""

    def __init__(self, streamer: BaseStreamer, drawing: Drawing) -> None:
        self._streamer, self._drawing, self._steps = streamer, drawing, 0

    def put(self, value: Tensor) -> None:
        self._steps += 1
        if not value.all():  # checking waits for the device, and a failed row draws token 0
            self._drawing.check(self._steps)
        self._streamer.put(value)

    def end(self) -> None:
        self._drawing.check(self._steps)
        self._streamer.end()
