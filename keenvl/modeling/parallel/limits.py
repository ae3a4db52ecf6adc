"""What a split model cannot do, and what to do in its place."""

from typing import Any

import torch
from transformers.distributed import DistributedConfig

from keenvl.configuration.description import Unsupported
from keenvl.engine.peers import NO_TRAINING

_ONE_PROCESS = 'in one process, with device_map="auto" and no distributed_config'

NO_ADAPTERS = (
    "A model that distributed_config split cannot take an adapter. Merge the adapter into a whole model with "
    "merge_and_unload(), save that, and split the result."
)
NO_SAVING = (
    "A model that distributed_config split cannot be saved: no rank has all its weights, which are still those of "
    f"the checkpoint. To convert that, load it {_ONE_PROCESS}."
)
NO_NEW_WEIGHTS = (
    "The weights of a model that distributed_config split cannot be replaced or resized. Change a whole model, save "
    "it, and split the result."
)


def check_options(options: dict[str, Any]) -> None:
    """Refuse what `from_pretrained`'s arguments alone rule out, before the ranks meet."""
    config = options.get("distributed_config") or {name: options.get(name) for name in ("tp_plan", "tp_size")}
    if isinstance(config, dict):
        config = DistributedConfig.from_dict(config)
    if config.pp_size > 1:
        raise Unsupported("keenvl has no pipeline parallelism (pp_size).")
    if config.dp_size > 1:
        raise Unsupported("keenvl takes no fsdp_size or dp_replicate_size; its models train with Trainer's FSDP.")
    if config.tp_size == 1:
        return
    if config.enable_sequence_parallel:
        raise Unsupported("keenvl does not take enable_sequence_parallel.")
    if config.tp_plan not in (None, "auto", {}) or config.ep_plan:
        raise Unsupported("keenvl does not take a tp_plan or ep_plan of your own.")
    if config.tp_plan == {} and config.ep_size == 1:
        raise ValueError("tp_plan={} without ep_size splits nothing. Leave tp_plan out, or set ep_size to tp_size.")
    if config.ep_implementation not in ("auto", "all_reduce"):
        raise Unsupported(f"keenvl's ep_implementation is 'all_reduce', and not {config.ep_implementation!r}.")
    for name in ("device_map", "max_memory", "offload_folder"):
        if options.get(name) is not None:
            raise ValueError(
                f"{name} cannot be used with distributed_config: each rank keeps its shard on its own device, and "
                f"offloads nothing. Leave it out, or load {_ONE_PROCESS}."
            )


def refuse_loss() -> None:
    """One that is computed with gradients on is meant for a backward pass."""
    if torch.is_grad_enabled():
        raise ValueError(f"{NO_TRAINING} To evaluate, call it under torch.no_grad().")
