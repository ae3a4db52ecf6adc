import json
import shutil

import pytest
import torch
from peft import get_peft_model
from safetensors.torch import load_file, save_file

import keenvl
from tests.cli.test_ocr import outputs, write
from tests.support.tiny import turn


def save_adapter(tiny, folder):
    """Returns the model with the adapter on it."""
    model = tiny.load()
    model = get_peft_model(model, keenvl.lora_config(model, r=4, init_lora_weights=False))
    model.save_pretrained(folder)
    return model.eval()


def answer(model, processor, *items):
    inputs = processor.apply_chat_template(
        [turn(*items)], add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    return processor.decode(model.generate(**inputs, max_new_tokens=6)[0, -6:]).lstrip() + "\n"


@pytest.fixture
def ask(keenvl_command):
    return lambda *options: keenvl_command("ask", "describe", "--max-new-tokens", 6, *options)


@pytest.fixture
def smolvlm(tiny_of):
    return tiny_of("smolvlm")


def test_an_adapter_answers(ask, tiny, tmp_path):
    expected = answer(save_adapter(tiny, tmp_path), tiny.processor, "describe")
    assert expected != answer(tiny.model, tiny.processor, "describe")
    assert ask("--model", tmp_path)[:2] == (0, expected)


def test_a_base_model_that_has_moved(ask, smolvlm, tmp_path):
    expected = answer(save_adapter(smolvlm, tmp_path), smolvlm.processor, "describe")
    assert ask("--adapter", tmp_path)[:2] == (0, expected)
    settings = json.loads((tmp_path / "adapter_config.json").read_text())
    (tmp_path / "adapter_config.json").write_text(json.dumps(settings | {"base_model_name_or_path": "/gone"}))
    assert (
        f"/gone is not a folder with a config.json. It is the base model of {tmp_path}" in ask("--model", tmp_path)[2]
    )
    assert ask("--model", smolvlm.folder, "--adapter", tmp_path)[:2] == (0, expected)


def test_a_processor_saved_with_the_adapter_is_used(ask, smolvlm, tmp_path):
    model, processor = save_adapter(smolvlm, tmp_path), keenvl.AutoProcessor.from_pretrained(smolvlm.folder)
    processor.chat_template = processor.chat_template.replace("Assistant:", "The total is")
    processor.save_pretrained(tmp_path)
    assert (expected := answer(model, processor, "describe")) != answer(model, smolvlm.processor, "describe")
    assert ask("--model", tmp_path)[:2] == (0, expected)


def test_ocr_reads_again_after_more_training(keenvl_command, ernie, tmp_path):
    source, out, adapter = write(tmp_path / "page.png"), tmp_path / "out", tmp_path / "adapter"

    def read(*options):
        code, _, err = keenvl_command("ocr", source, "--out", out, "--max-new-tokens", 6, *options)
        assert code == 0
        return None if "finished earlier" in err else outputs(out)["page.md"]

    texts = [read("--model", ernie.folder)]
    for _ in range(2):
        save_adapter(ernie, adapter)
        texts.append(read("--model", adapter))
        assert read("--model", ernie.folder, "--adapter", adapter) is None
    assert len(set(texts) - {None}) == 3


def test_an_adapter_that_does_not_fit_gets_one_line(ask, smolvlm, tmp_path):
    save_adapter(smolvlm, good := tmp_path / "good")
    tensors = load_file(good / "adapter_model.safetensors")
    first, *others = tensors
    for name, changed in {
        "partial": {name: tensors[name] for name in others},
        "wider": tensors | {first: torch.zeros(4, 99)},
    }.items():
        save_file(changed, shutil.copytree(good, tmp_path / name) / "adapter_model.safetensors")
    (shutil.copytree(good, tmp_path / "cut") / "adapter_model.safetensors").write_bytes(b"\0" * 9)
    for options, cause in [
        (("--model", tmp_path / "partial"), "does not fit"),
        (("--model", tmp_path / "wider"), "Cannot put the adapter"),
        (("--model", tmp_path / "cut"), "adapter_model.safetensors is cut short"),
        (("--adapter", smolvlm.folder), "is not an adapter"),
        (("--model", good, "--adapter", good), "is an adapter too"),
    ]:
        code, out, err = ask(*options)
        assert (code, out) == (1, "")
        assert cause in err.splitlines()[-1]
