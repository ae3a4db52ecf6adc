import subprocess
import sys
import threading
import time
from queue import SimpleQueue
from random import Random

import pytest
import torch
from PIL import Image, ImageDraw, ImageFont

import keenvl
from keenvl.ocr import reading, recipes
from keenvl.ocr.inputs import PageRanges
from keenvl.ocr.loops import has_loop, is_looping
from keenvl.ocr.recipes import without_thought
from keenvl.processing.media.pdf import Pdf
from tests.cli.test_ocr import markdown, texts, write
from tests.processing.test_pdf_losses import document as pdf_of
from tests.support.engine import draft_freely


@pytest.fixture
def tiny(tiny_of):
    return tiny_of("lightonocr")


def test_documents_come_in_order_from_any_kind_of_source(tiny, tmp_path):
    book, scan = write(tmp_path / "book.pdf", 3), write(tmp_path / "scans" / "one.png", seed=5)
    sources = [str(book), tmp_path / "missing.pdf", scan.parent, book.read_bytes(), keenvl.load_image(scan)]
    first, missing, *others = keenvl.ocr(iter(sources), tiny.folder, max_new_tokens=5)
    assert [document.markdown for document in (first, *others)] == [markdown(tiny, book), markdown(tiny, scan)] * 2
    assert [(page.page, page.text) for page in first.pages] == list(enumerate(texts(tiny, book), start=1))
    assert (first.source, others[0].source) == (str(book), scan)
    with pytest.raises(keenvl.MediaError, match=r"missing\.pdf"):
        _ = missing.markdown


def test_one_source_and_a_loaded_model(tiny, tmp_path):
    book = write(tmp_path / "book.pdf", 3)
    with book.open("rb") as file:
        for source in (book, str(book), book.read_bytes(), file):
            (document,) = keenvl.ocr(source, tiny.model, tiny.processor, max_new_tokens=5, pages=range(2, 9))
            assert [page.text for page in document.pages] == texts(tiny, book)[1:]


def test_a_pdfs_own_text_is_its_draft_and_changes_nothing(tiny, monkeypatch):
    draft_freely(monkeypatch)
    drafts, submit = [], reading.Reader._draft
    monkeypatch.setattr(reading.Reader, "_draft", lambda *given: drafts.append(submit(*given)) or drafts[-1])
    pdf = pdf_of(b"BT /F1 12 Tf 20 60 Td (The total) Tj 0 -20 Td (is due) Tj ET")
    with_drafts, without = (
        next(keenvl.ocr(pdf, tiny.model, tiny.processor, max_new_tokens=20, dpi=30, drafts=it)) for it in (True, False)
    )
    assert with_drafts.pages == without.pages
    assert drafts == [{"draft": tiny.processor.tokenizer.encode("The total is due", add_special_tokens=False)}, {}]


def test_mistakes_raise_at_the_call(tiny, ernie):
    with pytest.raises(TypeError, match="needs its processor"):
        keenvl.ocr("a.pdf", tiny.model)
    with pytest.raises(ValueError, match="gives no boxes"):
        keenvl.ocr("a.pdf", ernie.model, ernie.processor, figures=True)
    for pages in ("", "0", "-3", "2-1", "1,,2", "one", [], [0], [1.5], 0):
        with pytest.raises(ValueError, match="no such range"):
            keenvl.ocr("a.pdf", tiny.model, tiny.processor, pages=pages)


def test_page_ranges():
    assert PageRanges.of(" 9 , 1 - 3,2,11-").among(12) == [1, 2, 3, 9, 11, 12]
    assert PageRanges.of(f"2-{10**30}").among(3) == [2, 3]
    assert PageRanges.of(2).among(3) == [2]


def test_dpi_lifts_the_limit_of_size(tiny, tmp_path, monkeypatch):
    sizes, inputs = [], reading.Reader._inputs
    monkeypatch.setattr(reading.Reader, "_inputs", lambda self, image: sizes.append(image.size) or inputs(self, image))
    Image.new("RGB", (720, 72)).save(source := tmp_path / "wide.pdf")  # 10 inches by 1
    for dpi in (None, 30, 300):
        list(keenvl.ocr(source, tiny.model, tiny.processor, max_new_tokens=1, dpi=dpi))
    assert sizes == [(1540, 154), (300, 30), (3000, 300)]


