"""Writing a checkpoint one shard at a time, and putting it in place only once it is whole."""

import contextlib
import json
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers.utils.hub import convert_file_size_to_int

from keenvl.modeling.checkpoint.layout import Layout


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
    folder: Path, tensors: Iterable[tuple[str, Tensor]], max_shard_size: int | str, variant: str | None
) -> None:
    limit = convert_file_size_to_int(max_shard_size)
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


@contextlib.contextmanager
def staged(target: Path, variant: str | None) -> Iterator[Path]:
    """A folder to write into. If all goes well its files replace `target`'s, and weights left from before go."""
    tag = re.escape(f".{variant}") if variant else ""
    weights = re.compile(rf"model{tag}(-\d{{5}}-of-\d{{5}})?\.safetensors|model\.safetensors\.index{tag}\.json")
    target.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target, prefix=".saving-") as staging:
        yield Path(staging)
        fresh = {file.replace(target / file.name) for file in list(Path(staging).iterdir())}
    for file in target.iterdir():
        if weights.fullmatch(file.name) and file not in fresh:
            file.unlink()
