"""When graphs are captured, reused and dropped, with a stand-in for CUDA's that needs no GPU."""

import copy
import gc
import weakref

import pytest
import torch
from peft import LoraConfig, get_peft_model

import keenvl
from keenvl.engine.batch import Shape
from keenvl.modeling.backbone import Backbone
from tests.support.engine import ON_GPU, alone, load_fast
from tests.support.tiny import picture, turn

pytestmark = pytest.mark.skipif(ON_GPU, reason="the real graphs are tested there")


class Recorded:
    """Like a graph, it goes on reading the first batch's buffers, with that batch's shape."""

    def __init__(self, work, device, sibling):
        self.replay = work


class Blank:
    def __init__(self, work, device, sibling):
        self.replay = lambda: torch.zeros(256, 96)


def use_graphs(monkeypatch, kind):
    version = Backbone.version

    def as_on_a_gpu(self, *arguments, **options):
        found, replays = version(self, *arguments, **options), self._watches[0].is_capturable
        return found._replace(replays_decoding=replays, replays_prompts=replays)

    monkeypatch.setattr(Backbone, "version", as_on_a_gpu)
    monkeypatch.setattr("keenvl.engine.graphs.CudaGraph", kind)


def graphs_of(model):
    model.generate(torch.tensor([[5, 6]]), max_new_tokens=2)
    return list(model._graphs.graphs.values())


def replace_twice(projection):
    """The second may well land on the first one's address."""
    for _ in range(2):
        values = projection.weight.tolist()
        projection.weight.data = torch.empty(0)
        projection.weight.data = torch.tensor(values)


