"""A private `llama-server`, set up to compute as exactly as it can."""

import json
import shutil
import socket
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

PROGRAM = "llama-server"
_LOAD_TIMEOUT_S = 600
# Flash attention and a half-precision cache would add more error than a float32 export has.
_FLAGS = ("-c", "512", "-np", "1", "-fa", "off", "-ctk", "f32", "-ctv", "f32", "--no-warmup", "--fit", "off")


class LlamaServer:
    def __init__(self, port: int) -> None:
        self._url = f"http://127.0.0.1:{port}"
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def request(self, path: str, body: dict[str, Any] | None = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self._url + path, data, {"Content-Type": "application/json"})
        try:
            with self._opener.open(request) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            raise OSError(f"{PROGRAM} answered {path} with {error.read().decode(errors='replace')}") from error

    def tokenize(self, text: str, *, add_special: bool = False) -> list[int]:
        return self.request("/tokenize", {"content": text, "add_special": add_special})["tokens"]

    def embed(self, ids: list[int]) -> torch.Tensor:
        return torch.tensor(self.request("/embedding", {"content": ids})[0]["embedding"][0])

    def vocabulary_size(self) -> int:
        return self.request("/v1/models")["data"][0]["meta"]["n_vocab"]

    def log_probabilities(self, prompt: list[int] | dict[str, Any]) -> torch.Tensor:
        """The distribution of the token after `prompt`, which is token ids or llama.cpp's form of a text with media."""
        size = self.vocabulary_size()
        # A reply has no probabilities if its token is part of a character. The bias steers it and leaves them alone.
        steering = [[self.tokenize("a")[-1], 1000]]
        settings = {"n_predict": 1, "n_probs": size, "temperature": 0, "cache_prompt": False, "logit_bias": steering}
        reply = self.request("/completion", {"prompt": prompt, **settings})
        by_id = {entry["id"]: entry["logprob"] for entry in reply["completion_probabilities"][0]["top_logprobs"]}
        # JSON has no NaN or infinity, so they arrive as null.
        return torch.tensor([torch.nan if by_id[index] is None else by_id[index] for index in range(size)])


def find_server() -> str:
    if program := shutil.which(PROGRAM):
        return program
    raise FileNotFoundError(f"Verifying needs llama.cpp's {PROGRAM} on the PATH. Install it, or leave out --verify.")


@contextmanager
def serve(model: Path, *flags: str | Path) -> Iterator[LlamaServer]:
    """Run the model on a free loopback port. Raises ChildProcessError if llama.cpp refuses a file."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [find_server(), "--model", model, "--host", "127.0.0.1", "--port", str(port), *_FLAGS, *flags]
    server = LlamaServer(port)
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log) as process,
    ):
        try:
            deadline = time.monotonic() + _LOAD_TIMEOUT_S
            while not _is_ready(server):
                if process.poll() is not None:
                    log.seek(0)
                    raise ChildProcessError(f"{PROGRAM} could not load {model}: {_cause(log.read())}")
                if time.monotonic() > deadline:
                    raise TimeoutError(f"{PROGRAM} did not load {model} in {_LOAD_TIMEOUT_S} seconds.")
                time.sleep(0.02)
            yield server
        finally:
            process.kill()


def _is_ready(server: LlamaServer) -> bool:
    try:
        server.request("/health")
    except OSError:
        return False
    return True


def _cause(log: str) -> str:
    lines = log.strip().splitlines() or ["it printed nothing"]
    return next((line for line in lines if any(word in line for word in ("error", "failed", "ASSERT"))), lines[-1])
