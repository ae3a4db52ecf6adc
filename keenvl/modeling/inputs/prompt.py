"""Laying a prompt out: where each picture goes, each token's position, and which experts take it.

All of this is worked out once, on the host, so that no layer has to ask the device.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from math import prod

import numpy as np
import torch
from torch import Tensor

from keenvl.engine.cache import CONTENT, FIRST_FINGERPRINT, NEXT_POSITION, PADDING, UNKNOWN
from keenvl.engine.graphs import DecodeSession
from keenvl.modeling.vision.blocks import Grid

TEXT, IMAGE, VIDEO = range(3)  # the values of `mm_token_type_ids`
KIND_NAMES = {IMAGE: "image", VIDEO: "video"}

# A prompt's table is [B, T, FIELDS]. It begins with the two fields of the cache's ledger.
LEDGER, POSITIONS, IS_VISUAL, FEATURE, FIELDS = slice(0, 2), slice(2, 5), 5, 6, 7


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
        return replace(self, pixels=None if self.pixels is None else self.pixels.to(device))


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
class Prompt:
    table: np.ndarray
    placed: list[Placed]
    first_column: int = 0  # the tokens before it are in the cache and not in `table`
    features: Tensor | None = None  # [levels, tokens, H]; the table's FEATURE field indexes the tokens
    encode_from: int | None = None  # until the tower has run: the column at which the cache ends
    weights: int | None = None  # the model's `weights_stamp`, if the cache outlives the call
    session: DecodeSession | None = field(default=None, repr=False)

    @property
    def end_column(self) -> int:
        return self.first_column + self.table.shape[1]

    def window(self, column: int, rows: int, length: int, input_ids: Tensor | None) -> np.ndarray:
        """The table for `length` tokens from `column` on. Those past the prompt's end were generated, and are text."""
        table = self.table.repeat(rows // len(self.table), axis=0)  # beams
        inside = table[:, column - self.first_column :][:, :length]
        count = length - inside.shape[1]
        if not count:
            return inside
        if input_ids is None:
            raise ValueError("Embeddings were added to the prompt during generate: prompt tuning is not supported.")
        generated = np.zeros((rows, count, FIELDS), dtype=np.int64)
        positions = table[:, -1:, NEXT_POSITION] + max(0, column - self.end_column) + np.arange(count)
        generated[..., CONTENT] = input_ids[:, -count:].cpu().numpy()
        generated[..., NEXT_POSITION] = positions + 1
        generated[..., POSITIONS] = positions[..., None]
        generated[..., FEATURE] = -1
        return np.concatenate([inside, generated], axis=1)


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
    """The table of a prompt whose visuals are not yet encoded. Only the `spatial` ones get 3D positions.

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

    table = np.empty((*ids.shape, FIELDS), dtype=np.int64)
    # The same id is other content when other experts take it, as they do a delimiter that the model generated.
    table[..., CONTENT] = np.where(real, np.where(ids == UNKNOWN, UNKNOWN, ids + (is_visual << np.int64(32))), PADDING)
    table[..., NEXT_POSITION] = first_positions[:, None] + steps.cumsum(axis=1)
    table[..., POSITIONS] = (table[..., NEXT_POSITION] - steps)[..., None] + offsets
    table[..., IS_VISUAL] = is_visual
    table[..., FEATURE] = -1
    return table


def override_positions(table: np.ndarray, position_ids: Tensor) -> None:
    """Take the caller's positions: [B, T], [3, B, T], or [4, B, T] with the text positions first."""
    rows, length = table.shape[:2]
    given = position_ids.cpu().numpy()
    axes = given[None] if given.ndim == 2 else given[-3:]
    if axes.ndim != 3 or len(axes) == 2 or axes.shape[1] not in (1, rows) or axes.shape[2] < length:
        raise ValueError(f"position_ids must be [{rows}, {length}] or [3, {rows}, {length}], not {list(given.shape)}.")
    positions = np.moveaxis(axes[..., -length:], 0, -1)
    if (table[..., POSITIONS] != positions)[table[..., CONTENT] != PADDING].any():
        table[..., CONTENT] = np.where(table[..., CONTENT] == PADDING, PADDING, UNKNOWN)
    table[..., POSITIONS] = positions
    table[..., NEXT_POSITION] = np.maximum.accumulate(positions.max(axis=-1), axis=1) + 1


def _multipliers(count: int, device: torch.device) -> Tensor:
    mixed = torch.arange(1, count + 1, device=device) * 0x2545F4914F6CDD1D
    return (mixed ^ (mixed >> 29)) * 0x1CE4E5B9BF58476D | 1


def fingerprints(visuals: Sequence[Visual], dtype: torch.dtype) -> list[int]:
    """Checksums that tell a cached picture from another of the same size. They lie above every token id."""
    sums = []
    for pixels in pixels_of(visuals):
        values = pixels.detach().flatten(0, -2)
        by_column = _multipliers(values.shape[1], values.device)
        by_row = [(part.to(dtype).float().view(torch.int32) * by_column).sum(1) for part in values.split(8192)]
        sums.append((torch.cat(by_row) * _multipliers(len(values), values.device)).sum())
    totals = torch.stack([total.to(sums[0].device) for total in sums]).tolist() if sums else []
    hashes = [hash((total, visual.grid)) for total, visual in zip(totals, visuals, strict=True)]
    return [FIRST_FINGERPRINT + value % FIRST_FINGERPRINT for value in hashes]
