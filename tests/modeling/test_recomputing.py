"""Training steps on CUDA graphs give what eager ones do. Without a GPU, stand-ins run on the graphs' buffers."""

import copy
import gc
import weakref
from itertools import pairwise

import pytest
import torch
from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
from torch.nn.modules.module import register_module_forward_hook

import keenvl
from keenvl.kernels.operands import AttentionPlan, Span
from keenvl.kernels.reference import ReferenceOps
from keenvl.loading import QUANTIZATIONS
from keenvl.modeling import recomputing
from tests.support.engine import DEVICE, ON_GPU
from tests.support.tiny import prompts

pytestmark = [pytest.mark.gpu] if ON_GPU else []
DTYPE = torch.bfloat16 if ON_GPU else torch.float32


class Recorded:
    def __init__(self, work, device, sibling):
        work()
        self.replay = work


@pytest.fixture(autouse=True)
def replays(monkeypatch):
    """One entry for each layer that a graph has run."""
    attend, run, calls = ReferenceOps.attend, recomputing.Replays.run, []

    def attend_in_segments(self, query, key, value, plan):
        if plan.segments is None:
            return attend(self, query, key, value, plan)
        spans = [Span(0, *edges) for edges in pairwise(plan.segments.edges.tolist()) if edges[0] < edges[1]]
        return attend(self, query, key, value, AttentionPlan(spans, True)) * plan.segments.in_span[:, None, None]

    if not ON_GPU:
        monkeypatch.setattr("keenvl.engine.graphs.CudaGraph", Recorded)
        monkeypatch.setattr(ReferenceOps, "attend", attend_in_segments)
        monkeypatch.setattr(recomputing, "_suits_graphs", lambda *unused: True)
    monkeypatch.setattr(recomputing, "_has_room", lambda device: True)
    monkeypatch.setattr(recomputing, "_STEP", 128)
    monkeypatch.setattr(recomputing.Replays, "run", lambda *given: calls.append(1) or run(*given))
    return calls


def trainee(tiny, adapts=True, **options):
    model = tiny.load(device_map=DEVICE, dtype=DTYPE, **options)
    if adapts:
        model = get_peft_model(model, keenvl.lora_config(model, r=3, init_lora_weights=False))
    model.train().activation_checkpointing_enable()
    return model


def text(*shape, **more):
    ids = torch.randint(5, 100, shape, device=DEVICE)
    return {"input_ids": ids, "labels": ids, **more}


def with_pictures(tiny):
    inputs = tiny.inputs(*prompts(tiny.family)["padded"]).to(DEVICE)
    return {**inputs, "labels": inputs["input_ids"].masked_fill(inputs["attention_mask"].cumsum(1) <= 1, -100)}


def step(model, *batches, casts=False, meanwhile=lambda: None):
    """All forward passes come before the one backward pass, as in DPO."""
    model.zero_grad()
    with torch.autocast(DEVICE, DTYPE) if casts else torch.enable_grad():
        outputs = [model(**batch) for batch in batches]
    meanwhile()
    sum(out.loss for out in outputs).backward()
    torch.optim.SGD(model.parameters(), lr=0).step()
    gradients = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    return gradients | {f"logits {index}": out.logits.detach() for index, out in enumerate(outputs)}


