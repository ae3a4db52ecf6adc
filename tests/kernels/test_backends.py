"""The choice of back end, with a local folder standing in for the kernels hub."""

import json
import warnings
from unittest import mock

import pytest
import torch
from peft import get_peft_model
from transformers import BitsAndBytesConfig
from transformers.integrations import hub_kernels, moe, sonicmoe
from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS

import keenvl
from keenvl.kernels.backends import Backends
from keenvl.kernels.operands import ExpertWeights, LowRank
from keenvl.modeling.checkpoint.options import settle_options
from keenvl.modeling.checkpoint.placement import Footprint
from keenvl.modeling.layers import experts_backends
from tests.support.tiny import prompts

# SonicMoE's interface, computed one pick at a time.
STAND_IN = """
import types, torch
enums = types.SimpleNamespace(ActivationType=types.SimpleNamespace(SWIGLU="swiglu"))

def moe_general_routing_inputs(x, scores, tokens, experts, w1, b1, w2, b2, E, activation_type, concat_layout, **rest):
    assert concat_layout and activation_type == "swiglu" and tokens.dtype == experts.dtype == torch.int32
    out = torch.zeros_like(x)
    for score, token, expert in zip(scores, tokens, experts):
        if expert < E:
            gate, up = (w1[..., expert] @ x[token]).chunk(2)
            out[token] += score * (w2[..., expert] @ (torch.nn.functional.silu(gate) * up))
    return out, None
"""


@pytest.fixture
def kernel_folder(tmp_path, monkeypatch):
    """As on a GPU that passes transformers' checks. The folder is empty, so the kernel does not load."""
    monkeypatch.setenv("LOCAL_KERNELS", f"kernels-community/sonic-moe={tmp_path}")
    monkeypatch.setattr(sonicmoe, "_SONICMOE", None)
    monkeypatch.setitem(hub_kernels._KERNEL_MODULE_MAPPING, "sonic-moe", None)
    for module in (sonicmoe, experts_backends):
        monkeypatch.setattr(module, "is_sonicmoe_loadable", lambda raise_error: True)
    may_take_hub = Backends.may_take_hub
    monkeypatch.setattr(Backends, "may_take_hub", lambda self, device: may_take_hub(self, torch.device("cuda")))
    monkeypatch.setattr(experts_backends, "_suits_hub", lambda x, weights: len(x) > 20)
    return tmp_path


@pytest.fixture
def local_kernel(kernel_folder):
    build = kernel_folder / "build" / "torch-universal"
    build.mkdir(parents=True)
    (build / "__init__.py").write_text(STAND_IN)
    metadata = {"name": "stand-in", "id": "_stand_in_0", "version": 4, "license": "Apache-2.0"}
    (build / "metadata.json").write_text(json.dumps(metadata | {"python-depends": [], "backend": {"type": "cpu"}}))


@torch.no_grad()
def experts_that_ran(ernie, prompt="pictures", **options):
    model, inputs = ernie.load(**options), ernie.inputs(*prompts("ernie")[prompt])
    torch.testing.assert_close(model(**inputs).logits, ernie.stock(**inputs).logits, atol=1e-4, rtol=0)
    return model.backends_used()["experts"]


def test_the_hub_kernel_runs_only_if_asked_for_and_where_it_suits(ernie, local_kernel):
    assert experts_that_ran(ernie) == experts_that_ran(ernie, use_kernels=False) == ["torch"]
    assert experts_that_ran(ernie, use_kernels=True) == ["hub"]
    assert experts_that_ran(ernie, "text", use_kernels=True) == ["torch"]


def test_a_named_back_end_is_the_one_that_runs(ernie, local_kernel):
    assert experts_that_ran(ernie, "text", experts_implementation="sonicmoe") == ["hub"]
    assert experts_that_ran(ernie, experts_implementation="eager", use_kernels=True) == ["torch"]


def test_a_hub_kernel_that_cannot_load_is_passed_over_unless_named(ernie, kernel_folder):
    with pytest.warns(UserWarning, match="stay on keenvl's own kernels.*sonic-moe") as notices:
        assert experts_that_ran(ernie, use_kernels=True) == ["torch"]
    assert len(notices) == 1
    with pytest.raises(ImportError, match="kernels-community/sonic-moe"):
        experts_that_ran(ernie, experts_implementation="sonicmoe")


