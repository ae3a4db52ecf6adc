import json
import os
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForImageTextToText
from typer.testing import CliRunner

from keenvl.cli import app
from tests.support.tiny import FAMILIES, picture, turn

# Loads each bundle, saves it again, and answers from the copy. Prints one line of JSON.
WITHOUT_KEENVL = """
import json, sys
absent = ["keenvl", "accelerate", "av", "bitsandbytes", "peft", "psutil", "pypdf", "pypdfium2"]
sys.modules |= dict.fromkeys(absent)  # makes importing them fail
from transformers import AutoModelForImageTextToText, AutoProcessor, pipeline

picture, *folders = sys.argv[1:]
chat = [{"role": "user", "content": [{"type": "image", "image": picture}]}]
results = []
for folder in folders:
    for auto in (AutoModelForImageTextToText, AutoProcessor):
        auto.from_pretrained(folder, trust_remote_code=True).save_pretrained(folder + "-again")
    pipeline("image-text-to-text", folder + "-again", trust_remote_code=True).save_pretrained(folder + "-thrice")
    pipe = pipeline("image-text-to-text", folder + "-thrice", trust_remote_code=True, device="cpu")
    chats = [chat, [{"role": "user", "content": "Hello"}]]
    out = pipe(text=chats, batch_size=2, max_new_tokens=4, return_tensors=True)
    modules = [type(part).__module__ for part in (pipe, pipe.model, pipe.processor)]
    results.append({"modules": modules, "tokens": out[0][0]["generated_token_ids"].tolist()})

for name in absent:
    del sys.modules[name]
bundled = pipe.model
import keenvl
installed = AutoModelForImageTextToText.from_pretrained(folders[-1], trust_remote_code=True)
inputs = pipe.preprocess("Hello")["input_ids"]
results.append({
    "modules": [type(model).__module__ for model in (bundled, installed)],
    "tokens": [model.generate(inputs, max_new_tokens=3).tolist() for model in (bundled, installed)],
})
print(json.dumps(results))
"""


@pytest.mark.parametrize(
    "families",
    [FAMILIES, pytest.param(["smolvlm2", "gemma3", "gemma4_e", "qwen3_5_moe"], marks=pytest.mark.slow)],
    ids=["first", "later"],
)
def test_bundles_run_and_save_again_without_keenvl_and_then_beside_it(tiny_of, tmp_path, families):
    item = picture(90, 60)
    item["image"].save(tmp_path / "picture.png")
    for family in families:
        tiny, folder = tiny_of(family), tmp_path / family
        if family in ("smolvlm", "qwen3_vl"):
            tiny.model.save_pretrained(folder, bundle_code=True)
            tiny.processor.save_pretrained(folder)
        else:
            assert CliRunner().invoke(app, ["bundle", str(tiny.folder), str(folder)]).exit_code == 0

    command = [sys.executable, "-c", WITHOUT_KEENVL, tmp_path / "picture.png", *(tmp_path / name for name in families)]
    environment = os.environ | {"HF_MODULES_CACHE": str(tmp_path / "modules")}
    run = subprocess.run(command, capture_output=True, text=True, env=environment, check=False)
    assert run.returncode == 0, run.stderr
    *results, together = json.loads(run.stdout.splitlines()[-1])
    for family, result in zip(families, results, strict=True):
        tiny = tiny_of(family)
        assert all(".keenvl__" in module for module in result["modules"])
        assert result["tokens"] == tiny.stock.generate(**tiny.inputs([turn(item)]), max_new_tokens=4)[0].tolist()
    assert [module.partition(".")[0] for module in together["modules"]] == ["transformers_modules", "keenvl"]
    assert together["tokens"][0] == together["tokens"][1]


ON_TRITON = """
import importlib, pathlib, sys
sys.modules["keenvl"] = None
import torch
from transformers import AutoModelForImageTextToText

folder, device = pathlib.Path(sys.argv[1]), "cuda" if torch.cuda.is_available() else "cpu"
model = AutoModelForImageTextToText.from_pretrained(folder, trust_remote_code=True, attn_implementation="triton")
tokens = model.to(device).generate(torch.arange(20, 26, device=device)[None], max_new_tokens=2)
for file in folder.glob("keenvl__kernels*.py"):  # some are imported only by their first use
    importlib.import_module(f"..{file.stem}", type(model).__module__)
print([tokens.tolist(), model.backends_used()["attention"]])
"""


@(pytest.mark.gpu if torch.cuda.is_available() else lambda test: test)
def test_a_bundle_runs_on_the_kernels(ernie, tmp_path):
    ernie.model.save_pretrained(tmp_path / "bundle", bundle_code=True)
    command, env = [sys.executable, "-c", ON_TRITON, tmp_path / "bundle"], {"HF_MODULES_CACHE": str(tmp_path)}
    run = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    expected = ernie.model.generate(torch.arange(20, 26)[None], max_new_tokens=2)
    assert run.stdout.splitlines()[-1] == str([expected.tolist(), ["triton"]])


def test_a_bundle_asks_for_no_optional_package_and_stays_a_plain_checkpoint(tiny_of, tmp_path):
    from transformers.dynamic_module_utils import get_imports

    tiny = tiny_of("qwen3_vl")
    tiny.model.save_pretrained(tmp_path, bundle_code=True)
    imported = {module for file in tmp_path.glob("*.py") for module in get_imports(file)} - sys.stdlib_module_names
    assert imported <= {"torch", "transformers", "numpy", "safetensors", "PIL"}
    assert type(AutoModelForImageTextToText.from_pretrained(tmp_path)) is type(tiny.model)
    _, report = type(tiny.stock).from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())


def test_the_command_overwrites_nothing(ernie, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match="not empty"):
        CliRunner().invoke(app, ["bundle", str(ernie.folder), str(tmp_path)], catch_exceptions=False)
    assert [file.name for file in tmp_path.iterdir()] == ["notes.txt"]
