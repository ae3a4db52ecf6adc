"""LightOnOCR, whose published configs call themselves `mistral3`."""

from typing import Any

import transformers

from keenvl.configuration.as_read import SavedAsRead
from keenvl.configuration.description import DecoderSpec, describe_decoder, require


class LightOnOcrConfig(SavedAsRead, transformers.LightOnOcrConfig):
    def __post_init__(self, **kwargs: Any) -> None:
        kwargs.pop("model_type", None)
        super().__post_init__(**kwargs)

    def describe_decoder(self) -> DecoderSpec:
        text = self.text_config
        require(self, multimodal_projector_bias=False, projector_hidden_act="gelu", vision_feature_layer=-1)
        require(text, model_type="qwen3")
        return describe_decoder(text, qk_norm=True, attention_bias=text.attention_bias, reads_layer_types=True)


class Mistral3Config(transformers.Mistral3Config):
    """Registered for `mistral3` only to tell LightOnOCR from Mistral 3, which gets transformers' own config."""

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        is_lighton = any(name.lower().startswith("lightonocr") for name in config_dict.get("architectures") or ())
        return (LightOnOcrConfig if is_lighton else transformers.Mistral3Config).from_dict(config_dict, **kwargs)
