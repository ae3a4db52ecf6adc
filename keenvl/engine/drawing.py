"""The sampler's draw and its rule for bad scores, inside the loop of transformers' `generate`."""

import functools
import math
import operator
from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList, MaxLengthCriteria, StoppingCriteriaList
from transformers.generation import BaseStreamer

from keenvl.engine.params import split_off_draw
from keenvl.engine.sampler import NOT_FINITE_MESSAGE, Download, can_choose
from keenvl.kernels.operands import DrawParams
from keenvl.kernels.ops import Ops

_STEPS_A_CHECK = 16  # without a streamer


class Choosing:
    """Stands in for the loop's logits processors, and checks their scores without making the host wait.

    With `ops`, one kernel samples, in place of the thirty or so that transformers' warpers and draw launch. The loop
    must then be greedy, and takes the token drawn here.
    """

    def __init__(self, processors: Sequence[Any], samples: bool, ops: Ops | None, streams: bool) -> None:
        rest, self._draw = split_off_draw(processors) if ops else (processors, DrawParams())
        self._processors, self._samples, self._ops = LogitsProcessorList(rest), samples, ops
        self._interval = 1 if streams else _STEPS_A_CHECK
        self._best: list[Tensor] = []  # each row's best score, for the steps that are not yet on their way
        self._downloads: deque[Download] = deque()
        self._checked = 0  # steps
        self.ended: list[Tensor] = []  # for each step, the rows that it ended

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        scores = self._processors(input_ids, scores)
        self._best.append(best := scores.amax(dim=1, keepdim=True))
        if len(self._best) == self._interval:
            self.send()
            if len(self._downloads) > 2:  # which has long arrived
                self.check(self._checked + 1)
        if self._ops is None:  # for `torch.multinomial`, one NaN is fatal to a CUDA device
            return scores.where(best.isfinite(), 0) if self._samples else scores
        scores = scores.float().contiguous()
        noise = torch.empty_like(scores).exponential_()  # what `torch.multinomial` draws, so a seed means the same
        return noise.scatter_(1, self._ops.draw(scores, noise, [self._draw] * len(scores))[:, None], math.inf)

    def send(self) -> None:
        if self._best:
            self._downloads.append(Download(self._best[0] if len(self._best) == 1 else torch.cat(self._best, dim=1)))
            self._best = []

    def check(self, steps: int) -> None:
        """Raise if a row had no token to choose in the first `steps`. One that had already ended needed none."""
        while self._checked < steps:
            if not self._downloads:
                self.send()
            for scores in zip(*self._downloads.popleft().read()[0], strict=True):
                failed = [row for row, best in enumerate(scores) if not can_choose(best, self._samples)]
                before = self.ended[: self._checked] if failed else []
                if failed and not (before and torch.stack(before)[:, failed].any(0).all()):
                    raise ValueError(NOT_FINITE_MESSAGE)
                self._checked += 1


class NotedCriteria(StoppingCriteriaList):
    def __init__(self, criteria: Sequence[Any], choosing: Choosing) -> None:
        super().__init__(criteria)
        self._choosing, self._last = choosing, self.max_length
        self._none: Tensor | None = None

    def __call__(self, input_ids: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """As transformers' list, without the kernels that only say no: a small model's step waits on the host."""
        due = [it for it in self if type(it) is not MaxLengthCriteria or input_ids.shape[1] >= it.max_length]
        if self._none is None:
            self._none = torch.zeros(len(input_ids), dtype=torch.bool, device=input_ids.device)
        ended = functools.reduce(operator.or_, (it(input_ids, *args, **kwargs) for it in due), self._none)
        self._choosing.ended.append(ended)
        if input_ids.shape[1] == self._last:  # now, or the check would wait for the device once more
            self._choosing.send()
        return ended


class CheckedStreamer(BaseStreamer):
    """Raises in place of passing on a failed step's tokens."""

    def __init__(self, streamer: BaseStreamer, choosing: Choosing) -> None:
        self._streamer, self._choosing, self._steps = streamer, choosing, 0

    def put(self, value: Tensor) -> None:
        self._steps += 1
        self._choosing.check(self._steps)
        self._streamer.put(value)

    def end(self) -> None:
        self._streamer.end()
