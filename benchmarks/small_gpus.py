"""Load ERNIE's 28B shape quantised, offloaded or both, and report peak memory and speed.

    python -m benchmarks.small_gpus
    python -m benchmarks.small_gpus --shape qwen3.5-35b --cases nf4

The weights are random, and each is drawn as the loader asks for it. Peaks include loading.
"""

import argparse
import gc
import json
import time
from typing import Any

import torch
from peft import prepare_model_for_kbit_training

from benchmarks.generate import peak_gib, time_generate
from benchmarks.quantised import load
from benchmarks.train import time_lora
from benchmarks.workloads import SHAPES, spread_routing
from keenvl.loading import QUANTIZATIONS
from keenvl.modeling.checkpoint.placement import hit_rate

# The precision, the GPU memory allowed, and whether to time QLoRA too.
CASES = {
    "nf4": ("nf4", None, True),
    "int8": ("int8", None, False),
    "bf16-22GiB": (None, "22GiB", False),
    "nf4-8GiB": ("nf4", "8GiB", False),
}


def run(case: str, shape: str, layers: int | None) -> None:
    precision, memory, trains = CASES[case]
    torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    model = load(
        "nf4",
        layers=layers,
        shape=shape,
        quantization_config=QUANTIZATIONS.get(precision),
        device_map="auto",
        max_memory=memory and {0: memory},
    )
    print(json.dumps({"case": case, "load_s": round(time.perf_counter() - start), **peak_gib()}), flush=True)

    def report(routing: str, **options: Any) -> None:
        line = {
            "case": case,
            "routing": routing,
            **time_generate(model, 1, 33 if memory else 65, **options),
            **peak_gib(),
        }
        print(json.dumps(line | ({"hit_rate": round(hit_rate(model), 2)} if memory else {})), flush=True)

    report("as drawn")
    if memory:
        report("even", **spread_routing(model))
    if trains and shape == "ernie-28b":
        for upcast in (False, True):
            tuned = prepare_model_for_kbit_training(model) if upcast else model
            figures = time_lora(tuned, rank=8, experts=True, rows=1, autocast=upcast)
            print(json.dumps({"case": f"{case} qlora", "prepared_for_kbit": upcast, **figures}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--shape", choices=SHAPES, default="ernie-28b")
    parser.add_argument("--layers", type=int, help="cut the model to this depth, for a dry run")
    arguments = parser.parse_args()
    for case in arguments.cases:
        gc.collect()
        torch.cuda.empty_cache()
        run(case, arguments.shape, arguments.layers)


if __name__ == "__main__":
    main()
