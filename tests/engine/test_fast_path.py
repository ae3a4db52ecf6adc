"""Whole models on the Triton kernels in float32, against the PyTorch path: on a GPU, else in Triton's interpreter."""

import copy
import gc
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from transformers import BatchFeature, DynamicCache
from transformers.generation.utils import DeferredStopCheck

import keenvl
from keenvl.engine.graphs import CudaGraph
from keenvl.modeling.layers.norm import RMSNorm
from keenvl.modeling.runnable import Runnable
from tests.support.engine import DEVICE, ON_GPU, alone, load_fast, requests_for
from tests.support.tiny import picture, prompts, turn

pytest.importorskip("triton")
WITH_LOGITS = {"output_logits": True, "return_dict_in_generate": True}


def assert_same_answer(fast, plain, inputs, **options):
    ours = fast.generate(**copy.copy(inputs).to(DEVICE), **options, **WITH_LOGITS)
    expected = plain.generate(**inputs, **{key: options[key] for key in options.keys() - {"cache"}}, **WITH_LOGITS)
    assert torch.equal(ours.sequences.cpu(), expected.sequences)
    torch.testing.assert_close(torch.stack(ours.logits).cpu(), torch.stack(expected.logits), atol=1e-4, rtol=0)
    return ours


def around_the_picture(inputs):
    """The first row's picture and a token on either side of it, with no padding."""
    kept = inputs["mm_token_type_ids"][0].nonzero()
    inputs |= {name: x[:, kept.min() - 1 : kept.max() + 2] for name, x in inputs.items() if "_ids" in name}
    inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    return inputs


def on_every_family_with_a_gpu(test):
    """The interpreter is slow, so it takes the two families that between them have every feature."""
    others = [pytest.param(name, marks=pytest.mark.gpu) for name in ("smolvlm", "qwen3_vl", "lightonocr")]
    return pytest.mark.parametrize("family", ["ernie", "qwen3_vl_moe", *others])(test)


@pytest.mark.slow
@pytest.mark.parametrize(
    "family",
    [
        "gemma4_moe",
        "gemma4_e",
        "qwen3_5_moe",
        *(pytest.param(it, marks=pytest.mark.gpu) for it in ("gemma3", "qwen3_5")),
    ],
)
def test_the_layers_of_later_families(tiny_of, family):
    """Without a GPU the picture is encoded beforehand, and the prompt is cut short, since the interpreter is slow."""
    tiny = tiny_of(family)
    fast, inputs = load_fast(tiny), tiny.inputs([turn(picture(60, 60))], [turn("Hello")])
    if not ON_GPU:
        ids = torch.tensor([[2, 300, *[tiny.model.config.image_token_id] * 3, 301]])
        types = {tiny.model.model.types_argument: (ids == ids[0, 2]).long()}
        inputs = {"input_ids": ids, **types, "mm_encoder_outputs": torch.randn(3, 96)}
        if tiny.model.model.decoder.spec.has_spatial_positions:
            inputs["image_grid_thw"] = torch.tensor([[1, 2, 6]])
    assert_same_answer(fast, tiny.model, BatchFeature(inputs), max_new_tokens=12 if ON_GPU else 3)
    assert fast.backends_used()["attention"] == ["triton"]
    assert fast.backends_used()["decoding"] == ["cuda_graph" if ON_GPU else "eager"]


@on_every_family_with_a_gpu
def test_padded_batch(tiny_of, family):
    tiny = tiny_of(family)
    fast, inputs = load_fast(tiny), tiny.inputs([turn(picture(60, 60))], [turn("Hello")])
    if not ON_GPU:
        inputs = around_the_picture(inputs)
        inputs["attention_mask"][1, :3] = 0
    assert_same_answer(fast, tiny.model, inputs, max_new_tokens=12 if ON_GPU else 2)
    assert fast.backends_used()["attention"] == ["triton"]
    assert fast.backends_used()["decoding"] == ["cuda_graph" if ON_GPU else "eager"]


@pytest.mark.parametrize("more", [{}, pytest.param({"min_p": 0.3, "repetition_penalty": 1.5}, marks=pytest.mark.gpu)])
def test_a_seed_samples_the_tokens_that_transformers_own_draw_gives(ernie, monkeypatch, more):
    fast, ids = load_fast(ernie), torch.tensor([[5], [6], [7]] if ON_GPU else [[5]], device=DEVICE)
    options = {"do_sample": True, "temperature": np.float64(2), "top_k": 9, "top_p": 0.8}
    options["max_new_tokens"] = 40 if ON_GPU else 1

    def sample(**outputs):
        torch.manual_seed(1)
        return fast.generate(ids, **options, **more, **WITH_LOGITS, **outputs)

    expected = sample(output_scores=True)
    assert expected.scores[0].isneginf().any()
    monkeypatch.delattr(torch, "multinomial")
    ours = sample()
    assert torch.equal(ours.sequences, expected.sequences)
    assert torch.equal(torch.stack(ours.logits), torch.stack(expected.logits))


