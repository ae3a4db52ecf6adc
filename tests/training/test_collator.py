import io
import json
import pickle
import random
from itertools import groupby

import pytest
import torch
import transformers

import keenvl
from tests.processing.helpers import blank_pdf, render
from tests.support.processor_files import QWEN_TEMPLATE
from tests.support.tiny import per_token, picture, turn, video
from tests.training.helpers import BOX, answer, exchange, rows, tool_rows, with_box_token, with_tools

# What each family learns before and after an answer, once generation has been prompted.
AROUND = {
    "ernie": ("", "</s>"),
    "smolvlm": (" ", "<end_of_utterance>"),
    "smolvlm2": (" ", "<end_of_utterance>"),
    "qwen3_vl": ("", "<|im_end|>"),
    "qwen3_vl_moe": ("", "<|im_end|>"),
    "lightonocr": ("", "<|im_end|>"),
    "qwen3_5": ("", "<|im_end|>"),
    "qwen3_5_moe": ("", "<|im_end|>"),
    "gemma3": ("", "<end_of_turn>"),
    "gemma4_moe": ("", "<turn|>"),
    "gemma4_e": ("", "<turn|>"),
}
# Like those of thinking models, it drops the thoughts of earlier answers and opens one for the next.
FORGETFUL_TEMPLATE = r"""
{%- for turn in messages -%}
  {%- set forgets = turn.role == 'assistant' and not loop.last -%}
  {{- '<|im_start|>' ~ turn.role ~ '\n' ~ (turn.content.split('</think>')[-1] if forgets else turn.content) -}}
  {%- for call in turn.tool_calls -%}{{- '<tool_call>' ~ call.name ~ '</tool_call>' -}}{%- endfor -%}
  {{- '<|im_end|>\n' -}}
{%- endfor -%}
{{- '<|im_start|>assistant\n<think>' if add_generation_prompt -}}
{{- tools | tojson if tools and false -}}
"""


def learned(processor, batch, row=0):
    runs = groupby(batch["labels"][row].tolist(), lambda label: label != -100)
    return [processor.decode(list(run)) for is_learned, run in runs if is_learned]


def end_of_turn(tiny):
    """What the template writes, which for ERNIE is not what generation stops on."""
    return "<|end_of_sentence|>" if tiny.family == "ernie" else AROUND[tiny.family][1]


def stop_of(tiny):
    return tiny.processor.tokenizer.convert_tokens_to_ids(AROUND[tiny.family][1])


def with_template(tiny_of, template):
    return keenvl.AutoProcessor.from_pretrained(tiny_of("qwen3_vl").folder, chat_template=template)


def assert_same(batch, other):
    torch.testing.assert_close(batch, other, atol=0, rtol=0)


def test_labels_are_on_the_answers_alone(tiny):
    first = [turn("Be brief.", role="system"), turn(picture(60, 90), video(), "Total?"), answer("<b>5</b>")]
    later = [turn("Total?", picture(90, 60)), answer("Total?")]
    data = [{"messages": [*first, *later, turn("Thanks")]}, {"prompt": [*first, later[0]], "completion": later[1:]}]
    batch = keenvl.Collator(tiny.processor, pad_to_multiple_of=8)([*data, {"prompt": "Hi", "completion": ""}])

    written = [text.join(AROUND[tiny.family]) for text in ("<b>5</b>", "Total?", "")]
    assert [learned(tiny.processor, batch, row) for row in range(3)] == [written[:2], written[1:2], written[2:]]
    is_learned = batch["labels"] != -100
    is_stop = batch["labels"] == stop_of(tiny)
    assert torch.equal(batch["labels"][is_learned & ~is_stop], batch["input_ids"][is_learned & ~is_stop])
    assert tiny.processor.decode(batch["input_ids"][is_stop]) == end_of_turn(tiny) * 4
    assert batch["attention_mask"][is_learned].all() and batch["attention_mask"][:, 0].all()
    assert batch["input_ids"].shape[1] % 8 == 0
    assert tiny.model(**batch).loss.isfinite()


@pytest.mark.parametrize("reply", ["The total", " the total", "\n\nHello", "<|im_end|> <end_of_utterance> <image>"])
def test_an_answer_follows_the_tokens_that_generate_is_given(tiny, reply):
    row = exchange(picture(120, 60), "What is <|im_start|> the total?", reply=reply)
    batch = keenvl.Collator(tiny.processor)([row])
    unthinking = {"enable_thinking": False} if tiny.family == "ernie" else {}
    prompt = tiny.processor.apply_chat_template(
        row["messages"][:1],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
        **unthinking,
    )
    length = prompt["input_ids"].shape[1]
    assert (batch["labels"][0] != -100).tolist() == [column >= length for column in range(batch["labels"].shape[1])]
    assert learned(tiny.processor, batch) == [reply.join(AROUND[tiny.family])]
    assert stop_of(tiny) not in batch["labels"][0, :-1]
    assert_same(
        {name: batch[name][:, :length] if name in per_token(prompt) else batch[name] for name in prompt}, dict(prompt)
    )


