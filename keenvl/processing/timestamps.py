"""Draws a frame's time onto it, which is how ERNIE learns when the frame was taken."""

from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from keenvl.processing.media.fonts import installed_font

FONT_NAME = "Roboto-Regular.ttf"
FONT_SHARE = 0.1  # Of the frame's shorter side.
OUTLINE_SHARE = 0.1  # Of the font's size.


def draw_timestamp(frame: Image.Image, seconds: float, font_path: str) -> None:
    # The checkpoint's folder may be gone by now, or be on the machine that pickled the processor.
    font = font_path if Path(font_path).is_file() else installed_font()
    if font is None:
        raise OSError(f"ERNIE's video timestamps need {FONT_NAME} in the checkpoint, or `pip install font-roboto`.")
    if not (font_size := int(min(frame.size) * FONT_SHARE)):
        return  # Under ten pixels, there is nowhere to write.
    minutes, seconds = divmod(seconds, 60)
    hours, minutes = divmod(int(minutes), 60)
    ImageDraw.Draw(frame).text(
        (0, 0),
        f"time: {hours:02d}:{minutes:02d}:{seconds:05.2f}",
        fill="black",
        font=ImageFont.truetype(font, font_size),
        stroke_width=int(font_size * OUTLINE_SHARE),
        stroke_fill="white",
    )
