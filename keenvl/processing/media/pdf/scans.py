"""Finds the pictures that PDFium has left out, or drawn only in part, without a word."""

import math
import zlib
from typing import Any

import numpy as np
import pypdfium2
from PIL import Image
from pypdfium2 import raw

from keenvl.processing.media.pdf.objects import Box, ImageObject, Objects, share_of

MIN_SHARE = 0.005  # Of the page. A smaller picture is an icon.
FULL_SHARE = 0.8  # Of the page, for a scan of it.
FLAT_SHARE = 0.95  # Of a band's pixels, which leaves room for a stamp or a header.
SAMPLES = 96
BLOCK_BYTES = 2**20
ZERO_IS_BLACK = (raw.FPDF_COLORSPACE_DEVICEGRAY, raw.FPDF_COLORSPACE_DEVICERGB, raw.FPDF_COLORSPACE_ICCBASED)


def has_damaged_picture(page: Any, objects: Objects, image: Image.Image, is_blank: bool, max_pixels: int) -> bool:
    """Decoding again costs as much as rendering, so only a picture that has left a flat area is tried."""
    bounds = page.get_bbox()
    for picture in objects.pictures:
        if is_blank or share_of(bounds, picture.box) >= MIN_SHARE:
            wrapped = _wrapped(page, picture)
            is_suspect = is_blank or _looks_damaged(wrapped, _flat_greys(page, image, picture.box))
            if is_suspect and _is_damaged(wrapped, max_pixels):
                return True
    return False


def texts_under_a_scan(page: Any, objects: Objects) -> int:
    """How many of the first texts a picture hides. Some OCR programs put their text there, instead of unpainted."""
    bounds = page.get_bbox()
    for picture in reversed(objects.pictures):
        if picture.texts_below and share_of(bounds, picture.box) >= FULL_SHARE and _is_opaque(page, picture):
            return picture.texts_below
    return 0


def _wrapped(page: Any, picture: ImageObject) -> Any:
    return pypdfium2.PdfObject(picture.handle, page=page, pdf=page.pdf)


def _is_opaque(page: Any, picture: ImageObject) -> bool:
    """A watermark may be as large as a scan. The picture is drawn at the size of its matrix, so shrink that."""
    wrapped = _wrapped(page, picture)
    matrix = wrapped.get_matrix()
    wrapped.set_matrix(pypdfium2.PdfMatrix().scale(SAMPLES, SAMPLES))
    try:
        drawn = wrapped.get_bitmap(render=True, scale_to_original=False).to_pil()
        return bool(np.asarray(drawn.convert("RGBA"))[..., 3].min() == 255)
    except pypdfium2.PdfiumError:
        return False
    finally:
        wrapped.set_matrix(matrix)


def _flat_greys(page: Any, image: Image.Image, box: Box) -> list[int]:
    """Of the thirds of the box along its four sides, the grey of each that is all one grey."""
    bounds = page.get_bbox()
    converter = pypdfium2.PdfPosConv(page, (0, 0, *image.size, 0))
    corners = map(max, bounds[:2], box[:2]), map(min, bounds[2:], box[2:])
    across, down = (sorted(pair) for pair in zip(*(converter.to_bitmap(*corner) for corner in corners), strict=True))
    area = (across[0], down[0], across[1], down[1])
    sample = np.asarray(image.transform((SAMPLES, SAMPLES), Image.Transform.EXTENT, area).convert("L"))
    third = SAMPLES // 3
    bands = sample[:third], sample[-third:], sample[:, :third], sample[:, -third:]
    counts = [np.bincount(band.ravel()) for band in bands]
    return [int(count.argmax()) for count in counts if count.max() >= FLAT_SHARE * count.sum()]


def _looks_damaged(picture: Any, flat_greys: list[int]) -> bool:
    last_filter = picture.get_filters()[-1:]
    if last_filter in (["JPXDecode"], ["JBIG2Decode"]):  # These are drawn whole or not at all.
        return len(flat_greys) == 4
    if last_filter == ["FlateDecode"] and flat_greys and min(flat_greys) > 127:
        # What does not inflate is left as zeros, so in grey or RGB a pale area is only paper.
        facts = picture.get_metadata()
        return facts.bits_per_pixel < 8 or facts.colorspace not in ZERO_IS_BLACK
    return bool(flat_greys)


def _is_damaged(picture: Any, max_pixels: int) -> bool:
    try:
        width, height = picture.get_px_size()
        if not 0 < width * height <= max_pixels:
            return False
        filters = picture.get_filters()
        if filters[:1] == ["FlateDecode"] and not _inflates(bytes(picture.get_data()), 8 * (width + 1) * height):
            return True
        if filters[-1:] == ["DCTDecode"]:
            data = bytes(picture.get_data(decode_simple=True))
            if data.rfind(b"\xff\xd9") < data.rfind(b"\xff\xda"):  # No end marker follows the last scan's start.
                return True
        if filters[-1:] == ["JBIG2Decode"]:  # Nonsense may decode to nothing, but a blank page takes few bytes.
            bitmap = picture.get_bitmap()
            return len(picture.get_data()) > 512 + height / 8 and not np.ptp(bitmap.to_numpy())
        # PDFium gives the depth only if it can begin to decode, and of JPEG 2000 it decodes the whole.
        return not picture.get_metadata().bits_per_pixel
    except pypdfium2.PdfiumError:
        return True


def _inflates(data: bytes, most_bytes: int) -> bool:
    """Writers get the checksum wrong, or flush without ending the stream, and neither loses a pixel."""
    inflater, rest = zlib.decompressobj(-zlib.MAX_WBITS), data[2:]
    try:
        zlib.decompressobj().decompress(data[:2])
        for _ in range(math.ceil(most_bytes / BLOCK_BYTES) + 1):
            if len(inflater.decompress(rest, BLOCK_BYTES)) < BLOCK_BYTES or inflater.eof:
                return inflater.eof or data.rstrip(b"\r\n").endswith(b"\0\0\xff\xff")
            rest = inflater.unconsumed_tail
    except zlib.error:
        return False
    return True