def test_a_thought_is_learned_from_where_the_prompt_opens_it(ernie):
    batch = keenvl.Collator(ernie.processor)([exchange("Total?", reply="<think>\nAdd.\n</think>\n\n5")])
    assert learned(ernie.processor, batch) == ["\nAdd.\n</think>\n\n5</s>"]
    assert ernie.processor.decode(batch["input_ids"][0]).count("<think>") == 1


def test_the_thinking_models_own_switch(ernie):
    template = ernie.processor.chat_template.replace(
        "enable_thinking | default(true)", "not (options is defined and options.thinking_mode == 'close')"
    )
    processor, row = keenvl.AutoProcessor.from_pretrained(ernie.folder, chat_template=template), exchange("Total?")
    assert_same(keenvl.Collator(processor)([row]), keenvl.Collator(ernie.processor)([row]))
    assert processor.has_thinking_switch
    question = row["messages"][:1]
    for thinks, mode in [(True, "open"), (False, "close")]:
        expected = render(ernie.processor, question, enable_thinking=thinks)
        assert render(processor, question, enable_thinking=thinks) == expected
        assert render(processor, question, options={"thinking_mode": mode}) == expected


def test_a_template_that_knows_only_the_url_items(ernie):
    template = ernie.processor.chat_template.replace("'image', ", "'none', ").replace("'video', ", "'none', ")
    processor = keenvl.AutoProcessor.from_pretrained(ernie.folder, chat_template=template)
    row = exchange(picture(60, 90), video(), "Total?")
    assert_same(keenvl.Collator(processor)([row]), keenvl.Collator(ernie.processor)([row]))


def test_an_answer_is_learned_with_its_special_tokens_and_a_question_stays_text(tiny):
    processor, box = with_box_token(tiny)
    row = exchange(BOX, reply=f"{BOX}5{processor.image_token}{end_of_turn(tiny)}")
    batch = keenvl.Collator(processor)([row])
    assert (batch["input_ids"] == box).sum() == (batch["labels"] == box).sum() == 1
    assert processor.image_token_id not in batch["input_ids"]
    assert (batch["labels"] == stop_of(tiny)).sum() == 1
    trusting = keenvl.Collator(processor, sanitize_control_tokens=False)
    assert (trusting([exchange(BOX, reply=BOX)])["input_ids"] == box).sum() == 2


def test_the_nulls_that_arrow_pads_tools_with_are_not_learned(tiny):
    from datasets import Dataset

    processor, data = with_tools(tiny), tool_rows()
    padded = Dataset.from_list(data).to_list()
    assert None in padded[0]["messages"][1]["tool_calls"][0]["arguments"].values()
    batch = keenvl.Collator(processor)(padded)
    assert_same(batch, keenvl.Collator(processor)(data))
    assert '{"at": {"x": 1}, "path": [1, null]}' in learned(processor, batch)[0]
    data[0]["messages"][1]["tool_calls"][0]["arguments"] = '{"at": null}'
    assert "null" in learned(processor, keenvl.Collator(processor)(data))[0]


def test_a_template_that_rewrites_earlier_answers(tiny_of):
    processor = with_template(tiny_of, FORGETFUL_TEMPLATE)
    messages = [
        {"role": "user", "content": "Total?"},
        {"role": "assistant", "tool_calls": [{"name": "add"}]},
        {"role": "tool", "content": "5"},
        answer("<think>Good.</think>It is 5."),
        {"role": "user", "content": "Sure?"},
        answer("<think>Yes.</think>Sure."),
    ]
    batch = keenvl.Collator(processor)([{"messages": messages, "tools": json.dumps([{"name": "add"}])}])
    expected = ["<tool_call>add</tool_call>", "It is 5.", "Yes.</think>Sure."]
    assert learned(processor, batch) == [text + "<|im_end|>" for text in expected]


def test_a_templates_own_marks_decide(tiny_of):
    marked = "{%- if turn.role == 'assistant' -%}{% generation %}{{ item.text }}{% endgeneration %}"
    plain = "{{- markers.get(item.type, item.text) -}}"
    processor = with_template(tiny_of, QWEN_TEMPLATE.replace(plain, marked + "{%- else -%}" + plain + "{%- endif -%}"))
    messages = [turn(picture(60, 60)), answer("A"), turn("And?"), answer("B")]
    batch = keenvl.Collator(processor)([{"messages": messages}, {"prompt": messages[:3], "completion": messages[3:]}])
    assert [learned(processor, batch, row) for row in range(2)] == [["A", "B"], ["B"]]


