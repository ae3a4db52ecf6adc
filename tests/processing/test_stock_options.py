"""The options of transformers' processors and tokenizers, and the item keys of Qwen's scripts."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers

from keenvl import AutoProcessor, Collator, MediaError, MediaLimits
from tests.processing.helpers import assert_same, edit_json, image, process, user, video
from tests.support.media import noise

CELLS = {"ernie": 28, "qwen3_vl": 32}
PICTURE = noise(150, 90)
FRAMES = np.random.default_rng(0).integers(0, 256, (4, 64, 96, 3), dtype=np.uint8)


def stock_pixels(processor, family, source, **options):
    """From the image processor of transformers that ours holds."""
    if family == "lightonocr":
        options["patch_size"] = 28
    return processor.image_processor([source], return_tensors="pt", **options)["pixel_values"]


@pytest.mark.parametrize(
    ("source", "options"),
    [
        (torch.rand(3, 90, 150, generator=torch.manual_seed(0)), {"do_rescale": False}),
        (np.random.default_rng(0).random((90, 150, 3), np.float32), {"rescale_factor": 0.5}),
        (torch.randn(3, 90, 150, generator=torch.manual_seed(0)), {"do_rescale": False, "do_normalize": False}),
        (PICTURE, {"do_rescale": False}),
        (PICTURE, {"rescale_factor": 1 / 127.5, "do_normalize": False}),
        (PICTURE, {"do_convert_rgb": True, "disable_grouping": True, "device": "cpu", "data_format": "channels_first"}),
        (np.asarray(noise(3, 40)).transpose(2, 0, 1).copy(), {"input_data_format": "channels_first"}),
        (torch.tensor(np.asarray(noise(40, 3))), {"input_data_format": "channels_last"}),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_picture_options_give_stocks_pixels(processor, family, source, options):
    expected = stock_pixels(processor, family, source, **options)
    for inputs in (
        process(processor, user(image(source)), **options),
        processor(images=[source], images_kwargs=options, return_tensors="pt"),
    ):
        torch.testing.assert_close(inputs.pixel_values, expected, atol=0, rtol=0)


def test_scaled_frames_and_grey_pictures_are_not_taken_for_black(files, family, processor):
    expected = process(processor, user(video(FRAMES), image(FRAMES[0, ..., 0])))
    unscaled = AutoProcessor.from_pretrained(files(family), do_rescale=False)
    for frames in (FRAMES / 255, list(torch.tensor(FRAMES / 255).movedim(-1, 1))):
        conversation = user(video(frames), image(FRAMES[0, ..., 0] / 255))
        assert_same(process(processor, conversation, do_rescale=False), expected)
        assert_same(process(unscaled, conversation), expected)
    assert_same(process(unscaled, user(video(FRAMES))), process(processor, user(video(FRAMES)), do_rescale=False))


def test_an_item_may_fix_its_size(processor, family):
    size = {"resized_height": 60, "resized_width": 130}
    inputs = process(processor, user(image(PICTURE, **size), video(FRAMES, **size, nframes=2)))
    if family in CELLS:
        columns = {"ernie": 10, "qwen3_vl": 8}[family]  # 130 pixels, to the nearest cell of two patches.
        assert inputs.image_grid_thw.tolist() == [[1, 4, columns]]
        assert inputs.video_grid_thw.tolist() == [[2 if family == "ernie" else 1, 4, columns]]
    else:
        frames = [transformers.image_transforms.to_pil_image(frame).resize((130, 60)) for frame in FRAMES[::2]]
        assert_same(inputs, process(processor, user(image(PICTURE.resize((130, 60))), video(frames))))


@pytest.mark.parametrize("family", CELLS)
def test_total_pixels_bounds_a_videos_tokens(processor, family):
    frames = np.zeros((8, 256, 256, 3), np.uint8)

    def tokens(**options):
        return (process(processor, user(video(frames, **options))).mm_token_type_ids == 2).sum()

    assert tokens(total_pixels=4 * CELLS[family] ** 2) == 4 < tokens()
    assert tokens(total_pixels=36 * CELLS[family] ** 2, max_pixels=256 * 256) == 36


def test_options_that_cannot_be_followed(processor):
    processor.limits = MediaLimits(max_pixels=10**6)
    for item, options, cause in [
        (image(PICTURE, resized_height=64), {}, "both `resized_height` and `resized_width`"),
        (video(FRAMES, resized_height=0, resized_width=64), {}, "`resized_height` must be a positive"),
        (video(FRAMES, resized_height=10**4, resized_width=10**4), {}, "too many pixels"),
        (video(FRAMES, nframes=2, num_frames=4), {}, "two values"),
        (image(FRAMES[0]), {"input_data_format": "channels_first"}, "is not channels first"),
        (image(FRAMES[0]), {"input_data_format": "HWC"}, "not 'HWC'"),
        (image(PICTURE), {"do_center_crop": True}, "only with `do_center_crop=False`"),
    ]:
        with pytest.raises(ValueError, match=cause):
            process(processor, user(item), **options)
    with pytest.raises(MediaError, match="not all finite"):
        process(processor, user(image(torch.full((3, 64, 64), torch.nan))), do_rescale=False)


def test_a_call_may_restate_the_patch_size(qwen):
    conversation = user(image(PICTURE))
    assert_same(process(qwen, conversation, patch_size=16, merge_size=2), process(qwen, conversation))
    with pytest.raises(ValueError, match="only with `patch_size=16`"):
        process(qwen, conversation, patch_size=14)


@pytest.mark.filterwarnings("error:.*does not use")
def test_the_tokenizers_options_reach_it(files, family, processor):
    end = processor.tokenizer.eos_token
    options = {"pad_token": end, "additional_special_tokens": ["<new>"], "clean_up_tokenization_spaces": True}
    tokenizer = AutoProcessor.from_pretrained(files(family), **options).tokenizer
    assert (tokenizer.pad_token, tokenizer.clean_up_tokenization_spaces) == (end, True)
    assert tokenizer.encode("<new>") == [len(processor.tokenizer)]


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("adds", [False, True])
def test_text_outputs_are_the_tokenizers(files, family, processor, adds, side):
    ends = {"bos_token": processor.tokenizer.pad_token, "add_bos_token": adds, "add_eos_token": adds}
    processor = AutoProcessor.from_pretrained(files(family), truncation_side=side, **ends)
    assert processor.tokenizer.num_special_tokens_to_add() == 2 * adds
    rows = ["Hello", "Hello world! What is the total due on this invoice?"]
    options = {"padding": True, "truncation": True, "max_length": 9, "verbose": False, "return_tensors": "pt"}
    options |= dict.fromkeys(("return_offsets_mapping", "return_special_tokens_mask", "return_length"), True)
    inputs, expected = processor(text=rows, **options), processor.tokenizer(rows, **options)
    assert_same({name: inputs[name] for name in expected}, expected)

    ids = process(processor, user(processor.image_token), add_special_tokens=True).input_ids[0].tolist()
    plain = process(processor, user(processor.image_token), add_special_tokens=False).input_ids[0].tolist()
    assert ids == [processor.tokenizer.bos_token_id] * adds + plain + [processor.tokenizer.eos_token_id] * adds


def test_max_length_means_what_it_does_to_the_tokenizer(processor):
    rows = ["Hello", "Hello world! What is the total due on this invoice?"]
    assert (
        processor(text=rows, max_length=4, return_tensors=None).input_ids
        == processor.tokenizer(rows, max_length=4).input_ids
    )
    with pytest.warns(UserWarning, match="`max_length` has no effect"):
        padded = processor(text=rows, max_length=4, padding="longest", return_tensors=None)
    assert padded.input_ids == processor.tokenizer(rows, padding="longest").input_ids


def test_a_tokenizers_padding_is_the_default_of_a_call_but_not_of_a_collator(files, family, processor):
    padding = AutoProcessor.from_pretrained(files(family), padding="max_length", truncation=True, max_length=9)
    assert [len(padding(text="Hello", **options).input_ids[0]) for options in ({}, {"max_length": 12})] == [9, 12]
    rows = [{"messages": [*user("What is the total due?"), {"role": "assistant", "content": "The total is 81.50."}]}]
    assert_same(Collator(padding)(rows), Collator(processor)(rows))
    stale = AutoProcessor.from_pretrained(files(family), max_length=2)
    assert_same(
        stale(text="Hello world! Hello", return_tensors="pt"), processor(text="Hello world! Hello", return_tensors="pt")
    )


def test_a_stale_list_of_added_tokens_is_left_unread(files, family, processor, tmp_path):
    folder = shutil.copytree(files(family), tmp_path / "checkpoint")
    added = {index: token.__getstate__() for index, token in processor.tokenizer.added_tokens_decoder.items()}
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder=added)
    (folder / "added_tokens.json").write_text(json.dumps({"<gone>": 5000}))
    assert AutoProcessor.from_pretrained(folder).tokenizer.get_vocab() == processor.tokenizer.get_vocab()


@pytest.mark.real_weights
def test_granite_docling_as_published():
    name = "ibm-granite/granite-docling-258M"
    stock, ours = transformers.Idefics3Processor.from_pretrained(name), AutoProcessor.from_pretrained(name)
    assert ours.tokenizer.get_vocab() == stock.tokenizer.get_vocab()
    tags = {"role": "assistant", "content": "<doctag><text><loc_12><loc_345>It's  $1,284.50.\n\n</text></doctag>"}
    conversation = [*user(image(PICTURE), "Convert this page to docling."), tags, *user("And 2024's?")]
    assert_same(process(ours, conversation), process(stock, conversation))
