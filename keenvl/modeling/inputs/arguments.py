"""Reading and checking the arguments of a forward pass."""

import warnings
from typing import Any

import numpy as np
from torch import Tensor

from keenvl.modeling.inputs.masks import document_spans

# What transformers and its trainers pass to every model, and what changes nothing here.
_INERT_ARGUMENTS = {
    "return_dict", "num_items_in_batch", "shift_labels", "ignore_index", "cache_position", "tokenizer",
    "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx",
}  # fmt: skip
_FIXED_ARGUMENTS = {"is_causal": True, "vision_feature_layer": -1}
# How other models and earlier releases name what the prompt is about.
_OTHER_MEDIA = {
    "image", "images", "video", "videos", "audio", "input_features", "image_embeds", "video_embeds",
    "image_hidden_states",
}  # fmt: skip
OUTPUT_FLAGS = ("output_hidden_states", "output_attentions", "output_router_logits")


def drop_unread(arguments: dict[str, Any]) -> None:
    """Take out what nothing reads, such as a collator's own columns, unless the answer would be wrong without it."""
    unknown = sorted(arguments.keys() - _INERT_ARGUMENTS - set(OUTPUT_FLAGS))
    unread = {name: value for name in unknown if (value := arguments.pop(name)) is not None}
    for name, supported in _FIXED_ARGUMENTS.items():
        if (value := unread.pop(name, supported)) != supported:
            raise ValueError(f"The model runs only with {name}={supported}, not {value}. transformers' class takes it.")
    if media := sorted(unread.keys() & _OTHER_MEDIA):
        raise TypeError(f"The model does not take {', '.join(media)}. Pass the output of its own processor.")
    if unread:
        warnings.warn(f"The model does not read {', '.join(unread)}.", stacklevel=1)


def require_packing_positions(arguments: dict[str, Any], position_ids: Tensor | None) -> None:
    """Collators describe packed documents twice, and `position_ids` is the description that is read."""
    if position_ids is None and any(arguments.get(name) is not None for name in ("cu_seq_lens_q", "seq_idx")):
        raise ValueError("Packed documents need position_ids that start again at each. cu_seq_lens is not enough.")


def one_input(input_ids: Tensor | None, inputs_embeds: Tensor | None) -> Tensor:
    tokens = input_ids if inputs_embeds is None else inputs_embeds
    if tokens is None or (input_ids is not None and inputs_embeds is not None):
        raise ValueError("Pass exactly one of input_ids and inputs_embeds.")
    return tokens


def read_ids(input_ids: Tensor, vocabulary: int) -> np.ndarray:
    if input_ids.is_floating_point():
        raise ValueError(f"input_ids must be integers, not {input_ids.dtype}.")
    ids = input_ids.cpu().numpy().astype(np.int64)
    if ids.ndim != 2 or not ids.size:
        raise ValueError(f"input_ids must be [rows, tokens] with at least one token, not {list(ids.shape)}.")
    if len(outside := ids[(ids < 0) | (ids >= vocabulary)]):
        raise ValueError(f"Token id {outside[0]} is outside this model's vocabulary of {vocabulary}.")
    return ids


def check_context(real: np.ndarray, position_ids: Tensor | None, context: int, may_exceed: bool) -> None:
    """A forward pass `may_exceed` it, as in measuring or training a model at a greater length."""
    longest = real.sum(axis=1).max()
    if longest > context:  # which packed documents may be, together
        longest = max(real[row, start:stop].sum() for row, start, stop in document_spans(real, position_ids))
    if longest > context:
        if not may_exceed:
            raise ValueError(
                f"The prompt has {longest} tokens, and this model's context holds {context}. "
                "Shorten the text, or pass fewer or smaller pictures."
            )
        warnings.warn(f"The input is longer than this model's context of {context} tokens.", stacklevel=1)


def read_token_types(name: str, types: Tensor | None, rows: int, past: int, new: int) -> np.ndarray | None:
    if types is not None and tuple(types.shape) not in ((rows, new), (rows, past + new)):
        raise ValueError(f"{name} must have the shape of input_ids, {[rows, new]}, not {list(types.shape)}.")
    return None if types is None else types[:, -new:].cpu().numpy()


def read_expert_types(types: Tensor | None, expected: np.ndarray, past: int) -> np.ndarray:
    """Which tokens take the vision experts: `moe_mm_token_type_ids`, unless it is out of date.

    TRL appends completions to the prompts, moves the padding and truncates, and leaves this one input as it was for
    the prompts. It then has another width, or by chance the same width and its marks in other columns.
    """
    rows, new = expected.shape
    if types is None or (types.ndim == 2 and len(types) == rows and types.shape[1] not in (new, past + new)):
        return expected
    marked = np.asarray(read_token_types("moe_mm_token_type_ids", types, rows, past, new), dtype=bool)
    is_shifted = (marked != expected).any(axis=1) & (marked.sum(axis=1) == expected.sum(axis=1))
    return np.where(is_shifted[:, None], expected, marked)