def test_transformers_checks_the_versions(ernie, monkeypatch):
    monkeypatch.setattr(sonicmoe, "torch", mock.Mock(wraps=torch))
    sonicmoe.torch.cuda = mock.Mock(is_available=lambda: True, get_device_capability=lambda: (9, 0))
    monkeypatch.setattr(sonicmoe, "SONICMOE_DEPENDENCIES", {"numpy": "999"})
    with pytest.warns(UserWarning, match="stay on keenvl's own kernels.*`numpy` >= 999"):
        assert experts_that_ran(ernie, use_kernels=True) == ["torch"]
    with pytest.raises(ImportError, match="`numpy` >= 999"):
        experts_that_ran(ernie, experts_implementation="sonicmoe")


def test_which_experts_suit_the_hub_kernel():
    def suits(tokens, width, dtype=torch.bfloat16, lora=None):
        weights = ExpertWeights(torch.empty(2, 2 * width, 128), torch.empty(2, 128, width, dtype=dtype), lora)
        return experts_backends._suits_hub(torch.empty(tokens, 128, dtype=dtype), weights)

    lora = LowRank(torch.empty(2, 4, 128), torch.empty(2, 128, 4), 1.0)
    assert suits(512, 64)
    assert not any([suits(511, 64), suits(512, 40), suits(512, 64, torch.float32), suits(512, 64, lora=lora)])


@pytest.mark.parametrize("name", sorted({"eager", *moe.ALL_EXPERTS_FUNCTIONS, *ALL_FP8_EXPERTS_FUNCTIONS}))
def test_every_name_of_transformers_loads(tiny, name):
    with warnings.catch_warnings(record=True) as notices:
        warnings.simplefilter("always")
        model = tiny.load(experts_implementation=name)
    is_replaced = name in experts_backends.REPLACED_NAMES and model.model.decoder.spec.has_experts
    is_replaced &= torch.cuda.is_available() or name not in experts_backends.TORCH_FUNCTIONS
    assert sum(f"in place of {name!r}" in str(notice.message) for notice in notices) == is_replaced
    assert model.get_experts_implementation()["text_config"] == name


@pytest.mark.filterwarnings("ignore:keenvl runs its own")
def test_a_name_for_the_sub_config(ernie):
    assert experts_that_ran(ernie, experts_implementation="grouped_mm") == ["grouped_mm"]
    model = ernie.load(experts_implementation={"text_config": "eager"})
    before = model.get_experts_implementation()
    for name, backend in [("triton", "triton"), ({"vision_config": "eager"}, "triton"), (before, "torch")]:
        model.set_experts_implementation(name)
        assert model.model.backends.experts == backend


@pytest.mark.parametrize("function", [moe.grouped_mm_experts_forward, moe.batched_mm_experts_forward])
def test_a_registered_function_runs_with_quantised_experts_and_their_lora(ernie, monkeypatch, function):
    monkeypatch.setitem(moe.ExpertsInterface._global_mapping, "mine", function)
    model = ernie.load(quantization_config=BitsAndBytesConfig(load_in_4bit=True))
    model = get_peft_model(model, keenvl.lora_config(model, r=4, lora_alpha=2, init_lora_weights=False))
    inputs, results = ernie.inputs(*prompts("ernie")["pictures"]), []
    for name in ("eager", "mine"):
        model.set_experts_implementation(name)
        loss = model(**inputs, labels=inputs["input_ids"]).loss
        results.append([loss, *torch.autograd.grad(loss, [it for it in model.parameters() if it.requires_grad])])
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-4)
    assert model.backends_used()["experts"] == ["mine", "torch"]


def test_experts_are_offloaded_one_by_one_only_on_triton(ernie, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr("keenvl.modeling.checkpoint.options.triton_runs_on", lambda device: True)
    footprint = Footprint.of(ernie.model)
    room = {0: footprint.dense + footprint.working + footprint.largest_group}
    for name, offloads in [(None, True), ("grouped_mm", True), ("eager", False), ({"text_config": "sonicmoe"}, False)]:
        options = {"device_map": "auto", "max_memory": room, "experts_implementation": name, "dtype": torch.float32}
        assert (settle_options(type(ernie.model), ernie.folder, options).placement is not None) == offloads


def test_triton_is_not_swapped_silently(ernie, monkeypatch):
    model = ernie.load(attn_implementation="triton")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(RuntimeError, match="the model is on cpu"):
        model.generate(torch.tensor([[5]]), max_new_tokens=1)


def test_other_names(ernie):
    with pytest.raises(ValueError, match="experts_implementation must be one of"):
        ernie.load(experts_implementation="grouped")
    with pytest.warns(UserWarning, match="its own flash attention"):
        ernie.load(attn_implementation="flash_attention_2")
