"""SmolVLM's published weights on the CPU in float32, for keenvl and for transformers' own class.

    python -m benchmarks.cpu

A CPU's speed drifts, so the two take turns, and each token is timed as it arrives.
"""

import json
import statistics
import time
from collections import defaultdict
from itertools import pairwise
from pathlib import Path

import torch
from transformers import AutoModelForImageTextToText, Idefics3ForConditionalGeneration
from transformers.generation import BaseStreamer

import keenvl
from keenvl.cli.options import SMALL_MODEL

ROUNDS, NEW_TOKENS = 15, 33
INVOICE = Path(__file__).parents[1] / "examples" / "invoice.png"


class Clock(BaseStreamer):
    def __init__(self) -> None:
        self.times = [time.perf_counter()]

    def put(self, value: torch.Tensor) -> None:
        if value.ndim == 1:  # not the prompt
            self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def main() -> None:
    processor = keenvl.AutoProcessor.from_pretrained(SMALL_MODEL, do_image_splitting=False)
    content = [{"type": "image", "path": INVOICE}, {"type": "text", "text": "Describe this document."}]
    inputs = processor.apply_chat_template(
        [{"role": "user", "content": content}],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )
    models = {"keenvl": AutoModelForImageTextToText.from_pretrained(SMALL_MODEL, dtype=torch.float32)}
    keenvl.unregister()
    models["stock"] = Idefics3ForConditionalGeneration.from_pretrained(SMALL_MODEL, dtype=torch.float32)

    firsts, steps = defaultdict(list), defaultdict(list)
    for _ in range(ROUNDS):
        for name, model in models.items():
            clock = Clock()
            model.generate(**inputs, max_new_tokens=NEW_TOKENS, min_new_tokens=NEW_TOKENS, streamer=clock)
            first, *rest = (end - start for start, end in pairwise(clock.times))
            firsts[name].append(first)
            steps[name] += rest
    for name in models:
        first_token, step = statistics.median(firsts[name]), statistics.median(steps[name])
        print(json.dumps({"classes": name, "first_token_s": round(first_token, 2), "decode_tok_s": round(1 / step, 1)}))


if __name__ == "__main__":
    main()
