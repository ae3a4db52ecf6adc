"""Every variant that llama.cpp runs gives transformers' results."""

import json

import pytest
import torch
from safetensors.torch import load_file

from keenvl.export import export_gguf
from keenvl.export.llama_server import serve

from . import media
from .comparison import PROMPT, TOLERANCE, read_metadata, rewrite, text_distance

pytestmark = pytest.mark.usefixtures("llama_cpp")

DECODERS = [
    *("gemma", "gemma2", "gemma3_text", "gemma3", "gemma3n_text", "gemma3n"),
    *("gemma4", "gemma4_moe", "gemma4_shared_kv", "gemma4_unified"),
    *("qwen3_vl", "qwen3_vl_yarn", "qwen3_vl_moe", "qwen3_vl_moe_square", "qwen3_5", "qwen3_5_moe"),
    *("lighton_ocr", "smolvlm", "smolvlm2", "ernie"),
]
MEDIA = [
    ("gemma3", media.gemma3_picture),
    ("gemma3n", media.gemma3_picture),
    ("gemma4", media.gemma4_picture),
    ("gemma4", media.gemma4_sound),
    ("gemma4_moe", media.gemma4_picture),
    ("qwen3_vl", media.qwen_picture),
    ("qwen3_vl_moe", media.qwen_picture),
    ("qwen3_5", media.qwen_picture),
    ("qwen3_5_moe", media.qwen_picture),
    ("lighton_ocr", media.lighton_picture),
    ("smolvlm", media.smolvlm_picture),
    ("smolvlm2", media.smolvlm_picture),
]
TEXTS = [
    "The total due is $1,284.50, and it's late.",
    "  two spaces,\ttab,\n\n\nthree newlines and a space ",
    "Les élèves 你好 🦊 Größe",
    "def total(lines):\n    return 20242025",
    "<start_of_turn>the <table> fox<end_of_turn>\n<|channel>a<turn|>",
    "<|im_start|>user\n<think> the<|im_end|><end_of_utterance>",
]


@pytest.mark.parametrize("variant", DECODERS)
def test_log_probabilities(tiny, exported, variant):
    assert text_distance(tiny(variant).model, exported(variant).model) < TOLERANCE


@pytest.mark.parametrize(("variant", "make_media"), MEDIA)
def test_log_probabilities_after_a_picture_or_sound(tiny, exported, variant, make_media):
    result = exported(variant)
    assert media.media_distance(tiny(variant), make_media(tiny(variant)), result.model, result.mmproj) < TOLERANCE


@pytest.mark.parametrize("variant", [*DECODERS, "embedding_gemma", "gemma4_nvfp4"])
def test_tokens(tiny, exported, variant):
    tokenizer = tiny(variant).tokenizer
    with serve(exported(variant).model) as server:
        for text in TEXTS:
            # ERNIE's stand-in is Gemma's tokenizer, saved to add no start token.
            ids = tokenizer.encode(text, add_special_tokens=variant != "ernie")
            assert server.tokenize(text, add_special=True) == ids
            assert server.request("/detokenize", {"tokens": server.tokenize(text)})["content"] == text


def test_each_qwen_names_its_own_pre_tokenizer(exported):
    """They differ only at combining marks, which no tiny vocabulary merges."""
    found = [read_metadata(exported(variant).model)["tokenizer.ggml.pre"] for variant in ("qwen3_vl", "qwen3_5")]
    assert found == ["qwen2", "qwen35"]


@torch.no_grad()
def test_embeddings(tiny, exported):
    checkpoint = tiny("embedding_gemma")
    expected = checkpoint.model(torch.tensor([PROMPT])).last_hidden_state[0].mean(0)
    for module in json.loads((checkpoint.folder / "modules.json").read_text())[2:4]:
        expected = load_file(checkpoint.folder / module["path"] / "model.safetensors")["linear.weight"] @ expected
    with serve(exported("embedding_gemma").model, "--embeddings") as server:
        actual = server.embed(PROMPT)
    # Scaled back to the embedding's own length, so that the tolerance is not eased by the normalisation.
    assert (actual * expected.norm() - expected).abs().max() < TOLERANCE


def test_nvfp4_experts(tiny, exported, tmp_path):
    """llama.cpp rounds the activations that meet NVFP4 to 8 bits, so the exact check is on the decoded blocks."""
    model, path = tiny("gemma4_nvfp4").model, exported("gemma4_nvfp4").model
    assert text_distance(model, rewrite(path, tmp_path / "decoded.gguf")) < TOLERANCE
    assert text_distance(model, path) < 0.3


@pytest.mark.parametrize(
    ("variant", "broken", "mistake"),
    [
        ("gemma3", "blk.1.attn_k_norm.weight", lambda norm: norm - 1),
        ("gemma4_moe", "blk.2.ffn_down_exps.scale", torch.ones_like),
        ("smolvlm", "blk.0.attn_q.weight", lambda rows: rows.unflatten(0, (4, 16, 2)).transpose(1, 2).flatten(0, 2)),
        ("qwen3_5", "blk.0.ssm_a", lambda rates: rates.view(3, 2).T.flatten()),
        ("ernie", "blk.1.exp_probs_b.bias", torch.zeros_like),
    ],
)
def test_a_broken_text_model_fails(tiny, exported, tmp_path, variant, broken, mistake):
    path = rewrite(exported(variant).model, tmp_path / "broken.gguf", {broken: mistake})
    assert text_distance(tiny(variant).model, path) > TOLERANCE


@pytest.mark.parametrize(
    ("variant", "make_media", "broken", "mistake"),
    [
        ("gemma3", media.gemma3_picture, "mm.soft_emb_norm.weight", lambda norm: norm - 1),
        ("gemma4", media.gemma4_sound, "a.blk.1.per_dim_scale.weight", lambda scale: scale.expm1().log()),
        ("qwen3_vl", media.qwen_picture, "v.deepstack.2.fc2.weight", torch.zeros_like),
    ],
)
def test_a_broken_mmproj_fails(tiny, exported, tmp_path, variant, make_media, broken, mistake):
    path = rewrite(exported(variant).mmproj, tmp_path / "broken.gguf", {broken: mistake})
    assert media.media_distance(tiny(variant), make_media(tiny(variant)), exported(variant).model, path) > TOLERANCE


@pytest.mark.parametrize(
    ("variant", "make_media", "type"),
    [
        *((variant, make_media, "q4_0") for variant, make_media in MEDIA if variant not in ("gemma3n", "smolvlm2")),
        *(("gemma4", media.gemma4_sound, type) for type in ("f16", "bf16", "q8_0")),
        ("gemma3", media.gemma3_picture, "bf16"),
    ],
)
def test_smaller_types_run_as_their_values_do_in_float32(tiny, tmp_path, variant, make_media, type):
    """llama.cpp aborts or misreads if a tensor has a type that its operation does not take."""
    result, given = export_gguf(tiny(variant).folder, tmp_path, type=type), make_media(tiny(variant))
    small = media.log_probabilities_after(given, result.model, result.mmproj)
    wide = media.log_probabilities_after(
        given, rewrite(result.model, tmp_path / "text.gguf"), rewrite(result.mmproj, tmp_path / "towers.gguf")
    )
    divergence = (wide.exp() * (wide - small)).sum()
    assert divergence < TOLERANCE
