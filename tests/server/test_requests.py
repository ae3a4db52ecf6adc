"""What the three endpoints read, follow and refuse."""

import base64
import functools
import http.server
import json
import threading

import pytest
import torch
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response

from tests.processing.helpers import blank_pdf
from tests.server.helpers import CHAT, NAME, PHOTO, PNG, TOOLS, data_uri, image_item, refused, serving
from tests.support.engine import draft_freely
from tests.support.tiny import picture, turn, video

PDF = data_uri("PDF", *video(2, 30, 30)["video"])
LONG_PDF = base64.b64encode(blank_pdf(150)).decode()
GIF = data_uri("GIF", *video(8, 56, 56)["video"], duration=500)
LONG_GIF = data_uri("GIF", *video(40, 56, 56)["video"], duration=250)


def settings(**fields):
    return {"generation_config": json.dumps(fields)}


def test_each_family_answers_as_transformers_does(tiny):
    inputs = tiny.inputs([turn(PHOTO, "describe")])
    expected = tiny.processor.decode(tiny.stock.generate(**inputs, max_new_tokens=8)[0, -8:], skip_special_tokens=True)
    large = data_uri("PNG", picture(400, 300)["image"])
    with serving(tiny.model, tiny.processor) as server:
        answer = server.chat(image_item(PNG), "describe")
        low, high = (server.chat(image_item(large, detail=it)).usage.prompt_tokens for it in ("low", "high"))
    message = answer.choices[0].message
    if tiny.family == "ernie":  # whose prompt opens a thought
        assert (message.reasoning_content, message.content) == (expected.strip(), "")
    else:
        assert message.content == expected
    assert (answer.usage.prompt_tokens, answer.choices[0].finish_reason) == (inputs["input_ids"].shape[1], "length")
    assert low < high or (low == high and tiny.family.startswith("gemma"))  # whose tiny pictures are the smallest


def test_a_stream_adds_up_and_has_the_clients_types(served):
    fields = {"n": 2, "temperature": 1, "seed": 5, "max_tokens": 12, "logprobs": True, "top_logprobs": 2}
    whole = ChatCompletion.model_validate(served.post(CHAT, **fields))
    streamed = {"messages": [turn("Hello")], "stream": True, "stream_options": {"include_usage": True}}
    *events, done, _ = served.http.post(f"{served.url}/v1/{CHAT}", json=fields | streamed).text.split("\n\n")
    *chunks, last = (ChatCompletionChunk.model_validate_json(event.removeprefix("data: ")) for event in events)
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(it.delta.content or "" for it in own) == choice.message.content
        entries = [entry.bytes for it in own[1:] for entry in it.logprobs.content]
        assert entries == [entry.bytes for entry in choice.logprobs.content]
        assert [it.finish_reason for it in own] == [None] * (len(own) - 1) + ["length"]
    assert (done, last.usage.completion_tokens) == ("data: [DONE]", 24)
    assert whole.choices[0].message.content != whole.choices[1].message.content


def test_log_probabilities_are_the_models(served, qwen):
    with torch.no_grad():
        expected = qwen.stock(input_ids=torch.tensor([[5, 6, 7]])).logits[0, -1].log_softmax(0).topk(3)
    answer = Completion.model_validate(served.post("completions", prompt=[5, 6, 7], logprobs=3))
    assert list(answer.choices[0].logprobs.top_logprobs[0].values()) == pytest.approx(expected.values, abs=1e-4)
    choice = served.chat(logprobs=True, top_logprobs=2).choices[0]
    assert (
        b"".join(bytes(it.bytes) for it in choice.logprobs.content).decode(errors="replace") == choice.message.content
    )
    assert {len(it.top_logprobs) for it in choice.logprobs.content} == {2}


