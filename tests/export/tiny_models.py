"""A tiny random checkpoint of every variant, saved by stock transformers or in its publisher's layout."""

import json
import random
import re
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from .tiny_tokenizers import BASE_SIZE, gemma_tokenizer, qwen_tokenizer, save_sentencepiece, smol_tokenizer

# More rows than any of the tokenizers has tokens, as in the published models.
VOCAB_SIZE = 416
SLIDING, FULL = "sliding_attention", "full_attention"
TEXT = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-4,
}
VISION = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
ROPE = {"rope_type": "default", "rope_theta": 300.0}
NORMALIZE = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.4, 0.5]}
GEMMA2 = TEXT | {"sliding_window": 8, "query_pre_attn_scalar": 32}
GEMMA3 = GEMMA2 | {
    "layer_types": [SLIDING, SLIDING, FULL],
    "rope_parameters": {
        FULL: {"rope_type": "linear", "factor": 8.0, "rope_theta": 5000.0},
        SLIDING: ROPE,
    },
}
# llama.cpp's sparsity cut-off nears transformers' only in a wide MLP.
GEMMA3N = TEXT | {
    "intermediate_size": 2048,
    "sliding_window": 8,
    "vocab_size_per_layer_input": BASE_SIZE,
    "rope_parameters": {FULL: ROPE | {"rope_theta": 5000.0}, SLIDING: ROPE},
}
GEMMA4 = TEXT | {
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": 8,
    "layer_types": [SLIDING, SLIDING, FULL],
    "rope_parameters": {
        FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.5, "rope_theta": 5000.0},
        SLIDING: ROPE,
    },
    "final_logit_softcapping": 10.0,
    "use_bidirectional_attention": "vision",
}
NO_PER_LAYER_INPUTS = {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
PER_LAYER_INPUTS = {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": VOCAB_SIZE}
KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 128}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
QWEN_ROPE = {"rope_type": "default", "rope_theta": 5000.0, "mrope_section": [6, 5, 5], "mrope_interleaved": True}


@dataclass
class Tiny:
    folder: Path
    model: transformers.PreTrainedModel
    tokenizer: transformers.PreTrainedTokenizerBase
    image_processor: transformers.BaseImageProcessor | None = None

    def save(self):
        for part in (self.model, self.tokenizer, self.image_processor):
            if part is not None:
                part.save_pretrained(self.folder)
        return self


@torch.no_grad()
def random_model(model_class, **settings):
    """Moves every norm, scalar and clip bound off its default, where a mistake would go unseen."""
    torch.manual_seed(0)
    config = model_class.config_class(**json.loads(json.dumps(settings)), attn_implementation="eager")
    model = model_class(config).eval()
    for name, tensor in model.state_dict().items():
        if not tensor.is_floating_point():
            continue
        if name.endswith(("_min", "_max")):
            # Build 9222 clips in place, so layers that read the same input must have the same bounds on it.
            reader = re.sub(r"\.([qkv]|gate|up)_proj\.input_", ".input_", name)
            tensor.fill_(random.Random(reader).uniform(1.5, 3) * (-1 if name.endswith("_min") else 1))
        elif name.endswith("layer_scale.gamma"):
            tensor.uniform_(0.05, 0.2)
        elif tensor.ndim < 2 or name.endswith("e_score_correction_bias"):
            tensor.add_(0.1 * torch.randn_like(tensor))
        else:
            tensor.normal_(std=(tensor[0].numel() if tensor.ndim > 3 else tensor.shape[-1]) ** -0.5)
    return model


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def edit_tensors(folder, change, file="model.safetensors"):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / file).items()}
    change(tensors)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / file, {"format": "pt"})


def gemma(folder):
    model = random_model(transformers.GemmaForCausalLM, **TEXT, rope_parameters=ROPE)
    model.save_pretrained(folder)
    save_sentencepiece(folder, add_bos=True)
    return Tiny(folder, model, gemma_tokenizer())


def gemma2(folder):
    caps = {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 10.0}
    return Tiny(
        folder, random_model(transformers.Gemma2ForCausalLM, **GEMMA2, **caps, rope_parameters=ROPE), gemma_tokenizer()
    ).save()


def gemma3_text(folder):
    model = random_model(
        transformers.Gemma3ForCausalLM, **GEMMA3, final_logit_softcapping=10.0, tie_word_embeddings=False
    )
    return Tiny(folder, model, gemma_tokenizer()).save()


def gemma3(folder):
    tokenizer = gemma_tokenizer()
    model = random_model(
        transformers.Gemma3ForConditionalGeneration,
        text_config=GEMMA3,
        vision_config=VISION | {"image_size": 32, "patch_size": 8},
        mm_tokens_per_image=4,
        image_token_index=tokenizer.vocab["<image_soft_token>"],
    )
    processor = transformers.Gemma3ImageProcessor(size={"height": 32, "width": 32}, **NORMALIZE)
    return Tiny(folder, model, tokenizer, processor).save()


