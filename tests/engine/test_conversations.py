"""A later turn with the earlier cache gives what a run from scratch gives, on every family."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from peft import get_peft_model
from transformers import DynamicCache

import keenvl
from keenvl.engine.reuse import REWRITTEN_TOKENS
from keenvl.modeling.decoder import Decoder
from tests.support.tiny import picture, prompts, turn

OPTIONS = {"max_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True}


@pytest.fixture(params=["runner", "forward"])
def work(request, tiny, monkeypatch):
    """How many visuals were encoded, and how long the longest pass of the decoder was. A hook leads to `forward`."""
    counts, backbone = {"visuals": 0, "tokens": 0}, tiny.model.model
    encode, forward = backbone.encode, Decoder.forward

    def counted(visuals, ops, **options):
        counts["visuals"] += len(visuals)
        return encode(visuals, ops, **options)

    def measured(decoder, inputs_embeds, **options):
        counts["tokens"] = max(counts["tokens"], inputs_embeds.shape[1])
        return forward(decoder, inputs_embeds=inputs_embeds, **options)

    monkeypatch.setattr(backbone, "encode", counted)
    monkeypatch.setattr(Decoder, "forward", measured)
    with backbone.register_forward_hook(lambda *arguments: None) as hook:
        if request.param == "runner":
            hook.remove()
        yield counts


def answer(tiny, work, conversations, cache, **options):
    """Checks the answer against transformers' from scratch, and returns the conversations with it added."""
    inputs = tiny.inputs(*conversations)
    work.update(visuals=0, tokens=0)
    ours = tiny.model.generate(**inputs, cache=cache, **OPTIONS, **options)
    expected = tiny.stock.generate(**inputs, **OPTIONS, **options)
    assert torch.equal(ours.sequences, expected.sequences)
    torch.testing.assert_close(ours.logits, expected.logits, atol=1e-4, rtol=0)
    texts = tiny.processor.batch_decode(ours.sequences[:, -5:], skip_special_tokens=True)
    return [[*messages, turn(text, role="assistant")] for messages, text in zip(conversations, texts, strict=True)]


def test_later_turns_encode_only_new_pictures(tiny, work):
    cache = DynamicCache()
    (messages,) = answer(tiny, work, [[turn(picture(90, 60), "describe")]], cache)
    for_one_picture = work["visuals"]
    tiny.model.generate(**tiny.inputs(*prompts(tiny.family)["padded"]), max_new_tokens=2)  # another conversation

    (messages,) = answer(tiny, work, [[*messages, turn("and then")]], cache)
    assert work["visuals"] == 0
    assert work["tokens"] < tiny.inputs(messages[:-1])["input_ids"].shape[1] - 6

    answer(tiny, work, [[*messages, turn(picture(90, 60, seed=1), "compare")]], cache)
    assert work["visuals"] == for_one_picture


def test_a_swapped_picture_of_the_same_size_is_noticed(tiny, work):
    cache = DynamicCache()
    for seed in (0, 1):
        answer(tiny, work, [[turn(picture(90, 60, seed), "describe")]], cache)
        assert work["visuals"] > 0
    answer(tiny, work, [[turn(picture(90, 60, 1), "describe")]], cache)
    assert work == {"visuals": 0, "tokens": REWRITTEN_TOKENS if tiny.is_recurrent else 1}


def test_another_question_about_the_same_picture(tiny, work):
    cache = DynamicCache()
    long = "describe the video and then read the total"
    for index, question in enumerate([long, long, f"{long} due", "What is the total due?", "a"]):
        answer(tiny, work, [[turn(picture(90, 60), question)]], cache)
        assert (work["visuals"] > 0) == (index == 0)


def test_a_batch_whose_padding_changes_between_turns(tiny, work):
    cache = DynamicCache()
    first, second = answer(tiny, work, [[turn(picture(90, 60), "a")], [turn(picture(60, 60, 1), "b")]], cache)
    answer(tiny, work, [[*first, turn("the")], [*second, turn("the total")]], cache)
    assert (work["visuals"] == 0) != tiny.is_recurrent  # whose rows can resume only at one column


