"""A checkpoint as transformers would hold it in memory, with nothing loaded.

Stock transformers' model, built on the meta device, says which tensors there should be and what shape each has. The
stored tensors are brought to those names, which are also the ones that adapters use, and checked against it.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
import transformers

from keenvl.configuration.conventions import COMPUTED
from keenvl.configuration.description import Unsupported

from .adapter import Adapter
from .files import Repository
from .lazy import LazyTensor

if TYPE_CHECKING:
    from .declaration import Architecture

HEAD = "lm_head.weight"


@dataclass
class Checkpoint:
    source: Repository
    adapter: Repository | None
    config: transformers.PreTrainedConfig
    text_only: bool
    decoder: str
    """What the decoder's tensor names start with, such as `model.language_model.`."""
    expected: dict[str, tuple[int, ...]]
    weights: dict[str, LazyTensor]
    """Tensors leave this as they are given a place in a GGUF file. A tied head is not in it."""
    notes: list[str] = field(default_factory=list)
    adapter_needs_own_class: bool = False
    """Whether the adapter has keenvl's names for the tower, and so does not load onto stock's class."""

    @property
    def name(self) -> str:
        return f"{self.source.name}-{self.adapter.name}" if self.adapter and not self.own_adapter else self.source.name

    @property
    def own_adapter(self) -> bool:
        """Whether the adapter lies in the model's folder."""
        return self.adapter is self.source

    @property
    def text_config(self) -> Any:
        return self.config.get_text_config()

    @property
    def embedding(self) -> str:
        return f"{self.decoder}embed_tokens.weight"

    def holding(self, *names: str) -> Repository:
        """The adapter if it brings its own copy of one of these files, as training scripts save it, else the model."""
        return self.adapter if self.adapter and any(map(self.adapter.has, names)) else self.source


def listed(names: Iterable[str]) -> str:
    """The first few names, for an error message."""
    ordered = sorted(names)
    return ", ".join(ordered[:3]) + (f" and {len(ordered) - 3} more" if len(ordered) > 3 else "")


def load_checkpoint(
    source: Repository, architecture: Architecture, adapter: Repository | None, text_only: bool
) -> Checkpoint:
    if source.has("adapter_config.json"):
        if adapter and not adapter.folder.samefile(source.folder):
            raise ValueError(
                f"{source.folder} holds an adapter of its own, so {adapter.name} would be a second. "
                "Leave out --adapter, or move adapter_config.json out of the model's folder."
            )
        adapter = source
    config, skeleton = _build_skeleton(source, architecture)
    state = skeleton.state_dict(keep_vars=True)
    embedding = next(name for name in state if name.endswith("embed_tokens.weight"))

    def wanted(name: str) -> bool:
        left_out = text_only and architecture.is_tower(name)
        return not (left_out or name.endswith(COMPUTED) or architecture.unused(config, name))

    checkpoint = Checkpoint(
        source,
        adapter,
        config,
        text_only,
        decoder=embedding.removesuffix("embed_tokens.weight"),
        expected={name: tuple(tensor.shape) or (1,) for name, tensor in state.items() if wanted(name)},
        weights={architecture.rename(name): tensor for name, tensor in source.tensors().items()},
    )
    architecture.unpack(checkpoint)
    weights = checkpoint.weights = {name: tensor for name, tensor in checkpoint.weights.items() if wanted(name)}
    tied = state.get(HEAD) is state[embedding]
    if tied:
        _tie(weights, embedding)
    _check_tensors(checkpoint)

    if adapter:
        lora = Adapter(adapter, architecture.rename, wanted, list(state), _own_backbone(source, architecture))
        lora.merge_into(weights, embedding, HEAD)
        checkpoint.adapter_needs_own_class = lora.has_former_names
        if checkpoint.own_adapter:
            checkpoint.notes.append("The adapter in the model's folder was merged, as from_pretrained applies it too.")
        if text_only and any(map(architecture.is_tower, lora.targets)):
            checkpoint.notes.append("The adapter's changes to the vision and audio weights were left out with them.")
    if HEAD in weights and weights[HEAD].equals(weights[embedding]):
        del weights[HEAD]
    return checkpoint


def _own_backbone(source: Repository, architecture: Architecture) -> Any:
    """None where keenvl has no class of its own, on which an adapter could have been trained."""
    if (own_class := architecture.own_class) is None:
        return None
    with contextlib.suppress(Unsupported), torch.device("meta"):
        return own_class(own_class.config_class.from_dict(source.config())).model
    return None


def _build_skeleton(source: Repository, architecture: Architecture) -> tuple[Any, torch.nn.Module]:
    settings = source.config()
    quantization = settings.pop("quantization_config", None)
    if quantization and not architecture.reads_quantization(quantization):
        method = quantization.get("quant_algo") or quantization.get("quant_method") or "an unknown method"
        raise ValueError(f"{source.name} is quantised with {method}. Export the checkpoint that it was made from.")
    model_class = getattr(transformers, architecture.model_class)
    try:
        config = model_class.config_class.from_dict(architecture.translate_config(settings))
        with torch.device("meta"):
            return config, model_class(copy.deepcopy(config))
    except ImportError:
        raise
    except Exception as error:  # A bad value can fail anywhere in transformers, with any exception.
        reason = " ".join(f"{type(error).__name__}: {error}".split())
        raise ValueError(f"{source.folder / 'config.json'} is no {architecture.model_class}. {reason}") from error


def _tie(weights: dict[str, LazyTensor], embedding: str) -> None:
    """Either tensor may be the one that was saved. Two that differ stay apart, as they do in transformers."""
    stored = [weights[name] for name in (embedding, HEAD) if name in weights]
    if stored and stored[0].equals(stored[-1]):
        weights[embedding] = weights[HEAD] = stored[0]


def _check_tensors(checkpoint: Checkpoint) -> None:
    weights, expected, name = checkpoint.weights, checkpoint.expected, checkpoint.source.name
    if unknown := weights.keys() - expected.keys():
        raise ValueError(f"{name} has tensors with no mapping to GGUF: {listed(unknown)}.")
    if missing := expected.keys() - weights.keys():
        raise ValueError(f"{name} lacks tensors that its config calls for: {listed(missing)}.")
    for key, shape in expected.items():
        if weights[key].shape != shape:
            raise ValueError(f"{key} has shape {list(weights[key].shape)}, but the config calls for {list(shape)}.")