CHANGES = {
    "a weight's data": lambda layer: setattr(layer.o_proj.weight, "data", layer.o_proj.weight.data * 2),
    "a weight's data, twice": lambda layer: replace_twice(layer.o_proj),
    "a parameter": lambda layer: setattr(layer.o_proj, "weight", torch.nn.Parameter(layer.o_proj.weight * 2)),
    "a bias": lambda layer: setattr(layer.o_proj, "bias", torch.nn.Parameter(torch.ones(96))),
    "a module": lambda layer: setattr(layer, "o_proj", copy.deepcopy(layer.o_proj)),
    "the dtype and back": lambda layer: layer.double().float(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_graphs_are_dropped_after_a_change_of(ernie, monkeypatch, change):
    use_graphs(monkeypatch, Blank)
    before = graphs_of(model := ernie.load())
    assert len(before) == 2
    assert graphs_of(model) == before
    CHANGES[change](model.get_decoder().layers[1].self_attn)
    assert not set(graphs_of(model)) & set(before)


def test_a_write_to_a_weight_keeps_graphs_and_drops_caches(ernie, monkeypatch):
    use_graphs(monkeypatch, Blank)
    before = graphs_of(model := ernie.load())
    for weight in (model.get_decoder().norm.weight, next(model.model.towers[0].parameters())):
        weights = model.model.version().weights
        with torch.no_grad():
            weight.mul_(2)
        assert model.model.version().weights != weights
    assert graphs_of(model) == before


def test_each_change_of_adapter_drops_graphs(ernie, monkeypatch):
    use_graphs(monkeypatch, Blank)
    model, config = ernie.load(), LoraConfig(target_modules=["q_proj"])
    seen = graphs_of(model)
    tuned = get_peft_model(model, config).eval()
    layer = model.get_decoder().layers[0].self_attn.q_proj
    for change in (
        lambda: None,
        lambda: tuned.add_adapter("other", config),
        lambda: tuned.set_adapter("other"),
        lambda: layer.set_scale("other", 2),
        tuned.merge_adapter,
        tuned.unmerge_adapter,
        tuned.base_model.disable_adapter_layers,
        tuned.unload,
    ):
        change()
        now = graphs_of(model)
        assert len(now) == 2
        assert not set(now) & set(seen)
        seen += now


@pytest.mark.parametrize("target", ["model", "model.language_model.layers.1.mlp"])
def test_a_hook_is_never_skipped(ernie, monkeypatch, target):
    expected, calls = alone(ernie.model, [5, 6], max_new_tokens=3), []
    use_graphs(monkeypatch, Blank)
    graphs_of(model := ernie.load())
    model.get_submodule(target).register_forward_hook(lambda *arguments: calls.append(1))
    assert alone(model, [5, 6], max_new_tokens=3) == expected
    assert model.generate_batch([[5, 6]], max_new_tokens=3)["req_0"].generated_tokens == expected
    assert len(calls) == 6


def test_an_engines_thread_captures_nothing_and_finds_a_graph_for_every_step(ernie, monkeypatch):
    use_graphs(monkeypatch, Blank)
    monkeypatch.setattr("keenvl.engine.runner.Runner.run_eagerly", None)
    with keenvl.Engine(model := ernie.load(), max_requests_per_batch=20, max_batch_tokens=300) as engine:
        captured = list(model._graphs.graphs)
        prompts = [[5 + row] * (1 + 37 * row % 700) for row in range(30)] + [ernie.inputs([turn(picture(90, 60))])]
        answers = [engine.submit(prompt, max_new_tokens=40) for prompt in prompts]
        assert {len(answer.result().generated_tokens) for answer in answers} == {40}
    assert set(model._graphs.graphs) == set(captured)


def test_caches_of_bytes_and_of_floats_share_no_graph(ernie, monkeypatch):
    use_graphs(monkeypatch, Blank)
    monkeypatch.setattr("keenvl.engine.runner.Runner.run_eagerly", None)
    model, options = ernie.load(), {"max_requests_per_batch": 2, "max_batch_tokens": 128}
    keenvl.Engine(model, **options).close()
    for_floats = set(model._graphs.graphs)
    with keenvl.Engine(model, **options, kv_cache_dtype="int8") as engine:
        for_bytes = set(model._graphs.graphs) - for_floats
        assert len(for_bytes) == len(for_floats)
        assert not any(wide.holds(narrow) for wide, _ in for_floats for narrow, _ in for_bytes)
        assert len(engine.submit([5, 6], max_new_tokens=2).result().generated_tokens) == 2


def test_a_padded_graph_gives_another_batchs_own_tokens(tiny_of, monkeypatch):
    """On the interpreted kernels, which read all that they know of a batch from the graph's buffers."""
    tiny, prompts = tiny_of("smolvlm"), ([5, 6, 7], [9, 8])
    expected = [alone(tiny.model, ids, max_new_tokens=1) for ids in prompts]
    use_graphs(monkeypatch, Recorded)
    fast = load_fast(tiny)
    assert [alone(fast, ids, max_new_tokens=1) for ids in prompts] == expected
    assert len(fast._graphs.graphs) == 1


def test_graphs_that_an_engine_could_not_capture_again_are_not_evicted(ernie, monkeypatch):
    use_graphs(monkeypatch, Blank)
    monkeypatch.setattr("keenvl.engine.graphs.MAX_GRAPHS", 1)
    with keenvl.Engine(model := ernie.load(), max_batch_tokens=128) as engine:
        engine._warm_up(None, drafts=True)
        ahead = set(model._graphs.graphs)
        for length in (2, 40, 70):
            model.generate(torch.tensor([[5] * length]), max_new_tokens=1)
    assert ahead < set(model._graphs.graphs)
    assert len(model._graphs.graphs) == len(ahead) + 1


def test_a_lookup_that_wants_its_cache_decodes_on_graphs_and_reuses_it(ernie, monkeypatch, batches):
    use_graphs(monkeypatch, Blank)
    model, options = ernie.load(), {"max_new_tokens": 4, "prompt_lookup_num_tokens": 3, "pad_token_id": 99}
    out = model.generate(torch.tensor([[5] * 9]), **options, return_dict_in_generate=True)
    model.generate(out.sequences, **options, cache=out.cache)
    assert [batch.counts for batch in batches] == [[9]] + [[1]] * 7


def test_a_rounded_shape_holds_its_own():
    for tokens in (2, 33, 129, 1062, 2049, 4096):
        for sequences in (1, 2, 17, 256):
            rows = min(sequences, tokens) - 1
            shape = Shape(tokens, rows, -(-(tokens - rows) // 128), rows + 1, 0, False, ((0,),), 1, 64)
            assert shape.rounded_up(rows + 1).holds(shape)


def test_nothing_keeps_a_model_or_a_cache_alive(ernie, monkeypatch, batches):
    use_graphs(monkeypatch, Blank)
    model = ernie.load()
    gc.collect()
    gc.disable()
    try:
        graphs_of(model)
        model.generate_batch([[5, 6]], max_new_tokens=2)
        stores = [weakref.ref(batch.stores[0]) for batch in batches]
        batches.clear()
        assert not any(store() is not None for store in stores)
    finally:
        gc.enable()
    weight = weakref.ref(model.get_decoder().norm.weight)
    del model
    gc.collect()
    assert weight() is None
