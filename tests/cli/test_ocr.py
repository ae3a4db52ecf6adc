import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
from contextlib import suppress
from html.parser import HTMLParser
from pathlib import Path

import pytest
from PIL import Image

from keenvl.kernels import reference
from keenvl.ocr import journal, reading, recipes
from keenvl.ocr.inputs import Inputs
from keenvl.ocr.output import Page, parse, render
from keenvl.ocr.reading import Reader
from keenvl.processing import MediaError, load_pages
from keenvl.processing.media.pdf import Pdf
from tests.support.tiny import picture, turn

DPI, LONGEST_EDGE = 200, 1540


@pytest.fixture
def tiny(tiny_of):
    return tiny_of("lightonocr")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def ocr(keenvl_command, tiny, out):
    def run(*arguments, out=out, model=tiny.folder, limit=5):
        code, printed, err = keenvl_command(
            "ocr", *arguments, "--out", out, "--model", model, "--max-new-tokens", limit
        )
        assert not printed
        return code, err

    return run


def write(path, pages=1, seed=0, **options):
    first, *others = (picture(70, 50, seed + page)["image"] for page in range(pages))
    path.parent.mkdir(parents=True, exist_ok=True)
    first.save(path, **options, **({"save_all": True, "append_images": others} if others else {}))
    return path


def texts(tiny, path, *prompt):
    """Each page through transformers' own model."""
    pages = load_pages(path, dpi=DPI, longest_edge=LONGEST_EDGE)
    inputs = [tiny.inputs([turn({"type": "image", "image": page}, *prompt)]) for page in pages]
    answers = [tiny.stock.generate(**page, max_new_tokens=5)[0, -5:] for page in inputs]
    return [text.strip() for text in tiny.processor.batch_decode(answers, skip_special_tokens=True)]


def markdown(tiny, path):
    pages = [f"<!-- page {at} -->\n\n{text}".rstrip() for at, text in enumerate(texts(tiny, path), start=1)]
    return "\n\n".join(pages).replace(" -->", ": token_limit -->") + "\n"


def outputs(out):
    files = (file for file in out.rglob("*") if file.is_file() and journal.FOLDER not in file.parts)
    return {file.relative_to(out).as_posix(): file.read_bytes().decode() for file in files}


def test_a_folder_of_documents(ocr, tiny, tmp_path):
    folder = tmp_path / "scans"
    files = {
        "report.md": write(folder / "report.pdf", 3),
        "2024/fax.md": write(folder / "2024" / "fax.TIFF", 2, seed=3),
        "no suffix.md": write(folder / "no suffix", seed=5, format="PNG"),
    }
    (folder / "notes.txt").write_text("not a document")
    write(folder / ".thumbnails" / "hidden.png")
    (folder / "2024" / "up").symlink_to(folder)
    code, err = ocr(folder, folder / "report.pdf", out=folder / "out")
    assert (code, outputs(folder / "out")) == (0, {name: markdown(tiny, file) for name, file in files.items()})
    for told in ("3/3 documents, 6 pages", "pages/s", "neither PDFs nor pictures: 1", "report.pdf: token_limit"):
        assert told in err


def test_json_lines_and_a_general_model(ocr, ernie, out, tmp_path, monkeypatch):
    source = write(tmp_path / "cafe.pdf", 2).rename(tmp_path / os.fsdecode(b"caf\xe9.pdf"))
    assert ocr(source, "--format", "jsonl", "--prompt", "read <|IMAGE_START|>", model=ernie.folder)[0] == 0
    (lines,) = outputs(out).values()
    unthinking = "{% set enable_thinking = false %}" + ernie.processor.chat_template
    monkeypatch.setattr(ernie.processor, "chat_template", unthinking)
    expected = texts(ernie, source, "read <|IMAGE_START|>")
    assert [json.loads(line) for line in lines.split("\n")[:-1]] == [
        {"source": str(source), "page": at, "text": text, "tokens": 5, "flags": ["token_limit"]}
        for at, text in enumerate(expected, start=1)
    ]


def test_an_8_bit_cache_is_used_and_is_not_taken_for_the_same_work(ocr, tmp_path, monkeypatch):
    rounded, to_bytes, source = [], reference.to_bytes, write(tmp_path / "one.png")
    monkeypatch.setattr(reference, "to_bytes", lambda heads: rounded.append(heads) or to_bytes(heads))
    assert (ocr(source)[0], rounded) == (0, [])
    code, err = ocr(source, "--kv-cache-dtype", "int8")
    assert (code, bool(rounded)) == (0, True), err


