"""The command, its flags, and the server under load."""

import copy
import gc
import json
import random
import signal
import socket
import statistics
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import openai
import psutil
import pytest
import torch
from peft import PeftModel

from keenvl.engine.loop import Loop
from keenvl.loading import load_config, load_model
from keenvl.server.service import READ_AHEAD
from tests.cli.test_adapters import save_adapter
from tests.engine.test_steering import SCHEMAS
from tests.server.conftest import tool_processor
from tests.server.helpers import CHAT, NAME, PNG, TOOLS, Served, data_uri, image_item, refused, serving, wait_until
from tests.support.tiny import picture, turn

FORMAT = {"type": "json_schema", "json_schema": {"name": "it", "schema": SCHEMAS[0]}}


@pytest.mark.parametrize(("family", "quantize"), [("qwen3_vl_moe", None), ("qwen3_vl", "int8")])
def test_a_request_chooses_its_adapter(run_command, tiny_of, tmp_path, family, quantize):
    tiny, folders = tiny_of(family), {"forms.v2": tmp_path / "a", "a": tmp_path / "b"}

    def answer(folder):
        model = load_model(str(tiny.folder), load_config(str(tiny.folder)), quantize)
        model = model if folder is None else PeftModel.from_pretrained(model, folder)
        tokens = model.generate(**tiny.inputs([turn("Hello")]), max_new_tokens=8)[0, -8:]
        return tiny.processor.decode(tokens, skip_special_tokens=True)

    for seed, folder in enumerate(folders.values()):
        torch.manual_seed(seed)
        save_adapter(tiny, folder)
    expected = {name: answer(folder) for name, folder in ({NAME: None} | folders).items()}
    assert len(set(expected.values())) == 3

    def visit(server):
        assert [model.id for model in server.client.models.list()] == list(expected)
        with ThreadPoolExecutor(6) as clients:
            assert list(clients.map(lambda it: server.text(model=it), [*expected] * 2)) == [*expected.values()] * 2

    flags = [f"--adapter={name}={folder}" for name, folder in folders.items()]
    run_command(visit, "--model", tiny.folder, *flags, *(["--quantize", quantize] if quantize else []))


def test_a_key_an_origin_and_a_dtype(run_command, qwen, monkeypatch):
    dtypes, step = set(), Loop.step
    monkeypatch.setattr(Loop, "step", lambda loop: dtypes.add(loop._specs[0].dtype) or step(loop))
    monkeypatch.setenv("KEENVL_API_KEY", "secret\n")  # as a file that holds it ends

    def visit(server):
        for call in (server.chat, server.client.models.list):
            with refused("Bearer", 401):
                call()
        assert server.text(extra_headers={"Authorization": "Bearer secret"})
        assert server.http.get(f"{server.url}/health").json() == {"status": "ok"}
        for origin, status in (("https://app.example", 200), ("https://other.example", 400)):
            headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
            assert server.http.options(f"{server.url}/v1/{CHAT}", headers=headers).status_code == status

    run_command(visit, "--model", qwen.folder, "--cors-origin", "https://app.example", "--dtype", "bfloat16")
    assert dtypes == {torch.bfloat16}


def test_no_web_page_may_call_by_default(served):
    answer = served.http.post(f"{served.url}/v1/{CHAT}", data={"a": 1}, headers={"Origin": "https://app.example"})
    assert (answer.status_code, "access-control-allow-origin" in answer.headers) == (415, False)
    undeclared = served.http.post(f"{served.url}/v1/completions", content="{}", headers={"Origin": "null"})
    assert undeclared.status_code == 415


