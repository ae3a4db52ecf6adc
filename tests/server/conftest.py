import json
import sys
from contextlib import closing
from pathlib import Path

import pytest
import trl

import keenvl
from keenvl.server import process
from tests.cli.conftest import keenvl_command  # noqa: F401
from tests.server.helpers import NAME, Served, on_a_thread, serving
from tests.support.engine import prefers

NO_MEDIA_NAMED = keenvl.MediaLimits(allow_files=False, allow_urls=False)


def tool_processor(tiny):
    """With Qwen3-VL's own template, which here also opens a thought if asked."""
    template = (Path(trl.__file__).parent / "chat_templates/qwen3_vl.jinja").read_text().rstrip()
    template += "{{- " + json.dumps("<think>\n") + " if add_generation_prompt and enable_thinking }}"
    return keenvl.AutoProcessor.from_pretrained(tiny.folder, chat_template=template, limits=NO_MEDIA_NAMED)


@pytest.fixture(scope="module")
def qwen(tiny_of):
    return tiny_of("qwen3_vl")


@pytest.fixture(scope="module")
def served(qwen):
    with serving(qwen.model, tool_processor(qwen)) as server:
        yield server


@pytest.fixture
def script(monkeypatch):
    """Makes a server's model want to say a text, or some tokens, and then stop."""

    def install(server, text):
        engine = server.service.engine
        tokenizer, submit = engine._tokenizer, type(engine).submit
        ids = tokenizer(text, add_special_tokens=False).input_ids if isinstance(text, str) else text
        wanted = [*ids, tokenizer.eos_token_id]

        def scripted(inputs, **settings):
            return submit(engine, inputs, **settings, suppress_tokens=None, logits_processor=[prefers(wanted)])

        monkeypatch.setattr(engine, "submit", scripted)
        return wanted

    return install


@pytest.fixture
def run_command(keenvl_command, monkeypatch):  # noqa: F811
    """`keenvl serve` in this process, which calls `visit` in place of waiting for a signal."""

    def run(visit, *arguments):
        visited = []

        def until_visited(server):
            with on_a_thread(server) as port, closing((served := Served(port)).client):
                visited.append(visit(served))

        monkeypatch.setattr(sys.modules["keenvl.cli.serve"], "_check_address", lambda host, port: None)
        monkeypatch.setattr(process, "prepare", lambda device: None)
        monkeypatch.setattr(process, "run_until_signal", until_visited)
        code, _, errors = keenvl_command("serve", "--served-model-name", NAME, *arguments)
        assert (code, len(visited)) == (0, 1), errors

    return run
