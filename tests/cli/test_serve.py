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

from keenvl.processing import MediaError
from tests.support.tiny import picture, turn

openai = pytest.importorskip("openai")
PHOTO = picture(90, 60)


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
    def create(url=None, **options):
        PHOTO["image"].save(png := io.BytesIO(), "PNG")
        url = url or "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()
        messages = [turn({"type": "image_url", "image_url": {"url": url}}, "describe")]
        return client.chat.completions.create(model=str(served.folder), messages=messages, max_tokens=12, **options)

    return create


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


def test_no_request_opens_a_file_or_a_url(ask, client, served, photo):
    path, url, requests = photo
    for source in (str(path), path.as_uri(), url):
        with refused("switched off"):
            ask(source)
        with refused("switched off"):
            client.responses.create(
                model=str(served.folder), input=[turn({"type": "input_image", "image_url": source})]
            )
        questions = {"red": {"type": "noul", "instructions": "Is it red?"}}
        body = {"state": "photo", "assets": {"photo": {"data_base64": source}}, "questions": questions}
        with refused("does not answer /v1/systemone"):
            client.post("/systemone", body=body, cast_to=object)
    with refused("cannot set custom_generate"):
        ask(extra_body={"generation_config": json.dumps({"custom_generate": str(path.parent)})})
    with refused("pinned"):
        client.chat.completions.create(model=str(path.parent), messages=[turn("Hello")])
    assert not requests


def test_audio_is_refused_and_not_dropped(client, served):
    sound = {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}
    with refused("not 'audio'"):
        client.chat.completions.create(model=str(served.folder), messages=[turn(sound, "Hello")], max_tokens=1)


@pytest.mark.parametrize("flag", ["--allow-files", "--allow-urls"])
def test_each_flag_allows_its_own_kind(keenvl_command, served, photo, monkeypatch, flag):
    from keenvl.cli import server

    loaders = []
    monkeypatch.setattr(server, "run_server", lambda name, loader, *address: loaders.append(loader))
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

    from keenvl.cli.server import Loader

    engine = EngineClient(str(tiny.folder), Loader(None, tiny.processor.limits))
    assert engine.modality == Modality.MULTIMODAL


def test_a_mistake_gets_one_line(keenvl_command, served, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        busy = keenvl_command("serve", "--model", served.folder, "--port", port)
    missing = keenvl_command("serve", "--model", tmp_path, "--port", port)
    for (code, _, err), cause in ((busy, "already in use"), (missing, "not a folder with a config.json")):
        assert (code, err.count("\n")) == (1, 1)
        assert cause in err
