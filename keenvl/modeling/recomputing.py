"""Gradient checkpointing on CUDA graphs, for training steps that are too small to keep the GPU ahead of the host.

A checkpointed layer keeps nothing but its input, so it is two pure functions: its forward pass, and that again with the
backward pass. Each is one graph. All rows lie end to end, then padding, whose gradients are zero.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from keenvl.configuration.description import DecoderSpec
from keenvl.engine.graphs import CudaGraph, Graphs, current_device, is_dry_run, step_lock
from keenvl.kernels.backends import triton_ops
from keenvl.kernels.operands import AttentionPlan, Segments, Span, product_dtype, upload
from keenvl.modeling.layers.context import Context
from keenvl.modeling.watch import Watch, optimizer_steps

MOST_TOKENS, _STEP = 8192, 256  # with more, an H100 runs a layer more slowly than the host launches it
_SEATS = 4, 16, 64  # for segments
_FREE_SHARE = 0.1  # of the card. The graphs keep one layer's activations for good, which a full card cannot spare


def _is_plainly_checkpointed(layer: Any) -> bool:
    function: Any = getattr(layer, "_gradient_checkpointing_func", None)
    is_plain = isinstance(function, functools.partial) and function.func is checkpoint
    return (
        is_plain and function.keywords.keys() <= {"use_reentrant"} and layer.gradient_checkpointing and layer.training
    )


def _has_plain_layers(spec: DecoderSpec) -> bool:
    """Each takes the hidden state alone, and attends causally to all of a span, with heads that flash attention has."""
    heads = [it for it in spec.attentions if it.head_width <= 128 and it.head_width % 8 == 0]
    plain = [it for it in heads if not (it.window or it.both_ways) and it.kv_layer is None]
    return len(plain) == len(spec.layers) and spec.per_layer_input is None


def _suits_graphs(hidden: Tensor, context: Context) -> bool:
    backends = context.backends
    in_16_bits = product_dtype(hidden.device, hidden.dtype).itemsize == 2  # for flash attention
    on_triton = context.ops.name == "triton" and backends.allows_triton_experts and not backends.use_hub
    is_own_work = hidden.is_cuda and not (is_dry_run() or torch.cuda.is_current_stream_capturing())
    return in_16_bits and on_triton and is_own_work and not backends.offloads_experts


def _has_room(device: torch.device) -> bool:
    free, total = torch.cuda.mem_get_info(device)
    return free > _FREE_SHARE * total


@contextlib.contextmanager
def _with_aliases(layer: nn.Module) -> Iterator[list[Tensor]]:
    """Other leaves over the trainable weights' memory. Autograd ties a leaf to the stream that first used it."""
    held = [(module._parameters, name, it) for module in layer.modules() for name, it in module._parameters.items()]
    aliases: dict[Any, Any] = {
        weight: nn.Parameter(weight.detach()) for weight in layer.parameters() if weight.requires_grad
    }
    try:
        for parameters, name, weight in held:
            parameters[name] = aliases.get(weight, weight)
        yield list(aliases.values())
    finally:
        for parameters, name, weight in held:
            parameters[name] = weight


class _Layer(NamedTuple):
    forward: CudaGraph
    backward: CudaGraph
    gradients: dict[nn.Parameter, Tensor]  # where `backward` leaves those of the weights that it uses
    eager_backward: Callable[[], Tensor]
    addresses: dict[nn.Parameter, int]  # of all weights

    def run_backward(self) -> Tensor:
        """Since the forward pass, weights may have moved, as they do when FSDP gathers them again."""
        has_moved = any(weight.data_ptr() != address for weight, address in self.addresses.items())
        return self.eager_backward() if has_moved else self.backward.replay()


@dataclass
class _Captured:
    """The graphs of all layers for one size, and the buffers that they read and write."""

    graphs: Graphs
    tables: list[Tensor]  # what describes the tokens
    states: Tensor  # [3, tokens, H]: a layer's input, its output's gradient, and either graph's result
    layers: list[_Layer]


