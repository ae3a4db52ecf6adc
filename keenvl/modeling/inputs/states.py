"""Where the recurrent layers keep their state in a pass over padded rows."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import Cache

from keenvl.engine.cache import ledger_of
from keenvl.engine.model import StateSpec
from keenvl.kernels.operands import Span, upload
from keenvl.kernels.recurrence import NO_SLOT, StateTable


def plan_states(
    real: np.ndarray, documents: Sequence[Span], cache: Cache | None, specs: Sequence[StateSpec | None], like: Tensor
) -> StateTable:
    """Padding is left out wherever it stands, and each packed document starts from nothing."""
    (rows, new), stores = real.shape, [torch.empty(0)] * len(specs)
    slots = np.full((rows, 2), NO_SLOT)
    if cache is not None:
        slots, idle = ledger_of(cache).take_slots(rows, new), ~real.any(axis=1)
        for index, (layer, spec) in enumerate(zip(cache.layers, specs, strict=True)):
            if spec is not None and spec.is_recurrent:
                layer.make_room(spec, rows, ledger_of(cache).slots_a_row)
                stores[index] = layer.buffer
                for source, target in slots[idle].tolist():  # a row of padding alone keeps its state
                    flat = layer.buffer.flatten(0, 1)
                    flat[target] = 0 if source == NO_SLOT else flat[source]

    sequences, first = [], 0
    for row, start, stop in documents:
        if count := int(real[row, start:stop].sum()):
            source = NO_SLOT if real[row, :start].any() else slots[row, 0]
            sequences.append((first, count, source, NO_SLOT if real[row, stop:].any() else slots[row, 1]))
            first += count
    host, device = np.array(sequences, np.int64).reshape(-1, 4), like.device
    addresses = upload([store.data_ptr() for store in stores], device, torch.int64)
    gathered = None if real.all() else upload(np.flatnonzero(real), device)
    return StateTable(stores, host, addresses, upload(host, device), new == 1, gathered)
