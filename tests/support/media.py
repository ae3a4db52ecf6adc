"""Pictures and videos as people really save them, and some broken ones.

`write_media` returns a manifest, which maps each file name to its `kind` (image, document or video) and an `expect`:
  same     Upright and laid on white, it matches the PNG `reference` within `tolerance`
           (mean absolute difference over RGB, in 0-255 units).
  works    It is accepted, with `frames` frames or `pages` pages of upright `size` [width, height].
           A PDF's size is in points. A video also gives each frame's time in seconds (`times`),
           and its first frame matches `reference` within `tolerance`.
  refused  It raises a clear error that names the file and the `cause` (in any wording).
"""

import io
import struct
import zlib
from collections.abc import Sequence
from fractions import Fraction
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageDraw, ImageFont, ImageOps, features

SIZE = (672, 448)  # A multiple of both 28 and 32, so patch-based processors need not resize it.
BITEXACT = {"fflags": "+bitexact"}
T = Image.Transpose
# How the pixels are stored so that each EXIF orientation displays upright.
STORED = {
    2: T.FLIP_LEFT_RIGHT, 3: T.ROTATE_180, 4: T.FLIP_TOP_BOTTOM, 5: T.TRANSPOSE,
    6: T.ROTATE_90, 7: T.TRANSVERSE, 8: T.ROTATE_270,
}  # fmt: skip


@cache
def _drawn(page: int) -> Image.Image:
    image = Image.new("RGB", SIZE, "white")
    pen = ImageDraw.Draw(image)
    pen.text((32, 24), "Invoice 4711", "black", ImageFont.load_default(52))
    lines = f"Paper, 12 reams: 54.00\nInk, 3 bottles: 27.50\nTotal due: 81.50\nPage {page}"
    pen.multiline_text((32, 104), lines, (30, 30, 30), ImageFont.load_default(28), spacing=12)
    pen.ellipse((480, 32, 640, 192), (210, 40, 40))
    pen.rectangle((32, 300, 260, 416), (30, 80, 200))
    pen.polygon([(340, 416), (420, 280), (500, 416)], (30, 150, 70))
    return image


def draw(page: int = 1) -> Image.Image:
    """Draw a document-like picture that no flip or turn maps onto itself."""
    return _drawn(page).copy()


def encode(image: Image.Image, form: str, **options: Any) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, form, **options)
    return buffer.getvalue()


class Folder:
    """The output folder and its manifest."""

    def __init__(self, path: Path) -> None:
        path.mkdir(parents=True, exist_ok=True)
        self.path = path
        self.manifest: dict[str, dict[str, Any]] = {}

    def add(self, name: str, data: bytes, kind: str, expect: str, **facts: Any) -> None:
        (self.path / name).write_bytes(data)
        self.manifest[name] = {"kind": kind, "expect": expect, **facts}

    def same(self, name: str, data: bytes, tolerance: float = 0.5, reference: str = "plain.png") -> None:
        self.add(name, data, "image", "same", reference=reference, tolerance=tolerance)

    def video(self, name: str, data: bytes, millis: Sequence[int]) -> None:
        facts = {"frames": len(millis), "size": SIZE, "times": [ms / 1000 for ms in millis]}
        self.add(name, data, "video", "works", reference="plain.png", tolerance=4, **facts)


