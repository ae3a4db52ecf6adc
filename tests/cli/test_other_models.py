"""Models of no family of keenvl's, which the commands run on transformers' classes."""

import json
import shutil

import pytest
import torch
import transformers
from peft import PromptTuningConfig, get_peft_model
from transformers.video_utils import VideoMetadata

import keenvl
from tests.cli.test_ocr import DPI, LONGEST_EDGE, outputs, write
from tests.support.media import numbered_film
from tests.support.processor_files import write_processor_files
from tests.support.tiny import TEXT, Tiny, picture, randomise, turn

NOTICE = "runs on transformers' class: keenvl has none for the model type 'qwen2_vl'"


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    """Qwen2-VL, with the tiny Qwen3-VL's tokenizer and template."""
    torch.manual_seed(0)
    borrowed, folder = tmp_path_factory.mktemp("qwen3_vl"), tmp_path_factory.mktemp("qwen2_vl")
    ids = write_processor_files("qwen3_vl", borrowed)
    text_ids = {name: ids.pop(name, None) for name in ("pad_token_id", "bos_token_id", "eos_token_id")}
    text = TEXT | text_ids | {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3]}}
    vision = {"depth": 1, "embed_dim": 48, "hidden_size": 96, "num_heads": 2}
    config = transformers.Qwen2VLConfig(text_config=text, vision_config=vision, **ids)
    model = randomise(transformers.Qwen2VLForConditionalGeneration(config))
    model.generation_config.suppress_tokens = [*ids.values(), text_ids["eos_token_id"]]
    model.save_pretrained(folder)

    ours, size = keenvl.AutoProcessor.from_pretrained(borrowed), {"shortest_edge": 28**2, "longest_edge": 6 * 28**2}
    (tiny := Tiny("qwen2_vl", folder, model)).processor = transformers.Qwen2VLProcessor(
        image_processor=transformers.Qwen2VLImageProcessor(size=size),
        video_processor=transformers.Qwen2VLVideoProcessor(size=size),
        tokenizer=ours.tokenizer,
        chat_template=ours.chat_template,
    )
    tiny.processor.save_pretrained(folder)
    return tiny


def answer(other, inputs, **options):
    return other.processor.decode(other.stock.generate(**inputs, max_new_tokens=4, **options)[0, -4:]).lstrip()


def pages(path, **options):
    return [{"type": "image", "image": page} for page in keenvl.load_pages(path, **options)]


def test_chat_about_a_document_and_then_a_picture(keenvl_command, other, tmp_path):
    report, photo = write(tmp_path / "report.pdf", 2), write(tmp_path / "photo.png", seed=5)
    typed = f"describe\n/attach {photo}\ncompare\n"
    code, out, err = keenvl_command("chat", report, "--model", other.folder, "--max-new-tokens", 4, typed=typed)
    messages = [turn(*pages(report), "describe")]
    first = answer(other, other.inputs(messages))
    messages += [turn(first.strip(), role="assistant"), turn(picture(70, 50, 5), "compare")]
    assert (code, out, err.count(NOTICE)) == (0, f"{first}\n{answer(other, other.inputs(messages))}\n", 1)


def test_a_video_comes_with_its_times(keenvl_command, other, tmp_path, monkeypatch):
    (clip := tmp_path / "clip.mp4").write_bytes(numbered_film(20, 10))
    messages = [turn({"type": "video", "video": keenvl.load_video(clip).frames}, "describe")]
    expected = answer(other, other.inputs(messages))
    given, process = {}, transformers.Qwen2VLProcessor.__call__
    monkeypatch.setattr(
        transformers.Qwen2VLProcessor,
        "__call__",
        lambda self, **kwargs: given.update(kwargs) or process(self, **kwargs),
    )
    code, out, _ = keenvl_command("ask", clip, "describe", "--model", other.folder, "--max-new-tokens", 4)
    assert (code, out) == (0, expected + "\n")
    assert [VideoMetadata(**metadata).timestamps for metadata in given["video_metadata"]] == [[0, 0.5, 1, 1.5]]


def test_beams_and_no_template(keenvl_command, other, tmp_path):
    folder, photo = shutil.copytree(other.folder, tmp_path / "model"), write(tmp_path / "photo.png")
    (folder / "chat_template.jinja").unlink()
    settings = json.loads((folder / "generation_config.json").read_text())
    (folder / "generation_config.json").write_text(json.dumps(settings | {"num_beams": 3}))
    text = "<|vision_start|><|image_pad|><|vision_end|>describe"
    inputs = other.processor(images=[picture(70, 50)["image"]], text=text, return_tensors="pt")
    code, out, _ = keenvl_command("ask", photo, text, "--model", folder, "--max-new-tokens", 4)
    assert (code, out) == (0, answer(other, inputs, num_beams=3) + "\n")


def test_an_adapter_that_is_a_learnt_prompt(keenvl_command, other, tmp_path):
    tuned = get_peft_model(other.load(), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=8))
    tuned.save_pretrained(tmp_path)
    inputs = other.inputs([turn("Hello")])
    expected = other.processor.decode(tuned.generate(**inputs, max_new_tokens=4)[0, -4:]).lstrip()
    assert expected != answer(other, inputs)
    assert keenvl_command("ask", "Hello", "--model", tmp_path, "--max-new-tokens", 4)[:2] == (0, expected + "\n")


def test_ocr(keenvl_command, other, tmp_path):
    source, options = write(tmp_path / "report.pdf", 2), ("--format", "jsonl", "--prompt", "read")
    arguments = ("ocr", source, "--out", tmp_path / "out", "--model", other.folder, "--max-new-tokens", 4, *options)
    code, _, err = keenvl_command(*arguments)
    assert (code, err.count(NOTICE)) == (0, 1)
    rendered = pages(source, dpi=DPI, longest_edge=LONGEST_EDGE)
    expected = [answer(other, other.inputs([turn(page, "read")])).strip() for page in rendered]
    assert [json.loads(line)["text"] for line in outputs(tmp_path / "out")["report.jsonl"].split("\n")[:-1]] == expected


def test_what_cannot_run(keenvl_command, other, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    for arguments, cause in [
        (("ask", "Hello", "--model", tmp_path), "llama model, which does not answer about pictures"),
        (("plan", other.folder), "qwen2_vl model. keenvl has ERNIE"),
    ]:
        code, _, err = keenvl_command(*arguments)
        assert (code, err.count("\n")) == (1, 1)
        assert cause in err
