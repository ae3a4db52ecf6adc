"""What `/metrics` reports."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from keenvl.engine.api import Engine
from keenvl.server.generation import Usage
from keenvl.server.limits import Queue

_SECONDS = (0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)


class Metrics:
    def __init__(self, engine: Engine, queue: Queue) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.answering = 0  # requests that have had their first token
        for name, meaning, read in (
            ("requests_waiting", "Requests that have no token yet.", lambda: queue.requests - self.answering),
            ("requests_running", "Requests that are being answered.", lambda: self.answering),
            ("queue_bytes", "The size of the bodies of both.", lambda: queue.size),
            ("cache_tokens_in_use", "KV cache that requests hold.", lambda: engine.stats().cache_tokens_in_use),
            ("cache_tokens_limit", "What the KV cache may grow to.", lambda: engine.max_cache_tokens),
            ("preemptions", "Times that a request had to give up its cache.", lambda: engine.stats().preemptions),
        ):
            Gauge(f"keenvl_{name}", meaning, registry=registry).set_function(read)

        def histogram(name: str, meaning: str) -> Histogram:
            return Histogram(f"keenvl_{name}_seconds", meaning, buckets=_SECONDS, registry=registry)

        self.first_token = histogram("time_to_first_token", "From a request's arrival.")
        self._per_token = histogram("time_per_output_token", "The mean of an answer, after its first token.")
        self._duration = histogram("request_duration", "From arrival to the answer's end.")
        self.requests = Counter("keenvl_requests", "By status; 499 if the client left.", ["status"], registry=registry)
        self._tokens = Counter("keenvl_tokens", "Of prompts and answers.", ["kind"], registry=registry)

    def count(self, usage: Usage) -> None:
        for kind, count in usage._asdict().items():
            self._tokens.labels(kind).inc(count)

    def note_answer(self, seconds: float, decoding_seconds: float, tokens: int) -> None:
        self._duration.observe(seconds)
        if tokens > 1:
            self._per_token.observe(decoding_seconds / (tokens - 1))
