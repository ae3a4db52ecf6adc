"""However a checkpoint was saved, the export is the same, and it has the types and metadata that it should."""

import copy
import itertools
import json
import os

import pytest
import torch
from gguf import TokenType

from keenvl.export import export_gguf, lazy
from keenvl.export.files import Repository
from keenvl.export.llama_server import serve

from .comparison import read_metadata, read_tensors, read_types
from .tiny_models import VOCAB_SIZE, edit_json, edit_tensors
from .tiny_tokenizers import CHAT_TEMPLATE


def content(result):
    paths = filter(None, (result.model, result.mmproj))
    # By repr, so that 32 and 32.0 differ.
    return [
        (repr(read_metadata(path)), {k: v.numpy().tobytes() for k, v in read_tensors(path).items()}) for path in paths
    ]


@pytest.fixture
def assert_exports_as(exported, tmp_path):
    def check(folder, variant):
        result = export_gguf(folder, tmp_path / "out", type="f32", text_only=variant == "ernie")
        assert content(result) == content(exported(variant))

    return check


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_text_files_as_windows_saves_them(copy_of, assert_exports_as, encoding):
    folder = copy_of("gemma3")
    for path in (*folder.glob("*.json"), *folder.glob("*.jinja")):
        path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert_exports_as(folder, "gemma3")


@pytest.mark.parametrize("variant", ["gemma3", "gemma4_unified", "qwen3_vl_moe", "qwen3_5_moe", "ernie"])
def test_shards_under_the_names_in_memory(tiny, copy_of, assert_exports_as, variant):
    folder = copy_of(variant)
    (folder / "model.safetensors").unlink()
    copy.deepcopy(tiny(variant).model).save_pretrained(folder, max_shard_size="200KB", save_original_format=False)
    assert len(list(folder.glob("*.safetensors"))) > 1
    assert_exports_as(folder, variant)


@pytest.mark.parametrize("variant", ["gemma4_nvfp4", "gemma4_unified", "qwen3_5_moe", "lighton_ocr", "ernie"])
def test_chunk_size_changes_nothing(tiny, exported, assert_exports_as, monkeypatch, variant):
    exported(variant)
    monkeypatch.setattr(lazy, "CHUNK_ELEMENTS", 700)
    assert_exports_as(tiny(variant).folder, variant)


def test_value_heads_are_reordered_a_chunk_at_a_time(tiny, tmp_path, monkeypatch):
    folder, sizes, open_tensors = tiny("qwen3_5").folder, [], Repository.tensors

    def counted(tensor):
        def read(start, stop):
            sizes.append((rows := tensor.read(start, stop)).numel())
            return rows

        return lazy.LazyTensor(tensor.shape, read)

    def tensors(repository):
        return {name: counted(it) if "in_proj" in name else it for name, it in open_tensors(repository).items()}

    monkeypatch.setattr(Repository, "tensors", tensors)
    monkeypatch.setattr(lazy, "CHUNK_ELEMENTS", 700)
    export_gguf(folder, tmp_path, text_only=True)
    assert max(sizes) <= 700
    assert sum(sizes) == sum(it.numel() for name, it in tiny("qwen3_5").model.named_parameters() if "in_proj" in name)


def test_stacked_experts_are_written_in_one_order(exported):
    """Or two exports of one checkpoint would differ in their bytes."""
    layers = [name.split(".")[1] for name in read_types(exported("qwen3_5_moe").model) if "_exps" in name]
    assert layers == [str(layer) for layer in range(4) for _ in range(3)]


def test_a_file_larger_than_memory_is_read_by_rows(tmp_path):
    rows, row_bytes = 2**28, 1024
    header = json.dumps({"table": {"dtype": "BF16", "shape": [rows, 512], "data_offsets": [0, rows * row_bytes]}})
    with (path := tmp_path / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header.encode())
        # Seeking leaves a hole of 256 GiB that takes no room on the disk.
        file.seek((rows - 1) * row_bytes, os.SEEK_CUR)
        file.write(torch.full((512,), 1.5).bfloat16().view(torch.uint8).numpy().data)
    last_rows = Repository(tmp_path).tensors()["table"].read(rows - 2, rows)
    path.unlink()
    assert last_rows.tolist() == [[0.0] * 512, [1.5] * 512]


