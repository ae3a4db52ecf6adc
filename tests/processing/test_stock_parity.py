"""transformers' processors are the reference: for ordinary inputs, ours give the same tensors to the bit."""

import random

import numpy as np
import pytest
import tokenizers
import torch
import transformers

from keenvl import AutoProcessor
from keenvl.processing import Ernie4_5_VLProcessor
from tests.processing.helpers import assert_same, image, process, render, user, video
from tests.support.media import draw, noise, numbered_film
from tests.support.processor_files import ERNIE_TEMPLATE

STOCK_TEXT = {"padding": True, "padding_side": "left", "return_tensors": "pt"}


def random_batch(seed):
    rng = random.Random(seed)
    pictures = [[noise(rng.randint(20, 300), rng.randint(20, 300), seed) for _ in range(count)] for count in (2, 0, 1)]
    return [user(*map(image, row), "What is the total?") for row in pictures], pictures


def random_video(rng, count):
    width, height = rng.randint(40, 150), rng.randint(40, 150)
    frames = np.stack([noise(width, height, seed) for seed in range(count)])
    return frames, {"fps": rng.choice([5, 8, 10]), "total_num_frames": count}


@pytest.fixture(scope="module")
def stock_ernie(files, tmp_path_factory):
    """transformers' processor, put together as its conversion script does, and the folder that it saved."""
    font = pytest.importorskip("font_roboto").Roboto
    tokens = {
        f"{kind}{part}_token": f"<|{kind.upper()}_{name}|>"
        for kind in ("image", "video")
        for part, name in {"": "PLACEHOLDER", "_start": "START", "_end": "END"}.items()
    }
    tokenizer = transformers.LlamaTokenizer.from_pretrained(files("ernie"), add_prefix_space=False, **tokens)
    tokenizer.init_kwargs.pop("auto_map")
    tokenizer.add_tokens(["<think>", "</think>", *"0123456789"])
    processor = transformers.Ernie4_5_VLMoeProcessor(
        transformers.Ernie4_5_VLMoeImageProcessor(size={"shortest_edge": 4 * 784, "longest_edge": 24 * 784}),
        tokenizer,
        transformers.Ernie4_5_VLMoeVideoProcessor(
            size={"shortest_edge": 4 * 784, "longest_edge": 16 * 784}, min_frames=4, max_frames=8, font=font
        ),
        chat_template=ERNIE_TEMPLATE.replace("image@placeholder", "IMAGE_PLACEHOLDER").replace(
            "video@placeholder", "VIDEO_PLACEHOLDER"
        ),
    )
    folder = tmp_path_factory.mktemp("stock")
    processor.save_pretrained(folder)
    return processor, folder


@pytest.mark.parametrize("seed", range(4))
def test_ernie_pictures_from_the_published_files(ernie, stock_ernie, seed):
    conversations, _ = random_batch(seed)
    assert_same(
        process(ernie, conversations), process(stock_ernie[0], conversations, processor_kwargs=dict(STOCK_TEXT))
    )


@pytest.mark.parametrize("count", [2, 3, 4, 40, 96])
def test_ernie_videos_from_the_files_that_stock_saves(stock_ernie, count):
    stock, ours = stock_ernie[0], AutoProcessor.from_pretrained(stock_ernie[1])
    frames, metadata = random_video(random.Random(count), count)
    text = render(stock, [user(video(None), "and", image(None)), user("Hello")])
    arguments = {"text": text, "images": [draw()], "video_metadata": [metadata | {"fps": 8}], **STOCK_TEXT}
    assert type(ours) is Ernie4_5_VLProcessor
    assert_same(
        ours(videos=[frames], **arguments), stock(videos=[frames.copy()], fps=2 if count > 16 else None, **arguments)
    )


def test_ernie_from_stocks_files_saves_for_stock(stock_ernie, tmp_path):
    AutoProcessor.from_pretrained(stock_ernie[1]).save_pretrained(tmp_path)
    reloaded, (frames, metadata) = (
        transformers.AutoProcessor.from_pretrained(tmp_path),
        random_video(random.Random(0), 4),
    )
    assert type(reloaded) is transformers.Ernie4_5_VLMoeProcessor
    ours, theirs = (
        process(each, user(image(draw()), video(frames.copy())), processor_kwargs={"video_metadata": [metadata]})
        for each in (reloaded, stock_ernie[0])
    )
    assert_same(ours, theirs)


