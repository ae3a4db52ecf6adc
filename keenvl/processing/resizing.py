"""Chooses sizes for pictures and frames: transformers' sizes, extended to the strips that it rejects."""

import math
from collections.abc import Mapping
from typing import Any

from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

from keenvl.processing.media.limits import MediaLimits, require_positive
from keenvl.processing.media.pixels import Size

MAX_ASPECT_RATIO = 200


def area_range(default_size: Any, options: Mapping[str, Any]) -> tuple[int, int]:
    """The least and greatest area. `size` holds them too, under the misleading names of edges."""
    size = options.get("size", {})
    if not isinstance(size, Mapping) or size.keys() - {"shortest_edge", "longest_edge"}:
        raise ValueError(f'`size` takes areas under "shortest_edge" and "longest_edge", but got {size!r}.')
    least = options.get("min_pixels", size.get("shortest_edge"))
    most = options.get("max_pixels", size.get("longest_edge"))
    require_positive(min_pixels=least, max_pixels=most)
    if least and most and least > most:
        raise ValueError(f"`min_pixels` ({least}) is greater than `max_pixels` ({most}).")
    # A bound that was given overrides a default that contradicts it.
    most = most or max(default_size["longest_edge"], least or 0)
    return least or min(default_size["shortest_edge"], most), most


def requested_size(options: Mapping[str, Any], limits: MediaLimits) -> Size | None:
    """The size that `resized_width` and `resized_height` ask for."""
    if not (sides := {name: options[name] for name in ("resized_width", "resized_height") if name in options}):
        return None
    if len(sides) == 1:
        raise ValueError("Give both `resized_height` and `resized_width`, or neither.")
    require_positive(**sides)
    width, height = map(math.ceil, sides.values())
    limits.check("max_pixels", width * height, "the resized picture")
    return width, height


def squeeze_strip(height: int, width: int, cell: int) -> tuple[int, int]:
    """Bring a strip to the greatest aspect ratio that these models know, as ERNIE's publisher does."""
    if max(height, width) <= MAX_ASPECT_RATIO * min(height, width):
        return height, width
    short = max(1, round(min(height, width) / cell)) * cell
    return (short, short * MAX_ASPECT_RATIO) if height < width else (short * MAX_ASPECT_RATIO, short)


def fit_area(height: int, width: int, cell: int, least: int, most: int) -> tuple[int, int]:
    """Sides in whole cells, with an area between `least` and `most`. If both cannot hold, `most` does."""
    return cap_area(smart_resize(*squeeze_strip(height, width, cell), cell, least, most), cell, most)


def cap_area(size: tuple[int, int], cell: int, most: int) -> tuple[int, int]:
    """Shrink sides that are in whole cells to an area of at most `most`, or to one cell."""
    if math.prod(size) <= most:
        return size
    cells, scale = max(1, int(most) // cell**2), math.sqrt(most / math.prod(size))
    rows, columns = (min(cells, max(1, int(side * scale / cell))) for side in size)
    return rows * cell, columns * cell


def thicken(size: tuple[int, int], longest_edge: int) -> tuple[int, int]:
    """Widen a strip that would have no pixels left once its long side is `longest_edge`."""
    if min(size) * longest_edge > max(size):
        return size
    return (longest_edge, 2) if size[0] > size[1] else (2, longest_edge)
