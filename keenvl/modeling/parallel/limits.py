"""What a split model cannot do, and what to do in its place."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.distributed import DistributedConfig

from keenvl.configuration.description import DecoderSpec, Unsupported
from keenvl.modeling.parallel.plan import obstacle_to_splitting

_ONE_PROCESS = 'in one process, with device_map="auto" and no distributed_config'

NO_TRAINING = "A model that distributed_config split cannot be trained. Load it whole, and use Trainer's FSDP or DDP."
NO_QUANTISATION = f"Quantised weights cannot be split among ranks. Split the 16-bit model, or quantise {_ONE_PROCESS}."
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
NO_BATCHING = (
    "Continuous batching does not run on a model that distributed_config split: each rank would form other batches. "
    "Pass a padded batch to generate."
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
    if options.get("quantization_config") is not None:
        raise ValueError(NO_QUANTISATION)
    for name in ("device_map", "max_memory", "offload_folder"):
        if options.get(name) is not None:
            raise ValueError(
                f"{name} cannot be used with distributed_config: each rank keeps its shard on its own device, and "
                f"offloads nothing. Leave it out, or load {_ONE_PROCESS}."
            )


def check_sizes(spec: DecoderSpec, config: DistributedConfig) -> None:
    if spec.is_recurrent or any(layer.post_norms for layer in spec.layers):
        raise Unsupported("keenvl does not split this family's layers among ranks.")
    splits_dense, whole_experts = config.tp_plan != {}, config.ep_size > 1
    if whole_experts and not spec.sparse_layers:
        raise ValueError("ep_size was given, and this model has no experts. Pass tp_size alone.")
    if obstacle := obstacle_to_splitting(spec, config.tp_size, splits_dense, whole_experts):
        counts = range(2, max(2 * config.tp_size, 8) + 1)
        fitting = [count for count in counts if not obstacle_to_splitting(spec, count, splits_dense, whole_experts)]
        raise ValueError(f"{obstacle}. These numbers of ranks would do: {', '.join(map(str, [1, *fitting]))}.")


def refuse_gradients(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """A forward pre-hook. The sums across ranks have no backward pass, so gradients would be silently wrong."""
    if torch.is_grad_enabled():
        tensors = (value for value in (*args, *kwargs.values(), *module.parameters()) if isinstance(value, Tensor))
        if kwargs.get("labels") is not None or any(tensor.requires_grad for tensor in tensors):
            raise ValueError(f"{NO_TRAINING} To evaluate, call it under torch.no_grad().")
