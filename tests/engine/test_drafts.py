"""Drafts save steps and change no token."""

import json
import math
import shutil
from collections import Counter
from random import Random

import pytest
import torch
from transformers import AutoModelForImageTextToText, DynamicCache, MaxLengthCriteria

import keenvl
from keenvl.engine.drafter import Drafter, draft_of
from keenvl.engine.loop import Loop
from keenvl.engine.model import StateSpec, Workload
from keenvl.engine.sampler import Chosen, Download, Sampled
from keenvl.engine.speculation import Speculation
from keenvl.engine.state import PagedState
from tests.support.engine import add, alone, assert_no_page_leaks, draft_freely, drain, load_fast, prefers
from tests.support.tiny import picture, turn

PROMPT, LONG = [5, 6, 7], {"max_new_tokens": 40}
VARIED = {"do_sample": True, "temperature": 2.0, "top_p": 0.95, "seed": 1}


def run(model, inputs=PROMPT, **settings):
    (result,) = model.generate_batch([inputs], **settings).values()
    assert result.error is None
    return result


def spoilt(answer, seed=0):
    draw = Random(seed)
    edits = ([token] if draw.random() < 0.85 else draw.choice([[], [9], [token, 9]]) for token in answer)
    return [token for edit in edits for token in edit]


@pytest.mark.usefixtures("small_pages", "with_and_without_running_ahead")
def test_greedy_tokens_are_transformers_whatever_the_draft(tiny, monkeypatch):
    draft_freely(monkeypatch)
    inputs = dict(tiny.inputs([turn(picture(90, 60), "read")]))
    expected = alone(tiny.model, inputs, max_new_tokens=24)
    drafts = [expected, spoilt(expected), expected[::-1], inputs["input_ids"], []]
    results = list(tiny.model.generate_batch([inputs | {"draft": it} for it in drafts], max_new_tokens=24).values())
    assert [result.generated_tokens for result in results] == [expected] * len(drafts)
    if tiny.is_recurrent:
        assert not any(result.drafted_tokens for result in results)
        return
    assert results[0].accepted_tokens > 12
    assert results[2].accepted_tokens < results[2].drafted_tokens


@pytest.mark.usefixtures("small_pages", "with_and_without_running_ahead")
def test_a_window_loses_no_page_that_a_rejected_draft_had_passed(tiny_of, tmp_path, monkeypatch):
    draft_freely(monkeypatch)
    folder = shutil.copytree(tiny_of("lightonocr").folder, tmp_path / "model")
    values = json.loads((folder / "config.json").read_text())
    kinds = ["sliding_attention", "full_attention", "sliding_attention"]
    values["text_config"] |= {"use_sliding_window": True, "sliding_window": 5, "layer_types": kinds}
    (folder / "config.json").write_text(json.dumps(values))
    model = AutoModelForImageTextToText.from_pretrained(folder)
    expected, engine = run(model, **LONG, **VARIED).generated_tokens, keenvl.Engine(model)
    requests = [add(engine, PROMPT, **LONG, **VARIED, draft=spoilt(expected, seed)) for seed in range(3)]
    drain(engine)
    assert [request.result.generated_tokens for request in requests] == [expected] * 3
    assert all(0 < it.result.accepted_tokens < it.result.drafted_tokens for it in requests)
    assert len(engine._loop.states) == 2
    assert_no_page_leaks(engine)