def assert_replay_is_eager(model, replays, *batches, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(recomputing.Recomputation, "begin", lambda *unused: None)
        expected = step(model, *batches, **options)
        is_rounded = ON_GPU and "casts" not in options
        exact = step(copy.deepcopy(model).float(), *batches) if is_rounded else None
    for _ in range(2):
        step(model, *batches, **options)
    replays.clear()
    found = step(model, *batches, **options)
    assert len(replays) == len(batches) * len(model.get_decoder().layers)
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        # A product of another size rounds another way, and two such results differ by 1.4 times the error of each.
        most = 2 * (value - exact[name]).norm() if exact else (2e-2 if ON_GPU else 2e-5) * value.float().norm()
        assert (found[name] - value).float().norm() <= most, name


@pytest.mark.parametrize(("family", "adapts"), [("ernie", True), ("qwen3_vl_moe", False), ("lightonocr", True)])
def test_padded_rows_with_pictures_and_packed_documents(tiny_of, replays, family, adapts):
    model = trainee(tiny := tiny_of(family), adapts)
    positions = torch.cat([torch.arange(count, device=DEVICE) for count in (9, 2, 5, 14, 3, 4)])[None]
    assert_replay_is_eager(model, replays, with_pictures(tiny), text(1, 37, position_ids=positions), text(2, 7))
    assert_replay_is_eager(model, replays, text(3, 5))  # on the graphs of two rows of 7


def test_replays_follow_the_weights_and_which_of_them_train(ernie, replays):
    model, batch = trainee(ernie), text(2, 9)
    assert_replay_is_eager(model, replays, batch)
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    assert_replay_is_eager(model, replays, batch)
    model.get_decoder().layers[1].input_layernorm.weight.requires_grad_()
    assert_replay_is_eager(model, replays, batch)
    model.add_adapter("other", LoraConfig(r=2, target_modules=["o_proj"], init_lora_weights=False))
    model.set_adapter("other")
    assert_replay_is_eager(model.train(), replays, batch)
    assert_replay_is_eager(copy.deepcopy(model), replays, batch)


def test_weights_may_move_between_the_forward_and_the_backward_pass(ernie, replays):
    model, batch = trainee(ernie), text(2, 9)
    for _ in range(2):
        expected = step(model, batch)
    weight = model.get_decoder().layers[1].input_layernorm.weight

    def move():
        old, weight.data = weight.data, weight.data.clone()
        old.fill_(torch.nan)
        for captured in model.get_decoder()._recomputation._captured.values():
            captured.layers[1].backward.replay = None  # which would read the old memory

    replays.clear()
    torch.testing.assert_close(step(model, batch, meanwhile=move), expected)
    assert replays


@pytest.mark.gpu
def test_qlora_under_autocast(ernie, replays):
    model = prepare_model_for_kbit_training(trainee(ernie, False, quantization_config=QUANTIZATIONS["nf4"]))
    model = get_peft_model(model, keenvl.lora_config(model, r=3, init_lora_weights=False)).train()
    assert_replay_is_eager(model, replays, with_pictures(ernie), casts=True)
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    assert_replay_is_eager(model, replays, with_pictures(ernie), casts=True)


EAGER = {
    "a hook": lambda model, layer: layer.mlp.register_forward_hook(lambda *unused: None),
    "a backward hook": lambda model, layer: layer.input_layernorm.register_full_backward_hook(lambda *unused: None),
    "a hook on all modules": lambda model, layer: register_module_forward_hook(lambda *unused: None),
    "a replica of DataParallel's": lambda model, layer: setattr(model.get_decoder(), "_is_replica", True),
    "dropout": lambda model, layer: layer.self_attn.q_proj.lora_dropout.update({"default": torch.nn.Dropout(0.1)}),
    "no checkpoints": lambda model, layer: model.activation_checkpointing_disable(),
    "offloaded checkpoints": lambda model, layer: model.activation_checkpointing_enable(offload=True),
}


@pytest.mark.parametrize("change", EAGER)
def test_what_a_graph_would_leave_out_keeps_the_step_eager(tiny_of, replays, change, request):
    model, batch = trainee(tiny_of("lightonocr")), text(1, 5)
    assert_replay_is_eager(model, replays, batch)
    request.addfinalizer(getattr(EAGER[change](model, model.get_decoder().layers[0]), "remove", replays.clear))
    replays.clear()
    for _ in range(3):
        step(model, batch)
    assert not replays


def test_graphs_give_their_memory_back_to_a_longer_batch_and_to_evaluation(tiny_of, replays, monkeypatch):
    model, short = trainee(tiny_of("lightonocr")), text(1, 5)
    decoder = model.get_decoder()
    with_a_hole = text(1, 300, attention_mask=(torch.arange(300, device=DEVICE) != 7)[None])
    for release in (
        lambda: step(model, text(1, 130)),
        lambda: step(model, with_a_hole),
        lambda: model.to(DEVICE),
        model.eval,
    ):
        assert_replay_is_eager(model, replays, short)
        release()
        assert not decoder._recomputation._graphs.graphs
    monkeypatch.setattr(recomputing, "_has_room", lambda device: False)
    for _ in range(3):
        step(model.train(), short)
    assert not decoder._recomputation._graphs.graphs


def test_evaluation_lets_an_unloaded_adapter_go(ernie, replays):
    model = trainee(ernie)
    for _ in range(2):
        step(model, text(1, 5))
    weight = weakref.ref(next(it for it in model.parameters() if it.requires_grad))
    model = model.unload().eval()
    gc.collect()
    assert replays and weight() is None
