"""What ERNIE and Qwen share: packed patches with their grids, and positions in three dimensions."""

from collections.abc import Iterator
from math import prod
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from transformers.utils import can_return_tuple

from keenvl.modeling.backbone import Backbone
from keenvl.modeling.inputs.arguments import read_ids
from keenvl.modeling.inputs.masks import real_columns
from keenvl.modeling.inputs.prompt import IMAGE, TEXT, VIDEO, Visual, place, tabulate
from keenvl.modeling.model import VisionLanguageModel
from keenvl.modeling.vision.tower import Grid, TowerOutput


def _split_by_grid(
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


class GridBackbone(Backbone):
    arguments_by_kind: ClassVar = {
        IMAGE: ("pixel_values", "image_grid_thw"),
        VIDEO: ("pixel_values_videos", "video_grid_thw"),
    }
    rope_deltas = None  # Scripts reset transformers' own. Here a cache holds its positions.

    def blocks_of(self, frames: int, rows: int, columns: int) -> tuple[Grid, ...]:
        """The runs of placeholders for so many frames of so many tokens."""
        raise NotImplementedError

    def find_visuals(self, **given: Any) -> list[Visual]:
        merge = self.config.vision_config.spatial_merge_size
        return [
            Visual(kind, pixels, grid, self.blocks_of(grid[0], grid[1] // merge, grid[2] // merge))
            for kind, (pixels_name, grid_name) in self.arguments_by_kind.items()
            for pixels, grid in _split_by_grid(given.get(pixels_name), given.get(grid_name), grid_name, merge)
        ]

    @can_return_tuple
    def get_video_features(self, *args: Any, **kwargs: Any) -> TowerOutput:
        """Takes `pixel_values_videos` and `video_grid_thw`."""
        return self._features(self.arguments_by_kind[VIDEO], args, kwargs)

    def get_rope_index(
        self,
        input_ids: Tensor,
        mm_token_type_ids: Tensor | None = None,
        image_grid_thw: Tensor | None = None,
        video_grid_thw: Tensor | None = None,
        attention_mask: Tensor | None = None,
        **unused: object,
    ) -> tuple[Tensor, Tensor]:
        """`position_ids` [3, B, T], and [B, 1] by how much a row's next position exceeds its count of tokens."""
        ids = read_ids(input_ids, self.vocabulary)
        real = real_columns(attention_mask, *ids.shape)
        kinds = self.token_kinds(ids) if mm_token_type_ids is None else mm_token_type_ids.cpu().numpy()
        visuals = self.find_visuals(image_grid_thw=image_grid_thw, video_grid_thw=video_grid_thw)
        placed = place(visuals, np.where(real, kinds, TEXT), self.placeholder_advice)
        tokens = tabulate(ids, real, np.zeros_like(real), placed, np.zeros(len(ids), dtype=np.int64))
        positions = np.moveaxis(tokens["position"], -1, 0) * real
        deltas = tokens["next_position"][:, -1:] - real.sum(axis=1, keepdims=True)
        return torch.from_numpy(positions).to(input_ids).contiguous(), torch.from_numpy(deltas).to(input_ids)


class GridModel(VisionLanguageModel):
    model: GridBackbone
    input_modalities = ("image", "video", "text")

    def get_video_features(self, *args: Any, **kwargs: Any) -> TowerOutput:
        return self.model.get_video_features(*args, **kwargs)
