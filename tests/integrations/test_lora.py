import copy
import warnings

import pytest
import torch
from peft import AutoPeftModel, LoraConfig, PeftModel, PrefixTuningConfig, PromptTuningConfig, get_peft_model
from transformers import AutoModelForImageTextToText

import keenvl
from tests.modeling.test_checkpoints import tensors_in
from tests.support.tiny import VIDEO_FAMILIES, prompts

RANDOM = {"r": 3, "lora_alpha": 2, "init_lora_weights": False}


def trainable(model):
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def assert_same(ours, expected):
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("targets", [None, "all-linear", ["q_proj", "v_proj"]], ids=str)
def test_ordinary_configs_touch_neither_the_tower_nor_the_routers(tiny, targets):
    names = trainable(get_peft_model(tiny.load(), LoraConfig(target_modules=targets)))
    assert all(f".{tiny.model.model.decoder_name}." in name for name in names)
    assert not any(".gate." in name or ".router." in name for name in names)
    attending = [layer for layer in tiny.model.get_decoder().layers if hasattr(layer, "self_attn")]
    assert sum("q_proj" in name for name in names) == 2 * len(attending)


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
    torch.manual_seed(1)  # some seeds leave two experts within a rounding error of each other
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


def _through_transformers(model, folder):
    model.load_adapter(str(folder))
    return model


def _into_a_new_adapter(model, folder):
    """As `Trainer` resumes."""
    tuned = get_peft_model(model, LoraConfig.from_pretrained(folder)).eval()
    tuned.load_adapter(str(folder), "default")
    return tuned


@pytest.mark.filterwarnings("error:.*(missing adapter keys|no modules were excluded)")
@pytest.mark.parametrize("targets", ["all-linear", ["q_proj", "v_proj"]], ids=str)
def test_transformers_adapters_load_whole_and_save_again(tiny, tmp_path, targets):
    inputs = tiny.inputs(*prompts(tiny.family)["pictures"])
    if tiny.family.startswith("gemma4") and targets != "all-linear":  # PEFT cannot adapt its tower's q_proj
        targets = r".*language_model.*\.[qv]_proj"
    projectors = {"ernie": "resampler_model", "smolvlm": "connector", "lightonocr": "vision_projection"}
    saved = None if targets == "all-linear" else [projectors.get(tiny.family, "merger")]
    config = LoraConfig(target_modules=targets, modules_to_save=saved, alpha_pattern={"v_proj": 5}, **RANDOM)
    stock = get_peft_model(copy.deepcopy(tiny.stock), config).eval()
    for weight in trainable(stock).values():
        weight.data += torch.randn_like(weight) / 50
    stock.save_pretrained(tmp_path / "stock")
    expected = stock(**inputs).logits

    for load in (_through_transformers, _into_a_new_adapter, PeftModel.from_pretrained):
        assert_same((ours := load(tiny.load(), tmp_path / "stock"))(**inputs).logits, expected)
    assert not trainable(ours)
    ours.save_pretrained(tmp_path / "ours")
    assert_same(PeftModel.from_pretrained(copy.deepcopy(tiny.stock), tmp_path / "ours")(**inputs).logits, expected)
    resumed = PeftModel.from_pretrained(tiny.load(), tmp_path / "stock", is_trainable=True)
    assert trainable(resumed).keys() == trainable(stock).keys()


@pytest.mark.filterwarnings("error:.*missing adapter keys")
@pytest.mark.parametrize("kind", ["shared names", "everywhere"])
def test_our_adapters_give_the_same_on_transformers_class(tiny, tmp_path, kind):
    inputs, model = tiny.inputs(*prompts(tiny.family)["pictures"]), tiny.load()
    config = LoraConfig(target_modules=["q_proj", "v_proj"], exclude_modules=["0.self_attn.v_proj"], **RANDOM)
    if kind == "everywhere":
        config = keenvl.lora_config(model, vision=True, projector=True, **RANDOM)
    tuned = get_peft_model(model, config).eval()
    tuned.save_pretrained(tmp_path)
    assert "keenvl" not in (tmp_path / "adapter_config.json").read_text().replace(str(tiny.folder), "")
    expected = tuned(**inputs).logits
    assert_same(PeftModel.from_pretrained(copy.deepcopy(tiny.stock), tmp_path)(**inputs).logits, expected)
    for options in ({}, {"import_allowlist": ["keenvl"]}):
        found = AutoPeftModel.from_pretrained(str(tmp_path), **options)
        assert type(found.get_base_model()) is type(model)
        assert_same(found(**inputs).logits, expected)


def test_a_name_that_only_the_tower_has_adapts_it(tiny):
    names = dict.fromkeys(("smolvlm", "smolvlm2", "gemma3"), "out_proj") | {"lightonocr": "attention.q_proj"}
    names["gemma4"] = "input_proj"
    name = names.get(tiny.family.partition("_")[0], "qkv")
    tuned = get_peft_model(tiny.load(), LoraConfig(target_modules=["q_proj", name], lora_dropout=0.1, use_dora=True))
    in_tower = [it for it in trainable(tuned) if tiny.model.model.decoder_name not in it]
    assert in_tower and all(f".{name}." in it for it in in_tower)
    tuned(**tiny.inputs(*prompts(tiny.family)["pictures"])).logits.sum().backward()
    assert all(trainable(tuned)[it].grad.any() for it in in_tower if "lora_B" in it)


