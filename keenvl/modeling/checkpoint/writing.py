"""Writing a checkpoint one shard at a time."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.utils.hub import convert_file_size_to_int

from keenvl.modeling.checkpoint.layout import Layout
from keenvl.saving import Replacement


def stored_tensors(parameters: Iterable[tuple[str, Tensor]], layout: Layout) -> Iterator[tuple[str, Tensor]]:
    """The checkpoint's tensors, each copied to the host as it is asked for."""
    waiting: dict[str, dict[int, Tensor]] = defaultdict(dict)
    for name, parameter in parameters:
        for stored in layout(name, parameter.detach()):
            parts = waiting[stored.name]
            parts[stored.part] = stored.view.contiguous().to("cpu", copy=True)
            if len(parts) == stored.parts:
                del waiting[stored.name]
                yield stored.name, parts[0] if len(parts) == 1 else torch.cat([parts[i] for i in sorted(parts)])
    if waiting:
        raise ValueError(f"The state dict holds only part of {', '.join(waiting)}.")


def write_shards(
    change: Replacement, tensors: Iterable[tuple[str, Tensor]], max_shard_size: int | str, variant: str | None
) -> None:
    """They supersede the weights of that variant that the folder has, however those are sharded."""
    folder, limit = change.staging, convert_file_size_to_int(max_shard_size)
    written: list[list[str]] = []
    shard: dict[str, Tensor] = {}
    shard_bytes = total_bytes = 0

    def flush() -> None:
        save_file(shard, folder / f"{len(written)}.shard", metadata={"format": "pt"})
        written.append(list(shard))
        shard.clear()

    for name, tensor in tensors:
        if shard and shard_bytes + tensor.nbytes > limit:
            flush()
            shard_bytes = 0
        shard[name] = tensor
        shard_bytes += tensor.nbytes
        total_bytes += tensor.nbytes
    flush()

    tag = f".{variant}" if variant else ""
    weight_map: dict[str, str] = {}
    for index, names in enumerate(written):
        number = f"-{index + 1:05}-of-{len(written):05}" if len(written) > 1 else ""
        file = (folder / f"{index}.shard").rename(folder / f"model{tag}{number}.safetensors")
        weight_map |= dict.fromkeys(names, file.name)
    if len(written) > 1:
        content = json.dumps({"metadata": {"total_size": total_bytes}, "weight_map": weight_map}, indent=2)
        (folder / f"model.safetensors.index{tag}.json").write_text(content + "\n", encoding="utf-8")
    tag = re.escape(tag)
    weights = re.compile(rf"model{tag}(-\d{{5}}-of-\d{{5}})?\.safetensors|model\.safetensors\.index{tag}\.json")
    change.supersede(weights.fullmatch)


def write_config(change: Replacement, config: PreTrainedConfig) -> None:
    # The config keeps an `auto_map` entry only if its code lies beside it, and the target's code stays where it is.
    stand_ins = [change.staging / code.name for code in change.target.glob("*.py")]
    for file in stand_ins:
        file.touch()
    config.save_pretrained(change.staging)
    for file in stand_ins:
        file.unlink()
