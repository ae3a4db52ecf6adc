"""Qwen3-VL, dense and mixture-of-experts."""

from collections.abc import Sequence
from typing import ClassVar

import transformers

from keenvl.configuration.as_read import SavedAsRead
from keenvl.configuration.description import (
    HEIGHT,
    TIME,
    WIDTH,
    DecoderSpec,
    ExpertGroupSpec,
    SparseSpec,
    describe_decoder,
    head_width,
    require,
)


def interleaved_axes(shares: Sequence[int], width: int) -> list[int]:
    """Frequencies cycle through time, height and width. Once height and width have their shares, the rest are time."""
    return [
        pair % 3 if pair % 3 in (HEIGHT, WIDTH) and pair // 3 < shares[pair % 3] else TIME for pair in range(width // 2)
    ]


def _describe(text: transformers.PreTrainedConfig, layers: Sequence[SparseSpec | None] | None = None) -> DecoderSpec:
    axes = interleaved_axes(text.rope_parameters.get("mrope_section", (24, 20, 20)), head_width(text))
    return describe_decoder(text, layers=layers, rope_axes=axes, qk_norm=True, attention_bias=text.attention_bias)


class Qwen3VLConfig(SavedAsRead, transformers.Qwen3VLConfig):
    def describe_decoder(self) -> DecoderSpec:
        return _describe(self.text_config)


class Qwen3VLMoeConfig(SavedAsRead, transformers.Qwen3VLMoeConfig):
    stacks_experts: ClassVar = True  # in its published FP8 files too

    def describe_decoder(self) -> DecoderSpec:
        text = self.text_config
        require(text, norm_topk_prob=True)
        sparse = SparseSpec(
            (ExpertGroupSpec("", text.moe_intermediate_size),), text.num_experts, text.num_experts_per_tok
        )

        def is_sparse(layer: int) -> bool:
            return layer not in text.mlp_only_layers and (layer + 1) % text.decoder_sparse_step == 0

        return _describe(text, [sparse if is_sparse(layer) else None for layer in range(text.num_hidden_layers)])
