"""Choosing each request's next token, without waiting for the device."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from keenvl.engine.request import Request
from keenvl.engine.steering import steer
from keenvl.kernels.operands import DrawParams, index_of, upload
from keenvl.kernels.ops import Ops

NOT_FINITE_MESSAGE = "The model's scores are not finite: it overflowed, or its input holds a NaN."
_NO_TOKEN_MESSAGE = "The other settings forbid every token that the schema allows, or the scores are not finite."


class Chosen(NamedTuple):
    token: int
    logprob: float | None
    top_logprobs: dict[int, float] | None


def can_choose(best_score: float, samples: bool) -> bool:
    """Not from a row that holds a NaN or allows nothing. Infinity forces a greedy choice, but is no probability."""
    return math.isfinite(best_score) or (best_score == math.inf and not samples)


class Download:
    """Tensors on their way to the host."""

    def __init__(self, *tensors: Tensor) -> None:
        on_gpu = tensors[0].is_cuda
        self._copies = [tensor.to("cpu", non_blocking=on_gpu) for tensor in tensors]
        self._arrival = torch.cuda.current_stream(tensors[0].device).record_event() if on_gpu else None

    @property
    def has_arrived(self) -> bool:
        return self._arrival is None or self._arrival.query()

    def read(self) -> list[Any]:
        if self._arrival is not None:
            self._arrival.synchronize()
        return [copy.tolist() for copy in self._copies]


class Sampled:
    """A step's choice for each of `requests`, from its row of `logits` [B, V]. It may be dropped and made again.

    `before` is the last step's, if its tokens have not been handed out. Only a request that is steered waits for them.
    """

    def __init__(
        self, logits: Tensor, requests: Sequence[Request], seeds: Sequence[int], ops: Ops, before: "Sampled | None"
    ) -> None:
        self.requests, self.errors = requests, dict[Request, Exception]()
        self.row_of = {request: row for row, request in enumerate(requests)}
        scores = logits.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        if steered := {row: request.steering for row, request in enumerate(requests) if request.steering}:
            if before is not None:
                before._inform_steering()
            steer(scores, steered)
        self._process(scores)

        best, self.tokens = scores.max(dim=1)
        if any(draws := [request.params.draw for request in requests]):
            noise = ops.exponential_noise(seeds, scores)
            drawn = ops.draw(scores, noise, [draw or DrawParams() for draw in draws])
            is_drawn = None if all(draws) else upload(list(map(bool, draws)), scores.device)
            self.tokens = drawn if is_drawn is None else torch.where(is_drawn, drawn, self.tokens)
        for row, request in enumerate(requests):
            if request.history is not None:
                request.history[0, request.length] = self.tokens[row]

        reported = [self.tokens, best]
        if counts := [request.params.logprobs for request in requests if request.params.logprobs is not None]:
            logprobs = logits.log_softmax(dim=1, dtype=torch.float32)  # the model's own, before any processor
            reported += logprobs.gather(1, self.tokens[:, None])[:, 0], *logprobs.topk(max(counts))
        self.download = Download(*reported)

    def _inform_steering(self) -> None:
        for request, token in zip(self.requests, self.download.read()[0], strict=True):
            if request.steering is not None:
                request.steering.follow(len(request.result.generated_tokens), token)

    def _process(self, scores: Tensor) -> None:
        """Apply the logits processors in place."""
        groups: dict[int, list[int]] = {}
        for row, request in enumerate(self.requests):
            if request.params.shared_processors:
                groups.setdefault(id(request.params.shared_processors), []).append(row)
            if request.params.own_processors:
                try:
                    _process_own(request, scores[row : row + 1])
                except (torch.OutOfMemoryError, torch.AcceleratorError):
                    raise
                except Exception as error:  # a processor may count its calls, so the other rows must not run again
                    self.errors[request] = error
        for rows in groups.values():
            index = index_of(rows, scores.device)
            part = scores[index]
            for processor in self.requests[rows[0]].params.shared_processors:
                part = processor(None, part)
            scores[index] = part

    def read(self) -> list[Chosen | Exception]:
        """For each row its choice, or why it has none."""
        tokens, best, *logprobs = self.download.read()
        choices: list[Any] = []
        for row, request in enumerate(self.requests):
            count = request.params.logprobs
            if request in self.errors:
                choices.append(self.errors[request])
            elif not can_choose(best[row], request.params.draw is not None):
                choices.append(ValueError(_NO_TOKEN_MESSAGE if request.params.form else NOT_FINITE_MESSAGE))
            elif count is None:
                choices.append(Chosen(tokens[row], None, None))
            else:
                own, values, ids = (part[row] for part in logprobs)
                choices.append(Chosen(tokens[row], own, dict(zip(ids[:count], values[:count], strict=True))))
        return choices


def _process_own(request: Request, row: Tensor) -> None:
    if request.history is None:
        request.history = row.new_empty((1, request.length + request.params.max_new_tokens), dtype=torch.int64)
        request.history[0, : request.length] = upload(request.result.prompt_ids, row.device)
    ids, scores = request.history[:, : request.length], row
    for processor in request.params.own_processors:
        scores = processor(ids, scores)
        if not isinstance(scores, Tensor) or scores.shape != row.shape:
            raise TypeError(f"The logits processor {processor!r:.60} must return scores shaped {list(row.shape)}.")
    row.copy_(scores)