def test_ernie_types_a_video_as_one_though_it_has_the_image_id(files, stock_ernie):
    ours = AutoProcessor.from_pretrained(files("ernie"), video_min_pixels=4 * 784, video_max_pixels=16 * 784)
    stock, (frames, metadata) = stock_ernie[0], random_video(random.Random(0), 4)
    conversation = user(image(draw()), video(frames), image(draw(2)))
    inputs = process(ours, conversation, video_metadata=[metadata])
    expected = process(stock, conversation, processor_kwargs={"video_metadata": [metadata]})
    expected.input_ids[expected.input_ids == stock.video_token_id] = stock.image_token_id
    assert_same(inputs, expected)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("options", [{}, {"do_image_splitting": False}, {"size": {"longest_edge": 192}}], ids=str)
def test_smolvlm(files, seed, options):
    stock = transformers.Idefics3Processor.from_pretrained(files("smolvlm"))
    ours, (conversations, _) = AutoProcessor.from_pretrained(files("smolvlm")), random_batch(seed)
    expected = process(stock, conversations, processor_kwargs=STOCK_TEXT | options)
    assert_same(process(ours, conversations, **options), expected)


def test_smolvlm2_pictures(files):
    stock = transformers.SmolVLMProcessor.from_pretrained(files("smolvlm2"))
    ours, (conversations, _) = AutoProcessor.from_pretrained(files("smolvlm2")), random_batch(0)
    assert_same(process(ours, conversations), process(stock, conversations, processor_kwargs=dict(STOCK_TEXT)))


@pytest.mark.parametrize("count", [2, 25, 130])
@pytest.mark.parametrize("options", [{}, {"fps": 2, "num_frames": 4}, {"num_frames": 21}], ids=str)
def test_smolvlm2_videos(files, count, options):
    stock = transformers.SmolVLMProcessor.from_pretrained(files("smolvlm2"))
    ours = AutoProcessor.from_pretrained(files("smolvlm2"))
    frames, metadata = random_video(random.Random(count), count)
    options = options | {"video_metadata": [metadata | {"duration": count / metadata["fps"]}]}
    conversation = user(video(frames), "What happens?")
    expected = process(stock, conversation, processor_kwargs=options | {"do_sample_frames": True})
    assert_same(process(ours, conversation, **options), expected)


def test_smolvlm2_fits_a_video_into_the_context_and_saves_for_stock(files, tmp_path):
    ours = AutoProcessor.from_pretrained(files("smolvlm2"), context_length=300, num_frames=20)
    with pytest.warns(UserWarning, match="spaced further apart"):
        inputs = process(ours, user(video(numbered_film(200)), "What happens?"))
    assert 200 < inputs.input_ids.shape[1] <= 300 - 300 // 8
    ours.save_pretrained(tmp_path)
    for again in (kind.from_pretrained(tmp_path) for kind in (AutoProcessor, transformers.SmolVLMProcessor)):
        assert (again.video_processor.fps, again.video_processor.num_frames) == (1, 20)


@pytest.mark.real_weights
def test_smolvlm_as_published():
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    stock, ours = transformers.Idefics3Processor.from_pretrained(name), AutoProcessor.from_pretrained(name)
    conversations = [user(image(draw()), "What is the total due on invoice 4711?"), user("Hello")]
    assert_same(process(ours, conversations), process(stock, conversations, processor_kwargs=dict(STOCK_TEXT)))
    assert ours.context_length == 8192
    # transformers rebuilds this tokenizer without its digit splitting, which changes runs of spaces before a digit.
    published = tokenizers.Tokenizer.from_file(transformers.utils.cached_file(name, "tokenizer.json"))
    assert ours(text="Total:  81.50").input_ids == [published.encode("Total:  81.50").ids]


@pytest.fixture(scope="module")
def stock_qwen(files):
    return transformers.Qwen3VLProcessor.from_pretrained(files("qwen3_vl"))


@pytest.mark.parametrize("seed", range(4))
def test_qwen_pictures(qwen, stock_qwen, seed):
    conversations, _ = random_batch(seed)
    assert_same(process(qwen, conversations), process(stock_qwen, conversations, processor_kwargs=dict(STOCK_TEXT)))