def write_pictures(out: Folder) -> None:
    base = draw()
    png, jpeg = encode(base, "PNG"), encode(base, "JPEG", quality=92)
    for name in ("plain.png", "png_named_as.jpg", "reçu de café (copie 2).png"):
        out.same(name, png)
    out.same("UPPER_CASE.JPG", jpeg, 2)
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        stored = base.transpose(STORED[orientation]) if orientation in STORED else base
        out.same(f"exif_{orientation}.jpg", encode(stored, "JPEG", quality=92, exif=exif), 2)
    out.same("cmyk.jpg", encode(base.convert("CMYK"), "JPEG", quality=92), 2)
    out.same("progressive.jpg", encode(base, "JPEG", quality=92, progressive=True), 2)
    out.same("lossy.webp", encode(base, "WEBP", quality=90), 2)
    if features.check("avif"):
        out.same("lossy.avif", encode(base, "AVIF", quality=90, max_threads=1, speed=10), 2)
    out.same("plain.bmp", encode(base, "BMP"))
    out.same("still.gif", encode(base, "GIF"))

    grey = base.convert("L")
    deep = Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    bilevel = grey.convert("1", dither=Image.Dither.NONE)
    out.same("grey.png", encode(grey, "PNG"), reference="grey.png")
    out.same("grey_16bit.png", encode(deep, "PNG"), reference="grey.png")
    out.same("grey_16bit.tiff", encode(deep, "TIFF"), reference="grey.png")
    out.same("bilevel.png", encode(bilevel, "PNG"), reference="bilevel.png")
    out.same("bilevel_fax.tiff", encode(bilevel, "TIFF", compression="group4"), reference="bilevel.png")

    # Black ink on a transparent background whose hidden colour is black too.
    ink = Image.merge("LA", (Image.new("L", SIZE), ImageOps.invert(grey)))
    out.same("transparent_la.png", encode(ink, "PNG"), reference="grey.png")
    out.same("transparent_rgba.png", encode(ink.convert("RGBA"), "PNG"), reference="grey.png")
    palette = base.quantize(255)
    palette.putpalette([*(palette.getpalette() or []), *[0] * 768][:768])
    palette.paste(255, mask=Image.fromarray((np.asarray(base) == 255).all(axis=2)))
    out.same("transparent_palette.png", encode(palette, "PNG", transparency=255))

    pages = {"save_all": True, "append_images": [draw(2), draw(3)]}
    tiff = encode(base, "TIFF", **pages)
    pdf = encode(base, "PDF", creationDate=None, modDate=None, **pages)
    out.add("three_pages.tiff", tiff, "document", "works", pages=3, size=SIZE)
    out.add("three_pages.pdf", pdf, "document", "works", pages=3, size=SIZE)
    for size in ((1, 1), (3, 3), (27, 27), (10, 3000), (3000, 10)):
        data = encode(base.resize(size), "PNG")
        out.add(f"size_{size[0]}x{size[1]}.png", data, "image", "works", pages=1, size=size)


def frame(index: int) -> Image.Image:
    """Draw the base picture, with a bar along its foot that grows from frame to frame."""
    image = draw()
    image.paste("black", (0, 432, 8 * index, 448))
    return image


def film(millis: Sequence[int], form: str = "mp4", *, phone: bool = False) -> bytes:
    """Encode one frame at each of the given times."""
    import av

    buffer = io.BytesIO()
    with av.open(buffer, "w", form, options=BITEXACT) as container:
        stream = container.add_stream("libvpx" if form == "webm" else "libx264", rate=10)
        stream.options = {"deadline": "realtime"} if form == "webm" else {"preset": "veryfast"}
        assert isinstance(stream, av.VideoStream)
        stream.width, stream.height = SIZE[::-1] if phone else SIZE
        stream.pix_fmt, stream.bit_rate = "yuv420p", 1_000_000
        stream.codec_context.thread_count, stream.codec_context.max_b_frames = 1, 0
        stream.codec_context.time_base = Fraction(1, 1000)
        if phone:
            stream.set_display_rotation(-90)  # Turn clockwise to display.
        for index, ms in enumerate(millis):
            image = frame(index).transpose(T.ROTATE_90) if phone else frame(index)
            picture = av.VideoFrame.from_ndarray(np.asarray(image), "rgb24")
            picture.pts, picture.time_base = ms, Fraction(1, 1000)
            container.mux(stream.encode(picture))
        container.mux(stream.encode())
    return buffer.getvalue()


