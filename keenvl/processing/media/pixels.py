"""Brings any PIL image, array or tensor to what a viewer would show: upright, 8-bit RGB, on white."""

import io
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from PIL import ExifTags, Image

from keenvl.processing.media.limits import unreadable

Size = tuple[int, int]  # Width and height.

Tag = ExifTags.Base
UPRIGHT_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
SIDEWAYS = (5, 6, 7, 8)  # The orientations that swap width and height.
DEEP_WHITES = tuple(2**bits - 1 for bits in range(8, 17))
CHANNEL_COUNTS = (3, 4, 1, 2)  # Likeliest first.
OVERSHOOT = 0.25  # Resampling leaves floats a little outside their range. Normalised pixels lie further out.


def is_array(source: Any) -> bool:
    return isinstance(source, np.ndarray | torch.Tensor)


def as_displayed(image: Image.Image, name: str) -> Image.Image:
    """Return a new image. It carries no metadata, so converting it again changes nothing."""
    aspect = _pixel_aspect(image)
    image.load()  # Pillow turns a TIFF upright as it loads, and then drops the tag.
    shown = on_white(_with_8_bits(image, name))
    if (turn := UPRIGHT_BY_ORIENTATION.get(_orientation(image))) is not None:
        shown = shown.transpose(turn)
    if (size := _with_square_pixels(shown.size, aspect)) != shown.size:
        shown = shown.resize(size)
    shown.info = {}
    return shown


def declared_sizes(image: Image.Image) -> list[Size]:
    """The sizes that `as_displayed` may give, by the header alone. There are none if it does not tell."""
    if image.format == "ICO":  # Its directory may misstate the size.
        return []
    width, height = size = image.size
    is_unread = bool(getattr(image, "tile", None))
    if is_unread and image.format == "PNG" and "exif" not in image.info:  # Its orientation may follow its pixels.
        return [size, (height, width)]
    if _orientation(image) in SIDEWAYS and not (is_unread and image.format == "TIFF"):  # Whose size is upright.
        size = height, width
    return [_with_square_pixels(size, _pixel_aspect(image))]


