"""Laying a prompt out: where each picture goes, each token's position, and which experts take it.

All of this is worked out once, on the host, so that no layer has to ask the device.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from keenvl.engine.tokens import PADDING, TOKEN, digest_of, picture_words, text_tokens
from keenvl.kernels.operands import upload_meanwhile
from keenvl.modeling.vision.blocks import Grid

TEXT, IMAGE, VIDEO = range(3)  # the values of `mm_token_type_ids`
KIND_NAMES = {IMAGE: "image", VIDEO: "video"}


@dataclass(frozen=True)
class Visual:
    """A picture, a tile or a video."""

    kind: int
    pixels: Tensor | None  # None when `inputs_embeds` already holds its features
    grid: Grid  # of patches
    blocks: tuple[Grid, ...]  # of tokens; each block is one unbroken run of placeholders

    @classmethod
    def blank(cls, merge: int, *shape: int) -> "Visual":
        """A picture of one token, whose pixel values have `shape`."""
        return cls(IMAGE, torch.zeros(shape), (1, merge, merge), ((1, 1, 1),))

    @property
    def tokens(self) -> int:
        return sum(map(prod, self.blocks))

    def on(self, device: torch.device) -> "Visual":
        if self.pixels is None:
            return self
        if self.pixels.is_cpu and device.type == "cuda" and not self.pixels.requires_grad:
            return replace(self, pixels=upload_meanwhile(self.pixels.contiguous(), device))
        return replace(self, pixels=self.pixels.to(device))

    def digest(self) -> bytes:
        assert self.pixels is not None
        return digest_of(self.pixels, self.kind, self.grid)


def pixels_of(visuals: Sequence[Visual]) -> list[Tensor]:
    return [visual.pixels for visual in visuals if visual.pixels is not None]


def in_chunks(visuals: Sequence[Visual], budget: int, frames_per_token: int) -> list[list[Visual]]:
    """Groups of at most `budget` patches, or of one picture that has more. A long video is cut between its tokens."""
    chunks: list[list[Visual]] = []
    room = 0
    for piece in (piece for visual in visuals for piece in _pieces(visual, budget, frames_per_token)):
        if prod(piece.grid) > room:
            chunks.append([])
            room = budget
        chunks[-1].append(piece)
        room -= prod(piece.grid)
    return chunks


def _pieces(visual: Visual, budget: int, frames_per_token: int) -> Iterator[Visual]:
    frames, rows, columns = visual.grid
    step = max(1, budget // (rows * columns * frames_per_token)) * frames_per_token
    if frames <= step:
        yield visual
        return
    assert visual.pixels is not None
    for pixels in visual.pixels.split(step * rows * columns):
        yield replace(visual, pixels=pixels, grid=(len(pixels) // (rows * columns), rows, columns))


@dataclass(frozen=True)
class Placed:
    visual: Visual
    row: int
    columns: np.ndarray


@dataclass
class Layout:
    """A prompt's padded rows."""

    tokens: np.ndarray  # TOKEN [B, T]
    placed: list[Placed]
    first_column: int = 0  # the tokens before it are in the cache and not in `tokens`
    features: Tensor | None = None  # [levels, tokens, H]
    encode_from: int | None = None  # until the tower has run: the column at which the cache ends
    weights: Hashable = None  # the model's version, if the cache outlives the call
    session: Any = field(default=None, repr=False)  # `generate`'s, if its passes can take the runner

    def __post_init__(self) -> None:
        self.feature = np.full(self.tokens.shape, -1)  # each token's index in `features`

    @property
    def end_column(self) -> int:
        return self.first_column + self.tokens.shape[1]

    def identify_pictures(self) -> list[bytes]:
        """Put each visual's digest in its tokens, so that a cache can tell it from another, and return the digests."""
        digests = [item.visual.digest() for item in self.placed]
        for item, digest in zip(self.placed, digests, strict=True):
            self.tokens["picture"][item.row, item.columns] = picture_words(digest, len(item.columns))
        return digests

    def window(self, column: int, rows: int, length: int, input_ids: Tensor | None) -> tuple[np.ndarray, np.ndarray]:
        """`tokens` and `feature` for `length` columns from `column` on. Those past the prompt's end were generated."""
        start, copies = column - self.first_column, rows // len(self.tokens)  # beams repeat the rows
        tokens, feature = (it[:, start : start + length].repeat(copies, axis=0) for it in (self.tokens, self.feature))
        if not (count := length - tokens.shape[1]):
            return tokens, feature
        if input_ids is None:
            raise ValueError("Embeddings were added to the prompt during generate: prompt tuning is not supported.")
        first = self.tokens["next_position"][:, -1:].repeat(copies, axis=0) + max(0, column - self.end_column)
        generated = text_tokens(input_ids[:, -count:].cpu().numpy(), first + np.arange(count))
        return np.concatenate([tokens, generated], axis=1), np.pad(feature, ((0, 0), (0, count)), constant_values=-1)


