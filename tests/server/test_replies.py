"""Thoughts, tool calls and structured output."""

import functools
import json
import random
from pathlib import Path

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from transformers import AutoModelForImageTextToText

import keenvl
from keenvl.server import generation
from keenvl.server.conversation import Conversation
from keenvl.server.reply import Delta, Markup
from tests.engine.test_steering import Line
from tests.server.conftest import tool_processor
from tests.server.helpers import CHAT, NAME, TOOLS, ZOOM, data_uri, image_item, refused, serving
from tests.support.tiny import turn

CALL = '<tool_call>\n{"name": "zoom", "arguments": {"x": 3}}\n</tool_call>'
CALLED = ("zoom", '{"x": 3}')
THINKING = {"extra_body": {"chat_template_kwargs": {"enable_thinking": True}}}
BROKEN = '<tool_call>\n{"name": "zoom", x}\n</tool_call>'


def parts(choice):
    message = choice.message
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or []]
    return getattr(message, "reasoning_content", None), message.content, calls, choice.finish_reason


def whole_and_streamed(server, **options):
    options = {"model": NAME, "messages": [turn("Go")], "max_tokens": 200, "tools": TOOLS} | options
    whole = parts(server.client.chat.completions.create(**options).choices[0])
    with server.client.chat.completions.stream(**options) as stream:
        stream.until_done()
        assert parts(stream.current_completion_snapshot.choices[0]) == whole
    return whole


@pytest.mark.parametrize(
    ("said", "options", "expected"),
    [
        (" Plain. \n", {}, (None, " Plain. \n", [], "stop")),
        (f"Let me see.\n{CALL}\n{CALL}", {}, (None, "Let me see.", [CALLED] * 2, "tool_calls")),
        (f"{CALL}\n{CALL}", {"parallel_tool_calls": False}, (None, None, [CALLED], "tool_calls")),
        (f"hm\n</think>\n\n{CALL}", THINKING, ("hm", None, [CALLED], "tool_calls")),
        (f"{CALL}?</think>\n\nNo <think>.", THINKING, (f"{CALL}?", "No <think>.", [], "stop")),
        ("<think>\nhm\n</think>\n\nYes", {}, ("hm", "Yes", [], "stop")),
        ("still thinking", THINKING, ("still thinking", "", [], "stop")),
        (f"See\n{BROKEN} end", {}, (None, f"See\n{BROKEN} end", [], "stop")),
        (f"hm</think>{BROKEN}", THINKING, ("hm", BROKEN, [], "stop")),
        ("<tool_call>[1]</tool_call>", {}, (None, "<tool_call>[1]</tool_call>", [], "stop")),
        (CALL, {"max_tokens": 3}, (None, "<tool_call>\n{", [], "length")),
        (CALL, {"tool_choice": "none"}, (None, CALL, [], "stop")),
    ],
)
def test_an_answer_is_split(served, script, said, options, expected):
    script(served, said)
    assert whole_and_streamed(served, **options) == expected


def test_a_busy_server_joins_tokens_and_keeps_their_order(served, script, monkeypatch):
    monkeypatch.setattr(generation, "DELTAS_A_SECOND", 2)
    tokens = script(served, f"<think>hm</think>Let me see.{CALL}And then?")
    events = list(served.client.responses.create(model=NAME, input="Go", tools=TOOLS, stream=True))
    kinds = [item.type for item in events[-1].response.output]
    assert kinds == ["reasoning", "message", "function_call", "message"]
    assert events[-1].response.output_text == "Let me see.And then?"
    assert sum(event.type.endswith(".delta") for event in events) < 10 < len(tokens)


def test_the_split_does_not_depend_on_the_pieces(qwen):
    markup, draw = Markup(tool_processor(qwen).tokenizer), random.Random(0)
    fragments = ["<think>", "</think>", CALL, BROKEN, "<tool_call>", "\n", " ", "a", "<", "é"]

    def split(text, size):
        parser, delta = markup.parser_for(Conversation([], TOOLS), [5]), Delta(0)
        for start in range(0, len(text), size):
            parser.add(text[start : start + size], start + size >= len(text), delta)
        return delta.thought, delta.content, [call[1:] for call in delta.calls]

    for _ in range(200):
        text = "".join(draw.choices(fragments, k=6))
        assert split(text, 1) == split(text, 3) == split(text, 7), text


