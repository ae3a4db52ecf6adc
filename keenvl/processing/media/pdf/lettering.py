"""Sets words in a box, as PDF drawing commands. They hold a stencil, since an appearance cannot be given a font."""

import re
import zlib
from collections.abc import Iterator
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from keenvl.processing.media.pdf.objects import Box

EM = 48  # Pixels. The stencil is scaled to the font's size.
LEADING = 58
MAX_COLUMNS = 200  # Ems in a line.
SHRINK = 0.85


def lettering(words: str, font_file: Path, size: float, box: Box, turns: int) -> str:
    """Black text from the box's top left, turned anticlockwise. It shrinks from `size` points until all of it fits."""
    font = ImageFont.FreeTypeFont(font_file, EM)
    left, bottom, right, top = box
    width, height = (top - bottom, right - left) if turns % 2 else (right - left, top - bottom)
    paragraphs = [" ".join(line.split()) for line in words.splitlines()]
    widths = {letter: font.getlength(letter) for letter in set().union(*paragraphs)}
    scale = min(size / EM, height / LEADING, width / EM)
    while (
        len(lines := list(_wrap(paragraphs, widths, min(width / scale, MAX_COLUMNS * EM)))) * LEADING * scale
        > height * 1.01
    ):
        scale *= SHRINK

    stencil = Image.new("1", (max(round(font.getlength(line)) for line in lines) + 1, len(lines) * LEADING), 1)
    pen = ImageDraw.Draw(stencil)
    for row, line in enumerate(lines):
        pen.text((0, row * LEADING + 0.94 * EM), line, 0, font, "ls")
    across, down = min(stencil.width * scale, width), stencil.height * scale
    corner = (
        f"1 0 0 1 {left:.2f} {top:.2f}",
        f"0 1 -1 0 {left:.2f} {bottom:.2f}",
        f"-1 0 0 -1 {right:.2f} {bottom:.2f}",
        f"0 -1 1 0 {right:.2f} {top:.2f}",
    )[turns]
    return (
        f"0 g {corner} cm {across:.3f} 0 0 {down:.3f} 0 {-down:.3f} cm"
        f" BI /IM true /W {stencil.width} /H {stencil.height} /F [/AHx /Fl]"
        f" ID {zlib.compress(stencil.tobytes()).hex()}> EI"
    )


def _wrap(paragraphs: list[str], widths: dict[str, float], room: float) -> Iterator[str]:
    """Break between words, or within one that is longer than a line, as a sentence of Chinese is."""
    for paragraph in paragraphs:
        line, used = "", 0.0
        for word in re.findall(r"\S+\s*", paragraph):
            for piece in [word] if sum(map(widths.__getitem__, word.rstrip())) <= room else word:
                if line and used + sum(map(widths.__getitem__, piece.rstrip())) > room:
                    yield line.rstrip()
                    line, used = "", 0.0
                line, used = line + piece, used + sum(map(widths.__getitem__, piece))
        yield line.rstrip()
