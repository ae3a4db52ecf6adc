import json

import pytest
import torch
from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
from transformers import AutoModelForImageTextToText, BitsAndBytesConfig, GPTQConfig

import keenvl
from keenvl.kernels.packing import Packed, unpack
from keenvl.modeling.checkpoint.quantizer import packings_of
from keenvl.quantization.blockwise import pack
from tests.modeling.test_checkpoints import assert_same_tensors, config_in, edited, tensors_in
from tests.support.tiny import picture, prompts, turn

SETTINGS = {
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
    "nf4-double": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "fp4": {"load_in_4bit": True},
    "fp4-double": {"load_in_4bit": True, "bnb_4bit_use_double_quant": True},
    "int8": {"load_in_8bit": True},
}


def quantised(tiny, name="nf4-double", device_map="cpu", **options):
    return tiny.load(quantization_config=BitsAndBytesConfig(**SETTINGS[name]), device_map=device_map, **options)


@torch.no_grad()
def holding_rounded_weights(tiny, model):
    """A float model whose weights have been through the same quantisation, on the same device."""
    plain = tiny.load()
    for name, packing in packings_of(model).items():
        weight = plain.get_parameter(name)
        weight.copy_(unpack(Packed(pack(weight.to(model.device), packing), packing)))
    return plain


def assert_same_answer(model, plain, inputs, count=4):
    options = {"max_new_tokens": count, "output_logits": True, "return_dict_in_generate": True}
    ours = model.generate(**{name: x.to(model.device) for name, x in inputs.items()}, **options)
    expected = plain.generate(**inputs, **options)
    torch.testing.assert_close(torch.stack(ours.logits).cpu(), torch.stack(expected.logits), atol=1e-4, rtol=0)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", SETTINGS)
def test_output_is_that_of_the_dequantised_weights(ernie, name, device):
    model = quantised(ernie, name, device)
    plain = holding_rounded_weights(ernie, model)
    for batch in ("pictures", "mixed"):
        assert_same_answer(model, plain, ernie.inputs(*prompts("ernie")[batch]))
    assert_same_answer(model, plain, ernie.inputs(*[[turn(picture(60, 60, seed))] for seed in range(6)]))
    assert model.backends_used()["decoding"] == ["cuda_graph" if device == "cuda" else "eager"]


def test_only_the_decoders_matrices_are_quantised_and_they_save_exactly(tiny, tmp_path):
    model, inputs = quantised(tiny), tiny.inputs(*prompts(tiny.family)["padded"])
    packed = {name for name, weight in model.named_parameters() if weight.dtype == torch.uint8}
    in_layers = [name for name, _ in model.named_parameters() if "_model.layers." in name]
    assert packed == {name for name in in_layers if "_proj" in name or "per_layer_input_gate" in name}
    assert_same_answer(model, holding_rounded_weights(tiny, model), inputs)

    model.save_pretrained(tmp_path, max_shard_size="200KB")
    again = AutoModelForImageTextToText.from_pretrained(tmp_path, device_map="cpu")
    assert_same_tensors(again.state_dict(), model.state_dict())
    assert torch.equal(again(**inputs).logits, model(**inputs).logits)
    assert config_in(tmp_path)["quantization_config"] == {
        "quant_method": "keenvl",
        "format_version": 1,
        "weights": "nf4",
        "double_quant": True,
        "skip_modules": [],
    }


def test_skipped_modules_and_dequantising(ernie, tmp_path):
    settings = BitsAndBytesConfig(load_in_8bit=True, llm_int8_skip_modules=["q_proj", "vision_moe.experts"])
    model, inputs = ernie.load(quantization_config=settings, device_map="cpu"), ernie.inputs([turn(picture(60, 60))])
    assert not [name for name in packings_of(model) if "q_proj" in name or "vision_moe" in name]
    before = model(**inputs).logits
    model.dequantize().save_pretrained(tmp_path)
    assert tensors_in(tmp_path).keys() == tensors_in(ernie.folder).keys()
    torch.testing.assert_close(AutoModelForImageTextToText.from_pretrained(tmp_path)(**inputs).logits, before)