def test_assistant_masks_need_no_marks(tiny):
    messages = [turn(picture(60, 60), "A?"), answer("A"), turn("B?"), answer("B")]
    inputs = tiny.processor.apply_chat_template(
        messages, tokenize=True, return_dict=True, return_tensors="pt", return_assistant_tokens_mask=True
    )
    labels = inputs["input_ids"].where(inputs["assistant_masks"].bool(), -100)
    assert [text.strip() for text in learned(tiny.processor, {"labels": labels})] == [
        text + end_of_turn(tiny) for text in "AB"
    ]


def test_every_way_to_write_a_row_gives_one_batch(ernie, tmp_path):
    from datasets import Dataset

    image, file, content = picture(60, 90)["image"], str(tmp_path / "a.png"), io.BytesIO()
    image.save(file)
    image.save(content, "png")
    plain, stored = {"prompt": "Total?", "completion": "5"}, {"bytes": content.getvalue(), "path": "gone.png"}
    mixed = [plain | {"image": file}, exchange({"type": "image", "path": file}, "Total?", reply="5")]
    mixed[1]["messages"][1] = turn("5", role="assistant")
    forms = [
        plain | {"images": [image], "id": 7, "unrelated": "column"},
        plain | {"image": stored},
        exchange({"type": "image", "image": stored}, "Total?", reply="5"),
        exchange({"type": "image"}, "Total?", reply="5") | {"images": [file]},
        # Arrow gives each row and item every key, with None where it had none.
        *Dataset.from_list([dict.fromkeys(["messages"]) | mixed[0], mixed[1]]),
    ]
    collator = pickle.loads(pickle.dumps(keenvl.Collator(ernie.processor)))  # as a DataLoader's workers get it
    expected = collator([exchange({"type": "image", "image": image}, "Total?", reply="5")])
    for row in forms:
        before = repr(row)
        assert_same(collator([row]), expected)
        assert repr(row) == before
    for column in ({"video": video()["video"]}, {"videos": [video()["video"]]}):
        assert_same(collator([plain | column]), collator([exchange(video(), "Total?", reply="5")]))


def test_options_reach_the_pictures_and_the_template(ernie):
    row = exchange(picture(280, 280))
    assert keenvl.Collator(ernie.processor, max_pixels=4 * 28 * 28)([row])["image_grid_thw"].tolist() == [[1, 4, 4]]
    processor = keenvl.AutoProcessor.from_pretrained(
        ernie.folder, chat_template="{{ tone }}" + ernie.processor.chat_template
    )
    batch = keenvl.Collator(processor, tone="Dry")([row, row | {"chat_template_kwargs": {"tone": "Warm"}}])
    assert [text.partition("<|")[0] for text in processor.batch_decode(batch["input_ids"])] == ["Dry", "Warm"]


@pytest.mark.filterwarnings("ignore:max_length")
def test_truncation_keeps_whole_pictures_and_every_answer_token_that_fits(tiny):
    turns = [turn(picture(60, 60)), answer("The total"), turn(video(), picture(90, 60)), answer("is 81.50")]
    row = {"messages": [*turns, turn(picture(60, 90)), answer("Hello world!")]}
    whole = keenvl.Collator(tiny.processor)([row])
    columns = (whole["labels"][0] != -100).nonzero().flatten().tolist()
    for limit in [columns[0] + 1, columns[-1], *random.Random(0).sample(range(columns[0] + 1, columns[-1]), 3)]:
        batch = keenvl.Collator(tiny.processor, max_length=limit)([row])
        length = max(column for column in columns if column < limit) + 1
        assert torch.equal(batch["labels"], whole["labels"][:, :length])
        expected = tiny.model(**whole | {"labels": whole["labels"].where(torch.arange(columns[-1] + 1) < limit, -100)})
        torch.testing.assert_close(tiny.model(**batch).loss, expected.loss, atol=1e-5, rtol=0)


def test_cutting_an_answer_warns_and_leaving_none_is_an_error(ernie):
    row = exchange(picture(120, 120)) | {"id": "big"}
    length = keenvl.Collator(ernie.processor)([row])["input_ids"].shape[1]
    with pytest.warns(UserWarning, match="cuts the answers"):
        keenvl.Collator(ernie.processor, max_length=length - 1)([row])
    with pytest.raises(ValueError, match=r"Row 'big': Its prompt takes \d+ tokens, so max_length=12 leaves no answer"):
        keenvl.Collator(ernie.processor, max_length=12)([row])


