import importlib
import json
import shutil
import sys

import pytest
import torch

from keenvl.export import export_gguf, writer

from .tiny_models import FULL, SLIDING, edit_json, edit_tensors, qwen3_5
from .tiny_tokenizers import sentencepiece_model

LAYER = "model.language_model.layers.1"


@pytest.fixture
def refused(tmp_path):
    """Asserts that an export fails with this message, and leaves nothing behind."""

    def check(model, message, error=ValueError, **options):
        with pytest.raises(error, match=message):
            export_gguf(model, tmp_path / "new/out", **options)
        assert not (tmp_path / "new").exists()

    return check


def put(path, value):
    def change(content):
        *parents, key = path.split("/")
        for parent in parents:
            content = content[parent]
        content[key] = value

    return change


@pytest.mark.parametrize(
    ("variant", "setting", "value"),
    [
        ("gemma", "hidden_act", "relu"),
        ("gemma", "use_bidirectional_attention", True),
        ("gemma2", "query_pre_attn_scalar", 256),
        ("gemma2", "attn_logit_softcapping", None),
        ("gemma3_text", "attn_logit_softcapping", 50.0),
        ("gemma3_text", "layer_types", [FULL, SLIDING, SLIDING]),
        ("gemma3", "text_config/query_pre_attn_scalar", 256),
        ("gemma3", "vision_config/hidden_act", "quick_gelu"),
        ("gemma3n_text", "activation_sparsity_pattern", [0.0] * 25),
        ("gemma3n_text", "altup_active_idx", 1),
        ("gemma3n_text", "final_logit_softcapping", 10.0),
        ("gemma4", "text_config/use_bidirectional_attention", None),
        ("gemma4", "vision_config/rope_parameters/rope_theta", 10000.0),
        ("gemma4", "audio_config/attention_logit_cap", 30.0),
        ("qwen3_vl", "text_config/hidden_act", "gelu"),
        ("qwen3_vl_yarn", "text_config/rope_parameters/beta_fast", 16),
        ("qwen3_5", "text_config/hidden_act", "gelu"),
        ("qwen3_5", "text_config/rope_parameters/mrope_section", [6, 1, 1]),
        ("smolvlm", "text_config/rope_parameters/partial_rotary_factor", 0.5),
    ],
)
def test_a_model_setting_that_llama_cpp_would_ignore(copy_of, refused, variant, setting, value):
    edit_json((folder := copy_of(variant)) / "config.json", put(setting, value))
    refused(folder, f"silently ignore .*{setting.rpartition('/')[2]}=")


@pytest.mark.parametrize(
    ("variant", "file", "setting", "value", "message"),
    [
        ("gemma", "config.json", "model_type", "mamba", "architecture 'mamba'.*Known: gemma"),
        ("gemma", "config.json", "hidden_size", "wide", "config.json .*hidden_size"),
        ("gemma", "config.json", "intermediate_size", 128, r"mlp.*shape \[96, 64\], but the config calls for \[128"),
        ("gemma", "config.json", "quantization_config", {"quant_method": "bitsandbytes"}, "with bitsandbytes"),
        ("lighton_ocr", "config.json", "architectures", ["Mistral3ForConditionalGeneration"], "'mistral3'"),
        ("smolvlm", "config.json", "text_config/rope_parameters", {"rope_type": "dynamic", "factor": 2.0}, "'dynamic'"),
        ("smolvlm", "preprocessor_config.json", "do_image_splitting", False, "do_image_splitting=False"),
        ("smolvlm", "preprocessor_config.json", "image_mean", None, "lacks image_mean"),
        ("smolvlm", "preprocessor_config.json", "image_std", [1, None, 1], "image_std must be a number, not None"),
        ("smolvlm", "preprocessor_config.json", "size/longest_edge", "32", "size.longest_edge must be a number"),
        ("smolvlm", "generation_config.json", "eos_token_id", 1.5, "eos_token_id must be a whole number"),
        ("smolvlm", "tokenizer.json", "model/merges", [["no", "such"]], "merges for tokens that it lacks: nosuch"),
        ("gemma3", "preprocessor_config.json", "do_pan_and_scan", True, "do_pan_and_scan=True"),
        ("gemma3", "preprocessor_config.json", "rescale_factor", 1, "rescale_factor=1"),
        ("gemma3", "tokenizer.json", "normalizer", {"type": "Lowercase"}, "Lowercase"),
        ("gemma3", "generation_config.json", "eos_token_id", [1, 2, 3, 4], r"eos_token_id=\[4\]"),
        ("qwen3_vl", "tokenizer.json", "pre_tokenizer", {"type": "Whitespace"}, "no pre-tokenizer .*Whitespace"),
        ("embedding_gemma", "2_Dense/config.json", "activation_function", "torch.nn.Tanh", "2_Dense.*'Tanh'"),
        ("embedding_gemma", "1_Pooling/config.json", "pooling_mode_max_tokens", True, r"pooling_mode='mean\+max'"),
    ],
)
def test_a_file_with_a_setting_that_cannot_be_exported(copy_of, refused, variant, file, setting, value, message):
    edit_json((folder := copy_of(variant)) / file, put(setting, value))
    refused(folder, message)


