"""Which drafted tokens a step should check: those that make it yield the most tokens for its time.

Time is counted in the bytes that the device could read meanwhile, since reading is most of a decoding step. It is
worked out and not measured, so that a run drafts the same way however busy the machine is.
"""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from keenvl.engine.model import StateSpec, Workload
from keenvl.engine.request import Request

_LEAST_CHANCE = 0.05  # of a drafted token that is worth weighing


class _Prices(NamedTuple):
    multiply: float  # a token's arithmetic, for each weight
    score: float  # sampling, for each entry of the vocabulary
    layer: float  # launching a layer's kernels
    widening: float  # the share by which matrix products are slower than matrix-vector ones
    wait: float  # the device idles while the host reads a step's tokens and plans the next


# Measured on an H100 and on an AMD EPYC.
_GPU = _Prices(multiply=0.015, score=40, layer=48e6, widening=0.15, wait=900e6)
_CPU = _Prices(multiply=0.25, score=0, layer=4e6, widening=0.45, wait=0)


class Speculation:
    def __init__(self, work: Workload, specs: Sequence[StateSpec | None], vocabulary: int, on_gpu: bool) -> None:
        self._work, self._prices = work, _GPU if on_gpu else _CPU
        self._fixed = work.dense_bytes + len(specs) * self._prices.layer
        self._token = work.multiplied * self._prices.multiply + vocabulary * self._prices.score
        self._key_bytes = sum(prod(it.shape) * it.dtype.itemsize for it in specs if it and it.window is None)

    def _weights(self, tokens: int) -> float:
        """Each token picks its own experts, so a few more tokens read many more of them."""
        return self._fixed + self._work.expert_bytes * (1 - (1 - self._work.picked) ** tokens)

    def _time(self, rows: int, drafted: int, keys: int) -> float:
        widening = self._prices.widening * self._fixed if drafted else 0
        return self._weights(rows + drafted) + widening + (rows + drafted) * self._token + keys * self._key_bytes

    def is_worth_waiting(self, decoding: Sequence[Request]) -> bool:
        """Whether drafts promise more than running ahead does. They cannot be made until the last tokens are read."""
        rates = [request.drafter.hit_rate for request in decoding if request.drafter]
        if not (rates := [rate for rate in rates if rate > 4 * _LEAST_CHANCE]):
            return False
        rows, keys, rate = len(decoding), sum(request.length for request in decoding), sum(rates) / len(rates)
        plain, kept = rows / self._time(rows, 0, keys), 0.0
        for length in range(1, 8):
            kept += len(rates) * rate**length
            if rows + kept > plain * (self._time(rows, len(rates) * length, keys) + self._prices.wait):
                return True
        return False

    def fills_a_step(self, ready: Sequence[Request]) -> bool:
        """Whether these have work that takes longer than reading the weights for it."""
        tokens = sum(request.pending for request in ready)
        return tokens * self._token + sum(it.computed for it in ready) * self._key_bytes > self._weights(tokens)

    def choose(self, decoding: Sequence[Request], most: int) -> dict[Request, list[int]]:
        """Drafts of up to `most` tokens in all."""
        guesses = []
        for request in decoding:
            if request.drafter is not None and request.known == request.length:
                room = min(request.params.draft_tokens, request.params.max_new_tokens - request.sampled - 1)
                for token, chance in request.drafter.guesses(room):
                    if chance < _LEAST_CHANCE:
                        break
                    guesses.append((chance, token, request))
        guesses.sort(key=lambda guess: -guess[0])  # which keeps each draft in its order
        rows, keys = len(decoding), sum(request.length for request in decoding)
        best, count, kept = rows / self._time(rows, 0, keys), 0, 0.0
        for drafted, (chance, _, _) in enumerate(guesses[:most], start=1):
            kept += chance
            if (rate := (rows + kept) / (self._time(rows, drafted, keys))) > best:
                best, count = rate, drafted
        drafts: dict[Request, list[int]] = {}
        for _, token, request in guesses[:count]:
            drafts.setdefault(request, []).append(token)
        return drafts
