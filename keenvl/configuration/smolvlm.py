"""SmolVLM, which is published as `idefics3`, and SmolVLM2."""

import transformers

from keenvl.configuration.as_read import SavedAsRead
from keenvl.configuration.description import DecoderSpec, describe_decoder, require


class _WithLlama(SavedAsRead):
    def describe_decoder(self) -> DecoderSpec:
        text = self.text_config
        require(text, model_type="llama")
        return describe_decoder(text, attention_bias=text.attention_bias, mlp_bias=text.mlp_bias)


class Idefics3Config(_WithLlama, transformers.Idefics3Config):
    pass


class SmolVLMConfig(_WithLlama, transformers.SmolVLMConfig):
    pass
