"""A model as the batch scheduler sees it: prompts prefilled side by side, and decode steps over its rows."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from keenvl.engine.cache import KVLayer
from keenvl.engine.graphs import GraphPool
from keenvl.engine.request import Request
from keenvl.engine.rows import PaddedRows, Rows, SeparateRows
from keenvl.kernels.operands import AttentionPlan, upload
from keenvl.modeling.backbone import Backbone
from keenvl.modeling.checkpoint.placement import free_bytes
from keenvl.modeling.inputs.prompt import Placed, Prompt, Visual
from keenvl.modeling.layers.context import Context
from keenvl.modeling.layers.rope import rotation_for
from keenvl.modeling.step import DecodeStep

_PER_TOKEN = ("input_ids", "attention_mask", "mm_token_type_ids", "moe_mm_token_type_ids")
_BYTES_A_SCORE = 64  # top-p sorts a copy of the scores, with 64-bit indices


def _one_row(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """A request's inputs as tensors, with a row axis and no padding."""
    tensors = {name: value for name, value in inputs.items() if value is not None}
    if "input_ids" not in tensors:
        raise ValueError("A request is a processor's output, which has input_ids, or a list of token ids.")
    for name, value in tensors.items():
        try:
            tensor = value if isinstance(value, Tensor) else torch.from_numpy(np.array(value))
        except (TypeError, ValueError):
            raise TypeError(f"{name} must hold numbers, not {value!r:.60}. Use the processor's output.") from None
        tensors[name] = torch.atleast_2d(tensor).cpu() if name in _PER_TOKEN else tensor

    ids = tensors["input_ids"]
    if ids.ndim != 2 or len(ids) != 1 or not ids.numel() or ids.is_floating_point():
        raise ValueError(f"A request is one row of one or more token ids, not {ids.dtype} {list(ids.shape)}.")
    if (mask := tensors.pop("attention_mask", None)) is not None:
        tensors |= {name: tensors[name][:, mask[0].bool()] for name in _PER_TOKEN if name in tensors}
    return tensors


@dataclass
class BatchRunner:
    backbone: Backbone
    head: Any
    graphs: GraphPool

    def __post_init__(self) -> None:
        probe = self.backbone.probe()
        self.device, self._dtype = probe.device, probe.dtype
        self.uses_triton = self.backbone.backends.ops_for(probe, False).name == "triton"

    def cache_columns(self, share: float) -> int:
        """How many tokens of cache fit into this share of the free memory, on the device that fills up first."""
        decoder = self.backbone.decoder
        layer_bytes = 2 * decoder.spec.kv_heads * decoder.spec.head_width * self._dtype.itemsize
        weights = (next(layer.parameters()) for layer in decoder.layers)
        depths = Counter(self.device if weight.is_meta else weight.device for weight in weights)
        return min(int(share * free_bytes(device)) // (depth * layer_bytes) for device, depth in depths.items())

    def sampling_rows(self, share: float) -> int:
        """How many rows' scores fit into this share of the free memory."""
        return int(share * free_bytes(self.device)) // (self.backbone.vocabulary * _BYTES_A_SCORE)

    def read(self, inputs: Mapping[str, Any]) -> tuple[list[int], Prompt]:
        """Check a request and lay it out. This runs nothing, so another thread may do it."""
        media = _one_row(inputs)
        ids = media.pop("input_ids")
        prompt = self.backbone.read_prompt(ids, None, None, None, media)
        prompt.placed = [replace(item, visual=self._pinned(item.visual)) for item in prompt.placed]
        return ids[0].tolist(), prompt

    def _pinned(self, visual: Visual) -> Visual:
        """A copy from ordinary memory would wait for the steps in flight. A long video goes up piece by piece."""
        pixels = visual.pixels
        if self.device.type != "cuda" or pixels is None or not pixels.is_cpu:
            return visual
        if prod(visual.grid) > self.backbone.patch_budget:
            return visual
        with torch.cuda.device(self.device):
            return replace(visual, pixels=pixels.contiguous().pin_memory())

    def _uploaded(self, visual: Visual) -> Visual:
        if self.device.type != "cuda" or visual.pixels is None or not visual.pixels.is_pinned():
            return visual
        return replace(visual, pixels=visual.pixels.to(self.device, non_blocking=True))

    def open_rows(self, first: Request) -> Rows:
        step = DecodeStep(self.backbone, self.head)
        if step.prepare(self.graphs, first.prompt):
            return SeparateRows(step, self.graphs, step.signature)
        return PaddedRows(self._padded_step)

    def prefill(self, requests: Sequence[Request], rows: Rows) -> Tensor:
        """The prompts are packed end to end in one row, so no work goes to padding."""
        lengths = [request.prompt_length for request in requests]
        ends = np.cumsum(lengths)
        placed = [
            Placed(self._uploaded(item.visual), 0, item.columns + start)
            for request, start in zip(requests, ends - lengths, strict=True)
            for item in request.prompt.placed
        ]
        prompt = Prompt(np.concatenate([request.prompt.table for request in requests], axis=1), placed)
        self.backbone.encode_prompt(prompt)

        ids = upload(np.concatenate([request.output.prompt_ids for request in requests])[None], self.device)
        restarts = torch.cat([torch.arange(length, device="cpu") for length in lengths])[None]  # mark each prompt off
        out = self.backbone(ids, position_ids=restarts, cache=DynamicCache(), prompt=prompt)

        by_layer = [layer.buffer[0, : layer.length].split(lengths) for layer in out.cache.layers]
        for request, layers in zip(requests, zip(*by_layer, strict=True), strict=True):
            rows.add(request, list(layers))
        hidden = out.last_hidden_state[0]
        return self.head(hidden[upload(ends - 1, hidden.device)])

    def decode(self, requests: Sequence[Request], rows: Rows) -> Tensor:
        logits = rows.step(requests)
        self.backbone.backends.record("decoding", rows.backend)
        return logits

    def _padded_step(self, tokens: Tensor, positions: Tensor, plan: AttentionPlan, cache: list[KVLayer]) -> Tensor:
        backends, decoder, hidden = self.backbone.backends, self.backbone.decoder, self.backbone.embed(tokens)
        rotation = rotation_for(decoder.spec.rope, positions)
        context = Context(backends, backends.ops_for(hidden, False), False, rotation, plan, cache)
        return self.head(decoder(hidden, context).last_hidden_state)
