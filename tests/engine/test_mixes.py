"""Whatever else happens in the engine, each request gives the tokens that it gives alone, and no page leaks."""

import random

import pytest
import torch

import keenvl
from keenvl.engine.loop import Loop
from keenvl.engine.pages import PagePool
from keenvl.engine.sampler import Download
from keenvl.engine.speculation import Speculation
from keenvl.kernels.reference import ReferenceOps
from keenvl.modeling.decoder import DecoderLayer
from keenvl.modeling.runnable import Runnable
from tests.support.engine import add, alone, assert_no_page_leaks, draft_freely, drain, load_fast, tokens
from tests.support.tiny import VIDEO_FAMILIES, picture, turn, video

LONGEST = 10
SAMPLED = {"do_sample": True, "temperature": 1.5, "top_p": 0.9, "seed": 3}
SETTINGS = [{}, {"repetition_penalty": 1.3}, SAMPLED]
POISON = 77  # a step with this token at the start of a prompt fails


def kinds_of_request(tiny):
    """Several begin alike, and one is another's twin but for its pixels."""
    first, second = picture(90, 60), picture(90, 60, seed=1)
    chats = [[first, "describe"], [first, "read the total"], [second, "describe"], ["and", first, second], ["Hello"]]
    if tiny.family in VIDEO_FAMILIES:
        chats.append([video(), "describe"])
    lists = [[9], list(range(10, 33)), [*range(10, 26), 5, 6]]
    return [dict(tiny.inputs([turn(*items)])) for items in chats] + [{"input_ids": torch.tensor([it])} for it in lists]


def answers_alone(tiny, model):
    """A greedy answer is `generate`'s, which equals transformers'. A sampled one is what an empty engine gives."""
    requests, found = kinds_of_request(tiny), {}
    for kind, inputs in enumerate(requests):
        for choice, settings in enumerate(SETTINGS):
            if settings is SAMPLED:
                (found[kind, choice],) = tokens(model.generate_batch([inputs], max_new_tokens=LONGEST, **settings))
            else:
                found[kind, choice] = alone(tiny.model, inputs, max_new_tokens=LONGEST, **settings)
    return requests, found


def inject_failures(monkeypatch, draw, engine):
    """Memory runs out at random, in any part of a step, unless a request has all of it."""

    def sometimes(owner, name):
        method = getattr(owner, name)

        def failing(*arguments, **options):
            is_capturing = torch.cuda.is_available() and torch.cuda.is_current_stream_capturing()
            if engine._loop._has_all_memory is None and not is_capturing and draw.random() < 0.015:
                raise torch.OutOfMemoryError("injected")
            return method(*arguments, **options)

        monkeypatch.setattr(owner, name, failing)

    for owner, name in ((DecoderLayer, "forward"), (Runnable, "encode"), (Runnable, "logits"), (ReferenceOps, "draw")):
        sometimes(owner, name)
    sometimes(PagePool, "_grow")
    batch_of = Loop._batch

    def poisoned(loop, chunks):
        if any(request.result.prompt_ids[0] == POISON for request, *_ in chunks):
            raise KeyError("poison")
        return batch_of(loop, chunks)

    monkeypatch.setattr(Loop, "_batch", poisoned)


def run_a_mix(model, requests, expected, seed, monkeypatch, page_size):
    draw = random.Random(seed)
    monkeypatch.setattr("keenvl.engine.budget.PAGE_SIZE", page_size)
    monkeypatch.setattr("keenvl.engine.pages._FIRST_TOKENS", 8)
    monkeypatch.setattr("keenvl.engine.scheduler.HEADROOM", draw.choice([1, 1, 128]))
    monkeypatch.setattr("keenvl.engine.loop._STEPS_TO_REGROW", draw.choice([4, 64]))
    draft_freely(monkeypatch)
    if seed % 2:
        monkeypatch.setattr(Loop, "runs_ahead", True)
        monkeypatch.setattr(Download, "has_arrived", property(lambda self: draw.random() < 0.2))
    engine = keenvl.Engine(
        model,
        max_requests_per_batch=draw.choice([3, 8]),
        max_batch_tokens=draw.choice([5, 17, 64, 2048]),
        max_cache_tokens=draw.choice([12, 20, 500]) * page_size // (1 if page_size < 16 else 4),
    )
    monkeypatch.setattr(Speculation, "fills_a_step", lambda self, ready: bool(ready) and draw.random() < 0.5)
    inject_failures(monkeypatch, draw, engine)

    submitted, cancelled = [], set()
    for _ in range(16):
        kind, choice, limit = draw.randrange(len(requests)), draw.randrange(len(SETTINGS)), draw.randint(1, LONGEST)
        answer, settings = expected[kind, choice][:limit], SETTINGS[choice] | {"max_new_tokens": limit}
        if draw.random() < 0.3:
            settings["eos_token_id"] = draw.choice(answer)
            answer = answer[: answer.index(settings["eos_token_id"]) + 1]
        if draw.random() < 0.5:
            settings["draft"] = [it if draw.random() < 0.85 else 5 for it in expected[kind, choice]]
        if draw.random() < 0.1:
            submitted.append((add(engine, [POISON, 5, 6]), None))
        submitted.append((add(engine, requests[kind], **settings), answer))
        for _ in range(draw.choice([0, 0, 1, 4])):
            engine._loop.step()
        if draw.random() < 0.15 and (victim := draw.choice(submitted)[0]).result.finish_reason is None:
            engine._loop.end(victim, "cancelled")
            cancelled.add(victim)
    drain(engine)

    for request, answer in submitted:
        result = request.result
        if request in cancelled:
            assert result.finish_reason == "cancelled"
            assert result.generated_tokens == (answer or [])[: len(result.generated_tokens)]
        elif answer is None:
            assert isinstance(request.error, KeyError)
        else:
            assert (result.error, result.generated_tokens) == (None, answer), f"seed {seed}"
    assert_no_page_leaks(engine)
    results = [request.result for request, _ in submitted]
    counts = [(it.cached_tokens, it.accepted_tokens, it.drafted_tokens - it.accepted_tokens) for it in results]
    return engine.stats().preemptions, *map(sum, zip(*counts, strict=True))


def run_mixes(model, requests, expected, seeds, page_sizes):
    counts = []
    for seed in seeds:
        with pytest.MonkeyPatch.context() as patch:
            counts.append(run_a_mix(model, requests, expected, seed, patch, page_sizes[seed // 2 % len(page_sizes)]))
    preemptions, cached_tokens, accepted, rejected = map(sum, zip(*counts, strict=True))
    assert preemptions
    assert cached_tokens
    assert bool(accepted) == bool(rejected) != model.model.decoder.spec.is_recurrent  # which takes no drafts


def test_seeded_mixes(tiny):
    run_mixes(tiny.model, *answers_alone(tiny, tiny.model), range(8), page_sizes=(4, 3))


@pytest.mark.gpu
def test_seeded_mixes_on_the_kernels_and_graphs(tiny):
    fast = load_fast(tiny)
    run_mixes(fast, *answers_alone(tiny, fast), range(8), page_sizes=(16,))
    assert "cuda_graph" in fast.backends_used()["decoding"]
