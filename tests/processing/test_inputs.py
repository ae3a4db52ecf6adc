"""What every family's processor does with a call."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from keenvl import AutoProcessor
from keenvl.integrations.auto_processor import stand_in_processor
from keenvl.processing import MediaError, MediaLimits
from tests.processing.helpers import assert_same, image, process, render, seeded, user, video
from tests.support.media import draw, encode, noise

SMALL, TALL = noise(70, 40), noise(50, 130, 1)
FRAMES = [noise(64, 48, seed) for seed in range(3)]
SIDES = st.one_of(st.integers(1, 40), st.integers(1, 400), st.integers(1, 4000))


def features_in(inputs):
    """How many embeddings the model's tower makes of the pixels."""
    if "image_sizes" in inputs:
        assert not (inputs.image_sizes % 28).any()
        return int((inputs.image_sizes // 28).prod(1).sum())
    if "pixel_attention_mask" in inputs:
        return 16 * int(inputs.pixel_attention_mask.flatten(2).any(2).sum())
    count = 0
    for pixels, grid in [("pixel_values", "image_grid_thw"), ("pixel_values_videos", "video_grid_thw")]:
        if grid in inputs:
            assert len(inputs[pixels]) == inputs[grid].prod(1).sum()
            assert not (inputs[grid][:, 1:] % 2).any()
            pairs_frames = grid == "video_grid_thw" and "moe_mm_token_type_ids" in inputs
            count += len(inputs[pixels]) // (8 if pairs_frames else 4)
    return count


def placeholders_in(processor, inputs):
    ids = [processor.image_token_id, getattr(processor, "video_token_id", -1)]
    return int(torch.isin(inputs.input_ids, torch.tensor(ids)).sum())


@seeded
@given(width=SIDES, height=SIDES, frames=st.integers(1, 5))
@example(width=1, height=1, frames=1)
@example(width=10, height=3000, frames=1)
@example(width=4000, height=1, frames=2)
@example(width=3, height=599, frames=1)
def test_placeholders_match_the_pixels_at_any_size(processor, width, height, frames):
    height = min(height, 300_000 // width)
    picture = np.full((height, width), 90, np.uint8)
    inputs = process(processor, user(image(picture), video([picture] * frames)))
    assert placeholders_in(processor, inputs) == features_in(inputs) > 0


@seeded
@given(width=SIDES, height=SIDES, least=st.integers(1, 20), extra=st.integers(0, 30))
def test_pictures_and_frames_stay_within_max_pixels(ernie, qwen, width, height, least, extra):
    picture = np.zeros((min(height, 300_000 // width), width), np.uint8)
    for processor, cell in ((ernie, 28), (qwen, 32)):
        bounds = {"min_pixels": least * cell**2, "max_pixels": (least + extra) * cell**2}
        inputs = process(processor, user(image(picture), video([picture])), **bounds)
        for grid in (inputs.image_grid_thw, inputs.video_grid_thw):
            assert 1 <= grid[0, 1:].prod() // 4 <= least + extra


def test_min_and_max_pixels_for_a_call_or_an_item(ernie):
    square = noise(112, 112)
    assert process(ernie, user(image(square)), min_pixels=280 * 280).image_grid_thw.tolist() == [[1, 20, 20]]
    inputs = process(ernie, user(image(square), image(square, max_pixels=28 * 28)), max_pixels=56 * 56)
    assert inputs.image_grid_thw.tolist() == [[1, 4, 4], [1, 2, 2]]
    with pytest.raises(ValueError, match="greater than `max_pixels`"):
        process(ernie, user(image(square)), min_pixels=9000, max_pixels=8000)


def test_a_mixed_batch_is_its_rows_padded_on_the_left(processor):
    rows = [
        user("Hello"),
        user(video(FRAMES), "then", image(SMALL)),
        user(image(TALL), image(SMALL), video(FRAMES[:1])),
    ]
    batch, singles = process(processor, rows), [process(processor, row) for row in rows]
    assert set(batch) <= set(processor.model_input_names)
    assert placeholders_in(processor, batch) == features_in(batch)
    for index, single in enumerate(singles):
        length = single.input_ids.shape[1]
        for name in batch.keys() & {"input_ids", "attention_mask", "mm_token_type_ids", "moe_mm_token_type_ids"}:
            padding = processor.tokenizer.pad_token_id if name == "input_ids" else 0
            assert batch[name][index].tolist() == [padding] * (batch[name].shape[1] - length) + single[name][0].tolist()
    for name in batch.keys() & {"image_grid_thw", "video_grid_thw", "pixel_values_videos", "image_sizes"}:
        assert torch.equal(batch[name], torch.cat([single[name] for single in singles[1:]]))


def test_rendering_and_then_calling_gives_the_same(processor):
    rows = [user("Hello <image> <|im_end|>"), user(video(FRAMES), image(SMALL)), user(image(TALL), image(SMALL))]
    expected, text = process(processor, rows), render(processor, rows)
    for images, videos in [
        ([SMALL, TALL, SMALL], [FRAMES]),
        ([[], [SMALL], [TALL, SMALL]], [[], [np.stack(FRAMES)], []]),
        ([None, [SMALL], [TALL, SMALL]], FRAMES),
        ((SMALL, TALL, SMALL), np.stack(FRAMES)[None]),
    ]:
        assert_same(processor(text=text, images=images, videos=videos, return_tensors="pt"), expected)


def test_every_spelling_of_an_item(processor, tmp_path):
    path = tmp_path / "a.png"
    SMALL.save(path)
    expected = process(processor, user(image(SMALL), video([SMALL])))
    for kind in [
        lambda kind: {"type": kind, "path": path},
        lambda kind: {"type": kind, "url": str(path), "text": None},
        lambda kind: {"type": f"{kind}_url", f"{kind}_url": {"url": str(path), "detail": "auto"}},
        lambda kind: {"type": f"{kind}_url", f"{kind}_url": str(path)},
        lambda kind: {kind: path.read_bytes()},
    ]:
        conversation = user(kind("image"), kind("video"))
        before = copy.deepcopy(conversation)
        assert_same(process(processor, conversation), expected)
        assert conversation == before
    assert_same(process(processor, user({"type": "image"}, video([SMALL])), images=[SMALL]), expected)


@pytest.mark.parametrize(
    ("family", "defaults", "low"),
    [
        ("ernie", {"max_pixels": 2**21}, {"max_pixels": 512**2}),
        ("qwen3_vl", {"max_pixels": 2**18}, {"max_pixels": 2**16}),
        ("lightonocr", {"size": {"longest_edge": 560}}, {"size": {"longest_edge": 280}}),
        ("smolvlm", {}, {"do_image_splitting": False}),
        ("gemma3", {"do_pan_and_scan": True}, {"do_pan_and_scan": False}),
        ("gemma4", {"max_soft_tokens": 140}, {"max_soft_tokens": 70}),
    ],
)
def test_low_detail_stands_for_a_familys_own_options(files, family, defaults, low):
    processor, large = AutoProcessor.from_pretrained(files(family), **defaults), image(noise(1000, 400))
    small, usual = (process(processor, user(large | {"detail": it})) for it in ("low", "original"))
    assert_same(small, process(processor, user(large | low)))
    assert small.input_ids.numel() < usual.input_ids.numel()
    assert_same(process(processor, user(large | {"detail": "low"} | (defaults or {"do_image_splitting": True}))), usual)
    with pytest.raises(ValueError, match=r"detail is .*, not 'tiny'"):
        process(processor, user(large | {"detail": "tiny"}))


def test_low_detail_is_passed_by_where_transformers_would(files):
    processor, large = stand_in_processor(files("ernie")), image(noise(1000, 400))
    with pytest.warns(UserWarning, match="detail: not an option"):
        assert_same(process(processor, user(large | {"detail": "low"})), process(processor, user(large)))


def test_pictures_without_text(processor):
    inputs, expected = processor(images=[SMALL, TALL]), process(processor, user(image(SMALL), image(TALL)))
    assert "input_ids" not in inputs
    assert torch.equal(inputs.pixel_values, expected.pixel_values)


def test_lists_are_not_padded(processor):
    rows = [user("Hello"), user("Hello world! What is the total due?")]
    expected = [processor.tokenizer.encode(prompt) for prompt in render(processor, rows)]
    assert process(processor, rows, return_tensors=None).input_ids == expected


def test_padding_and_truncation(ernie):
    rows = ["Hello", "Hello world! What is the total due?"]
    ids = [ernie.tokenizer.encode(row) for row in rows]
    assert ernie(text=rows).input_ids == ids
    right = ernie(text=rows, padding="max_length", max_length=30, padding_side="right", return_tensors="np")
    assert right.input_ids.tolist() == [row + [0] * (30 - len(row)) for row in ids]
    assert ernie(text=rows, pad_to_multiple_of=32, return_tensors="pt").moe_mm_token_type_ids.shape == (2, 32)
    assert ernie(text=rows[1], text_kwargs={"truncation": True, "max_length": 3}).input_ids == [ids[1][:3]]
    with pytest.raises(ValueError, match="Truncation must not cut into them"):
        process(ernie, user(image(draw())), truncation=True, max_length=12)


def test_the_number_of_pictures_is_limited_before_any_is_read(processor):
    processor.limits = MediaLimits(max_pictures=2)
    assert features_in(process(processor, [user(image(SMALL), image(SMALL))] * 2)) > 0
    with pytest.raises(MediaError, match="too many pictures"):
        process(processor, user(*[image("absent.png")] * 3))
    with pytest.raises(MediaError, match="too many pictures"):
        process(processor, user(image(SMALL), image(encode(SMALL, "TIFF", save_all=True, append_images=[TALL]))))
    processor.limits = MediaLimits(max_frames=2)
    with pytest.raises(MediaError, match="too many frames"):
        process(processor, user(video(FRAMES)))


def test_each_page_of_a_document_has_its_own_delimiters(qwen):
    document = encode(SMALL, "TIFF", save_all=True, append_images=[TALL])
    assert_same(process(qwen, user(image(document))), process(qwen, user(image(SMALL), image(TALL))))


def test_nothing_given_is_ignored(processor):
    prompt = render(processor, user(image(SMALL)))
    for arguments, cause in [
        ({}, "Give `text`"),
        ({"text": prompt}, "1 image markers, but 0"),
        ({"text": prompt, "images": [SMALL, SMALL]}, "1 image markers, but 2"),
        ({"text": "Hello", "videos": [FRAMES]}, "0 video markers, but 1"),
        ({"text": [prompt, "Hello"], "images": [[], [SMALL]]}, r"\[1, 0\] image markers"),
        ({"text": "Hello", "audio": [0.0]}, "audio: not an option"),
        ({"text": "Hello", "images_kwargs": {"fps": 1}}, "fps: not an option of `images_kwargs`"),
        ({"text": "Hello", "video_metadata": [{"fps": 1}]}, "1 entries for 0 videos"),
        ({"text": user("Hello")}, "go to `apply_chat_template`"),
    ]:
        with pytest.raises((TypeError, ValueError), match=cause):
            processor(**arguments)
    for conversation, options, cause in [
        ([], {}, "no messages"),
        ("Hello", {}, "list of messages"),
        ([{"content": "Hello"}], {}, '"role"'),
        ([{"role": "user", "text": "Hello"}], {}, 'no "content"'),
        ([{"role": "user", "content": "Hello", "images": [SMALL]}], {}, "not under"),
        (user({"type": "audio", "path": "a.wav"}), {}, "not 'audio'"),
        (user(image(SMALL, url="a.png")), {}, "one picture or video"),
        (user({"type": "text", "text": "Hi", "image": np.zeros((4, 4))}), {}, r"text item cannot also hold \['image"),
        (user({"text": "Hi", "path": "a.png"}), {}, "text item cannot also hold"),
        (user(image(SMALL, fps=1)), {}, "fps: not an option of an image item"),
        (user({"type": "image"}), {}, "1 image markers, but 0"),
        (user("Hello"), {"enable_thinkng": False}, "enable_thinkng: not an option"),
        (user("Hello"), {"tools": [{"name": "add"}]}, "no place for `tools`"),
        ([{"role": "assistant", "content": "Hi"}], {"return_assistant_tokens_mask": True}, "begins with an answer"),
        (user(image(SMALL)), {"chat_template": "{{ messages | length }}"}, "wrote markers for"),
        ([{"role": "tool", "content": "3"}], {"chat_template": "{{ messages | length }}"}, "drop message 0"),
        ([{"role": "assistant", "content": "", "tool_calls": [{}]}], {"chat_template": "{{ 1 }}"}, "`tool_calls` of"),
    ]:
        with pytest.raises((TypeError, ValueError), match=cause):
            process(processor, conversation, **options)


def test_a_text_item_may_have_the_empty_fields_of_a_dataset(qwen):
    item = {"type": "text", "text": "Hi", "image": None, "image_url": {"url": None}}
    assert render(qwen, user(item)) == render(qwen, user("Hi"))


def test_threads_and_worker_processes_get_the_same_inputs(processor):
    rows = [user("Hello"), user(image(SMALL), video(FRAMES))]
    expected = process(processor, rows)
    assert_same(process(pickle.loads(pickle.dumps(processor)), rows), expected)
    with ThreadPoolExecutor(4) as pool:
        for inputs in pool.map(lambda _: process(processor, rows), range(8)):
            assert_same(inputs, expected)
