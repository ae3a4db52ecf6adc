"""The KV cache in 8 bits."""

import pytest
import torch
from transformers import DynamicCache

import keenvl
from keenvl.kernels.byte_cache import from_bytes, to_bytes
from tests.support.tiny import prompts

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
OUTPUTS = {"output_logits": True, "return_dict_in_generate": True}


def load(tiny, device="cpu", **options):
    return tiny.load(kv_cache_dtype="int8", dtype=torch.float32, device_map=device, **options)


def test_a_head_is_within_half_a_step_whatever_its_size():
    heads = torch.randn(5, 2, 3, 20) * torch.tensor([0, 1e-20, 1, 1e20, 3e4])[:, None, None, None]
    error = (from_bytes(to_bytes(heads), 20, torch.float32) - heads).abs()
    assert (error <= heads.abs().amax(-1, keepdim=True) * (0.5 / 127 + 1e-6)).all()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["ernie", "gemma4_e", "qwen3_5"])
def test_generate_and_the_engine_stay_near_the_floats(tiny_of, family, device):
    tiny = tiny_of(family)
    model, inputs = load(tiny, device), tiny.inputs(*prompts(family)["padded"])
    expected = tiny.model.generate(**inputs, max_new_tokens=4, **OUTPUTS)
    tokens = expected.sequences.tolist()
    forced = {"prefix_allowed_tokens_fn": lambda row, ids: [tokens[row][len(ids)]]}
    ours = model.generate(**inputs.to(device), max_new_tokens=4, **forced, **OUTPUTS)
    logits, exact = torch.stack(ours.logits).cpu(), torch.stack(expected.logits)
    assert 1e-4 < (logits - exact).norm() / exact.norm() < 0.03  # a step is 0.8% of a head's largest value

    layer, floats = (next(it for it in out.cache.layers if it.keys is not None) for out in (ours, expected))
    assert layer.buffer.dtype == torch.int8
    assert layer.buffer[0, 0].nbytes < 0.4 * floats.buffer[0, 0].nbytes
    torch.testing.assert_close(layer.values.cpu(), floats.values, atol=float(floats.values.abs().max()) / 250, rtol=0)

    requests = [tiny.inputs(chat) for chat in prompts(family)["padded"]]
    for request, out in zip(requests, model.generate_batch(requests, max_new_tokens=4).values(), strict=True):
        assert out.generated_tokens == model.generate(**request.to(device), max_new_tokens=4)[0, -4:].tolist()
    assert model.backends_used()["decoding"] == ["eager" if device == "cpu" else "cuda_graph"]


def test_one_cache_passes_between_generate_and_forward_and_through_beams(ernie):
    def converse(model):
        ids, cache = torch.arange(20, 40)[None], DynamicCache()
        with torch.no_grad():
            model(ids[:, :8], cache=cache)
            model.generate(ids[:, :16], cache=cache, max_new_tokens=1)
            kind = cache.layers[0].buffer.dtype
            return kind, model(ids[:, 16:], cache=cache).logits

    model = load(ernie)
    (kind, ours), (_, exact) = converse(model), converse(ernie.model)
    assert kind == torch.int8
    assert 1e-4 < (ours - exact).norm() / exact.norm() < 0.03

    beams = {"num_beams": 3, "max_new_tokens": 4, "output_scores": True, "return_dict_in_generate": True}
    ours, exact = (it.generate(torch.arange(20, 40)[None], **beams).sequences_scores for it in (model, ernie.model))
    torch.testing.assert_close(ours, exact, atol=0.03, rtol=0)


def test_the_setting_can_change_and_is_checked(ernie):
    model, ids = load(ernie), torch.arange(20, 40)[None]
    model.generate(ids, max_new_tokens=1)
    model.kv_cache_dtype = "auto"
    assert model.generate(ids, max_new_tokens=1, **OUTPUTS).cache.layers[0].buffer.dtype == torch.float32
    with pytest.raises(ValueError, match='kv_cache_dtype is "int8"'):
        ernie.load(kv_cache_dtype="fp8")


@pytest.mark.parametrize("family", ["gemma4_e", "qwen3_5"])
def test_each_engine_keeps_the_cache_that_it_asked_for(tiny_of, family):
    def scores(engine):
        return engine.submit(list(range(300, 320)), max_new_tokens=2, logprobs=0).result().logprobs

    model = tiny_of(family).load()
    with keenvl.Engine(model, kv_cache_dtype="int8") as narrow, keenvl.Engine(model) as wide:
        in_bytes, in_floats = scores(narrow), scores(wide)
        assert in_bytes != in_floats
        assert model.kv_cache_dtype == "auto"
        model.kv_cache_dtype = "int8"
        with keenvl.Engine(model) as following, keenvl.Engine(model, kv_cache_dtype="auto") as differing:
            assert [scores(it) for it in (narrow, following, wide, differing)] == [in_bytes] * 2 + [in_floats] * 2
    with pytest.raises(ValueError, match='kv_cache_dtype is "int8"'):
        keenvl.Engine(model, kv_cache_dtype="fp8")
