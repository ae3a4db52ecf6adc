"""The reference workloads: models of published shapes with random weights, and one picture a row."""

import copy
from typing import Any

import torch
import transformers

QWEN_ROPE = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [24, 20, 20], "mrope_interleaved": True}
QWEN_TEXT = {"hidden_size": 2048, "intermediate_size": 6144, "head_dim": 128, "rope_parameters": QWEN_ROPE}
WIDE_TOWER = {"hidden_size": 1152, "intermediate_size": 4304, "num_attention_heads": 16, "num_hidden_layers": 27}
SHAPES: dict[str, tuple[str, dict[str, Any]]] = {
    "ernie-28b": ("ernie4_5_vl_moe", {"text_config": {}, "vision_config": {}}),
    "qwen3-vl-30b": ("qwen3_vl_moe", {
        "text_config": QWEN_TEXT | {"num_hidden_layers": 48, "num_attention_heads": 32, "num_key_value_heads": 4,
                                    "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
        "vision_config": {"out_hidden_size": 2048},
    }),
    "qwen3-vl-2b": ("qwen3_vl", {
        "tie_word_embeddings": True,
        "text_config": QWEN_TEXT | {"num_hidden_layers": 28, "num_attention_heads": 16, "num_key_value_heads": 8},
        "vision_config": {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "out_hidden_size": 2048,
                          "deepstack_visual_indexes": [5, 11, 17]},
    }),
    "lightonocr-1b": ("lighton_ocr", {}),
    "smolvlm-256m": ("idefics3", {
        "image_token_id": 49190,
        "scale_factor": 4,
        "text_config": {"model_type": "llama", "hidden_size": 576, "intermediate_size": 1536, "vocab_size": 49280,
                        "num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3,
                        "max_position_embeddings": 8192, "rope_theta": 100000},
        "vision_config": {"hidden_size": 768, "num_attention_heads": 12, "image_size": 512, "patch_size": 16},
    }),
    "qwen3.5-35b": ("qwen3_5_moe", {
        "text_config": {"hidden_size": 2048, "num_hidden_layers": 40, "num_attention_heads": 16, "head_dim": 256,
                        "num_key_value_heads": 2, "num_experts": 256, "num_experts_per_tok": 8,
                        "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
                        "rope_parameters": QWEN_ROPE | {"mrope_section": [11, 11, 10], "partial_rotary_factor": 0.25}},
        "vision_config": {"out_hidden_size": 2048},
    }),
    "gemma3-4b": ("gemma3", {
        "text_config": {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34,
                        "sliding_window": 1024, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        "vision_config": WIDE_TOWER | {"image_size": 896, "patch_size": 14, "vision_use_head": False},
    }),
    "gemma4-26b": ("gemma4", {
        "text_config": {"hidden_size": 2816, "intermediate_size": 2112, "num_attention_heads": 16,
                        "num_key_value_heads": 8, "num_global_key_value_heads": 2, "attention_k_eq_v": True,
                        "enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704,
                        "hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision",
                        "final_logit_softcapping": 30.0, "sliding_window": 1024},
        "vision_config": WIDE_TOWER | {"num_key_value_heads": 16, "head_dim": 72, "standardize": True},
    }),
}  # fmt: skip
# A model that is cut short has each of its kinds of layer in turn.
MIXED_LAYERS = dict.fromkeys(("gemma3", "gemma4"), ("sliding_attention", "full_attention"))
MIXED_LAYERS["qwen3_5_moe"] = "linear_attention", "full_attention"


def make_config(shape: str, layers: int | None = None) -> Any:
    """`layers` cuts the decoder and the tower short, and keeps every width."""
    model_type, fields = SHAPES[shape]
    fields = copy.deepcopy(fields)
    if layers is not None and (kinds := MIXED_LAYERS.get(model_type)):
        fields["text_config"] |= {"num_hidden_layers": layers, "layer_types": list(kinds * layers)[:layers]}
    values = transformers.AutoConfig.for_model(model_type, **fields).to_dict()
    if layers is not None:
        text, vision = values["text_config"], values["vision_config"]
        text["num_hidden_layers"] = layers
        text |= {key: text[key][:layers] for key in ("layer_types", "mlp_layer_types") if text.get(key)}
        vision |= {key: layers for key in ("depth", "num_hidden_layers") if key in vision}
        if "deepstack_visual_indexes" in vision:
            vision["deepstack_visual_indexes"] = [0]
    return transformers.AutoConfig.for_model(values.pop("model_type"), **values)


def build(shape: str, device: str, layers: int | None = None, dtype: torch.dtype = torch.bfloat16) -> Any:
    """Whichever class the Auto classes give at the time: ours, or transformers' after `keenvl.unregister()`."""
    torch.manual_seed(0)
    config = make_config(shape, layers)
    with torch.device(device):
        return transformers.AutoModelForImageTextToText.from_config(config, dtype=dtype).eval()


def make_inputs(model: Any, rows: int, text_tokens: int = 32, scale: float = 1.0) -> dict[str, torch.Tensor]:
    """At scale 1, a picture is 1,024 tokens; for LightOnOCR a 1540x1092 page of 2,145, for SmolVLM 16 tiles of 64."""
    config = model.config
    if config.model_type == "lighton_ocr":
        height, width = (28 * round(side * scale) for side in (55, 39))
        picture = [config.image_token_id] * (height * width // 28**2)
        sizes = torch.tensor([[height, width]] * rows)
        media = {"pixel_values": torch.randn(rows, 3, height, width), "image_sizes": sizes}
    elif config.model_type == "idefics3":
        tiles = round(16 * scale**2)
        picture = [config.image_token_id] * (64 * tiles)
        media = {"pixel_values": torch.randn(rows, tiles, 3, 512, 512)}
    elif config.model_type == "gemma3":
        squares = max(1, round(4 * scale**2))
        picture = [config.boi_token_id, *[config.image_token_id] * 256, config.eoi_token_id] * squares
        media = {"pixel_values": torch.randn(rows * squares, 3, 896, 896)}
    elif config.model_type == "gemma4":
        side = 3 * round(32 * scale)
        picture = [config.boi_token_id, *[config.image_token_id] * (side * side // 9), config.eoi_token_id]
        positions = torch.cartesian_prod(torch.arange(side), torch.arange(side)).flip(1).repeat(rows, 1, 1)
        media = {"pixel_values": torch.rand(rows, side * side, 3 * 16 * 16), "image_position_ids": positions}
    else:
        is_ernie, side = config.model_type.startswith("ernie"), 2 * round(32 * scale)
        start, end = (
            getattr(config, f"{'image' if is_ernie else 'vision'}_{edge}_token_id") for edge in ("start", "end")
        )
        picture = [start, *[config.image_token_id] * (side * side // 4), end]
        patches = torch.randn(rows * side * side, 3 * 14 * 14 if is_ernie else 3 * 2 * 16 * 16)
        media = {"pixel_values": patches, "image_grid_thw": torch.tensor([[1, side, side]] * rows)}

    before, after = torch.randint(1000, 49000, (rows, 4 + text_tokens)).split([4, text_tokens], dim=1)
    ids = torch.cat([before, torch.tensor([picture] * rows), after], dim=1)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), **media}
    if "image_grid_thw" in media or config.model_type.startswith("gemma"):
        name = "token_type_ids" if config.model_type == "gemma3" else "mm_token_type_ids"
        inputs[name] = (ids == config.image_token_id).int()
    if config.model_type.startswith("ernie"):
        inputs["moe_mm_token_type_ids"] = torch.isin(ids, torch.tensor(picture)).int()
    return {name: x.to(model.device, model.dtype if x.is_floating_point() else None) for name, x in inputs.items()}


def make_text(model: Any, rows: int, tokens: int) -> dict[str, torch.Tensor]:
    ids = torch.randint(1000, 49000, (rows, tokens), device=model.device)
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def spread_routing(model: Any) -> dict[str, Any]:
    """Make routing about even, and return the options that `generate` then needs.

    A random model repeats one token, and so keeps picking the same few experts, which flatters batches and caches.
    With embeddings that dominate the hidden state and tokens drawn at random, every step routes afresh.
    """
    with torch.no_grad():
        model.get_input_embeddings().weight.mul_(1024)
    return {"do_sample": True, "temperature": 1e9, "top_k": 0}


def distinct_experts(model: Any, rows: int, scale: float = 1.0, **options: Any) -> float | None:
    """How many of a layer's experts the rows pick between them in a decode step, averaged over the layers."""
    top_k = getattr(model.config.text_config, "num_experts_per_tok", None)
    if top_k is None:
        return None
    lengths = {"max_new_tokens": 32, "min_new_tokens": 32}
    inputs = make_inputs(model, rows, scale=scale)
    out = model.generate(**inputs, **lengths, pad_token_id=0, return_dict_in_generate=True, **options)
    with torch.no_grad():
        layers = model(out.sequences[:, -1:], cache=out.cache, output_router_logits=True).router_logits
    return round(sum(len(logits.topk(top_k).indices.unique()) for logits in layers) / len(layers), 1)