def on_white(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return image.convert("RGB")
    ink = (image.convert("LA") if image.mode == "La" else image).convert("RGBA")
    page = Image.new("RGB", image.size, "white")
    page.paste(ink, mask=ink)
    return page


def _orientation(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(Tag.Orientation, 1))
    except (SyntaxError, OSError, TypeError, ValueError):  # Viewers show a picture whose EXIF block is damaged.
        return 1


def _pixel_aspect(image: Image.Image) -> float:
    """How many times as tall as wide a TIFF's pixels are once it is upright."""
    if image.format != "TIFF":
        return 1
    tags = getattr(image, "tag_v2", {})  # A pickled image has only its `info`.
    resolution = tags.get(Tag.XResolution), tags.get(Tag.YResolution)
    across, down = resolution if tags else image.info.get("dpi") or image.info.get("resolution") or resolution
    if not (across and down):
        return 1
    # Once the image is loaded, only its swapped sides show that it was turned.
    is_swapped = tags.get(Tag.ImageLength) == image.width != image.height == tags.get(Tag.ImageWidth)
    is_turned = is_swapped or tags.get(Tag.Orientation) in SIDEWAYS
    return float(down) / float(across) if is_turned else float(across) / float(down)


def _with_square_pixels(size: Size, aspect: float) -> Size:
    """A standard fax has half as many lines to the inch as columns, and a superfine one twice as many."""
    width, height = size
    if 1.5 < aspect < 2.5:
        return width, round(height * aspect)
    if 1.5 < 1 / aspect < 2.5:
        return round(width / aspect), height
    return size


def _with_8_bits(image: Image.Image, name: str) -> Image.Image:
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        return _through_profile(image, profile)
    if image.mode[0] not in "IF":
        return image
    # Pillow's own conversion clips these modes at 255.
    values, tags = np.asarray(image), getattr(image, "tag_v2", {})
    if image.format == "PPM" and image.mode == "I":  # Pillow has scaled it by the maximum that the file declares.
        white = 65535
    elif image.mode.startswith("I;16") or (white := white_level(values, name)) == 65535:
        white = _white_in_16_bits(values, tags)
    grey = _to_uint8(values, white)
    if tags.get(Tag.PhotometricInterpretation) == 0:  # White is zero.
        grey = 255 - grey
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def _white_in_16_bits(values: np.ndarray, tags: Mapping[int, Any]) -> int:
    """Scanners and cameras often store fewer bits in 16, and seldom say so."""
    if (bits := tags.get(Tag.BitsPerSample, (16,))[0]) < 16:
        return 2**bits - 1
    high, declared = values.max(), tags.get(Tag.MaxSampleValue, (0,))[0]
    if declared in DEEP_WHITES and high <= declared:  # Any other value is only the picture's brightest.
        return declared
    is_12_bit = high <= 4095 and (values % 257).any()  # Multiples of 257 are a dark 8-bit picture, widened.
    return 4095 if is_12_bit else 65535


def _through_profile(image: Image.Image, profile: bytes) -> Image.Image:
    from PIL import ImageCms

    try:
        return (
            ImageCms.profileToProfile(image, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB")
            or image
        )
    except ImageCms.PyCMSError:  # As in a viewer, a damaged profile leaves the plain conversion.
        return image


def white_level(array: Any, name: str) -> int:
    """The value that stands for white: by the type where that settles it, else by the range."""
    dtype = str(array.dtype).removeprefix("torch.")
    if known := {"bool": 1, "uint8": 255, "uint16": 65535, ">u2": 65535}.get(dtype):
        return known
    low, high = array.min().item(), array.max().item()
    is_float = isinstance(high, float)
    for white in (1, 255) if is_float else (255, 65535):
        slack = OVERSHOOT * white if is_float else 0
        # Only 8-bit floats that reach well up their range can have overshot below zero by more than a little.
        if -min(slack, OVERSHOOT * max(high, 1)) <= low and high <= white + slack:
            return white
    expected = "0 to 1 or 0 to 255" if is_float else "0 to 255 or 0 to 65535"
    raise unreadable(name, f"its values run from {low:g} to {high:g}, and pixels must run from {expected}")


def _to_uint8(values: np.ndarray, white: int) -> np.ndarray:
    if values.dtype == np.uint8:
        return values
    return (values.astype(np.float32) * (255 / white)).round().clip(0, 255).astype(np.uint8)


def array_size(array: Any, name: str) -> Size:
    """The width and height of one picture."""
    axis = channel_axis(array, name)
    height, width = (side for index, side in enumerate(array.shape) if index != axis)
    return width, height


def channel_axis(array: Any, name: str) -> int | None:
    if 0 not in array.shape and array.ndim == 2:
        return None
    if 0 not in array.shape and array.ndim == 3:
        # Where both ends could hold the channels, go by each library's custom.
        axes = (0, 2) if isinstance(array, torch.Tensor) else (2, 0)
        for count in CHANNEL_COUNTS:
            for axis in axes:
                if array.shape[axis] == count:
                    return axis
    raise unreadable(name, f"its shape {tuple(array.shape)} is not (H, W), (H, W, C) or (C, H, W) with 1 to 4 channels")


def from_array(array: Any, name: str, white: int | None = None) -> Image.Image:
    axis = channel_axis(array, name)
    white = white or white_level(array, name)
    if isinstance(array, torch.Tensor):
        array = (array.float() if array.is_floating_point() else array).numpy(force=True)
    values = _to_uint8(array if axis is None else np.moveaxis(array, axis, -1), white)
    return on_white(Image.fromarray(values[..., 0] if values.shape[2:] == (1,) else values))
