"""What the ranks of a split model do together outside its layers, when each has called `forward` or `generate`."""

import contextlib
import hashlib
from collections.abc import Callable, Iterator, Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from keenvl.engine.peers import Peers, other_input
from keenvl.modeling.inputs.prompt import PromptLayout, Visual, in_chunks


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


def require_same(peers: Peers, prompt: PromptLayout) -> None:
    """The layers add up the ranks' results, so different prompts would give nonsense or wait for ever."""
    content = [prompt.tokens.tobytes(), *(item.visual.digest() for item in prompt.placed)]
    digest = hashlib.sha256(b"".join(content)).digest()
    marks = peers.gather(prompt.first_column, int.from_bytes(digest[:8], signed=True))
    if others := [rank for rank, mark in enumerate(marks) if mark != marks[0]]:
        raise ValueError(other_input(others[0]))


def encode_together(
    peers: Peers,
    visuals: Sequence[Visual],
    encode_here: Callable[[Sequence[Visual]], Tensor],
    like: Tensor,
    frames: int,
) -> Tensor:
    """The features [levels, tokens, H] of all `visuals`, of which this rank encodes only its own run."""
    features, shape = like, (0, 0, 0)
    try:
        if own := divide(visuals, peers.size, frames)[peers.rank]:
            shape = (-1, -1, -1)
            features = encode_here(own).to(like).contiguous()
            shape = (features.shape[0], features.shape[1], features.shape[2])
    finally:  # the others must hear of a failure too
        shapes = peers.gather(*shape)
    if failed := [rank for rank, sides in enumerate(shapes) if sides[0] < 0]:
        raise RuntimeError(f"Rank {failed[0]} could not encode its pictures. Its own error has the cause.")
    runs = [
        peers.copy_from(rank, features if rank == peers.rank else like.new_empty(sides))
        for rank, sides in enumerate(shapes)
        if sides[0]
    ]
    return torch.cat(runs, dim=1)


@contextlib.contextmanager
def drawing_alike(peers: Peers) -> Iterator[None]:
    """Every rank draws rank 0's random numbers. Afterwards, the others go on with their own."""
    generators: list[tuple[Any, tuple[torch.device, ...]]] = [(torch, ())]  # which draws if `input_ids` are on the CPU
    if peers.device.type != "cpu":
        generators.append((torch.get_device_module(peers.device), (peers.device,)))
    with contextlib.ExitStack() as afterwards:
        for generator, place in generators:
            own = generator.get_rng_state(*place)
            generator.set_rng_state(peers.copy_from(0, own.to(peers.device, copy=True)).cpu(), *place)
            if peers.rank:
                afterwards.callback(generator.set_rng_state, own, *place)
        yield
