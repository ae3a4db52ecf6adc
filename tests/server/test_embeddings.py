"""Last-token embeddings, from the engine and the server, against the base model of transformers' class."""

import pytest
import torch
import torch.nn.functional as F

import keenvl
from tests.server.helpers import NAME, data_uri, image_item, refused, serving
from tests.support.tiny import picture, turn

PHOTO = picture(90, 60)


@torch.no_grad()
def expected(tiny, *messages):
    return F.normalize(tiny.stock.model(**tiny.inputs(list(messages))).last_hidden_state[0, -1], dim=0)


def embed(server, **fields):
    return server.client.post("/embeddings", body=fields, cast_to=object)


def assert_same(ours, stock):
    torch.testing.assert_close(torch.as_tensor(ours), stock, atol=1e-5, rtol=0)


@pytest.fixture(scope="module")
def qwen(tiny_of):
    return tiny_of("qwen3_vl")


@pytest.fixture(scope="module")
def server(qwen):
    with serving(qwen.model, qwen.processor) as served:
        yield served


def test_embeddings_share_steps_with_answers_and_their_drafts(qwen):
    chats = [turn(PHOTO, "a cat"), turn("Hello"), turn(PHOTO, "a dog"), turn("Hello")]
    talking = {"input_ids": torch.tensor([[5, 6] * 4]), "draft": [7] * 20, "max_new_tokens": 20}
    with keenvl.Engine(qwen.model, max_batch_tokens=9) as engine:
        answer = engine.submit(talking)
        results = [it.result() for it in [engine.submit(qwen.inputs([chat]), embed=True) for chat in chats]]
        assert answer.result().embedding is None
    offline = qwen.model.generate_batch([talking | {"embed": False}, *map(qwen.inputs, zip(chats))], embed=True)
    for chat, *found in zip(chats, results, list(offline.values())[1:], strict=True):
        for result in found:
            assert_same(result.embedding, expected(qwen, chat))


def test_texts_through_openais_client(qwen, server):
    answer = server.client.embeddings.create(model=NAME, input=["Hello", "the total"])  # in base64
    for item, text in zip(answer.data, ("Hello", "the total"), strict=True):
        assert_same(item.embedding, expected(qwen, turn(text)))
    assert answer.usage.prompt_tokens == sum(qwen.inputs([turn(it)]).input_ids.numel() for it in ("Hello", "the total"))


def test_a_picture_with_an_instruction_and_fewer_dimensions(qwen, server):
    messages = [{"role": "user", "content": [image_item(data_uri("PNG", PHOTO["image"]))]}]
    body = embed(server, messages=messages, instruction="Find it.", dimensions=32)
    whole = expected(qwen, turn("Find it.", role="system"), turn(PHOTO))
    assert_same(body["data"][0]["embedding"], F.normalize(whole[:32], dim=0))


def test_token_ids_are_taken_as_they_are(qwen, server):
    ids = qwen.inputs([turn("Hello")]).input_ids[0].tolist()
    assert_same(embed(server, input=ids)["data"][0]["embedding"], expected(qwen, turn("Hello")))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({}, "either input or messages"),
        ({"input": ""}, "input"),
        ({"input": []}, "one or more token ids"),
        ({"input": "Hello", "dimensions": 97}, "embeddings have 96"),
        ({"input": [5], "instruction": "Find it."}, "cannot be added to token ids"),
        ({"input": ["a"] * 65}, "65 inputs"),
        ({"input": "Hello", "stream": True}, "stream"),
    ],
)
def test_what_is_refused(server, fields, cause):
    with refused(cause):
        embed(server, **fields)
