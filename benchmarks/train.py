"""Time one AdamW step of LoRA with gradient checkpointing, for keenvl and for transformers' own classes.

    python -m benchmarks.train ernie-28b

A row is 2,048 tokens, half of them a picture, and the loss covers the text after the picture.
"""

import argparse
import gc
import json
from typing import Any

import torch
from peft import LoraConfig, get_peft_model

import keenvl
from benchmarks.generate import peak_gib, seconds
from benchmarks.workloads import SHAPES, build, make_inputs


def time_lora(model: Any, rank: int, experts: bool, rows: int, autocast: bool = False) -> dict[str, float]:
    gc.collect()  # an earlier run's adapter
    inputs = make_inputs(model, rows, text_tokens=1018)
    labels = inputs["input_ids"].clone()
    labels[:, : labels.shape[1] // 2] = -100
    stacks = ["experts.gate_up_proj", "experts.down_proj"] if experts else None
    tuned = get_peft_model(
        model, LoraConfig(r=rank, target_modules=r".*self_attn\.[qkvo]_proj", target_parameters=stacks)
    )
    tuned.train().activation_checkpointing_enable(activation_checkpointing_kwargs={"use_reentrant": False})
    trainable = [weight for weight in tuned.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trainable, lr=1e-5, fused=True)

    def step() -> None:
        with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
            loss = tuned(**inputs, labels=labels, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    torch.cuda.reset_peak_memory_stats()
    step()
    rate = labels.numel() / seconds(step, 3)
    tuned.unload().eval()  # which frees the graphs
    return {
        "train_tok_s": round(rate),
        "trainable_millions": round(sum(map(torch.numel, trainable)) / 1e6),
        **peak_gib(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--classes", nargs="+", default=["keenvl", "stock"], choices=["keenvl", "stock"])
    arguments = parser.parse_args()
    for classes in arguments.classes:
        (keenvl.register if classes == "keenvl" else keenvl.unregister)()
        model = build(arguments.shape, "cuda")
        for experts in (False, True) if hasattr(model.config.text_config, "num_experts") else (False,):
            figures = time_lora(model, rank=16, experts=experts, rows=2)
            print(json.dumps({"shape": arguments.shape, "classes": classes, "experts": experts, **figures}), flush=True)
        del model
        gc.collect()


if __name__ == "__main__":
    main()
