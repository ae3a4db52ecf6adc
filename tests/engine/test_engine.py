"""`keenvl.Engine` as its callers use it."""

import asyncio
import gc
import random
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from transformers import GenerationConfig

import keenvl
from keenvl.engine.text import Detokenizer
from tests.support.engine import TEXTS, alone, requests_for


@pytest.fixture
def engine(ernie):
    with keenvl.Engine(ernie.model, ernie.processor) as engine:
        yield engine


def test_threads_read_their_tokens_as_they_come(ernie, engine):
    requests = requests_for(ernie)
    with ThreadPoolExecutor(4) as pool:
        streams = list(pool.map(lambda request: list(engine.submit(request)), requests))
    for stream, request in zip(streams, requests, strict=True):
        ids = [token.id for token in stream]
        assert ids == alone(ernie.model, request)
        assert "".join(token.text for token in stream) == ernie.processor.decode(ids, skip_special_tokens=True)
        assert [token.finish_reason for token in stream] == [None] * (len(ids) - 1) + ["length"]


def test_tasks_iterate_await_and_cancel(ernie, engine):
    async def collect(answer):
        return [token.id async for token in answer]

    async def main():
        endless = engine.submit([5])
        waiting = asyncio.ensure_future(endless)
        answers = [engine.submit(ids, max_new_tokens=5) for ids in TEXTS]
        assert await asyncio.gather(*map(collect, answers)) == [
            alone(ernie.model, it, max_new_tokens=5) for it in TEXTS
        ]
        waiting.cancel()
        assert (await endless).finish_reason == "cancelled"

    asyncio.run(main())
    assert engine.stats()[:3] == (0, 0, 0)


def test_cancelling_and_closing_keep_the_tokens_so_far(ernie, engine):
    first, second = engine.submit([5]), engine.submit([9])
    next(iter(second))
    with pytest.raises(TimeoutError):
        first.result(timeout=0)
    first.cancel()
    first.result()
    engine.close()
    for answer, ids in ((first, [5]), (second, [9])):
        tokens = answer.result().generated_tokens
        assert answer.result().finish_reason == "cancelled"
        assert [token.id for token in answer] == tokens == alone(ernie.model, ids, max_new_tokens=len(tokens))
    with pytest.raises(RuntimeError, match="closed"):
        engine.submit([5])


def test_log_probabilities_are_the_models_own(ernie, engine):
    settings = {"do_sample": True, "temperature": 3.0, "max_new_tokens": 4}
    plain = engine.submit([9], **settings)
    result = engine.submit([5, 6], logprobs=3, **settings).result()
    with torch.no_grad():
        expected = ernie.stock(torch.tensor([[5, 6, *result.generated_tokens]])).logits[0, 1:-1].log_softmax(-1)
    assert result.logprobs == pytest.approx(expected[range(4), result.generated_tokens].tolist(), abs=1e-4)
    for top, row in zip(result.top_logprobs, expected, strict=True):
        assert list(top) == row.topk(3).indices.tolist()
        assert list(top.values()) == pytest.approx(row.topk(3).values.tolist(), abs=1e-4)
    assert plain.result().logprobs == []


def saying(ids):
    def force(tokens, scores):
        return torch.full_like(scores, -torch.inf).index_fill(1, torch.tensor([ids[tokens.shape[1] - 1]]), 0)

    return {"logits_processor": [force], "max_new_tokens": len(ids)}


@pytest.mark.parametrize(
    ("stops", "text"), [("ue is", "The total d"), (["é", "total"], "The "), ("é", "The total due is caf"), ("ex", None)]
)
def test_a_stop_string_ends_the_answer_and_is_left_out(ernie, engine, stops, text):
    whole = "The total due is café or the"
    ids = ernie.processor.tokenizer.encode(whole, add_special_tokens=False)
    result = engine.submit([5], stop_strings=stops, **saying(ids)).result()
    assert (result.text, result.finish_reason) == ((text, "stop") if text else (whole, "length"))
    assert (len(result.generated_tokens) < len(ids)) == bool(text)


def test_a_rule_of_the_callers_ends_the_answer(engine):
    result = engine.submit([5], stop_when=lambda ids: sum(ids) > 140, **saying([60, 70, 80, 90])).result()
    assert (result.generated_tokens, result.finish_reason) == ([60, 70, 80], "stop")
    with pytest.raises(TypeError, match="stop_when must be a function"):
        engine.submit([5], stop_when="end")


def test_a_special_token_can_be_a_stop_string(ernie, engine):
    tokenizer = ernie.processor.tokenizer
    ids = [*tokenizer.encode("Hello", add_special_tokens=False), tokenizer.eos_token_id]
    result = engine.submit([5], stop_strings=tokenizer.eos_token, eos_token_id=None, **saying(ids * 2)).result()
    assert (result.text, result.generated_tokens) == ("Hello", ids)


