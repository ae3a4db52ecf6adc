"""Beams and guidance, which a `generation_config` may ask for, and which only `generate` runs."""

import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from random import Random
from typing import Any

import torch
from transformers import StoppingCriteriaList

from keenvl.engine.answer import Answer, wake
from keenvl.engine.api import Engine
from keenvl.engine.params import CONFIG_FIELDS

_ENGINE_ONLY = "schema", "logit_bias", "frequency_penalty", "presence_penalty", "logprobs"
NO_SEARCH = {"num_beams": 1, "guidance_scale": 1}
# Beams are sampled with `torch.multinomial`, for which one NaN is fatal to a CUDA device, and so to every request.
_TEMPERATURES, _LARGEST_SCORE = (1e-3, 1e3), 1e25


def _check_scores(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
    if not (scores.amax(dim=1).abs() < _LARGEST_SCORE).all():
        raise ValueError("The settings forbid every token, or the scores are not finite.")
    return scores


class Searches:
    """They run one at a time, beside the engine, and each answer comes whole."""

    def __init__(self, model: Any, tokenizer: Any, engine: Engine) -> None:
        self._model, self._tokenizer, self._engine = model, tokenizer, engine
        self._thread = ThreadPoolExecutor(1, "keenvl-search")

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def submit(self, inputs: Mapping[str, Any], **settings: Any) -> Answer:
        if self._model.model.peers is not None:
            raise ValueError("A model that is split among ranks is served without num_beams and guidance_scale.")
        if "adapter" in settings or settings.get("logprobs") == 0 or any(map(settings.get, _ENGINE_ONLY)):
            raise ValueError(f"num_beams and guidance_scale do not go with adapters, {', '.join(_ENGINE_ONLY)}.")
        if not _TEMPERATURES[0] <= settings.get("temperature", 1) <= _TEMPERATURES[1]:
            raise ValueError(
                "With num_beams or guidance_scale, temperature must be from {} to {}.".format(*_TEMPERATURES)
            )
        plain = {name: value for name, value in settings.items() if name != "max_time"} | NO_SEARCH
        request = self._engine._read(inputs, self._engine._settings(None, plain), 0)  # for its checks and stopping rule
        is_cancelled = threading.Event()
        answer = Answer(request, lambda _: is_cancelled.set())
        options = {name: value for name, value in settings.items() if name in CONFIG_FIELDS}
        options.pop("prompt_lookup_num_tokens", None)
        options["max_new_tokens"] = request.params.max_new_tokens

        def search() -> None:
            try:
                tokens = self._generate(inputs, options, request.params.seed, is_cancelled)
                request.params = replace(request.params, max_new_tokens=len(tokens))  # `max_time` may have cut it
                for token in tokens:
                    wake(answer._put(received := request.receive(token, None, None)))
                    if received.finish_reason is not None:
                        return
            except Exception as error:
                request.error = error
            wake(answer._put(None))

        self._thread.submit(search)
        return answer

    def _generate(
        self, inputs: Mapping[str, Any], options: dict[str, Any], seed: int | None, is_cancelled: threading.Event
    ) -> list[int]:
        def stops(ids: torch.Tensor, *unused: Any, **others: Any) -> torch.Tensor:
            return torch.full(ids.shape[:1], is_cancelled.is_set(), device=ids.device)

        if is_cancelled.is_set():
            return []
        if seed is not None:
            torch.manual_seed(Random(seed).getrandbits(63))
        tensors = {name: torch.as_tensor(value).to(self._model.device) for name, value in inputs.items()}
        ids = tensors["input_ids"] = torch.atleast_2d(tensors["input_ids"])
        hooks = {"stopping_criteria": StoppingCriteriaList([stops]), "logits_processor": [_check_scores]}
        out = self._model.generate(**tensors, **options, **hooks, tokenizer=self._tokenizer)
        return out[0, ids.shape[1] :].tolist()
