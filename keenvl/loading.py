"""Choosing and loading the model that a command or `keenvl.ocr` runs."""

import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub.errors import StrictDataclassError
from peft import PeftConfig, PeftModel
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForImageTextToText, BitsAndBytesConfig, DistributedConfig

from keenvl.configuration.description import context_of
from keenvl.engine.dialects import COMPACT, RESULT_START, dialect_of
from keenvl.integrations.auto_processor import AutoProcessor
from keenvl.integrations.families import family_names, model_classes
from keenvl.modeling.checkpoint.options import settle_dtype
from keenvl.modeling.checkpoint.placement import GIB
from keenvl.processing.checkpoint import Checkpoint

ADAPTER_CONFIG = "adapter_config.json"
QUANTIZATIONS = {
    "int8": BitsAndBytesConfig(load_in_8bit=True),
    **{
        kind: BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type=kind, bnb_4bit_use_double_quant=True)
        for kind in ("nf4", "fp4")
    },
}


def _is_adapter(name: str) -> bool:
    try:
        files = Checkpoint(name, {})
        return files.find("config.json") is None and files.find(ADAPTER_CONFIG) is not None
    except (OSError, ValueError):  # which reading its config explains
        return False


def _read_config(name: str) -> Any:
    path = Path(name)
    is_local = path.is_absolute() or name.startswith(".") or path.exists()
    if is_local and not (path / "config.json").is_file():
        if (path / ADAPTER_CONFIG).is_file():
            raise ValueError(f"{name} is an adapter, and a whole model is needed here.")
        raise FileNotFoundError(f"{name} is not a folder with a config.json.")
    try:
        return AutoConfig.from_pretrained(name, trust_remote_code=False)
    except (StrictDataclassError, TypeError, AttributeError, LookupError, ArithmeticError) as error:
        raise ValueError(f"The config.json of {name} has a wrong or missing value: {error}") from error
    except OSError as error:
        if is_local:
            raise
        raise OSError(f"There is no folder {name}, and loading it from the Hub failed: {error}") from error


def load_config(name: str) -> Any:
    """For a command that needs one of keenvl's own families."""
    config = _read_config(name)
    if type(config) not in model_classes():
        raise ValueError(f"{name} is a {config.model_type} model. keenvl has {family_names()}.")
    return config


def context_length(config: Any) -> int | None:
    stated = getattr(text := config.get_text_config(), "max_position_embeddings", None)
    return stated and context_of(vars(text) | {"max_position_embeddings": stated})


def _placement(gpu_memory: float | None) -> dict[str, Any]:
    if torch.cuda.is_available():
        gpus: list[int | str] = list(range(torch.cuda.device_count()))
    elif torch.backends.mps.is_available():
        gpus = ["mps"]
    elif gpu_memory is None:
        return {}
    else:
        raise ValueError("--gpu-memory was given, and there is no GPU.")
    limits = None if gpu_memory is None else dict.fromkeys(gpus, int(gpu_memory * GIB))
    if torch.cuda.is_available() and torch.distributed.is_torchelastic_launched():
        # Each rank has a whole model on a GPU of its own.
        torch.cuda.set_device(gpu := int(os.environ["LOCAL_RANK"]) % len(gpus))
        limits = {gpu: limits[gpu] if limits else torch.cuda.mem_get_info(gpu)[0]}
    return {"device_map": "auto", "max_memory": limits}


def _with_adapter(model: Any, name: str, adapter: str, adapter_name: str = "default") -> Any:
    try:
        if PeftConfig.from_pretrained(adapter).is_prompt_learning:  # which lives in PEFT's wrapper, and in no layer
            return PeftModel.from_pretrained(model, adapter)
        report = model.load_adapter(adapter, adapter_name)
    except (ValueError, RuntimeError, SafetensorError) as error:
        raise ValueError(f"Cannot put the adapter {adapter} on {name}: {error}") from error
    # transformers only logs these, and the model would answer with part of the adapter.
    if unmatched := sorted({*report.missing_keys, *report.unexpected_keys}):
        raise ValueError(f"The adapter {adapter} does not fit {name}: only one of them has {unmatched[0]}.")
    return model


def with_named_adapters(model: Any, name: str, adapters: Mapping[str, str]) -> dict[str, str]:
    """Load them side by side. Each gets another name in the model, where one with a dot would break."""
    inner = {given: f"served_{number}_" for number, given in enumerate(adapters)}
    for given, adapter in adapters.items():
        _base_of(adapter, name)
        if _with_adapter(model, name, adapter, inner[given]) is not model:
            raise ValueError(f"{adapter} is a tuned prompt or prefix. Only adapters of weights can be served.")
    return inner