@dataclass(eq=False)
class Replays:
    """One batch's way through the layers. Others may come between its forward and its backward pass."""

    captured: _Captured
    tables: list[Tensor]
    layout: int
    latest: list[object]  # what marks the pass whose tables are in the buffers

    def run(self, index: int, hidden: Tensor) -> Tensor:
        layer = self.captured.layers[index]
        return _Replay.apply(self, layer, hidden, *layer.gradients)

    @contextlib.contextmanager
    def replaying(self, work: Callable[[], Tensor], *inputs: Tensor) -> Iterator[Tensor]:
        captured, like = self.captured, inputs[0]
        count = like.shape[:-1].numel()
        with step_lock, current_device(like.device):
            captured.graphs.follow(self.layout, like.device)
            if self.latest[0] is not self.tables:
                self.latest[0] = None
                torch._foreach_copy_(captured.tables, self.tables)
                captured.states[:2, count:] = 0
                self.latest[0] = self.tables
            for state, given in zip(captured.states[:, :count], inputs, strict=False):
                state.view_as(given).copy_(given)
            work()
            yield captured.states[2, :count].view_as(like).clone()


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: Replays, layer: _Layer, hidden: Tensor, *weights: Tensor) -> Tensor:
        ctx.own, ctx.layer = own, layer
        ctx.save_for_backward(hidden)
        with own.replaying(layer.forward.replay, hidden) as out:
            return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        gradients = list(ctx.layer.gradients.values())
        with ctx.own.replaying(ctx.layer.run_backward, *ctx.saved_tensors, d_out) as d_hidden:
            return None, None, d_hidden, *(torch._foreach_mul(gradients, 1) if gradients else ())  # copies


def _tables_of(context: Context, rows: int, length: int, padded: int) -> list[Tensor] | None:
    """The segments' edges, which tokens are in a span, which are visual, and each RoPE's two tables."""
    plan, device = context.attention, context.rotations[0].cos.device
    assert isinstance(plan, AttentionPlan)
    in_span, edges = np.zeros(padded, bool), {0, padded}
    for row, start, stop in plan.spans:
        in_span[row * length + start : row * length + stop] = True
        edges |= {row * length + start, row * length + stop}
    if (seats := next((count for count in _SEATS if count >= len(edges) - 1), None)) is None:
        return None
    listed, extra = sorted(edges) + [padded] * (seats + 1 - len(edges)), padded - rows * length
    return [
        upload(listed, device, torch.int32),
        marked := upload(in_span, device),
        marked[:0] if context.is_visual is None else F.pad(context.is_visual, (0, extra)),
        *(F.pad(table, (0, 0, 0, extra)) for rotation in context.rotations for table in rotation[:2]),
    ]


def _reading(context: Context, tables: Sequence[Tensor]) -> Context:
    edges, in_span, is_visual, *ropes = tables
    rotations = [it._replace(cos=ropes[2 * at], sin=ropes[2 * at + 1]) for at, it in enumerate(context.rotations)]
    plan = AttentionPlan([Span(0, 0, len(in_span))], causal=True, segments=Segments(edges, in_span))
    return replace(context, rotations=rotations, attention=plan, is_visual=is_visual if len(is_visual) else None)


