"""A prompt whose pictures cannot fit the context is refused before they are drawn."""

import io
import os
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image

from keenvl import MediaError, MediaLimits, load_pages
from keenvl.processing.media import pictures
from keenvl.processing.media.pdf import Pdf
from tests.processing.helpers import assert_same, blank_pdf, image, process, render, seeded, user
from tests.support.media import encode, noise

WIDE, TALL = noise(150, 60), noise(70, 200)
AREAS = [{"max_pixels": 5000}, {"min_pixels": 40000}]
OPTIONS = {
    "ernie": AREAS,
    "qwen3_vl": AREAS,
    "smolvlm": [{"do_image_splitting": False}, {"size": {"longest_edge": 500}}, {"size": 150}, {"do_resize": False}],
    "lightonocr": [{"size": {"longest_edge": 300}}, {"size": {"height": 200, "width": 90}}],
}


def turned(picture, form, orientation=6, **options):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return encode(picture, form, exif=exif, **options)


def loaded(data):
    (picture := Image.open(io.BytesIO(data))).load()
    return picture


SOURCES = {
    "image": WIDE,
    "array": np.asarray(TALL),
    "turned jpeg": turned(WIDE, "JPEG"),
    "turned png": turned(TALL, "PNG"),
    "turned tiff": turned(WIDE, "TIFF"),
    "tiff pages": encode(WIDE, "TIFF", save_all=True, append_images=[TALL.copy()]),
    "fax": encode(WIDE, "TIFF", dpi=(204, 98)),
    "turned fax": turned(WIDE, "TIFF", dpi=(204, 98)),
    "turned webp": turned(WIDE, "WEBP"),
    "loaded turned tiff": loaded(turned(WIDE, "TIFF")),
    "loaded turned jpeg": loaded(turned(WIDE, "JPEG")),
    "pickled fax": pickle.loads(pickle.dumps(loaded(turned(WIDE, "TIFF", dpi=(204, 98))))),
    "pdf": blank_pdf(3, 50.3, 90.7),
    "turned pdf": blank_pdf(2, 50, 90, rotation=90),
}


@pytest.fixture
def drawn(monkeypatch):
    """The size of each picture or page that has been decoded."""
    sizes = []

    def recording(draw):
        def recorded(*arguments, **options):
            sizes.append((page := draw(*arguments, **options)).size)
            return page

        return recorded

    monkeypatch.setattr(Pdf, "render", recording(Pdf.render))
    monkeypatch.setattr(pictures, "as_displayed", recording(pictures.as_displayed))
    return sizes


@pytest.mark.parametrize("name", SOURCES)
def test_sizes_are_known_without_drawing(name, drawn):
    sizes = load_pages(SOURCES[name]).sizes()
    assert not drawn
    assert sizes == [[page.size] for page in load_pages(SOURCES[name])]


@seeded
@given(data=st.data(), size=st.tuples(st.integers(1, 700), st.integers(1, 700)) | st.just((3000, 2)))
def test_the_length_that_a_size_foretells_is_the_one_written(processor, family, data, size):
    options = data.draw(st.sampled_from([{}, *OPTIONS[family]])) if size[1] > 20 < size[0] else {}
    length, read = processor._picture_length(size, options), processor._read_picture(noise(*size), options)
    assert (length.placeholders, sum(length)) == (read.placeholders, len(processor.tokenizer.encode(read.text)))


def test_a_prompt_may_fill_the_context_and_one_token_more_is_refused_undrawn(processor, drawn):
    conversation = user("Compare <|im_end|> 中文", *map(image, SOURCES.values()), "and say why.")
    prompt, expected = render(processor, conversation), process(processor, conversation)
    roads = [
        lambda: process(processor, conversation),
        lambda: processor(text=prompt, images=list(SOURCES.values()), return_tensors="pt"),
    ]
    for road in roads:
        processor.context_length = length = expected.input_ids.shape[1]
        assert_same(road(), expected)
        processor.context_length -= 1
        drawn.clear()
        with pytest.raises(ValueError, match=f"at least {length} tokens.* 18 pictures and pages.* holds {length - 1}"):
            road()
        assert not drawn


def test_no_row_of_a_batch_is_drawn_before_all_are_measured(processor, drawn):
    processor.context_length = 400
    with pytest.raises(ValueError, match="100 pictures and pages"):
        process(processor, [user(image(WIDE)), user(image(blank_pdf(100)))])
    assert not drawn
    assert len(process(processor, [user(image(WIDE))] * 40).input_ids) == 40


def test_pictures_of_unknown_size_are_counted_as_they_are_drawn(processor, drawn):
    icon = image(encode(noise(128, 128), "ICO"))
    processor.context_length = process(processor, user(*[icon] * 6)).input_ids.shape[1] - 1
    drawn.clear()
    with pytest.raises(ValueError, match="7 pictures and pages"):
        process(processor, user(*[icon] * 7))
    assert 0 < len(drawn) <= 6


def test_a_png_that_is_turned_after_its_pixels_is_not_refused_by_its_header(processor):
    for picture in (WIDE, TALL):
        data = turned(picture, "PNG")
        start = data.index(b"eXIf") - 4
        end = start + 12 + int.from_bytes(data[start : start + 4])
        conversation = user(image(data[:start] + data[end:-12] + data[start:end] + data[-12:]))
        processor.context_length = None
        expected = process(processor, user(image(data)))
        processor.context_length = expected.input_ids.shape[1]
        assert_same(process(processor, conversation), expected)


def test_a_prompt_that_is_to_be_truncated_needs_room_for_its_pictures_alone(processor, drawn):
    conversation = user(image(WIDE), "word " * 300)
    whole = process(processor, conversation)
    processor.context_length = 200
    cut = process(processor, conversation, truncation=True, max_length=200)
    assert cut.input_ids.tolist() == whole.input_ids[:, :200].tolist()
    drawn.clear()
    with pytest.raises(ValueError, match="Truncation must not cut into them"):
        process(processor, user(image(blank_pdf(100))), truncation=True, max_length=200)
    assert not drawn


def test_pictures_without_text_and_text_without_pictures_are_not_checked(processor):
    pixels, ids = processor(images=[WIDE, TALL], return_tensors="pt"), process(processor, user("word " * 9))
    processor.context_length = 5
    assert_same(processor(images=[WIDE, TALL], return_tensors="pt"), pixels)
    assert_same(process(processor, user("word " * 9)), ids)


def test_a_picture_over_the_limits_is_named_before_it_is_counted(processor):
    processor.context_length, processor.limits = 5, MediaLimits(max_pixels=100)
    for source in (encode(WIDE, "PNG"), blank_pdf(2)):
        with pytest.raises(MediaError, match="too many pixels"):
            process(processor, user(image(source)))


def test_a_source_that_can_be_read_once_is_read_once(qwen, monkeypatch):
    data, requests = encode(noise(40, 30), "PNG"), []
    monkeypatch.setattr("keenvl.processing.media.sources._fetch", lambda url, *_: requests.append(url) or [data])
    reader, writer = os.pipe()
    os.write(writer, data)
    os.close(writer)
    with os.fdopen(reader, "rb") as pipe:
        inputs = process(qwen, user(image(pipe), image("http://127.0.0.1/a.png")))
    assert_same(inputs, process(qwen, user(image(data), image(data))))
    assert len(requests) == 1