def test_a_page_that_ends_is_not_flagged(ocr, tiny, out, tmp_path, monkeypatch):
    source, model = write(tmp_path / "one.png"), tiny.load()
    tokens = model.generate(**tiny.inputs([turn({"type": "image", "image": source})]), max_new_tokens=5)
    model.generation_config.eos_token_id = [int(tokens[0, -1])]  # at the limit, but by its own choice
    monkeypatch.setattr("keenvl.loading.load_model", lambda *arguments, **options: model)
    code, err = ocr(source)
    assert (code, outputs(out)) == (0, {"one.md": texts(tiny, source)[0] + "\n"})
    assert "0 flagged" in err


def test_same_names_stay_apart_within_a_run_and_across_runs(ocr, tiny, out, tmp_path):
    names = ["a/report.pdf", "b/report.pdf", "a/REPORT.png", "c/report.pdf", "a/mine.png"]
    sources = [write(tmp_path / name, seed=seed) for seed, name in enumerate(names)]
    out.mkdir()
    (out / "mine.md").write_text("written by the user")
    assert ocr(*sources[:3])[0] == ocr(*reversed(sources))[0] == 0
    found = outputs(out)
    assert (found.pop("mine.md"), found["report.md"]) == ("written by the user", markdown(tiny, sources[0]))
    assert sorted(found.values()) == sorted(markdown(tiny, source) for source in sources)


def test_what_is_read_again(ocr, out, tmp_path, monkeypatch):
    sources = [write(tmp_path / f"{name}.png") for name in "abc"]
    ocr(*sources)
    with monkeypatch.context() as patch:
        patch.setattr("keenvl.loading.load_model", None)
        assert ocr(*sources) == (0, "Documents finished earlier: 3\n")
    write(sources[0], seed=1)
    (out / "b.md").unlink()
    assert "2/2 documents" in ocr(*sources)[1]
    assert "3/3 documents" in ocr(*sources, limit=6)[1]
    assert sorted(outputs(out)) == ["a.md", "b.md", "c.md"]


def test_changed_weights_are_noticed(ocr, tiny, tmp_path):
    source, model = write(tmp_path / "a.png"), shutil.copytree(tiny.folder, tmp_path / "model")
    ocr(source, model=model)
    for name, told in [("model.safetensors", "1/1"), ("generation_config.json", "1/1"), ("scores.json", "earlier")]:
        (model / name).touch()
        assert told in ocr(source, model=model)[1]


def test_a_corrected_output_is_kept(ocr, tiny, out, tmp_path):
    source, kept = write(tmp_path / "a.png"), {}
    ocr(source)
    name, tag = "a.md", hashlib.sha256(bytes(source)).hexdigest()[:12]
    for beside in (f"a-{tag}.md", f"a-{tag}-2.md"):
        kept[name] = f"corrected in {name}"
        (out / name).write_text(kept[name])
        assert ocr(source) == (0, "Documents finished earlier: 1\n")
        source.touch()
        code, err = ocr(source)
        assert (code, outputs(out)) == (0, kept | {beside: markdown(tiny, source)})
        assert f"Kept your {out / name}, and wrote {out / beside}" in err
        name = beside
    write(source, seed=1)
    assert "Kept" not in ocr(source)[1]
    assert outputs(out) == kept | {name: markdown(tiny, source)}


@pytest.mark.parametrize("is_edited", [False, True])
@pytest.mark.parametrize("writes", [0, 1, 2])
def test_a_stop_at_any_write_leaves_one_output(tmp_path, out, monkeypatch, writes, is_edited):
    source, replace, left = write(tmp_path / "a.png"), journal.Journal._replace, iter(range(writes))

    def started(text):
        (opened,) = journal.open_journals({source: Path("a.png")}, out, "markdown", {"prompt": text})
        if not opened.pages:
            opened.add(Page(1, text, 1, []))
        return opened

    def replace_or_stop(*arguments):
        next(left)
        replace(*arguments)

    started("old").write_output()
    stopped = started("new")
    if is_edited:  # while the run is under way
        (out / "a.md").write_text("mine")
    with monkeypatch.context() as patch, suppress(StopIteration):
        patch.setattr(journal.Journal, "_replace", replace_or_stop)
        stopped.write_output()
    started("new").write_output()
    assert sorted(outputs(out).values()) == ["mine"] * is_edited + ["new\n"]