def test_every_range_of_a_concatenation():
    whole = torch.arange(14.0).reshape(7, 2)
    joined = lazy.concatenate([lazy.LazyTensor.of(part) for part in whole.split([3, 0, 1, 3])])
    for start, stop in itertools.combinations(range(8), 2):
        assert torch.equal(joined.read(start, stop), whole[start:stop])


def test_the_published_vision_model_level_and_saved_buffers(copy_of, assert_exports_as):
    def as_published(tensors):
        for name in list(tensors):
            tensors[name.replace("vision_tower.", "vision_tower.vision_model.")] = tensors.pop(name)
        tensors["vision_tower.vision_model.embeddings.position_ids"] = torch.arange(16)
        tensors["language_model.lm_head.weight"] = tensors["language_model.model.embed_tokens.weight"].clone()

    edit_tensors(folder := copy_of("gemma3"), as_published)
    assert_exports_as(folder, "gemma3")


def test_keys_and_values_saved_for_layers_that_share_a_cache(copy_of, assert_exports_as):
    unused = {f"model.layers.3.self_attn.{part}_proj.weight": torch.ones(64, 64) for part in "kv"}
    edit_tensors(folder := copy_of("gemma4_shared_kv"), lambda tensors: tensors.update(unused))
    assert_exports_as(folder, "gemma4_shared_kv")


def test_image_settings_nested_in_the_processors_config(copy_of, assert_exports_as):
    folder = copy_of("lighton_ocr")
    settings = json.loads((folder / "preprocessor_config.json").read_text())
    (folder / "preprocessor_config.json").unlink()
    (folder / "processor_config.json").write_text(json.dumps({"image_processor": settings}))
    assert_exports_as(folder, "lighton_ocr")


@pytest.mark.parametrize("variant", ["gemma4", "qwen3_vl", "smolvlm"])
def test_whole_numbers_written_with_a_point(copy_of, assert_exports_as, variant):
    folder = copy_of(variant)
    for name in ("preprocessor_config.json", "generation_config.json", "tokenizer.json"):
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text(), parse_int=float)))
    assert_exports_as(folder, variant)


def test_merges_written_as_strings(copy_of, assert_exports_as):
    def join_merges(tokenizer):
        tokenizer["model"]["merges"] = [" ".join(pair) for pair in tokenizer["model"]["merges"]]

    edit_json((folder := copy_of("qwen3_vl")) / "tokenizer.json", join_merges)
    assert_exports_as(folder, "qwen3_vl")


def test_bfloat16_weights_are_exported_exactly(copy_of, tmp_path):
    edit_tensors(
        folder := copy_of("qwen3_vl"), lambda tensors: tensors.update({k: v.bfloat16() for k, v in tensors.items()})
    )
    wide, narrow = (read_tensors(export_gguf(folder, tmp_path, type=type).model) for type in ("f32", "bf16"))
    torch.testing.assert_close(narrow, wide, atol=0, rtol=0)


def test_integer_image_statistics_are_written_as_floats(copy_of, tmp_path):
    folder = copy_of("smolvlm")
    edit_json(folder / "preprocessor_config.json", lambda config: config.update(image_mean=[0, 0, 0], image_std=1))
    metadata = read_metadata(export_gguf(folder, tmp_path).mmproj)
    assert repr(metadata["clip.vision.image_mean"] + metadata["clip.vision.image_std"]) == repr([0.0] * 3 + [1.0] * 3)


@pytest.mark.parametrize(
    ("type", "matrix", "embedding", "tower", "error"),
    [
        ("f16", "F16", "F16", "F16", 2**-11),
        ("bf16", "BF16", "BF16", "BF16", 2**-8),
        ("q8_0", "Q8_0", "Q8_0", "Q8_0", 1 / 200),
        ("q4_0", "Q4_0", "Q8_0", "Q8_0", 1 / 7),
    ],
)
def test_types(tiny, exported, tmp_path, type, matrix, embedding, tower, error):
    result = export_gguf(tiny("qwen3_vl_moe").folder, tmp_path, type=type)
    types = read_types(result.model) | read_types(result.mmproj)
    assert types["blk.0.attn_q.weight"] == types["blk.2.ffn_up_exps.weight"] == matrix
    assert types["token_embd.weight"] == types["output.weight"] == embedding
    assert types["v.blk.0.ffn_up.weight"] == tower
    assert types["v.blk.0.ffn_down.weight"] == ("BF16" if type == "bf16" else "F16")  # Rows of 48 fill no block.
    assert types["blk.0.ffn_gate_inp.weight"] == types["output_norm.weight"] == types["v.patch_embd.weight"] == "F32"
    for small, exact in (
        (result.model, exported("qwen3_vl_moe").model),
        (result.mmproj, exported("qwen3_vl_moe").mmproj),
    ):
        rounded = read_tensors(small)
        for name, tensor in read_tensors(exact).items():
            assert (rounded[name] - tensor).abs().max() <= error * tensor.abs().max(), name


