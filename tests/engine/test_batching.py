"""Continuous batching gives each request the tokens that `generate` gives it alone."""

import threading

import pytest
import torch
from peft import get_peft_model
from transformers import BitsAndBytesConfig, ContinuousBatchingConfig, GenerationConfig
from transformers.generation.continuous_batching.requests import GenerationOutput, RequestStatus

import keenvl
from keenvl.engine import budget
from keenvl.engine.offline import READ_AHEAD
from keenvl.engine.read_ahead import ReadAhead
from tests.support.engine import DEVICE, ON_GPU, TEXTS, alone, load_fast, requests_for, tokens
from tests.support.tiny import picture, prompts, turn


def rows(count, **options):
    return {"continuous_batching_config": ContinuousBatchingConfig(max_requests_per_batch=count, **options)}


def generate_together(model, requests, monkeypatch, **options):
    """The model starts only once all requests have been read, so that the batches do not depend on timing."""
    wait = ReadAhead.wait
    monkeypatch.setattr(ReadAhead, "wait", lambda self: self._thread.join() or wait(self))
    return model.generate_batch(requests, **options)


def test_same_tokens_as_one_at_a_time(tiny, monkeypatch):
    requests = requests_for(tiny)
    results = generate_together(tiny.model, requests, monkeypatch, **rows(3))
    assert tokens(results) == [alone(tiny.model, request) for request in requests]
    assert list(results) == [f"req_{index}" for index in range(len(requests))]
    for output, request in zip(results.values(), requests, strict=True):
        assert isinstance(output, GenerationOutput)
        assert output.status == RequestStatus.FINISHED
        assert output.prompt_ids == request["input_ids"][0].tolist()


@torch.no_grad()
def encoded_beforehand(model, inputs):
    output = model(**inputs)
    rest = {name: value for name, value in inputs.items() if not name.startswith("pixel_values")}
    return rest | {"mm_encoder_outputs": {"image": output.image_outputs, "video": output.video_outputs}}


def test_requests_that_were_encoded_beforehand_share_a_step_with_others(tiny, monkeypatch):
    requests = [tiny.inputs(messages) for batch in prompts(tiny.family).values() for messages in batch]
    requests = [it for it in requests if any(name.startswith("pixel_values") for name in it)]
    mixed = [it for request in requests for it in (encoded_beforehand(tiny.model, request), request)]
    expected = [alone(tiny.model, request, max_new_tokens=3) for request in requests]
    results = tokens(generate_together(tiny.model, mixed, monkeypatch, max_new_tokens=3))
    assert results[::2] == results[1::2] == expected


def test_odd_features_do_not_harm_other_requests(tiny_of, monkeypatch):
    tiny = tiny_of("qwen3_vl")
    plain = tiny.inputs([turn(picture(60, 60))])
    encoded = encoded_beforehand(tiny.model, plain)
    embeddings = torch.cat(encoded["mm_encoder_outputs"]["image"].pooler_output)
    shallow, narrow = (
        encoded | {"mm_encoder_outputs": {"image": it}} for it in (embeddings.double(), embeddings[:, 1:])
    )
    results = generate_together(tiny.model, [plain, shallow, narrow], monkeypatch, max_new_tokens=6)
    assert "features of width" in results.pop("req_2").error
    assert tokens(results) == [alone(tiny.model, request, max_new_tokens=6) for request in (plain, shallow)]


def test_on_the_triton_kernels(tiny_of, monkeypatch):
    """Short, for the interpreter's sake. `test_on_a_gpu` goes further."""
    tiny = tiny_of("smolvlm")
    fast, requests = load_fast(tiny), [{"input_ids": torch.tensor([ids]), "max_new_tokens": 2} for ids in TEXTS[2:]]
    results = generate_together(fast, requests, monkeypatch)
    assert tokens(results) == [alone(tiny.model, request) for request in requests]
    assert fast.backends_used()["decoding"] == ["cuda_graph" if ON_GPU else "eager"]


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["triton", "sdpa"])
def test_on_a_gpu(tiny, backend):
    model, requests = tiny.load(attn_implementation=backend, device_map=DEVICE), requests_for(tiny)
    options = {"repetition_penalty": 1.1, "eos_token_id": alone(tiny.model, requests[0])[1]}
    expected = [alone(tiny.model, request, **options) for request in requests]
    stream = model.stream_batch(requests * 3, **options, **rows(7))
    results = {}
    for output in stream:
        results[output.request_id] = output.generated_tokens
        # `generate` shares the graphs, and may run between two results.
        assert alone(model, {"input_ids": torch.tensor([[9]], device=DEVICE)}, max_new_tokens=3) == alone(
            tiny.model, [9], max_new_tokens=3
        )
    assert [results[f"req_{index}"] for index in range(len(results))] == expected * 3
    assert ("cuda_graph" in model.backends_used()["decoding"]) == (backend == "triton")


