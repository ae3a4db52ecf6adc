import json
import shutil

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor

import keenvl
from keenvl.cli.bundle import bundle
from keenvl.integrations.families import FAMILIES
from keenvl.integrations.ours import is_ours
from tests.support.tiny import picture, turn, video


@pytest.fixture
def with_publishers_code(ernie, tmp_path):
    """The published files, with code that fails if it is ever run."""
    shutil.copytree(ernie.folder, tmp_path, dirs_exist_ok=True)
    for name in ("configuration", "modeling", "processing"):
        (tmp_path / f"{name}_ernie4_5_vl.py").write_text("raise SystemExit('the publisher\\'s code ran')")
    return tmp_path


def test_the_auto_classes_give_ours(tiny):
    assert is_ours(AutoConfig.from_pretrained(tiny.folder))
    assert is_ours(tiny.model)
    assert type(transformers.AutoModelForMultimodalLM.from_pretrained(tiny.folder)) is type(tiny.model)
    assert type(type(tiny.model).from_pretrained(tiny.folder).config) is type(tiny.model.config)


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.name)
def test_every_registry_holds_what_the_family_says(family):
    for config, model in family.models.items():
        assert transformers.CONFIG_MAPPING[config.model_type] is config
        assert transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[config] is model
        assert transformers.PROCESSOR_MAPPING[config] is family.processor
        causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(config, None)
        assert (causal is model) == (config in family.remote_code_configs)
    assert hasattr(transformers, family.stock_processor or family.processor.__name__)


@pytest.mark.parametrize("trust", [None, False, True])
@pytest.mark.parametrize(
    "auto", [AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor]
)
def test_the_publishers_code_never_runs(with_publishers_code, auto, trust):
    assert is_ours(auto.from_pretrained(with_publishers_code, trust_remote_code=trust))


def test_the_pipeline_does_not_run_the_publishers_code_either(with_publishers_code):
    assert is_ours(transformers.pipeline("image-text-to-text", with_publishers_code, trust_remote_code=True).processor)


def test_unregister_and_register(tiny_of):
    smolvlm = tiny_of("smolvlm")
    keenvl.unregister()
    try:
        keenvl.unregister()
        assert type(smolvlm.load()) is transformers.Idefics3ForConditionalGeneration
        assert type(transformers.pipeline("image-text-to-text", smolvlm.folder)) is transformers.ImageTextToTextPipeline
        with pytest.raises(ValueError, match="custom code"):
            AutoConfig.from_pretrained(tiny_of("ernie").folder, trust_remote_code=False)
    finally:
        keenvl.register()
    assert is_ours(smolvlm.load())


def test_a_real_mistral3_still_gets_transformers_class(tmp_path):
    transformers.Mistral3Config(architectures=["Mistral3ForConditionalGeneration"]).save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["model_type"] == "mistral3"
    config = AutoConfig.from_pretrained(tmp_path)
    assert type(config) is transformers.Mistral3Config
    with torch.device("meta"):
        assert type(AutoModelForImageTextToText.from_config(config)) is transformers.Mistral3ForConditionalGeneration


def test_the_script_on_ernies_model_card(ernie, with_publishers_code, tmp_path):
    picture(90, 60)["image"].save(tmp_path / "a.png")
    frames = video()["video"]
    frames[0].save(tmp_path / "b.gif", save_all=True, append_images=frames[1:], duration=500)
    content = [
        {"type": "text", "text": "Describe"},
        {"type": "image_url", "image_url": {"url": str(tmp_path / "a.png")}},
        {"type": "video_url", "video_url": {"url": str(tmp_path / "b.gif")}},
    ]
    messages = [turn(*content)]

    model = AutoModelForCausalLM.from_pretrained(with_publishers_code, trust_remote_code=True)
    processor = AutoProcessor.from_pretrained(with_publishers_code, trust_remote_code=True)
    processor.eval()
    model.add_image_preprocess(processor)
    text = processor.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    images, videos = processor.process_vision_info(messages)
    inputs = processor(text=[text], images=images, videos=videos, padding=True, return_tensors="pt")
    inputs = inputs.to(next(model.parameters()).device)
    ids = model.generate(inputs=inputs["input_ids"], **inputs, max_new_tokens=4, use_cache=False)

    expected = ernie.stock.generate(**ernie.for_stock(ernie.inputs(messages)), max_new_tokens=4)
    assert processor.decode(ids[0, -4:]) == processor.decode(expected[0, -4:])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_configs_as_windows_editors_save_them(ernie, tmp_path, encoding):
    ernie.model.save_pretrained(source := tmp_path / "source", max_shard_size="1MB")
    (source / "generation_config.json").write_text('{"eos_token_id": [7, 9]}')
    for name in ("config.json", "generation_config.json", "model.safetensors.index.json"):
        (source / name).write_text((source / name).read_text(), encoding=encoding, newline="\r\n")
    bundle(str(source), tmp_path / "bundle")
    for folder in (source, tmp_path / "bundle"):
        model, ids = AutoModelForImageTextToText.from_pretrained(folder), torch.tensor([[5, 6]])
        assert model.generation_config.eos_token_id == [7, 9]
        assert torch.equal(model(ids).logits, ernie.model(ids).logits)


def test_a_cut_index_is_named(ernie, tmp_path):
    ernie.model.save_pretrained(tmp_path, max_shard_size="1MB")
    index = tmp_path / "model.safetensors.index.json"
    index.write_bytes(index.read_bytes()[:100])
    with pytest.raises(OSError, match=r"index\.json is not a valid JSON file: .* line 6"):
        AutoModelForImageTextToText.from_pretrained(tmp_path)


def test_a_damaged_generation_config_is_not_taken_for_a_missing_one(ernie, tmp_path):
    shutil.copytree(ernie.folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [7, 9],}')
    with pytest.raises(OSError, match=r"generation_config\.json.* not a valid JSON"):
        AutoModelForImageTextToText.from_pretrained(tmp_path)
