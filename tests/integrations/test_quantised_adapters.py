import dataclasses

import peft
import pytest
import torch
from peft import IA3Config, LoHaConfig, LoraConfig, get_peft_model, get_peft_model_state_dict, inject_adapter_in_model
from safetensors.torch import load_file, save_file

from keenvl.integrations import quantised_adapters
from keenvl.integrations.quantised_adapters import METHODS
from tests.modeling.test_quantization import holding_rounded_weights, quantised

TARGETS = {"target_modules": ["q_proj", "o_proj"]}
SMALL = {"feedforward_modules": [], "total_step": 10, "n_frequency": 10, "vector_length": 8}
NEEDS = {"C3A": {"block_size": 8}, "ROAD": {"group_size": 8}, "POLY": {"task_type": "CAUSAL_LM"}}


def config_of(method, **options):
    kind = peft.PEFT_TYPE_TO_CONFIG_MAPPING[method]
    small = {it.name: SMALL[it.name] for it in dataclasses.fields(kind) if it.name in SMALL}
    return kind(**TARGETS | small | NEEDS.get(method, {}) | options)


def logits_and_gradients(base, config):
    torch.manual_seed(0)
    tuned = get_peft_model(base, config).eval()
    trained = [weight for weight in tuned.parameters() if weight.requires_grad]
    for weight in trained:  # most methods start as no change
        weight.data += 0.05 * torch.randn_like(weight)
    task = {"task_ids": torch.tensor([0])} if config.peft_type == "POLY" else {}
    logits = tuned(input_ids=torch.tensor([[5, 6, 7, 8]]), **task).logits
    return logits, torch.autograd.grad(logits.square().mean(), trained, materialize_grads=True)


@pytest.mark.parametrize(
    ("method", "options"),
    [(method, {}) for method in sorted(METHODS)] + [("LORA", {"init_lora_weights": it}) for it in ("gaussian", "nora")],
)
def test_a_method_that_is_taken_trains_as_over_the_dequantised_weights(ernie, method, options):
    model = quantised(ernie)
    expected = logits_and_gradients(holding_rounded_weights(ernie, model), config_of(method, **options))
    torch.testing.assert_close(logits_and_gradients(model, config_of(method, **options)), expected)


@pytest.mark.parametrize(
    ("method", "options", "named"),
    [
        ("LOHA", {}, "LOHA"),
        ("LOKR", {"target_modules": "all-linear"}, "LOKR"),
        ("UNILORA", {}, "UNILORA"),  # it would round its scales to bytes
        ("IA3", {"feedforward_modules": ["o_proj"]}, "feedforward_modules"),  # and this its inputs
        ("LN_TUNING", {"target_modules": ["self_attn"]}, "LN_TUNING"),  # which copies a block whole
        ("MISS", {"init_weights": "bat"}, "bat"),
        ("LORA", {"init_lora_weights": "pissa"}, "pissa"),
        ("LORA", {"velora_config": {}}, "VeLoRA"),
        (
            "LORA",
            {"target_modules": [], "target_parameters": ["experts.down_proj"], "init_lora_weights": "olora"},
            "olora",
        ),
    ],
)
def test_a_method_that_reads_the_weights_is_refused_before_the_model_changes(ernie, method, options, named):
    model = quantised(ernie)
    before = list(model.modules())
    with pytest.raises(ValueError, match=f"{named}.* does not work over quantised weights"):
        get_peft_model(model, config_of(method, **options))
    assert list(model.modules()) == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"modules_to_save": ["k_proj"]}, r"modules_to_save cannot train \S+0.self_attn.k_proj, "),
        ({"modules_to_save": ["lm_head", "mlp"]}, r"modules_to_save cannot train \S+0.mlp, "),
        ({"target_parameters": ["k_proj.weight"]}, r"0.self_attn.k_proj.weight. Name its layer in target_modules"),
    ],
)
def test_lora_options_that_need_a_layers_floats_name_it(ernie, options, message):
    model = quantised(ernie)
    before = list(model.modules())
    with pytest.raises(ValueError, match=message):
        get_peft_model(model, config_of("LORA", **options))
    assert list(model.modules()) == before