def test_long_names_and_sidecars(ocr, out, tmp_path):
    sources = [write(tmp_path / f"{'я' * 125}.{suffix}") for suffix in ("png", "gif")]
    sources.append(write(tmp_path / ("я" * 127), format="PNG"))
    (out / journal.FOLDER).mkdir(parents=True)
    (out / journal.FOLDER / f"._{'0' * 32}.jsonl").write_bytes(b"\0\5\x16\7")
    assert (ocr(*sources)[0], len(outputs(out))) == (0, 3)
    assert all(name.startswith("я" * 100) for name in outputs(out))


def test_a_folder_gives_what_is_read_when_named(tmp_path):
    found = [write(tmp_path / form, format=form) for form in ("JPEG2000", "PPM", "QOI", "ICO", "PDF")]
    found += [write(tmp_path / "a.tga"), write(tmp_path / "a.j2k"), write(tmp_path / "b.j2k").rename(tmp_path / "b")]
    pdf = (tmp_path / "PDF").read_bytes()
    for name, content in {"after headers": b"HTTP/1.1 200 OK\r\n\r\n" + pdf, "cut": pdf[:500]}.items():
        found.append(tmp_path / name)
        found[-1].write_bytes(content)
    notes = ["A PDF opens with\n%PDF-1.4\n1 0 obj\nand ends with\n%%EOF\n", "%PDF-1.4 is a header", "P1 bugs: 2"]
    for index, text in enumerate(notes):
        (tmp_path / f"{index}.txt").write_text(text)
    inputs = Inputs.find([tmp_path])
    assert (set(inputs.documents), inputs.skipped) == (set(found), len(notes))


@pytest.mark.parametrize("stored_pages", [2, 4])
def test_a_stopped_run_resumes_to_the_same_sample(ocr, tiny, out, tmp_path, monkeypatch, stored_pages):
    model = tiny.load()
    model.generation_config.do_sample = True
    monkeypatch.setattr("keenvl.loading.load_model", lambda *arguments, **options: model)
    sources = write(tmp_path / "first.png"), write(tmp_path / "second.pdf", 3)
    ocr(*sources, out=tmp_path / "unbroken")
    added, add = [], journal.Journal.add

    def add_then_stop(self, page):
        added.append(add(self, page))
        if len(added) == stored_pages:
            with self._path.open("a") as file:
                file.write('{"page": 3, "te')
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(journal.Journal, "add", add_then_stop)
        assert ocr(*sources)[0] == 130
    assert list(outputs(out)) == ["first.md"]
    code, err = ocr(*sources)
    assert (code, outputs(out)) == (0, outputs(tmp_path / "unbroken"))
    assert f"1/1 documents, {4 - stored_pages} pages" in err


def test_version_1_of_the_progress_opens(ocr, tiny, out, tmp_path):
    """Users hold files like this one, so this test must never change."""
    source = write(tmp_path / "old.pdf", 2)
    name = hashlib.sha256(f"markdown:{source}".encode()).hexdigest()[:32]
    stored = out / ".keenvl-ocr" / f"{name}.jsonl"
    stored.parent.mkdir(parents=True)
    model, prefixes = tiny.folder, ("model.safetensors", "chat_template", "tokenizer")
    files = [file for file in sorted(model.iterdir()) if file.name.startswith(prefixes) or "config" in file.name]
    facts = ", ".join(f'["{file.name}", {file.stat().st_size}, {file.stat().st_mtime_ns}]' for file in files)
    digest = hashlib.sha256(f"[{facts}]".encode()).hexdigest()
    stored.write_text(
        f'{{"version": 1, "source": "{source}", "format": "markdown", "output": "kept.md", "written": [], '
        f'"made_from": {{"size": {source.stat().st_size}, "modified_ns": {source.stat().st_mtime_ns}, '
        f'"model": "{model}", "model_files": "{digest}", '
        '"prompt": "", "max_new_tokens": 5}}\n{"page": 1, "text": "Earlier", "tokens": 2, "flags": []}\n'
    )
    assert ocr(source)[0] == 0
    second = f"<!-- page 2: token_limit -->\n\n{texts(tiny, source)[1]}\n"
    assert outputs(out) == {"kept.md": "<!-- page 1 -->\n\nEarlier\n\n" + second}

    stored.write_text('{"version": 2}\n')
    assert ocr(source) == (1, f"keenvl: {stored} has version 2, and this keenvl reads 1. Upgrade keenvl.\n")


