import copy
import warnings

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForImageTextToText

import keenvl
from tests.modeling.test_checkpoints import tensors_in
from tests.support.tiny import prompts

RANDOM = {"r": 3, "lora_alpha": 2, "init_lora_weights": False}


def trainable(model):
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def assert_same(ours, expected):
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("targets", [None, "all-linear", ["q_proj", "v_proj"]], ids=str)
def test_ordinary_configs_touch_neither_the_tower_nor_the_routers(tiny, targets):
    names = trainable(get_peft_model(tiny.load(), LoraConfig(target_modules=targets)))
    assert all(f".{tiny.model.model.decoder_name}.layers." in name and ".gate." not in name for name in names)
    assert sum("q_proj" in name for name in names) == 2 * 3


def test_leaving_the_experts_out_is_said_once(ernie):
    ids = torch.tensor([[5, 6, 7]])
    for config, expected in ((LoraConfig(), 1), (keenvl.lora_config(ernie.model), 0)):
        tuned = get_peft_model(ernie.load(), config).train()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(2):
                tuned(ids, labels=ids)
        assert sum("leaves out the routed experts" in str(warning.message) for warning in caught) == expected


@pytest.mark.parametrize(
    ("options", "parts"),
    [
        ({}, {"text_moe", "vision_moe"}),
        ({"experts": "text"}, {"text_moe"}),
        ({"experts": "vision", "projector": True}, {"vision_moe", "resampler_model"}),
        ({"experts": False, "vision": True}, {"vision_tower"}),
    ],
)
def test_lora_config_chooses_the_parts(ernie, options, parts):
    config = keenvl.lora_config(ernie.model, **options)
    assert type(config) is LoraConfig
    names = " ".join(trainable(get_peft_model(ernie.load(), config)))
    assert {part for part in ("text_moe", "vision_moe", "resampler_model", "vision_tower") if part in names} == parts


def test_lora_config_refuses_what_peft_cannot_do(ernie, tiny_of):
    with pytest.raises(ValueError, match="neither dropout nor DoRA"):
        keenvl.lora_config(ernie.model, lora_dropout=0.1)
    with pytest.raises(ValueError, match="no separate vision experts"):
        keenvl.lora_config(tiny_of("qwen3_vl_moe").model, experts="vision")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_losses_gradients_and_adapters_are_those_of_transformers_class(tiny, tmp_path, device):
    inputs = tiny.inputs(*prompts(tiny.family)["padded"])
    inputs["labels"] = inputs["input_ids"].masked_fill(inputs["attention_mask"].cumsum(1) <= 1, -100)
    get_peft_model(tiny.load(), keenvl.lora_config(tiny.model, **RANDOM)).save_pretrained(tmp_path / "ours")
    stock = PeftModel.from_pretrained(
        copy.deepcopy(tiny.stock), tmp_path / "ours", is_trainable=True, torch_device="cpu"
    )
    stock.save_pretrained(tmp_path / "stock")
    ours = PeftModel.from_pretrained(tiny.load(device_map=device), tmp_path / "stock", is_trainable=True).train()
    ours.activation_checkpointing_enable()

    results = []
    for model in (stock, ours):
        loss, weights = model(**inputs.to(model.device)).loss, trainable(model)
        gradients = torch.autograd.grad(loss, list(weights.values()))
        results.append((loss.cpu(), {name: gradient.cpu() for name, gradient in zip(weights, gradients, strict=True)}))
    assert_same(*results)