class TestSamplingFromNaN:
    @pytest.fixture(autouse=True)
    def stop_a_step_late_as_on_a_gpu(self, monkeypatch):
        if not ON_GPU:
            monkeypatch.setattr(DeferredStopCheck, "is_supported", lambda *args, **kwargs: True)
            monkeypatch.setattr(torch, "Event", Mock())

    def sample(self, ernie, streamer, **options):
        """Token 7, and then NaN in the first row."""

        def spoil(ids, scores):
            scores = torch.full_like(scores, -torch.inf)
            scores[:, 7] = 0
            scores[0, 9] = torch.nan if ids.shape[1] > 1 else -torch.inf
            return scores

        options |= {"do_sample": True, "logits_processor": [spoil], "max_new_tokens": 9, "streamer": streamer}
        return load_fast(ernie).generate(torch.tensor([[5]], device=DEVICE), **options)

    def test_is_an_error(self, ernie):
        with pytest.raises(ValueError, match="not finite"):
            self.sample(ernie, None)

    def test_streams_no_made_up_token_and_no_end(self, ernie):
        with pytest.raises(ValueError, match="not finite"):
            self.sample(ernie, streamer := Mock())
        assert [(name, *map(int, args)) for name, args, _ in streamer.method_calls] == [("put", 5), ("put", 7)]

    def test_is_harmless_in_the_step_after_the_end(self, ernie):
        assert self.sample(ernie, streamer := Mock(), eos_token_id=7).tolist() == [[5, 7]]
        assert [name for name, *_ in streamer.method_calls] == ["put", "put", "end"]


@pytest.mark.parametrize("shape", [(17, 1), (3, 7), (64, 1)], ids=str)
def test_the_heads_padding_reaches_no_caller(ernie, shape):
    fast = load_fast(ernie)
    hidden = torch.randn(*shape, fast.lm_head.in_features, device=DEVICE)
    torch.testing.assert_close(Runnable(fast).logits(hidden), fast.lm_head(hidden))


def test_hooks_may_return_any_layout(ernie):
    fast, plain = load_fast(ernie), ernie.load()
    for module in fast.modules():
        if isinstance(module, torch.nn.Linear | RMSNorm):
            module.register_forward_hook(lambda module, args, out: out.mT.contiguous().mT)
    for layers in (model.get_decoder().layers for model in (fast, plain)):
        for module in (layers[0].mlp.up_proj, layers[1].mlp.shared_experts):
            module.register_forward_hook(lambda module, args, out: out.mean(1, keepdim=True))
    inputs = around_the_picture(ernie.inputs([turn(picture(60, 60))]))
    assert_same_answer(fast, plain, inputs, max_new_tokens=3 if ON_GPU else 1)


