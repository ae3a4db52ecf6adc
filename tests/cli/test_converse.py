import base64

import pytest
import torch

from keenvl import loading
from keenvl.cli import conversation
from keenvl.cli.attachments import attachment
from keenvl.processing.media.pdf import Pdf
from tests.processing.helpers import blank_pdf
from tests.support.media import numbered_film
from tests.support.tiny import picture, turn


@pytest.fixture
def photo(tmp_path):
    picture(90, 60)["image"].save(tmp_path / "photo.png")
    return tmp_path / "photo.png"


@pytest.fixture
def said(monkeypatch, tmp_path):
    """Each turn's attachments and text, with no model behind them."""
    turns = []

    class Listener:
        model = None

        def __init__(self, *options):
            pass

        def say(self, attachments, text):
            turns.append([*(item[item["type"]] for item in attachments), text])

    monkeypatch.setattr(conversation, "Conversation", Listener)
    monkeypatch.setattr(loading.NamedModel, "of", lambda *_: None)
    monkeypatch.chdir(tmp_path)
    return turns


def expected_answer(tiny, messages):
    tokens = tiny.stock.generate(**tiny.inputs(messages), max_new_tokens=4)[0, -4:]
    return tiny.processor.decode(tokens)


def test_ask(keenvl_command, tiny, photo):
    code, out, err = keenvl_command("ask", photo, photo, "compare", "--model", tiny.folder, "--max-new-tokens", 4)
    assert code == 0
    assert out == expected_answer(tiny, [turn(picture(90, 60), picture(90, 60), "compare")]).lstrip() + "\n"
    assert "reached 4 tokens" in err


def test_chat_remembers_and_survives_a_bad_file(keenvl_command, tiny, photo):
    typed = f"describe\n/attach nowhere.png\n/attach {photo}\ncompare\n/clear\nHello\n/quit\nunread\n"
    code, out, err = keenvl_command("chat", photo, "--model", tiny.folder, "--max-new-tokens", 4, typed=typed)
    messages = [turn(picture(90, 60), "describe")]
    answers = [expected_answer(tiny, messages)]
    messages += [turn(answers[0].strip(), role="assistant"), turn(picture(90, 60), "compare")]
    answers += [expected_answer(tiny, messages), expected_answer(tiny, [turn("Hello")])]
    assert (code, out) == (0, "".join(answer.lstrip() + "\n" for answer in answers))
    assert "nowhere.png" in err


def test_an_answer_keeps_its_special_tokens_but_not_its_end(keenvl_command, tiny_of, monkeypatch):
    """granite-docling writes its markup in them."""
    tiny, markup = tiny_of("smolvlm"), "<row_1_col_2>total<row_3_col_4>"
    model, tokenizer, prompts = tiny.load(), tiny.processor.tokenizer, []
    model.generation_config.eos_token_id = tokenizer.convert_tokens_to_ids(["<|endoftext|>"])
    scripted = tokenizer.encode(f"{markup}<|endoftext|>", add_special_tokens=False)

    def generate(input_ids, **options):
        prompts.append(input_ids[0].tolist())
        options["prefix_allowed_tokens_fn"] = lambda row, ids: [scripted[len(ids) - input_ids.shape[1]]]
        return type(model).generate(model, input_ids, **options)

    model.generate = generate
    monkeypatch.setattr(loading, "load_model", lambda *_, **__: model)
    assert keenvl_command("chat", "--model", tiny.folder, typed="read\nagain\n") == (0, f"{markup}\n" * 2, "")
    assert scripted[0] in prompts[1]


@pytest.mark.parametrize(("options", "limits"), [((), None), (("--gpu-memory", 2), {"mps": 2 * 2**30})])
def test_mps_is_used_where_there_is_one(keenvl_command, ernie, monkeypatch, options, limits):
    given, model = {}, ernie.model
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(
        loading.AutoModelForImageTextToText, "from_pretrained", lambda name, **kwargs: given.update(kwargs) or model
    )
    assert keenvl_command("chat", "--model", ernie.folder, *options)[0] == 0
    assert (given["device_map"], given["max_memory"]) == ("auto", limits)