def test_ernie_spells_its_calls_out(ernie, script):
    template = "{{ tools }}<tool_call>" + ernie.processor.chat_template
    with serving(ernie.model, keenvl.AutoProcessor.from_pretrained(ernie.folder, chat_template=template)) as server:
        script(server, f"hm\n</think>\n\n{CALL}")
        assert whole_and_streamed(server) == ("hm", None, [CALLED], "tool_calls")
        script(server, "hm</think>No call.")
        named = {"type": "function", "function": {"name": "wait"}}
        assert whole_and_streamed(server, tool_choice=named) == ("hm", None, [("wait", "{}")], "tool_calls")


def test_a_checkpoints_own_response_template_is_used(qwen, script):
    processor = tool_processor(qwen)
    call = {"open_pattern": r"<\|vision_pad\|>(?P<name>\w+) ", "close": ";", "content": "json", "repeats": True}
    call["transform"] = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    fields = {"thinking": {"open": "((", "close": "))"}, "tool_calls": call, "content": {}}
    processor.tokenizer.response_template = {"start_anchor": "<|im_start|>assistant\n", "fields": fields}
    with serving(qwen.model, processor) as server:
        script(server, '((hm))So<|vision_pad|>zoom {"x": 3};')
        assert whole_and_streamed(server) == ("hm", "So", [CALLED], "tool_calls")


def test_a_model_without_tools_refuses_them(qwen):
    with serving(qwen.model, qwen.processor) as server, refused("no place for `tools`"):
        server.chat(tools=TOOLS)


def test_a_required_call_is_valid(served):
    options = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False, "temperature": 50, "seed": 0}
    options["logit_bias"] = {served.service._vocabulary.id_of("<think>"): -1e6}  # noise would never end a thought
    answers = [parts(choice) for choice in served.chat(**options, n=8, max_tokens=100).choices]
    valid = {("wait", "{}"), *(("zoom", f'{{"x": {x}}}') for x in (1, 2, 3))}
    assert all(len(calls) == 1 and calls[0] in valid and reason == "tool_calls" for _, _, calls, reason in answers)
    assert len({calls[0] for _, _, calls, _ in answers}) > 1


@pytest.mark.parametrize("written", ['{"x": "<tool_call>{}</tool_call>"}', '{"x": [1e999, 0.12345678901234567890]}'])
def test_enforced_json_comes_as_it_was_written(served, qwen, script, written):
    options = {"tools": [{"type": "function", "function": {"name": "zoom", "parameters": {"type": "object"}}}]}
    encode = functools.partial(qwen.processor.tokenizer.encode, add_special_tokens=False)
    spelt = [token for character in written for token in encode(character)]  # a string cannot hold a tag's own token
    before, after = map(encode, CALL.split(CALLED[1]))
    script(served, [*before, *spelt, *after])
    assert whole_and_streamed(served, **options, tool_choice="required") == (
        None,
        None,
        [("zoom", written)],
        "tool_calls",
    )
    script(served, spelt)
    assert whole_and_streamed(served, **options, response_format={"type": "json_object"}) == (None, written, [], "stop")


def test_kept_special_tokens_leave_out_the_one_that_ends_the_answer(served, script):
    kept = {"extra_body": {"skip_special_tokens": False}}
    script(served, "a<|vision_pad|>b")
    assert whole_and_streamed(served, **kept, stop="bc") == (None, "a<|vision_pad|>b", [], "stop")
    script(served, CALL)
    assert whole_and_streamed(served, **kept) == (None, None, [CALLED], "tool_calls")
    script(served, "12")
    number = {"type": "json_schema", "json_schema": {"name": "it", "schema": {"type": "integer"}}}
    assert served.text(**kept, response_format=number) == "12"


def test_parse(served, script):
    script(served, "hm</think>\n\nNot JSON")
    answer = served.client.chat.completions.parse(model=NAME, messages=[turn("Go")], response_format=Line, **THINKING)
    assert (type(answer.choices[0].message.parsed), answer.choices[0].message.reasoning_content) == (Line, "hm")
    assert answer.usage.completion_tokens_details.reasoning_tokens == 3
    script(served, "Not JSON")
    assert type(served.client.responses.parse(model=NAME, input="Go", text_format=Line).output_parsed) is Line
    with pytest.raises(openai.LengthFinishReasonError):
        served.client.chat.completions.parse(model=NAME, messages=[turn("Go")], response_format=Line, max_tokens=4)


