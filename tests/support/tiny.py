"""Tiny checkpoints of every family, in the published layout, and transformers' own model with the same weights.

They are built to reveal mistakes: no square matrices, unequal expert widths, and no parameter at its default.
"""

import copy
import functools
import json
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText

import keenvl
from tests.support.processor_files import write_processor_files

FAMILIES = ["ernie", "smolvlm", "qwen3_vl", "qwen3_vl_moe", "lightonocr"]
LATER_FAMILIES = [
    "smolvlm2",
    "gemma3",
    "gemma4",
    "gemma4_moe",
    "gemma4_e",
    "qwen3_5",
    "qwen3_5_moe",
]  # than the first release
VIDEO_FAMILIES = ["ernie", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"]
TEXT = {
    "vocab_size": 512,
    "hidden_size": 96,
    "intermediate_size": 80,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-5,
}
TOWER = {"hidden_size": 48, "intermediate_size": 72, "num_hidden_layers": 2, "num_attention_heads": 2}


def _ernie(ids, text_ids):
    experts = {"moe_intermediate_size": [40, 24], "moe_k": 2, "moe_num_shared_experts": 2}
    rope = {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [3, 3, 2]}
    nested = {
        "text_config": TEXT | text_ids | experts | {"moe_num_experts": 6, "rope_parameters": rope},
        "vision_config": {"depth": 2, "hidden_size": 48, "intermediate_size": 144, "num_heads": 2},
    }
    published = (
        TEXT | text_ids | experts | {name: value for name, value in ids.items() if "start" in name or "end" in name}
    )
    published |= {
        "architectures": ["Ernie4_5_VLMoeForConditionalGeneration"],
        "auto_map": {
            "AutoConfig": "configuration_ernie4_5_vl.Ernie4_5_VLMoEConfig",
            "AutoModel": "modeling_ernie4_5_vl.Ernie4_5_VLMoeForConditionalGeneration",
            "AutoModelForCausalLM": "modeling_ernie4_5_vl.Ernie4_5_VLMoeForConditionalGeneration",
        },
        "model_type": "ernie4_5_moe_vl",
        "torch_dtype": "float32",
        "tie_word_embeddings": False,
        "im_patch_id": ids["image_token_id"],
        "moe_capacity": [12, 12, 12],
        "moe_num_experts": [6, 6],
        "moe_layer_start_index": [1, 1],
        "moe_layer_end_index": [4, 3],
        "moe_layer_interval": 1,
        "moe_use_aux_free": True,
        "rope_theta": 500,
        "rope_scaling": {"type": "default", "mrope_section": [3, 3, 2]},
        "vision_config": {"depth": 2, "embed_dim": 48, "hidden_size": 48, "mlp_ratio": 3, "num_heads": 2},
    }
    config = transformers.Ernie4_5_VLMoeConfig(**nested, **ids, tie_word_embeddings=False)
    return transformers.Ernie4_5_VLMoeForConditionalGeneration(config), published


def _smolvlm(ids, text_ids, name="Idefics3"):
    text = TEXT | text_ids | {"model_type": "llama", "rope_theta": 500}
    vision = TOWER | {"image_size": 64, "patch_size": 8}
    config = getattr(transformers, f"{name}Config")(text_config=text, vision_config=vision, scale_factor=2, **ids)
    return getattr(transformers, f"{name}ForConditionalGeneration")(config), None


def _qwen(ids, text_ids, **experts):
    rope = {"rope_type": "default", "mrope_section": [6, 3, 3], "mrope_interleaved": True}
    vision = {"depth": 3, "hidden_size": 48, "intermediate_size": 72, "num_heads": 2, "out_hidden_size": 96}
    name = "Qwen3VLMoe" if experts else "Qwen3VL"
    published = ids | {
        "architectures": [f"{name}ForConditionalGeneration"],
        "model_type": "qwen3_vl_moe" if experts else "qwen3_vl",
        "tie_word_embeddings": False,
        "text_config": TEXT | text_ids | experts | {"head_dim": 24, "rope_theta": 500, "rope_scaling": rope},
        "vision_config": vision | {"num_position_embeddings": 25, "deepstack_visual_indexes": [0, 2]},
    }
    published["vision_config"]["model_type"] = published["model_type"]
    config = getattr(transformers, f"{name}Config")(**copy.deepcopy(published))
    return getattr(transformers, f"{name}ForConditionalGeneration")(config), published


def _qwen3_5(ids, text_ids, **experts):
    rope = {"rope_type": "default", "rope_theta": 500, "mrope_section": [2, 2, 2], "partial_rotary_factor": 0.5}
    text = {"head_dim": 24, "rope_parameters": rope, "linear_conv_kernel_dim": 4}
    text |= {"layer_types": ["linear_attention", "linear_attention", "full_attention"]}
    text |= {
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 12,
        "linear_value_head_dim": 20,
    }
    vision = {"depth": 2, "hidden_size": 48, "intermediate_size": 72, "num_heads": 2, "out_hidden_size": 96}
    name, model_type = ("Qwen3_5Moe", "qwen3_5_moe") if experts else ("Qwen3_5", "qwen3_5")
    published = ids | {
        "architectures": [f"{name}ForConditionalGeneration"],
        "model_type": model_type,
        "tie_word_embeddings": False,
        "text_config": TEXT | text_ids | text | experts,
        "vision_config": vision
        | {"model_type": model_type, "num_position_embeddings": 25, "deepstack_visual_indexes": []},
    }
    config = getattr(transformers, f"{name}Config")(**copy.deepcopy(published))
    return getattr(transformers, f"{name}ForConditionalGeneration")(config), published


def _lightonocr(ids, text_ids):
    fields = ids | {
        "text_config": TEXT | text_ids | {"model_type": "qwen3", "head_dim": 24, "rope_theta": 500},
        "vision_config": TOWER | {"model_type": "pixtral", "head_dim": 24, "patch_size": 14, "rope_theta": 100},
        "spatial_merge_size": 2,
    }
    published = fields | {"model_type": "mistral3", "architectures": ["LightOnOCRForConditionalGeneration"]}
    config = transformers.LightOnOcrConfig(**copy.deepcopy(fields))
    return transformers.LightOnOcrForConditionalGeneration(config), published


def _gemma3(ids, text_ids):
    text = {"head_dim": 24, "sliding_window": 20, "sliding_window_pattern": 2, "query_pre_attn_scalar": 30}
    text |= {"rope_theta": 500, "rope_local_base_freq": 50, "rope_scaling": {"rope_type": "linear", "factor": 2.0}}
    published = {name.replace("_id", "_index"): token for name, token in ids.items()} | {
        "architectures": ["Gemma3ForConditionalGeneration"],
        "model_type": "gemma3",
        "mm_tokens_per_image": 25,
        "text_config": TEXT | text_ids | text,
        "vision_config": TOWER | {"image_size": 60, "patch_size": 6, "vision_use_head": False},
    }
    published["vision_config"]["model_type"] = "siglip_vision_model"
    return transformers.Gemma3ForConditionalGeneration(transformers.Gemma3Config(**copy.deepcopy(published))), published


def _gemma4(ids, text_ids, text, vision, audio=None):
    sliding, full = "sliding_attention", "full_attention"
    rope = {
        sliding: {"rope_type": "default", "rope_theta": 50.0},
        full: {"rope_type": "proportional", "rope_theta": 500.0, "partial_rotary_factor": 0.25},
    }
    shared = {"head_dim": 24, "global_head_dim": 40, "sliding_window": 40, "final_logit_softcapping": 3.0}
    shared |= {"layer_types": [sliding, sliding, full], "rope_parameters": rope, "hidden_size_per_layer_input": 0}
    tower = {"head_dim": 20, "num_key_value_heads": 2, "patch_size": 4, "pooling_kernel_size": 2}
    published = ids | {
        "architectures": ["Gemma4ForConditionalGeneration"],
        "model_type": "gemma4",
        "text_config": TEXT | text_ids | shared | text,
        "vision_config": TOWER | tower | {"position_embedding_size": 160} | vision,
        "audio_config": audio,
    }
    return transformers.Gemma4ForConditionalGeneration(transformers.Gemma4Config(**copy.deepcopy(published))), published


_LARGE_GEMMA4 = {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "use_bidirectional_attention": "vision"}
_GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 40}
_SMALL_GEMMA4 = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 16,
    "vocab_size_per_layer_input": 512,
}
_AUDIO = TOWER | {"num_hidden_layers": 1, "output_proj_dims": 56, "subsampling_conv_channels": [16, 8]}
_BUILDERS = {
    "ernie": _ernie,
    "smolvlm": _smolvlm,
    "smolvlm2": functools.partial(_smolvlm, name="SmolVLM"),
    "qwen3_vl": _qwen,
    "qwen3_vl_moe": functools.partial(
        _qwen, num_experts=6, num_experts_per_tok=2, moe_intermediate_size=40, mlp_only_layers=[1]
    ),
    "qwen3_5": _qwen3_5,
    "qwen3_5_moe": functools.partial(
        _qwen3_5, num_experts=6, num_experts_per_tok=2, moe_intermediate_size=40, shared_expert_intermediate_size=56
    ),
    "lightonocr": _lightonocr,
    "gemma3": _gemma3,
    "gemma4": functools.partial(_gemma4, text=_LARGE_GEMMA4, vision={"standardize": True}),
    "gemma4_moe": functools.partial(_gemma4, text=_LARGE_GEMMA4 | _GEMMA4_EXPERTS, vision={"standardize": True}),
    "gemma4_e": functools.partial(_gemma4, text=_SMALL_GEMMA4, vision={"use_clipped_linears": True}, audio=_AUDIO),
}