@pytest.mark.parametrize("count", [2, 3, 7, 37, 50])
@pytest.mark.parametrize(
    "options",
    [{}, {"fps": 1}, {"do_sample_frames": False}, {"cap_pixels_per_frame": True, "max_video_tokens": 5}],
    ids=str,
)
def test_qwen_videos(qwen, stock_qwen, count, options):
    frames, metadata = random_video(random.Random(count), count)
    if options.get("do_sample_frames") is False:
        metadata["frames_indices"] = list(range(3, 3 + 2 * count, 2))
    text = render(qwen, [user("Hello"), user("Compare ", video(None), " and ", image(None))])
    size = {"shortest_edge": 4096, "longest_edge": 200 * 1024}
    arguments = {"text": text, "images": [draw()], "videos": [frames], "videos_kwargs": {"size": size}, **STOCK_TEXT}
    ours = qwen(video_metadata=[metadata], **arguments, **options)
    assert_same(ours, stock_qwen(video_metadata=[metadata], **arguments, **options))


@pytest.mark.parametrize("seed", range(4))
def test_lightonocr_is_pixtral_without_row_breaks(files, seed):
    stock = transformers.PixtralProcessor.from_pretrained(files("lightonocr"))
    ours, (conversations, pictures) = AutoProcessor.from_pretrained(files("lightonocr")), random_batch(seed)
    inputs = process(ours, conversations)
    expected = stock(text=render(ours, conversations), images=pictures[0] + pictures[2], do_pad=True, **STOCK_TEXT)
    assert inputs.keys() == expected.keys()
    assert torch.equal(inputs.pixel_values, expected.pixel_values)
    assert torch.equal(inputs.image_sizes, expected.image_sizes)
    dropped = torch.tensor([stock.image_break_token_id, stock.image_end_token_id, stock.tokenizer.pad_token_id])
    for row, mask, expected_row in zip(inputs.input_ids, inputs.attention_mask, expected.input_ids, strict=True):
        assert torch.equal(row[mask.bool()], expected_row[~torch.isin(expected_row, dropped)])


def test_lightonocr_at_its_published_size(files):
    processor = AutoProcessor.from_pretrained(files("lightonocr"), size={"longest_edge": 1540})
    inputs = process(processor, user(image(noise(1700, 2200))))
    assert inputs.image_sizes.tolist() == [[1540, 1204]]
    assert (inputs.input_ids == processor.image_token_id).sum() == 2365


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gemma3", {}),
        ("gemma3", {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 20}),
        ("gemma4", {}),
        ("gemma4", {"max_soft_tokens": 140}),
    ],
    ids=str,
)
def test_gemma_pictures(files, family, options):
    stock = getattr(transformers, f"{family.title()}Processor").from_pretrained(files(family))
    ours, (conversations, _) = AutoProcessor.from_pretrained(files(family)), random_batch(1)
    assert_same(
        process(ours, conversations, **options), process(stock, conversations, processor_kwargs=STOCK_TEXT | options)
    )


@pytest.mark.parametrize(("count", "options"), [(4, {}), (37, {}), (37, {"num_frames": 7})], ids=str)
def test_gemma4_videos(files, count, options):
    stock, ours = (kind.from_pretrained(files("gemma4")) for kind in (transformers.Gemma4Processor, AutoProcessor))
    frames, metadata = random_video(random.Random(count), count)
    conversation, options = user(video(frames), "and", image(draw())), options | {"video_metadata": [metadata]}
    assert_same(process(ours, conversation, **options), process(stock, conversation, processor_kwargs=dict(options)))


@pytest.mark.parametrize("family", ["gemma3", "gemma4"])
def test_gemma_saves_for_stock(files, family, tmp_path):
    (ours := AutoProcessor.from_pretrained(files(family))).save_pretrained(tmp_path)
    for kind in (getattr(transformers, f"{family.title()}Processor"), AutoProcessor):
        assert_same(*(process(it, user(image(draw()), "Hello")) for it in (kind.from_pretrained(tmp_path), ours)))


def test_gemma4_fits_a_video_into_the_context(files):
    ours = AutoProcessor.from_pretrained(files("gemma4"), context_length=500, num_frames=32)
    with pytest.warns(UserWarning, match="spaced further apart"):
        inputs = process(ours, user(video(numbered_film(200)), "What happens?"))
    assert 350 < inputs.input_ids.shape[1] <= 500 - 500 // 8


@pytest.mark.parametrize(
    ("family", "options"),
    [("gemma3", {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 20}), ("gemma4", {}), ("smolvlm2", {})],
)
def test_a_size_foretells_the_placeholders_and_no_more_tokens_than_are_written(files, family, options):
    ours = AutoProcessor.from_pretrained(files(family))
    for size in ((1, 1), (3000, 2), (3, 599), (90, 60), (41, 130)):
        length, read = ours._picture_length(size, options), ours._read_picture(noise(*size), options)
        assert length.placeholders == read.placeholders
        assert sum(length) <= ours._count_tokens(read.text)
