import pytest

from tests.support.tiny import picture, turn


@pytest.fixture
def photo(tmp_path):
    picture(90, 60)["image"].save(tmp_path / "photo.png")
    return tmp_path / "photo.png"


def expected_answer(tiny, messages):
    tokens = tiny.stock.generate(**tiny.inputs(messages), max_new_tokens=4)[0, -4:]
    return tiny.processor.decode(tokens, skip_special_tokens=True)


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


def test_a_mistake_gets_one_line(keenvl_command, ernie, photo, tmp_path):
    (tmp_path / "cut.png").write_bytes(photo.read_bytes()[:200])
    for arguments, cause in [
        (("missing.png", "What?", "--model", ernie.folder), "missing.png"),
        ((tmp_path / "cut.png", "What?", "--model", ernie.folder), "cut.png"),
        ((photo, "--model", ernie.folder), "The last argument is the question"),
        ((photo, "What?", "--model", tmp_path), "not a folder with a config.json"),
    ]:
        code, out, err = keenvl_command("ask", *arguments)
        assert (code, out, err.count("\n")) == (1, "", 1)
        assert cause in err