def test_a_second_adapter_on_the_tower_leaves_the_first_active(tiny_of, tmp_path):
    tiny = tiny_of("smolvlm")
    inputs, config = tiny.inputs(*prompts("smolvlm")["pictures"]), LoraConfig(target_modules=["q_proj"], **RANDOM)
    stock = get_peft_model(copy.deepcopy(tiny.stock), copy.deepcopy(config)).eval()
    stock.save_pretrained(tmp_path)
    tuned = get_peft_model(tiny.load(), config).eval()
    first, before = tuned(**inputs).logits, trainable(tuned).keys()
    tuned.load_adapter(str(tmp_path), "second")
    assert_same(tuned(**inputs).logits, first)
    assert trainable(tuned).keys() == before
    tuned.set_adapter("second")
    assert_same(tuned(**inputs).logits, stock(**inputs).logits)


@pytest.mark.parametrize("family", ["smolvlm", "lightonocr"])
@pytest.mark.parametrize("way", ["state dict", "combined", "same config"])
def test_a_tower_adapter_stays_whole_however_it_is_copied(tiny_of, tmp_path, family, way):
    tiny = tiny_of(family)
    inputs, config = tiny.inputs(*prompts(family)["pictures"]), LoraConfig(target_modules=["q_proj"], **RANDOM)
    stock = get_peft_model(copy.deepcopy(tiny.stock), copy.deepcopy(config)).eval()
    stock.save_pretrained(tmp_path)
    tuned = get_peft_model(tiny.load(), config).eval()
    if way == "state dict":
        tuned.load_state_dict(stock.state_dict())
    else:
        tuned.load_adapter(str(tmp_path), "stored")
        if way == "combined":
            tuned.add_weighted_adapter(["default", "stored"], [0, 1], "copy", "cat")
        else:  # as TRL makes a reference
            tuned.add_adapter("copy", tuned.peft_config["stored"])
            for name, weight in tuned.named_parameters():
                if ".stored." in name:
                    tuned.get_parameter(name.replace(".stored.", ".copy.")).data.copy_(weight)
        tuned.set_adapter("copy")
    assert_same(tuned.eval()(**inputs).logits, stock(**inputs).logits)
    assert tuned.active_peft_config.exclude_modules is None


def test_a_position_table_takes_an_adapter(tiny_of, tmp_path):
    tiny = tiny_of("qwen3_vl")
    inputs = tiny.inputs(*prompts(tiny.family)["pictures"])
    stock = get_peft_model(copy.deepcopy(tiny.stock), LoraConfig(target_modules=["pos_embed"])).eval()
    for weight in trainable(stock).values():
        weight.data.normal_(std=0.3)
    stock.save_pretrained(tmp_path)
    assert_same(PeftModel.from_pretrained(tiny.load(), tmp_path)(**inputs).logits, stock(**inputs).logits)


def test_weights_that_fit_nowhere_are_refused_by_name(ernie, tmp_path):
    get_peft_model(copy.deepcopy(ernie.stock), LoraConfig(target_modules=["v_proj", "qkv"])).save_pretrained(tmp_path)
    LoraConfig(target_modules=["v_proj"]).save_pretrained(tmp_path)
    for load in (PeftModel.from_pretrained, _through_transformers):
        with pytest.raises(ValueError, match=r"vision_tower\.blocks\.0\.attn\.qkv"):
            load(ernie.load(), tmp_path)


@pytest.mark.parametrize("kind", [PromptTuningConfig, PrefixTuningConfig])
@pytest.mark.parametrize("beams", [1, 2])
def test_prompt_and_prefix_tuning(tiny, tmp_path, kind, beams):
    """transformers' own classes with positions in three dimensions take pictures under neither."""
    if tiny.family.startswith("gemma4") and (kind is PrefixTuningConfig or tiny.family == "gemma4_e"):
        pytest.skip("PEFT gives only some of its layers a prefix, and no per-layer inputs to a prompt")
    if tiny.is_recurrent and kind is PrefixTuningConfig:
        pytest.skip("a prefix is keys and values, which a recurrent layer has none of")
    name = "text" if tiny.family in VIDEO_FAMILIES else "pictures"
    inputs = tiny.inputs(*prompts(tiny.family)[name])
    plain = {key: value for key, value in inputs.items() if "token_type" not in key}
    config = kind(task_type="CAUSAL_LM", num_virtual_tokens=3)
    stock = get_peft_model(copy.deepcopy(tiny.stock), config).eval()
    stock.base_model.model.rope_deltas = None  # of another test's last call
    stock.save_pretrained(tmp_path)
    ours = get_peft_model(tiny.load(), copy.deepcopy(config)).eval()
    ours.load_adapter(str(tmp_path), "default", is_trainable=True)

    pictures = tiny.inputs(*prompts(tiny.family)["pictures"])
    out = ours.generate(**pictures, max_new_tokens=2, output_logits=True, return_dict_in_generate=True)
    assert_same(out.logits[0][0], ours(**pictures).logits[0, -1])

    losses = [model(**given, labels=inputs["input_ids"]).loss for model, given in ((ours, inputs), (stock, plain))]
    assert_same(*losses)
    assert_same(
        *(
            torch.autograd.grad(loss, list(trainable(it).values()))
            for loss, it in zip(losses, (ours, stock), strict=True)
        )
    )
    options = {"max_new_tokens": 4, "num_beams": beams}
    assert ours.generate(**inputs, **options).tolist() == stock.generate(**plain, **options).tolist()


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


def test_saving_keeps_the_model_card_and_leaves_no_older_weights(ernie, tmp_path):
    model = get_peft_model(ernie.load(), LoraConfig(r=2))
    (tmp_path / "README.md").write_text("My notes.")
    model.save_pretrained(tmp_path)
    model.save_pretrained(tmp_path, safe_serialization=False)
    assert {file.name for file in tmp_path.iterdir()} == {"README.md", "adapter_config.json", "adapter_model.bin"}
    assert "My notes." in (card := (tmp_path / "README.md").read_text()) and "library_name: peft" in card
