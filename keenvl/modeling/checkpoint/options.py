"""Settling `from_pretrained`'s dtype, kernels, quantisation and placement, before any weight is read."""

from typing import Any, NamedTuple

import torch
from transformers import PreTrainedConfig
from transformers.integrations.peft import maybe_load_adapters

from keenvl.configuration.conventions import HUB_OPTIONS
from keenvl.configuration.description import Unsupported
from keenvl.kernels.backends import triton_runs_on
from keenvl.modeling.checkpoint.placement import Placement, free_bytes, gib, plan
from keenvl.modeling.checkpoint.prequantised import foreign_format, safetensors_files, survey, with_quantisation
from keenvl.modeling.checkpoint.quantizer import METHOD, PackingConfig, packing_config
from keenvl.modeling.checkpoint.reading import open_tensors
from keenvl.modeling.layers.experts_backends import backend_named
from keenvl.modeling.parallel.limits import check_options

_AUTOMATIC = ("auto", "balanced", "balanced_low_0", "sequential")


def _runs_on_a_cpu_without_bf16(device_map: Any) -> bool:
    if device_map in (None, *_AUTOMATIC):
        on_cpu = torch.get_default_device().type == "cpu" and not torch.accelerator.is_available()
    else:
        places = device_map.values() if isinstance(device_map, dict) else [device_map]
        on_cpu = all(str(place) in ("cpu", "disk") for place in places)
    return on_cpu and not any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def settle_dtype(options: dict[str, Any]) -> None:
    if all(options.get(name) in (None, "auto") for name in ("dtype", "torch_dtype")):
        # float32 is BitsAndBytesConfig's default, so only another compute dtype is a choice.
        compute_dtype = getattr(options.get("quantization_config"), "bnb_4bit_compute_dtype", torch.float32)
        if compute_dtype != torch.float32:
            options["dtype"] = compute_dtype
        elif _runs_on_a_cpu_without_bf16(options.get("device_map")):
            options["dtype"] = torch.float32


def _hub_options(options: dict[str, Any]) -> dict[str, Any]:
    return {name: options[name] for name in HUB_OPTIONS if options.get(name) is not None}


def checkpoint_of(source: Any, options: dict[str, Any]) -> Any:
    """`source`, or if that is an adapter, its base model."""
    return maybe_load_adapters(source, _hub_options(options), **options.get("adapter_kwargs") or {})[1]


def config_of(model_class: Any, source: Any, options: dict[str, Any]) -> Any:
    if isinstance(config := options.get("config"), PreTrainedConfig):
        return config
    return model_class.config_class.from_pretrained(config or source, **_hub_options(options))


def _dtype_of(config: Any, options: dict[str, Any]) -> Any:
    dtypes = options.get("dtype"), options.get("torch_dtype"), config.dtype, config.text_config.dtype, torch.bfloat16
    dtype = next(it for it in dtypes if it not in (None, "auto"))
    return dtype.get("", torch.float32) if isinstance(dtype, dict) else dtype


def _settle_format(model_class: Any, source: Any, options: dict[str, Any]) -> dict[str, Any] | None:
    """If another library quantised the checkpoint, pass it off as one of ours, and return its weights."""
    try:
        config = config_of(model_class, source, options)
    except OSError:  # which transformers explains
        return None
    if (format := foreign_format(config, source, **_hub_options(options))) is None:
        return None
    tensors = options.get("state_dict") or open_tensors(
        safetensors_files(source, options.get("variant"), **_hub_options(options)), weights_only=True
    )
    if not tensors:
        raise Unsupported(f"keenvl reads {format.method} from safetensors files, and found none in {source}.")

    if config is not options.get("config"):  # transformers applies these only to a config that it reads itself
        for name in options.keys() - {"dtype", "torch_dtype", "quantization_config"}:
            if hasattr(config, name):
                setattr(config, name, options.pop(name))
    dtype = _dtype_of(config, options)
    model = model_class.without_weights(with_quantisation(config, None), dtype)
    settings, weights = survey(model, format, tensors, source, options.get("key_mapping") or {})
    options.pop("torch_dtype", None)
    options |= {"config": with_quantisation(config, settings), "dtype": dtype}  # not the first float's, a scale's maybe
    return weights


def _settle_placement(model_class: Any, source: Any, options: dict[str, Any]) -> Placement | None:
    from accelerate.utils import get_max_memory  # a bundle runs without accelerate until it is given a device_map

    config = config_of(model_class, source, options)
    stored = dict(getattr(config, "quantization_config", None) or {})
    packing = PackingConfig(**stored) if stored.get("quant_method") == METHOD else options.get("quantization_config")
    footprint = model_class.footprint(config, _dtype_of(config, options), packing)

    given = options.get("max_memory")
    memory = get_max_memory(dict(given) if given else None)
    # A GPU may share the host's memory. accelerate then leaves the host out, and what MPS is given is not there twice.
    memory.setdefault("cpu", max(0, free_bytes(torch.device("cpu")) - memory.get("mps", 0)) if given else 0)
    gpus = [memory.get(index, 0) for index in range(torch.cuda.device_count())]
    placement = plan(footprint, gpus, memory["cpu"])
    named = options.get("experts_implementation") or config.text_config._experts_implementation
    # Offloaded experts run on Triton, so with another back end it is whole layers that are offloaded.
    allows_triton = backend_named(named.get("text_config") if isinstance(named, dict) else named) in ("auto", "triton")
    if placement.kind == "experts" and allows_triton and triton_runs_on(torch.device("cuda", placement.gpu)):
        options["device_map"] = {"": placement.gpu}
        return placement

    if footprint.total > sum(memory.values()) and options.get("offload_folder") is None:
        raise ValueError(
            f"The model needs {gib(footprint.total)}, and the GPUs and the host have {gib(sum(memory.values()))} "
            "between them. Quantise it, or pass an offload_folder. `keenvl plan` shows what each precision needs."
        )
    options["max_memory"] = memory
    return None


class Settled(NamedTuple):
    placement: Placement | None = None  # if the experts are to be offloaded
    weights: dict[str, Any] | None = None  # if another library quantised them


def settle_options(model_class: Any, source: Any, options: dict[str, Any]) -> Settled:
    """Rewrite `options` for transformers' loader."""
    check_options(options)
    settle_dtype(options)
    if options.get("use_kernels") is None and options.get("kernel_config") is None:  # which transformers takes for True
        options["use_kernels"] = False
    if options.get("quantization_config") is not None:
        options["quantization_config"] = packing_config(options["quantization_config"])
    weights = _settle_format(model_class, source, options)
    is_automatic = isinstance(options.get("device_map"), str) and options["device_map"] in _AUTOMATIC
    return Settled(_settle_placement(model_class, source, options) if is_automatic else None, weights)
