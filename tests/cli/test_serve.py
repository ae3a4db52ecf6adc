"""`keenvl serve` as a process of its own, through the `openai` client."""

import base64
import functools
import http.server
import io
import json
import pickle
import socket
import subprocess
import sys
import threading
import time

import psutil
import pytest

from keenvl import AutoProcessor, MediaError
from tests.processing.helpers import blank_pdf
from tests.support.tiny import picture, turn, video

openai = pytest.importorskip("openai")
CHAT = "chat/completions"
PHOTO = picture(90, 60)


def data_uri(format, *frames, **options):
    frames[0].save(file := io.BytesIO(), format, save_all=True, append_images=frames[1:], **options)
    return "data:application/octet-stream;base64," + base64.b64encode(file.getvalue()).decode()


PNG, PDF = data_uri("PNG", PHOTO["image"]), data_uri("PDF", *video(2, 30, 30)["video"])
LONG_PDF = base64.b64encode(blank_pdf(150)).decode()
GIF = data_uri("GIF", *video(8, 56, 56)["video"], duration=500)


@pytest.fixture(scope="module")
def served(tiny_of):
    """A checkpoint that transformers alone cannot load."""
    return tiny_of("ernie")


@pytest.fixture(scope="module")
def process(served, tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    log = tmp_path_factory.mktemp("server") / "log"
    arguments = [sys.executable, "-m", "keenvl.cli", "serve", "--model", served.folder, "--port", str(port)]
    with log.open("w") as file, subprocess.Popen(arguments, stdout=file, stderr=file) as server:
        try:
            deadline = time.monotonic() + 300
            while "Uvicorn running" not in log.read_text():
                assert server.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.1)
            yield server, port
        finally:
            server.terminate()


@pytest.fixture(scope="module")
def client(process):
    transport = openai.DefaultHttpxClient(trust_env=False)  # no proxy
    return openai.OpenAI(
        base_url=f"http://127.0.0.1:{process[1]}/v1", api_key="-", max_retries=0, http_client=transport
    )


@pytest.fixture
def ask(client, served):
    def create(url=PNG, **options):
        messages = [turn({"type": "image_url", "image_url": {"url": url}}, "describe")]
        return client.chat.completions.create(model=str(served.folder), messages=messages, max_tokens=12, **options)

    return create


@pytest.fixture
def post(client):
    """Sends any JSON, which the client's own methods would not, for a one-token answer."""

    def send(path, messages=None, **fields):
        prompt = {
            CHAT: {"messages": messages or [turn("Hello")], "max_tokens": 1},
            "responses": {"input": messages or [turn("Hello")], "max_output_tokens": 1},
            "completions": {"prompt": "Hello", "max_tokens": 1},
        }[path]
        headers = {"Content-Type": "application/json"}
        content = json.dumps(prompt | fields).encode()
        return client.post(f"/{path}", content=content, cast_to=object, options={"headers": headers})

    return send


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


def refused(cause):
    return pytest.raises(openai.BadRequestError, check=lambda error: cause in error.body["detail"])


def test_a_picture_whole_and_streamed(ask, served):
    inputs = served.inputs([turn(PHOTO, "describe")])
    tokens = served.stock.generate(**inputs, max_new_tokens=12)[0, -12:]
    expected = served.processor.decode(tokens, skip_special_tokens=True)
    answer = ask()
    assert (answer.choices[0].message.content, answer.usage.prompt_tokens) == (expected, inputs["input_ids"].shape[1])
    pieces = [chunk.choices[0].delta.content or "" for chunk in ask(stream=True)]
    assert "".join(pieces) == expected.rstrip("\ufffd")  # a stream holds back an unfinished character

    count, word = next((at, text) for at, text in enumerate(map(served.processor.decode, tokens), 1) if text.isalpha())
    assert ask(stop=[word]).usage.completion_tokens == count < 12


def test_it_listens_on_the_loopback_address_alone(process):
    server, port = process
    sockets = psutil.Process(server.pid).net_connections()
    assert [tuple(it.laddr) for it in sockets if it.status == psutil.CONN_LISTEN] == [("127.0.0.1", port)]


