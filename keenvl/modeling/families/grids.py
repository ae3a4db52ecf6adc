"""Reading the packed patches and grids that ERNIE's and Qwen's processors give."""

from collections.abc import Iterator
from math import prod

from torch import Tensor

from keenvl.modeling.vision.blocks import Grid

GRID_ARGUMENTS = ("pixel_values", "image_grid_thw", "pixel_values_videos", "video_grid_thw")


def split_by_grid(
    pixels: Tensor | None, grid_thw: Tensor | None, grid_name: str, merge: int
) -> Iterator[tuple[Tensor | None, Grid]]:
    if grid_thw is None:
        if pixels is not None:
            raise ValueError(f"Pixel values were given without {grid_name}. Pass the processor's whole output.")
        return
    grids = [(frames, rows, columns) for frames, rows, columns in grid_thw.tolist()]
    if any(min(grid) < 1 or grid[1] % merge or grid[2] % merge for grid in grids):
        raise ValueError(f"The sides in {grid_name} must be positive multiples of {merge}, and it is {grids}.")
    sizes = [prod(grid) for grid in grids]
    if pixels is None:
        yield from ((None, grid) for grid in grids)
        return
    if pixels.ndim != 2 or len(pixels) != sum(sizes):
        raise ValueError(f"{grid_name} describes {sum(sizes)} patches, and the pixel values are {list(pixels.shape)}.")
    yield from zip(pixels.split(sizes), grids, strict=True)
