"""A model as the engine sees it."""

import threading
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from math import prod
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from keenvl.engine.batch import DeviceBatch
from keenvl.engine.model import Picture, Prompt, StateSpec, Version, Workload
from keenvl.kernels.backends import triton_ops
from keenvl.kernels.ops import Ops
from keenvl.modeling.adapters import check_adapter_name, refuse_activated_lora, under_adapter
from keenvl.modeling.backbone import Backbone
from keenvl.modeling.inputs.prompt import Visual
from keenvl.modeling.layers.context import is_bare
from keenvl.modeling.layers.experts import Experts
from keenvl.modeling.losses import capped

PER_TOKEN = ("input_ids", "attention_mask", "mm_token_type_ids", "moe_mm_token_type_ids", "token_type_ids")
# cuBLAS has a kernel for every 8 rows, and waits for the GPU to load each. Padding is free while weights are the cost.
_HEAD_ROWS = 64
_FETCHING = 40  # times as long as reading, for an offloaded expert that is on the GPU about half of the time


def _one_row(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """A request's inputs as tensors, with a row axis and no padding."""
    tensors = {name: value for name, value in inputs.items() if value is not None}
    if "input_ids" not in tensors:
        raise ValueError("A request is a processor's output, which has input_ids, or a list of token ids.")
    for name, value in tensors.items():
        if name == "mm_encoder_outputs" and isinstance(value, Mapping):  # the towers' outputs, by kind
            continue
        try:
            tensor = value if isinstance(value, Tensor) else torch.from_numpy(np.array(value))
        except (TypeError, ValueError):
            raise TypeError(f"{name} must hold numbers, not {value!r:.60}. Use the processor's output.") from None
        tensors[name] = torch.atleast_2d(tensor).cpu() if name in PER_TOKEN else tensor

    ids = tensors["input_ids"]
    if ids.ndim != 2 or len(ids) != 1 or not ids.numel() or ids.is_floating_point():
        raise ValueError(f"A request is one row of one or more token ids, not {ids.dtype} {list(ids.shape)}.")
    if (mask := tensors.pop("attention_mask", None)) is not None:
        if odd := [name for name in PER_TOKEN if name in tensors and tensors[name].shape != mask.shape]:
            raise ValueError(f"attention_mask is {list(mask.shape)}, and {odd[0]} is {list(tensors[odd[0]].shape)}.")
        tensors |= {name: tensors[name][:, mask[0].bool()] for name in PER_TOKEN if name in tensors}
    return tensors


def _on_host(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.detach().to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)


class Runnable:
    """`keenvl.engine.model.Model`, for one of our models under one adapter."""

    def __init__(self, model: Any, adapter: str | None = None, view: Backbone | None = None) -> None:
        self._model, self.adapter = model, adapter
        self._backbone: Backbone = view or model.model
        probe, self.peers = self._backbone.probe(), self._backbone.peers
        self.device, self.ops = probe.device, self._backbone.backends.ops_for(probe, False)
        self._spec = spec = self._backbone.decoder.spec
        self.context, self.hidden_width, self.is_recurrent = spec.context, spec.hidden, spec.is_recurrent
        self._adapted: dict[str | None, tuple[object, Runnable]] = {}
        self._kept: weakref.WeakValueDictionary[bytes, Visual] = weakref.WeakValueDictionary()
        self._lock = threading.Lock()

    ops: Ops

    @property
    def vocabulary(self) -> int:
        return self._backbone.vocabulary

    @property
    def feature_levels(self) -> int:
        return self._backbone.feature_levels

    def version(self, max_age: float = 0) -> Version:
        return self._backbone.version(max_age)

    def with_adapter(self, name: str | None, version: Version) -> "Runnable":
        if name is not None:
            check_adapter_name(self._model, name)
        weights, adapted = self._adapted.get(name, (None, None))
        if adapted is None or weights != version.weights:
            adapted = Runnable(self._model, name, under_adapter(self._backbone, name))
            refuse_activated_lora(self._model, adapted._backbone)
            self.version()  # if another thread changed the model meanwhile, no later request gets this `version`
            current = {key: value for key, value in self._adapted.items() if value[0] == version.weights}
            self._adapted = current | {name: (version.weights, adapted)}
        return adapted

    def describe_state(self) -> list[StateSpec | None]:
        return self._backbone.decoder.describe_state(self._backbone.probe())

    def describe_work(self) -> Workload:
        decoder, held, routed = self._backbone.decoder, set[Tensor](), list[Tensor]()
        for layer in decoder.layers:
            groups = [list(module.parameters()) for module in layer.modules() if isinstance(module, Experts)]
            held.update(*groups)
            routed += groups[0] if groups else []  # the first takes the text
        weights = *decoder.layers.parameters(), *self._model.lm_head.parameters()
        dense = [weight for weight in weights if weight not in held]
        picked = max((it.top_k / it.experts for it in decoder.spec.mixtures), default=0)
        return Workload(
            dense_bytes=sum(weight.nbytes for weight in dense),
            expert_bytes=sum(it.nbytes * (1 if it.device.type == self.device.type else _FETCHING) for it in routed),
            picked=picked,
            multiplied=sum(map(Tensor.numel, dense)) + int(picked * sum(map(Tensor.numel, routed))),
        )

    def read(self, inputs: Mapping[str, Any]) -> Prompt:
        media = _one_row(inputs)
        layout = self._backbone.read_prompt(media.pop("input_ids"), None, None, None, media)
        digests = layout.identify_pictures()
        pictures = [
            Picture(digest, self._keep(item.visual, digest), item.columns)
            for item, digest in zip(layout.placed, digests, strict=True)
        ]
        return Prompt(layout.tokens[0], pictures)

    def _keep(self, visual: Visual, digest: bytes) -> Visual:
        """One copy for all requests with this picture, which the caller cannot change under its digest."""
        with self._lock:
            kept = self._kept.get(digest)
        if kept is not None:
            return kept
        if visual.features is not None:
            copy = replace(visual, features=self._like_the_towers(visual.features))
        else:
            assert visual.pixels is not None
            copy = replace(visual, pixels=_on_host(visual.pixels, next(self._backbone.towers[0].parameters()).dtype))
        with self._lock:
            return self._kept.setdefault(digest, copy)

    def _like_the_towers(self, features: Tensor) -> Tensor:
        """A step joins them to other requests' features, and must not fail for all because of these."""
        (levels, _, width), most = features.shape, self.feature_levels
        if width != self.hidden_width or levels > most:
            raise ValueError(
                f"mm_encoder_outputs has features of width {width} for {levels} layers. "
                f"This model takes a width of {self.hidden_width}, for at most {most}."
            )
        return F.pad(_on_host(features, self._backbone.probe().dtype), (0, 0, 0, 0, 0, most - levels))

    def blank_visuals(self) -> tuple[Visual, int]:
        blank = self._backbone.blank_visual()
        return blank, self._backbone.patch_budget // prod(blank.grid)

    def encode(self, visuals: Sequence[Visual]) -> Tensor:
        # Requests that came encoded may share a step with others that have pixels.
        runs = groupby(visuals, lambda visual: visual.features is None)
        parts = [self._backbone.encode_in_chunks(list(run)).to(self.device) for _, run in runs]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)

    def run(self, batch: DeviceBatch) -> Tensor:
        hidden = self._backbone(batch=batch).last_hidden_state[0]
        return hidden if batch.wanted is None else hidden[batch.wanted.to(hidden.device)]

    def logits(self, hidden: Tensor) -> Tensor:
        head, count = self._model.lm_head, hidden.shape[0] * hidden.shape[1]
        if self.adapter is not None:
            head = under_adapter(head, self.adapter)
        is_plain = self.ops.fuses and is_bare(head, nn.Linear) and hidden.device == head.weight.device
        if is_plain and count == 1:
            logits = triton_ops().project(hidden[0].contiguous(), [head.weight])[None]
        elif is_plain and count > _HEAD_ROWS // 4 and (padding := -count % _HEAD_ROWS):
            logits = head(F.pad(hidden.flatten(0, 1), (0, 0, 0, padding)))[:count].unflatten(0, hidden.shape[:2])
        else:
            logits = head(hidden)
        return capped(logits, self._spec)

    def record_decoding(self, backend: str) -> None:
        self._backbone.backends.record("decoding", backend)