def test_sampling_settings_are_followed(served):
    greedy = served.text()
    assert served.text(temperature=1.5, seed=1) == served.text(temperature=1.5, seed=1) != greedy
    assert served.text(temperature=1.5) != served.text(temperature=1.5)
    assert served.text(temperature=0, seed=1) == served.text(temperature=2, top_p=0) == greedy
    for narrow in ({"top_k": 1}, {"min_p": 1}, settings(do_sample=False)):
        assert served.text(temperature=2, extra_body=narrow) == greedy
    assert served.text(seed=-1, extra_body=settings(do_sample=True, temperature=2.0)) != greedy


def test_bias_penalties_and_stops(served, qwen):
    seven, start = qwen.processor.tokenizer.convert_tokens_to_ids(["7", "<|im_start|>"])
    bias = {"logit_bias": {str(seven): 20}}
    assert served.text(**bias) == "7" * 8
    assert served.text(**bias, presence_penalty=30).count("7") == 1
    assert 1 < served.text(**bias, frequency_penalty=7).count("7") < 8
    stopped = served.chat(**bias, stop="777")
    assert (stopped.choices[0].message.content, stopped.choices[0].finish_reason) == ("", "stop")
    assert stopped.usage.completion_tokens == 3
    special = {"logit_bias": {str(start): 100}, "max_tokens": 1}
    assert served.text(**special) == ""
    assert served.text(**special, extra_body={"skip_special_tokens": False}) == "<|im_start|>"


@pytest.mark.parametrize(
    "options",
    [{"num_beams": 3}, {"no_repeat_ngram_size": 1, "use_cache": False}, {"watermarking_config": {"bias": 9.0}}],
)
def test_generation_config_means_what_it_does_in_generate(served, qwen, options):
    tokens = qwen.model.generate(**qwen.inputs([turn(PHOTO, "Hi")]), max_new_tokens=8, **options)[0, -8:]
    expected = qwen.processor.decode(tokens, skip_special_tokens=True)
    assert served.text(image_item(PNG), "Hi", extra_body=settings(**options)) == expected


def test_a_checkpoint_may_ask_for_beams(qwen):
    model, inputs = qwen.load(), qwen.inputs([turn("Hello")])
    model.generation_config.num_beams = 3
    tokens = [model.generate(**inputs, max_new_tokens=8, num_beams=beams)[0, -8:] for beams in (3, 1)]
    searched, greedy = qwen.processor.batch_decode(tokens, skip_special_tokens=True)
    with serving(model, qwen.processor) as server:
        assert server.text() == searched != greedy == server.text(extra_body=settings(num_beams=1))


def test_max_time_cuts_an_answer(served):
    answer = served.chat(max_tokens=2000, extra_body=settings(max_time=1e-3))
    assert (answer.choices[0].finish_reason, answer.usage.completion_tokens < 2000) == ("length", True)


@pytest.mark.parametrize("search", [{"num_beams": 2}, {"guidance_scale": 1.5}])
def test_max_time_ends_a_search_with_what_it_has(served, search):
    answer = served.chat(max_tokens=2000, extra_body=settings(max_time=0.5, **search))
    assert (answer.choices[0].finish_reason, 1 < answer.usage.completion_tokens < 2000) == ("length", True)


def test_an_answer_may_fill_the_context_and_cached_tokens_are_counted(served):
    first, second = (served.chat("1" * 2020, max_tokens=limit) for limit in (None, 200))
    for answer in (first, second):
        assert (answer.usage.total_tokens, answer.choices[0].finish_reason) == (2048, "length")
    assert (first.usage.prompt_tokens_details.cached_tokens, second.usage.prompt_tokens_details.cached_tokens) == (
        0,
        1984,
    )


@pytest.mark.filterwarnings("ignore:deprecated")
def test_a_prediction_saves_steps_and_changes_nothing(served, monkeypatch):
    draft_freely(monkeypatch)
    letters = served.service.engine._tokenizer.convert_tokens_to_ids(list("qxzjv"))
    options = {"max_tokens": 30, "temperature": 5, "seed": 1, "logit_bias": dict.fromkeys(letters, 100)}
    text = (plain := served.chat(**options)).choices[0].message.content
    for content in (text, [{"type": "text", "text": part} for part in (text[:9], text[9:])]):
        answer = served.chat(**options, prediction={"type": "content", "content": content})
        assert answer.choices[0].message.content == text
        assert answer.usage.completion_tokens_details.accepted_prediction_tokens > 15
    assert plain.usage.completion_tokens_details.accepted_prediction_tokens is None