def test_bad_files_are_named_and_passed(ocr, tiny, out, tmp_path):
    folder = tmp_path / "scans"
    good = write(folder / "z.png")
    (folder / "cut.png").write_bytes(good.read_bytes()[:200])
    (folder / "empty.pdf").touch()
    code, err = ocr(folder, tmp_path / "missing.pdf")
    assert (code, outputs(out)) == (1, {"z.md": markdown(tiny, good)})
    failures = [line for line in err.splitlines() if line.startswith("keenvl: ")]
    assert [sum(name in line for line in failures) for name in ("cut.png", "empty.pdf", "missing.pdf")] == [1, 1, 1]


def test_a_failed_page_is_marked_and_tried_again(ocr, tiny, out, tmp_path, monkeypatch):
    source, render, inputs = write(tmp_path / "book.pdf", 4), Pdf.render, Reader._inputs

    def render_badly(self, index, *arguments):
        if index == 1:
            raise MediaError("Cannot read page 2.")
        return render(self, index, *arguments) if index == 3 else Image.new("RGB", (1, 1 + index))

    def process_badly(self, image):
        if image.size == (1, 1):
            raise ValueError("too small")
        return inputs(self, image) if image.width > 1 else {}  # which the model refuses

    with monkeypatch.context() as patch:
        patch.setattr(Pdf, "render", render_badly)
        patch.setattr(Reader, "_inputs", process_badly)
        code, err = ocr(source)
    assert (code, err.count("keenvl: Cannot read page")) == (1, 3)
    assert outputs(out)["book.md"].startswith("".join(f"<!-- page {at}: failed -->\n\n" for at in (1, 2, 3)))
    code, err = ocr(source)
    assert (code, outputs(out)) == (0, {"book.md": markdown(tiny, source)})
    assert "3 pages" in err


def test_a_mistake_gets_one_line(ocr, tmp_path):
    source = write(tmp_path / "scans" / "one.png")
    (tmp_path / "empty").mkdir()
    for (code, err), cause in [
        (ocr(tmp_path / "missing.pdf"), "missing.pdf: No such file"),
        (ocr(tmp_path / "empty"), "no PDF or picture"),
        (ocr(source, out=source), "is a file"),
        (ocr(source, model=tmp_path), "not a folder with a config.json"),
        (ocr(source, "--pages", "3-1"), "'3-1' is no such range"),
        (ocr(source, "--dpi", "nan"), "`dpi` must be a positive number"),
        (ocr(source, "--report", source), "an .html file"),
        (ocr(source, "--raw", "--figures"), "one or the other"),
    ]:
        assert (code, err.count("\n")) == (1, 1)
        assert cause in err


def test_chosen_pages(ocr, tiny, out, tmp_path):
    source = write(tmp_path / "book.pdf", 4)
    assert ocr(source, "--pages", "4-,2", "--format", "jsonl")[0] == 0
    found = [json.loads(line) for line in outputs(out)["book.jsonl"].split("\n")[:-1]]
    assert [(page["page"], page["text"]) for page in found] == list(enumerate(texts(tiny, source), start=1))[1::2]
    assert "4 pages" in ocr(source, "--format", "jsonl")[1]
    code, err = ocr(source, "--pages", "5")
    assert (code, "its last is page 4" in err, list(outputs(out))) == (1, True, ["book.jsonl"])


def test_folders_and_outputs_that_want_one_name(ocr, out, tmp_path):
    folder = tmp_path / "scans"
    for name in ("notes.png", "notes.md/scan.png", "early.png", "mine/scan.png"):
        write(folder / name)
    os.mkfifo(folder / "pipe.pdf")
    out.mkdir()
    (out / "mine").write_text("a file of the user's")
    assert ocr(folder)[0] == 0
    write(folder / "early.md" / "late.png")
    assert ocr(folder)[0] == 0
    tag = hashlib.sha256(bytes(folder / "notes.png")).hexdigest()[:12]
    expected = {f"notes-{tag}.md", "notes.md/scan.md", "early.md", "early.md_/late.md", "mine", "mine_/scan.md"}
    assert set(outputs(out)) == expected