@pytest.mark.usefixtures("with_and_without_running_ahead")
@pytest.mark.parametrize(
    "settings",
    [
        {"logprobs": 2},
        {"repetition_penalty": 1.5, "min_new_tokens": 9},
        {"frequency_penalty": 0.7, "logit_bias": {8: 3}},
        {"min_p": 0.1},
        {"stop_when": lambda ids: len(ids) == 21},
        {"schema": {"type": "string", "minLength": 30, "maxLength": 30}},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_a_seed_gives_the_same_answer_under_each_setting(ernie, monkeypatch, settings):
    draft_freely(monkeypatch)
    settings = {**settings, **LONG, **VARIED, "tokenizer": ernie.processor}
    plain = run(ernie.model, **settings)
    drafted = run(ernie.model, **settings, draft=spoilt(plain.generated_tokens))
    for field in ("generated_tokens", "text", "finish_reason"):
        assert getattr(drafted, field) == getattr(plain, field)
    assert drafted.logprobs == pytest.approx(plain.logprobs, abs=1e-4)
    assert drafted.accepted_tokens


@pytest.mark.usefixtures("with_and_without_running_ahead")
def test_a_processor_sees_only_tokens_that_are_kept(ernie, monkeypatch):
    draft_freely(monkeypatch)
    wanted, seen = list(range(20, 40)), []
    processors = [prefers(wanted), lambda ids, scores: seen.append(ids[0].tolist()) or scores]
    result = run(ernie.model, max_new_tokens=20, logits_processor=processors, draft=spoilt(wanted))
    assert 0 < result.accepted_tokens < result.drafted_tokens
    assert seen == [PROMPT + wanted[:count] for count in range(20)]


def chi_square_of_sampling(ernie):
    """Of the first three of 4 tokens from a choice of 3, over 600 seeds, against transformers' probabilities."""
    allowed, count = [11, 12, 13], 600
    banned = sorted(set(range(ernie.model.config.get_text_config().vocab_size)) - set(allowed))
    settings = {"do_sample": True, "temperature": 2.0, "top_k": 0, "suppress_tokens": banned, "max_new_tokens": 4}
    requests = [{"input_ids": PROMPT, "seed": seed, "draft": [11, 12, 13, 11, 12]} for seed in range(count)]
    batching = keenvl.engine.offline.OfflineEngine(ernie.model, max_requests_per_batch=150)
    results = list(batching.stream(requests, None, settings, with_timestamps=False))
    assert sum(result.drafted_tokens for result in results) > count

    answers = torch.cartesian_prod(*[torch.arange(3)] * 4)
    ids = torch.cat([torch.tensor(PROMPT).expand(len(answers), -1), answers + allowed[0]], dim=1)
    with torch.no_grad():
        steps = (ernie.stock(input_ids=ids).logits[:, -5:-1, allowed] / 2).softmax(-1)
    expected = count * steps.gather(2, answers[..., None]).prod(1).view(27, 3).sum(1)
    found = Counter(tuple(result.generated_tokens[:3]) for result in results)
    observed = torch.tensor([found[tuple(it)] for it in (answers[::3, :3] + allowed[0]).tolist()])
    return ((observed - expected) ** 2 / expected).sum()


def test_sampling_follows_the_model_and_a_biased_rule_would_not(ernie, monkeypatch):
    limit = 54.05  # which 26 degrees of freedom pass once in 1,000 times
    draft_freely(monkeypatch)
    assert chi_square_of_sampling(ernie) < limit

    read, draw = keenvl.engine.choices.Choices.__iter__, Random(0)

    def leaning(choices):
        """One time in four, a drafted token is kept whatever was drawn."""
        sampled = choices.sampled
        drafted = [choices._drafted[row] for row in choices._rows]
        pairs = zip(sampled.read(), drafted, strict=True)
        changed = [Chosen(it, None, None) if it is not None and draw.random() < 0.25 else own for own, it in pairs]
        sampled.read = lambda: changed
        return read(choices)

    monkeypatch.setattr(keenvl.engine.choices.Choices, "__iter__", leaning)
    assert chi_square_of_sampling(ernie) > limit


class TestLengths:
    @staticmethod
    def after(answer, given):
        drafter = Drafter(given, [], None)
        for token in answer:
            drafter.follow(token)
        return drafter

    def test_a_text_is_followed_in_its_order_and_a_loop_past_its_end(self):
        given = [1, 2, 3, 4, 5, 6, 7, 1, 2, 8, 9]
        assert [token for token, _ in self.after([1, 2], given).guesses(3)] == [3, 4, 5]
        assert [token for token, _ in self.after([4, 5, 6, 50, 1, 2], given).guesses(3)] == [8, 9]
        assert [token for token, _ in self.after([7, 8, 7, 8], []).guesses(5)] == [7, 8, 7, 8, 7]

    def test_a_right_draft_grows_and_a_wrong_one_is_given_up(self, ernie, batches):
        answer = run(ernie.model, max_new_tokens=60, **VARIED | {"temperature": 50.0}).generated_tokens
        misleading = [it for token in answer for it in (token, 9, 9)]
        for draft, least, most in ((answer, 40, 59), (misleading, 0, 6)):
            result = run(ernie.model, max_new_tokens=60, **VARIED | {"temperature": 50.0}, draft=draft)
            assert least <= result.drafted_tokens <= most

    def test_a_mixture_drafts_less_than_a_dense_model_of_its_active_size(self, ernie):
        request = add(keenvl.Engine(ernie.model), PROMPT, **LONG, draft=[])
        request.drafter = self.after(range(20, 26), range(20, 60))
        specs = [StateSpec((2, 4, 128), torch.bfloat16, torch.device("cpu"), None)] * 28
        works = Workload(7e9, 0, 0, 3.5e9), Workload(3e9, 42e9, 6 / 64, 3.5e9)
        dense, sparse = (Speculation(it, specs, 10**5, True).choose([request], 99).get(request, []) for it in works)
        assert len(sparse) < 4 < len(dense)

    def test_the_workload_leaves_out_the_vision_experts(self, ernie):
        work, named = keenvl.Engine(ernie.model)._runner.model.describe_work(), ernie.model.named_parameters()
        assert work.expert_bytes == sum(weight.nbytes for name, weight in named if "text_moe.experts" in name) > 0

    def test_prompt_lookup_num_tokens_is_the_limit(self, ernie, monkeypatch, batches):
        draft_freely(monkeypatch)
        answer = run(ernie.model, **LONG, **VARIED).generated_tokens
        for limit, longest in ((0, 1), (3, 4), (99, 16)):
            batches.clear()
            run(ernie.model, **LONG, **VARIED, draft=answer, prompt_lookup_num_tokens=limit)
            assert max(batch.counts[0] for batch in batches[1:]) == longest

    def test_a_state_that_cannot_go_back_gets_none(self, ernie, monkeypatch):
        draft_freely(monkeypatch)
        monkeypatch.setattr(PagedState, "takes_drafts", False)
        assert not run(ernie.model, **LONG, draft=run(ernie.model, **LONG).generated_tokens).drafted_tokens


@pytest.mark.parametrize(
    ("draft", "cause"),
    [("a text", "token ids"), ([[5], [6]], "token ids"), ([1.5], "token ids"), (7, "token ids"), ([-1], "outside"),
     ([10**6], "outside"), ([5, [6]], "token ids"), ({"input_ids": [5]}, "token ids")],
)  # fmt: skip
def test_a_draft_that_is_not_token_ids_is_refused(ernie, draft, cause):
    with keenvl.Engine(ernie.model) as engine, pytest.raises((TypeError, ValueError), match=cause):
        engine.submit(PROMPT, draft=draft)
    with pytest.raises((TypeError, ValueError), match=cause):
        ernie.model.generate_batch([PROMPT], draft=draft)


def test_an_error_at_a_drafts_later_position_fails_nothing(ernie, monkeypatch):
    draft_freely(monkeypatch)
    expected, init = run(ernie.model, **LONG, **VARIED).generated_tokens, Sampled.__init__

    def failing(self, logits, requests, *others):
        if requests[0].computed < requests[0].length and requests[0].result.drafted_tokens > len(failures) * 20:
            failures.append(None)
            raise RuntimeError("cannot allocate memory")
        init(self, logits, requests, *others)

    failures = []
    monkeypatch.setattr(Sampled, "__init__", failing)
    assert run(ernie.model, **LONG, **VARIED, draft=expected).generated_tokens == expected
    assert failures


def test_drafting_requests_take_turns_but_a_stream_waits_for_one_chunk_at_most(ernie, monkeypatch, batches):
    draft_freely(monkeypatch)
    monkeypatch.setattr(Loop, "runs_ahead", True)
    monkeypatch.setattr(Download, "has_arrived", False)
    monkeypatch.setattr(Speculation, "fills_a_step", lambda self, ready: sum(it.pending for it in ready) > 1)
    monkeypatch.setattr(Speculation, "is_worth_waiting", lambda self, decoding: True)
    engine, endless = keenvl.Engine(ernie.model, max_batch_tokens=64), {"max_new_tokens": 400, "logit_bias": {9: 99}}
    for _ in range(4):
        add(engine, PROMPT, **endless, draft=[])
    for _ in range(12):
        engine._loop.step()
    assert [batch.decoding for batch in batches[-4:]] == [2] * 4
    add(engine, [7] * 300, max_new_tokens=1)
    for _ in range(5):
        engine._loop.step()
    assert [(batch.decoding, len(batch.tokens)) for batch in batches[-4:]] == [(4, 64)] * 4


def test_any_text_gives_a_valid_draft(ernie):
    tokenizer = ernie.processor.tokenizer
    ids = draft_of(f"total \ud800\0{tokenizer.eos_token}" * 10**5, tokenizer, vocabulary=200)
    assert 0 < len(ids) < 10**6
    assert max(ids) < 200


class TestPromptLookup:
    class Streamer(list):
        def put(self, ids):
            self.extend(ids.flatten().tolist())

        def end(self):
            self.append(None)

    @pytest.mark.usefixtures("with_and_without_running_ahead")
    def test_it_takes_fewer_steps_to_the_same_tokens(self, ernie, monkeypatch, batches):
        draft_freely(monkeypatch)
        ids = torch.tensor([[*range(20, 40), 5]])
        options = {"max_new_tokens": 20, "prompt_lookup_num_tokens": 7, "streamer": (streamed := self.Streamer())}
        out = ernie.model.generate(ids, logits_processor=[prefers(range(20, 40))], **options)
        assert [*out[0].tolist(), None] == [*ids[0].tolist(), *range(20, 40), None] == streamed
        assert any(batch.decoding for batch in batches)
        assert len(batches) < 10

    def test_it_stops_where_plain_generate_does(self, ernie, monkeypatch):
        draft_freely(monkeypatch)
        inputs = ernie.inputs([turn(picture(90, 60), "read")])
        answer, length = alone(ernie.model, inputs, **LONG), inputs["input_ids"].shape[1]
        for options in (
            {**LONG, "eos_token_id": answer[9]},
            {**LONG, "stopping_criteria": [lambda ids, scores, **_: torch.tensor([ids.shape[1] == length + 7])]},
            {**LONG, "stop_strings": ernie.processor.decode(answer[5:7]), "tokenizer": ernie.processor.tokenizer},
            {"max_length": length + 11},
            {"max_new_tokens": 5, "stopping_criteria": [MaxLengthCriteria(length + 9)]},
        ):
            expected = alone(ernie.model, inputs, **options)
            assert alone(ernie.model, inputs, **options, prompt_lookup_num_tokens=4) == expected

    def test_torchs_seed_decides_a_sampled_answer(self, ernie):
        def sample(seed):
            torch.manual_seed(seed)
            return alone(ernie.model, PROMPT, max_new_tokens=9, do_sample=True, prompt_lookup_num_tokens=4)

        assert sample(1) == sample(1) != sample(2)

    def test_a_call_that_wants_a_cache_or_scores_gets_them(self, ernie):
        ids, options = torch.tensor([PROMPT]), {"max_new_tokens": 6, "prompt_lookup_num_tokens": 4}
        out = ernie.model.generate(ids, **options, return_dict_in_generate=True, output_scores=True)
        assert len(out.scores) == 6
        assert torch.equal(ernie.model.generate(ids, **options, cache=(cache := DynamicCache())), out.sequences)
        assert cache.get_seq_length() == 8

    def test_pictures_may_come_encoded(self, tiny_of):
        tiny = tiny_of("qwen3_vl")
        inputs = dict(tiny.inputs([turn(picture(90, 60), "read")]))
        expected = alone(tiny.model, inputs, max_new_tokens=6)
        encoded = {"image": tiny.model.get_image_features(inputs.pop("pixel_values"), inputs["image_grid_thw"])}
        options = {"max_new_tokens": 6, "mm_encoder_outputs": encoded, "prompt_lookup_num_tokens": torch.tensor(3)}
        assert alone(tiny.model, inputs, **options) == expected

    def test_embeddings_give_plain_generates_answer(self, ernie):
        ids = torch.tensor([PROMPT * 3])
        inputs = {"input_ids": ids, "inputs_embeds": ernie.model.get_input_embeddings()(ids).detach()}
        assert alone(ernie.model, inputs, **LONG, prompt_lookup_num_tokens=4) == alone(ernie.model, inputs, **LONG)

    def test_a_processor_may_write_its_own_tensors_in_inference_mode(self, ernie):
        with torch.inference_mode():
            calls = torch.zeros(())
            processors = [lambda ids, scores: scores + 0 * calls.add_(1)]
            alone(ernie.model, PROMPT, max_new_tokens=5, prompt_lookup_num_tokens=4, logits_processor=processors)
        assert calls == 5

    def test_an_error_is_raised(self, ernie):
        with pytest.raises(ValueError, match="not finite"):
            alone(
                ernie.model, PROMPT, **LONG, prompt_lookup_num_tokens=4, logits_processor=[lambda _, it: it * math.nan]
            )


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["ernie", "lightonocr"])
def test_drafts_run_on_graphs_that_the_engine_captured_ahead(tiny_of, family, monkeypatch):
    draft_freely(monkeypatch)
    tiny = tiny_of(family)
    fast, prompts = load_fast(tiny), [[5 + row] * (3 + 40 * row) for row in range(5)]
    expected = [alone(tiny.model, ids, **LONG) for ids in prompts]
    with keenvl.Engine(fast, max_requests_per_batch=8, max_batch_tokens=128) as engine:
        engine.submit(PROMPT, max_new_tokens=1, draft=[]).result()
        monkeypatch.setattr(keenvl.engine.runner.Runner, "run_eagerly", None)
        answers = [engine.submit(ids, **LONG, draft=spoilt(it)) for ids, it in zip(prompts, expected, strict=True)]
        results = [answer.result() for answer in answers]
    assert [result.generated_tokens for result in results] == expected
    assert all(result.accepted_tokens for result in results)
