"""Each cell of the table in docs/memory.md, against the same precision on the CPU. test_parallel.py has the rest."""

import pytest
import torch
from peft import get_peft_model
from transformers import BitsAndBytesConfig

import keenvl
from keenvl.modeling.checkpoint.placement import Footprint
from tests.modeling.test_checkpoints import assert_same_tensors, tensors_in
from tests.modeling.test_quantization import SETTINGS, assert_same_answer
from tests.support.tiny import prompts

PLACES = ["cpu", "disk", *(pytest.param(place, marks=pytest.mark.gpu) for place in ("gpu", "gpu+cpu", "experts"))]
pytestmark = [pytest.mark.parametrize("place", PLACES), pytest.mark.parametrize("name", [None, "nf4-double", "int8"])]


@pytest.fixture
def pair(ernie, name, place, tmp_path):
    """The model under test, and its reference."""
    options = {"dtype": torch.float32}
    if name:
        options["quantization_config"] = BitsAndBytesConfig(**SETTINGS[name])
    # Quantised where the other one is, because a CPU and a GPU round a tie differently.
    plain = ernie.load(**options, device_map=0 if place != "cpu" and torch.cuda.is_available() else "cpu").cpu()
    if place == "experts":
        size = Footprint.of(plain)
        room = size.dense + size.working + size.largest_group + 2 * size.slot
        return ernie.load(**options, device_map="auto", max_memory={0: room}), plain

    main, rest = {"cpu": ("cpu", "cpu"), "disk": ("cpu", "disk"), "gpu": (0, 0), "gpu+cpu": (0, "cpu")}[place]
    parts = [
        "vision_tower",
        "resampler_model",
        *(f"language_model.{it}" for it in ("embed_tokens", "norm", "layers.0")),
    ]
    places = dict.fromkeys(["lm_head", *(f"model.{part}" for part in parts)], main)
    places |= {f"model.language_model.layers.{index}": rest for index in (1, 2)}
    return ernie.load(**options, device_map=places, offload_folder=tmp_path / "offloaded"), plain


def test_generating_and_saving(ernie, pair, place, tmp_path):
    model, plain = pair
    assert_same_answer(model, plain, ernie.inputs(*prompts("ernie")["padded"]))
    assert model.backends_used()["decoding"] == ["cuda_graph" if place in ("gpu", "experts") else "eager"]

    requests = [ernie.inputs(chat) for chat in prompts("ernie")["padded"]]
    ours, expected = (it.generate_batch(requests, max_new_tokens=3).values() for it in pair)
    assert [(out.error, out.generated_tokens) for out in ours] == [(None, out.generated_tokens) for out in expected]

    model.save_pretrained(tmp_path / "model")
    plain.save_pretrained(tmp_path / "plain")
    assert_same_tensors(tensors_in(tmp_path / "model"), tensors_in(tmp_path / "plain"))


@pytest.mark.filterwarnings("ignore:This LoRA config leaves out")
@pytest.mark.parametrize("experts", [False, True])
def test_lora(ernie, pair, place, experts):
    def gradients(model):
        tuned = get_peft_model(model, keenvl.lora_config(model, r=2, experts=experts))
        weights = [weight for weight in tuned.parameters() if weight.requires_grad]
        generator = torch.Generator().manual_seed(0)
        for weight in weights:
            weight.data.copy_(torch.randn(weight.shape, generator=generator) / 10)
        inputs = ernie.inputs(*prompts("ernie")["pictures"]).to(model.device)
        return torch.autograd.grad(tuned(**inputs, labels=inputs["input_ids"]).loss, weights)

    model, plain = pair
    if place in ("disk", "gpu+cpu") or (place == "experts" and experts):
        with pytest.raises(ValueError, match="cannot take an adapter"):
            gradients(model)
    else:
        torch.testing.assert_close(gradients(model), gradients(plain), atol=1e-4, rtol=1e-3, check_device=False)