def test_with_tools_and_a_format_the_model_chooses(served, script):
    as_json = {"response_format": {"type": "json_object"}}
    script(served, CALL)
    assert whole_and_streamed(served, **as_json)[2] == [CALLED]
    script(served, ' {"a": [1]} and more')
    assert whole_and_streamed(served, **as_json) == (None, '{"a": [1]}', [], "stop")


@pytest.fixture
def prompts(served, monkeypatch):
    """The text of each prompt that the model is given."""
    seen, reader = [], served.service._reader
    read = reader.read

    def noting(prompt):
        seen.append(reader._tokenizer.decode((inputs := read(prompt))["input_ids"][0]))
        return inputs

    monkeypatch.setattr(reader, "read", noting)
    return seen


def test_a_tool_loop(served, script, prompts):
    script(served, f"Let me see.\n{CALL}")
    messages = [turn("Go")]
    messages.append(said := served.chat(messages=messages, tools=TOOLS, max_tokens=99).choices[0].message)
    messages.append({"role": "tool", "tool_call_id": said.tool_calls[0].id, "content": "a cat"})
    script(served, "A cat.")
    assert served.text(messages=messages, tools=TOOLS) == "A cat."
    assert f"Let me see.\n{CALL}<|im_end|>\n<|im_start|>user\n<tool_response>\na cat\n" in prompts[-1]


@pytest.mark.parametrize("arguments", ["{}", "", "null", None])
def test_a_call_is_read_however_a_client_keeps_it(served, prompts, arguments):
    function = {"name": "wait", "arguments": arguments}
    said = {"role": "assistant", "tool_calls": [{"id": 1, "call_id": "a", "type": "", "function": function}]}
    served.post(CHAT, [turn("Go"), said, {"role": "tool", "tool_call_id": 1, "content": "ok"}])
    call = {"type": "function_call", "call_id": "a", "namespace": "mine", **function}
    served.post("responses", [turn("Go"), call, {"type": "function_call_output", "call_id": "a", "output": "ok"}])
    assert prompts[0] == prompts[1]
    assert '<tool_call>\n{"name": "wait", "arguments": {}}\n</tool_call>' in prompts[0]


def test_a_tool_loop_with_responses(served, script, prompts):
    options, items = {"model": NAME, "tools": [{"type": "function", **ZOOM}]}, [turn("Go")]
    script(served, f"<think>hm</think>Let me see.\n{CALL}")
    events = list(served.client.responses.create(input=items, stream=True, **options))
    adapter = pydantic.TypeAdapter(ResponseStreamEvent)
    assert [adapter.validate_python(event.to_dict()).sequence_number for event in events] == list(range(len(events)))
    with served.client.responses.stream(input=items, **options) as stream:
        text = "".join(event.delta for event in stream if event.type == "response.output_text.delta")
        thought, message, call = Response.model_validate(stream.get_final_response().to_dict()).output
    assert (thought.content[0].text, message.content[0].text, text) == ("hm", "Let me see.", "Let me see.")
    assert (call.name, json.loads(call.arguments)) == ("zoom", {"x": 3})

    items += [thought, message, call, {"type": "function_call_output", "call_id": call.call_id, "output": "a cat"}]
    script(served, "A cat.")
    assert served.client.responses.create(input=items, **options).output_text == "A cat."
    assert f"Let me see.\n{CALL}<|im_end|>\n<|im_start|>user\n<tool_response>\na cat\n" in prompts[-1]


@pytest.mark.slow
@pytest.mark.real_weights
def test_real_weights_read_the_invoices_total():
    from PIL import Image

    class Invoice(pydantic.BaseModel):
        total_due: float

    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    model, processor = AutoModelForImageTextToText.from_pretrained(name), keenvl.AutoProcessor.from_pretrained(name)
    invoice = image_item(data_uri("PNG", Image.open(Path(__file__).parents[2] / "examples/invoice.png")))
    with serving(model, processor) as server:
        messages = [turn(invoice, "What is the total due? Answer in JSON.")]
        answer = server.client.chat.completions.parse(
            model=NAME, messages=messages, response_format=Invoice, max_tokens=40
        )
    assert answer.choices[0].message.parsed == Invoice(total_due=1284.5)
