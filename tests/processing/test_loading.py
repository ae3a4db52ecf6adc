import json
import shutil
import subprocess
import sys

import pytest
import sentencepiece
import transformers
from hypothesis import given
from hypothesis import strategies as st

from keenvl import AutoProcessor, MediaLimits, processing
from tests.processing.helpers import assert_same, edit_json, image, process, seeded, user, video
from tests.support.media import draw
from tests.support.processor_files import CORPUS, write_processor_files

CONVERSATION = user(image(draw()), video([draw(2)] * 3), "What is the total?")
CLASSES = {
    "ernie": processing.Ernie4_5_VLProcessor,
    "smolvlm": processing.Idefics3Processor,
    "qwen3_vl": processing.Qwen3VLProcessor,
    "lightonocr": processing.LightOnOCRProcessor,
}


@pytest.fixture
def folder(files, family, tmp_path):
    """A copy that a test may change."""
    return shutil.copytree(files(family), tmp_path / "checkpoint")


def test_the_model_decides_the_class_and_none_of_its_code_runs(folder, family, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda *_: pytest.fail("prompted"))
    (folder / "processing_ernie4_5_vl.py").write_text("raise SystemExit")
    for name in ("LlavaProcessor", None):
        for path in folder.glob("*processor_config.json"):
            edit_json(path, processor_class=name)
        for trust in (None, True):
            assert type(AutoProcessor.from_pretrained(folder, trust_remote_code=trust)) is CLASSES[family]


def test_the_ids_are_those_that_the_files_declare(family, tmp_path):
    ids, processor = write_processor_files(family, tmp_path), AutoProcessor.from_pretrained(tmp_path)
    assert processor.image_token_id == ids["image_token_id"]
    assert processor.tokenizer.eos_token_id == ids["eos_token_id"]
    assert processor.tokenizer.pad_token_id == ids["pad_token_id"]
    assert len(processor.tokenizer) < 512


def test_saving_round_trips(files, family, tmp_path):
    processor = AutoProcessor.from_pretrained(files(family), context_length=900, image_std=[0.2, 0.3, 0.4])
    expected = process(processor, CONVERSATION)
    for _ in range(2):  # The second time, over its own files.
        processor.save_pretrained(tmp_path)
        processor = AutoProcessor.from_pretrained(tmp_path)
        assert type(processor) is CLASSES[family]
        assert processor.context_length == 900
        assert_same(process(processor, CONVERSATION), expected)
    for path in tmp_path.glob("*.json"):
        assert "auto_map" not in path.read_text()
        assert str(tmp_path.parent) not in path.read_text()
    assert CLASSES[family].__name__ in repr(processor)


@pytest.mark.parametrize("family", ["smolvlm", "qwen3_vl", "lightonocr"])
def test_what_named_a_stock_processor_still_loads_as_one(files, family, processor, tmp_path):
    processor.save_pretrained(tmp_path)
    before, after = (transformers.AutoProcessor.from_pretrained(path) for path in (files(family), tmp_path))
    assert type(after) is type(before)
    assert type(after).__module__.startswith("transformers.")
    assert_same(process(after, user(image(draw()))), process(before, user(image(draw()))))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_that_a_windows_editor_saved(folder, processor, encoding):
    for path in [*folder.glob("*.json"), *folder.glob("*.jinja")]:
        path.write_text(path.read_text("utf-8"), encoding, newline="\r\n")
    assert_same(process(AutoProcessor.from_pretrained(folder), CONVERSATION), process(processor, CONVERSATION))


def test_a_null_model_max_length_is_no_limit(folder, processor):
    edit_json(folder / "tokenizer_config.json", model_max_length=None)
    inputs = process(AutoProcessor.from_pretrained(folder), user("Hello"), truncation=True)
    assert_same(inputs, process(processor, user("Hello")))


def test_whole_numbers_written_with_a_point(folder, processor):
    for path in folder.glob("*processor_config.json"):
        path.write_text(json.dumps(json.loads(path.read_text(), parse_int=float)))
    assert_same(process(AutoProcessor.from_pretrained(folder), CONVERSATION), process(processor, CONVERSATION))


