"""`generate(prompt_lookup_num_tokens=...)` on the engine's drafts, with the processors and criteria that it set up."""

from typing import Any

import torch
from torch import Tensor
from transformers import EosTokenCriteria, GenerationConfig, MaxLengthCriteria, StoppingCriteriaList

from keenvl.engine.model import Picture, Prompt
from keenvl.engine.offline import OfflineEngine
from keenvl.engine.params import SamplingParams, draft_length, split_processors, whole
from keenvl.modeling.head_start import is_wrapped
from keenvl.modeling.inputs.prompt import PromptLayout


def engine_can_look_up(model: Any, prompt: PromptLayout | None, ids: Tensor, settings: GenerationConfig) -> bool:
    """The engine gives one row's tokens, and neither a cache nor scores."""
    if not settings.prompt_lookup_num_tokens or settings.use_mtp or settings.assistant_early_exit is not None:
        return False
    has_lasting_cache = prompt is not None and prompt.weights is not None
    if prompt is None or prompt.session is None or has_lasting_cache or is_wrapped(model):
        return False
    is_one_row = len(prompt.tokens) == 1 == settings.num_return_sequences and bool((prompt.tokens["id"] >= 0).all())
    return is_one_row and ids.device == model.model.probe().device and not torch.is_autocast_enabled(ids.device.type)


def look_up(
    model: Any,
    prompt: PromptLayout,
    ids: Tensor,
    processors: list[Any],
    criteria: StoppingCriteriaList,
    settings: GenerationConfig,
    streamer: Any,
) -> Tensor:
    ends = [it.eos_token_id for it in criteria if type(it) is EosTokenCriteria]
    others = StoppingCriteriaList(it for it in criteria if type(it) not in (EosTokenCriteria, MaxLengthCriteria))

    def with_answer(tokens: list[int]) -> Tensor:
        return torch.cat([ids, ids.new_tensor([tokens])], dim=1)

    def count(name: str) -> int | None:
        return whole(name, value, 1) if (value := getattr(settings, name)) else None

    params = SamplingParams(
        max(1, min(criteria.max_length - ids.shape[1], int(settings._room[0]))),
        *split_processors(processors, bool(settings.do_sample)),
        stop_tokens=frozenset(token for tokens in ends for token in tokens.flatten().tolist()),
        stop_when=(lambda tokens: bool(others(with_answer(tokens), None))) if others else None,
        chunk=count("prefill_chunk_size"),
        draft_tokens=draft_length(settings.prompt_lookup_num_tokens),
        longest_match=count("max_matching_ngram_size"),
    )
    # Nothing outlives the call, so a number stands in for each picture's digest.
    pictures = [Picture(b"%d" % number, it.visual, it.columns) for number, it in enumerate(prompt.placed)]
    answer = []
    for token in OfflineEngine(model, max_requests_per_batch=1).alone(Prompt(prompt.tokens[0], pictures), params):
        answer.append(token.id)
        if streamer is not None:
            streamer.put(torch.tensor([token.id], device="cpu"))
    if streamer is not None:
        streamer.end()
    return with_answer(answer)