def place(visuals: Sequence[Visual], kinds: np.ndarray, advice: str) -> list[Placed]:
    """Hand the placeholders out to the visuals of their kind, in reading order."""
    placed = []
    for kind, name in KIND_NAMES.items():
        places, ours = np.flatnonzero(kinds == kind), [visual for visual in visuals if visual.kind == kind]
        needed = sum(visual.tokens for visual in ours)
        if len(places) != needed:
            raise ValueError(
                f"The prompt has {len(places)} {name} placeholders, but the {len(ours)} {name}s given need {needed}. "
                f"Pass the processor's whole output, and do not truncate it. {advice}".strip()
            )
        for number, visual in enumerate(ours, start=1):
            own, places = places[: visual.tokens], places[visual.tokens :]
            rows, columns = np.divmod(own, kinds.shape[1])
            blocks = np.split(columns, np.cumsum([prod(block) for block in visual.blocks])[:-1])
            if rows[0] != rows[-1] or any(block[-1] - block[0] != len(block) - 1 for block in blocks):
                raise ValueError(f"Other tokens break up the placeholders of {name} {number}. {advice}".strip())
            placed.append(Placed(visual, int(rows[0]), columns))
    return placed


def tabulate(
    ids: np.ndarray, real: np.ndarray, is_visual: np.ndarray, spatial: Sequence[Placed], first_positions: np.ndarray
) -> np.ndarray:
    """The tokens of a prompt. Only the `spatial` visuals get 3D positions.

    A block's tokens count time, rows and columns from one start, and the text after it resumes past the largest.
    """
    steps = real.astype(np.int64)
    offsets = np.zeros((*ids.shape, 3), dtype=np.int64)
    for item in spatial:
        columns = item.columns
        for block in item.visual.blocks:
            own, columns = columns[: prod(block)], columns[prod(block) :]
            offsets[item.row, own] = np.indices(block).reshape(3, -1).T
            steps[item.row, own] = 0
            steps[item.row, own[-1]] = max(block)

    tokens = np.zeros(ids.shape, TOKEN)
    tokens["id"], tokens["is_visual"] = np.where(real, ids, PADDING), is_visual
    tokens["next_position"] = first_positions[:, None] + steps.cumsum(axis=1)
    tokens["position"] = (tokens["next_position"] - steps)[..., None] + offsets
    return tokens


def override_positions(tokens: np.ndarray, position_ids: Tensor) -> None:
    """Take the caller's positions: [B, T], [3, B, T], or [4, B, T] with the text positions first."""
    rows, length = tokens.shape
    given = position_ids.cpu().numpy()
    axes = given[None] if given.ndim == 2 else given[-3:]
    if axes.ndim != 3 or len(axes) == 2 or axes.shape[1] not in (1, rows) or axes.shape[2] < length:
        raise ValueError(f"position_ids must be [{rows}, {length}] or [3, {rows}, {length}], not {list(given.shape)}.")
    positions = np.moveaxis(axes[..., -length:], 0, -1)
    tokens["position"] = positions
    tokens["next_position"] = np.maximum.accumulate(positions.max(axis=-1), axis=1) + 1
