"""What the ranks of a split model do together outside its layers."""

import contextlib
import functools
import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import torch
from torch import Tensor, distributed

from keenvl.modeling.inputs.prompt import Layout, Visual, in_chunks


def divide(visuals: Sequence[Visual], ranks: int, frames_per_token: int) -> list[list[Visual]]:
    """For each rank a run of `visuals`, perhaps empty, of about equal patches. A video may be cut between tokens."""
    total = sum(prod(visual.grid) for visual in visuals)
    runs: list[list[Visual]] = [[] for _ in range(ranks)]
    before = 0
    for chunk in in_chunks(visuals, -(-total // ranks), frames_per_token):
        for piece in chunk:
            patches = prod(piece.grid)
            runs[(before + patches // 2) * ranks // total].append(piece)
            before += patches
    return runs


@dataclass(frozen=True)
class Peers:
    """Every rank must make the same calls, in the same order."""

    mesh: Any
    device: torch.device  # this rank's, which need not be the calling thread's current one

    @functools.cached_property
    def rank(self) -> int:
        return self.mesh.get_local_rank()

    def gather(self, *numbers: int) -> list[list[int]]:
        """Each rank's `numbers`."""
        table = torch.zeros((self.mesh.size(), len(numbers)), dtype=torch.int64, device=self.device)
        table[self.rank] = torch.tensor(numbers)
        return self.add_up(table).tolist()

    def add_up(self, partial: Tensor) -> Tensor:
        distributed.all_reduce(partial, group=self.mesh.get_group())
        return partial

    def _copy_from(self, rank: int, tensor: Tensor) -> Tensor:
        distributed.broadcast(tensor, group=self.mesh.get_group(), group_src=rank)
        return tensor

    def require_same(self, prompt: Layout) -> None:
        """The layers add up the ranks' results, so different prompts would give nonsense or wait for ever."""
        content = [prompt.tokens.tobytes(), *(item.visual.digest() for item in prompt.placed)]
        digest = hashlib.sha256(b"".join(content)).digest()
        marks = self.gather(prompt.first_column, int.from_bytes(digest[:8], signed=True))
        if others := [rank for rank, mark in enumerate(marks) if mark != marks[0]]:
            raise ValueError(
                f"Rank {others[0]} was given other tokens or pictures than rank 0. The ranks of a split model work on "
                "one batch together: pass each the same input, or load a whole model on each."
            )

    def encode(
        self, visuals: Sequence[Visual], encode_here: Callable[[Sequence[Visual]], Tensor], like: Tensor, frames: int
    ) -> Tensor:
        """The features [levels, tokens, H] of all `visuals`, of which this rank encodes only its own run."""
        features, shape = like, (0, 0, 0)
        try:
            if own := divide(visuals, self.mesh.size(), frames)[self.rank]:
                shape = (-1, -1, -1)
                features = encode_here(own).to(like).contiguous()
                shape = (features.shape[0], features.shape[1], features.shape[2])
        finally:  # the others must hear of a failure too
            shapes = self.gather(*shape)
        if failed := [rank for rank, sides in enumerate(shapes) if sides[0] < 0]:
            raise RuntimeError(f"Rank {failed[0]} could not encode its pictures. Its own error has the cause.")
        runs = [
            self._copy_from(rank, features if rank == self.rank else like.new_empty(sides))
            for rank, sides in enumerate(shapes)
            if sides[0]
        ]
        return torch.cat(runs, dim=1)

    @contextlib.contextmanager
    def drawing_alike(self) -> Iterator[None]:
        """Every rank draws rank 0's random numbers. Afterwards, the others go on with their own."""
        on_cpu = self.device.type == "cpu"
        generator: Any = torch if on_cpu else torch.get_device_module(self.device)
        place = () if on_cpu else (self.device,)
        own = generator.get_rng_state(*place)
        generator.set_rng_state(self._copy_from(0, own.to(self.device, copy=True)).cpu(), *place)
        try:
            yield
        finally:
            if self.rank:
                generator.set_rng_state(own, *place)