def test_quantised_with_an_adapter(ernie):
    base = ernie.load(quantization_config=BitsAndBytesConfig(load_in_4bit=True), device_map=DEVICE, dtype=torch.float32)
    model = get_peft_model(base, keenvl.lora_config(base, init_lora_weights=False)).eval()
    requests = [ernie.inputs(messages).to(DEVICE) for messages in prompts("ernie")["padded"]]
    expected = [alone(model, dict(request), max_new_tokens=4) for request in requests]
    assert tokens(model.generate_batch(requests, max_new_tokens=4)) == expected


def test_a_processor_output_that_is_not_tensors(tiny):
    messages = [turn(picture(60, 90), "read")]
    lists = tiny.processor.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors=None
    )
    first, second = tokens(tiny.model.generate_batch([lists, tiny.inputs(messages)], max_new_tokens=3))
    assert first == second


@pytest.mark.filterwarnings("ignore:Using the model-agnostic default")
def test_token_lists_padding_and_default_lengths(ernie):
    padded = {"input_ids": [0, 0, 5, 6, 7], "attention_mask": [0, 0, 1, 1, 1]}
    expected = [alone(ernie.model, ids) for ids in TEXTS[:2]]
    assert tokens(ernie.model.generate_batch([*TEXTS[:2], padded])) == [*expected, expected[0]]
    by_total_length = ernie.model.generate_batch(TEXTS[:2], GenerationConfig(max_length=5), record_timestamps=True)
    assert tokens(by_total_length) == [expected[0][:2], expected[1][:4]]
    assert [len(output.timestamps) for output in by_total_length.values()] == [2, 4]
    assert ernie.model.generate_batch([]) == {}


def test_end_tokens_and_processors_that_read_the_history(ernie, with_and_without_running_ahead):
    ends = [alone(ernie.model, ids, max_new_tokens=4)[at] for ids, at in zip(TEXTS, (3, 0), strict=False)]
    lengths = []
    for options in (
        {"eos_token_id": ends},
        {"eos_token_id": ends, "min_new_tokens": 5, "repetition_penalty": 1.5, "no_repeat_ngram_size": 2},
        {"forced_eos_token_id": 7, "begin_suppress_tokens": ends, "do_sample": True, "top_k": 1},
    ):
        found = tokens(ernie.model.generate_batch(TEXTS, max_new_tokens=8, **options))
        assert found == [alone(ernie.model, ids, max_new_tokens=8, **options) for ids in TEXTS]
        lengths.append([len(answer) for answer in found[:2]])
    assert lengths[0] == [4, 1]


def test_a_request_without_a_length_has_the_calls(ernie):
    requests = [{"input_ids": [5], "max_new_tokens": None, **more} for more in ({}, {"repetition_penalty": 1.1})]
    assert list(map(len, tokens(ernie.model.generate_batch(requests, max_new_tokens=3)))) == [3, 3]


def test_an_answer_ends_with_the_context(ernie):
    results = ernie.model.generate_batch([[5] * 2045, [5] * 2048], max_new_tokens=9)
    assert len(results["req_0"].generated_tokens) == 3
    assert "no room within this model's context of 2048" in results["req_1"].error


def test_a_freed_place_is_refilled(ernie, batches, monkeypatch):
    requests = [{"input_ids": [5, 6], "max_new_tokens": limit} for limit in (20, 4, 4, 4, 4)]
    generate_together(ernie.model, requests, monkeypatch, **rows(2))
    assert len(batches) == 20  # the long request's steps, which the short ones all shared
    assert max(len(batch.counts) for batch in batches) == 2


def test_the_batch_is_sized_from_free_memory(ernie, batches, monkeypatch):
    page_bytes = 3 * 64 * 2 * 2 * 16 * 4
    monkeypatch.setattr(budget, "free_bytes", lambda device: 2 * 3 * page_bytes)
    generate_together(ernie.model, [[5, 6]] * 7, monkeypatch, max_new_tokens=6, **rows(8, max_memory_percent=0.5))
    assert max(len(batch.counts) for batch in batches) == 3


