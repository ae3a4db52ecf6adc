"""A caller's own KV cache: layers that grow in place inside transformers' `Cache`, and a ledger of what they hold.

A pass writes beyond the ledger's end, and only once it has succeeded does the ledger take its tokens in. So whatever
interrupts a pass, the cache goes on from the last one that was whole.
"""

import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import Cache, CacheLayerMixin, DynamicLayer, DynamicSlidingWindowLayer, StaticLayer

from keenvl.engine.model import StateSpec
from keenvl.engine.tokens import PADDING, TOKEN, UNKNOWN, text_tokens
from keenvl.kernels.byte_cache import from_bytes, to_bytes
from keenvl.kernels.recurrence import NO_SLOT

SPARE_COLUMNS = 256
_LEAST_SLOTS = 2  # of a recurrent state: where it stands, and one to write or to step back to
_PLAIN_LAYERS = DynamicLayer, DynamicSlidingWindowLayer, StaticLayer
Rearrangement = Callable[[Tensor, int], Tensor]  # (contents [B, columns, ...], the value that pads them) -> new ones


class Ledger:
    """The token in each column of a cache, on the host."""

    def __init__(self) -> None:
        self._tokens = np.empty((0, 0), TOKEN)
        self._decoded: list[Tensor] = []  # ids [B, 1] of text that follows those, which may still be on their way
        self.weights: Hashable = None  # the version of the model that began it
        self.turn: tuple[int, int] | None = None  # during `generate`: the columns and rows that it began with
        self.slots: dict[int, int] | None = None  # with recurrent layers, the slot that has their state at each length
        self.snapshots: tuple[int, ...] = ()  # lengths whose recurrent state is kept for the next turn
        self._slots_a_row = _LEAST_SLOTS

    def __len__(self) -> int:
        return self._tokens.shape[1] + len(self._decoded)

    @property
    def tokens(self) -> np.ndarray:
        """TOKEN [B, L]."""
        if self._decoded:
            ids = torch.cat(self._decoded, dim=1).cpu().numpy()
            decoded = text_tokens(ids, self._tokens["next_position"][:, -1:] + np.arange(ids.shape[1]))
            self._tokens, self._decoded = np.concatenate([self._tokens, decoded], axis=1), []
        return self._tokens

    def append(self, tokens: np.ndarray | Tensor) -> None:
        if isinstance(tokens, Tensor):
            self._decoded.append(tokens)
        else:
            self._tokens = np.concatenate([self.tokens, tokens], axis=1) if len(self) else tokens.copy()

    @property
    def _pinned(self) -> set[int]:
        return {self.turn[0] if self.turn else 0, *self.snapshots} - {0}

    @property
    def slots_a_row(self) -> int:
        """It never falls, since a slot's number is its place in the buffers."""
        self._slots_a_row = max(self._slots_a_row, _LEAST_SLOTS + len(self._pinned))
        return self._slots_a_row

    def take_slots(self, rows: int, new: int) -> np.ndarray:
        """[rows, 2]: the recurrent slot that each row reads in a pass of `new` tokens, and the one that it writes."""
        length, held = len(self), self.slots or {}
        if length and length not in held:
            raise ValueError("This cache has no state for the model's recurrent layers, so it cannot be continued.")
        kept = {at: held[at] for at in (length, *self._pinned) if at in held and at <= length}
        target = min(set(range(self.slots_a_row)) - set(kept.values()))
        self.slots = kept | {length + new: target}
        slots = np.arange(rows)[:, None] * self.slots_a_row + [kept[length] if length else 0, target]
        if not length:
            slots[:, 0] = NO_SLOT
        return slots

    def resumable(self, length: int) -> int:
        """The most columns, up to `length`, that the cache can be cut to."""
        return length if self.slots is None else max(at for at in (0, *self.slots) if at <= length)

    def crop(self, length: int) -> None:
        if length < len(self) and (possible := self.resumable(length)) != length:
            raise ValueError(
                f"This cache has recurrent layers, whose state was kept at {possible} tokens and not at {length}. "
                "Give generate the whole conversation, and it cuts the cache as far as it must."
            )
        self._tokens, self._decoded = self._tokens[:, :length], self._decoded[: max(0, length - self._tokens.shape[1])]

    def rearrange(self, change: Rearrangement) -> None:
        fields = torch.from_numpy(self.tokens.copy()[..., None].view(np.int64))
        self._tokens = change(fields, PADDING).contiguous().numpy().view(TOKEN)[..., 0]


