"""How keenvl's speed and memory hold up away from the plain greedy workload.

    python -m benchmarks.scenarios ernie-28b
    python -m benchmarks.scenarios ernie-28b qwen3-vl-2b --only decoding

Triton's cache is left as it is, so a second run's `first_call` is that of a full cache.
"""

import argparse
import gc
import json
import random
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers.generation import BaseStreamer

import keenvl  # noqa: F401 (registers its classes)
from benchmarks.generate import seconds, time_generate
from benchmarks.workloads import SHAPES, build, make_inputs

MIB = 2**20


class Sink(BaseStreamer):
    def put(self, value: torch.Tensor) -> None:
        value.tolist()

    def end(self) -> None:
        pass


def generate(model: Any, inputs: dict[str, Any], count: int) -> None:
    model.generate(**inputs, max_new_tokens=count, min_new_tokens=count, pad_token_id=0)


def first_call(model: Any) -> Iterator[dict[str, Any]]:
    yield {"first_call_s": round(seconds(partial(generate, model, make_inputs(model, 1), 65), 1), 1)}


def decoding(model: Any) -> Iterator[dict[str, Any]]:
    greedy = time_generate(model, 1, 129)["decode_tok_s"]

    def compare(name: str, runner: Any, **options: Any) -> dict[str, Any]:
        speed = time_generate(runner, 1, 129, **options)["decode_tok_s"]
        return {"case": name, "decode_tok_s": speed, "share_of_greedy": round(speed / greedy, 2)}

    yield {"case": "greedy", "decode_tok_s": greedy}
    yield compare("temperature and top-p", model, do_sample=True, temperature=0.7, top_p=0.9)
    yield compare("temperature and top-p, no top-k", model, do_sample=True, temperature=0.7, top_p=0.9, top_k=0)
    yield compare("streamer", model, streamer=Sink())
    picture = make_inputs(model, 1, text_tokens=0)["input_ids"].shape[1]
    yield compare("16,000 tokens of context", model, text_tokens=16_000 - picture)
    tuned = get_peft_model(model, LoraConfig(r=16, target_modules=r".*self_attn\.[qkvo]_proj")).eval()
    yield compare("unmerged attention LoRA", tuned)
    tuned.unload()


def prompt_memory(model: Any) -> Iterator[dict[str, Any]]:
    for length in (2_000, 20_000):
        if length < model.config.text_config.max_position_embeddings:
            inputs = make_inputs(model, 1, text_tokens=length, scale=0.25)
            before = torch.cuda.memory_allocated()
            torch.cuda.reset_peak_memory_stats()
            generate(model, inputs, 2)
            yield {"prompt_tokens": length, "extra_mib": (torch.cuda.max_memory_allocated() - before) // MIB}


def varied_calls(model: Any) -> Iterator[dict[str, Any]]:
    """300 calls, each with another picture size and prompt length. The first 30 are run twice, to time the novelty."""
    draw, delays, reserved = random.Random(0), [], []
    for call in range(300):
        inputs = make_inputs(model, 1, text_tokens=draw.randrange(1, 500), scale=draw.uniform(0.2, 1))
        times = [seconds(partial(generate, model, inputs, 3), 1) for _ in range(2 if call < 30 else 1)]
        delays.append(times[0] - times[-1])
        del inputs
        reserved.append((torch.cuda.memory_allocated() // MIB, torch.cuda.memory_reserved() // MIB))
    yield {"new_size_adds_at_most_ms": round(max(delays) * 1e3, 1)}
    yield {"allocated_and_reserved_mib": {"after 30 calls": reserved[29], "after 300": reserved[-1]}}


SCENARIOS: dict[str, Callable[[Any], Iterator[dict[str, Any]]]] = {
    scenario.__name__: scenario for scenario in (first_call, decoding, prompt_memory, varied_calls)
}


def run(shape: str, scenarios: list[str]) -> None:
    model = build(shape, "cuda")
    for name in scenarios:
        for line in SCENARIOS[name](model):
            print(json.dumps({"shape": shape, **line}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shapes", nargs="+", choices=SHAPES)
    parser.add_argument("--only", nargs="+", choices=SCENARIOS, default=list(SCENARIOS))
    arguments = parser.parse_args()
    for shape in arguments.shapes:
        run(shape, arguments.only)
        gc.collect()


if __name__ == "__main__":
    main()
