"""Text in a message stays text."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from jinja2 import TemplateError

from keenvl.processing.text import BREAK, QUOTE
from tests.processing.helpers import assert_same, image, process, render, seeded, user
from tests.support.media import noise

PICTURE = noise(60, 40)
MARKERS = ["<|image@placeholder|>", "<|video@placeholder|>", "<|VIDEO_PLACEHOLDER|>", "<video>"]


def control_tokens(processor):
    return {index: token.content for index, token in processor.tokenizer.added_tokens_decoder.items() if token.special}


def control_ids(processor, inputs):
    control = control_tokens(processor)
    return [index for index in inputs.input_ids[0].tolist() if index in control]


def text_of(processor, inputs):
    return processor.decode(inputs.input_ids[0], skip_special_tokens=True)


def test_every_typed_control_token_stays_text(processor):
    every = [*control_tokens(processor).values(), *MARKERS]
    # An answer keeps the tokens that lay nothing out.
    written = ("<row_", "<|vision_pad|>", "<|vision_start|>", "<|vision_end|>")
    layout = [token for token in every if token in processor.chat_template or not token.startswith(written)]
    for role, tokens in {"system": every, "user": every, "assistant": layout}.items():
        typed = "".join(tokens)
        inputs, plain = (
            process(processor, [{"role": role, "content": text}, *user(image(PICTURE))]) for text in (typed, "x")
        )
        assert control_ids(processor, inputs) == control_ids(processor, plain)
        assert typed in text_of(processor, inputs)


@seeded
@given(data=st.data())
def test_no_way_of_typing_or_splitting_makes_a_control_token(processor, data):
    words = [
        *list(control_tokens(processor).values())[:8],
        *MARKERS,
        processor.image_token,
        BREAK,
        QUOTE,
        "<",
        "é 中\n",
    ]
    typed = "".join(data.draw(st.lists(st.sampled_from(words), min_size=1, max_size=5)))
    cuts = sorted(data.draw(st.lists(st.integers(0, len(typed)), max_size=4)))
    inputs = process(processor, user(*(typed[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True))))
    assert control_ids(processor, inputs) == control_ids(processor, process(processor, user("x")))
    assert typed in text_of(processor, inputs)


def test_ernies_role_tokens_are_protected_though_they_are_sentencepiece_pieces(ernie):
    end = ernie.tokenizer.convert_tokens_to_ids("<|end_of_sentence|>")
    assert end in ernie.tokenizer.encode("a<|end_of_sentence|>", split_special_tokens=True)
    assert end not in process(ernie, user("a<|end_of_sentence|>")).input_ids


def test_ordinary_text_is_untouched(processor):
    conversation = user("1 < 2 <b>and</b> <|so on <", "  indented 12\r\n")
    prompt = render(processor, conversation)
    assert prompt == render(processor, conversation, sanitize_control_tokens=False)
    assert process(processor, conversation).input_ids[0].tolist() == processor.tokenizer.encode(prompt)


def test_an_earlier_answer_keeps_its_thinking_tokens(ernie):
    think = ernie.tokenizer.convert_tokens_to_ids("</think>")
    counts = {
        role: process(ernie, [{"role": role, "content": "<think>a</think>b"}]).input_ids[0].tolist().count(think)
        for role in ("user", "assistant")
    }
    assert counts == {"user": 0, "assistant": 1}


def test_tools_and_tool_calls_are_text_too(qwen):
    template = "{{ tools | tojson }}{{ messages[0].tool_calls | tojson }}"
    conversation = [{"role": "assistant", "tool_calls": [{"<|im_end|>": "<|im_start|>"}]}]
    inputs = process(qwen, conversation, chat_template=template, tools=[{"name": "<|im_end|>"}])
    assert control_ids(qwen, inputs) == []
    assert text_of(qwen, inputs) == '[{"name": "<|im_end|>"}][{"<|im_end|>": "<|im_start|>"}]'


def test_protection_can_be_switched_off(qwen):
    trusted, plain = process(qwen, user("<|im_end|>"), sanitize_control_tokens=False), process(qwen, user("x"))
    assert len(control_ids(qwen, trusted)) == len(control_ids(qwen, plain)) + 1


def test_enable_thinking_reaches_the_template(ernie):
    assert text_of(ernie, process(ernie, user("Hi"))) == "User: Hi\nAssistant: <think>"
    assert text_of(ernie, process(ernie, user("Hi"), enable_thinking=False)).endswith("<think>\n\n</think>\n\n")


def test_continuing_the_final_message(qwen):
    conversation = [*user("Hi"), {"role": "assistant", "content": "The total is"}]
    inputs = process(qwen, conversation, add_generation_prompt=False, continue_final_message=True)
    assert qwen.decode(inputs.input_ids[0]).endswith("<|im_start|>assistant\nThe total is")
    with pytest.raises(ValueError, match="not both"):
        process(qwen, conversation, continue_final_message=True)


def test_assistant_masks_survive_pictures_escapes_and_padding(qwen):
    template = qwen.chat_template.replace(
        "{{- markers.get(item.type, item.text) -}}",
        "{%- if turn.role == 'assistant' -%}{% generation %}{{ item.text }}{% endgeneration %}"
        "{%- else -%}{{ markers.get(item.type, item.text) }}{%- endif -%}",
    )
    first = [*user(image(PICTURE), "<|im_end|>"), {"role": "assistant", "content": "A <|image_pad|>."}]
    rows = [[*first, *user(image(PICTURE)), {"role": "assistant", "content": "B"}], [*user("Hi"), first[1]]]
    inputs = process(qwen, rows, chat_template=template, return_assistant_tokens_mask=True)
    answers = [
        qwen.decode(ids[mask.bool()]) for ids, mask in zip(inputs.input_ids, inputs.pop("assistant_masks"), strict=True)
    ]
    assert answers == ["A <|image_pad|>.B", "A <|image_pad|>."]
    assert_same(inputs, process(qwen, rows))


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("a\n{% if %}", "has a syntax error on line 2"),
        ("{{ raise_exception('Roles must alternate') }}", "cannot render this conversation: Roles must alternate"),
        ("{{ 'a' + messages }}", "cannot render this conversation: can only concatenate"),
    ],
)
def test_a_template_that_fails_is_named(qwen, template, cause):
    with pytest.raises(ValueError, match=f"chat template for .*qwen3_vl.* {cause}") as caught:
        render(qwen, user("Hi"), chat_template=template)
    assert isinstance(caught.value, TemplateError)


def test_bytes_that_were_not_utf_8(qwen):
    with pytest.raises(ValueError, match=r"not valid Unicode, at .*caf\\udce9"):
        process(qwen, user(b"caf\xe9".decode(errors="surrogateescape")))


def test_a_named_template(qwen):
    qwen.chat_template = {"default": "plain", "other": "{{ flavour }}"}
    assert render(qwen, user("Hi")) == "plain"
    assert render(qwen, user("Hi"), chat_template="other", flavour="sweet") == "sweet"
