"""The real server on a thread, with an `openai` client."""

import base64
import io
import json
import socket
import threading
import time
from contextlib import closing, contextmanager
from dataclasses import dataclass

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from keenvl.server.app import create_app
from keenvl.server.limits import Queue
from keenvl.server.process import http_server
from keenvl.server.service import Service
from tests.support.tiny import picture, turn

CHAT, NAME = "chat/completions", "org/tiny"
PHOTO = picture(90, 60)
ZOOM = {"name": "zoom", "parameters": {"type": "object", "properties": {"x": {"enum": [1, 2, 3]}}, "required": ["x"]}}
ZOOM["parameters"]["additionalProperties"] = False
TOOLS = [{"type": "function", "function": ZOOM}, {"type": "function", "function": {"name": "wait"}}]


def data_uri(format, *frames, **options):
    frames[0].save(file := io.BytesIO(), format, save_all=True, append_images=frames[1:], **options)
    return "data:application/octet-stream;base64," + base64.b64encode(file.getvalue()).decode()


def image_item(url, **options):
    return {"type": "image_url", "image_url": {"url": url, **options}}


PNG = data_uri("PNG", PHOTO["image"])


def refused(cause, status=400):
    def check(error):
        return error.status_code == status and cause in error.body["message"] == error.body["detail"]

    return pytest.raises(openai.APIStatusError, check=check)


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@dataclass
class Served:
    port: int
    service: Service | None = None

    def __post_init__(self):
        self.url, self.http = f"http://127.0.0.1:{self.port}", openai.DefaultHttpxClient(trust_env=False)  # no proxy
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="-", max_retries=0, http_client=self.http)

    def chat(self, *items, **options):
        defaults = {"model": NAME, "messages": [turn(*items or ["Hello"])], "max_tokens": 8}
        return self.client.chat.completions.create(**defaults | options)

    def text(self, *items, **options):
        return self.chat(*items, **options).choices[0].message.content

    def post(self, path, messages=None, **fields):
        """Sends any JSON, which the client's own methods would not, for a one-token answer."""
        prompt = {
            CHAT: {"messages": messages or [turn("Hello")], "max_tokens": 1},
            "responses": {"input": messages or [turn("Hello")], "max_output_tokens": 1},
            "completions": {"prompt": "Hello", "max_tokens": 1},
        }[path]
        content, headers = json.dumps(prompt | fields).encode(), {"Content-Type": "application/json"}
        return self.client.post(f"/{path}", content=content, cast_to=object, options={"headers": headers})

    def begin(self, fields, unsent=0):
        """A socket on which a request has gone out, but for its last bytes."""
        body = json.dumps({"messages": [turn("Hello")]} | fields).encode()
        head = f"POST /v1/{CHAT} HTTP/1.1\r\nHost: test\r\nContent-Length: {len(body)}\r\n\r\n".encode()
        connection = socket.create_connection(("127.0.0.1", self.port))
        connection.sendall(head + body[: len(body) - unsent])
        return connection

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get(f"{self.url}/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        return sum(it.value for it in samples if it.name == f"keenvl_{name}" and labels.items() <= it.labels.items())

    def is_idle(self):
        names = "requests_waiting", "requests_running", "queue_bytes", "cache_tokens_in_use"
        return not any(map(self.metric, names))


@contextmanager
def on_a_thread(server):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=server.run, args=([listener],), daemon=True)).start()
        wait_until(lambda: server.started)
        try:
            yield listener.getsockname()[1]
        finally:
            server.should_exit = True
            thread.join(30)


@contextmanager
def serving(model, processor, max_requests=512, max_body_bytes=2**24):
    with closing(Service(model, processor, NAME)) as service:
        app = create_app(service, Queue(max_requests, max_body_bytes))
        with (
            on_a_thread(http_server(app, "127.0.0.1", 0, "warning")) as port,
            closing((served := Served(port, service)).client),
        ):
            yield served
