"""A step's tokens: one for each request, and one more for each token of its draft that it chose too.

A position's token is chosen exactly as it would be without a draft, with that position's own seed, and the draft holds
only while it agrees. So a draft changes no token. It is kept with the probability that the model gives it, which is the
most that any exact rule keeps.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from keenvl.engine.request import Request
from keenvl.engine.sampler import Chosen, Sampled
from keenvl.engine.scheduler import Chunk
from keenvl.kernels.operands import index_of
from keenvl.kernels.ops import Ops


def keeps(drafted: int | None, choice: Chosen | Exception) -> bool:
    return not isinstance(choice, Exception) and choice.token == drafted


class Choices:
    """`logits` has a row for each of `chunks`, and after it one for each token of that chunk's draft.

    A draft's rows are sampled `at_once`, which saves waiting for the device. But a request whose scores depend on its
    answer takes them in turn, so that its processors and its schema see only tokens that it keeps.
    """

    def __init__(self, logits: Tensor, chunks: Sequence[Chunk], ops: Ops, before: "Choices | None", at_once: bool):
        self.has_drafts = any(chunk.draft for chunk in chunks)
        self._logits, self._ops = logits, ops
        self._drafted: list[int | None] = []  # for each row, the token under which the next one was computed
        self._due: dict[int, Request] = {}  # the rows that count
        self._rows, requests, seeds = list[int](), list[Request](), list[int]()
        for request, _, draft in chunks:
            count = 1 + len(draft) if at_once and not request.reads_its_answer else 1
            self._due[first := len(self._drafted)] = request
            self._drafted += (*draft, None)
            self._rows += range(first, first + count)
            requests += [request] * count
            seeds += request.seeds(count)
        taken = self._take(self._rows)
        self.sampled: Sampled = Sampled(taken, requests, seeds, ops, before.sampled if before else None)

    def _take(self, rows: list[int]) -> Tensor:
        return self._logits if len(rows) == len(self._logits) else self._logits[index_of(rows, self._logits.device)]

    def __iter__(self) -> Iterator[tuple[Request, Chosen | Exception]]:
        """Each request's tokens in their order. It must have received one before the next is asked for."""
        sampled, rows, due = self.sampled, self._rows, self._due
        while True:
            for request, row, choice in zip(sampled.requests, rows, sampled.read(), strict=True):
                if due.pop(row, None) is None or request.result.finish_reason is not None:
                    continue
                yield request, choice
                if request.result.finish_reason is None and keeps(self._drafted[row], choice):
                    due[row + 1] = request
            if not due:
                return
            rows, requests = list(due), list(due.values())
            try:
                seeds = [request.seeds(1)[0] for request in requests]
                sampled = Sampled(self._take(rows), requests, seeds, self._ops, None)
            except torch.AcceleratorError:
                raise
            except Exception:  # the next step comes to the same tokens, and recovers if it fails there too
                return