@pytest.mark.parametrize(
    ("family", "stock"),
    [
        ("smolvlm", "Idefics3Processor"),
        ("qwen3_vl", "Qwen3VLProcessor"),
        ("lightonocr", "PixtralProcessor"),
        ("lightonocr", "LightOnOcrProcessor"),
    ],
)
def test_what_stock_saves_loads_even_without_a_model_config(files, family, stock, processor, tmp_path):
    getattr(transformers, stock).from_pretrained(files(family)).save_pretrained(tmp_path)
    assert_same(process(AutoProcessor.from_pretrained(tmp_path), CONVERSATION), process(processor, CONVERSATION))


def test_revision_and_subfolder_of_a_cached_repository(files, tmp_path):
    repository = tmp_path / "models--acme--reader"
    (repository / "refs").mkdir(parents=True)
    for revision, commit, family in [("main", "a" * 40, "smolvlm"), ("v2", "b" * 40, "ernie")]:
        (repository / "refs" / revision).write_text(commit)
        shutil.copytree(files(family), repository / "snapshots" / commit / "inner")
    for revision, family in [(None, "smolvlm"), ("v2", "ernie")]:
        options = {"cache_dir": tmp_path, "local_files_only": True, "revision": revision, "subfolder": "inner"}
        assert type(AutoProcessor.from_pretrained("acme/reader", **options)) is CLASSES[family]


def test_options_of_from_pretrained(files, recwarn):
    limits = MediaLimits(max_pages=1)
    for family, cell in [("ernie", 28), ("qwen3_vl", 32)]:
        options = {"max_pixels": 2 * cell**2, "padding_side": "right", "limits": limits, "device_map": "auto"}
        processor = AutoProcessor.from_pretrained(files(family), **options)
        assert process(processor, user(image(draw().resize((200, 100))))).image_grid_thw.tolist() == [[1, 2, 4]]
        assert (processor.tokenizer.padding_side, processor.limits) == ("right", limits)
    assert not [warning for warning in recwarn if warning.category is UserWarning]
    with pytest.warns(UserWarning, match="does not use max_pixels"):
        AutoProcessor.from_pretrained(files("smolvlm"), max_pixels=5)


def test_video_options_of_from_pretrained(files):
    conversation = user(video([draw().resize((64, 64))] * 12))
    for options, pairs in [({}, 2), ({"num_frames": 2}, 1), ({"fps": 8}, 4), ({"do_sample_frames": False}, 6)]:
        processor = AutoProcessor.from_pretrained(files("qwen3_vl"), **options)
        assert process(processor, conversation, video_metadata=[{"fps": 12}]).video_grid_thw[0, 0] == pairs


def test_several_templates_round_trip(qwen, tmp_path):
    qwen.chat_template = {"default": "one", "tool_use": "two"}
    qwen.save_pretrained(tmp_path)
    assert AutoProcessor.from_pretrained(tmp_path).chat_template == qwen.chat_template


@pytest.mark.parametrize("family", ["ernie"])
def test_ernies_published_settings(folder):
    (folder / "processor_config.json").unlink()
    edit_json(folder / "preprocessor_config.json", min_pixels=3136, max_pixels=4816896)
    edit_json(folder / "config.json", max_position_embeddings=131072)
    processor = AutoProcessor.from_pretrained(folder)
    assert dict(processor.image_processor.size) == {"shortest_edge": 4 * 784, "longest_edge": 6177 * 784}
    assert dict(processor.video_processor.size) == {"shortest_edge": 299 * 784, "longest_edge": 1196 * 784}
    assert (processor.video_processor.min_frames, processor.video_processor.max_frames) == (16, 180)
    assert processor.context_length == 131072


@pytest.mark.parametrize("family", ["ernie"])
def test_ernies_template_may_be_in_the_tokenizer_config(folder, ernie):
    (folder / "chat_template.json").unlink()
    edit_json(folder / "tokenizer_config.json", chat_template=ernie.chat_template)
    assert_same(process(AutoProcessor.from_pretrained(folder), CONVERSATION), process(ernie, CONVERSATION))


