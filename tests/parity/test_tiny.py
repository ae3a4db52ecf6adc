"""Every family against transformers' own class, in float32, on tiny checkpoints in the published layout."""

import copy
import re

import pytest
import torch
from peft import LoraConfig, get_peft_model

import keenvl
from tests.support.tiny import CASES, LATER_FAMILIES, prompts

UNTRAINED = re.compile("correction_bias|audio")  # by a prompt of pictures
TYPES = ("mm_token_type_ids", "moe_mm_token_type_ids")


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def assert_same(ours, stock, mask=None):
    if mask is not None:
        ours, stock = ours[mask.bool()], stock[mask.bool()]
    torch.testing.assert_close(ours, stock, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("family", "name"), CASES)
def test_logits_and_greedy_tokens(tiny_of, family, name):
    tiny = tiny_of(family)
    inputs = tiny.inputs(*prompts(family)[name])
    theirs, length = tiny.for_stock(inputs), inputs["input_ids"].shape[1]
    expected = tiny.stock(**theirs).logits
    assert_same(tiny.model(**inputs).logits, expected, inputs["attention_mask"])

    untyped = {key: value for key, value in inputs.items() if key not in TYPES}
    if tiny.model.model.decoder.spec.attends_both_ways:  # which it does only where the types say so
        causal = {key: value for key, value in inputs.items() if "token_type" not in key}
        assert_same(tiny.model(**causal).logits, tiny.stock(**causal).logits, inputs["attention_mask"])
        untyped = inputs
    assert_same(tiny.model(**untyped).logits, expected, inputs["attention_mask"])

    options = {"max_new_tokens": 10, "output_logits": True, "return_dict_in_generate": True}
    ours, stock = tiny.model.generate(**untyped, **options), tiny.stock.generate(**theirs, **options)
    assert torch.equal(ours.sequences[:, length:], stock.sequences[:, length:])
    assert_same(torch.stack(ours.logits), torch.stack(stock.logits))


def test_loss_hidden_states_and_kept_logits(tiny):
    inputs = tiny.inputs(*prompts(tiny.family)["padded"])
    mask = inputs["attention_mask"]
    labels = inputs["input_ids"].masked_fill(mask.cumsum(1) <= 1, -100)
    ours, stock = (model(**inputs, labels=labels, output_hidden_states=True) for model in (tiny.model, tiny.stock))
    assert_same(ours.loss, stock.loss)
    for own, expected in zip(ours.hidden_states, stock.hidden_states, strict=True):
        assert_same(own, expected, mask)
    assert_same(tiny.model(**inputs, logits_to_keep=2).logits, stock.logits[:, -2:])
    assert_same(tiny.model(**inputs, logits_to_keep=torch.tensor([-1, -3])).logits, stock.logits[:, [-1, -3]])
    assert_same(tiny.model(**inputs, return_dict=False)[0], stock.logits, mask)


def test_gradients(tiny):
    inputs = tiny.inputs(*prompts(tiny.family)["pictures"])
    model = tiny.load().train()
    model.gradient_checkpointing_enable()
    with torch.enable_grad():
        model(**inputs, labels=inputs["input_ids"]).loss.backward()
        trained = {name: weight for name, weight in tiny.stock.named_parameters() if not UNTRAINED.search(name)}
        loss = tiny.stock(**inputs, labels=inputs["input_ids"]).loss
        expected = dict(zip(trained, torch.autograd.grad(loss, list(trained.values())), strict=True))
    for name, weight in model.named_parameters():
        if not UNTRAINED.search(name):
            for stored in model.layouts[-1](name, weight.grad):
                assert_same(stored.view, expected.pop(stored.name))
    assert not expected


@pytest.mark.parametrize("family", ["ernie", "qwen3_vl_moe"])
def test_router_logits(tiny_of, family):
    tiny = tiny_of(family)
    inputs = tiny.inputs(*prompts(family)["padded"])
    ours, stock = (model(**inputs, output_router_logits=True) for model in (tiny.model, tiny.stock))
    for own, expected in zip(ours.router_logits, stock.router_logits, strict=True):
        assert_same(own, expected, inputs["attention_mask"].flatten())


