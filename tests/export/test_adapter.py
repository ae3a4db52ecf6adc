"""A merged export computes what PEFT computes with the adapter still apart."""

import copy
import dataclasses

import peft
import pytest
import torch
import transformers

import keenvl
from keenvl.export import export_gguf, lazy

from . import media
from .comparison import TOLERANCE, read_metadata, read_tensors, text_distance
from .tiny_models import VOCAB_SIZE, edit_json, edit_tensors

EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
ATTENTION = ["q_proj", "v_proj"]
WEIGHTS = "adapter_model.safetensors"


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    """So that every merge is cut into several pieces, as a real model's is."""
    monkeypatch.setattr(lazy, "CHUNK_ELEMENTS", 1000)


@torch.no_grad()
def train(model, folder, config=None, **settings):
    """Stands in for training: every trainable tensor moves."""
    torch.manual_seed(1)
    config = config or peft.LoraConfig(**{"r": 4, "lora_alpha": 6} | settings)
    adapted = peft.get_peft_model(copy.deepcopy(model), config).eval()
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.add_(0.05 * torch.randn_like(parameter))
    adapted.save_pretrained(folder)
    return adapted


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.usefixtures("llama_cpp")
@pytest.mark.parametrize(
    ("variant", "settings"),
    [
        ("gemma2", {"target_modules": "all-linear", "use_dora": True}),
        ("gemma2", {"target_modules": ATTENTION, "init_lora_weights": "nora"}),
        ("gemma2", {"target_modules": ATTENTION, "init_lora_weights": "Gaussian"}),
        ("gemma3_text", {"target_modules": ["q_proj"], "modules_to_save": ["input_layernorm", "lm_head"]}),
        ("gemma4_moe", {"target_modules": [], "target_parameters": [*EXPERTS, "router.proj.weight"]}),
        ("qwen3_vl_moe", {"target_modules": ATTENTION, "target_parameters": EXPERTS[::-1], "use_rslora": True}),
        ("qwen3_vl_moe", {"target_modules": [], "target_parameters": ["experts.down_proj", "mlp.gate.weight"]}),
        ("qwen3_5_moe", {"target_modules": ["in_proj_qkv", "in_proj_a", "out_proj"], "target_parameters": EXPERTS}),
        (
            "ernie",
            {
                "target_modules": ATTENTION,
                "target_parameters": EXPERTS,
                "rank_pattern": {"experts.gate_up_proj": 2, "v_proj": 8},
                "alpha_pattern": {"text_moe.experts.down_proj": 24, r"layers\.1\..*q_proj": 1},
            },
        ),
        # Its head is tied. Each of these reaches the head, the embedding or both in another way.
        ("qwen3_vl", {"target_modules": ["lm_head"]}),
        ("qwen3_vl", {"target_modules": ["embed_tokens"]}),
        ("qwen3_vl", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        ("qwen3_vl", {"target_modules": ATTENTION, "modules_to_save": ["embed_tokens"]}),
        ("qwen3_vl", {"target_modules": ATTENTION, "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        ("qwen3_vl", {"target_modules": ATTENTION, "trainable_token_indices": list(range(379, 259, -2))}),
        ("smolvlm", {"target_modules": ATTENTION, "trainable_token_indices": {"embed_tokens": list(range(260, 380))}}),
    ],
)
def test_text(tiny, tmp_path, variant, settings):
    base = tiny(variant)
    adapted = train(base.model, tmp_path / "lora", **settings)
    result = export_gguf(base.folder, tmp_path, type="f32", adapter=tmp_path / "lora", text_only=True)
    assert text_distance(adapted, result.model) < TOLERANCE < text_distance(base.model, result.model)


@pytest.mark.usefixtures("llama_cpp")
@pytest.mark.parametrize(
    ("variant", "make_media", "settings"),
    [
        ("qwen3_vl", media.qwen_picture, {"target_modules": r".*visual.*\.(qkv|proj|linear_fc\d)"}),
        ("lighton_ocr", media.lighton_picture, {"target_modules": r".*vision_.*(_proj|patch_conv|linear_1)"}),
        (
            "smolvlm",
            media.smolvlm_picture,
            {"target_modules": ["fc1"], "bias": "all", "modules_to_save": ["connector"]},
        ),
        (
            "gemma3",
            media.gemma3_picture,
            {"target_modules": r".*vision_tower.*(_proj|patch_embedding)", "use_dora": True},
        ),
        ("gemma4", media.gemma4_sound, {"target_modules": r".*audio_tower.*\.linear"}),
    ],
)
def test_towers(tiny, tmp_path, variant, make_media, settings):
    base, given = tiny(variant), make_media(tiny(variant))
    adapted = train(base.model, tmp_path / "lora", **settings)
    result = export_gguf(base.folder, tmp_path, type="f32", adapter=tmp_path / "lora")
    merged, unmerged = (
        media.media_distance(dataclasses.replace(base, model=model), given, result.model, result.mmproj)
        for model in (adapted, base.model)
    )
    assert merged < TOLERANCE < unmerged


@pytest.mark.usefixtures("llama_cpp")
@pytest.mark.parametrize(
    ("variant", "make_media", "options"),
    [
        ("qwen3_vl_moe", media.qwen_picture, {"projector": True, "alpha_pattern": {"qkv.weight": 12}}),
        ("lighton_ocr", media.lighton_picture, {"projector": True}),
        ("smolvlm", media.smolvlm_picture, {"modules_to_save": ["connector", "patch_embed"]}),
    ],
)
def test_an_adapter_trained_on_keenvls_own_classes(tiny, tmp_path, variant, make_media, options):
    base = tiny(variant)
    model = transformers.AutoModelForImageTextToText.from_pretrained(base.folder)
    adapted = train(model, tmp_path / "lora", keenvl.lora_config(model, r=4, vision=True, **options))
    result = export_gguf(base.folder, tmp_path, type="f32", adapter=tmp_path / "lora", verify=True)
    reference = dataclasses.replace(base, model=adapted)
    assert media.media_distance(reference, make_media(base), result.model, result.mmproj) < TOLERANCE
    assert result.verification.distance < TOLERANCE


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.usefixtures("llama_cpp")
def test_added_tokens_and_a_new_chat_template_come_along(tiny, tmp_path):
    base, folder = tiny("qwen3_vl"), tmp_path / "lora"
    tokenizer, model = copy.deepcopy(base.tokenizer), copy.deepcopy(base.model)
    tokenizer.add_tokens([f"<field{number}>" for number in range(VOCAB_SIZE + 4 - len(tokenizer))])
    tokenizer.chat_template = "{{ messages[0]['content'] }}!"
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    adapted = train(model, folder, target_modules=ATTENTION)
    adapted.save_pretrained(folder, save_embedding_layers=True)
    tokenizer.save_pretrained(folder)

    result = export_gguf(base.folder, tmp_path, type="f32", adapter=folder, verify=True)

    metadata = read_metadata(result.model)
    assert metadata["tokenizer.ggml.tokens"] == tokenizer.convert_ids_to_tokens(range(VOCAB_SIZE + 4))
    assert metadata["tokenizer.chat_template"] == tokenizer.chat_template
    assert "output.weight" not in read_tensors(result.model)
    assert text_distance(adapted, result.model) < TOLERANCE
    assert result.verification.distance < TOLERANCE


@pytest.mark.usefixtures("llama_cpp")
@pytest.mark.parametrize("saved", ["model", "adapter"])
def test_a_saved_ernie_has_the_published_vocabulary_and_its_new_tokens(tiny_of, tmp_path, saved):
    base, folder = tiny_of("ernie"), tmp_path / "saved"
    processor = keenvl.AutoProcessor.from_pretrained(base.folder)
    first_added, new = processor.tokenizer.vocab_size, len(processor.tokenizer)
    processor.tokenizer.add_tokens(["<field>"])
    processor.save_pretrained(folder)
    if saved == "model":
        base.load().save_pretrained(folder)
    else:
        train(base.model, folder, target_modules=ATTENTION)
    model, adapter = (folder, None) if saved == "model" else (base.folder, folder)
    result = export_gguf(model, tmp_path, type="f32", adapter=adapter, text_only=True, verify=True)

    actual, expected = (
        {key.removeprefix("tokenizer."): value for key, value in read_metadata(path).items() if "tokenizer." in key}
        for path in (result.model, export_gguf(base.folder, tmp_path, text_only=True).model)
    )
    expected["ggml.tokens"][new] = "<field>"
    for metadata in (actual, expected):
        del metadata["ggml.token_type"][first_added:]  # The processor makes its picture tokens special.
    assert actual == expected
    assert result.verification.same_tokens
    assert result.verification.distance < TOLERANCE

    edit_json(folder / "tokenizer.json", lambda tokenizer: tokenizer["model"]["vocab"].update(other=first_added))
    with pytest.raises(ValueError, match=r"ignore_merges=True.*Put the tokenizer\.model"):
        export_gguf(model, tmp_path / "out", adapter=adapter, text_only=True)


def test_an_adapter_with_the_names_of_transformers_4_merges_the_same(tiny, tmp_path):
    base, folder = tiny("gemma3"), tmp_path / "lora"
    train(base.model, folder, target_modules=ATTENTION)
    current = export_gguf(base.folder, tmp_path / "current", adapter=folder)

    def use_old_names(tensors):
        for name in list(tensors):
            old = name.replace("model.model.language_model.", "model.language_model.model.")
            tensors[old.replace("model.model.vision_tower.", "model.vision_tower.vision_model.")] = tensors.pop(name)

    edit_tensors(folder, use_old_names, WEIGHTS)
    old = export_gguf(base.folder, tmp_path / "old", adapter=folder)
    assert (old.model.read_bytes(), old.mmproj.read_bytes()) == (
        current.model.read_bytes(),
        current.mmproj.read_bytes(),
    )


def test_generation_settings_beside_the_adapter_replace_the_models(tiny, tmp_path):
    train(tiny("gemma2").model, tmp_path / "lora", target_modules=ATTENTION)
    transformers.GenerationConfig(do_sample=True, top_k=7, eos_token_id=[1, 9]).save_pretrained(tmp_path / "lora")
    metadata = read_metadata(export_gguf(tiny("gemma2").folder, tmp_path, adapter=tmp_path / "lora").model)
    assert (metadata["general.sampling.top_k"], metadata["tokenizer.ggml.eom_token_id"]) == (7, 9)


def test_text_only_says_that_the_adapters_tower_weights_are_left_out(tiny, tmp_path):
    train(tiny("smolvlm").model, tmp_path / "lora", target_modules=ATTENTION)
    result = export_gguf(tiny("smolvlm").folder, tmp_path, adapter=tmp_path / "lora", text_only=True)
    assert result.model.name == "smolvlm-lora-f16.gguf"
    assert "adapter's changes to the vision" in result.notes[0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type='IA3'"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens"),
        ({"layer_replication": [[0, 2]]}, "layer_replication"),
        ({"use_dora": True}, "needs .*lora_magnitude_vector"),
        ({"lora_alpha": None}, "lora_alpha=None"),
        ({"r": 8}, "rank of .*_proj.weight"),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_refused(tiny, tmp_path, change, message):
    train(tiny("gemma2").model, tmp_path / "lora", target_modules=ATTENTION)
    edit_json(tmp_path / "lora/adapter_config.json", lambda config: config.update(change))
    with pytest.raises(ValueError, match=message):
        export_gguf(tiny("gemma2").folder, tmp_path / "out", adapter=tmp_path / "lora")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("trained_on", "settings", "merged_into", "message"),
    [
        ("smolvlm", {"target_modules": ATTENTION}, "qwen3_vl", "changes model.text_model.*which the model lacks"),
        ("gemma2", {"target_modules": ["q_proj"]}, "gemma4_shared_kv", r"does not fit .*\[128, 64\], not \[64, 64\]"),
        ("gemma2", {"target_modules": ["lm_head"]}, "gemma2", "would silently ignore lm_head.weight"),
        ("gemma4_moe", {"target_modules": [], "target_parameters": EXPERTS}, "gemma4_nvfp4", "holds quantised"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(tiny, tmp_path, trained_on, settings, merged_into, message):
    train(tiny(trained_on).model, tmp_path / "lora", **settings)
    with pytest.raises(ValueError, match=message):
        export_gguf(tiny(merged_into).folder, tmp_path / "out", adapter=tmp_path / "lora")


@pytest.mark.usefixtures("llama_cpp")
def test_an_adapter_in_the_models_folder_is_merged(tiny, copy_of, tmp_path):
    base, both, apart = tiny("gemma2"), copy_of("gemma2"), tmp_path / "lora"
    train(base.model, apart, target_modules=ATTENTION).save_pretrained(both)
    result = export_gguf(both, tmp_path, type="f32", verify=True)
    expected = export_gguf(base.folder, tmp_path, type="f32", adapter=apart)
    torch.testing.assert_close(read_tensors(result.model), read_tensors(expected.model), atol=0, rtol=0)
    assert result.verification.distance < TOLERANCE
    assert "adapter in the model's folder was merged" in result.notes[0]
    assert export_gguf(both, tmp_path, adapter=both).model.name == "gemma2-f16.gguf"
    with pytest.raises(ValueError, match="an adapter of its own, so lora would be a second"):
        export_gguf(both, tmp_path / "out", adapter=apart)


@pytest.mark.parametrize("with_config", [False, True])
def test_an_adapter_given_as_the_model_is_explained(tiny, tmp_path, with_config):
    train(tiny("gemma2").model, tmp_path / "lora", target_modules=ATTENTION)
    if with_config:
        tiny("gemma2").model.config.save_pretrained(tmp_path / "lora")
    with pytest.raises(ValueError, match=r"is an adapter.*--adapter"):
        export_gguf(tmp_path / "lora", tmp_path / "out")
