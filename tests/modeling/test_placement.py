import copy
import math

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import BitsAndBytesConfig

import keenvl
from keenvl.integrations.families import model_classes
from keenvl.modeling.checkpoint import placement
from keenvl.modeling.checkpoint.options import settle_options
from keenvl.modeling.checkpoint.placement import GIB, Footprint, hit_rate, offload_experts, plan
from keenvl.modeling.checkpoint.quantizer import PackingConfig
from tests.configuration.test_published import ERNIE_28B, config_of
from tests.modeling.test_checkpoints import assert_same_tensors, tensors_in
from tests.modeling.test_quantization import SETTINGS, assert_same_answer
from tests.support.tiny import prompts


def ernie_28b(packing=None):
    config = config_of(ERNIE_28B)
    return model_classes()[type(config)].footprint(config, torch.bfloat16, packing)


def test_plans_for_the_28b_model():
    plain, packed = ernie_28b(), ernie_28b(PackingConfig("nf4", double_quant=True))
    assert plain.total == 58_816_290_304  # the published checkpoint's bytes
    assert plan(plain, [79 * GIB], math.inf).kind == plan(plain, [40 * GIB] * 2, 0).kind == "resident"
    assert plan(packed, [23 * GIB], 0).kind == "resident"
    assert plan(plain, [22 * GIB], 16 * GIB).kind == plan(plain, [5 * GIB], math.inf).kind == "layers"

    offloaded = plan(plain, [8 * GIB, 22 * GIB], math.inf)
    assert (offloaded.kind, offloaded.gpu) == ("experts", 1)
    left = 22 * GIB - plain.dense - plain.working - plain.largest_group - offloaded.slots * plain.slot
    assert 0 <= left < plain.slot


def test_a_model_that_cannot_fit_says_so_before_reading_weights(ernie, monkeypatch):
    monkeypatch.setattr("keenvl.modeling.checkpoint.reading.LazyParameter.__getitem__", pytest.fail)
    with pytest.raises(ValueError, match="between them. Quantise it, or pass an offload_folder"):  # noqa: RUF043
        ernie.load(device_map="auto", max_memory={"cpu": 1000})
    monkeypatch.setattr(placement, "free_bytes", lambda device: 1000)
    with pytest.raises(ValueError, match=r"The model needs .* on cpu"):
        ernie.load()


@pytest.mark.parametrize("is_limited", [False, True])
def test_memory_that_mps_shares_with_the_host_counts_once(ernie, monkeypatch, is_limited):
    def settle(free):
        monkeypatch.setattr("accelerate.utils.get_max_memory", lambda given: given or {"mps": free})
        monkeypatch.setattr("keenvl.modeling.checkpoint.options.free_bytes", lambda device: free)
        options = {"device_map": "auto", "max_memory": {"mps": free // 2} if is_limited else None}
        settle_options(type(ernie.model), ernie.folder, options)
        return sum(options["max_memory"].values())

    size = Footprint.of(ernie.model).total
    assert settle(size) == size
    with pytest.raises(ValueError, match="between them"):
        settle(size - 1)


def test_an_automatic_map_counts_quantised_sizes(ernie, tmp_path):
    options = {
        "device_map": "auto",
        "offload_folder": tmp_path,
        "max_memory": {"cpu": Footprint.of(ernie.model).total - 1},
    }
    assert "disk" in ernie.load(**options).hf_device_map.values()
    model = ernie.load(**options, quantization_config=BitsAndBytesConfig(load_in_4bit=True))
    assert not any(weight.is_meta for weight in model.parameters())


def test_a_tied_head_may_be_on_disk(tiny_of, tmp_path):
    tiny = tiny_of("gemma3")
    assert tiny.model.lm_head.weight is tiny.model.get_input_embeddings().weight
    model = tiny.load(device_map="auto", max_memory={"cpu": "300KB"}, offload_folder=tmp_path)
    assert model.lm_head.weight.is_meta
    assert_same_answer(model, tiny.model, {"input_ids": torch.tensor([[5, 6]])}, count=2)


def test_offloaded_experts_in_tritons_interpreter(tiny_of):
    if torch.cuda.is_available():
        pytest.skip("the tests below run it on the GPU")
    tiny = tiny_of("qwen3_vl_moe")
    model = tiny.load(attn_implementation="triton", experts_implementation="triton")
    offload_experts(model, 3, torch.device("cpu"))
    assert_same_answer(model, tiny.model, {"input_ids": torch.tensor([[5, 6]])}, count=2)
    with pytest.raises(ValueError, match="cannot take an adapter"):
        get_peft_model(model, keenvl.lora_config(model))
    with pytest.raises(ValueError, match="cannot be moved or cast"):
        model.half()
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.deepcopy(model)


@pytest.mark.gpu
class TestOnTheGpu:
    @staticmethod
    def load(tiny, slots, **options):
        footprint = Footprint.of(tiny.load(**options))
        room = footprint.dense + footprint.working + footprint.largest_group + slots * footprint.slot
        model = tiny.load(device_map="auto", max_memory={0: room}, dtype=torch.float32, **options)
        assert model.get_decoder().layers[2].mlp.groups[0].experts.cache.slots == slots
        return model

    @pytest.mark.parametrize(
        ("family", "slots", "name"), [("ernie", 4, None), ("ernie", 0, "int8"), ("qwen3_vl_moe", 2, "nf4-double")]
    )
    def test_offloaded_experts_give_the_tokens_of_a_plain_run(self, tiny_of, family, slots, name, tmp_path):
        tiny = tiny_of(family)
        options = {"quantization_config": BitsAndBytesConfig(**SETTINGS[name])} if name else {}
        model, plain = self.load(tiny, slots, **options), tiny.load(**options).cpu()
        for batch in ("pictures", "mixed", "text"):
            assert_same_answer(model, plain, tiny.inputs(*prompts(family)[batch]), count=12)
        assert model.backends_used()["decoding"] == ["cuda_graph"]
        assert not slots or 0 < hit_rate(model) < 1
        model.save_pretrained(tmp_path / "offloaded")
        plain.save_pretrained(tmp_path / "plain")
        assert_same_tensors(tensors_in(tmp_path / "offloaded"), tensors_in(tmp_path / "plain"))

    def test_attention_lora_trains_over_offloaded_experts(self, ernie):
        inputs, gradients = ernie.inputs(*prompts("ernie")["pictures"]).to("cuda"), []
        for model in (self.load(ernie, 2), ernie.load(device_map="cuda")):
            torch.manual_seed(0)
            tuned = get_peft_model(model, LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
            loss = tuned(**inputs, labels=inputs["input_ids"]).loss
            gradients.append(
                torch.autograd.grad(loss, [weight for weight in tuned.parameters() if weight.requires_grad])
            )
        torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-4)

    @pytest.mark.parametrize("family", ["ernie", "qwen3_vl"])
    def test_a_map_over_gpu_host_and_disk(self, tiny_of, family, tmp_path):
        tiny = tiny_of(family)
        places = {f"model.{name}": "cpu" for name, _ in tiny.model.model.named_children() if name != "language_model"}
        places |= {"lm_head": 0, "model.language_model.embed_tokens": "cpu", "model.language_model.norm": 0}
        places |= {f"model.language_model.layers.{index}": place for index, place in enumerate((0, "cpu", "disk"))}
        model = tiny.load(device_map=places, offload_folder=tmp_path)
        inputs = tiny.inputs(*prompts(family)["mixed"])
        assert torch.equal(model.generate(**inputs, max_new_tokens=5), tiny.model.generate(**inputs, max_new_tokens=5))