@torch.no_grad()
def randomise(model):
    kind = getattr(getattr(model, "config", None), "model_type", "")
    for name, weight in model.named_parameters():
        if name.endswith("bias"):
            weight.normal_(std=0.05)
        elif name.endswith("A_log"):  # so that some heads forget within a few tokens, and others hardly do
            weight.copy_(torch.linspace(-5, -1, len(weight)))
        elif weight.ndim == 1:
            # transformers starts a norm that scales by 1 + weight at zero.
            weight.normal_(mean=1 if weight.any() else 0, std=0.2)
            if name.endswith("q_norm.weight") and kind == "gemma4":
                weight.mul_(len(weight) ** -0.5)  # which is this family's only scale of the scores
        else:
            weight.normal_(std=(weight.shape[-1] if "experts" in name else weight[0].numel()) ** -0.5)
    if kind.startswith("gemma"):  # or its scaled, tied embeddings would repeat the last token
        norm, offset = model.get_decoder().norm.weight, float(kind == "gemma3")
        norm.copy_((norm + offset) * torch.randn_like(norm).sign() - offset)
    for name, buffer in model.named_buffers():
        if name.endswith(("layer_scalar", "std_scale", "std_bias")):
            buffer.normal_(mean=1, std=0.2)
        elif name.endswith(("_min", "_max")):
            buffer.uniform_(1.5, 2.5).mul_(-1 if name.endswith("_min") else 1)
    return model.eval()


