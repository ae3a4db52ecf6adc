"""ERNIE-4.5-VL: the nested config that transformers saves, and the flat one that Baidu publishes."""

from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import transformers

from keenvl.configuration.as_read import SavedAsRead
from keenvl.configuration.description import (
    HEIGHT,
    TIME,
    WIDTH,
    DecoderSpec,
    DenseSpec,
    ExpertGroupSpec,
    SparseSpec,
    describe_decoder,
    require,
)

GROUP_NAMES = ("text_moe", "vision_moe")
# Flat fields that the text config takes under the same name.
_TEXT_FIELDS = (
    "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads",
    "num_key_value_heads", "head_dim", "hidden_act", "max_position_embeddings", "initializer_range", "rms_norm_eps",
    "use_cache", "use_bias", "moe_intermediate_size", "moe_k", "moe_num_shared_experts", "output_router_logits",
    "router_aux_loss_coef", "router_z_loss_coef", "router_orthogonality_loss_coef",
    "pad_token_id", "bos_token_id", "eos_token_id",
)  # fmt: skip
_REQUIRED_FIELDS = ("hidden_size", "num_hidden_layers", "moe_num_experts", "moe_intermediate_size", "moe_k")


def _by_modality(value: int | list[int]) -> list[int]:
    return [value, value] if isinstance(value, int) else list(value)


class Ernie4_5_VLMoeConfig(SavedAsRead, transformers.Ernie4_5_VLMoeConfig):
    """The nested form. It keeps transformers' class name, by which the Auto classes look models up."""

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        if config_dict.get("model_type") == FlatErnieConfig.model_type != cls.model_type:
            return FlatErnieConfig.from_dict(config_dict, **kwargs)
        return super().from_dict(config_dict, **kwargs)

    def modalities_with_experts(self, layer: int) -> list[bool]:
        """Whether text and vision have experts in a sparse layer."""
        return [True, True]

    def describe_decoder(self) -> DecoderSpec:
        text = self.text_config
        shared_width = text.moe_intermediate_size[0] * text.moe_num_shared_experts

        def describe_sparse(layer: int) -> SparseSpec:
            groups = zip(GROUP_NAMES, text.moe_intermediate_size, self.modalities_with_experts(layer), strict=True)
            return SparseSpec(
                groups=tuple(ExpertGroupSpec(name, width if active else None) for name, width, active in groups),
                experts=text.moe_num_experts,
                top_k=text.moe_k,
                shared=DenseSpec(shared_width, bool(text.use_bias)) if shared_width else None,
                float32_router=True,
                correction_bias=getattr(self, "moe_use_aux_free", True),
                weight_floor=text.moe_norm_min,
            )

        kinds = text.mlp_layer_types[: text.num_hidden_layers]
        height, width, time = text.rope_parameters.get("mrope_section", (22, 22, 20))
        if height != width:
            raise ValueError(f"mrope_section must give height and width equal shares, not {height} and {width}.")
        return describe_decoder(
            text,
            layers=[describe_sparse(layer) if kind == "sparse" else None for layer, kind in enumerate(kinds)],
            rope_axes=[HEIGHT, WIDTH] * height + [TIME] * time,
            adjacent_rope=True,
            attention_bias=bool(text.use_bias),
            mlp_bias=bool(text.use_bias),
        )


