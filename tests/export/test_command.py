"""`keenvl export-gguf`, the command that it prints, and `--verify`."""

import re
import shlex
import signal

import pytest
import typer
from typer.testing import CliRunner

from keenvl.cli.export_gguf import export_gguf as command
from keenvl.export import export_gguf, writer
from keenvl.export.architectures import gemma
from keenvl.export.llama_server import serve

from .comparison import TOLERANCE
from .tiny_models import edit_json


def run(*arguments):
    app = typer.Typer()
    app.command()(command)
    return CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False)


def test_it_lists_the_files_and_the_command(tiny, tmp_path):
    out = tmp_path / "my models"
    printed = run(tiny("smolvlm").folder, "--out", out, "--type", "q4_0").stdout
    model, mmproj = out / "smolvlm-q4_0.gguf", out / "mmproj-smolvlm-q8_0.gguf"
    assert set(out.iterdir()) == {model, mmproj}
    assert f"Wrote {model}" in printed
    assert shlex.split(printed.splitlines()[-1]) == ["llama-server", "--model", str(model), "--mmproj", str(mmproj)]


def test_two_types_share_a_folder_and_an_mmproj(tiny, tmp_path):
    mmproj = export_gguf(tiny("smolvlm").folder, tmp_path, type="q8_0").mmproj
    before = mmproj.stat()
    printed = run(tiny("smolvlm").folder, "--out", tmp_path, "--type", "q4_0").stdout
    assert set(tmp_path.iterdir()) == {tmp_path / "smolvlm-q8_0.gguf", tmp_path / "smolvlm-q4_0.gguf", mmproj}
    assert (mmproj.stat().st_ino, mmproj.stat().st_mtime_ns) == (before.st_ino, before.st_mtime_ns)
    assert f"Kept {mmproj}" in printed
    with pytest.raises(FileExistsError, match=r"smolvlm-q4_0\.gguf already exists"):
        export_gguf(tiny("smolvlm").folder, tmp_path, type="q4_0")


def test_text_only_writes_one_file(tiny, tmp_path):
    printed = run(tiny("ernie").folder, "--out", tmp_path, "--text-only").stdout
    assert [path.name for path in tmp_path.iterdir()] == ["ernie-f16.gguf"]
    assert "Note: This is ERNIE-4.5-VL's text path only" in printed


def test_being_terminated_leaves_nothing(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(writer.gguf, "quantize", lambda *_: signal.raise_signal(signal.SIGTERM))
    assert run(tiny("gemma").folder, "--out", tmp_path).exit_code == 130
    assert not any(tmp_path.iterdir())


def test_a_terminal_shows_progress(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert re.search("Writing GGUF.*100%", run(tiny("gemma").folder, "--out", tmp_path).stderr)


@pytest.mark.usefixtures("llama_cpp")
def test_the_printed_command_serves_a_chat(exported):
    _, _, model, *flags = shlex.split(exported("gemma4").command)
    with serve(model, *flags) as server:
        modalities = server.request("/props")["modalities"]
        prompt = server.request("/apply-template", {"messages": [{"role": "user", "content": "hello"}]})["prompt"]
    assert (modalities["vision"], modalities["audio"], prompt) == (True, True, "[user] hello\n")


@pytest.mark.usefixtures("llama_cpp")
@pytest.mark.parametrize(
    ("variant", "mmproj_loads"),
    [
        *((variant, None) for variant in ("gemma", "embedding_gemma", "ernie")),
        *((variant, True) for variant in ("gemma3", "qwen3_vl_moe", "lighton_ocr")),
    ],
)
def test_verify(tiny, tmp_path, variant, mmproj_loads):
    check = export_gguf(
        tiny(variant).folder, tmp_path, type="f32", text_only=variant == "ernie", verify=True
    ).verification
    assert 0 < check.distance < TOLERANCE
    assert (check.same_tokens, check.mmproj_loads) == (True, mmproj_loads)


@pytest.mark.usefixtures("llama_cpp")
def test_verify_reports_a_wrong_export(copy_of, tmp_path, monkeypatch):
    monkeypatch.setattr(gemma, "shift_norms", lambda checkpoint: None)
    monkeypatch.setattr(gemma, "siglip_metadata", lambda *_: {"clip.has_vision_encoder": True})
    # llama.cpp joins any pair that spells a token, whether or not a merge lists it.
    folder = copy_of("gemma3")
    edit_json(folder / "tokenizer.json", lambda tokenizer: tokenizer["model"].update(merges=[]))
    printed = run(folder, "--out", tmp_path, "--type", "f32", "--verify").stdout
    assert float(re.search(r"largest log-probability difference: (\S+)", printed)[1]) > 1
    assert "tokens: DIFFERENT" in printed
    assert "mmproj: REFUSED" in printed


def test_verify_without_llama_cpp_fails_before_writing(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(FileNotFoundError, match="llama-server on the PATH"):
        export_gguf(tiny("gemma").folder, tmp_path, verify=True)
    assert not any(tmp_path.iterdir())


@pytest.mark.usefixtures("llama_cpp")
@pytest.mark.parametrize(("variant", "reason"), [("gemma4_assistant", "main model"), ("gemma4_nvfp4", "quantised")])
def test_verify_without_a_reference_fails_before_writing(tiny, tmp_path, variant, reason):
    with pytest.raises(ValueError, match=reason):
        export_gguf(tiny(variant).folder, tmp_path, verify=True)
    assert not any(tmp_path.iterdir())