def test_a_mistake_gets_one_line(keenvl_command, qwen, tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        outcomes = {"already in use": keenvl_command("serve", "--model", qwen.folder, "--port", port)}
    for cause, flags in {
        "not a folder with a config.json": ["--model", tmp_path],
        "takes NAME=DIR": ["--model", qwen.folder, "--adapter", tmp_path],
        "key is empty": ["--model", qwen.folder, "--api-key", ""],
    }.items():
        outcomes[cause] = keenvl_command("serve", "--port", port, *flags)
    monkeypatch.setenv("KEENVL_API_KEY", "")
    outcomes["API key is empty"] = keenvl_command("serve", "--port", port, "--model", tmp_path)
    for cause, (code, _, err) in outcomes.items():
        assert (code, err.count("\n"), cause in err) == (1, 1, True), err


def test_the_queue_is_bounded(qwen):
    with serving(qwen.model, qwen.processor, max_requests=9, max_body_bytes=1000) as server:
        with refused("over the limit of 1,000 bytes", 413):
            server.chat("x" * 1000)
        endless = server.http.post(f"{server.url}/v1/{CHAT}", content=iter([b" " * 600] * 3))
        assert endless.status_code == 413
        with ExitStack() as uploads:
            for _ in range(8):
                uploads.enter_context(server.begin({"user": "x" * 880}, unsent=1))
            wait_until(lambda: server.metric("queue_bytes") > 7600)
            with refused("bytes of requests", 429):
                server.chat("x" * 500)
            uploads.enter_context(server.begin({}, unsent=1))
            wait_until(lambda: server.metric("requests_waiting") == 9)
            with refused("9 requests", 429) as refusal:
                server.chat()
            assert refusal.value.response.headers["retry-after"] == "1"
        wait_until(server.is_idle)
        assert server.text()


@pytest.mark.parametrize("fields", [{}, {"stream": True}, {"n": 3}])
def test_a_client_that_leaves_frees_its_pages(served, fields):
    tokens, left = served.metric("tokens_total", kind="completion"), served.metric("requests_total", status="499")
    with served.begin(fields):
        wait_until(lambda: served.metric("requests_running") and served.metric("cache_tokens_in_use"))
    wait_until(served.is_idle)
    assert served.metric("tokens_total", kind="completion") - tokens < 1000  # of the 2,000 that the context allows
    assert served.metric("requests_total", status="499") == left + 1


def test_slow_preprocessing_holds_up_no_one_and_may_be_abandoned(served, monkeypatch):
    has_begun, may_end, read = threading.Event(), threading.Event(), served.service._reader.read
    answers, submit = [], served.service.engine.submit

    def slow(prompt):
        if not has_begun.is_set():
            has_begun.set()
            may_end.wait(30)
        return read(prompt)

    monkeypatch.setattr(served.service._reader, "read", slow)
    monkeypatch.setattr(served.service.engine, "submit", lambda *a, **k: answers.append(submit(*a, **k)) or answers[-1])
    with served.begin({}):
        assert has_begun.wait(30)
        assert served.text()
    wait_until(served.is_idle)
    may_end.set()
    wait_until(lambda: len(answers) == 2)
    assert answers[1].result(30).finish_reason == "cancelled"


def test_waiting_searches_hold_up_no_other_request(served, monkeypatch):
    may_end, generate = threading.Event(), served.service._searches._generate
    monkeypatch.setattr(served.service._searches, "_generate", lambda *given: may_end.wait(30) and generate(*given))
    count, beams = READ_AHEAD + 1, {"generation_config": '{"num_beams": 2}'}
    with ThreadPoolExecutor(count) as clients:
        try:
            answers = [clients.submit(served.text, max_tokens=2, extra_body=beams) for _ in range(count)]
            wait_until(lambda: served.metric("requests_waiting") == count)
            assert served.text(timeout=10)
        finally:
            may_end.set()
    assert len({answer.result() for answer in answers}) == 1


def test_a_server_that_has_closed_keeps_no_model(qwen):
    model = qwen.load()
    with serving(model, qwen.processor) as server:
        server.chat(image_item(PNG), response_format=FORMAT, n=2)
        server.chat(extra_body={"generation_config": '{"num_beams": 2}'})
    weight = weakref.ref(model.get_input_embeddings().weight)
    del model, server
    gc.collect()
    assert weight() is None


def test_health_fails_when_the_engine_has_stopped(qwen, monkeypatch):
    def lose_the_device(loop):
        raise torch.AcceleratorError("device lost")

    with serving(qwen.model, qwen.processor) as server:
        stream = server.chat(max_tokens=2000, stream=True)
        monkeypatch.setattr(Loop, "step", lose_the_device)
        with pytest.raises(openai.APIError, match="device lost"):
            list(stream)
        with refused("engine has stopped", 503):
            server.chat()
        assert server.http.get(f"{server.url}/health").status_code == 503


def test_latencies_are_counted(served):
    names = [f"{name}_seconds_count" for name in ("time_to_first_token", "time_per_output_token", "request_duration")]
    before = list(map(served.metric, names))
    served.chat()
    wait_until(served.is_idle)
    assert list(map(served.metric, names)) == [count + 1 for count in before]


ODD = [None, True, 0, -1, 1.5, 10**30, 1e300, 1e-300, "", "x", "<|image_pad|>", [], [[]], [0], ["x"], {}, {"type": "x"}]
PICTURE_OPTIONS = {"max_pixels": 9999, "resample": 3, "image_mean": [0, 0, 0], "size": {"shortest_edge": 99}}
CALL = {"id": "1", "type": "function", "function": {"name": "zoom", "arguments": "{}"}}
SETTINGS = {"do_sample": True, "top_k": 5, "typical_p": 0.5, "sequence_bias": [[[5], 1]], "bad_words_ids": [[6, 7]]}
SETTINGS |= {
    "eos_token_id": [4],
    "forced_eos_token_id": 4,
    "exponential_decay_length_penalty": [0, 1.1],
    "num_beams": 1,
}
SHARED = {
    "temperature": 1,
    "top_p": 0.9,
    "seed": 1,
    "stop": ["a"],
    "logit_bias": {"5": 1},
    "min_p": 0.1,
    "stream": False,
}
GOOD = [
    ("completions", SHARED | {"prompt": [[5, 6]], "n": 2, "logprobs": 1, "repetition_penalty": 1.1, "top_k": 3}),
    ("completions", {"prompt": "Hi", "generation_config": SETTINGS}),
    ("completions", {"prompt": "Hi", "temperature": 1, "generation_config": SETTINGS | {"num_beams": 2}}),
    (CHAT, {"messages": [turn(image_item(PNG, detail="low") | PICTURE_OPTIONS)], "response_format": FORMAT}),
    (CHAT, {"messages": [turn({"type": "video", "video": [PNG, PNG], "fps": 1, "min_frames": 1})], "stream": True}),
    (CHAT, {"messages": [turn(image_item(PNG))], "chat_template_kwargs": {"images_kwargs": PICTURE_OPTIONS}}),
    (
        CHAT,
        {
            "messages": [turn("Hi"), {"role": "assistant", "tool_calls": [CALL]}],
            "tools": TOOLS,
            "tool_choice": "required",
        },
    ),
    (
        "responses",
        {"input": [turn("Hi"), CALL["function"] | {"type": "function_call", "call_id": "1"}], "tools": TOOLS},
    ),
    (
        "responses",
        {"input": [{"type": "reasoning", "content": [{"text": "hm"}]}, turn("Hi")], "text": {"format": FORMAT}},
    ),
]


def malformed(draw):
    """A good request, with one value or key anywhere in it replaced."""
    path, body = copy.deepcopy(draw.choice(GOOD))
    places, nodes = [], [body]
    for node in nodes:
        for key in node if isinstance(node, dict) else range(len(node)):
            places.append((node, key))
            nodes += [node[key]] if isinstance(node[key], dict | list) else []
    node, key = draw.choice(places)
    if isinstance(node, dict) and draw.random() < 0.15:
        node[draw.choice(places)[1]] = node.pop(key)
    else:
        node[key] = draw.choice(ODD)
    if isinstance(body.get("generation_config"), dict):
        body["generation_config"] = json.dumps(body["generation_config"])
    return path, body | {"max_output_tokens" if path == "responses" else "max_tokens": 3}


@pytest.mark.parametrize("count", [250, pytest.param(4000, marks=pytest.mark.slow)])
def test_malformed_requests_are_never_the_servers_fault(served, count):
    draw, statuses = random.Random(count), set()
    for path, body in (malformed(draw) for _ in range(count)):
        text = json.dumps(body)
        content = text[: draw.randrange(len(text))] if draw.random() < 0.03 else text
        answer = served.http.post(f"{served.url}/v1/{path}", content=content)
        assert answer.status_code in (200, 400) and "server_error" not in answer.text, (body, answer.text)
        assert answer.status_code == 200 or answer.json()["detail"] == answer.json()["error"]["message"]
        statuses.add(answer.status_code)
    assert statuses == {200, 400}


@contextmanager
def command(folder, log, launcher=(), flags=()):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = ["--model", folder, "--port", str(port), "--served-model-name", NAME, *flags]
    arguments = [sys.executable, *launcher, "-m", "keenvl.cli", "serve", *flags]
    with log.open("w") as file, subprocess.Popen(arguments, stdout=file, stderr=file) as process:
        try:
            wait_until(lambda: process.poll() is not None or "Uvicorn running" in log.read_text(), 300)
            assert process.poll() is None, log.read_text()
            yield process, Served(port)
        finally:
            for rank in psutil.Process(process.pid).children() if process.poll() is None else ():
                rank.kill()
            process.kill()


@pytest.mark.slow
def test_it_listens_on_loopback_and_sigterm_drains(qwen, tmp_path):
    with command(qwen.folder, tmp_path / "log") as (process, server):

        def listening():
            return [tuple(it.laddr) for it in psutil.Process(process.pid).net_connections() if it.status == "LISTEN"]

        assert listening() == [("127.0.0.1", server.port)]
        stream = server.chat(max_tokens=400, stream=True, stream_options={"include_usage": True})
        process.send_signal(signal.SIGTERM)
        wait_until(lambda: not listening())
        assert list(stream)[-1].usage.completion_tokens == 400
        assert process.wait(30) == 0


TWO_RANKS = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["sigterm", "lost_rank"])
def test_two_ranks_serve_a_whole_models_answers(ending, tiny_of, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    tiny, asked = tiny_of("qwen3_vl_moe"), [it for it in soak_requests(14) if "tools" not in it[1]]
    asked.append(("completions", {"prompt": "Hi", "max_tokens": 3, "generation_config": '{"top_k": 1}'}))
    with serving(tiny.model, tiny.processor) as whole:
        expected = [said(whole, *request) for request in asked]

    flags = ["--expert-parallel"] if ending == "sigterm" else []
    with command(tiny.folder, log := tmp_path / "log", TWO_RANKS, flags) as (process, server):
        with ThreadPoolExecutor(8) as clients:
            assert list(clients.map(lambda request: said(server, *request), asked)) == expected
        with refused("split", 400):
            server.chat(extra_body={"generation_config": '{"num_beams": 2}'})
        ranks = {rank.environ()["RANK"]: rank for rank in psutil.Process(process.pid).children()}
        stream = server.chat(max_tokens=100, stream=True, stream_options={"include_usage": True})
        if ending == "sigterm":
            process.send_signal(signal.SIGTERM)
            assert list(stream)[-1].usage.completion_tokens == 100
        else:
            psutil.Process(process.pid).suspend()  # or torchrun itself would end rank 0
            ranks["1"].kill()
            with pytest.raises(openai.APIError, match="has failed or ended"):
                list(stream)
            wait_until(lambda: ranks["0"].status() == psutil.STATUS_ZOMBIE)
            psutil.Process(process.pid).resume()
        process.wait(60)
        assert not any(rank.is_running() for rank in ranks.values())
    assert ("has failed or ended" in log.read_text()) == (ending == "lost_rank")


def soak_requests(count):
    for seed in range(count):
        photo = image_item(data_uri("PNG", picture(60 + seed % 50, 70, seed)["image"]))
        asked = {"messages": [turn(photo, f"Read {seed}")], "max_tokens": 4 + seed % 20}
        sampled = {"temperature": 1, "seed": seed}
        yield [
            (CHAT, asked),
            (CHAT, asked | sampled | {"n": 2, "frequency_penalty": 1, "stop": "e"}),
            (CHAT, asked | sampled | {"response_format": FORMAT}),
            (CHAT, asked | {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 50}),
            (CHAT, asked | sampled | {"stream": True}),
            ("completions", sampled | {"prompt": "The total " * (1 + seed), "max_tokens": 10}),
            ("responses", {"input": asked["messages"], "max_output_tokens": 10}),
        ][seed % 7]


def said(server, path, fields):
    if fields.get("stream"):
        return "".join(chunk.choices[0].delta.content or "" for chunk in server.chat(**fields))
    answer = server.post(path, **fields)
    for choice in answer.get("choices", []):
        for call in choice.get("message", {}).get("tool_calls", []):
            del call["id"]
    return answer.get("choices") or [item["content"] for item in answer["output"]]


@pytest.mark.slow
def test_a_soak(qwen, tmp_path):
    qwen.model.save_pretrained(tmp_path)
    tool_processor(qwen).save_pretrained(tmp_path)
    with command(tmp_path, tmp_path / "log") as (process, server), ThreadPoolExecutor(64) as clients:
        good, watched = list(soak_requests(140)), psutil.Process(process.pid)
        expected = [said(server, *request) for request in good]

        def visit(number):
            draw = random.Random(number)
            if (kind := draw.random()) < 0.1:
                path, body = malformed(draw)
                assert server.http.post(f"{server.url}/v1/{path}", json=body).status_code in (200, 400)
            elif kind < 0.2:
                with server.begin({"stream": True, "n": draw.choice([1, 2])}, unsent=int(kind < 0.12)) as leaving:
                    if kind > 0.15:
                        leaving.recv(1)
            else:
                index = draw.randrange(len(good))
                assert said(server, *good[index]) == expected[index]

        megabytes, descriptors = [], []
        for start in range(0, 3000, 300):
            list(clients.map(visit, range(start, start + 300)))
            wait_until(server.is_idle)
            megabytes.append(watched.memory_info().rss >> 20)
            descriptors.append(watched.num_fds() - len(watched.net_connections()))
        server.client.close()
        wait_until(lambda: len(watched.net_connections()) == 1)
    print(f"MiB: {megabytes}; descriptors besides connections: {descriptors}")
    assert len(set(descriptors)) == 1
    assert statistics.mean(megabytes[-3:]) - statistics.mean(megabytes[2:5]) < 30
    assert "Traceback" not in (tmp_path / "log").read_text()
