import shutil

import pytest
import transformers
from PIL import Image
from transformers import pipeline

from keenvl.integrations.ours import is_ours
from keenvl.integrations.pipeline import LoadError
from tests.support.tiny import picture, prompts, turn, video

TASK = "image-text-to-text"


def test_our_model_and_processor_answer_as_transformers_model_does(tiny):
    pipe = pipeline(TASK, tiny.folder, device="cpu")
    assert type(pipe.model) is type(tiny.model)
    assert type(pipe.processor) is type(tiny.processor)
    (messages,) = prompts(tiny.family)["pictures"]
    (out,) = pipe(text=messages, max_new_tokens=5, return_tensors=True)
    expected = tiny.stock.generate(**tiny.inputs(messages), max_new_tokens=5)[0]
    assert out["generated_token_ids"].tolist() == expected.tolist()


def test_a_batch_of_anything_gives_the_answers_of_single_rows(tiny):
    pipe = pipeline(TASK, tiny.folder, device="cpu")
    chats = [*prompts(tiny.family)["padded"], [turn(video(), "describe")], [turn(picture(30, 200), video(2))]]
    third_token = pipe(text=chats[1], max_new_tokens=3, return_tensors=True)[0]["generated_token_ids"][-1]
    options = {"generate_kwargs": {"max_new_tokens": 6, "eos_token_id": int(third_token)}}  # one row ends early

    def ids(results):
        return [result["generated_token_ids"].tolist() for (result,) in results]

    alone = ids(pipe(text=chats, return_tensors=True, **options))
    assert ids(pipe(text=chats, return_tensors=True, batch_size=3, **options)) == alone
    assert pipe(text=chats, batch_size=4, **options) == pipe(text=chats, **options)


def test_pictures_beside_plain_text_are_read_by_our_loader(tiny_of):
    pipe = pipeline(TASK, tiny_of("smolvlm").folder, device="cpu")
    clear, white = Image.new("RGBA", (64, 64)), Image.new("RGB", (64, 64), "white")
    rows = [{"images": image, "text": "<image>read"} for image in (clear, white)]
    first, second = pipe((row for row in rows), batch_size=2, max_new_tokens=5)
    assert first == second == pipe(white, "<image>read", max_new_tokens=5)


def test_a_timeout_stays_with_its_own_call(tiny_of, monkeypatch):
    pipe, seen = pipeline(TASK, tiny_of("qwen3_vl").folder, device="cpu"), []
    usual, apply = pipe.processor.limits.download_timeout, type(pipe.processor).apply_chat_template

    def noting(processor, *args, **options):
        seen.append((processor.limits.download_timeout, pipe.processor.limits.download_timeout))
        return apply(processor, *args, **options)

    monkeypatch.setattr(type(pipe.processor), "apply_chat_template", noting)
    pipe(text=[turn("Hi")], timeout=1.5, max_new_tokens=1)
    assert seen == [(1.5, usual)]


def test_a_given_processor_keeps_its_settings(tiny_of):
    tiny = tiny_of("smolvlm")
    theirs = transformers.Idefics3Processor.from_pretrained(tiny.folder, do_image_splitting=False)
    pipe = pipeline(TASK, model=tiny.model, processor=theirs, device="cpu")
    assert is_ours(pipe.processor)
    assert pipe.processor.image_processor.do_image_splitting is False


def test_a_failure_to_load_is_shown_and_not_papered_over(tiny_of, tmp_path):
    shutil.copytree(tiny_of("smolvlm").folder, tmp_path, dirs_exist_ok=True)
    shutil.copy(tiny_of("qwen3_vl").folder / "model.safetensors", tmp_path)
    with pytest.raises(LoadError, match=r"missing: model\.vision_model"):
        pipeline(TASK, tmp_path)


def test_other_models_get_transformers_own_pipeline(tiny_of, tmp_path):
    tiny = tiny_of("lightonocr")
    parts = {name: getattr(tiny.stock.config, name).to_dict() for name in ("text_config", "vision_config")}
    shutil.copytree(tiny.folder, tmp_path, dirs_exist_ok=True)
    transformers.Mistral3ForConditionalGeneration(transformers.Mistral3Config(**parts)).save_pretrained(tmp_path)
    pipe = pipeline(TASK, tmp_path, device="cpu")
    assert type(pipe) is transformers.ImageTextToTextPipeline
    assert type(pipe.model) is transformers.Mistral3ForConditionalGeneration
    assert type(pipe.processor) is transformers.PixtralProcessor


def test_a_pipeline_is_saved_whole_or_not_at_all(tiny_of, tmp_path, monkeypatch):
    def files():
        return {file.name: file.read_bytes() for file in tmp_path.iterdir()}

    old, pipe = tiny_of("qwen3_vl"), pipeline(TASK, tiny_of("smolvlm").folder, device="cpu")
    old.model.save_pretrained(tmp_path, max_shard_size="900KB", bundle_code=True)
    before = files()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(type(pipe.processor), "to_dict", lambda self: 1 / 0)  # the last part to be saved
        pipe.save_pretrained(tmp_path)
    assert files() == before

    pipe.save_pretrained(tmp_path)
    assert [name for name in files() if "safetensors" in name] == ["model.safetensors"]
    assert all(b"BundledProcessor" in files()[name] for name in ("config.json", "processor_config.json"))


def test_a_quantised_pipeline_saves_and_loads_again(tiny, tmp_path):
    options = {"quantization_config": transformers.BitsAndBytesConfig(load_in_8bit=True), "device_map": "cpu"}
    pipe, (messages,) = pipeline(TASK, tiny.folder, model_kwargs=options), prompts(tiny.family)["pictures"]
    pipe.save_pretrained(tmp_path)
    again = pipeline(TASK, tmp_path, device_map="cpu")
    assert again.model.is_loaded_in_8bit
    assert again(text=messages, max_new_tokens=3) == pipe(text=messages, max_new_tokens=3)


def test_options_that_nothing_reads_are_passed_by_as_transformers_does(tiny_of):
    tiny = tiny_of("qwen3_vl")
    answer = pipeline("image-text-to-text", tiny.folder)
    expected = answer([turn(picture(60, 60), "Hi")], max_new_tokens=3, return_full_text=False)
    chat = [turn(picture(60, 60) | {"index": 0}, "Hi")]
    with pytest.warns(UserWarning, match="not an option") as notices:
        found = answer(chat, max_new_tokens=3, return_full_text=False, do_sample=False, enable_thinking=False)
    assert found[0]["generated_text"] == expected[0]["generated_text"]
    assert {"do_sample, enable_thinking", "index"} <= {str(it.message).partition(":")[0] for it in notices}


def test_a_users_subclass_of_transformers_processor_is_kept(tiny_of):
    class Silent(transformers.Qwen3VLProcessor):
        def post_process_image_text_to_text(self, *args, **kwargs):
            return ["" for _ in super().post_process_image_text_to_text(*args, **kwargs)]

    tiny = tiny_of("qwen3_vl")
    answer = pipeline("image-text-to-text", tiny.model, processor=Silent.from_pretrained(tiny.folder))
    assert answer(text="Hi", max_new_tokens=1)[0]["generated_text"] == "Hi"
    assert type(answer.processor) is Silent