def test_disabling_switching_and_merging(tiny, tmp_path):
    inputs = tiny.inputs(*prompts(tiny.family)["pictures"])
    config = keenvl.lora_config(tiny.model, vision=True, projector=True, **RANDOM)
    tuned = get_peft_model(tiny.load(), config).eval()
    tuned.add_adapter("other", copy.deepcopy(config))
    first = tuned(**inputs).logits
    with tuned.disable_adapter():
        assert_same(tuned(**inputs).logits, tiny.model(**inputs).logits)
    tuned.set_adapter("other")
    assert not torch.allclose(tuned(**inputs).logits, first, atol=1e-2)
    tuned.save_pretrained(tmp_path / "adapters")
    assert_same(PeftModel.from_pretrained(tiny.load(), tmp_path / "adapters")(**inputs).logits, first)

    tuned.base_model.set_adapter(["default", "other"])
    both = tuned(**inputs).logits
    tuned.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert tensors_in(tmp_path / "merged").keys() == tensors_in(tiny.folder).keys()
    assert_same(AutoModelForImageTextToText.from_pretrained(tmp_path / "merged")(**inputs).logits, both)


@pytest.mark.parametrize(("family", "target"), [("smolvlm", "q_proj"), ("qwen3_vl", "linear_fc1"), ("ernie", "qkv")])
def test_an_adapter_on_transformers_tower_is_refused_by_name(tiny_of, tmp_path, family, target):
    tiny = tiny_of(family)
    get_peft_model(copy.deepcopy(tiny.stock), LoraConfig(target_modules=["v_proj", target])).save_pretrained(tmp_path)
    for load in (
        lambda model: PeftModel.from_pretrained(model, tmp_path),
        lambda model: model.load_adapter(str(tmp_path)),
    ):
        with pytest.raises(ValueError, match=r"vision_model|visual|Target module .*tower"):
            load(tiny.load())


def test_a_projector_trained_on_transformers_class_is_not_dropped(tiny_of, tmp_path):
    tiny, ways = tiny_of("lightonocr"), (PeftModel.from_pretrained, lambda model, name: model.load_adapter(name))
    for saved in ("vision_projection", "patch_merger"):
        config = LoraConfig(target_modules=".*language_model.*q_proj", modules_to_save=[saved])
        get_peft_model(copy.deepcopy(tiny.stock), config).save_pretrained(tmp_path / saved)
        for load in ways:
            with pytest.raises((ValueError, KeyError), match="vision_projection"):
                load(tiny.load(), str(tmp_path / saved))


def test_load_adapter_takes_dora_and_saved_modules(ernie, tmp_path):
    options = {"use_dora": True, "experts": False, "modules_to_save": ["lm_head"]}
    tuned, ids = get_peft_model(ernie.load(), keenvl.lora_config(ernie.model, **options)), torch.tensor([[5, 6, 7]])
    for weight in trainable(tuned).values():
        weight.data += torch.randn_like(weight) / 20
    tuned.save_pretrained(tmp_path)
    model = ernie.load()
    model.load_adapter(str(tmp_path))
    assert_same(model(ids).logits, tuned(ids).logits)


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{"target_modules": ["q_proj", "v_proj", "o_proj"], "experts": False}, {}], ids=str)
def test_graphs_follow_each_change_of_adapter(ernie, options):
    inputs, pair = ernie.inputs(*prompts("ernie")["pictures"]), []
    for device in ("cuda", "cpu"):
        torch.manual_seed(0)
        tuned = get_peft_model(ernie.load(), keenvl.lora_config(ernie.model, **RANDOM, **options))
        tuned.add_adapter("other", keenvl.lora_config(ernie.model, **RANDOM, **options))
        tuned.activation_checkpointing_enable()
        pair.append(tuned.to(device).eval())

    def check():
        settings = {"max_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True}
        assert_same(
            *(torch.stack(model.generate(**inputs.to(model.device), **settings).logits).cpu() for model in pair)
        )

    check()
    with pair[0].disable_adapter(), pair[1].disable_adapter():
        check()
    for change in (
        lambda model: model.set_adapter("other"),
        lambda model: [weight.data.mul_(0.5) for weight in trainable(model).values()],
        lambda model: model.merge_adapter(),
    ):
        for model in pair:
            change(model)
        check()
    assert pair[0].backends_used()["decoding"] == ["cuda_graph"]