def test_stop_tokens_and_sampling_defaults(tiny, copy_of, tmp_path):
    folder, vocab = copy_of("qwen3_vl"), tiny("qwen3_vl").tokenizer.vocab
    stops = [vocab["<|im_end|>"], vocab["<|endoftext|>"]]
    generation = {"eos_token_id": stops, "do_sample": True, "temperature": 1, "top_k": 20, "min_p": 0.25}
    (folder / "generation_config.json").write_text(json.dumps(generation))
    metadata = read_metadata(export_gguf(folder, tmp_path).model)
    assert [metadata["tokenizer.ggml.eos_token_id"], metadata["tokenizer.ggml.eom_token_id"]] == stops
    assert repr((metadata["general.sampling.temp"], metadata["general.sampling.top_k"])) == "(1.0, 20)"
    assert metadata["general.sampling.min_p"] == 0.25


@pytest.mark.usefixtures("llama_cpp")
def test_a_greedy_models_penalty_reaches_llama_cpp_and_other_settings_get_a_note(tiny, copy_of, tmp_path):
    generation = {"repetition_penalty": 1.25, "no_repeat_ngram_size": 3, "num_beams": 1, "bad_words_ids": []}
    ((folder := copy_of("gemma2")) / "generation_config.json").write_text(json.dumps(generation))
    result = export_gguf(folder, tmp_path)
    with serve(result.model) as server:
        settings = server.request("/props")["default_generation_settings"]["params"]
    context = tiny("gemma2").model.config.max_position_embeddings
    assert (settings["repeat_penalty"], settings["repeat_last_n"]) == (1.25, context)
    assert result.notes == ("GGUF has no place for no_repeat_ngram_size of generation_config.json.",)


@pytest.mark.parametrize(("variant", "noted"), [("gemma2", True), ("embedding_gemma", False)])
def test_a_chat_model_without_a_template_gets_a_note(copy_of, tmp_path, variant, noted):
    ((folder := copy_of(variant)) / "chat_template.jinja").unlink()
    assert any("ChatML" in note for note in export_gguf(folder, tmp_path).notes) == noted


def test_a_template_may_use_transformers_own_tags(copy_of, tmp_path):
    template = "{% for message in messages %}{% generation %}{{ message | tojson }}{% endgeneration %}{% endfor %}"
    ((folder := copy_of("gemma2")) / "chat_template.jinja").write_text(template)
    assert read_metadata(export_gguf(folder, tmp_path).model)["tokenizer.chat_template"] == template


@pytest.mark.parametrize(
    ("file", "template"),
    [
        ("chat_template.json", CHAT_TEMPLATE),
        ("tokenizer_config.json", CHAT_TEMPLATE),
        ("tokenizer_config.json", [{"name": "tools", "template": "?"}, {"name": "default", "template": CHAT_TEMPLATE}]),
    ],
)
def test_chat_template_in_an_older_place(copy_of, assert_exports_as, file, template):
    folder = copy_of("smolvlm")
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text("{}")
    edit_json(folder / file, lambda config: config.update(chat_template=template))
    assert_exports_as(folder, "smolvlm")


def test_token_types(tiny, exported):
    def types(variant):
        metadata = read_metadata(exported(variant).model)
        return dict(zip(metadata["tokenizer.ggml.tokens"], metadata["tokenizer.ggml.token_type"], strict=True))

    qwen, gemma = types("qwen3_vl"), types("gemma4")
    assert (qwen["<|im_start|>"], qwen["<think>"]) == (TokenType.CONTROL, TokenType.USER_DEFINED)
    assert (gemma["<turn|>"], gemma["<|channel>"]) == (TokenType.CONTROL, TokenType.USER_DEFINED)
    assert (len(qwen), qwen[f"[PAD{VOCAB_SIZE - 1}]"]) == (VOCAB_SIZE, TokenType.UNUSED)
    assert len(gemma) == len(tiny("gemma4").tokenizer) < VOCAB_SIZE
