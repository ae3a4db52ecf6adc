"""A token as the decoder takes it. Two runs of equal records have equal keys and values."""

import hashlib

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from keenvl.engine.read_ahead import side_by_side

TOKEN = np.dtype(
    [
        ("id", np.int64),
        ("position", np.int64, 3),  # time, height and width; all equal for text
        ("next_position", np.int64),  # that text would take after it
        ("is_visual", np.int64),  # it takes the vision experts
        ("ahead", np.int64),  # how many later tokens it sees, in the layers where a picture attends both ways
        ("picture", np.int64),  # the words of its picture's digest, in turn; 0 for text
    ]
)
PADDING, UNKNOWN = -1, -2  # in place of an id. The second is a token given as an embedding
_SLICE_BYTES = 2**21


def text_tokens(ids: ArrayLike, positions: ArrayLike) -> np.ndarray:
    """Generated tokens, which are text whatever their ids."""
    positions = np.asarray(positions)
    tokens = np.zeros(positions.shape, TOKEN)
    tokens["id"], tokens["position"], tokens["next_position"] = ids, positions[..., None], positions + 1
    return tokens


def digest_of(pixels: Tensor, *facts: object) -> bytes:
    """SHA-256 of a tensor, taken by slices on several cores: on one, a page takes as long as its prefill."""
    data = pixels.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data
    slices = [data[start : start + _SLICE_BYTES] for start in range(0, len(data), _SLICE_BYTES)]
    hashes = side_by_side("digest", hashlib.sha256, slices)
    header = repr((tuple(pixels.shape), pixels.dtype, *facts)).encode()
    return hashlib.sha256(b"".join([header, *(part.digest() for part in hashes)])).digest()


def picture_words(digest: bytes, count: int) -> np.ndarray:
    """The "picture" field of a picture's `count` tokens."""
    return (np.frombuffer(digest, np.int64) | 1)[np.arange(count) % 4]
