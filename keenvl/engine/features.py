"""Pictures' features: each is encoded once, however many requests or chunks need it."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence

import numpy as np
import torch
from torch import Tensor

from keenvl.engine.model import Model, Picture
from keenvl.engine.scheduler import Chunk


class FeatureCache:
    def __init__(self, most_bytes: int) -> None:
        self._most_bytes, self._bytes = most_bytes, 0
        self._features: OrderedDict[Hashable, Tensor] = OrderedDict()  # the least recently used first

    def clear(self) -> None:
        self._features, self._bytes = OrderedDict(), 0

    def gather(self, chunks: Sequence[Chunk], model: Model, weights: Hashable) -> tuple[Tensor, np.ndarray] | None:
        """The features [levels, tokens, H] that a step takes, and each token's index in them or -1."""
        pieces, offset = [], 0
        for request, count, draft in chunks:
            if (start := request.computed) < request.prompt_length:
                for picture in request.prompt.pictures:
                    first, stop = picture.columns.searchsorted([start, start + count])
                    if first < stop:
                        pieces.append((request, picture, slice(first, stop), offset - start))
            offset += count + len(draft)
        if not pieces:
            return None

        held = (entry for chunk in chunks for entry in chunk.request.features.items())
        found = {digest: features for digest, (made_with, features) in held if made_with == weights}
        missing = {picture.digest: picture for _, picture, _, _ in pieces if picture.digest not in found}
        found |= self._fetch(missing, model, weights)
        for request, picture, own, _ in pieces:  # the cache may drop a long video before its next chunk
            if own.stop < len(picture.columns):
                request.features[picture.digest] = weights, found[picture.digest]
            else:
                request.features.pop(picture.digest, None)

        tokens = np.concatenate([picture.columns[own] + shift for _, picture, own, shift in pieces])
        index = np.full(offset, -1)
        index[tokens] = np.arange(len(tokens))
        parts = [found[picture.digest][:, own] for _, picture, own, _ in pieces]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1), index

    def _fetch(self, pictures: dict[bytes, Picture], model: Model, weights: Hashable) -> dict[bytes, Tensor]:
        keys = {digest: (weights, model.adapter, digest) for digest in pictures}
        if unseen := [picture for digest, picture in pictures.items() if keys[digest] not in self._features]:
            encoded = model.encode([picture.visual for picture in unseen])
            for picture, features in zip(unseen, encoded.split([len(it.columns) for it in unseen], 1), strict=True):
                self._features[keys[picture.digest]] = features if len(unseen) == 1 else features.clone()
                self._bytes += features.nbytes
        found = {digest: self._features[key] for digest, key in keys.items()}
        for key in keys.values():
            self._features.move_to_end(key)
        while self._bytes > self._most_bytes:
            self._bytes -= self._features.popitem(last=False)[1].nbytes
        return found