class KVLayer(CacheLayerMixin):
    """One layer's keys and values in a buffer [B, capacity, 2, G, D].

    With tokens outermost, a buffer is a run of slots, as the stores of a page table are. A recurrent layer's buffer is
    [B, slots, size], and the ledger says what each slot holds. A buffer of 8 bits turns to floats when `append`
    needs it, so gradients and hooks never meet one, and back when a batch does.
    """

    is_sliding = False
    is_croppable = True
    supports_early_init = False

    def __init__(self, ledger: Ledger | None = None) -> None:
        """`Cache` hands each crop, copy and reordering to its layers, so one of them carries the ledger."""
        self.buffer, self.length, self.ledger = torch.empty(0), 0, ledger
        self._floats: StateSpec | None = None  # what a buffer of 8 bits stands for
        self.edits = 0  # odd in the middle of a rearrangement

    @property
    def is_initialized(self) -> bool:
        return self.buffer.ndim > 1

    def _as_floats(self) -> Tensor:
        filled, floats = self.buffer[:, : self.length], self._floats
        return from_bytes(filled, floats.shape[-1], floats.dtype) if floats and filled.dtype == torch.int8 else filled

    @property
    def keys(self) -> Tensor | None:
        return self._as_floats()[:, :, 0].transpose(1, 2) if self.buffer.ndim == 5 else None

    @property
    def values(self) -> Tensor | None:
        return self._as_floats()[:, :, 1].transpose(1, 2) if self.buffer.ndim == 5 else None

    def make_room(self, like: StateSpec, rows: int, length: int, capacity: int | None = None) -> None:
        """Have `length` columns that may be written, or exactly `capacity`. A recurrent layer's are its slots."""
        buffer, wanted = self.buffer, like.floats.dtype
        held = self._floats.dtype if self._floats and buffer.dtype == torch.int8 else buffer.dtype
        if self.length and (held, buffer.device) != (wanted, like.device):
            raise ValueError(f"The cache is {held} on {buffer.device}, and the model {wanted} on {like.device}.")
        if self.length and buffer.dtype != like.dtype:
            buffer = to_bytes(buffer[:, : self.length]) if like.stands_for else self._as_floats()
        self._floats = like.stands_for or self._floats
        if self.length and len(buffer) != rows:
            raise ValueError(f"The cache holds {len(buffer)} rows, and the input has {rows}.")
        # Autograd may still need the old buffer, and one made in inference mode cannot be written outside it.
        is_read_only = buffer.requires_grad or (buffer.is_inference() and not torch.is_inference_mode_enabled())
        if like.is_recurrent:
            if not self.length or is_read_only or buffer.shape[1] < length:
                grown = torch.empty((rows, length, *like.shape), dtype=like.dtype, device=like.device)
                if self.length:
                    grown[:, : buffer.shape[1]] = buffer
                self.buffer = grown
            return
        is_in_place = self.length and not is_read_only and buffer is self.buffer
        if is_in_place and length <= buffer.shape[1] and capacity in (None, buffer.shape[1]):
            return
        columns = capacity or length + max(SPARE_COLUMNS, self.length // 4)
        grown = torch.empty((rows, columns, *like.shape), dtype=like.dtype, device=like.device)
        if self.length:
            grown[:, : self.length] = buffer[:, : self.length]
        self.buffer = grown

    def append(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Write [B, T, G, D] after the end, and return all keys and values, each [B, L, G, D]."""
        rows, length = len(key), self.length + key.shape[1]
        self.make_room(StateSpec((2, *key.shape[2:]), key.dtype, key.device, None), rows, length)
        self.buffer[:, self.length : length, 0] = key
        self.buffer[:, self.length : length, 1] = value
        filled = self.buffer.narrow(1, 0, length)
        return filled.select(2, 0), filled.select(2, 1)

    def rearrange(self, change: Rearrangement, length: int | None = None) -> None:
        self.edits += 1
        if self.length and self.is_initialized:
            self.buffer = change(self.buffer, 0).contiguous()
        if self.length and self.ledger is not None:
            self.ledger.rearrange(change)
        self.length = self.length if length is None else length
        self.edits += 1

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
        length = max(0, self.length + int(tokens_to_remove))
        if self.ledger is not None:
            self.ledger.crop(length)
        self.length = length

    def reset(self) -> None:
        self.crop(-self.length)
        self.buffer, self.edits = torch.empty(0), 0

    def batch_select_indices(self, indices: Tensor) -> None:
        self.rearrange(lambda rows, _: rows[torch.as_tensor(indices, device=rows.device)])

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.rearrange(lambda rows, _: rows.repeat_interleave(repeats, dim=0))


def ledger_of(cache: Cache) -> Ledger:
    return cache.layers[0].ledger


def _held_by(layer: Any) -> int:
    return int(layer.get_seq_length()) if isinstance(layer, CacheLayerMixin) else 0


def _take_over(own: list[KVLayer], ledger: Ledger, layers: Sequence[Any]) -> None:
    """Copy in what something else has cached, such as a tuned prefix. Nothing is known of those tokens."""
    length = _held_by(layers[0]) if type(layers[0]) in _PLAIN_LAYERS else 0
    is_plain = all(type(it) in _PLAIN_LAYERS and _held_by(it) == length <= it.keys.shape[2] for it in layers)
    if len(layers) != len(own) or not is_plain:
        raise ValueError(
            f"This cache does not hold every token's plain keys and values for each of {len(own)} layers. "
            "transformers' own class may take it."
        )
    for ours, layer in zip(own, layers, strict=True):
        ours.append(*(states[:, :, :length].transpose(1, 2) for states in (layer.keys, layer.values)))
    positions = np.broadcast_to(np.arange(length), (len(own[0].buffer), length))
    ledger.append(text_tokens(UNKNOWN, positions))


def adopt(cache: Cache, depth: int, borrowers: int = 0) -> list[KVLayer]:
    """Give a cache our layers, in place, so that the caller's own object goes on holding the request.

    The last `borrowers` layers read the keys and values of others.
    """
    if not (cache.layers and isinstance(cache.layers[0], KVLayer)):
        if cache.offloading or any(
            isinstance(it, CacheLayerMixin) and type(it) not in _PLAIN_LAYERS for it in cache.layers
        ):
            warnings.warn("keenvl keeps this cache on the model's device, and does not quantise it.", stacklevel=2)
        own = [KVLayer(ledger := Ledger()), *(KVLayer() for _ in range(depth - 1))]
        if filled := [layer for layer in cache.layers if _held_by(layer)]:
            _take_over(own[: depth - borrowers], ledger, filled)
        cache.layers, cache.offloading = own, False
        cache.layer_class_to_replicate = None
    layers: list[KVLayer] = cache.layers
    if len(layers) != depth:
        raise ValueError(f"This cache has {len(layers)} layers and the model has {depth}.")
    if any(layer.edits % 2 or layer.edits != layers[0].edits for layer in layers):  # a reordering was interrupted
        cache.reset()
    length = len(ledger_of(cache))
    for layer in layers:  # a commit or a crop may have been
        layer.length = length
    return layers


def reserve(cache: Cache, specs: Sequence[StateSpec | None], rows: int, length: int) -> list[Tensor]:
    """Each layer's buffer, with room for `length` columns. All have one capacity, so one page table serves them."""
    capacity = None
    for layer, spec in zip(cache.layers, specs, strict=True):
        if spec is not None and spec.is_recurrent:
            layer.make_room(spec, rows, ledger_of(cache).slots_a_row)
        elif spec is not None:
            layer.make_room(spec, rows, length, capacity)
            capacity = layer.buffer.shape[1]
    return [layer.buffer for layer in cache.layers]


def commit(cache: Cache, tokens: np.ndarray | Tensor) -> None:
    """Take in the columns that a pass has written: TOKEN [B, T], or the ids [B, 1] of generated text."""
    (ledger := ledger_of(cache)).append(tokens)
    length = len(ledger)
    for layer in cache.layers:
        layer.length = length