def embedding_gemma(folder):
    model = random_model(transformers.Gemma3TextModel, **GEMMA3, use_bidirectional_attention=True)
    tiny = Tiny(folder, model, gemma_tokenizer()).save()
    modules = {"": "Transformer", "1_Pooling": "Pooling", "2_Dense": "Dense", "3_Dense": "Dense", "4": "Normalize"}
    listed = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in modules.items()]
    (folder / "modules.json").write_text(json.dumps(listed))
    (folder / "1_Pooling").mkdir()
    pooling = {"pooling_mode_cls_token": False, "pooling_mode_mean_tokens": True, "include_prompt": True}
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))
    for path, inputs, outputs in (("2_Dense", 64, 96), ("3_Dense", 96, 64)):
        (folder / path).mkdir()
        dense = {"in_features": inputs, "out_features": outputs, "bias": False}
        dense["activation_function"] = "torch.nn.modules.linear.Identity"
        (folder / path / "config.json").write_text(json.dumps(dense))
        save_file({"linear.weight": torch.randn(outputs, inputs) / inputs**0.5}, folder / path / "model.safetensors")
    return tiny


@torch.no_grad()
def _damp_gemma3n(model):
    """Twenty-five random layers at full strength amplify rounding beyond any useful tolerance."""
    for name, tensor in model.named_parameters():
        if ".layers." in name and ("post_" in name or "_coefs" in name):
            tensor.mul_(0.1)
    return model


def gemma3n_text(folder):
    # llama.cpp always shares the cache from layer 20 on.
    model = random_model(
        transformers.Gemma3nForCausalLM, **GEMMA3N | {"num_hidden_layers": 25, "num_kv_shared_layers": 5}
    )
    return Tiny(folder, _damp_gemma3n(model), gemma_tokenizer()).save()


def gemma3n(folder):
    tokenizer = gemma_tokenizer()
    # llama.cpp needs the decoder to be as wide as the vision tower's output, which is fixed.
    text = {"hidden_size": 2048, "intermediate_size": 256, "num_hidden_layers": 5, "num_kv_shared_layers": 0}
    text["activation_sparsity_pattern"] = [0.95] * 5
    audio = {"hidden_size": 32, "conf_num_attention_heads": 2, "conf_num_hidden_layers": 2}
    model = random_model(
        transformers.Gemma3nForConditionalGeneration,
        text_config=GEMMA3N | text,
        vision_config={"vocab_offset": BASE_SIZE, "vocab_size": 16, "model_args": {"channel_multiplier": 0.05}},
        audio_config=audio | {"vocab_offset": BASE_SIZE + 16, "vocab_size": 16, "sscp_conv_channel_size": [8, 4]},
        image_token_id=tokenizer.vocab["<image_soft_token>"],
        audio_token_id=VOCAB_SIZE - 1,
    )
    processor = transformers.SiglipImageProcessor(size={"height": 256, "width": 256}, do_normalize=False)
    return Tiny(folder, _damp_gemma3n(model), tokenizer, processor).save()


@torch.no_grad()
def _gemma4(folder, text, vision=None, audio=None):
    tokenizer = gemma_tokenizer()
    tower = VISION | {"num_key_value_heads": 2, "head_dim": 16, "patch_size": 4, "position_embedding_size": 64}
    model = random_model(
        transformers.Gemma4ForConditionalGeneration,
        text_config=GEMMA4 | text,
        vision_config=tower | (vision or {}),
        audio_config=audio,
        image_token_id=tokenizer.vocab["<|image|>"],
        audio_token_id=tokenizer.vocab["<|audio|>"],
    )
    # Build 9222 normalises after this projection and not before. One that keeps lengths makes the two orders equal.
    torch.nn.init.orthogonal_(model.model.embed_vision.embedding_projection.weight, gain=(64 / 32) ** 0.5)
    return Tiny(folder, model, tokenizer, transformers.Gemma4ImageProcessor(patch_size=4, max_soft_tokens=70)).save()


def gemma4(folder):
    audio = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "output_proj_dims": 48}
    audio["subsampling_conv_channels"] = [128, 8]
    return _gemma4(folder, PER_LAYER_INPUTS, {"use_clipped_linears": True}, audio)


def gemma4_moe(folder):
    return _gemma4(folder, NO_PER_LAYER_INPUTS | KEYS_AS_VALUES | GEMMA4_EXPERTS, {"standardize": True})