def test_quantised_layers_can_lie_on_disk(ernie, tmp_path):
    places = {"model.vision_tower": "cpu", "model.resampler_model": "cpu", "lm_head": "cpu"}
    places |= {f"model.language_model.{name}": "cpu" for name in ("embed_tokens", "norm", "layers.0")}
    places |= {f"model.language_model.layers.{index}": "disk" for index in (1, 2)}
    model = quantised(ernie, device_map=places, offload_folder=tmp_path)
    assert_same_answer(model, quantised(ernie), ernie.inputs(*prompts("ernie")["padded"]))


def test_qlora_matches_lora_on_the_dequantised_weights_and_merges_to_floats(ernie, tmp_path):
    model, inputs = quantised(ernie), ernie.inputs(*prompts("ernie")["pictures"])
    plain = holding_rounded_weights(ernie, model)
    model = prepare_model_for_kbit_training(model)
    assert model.get_decoder().layers[1].mlp.text_moe.experts.down_proj.dtype == torch.uint8

    results = []
    for base in (model, plain):
        torch.manual_seed(0)
        tuned = get_peft_model(base, keenvl.lora_config(base, r=4, init_lora_weights=False)).train()
        loss = tuned(**inputs, labels=inputs["input_ids"]).loss
        results.append(
            (loss, torch.autograd.grad(loss, [weight for weight in tuned.parameters() if weight.requires_grad]))
        )
        tuned.eval().merge_and_unload().save_pretrained(tmp_path / str(len(results)))
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(tensors_in(tmp_path / "1"), tensors_in(tmp_path / "2"))
    assert config_in(tmp_path / "1") == config_in(tmp_path / "2")


def test_a_model_prepared_for_kbit_training_runs_after_merging(ernie):
    model, ids = prepare_model_for_kbit_training(quantised(ernie, dtype=torch.bfloat16)), torch.tensor([[5, 6, 7]])
    with pytest.raises(ValueError, match="DoRA does not work"):
        keenvl.lora_config(model, experts=False, use_dora=True)
    with pytest.raises(ValueError, match="DoRA does not work"):
        get_peft_model(quantised(ernie), LoraConfig(target_modules=["q_proj"], use_dora=True))
    tuned = get_peft_model(model, keenvl.lora_config(model)).eval()
    before = tuned(ids).logits
    assert (tuned.merge_and_unload()(ids).logits - before).norm() < 2**-5 * before.norm()  # bfloat16's rounding


def test_merging_attention_alone_saves_every_weight_as_floats(ernie, tmp_path):
    tuned = get_peft_model(quantised(ernie), LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    ids = torch.tensor([[5, 6, 7]])
    before = tuned(ids).logits
    tuned.merge_and_unload(safe_merge=True).save_pretrained(tmp_path)
    assert tensors_in(tmp_path).keys() == tensors_in(ernie.folder).keys()
    after = AutoModelForImageTextToText.from_pretrained(tmp_path)(ids).logits
    torch.testing.assert_close(after, before, atol=1e-4, rtol=0)


def test_other_quantisers_are_left_to_transformers(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(type(tiny.stock), "from_pretrained", lambda source, **given: given)
    for settings, reason in [
        (GPTQConfig.__new__(GPTQConfig), "BitsAndBytesConfig"),
        (BitsAndBytesConfig(load_in_8bit=True, llm_int8_has_fp16_weight=True), "llm_int8_has_fp16_weight"),
    ]:
        with pytest.warns(UserWarning, match=f"{reason}.*Using transformers'"):
            assert type(tiny.load(quantization_config=settings)["quantization_config"]) is type(settings)

    theirs = json.loads(BitsAndBytesConfig(load_in_8bit=True).to_json_string(use_diff=False))
    with pytest.warns(UserWarning, match="bitsandbytes saved with 4 bits.*Using transformers'"):
        given = AutoModelForImageTextToText.from_pretrained(edited(tiny, tmp_path, quantization_config=theirs))
    assert (type(given["config"]), given["config"].quantization_config) == (type(tiny.stock.config), theirs)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ.*does not read ModelOpt"),
        ({"quant_method": "keenvl", "format_version": 3, "weights": "nf4"}, "needs a newer keenvl"),
    ],
)
def test_what_no_class_would_read_rightly_is_refused(ernie, tmp_path, settings, message):
    with pytest.raises(ValueError, match=message):
        AutoModelForImageTextToText.from_pretrained(edited(ernie, tmp_path, quantization_config=settings))