def test_completions(served):
    create = functools.partial(served.client.completions.create, model=NAME, max_tokens=5)
    one, other = (create(prompt=prompt).choices[0].text for prompt in ("Hello", "The"))
    assert [it.text for it in create(prompt=["Hello", "The"], n=2).choices] == [one, one, other, other]
    pieces = create(prompt="Hello", echo=True, suffix="!", stream=True)
    assert "".join(chunk.choices[0].text for chunk in pieces) == f"Hello{one}!"


def test_responses_are_chat_in_another_form(served):
    expected = served.text(messages=[turn("Be brief.", role="system"), turn("Hello")])
    assert served.text(messages=[turn("Be brief.", role="developer"), turn("Hello")]) == expected
    for given in ("Hello", [{"type": "input_text", "text": "Hello"}]):
        fields = {"instructions": "Be brief.", "input": given, "max_output_tokens": 8, "top_logprobs": 1}
        answer = Response.model_validate(served.post("responses", **fields))
        assert (answer.output_text, len(answer.output[0].content[0].logprobs)) == (expected, 8)
        assert (answer.status, answer.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert served.post("responses", [turn("Be kind.", role="system"), turn("Hello")], instructions="Be brief.")[
        "output"
    ]


def test_an_answer_can_be_sent_back(served):
    said = served.post(CHAT)["choices"][0]["message"] | {"refusal": None, "annotations": [], "reasoning": "hm"}
    assert served.post(CHAT, [turn("Hello"), said, turn("More")])["choices"]
    assert served.post("responses", [turn("Hello"), *served.post("responses")["output"], turn("More")])["output"]


def test_neutral_settings_are_accepted(served):
    neutral = {"n": 1, "logprobs": False, "response_format": {"type": "text"}, "presence_penalty": 0.0, "user": "me"}
    answer = served.post(CHAT, **neutral, tools=TOOLS, tool_choice="none", audio=None, stop=None)
    empty = served.post(CHAT, logit_bias=[], chat_template_kwargs=[], tools={})
    off = served.post(CHAT, **settings(eos_token_id=-1, top_k=-1), chat_template_kwargs={"chat_template": None})
    assert off["choices"] == answer["choices"] == empty["choices"] == served.post(CHAT)["choices"]


def test_the_other_routes(served):
    assert [model.id for model in served.client.models.list()] == [served.client.models.retrieve(NAME).id] == [NAME]
    with refused("pinned to org/tiny", 404):
        served.chat(model="other")
    with refused("Not Found", 404):
        served.client.get("/nothing", cast_to=object)
    assert '"ready"' in served.http.post(f"{served.url}/load_model", json={"model": NAME}).text
    assert served.http.head(f"{served.url}/health").status_code == 200
    reset = served.http.post(f"{served.url}/reset", headers={"x-request-id": "mine"})
    assert (reset.status_code, reset.headers["x-request-id"]) == (200, "mine")
    assert served.http.get(f"{served.url}/openapi.json").status_code == 200
    assert served.text()


@pytest.fixture
def photo(tmp_path):
    """A picture's path, its URL on a server of the test's own, and the requests that server has had."""
    PHOTO["image"].save(tmp_path / "photo.png")
    requests = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *arguments):
            requests.append(self.path)

    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield tmp_path / "photo.png", f"http://127.0.0.1:{server.server_port}/photo.png", requests
        server.shutdown()