def load_model(
    name: str,
    config: Any,
    quantize: str | None = None,
    gpu_memory: float | None = None,
    adapter: str | None = None,
    dtype: str | None = None,
    kv_cache_dtype: str | None = None,
    split: DistributedConfig | None = None,
) -> Any:
    options = _placement(gpu_memory) if split is None else {"distributed_config": split}
    options |= {"dtype": dtype} if dtype else {}
    if quantize is not None:
        options["quantization_config"] = QUANTIZATIONS[quantize]
    if kv_cache_dtype is not None:
        if type(config) not in model_classes():
            raise ValueError(f"--kv-cache-dtype needs one of keenvl's own families, and {name} is {config.model_type}.")
        options["kv_cache_dtype"] = kv_cache_dtype
    settle_dtype(options)  # which transformers' own classes would not do
    model = AutoModelForImageTextToText.from_pretrained(name, config=config, **options)
    return model if adapter is None else _with_adapter(model, name, adapter)


def stopping_with_its_turn(model: Any, processor: Any) -> Any:
    """Some checkpoints name only the end of a document as a stop token, and would write the next turns too."""
    if type(model.config) in model_classes():
        tokenizer, settings = processor.tokenizer, model.generation_config
        given = settings.eos_token_id
        stops = [] if given is None else [given] if isinstance(given, int) else list(given)
        ends = [tokenizer.eos_token_id]
        if dialect_of(tokenizer) is COMPACT:  # or it would make up its tools' results
            ends.append(tokenizer.backend_tokenizer.token_to_id(RESULT_START))
        if missing := [token for token in ends if token is not None and token not in stops]:
            settings.eos_token_id = [*stops, *missing]
    return model


def _base_of(adapter: str, model: str | None) -> str:
    settings = Checkpoint(adapter, {}).read_json(ADAPTER_CONFIG)
    if "peft_type" not in settings:
        raise ValueError(f"{adapter} is not an adapter: it has no {ADAPTER_CONFIG} that gives a peft_type.")
    if not (base := model or settings.get("base_model_name_or_path")):
        raise ValueError(f"{adapter} does not name its base model. Give that as --model, and this as --adapter.")
    return base


@dataclass(frozen=True)
class NamedModel:
    """What `--model` and `--adapter` name: any image-text model. No weights have been read."""

    name: str
    adapter: str | None
    config: Any
    kv_cache_dtype: str | None = None

    @classmethod
    def of(
        cls, model: str | None, adapter: str | None, default: Callable[[], str], kv_cache_dtype: str | None = None
    ) -> "NamedModel":
        if model is not None and _is_adapter(model):
            if adapter is not None:
                raise ValueError(f"{model} is an adapter too. With --adapter, --model is the base model.")
            model, adapter = None, model
        name = (model or default()) if adapter is None else _base_of(adapter, model)
        try:
            config = _read_config(name)
        except OSError as error:
            if model is not None or adapter is None:
                raise
            raise OSError(
                f"{error} It is the base model of {adapter}; give another with --model and --adapter."
            ) from error
        if type(config) not in model_classes():
            if type(config) not in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
                raise ValueError(f"{name} is a {config.model_type} model, which does not answer about pictures.")
            notice = f"{name} runs on transformers' class: keenvl has none for the model type {config.model_type!r}."
            print(notice, file=sys.stderr)
        return cls(name, adapter, config, kv_cache_dtype)

    def load_processor(self) -> Any:
        """The adapter's if one was saved with it, since training may have changed the template or the picture size."""
        source = self.name
        if self.adapter is not None:
            files = Checkpoint(self.adapter, {})
            source = self.adapter if files.processor_config or files.find("preprocessor_config.json") else source
        if type(self.config) in model_classes():
            options = {} if source == self.name else {"context_length": context_length(self.config)}
            return AutoProcessor.from_pretrained(source, **options)
        processor = transformers.AutoProcessor.from_pretrained(source, trust_remote_code=False)
        if not isinstance(processor, transformers.ProcessorMixin):  # it falls back on a bare tokenizer
            raise OSError(f"{source} has no processor that transformers can load.")
        return processor

    def load_model(self, quantize: str | None, gpu_memory: float | None) -> Any:
        return load_model(
            self.name, self.config, quantize, gpu_memory, self.adapter, kv_cache_dtype=self.kv_cache_dtype
        )
