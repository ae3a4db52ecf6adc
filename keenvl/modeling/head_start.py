"""Queueing a plain call's prefill before transformers sets its loop up, which takes as long as a short prompt does."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache, GenerationConfig

from keenvl.engine.params import CONFIG_FIELDS, room_in_context
from keenvl.engine.runner import Runner
from keenvl.modeling.inputs.prompt import PromptLayout
from keenvl.modeling.layers.context import is_observed
from keenvl.modeling.runnable import Runnable
from keenvl.modeling.session import Session

_PLAIN_ARGUMENTS = CONFIG_FIELDS | {
    *("inputs", "input_ids", "attention_mask"),
    *("generation_config", "logits_processor", "stopping_criteria", "streamer", "tokenizer"),
}
# With any of these, the first pass is not simply the prompt's rows on a new cache.
_CHANGE_THE_PREFILL = (
    "prompt_lookup_num_tokens", "assistant_early_exit", "use_mtp", "prefill_chunk_size", "token_healing",
    "penalty_alpha", "dola_layers", "output_hidden_states", "output_attentions", "cache_implementation",
)  # fmt: skip


def adds_to_the_prompt(model: Any) -> bool:
    """As PEFT's prompt and prefix tuning do, by putting their own method on the model while it generates."""
    return getattr(vars(model).get("prepare_inputs_for_generation"), "__self__", model) is not model


def is_wrapped(model: Any) -> bool:
    """Whether something stands between `generate`'s arguments and `forward`'s: a hook, FSDP, or prompt tuning."""
    return is_observed(model) or "prepare_inputs_for_generation" in vars(model)


def head_start(model: Any, ids: object, arguments: Mapping[str, Any]) -> PromptLayout | None:
    """The prompt, with its prefill under way, for rows without padding or a cache. For any other call, None."""
    media = {name: arguments.get(name) for name in model.model.media_arguments if name != "mm_encoder_outputs"}
    if not isinstance(ids, Tensor) or ids.ndim != 2 or arguments.keys() - _PLAIN_ARGUMENTS - media.keys():
        return None
    if is_wrapped(model) or torch.is_autocast_enabled(model.model.probe().device.type):
        return None
    configs = [it for it in (arguments.get("generation_config"), model.generation_config) if it is not None]
    if model.model.peers is not None or not all(isinstance(config, GenerationConfig) for config in configs):
        return None
    sources = [arguments, *map(vars, configs)]

    def given(*names: str) -> list[Any]:
        """By any source, whichever will win."""
        return [value for source in sources for name in names if (value := source.get(name)) is not None]

    if any(given(*_CHANGE_THE_PREFILL)) or any(count != 1 for count in given("num_beams", "num_return_sequences")):
        return None
    mask, on_host = arguments.get("attention_mask"), ids.cpu()
    if mask is None:  # transformers may then take a pad token for padding
        if any(int(pad) in on_host.numpy() for pad in given("pad_token_id")):
            return None
    elif not isinstance(mask, Tensor) or mask.shape != ids.shape or not (mask.cpu() == 1).all():
        return None
    keeps_cache = any(given("return_dict_in_generate"))
    if keeps_cache and model.model.decoder.spec.is_recurrent:  # whose prefill then stops for snapshots
        return None

    backbone, runnable = model.model, Runnable(model)
    prompt = backbone.read_prompt(on_host, None, None, None, media)
    room_in_context(ids.shape[1], runnable.context)
    if keeps_cache:
        prompt.identify_pictures()
    with torch.no_grad():
        if prompt.placed:  # the model is looked over while the tower runs
            known = backbone.version(max_age=math.inf, keeps_state=False)
            Runner(runnable, model._graphs, known).warm_up([prompt.placed[0].visual])
            backbone.encode_prompt(prompt)
        version = backbone.version(keeps_state=keeps_cache)
        prompt.weights = version.weights
        prompt.session = Session.start(Runner(runnable, model._graphs, version), prompt, np.zeros(len(ids), np.int64))
        if prompt.session is not None:
            prompt.session.queue(prompt, on_host, DynamicCache())
    return prompt
