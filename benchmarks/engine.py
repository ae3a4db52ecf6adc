"""The engine's figures, on pictures and prompts that no cache has seen. It prints one JSON line a figure.

python -m benchmarks.engine ernie-28b qwen3-vl-2b
python -m benchmarks.engine ernie-28b --only first_token pause
python -m benchmarks.engine qwen3-vl-2b --layers 1 --scale 0.1    # a dry run, on a CPU too
python -m benchmarks.engine invoice                               # SmolVLM's real weights
"""

import argparse
import gc
import json
import threading
import time
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import torch
from transformers import AutoModelForImageTextToText

import keenvl
from benchmarks.generate import ON_GPU, build_for, peak_gib, seconds
from benchmarks.workloads import SHAPES, make_inputs, spread_routing
from keenvl.cli.options import SMALL_MODEL

Figures = Iterator[dict[str, Any]]
QUESTIONS = [
    "What is the total due?",
    "What is the invoice number?",
    "Who sent this?",
    "Who is billed?",
    "What is the date?",
    "When is it due?",
    "What is the first item?",
    "Which currency is used?",
]


def text(length: int) -> list[int]:
    return torch.randint(1000, 49000, (length,)).tolist()


def pictures(model: Any, count: int, scale: float) -> list[dict[str, torch.Tensor]]:
    return [{name: x.cpu() for name, x in make_inputs(model, 1, scale=scale).items()} for _ in range(count)]


def batch_seconds(model: Any, requests: list[Any], tokens: int, **options: Any) -> float:
    start = time.perf_counter()
    results = model.generate_batch(requests, max_new_tokens=tokens, min_new_tokens=tokens, **options)
    elapsed = time.perf_counter() - start
    assert [len(result.generated_tokens) for result in results.values()] == [tokens] * len(requests)
    return elapsed


def first_token(model: Any, scale: float, even: Callable[[], dict[str, Any]]) -> Figures:
    """Plain `generate`, the median of 9 prompts after one of the same size."""
    makers = {
        "a picture": lambda: make_inputs(model, 1, scale=scale),
        "a quarter of that picture": lambda: make_inputs(model, 1, scale=scale / 2),
        "128 text tokens": lambda: {"input_ids": torch.tensor([text(128)], device=model.device)},
    }
    for name, make in makers.items():
        prompts = [make() for _ in range(10)]

        def call(prompts: list[Any] = prompts) -> None:
            model.generate(**prompts.pop(), max_new_tokens=1, pad_token_id=0)

        call()
        yield {"prompt": name, "first_token_ms": round(1e3 * seconds(call, 9), 1)}


def shared(model: Any, scale: float, even: Callable[[], dict[str, Any]]) -> Figures:
    """64 questions of 24 tokens about one picture, each with its own copy of the pixels, and 32 new tokens."""
    count, (warm_up, base) = max(2, round(64 * scale)), pictures(model, 2, scale)
    requests = [{name: x.clone() for name, x in base.items()} for _ in range(count)]
    for request in requests:
        request["input_ids"][0, -24:] = torch.tensor(text(24))
    batch_seconds(model, [warm_up] * count, 2, **even())
    yield {"questions": count, "seconds": round(batch_seconds(model, requests, 32, **even()), 2)}


def volume(model: Any, scale: float, even: Callable[[], dict[str, Any]]) -> Figures:
    """192 pictures with 256 new tokens each, with the default limits."""
    count, tokens = max(2, round(192 * scale**2)), max(2, round(256 * scale**2))
    batch_seconds(model, pictures(model, min(count, 130), scale), 4, **even())
    elapsed = batch_seconds(model, pictures(model, count, scale), tokens, **even())
    yield {"requests": count, "requests_per_s": round(count / elapsed, 1), **peak_gib()}


def pause(model: Any, scale: float, even: Callable[[], dict[str, Any]]) -> Figures:
    """The longest gap that a stream's reader sees while a prompt of 16,000 tokens arrives, three times over."""
    with keenvl.Engine(model) as engine:
        stream, times = engine.submit(text(32), eos_token_id=None, **even()), []
        reader = threading.Thread(target=lambda: [times.append(time.perf_counter()) for _ in stream])
        reader.start()
        while len(times) < 16:
            time.sleep(0.01)
        for arrival in range(3):
            prompt, first = text(round(16_000 * scale**2)), len(times) - 1
            elapsed = seconds(lambda prompt=prompt: engine.submit(prompt, max_new_tokens=1).result(), 1)
            time.sleep(0.1)
            gaps = [after - before for before, after in pairwise(times[first:])]
            yield {"arrival": arrival, "longest_pause_ms": round(1e3 * max(gaps)), "prefill_ms": round(1e3 * elapsed)}
    reader.join()


def invoice() -> None:
    """One question about examples/invoice.png and then eight, each time on an engine that has not seen it."""
    processor = keenvl.AutoProcessor.from_pretrained(SMALL_MODEL)
    model = AutoModelForImageTextToText.from_pretrained(SMALL_MODEL, device_map="auto")

    def request(question: str) -> Any:
        content = [{"type": "image", "path": "examples/invoice.png"}, {"type": "text", "text": question}]
        messages = [{"role": "user", "content": content}]
        return processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=True, return_dict=True)

    for questions in (QUESTIONS[:1], QUESTIONS[:1], QUESTIONS):  # the first warms up
        start = time.perf_counter()
        with keenvl.Engine(model, processor) as engine:
            answers = [engine.submit(request(question), max_new_tokens=32) for question in questions]
            texts = [answer.result().text for answer in answers]
        print(json.dumps({"seconds": round(time.perf_counter() - start, 2), "answers": texts}), flush=True)


# Evening out the routing changes the model, so the work that does not comes first.
WORKS = {work.__name__: work for work in (first_token, shared, volume, pause)}


def run(model: Any, shape: str, works: list[str], scale: float = 1.0) -> None:
    options: dict[str, Any] = {}

    def even() -> dict[str, Any]:
        options.update({} if options else spread_routing(model))
        return options

    for name in works:
        for figures in WORKS[name](model, scale, even):
            print(json.dumps({"shape": shape, "work": name, **figures}), flush=True)
        if ON_GPU:
            torch.cuda.reset_peak_memory_stats()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shapes", nargs="+", choices=[*SHAPES, "invoice"])
    parser.add_argument("--only", nargs="+", choices=WORKS, default=list(WORKS))
    parser.add_argument("--layers", type=int, help="cut the decoder and the tower to this depth")
    parser.add_argument("--scale", type=float, default=1.0, help="shrink the pictures and the counts")
    arguments = parser.parse_args()
    for shape in arguments.shapes:
        if shape == "invoice":
            invoice()
        else:
            run(build_for("keenvl", shape, arguments.layers), shape, arguments.only, arguments.scale)
        gc.collect()


if __name__ == "__main__":
    main()