@dataclass
class Tiny:
    family: str
    folder: Path
    stock: transformers.PreTrainedModel

    def load(self, **options):
        return AutoModelForImageTextToText.from_pretrained(self.folder, **options)

    @functools.cached_property
    def model(self):
        """Shared among tests: one that changes the model calls `load`."""
        return self.load()

    @functools.cached_property
    def processor(self):
        return keenvl.AutoProcessor.from_pretrained(self.folder)

    @property
    def is_recurrent(self):
        """Then a cache cannot be cut at any token: no drafts, and less of an earlier turn is used again."""
        return self.model.model.decoder.spec.is_recurrent

    def inputs(self, *conversations):
        return self.processor.apply_chat_template(
            list(conversations), add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )

    def for_stock(self, inputs):
        """transformers fills ERNIE's videos with a token of its own."""
        inputs = dict(inputs)
        if self.family == "ernie":
            is_video = inputs["mm_token_type_ids"] == 2
            inputs["input_ids"] = inputs["input_ids"].masked_fill(is_video, self.stock.config.video_token_id)
        return inputs


# Where transformers saves a tower under another name than its publisher.
_TOWERS_AS_PUBLISHED = {
    "ernie": (r"model\.vision_model\.", "vision_model."),
    "gemma3": (r"vision_tower\.(vision_model\.)?", "vision_tower.vision_model."),
}


def write_tiny(family, folder):
    torch.manual_seed(0)
    ids = write_processor_files(family.removesuffix("_moe").removesuffix("_e"), folder)
    text_ids = {name: ids.pop(name, None) for name in ("pad_token_id", "bos_token_id", "eos_token_id")}
    stock, published = _BUILDERS[family](ids, text_ids)
    # An answer of noise should not end early, nor hold a placeholder that the next turn would take for a picture.
    stock.generation_config.suppress_tokens = [*ids.values(), text_ids["eos_token_id"]]
    if family.startswith("gemma"):  # nor stray bytes, which this tokenizer decodes differently by what follows them
        stock.generation_config.suppress_tokens += range(5, 261)
    randomise(stock).save_pretrained(folder)
    if published is not None:
        (folder / "config.json").write_text(json.dumps(published))
    if family in _TOWERS_AS_PUBLISHED:
        tensors = load_file(folder / "model.safetensors")
        tensors = {re.sub(*_TOWERS_AS_PUBLISHED[family], name): value.clone() for name, value in tensors.items()}
        save_file(tensors, folder / "model.safetensors")
    return Tiny(family, folder, stock)


def picture(width, height, seed=0):
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8)
    return {"type": "image", "image": Image.fromarray(pixels)}


def video(frames=4, width=96, height=64):
    return {"type": "video", "video": [picture(width, height, seed)["image"] for seed in range(frames)]}


def turn(*items, role="user"):
    return {
        "role": role,
        "content": [{"type": "text", "text": item} if isinstance(item, str) else item for item in items],
    }


def per_token(inputs):
    """The names of the inputs that have a value for each token."""
    return [name for name in inputs if name in ("input_ids", "attention_mask") or name.endswith("token_type_ids")]


def prompts(family):
    """Batches of conversations, by name."""
    text, pictures = [turn("What is the total due?")], [turn(picture(120, 60), "and", picture(60, 150, 1), "compare")]
    batches = {"text": [text], "pictures": [pictures], "padded": [text, pictures, [turn(picture(90, 90, 2), "read")]]}
    if family.startswith("gemma4"):  # whose every frame has 70 tokens
        batches["video"] = [[turn(video(3), "describe the video")]]
        batches["mixed"] = [[turn(video(2), picture(60, 90), video(1, 64, 64), "compare")], text, pictures]
    elif family in (*VIDEO_FAMILIES, "smolvlm2"):
        batches["video"] = [[turn(video(8), "describe the video")]]
        batches["mixed"] = [[turn(video(), picture(60, 90), video(6, 64, 64), "compare")], text, pictures]
    return batches


CASES = [(family, name) for family in (*FAMILIES, *LATER_FAMILIES) for name in prompts(family)]
