"""What drafts gain or cost at one row. It prints one JSON line a figure.

    python -m benchmarks.drafts lightonocr-1b qwen3-vl-2b ernie-28b
    python -m benchmarks.drafts lightonocr-1b --layers 1 --scale 0.1 --new-tokens 60    # a dry run, on a CPU too

Random weights cannot follow a text, so one is simulated: the model's own seeded answer, with tokens replaced at random
until 3.5 are kept in a step. Sampling is so hot that the seed decides the answer, which therefore never repeats itself.
"""

import argparse
import gc
import json
import statistics
from collections.abc import Callable, Sequence
from random import Random
from typing import Any

from benchmarks.engine import pictures, text
from benchmarks.generate import build_for, time_generate
from benchmarks.workloads import SHAPES, spread_routing
from keenvl.engine.request import Result

KEPT_A_STEP = 3.5
HOT = {"do_sample": True, "temperature": 1e4, "top_k": 0, "top_p": 0.9, "eos_token_id": None}


def spoilt(answer: Sequence[int], share: float, seed: int = 0) -> list[int]:
    draw = Random(seed)
    others = [draw.randrange(1000, 49000) for _ in answer]
    return [other if draw.random() < share else token for token, other in zip(answer, others, strict=True)]


def kept_a_step(results: Sequence[Result]) -> float:
    tokens = sum(len(result.generated_tokens) - 1 for result in results)
    return tokens / (tokens - sum(result.accepted_tokens for result in results))


def share_to_spoil(kept_with: Callable[[float], float]) -> float:
    """By bisection, the least that keeps no more than `KEPT_A_STEP`."""
    low, high = 0.0, 0.5
    for _ in range(9):
        middle = (low + high) / 2
        low, high = (middle, high) if kept_with(middle) > KEPT_A_STEP else (low, middle)
    return high


def measure(model: Any, new_tokens: int, scale: float) -> dict[str, Any]:
    (inputs,), even = pictures(model, 1, scale), spread_routing(model)

    def answer(**settings: Any) -> Result:
        options = HOT | {"seed": 0, "max_new_tokens": new_tokens} | settings
        (result,) = model.generate_batch([inputs], record_timestamps=True, **options).values()
        assert len(result.generated_tokens) == new_tokens, result.error
        return result

    def speed(**settings: Any) -> float:
        times = [answer(**settings).timestamps for _ in range(4)][1:]
        return round(statistics.median((new_tokens - 1) / (it[-1] - it[0]) for it in times), 1)

    own = answer().generated_tokens
    draft = spoilt(own, share := share_to_spoil(lambda share: kept_a_step([answer(draft=spoilt(own, share))])))
    calls = [
        time_generate(model, 1, min(new_tokens, 129), scale=scale, **even, prompt_lookup_num_tokens=count)
        for count in (None, 4)
    ]
    return {
        "plain_tok_s": speed(),
        "useless_draft_tok_s": speed(draft=text(new_tokens)),
        "half_right_draft_tok_s": speed(draft=spoilt(own, 0.5)),
        "simulated_draft_tok_s": speed(draft=draft),
        "share_spoilt": round(share, 3),
        "kept_a_step": round(kept_a_step([answer(draft=draft)]), 2),
        "generate_tok_s": calls[0]["decode_tok_s"],
        "generate_with_useless_lookup_tok_s": calls[1]["decode_tok_s"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shapes", nargs="+", choices=SHAPES)
    parser.add_argument("--new-tokens", type=int, default=400)
    parser.add_argument("--layers", type=int, help="cut the decoder and the tower to this depth")
    parser.add_argument("--scale", type=float, default=1.0, help="shrink the picture")
    arguments = parser.parse_args()
    for shape in arguments.shapes:
        figures = measure(build_for("keenvl", shape, arguments.layers), arguments.new_tokens, arguments.scale)
        print(json.dumps({"shape": shape, **figures}), flush=True)
        gc.collect()


if __name__ == "__main__":
    main()