def write_videos(out: Folder) -> None:
    for count in (1, 2, 3, 7, 60):
        millis = range(0, 100 * count, 100)
        out.video(f"frames_{count}.mp4", film(millis), millis)
    steady = range(0, 2000, 100)
    uneven = [*steady, *range(2000, 12000, 1000)]
    out.video("phone_rotated.mp4", film(steady, phone=True), steady)
    out.video("variable_rate.mp4", film(uneven), uneven)
    out.video("no_frame_count.webm", film(steady, "webm"), steady)
    rest = [frame(index) for index in range(1, len(steady))]
    out.video("animated.gif", encode(frame(0), "GIF", save_all=True, append_images=rest, duration=100), steady)


def silence() -> bytes:
    import av

    buffer = io.BytesIO()
    with av.open(buffer, "w", "mp4", options=BITEXACT) as container:
        stream = container.add_stream("aac", rate=16000, layout="mono")
        sound = av.AudioFrame.from_ndarray(np.zeros((1, 16000), np.float32), "fltp", "mono")
        sound.sample_rate = 16000
        container.mux(stream.encode(sound) + stream.encode())
    return buffer.getvalue()


def write_broken(out: Folder) -> None:
    def half(name: str) -> bytes:
        data = (out.path / name).read_bytes()
        return data[: len(data) // 2]

    png = (out.path / "size_1x1.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", 30000, 30000) + png[24:29]
    huge = png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]
    html = b"<!DOCTYPE html>\n<html><body><h1>404 Not Found</h1></body></html>\n"
    for name, data, cause in (
        ("empty.png", b"", "the file is empty"),
        ("empty.mp4", b"", "the file is empty"),
        ("truncated.jpg", half("exif_1.jpg"), "the file is cut short"),
        ("truncated.png", half("plain.png"), "the file is cut short"),
        ("truncated.mp4", half("frames_60.mp4"), "the file is cut short"),
        ("web_page.jpg", html, "it is an HTML page, not a picture"),
        ("audio_only.mp4", silence(), "it has no video stream"),
        ("declares_30000x30000.png", huge, "it has too many pixels"),
    ):
        out.add(name, data, "video" if name.endswith(".mp4") else "image", "refused", cause=cause)


def write_media(folder: Path) -> dict[str, dict[str, Any]]:
    out = Folder(Path(folder))
    write_pictures(out)
    write_videos(out)
    write_broken(out)
    return out.manifest


def numbered_film(
    count: int,
    fps: int | Fraction = 10,
    *,
    size: tuple[int, int] = (96, 64),
    form: str = "mp4",
    codec: str = "libx264",
    container_options: dict[str, str] | None = None,
    seekable: bool = True,
) -> bytes:
    """Encode frames that each show their index, with B-frames and a keyframe every 12 frames."""
    import av

    buffer = io.BytesIO()
    target = buffer if seekable else SimpleNamespace(write=buffer.write)
    with av.open(target, "w", form, options=container_options) as container:
        stream = container.add_stream(codec, rate=fps)
        (stream.width, stream.height), stream.pix_fmt, stream.bit_rate = size, "yuv420p", 1_000_000
        stream.codec_context.gop_size, stream.codec_context.thread_count = 12, 1
        if codec not in ("libvpx", "wmv2", "flv"):
            stream.codec_context.max_b_frames = 2
        for index in range(count):
            bits = np.array([[255 * (index >> bit & 1) for bit in range(12)]], np.uint8)
            image = Image.fromarray(bits).resize(size, Image.Resampling.NEAREST).convert("RGB")
            container.mux(stream.encode(av.VideoFrame.from_image(image)))
        container.mux(stream.encode())
    return buffer.getvalue()


def frame_number(pixels: np.ndarray) -> int:
    """Read back the index that `numbered_film` drew."""
    stripes = np.array_split(pixels[-1, :, 0], 12)
    return sum(int(stripe.mean() > 127) << bit for bit, stripe in enumerate(stripes))


def difference(first: Any, second: Any) -> float:
    """The mean absolute difference between two pictures of one size, in 0-255 units."""
    first, second = np.asarray(first, float), np.asarray(second, float)
    assert first.shape == second.shape
    return float(np.abs(first - second).mean())


def noise(width: int, height: int, seed: int = 0) -> Image.Image:
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))
