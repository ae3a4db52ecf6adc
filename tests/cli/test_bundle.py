import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub.utils import filter_repo_objects

from keenvl.cli import copying
from keenvl.loading import load_config

TEMPLATE = "additional_chat_templates/terse.jinja"


@pytest.fixture
def source(tiny_of, tmp_path):
    folder = shutil.copytree(tiny_of("smolvlm").folder, tmp_path / "source")
    for name in (TEMPLATE, "onnx/model.onnx"):
        (folder / name).parent.mkdir()
        (folder / name).write_text(name)
    return folder


@pytest.mark.parametrize("fault", ["missing", "cut", "missing shard", "bad index", "cut pickle", "empty pickle"])
def test_bad_weights_are_refused(keenvl_command, source, tmp_path, fault):
    weights = source / "model.safetensors"
    if fault != "cut":
        weights.unlink()
    if fault == "missing shard":
        (source / "model.safetensors.index.json").write_text('{"metadata": {}, "weight_map": {"a": "1.safetensors"}}')
    if fault == "bad index":
        (source / "model.safetensors.index.json").write_text("{}")
    if fault.endswith("pickle"):
        torch.save({"a": torch.zeros(99)}, weights := source / "pytorch_model.bin")
    if weights.exists():
        weights.write_bytes(b"" if fault.startswith("empty") else weights.read_bytes()[:-100])
    code, out, err = keenvl_command("bundle", source, tmp_path / "bundle")
    assert (code, out, err.count("\n"), (tmp_path / "bundle").exists()) == (1, "", 1, False)
    assert str(source) in err


@pytest.mark.parametrize("is_on_hub", [False, True])
def test_the_current_folder_gets_all_that_is_read(keenvl_command, source, tmp_path, monkeypatch, is_on_hub):
    def download(name, revision=None, **patterns):
        files = [file.relative_to(source).as_posix() for file in source.rglob("*.*")]
        for file in filter_repo_objects(files, **patterns):
            (tmp_path / "snapshot" / file).parent.mkdir(exist_ok=True, parents=True)
            shutil.copyfile(source / file, tmp_path / "snapshot" / file)
        return str(tmp_path / "snapshot")

    monkeypatch.setattr(copying, "snapshot_download", download)
    monkeypatch.setattr(copying, "list_repo_templates", lambda name, **options: ["terse"])
    monkeypatch.setattr(copying, "load_config", lambda name: load_config(str(source)))
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    assert keenvl_command("bundle", "owner/model" if is_on_hub else source, ".")[0] == 0
    assert Path("model.safetensors").is_file()
    assert [file.as_posix() for file in Path().glob("*/*")] == [TEMPLATE]
    assert not (tmp_path / "snapshot" / "onnx").exists()


def test_a_bundle_is_not_replaced_by_another(keenvl_command, source, tmp_path):
    (tmp_path / "bundle" / ".saving-x81k2m0q").mkdir(parents=True)  # what a killed run of the first release left
    assert keenvl_command("bundle", source, tmp_path / "bundle")[0] == 0
    (source / TEMPLATE).write_text("changed")
    code, _, err = keenvl_command("bundle", source, tmp_path / "bundle")
    assert (code, "not empty" in err, (tmp_path / "bundle" / TEMPLATE).read_text()) == (1, True, TEMPLATE)
