"""The passes of one `generate` call as batches for the runner, over the call's own cache."""

from operator import attrgetter, is_not
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import Cache

from keenvl.engine.batch import PAGE_SIZE, Batch, Pages
from keenvl.engine.cache import adopt, commit, ledger_of, reserve
from keenvl.engine.runner import Runner
from keenvl.engine.tokens import text_tokens
from keenvl.kernels.operands import product_dtype
from keenvl.modeling.inputs.prompt import PromptLayout


class Pass(NamedTuple):
    cache: Cache
    logits: Tensor
    tokens: np.ndarray


class Session:
    """A row of the cache is a run of slots, so its page table is arithmetic, and no pool is needed."""

    def __init__(self, runner: Runner, prompt: PromptLayout, starts: np.ndarray, prefills: bool) -> None:
        """`starts` is each row's first column that is not padding. If it `prefills`, it does so from `prompt`."""
        self._runner, self._starts, self._first_column = runner, starts, 0 if prefills else prompt.end_column
        self._padding = int(starts.max())
        self._offsets = prompt.tokens["next_position"][:, -1] - prompt.end_column  # a new token's position less column
        self._specs, self._dtype = runner.state_specs(), runner.dtype
        self._capacity = 0
        self._stores: list[Tensor] = []
        self._pages: list[Pages] = []
        self.queued: Pass | None = None  # a prefill

    @classmethod
    def start(cls, runner: Runner, prompt: PromptLayout, starts: np.ndarray, prefills: bool = True) -> "Session | None":
        """None if the passes must go through `forward`: hooks expect its padded rows."""
        if runner.version.is_observed:
            return None
        runner.warm_up([item.visual for item in prompt.placed if item.visual.pixels is not None])
        return cls(runner, prompt, starts, prefills)

    def can_run(self, ids: Tensor, cache: Cache, logits_to_keep: object) -> bool:
        """Only real tokens run, so each row needs as many of them as logits are wanted."""
        past = cache.get_seq_length()
        if product_dtype(self._runner.model.device, self._dtype) != self._dtype or past < self._first_column:
            return False
        end = past + ids.shape[1]
        return isinstance(logits_to_keep, int) and 0 < logits_to_keep <= min(ids.shape[1], end - self._padding)

    def queue(self, prompt: PromptLayout, ids: Tensor, cache: Cache) -> None:
        """Launch the prefill now, for the first `run` to return."""
        self.queued = Pass(cache, *self._launch(prompt, ids, cache, 1))

    def run(self, prompt: PromptLayout, ids: Tensor, cache: Cache, logits_to_keep: int) -> Tensor:
        """`prompt` is passed, not kept: it refers to `self`, and that cycle would hold the cache after the call."""
        _, logits, tokens = self.queued or Pass(cache, *self._launch(prompt, ids, cache, logits_to_keep))
        if not cache.get_seq_length():
            ledger_of(cache).weights = prompt.weights
        commit(cache, tokens)
        self.queued = None
        return logits

    def _launch(self, prompt: PromptLayout, ids: Tensor, cache: Cache, logits_to_keep: int) -> tuple[Tensor, Any]:
        """The logits, and what to commit."""
        (rows, new), past = ids.shape, cache.get_seq_length()
        if len(self._starts) != rows:  # beams repeat the prompt's rows
            self._starts, self._offsets = (it.repeat(rows // len(it)) for it in (self._starts, self._offsets))
        if past < prompt.end_column or not self._stores:
            adopt(cache, len(self._specs))
        self._make_room(cache, rows, past + new)
        shared = (past + new - self._starts).tolist(), self._stores, self._pages, PAGE_SIZE
        slots = ledger_of(cache).take_slots(rows, new) if self._runner.model.is_recurrent else None

        if new == 1 and past >= prompt.end_column:  # the host has not seen these ids, and need not
            tokens = text_tokens(0, past + self._offsets)
            return self._runner.run(
                Batch(tokens, [1] * rows, *shared, range(rows), sampled_ids=ids[:, 0], state_slots=slots)
            ), ids

        tokens, feature = prompt.window(past, rows, new, ids)
        real = past + np.arange(new) >= self._starts[:, None]
        counts = real.sum(axis=1)
        wanted = (counts.cumsum()[:, None] + np.arange(-logits_to_keep, 0)).ravel().tolist()
        batch = Batch(tokens[real], counts.tolist(), *shared, wanted, state_slots=slots)
        if prompt.features is not None and (feature >= 0).any():
            batch.features, batch.feature = prompt.features.to(self._runner.model.device), feature[real]
        if self._padding > past:  # a later pass with a mask would read it
            torch._foreach_zero_([store[:, past : self._padding] for store in self._stores if store.ndim == 5])
        return self._runner.run(batch, rows=rows), tokens

    def _make_room(self, cache: Cache, rows: int, length: int) -> None:
        moved = any(map(is_not, map(attrgetter("buffer"), cache.layers), self._stores))
        if moved or not self._stores or length > self._capacity:
            self._stores = []  # so that each old buffer is freed as its layer grows
            self._stores = reserve(cache, self._specs, rows, length)
            capacity = self._capacity = next(store.shape[1] for store in self._stores if store.ndim == 5)
            starts = (np.arange(rows) * capacity + self._starts)[:, None] + np.arange(0, capacity, PAGE_SIZE)
            self._pages = [Pages(tuple(range(len(self._specs))), list(starts))]
