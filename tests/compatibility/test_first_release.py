"""What commit fb3c34b wrote opens whole, and gives what it gave then. write_release.py made the files."""

import hashlib
import io
import json
import os
import runpy
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModel, PeftModel
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForImageTextToText
from typer.testing import CliRunner

import keenvl
from keenvl.cli import app
from tests.support.tiny import FAMILIES, turn

COMMIT, HERE = "fb3c34b", Path(__file__).resolve().parent
RECORD = json.loads((HERE / f"{COMMIT}.json").read_text())
ADAPTERS = ["adapter-everywhere", "adapter-all-linear", "adapter-with-projector"]
FORMS = ["checkpoint", "quantised"]
load = AutoModelForImageTextToText.from_pretrained

# The bundle's code comes first, so that it is the one that registers the quantiser.
BESIDE_TODAY = """
import json, sys
sys.modules["keenvl"] = None
import torch
from transformers import AutoModelForImageTextToText as Auto

def logits(model):
    return model(torch.arange(9)[None]).logits.tolist()

old = {folder: Auto.from_pretrained(folder, trust_remote_code=True) for folder in sys.argv[1:]}
del sys.modules["keenvl"]
import keenvl

results = {}
for folder, model in old.items():
    new = Auto.from_pretrained(folder, trust_remote_code=True)
    new.save_pretrained(folder)
    config = type(model.config).from_pretrained(folder)
    models = model, new, type(model).from_pretrained(folder, config=config)
    results[folder] = [type(it).__module__.partition(".")[0] for it in models], list(map(logits, models))
print(json.dumps(results))
"""


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp(COMMIT).resolve()
    with tarfile.open(HERE / f"{COMMIT}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture(autouse=True)
def among_the_files(unpacked, monkeypatch):
    """An adapter names its base model by a relative path."""
    monkeypatch.chdir(unpacked)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


@pytest.fixture(params=FAMILIES)
def family(request):
    return request.param


def inputs_from(folder):
    chat = [turn({"type": "image", "image": "picture.png"}, "What is the total due?")]
    return keenvl.AutoProcessor.from_pretrained(folder).apply_chat_template(
        chat, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )


@torch.no_grad()
def assert_as_recorded(model, family, name):
    inputs, recorded = inputs_from(f"{family}/checkpoint"), RECORD[family][name]
    logits = model.eval()(**inputs).logits[0, :, : len(recorded["last"])]
    expected = torch.tensor([recorded["last"], recorded["mean"]])
    torch.testing.assert_close(torch.stack([logits[-1], logits.mean(0)]), expected, atol=1e-4, rtol=0)
    assert model.generate(**inputs, max_new_tokens=4)[0, -4:].tolist() == recorded["tokens"]


def tensors_in(folder):
    return {name: tensor for file in Path(folder).glob("*.safetensors") for name, tensor in load_file(file).items()}


@pytest.mark.parametrize("kind", ["checkpoint", "checkpoint-bundle"])
def test_processors(family, kind):
    assert inputs_from(f"{family}/{kind}")["input_ids"][0].tolist() == RECORD[family]["input_ids"]


@pytest.mark.parametrize("form", FORMS)
def test_checkpoints_load_and_save_again(family, form, tmp_path):
    model = load(f"{family}/{form}")
    assert type(model).__module__.startswith("keenvl.")
    assert_as_recorded(model, family, form)
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(tensors_in(tmp_path), tensors_in(f"{family}/{form}"), atol=0, rtol=0)


@pytest.mark.parametrize("form", FORMS)
def test_state_dicts(family, form):
    model, state_dict = load(f"{family}/{form}"), torch.load(f"{family}/{form}.pt")
    for weight in model.state_dict().values():
        weight.zero_()
    model.load_state_dict(state_dict, strict=True)
    assert_as_recorded(model, family, form)
    config = AutoConfig.from_pretrained(f"{family}/{form}")
    assert_as_recorded(type(model).from_pretrained(None, config=config, state_dict=state_dict), family, form)


@pytest.mark.filterwarnings("error:Found missing adapter keys")
@pytest.mark.parametrize("adapter", ADAPTERS)
def test_adapters_load_and_merge(family, adapter):
    model = PeftModel.from_pretrained(load(f"{family}/checkpoint"), f"{family}/{adapter}")
    assert_as_recorded(model, family, adapter)
    assert_as_recorded(model.merge_and_unload(), family, adapter)


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_adapters_load_through_transformers(family, adapter):
    model = load(f"{family}/checkpoint")
    model.load_adapter(f"{family}/{adapter}")
    assert_as_recorded(model, family, adapter)


def test_the_class_that_an_adapter_names_is_still_there(family):
    named = json.loads(Path(family, ADAPTERS[0], "adapter_config.json").read_text())["auto_mapping"]
    assert named["parent_library"].startswith("keenvl.modeling.families.")
    folder = Path(family, ADAPTERS[0]).resolve()  # PEFT would look for a tokenizer on the Hub under a relative one
    model = AutoPeftModel.from_pretrained(str(folder), import_allowlist=["keenvl"])
    assert_as_recorded(model, family, ADAPTERS[0])


@pytest.mark.parametrize("form", FORMS)
def test_bundles_open_without_running_their_code(family, form, tmp_path):
    folder = shutil.copytree(f"{family}/{form}-bundle", tmp_path / "bundle")
    auto_map = json.loads((folder / "config.json").read_text())["auto_map"]
    for module in {reference.partition(".")[0] for reference in auto_map.values()}:
        (folder / f"{module}.py").write_text("raise AssertionError('the bundled code ran')")
    model = load(folder, trust_remote_code=True)
    assert_as_recorded(model, family, form)
    model.save_pretrained(folder)
    assert json.loads((folder / "config.json").read_text())["auto_map"] == auto_map


def test_a_bundle_s_own_code_runs_beside_today_s_and_reads_what_that_saves(tmp_path):
    source = subprocess.run(["git", "archive", COMMIT, "keenvl"], cwd=HERE.parents[1], capture_output=True, check=False)
    if source.returncode:
        pytest.skip(f"needs {COMMIT} in the git history")
    with tarfile.open(fileobj=io.BytesIO(source.stdout)) as archive:
        archive.extractall(tmp_path / "source", filter="data")
    write_code = runpy.run_path(str(tmp_path / "source/keenvl/bundling.py"))["write_code"]
    folders = [
        shutil.copytree(name, tmp_path / name) for name in ("ernie/quantised-bundle", "smolvlm/checkpoint-bundle")
    ]
    for folder in folders:
        write_code(folder)
        code = b"".join(file.name.encode() + file.read_bytes() for file in sorted(folder.glob("*.py")))
        assert hashlib.sha256(code).hexdigest() == RECORD["bundle_code"]

    environment = os.environ | {"HF_MODULES_CACHE": str(tmp_path / "modules"), "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-c", BESIDE_TODAY, *folders]
    run = subprocess.run(command, cwd=HERE.parents[1], env=environment, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stderr
    results = json.loads(run.stdout.splitlines()[-1])
    for folder in folders:
        packages, (old, new, resaved) = results[str(folder)]
        assert packages == ["transformers_modules", "keenvl", "transformers_modules"]
        torch.testing.assert_close(torch.tensor(new), torch.tensor(old), atol=1e-4, rtol=0)
        assert resaved == old


def moved_progress(root, out):
    """Progress holds absolute paths, and is named after one of them. The stored page gets a mark."""
    shutil.copytree("ocr", out)
    for file in [file for file in out.rglob("*") if file.is_file()]:
        text = file.read_text().replace("/ROOT", root)
        if file.parent.name == ".keenvl-ocr":
            file.unlink()
            header = json.loads(text.splitlines()[0])
            file = file.with_stem(hashlib.sha256(f"{header['format']}:{header['source']}".encode()).hexdigest()[:32])
            text = text.replace('"text": "', '"text": "STORED')
        file.write_text(text)
    return out


@pytest.mark.parametrize(("format", "suffix"), [("markdown", ".md"), ("jsonl", ".jsonl")])
def test_ocr_resumes(unpacked, tmp_path, format, suffix):
    out = moved_progress(str(unpacked), tmp_path / "out")
    finished_at = (out / f"finished{suffix}").stat().st_mtime_ns
    options = ["--out", str(out), "--model", "lightonocr/checkpoint", "--max-new-tokens", "5", "--format", format]
    assert CliRunner().invoke(app, ["ocr", "scans", *options], catch_exceptions=False).exit_code == 0

    outputs = {file.name: file.read_text().replace(str(unpacked), "/ROOT") for file in out.glob(f"*{suffix}")}
    assert outputs[f"stopped{suffix}"].count("STORED") == 1
    expected = {name: text for name, text in RECORD["ocr"].items() if name.endswith(suffix)}
    assert {name: text.replace("STORED", "") for name, text in outputs.items()} == expected
    assert (out / f"finished{suffix}").stat().st_mtime_ns == finished_at