def test_targets_that_come_from_a_state_dict_are_the_ones_checked(ernie):
    def inject(stored_target, configured_target):
        stored = inject_adapter_in_model(LoHaConfig(target_modules=[stored_target]), ernie.load())
        config = LoHaConfig(target_modules=[configured_target])
        return inject_adapter_in_model(config, quantised(ernie), state_dict=get_peft_model_state_dict(stored))

    with pytest.raises(ValueError, match="LOHA does not work"):
        inject("q_proj", "lm_head")
    with pytest.warns(RuntimeWarning, match="inconsistency"):
        assert isinstance(inject("lm_head", "q_proj").lm_head, peft.tuners.loha.LoHaLayer)


def test_the_model_is_walked_once_however_many_targets_there_are(ernie, monkeypatch):
    walks, walk = [], quantised_adapters.packings_of
    monkeypatch.setattr(quantised_adapters, "packings_of", lambda model: walks.append(model) or walk(model))
    tuned = get_peft_model(ernie.load(), LoraConfig(**TARGETS, use_dora=True))
    assert len(tuned.targeted_module_names) > len(walks) == 1


def test_a_model_inside_a_users_own_is_checked_too(ernie):
    with pytest.raises(ValueError, match="DoRA does not work"):
        get_peft_model(torch.nn.Sequential(quantised(ernie)), LoraConfig(**TARGETS, use_dora=True))


@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.parametrize("fault", ["DoRA", "stored DoRA", "a norm", "a stray weight", "a misshapen weight"])
def test_a_refused_adapter_leaves_no_trace_and_may_be_tried_again(ernie, tmp_path, is_first, fault):
    model, ids = quantised(ernie), torch.arange(20, 26)[None]
    config = LoraConfig(**TARGETS, use_dora="DoRA" in fault, init_lora_weights=False)
    get_peft_model(ernie.load(), config).save_pretrained(tmp_path)
    weights = load_file(file := tmp_path / "adapter_model.safetensors")
    if fault == "a norm":
        config.target_modules = {"q_proj", "post_attention_layernorm"}
    elif "weight" in fault:
        name = max(weights).replace("q_proj", "z_proj") if "stray" in fault else max(weights)
        save_file(weights | {name: torch.zeros(3, 3)}, file)
    if not is_first:
        model.add_adapter(LoraConfig(target_modules=["q_proj"], init_lora_weights=False))

    def describe():
        return model(ids).logits.tolist(), {name: it.requires_grad for name, it in model.named_parameters()}

    before = describe()
    with pytest.raises((ValueError, RuntimeError)):
        model.add_adapter(config, "new") if fault in ("DoRA", "a norm") else model.load_adapter(str(tmp_path), "new")
    assert describe() == before
    with pytest.raises(ValueError, match="'new'"):
        model.generate_batch([[20, 21]], adapter="new")
    model.save_pretrained(tmp_path / "saved")
    assert (tmp_path / "saved" / "config.json").exists() == is_first
    model.add_adapter(LoraConfig(**TARGETS), "new")
    assert model.active_adapters() == ["new"]


def test_a_layer_that_is_adapted_already_is_checked_too(ernie):
    tuned = get_peft_model(quantised(ernie), LoraConfig(**TARGETS))
    with pytest.raises(ValueError, match="DoRA does not work"):
        tuned.add_adapter("second", LoraConfig(**TARGETS, use_dora=True))


@pytest.mark.parametrize(
    "config",
    [
        LoHaConfig(target_modules=["lm_head"]),
        LoraConfig(**TARGETS, modules_to_save=["lm_head", "norm"]),
        IA3Config(target_modules=["q_proj", "lm_head"], feedforward_modules=["lm_head"]),
    ],
)
def test_a_quantised_models_float_layers_take_any_method(ernie, config):
    model = quantised(ernie)
    expected = logits_and_gradients(holding_rounded_weights(ernie, model), dataclasses.replace(config))
    torch.testing.assert_close(logits_and_gradients(model, dataclasses.replace(config)), expected)
