"""Schemas, penalties and biases."""

import json
from collections import Counter
from typing import Literal

import jsonschema
import pydantic
import pytest
import torch

import keenvl
from keenvl.engine.grammar import Form
from keenvl.engine.sampler import Sampled
from tests.support.engine import TEXTS, add, alone, drain, prefers, tokens
from tests.support.tiny import turn

WORD = {"type": "string", "maxLength": 6}
SMALL = {"type": "integer", "minimum": -5, "maximum": 120}


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


class Line(pydantic.BaseModel, extra="forbid"):
    currency: Literal["EUR", "円"]
    count: int = pydantic.Field(ge=1, le=9)
    paid: bool | None


SCHEMAS = [
    record(name=WORD, age=SMALL),
    SMALL,
    {"type": "number", "minimum": 0, "maximum": 10, "multipleOf": 0.25},
    {"enum": ["a", 'b"c', 3, None, ["é"]]},
    {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 4},
    {"type": "array", "prefixItems": [WORD, SMALL], "items": False},
    {"type": "string", "pattern": r"^[A-Z]{2}-[0-9]{3}$"},
    {"type": "string", "format": "date"},
    {"anyOf": [record(left=SMALL), record(right=WORD), {"type": "null"}]},
    {"$ref": "#/$defs/list", "$defs": {"list": {"anyOf": [{"type": "null"}, record(next={"$ref": "#/$defs/list"})]}}},
    Line.model_json_schema(),
]


@pytest.mark.parametrize("family", ["ernie", "qwen3_vl"])  # SentencePiece with byte fallback, and byte-level BPE
def test_sampled_answers_validate(tiny_of, family, with_and_without_running_ahead):
    tiny, schemas = tiny_of(family), SCHEMAS * 5
    results = tiny.model.generate_batch(
        [{"input_ids": TEXTS[seed % 4], "schema": schema, "seed": seed} for seed, schema in enumerate(schemas)],
        tokenizer=tiny.processor,
        do_sample=True,
        top_k=0,
        suppress_tokens=[tiny.processor.tokenizer.convert_tokens_to_ids("<think>")],  # noise would never end a thought
        max_new_tokens=200,
    )
    for schema, result in zip(schemas, results.values(), strict=True):
        assert (result.error, result.finish_reason) == (None, "stop")
        jsonschema.validate(json.loads(result.text), schema, format_checker=jsonschema.FormatChecker())
    assert len({result.text for result in results.values()}) > 30


def test_steered_requests_change_no_other(ernie, with_and_without_running_ahead, small_pages):
    """Nor does preemption change them."""
    settings = [{}, {"schema": Line}, {}, {"frequency_penalty": 1.5}, {"schema": SCHEMAS[0]}, {"logit_bias": {9: 3}}]
    options = {"max_new_tokens": 40, "do_sample": True, "seed": 3}
    with keenvl.Engine(ernie.model, ernie.processor, max_cache_tokens=96) as engine:
        engine._loop.scheduler._soon_needed = lambda request: request.length
        requests = [add(engine, TEXTS[at % 4], **options, **own) for at, own in enumerate(settings)]
        drain(engine)
        assert engine.stats().preemptions
        for at, (request, own) in enumerate(zip(requests, settings, strict=True)):
            expected = engine.submit(TEXTS[at % 4], **options, **own).result()
            assert request.result.generated_tokens == expected.generated_tokens


def test_a_plain_request_waits_for_nothing(ernie, with_and_without_running_ahead, monkeypatch):
    monkeypatch.delattr(Sampled, "_inform_steering")
    results = ernie.model.generate_batch(TEXTS, max_new_tokens=4, frequency_penalty=0, logit_bias={})
    assert tokens(results) == [alone(ernie.model, ids, max_new_tokens=4) for ids in TEXTS]


def test_penalties_are_openais(ernie, with_and_without_running_ahead):
    bias, frequency, presence = {40: 6.0, 41: 5.0, 42: -100}, 0.7, 1.3

    def by_definition(ids, scores):
        for token, count in Counter(ids[0, 3:].tolist()).items():
            scores[0, token] -= count * frequency + presence
        return scores.index_add(1, torch.tensor(list(bias)), torch.tensor([list(bias.values())]))

    settings = {"logit_bias": bias, "frequency_penalty": frequency, "presence_penalty": presence}
    (answer,) = tokens(ernie.model.generate_batch([[40, 40, 7]], max_new_tokens=24, **settings))
    assert answer == alone(ernie.model, [40, 40, 7], max_new_tokens=24, logits_processor=[by_definition])
    assert 1 < answer.count(40) < 24


