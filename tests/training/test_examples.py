import codecs
import json
import runpy
import shutil

import pytest
from peft import PeftModel

import keenvl
from tests.training.helpers import ROOT, logged_losses, run_example

read_rows = runpy.run_path(str(ROOT / "examples" / "json_lines.py"))["read_rows"]
SAMPLE = ROOT / "examples" / "invoice.jsonl"
ROWS = [{"prompt": "Größe?\u2028\x85", "completion": "a\\b.png"}, {"prompt": "a.png", "completion": "中文"}]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]


@pytest.mark.parametrize("script", ["lora.py", "qlora.py"])
def test_an_example_trains_saves_and_plots(script, ernie, tmp_path, capsys):
    run_example(script, ernie.folder, SAMPLE, tmp_path, "--epochs=3", "--learning-rate=1e-2")
    assert "3/3" in capsys.readouterr().err
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")
    first, *_, last = logged_losses(tmp_path / "checkpoint-3")
    batch = keenvl.Collator(keenvl.AutoProcessor.from_pretrained(tmp_path))(read_rows(SAMPLE))
    unquantised = ernie.model(**batch).loss.item()
    assert (first == pytest.approx(unquantised, abs=1e-4)) == (script == "lora.py")
    assert last < first
    assert PeftModel.from_pretrained(ernie.load(), tmp_path)(**batch).loss < unquantised


def test_an_earlier_run_is_resumed_and_never_overwritten(tiny_of, tmp_path):
    arguments = "lora.py", tiny_of("smolvlm").folder, SAMPLE, tmp_path, "--epochs=3", "--save-steps=2"
    with pytest.raises(SystemExit, match="no checkpoint to resume"):
        run_example(*arguments, "--resume")
    run_example(*arguments)
    expected = (tmp_path / "adapter_model.safetensors").read_bytes()
    shutil.rmtree(tmp_path / "checkpoint-3")
    (tmp_path / "adapter_model.safetensors").unlink()
    with pytest.raises(SystemExit, match="holds an earlier run"):
        run_example(*arguments)
    run_example(*arguments, "--resume")
    assert (tmp_path / "adapter_model.safetensors").read_bytes() == expected


def test_a_bad_row_stops_the_run_before_it_starts(ernie, tmp_path):
    (tmp_path / "a.jsonl").write_text(LINES[0] + '\n\n{"image": "gone.png", "prompt": "?", "completion": "!"}', "utf-8")
    with pytest.raises(SystemExit, match=r"a\.jsonl, line 3.*gone\.png.*no such file"):
        run_example("lora.py", ernie.folder, tmp_path / "a.jsonl", tmp_path / "out")
    assert not list(tmp_path.glob("out/*"))


@pytest.mark.parametrize(
    "content",
    [
        "\r\n".join(LINES).encode("utf-8-sig"),
        "\r".join(["", *LINES, " ", "\x1a"]).encode(),
        "\r\n".join(LINES).encode("utf-16"),
        codecs.BOM_UTF16_BE + "\n".join(LINES).encode("utf-16-be"),
        b"".join((line + "\n").encode("utf-8-sig") for line in LINES),
        json.dumps(ROWS, indent=2).encode(),
    ],
    ids=["windows", "blank lines", "utf-16", "big-endian", "joined files", "one array"],
)
def test_a_file_reads_the_same_however_it_was_saved(content, tmp_path):
    (tmp_path / "a.png").touch()  # text that happens to name a file stays text
    (file := tmp_path / "rows.jsonl").write_bytes(content)
    assert [{key: row[key] for key in row.keys() - {"id"}} for row in read_rows(file)] == ROWS


def test_paths_start_at_the_files_folder(tmp_path):
    (tmp_path / "scans").mkdir()
    (picture := tmp_path / "scans" / "a.png").touch()
    data_uri = "data:image/png;base64," + "A" * 5000

    def row(*paths):
        items = [{"type": "image", "image": paths[0]}, {"type": "image_url", "image_url": {"url": paths[1]}}]
        return {"images": [paths[2], data_uri], "messages": [{"role": "user", "content": items}]}

    (file := tmp_path / "rows.jsonl").write_text(json.dumps(row("scans/a.png", "scans\\a.png", str(picture))))
    assert read_rows(file) == [row(*[str(picture)] * 3) | {"id": "rows.jsonl, line 1"}]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b" \n", "has no rows"),
        (b'{"a": 1}\r\n\r\n{"a": "cut', "line 3: this row is not valid JSON"),
        (b'{"a": 1}\n"text"', "line 2: a row is a JSON object"),
        ('{"a": 1}\n{"a": "Größe"}'.encode("cp1252"), "line 2: this is not UTF-8"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(content, message, tmp_path):
    (file := tmp_path / "rows.jsonl").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_rows(file)
