"""Follows what a call says about its arrays: where their channels are, and that their values are already scaled."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from keenvl.processing.media.limits import unreadable
from keenvl.processing.media.pixels import Size, channel_axis, is_array, white_level

Picture = Image.Image | torch.Tensor  # A tensor is float, (3, height, width), and holds the caller's own values.

NAME = "the given array"
CHANNEL_AXES = {"channels_first": -3, "channels_last": -1}


def size_of(picture: Picture) -> Size:
    return picture.size if isinstance(picture, Image.Image) else (picture.shape[2], picture.shape[1])


def resized(picture: Picture, size: Size) -> Picture:
    if size == size_of(picture):
        return picture
    if isinstance(picture, Image.Image):
        return picture.resize(size)
    return F.interpolate(picture[None], size[::-1], mode="bicubic", antialias=True)[0]


def as_tensor(picture: Picture) -> torch.Tensor:
    return picture if isinstance(picture, torch.Tensor) else torch.from_numpy(np.array(picture)).permute(2, 0, 1)


def in_stated_layout(source: Any, layout: str | None) -> Any:
    """Arrays whose `input_data_format` is `layout`, in the form for which the loaders' guess is right."""
    if layout is None:
        return source
    if layout not in CHANNEL_AXES:
        raise ValueError(f"`input_data_format` is {' or '.join(map(repr, CHANNEL_AXES))}, not {layout!r}.")
    if isinstance(source, list | tuple):
        return [in_stated_layout(frame, layout) for frame in source]
    if not is_array(source) or source.ndim < 3:
        return source
    if isinstance(source, torch.Tensor):
        source = (source.float() if source.is_floating_point() else source).numpy(force=True)
    pixels = np.moveaxis(source, CHANNEL_AXES[layout], -1)
    if pixels.shape[-1] > 4:
        raise unreadable(NAME, f"its shape {source.shape} is not {layout.replace('_', ' ')}")
    return np.broadcast_to(pixels, (*pixels.shape[:-1], 3)) if pixels.shape[-1] == 1 else pixels


def _stated_scale(options: Mapping[str, Any], processor: Any) -> float | None:
    """What the caller has pixels multiplied by, or None for the usual factor, where the loaders find the range."""
    if not options.get("do_rescale", processor.do_rescale):
        return 1
    factor = options.get("rescale_factor", processor.rescale_factor)
    return None if np.isclose(factor, 1 / 255) else factor


def _is_float(source: Any) -> bool:
    if isinstance(source, torch.Tensor):
        return source.is_floating_point()
    return isinstance(source, np.ndarray) and source.dtype.kind == "f"


def as_given(source: Any, options: Mapping[str, Any], processor: Any) -> torch.Tensor | None:
    """A float RGB array whose scale the caller has stated, with its values untouched. None for any other source."""
    if not _is_float(source) or _stated_scale(options, processor) is None:
        return None
    if (axis := channel_axis(source, NAME)) is None or source.shape[axis] != 3:
        return None
    pixels = source.detach().cpu() if isinstance(source, torch.Tensor) else torch.from_numpy(source.astype(np.float32))
    if not pixels.isfinite().all():
        raise unreadable(NAME, "its values are not all finite")
    return pixels.float().movedim(axis, 0)


def for_8_bits(source: Any, options: Mapping[str, Any], processor: Any) -> dict[str, Any]:
    """`options` for a source that the loaders read, and whose floats from 0 to 1 they multiply by 255."""
    first = source[0] if isinstance(source, list | tuple) and source else source
    scale = _stated_scale(options, processor)
    if scale is not None and _is_float(first) and 0 not in first.shape and white_level(first, NAME) == 1:
        return {**options, "do_rescale": True, "rescale_factor": scale / 255}
    return dict(options)
