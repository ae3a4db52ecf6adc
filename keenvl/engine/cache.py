"""The KV cache: layers that grow in place inside transformers' `Cache`, and a ledger of what they hold."""

from collections.abc import Callable

import torch
from torch import Tensor
from transformers.cache_utils import Cache, CacheLayerMixin, DynamicLayer, StaticLayer

# A ledger entry is a column's content, and the position that the token after it takes. Content is a token id, a
# picture's fingerprint, or one of these.
CONTENT, NEXT_POSITION = range(2)
PADDING, UNKNOWN = -1, -2
FIRST_FINGERPRINT = 2**62
SPARE_COLUMNS = 256


class KVLayer(CacheLayerMixin):
    """One layer's keys and values in a buffer [B, capacity, 2, G, D].

    With tokens outermost, a row's address is all that the decode kernel needs to know of the buffer.
    """

    is_sliding = False
    is_croppable = True
    supports_early_init = False

    def __init__(self) -> None:
        self.buffer = torch.empty(0)
        self.length = 0

    @property
    def is_initialized(self) -> bool:
        return self.buffer.ndim > 1

    @property
    def keys(self) -> Tensor | None:
        return self.buffer[:, : self.length, 0].transpose(1, 2) if self.is_initialized else None

    @property
    def values(self) -> Tensor | None:
        return self.buffer[:, : self.length, 1].transpose(1, 2) if self.is_initialized else None

    def extend(self, count: int, fresh: bool = False) -> None:
        """Take `count` more columns, for the caller to fill."""
        needed = self.length + count
        if fresh or needed > self.buffer.shape[1]:
            rows, _, *token = self.buffer.shape
            grown = self.buffer.new_empty((rows, needed + max(SPARE_COLUMNS, self.length // 4), *token))
            if self.length:
                grown[:, : self.length] = self.buffer[:, : self.length]
            self.buffer = grown
        self.length = needed

    def make_room(self, key: Tensor, rows: int, count: int) -> int:
        """Take `count` more columns for heads like `key` [..., G, D], and return the first."""
        past = self.length
        if not past:
            self.buffer, self.length = key.new_empty((rows, count + SPARE_COLUMNS, 2, *key.shape[-2:])), count
            return 0
        if self.buffer.dtype != key.dtype or self.buffer.device != key.device:
            raise ValueError(
                f"The cache is {self.buffer.dtype} on {self.buffer.device}, and the model {key.dtype} on {key.device}."
            )
        if len(self.buffer) != rows:
            raise ValueError(f"The cache holds {len(self.buffer)} rows, and the input has {rows}.")
        # Autograd may still need the old buffer, and one made in inference mode cannot be written outside it.
        self.extend(count, fresh=self.buffer.requires_grad or self.is_read_only)
        return past

    def append(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Add [B, T, G, D], and return all keys and values."""
        past = self.make_room(key, *key.shape[:2])
        self.buffer[:, past : self.length, 0] = key
        self.buffer[:, past : self.length, 1] = value
        return self.contents()

    def contents(self) -> tuple[Tensor, Tensor]:
        """The keys and the values, each [B, L, G, D]."""
        filled = self.buffer.narrow(1, 0, self.length)
        return filled.select(2, 0), filled.select(2, 1)

    @property
    def is_read_only(self) -> bool:
        return self.buffer.is_inference() and not torch.is_inference_mode_enabled()

    def rearrange(self, change: Callable[[Tensor, int], Tensor]) -> None:
        """Replace the contents with `change(contents [B, columns, ...], the value that pads them)`."""
        if self.length:
            self.buffer = change(self.buffer, 0)

    # transformers' interface

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """Nothing to do: `make_room` allocates."""

    def update(self, key_states: Tensor, value_states: Tensor, *args: object, **kwargs: object) -> tuple[Tensor, ...]:
        raise TypeError("This cache belongs to a keenvl model, and another model cannot add to it.")

    def get_seq_length(self) -> int:
        return self.length

    def get_max_length(self) -> int:
        return -1

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.length + query_length, 0

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise ValueError(f"crop takes the count of tokens to remove as a negative number, not {tokens_to_remove}.")
        self.length = max(0, self.length + int(tokens_to_remove))

    def reset(self) -> None:
        self.buffer, self.length = torch.empty(0), 0

    def batch_select_indices(self, indices: Tensor) -> None:
        self.rearrange(lambda rows, _: rows[torch.as_tensor(indices, device=rows.device)])

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.rearrange(lambda rows, _: rows.repeat_interleave(repeats, dim=0))


class FirstLayer(KVLayer):
    """Also keeps the ledger, which thereby follows every crop, copy and reordering of the cache."""

    def __init__(self) -> None:
        super().__init__()
        self._entries = torch.empty((0, 0, 2), dtype=torch.int64, device="cpu")
        self._decoded: list[Tensor] = []
        self.weights: int | None = None  # the `weights_stamp` of the model that began it

    @property
    def ledger(self) -> Tensor:
        """[B, L, 2], on the host."""
        if self._decoded:
            tokens = torch.cat(self._decoded, dim=1).cpu()
            following = self._entries[:, -1:, NEXT_POSITION] + torch.arange(1, tokens.shape[1] + 1)
            self._entries = torch.cat([self._entries, torch.stack([tokens, following], dim=-1)], dim=1)
            self._decoded = []
        return self._entries

    def record(self, entries: Tensor, past: int) -> None:
        self._entries = torch.cat([self.ledger[:, :past], entries], dim=1) if past else entries
        self._decoded = []

    def record_decoded(self, tokens: Tensor) -> None:
        """Note text tokens [B, 1] without waiting for their values."""
        self._decoded.append(tokens)

    def rearrange(self, change: Callable[[Tensor, int], Tensor]) -> None:
        if self.length:
            self._entries = change(self.ledger, PADDING)
        super().rearrange(change)

    def crop(self, tokens_to_remove: int) -> None:
        super().crop(tokens_to_remove)
        if tokens_to_remove:
            self._entries = self.ledger[:, : self.length]


def adopt(cache: Cache, depth: int) -> list[KVLayer]:
    """Give an empty cache our layers, in place, so that the caller's own object goes on holding the request."""
    if not (cache.layers and isinstance(cache.layers[0], FirstLayer)):
        if cache.offloading or any(type(layer) not in (DynamicLayer, StaticLayer) for layer in cache.layers):
            raise ValueError("Offloaded, quantised and sliding caches are not supported: use a plain DynamicCache.")
        if cache.get_seq_length():
            raise ValueError("This cache was filled by another model. Pass an empty one, or one from this model.")
        cache.layers = [FirstLayer(), *(KVLayer() for _ in range(depth - 1))]
        cache.layer_class_to_replicate = None
    layers: list[KVLayer] = cache.layers
    if len(layers) != depth:
        raise ValueError(f"This cache has {len(layers)} layers and the model has {depth}.")
    if any(layer.length != layers[0].length for layer in layers):  # a call failed between two layers
        shortest = min(layer.length for layer in layers)
        for layer in layers:
            layer.crop(shortest - layer.length)
    return layers