@pytest.mark.parametrize("is_opened_by_the_prompt", [True, False])
def test_a_schema_holds_after_the_thought(ernie, is_opened_by_the_prompt, with_and_without_running_ahead):
    tokenizer, thought = ernie.processor.tokenizer, ("" if is_opened_by_the_prompt else "<think>") + "hm {</think>"
    wanted = tokenizer(thought + "\n\nno JSON", add_special_tokens=False).input_ids
    with keenvl.Engine(ernie.model, ernie.processor) as engine:
        prompt = ernie.inputs([turn("Hello")]) if is_opened_by_the_prompt else TEXTS[0]
        text = engine.submit(prompt, schema=Line, logits_processor=[prefers(wanted)]).result().text
    assert text.startswith(thought + "\n\n")
    Line.model_validate_json(text.removeprefix(thought))


def test_an_answer_cannot_stop_in_its_thought(ernie):
    settings = {
        "logit_bias": {ernie.processor.tokenizer.eos_token_id: 100},
        "suppress_tokens": None,
        "max_new_tokens": 3,
    }
    with keenvl.Engine(ernie.model, ernie.processor) as engine:
        answers = [engine.submit(ernie.inputs([turn("Hello")]), schema=it, **settings) for it in (None, Line)]
        assert [answer.result().finish_reason for answer in answers] == ["stop", "length"]


def test_a_long_chain_of_references_does_not_overflow_the_stack(ernie):
    chain = {str(at): {"type": "array", "items": {"$ref": f"#/$defs/{at + 1}"}} for at in range(3000)} | {"3000": {}}
    with keenvl.Engine(ernie.model, ernie.processor) as engine:
        text = engine.submit([5], schema={"$ref": "#/$defs/0", "$defs": chain}, max_new_tokens=4).result().text
    assert text.lstrip().startswith("[")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"schema": {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}}, "uniqueItems"),
        ({"schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "Unsatisfiable"),
        ({"schema": {"$ref": "#/$defs/absent"}}, "cannot be enforced"),
        ({"schema": {"$ref": "#"}}, "cannot be enforced"),
        ({"schema": "object"}, "pydantic model class"),
        ({"schema": {"const": 7}, "suppress_tokens": list(range(3, 512))}, "forbid every token"),
        ({"logit_bias": {512: 1}}, "outside the vocabulary"),
        ({"logit_bias": {5: float("nan")}}, "finite"),
        ({"presence_penalty": "high"}, "finite"),
        ({"exponential_decay_length_penalty": (0, 1.1), "eos_token_id": []}, "needs an eos_token_id"),
    ],
)
def test_what_cannot_be_followed_is_an_error(ernie, settings, cause):
    with keenvl.Engine(ernie.model, ernie.processor) as engine, pytest.raises((ValueError, TypeError), match=cause):
        engine.submit([5], max_new_tokens=6, **settings).result()


def test_a_schema_needs_a_tokenizer(ernie):
    with pytest.raises(ValueError, match="schema needs a tokenizer"):
        ernie.model.generate_batch(TEXTS, schema=Line)


def test_equal_settings_share_their_processors(ernie):
    with keenvl.Engine(ernie.model) as engine:
        first, same, other = (add(engine, [5], do_sample=True, min_p=it).params for it in (0.1, 0.1, 0.2))
    assert first.shared_processors is same.shared_processors is not other.shared_processors


def test_a_pydantic_model_takes_other_keys_only_if_it_keeps_them():
    class Open(pydantic.BaseModel, extra="allow"):
        name: str

    class Inner(pydantic.BaseModel):
        counts: dict[str, int]

    class Outer(pydantic.BaseModel):
        inner: Inner
        open: Open

    validator = jsonschema.Draft202012Validator(Form.of(Outer).schema)
    good = {"inner": {"counts": {"any": 1}}, "open": {"name": "", "more": 1}}
    assert validator.is_valid(good)
    assert not validator.is_valid(good | {"more": 1})
    assert not validator.is_valid(good | {"inner": {"counts": {}, "more": 1}})
