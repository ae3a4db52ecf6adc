"""Laying a prompt out: where each picture goes, each token's position, and which experts take it.

All of this is worked out once, on the host, so that no layer has to ask the device.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from keenvl.engine.tokens import PADDING, TOKEN, digest_of, picture_words, text_tokens
from keenvl.kernels.operands import upload_meanwhile
from keenvl.modeling.vision.tower import Grid

TEXT, IMAGE, VIDEO, AUDIO = range(4)  # the values of `mm_token_type_ids`
KIND_NAMES = {IMAGE: "image", VIDEO: "video", AUDIO: "audio"}


@dataclass(frozen=True)
class Visual:
    """A picture, a tile or a video. A sound is one too, with its spectrogram for pixels."""

    kind: int
    pixels: Tensor | None  # None when it comes as `features`, or `inputs_embeds` holds those
    grid: Grid  # of patches
    blocks: tuple[Grid, ...]  # of tokens; each block is one unbroken run of placeholders
    features: Tensor | None = None  # [levels, tokens, H], from `mm_encoder_outputs`
    row: int = 0  # of the pixel values, where those have rows of tiles

    @classmethod
    def blank(cls, merge: int, *shape: int) -> "Visual":
        """A picture of one token, whose pixel values have `shape`."""
        return cls(IMAGE, torch.zeros(shape), (1, merge, merge), ((1, 1, 1),))

    @property
    def tokens(self) -> int:
        return sum(map(prod, self.blocks))

    @property
    def has_content(self) -> bool:
        return self.pixels is not None or self.features is not None

    def on(self, device: torch.device) -> "Visual":
        if self.pixels is None:
            return self
        if self.pixels.is_cpu and device.type == "cuda" and not self.pixels.requires_grad:
            return replace(self, pixels=upload_meanwhile(self.pixels.contiguous(), device))
        return replace(self, pixels=self.pixels.to(device))

    def digest(self) -> bytes:
        content = self.features if self.pixels is None else self.pixels
        assert content is not None
        return digest_of(content, self.kind, self.grid)


def pixels_of(visuals: Sequence[Visual]) -> list[Tensor]:
    return [visual.pixels for visual in visuals if visual.pixels is not None]


def levels_of(encoded: Any) -> Tensor:
    """A tower's output as [levels, tokens, H], whether or not its features are divided by picture."""
    if isinstance(encoded, Tensor):
        return encoded.flatten(0, -2)[None]
    levels = encoded["pooler_output"], *(encoded.get("deepstack_features") or ())
    first, *others = (it.flatten(0, -2) if isinstance(it, Tensor) else torch.cat(list(it)) for it in levels)
    return torch.stack([first, *(level.to(first.device) for level in others)]) if others else first[None]


def with_features(visuals: Sequence[Visual], encoded: Mapping[str, Any], kinds: np.ndarray) -> list[Visual]:
    """Give the visuals their share of `mm_encoder_outputs`. Without grids, each run of placeholders is a visual."""
    result = []
    for kind, name in KIND_NAMES.items():
        own = [visual for visual in visuals if visual.kind == kind]
        if encoded.get(name) is None:
            result += own
            continue
        if not own:
            edges = np.flatnonzero(np.diff(np.pad(kinds == kind, ((0, 0), (1, 1))).ravel()))
            own = [Visual(kind, None, (1, 1, length), ((1, 1, length),)) for length in np.diff(edges)[::2].tolist()]
        levels, counts = levels_of(encoded[name]), [visual.tokens for visual in own]
        if levels.shape[1] != sum(counts):
            raise ValueError(
                f"mm_encoder_outputs has {levels.shape[1]} {name} features, and the prompt has room for {sum(counts)}."
            )
        result += [replace(it, features=part) for it, part in zip(own, levels.split(counts, dim=1), strict=True)]
    return result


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
class PromptLayout:
    """A prompt's padded rows."""

    tokens: np.ndarray  # TOKEN [B, T]
    placed: list[Placed]
    first_column: int = 0  # the tokens before it are in the cache and not in `tokens`
    features: Tensor | None = None  # [levels, tokens, H]
    encode_from: int | None = None  # until the tower has run: the column at which the cache ends
    weights: Hashable = None  # the model's version, if the cache outlives the call
    media: Mapping[str, Any] = field(default_factory=dict, repr=False)  # `generate`'s arguments, for an assistant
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

    def number_features(self, from_column: int) -> list[Visual]:
        """The visuals that reach `from_column`, whose features, end to end, `feature` now counts."""
        needed = [item for item in self.placed if self.first_column + item.columns[-1] >= from_column]
        offset, self.encode_from = 0, None
        for item in needed:
            self.feature[item.row, item.columns] = offset + np.arange(len(item.columns))
            offset += len(item.columns)
        return [item.visual for item in needed]

    def window(self, column: int, rows: int, length: int, input_ids: Tensor | None) -> tuple[np.ndarray, np.ndarray]:
        """`tokens` and `feature` for `length` columns from `column` on. Those past the prompt's end were generated."""
        start, copies = column - self.first_column, rows // len(self.tokens)  # beams repeat the rows
        tokens, feature = (it[:, start : start + length].repeat(copies, axis=0) for it in (self.tokens, self.feature))
        if not (count := length - tokens.shape[1]):
            return tokens, feature
        assert input_ids is not None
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


def tokens_ahead(in_picture: np.ndarray) -> np.ndarray:
    """For each token of [B, T], how many more follow it in its run of picture tokens."""
    columns = np.arange(in_picture.shape[1])
    next_text = np.minimum.accumulate(np.where(in_picture, len(columns), columns)[:, ::-1], axis=1)[:, ::-1]
    return np.where(in_picture, next_text - columns - 1, 0)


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