def test_no_request_opens_a_file_or_a_url(served, photo):
    path, url, requests = photo
    for source in (str(path), path.as_uri(), url):
        for item in (
            image_item(source),
            {"type": "input_image", "image_url": source},
            {"type": "file", "file": {"file_data": source}},
            {"type": "input_file", "file_url": source},
            {"type": "image", "path": source},
            {"type": "video", "video": [source]},
        ):
            with refused("switched off"):
                served.post("responses", [turn(item)])
        with refused("cannot be enforced"):
            served.post(CHAT, response_format={"type": "json_schema", "json_schema": {"schema": {"$ref": source}}})
    with refused("cannot read generation_config.custom_generate"):
        served.post(CHAT, **settings(custom_generate=str(path.parent)))
    assert not requests


@pytest.mark.parametrize("flag", ["--allow-files", "--allow-urls"])
def test_each_flag_allows_its_own_kind(run_command, qwen, photo, flag):
    allowed, other = map(str, photo[:2] if flag == "--allow-files" else photo[1::-1])

    def visit(server):
        assert server.text(image_item(allowed)) == server.text(image_item(PNG))
        with refused("switched off"):
            server.chat(image_item(other))

    run_command(visit, "--model", qwen.folder, flag)


@pytest.mark.parametrize(
    ("path", "sent", "meant"),
    [
        (CHAT, {"type": "file", "file": {"file_data": PDF, "filename": "a.pdf"}}, {"image": PDF}),
        (CHAT, {"type": "file", "file": {"file_data": PDF.partition(",")[2]}}, {"image": PDF}),
        ("responses", {"type": "input_file", "file_data": PDF, "filename": "a.pdf"}, {"image": PDF}),
        ("responses", {"type": "input_image", "image_url": PNG, "detail": "auto", "file_id": None}, {"image": PNG}),
        (CHAT, {"type": "image", "url": PNG, "min_pixels": 160**2}, {"image": PNG, "min_pixels": 160**2}),
        (CHAT, {"type": "video", "video": GIF, "num_frames": 2}, {"video": GIF, "num_frames": 2}),
        (CHAT, {"type": "video_url", "video_url": {"url": GIF}, "fps": 1}, {"video": GIF, "fps": 1}),
    ],
    ids=range(7),
)
def test_an_attachment_is_read(served, qwen, path, sent, meant):
    usage = served.post(path, [turn(sent, "read")])["usage"]
    expected = qwen.inputs([turn(meant, "read")])["input_ids"].shape[1]
    assert usage.get("prompt_tokens", usage.get("input_tokens")) == expected


@pytest.mark.parametrize(
    ("own", "variables", "meant"),
    [
        ({}, {}, {"num_frames": 32}),
        ({"max_frames": 6}, {}, {"max_frames": 6}),
        ({}, {"max_frames": 6}, {"max_frames": 6}),
        ({}, {"videos_kwargs": {"fps": 1}}, {"fps": 1}),
        ({}, {"processor_kwargs": {"fps": 1}}, {"fps": 1}),
    ],
)
def test_a_video_has_32_frames_unless_the_request_chooses(served, qwen, own, variables, meant):
    item = {"type": "video_url", "video_url": {"url": LONG_GIF}} | own
    usage = served.post(CHAT, [turn(item)], chat_template_kwargs=variables)["usage"]
    assert usage["prompt_tokens"] == qwen.inputs([turn({"video": LONG_GIF} | meant)])["input_ids"].shape[1]


@pytest.mark.filterwarnings("ignore:Only .* frames")
def test_a_video_has_fewer_frames_if_those_do_not_fit(served):
    item = {"type": "video_url", "video_url": {"url": LONG_GIF}}
    text, room = "1" * 1700, 2048 - 2048 // 8  # an eighth is kept for the answer
    assert len(text) < served.post(CHAT, [turn(item, text)])["usage"]["prompt_tokens"] <= room
    with refused("of the 32 frames"):
        served.post(CHAT, [turn(item | {"num_frames": 32}, text)])


