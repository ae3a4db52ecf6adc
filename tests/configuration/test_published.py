"""The published sizes, written out here as facts, must build the published parameter counts."""

import copy
import pickle

import pytest
import torch
import transformers
from transformers import CONFIG_MAPPING, AutoModelForImageTextToText

import keenvl  # noqa: F401 (registers its classes)
from benchmarks.workloads import SHAPES


def ernie(hidden, mlp, layers, heads, kv_heads, widths, top_k, **rest):
    return {
        "model_type": "ernie4_5_moe_vl",
        "vocab_size": 103424,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "moe_num_experts": [64, 64],
        "moe_intermediate_size": widths,
        "moe_k": top_k,
        "moe_layer_interval": 1,
        "moe_use_aux_free": True,
        "eos_token_id": 2,
        "rope_theta": 500000,
        "vision_config": {"depth": 32, "embed_dim": 1280, "mlp_ratio": 4, "num_heads": 16},
    } | rest


def qwen(model_type, tied, hidden, mlp, layers, heads, kv_heads, vision, **experts):
    text = {"hidden_size": hidden, "intermediate_size": mlp, "num_hidden_layers": layers, "head_dim": 128}
    text |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "vocab_size": 151936} | experts
    vision = vision | {"out_hidden_size": hidden}
    return {"model_type": model_type, "tie_word_embeddings": tied, "text_config": text, "vision_config": vision}


ERNIE_28B = ernie(
    2560, 12288, 28, 20, 4, [1536, 512], 6,
    moe_num_shared_experts=2, moe_layer_start_index=[1, 1], moe_layer_end_index=[29, 28],
)  # fmt: skip
ERNIE_424B = ernie(
    8192, 28672, 54, 64, 8, [3584, 1536], 8,
    tie_word_embeddings=False, moe_layer_start_index=[3, 3], moe_layer_end_index=[53, 53],
)  # fmt: skip
SMALL_TOWER = {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096}
QWEN_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}


def config_of(values):
    return CONFIG_MAPPING[values["model_type"]].from_dict(copy.deepcopy(values))


@pytest.mark.parametrize(
    ("values", "parameters"),
    [
        (ERNIE_28B, 29_399_294_336),
        (ERNIE_424B, 423_526_285_184),
        (qwen("qwen3_vl", True, 2048, 6144, 28, 16, 8, SMALL_TOWER), 2_127_532_032),
        (qwen("qwen3_vl", False, 4096, 12288, 36, 32, 8, {}), 8_767_123_696),
        (qwen("qwen3_vl_moe", False, 2048, 6144, 48, 32, 4, {}, **QWEN_EXPERTS), 31_070_754_032),
        ({"model_type": "mistral3", "architectures": ["LightOnOCRForConditionalGeneration"]}, 1_005_647_872),
    ],
    ids=["ernie-28b", "ernie-424b", "qwen-2b", "qwen-8b", "qwen-30b", "lightonocr"],
)
def test_parameter_count(values, parameters):
    with torch.device("meta"):
        model = AutoModelForImageTextToText.from_config(config_of(values))
    assert model.num_parameters() == parameters
    assert model.generation_config.eos_token_id == values.get("eos_token_id")


def with_text(model_type, text, vision, **rest):
    return {"model_type": model_type, "text_config": text, "vision_config": vision} | rest


QWEN3_5_27B = {"hidden_size": 5120, "intermediate_size": 17408, "num_hidden_layers": 64, "num_attention_heads": 24}
GEMMA4_E2B = {"hidden_size": 1536, "intermediate_size": 6144, "num_hidden_layers": 35, "num_key_value_heads": 1}
GEMMA4_E2B |= {"layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7}
GEMMA4_E2B |= {"num_kv_shared_layers": 20, "use_double_wide_mlp": True}


@pytest.mark.parametrize(
    "values",
    [
        *({"model_type": SHAPES[it][0], **SHAPES[it][1]} for it in ("qwen3.5-35b", "gemma3-4b", "gemma4-26b")),
        with_text("qwen3_5", QWEN3_5_27B | {"linear_num_value_heads": 48}, {"out_hidden_size": 5120}),
        with_text("gemma4", GEMMA4_E2B, {"use_clipped_linears": True}, audio_config={}),
    ],
    ids=["qwen3.5-35b", "gemma3-4b", "gemma4-26b", "qwen3.5-27b", "gemma4-e2b"],
)
def test_every_tensor_is_one_of_transformers(values):
    with torch.device("meta"):
        ours = AutoModelForImageTextToText.from_config(config_of(values))
        stock = getattr(transformers, type(ours).__name__)(config_of(values))
    assert type(ours) is not type(stock)
    shapes = ({name: tensor.shape for name, tensor in model.state_dict().items()} for model in (ours, stock))
    assert next(shapes) == next(shapes)
    assert ours.num_parameters() == stock.num_parameters()


def test_ernies_layer_ranges_and_interval():
    changes = {"num_hidden_layers": 9, "moe_layer_interval": 2}
    changes |= {"moe_layer_start_index": [2, 5], "moe_layer_end_index": [5, 8]}
    layers = config_of(ERNIE_28B | changes).describe_decoder().layers
    groups = [getattr(layer.feed_forward, "groups", ()) for layer in layers]
    widths = {index: [group.width for group in own] for index, own in enumerate(groups) if own}
    assert widths == {3: [1536, None], 5: [1536, 512], 7: [None, 512]}


def test_ernies_flat_fields_read_and_write_through():
    config = config_of(ERNIE_28B)
    config.use_cache, config.im_patch_id = False, 7
    assert (config.hidden_size, config.text_config.use_cache, config.image_token_id) == (2560, False, 7)
    assert config.to_diff_dict() == ERNIE_28B | {"use_cache": False, "im_patch_id": 7}
    for again in (config_of(config.to_dict()), pickle.loads(pickle.dumps(config))):
        assert again.describe_decoder() == config.describe_decoder()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"moe_gate_act": "sigmoid"}, "only moe_gate_act='softmax'"),
        ({"hidden_act": "gelu"}, "only hidden_act='silu'"),
        ({"moe_num_experts": [64, 32]}, "must be equal"),
        ({"rope_theta": "500000"}, "rope_theta must be a number"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "rope_type .* not 'dynamic'"),
        ({"rope_scaling": {"type": "default", "mrope_section": [16, 16, 16]}}, "whole head of 128"),
    ],
)
def test_settings_that_are_not_implemented_are_refused(change, message):
    with pytest.raises(ValueError, match=message):
        config_of(ERNIE_28B | change).describe_decoder()