def test_no_request_opens_a_file_or_a_url(ask, post, client, served, photo):
    path, url, requests = photo
    for source in (str(path), path.as_uri(), url):
        with refused("switched off"):
            ask(source)
        with refused("switched off"):
            client.responses.create(
                model=str(served.folder), input=[turn({"type": "input_image", "image_url": source})]
            )
        for item in (
            {"type": "file", "file": {"file_data": source}},
            {"type": "input_file", "file_url": source},
            {"type": "image", "path": source},
            {"type": "video", "video": [source]},
        ):
            with refused("switched off"):
                post("responses", [turn(item)])
        questions = {"red": {"type": "noul", "instructions": "Is it red?"}}
        body = {"state": "photo", "assets": {"photo": {"data_base64": source}}, "questions": questions}
        with refused("does not answer /v1/systemone"):
            client.post("/systemone", body=body, cast_to=object)
    with refused("cannot set custom_generate"):
        ask(extra_body={"generation_config": json.dumps({"custom_generate": str(path.parent)})})
    with refused("pinned"):
        client.chat.completions.create(model=str(path.parent), messages=[turn("Hello")])
    assert not requests


@pytest.mark.parametrize(
    ("path", "sent", "meant"),
    [
        (CHAT, {"type": "file", "file": {"file_data": PDF, "filename": "a.pdf"}}, {"image": PDF}),
        (CHAT, {"type": "file", "file": {"file_data": PDF.partition(",")[2]}}, {"image": PDF}),
        ("responses", {"type": "input_file", "file_data": PDF, "filename": "a.pdf"}, {"image": PDF}),
        ("responses", {"type": "input_image", "image_url": PNG, "detail": "auto", "file_id": None}, {"image": PNG}),
        (CHAT, {"type": "image", "url": PNG}, {"image": PNG}),
        (CHAT, {"type": "video", "video": GIF, "num_frames": 2}, {"video": GIF, "num_frames": 2}),
        (CHAT, {"type": "video_url", "video_url": {"url": GIF}, "fps": 1}, {"video": GIF, "fps": 1}),
    ],
)
def test_an_attachment_is_read(post, served, path, sent, meant):
    usage = post(path, [turn(sent, "read")])["usage"]
    expected = served.inputs([turn(meant, "read")])["input_ids"].shape[1]
    assert usage.get("prompt_tokens", usage.get("input_tokens")) == expected


