"""Time plain `generate()` for keenvl and for transformers' own classes, and print one JSON line a figure.

    python -m benchmarks.generate ernie-28b qwen3-vl-2b
    python -m benchmarks.generate ernie-28b --rows 1 32 --against stock stock-compiled
    python -m benchmarks.generate qwen3-vl-2b --rows 4 8 --text 256 --even-routing --against
    python -m benchmarks.generate lightonocr-1b --layers 2 --new-tokens 3    # a dry run, on a CPU too

Triton's cache starts empty, so a shape's first call includes compiling the kernels that earlier shapes did not need.
"""

import argparse
import gc
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch

import keenvl
from benchmarks.workloads import SHAPES, build, distinct_experts, make_inputs, make_text, spread_routing

ON_GPU = torch.cuda.is_available()


def seconds(work: Callable[[], Any], runs: int) -> float:
    """The median wall time."""
    times = []
    for _ in range(runs):
        torch.get_device_module("cuda" if ON_GPU else "cpu").synchronize()
        start = time.perf_counter()
        work()
        torch.get_device_module("cuda" if ON_GPU else "cpu").synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def peak_gib() -> dict[str, float]:
    """What PyTorch has allocated on the GPU at most."""
    return {"peak_gib": round(torch.cuda.max_memory_allocated() / 2**30, 1)} if ON_GPU else {}


def time_generate(
    model: Any, rows: int, new_tokens: int, text_tokens: int = 32, scale: float = 1.0, **options: Any
) -> dict[str, float]:
    """At `scale` 0 there is no picture."""
    inputs = make_inputs(model, rows, text_tokens, scale) if scale else make_text(model, rows, text_tokens)

    def generate(count: int) -> None:
        out = model.generate(**inputs, max_new_tokens=count, min_new_tokens=count, pad_token_id=0, **options)
        assert out.shape[1] == inputs["input_ids"].shape[1] + count

    first_call = seconds(lambda: generate(new_tokens), 1)
    generate(new_tokens)
    whole = seconds(lambda: generate(new_tokens), 3)
    generate(1)
    first_token = seconds(lambda: generate(1), 3)
    return {
        "first_call_s": round(first_call, 1),
        "first_token_ms": round(first_token * 1e3, 1),
        "decode_tok_s": round(rows * (new_tokens - 1) / (whole - first_token), 1),
    }


def build_for(contender: str, shape: str, layers: int | None) -> Any:
    (keenvl.register if contender == "keenvl" else keenvl.unregister)()
    return build(shape, "cuda", layers) if ON_GPU else build(shape, "cpu", layers, torch.float32)


def measure(model: Any, contender: str, rows: int, new_tokens: int, text: int = 0, **options: Any) -> dict[str, Any]:
    if contender == "stock-compiled":
        options["cache_implementation"] = "static"
    if ON_GPU:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    try:
        prompt = (text, 0) if text else ()
        line: dict[str, Any] = time_generate(model, rows, new_tokens, *prompt, **options) | peak_gib()
    except torch.OutOfMemoryError:
        return {"error": "out of memory"}
    if contender == "keenvl":
        line["backends"] = model.backends_used()
        if rows > 1:
            line["distinct_experts"] = distinct_experts(model, rows, 0.1 if text else 1.0, **options)
    return line


def run(shape: str, contender: str, arguments: argparse.Namespace) -> None:
    model = build_for(contender, shape, arguments.layers)
    options = spread_routing(model) if arguments.even_routing else {}
    for rows in arguments.rows:
        figures = measure(model, contender, rows, arguments.new_tokens, arguments.text, **options)
        print(json.dumps({"shape": shape, "classes": contender, "rows": rows, **figures}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shapes", nargs="+", choices=SHAPES)
    parser.add_argument("--against", nargs="*", default=["stock"], choices=["stock", "stock-compiled"])
    parser.add_argument("--rows", type=int, nargs="+", default=[1], help="batch sizes")
    parser.add_argument("--new-tokens", type=int, default=65)
    parser.add_argument("--text", type=int, default=0, metavar="TOKENS", help="a prompt of text, with no picture")
    parser.add_argument("--layers", type=int, help="cut the decoder and the tower to this depth")
    parser.add_argument("--even-routing", action="store_true", help="make every step pick its experts afresh")
    arguments = parser.parse_args()
    print(json.dumps({"device": torch.cuda.get_device_name() if ON_GPU else "cpu", "torch": torch.__version__}))
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TRITON_CACHE_DIR"] = cache
        for shape in arguments.shapes:
            for contender in ("keenvl", *arguments.against):
                run(shape, contender, arguments)
                torch.compiler.reset()
                gc.collect()


if __name__ == "__main__":
    main()
