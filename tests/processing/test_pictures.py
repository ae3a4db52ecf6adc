import copy
import io
import pickle
import random
import struct
import sys
import warnings
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, PngImagePlugin

from keenvl.processing import MediaError, MediaLimits, load_image, load_pages, load_video
from tests.support.media import STORED, difference, draw, encode, noise

PIXELS = np.asarray(noise(20, 12))
GREY = PIXELS[..., 0]


def pages_of(form, count, **options):
    return encode(draw(), form, save_all=True, append_images=[draw(2)] * (count - 1), **options)


def pdf(*objects, trailer=b""):
    """A PDF of the given objects, numbered from 1. PDFium rebuilds the missing cross-reference table."""
    body = b"".join(b"%d 0 obj\n%s\nendobj\n" % (number, item) for number, item in enumerate(objects, 1))
    return b"%PDF-1.4\n" + body + b"trailer\n<</Root 1 0 R" + trailer + b">>\n%%EOF\n"


def blank_pdf(*pages, catalog=b"", extra=(), trailer=b""):
    kids = b" ".join(b"%d 0 R" % (3 + index) for index in range(len(pages)))
    return pdf(
        b"<</Type/Catalog/Pages 2 0 R%s>>" % catalog,
        b"<</Type/Pages/Count %d/Kids[%s]>>" % (len(pages), kids),
        *(b"<</Type/Page/Parent 2 0 R%s>>" % page for page in pages),
        *extra,
        trailer=trailer,
    )


@pytest.mark.parametrize(
    "array",
    [
        PIXELS,
        PIXELS.transpose(2, 0, 1),
        PIXELS / 255,
        PIXELS.astype(np.float32),
        PIXELS.astype(np.int64),
        PIXELS.astype(np.uint16) * 257,
        np.dstack([PIXELS, np.full_like(GREY, 255)]),
        torch.tensor(PIXELS).permute(2, 0, 1),
        (torch.tensor(PIXELS) / 255).requires_grad_(),
        torch.tensor(PIXELS).bfloat16(),
    ],
)
def test_arrays_and_tensors(array):
    assert np.array_equal(load_image(array), PIXELS)


def test_grey_and_transparent_arrays():
    for array in (GREY, GREY[..., None], GREY[None]):
        assert np.array_equal(load_image(array), np.dstack([GREY] * 3))
    assert np.array_equal(load_image(GREY > 99), np.dstack([(GREY > 99) * 255] * 3))
    assert load_image(np.zeros((5, 6, 4), np.uint8)).getcolors() == [(30, (255, 255, 255))]


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        ((PIXELS / 255 - 0.5) / 0.27, "values run from -1.8"),
        (PIXELS / 127.5 - 1, "values run from -1"),
        (np.full((5, 5), np.nan), "nan"),
        (np.zeros((5, 6, 7), np.uint8), "shape"),
        (np.zeros((0, 6, 3), np.uint8), "shape"),
        (Image.new("RGB", (0, 5)), "no pixels"),
    ],
)
def test_things_that_are_not_pictures(array, cause):
    with pytest.raises(MediaError, match=cause):
        load_image(array)