def test_an_invalid_byte_spoils_only_itself(ernie):
    tokenizer = ernie.processor.tokenizer
    ids = tokenizer.convert_tokens_to_ids([f"<0x{byte:02X}>" for byte in "😀".encode() + b"\xf0"])
    ids += tokenizer.encode("total due", add_special_tokens=False)
    text = Detokenizer(tokenizer, ["never"], True)
    assert "".join(text.add(token, False)[0] for token in ids) == "😀" + tokenizer.decode(ids[4:])
    draw = random.Random(0)
    for _ in range(300):
        text, tokens = Detokenizer(tokenizer, ["never"], True), draw.choices([*ids, *range(len(tokenizer))], k=12)
        assert not any(text.add(token, False)[1] for token in tokens)


def test_a_processors_error_reaches_its_own_caller_alone(ernie, engine):
    def failing(ids, scores):
        return scores if ids.shape[1] < 3 else 1 / 0

    bad, good, seen = engine.submit([5], logits_processor=[failing]), engine.submit([9], max_new_tokens=6), []
    with pytest.raises(ZeroDivisionError):
        seen.extend(bad)
    assert len(seen) == 2
    assert good.result().generated_tokens == alone(ernie.model, [9], max_new_tokens=6)


def test_wrong_requests_raise_at_once(ernie, engine):
    for inputs, settings, cause in [
        ([5] * 2048, {}, "no room"),
        ([9999], {}, "vocabulary"),
        ([5], {"forced_eos_token_id": 9999}, "forced_eos_token_id"),
        ([5], {"bad_words_ids": [[5, 9999]]}, "bad_words_ids"),
        ([5], {"sequence_bias": [[[9999], 1.0]]}, "sequence_bias"),
        ([5], {"sequence_bias": {(5, 9999): 1.0}}, "sequence_bias"),
        ([5], {"eos_token_id": 3.5}, "eos_token_id"),
        ([5], {"max_length": "a"}, "max_length"),
        ([5], {"stop_strings": 5}, "stop_strings"),
        ([5], {"generation_config": {"top_k": 1}}, "must be a GenerationConfig"),
        ({"input_ids": [5, 6], "attention_mask": [1]}, {}, "attention_mask"),
        ({"input_ids": [5], "continuous_batching_config": {}}, {}, "continuous_batching_config"),
        ([5], {"num_beams": 2}, "num_beams"),
        ([5], {"stop_strings": ""}, "stop_strings"),
        ([5], {"generation_config": GenerationConfig(adapter="absent")}, "no adapter"),
        ([5], {"logits_processor": print}, "list of callables"),
        ([5], {"temprature": 1}, "temprature"),
    ]:
        with pytest.raises((ValueError, TypeError), match=cause):
            engine.submit(inputs, **settings)
    with pytest.raises(TypeError, match="keenvl's models"):
        keenvl.Engine(ernie.stock)


def test_a_lost_device_ends_every_request_and_the_engine(ernie, engine):
    def lost(ids, scores):
        raise torch.AcceleratorError("device lost")

    for answer in engine.submit([9]), engine.submit([5], logits_processor=[lost]):
        with pytest.raises(torch.AcceleratorError):
            answer.result()
    with pytest.raises(RuntimeError, match="device lost"):
        engine.submit([5])


def test_an_engine_that_is_dropped_ends_its_thread_and_frees_the_model(ernie, with_and_without_running_ahead):
    model = ernie.load()
    answer = keenvl.Engine(model).submit([5], logits_processor=[lambda ids, scores: scores * torch.nan])
    with pytest.raises(ValueError, match="not finite"):
        answer.result()
    (thread,) = (it for it in threading.enumerate() if it.name == "keenvl-engine")
    alive = weakref.ref(model)
    del model, answer
    for _ in range(50):
        if not thread.is_alive():
            break
        gc.collect()
        thread.join(timeout=0.1)
    gc.collect()
    assert not thread.is_alive()
    assert alive() is None


def test_adapters_that_live_in_pefts_wrapper_are_refused(ernie):
    targets = {"target_modules": r".*language_model.*q_proj", "task_type": "CAUSAL_LM"}
    activated = get_peft_model(ernie.load(), LoraConfig(alora_invocation_tokens=[6, 7], **targets))
    with pytest.raises(ValueError, match="aLoRA"):
        keenvl.Engine(activated)
    outputs = activated.generate_batch([[5, 6, 7], {"input_ids": [5], "adapter": "__base__"}], max_new_tokens=2)
    assert ["aLoRA" in (output.error or "") for output in outputs.values()] == [True, False]
    prompted = get_peft_model(ernie.load(), PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM"))
    with pytest.raises(ValueError, match="prompt or prefix tuning"):
        prompted.generate_batch([[5]], max_new_tokens=2)
