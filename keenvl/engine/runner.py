"""Running a `Batch` on a model: replayed from a CUDA graph where one can be had, else the same kernels one by one.

NCCL needs all ranks of a split model to capture and replay together. They begin a call with the same graphs (`agree`),
and from then on only the batches choose among those, so a step needs no word about it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from keenvl.engine.batch import PAGE_SIZE, Batch, Pages, Shape
from keenvl.engine.graphs import Graphs, dry_run, is_in_background, may_capture, step_lock
from keenvl.engine.model import Model, StateSpec, Version
from keenvl.engine.peers import Peers
from keenvl.engine.tokens import text_tokens
from keenvl.kernels.backends import triton_ops
from keenvl.kernels.operands import DRAFT_SPAN, DrawParams, pinned, upload
from keenvl.kernels.recurrence import NO_SLOT

OnHidden = Callable[[Tensor], None]
GRAPH_TOKENS = 4096  # beyond this the GPU is slower than the host, and a graph would only hold memory
VERSION_AGE = 0.1  # seconds; looking at every weight takes longer than a small model's step
_CHEAP_TOKENS = 1024  # a step of so many takes about as long as launching any step eagerly
_LEAST_SEQUENCES, _MISSES_TO_EARN = 64, 16
_AHEAD_TOKENS = 128, 256, 512, 1024, 1536, 2048, 3072, GRAPH_TOKENS
_PACKED_INTEGERS = 2**18  # enough for the page tables of 14 million tokens


@dataclass
class Runner:
    model: Model
    graphs: Graphs
    version: Version
    caches_bytes: bool | None = None  # in place of the model's setting

    def agree(self, peers: Peers, needs_forward: bool) -> None:
        """Run as all ranks can. One may have a hook that the others lack, or have dropped its graphs for a change."""
        graphs, own = self.graphs, self.version
        with step_lock:
            graphs.follow(own.layout, self.model.device)
        obstacles = needs_forward or own.is_observed, own.is_hooked, not own.replays_decoding, not own.replays_prompts
        table = peers.gather(*obstacles, len(graphs.graphs), graphs.misses.total(), len(graphs.prepared))
        is_observed, is_hooked, no_decoding, no_prompts = (any(row[index] for row in table) for index in range(4))
        if any(row[4:] != table[0][4:] for row in table):
            with step_lock:
                graphs.clear()
        self.version = own._replace(
            is_observed=is_observed,
            is_hooked=is_hooked,
            replays_decoding=not (is_observed or no_decoding),
            replays_prompts=not (is_observed or no_prompts),
        )
        if self.version.replays_decoding:
            peers.will_capture(graphs)

    def follow_model(self, max_age: float) -> None:
        """Take in what has changed. A split model's ranks keep to what they agreed on."""
        old, new = self.version, self.model.version(max_age)
        if self.model.peers is not None:
            if old.replays_decoding and new.layout != old.layout:
                raise ValueError("This split model was changed while an engine ran on its graphs. Make a new Engine.")
            new = new._replace(replays_decoding=old.replays_decoding, replays_prompts=old.replays_prompts)
            new = new._replace(is_hooked=old.is_hooked or new.is_hooked)
        self.version = new

    def run(
        self, batch: Batch, rows: int | None = None, shapes_vary: bool = False, on_hidden: OnHidden | None = None
    ) -> Tensor:
        """The logits [rows, wanted / rows, V] of the wanted tokens; by default each is a row.

        Where `shapes_vary` from step to step, a larger graph that is at hand does for a while. `on_hidden` is shown
        their hidden states [wanted, H], and must copy what it keeps.
        """
        replays = self.version.replays_prompts if batch.shape.tiles else self.version.replays_decoding
        if replays and not torch.is_autocast_enabled("cuda"):  # accelerate turns that on inside `forward`
            with step_lock:
                if (hidden := self._replay(batch, shapes_vary)) is not None:
                    return self._logits(batch, hidden[: len(batch.wanted)], rows, "cuda_graph", on_hidden)
        return self._logits(batch, self.run_eagerly(batch), rows, "eager", on_hidden)

    def _logits(
        self, batch: Batch, hidden: Tensor, rows: int | None, backend: str, on_hidden: OnHidden | None
    ) -> Tensor:
        if on_hidden is not None:
            on_hidden(hidden)
        if batch.shape.rows and not batch.shape.tiles:
            self.model.record_decoding(backend)
        if not len(hidden):
            return hidden.new_empty((0, 1, self.model.vocabulary))
        return self.model.logits(hidden.view(rows or len(hidden), -1, hidden.shape[1]))

    def run_eagerly(self, batch: Batch) -> Tensor:
        packed = batch.pack(batch.shape)
        batch.fill_in_sampled(on_device := upload(packed, self.model.device))
        return self.model.run(batch.view(batch.shape, packed, on_device, batch.features))

    def _replay(self, batch: Batch, shapes_vary: bool) -> Tensor | None:
        given, graphs, device = batch.features, self.graphs, self.model.device
        if max(batch.shape.tokens, 0 if given is None else given.shape[1]) > GRAPH_TOKENS:
            return None
        graphs.follow(self.version.layout, device)
        shape = self._shape_at_hand(batch) if shapes_vary else batch.shape.rounded_up(len(batch.counts))
        if len(packed := batch.pack(shape)) > _PACKED_INTEGERS:
            return None

        graph, on_device, held = self._graph_for(batch, shape, packed)
        if graph is None:
            return None
        on_device[: len(packed)].copy_(pinned(packed, device), non_blocking=True)
        batch.fill_in_sampled(on_device)
        if held is not None and given is not None:
            held[:, : given.shape[1]].copy_(given)
        if self.model.peers is not None:
            self.model.peers.begin()
        return graph.replay()

    def _graph_for(self, batch: Batch, shape: Shape, packed: np.ndarray) -> tuple[Any, Tensor, Tensor | None]:
        """The graph if there can be one, and its buffers for the packed batch and for the features."""
        graphs, model = self.graphs, self.model
        on_device, held = graphs.buffer("batch", (_PACKED_INTEGERS,), torch.int64, model.device), None
        if shape.levels:
            size = shape.levels, GRAPH_TOKENS, model.hidden_width
            held = graphs.buffer("features", size, self.dtype, model.device)

        def work() -> Tensor:
            return model.run(batch.view(shape, packed, on_device, held))

        if model.peers is not None and (shape, model.adapter) not in graphs.graphs:
            return self._capture_together(model.peers, shape, work), on_device, held
        return graphs.obtain((shape, model.adapter), work, model.device), on_device, held

    def _capture_together(self, peers: Peers, shape: Shape, work: Callable[[], Tensor]) -> Any:
        """The graph on every rank, or None on every rank."""
        model = self.model
        if is_in_background():
            return None
        # The vote is as large as the graph's sums, so NCCL makes the connections for those now and not in the capture.
        against = torch.full(
            (shape.tokens, model.hidden_width), not may_capture(), dtype=self.dtype, device=model.device
        )
        if peers.add_up(against)[0, 0]:
            return None
        if (graph := self.graphs.obtain((shape, model.adapter), work, model.device)) is None:
            raise RuntimeError(
                f"No CUDA graph of {shape.tokens} tokens could be captured, most likely for want of memory."
            )
        return graph

    @property
    def dtype(self) -> torch.dtype:
        return next(it.floats.dtype for it in self.state_specs() if it and not it.is_recurrent)

    def capture_ahead(self, groups: list[tuple[int, ...]], rows: int, tokens: int, drafted: int = 0) -> None:
        """Graphs that between them hold any step of up to so many, for a thread that may not capture its own.

        With `drafted`, these are for the steps that have drafts, of up to so many tokens in all.
        """
        graphs, model, layout = self.graphs, self.model, self.version.layout
        name = layout, model.adapter, self.caches_bytes, rows, tokens, drafted
        if not self.version.replays_decoding or name in graphs.prepared:
            return
        blank, _ = model.blank_visuals()
        self.warm_up([blank], drafts=bool(drafted))
        first = 2 if drafted else 1
        decoding, mixed = self.blank_batch([first]), self.blank_batch([first, 2], is_visual=True)
        for batch in (decoding, mixed):
            batch.pages = [batch.pages[0]._replace(layers=layers) for layers in groups]
            batch.wanted, batch.decoding = range(first), int(bool(drafted))
        shapes = {}
        for count in range(rows, 0, -1):
            most = min(count * DRAFT_SPAN, count + drafted)
            for size in {max(count + first - 1, most >> halved) for halved in range(4)}:
                shapes[decoding.shape._replace(rows=count, tokens=size).rounded_up(count)] = decoding
        shapes = dict(sorted(shapes.items(), key=lambda item: -item[0].tokens))
        if self.version.replays_prompts:
            sizes = sorted({min(size, tokens) for size in _AHEAD_TOKENS}, reverse=True)
            exact = [mixed.shape._replace(tokens=size, levels=model.feature_levels) for size in sizes]
            shapes = {shape.rounded_up(max(rows, 2)): mixed for shape in exact} | shapes
        for shape, batch in shapes.items():  # the largest first, so that the others fit into its memory
            with step_lock:
                graphs.follow(layout, model.device)
                if self._graph_for(batch, shape, batch.pack(shape))[0] is None:
                    return
                graphs.kept.add((shape, model.adapter))
        graphs.prepared.add(name)

    def _shape_at_hand(self, batch: Batch) -> Shape:
        """A capture takes longer than an eager step, and padding far less. So a shape must earn its own graph."""
        graphs, adapter, exact = self.graphs, self.model.adapter, batch.shape
        roomy, sequences = exact._replace(rows=exact.rows or 1), max(len(batch.counts), _LEAST_SEQUENCES)
        if ((own := roomy.rounded_up(sequences)), adapter) in graphs.graphs:
            return own
        graphs.misses[own] += 1
        # What its other threads do is a rank's own affair, and so must not choose the shape.
        could_capture = may_capture() if self.model.peers is None else not is_in_background()
        if graphs.misses[own] > _MISSES_TO_EARN and could_capture:
            return own
        most = max(2 * exact.tokens, _CHEAP_TOKENS)
        fitting = [it for it, name in graphs.graphs if name == adapter and it.tokens <= most and it.holds(exact)]
        if not exact.tiles and exact.rows > 1:  # a batch that has begun to grow is likely to go on
            roomy = roomy._replace(rows=sequences)
        new = roomy.rounded_up(sequences, _CHEAP_TOKENS // 2)
        return min(fitting, key=lambda it: (it.tokens, it.rows), default=new)

    def state_specs(self) -> list[StateSpec | None]:
        return self.graphs.recall(self.version.layout, ("state", self.caches_bytes), self._describe_state)

    def _describe_state(self) -> list[StateSpec | None]:
        specs = self.model.describe_state()
        if self.caches_bytes is None:
            return specs
        return [
            it and (it.floats.in_bytes() if self.caches_bytes and not it.is_recurrent else it.floats) for it in specs
        ]

    def blank_batch(self, counts: list[int], is_visual: bool = False) -> Batch:
        """Sequences of token 0 that all write to one page."""
        nothing = torch.empty(0)
        specs = self.state_specs()
        stores = [
            torch.zeros((0 if it.is_recurrent else PAGE_SIZE, *it.shape), dtype=it.dtype, device=it.device)
            if it
            else nothing
            for it in specs
        ]
        tokens = text_tokens(0, np.zeros(sum(counts), np.int64))
        tokens["is_visual"] = is_visual
        pages = Pages(tuple(range(len(specs))), [np.zeros(count // PAGE_SIZE + 1, np.int64) for count in counts])
        slots = np.full((len(counts), 2), NO_SLOT) if self.model.is_recurrent else None
        return Batch(tokens, counts, counts, stores, [pages], PAGE_SIZE, wanted=[0], state_slots=slots)

    def warm_up(self, visuals: Sequence[Any], drafts: bool = False) -> None:
        """Compile, side by side, the kernels of every prompt length and batch size. One by one they take 20 s."""
        model, kind = self.model, ("warm", self.model.adapter, self.caches_bytes, bool(visuals), drafts)
        if model.device.type != "cuda" or not self.version.replays_decoding or self.version.is_observed:
            return  # something other than a kernel would see the rubbish

        def compile_all() -> None:
            with triton_ops().warm_up(model.device), dry_run():
                # The kernels that take longest come first.
                if drafts and not model.is_recurrent:
                    self.run_eagerly(replace(self.blank_batch([2]), wanted=range(2), decoding=1))
                for tokens, is_visual in ((15, False), (127, False), (127, True)):
                    self.run_eagerly(self.blank_batch([1, tokens], is_visual))
                if visuals:
                    model.encode(visuals[:1])
                scores = model.logits(self.run_eagerly(self.blank_batch([1]))[None])[0].float()
                model.ops.draw(scores, model.ops.exponential_noise([0], scores), [DrawParams()])

        self.graphs.recall(self.version.layout, kind, compile_all)
