"""Choosing the next token for rows of different lengths, without waiting for the device."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import GenerationConfig

from keenvl.engine.drawing import split_off_warping
from keenvl.engine.request import Request
from keenvl.kernels.backends import triton_ops
from keenvl.kernels.operands import upload

NOT_FINITE = -1  # in place of a token, for a row whose scores hold a NaN or allow nothing

# These never look at earlier tokens, so one call serves all rows.
_IGNORE_HISTORY = (
    transformers.EpsilonLogitsWarper,
    transformers.EtaLogitsWarper,
    transformers.InfNanRemoveLogitsProcessor,
    transformers.LogitNormalization,
    transformers.MinPLogitsWarper,
    transformers.SuppressTokensLogitsProcessor,
    transformers.TemperatureLogitsWarper,
    transformers.TopKLogitsWarper,
    transformers.TopPLogitsWarper,
    transformers.TypicalLogitsWarper,
)


def draw(probabilities: Tensor, seeds: Sequence[int]) -> Tensor:
    """One index for each row of [B, V]. Of weights divided by exponential noise, each wins in proportion to its size.

    Not `torch.multinomial`, which has one seed for all rows, and for which one NaN is fatal to a CUDA device.
    """
    noise = torch.empty_like(probabilities)
    for row, seed in zip(noise, seeds, strict=True):
        row.exponential_(generator=torch.Generator(noise.device).manual_seed(seed))
    return (probabilities / noise).argmax(dim=1)


class Sampler:
    """Applies the logits processors that `generate` would, in its order."""

    def __init__(
        self, settings: GenerationConfig, build: Callable[..., list[Any]], device: torch.device, uses_triton: bool
    ) -> None:
        """`build` is a model's `_get_logits_processor`."""
        self._settings, self._build, self._device, self._uses_triton = settings, build, device, uses_triton
        processors = self._processors_for(torch.zeros((1, 1), dtype=torch.int64, device=device), limit=1)
        needs_history = [at for at, processor in enumerate(processors) if type(processor) not in _IGNORE_HISTORY]
        self._own_count = max(needs_history, default=-1) + 1
        self._shared = processors[self._own_count :]
        if uses_triton:
            self._shared, self._warping = split_off_warping(self._shared)

    def _processors_for(self, prompt: Tensor, limit: int) -> list[Any]:
        settings, length = copy.copy(self._settings), prompt.shape[1]
        settings.max_length = length + limit
        if settings.min_new_tokens is not None:
            settings.min_length = None
        return list(self._build(settings, length, prompt, device=self._device))

    def _apply_own(self, request: Request, scores: Tensor) -> Tensor:
        if request.sampled:
            request.history = torch.cat([request.history, request.last_token.view(1, 1)], dim=1)
        else:
            request.history = upload([request.output.prompt_ids], self._device)
            request.processors = self._processors_for(request.history, request.limit)[: self._own_count]
        for processor in request.processors:
            scores = processor(request.history, scores)
        return scores

    def _choose(self, scores: Tensor, requests: Sequence[Request]) -> tuple[Tensor, Tensor]:
        """Each row's token, and whether its scores were fit to choose from."""
        seeds = [request.random.getrandbits(63) for request in requests] if self._settings.do_sample else []
        if seeds and self._uses_triton:
            noise = triton_ops().exponential_noise(upload(seeds, self._device), scores.shape[1])
            tokens, failed = triton_ops().draw(scores.contiguous(), noise, self._warping)
            return tokens, ~failed
        best, tokens = scores.max(dim=1)
        return draw(scores.softmax(dim=1), seeds) if seeds else tokens, best.isfinite()

    def __call__(self, logits: Tensor, requests: Sequence[Request]) -> Tensor:
        """Advance each request by a token from its row of `logits` [B, V], and return those tokens."""
        scores = logits.to(self._device, torch.float32)
        if self._own_count:
            scores = torch.cat(list(map(self._apply_own, requests, scores.split(1))))
        for processor in self._shared:
            scores = processor(None, scores)
        tokens, is_finite = self._choose(scores, requests)
        for request, token in zip(requests, tokens.where(is_finite, 0).unbind(), strict=True):
            request.last_token = token
            request.sampled += 1
        return tokens.where(is_finite, NOT_FINITE)