def test_a_bad_request_fails_alone(tiny_of, monkeypatch):
    tiny = tiny_of("lightonocr")
    good = dict(tiny.inputs([turn(picture(60, 90))]))
    bad = {
        "placeholders": {"input_ids": good["input_ids"]},
        "outside this model's vocabulary": [5, 9999],
        "one or more token ids": [],
        "one row": tiny.inputs([turn("a")], [turn("b")]),
        "must hold numbers": "Hello",
        "does not take labels": good | {"labels": good["input_ids"]},
        "max_new_tokens must be": good | {"max_new_tokens": 0},
        "not finite": good | {"pixel_values": good["pixel_values"] * torch.nan},
        "shape": good | {"pixel_values": good["pixel_values"][:, :2]},  # found only when the tower runs
    }
    *failed, last = generate_together(tiny.model, [*bad.values(), good], monkeypatch, max_new_tokens=4).values()
    for cause, output in zip(bad, failed, strict=True):
        assert output.status == RequestStatus.FAILED
        assert cause in output.error
    assert last.generated_tokens == alone(tiny.model, good, max_new_tokens=4)


def test_settings_that_would_be_ignored_are_refused(ernie):
    for options, cause in [
        ({"num_beams": 2}, "num_beams"),
        ({"use_mtp": True}, "use_mtp"),
        ({"max_time": 1.0}, "max_time"),
        ({"cache_implementation": "offloaded"}, "cache_implementation"),
        ({"stop_strings": ["."]}, "stop_strings needs a tokenizer"),
        ({"adapter": "absent"}, "no adapter 'absent'"),
        ({"logprobs": -1}, "logprobs"),
        ({"streamer": print}, "streamer"),
        ({"pixel_values": torch.zeros(1)}, "pixel_values"),
        (rows(0), "max_requests_per_batch"),
        (rows(2, max_memory_percent=80), "max_memory_percent"),
        (rows(2, return_logprobs=True), "return_logprobs"),
    ]:
        with pytest.raises((ValueError, TypeError), match=cause):
            ernie.model.stream_batch(TEXTS, **options)
    with pytest.raises(TypeError, match="one request for each conversation"):
        ernie.model.generate_batch(ernie.inputs([turn("a")]))


def test_a_setting_that_transformers_adds_later_is_refused(ernie, monkeypatch):
    monkeypatch.setattr("keenvl.engine.params.CONFIG_FIELDS", {*vars(GenerationConfig()), "lookahead"})
    with pytest.raises(ValueError, match="lookahead"):
        ernie.model.generate_batch(TEXTS, GenerationConfig(lookahead=4))


def test_each_request_may_have_its_own_settings(ernie):
    own = [{"repetition_penalty": 3.0}, {"max_length": 4}, {"suppress_tokens": list(range(200))}, {}]
    requests = [{"input_ids": ids} | settings for ids, settings in zip(TEXTS, own, strict=True)]
    results = ernie.model.generate_batch([*requests, {"input_ids": [5], "num_beams": 2}], max_new_tokens=7)
    assert "num_beams" in results.pop("req_4").error
    expected = [
        alone(ernie.model, ids, **settings if "max_length" in settings else settings | {"max_new_tokens": 7})
        for ids, settings in zip(TEXTS, own, strict=True)
    ]
    assert tokens(results) == expected


def test_a_sample_depends_on_its_own_seed_alone(ernie):
    def sample(requests, count, seed):
        torch.manual_seed(seed)
        return tokens(ernie.model.generate_batch(requests, do_sample=True, max_new_tokens=6, **rows(count)))

    first = sample([[5, 6]] * 3, 3, seed=0)
    assert first == sample([[5, 6]] * 3, 1, seed=0) != sample([[5, 6]] * 3, 3, seed=1)
    assert len(set(map(tuple, first))) == 3
    seeded = {"input_ids": [5, 6], "seed": 7}
    assert sample([[9], seeded], 2, seed=0)[1:] == sample([seeded], 2, seed=1)


def test_a_stream_reads_a_little_ahead_on_another_thread(ernie):
    readers = []

    def endless():
        while True:
            readers.append(threading.current_thread())
            yield [5, 6]

    stream = ernie.model.stream_batch(endless(), max_new_tokens=2, **rows(2))
    assert next(stream).request_id == "req_0"
    assert torch.is_grad_enabled()
    stream.close()
    readers[0].join(timeout=10)
    assert not readers[0].is_alive()
    assert len(readers) <= READ_AHEAD + 3


def test_an_iterator_that_raises_loses_no_earlier_request(ernie):
    def breaking():
        yield from TEXTS
        raise OSError("the disk went away")

    ended = []
    with pytest.raises(OSError, match="the disk went away"):
        ended.extend(ernie.model.stream_batch(breaking(), max_new_tokens=3))
    assert [len(output.generated_tokens) for output in ended] == [3] * len(TEXTS)
