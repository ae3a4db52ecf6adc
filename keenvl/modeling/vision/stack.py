"""A tower's blocks, replayed from a CUDA graph when the pictures are too small to keep the GPU busy."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from keenvl.engine.graphs import Graphs, current_device, may_replay, step_lock
from keenvl.kernels.operands import AttentionPlan, Rotation, Span, pinned
from keenvl.modeling.layers.recording import Recording
from keenvl.modeling.watch import Watch

GRAPH_PATCHES, _STEP = 4096, 256  # with more, the host launches a block far faster than an H100 runs it
_MOST_SPANS = 8


def _is_trained_in_a_checkpoint(block: nn.Module) -> bool:
    is_checkpointed = block.training and torch.is_grad_enabled() and getattr(block, "gradient_checkpointing", False)
    return bool(is_checkpointed) and any(weight.requires_grad for weight in block.parameters())


class BlockStack(nn.ModuleList):
    def __init__(self, blocks: Iterable[nn.Module]) -> None:
        super().__init__(blocks)
        self._watch, self._graphs = Watch(), Graphs()
        self._compiled_for: int | None = None  # a layout

    def within_depth(self, taps: Sequence[int]) -> set[int]:
        return set(taps) & set(range(len(self)))

    def run(
        self, x: Tensor, record: Recording, plan: AttentionPlan, rotation: Rotation | None, taps: Sequence[int] = ()
    ) -> list[Tensor]:
        """The output of each block in `taps`, in order of depth, and then of the last. `x` is [(rows,) patches, H]."""
        is_small = x.shape[:-1].numel() <= GRAPH_PATCHES and len(plan.spans) <= _MOST_SPANS and plan.mask is None
        if is_small and record.ops.fuses and not record.is_on and may_replay(x) and not torch.is_grad_enabled():
            self._watch.look(self)
            if self._watch.is_capturable:
                with step_lock, current_device(x.device):
                    if (outputs := self._replay(x, record, plan, rotation, tuple(taps))) is not None:
                        return outputs
        return self._run(x, record, plan, rotation, taps)

    def _run(
        self, x: Tensor, record: Recording, plan: AttentionPlan, rotation: Rotation | None, taps: Sequence[int]
    ) -> list[Tensor]:
        outputs = []
        record.keep(x)
        for depth, block in enumerate(self):
            if not x.requires_grad and _is_trained_in_a_checkpoint(block):
                x = x.detach().requires_grad_()  # a reentrant checkpoint has no backward pass unless its input does
            x = block(x, ops=record.ops, plan=plan, rotation=rotation)
            record.keep(x)
            if depth in taps:
                outputs.append(x)
        return [*outputs, x]

    def _replay(
        self, x: Tensor, record: Recording, plan: AttentionPlan, rotation: Rotation | None, taps: tuple[int, ...]
    ) -> list[Tensor] | None:
        """All rows lie end to end, then padding that no span covers."""
        (length, width), graphs, device = x.shape[-2:], self._graphs, x.device
        count, seats = x.shape[:-1].numel(), 1 if len(plan.spans) == 1 else _MOST_SPANS
        padded = count + -count % _STEP
        graphs.follow(self._watch.layout, device)
        levels = 1 + len(self.within_depth(taps))
        states = graphs.buffer("states", (levels, GRAPH_PATCHES, width), x.dtype, device)
        spans = graphs.buffer("spans", (_MOST_SPANS, 3), torch.int32, device)
        head_width = 0 if rotation is None else rotation.cos.shape[1]
        tables = graphs.buffer("rope", (2, GRAPH_PATCHES, head_width), torch.float32, device)

        def work() -> Tensor:
            bounds = [Span(0, 0, padded)] + [Span(0, 0, 0)] * (seats - 1)  # the host only sizes the grid by these
            longest = AttentionPlan(bounds, causal=False, _tables={device: spans})
            held = rotation and rotation._replace(cos=tables[0, :padded], sin=tables[1, :padded])
            for state, output in zip(states, self._run(states[:1, :padded], record, longest, held, taps), strict=True):
                state[:padded] = output[0]
            return states

        if self._compiled_for != self._watch.layout:  # the first pass is eager, and so compiles the kernels
            self._compiled_for = self._watch.layout
            return None
        if (graph := graphs.obtain((padded, seats, taps, x.dtype), work, device)) is None:
            return None
        flat = [(0, row * length + start, row * length + stop) for row, start, stop in plan.spans]
        spans[:seats].copy_(pinned(flat + [(0, 0, 0)] * (seats - len(flat)), device, torch.int32), non_blocking=True)
        states[0, :count] = x.flatten(0, -2)
        if rotation is not None:
            tables[0, :count], tables[1, :count] = rotation.cos, rotation.sin
        return list(graph.replay()[:, :count].clone().unflatten(1, x.shape[:-1]))
