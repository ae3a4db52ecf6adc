import json

import pytest
import torch
from transformers import BitsAndBytesConfig

from keenvl.kernels import reference
from tests.configuration.test_published import ERNIE_28B
from tests.support.tiny import turn


def test_plan_needs_only_the_config(keenvl_command, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(ERNIE_28B))
    code, out, _ = keenvl_command("plan", tmp_path, "--gpu-memory", 22)
    rows = {line.split()[0]: " ".join(line.split()[1:]) for line in out.splitlines()}
    assert code == 0
    assert rows["bf16"].startswith("54.8 GiB")
    assert "of 64 text experts a layer cached on the GPU" in rows["bf16"]
    assert rows["nf4"].endswith("all on the GPU")


def test_quantize_reaches_the_model(keenvl_command, ernie):
    inputs = ernie.inputs([turn("Hello")])
    packed = ernie.load(quantization_config=BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_use_double_quant=True))
    tokens, plain = (model.generate(**inputs, max_new_tokens=12)[0, -12:] for model in (packed, ernie.model))
    assert not torch.equal(tokens, plain)
    code, out, _ = keenvl_command("ask", "Hello", "--model", ernie.folder, "--max-new-tokens", 12, "--quantize", "fp4")
    assert (code, out.strip()) == (0, ernie.processor.decode(tokens).strip())


@pytest.mark.parametrize("command", ["ask", "chat"])
def test_gpu_memory_without_a_gpu_is_an_error(keenvl_command, ernie, command):
    question = ["Hello"] if command == "ask" else []
    code, _, err = keenvl_command(command, *question, "--model", ernie.folder, "--gpu-memory", 8)
    assert code == 1
    assert "there is no GPU" in err


def test_kv_cache_dtype_reaches_the_model(keenvl_command, ernie, monkeypatch):
    rounded, to_bytes = [], reference.to_bytes
    monkeypatch.setattr(reference, "to_bytes", lambda heads: rounded.append(heads) or to_bytes(heads))
    arguments = "ask", "Hello", "--model", ernie.folder, "--max-new-tokens", 2
    assert (keenvl_command(*arguments)[0], rounded) == (0, [])
    assert keenvl_command(*arguments, "--kv-cache-dtype", "int8")[0] == 0
    assert rounded
