"""Time ERNIE's 28B shape in NF4, int4 and FP8, with even routing, and report peak memory.

    python -m benchmarks.quantised nf4 int4 fp8
    python -m benchmarks.quantised int4 --folder FOLDER    # through a checkpoint on disk (15 GB)

The weights are random, and each is drawn as the loader asks for it. NF4 is quantised from bf16 while loading, int4 is
compressed-tensors' in groups of 128, and FP8 is in blocks of 128 x 128. Peaks include loading.
"""

import argparse
import gc
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from benchmarks import quantisers
from benchmarks.generate import ON_GPU, peak_gib, seconds
from benchmarks.train import time_lora
from benchmarks.workloads import distinct_experts, make_config, make_inputs, make_text, spread_routing
from keenvl.integrations.families import model_classes
from keenvl.loading import QUANTIZATIONS
from keenvl.modeling.checkpoint.writing import write_shards
from keenvl.saving import replacing

DEVICE, SPREAD = "cuda" if ON_GPU else "cpu", 0.02
SETTINGS = {
    "nf4": None,
    "int4": quantisers.compressed("pack-quantized", 4, "group", group_size=128).settings,
    "fp8": quantisers.block_fp8(128).settings,
}


@dataclass
class Drawn:
    """A tensor that looks like a safetensors slice."""

    shape: tuple[int, ...]
    kind: str
    constant: float | None = None

    def get_shape(self) -> list[int]:
        return list(self.shape)

    def get_dtype(self) -> str:
        return self.kind

    def __getitem__(self, index: Any) -> torch.Tensor:
        if self.kind == "I32":
            # Without -8, whose bias would add the same vector to every token, and so route them alike.
            codes = torch.randint(1, 16, (2, self.shape[0], 4 * self.shape[1]), dtype=torch.uint8, device=DEVICE)
            return (codes[0] << 4 | codes[1]).view(torch.int32)
        dtype = {"BF16": torch.bfloat16, "F32": torch.float32, "F8_E4M3": torch.float8_e4m3fn}[self.kind]
        if self.constant is not None:
            return torch.full(self.shape, self.constant, dtype=dtype, device=DEVICE)
        values = torch.randn(self.shape, dtype=torch.bfloat16, device=DEVICE)
        return values.mul_(64 if self.kind == "F8_E4M3" else SPREAD).to(dtype)


def tensors_of(model: Any, format: str) -> Iterator[tuple[str, Drawn]]:
    for name, parameter in model.state_dict().items():
        for stored in () if name in model.all_tied_weights_keys else model.layouts[0](name, parameter):
            name, shape = stored.name, tuple(stored.shape)
            if format == "nf4" or not quantisers.is_decoder_matrix(name):
                yield name, Drawn(shape, "BF16", 0 if "bias" in name else 1 if len(shape) == 1 else None)
            elif format == "int4":
                yield f"{name}_packed", Drawn((shape[0], shape[1] // 8), "I32")
                yield f"{name}_scale", Drawn((shape[0], shape[1] // 128), "BF16", SPREAD / 4.3)
            else:
                yield name, Drawn(shape, "F8_E4M3")
                yield f"{name}_scale_inv", Drawn((shape[0] // 128, shape[1] // 128), "F32", SPREAD / 64)


def load(
    format: str, folder: Path | None = None, layers: int | None = None, shape: str = "ernie-28b", **changes: Any
) -> Any:
    """`changes` go to `from_pretrained`. The weights of "nf4" come in bfloat16, so they can ask for any precision."""
    config = make_config(shape, layers)
    model_class = model_classes()[type(config)]
    tensors = dict(tensors_of(model_class.without_weights(config, torch.bfloat16), format))
    options = {"dtype": torch.bfloat16, "device_map": DEVICE}
    if format == "nf4":
        options["quantization_config"] = QUANTIZATIONS["nf4"]
    else:
        config.quantization_config = SETTINGS[format]
    options |= changes
    if folder is None:
        return model_class.from_pretrained(None, config=config, state_dict=tensors, **options)
    with replacing(folder / format) as change:
        config.save_pretrained(change.staging)
        write_shards(change, ((name, tensor[...].cpu()) for name, tensor in tensors.items()), "5GB", None)
    return model_class.from_pretrained(folder / format, **options)


def time_generating(model: Any, options: dict[str, Any], new_tokens: int = 65) -> dict[str, Any]:
    """One row has a picture. Several have 256 tokens of text each."""

    def generate(inputs: dict[str, Any], count: int) -> None:
        model.generate(**inputs, max_new_tokens=count, min_new_tokens=count, pad_token_id=0, **options)

    def rate(inputs: dict[str, Any]) -> int:
        generate(inputs, new_tokens)
        whole, first = (seconds(lambda count=count: generate(inputs, count), 3) for count in (new_tokens, 1))
        return round(len(inputs["input_ids"]) * (new_tokens - 1) / (whole - first))

    figures, unseen = {"rows_1_tok_s": rate(make_inputs(model, 1))}, [make_inputs(model, 1) for _ in range(5)]
    figures |= {"first_token_ms": round(1e3 * seconds(lambda: generate(unseen.pop(), 1), 5), 1), **peak_gib()}
    for rows in (8, 32):
        figures[f"rows_{rows}_tok_s"] = rate(make_text(model, rows, 256))
    return figures | {"distinct_experts_of_32": distinct_experts(model, 32, scale=0.1, **options)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("formats", nargs="+", choices=SETTINGS)
    parser.add_argument("--folder", type=Path, help="where to write each checkpoint, and load it from")
    parser.add_argument("--layers", type=int, help="cut the model to this depth, for a dry run")
    arguments = parser.parse_args()
    for format in arguments.formats:
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        model = load(format, arguments.folder, arguments.layers)
        print(json.dumps({"format": format, **time_generating(model, spread_routing(model))}), flush=True)
        print(json.dumps({"format": format, **time_lora(model, rank=8, experts=True, rows=1)}), flush=True)
        del model


if __name__ == "__main__":
    main()
