"""The kernels and CUDA graphs in half precision, at the published widths, against transformers in float32."""

import copy

import pytest
import torch
from transformers import AutoModelForImageTextToText

import keenvl
from benchmarks.workloads import SHAPES, build, make_config, make_inputs, make_text
from tests.support.tiny import randomise

pytestmark = pytest.mark.gpu
LAYERS, STEPS = 2, 24


def logits_along(model, inputs, tokens):
    """Each step's logits from `generate`, made to follow `tokens` so that all models see the same text."""
    length = inputs["input_ids"].shape[1]

    def follow(ids, scores):
        return torch.full_like(scores, -torch.inf).scatter(1, tokens[:, ids.shape[1] - length, None], 0.0)

    inputs = {name: x.to(model.dtype) if x.is_floating_point() else x for name, x in inputs.items()}
    options = {"output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
    return torch.stack(model.generate(**inputs, max_new_tokens=STEPS, logits_processor=[follow], **options).logits)


@pytest.mark.parametrize(
    ("shape", "dtype"), [*((shape, torch.bfloat16) for shape in SHAPES), ("ernie-28b", torch.float16)], ids=str
)
def test_no_further_from_float32_than_transformers_is(shape, dtype, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    keenvl.unregister()
    try:
        stock = randomise(build(shape, "cuda", LAYERS, dtype))
    finally:
        keenvl.register()
    exact = copy.deepcopy(stock).float()
    config = make_config(shape, LAYERS)
    with torch.device("meta"):
        kind = type(AutoModelForImageTextToText.from_config(config))
    ours = kind.from_pretrained(None, config=config, state_dict=stock.state_dict(), dtype=dtype, device_map="cuda")

    # Each range of rows has its own kernels. One row comes twice, to replay its graph for another prompt.
    for rows, text_tokens, scale in ((1, 32, 0.5), (3, 9, 0.25), (8, 20, 0.25), (1, 300, 0.25), (20, 8, 0)):
        inputs = make_inputs(stock, rows, text_tokens, scale) if scale else make_text(stock, rows, text_tokens)
        inputs["attention_mask"][1:, :3] = 0
        tokens = torch.randint(1000, 49000, (rows, STEPS), device="cuda")
        reference = logits_along(exact, inputs, tokens)
        own, allowed = ((logits_along(model, inputs, tokens) - reference).norm(dim=-1) for model in (ours, stock))
        print(f"{shape} {dtype} x{rows}: {own.mean() / allowed.mean():.2f} times transformers' distance")
        assert own.mean() <= 1.5 * allowed.mean()
        # A near tie that routes to another expert is 20 times as far. A few of those decide a mean.
        assert own.median() <= 1.5 * allowed.median()
    assert ours.backends_used()["attention"] == ["triton"]
    assert ours.backends_used()["decoding"] == ["cuda_graph"]