@seeded
@given(
    words=st.lists(st.sampled_from([*" ".join(CORPUS).split(), " ", "  ", "\n", "\t", "ﬁ", "😀", "<think>", "2024"]))
)
def test_ernies_tokenizer_is_its_sentencepiece_model(files, ernie, words):
    reference = sentencepiece.SentencePieceProcessor(model_file=str(files("ernie") / "tokenizer.model"))
    for text in ("".join(words), " ".join(words)):
        ids = ernie(text=text).input_ids[0]
        assert ids == reference.encode(text)
        assert ernie.decode(ids) == text


@pytest.mark.parametrize("family", ["lightonocr"])
def test_lightonocr_1025_keeps_its_picture_settings_apart(folder, processor):
    config = json.loads((folder / "processor_config.json").read_text()) | {"processor_class": "LightOnOCRProcessor"}
    (folder / "preprocessor_config.json").write_text(json.dumps(config.pop("image_processor")))
    (folder / "processor_config.json").write_text(json.dumps(config))
    assert_same(process(AutoProcessor.from_pretrained(folder), CONVERSATION), process(processor, CONVERSATION))


@pytest.mark.parametrize("family", ["ernie"])
@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("config.json", '{"model_type": "mistral3"}', "no processor for .*'mistral3'"),
        ("config.json", '{"model_type": ', "config.json .* not valid JSON"),
        ("preprocessor_config.json", None, "no picture settings"),
        ("preprocessor_config.json", "[]", "must hold a JSON object"),
        ("preprocessor_config.json", '{"image_mean": [NaN, 0.5, 0.5]}', "`image_mean` must hold finite numbers"),
        ("added_tokens.json", '{"<|IMAGE_PLACEHOLDER|>": "420"}', "no integer"),
        ("tokenizer_config.json", '{"model_max_length": "8192"}', "tokenizer_config.json .* not a number"),
        ("tokenizer.model", None, "has no tokenizer"),
        ("tokenizer.model", "version https://git-lfs", "not a SentencePiece model"),
        ("added_tokens.json", '{"<|IMAGE_PLACEHOLDER|>": 430}', "the id 430"),
        ("added_tokens.json", None, r"lacks <\|IMAGE_PLACEHOLDER\|>"),
    ],
)
def test_broken_checkpoints(folder, name, content, cause):
    if content is None:
        (folder / name).unlink()
    else:
        (folder / name).write_text(content)
    with pytest.raises((OSError, ValueError), match=cause):
        AutoProcessor.from_pretrained(folder)


def test_folders_that_are_no_checkpoint(tmp_path):
    with pytest.raises(OSError, match=r"no config\.json"):
        AutoProcessor.from_pretrained(tmp_path)
    with pytest.raises(OSError, match="is not a folder"):
        AutoProcessor.from_pretrained(tmp_path / "absent")


def test_pictures_need_none_of_the_media_libraries(files):
    script = f"""
import sys
sys.modules.update(dict.fromkeys(["av", "pypdfium2", "font_roboto", "pillow_heif"]))
from PIL import Image
from keenvl import AutoProcessor
print(AutoProcessor.from_pretrained({str(files("ernie"))!r})(images=Image.new("L", (56, 56))).image_grid_thw.tolist())
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout == "[[1, 4, 4]]\n", result.stderr


def test_lightonocrs_processor_made_from_parts_loads_in_transformers(files, tmp_path):
    lightonocr = AutoProcessor.from_pretrained(files("lightonocr"))
    processing.LightOnOCRProcessor(lightonocr.image_processor, lightonocr.tokenizer).save_pretrained(tmp_path)
    assert type(transformers.AutoProcessor.from_pretrained(tmp_path)) is transformers.LightOnOcrProcessor
    assert type(AutoProcessor.from_pretrained(tmp_path)) is processing.LightOnOCRProcessor


def test_only_a_file_is_a_named_template(tmp_path):
    write_processor_files("smolvlm", tmp_path)
    template = AutoProcessor.from_pretrained(tmp_path).chat_template
    (tmp_path / "additional_chat_templates" / "drafts.jinja").mkdir(parents=True)
    (tmp_path / "additional_chat_templates" / "terse.jinja").symlink_to("gone")
    assert AutoProcessor.from_pretrained(tmp_path).chat_template == template