def gemma4_shared_kv(folder):
    sharing = {"num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2, "num_kv_shared_layers": 2}
    settings = GEMMA4 | PER_LAYER_INPUTS | sharing | {"use_double_wide_mlp": True, "final_logit_softcapping": None}
    return Tiny(folder, random_model(transformers.Gemma4ForCausalLM, **settings), gemma_tokenizer()).save()


def gemma4_unified(folder):
    model = random_model(
        transformers.Gemma4UnifiedForConditionalGeneration,
        text_config=GEMMA4 | KEYS_AS_VALUES,
        vision_config={"patch_size": 2, "mm_embed_dim": 32, "output_proj_dims": 32, "mm_posemb_size": 12},
        audio_config={},
    )
    model.generation_config.suppress_tokens = [BASE_SIZE + 3, BASE_SIZE + 6]
    return Tiny(folder, model, gemma_tokenizer(), transformers.Gemma4UnifiedImageProcessor(patch_size=2)).save()


def gemma4_assistant(folder):
    model = random_model(
        transformers.Gemma4AssistantForCausalLM,
        text_config=GEMMA4 | NO_PER_LAYER_INPUTS | {"model_type": "gemma4_text", "num_kv_shared_layers": 3},
        backbone_hidden_size=96,
        use_ordered_embeddings=True,
        num_centroids=8,
    )
    return Tiny(folder, model, gemma_tokenizer()).save()


def gemma4_unified_assistant(folder):
    text = GEMMA4 | KEYS_AS_VALUES | {"model_type": "gemma4_unified_text", "num_kv_shared_layers": 3}
    model = random_model(transformers.Gemma4UnifiedAssistantForCausalLM, text_config=text, backbone_hidden_size=96)
    return Tiny(folder, model, gemma_tokenizer()).save()


def _qwen3_vl(folder, model_class, text, tied, tokenizer_class=transformers.Qwen2Tokenizer):
    tokenizer = qwen_tokenizer(tokenizer_class)
    vision = {"hidden_size": 32, "intermediate_size": 48, "depth": 4, "num_heads": 2, "patch_size": 4}
    model = random_model(
        model_class,
        text_config=TEXT | {"rope_parameters": QWEN_ROPE} | text,
        vision_config=vision
        | {"out_hidden_size": 64, "num_position_embeddings": 36, "deepstack_visual_indexes": [1, 2]},
        image_token_id=tokenizer.vocab["<|image_pad|>"],
        vision_start_token_id=tokenizer.vocab["<|vision_start|>"],
        tie_word_embeddings=tied,
    )
    size = {"shortest_edge": 64, "longest_edge": 4096}
    return Tiny(
        folder, model, tokenizer, transformers.Qwen2VLImageProcessor(patch_size=4, size=size, **NORMALIZE)
    ).save()


def qwen3_vl(folder):
    return _qwen3_vl(folder, transformers.Qwen3VLForConditionalGeneration, {}, tied=True)


def qwen3_vl_yarn(folder):
    rope = QWEN_ROPE | YARN
    return _qwen3_vl(folder, transformers.Qwen3VLForConditionalGeneration, {"rope_parameters": rope}, tied=False)


def qwen3_vl_moe(folder, width=96):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": width}
    tiny = _qwen3_vl(folder, transformers.Qwen3VLMoeForConditionalGeneration, experts, tied=False)
    published = {name: tensor.mT for name, tensor in tiny.model.state_dict().items() if ".experts." in name}
    edit_tensors(folder, lambda tensors: tensors.update(published))
    return tiny


def qwen3_vl_moe_square(folder):
    """gate_up_proj is square here, so only down_proj shows that the file has the input axis first."""
    return qwen3_vl_moe(folder, width=32)


QWEN3_5 = {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", FULL] * 2,
    "rope_parameters": QWEN_ROPE | {"partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]},
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}


class TabulatedGelu(torch.nn.Module):
    """llama.cpp's on a CPU: the tanh form, looked up in a table of float16."""

    def forward(self, x):
        return torch.nn.functional.gelu(x.half().float(), approximate="tanh").half().float()


def _qwen3_5(folder, model_class, text, tied):
    """Random recurrent layers amplify a tower's rounding tenfold, so the reference rounds as llama.cpp does."""
    tiny = _qwen3_vl(folder, model_class, QWEN3_5 | text, tied, transformers.Qwen3_5Tokenizer)
    tower = tiny.model.model.visual
    for mlp in (tower.merger, *(block.mlp for block in tower.blocks)):
        mlp.act_fn = TabulatedGelu()
    return tiny


def qwen3_5(folder, **text):
    tiny = _qwen3_5(folder, transformers.Qwen3_5ForConditionalGeneration, text, tied=True)
    edit_tensors(folder, lambda tensors: tensors.update({"mtp.fc.weight": torch.ones(64, 128)}))
    return tiny


def qwen3_5_moe(folder):
    """With YaRN, and its experts one by one."""
    text = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 96}
    text |= {"shared_expert_intermediate_size": 128, "rope_parameters": QWEN3_5["rope_parameters"] | YARN}
    return _qwen3_5(folder, transformers.Qwen3_5MoeForConditionalGeneration, text, tied=False)


def lighton_ocr(folder):
    tokenizer = qwen_tokenizer()
    model = random_model(
        transformers.LightOnOcrForConditionalGeneration,
        text_config=TEXT | {"model_type": "qwen3", "rope_parameters": ROPE},
        vision_config=VISION | {"model_type": "pixtral", "hidden_act": "silu", "image_size": 32, "patch_size": 4},
        image_token_id=tokenizer.vocab["<|image_pad|>"],
    )
    processor = transformers.PixtralImageProcessor(size={"longest_edge": 32}, patch_size=4, **NORMALIZE)
    tiny = Tiny(folder, model, tokenizer, processor).save()
    published = {"model_type": "mistral3", "architectures": ["LightOnOCRForConditionalGeneration"]}
    edit_json(folder / "config.json", lambda config: config.update(published))
    return tiny


def smolvlm(folder, model_class=transformers.Idefics3ForConditionalGeneration):
    tokenizer = smol_tokenizer()
    model = random_model(
        model_class,
        text_config=TEXT | {"model_type": "llama", "rope_parameters": ROPE},
        vision_config=VISION | {"image_size": 32, "patch_size": 8},
        image_token_id=tokenizer.vocab["<image>"],
    )
    edge = {"longest_edge": 32}
    return Tiny(
        folder, model, tokenizer, transformers.Idefics3ImageProcessor(size=edge, max_image_size=edge, **NORMALIZE)
    ).save()


def smolvlm2(folder):
    return smolvlm(folder, transformers.SmolVLMForConditionalGeneration)


def ernie(folder):
    """Stock saves Baidu's tensor layout. The flat config and the bare tokenizer.model are Baidu's forms too."""
    shared = {key: value for key, value in TEXT.items() if key != "head_dim"}
    shared |= {"moe_k": 2, "moe_intermediate_size": [32, 16], "moe_num_shared_experts": 2}
    rope = {"rope_type": "default", "rope_theta": 5000.0, "mrope_section": [3, 3, 2]}
    model = random_model(
        transformers.Ernie4_5_VLMoeForConditionalGeneration,
        text_config=shared | {"moe_num_experts": 4, "rope_parameters": rope},
        vision_config={"depth": 1, "hidden_size": 32, "num_heads": 2, "intermediate_size": 128},
    )
    model.save_pretrained(folder)
    flat = shared | {
        "architectures": ["Ernie4_5_VLMoeForConditionalGeneration"],
        "model_type": "ernie4_5_moe_vl",
        "moe_num_experts": [4, 4],
        "moe_layer_start_index": [1, 1],
        "moe_layer_end_index": [4, 3],
        "moe_layer_interval": 1,
        "moe_use_aux_free": True,
        "rope_theta": 5000,
        "rope_scaling": {"type": "default", "mrope_section": [3, 3, 2]},
        "tie_word_embeddings": True,
        "vision_config": {"depth": 1, "embed_dim": 32, "hidden_size": 32, "num_heads": 2, "mlp_ratio": 4},
    }
    (folder / "config.json").write_text(json.dumps(flat))
    save_sentencepiece(folder, add_bos=False)
    return Tiny(folder, model, gemma_tokenizer())


@torch.no_grad()
def gemma4_nvfp4(folder):
    """Experts in Model Optimizer's layout. The model holds the values that the codes and scales stand for."""
    tiny = gemma4_moe(folder)
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])

    def quantize(tensors):
        for name, fused in tiny.model.state_dict().items():
            if ".experts." not in name:
                continue
            del tensors[name]
            prefix, _, kind = name.rpartition(".")
            projections = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
            for expert, matrices in enumerate(fused):
                for projection, weight in zip(projections, matrices.chunk(len(projections)), strict=True):
                    codes = torch.randint(16, weight.shape)
                    blocks = torch.empty(len(weight), weight.shape[1] // 16).uniform_(50, 400).to(torch.float8_e4m3fn)
                    overall = torch.empty(()).uniform_(1e-4, 2e-4)
                    weight.copy_(values[codes] * blocks.float().repeat_interleave(16, dim=1) * overall)
                    stem = f"{prefix}.{expert}.{projection}"
                    tensors[f"{stem}.weight"] = (codes[:, ::2] | codes[:, 1::2] << 4).to(torch.uint8)
                    tensors[f"{stem}.weight_scale"] = blocks
                    tensors[f"{stem}.weight_scale_2"] = overall
                    tensors[f"{stem}.input_scale"] = torch.rand(())

    edit_tensors(folder, quantize)
    method = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    edit_json(folder / "config.json", lambda config: config.update(quantization_config=method))
    return tiny