def test_leaving_early_leaves_no_thread(tiny, tmp_path):
    before = set(threading.enumerate())
    sources = [write(tmp_path / "a.png"), write(tmp_path / "b.pdf", 3)]
    documents = keenvl.ocr(sources, tiny.model, tiny.processor, max_new_tokens=5)
    next(documents)
    documents.close()
    assert [thread for thread in set(threading.enumerate()) - before if "read-ahead" in thread.name] == []


LEFT_OPEN = """
import sys, keenvl
from PIL import Image
pages = [Image.new("RGB", (60, 60))] + [Image.new("RGB", (1100, 1100))] * 60
documents = keenvl.ocr(pages, sys.argv[1], max_new_tokens=1)
next(documents)
"""


@pytest.mark.slow
def test_a_script_may_end_with_documents_unread(tiny):
    ended = subprocess.run([sys.executable, "-c", LEFT_OPEN, tiny.folder], capture_output=True, text=True, check=False)
    assert (ended.returncode, "Traceback" in ended.stderr) == (0, False), ended.stderr


def test_pages_are_processed_side_by_side_and_one_that_fails_costs_no_other(tiny, tmp_path, monkeypatch):
    book, process = write(tmp_path / "a.pdf", 9), reading.Reader._draft
    expected, threads = texts(tiny, book), set()

    def slowly(reader, task):
        threads.add(threading.get_ident())
        time.sleep(0.3 if task.page == 1 else 0.01 * (9 - task.page))  # so that later pages gather, and end first
        return process(reader, task) if task.page != 4 else [][0]

    monkeypatch.setattr(reading.Reader, "_draft", slowly)
    (document,) = keenvl.ocr(book, tiny.model, tiny.processor, max_new_tokens=5)
    assert [page.text for page in document.pages] == [*expected[:3], "", *expected[4:]]
    assert (document.pages[3].flags, "IndexError" in document.pages[3].notes[0]) == (["failed"], True)
    assert len(threads) > 1


@pytest.mark.parametrize("classes", ["keenvl", "transformers"])
def test_no_result_waits_for_the_next_source(tiny, tmp_path, monkeypatch, classes):
    monkeypatch.setattr(reading, "has_loop", lambda tokens: True)
    sources, model = SimpleQueue(), tiny.model if classes == "keenvl" else tiny.stock
    documents = keenvl.ocr(iter(lambda: sources.get(timeout=30), None), model, tiny.processor, max_new_tokens=2)
    sources.put(tmp_path / "missing.pdf")
    assert "missing.pdf" in next(documents).error
    sources.put(write(tmp_path / "a.png"))
    assert "loop" in next(documents).pages[0].flags
    sources.put(tmp_path / "a.png")
    sources.put(None)
    assert len(list(documents)) == 1


def test_an_error_of_the_source_comes_after_its_documents(tiny, tmp_path):
    sources = (write(tmp_path / ["a.png"][at]) for at in range(2))
    documents = keenvl.ocr(sources, tiny.model, tiny.processor, max_new_tokens=2)
    assert len(next(documents).pages) == 1
    with pytest.raises(IndexError):
        next(documents)


def test_an_error_on_one_page_costs_no_other_and_no_words(tiny, tmp_path, monkeypatch):
    render = Pdf.render
    monkeypatch.setattr(Pdf, "render", lambda self, index, *others: render(self, [0, 1][index], *others))
    monkeypatch.setattr(reading, "without_thought", lambda *_, **__: "<b>Total ```")
    monkeypatch.setattr(recipes, "_from_lighton", lambda *_: 1 / 0)
    sources = [write(tmp_path / "a.pdf", 3), write(tmp_path / "b.png")]
    book, scan = keenvl.ocr(sources, tiny.model, tiny.processor, max_new_tokens=2)
    *read, failed = *scan.pages, *book.pages
    assert [(page.text, page.flags[-1]) for page in read] == [("````\n<b>Total ```\n````", "unconverted")] * 3
    assert (failed.flags, "IndexError" in failed.notes[0], "ZeroDivision" in read[0].notes[0]) == (
        ["failed"],
        True,
        True,
    )


