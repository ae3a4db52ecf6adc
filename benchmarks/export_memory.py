"""Peak memory and time of a GGUF export, against the limit of 1 GiB plus three times the largest tensor in float32.

    python benchmarks/export_memory.py [--type q8_0] [--adapter]

It writes a random bfloat16 checkpoint with Qwen3-VL-2B's shapes (4.3 GB) to a temporary folder, and exports it in a
fresh process. Linux only.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from multiprocessing import get_context
from pathlib import Path

GIB = 2**30
TEXT = {
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
}
VISION = {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "depth": 24,
    "out_hidden_size": 2048,
    "deepstack_visual_indexes": [5, 11, 17],
}


def write_checkpoint(folder: Path, with_adapter: bool) -> int:
    """Returns the largest tensor's size in float32."""
    import peft
    import torch
    import transformers
    from tokenizers.pre_tokenizers import ByteLevel

    config = transformers.Qwen3VLConfig(text_config=TEXT, vision_config=VISION, tie_word_embeddings=True)
    with torch.device("meta"):
        model = transformers.Qwen3VLForConditionalGeneration(config).bfloat16()
    model.to_empty(device="cpu").tie_weights()
    for parameter in model.parameters():
        parameter.data.uniform_(-0.05, 0.05)
    model.save_pretrained(folder / "model")
    transformers.Qwen2VLImageProcessor(patch_size=16).save_pretrained(folder / "model")

    # As many tokens and merges as the real tokenizer has, since they count towards the peak.
    alphabet = sorted(ByteLevel.alphabet())
    merges = [(first, second) for first in alphabet for second in alphabet]
    merges += [(first + second, third) for first, second in merges[:336] for third in alphabet]
    vocab = {token: index for index, token in enumerate(alphabet + ["".join(pair) for pair in merges])}
    transformers.Qwen2Tokenizer(vocab=vocab, merges=merges).save_pretrained(folder / "model")

    largest = 4 * max(parameter.numel() for parameter in model.parameters())
    if with_adapter:
        targets = r".*(_proj|qkv|linear_fc\d|embed_tokens)"
        lora = peft.LoraConfig(r=64, target_modules=targets, init_lora_weights=False)
        peft.get_peft_model(model, lora).save_pretrained(folder / "adapter", save_embedding_layers=False)
    return largest


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--type", default="q8_0", choices=["f32", "f16", "bf16", "q8_0", "q4_0"])
    parser.add_argument("--adapter", action="store_true", help="also merge a rank-64 LoRA on every matrix")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        # A child's peak starts from its parent's size, so this process never loads PyTorch.
        with get_context("spawn").Pool(1) as pool:
            largest = pool.apply(write_checkpoint, (folder, options.adapter))
        size = sum(file.stat().st_size for file in folder.glob("model/*.safetensors"))

        adapter = "adapter" if options.adapter else None
        script = f"import keenvl.export as e; e.export_gguf('model', 'out', type={options.type!r}, adapter={adapter!r})"
        start = time.perf_counter()
        with subprocess.Popen([sys.executable, "-c", script], cwd=folder) as export:
            _, status, usage = os.wait4(export.pid, 0)
        if status:
            sys.exit("The export failed.")
        seconds = time.perf_counter() - start

    peak, limit = usage.ru_maxrss * 1024, GIB + 3 * largest
    print(f"checkpoint {size / 1e9:.2f} GB, largest tensor {largest / GIB:.2f} GiB in float32")
    print(f"{options.type}: peak {peak / GIB:.2f} GiB of {limit / GIB:.2f} GiB allowed, {seconds:.0f} s")
    sys.exit(peak > limit)


if __name__ == "__main__":
    main()