@pytest.mark.parametrize("form", ["PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize("orientation", [3, 5, 6])
def test_orientation_is_applied_once_in_every_format(form, orientation):
    upright, exif = draw().resize((96, 64)), Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    data = encode(upright.transpose(STORED[orientation]), form, exif=exif, lossless=True, quality=100)
    opened = Image.open(io.BytesIO(data))
    for loaded in (load_image(data), load_image(load_image(data)), load_image(opened), load_image(opened)):
        assert difference(loaded, upright) < 4


def test_damaged_exif_does_not_stop_a_picture():
    with warnings.catch_warnings(action="ignore"):
        assert np.array_equal(load_image(encode(Image.fromarray(PIXELS), "PNG", exif=b"Exif\0\0nonsense")), PIXELS)


@pytest.mark.parametrize(
    ("values", "form"),
    [
        (GREY.astype(np.int32) * 257, "TIFF"),
        (GREY.astype(np.int32), "TIFF"),
        ((GREY / 255).astype(np.float32), "TIFF"),
        ((GREY.astype(np.uint16) * 257).astype(">u2"), "TIFF"),
        (GREY.astype(np.uint16) * 257, "PPM"),
    ],
)
def test_deep_grey_files(values, form):
    assert np.array_equal(np.asarray(load_image(encode(Image.fromarray(values), form)))[..., 1], GREY)


def test_a_16_bit_scan_in_which_white_is_zero():
    black_is_zero, white_is_zero = (struct.pack("<HHIH", 262, 3, 1, value) for value in (1, 0))
    data = encode(Image.fromarray(GREY.astype(np.uint16) * 257), "TIFF").replace(black_is_zero, white_is_zero)
    assert np.array_equal(np.asarray(load_image(data))[..., 0], 255 - GREY)


@pytest.mark.parametrize(("mode", "key"), [("RGB", (0, 0, 0)), ("L", 0), ("I;16", 0)])
def test_a_transparent_colour_becomes_white(mode, key):
    assert load_image(encode(Image.new(mode, (4, 4)), "PNG", transparency=key)).getcolors() == [(16, (255, 255, 255))]


def test_an_image_whose_file_is_closed(tmp_path):
    draw().save(tmp_path / "a.png")
    with Image.open(tmp_path / "a.png") as opened:
        pass
    with pytest.raises(MediaError, match=r"a\.png: its file was closed"):
        load_image(opened)


@pytest.mark.parametrize("form", ["PNG", "GIF", "TIFF", "WEBP", "AVIF", "JPEG", "MPO", "JPEG2000", "BMP", "ICO", "PPM"])
def test_a_copied_or_pickled_image_is_the_one_picture_that_it_holds(form):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    more = (
        {"save_all": True, "append_images": [noise(32, 16, 1)]} if form in ("PNG", "GIF", "TIFF", "WEBP", "MPO") else {}
    )
    data = encode(noise(32, 16), form, exif=exif, **more)
    expected, opened = next(load_pages(data)), Image.open(io.BytesIO(data))
    for copied in (copy.deepcopy(opened), pickle.loads(pickle.dumps(opened))):
        assert np.array_equal(load_image(copied), expected)
        assert np.array_equal(load_video(copied).frames, [expected])


@pytest.mark.parametrize("form", ["PNG", "TIFF"])
def test_12_bits_stored_in_16(form):
    data = encode(Image.fromarray((GREY * (4095 / 255)).round().astype(np.uint16)), form)
    for source in (data, Image.open(io.BytesIO(data)).convert("I")):
        assert np.array_equal(np.asarray(load_image(source))[..., 0], GREY)
    dark = encode(Image.fromarray(GREY.astype(np.uint16) // 16 * 257), form)
    assert np.array_equal(np.asarray(load_image(dark))[..., 0], GREY // 16)


@pytest.mark.parametrize(
    ("value", "declared", "shown"),
    [(1023, 1023, 255), (16383, 16383, 255), (4000, 65535, 16), (30000, 30000, 117), (30000, 255, 117)],
)
def test_a_tiff_may_declare_its_white(value, declared, shown):
    data = encode(Image.new("I;16", (2, 2), value), "TIFF", tiffinfo={ExifTags.Base.MaxSampleValue: declared})
    assert load_image(data).getpixel((0, 0)) == (shown,) * 3


def test_a_png_with_large_metadata(monkeypatch):
    original, text = PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.PngInfo()
    text.add_itxt("XML:com.adobe.xmp", "x" * 2**21, zip=True)
    data = encode(Image.fromarray(PIXELS), "PNG", pnginfo=text, icc_profile=bytes(2**21))
    assert np.array_equal(load_image(data), PIXELS)
    assert original == PngImagePlugin.MAX_TEXT_CHUNK
    monkeypatch.setattr(PngImagePlugin, "MAX_TEXT_MEMORY", 2**20)
    with pytest.raises(MediaError, match="metadata is larger"):
        load_image(data)


@pytest.mark.parametrize("unit", [1, 2, 3])
@pytest.mark.parametrize(
    ("stored", "lines", "orientation", "shown"),
    [
        ((200, 280), 98, 1, (200, 583)),
        ((200, 280), 98, 6, (583, 200)),
        ((200, 280), 196, 1, (200, 280)),
        ((200, 280), 391, 3, (383, 280)),
        ((200, 280), 391, 8, (280, 383)),
    ],
)
def test_a_fax_gets_square_pixels(stored, lines, orientation, shown, unit):
    tags = {"resolution_unit": unit, "x_resolution": 204, "y_resolution": lines}
    data = encode(Image.new("1", stored), "TIFF", tiffinfo={ExifTags.Base.Orientation: orientation}, **tags)
    opened = Image.open(io.BytesIO(data))
    assert [load_image(source).size for source in (data, opened, opened)] == [shown] * 3
    if orientation < 5:
        assert load_image(copy.deepcopy(opened)).size == shown


def test_heic_needs_its_extra(monkeypatch):
    pillow_heif, buffer, small = pytest.importorskip("pillow_heif"), io.BytesIO(), draw().resize((192, 128))
    pillow_heif.from_pillow(small).save(buffer, quality=95)
    assert difference(load_image(buffer), small) < 3
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(MediaError, match=r"keenvl\[heic\]"):
        load_image(buffer)


@pytest.mark.parametrize("form", ["PNG", "JPEG", "WEBP", "GIF", "TIFF", "BMP", "AVIF", "PDF"])
def test_a_file_cut_anywhere_is_refused(form):
    data, rng = encode(noise(48, 32), form), random.Random(0)
    for length in [1, 8, 20, *rng.sample(range(21, len(data) - 40), 20)]:
        with warnings.catch_warnings(action="ignore"), pytest.raises(MediaError):
            load_image(data[:length])


def test_our_pixel_limit_replaces_pillows(monkeypatch):
    data = encode(noise(50, 40), "TIFF")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    with warnings.catch_warnings(action="error"):
        assert load_image(data, limits=MediaLimits(max_pixels=2000)).size == (50, 40)
    assert Image.MAX_IMAGE_PIXELS == 100


def test_the_pixel_limit_is_checked_before_decoding():
    header_only = encode(noise(50, 40), "PNG")[:60]
    for source in (header_only, noise(50, 40), np.zeros((40, 50, 3))):
        with pytest.raises(MediaError, match=r"too many pixels \(2,000; MediaLimits.max_pixels is 1,999\)"):
            load_image(source, limits=MediaLimits(max_pixels=1999))


@pytest.mark.parametrize("form", ["PDF", "TIFF"])
def test_pages_are_counted_limited_and_never_dropped(form):
    data = pages_of(form, 3)
    assert len(load_pages(data, limits=MediaLimits(max_pages=3))) == 3
    assert [page.size for page in load_pages(data, longest_edge=300)] == [(300, 200)] * 3
    with pytest.raises(MediaError, match="too many pages"):
        load_pages(data, limits=MediaLimits(max_pages=2))
    with pytest.raises(MediaError, match="3 pages, so read it with load_pages"):
        load_image(data)


def test_an_opened_tiff_keeps_its_place():
    opened = Image.open(io.BytesIO(pages_of("TIFF", 3)))
    assert len(list(load_pages(opened))) == 3
    assert opened.tell() == 0
    opened.seek(1)
    assert difference(load_image(opened), draw(2)) == 0


def test_a_tiffs_thumbnail_is_not_a_page():
    thumbnail = draw().resize((60, 40))
    thumbnail.encoderinfo = {"tiffinfo": {ExifTags.Base.NewSubfileType: 1}}
    assert difference(load_image(encode(draw(), "TIFF", save_all=True, append_images=[thumbnail])), draw()) == 0


def test_pdf_pages_are_lazy_upright_and_fail_alone():
    letter = b"/MediaBox[0 0 612 792]"
    pages = load_pages(blank_pdf(letter, b"/MediaBox[0 0 14400 14400]", letter + b"/Rotate 90"))
    assert next(pages).getcolors() == [(1700 * 2200, (255, 255, 255))]
    with pytest.raises(MediaError, match=r"page 2 of .*too many pixels"):
        next(pages)
    assert [page.size for page in pages] == [(2200, 1700)]


def test_pdf_colours_and_long_documents():
    pictures = [Image.new("RGB", (16, 16), (6 * index, 0, 200)) for index in range(40)]
    data = encode(pictures[0], "PDF", save_all=True, append_images=pictures[1:], quality=100)
    with ThreadPoolExecutor(4) as pool:
        for pages in pool.map(lambda _: list(load_pages(data, dpi=72)), range(4)):
            assert max(difference(*pair) for pair in zip(pages, pictures, strict=True)) < 1


def test_filled_in_form_fields_are_drawn():
    field = b"<</Type/Annot/Subtype/Widget/FT/Tx/T(total)/V(81.50)/Rect[0 0 90 30]/DA(/Helv 20 Tf 0 g)/F 4>>"
    form = b"/AcroForm<</Fields[4 0 R]/NeedAppearances true>>"
    page = load_image(blank_pdf(b"/MediaBox[0 0 90 30]/Annots[4 0 R]", catalog=form, extra=[field]))
    assert (np.asarray(page) < 64).mean() > 0.02


def test_a_pdf_that_was_saved_twice_is_not_read_as_its_older_version(tmp_path):
    noise(16, 16).save(tmp_path / "a.pdf")
    older = (tmp_path / "a.pdf").stat().st_size
    noise(16, 16).save(tmp_path / "a.pdf", append=True)
    data = (tmp_path / "a.pdf").read_bytes()
    for padding in (b"", bytes(100_000), b"\r\n<p>Sent at 10 20</p>\r\n0\r\n"):
        assert len(load_pages(data + padding)) == 2
        for length in range(older + 12, len(data) - 6, 150):
            with pytest.raises(MediaError, match="cut short"):
                load_pages(data[:length] + padding)


@pytest.mark.parametrize(("coding", "form"), [(b"DCT", "JPEG"), (b"JPX", "JPEG2000"), (b"Flate", None)])
def test_a_damaged_scan_is_not_a_blank_page(coding, form):
    def page(data):
        picture = b"<</Subtype/Image/Width 16/Height 16/BitsPerComponent 8/ColorSpace/DeviceGray"
        picture += b"/Filter/%sDecode/Length %d>>stream\n%s\nendstream" % (coding, len(data), data)
        drawing = b"<</Length 22>>stream\n16 0 0 16 0 0 cm /I Do\nendstream"
        entries = b"/MediaBox[0 0 16 16]/Contents 4 0 R/Resources<</XObject<</I 5 0 R>>>>"
        return next(load_pages(blank_pdf(entries, extra=[drawing, picture]), dpi=72))

    white = Image.new("L", (16, 16), 255)
    data = encode(white, form) if form else zlib.compress(white.tobytes())
    assert page(data).getcolors() == [(256, (255, 255, 255))]
    with pytest.raises(MediaError, match=r"page 1 of .*a picture on it is damaged"):
        page(bytes(len(data) // 2) + data[len(data) // 2 :])


@pytest.mark.parametrize("mode", ["1", "P", "RGB", "RGBA", "CMYK"])
def test_a_blank_scan_is_read(mode):
    data = encode(Image.new("RGB", (16, 16), "white").convert(mode), "PDF")
    assert len(next(load_pages(data, dpi=72)).getcolors()) == 1


def test_a_password_protected_pdf():
    lock = b"<</Filter/Standard/V 1/R 2/P -4/O(%s)/U(%s)>>" % (b"o" * 32, b"u" * 32)
    with pytest.raises(MediaError, match="password-protected"):
        load_pages(blank_pdf(b"/MediaBox[0 0 9 9]", extra=[lock], trailer=b"/Encrypt 4 0 R/ID[(a)(a)]"))


def test_a_pdf_with_no_pages():
    with pytest.raises(MediaError, match="no pages"):
        load_pages(blank_pdf())