def remove(name):
    return lambda tensors: tensors.pop(name)


@pytest.mark.parametrize(
    ("variant", "change", "message"),
    [
        ("qwen3_vl", put("score.weight", torch.ones(2, 64)), "no mapping to GGUF: score.weight"),
        ("qwen3_vl", remove(f"{LAYER}.mlp.up_proj.weight"), f"lacks .*{LAYER}.mlp.up_proj.weight"),
        ("qwen3_vl", remove("model.visual.merger.norm.bias"), "lacks .*merger.norm.bias"),
        ("qwen3_vl", put(f"{LAYER}.mlp.up_proj.weight", torch.ones(96, 64).char()), "up_proj.weight is stored as I8"),
        ("qwen3_vl", put(f"{LAYER}.mlp.up_proj.weight", torch.full((96, 64), 1e5)), "ffn_up.*too large for F16.*bf16"),
        ("qwen3_vl", put("model.visual.merger.norm.bias", torch.full((32,), torch.nan)), "v.post_ln.bias holds nan"),
        ("gemma2", put("lm_head.weight", torch.ones(416, 64)), "silently ignore lm_head.weight"),
        ("ernie", remove("model.layers.1.mlp.experts.3.up_proj.weight"), "experts.3.up_proj.weight"),
        ("qwen3_5_moe", remove(f"{LAYER}.mlp.experts.2.up_proj.weight"), "experts.2.up_proj.weight"),
        ("qwen3_5_moe", put(f"{LAYER}.mlp.experts.2.up_proj.weight", torch.ones(95, 64)), r"2.up_proj.*\[96, 64\]"),
        ("gemma4_nvfp4", remove(f"{LAYER}.experts.2.up_proj.weight_scale"), f"{LAYER}.experts is partly quantised"),
        ("gemma4_nvfp4", put(f"{LAYER}.experts.0.down_proj.weight", torch.ones(64, 128)), "partly quantised.*not U8"),
        ("gemma4_nvfp4", put(f"{LAYER}.mlp.up_proj.weight_scale", torch.ones(1)), "mlp.up_proj is quantised"),
    ],
)
def test_a_tensor_that_cannot_be_exported(copy_of, refused, variant, change, message):
    edit_tensors(folder := copy_of(variant), change)
    refused(folder, message, text_only=variant == "ernie")


def test_attention_biases_have_no_mapping(tiny, copy_of, refused):
    edit_json((folder := copy_of("gemma")) / "config.json", put("attention_bias", True))
    projections = {name: tensor for name, tensor in tiny("gemma").model.state_dict().items() if "self_attn" in name}
    biases = {name.replace("weight", "bias"): torch.ones(len(tensor)) for name, tensor in projections.items()}
    edit_tensors(folder, lambda tensors: tensors.update(biases))
    refused(folder, "no mapping to GGUF: model.layers.0.self_attn.k_proj.bias")


@pytest.mark.parametrize("file", ["config.json", "model.safetensors", "tokenizer.json", "preprocessor_config.json"])
def test_a_missing_or_truncated_file(copy_of, refused, file):
    path = copy_of("gemma3") / file
    path.write_bytes(path.read_bytes()[:-20])
    refused(path.parent, f"{file} is (not valid JSON|damaged or incomplete)")
    path.unlink()
    refused(path.parent, f"(no|neither) {file}", FileNotFoundError)


