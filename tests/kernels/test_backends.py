"""The choice of back end, with a local folder standing in for the kernels hub."""

import json
import threading

import pytest
import torch

from keenvl.kernels import hub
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


@pytest.fixture(autouse=True)
def forgetful_hub():
    yield
    hub._download.cache_clear()
    hub.is_available.cache_clear()


@pytest.fixture
def kernel_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("LOCAL_KERNELS", f"{hub.REPOSITORY}={tmp_path}")
    monkeypatch.setattr("keenvl.kernels.backends.hub_suits", lambda x, weights: len(x) > 20)
    return tmp_path


@pytest.fixture
def local_kernel(kernel_folder):
    build = kernel_folder / "build" / "torch-universal"
    build.mkdir(parents=True)
    (build / "__init__.py").write_text(STAND_IN)
    metadata = {"name": "stand-in", "id": "_stand_in_0", "version": hub.VERSION, "license": "Apache-2.0"}
    (build / "metadata.json").write_text(json.dumps(metadata | {"python-depends": [], "backend": {"type": "cpu"}}))


@torch.no_grad()
def experts_that_ran(ernie, prompt="pictures", **options):
    model, inputs = ernie.load(**options), ernie.inputs(*prompts("ernie")[prompt])
    torch.testing.assert_close(model(**inputs).logits, ernie.stock(**inputs).logits, atol=1e-4, rtol=0)
    return model.backends_used()["experts"]


def test_the_hub_kernel_comes_first_where_it_suits(ernie, local_kernel):
    assert experts_that_ran(ernie) == ["hub"]
    assert experts_that_ran(ernie, "text") == ["torch"]
    assert experts_that_ran(ernie, use_kernels=False) == ["torch"]


def test_a_named_back_end_is_the_one_that_runs(ernie, local_kernel):
    assert experts_that_ran(ernie, "text", experts_implementation="sonicmoe") == ["hub"]
    assert experts_that_ran(ernie, experts_implementation="eager") == ["torch"]


def test_a_hub_kernel_that_cannot_load_is_passed_over_unless_named(ernie, kernel_folder):
    assert experts_that_ran(ernie) == ["torch"]
    with pytest.raises(RuntimeError, match="could not load kernels-community/sonic-moe"):
        experts_that_ran(ernie, experts_implementation="sonicmoe")


def test_a_silent_hub_is_not_waited_for(ernie, kernel_folder, monkeypatch):
    answered = threading.Event()
    monkeypatch.setattr("kernels.get_kernel", lambda *args, **kwargs: answered.wait())
    monkeypatch.setattr(hub, "WAIT_SECONDS", 0.01)
    try:
        assert experts_that_ran(ernie) == ["torch"]
    finally:
        answered.set()


def test_which_shapes_suit_the_hub_kernel():
    def suits(tokens, width, dtype=torch.bfloat16):
        weights = hub.ExpertWeights(torch.empty(2, 2 * width, 128), torch.empty(2, 128, width, dtype=dtype))
        return hub.suits(torch.empty(tokens, 128, dtype=dtype), weights)

    assert suits(512, 64)
    assert not any([suits(511, 64), suits(512, 40), suits(512, 64, torch.float32)])


def test_triton_is_not_swapped_silently(ernie, monkeypatch):
    model = ernie.load(attn_implementation="triton")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(RuntimeError, match="the model is on cpu"):
        model.generate(torch.tensor([[5]]), max_new_tokens=1)


def test_other_names(ernie):
    with pytest.raises(ValueError, match="experts_implementation must be one of"):
        ernie.load(experts_implementation="grouped_mm")
    with pytest.warns(UserWarning, match="its own flash attention"):
        ernie.load(attn_implementation="flash_attention_2")