def test_inputs_embeds(tiny):
    inputs = tiny.inputs(*prompts(tiny.family)["padded"])
    embedded = {key: value for key, value in inputs.items() if key != "input_ids"}
    if not tiny.model.model.decoder.spec.attends_both_ways:
        embedded = {key: value for key, value in embedded.items() if key not in TYPES}
    embedded["inputs_embeds"] = tiny.model.get_input_embeddings()(inputs["input_ids"])
    assert_same(tiny.model(**embedded).logits, tiny.stock(**inputs).logits, inputs["attention_mask"])
    assert torch.equal(
        tiny.model.generate(**embedded, max_new_tokens=5), tiny.stock.generate(**inputs, max_new_tokens=5)[:, -5:]
    )


def test_image_features(tiny):
    inputs = tiny.inputs(*prompts(tiny.family)["pictures"])
    pixels = {key: value for key, value in inputs.items() if key.startswith(("pixel", "image"))}
    ours, stock = (model.get_image_features(**pixels).pooler_output for model in (tiny.model, tiny.stock))
    assert_same(torch.cat(list(ours)), torch.cat(list(stock)))


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "temperature": 0.7, "top_p": 0.9, "top_k": 20},
        {"num_beams": 3, "num_return_sequences": 2},
        {"do_sample": True, "num_return_sequences": 2},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2},
    ],
    ids=["sampling", "beams", "several", "processors"],
)
def test_decoding_strategies(tiny, options):
    inputs = tiny.inputs(*prompts(tiny.family)["padded"][1:])
    results = []
    for model in (tiny.model, tiny.stock):
        torch.manual_seed(1)
        results.append(model.generate(**inputs, max_new_tokens=6, **options))
    assert torch.equal(*results)


@pytest.mark.parametrize(
    "options",
    [
        {"use_cache": False},
        {"prefill_chunk_size": 7},
        {"prompt_lookup_num_tokens": 3},
        {"cache_implementation": "static"},
    ],
    ids=lambda options: next(iter(options)),
)
def test_other_ways_to_the_greedy_answer(tiny, options):
    inputs = tiny.inputs(*prompts(tiny.family)["pictures"])
    expected = tiny.stock.generate(**inputs, max_new_tokens=8)
    assert torch.equal(tiny.model.generate(**inputs, max_new_tokens=8, **options), expected)


def test_padding_on_the_right_and_inside_a_row(tiny):
    ids = torch.randint(3, 250, (2, 12))
    for mask in ([[1] * 8 + [0] * 4, [1] * 12], [[0, 1, 1, 0, 0] + [1] * 7, [1] * 12]):
        mask = torch.tensor(mask)
        alone = tiny.stock(input_ids=ids[0, mask[0].bool()][None]).logits[0]
        assert_same(tiny.model(input_ids=ids, attention_mask=mask).logits[0, mask[0].bool()], alone)


def test_packed_documents_do_not_attend_to_each_other(tiny):
    ids = torch.randint(3, 250, (1, 12))
    packed = tiny.model(input_ids=ids, position_ids=torch.tensor([[*range(5), *range(7)]])).logits
    assert_same(packed, torch.cat([tiny.stock(input_ids=part).logits for part in ids.split([5, 7], dim=1)], dim=1))


def test_smolvlm_tiles_with_padded_pixels(tiny_of):
    tiny = tiny_of("smolvlm")
    inputs = tiny.inputs(*prompts("smolvlm")["pictures"])
    inputs["pixel_attention_mask"][0, 0, 41:] = inputs["pixel_attention_mask"][0, 1, :, 24:] = 0
    assert_same(tiny.model(**inputs).logits, tiny.stock(**inputs).logits)


@pytest.mark.parametrize("family", LATER_FAMILIES)
def test_lora_gradients(tiny_of, family):
    tiny, found = tiny_of(family), []
    inputs, config = (
        tiny.inputs(*prompts(family)["pictures"]),
        keenvl.lora_config(tiny.model, r=2, init_lora_weights=False),
    )
    for model in (tiny.load(), copy.deepcopy(tiny.stock)):
        torch.manual_seed(0)
        tuned = get_peft_model(model, LoraConfig(**config.to_dict()))
        weights = {name: weight for name, weight in sorted(tuned.named_parameters()) if weight.requires_grad}
        for weight in weights.values():
            weight.copy_(torch.randn(weight.shape, generator=torch.Generator().manual_seed(0)) / 10)
        with torch.enable_grad():
            loss = tuned(**inputs, labels=inputs["input_ids"]).loss
            found.append(dict(zip(weights, torch.autograd.grad(loss, list(weights.values())), strict=True)))
    assert_same(*found)
    assert any("experts" in name for name in found[0]) == family.endswith("moe")