@pytest.mark.gpu
class TestGraphs:
    @pytest.fixture
    def fast(self, ernie):
        return load_fast(ernie)

    def test_one_graph_serves_any_prompt_and_a_growing_cache(self, ernie, fast):
        batches = prompts("ernie")
        for name, count in (("pictures", 5), ("video", 300), ("text", 5)):
            assert_same_answer(fast, ernie.model, ernie.inputs(*batches[name]), max_new_tokens=count)
        assert [shape.rows for shape, *_ in fast._graphs.graphs if not shape.tiles] == [1]

    def test_beams_and_many_rows(self, ernie, fast):
        assert_same_answer(fast, ernie.model, ernie.inputs(*prompts("ernie")["mixed"]), max_new_tokens=6, num_beams=3)
        assert fast.backends_used()["decoding"] == ["cuda_graph"]

    def test_the_step_after_the_end_is_taken_back(self, ernie, fast):
        inputs = ernie.inputs(*prompts("ernie")["pictures"])
        end = int(ernie.model.generate(**inputs, max_new_tokens=5)[0, -1])
        out = assert_same_answer(fast, ernie.model, inputs, max_new_tokens=20, eos_token_id=end)
        assert out.cache.get_seq_length() == out.sequences.shape[1] - 1

    def test_conversation(self, ernie, fast):
        cache, messages = DynamicCache(), []
        for seed in range(2):
            messages.append(turn(picture(90, 60, seed), "describe"))
            out = assert_same_answer(fast, ernie.model, ernie.inputs(messages), max_new_tokens=6, cache=cache)
            messages.append(turn(ernie.processor.decode(out.sequences[0, -6:]), role="assistant"))

    @pytest.mark.parametrize("do_sample", [False, True])
    def test_the_host_does_not_wait_for_each_token(self, ernie, fast, do_sample):
        inputs = ernie.inputs(*prompts("ernie")["pictures"]).to("cuda")

        def waits(count):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                torch.cuda.set_sync_debug_mode("warn")
                try:
                    fast.generate(**inputs, max_new_tokens=count, do_sample=do_sample)
                finally:
                    torch.cuda.set_sync_debug_mode("default")
            return len(caught)

        waits(4)
        assert 0 < waits(4) == waits(40)

    def test_a_new_length_or_batch_size_compiles_nothing(self, ernie, monkeypatch):
        import triton

        fast = load_fast(ernie).bfloat16()

        def generate(*conversations):
            fast.generate(**ernie.inputs(*conversations).to("cuda"), max_new_tokens=3)

        generate([turn(picture(60, 90), "a " * 50)])
        compiled = []
        monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **it: compiled.append(it["repr"]))
        for rows, length in ((1, 0), (1, 16), (2, 65), (7, 130), (1, 900)):
            generate(*[[turn(picture(60 + length, 90), "a " * length)]] * rows)
            fast.generate(torch.full((rows, length + 1), 5, device="cuda"), max_new_tokens=3)
        assert not compiled

    def test_graphs_follow_changes_to_the_model(self, ernie, fast):
        plain, inputs = ernie.load(), ernie.inputs(*prompts("ernie")["text"])
        with torch.inference_mode():
            assert_same_answer(fast, plain, inputs, max_new_tokens=6)
        for model in (fast, plain):
            projection = model.get_decoder().layers[1].self_attn.o_proj
            projection.weight.data = projection.weight.data * 2
        assert_same_answer(fast, plain, inputs, max_new_tokens=6)
        assert_same_answer(copy.deepcopy(fast), plain, inputs, max_new_tokens=6)
        assert fast.backends_used()["decoding"] == ["cuda_graph"]

        for model in (fast, plain):
            model.get_decoder().layers[1].self_attn.v_proj.register_forward_hook(lambda module, args, out: out * 3)
        assert_same_answer(fast, plain, inputs, max_new_tokens=6)
        assert fast.backends_used()["decoding"] == ["cuda_graph", "eager"]

    def test_a_call_that_ran_out_of_memory_leaves_the_model_usable(self, ernie, fast):
        inputs, huge = ernie.inputs(*prompts("ernie")["pictures"]), torch.full((1024, 400), 5, device="cuda")
        assert_same_answer(fast, ernie.model, inputs, max_new_tokens=4)
        torch.cuda.empty_cache()
        room = torch.cuda.memory_reserved() + 2**28
        torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
        try:
            with pytest.raises(torch.OutOfMemoryError):
                fast.generate(huge, max_new_tokens=4)
            assert_same_answer(fast, ernie.model, inputs, max_new_tokens=4)
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
        assert fast.backends_used()["decoding"] == ["cuda_graph"]

    def test_a_capture_that_fails_leaves_the_process_whole(self, ernie, fast, monkeypatch):
        inputs, run = ernie.inputs(*prompts("ernie")["text"]), Runnable.run
        with monkeypatch.context() as patch:
            patch.setattr(Runnable, "run", lambda *arguments: torch.cuda.synchronize() or run(*arguments))
            assert_same_answer(fast, ernie.model, inputs, max_new_tokens=3)
        assert fast.backends_used()["decoding"] == ["eager"]
        assert torch.rand(2**26, device="cuda").mean() > 0.4
        before = torch.cuda.memory_reserved()
        torch.cuda.empty_cache()
        assert torch.cuda.memory_reserved() <= before - 2**28
        assert_same_answer(fast, ernie.model, inputs, max_new_tokens=3)
        assert "cuda_graph" in fast.backends_used()["decoding"]

    def test_the_callers_own_work_on_the_gpu_goes_on_beside_an_engine(self, ernie, fast):
        requests = requests_for(ernie)
        with keenvl.Engine(fast) as engine:
            captured, answers = len(fast._graphs.graphs), [engine.submit(request) for request in requests]
            while any(engine.stats()[:2]):
                torch.rand(1, device="cuda")
                torch.cuda.synchronize()
            assert [it.result().generated_tokens for it in answers] == [alone(ernie.model, it) for it in requests]
        assert len(fast._graphs.graphs) == captured
        assert fast.backends_used()["decoding"] == ["cuda_graph"]

    def test_the_loop_runs_under_the_models_device(self, ernie, fast, monkeypatch):
        entered, device = [], torch.cuda.device
        monkeypatch.setattr("keenvl.modeling.generating.current_device", lambda it: entered.append(it) or device(it))
        fast.generate(torch.tensor([[5]]), max_new_tokens=2)
        assert entered == [fast.device]

    def test_threads_share_graphs_and_may_sample(self, ernie, fast):
        batches = [ernie.inputs(*batch) for batch in prompts("ernie").values()] * 2
        expected = [ernie.model.generate(**inputs, max_new_tokens=20) for inputs in batches]

        def generate(inputs):
            return fast.generate(**copy.copy(inputs).to("cuda"), max_new_tokens=20, do_sample=True, top_k=1).cpu()

        generate(batches[0])
        with ThreadPoolExecutor(3) as pool:
            assert all(map(torch.equal, pool.map(generate, batches), expected))


@pytest.mark.gpu
def test_no_garbage_graph_is_freed_during_a_capture():
    x = torch.ones(4, device=DEVICE)
    held = [CudaGraph(lambda: x + 1, x.device, None)]

    def work():
        cycle = [held.pop()]
        cycle.append(cycle)
        del cycle
        return x * len([[] for _ in range(100_000)])  # enough to start the collector

    assert CudaGraph(work, x.device, None).replay().tolist() == [100_000] * 4
    assert gc.isenabled()
