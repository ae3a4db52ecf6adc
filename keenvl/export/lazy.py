"""Tensors that are read and transformed a few rows at a time, so that none has to fit in memory."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch

Transform = Callable[[torch.Tensor], torch.Tensor]

# 16 MiB of float32. Reading, merging and quantising hold a handful of such chunks at once.
CHUNK_ELEMENTS = 1 << 22


@dataclass(frozen=True, eq=False)
class LazyTensor:
    """A shape, and a way to compute any range of the first axis: the rows of a matrix, the experts of a stack."""

    shape: tuple[int, ...]
    read: Callable[[int, int], torch.Tensor]
    dtype: str = "F32"
    """F32 for any unquantised float, which `read` converts. Otherwise safetensors' name, and `read` gives bytes."""

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "LazyTensor":
        return cls(tuple(tensor.shape), lambda start, stop: tensor[start:stop])

    def __len__(self) -> int:
        return self.shape[0]

    def whole(self) -> torch.Tensor:
        return self.read(0, len(self))

    def chunks(self) -> Iterator[torch.Tensor]:
        step = max(1, CHUNK_ELEMENTS // math.prod(self.shape[1:]))
        for start in range(0, len(self), step):
            yield self.read(start, min(start + step, len(self)))

    def map(self, transform: Transform) -> "LazyTensor":
        """Apply a transform that needs all the rows. It runs once per chunk, so keep it for small tensors."""
        return self._mapped(transform, lambda start, stop: transform(self.whole())[start:stop])

    def map_rows(self, transform: Transform) -> "LazyTensor":
        """Apply a transform that treats each row by itself."""
        return self._mapped(transform, lambda start, stop: transform(self.read(start, stop)))

    def first(self, rows: int) -> "LazyTensor":
        return LazyTensor((min(rows, len(self)), *self.shape[1:]), self.read, self.dtype)

    def skip(self, rows: int) -> "LazyTensor":
        shape = (len(self) - rows, *self.shape[1:])
        return LazyTensor(shape, lambda start, stop: self.read(rows + start, rows + stop), self.dtype)

    def equals(self, other: "LazyTensor") -> bool:
        return self is other or (self.shape == other.shape and all(map(torch.equal, self.chunks(), other.chunks())))

    def _mapped(self, transform: Transform, read: Callable[[int, int], torch.Tensor]) -> "LazyTensor":
        return LazyTensor(tuple(transform(torch.empty(self.shape, device="meta")).shape), read, self.dtype)


def concatenate(parts: Sequence[LazyTensor]) -> LazyTensor:
    ends = list(accumulate(map(len, parts)))

    def read(start: int, stop: int) -> torch.Tensor:
        spans = ((part, end - len(part), end) for part, end in zip(parts, ends, strict=True))
        return torch.cat(
            [
                part.read(max(start, begin) - begin, min(stop, end) - begin)
                for part, begin, end in spans
                if begin < stop and start < end
            ]
        )

    return LazyTensor((ends[-1], *parts[0].shape[1:]), read, parts[0].dtype)


def stack(parts: Sequence[LazyTensor]) -> LazyTensor:
    def read(start: int, stop: int) -> torch.Tensor:
        return torch.stack([part.whole() for part in parts[start:stop]])

    return LazyTensor((len(parts), *parts[0].shape), read, parts[0].dtype)