@pytest.mark.parametrize("path", [CHAT, "responses"])
@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (turn({"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}), "not 'input_audio'"),
        (turn({"type": "image-url", "image_url": PNG}), "not 'image-url'"),
        (turn(image_item(PNG, zoom=2)), "zoom: not an option"),
        (turn(image_item(PNG, detail="best")), "detail is"),
        (turn(image_item(PNG, min_pixels=10**9)), "min_pixels asks for more"),
        (turn(image_item(PNG, resized_width=10**7, resized_height=1)), "asks for more"),
        (turn({"type": "text", "text": "Hello", "image_url": PNG}), "cannot read image_url"),
        (turn({"type": "file", "file": {"file_id": "file-1"}}), "stores no files"),
        (turn({"type": "file", "file": {"file_data": "data:text/plain;base64,SGk="}}), "the data URI"),
        (turn({"type": "file", "file": {"file_data": LONG_PDF}}), "150 pictures and pages, and the model's context"),
        (turn("Hello") | {"images": [PNG]}, ".images"),
        (turn("Hello \ud800"), "surrogate"),
        (turn("x" * 70_000), "characters, too many"),
        (turn("1" * 60_000), "at least 32"),
    ],
)
def test_a_message_that_cannot_be_read_is_refused(served, path, message, cause):
    with refused(cause):
        served.post(path, [message])


@pytest.mark.parametrize(
    ("path", "fields", "cause"),
    [
        (CHAT, {"chat_template_kwargs": {"mood": "calm"}}, "mood"),
        (CHAT, {"chat_template_kwargs": {"chat_template": "Hi"}}, "cannot set chat_template"),
        (CHAT, {"chat_template_kwargs": {"images_kwargs": {"min_pixels": 10**9}}}, "asks for more"),
        (CHAT, {"chat_template_kwargs": {"truncation": True, "max_length": 10**9}}, "within the context"),
        (CHAT, {"generation_config": {"do_sample": True}}, "generation_config must be a string"),
        (CHAT, settings(min_length="long"), "generation_config.min_length"),
        (CHAT, settings(eos_token_id=-2), "generation_config.eos_token_id: Input should be greater"),
        (CHAT, settings(num_beams=2) | {"logprobs": True}, "do not go with"),
        (CHAT, settings(num_beams=2) | {"temperature": 1e300}, "temperature must be from"),
        (CHAT, settings(num_beams=2, do_sample=True, suppress_tokens=list(range(512))), "forbid every token"),
        (CHAT, {"prediction": {"type": "content", "content": 5}}, "prediction.content"),
        (CHAT, {"n": 65}, "less than or equal to 64"),
        (CHAT, {"top_logprobs": 2}, "needs logprobs"),
        (CHAT, {"logit_bias": {"512": 1}}, "outside the vocabulary"),
        (CHAT, {"temperature": float("nan")}, "not a finite number"),
        (CHAT, {"mood": "calm"}, "cannot read mood"),
        (CHAT, {"metadata": functools.reduce(lambda inner, _: [inner], range(70), [])}, "nested more than 64"),
        (CHAT, {"metadata": [0] * 1_000_001}, "commas and brackets"),
        (CHAT, {"tool_choice": "required"}, "needs tools"),
        (CHAT, {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "pan"}}}, "not among"),
        (CHAT, {"tools": [{"type": "web_search"}]}, 'of type "function"'),
        (CHAT, {"response_format": {"type": "json_schema"}}, "needs a schema"),
        (CHAT, {"response_format": {"type": "json_schema", "schema": {"uniqueItems": True}}}, "uniqueItems"),
        (CHAT, {"response_format": {"type": "json_schema", "schema": {"const": "x" * 70_000}}}, "65,536 bytes"),
        ("completions", {"echo": True, "logprobs": 1}, "echo=true"),
        ("completions", {"prompt": ["a", "b"], "n": 40}, "80 answers"),
        ("completions", {"prompt": "1" * 2048}, "at most 2048 for prompt and answer together."),
        ("responses", {"previous_response_id": "resp_1"}, "previous_response_id="),
        ("responses", {"prompt": {"id": "stored"}}, "prompt="),
    ],
)
def test_a_setting_that_cannot_be_followed_is_refused(served, path, fields, cause):
    with refused(cause):
        served.post(path, **fields)