def test_an_empty_answer_is_flagged_unless_the_page_is_blank(tiny, monkeypatch):
    monkeypatch.setattr(tiny.model.generation_config, "eos_token_id", list(range(tiny.model.model.vocabulary)))
    monkeypatch.setattr(reading, "without_thought", lambda *_, **__: "")
    blank, lettered = (Image.new("RGB", (200, 100), "wheat") for _ in range(2))
    blank.putpixel((9, 9), 0)
    ImageDraw.Draw(lettered).text((9, 9), "Paid", "black")
    documents = keenvl.ocr([blank, lettered], tiny.model, tiny.processor)
    assert [document.pages[0].flags for document in documents] == [[], ["empty"]]


def test_loops():
    prose = list(range(1000, 1400))
    assert has_loop(prose + [7, 8, 9] * 90 + prose)
    assert has_loop(prose * 4)
    assert not has_loop(prose * 3 + [7, 8, 9] * 80)
    assert not has_loop([])
    for seed in range(20):
        random = Random(seed)
        tokens = prose[: random.randrange(400)] + list(range(period := random.randrange(1, 200))) * (900 // period + 1)
        stop = next(count for count in range(len(tokens) + 1) if is_looping(tokens[:count]))
        assert has_loop(tokens[:stop])
        assert not has_loop(tokens[: stop - 32])


@pytest.mark.parametrize("classes", ["keenvl", "transformers"])
@pytest.mark.parametrize(("lead", "flags"), [(0.1, ["token_limit"]), (99.0, ["token_limit", "loop"])])
def test_a_loop_is_stopped_early_and_flagged_only_if_sampling_loops_too(
    tiny, tmp_path, monkeypatch, classes, lead, flags
):
    model, lengths = tiny.model if classes == "keenvl" else tiny.stock, []
    monkeypatch.setattr(model.generation_config, "sequence_bias", [[[70], lead]])
    monkeypatch.setattr(model.generation_config, "eos_token_id", None)
    monkeypatch.setattr(model.generation_config, "top_k", 1)
    monkeypatch.setattr(reading, "has_loop", lambda tokens: lengths.append(len(tokens)) or has_loop(tokens))
    with model.lm_head.register_forward_hook(lambda module, inputs, scores: torch.zeros_like(scores)):
        (document,) = keenvl.ocr(write(tmp_path / "a.png"), model, tiny.processor, max_new_tokens=270)
    assert (lengths, document.pages[0].flags) == ([256, 270], flags)


@pytest.mark.parametrize(
    ("prompt", "answer", "text"),
    [
        ("Read.", "<think>Hm.</think>\n\nThe text", "The text"),
        ("Read.<think>\n", "Hm.</think>The text", "The text"),
        ("Read.<think>\n", "Hm, and cut off", ""),
        ("Read.<think></think>", "Write <think> and </think>", "Write <think> and </think>"),
    ],
)
def test_a_thought_is_left_out(tiny_of, prompt, answer, text):
    for family in ("ernie", "qwen3_vl"):
        tokenizer = tiny_of(family).processor.tokenizer
        ids = [tokenizer.encode(part, add_special_tokens=False) for part in (prompt, answer)]
        assert without_thought(tokenizer, *ids, skip_special_tokens=False) == text


@pytest.mark.slow
@pytest.mark.real_weights
@pytest.mark.usefixtures("float32_cpu")  # the box depends on rounding
def test_granite_docling_gives_a_markdown_table():
    page = Image.new("RGB", (1000, 250), "white")
    draw, rows = ImageDraw.Draw(page), [("Region", "2024", "2025"), ("North", "204", "530"), ("South", "860", "912")]
    for row, cells in enumerate(rows):
        for column, cell in enumerate(cells):
            left, top = 80 + 280 * column, 20 + 70 * row
            draw.rectangle((left, top, left + 280, top + 70), outline="black", width=2)
            draw.text((left + 20, top + 18), cell, "black", ImageFont.load_default(30))
    (document,) = keenvl.ocr(page, "ibm-granite/granite-docling-258M", max_new_tokens=100)
    header, _, *body = (tuple(line.replace("|", " ").split()) for line in document.markdown.splitlines())
    assert [header, *body] == rows
    # transformers' class writes <loc_24><loc_31><loc_470><loc_463> for this page, in 500ths of each side.
    assert [(block.kind, block.box) for block in document.pages[0].blocks] == [("table", (0.048, 0.062, 0.94, 0.926))]