def test_one_cached_prefix_serves_a_batch_and_beams(tiny, work):
    shared = picture(90, 60)
    with torch.no_grad():
        cache = tiny.model(**tiny.inputs([turn(shared, "read")])).cache
    for options in ({}, {"num_beams": 2}):
        answer(tiny, work, [[turn(shared, "1")], [turn(shared, "2")]], copy.deepcopy(cache), **options)
        assert (work["visuals"] == 0) != tiny.is_recurrent  # of which `forward` keeps only the last state


def test_passing_only_the_new_tokens(tiny):
    inputs = tiny.inputs(*prompts(tiny.family)["padded"])
    expected = tiny.stock.generate(**inputs, **OPTIONS)
    with torch.inference_mode():
        cache = tiny.model(**inputs).cache
    tokens = expected.sequences[:, -5:]

    def mask(extra):
        return torch.nn.functional.pad(inputs["attention_mask"], (0, extra), value=1)

    with torch.no_grad():
        logits = tiny.model(tokens[:, :1], mask(1), past_key_values=cache).logits
    torch.testing.assert_close(logits[:, 0], expected.logits[1], atol=1e-4, rtol=0)
    rest = tiny.model.generate(tokens[:, 1:3], attention_mask=mask(3), cache=cache, max_new_tokens=2)
    assert torch.equal(rest, tokens[:, 1:])


def test_going_on_from_a_result_needs_no_pictures(tiny):
    inputs = tiny.inputs(*prompts(tiny.family)["padded"])
    expected, first = tiny.stock.generate(**inputs, max_new_tokens=8), tiny.model.generate(**inputs, **OPTIONS)
    options = {
        "attention_mask": torch.nn.functional.pad(inputs["attention_mask"], (0, 5), value=1),
        "max_new_tokens": 3,
    }
    edited = first.sequences.clone()
    edited[1, -3] += 1
    with pytest.raises(ValueError, match="placeholders"):
        tiny.model.generate(edited, cache=first.cache, **options)
    assert torch.equal(tiny.model.generate(first.sequences, cache=first.cache, **options), expected)


def test_prompt_lookup_with_an_earlier_cache(tiny):
    inputs, cache = tiny.inputs(*prompts(tiny.family)["pictures"]), DynamicCache()
    expected = tiny.model.generate(**inputs, cache=cache, max_new_tokens=8)
    assert torch.equal(
        tiny.model.generate(**inputs, cache=cache, max_new_tokens=8, prompt_lookup_num_tokens=3), expected
    )


def test_a_cache_is_not_reused_after_the_adapter_or_the_weights_change(ernie):
    inputs, cache = ernie.inputs(*prompts("ernie")["pictures"]), DynamicCache()
    tuned = get_peft_model(ernie.load(), keenvl.lora_config(ernie.model, init_lora_weights=False))

    def check(model):
        reused, fresh = model.generate(**inputs, cache=cache, **OPTIONS), model.generate(**inputs, **OPTIONS)
        torch.testing.assert_close(reused.logits, fresh.logits, atol=1e-4, rtol=0)

    check(tuned)
    with tuned.disable_adapter():
        check(tuned)
    check(tuned)
    with torch.no_grad():
        tuned.get_input_embeddings().weight.mul_(2)
    check(tuned)
    check(ernie.model)


def test_threads_do_not_disturb_each_other(tiny):
    batches = [tiny.inputs(*batch) for batch in prompts(tiny.family).values()]

    def generate(inputs):
        return tiny.model.generate(**inputs, max_new_tokens=8)

    expected = list(map(generate, batches))
    with ThreadPoolExecutor(3) as pool:
        assert all(map(torch.equal, pool.map(generate, batches), expected))