def test_no_rename_leaves_its_folder(ocr, out, tmp_path, monkeypatch):
    """Any folder may be a link to another disk."""
    renames, replace = [], Path.replace
    monkeypatch.setattr(Path, "replace", lambda old, new: renames.append((old, new)) or replace(old, new))
    ocr(write(tmp_path / "scans" / "2024" / "fax.png").parent.parent)
    assert out / "2024" / "fax.md" in [new for _, new in renames]
    assert all(old.parent == new.parent for old, new in renames)


def test_a_pipe_is_always_read(ocr, tiny, out, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    for seed in range(2):
        source = write(tmp_path / "a.pdf", 2, seed)
        os.utime(pipe, ns=(0, 0))
        threading.Thread(target=pipe.write_bytes, args=[source.read_bytes()], daemon=True).start()
        assert (ocr(pipe)[0], outputs(out)) == (0, {"pipe.md": markdown(tiny, source)})


def test_a_second_run_is_refused(ocr, out, tmp_path):
    source = write(tmp_path / "a.png")
    with journal.locked(out):
        assert ocr(source) == (1, f"keenvl: Another run is writing to {out}. Wait for it, or choose another --out.\n")
    assert ocr(source)[0] == 0


def test_figures_are_saved_beside_the_output_and_not_read_as_documents(ocr, tmp_path, monkeypatch):
    source = write(tmp_path / "scans" / "2024" / "a.png")
    folder, out = source.parent.parent, source.parent.parent / "text"
    monkeypatch.setattr(reading, "without_thought", lambda *_, **__: "![image](image_1.png)100,200,500,1000")
    assert ocr(folder, "--figures", "--format", "jsonl", out=out)[0] == 0
    page = json.loads((out / "2024" / "a.jsonl").read_text())
    (block,) = page["blocks"]
    assert (page["text"], block["kind"], block["box"]) == (f"![image]({block['text']})", "picture", [0.1, 0.2, 0.5, 1])
    with Image.open(source) as whole, Image.open(out / "2024" / block["text"]) as figure:
        width, height = whole.size
        assert figure.tobytes() == whole.crop((width // 10, height // 5, width // 2, height)).tobytes()
    assert "finished earlier: 1\n" in (err := ocr(folder, "--figures", "--format", "jsonl", out=out)[1])
    assert "pages/s" not in err


@pytest.mark.parametrize("format", ["markdown", "jsonl"])
def test_the_report_has_earlier_runs_flagged_pages_first_and_text_as_text(ocr, out, tmp_path, format):
    source, report = write(tmp_path / "<b>.pdf", 3), tmp_path / "new" / "report.html"
    ocr(source, "--format", format)
    texts = ["</pre><script>alert(1)</script>", "&amp; 中文\u2028", "<img src=x>"]
    pages = [Page(at, f"{text}.", 1, ["loop"] * (at == 3)) for at, text in enumerate(texts, start=1)]
    (out / next(iter(outputs(out)))).write_text(render(source, pages, format), encoding="utf-8")
    assert ocr(source, "--format", format, "--report", report) == (0, "Documents finished earlier: 1\n")

    tags, shown, parser = [], [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = lambda text: shown.append(text) if tags and tags[-1][0] == "pre" and text.strip() else None
    parser.feed(report.read_text(encoding="utf-8"))
    assert shown == [f"\n{texts[at]}." for at in (2, 0, 1)]
    assert [found["src"][:23] for tag, found in tags if tag == "img"] == ["data:image/jpeg;base64,"] * 3
    assert {"script", "b"}.isdisjoint(tag for tag, _ in tags)


def test_no_text_passes_for_a_pages_comment():
    texts = ["<!-- page 7: failed -->", "```\n<!-- page 8 -->\n <!-- page 9 -->\n```"]
    for pages in ([Page(1, texts[0], 0, [])], [Page(at, text, 0, []) for at, text in enumerate(texts, start=1)]):
        assert parse(render(Path("a.pdf"), pages, "markdown"), "markdown") == pages


def test_the_report_replaces_only_a_report_and_tells_what_went_wrong(ocr, out, tmp_path, monkeypatch):
    kept, broken, moved = (write(tmp_path / f"{name}.png") for name in "abc")
    (report := tmp_path / "index.html").write_text("my site")
    code, err = ocr(kept, "--report", report)
    assert (code, "not an earlier report" in err, report.read_text()) == (1, True, "my site")
    report.unlink()
    monkeypatch.setattr(recipes, "_from_lighton", lambda *_: ("Earlier", [], ["gone"]))
    assert ocr(kept, broken, "--report", report)[0] == 0

    broken.write_bytes(b"junk")
    monkeypatch.setattr(recipes, "_from_lighton", lambda *_: moved.unlink() or ("Moved", [], []))
    assert ocr(kept, broken, moved, "--report", report)[0] == 1
    shown = report.read_text()
    assert [shown.count(words) for words in ("Earlier", "only in the raw output: gone", "Moved")] == [1, 1, 1]
    assert f"{broken} has no output to show: Cannot read" in shown


def test_a_figure_that_cannot_be_saved_fails_only_its_page(ocr, out, tmp_path, monkeypatch):
    answers = iter(["![image](image_1.png)0,0,500,500 One", "Two"])
    monkeypatch.setattr(reading, "without_thought", lambda *_, **__: next(answers))
    out.mkdir()
    (out / "figures").write_text("mine")
    code, err = ocr(write(tmp_path / "a.pdf", 2), "--figures")
    assert (code, "Cannot save a figure of page" in err) == (1, True)
    pages = parse(outputs(out)["a.md"], "markdown")
    assert sorted((page.text[-3:], "failed" in page.flags) for page in pages) == [("One", True), ("Two", False)]


def test_a_choice_of_pages_replaces_no_other_pages(ocr, out, tmp_path):
    source = write(tmp_path / "a.pdf", 2)
    ocr(source, "--pages", "1")
    assert "Kept your" in ocr(source, "--pages", "2")[1]
    assert "Kept your" not in ocr(source, "--pages", "2", limit=4)[1]
    assert sorted(page.page for text in outputs(out).values() for page in parse(text, "markdown")) == [1, 2]


def test_a_page_that_is_not_drawn_in_full_is_flagged(ocr, out, tmp_path, monkeypatch):
    image = Image.new("RGB", (70, 50))
    image.info["undrawn"] = ["Install a font."]
    monkeypatch.setattr(Pdf, "render", lambda *_: image)
    code, err = ocr(source := write(tmp_path / "a.pdf"))
    assert (code, outputs(out)["a.md"].splitlines()[0]) == (0, "<!-- page 1: token_limit, undrawn -->")
    assert f"Check page 1 of {source}: token_limit, undrawn. Install a font.\n" in err


def test_ranks_share_the_documents_and_outlast_a_failure(tiny, out, tmp_path):
    """Rank 1's document is a pipe, which stays empty until rank 0 has failed and has had time to exit."""
    source, empty, pipe = write(tmp_path / "source.pdf", 2), tmp_path / "0.pdf", tmp_path / "1.pdf"
    empty.touch()
    os.mkfifo(pipe)
    late = threading.Timer(4, pipe.write_bytes, [source.read_bytes()])
    late.daemon = True
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    arguments = ["ocr", empty, pipe, "--out", out, "--model", tiny.folder, "--max-new-tokens", "5"]
    with subprocess.Popen(
        [*torchrun, "--nproc-per-node=2", "-m", "keenvl.cli", *arguments], stderr=subprocess.PIPE
    ) as run:
        assert any(b"[rank 0] 0/1 documents, 0 pages" in line for line in run.stderr)
        late.start()
        assert b"[rank 1] 1/1 documents, 2 pages" in run.stderr.read()
    assert (run.returncode, outputs(out)) == (1, {"1.md": markdown(tiny, source)})


def test_the_cache_stays_within_gpu_memory(ernie, monkeypatch):
    monkeypatch.setattr("torch.cuda.memory_allocated", lambda device: 4 * 2**30)
    monkeypatch.setattr(reading, "free_bytes", lambda device: 60 * 2**30)
    share = Reader(ernie.model, ernie.processor, None, None, gpu_memory=10)._batching().max_memory_percent
    assert share * 60 == pytest.approx(0.8 * (10 - 4))
    with pytest.raises(ValueError, match="leaves none of --gpu-memory"):
        Reader(ernie.model, ernie.processor, None, None, gpu_memory=3)._batching()