class Recomputation:
    """A decoder's graphs for training."""

    def __init__(self) -> None:
        self._watch, self._longest = Watch(["layers"]), 0
        self._setting: object = None
        self._release()

    def __reduce__(self) -> tuple[Any, ...]:
        return Recomputation, ()

    def _release(self) -> None:
        """A pass that is under way keeps what it needs."""
        self._graphs, self._latest = Graphs(), list[object]([None])
        self._captured: dict[object, _Captured | None] = {}
        self._first_met: dict[object, int] = {}  # for each size, the optimisers' steps until then

    def begin(self, decoder: Any, hidden: Tensor, context: Context, with_logits: bool) -> Replays | None:
        """None if the layers must be called."""
        plan, (rows, length) = context.attention, hidden.shape[:2]
        # DataParallel's replicas share this object, and their weights are no parameters.
        if not (decoder.training and context.gradients) or getattr(decoder, "_is_replica", False):
            return None
        padded, setting = rows * length + -(rows * length) % _STEP, self._setting_of(decoder, hidden, context)
        if setting != self._setting or padded > self._longest:  # which may need the memory that the graphs hold
            self._release()
            self._setting, self._longest = setting, padded
        if setting is None or with_logits or not isinstance(plan, AttentionPlan) or plan.mask is not None:
            return None
        if padded > MOST_TOKENS or (tables := _tables_of(context, rows, length, padded)) is None:
            return None
        # A whole eager step compiles the kernels, and shows how much memory is left beside the optimiser's state.
        if self._first_met.setdefault(size := tuple(map(len, tables)), optimizer_steps()) == optimizer_steps():
            return None
        if size not in self._captured:
            with step_lock, current_device(hidden.device):
                captured = self._capture(decoder.layers, hidden, context, tables) if _has_room(hidden.device) else None
            self._captured[size] = captured
        captured = self._captured[size]
        return None if captured is None else Replays(captured, tables, self._watch.layout, self._latest)

    def _setting_of(self, decoder: Any, hidden: Tensor, context: Context) -> object:
        """All that a graph depends on, besides a batch's size. None if there can be no graphs."""
        is_plain = _has_plain_layers(decoder.spec) and all(map(_is_plainly_checkpointed, decoder.layers))
        if not (is_plain and _suits_graphs(hidden, context)):
            return None
        (watch := self._watch).look(decoder)
        if not watch.is_capturable or watch.has_other_hooks():
            return None
        casts = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")
        return watch.layout, watch.trained(), hidden.dtype, casts

    def _capture(self, layers: Any, hidden: Tensor, context: Context, tables: list[Tensor]) -> _Captured | None:
        graphs, device, size = self._graphs, hidden.device, tuple(map(len, tables))
        graphs.follow(self._watch.layout, device)
        states = graphs.buffer("states", (3, min(self._longest, MOST_TOKENS), hidden.shape[2]), hidden.dtype, device)
        captured = _Captured(graphs, [table.clone() for table in tables], states[:, : size[1]], [])
        trained = [[weight for weight in layer.parameters() if weight.requires_grad] for layer in layers]
        starts = [[0, *accumulate(it.nbytes + -it.nbytes % 16 for it in weights)] for weights in trained]
        shared = graphs.buffer("gradients", (max(it[-1] for it in starts),), torch.uint8, device)
        context = _reading(context, captured.tables)
        for index, (layer, weights) in enumerate(zip(layers, trained, strict=True)):
            places = zip(weights, starts[index], strict=False)
            gradients = {it: shared[at : at + it.nbytes].view(it.dtype).view(it.shape) for it, at in places}
            passes = _passes(layer, context, captured.states, gradients)
            graphs.kept |= set(keys := [(size, index, name) for name in ("forward", "backward")])
            # The backward pass first, so that the other fits into its memory.
            backward, forward = (graphs.obtain(keys[at], passes[at], device) for at in (1, 0))
            if forward is None or backward is None:  # memory is short, so none of it is kept
                self._release()
                return None
            addresses = {weight: weight.data_ptr() for weight in layer.parameters()}
            captured.layers.append(_Layer(forward, backward, gradients, passes[1], addresses))
        return captured


def _passes(layer: Any, context: Context, states: Tensor, gradients: dict[nn.Parameter, Tensor]) -> tuple[Any, Any]:
    """The work of a layer's two graphs. The second takes the weights that it does not use out of `gradients`."""
    weights, dtype = list(gradients), torch.get_autocast_dtype("cuda")
    # A cast weight that autocast kept would be an old one in every replay.
    casting = functools.partial(torch.autocast, "cuda", dtype, torch.is_autocast_enabled("cuda"), cache_enabled=False)

    def run(x: Tensor) -> Tensor:
        with casting():
            return inspect.unwrap(type(layer).forward)(layer, x[None], context=context)[0]  # less its checkpoint

    def forward() -> Tensor:
        return states[2].copy_(run(states[0]))

    def backward() -> Tensor:
        x = states[0].detach().requires_grad_()
        # Another's hooks, such as those that move saved tensors to the host, must not be captured.
        with _with_aliases(layer) as aliases, torch.enable_grad(), saved_tensors_hooks(Tensor.detach, lambda it: it):
            # Without a norm after them, experts' results are only added up, and no gradient depends on them.
            with contextlib.nullcontext() if layer.spec.post_norms else triton_ops().results_unread():
                out = run(x)
            with torch.autocast("cuda", enabled=False), torch.autograd.set_multithreading_enabled(False):
                d_x, *found = torch.autograd.grad(out, [x, *aliases], states[1], allow_unused=True)
        for weight, gradient in zip(weights, found, strict=True):
            if gradient is None:
                gradients.pop(weight, None)
        if gradients:
            torch._foreach_copy_(list(gradients.values()), [it for it in found if it is not None])
        return states[2].copy_(d_x)

    return forward, backward