def test_a_mistake_gets_one_line(keenvl_command, ernie, photo, tmp_path):
    (tmp_path / "cut.png").write_bytes(photo.read_bytes()[:200])
    for arguments, cause in [
        (("missing.png", "What?", "--model", ernie.folder), "missing.png"),
        ((tmp_path / "cut.png", "What?", "--model", ernie.folder), "cut.png"),
        ((photo, "--model", ernie.folder), "The last argument is the question"),
        (("missing.PNG", "--model", ernie.folder), "The last argument is the question"),
        ((photo, "missing.mp4", "--model", ernie.folder), "The last argument is the question"),
        ((ernie.folder / "config.json", "What?", "--model", ernie.folder), "no known picture or video format"),
        ((photo, "What?", "--model", tmp_path), "not a folder with a config.json"),
    ]:
        code, out, err = keenvl_command("ask", *arguments)
        assert (code, out, err.count("\n")) == (1, "", 1)
        assert cause in err


def test_a_document_too_long_for_the_context_is_not_drawn(keenvl_command, tiny, tmp_path, monkeypatch):
    (report := tmp_path / "report.pdf").write_bytes(blank_pdf(150))
    monkeypatch.setattr(Pdf, "render", lambda *_, **__: pytest.fail("a page was drawn"))
    options = ("--model", tiny.folder, "--max-new-tokens", 4)
    code, out, err = keenvl_command("chat", report, *options, typed="Summarise\nHello\n")
    assert (code, out) == (0, expected_answer(tiny, [turn("Hello")]).lstrip() + "\n")
    assert "150 pictures and pages, and the model's context holds 2048" in err

    monkeypatch.setattr(loading, "load_model", lambda *_: pytest.fail("the model was loaded"))
    code, out, err = keenvl_command("ask", report, "Summarise", *options)
    assert (code, out, err.count("\n")) == (1, "", 1)
    assert "150 pictures and pages, and the model's context holds 2048" in err


@pytest.mark.parametrize(
    "question", ["Что это. " * 20 + "Да", "这是什么." * 30 + "图", "什么是Node.js", "Describe a.png"]
)
def test_a_question_is_not_taken_for_a_file(keenvl_command, said, photo, question):
    uri = "data:image/png;base64," + base64.urlsafe_b64encode(photo.read_bytes()).decode()
    assert keenvl_command("ask", uri, question)[0] == 0
    assert said == [[photo.read_bytes(), question]]


@pytest.mark.parametrize("container", ["vob", "asf", "mpegts", "mpeg2video", "nut"])
def test_a_video_is_known_by_its_content(tmp_path, container):
    (tmp_path / "clip.dat").write_bytes(numbered_film(5, 25, form=container, codec="mpeg2video"))
    picture(64, 48)["image"].save(tmp_path / "still.ts", "TGA")
    kinds = [attachment(str(tmp_path / name))["type"] for name in ("clip.dat", "still.ts")]
    assert kinds == ["video", "image"]


def test_attach_takes_paths_as_terminals_write_them(keenvl_command, said, photo, tmp_path):
    for name in ("my p.png", "it's.png", "'photo.png'", "~draft.png"):
        (tmp_path / name).write_bytes(photo.read_bytes())
    forms = {
        '"photo.png"': ["photo.png"],
        " photo.png": ["photo.png"],
        "'my p.png' ": ["my p.png"],
        r"my\ p.png": ["my p.png"],
        r"my\ p.png photo.png": ["my p.png", "photo.png"],
        **{name: [name] for name in ("my p.png", "it's.png", "'photo.png'", "~draft.png")},
    }
    typed = "".join(f"/attach {form}\nlook\n" for form in forms) + "/attach not here.png\n"
    assert keenvl_command("chat", typed=typed) == (0, "", "keenvl: Cannot read not here.png: there is no such file.\n")
    assert said == [[*files, "look"] for files in forms.values()]


def test_commands_never_reach_the_model(keenvl_command, said):
    code, _, err = keenvl_command("chat", typed="\ufeff/clear\n/help\n/attach\n/reset\n/etc is what?\n/exit\nunread\n")
    assert (code, said) == (0, [["/etc is what?"]])
    assert err.count("\n") == err.count("/attach FILE") == 3


def test_chat_outlasts_a_failed_turn(keenvl_command, ernie, photo):
    typed = "caf\udce9\nHello\n"
    code, out, err = keenvl_command("chat", photo, "--model", ernie.folder, "--max-new-tokens", 4, typed=typed)
    assert (code, out) == (0, expected_answer(ernie, [turn("Hello")]).lstrip() + "\n")
    assert "dropped, with its attachments" in err