def test_a_broken_chat_template(copy_of, refused):
    (path := copy_of("gemma3") / "chat_template.jinja").write_text("")
    refused(path.parent, "chat_template.jinja is empty")
    path.write_text("Hello\n{% fro message in messages %}")
    refused(path.parent, "chat_template.jinja has an error in line 2: .*unknown tag 'fro'")
    path.unlink()
    edit_json(path.parent / "tokenizer_config.json", put("chat_template", "{{ messages"))
    refused(path.parent, "tokenizer_config.json has an error in line 1")


def test_a_missing_shard(copy_of, refused):
    folder = copy_of("gemma")
    (folder / "model.safetensors").rename(folder / "model-1.safetensors")
    index = {"weight_map": {"a": "model-1.safetensors", "b": "model-2.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    refused(folder, "no model-2.safetensors", FileNotFoundError)


def test_a_unigram_tokenizer(copy_of, refused):
    ((folder := copy_of("gemma")) / "tokenizer.model").write_bytes(sentencepiece_model("unigram"))
    refused(folder, "tokenizer's model='UNIGRAM'")


def test_bad_arguments(tiny, refused, tmp_path):
    folder = tiny("gemma").folder
    refused(folder, "Unknown type 'q4_k_m'", type="q4_k_m")
    refused(str(tmp_path / "nowhere"), "There is no folder", FileNotFoundError)
    refused(folder / "config.json", "is a file", NotADirectoryError)
    refused(folder, "no adapter_config.json", FileNotFoundError, adapter=folder)
    with pytest.raises(NotADirectoryError, match="needs a folder"):
        export_gguf(folder, folder / "config.json")


def test_ernie_needs_text_only(tiny, refused):
    refused(tiny("ernie").folder, "llama.cpp cannot run ERNIE-4.5-VL.*--text-only")


def test_nothing_is_overwritten(tiny, tmp_path):
    (existing := tmp_path / "mmproj-gemma3-f16.gguf").write_text("precious")
    with pytest.raises(FileExistsError, match=existing.name):
        export_gguf(tiny("gemma3").folder, tmp_path)
    assert (list(tmp_path.iterdir()), existing.read_text()) == ([existing], "precious")


def test_a_file_that_appears_meanwhile_is_not_overwritten(tiny, tmp_path, monkeypatch):
    rival, quantize = tmp_path / "mmproj-gemma3-f16.gguf", writer.gguf.quantize
    monkeypatch.setattr(writer.gguf, "quantize", lambda *given: (rival.write_text("precious"), quantize(*given))[1])
    with pytest.raises(FileExistsError):
        export_gguf(tiny("gemma3").folder, tmp_path)
    assert (list(tmp_path.iterdir()), rival.read_text()) == ([rival], "precious")


def test_an_interruption_leaves_nothing(tiny, refused, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(writer.gguf, "quantize", interrupt)
    refused(tiny("gemma3").folder, None, KeyboardInterrupt)


def test_a_full_disk(tiny, refused, monkeypatch, tmp_path):
    full = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: full)
    refused(tiny("gemma3").folder, "GB free", OSError)


def test_without_the_extra_the_import_works_and_the_call_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "gguf", None)
    monkeypatch.delattr("keenvl.export")
    for name in [name for name in sys.modules if name.startswith("keenvl.export")]:
        monkeypatch.delitem(sys.modules, name)
    fresh = importlib.import_module("keenvl.export")
    with pytest.raises(ImportError, match=r'pip install "keenvl\[gguf\]"'):
        fresh.export_gguf("model", "out")


@pytest.mark.parametrize(
    "setting", [{"layer_types": [FULL, "linear_attention", "linear_attention", FULL]}, {"linear_value_head_dim": 8}]
)
def test_recurrent_layers_that_llama_cpp_cannot_describe(refused, tmp_path, setting):
    refused(qwen3_5(tmp_path / "model", **setting).folder, f"silently ignore {next(iter(setting))}=")


@pytest.mark.parametrize("kind", [FULL, "linear_attention"])
def test_layers_of_one_kind_get_a_note(tmp_path, kind):
    result = export_gguf(qwen3_5(tmp_path / "model", layer_types=[kind] * 4).folder, tmp_path)
    assert "lacks recurrent or full-attention layers" in result.notes[0]
