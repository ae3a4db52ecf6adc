"""Merging a PEFT LoRA adapter into lazy weights, as they stream past."""

import math
import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from keenvl.modeling.checkpoint.former_names import current_adapter_settings, current_names, with_current_names

from .files import Repository
from .lazy import LazyTensor

# These change more than a weight's value, so no merged weight can stand for them.
_UNMERGEABLE = (
    *("alora_invocation_tokens", "arrow_config", "fan_in_fan_out", "kasa_config", "layer_replication"),
    *("lora_bias", "monteclora_config", "use_bdlora", "use_qalora"),
)
# The others (PiSSA, OLoRA, LoftQ...) rewrite the base weights, and the adapter is relative to the rewritten ones.
_PLAIN_INITS = (True, False, "gaussian", "eva", "nora", "orthogonal")
_FACTOR = re.compile(r"(.+)\.(lora_(?:embedding_)?[AB]|lora_magnitude_vector|trainable_tokens_delta)(?:\.weight)?")
_WRAPPERS = re.compile(r"\.(base_layer|token_adapter)\b")


class Adapter:
    """An adapter's tensors, grouped by the weight that they change.

    `rename` gives the current name of a weight, `wanted` says whether it is exported, and `order` lists all the
    model's weights as its modules define them. keenvl's `backbone`, if there is one, knows its towers' former names.
    After a merge, `targets` lists what the adapter changes, wanted or not.
    """

    def __init__(
        self,
        files: Repository,
        rename: Callable[[str], str],
        wanted: Callable[[str], bool],
        order: list[str],
        backbone: Any,
    ) -> None:
        self.config = _read_config(files)
        self.targets: list[str] = []
        self._name, self._rename, self._wanted, self._order = files.name, rename, wanted, order
        self._factors: dict[str, dict[str, LazyTensor]] = defaultdict(dict)
        self._whole: dict[str, LazyTensor] = {}
        tensors = files.tensors("adapter_model.safetensors")
        former = [name for name in tensors if backbone is not None and current_names(backbone, name) != [name]]
        self.has_former_names = bool(former)
        if former:
            self.config |= current_adapter_settings(backbone, self.config)
            renamed = with_current_names(backbone, {name: tensors.pop(name).whole() for name in former})
            tensors |= {name: LazyTensor.of(tensor) for name, tensor in renamed.items()}
        for key, tensor in tensors.items():
            key = key.removeprefix("base_model.model.")
            if match := _FACTOR.fullmatch(key):
                self._factors[match[1]][match[2]] = tensor
            else:
                self._whole[rename(_WRAPPERS.sub("", key))] = tensor
        if not (self._factors or self._whole):
            raise ValueError(f"The adapter {files.name} holds no tensors.")

    def merge_into(self, weights: dict[str, LazyTensor], embedding: str, head: str) -> None:
        """Change `weights` to what PEFT computes with. A tied head comes apart if only one of the pair changes."""
        tied = weights.get(head) is weights[embedding]
        for name, tensor in self._whole.items():
            if self._applies_to(name, weights):
                # Training may have added tokens.
                start = 1 if name in (embedding, head) else 0
                self._check_shape(name, tensor.shape[start:], weights[name].shape[start:])
                weights[name] = tensor
        if tied and len(saved := self._whole.keys() & {embedding, head}) == 1:
            name = saved.pop()
            copied = name.removesuffix(".weight").endswith(tuple(self.config.get("modules_to_save") or ()))
            if not copied or self.config.get("ensure_weight_tying"):
                weights[embedding] = weights[head] = weights[name]

        for module, factors in self._factors.items():
            name, key = self._target(module)
            if not self._applies_to(name, weights):
                continue
            if "trainable_tokens_delta" not in factors:
                weights[name] = self._with_lora(weights[name], factors, name, key)
                continue
            for target in (embedding, head) if tied else (name,):
                weights[target] = self._with_trained_tokens(weights[target], factors["trainable_tokens_delta"], key)
        if head in weights:
            self._check_shape(head, weights[head].shape, weights[embedding].shape)

    def _applies_to(self, name: str, weights: dict[str, LazyTensor]) -> bool:
        self.targets.append(name)
        if not self._wanted(name):
            return False
        if name not in weights:
            raise ValueError(
                f"The adapter {self._name} changes {name}, which the model lacks or holds quantised. "
                f"It was trained on {self.config.get('base_model_name_or_path') or 'an unnamed model'}."
            )
        return True

    def _target(self, module: str) -> tuple[str, str]:
        """The weight that a wrapped module changes, and the name by which the adapter's config knows it."""
        path = _WRAPPERS.sub("", module)
        prefix = self._rename(f"{path}.")
        endings = tuple(f".{target}" for target in self.config.get("target_parameters") or ())
        targeted = [
            name
            for name in (self._order if endings else ())
            if name.startswith(prefix) and "." not in name.removeprefix(prefix) and f".{name}".endswith(endings)
        ]
        # PEFT wraps a module once for each of its targeted parameters, the first innermost, and saves no other hint.
        depth = module.count(".base_layer")
        if depth >= len(targeted):
            return f"{prefix}weight", path
        name = targeted[-1 - depth]
        return name, f"{path}.{name.removeprefix(prefix)}"

    def _with_lora(self, weight: LazyTensor, factors: dict[str, LazyTensor], name: str, key: str) -> LazyTensor:
        is_embedding = "lora_embedding_A" in factors
        needed = {"lora_embedding_A", "lora_embedding_B"} if is_embedding else {"lora_A", "lora_B"}
        if self.config.get("use_dora"):
            if is_embedding:
                raise ValueError(f"The adapter {self._name} puts DoRA on {name}, and only LoRA merges into embeddings.")
            needed.add("lora_magnitude_vector")
        if needed != factors.keys():
            raise ValueError(f"The adapter {self._name} has {sorted(factors)} for {name}, but needs {sorted(needed)}.")

        if is_embedding:
            left, right = factors["lora_embedding_A"].map(torch.t), factors["lora_embedding_B"].map(torch.t)
        else:
            left, right = factors["lora_B"], factors["lora_A"]
        # A convolution's `right` has the kernel's axes. A stack of experts shares one pair of matrices.
        experts = len(weight) if len(weight.shape) == 3 and len(right.shape) == 2 else 0
        self._check_shape(name, (len(left), *right.shape[1:]), weight.shape[1:] if experts else weight.shape)
        rank = len(right) // max(experts, 1)
        self._check_shape(f"the rank of {name}", (rank,), (self._setting("rank_pattern", "r", key),))
        alpha = self._setting("alpha_pattern", "lora_alpha", key)
        scale = alpha / (math.sqrt(rank) if self.config.get("use_rslora") else rank)

        def read(start: int, stop: int) -> torch.Tensor:
            if experts:
                # `right` is grouped by expert, `left` by rank.
                lefts = left.whole().unflatten(1, (rank, experts)).permute(2, 0, 1)[start:stop]
                change = lefts @ right.read(start * rank, stop * rank).unflatten(0, (-1, rank))
            else:
                change = left.read(start, stop).flatten(1) @ right.whole().flatten(1)
            rows = weight.read(start, stop)
            merged = rows.flatten(1) + scale * change.flatten(1)
            if magnitude := factors.get("lora_magnitude_vector"):
                merged *= magnitude.whole().reshape(-1, 1)[start:stop] / merged.norm(dim=1, keepdim=True)
            return merged.reshape(rows.shape)

        return LazyTensor(weight.shape, read, weight.dtype)

    def _with_trained_tokens(self, weight: LazyTensor, trained: LazyTensor, key: str) -> LazyTensor:
        indices = self.config["trainable_token_indices"]
        if isinstance(indices, dict):
            indices = next(listed for module, listed in indices.items() if key.endswith(module))
        if max(indices) >= len(weight):
            raise ValueError(f"The adapter {self._name} trains token {max(indices)}, which {key} has no row for.")
        tokens = torch.tensor(indices)

        def read(start: int, stop: int) -> torch.Tensor:
            inside = (start <= tokens) & (tokens < stop)
            return weight.read(start, stop).index_copy(0, tokens[inside] - start, trained.whole()[inside])

        return LazyTensor(weight.shape, read, weight.dtype)

    def _setting(self, patterns: str, default: str, key: str) -> int:
        for pattern, value in (self.config.get(patterns) or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", key):
                return value
        return self.config[default]

    def _check_shape(self, what: str, actual: tuple[int, ...], needed: tuple[int, ...]) -> None:
        if actual != needed:
            raise ValueError(
                f"The adapter {self._name} does not fit {what}: it has {list(actual)}, not {list(needed)}."
            )


def _read_config(files: Repository) -> dict:
    if not files.has("adapter_config.json"):
        raise FileNotFoundError(f"{files.folder} has no adapter_config.json.")
    config = files.json("adapter_config.json")
    if config.get("peft_type") != "LORA":
        raise ValueError(f"The adapter {files.name} has peft_type={config.get('peft_type')!r}. Only LORA is merged.")
    for setting in ("r", "lora_alpha"):
        if not isinstance(config.get(setting), int | float):
            raise ValueError(f"The adapter {files.name} has {setting}={config.get(setting)!r}, which is no number.")
    for setting in _UNMERGEABLE:
        if config.get(setting):
            raise ValueError(f"The adapter {files.name} sets {setting}, which cannot be merged into the weights.")
    init = config.get("init_lora_weights", True)
    if (init.lower() if isinstance(init, str) else init) not in _PLAIN_INITS:
        raise ValueError(
            f"The adapter {files.name} has init_lora_weights={init!r}, so it is relative to altered base weights. "
            "Merge it with PEFT and export the result."
        )
    return config