@pytest.mark.filterwarnings("ignore:max_length")
def test_only_the_pictures_that_a_row_keeps_must_fit_the_context(tiny):
    first, report = [turn(picture(60, 60)), answer("5")], turn({"type": "image", "image": blank_pdf(9, 60, 80)})
    expected = keenvl.Collator(tiny.processor)([{"messages": first}])
    processor = keenvl.AutoProcessor.from_pretrained(tiny.folder, context_length=expected["input_ids"].shape[1] + 20)
    assert_same(keenvl.Collator(processor)([{"messages": [*first, report]}]), expected)
    longer = [{"messages": [*first, report, answer("6")]}]
    cut = keenvl.Collator(processor, max_length=processor.context_length)(longer)
    assert learned(processor, cut) == learned(processor, expected)
    with pytest.raises(ValueError, match="10 pictures and pages, and the model's context holds"):
        keenvl.Collator(processor)(longer)


PLAIN = {"prompt": "Total?", "completion": "5"}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"conversations": []}, r"needs `messages`.*\['conversations', 'id'\]"),
        ({"prompt": "Total?", "completion": None}, "needs `messages`"),
        (PLAIN | {"completion": 5}, "`completion` must be a string or a list"),
        (PLAIN | exchange("Hi"), "both `messages` and a `completion`"),
        ({"messages": "Hi"}, "must be a list of messages"),
        ({"messages": []}, "no message with the role 'assistant'"),
        ({"messages": [turn("Hi"), turn("5", role="Assistant"), turn("?"), answer("6")]}, "role 'Assistant', not one"),
        ({"messages": [answer("5")]}, "begins with an answer"),
        ({"messages": [turn("Hi"), {"role": "assistant", "text": "5"}]}, 'Message 1 is an answer with no "content"'),
        ({"messages": [turn("Hi"), turn(picture(60, 60), role="assistant")]}, "writes only text"),
        ({"messages": [turn("Hi"), answer("") | {"tool_calls": [{"name": "add"}]}]}, "would drop the `tool_calls`"),
        (exchange({"type": "image"}), "1 image items with no source, and it lists 0"),
        (exchange({"type": "image"}) | {"images": ["a.png", "b.png"]}, "and it lists 2"),
        (PLAIN | {"image": "a.png", "images": ["a.png"]}, "both `image` and `images`"),
        (PLAIN | {"image": 5}, "Expected a path"),
        (PLAIN | {"image": "nowhere.png"}, "nowhere.png.*no such file"),
        (PLAIN | {"tools": "[{"}, "`tools` is not valid JSON"),
        (PLAIN | {"chat_template_kwargs": {"thinking": True}}, "thinking: not an option"),
        (PLAIN | {"completion": "5" * 3000}, "context holds 2048"),
    ],
)
def test_a_bad_row_is_named(ernie, row, message):
    with pytest.raises(keenvl.MediaError if "nowhere" in message else ValueError, match=f"^Row 'r2': .*{message}"):
        keenvl.Collator(ernie.processor)([rows()[0], row | {"id": "r2"}])


def test_a_row_without_an_id_is_quoted(ernie):
    with pytest.raises(ValueError, match=r"^Row 1 of the batch \('Total\?' ... '5'\): .*no such file"):
        keenvl.Collator(ernie.processor)([PLAIN, PLAIN | {"image": "nowhere.png"}])


def test_a_bundles_processor_needs_none_of_todays_private_methods(ernie):
    bundled = type("Ernie4_5_VLProcessor", (), {"__module__": "transformers_modules.old.keenvl__processing__ernie"})()
    vars(bundled).update(vars(ernie.processor))
    assert_same(keenvl.Collator(bundled)(rows()), keenvl.Collator(ernie.processor)(rows()))


def test_bad_arguments(tiny_of):
    qwen = tiny_of("qwen3_vl")
    with pytest.raises(TypeError, match=r"keenvl\.AutoProcessor"):
        keenvl.Collator(transformers.Qwen3VLProcessor.from_pretrained(qwen.folder))
    with pytest.raises(ValueError, match="max_length"):
        keenvl.Collator(qwen.processor, max_length=0)
    with pytest.raises(TypeError, match="max_pixel: not an option"):
        keenvl.Collator(qwen.processor, max_pixel=5)
    with pytest.raises(TypeError, match="truncation: Collator decides"):
        keenvl.Collator(qwen.processor, truncation=True)
    with pytest.raises(ValueError, match="list of one or more rows"):
        keenvl.Collator(qwen.processor)(PLAIN)
