"""Requests for the engine, and what each gives alone."""

import itertools

import torch

from keenvl.engine.speculation import Speculation
from tests.support.tiny import prompts

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
TEXTS = [[5, 6, 7], [9], [8, 4, 11, 12, 13, 20], [30, 31]]


def load_fast(tiny):
    return tiny.load(attn_implementation="triton", experts_implementation="triton", device_map=DEVICE)


def requests_for(tiny):
    conversations = [messages for batch in prompts(tiny.family).values() for messages in batch][2:]
    limits = itertools.cycle([9, 1, 14, 4, 6])
    return [{**tiny.inputs(messages), "max_new_tokens": next(limits)} for messages in conversations] + [
        {"input_ids": torch.tensor([ids]), "max_new_tokens": next(limits)} for ids in TEXTS[:2]
    ]


def alone(model, request, **options):
    request = {"input_ids": torch.tensor([request])} if isinstance(request, list) else request
    return model.generate(**request, **options)[0, request["input_ids"].shape[1] :].tolist()


def tokens(results):
    assert [output.error for output in results.values()] == [None] * len(results)
    return [output.generated_tokens for output in results.values()]


def add(engine, inputs, **settings):
    """Queue a request without starting the engine's thread, for a test that takes the steps itself."""
    engine._loop.add(request := engine._read(inputs, engine._settings(None, settings), next(engine._numbers)))
    return request


def drain(engine):
    for _ in range(5000):
        if not engine._loop.has_work:
            return
        engine._loop.step()
    raise AssertionError("The engine is making no progress.")


def draft_freely(monkeypatch):
    """As if checking a draft cost nothing, so that a short answer from a tiny model has many."""
    monkeypatch.setattr("keenvl.engine.drafter._PRIOR", (0.9,) * 7)
    monkeypatch.setattr(Speculation, "_time", lambda *unused: 1)
    monkeypatch.setattr(Speculation, "is_worth_waiting", lambda self, decoding: sum(it.length for it in decoding) % 4)


def assert_no_page_leaks(engine):
    for state in engine._loop.states:
        pool = state.pool
        assert not state._held
        assert not any(pool._users)
        assert sorted([*pool._free, *pool._idle]) == list(range(pool.capacity))
        assert set(pool._idle) == set(pool._key_of) == set(pool._page_of.values())


def prefers(wanted):
    """A logits processor for one request, which gives these tokens unless a mask forbids them."""
    lengths = []

    def process(ids, scores):
        lengths.append(ids.shape[1])
        if (index := lengths[-1] - lengths[0]) < len(wanted):
            scores[0, wanted[index]] += 1e4
        return scores

    return process