class FlatErnieConfig(Ernie4_5_VLMoeConfig):
    """The published form. In memory it is nested, and the flat text fields read and write through."""

    model_type = "ernie4_5_moe_vl"
    if TYPE_CHECKING:  # at run time, annotations would make new dataclass fields
        text_config: Any
        vision_config: Any
        image_token_id: int

    def __post_init__(self, **flat: Any) -> None:
        if missing := [name for name in _REQUIRED_FIELDS if name not in flat]:
            raise ValueError(f"This {self.model_type} config lacks {', '.join(missing)}.")
        require(
            SimpleNamespace(**flat),
            use_rmsnorm=True,
            rope_3d=True,
            use_temporal_conv=True,
            temporal_conv_size=2,
            moe_gate_act="softmax",
            moe_norm_gate_logits=True,
            moe_group_experts=False,
            compression_ratio=1.0,
        )
        text_experts, vision_experts = _by_modality(flat["moe_num_experts"])
        if text_experts != vision_experts:
            raise ValueError(f"moe_num_experts must be equal for text and vision, not {flat['moe_num_experts']}.")

        text = {"moe_num_shared_experts": 0} | {name: flat.pop(name) for name in _TEXT_FIELDS if name in flat}
        text["moe_intermediate_size"] = _by_modality(text["moe_intermediate_size"])
        rope = self._read_rope(flat, text)
        self.text_config = text | {"moe_num_experts": text_experts, "rope_parameters": rope}
        self.vision_config = self._read_vision(self.vision_config or {}, flat)
        self.image_token_id = flat.pop("im_patch_id", self.image_token_id)
        flat.setdefault("moe_use_aux_free", False)
        super().__post_init__(**flat)

        interval = flat.get("moe_layer_interval", 2)
        first, last = zip(*self._expert_layers(), strict=True)
        self.text_config.mlp_layer_types = [
            "sparse" if (layer + 1) % interval == 0 and min(first) <= layer <= max(last) else "dense"
            for layer in range(self.text_config.num_hidden_layers)
        ]

    @staticmethod
    def _read_rope(flat: dict[str, Any], text: dict[str, Any]) -> dict[str, Any]:
        rope = dict(flat.pop("rope_scaling", None) or {})
        rope.setdefault("rope_type", rope.pop("type", "default"))
        rope["rope_theta"] = flat.pop("rope_theta", 10000)
        if "mrope_section" not in rope:
            pairs = (text.get("head_dim") or text["hidden_size"] // text["num_attention_heads"]) // 2
            time = flat.get("freq_allocation", 20)
            rope["mrope_section"] = [(pairs - time) // 2, (pairs - time) // 2, time]
        return rope

    @staticmethod
    def _read_vision(vision: dict[str, Any], flat: dict[str, Any]) -> dict[str, Any]:
        width = vision.get("embed_dim", vision.get("hidden_size", 1280))
        merge = flat.get("spatial_conv_size", vision.get("spatial_merge_size", 2))
        inner = int(width * vision.get("mlp_ratio", 4))
        # `model_type` and `attn_implementation` name the publisher's classes, not ours.
        kept = {key: value for key, value in vision.items() if key not in ("model_type", "attn_implementation")}
        return {"intermediate_size": inner} | kept | {"hidden_size": width, "spatial_merge_size": merge}

    def _expert_layers(self) -> list[tuple[int, int]]:
        """Each modality's first and last layer. The last may lie beyond the model's depth; -1 is the final layer."""
        starts = _by_modality(getattr(self, "moe_layer_start_index", 0))
        ends = _by_modality(getattr(self, "moe_layer_end_index", -1))
        final = self.text_config.num_hidden_layers - 1
        return [(start, final if end == -1 else end) for start, end in zip(starts, ends, strict=True)]

    def modalities_with_experts(self, layer: int) -> list[bool]:
        return [start <= layer <= end for start, end in self._expert_layers()]

    def __getattr__(self, name: str) -> Any:
        if name == "im_patch_id":
            return self.image_token_id
        if name in _TEXT_FIELDS:
            return getattr(self.text_config, name)
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _TEXT_FIELDS:
            setattr(self.text_config, name, value)
        else:
            super().__setattr__("image_token_id" if name == "im_patch_id" else name, value)

    def to_dict(self) -> dict[str, Any]:
        values = super().to_dict()
        text = values.pop("text_config")
        rope = dict(text["rope_parameters"])
        values["im_patch_id"] = values.pop("image_token_id")
        values["rope_theta"] = rope.pop("rope_theta")
        values["rope_scaling"] = {"type": rope.pop("rope_type")} | rope
        return values | {name: text[name] for name in _TEXT_FIELDS if name in text}