@pytest.mark.parametrize("path", [CHAT, "responses"])
@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (turn({"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}), "not 'input_audio'"),
        (turn({"type": "image-url", "image_url": PNG}), "not 'image-url'"),
        (turn({"type": "image_url", "image_url": {"url": PNG, "zoom": 2}}), "zoom: not an option"),
        (turn({"type": "text", "text": "Hello", "image_url": PNG}), "cannot read image_url"),
        (turn({"type": "file", "file": {"file_id": "file-1"}}), "stores no files"),
        (turn({"type": "file", "file": {"file_data": "data:text/plain;base64,SGk="}}), "the data URI"),
        (turn({"type": "file", "file": {"file_data": LONG_PDF}}), "150 pictures and pages, and the model's context"),
        (turn("Hello") | {"images": [PNG]}, "cannot read images"),
        (turn("Hello \ud800"), "surrogate"),
    ],
)
def test_a_message_that_cannot_be_read_is_refused(post, path, message, cause):
    with refused(cause):
        post(path, [message])


@pytest.mark.parametrize(
    ("path", "fields", "cause"),
    [
        (CHAT, {"chat_template_kwargs": {"mood": "calm"}}, "mood"),
        (CHAT, {"generation_config": {"do_sample": True}}, "generation_config must be a string"),
        (CHAT, {"generation_config": "[]"}, "generation_config must be a string"),
        (CHAT, {"generation_config": '{"min_length": "long"}'}, "'str'"),
        (CHAT, {"n": 2}, "n=2"),
        (CHAT, {"logprobs": True}, "logprobs=true"),
        (CHAT, {"response_format": {"type": "json_object"}}, "response_format="),
        (CHAT, {"presence_penalty": 0.5}, "presence_penalty=0.5"),
        (CHAT, {"tool_choice": "required"}, "tool_choice="),
        ("completions", {"echo": True}, "echo=true"),
        ("completions", {"prompt": "\ud800"}, "surrogate"),
        ("completions", {"prompt": "1" * 2048}, "at most 2048 for prompt and answer together."),
        ("responses", {"previous_response_id": "resp_1"}, "previous_response_id="),
        ("responses", {"prompt": {"id": "stored"}}, "prompt="),
        ("responses", {"instructions": "Be brief.", "input": [turn("Be kind.", role="system")]}, "not both"),
    ],
)
def test_a_setting_that_cannot_be_followed_is_refused(post, path, fields, cause):
    with refused(cause):
        post(path, **fields)


def test_neutral_settings_are_accepted(post):
    neutral = {"n": 1, "logprobs": False, "response_format": {"type": "text"}, "presence_penalty": 0.0, "user": "me"}
    assert post(CHAT, **neutral, tool_choice="none", audio=None)["choices"] == post(CHAT)["choices"]


def test_an_answer_can_be_sent_back(post):
    said = post(CHAT)["choices"][0]["message"] | {"refusal": None, "annotations": []}
    assert post(CHAT, [turn("Hello"), said, turn("More")])["choices"]
    assert post("responses", [turn("Hello"), *post("responses")["output"], turn("More")])["output"]


def test_text_beside_a_tool_call_is_read():
    from keenvl.server.app import _ChatHandler

    call = {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
    message = {"role": "assistant", "content": "Let me see.", "tool_calls": [call]}
    (read,) = _ChatHandler(None, None).get_processor_inputs_from_messages([message], None)
    assert read["content"] == [{"type": "text", "text": "Let me see."}]
    assert read["tool_calls"][0]["function"]["arguments"] == {"a": 1}


def test_logit_bias(post, served):
    bias = {str(served.processor.tokenizer.convert_tokens_to_ids("7")): 100}
    assert post(CHAT, logit_bias=bias)["choices"][0]["message"]["content"] == "7"
    assert post("completions", logit_bias=bias)["choices"][0]["text"] == "7"


def test_an_answer_ends_with_the_context(post):
    answer = post(CHAT, [turn("1" * 2020)], max_tokens=200)
    assert (answer["usage"]["total_tokens"], answer["choices"][0]["finish_reason"]) == (2048, "length")


@pytest.mark.parametrize("flag", ["--allow-files", "--allow-urls"])
def test_each_flag_allows_its_own_kind(keenvl_command, served, photo, monkeypatch, flag):
    from keenvl.server import app

    loaders = []
    monkeypatch.setattr(app, "run_server", lambda name, loader, *address: loaders.append(loader))
    monkeypatch.setattr(sys.modules["keenvl.cli.serve"], "_check_address", lambda host, port: None)
    assert keenvl_command("serve", "--model", served.folder, flag)[0] == 0
    processor = pickle.loads(pickle.dumps(loaders[0])).load_processor(str(served.folder))
    allowed, other = photo[:2] if flag == "--allow-files" else photo[1::-1]
    assert processor(images=[str(allowed)])["pixel_values"].shape[0] > 0
    with pytest.raises(MediaError, match="switched off"):
        processor(images=[str(other)])


def test_the_server_takes_every_family_for_one_that_sees(tiny):
    """It drops a request's pictures, unasked, for a model that it takes for text-only."""
    from transformers.cli.serving.model_manager import EngineClient
    from transformers.cli.serving.utils import Modality

    from keenvl.server.app import Loader

    engine = EngineClient(str(tiny.folder), Loader(None, AutoProcessor.from_pretrained))
    assert engine.modality == Modality.MULTIMODAL


def test_a_mistake_gets_one_line(keenvl_command, served, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        busy = keenvl_command("serve", "--model", served.folder, "--port", port)
    missing = keenvl_command("serve", "--model", tmp_path, "--port", port)
    for (code, _, err), cause in ((busy, "already in use"), (missing, "not a folder with a config.json")):
        assert (code, err.count("\n")) == (1, 1)
        assert cause in err
