"""Where the GPU's time goes, by kernel, in microseconds. It prints one JSON line a figure.

    python -m benchmarks.kernels decode qwen3-vl-2b --rows 8
    python -m benchmarks.kernels experts ernie-28b    # one layer's, for 4,096 tokens that are routed evenly

Kernels overlap, so each is charged from the end of the one before it to its own. The profiler slows the host for
the rest of its process, so time nothing else there.
"""

import argparse
import json
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from benchmarks.generate import seconds
from benchmarks.workloads import SHAPES, build, make_inputs, make_text, spread_routing
from keenvl.kernels.backends import triton_ops
from keenvl.modeling.layers.experts import Experts


def by_kernel(work: Callable[[], Any]) -> Counter[str]:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
        work()
        torch.cuda.synchronize()
    events = [it for it in trace.profiler.kineto_results.events() if it.device_type().name == "CUDA"]
    times, before = Counter[str](), 0
    for event in sorted(events, key=lambda it: it.end_ns()):
        name = event.name() if event.name().startswith("_") else "PyTorch and cuBLAS"
        times[name] += event.end_ns() - max(event.start_ns(), before)
        before = event.end_ns()
    return times


def listed(times: Counter[str], count: int) -> dict[str, int]:
    return {name: round(time / count / 1e3) for name, time in [("all", times.total()), *times.most_common(10)]}


def decode(model: Any, rows: int, steps: int = 32) -> dict[str, Any]:
    """A step of `generate`. One row has a picture, and each of several has 256 tokens of text and routes evenly."""
    inputs = make_inputs(model, 1) if rows == 1 else make_text(model, rows, 256) | spread_routing(model)

    def generate(count: int) -> None:
        model.generate(**inputs, max_new_tokens=count, min_new_tokens=count, pad_token_id=0)

    generate(1 + steps)
    return listed(by_kernel(lambda: generate(1 + steps)) - by_kernel(lambda: generate(1)), steps)


def experts(model: Any, tokens: int = 4096, calls: int = 10) -> dict[str, Any]:
    """Sorting the picks and summing the results are included."""
    weights = next(module for module in model.modules() if isinstance(module, Experts)).operand
    ops, (count, width, _) = triton_ops(), weights.down.shape
    x, top_k = weights.down.new_empty((tokens, width)).normal_(), model.get_decoder().spec.mixtures[0].top_k
    routing = ops.route(torch.randn(tokens, count, device=x.device), None, top_k, 0.0, None)

    @torch.no_grad()
    def work() -> None:
        for _ in range(calls):
            ops.experts(x, routing, weights)

    work()
    return {"wall": round(1e6 * seconds(work, 5) / calls), **listed(by_kernel(work), calls)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", choices=["decode", "experts"])
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--rows", type=int, default=1)
    arguments = parser.parse_args()
    if arguments.work == "decode":
        figures = decode(build(arguments.shape, "cuda"), arguments.rows)
    else:
        figures = experts(build(arguments.shape, "cuda", layers=2))
    print(json.dumps({"shape": arguments.shape, **figures}))


if __name__ == "__main__":
    main()
