import json

import pytest


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("nonsense", "No such command"),
        ("ask Hello --modle x", "--modle"),
        ("ocr a.pdf", "--out"),
        ("ocr a.pdf --out text --format html", "--format"),
        ("plan . --gpu-memory inf", "--gpu-memory"),
        ("plan . --gpu-memory 1e308", "--gpu-memory"),
        ("chat --model . --gpu-memory nan", "--gpu-memory"),
        ("plan . --gpus 4", "--gpu-memory"),
    ],
)
def test_wrong_usage_gets_one_line(keenvl_command, arguments, cause):
    code, out, err = keenvl_command(*arguments.split())
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert cause in err


@pytest.mark.parametrize("arguments", [[], ["ocr", "--help"]])
def test_help(keenvl_command, arguments):
    code, out, err = keenvl_command(*arguments)
    assert (code, "Usage" in out, err) == (0, True, "")


@pytest.mark.parametrize("change", [{"text_config": {"hidden_size": "wide"}}, {"text_config": 5}, {"model_type": []}])
def test_a_config_field_of_the_wrong_type(keenvl_command, tmp_path, change):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3_vl"} | change))
    code, _, err = keenvl_command("plan", tmp_path)
    assert (code, err.count("\n")) == (1, 1)
    assert "config.json" in err


def test_a_model_that_is_not_one_is_named(keenvl_command, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lora").mkdir()
    (tmp_path / "lora" / "adapter_config.json").write_text("{}")
    for name, cause in [
        ("lora", "lora is not an adapter"),
        *((typo, f"no folder {typo},") for typo in ("a/b", "a/b/c")),
    ]:
        code, _, err = keenvl_command("ask", "Hello", "--model", name)
        assert (code, err.count("\n")) == (1, 1)
        assert cause in err
