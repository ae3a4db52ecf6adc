"""Sharing, chunks, preemption, adapters and recovery, a step at a time."""

import copy
import json
import shutil
from dataclasses import replace

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model, set_peft_model_state_dict
from peft.utils.hotswap import hotswap_adapter
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText, LightOnOcrConfig, LightOnOcrForConditionalGeneration

import keenvl
from keenvl.engine.budget import activation_bytes, peak_bytes
from keenvl.engine.pages import PagePool
from keenvl.modeling.decoder import Decoder
from keenvl.modeling.runnable import Runnable
from tests.support.engine import add, alone, assert_no_page_leaks, drain
from tests.support.tiny import picture, randomise, turn

LONG = list(range(10, 50))
pytestmark = pytest.mark.usefixtures("small_pages")


def run(engine, *prompts, **settings):
    requests = [add(engine, prompt, **{"max_new_tokens": 4} | settings) for prompt in prompts]
    drain(engine)
    assert_no_page_leaks(engine)
    return [request.result for request in requests]


def test_questions_that_arrive_together_share_their_picture(tiny, batches, encoded):
    questions = [dict(tiny.inputs([turn(picture(120, 90), text)])) for text in ("a", "read the total", "compare")]
    first, *others = run(keenvl.Engine(tiny.model), *questions)
    assert len(encoded) == len(tiny.model._runner().model.read(questions[0]).pictures)
    shared = (questions[0]["input_ids"] == tiny.model.config.image_token_id).nonzero()[-1, 1]
    assert first.cached_tokens == 0
    assert all(result.cached_tokens >= shared // 4 * 4 > 0 for result in others)
    computed = sum(len(batch.tokens) for batch in batches)
    assert computed == sum(len(it.prompt_ids) - it.cached_tokens + 3 for it in (first, *others))


def test_the_next_turn_starts_where_the_last_ended(ernie):
    engine = keenvl.Engine(ernie.model)
    (first,) = run(engine, LONG, max_new_tokens=9)
    (second,) = run(engine, turn_two := [*LONG, *first.generated_tokens, 7])
    assert second.cached_tokens == 48
    assert second.generated_tokens == alone(ernie.model, turn_two, max_new_tokens=4)


def test_pixels_changed_after_submitting_change_nothing(tiny_of):
    tiny = tiny_of("qwen3_vl")
    inputs, engine = dict(tiny.inputs([turn(picture(90, 60))])), keenvl.Engine(tiny.model)
    expected, request = alone(tiny.model, inputs, max_new_tokens=4), add(engine, inputs, max_new_tokens=4)
    inputs["pixel_values"].zero_()
    drain(engine)
    assert request.result.generated_tokens == expected


def test_a_stream_gets_a_token_in_each_step_of_a_long_prompt(ernie, batches):
    engine = keenvl.Engine(ernie.model, max_batch_tokens=9)
    stream = add(engine, [5])
    engine._loop.step()
    add(engine, LONG, max_new_tokens=1)
    for _ in range(5):
        engine._loop.step()
    assert [batch.counts for batch in batches[1:]] == [[1, 8]] * 5
    assert len(stream.result.generated_tokens) == 6


def test_a_prompt_in_small_chunks_holds_no_other_up(ernie):
    engine = keenvl.Engine(ernie.model, max_batch_tokens=16)
    add(engine, LONG, prefill_chunk_size=2)
    short = add(engine, [5, 6])
    engine._loop.step()
    assert short.result.generated_tokens


def test_the_youngest_is_preempted_and_resumes(ernie, monkeypatch, with_and_without_running_ahead):
    monkeypatch.setattr("keenvl.engine.scheduler.HEADROOM", 1)
    engine = keenvl.Engine(ernie.model, max_cache_tokens=24)
    results = run(engine, [5, 6], [7, 8], [9], max_new_tokens=18)
    assert [it.generated_tokens for it in results] == [
        alone(ernie.model, it.prompt_ids, max_new_tokens=18) for it in results
    ]
    assert engine.stats().preemptions
    assert engine._loop.states[0].pool.capacity == 6


class TestOutOfMemory:
    def test_only_a_request_that_cannot_run_alone_fails(self, ernie, monkeypatch):
        def encode(self, visuals):
            raise torch.OutOfMemoryError("too large")

        monkeypatch.setattr(Runnable, "encode", encode)
        engine = keenvl.Engine(ernie.model)
        before, failed, after = run(engine, LONG, ernie.inputs([turn(picture(90, 60))]), [9])
        assert (failed.error, failed.finish_reason) == ("too large", "error")
        assert [before.generated_tokens, after.generated_tokens] == [
            alone(ernie.model, ids, max_new_tokens=4) for ids in (LONG, [9])
        ]

    def test_steps_shrink_until_they_fit(self, ernie, monkeypatch):
        expected, run_batch = [alone(ernie.model, LONG[n:], max_new_tokens=4) for n in range(5)], Runnable.run

        def within_three(self, batch):
            if len(batch.ids) > 3:
                raise torch.OutOfMemoryError("too many tokens")
            return run_batch(self, batch)

        monkeypatch.setattr(Runnable, "run", within_three)
        results = run(keenvl.Engine(ernie.model), *(LONG[n:] for n in range(5)))
        assert [result.generated_tokens for result in results] == expected

    def test_a_shortage_that_passes_does_not_last(self, ernie, monkeypatch, batches):
        engine, failures, grow = keenvl.Engine(ernie.model), [torch.OutOfMemoryError()], PagePool._grow

        def failing_once(pool, capacity):
            if failures:
                raise failures.pop()
            grow(pool, capacity)

        monkeypatch.setattr(PagePool, "_grow", failing_once)
        assert not any(result.error for result in run(engine, [5], [6], [7]))
        run(engine, *([n] for n in range(5, 13)))
        assert batches[-1].counts == [1] * 8

    def test_measured_activations_cover_a_full_step(self, ernie):
        runner = ernie.load()._runner()
        with torch.no_grad():
            estimate = activation_bytes(runner, 1500)
            assert peak_bytes(lambda: runner.run_eagerly(runner.blank_batch([1500], is_visual=True))) <= estimate
        assert peak_bytes(lambda: [torch.zeros(1000).add_(1).view(10, -1).sum() for _ in range(3)]) == 4012


class TestChangingModels:
    def test_a_fused_optimiser_step_is_noticed(self, ernie):
        engine = keenvl.Engine(model := ernie.load())
        run(engine, LONG)
        model(ids := torch.tensor([LONG]), labels=ids).loss.backward()
        torch.optim.AdamW(model.parameters(), lr=0.05, fused=True).step()
        (result,) = run(engine, LONG)
        assert (result.cached_tokens, result.generated_tokens) == (0, alone(model, LONG, max_new_tokens=4))

    def test_features_of_older_weights_reach_no_new_request(self, ernie):
        inputs, model = dict(ernie.inputs([turn(picture(200, 200))])), ernie.load()
        engine = keenvl.Engine(model)
        first = add(engine, inputs, max_new_tokens=1, prefill_chunk_size=1)
        while not first.features:
            engine._loop.step()
        randomise(model.model.towers[0])
        assert run(engine, inputs)[0].generated_tokens == alone(model, inputs, max_new_tokens=4)

    @pytest.fixture
    def saved(self, ernie, tmp_path):
        """Two adapters of one shape."""
        for name in "ab":
            config = LoraConfig(target_modules=["v_proj"], lora_alpha=64, init_lora_weights=False)
            get_peft_model(ernie.load(), config).save_pretrained(tmp_path / name)
        return str(tmp_path / "a"), str(tmp_path / "b")

    def assert_noticed(self, model, change, prompt=LONG):
        (before,) = run(engine := keenvl.Engine(model), prompt)
        change()
        (after,) = run(engine, prompt)
        assert before.generated_tokens != after.generated_tokens == alone(model, prompt, max_new_tokens=4)
        assert after.cached_tokens == 0

    def test_an_adapter_that_is_merged_away_at_once_is_noticed(self, ernie, saved):
        self.assert_noticed(
            model := ernie.load(), lambda: PeftModel.from_pretrained(model, saved[0]).merge_and_unload()
        )

    def test_a_swapped_adapter_is_noticed(self, ernie, saved):
        tuned = PeftModel.from_pretrained(ernie.load(), saved[0])
        self.assert_noticed(tuned, lambda: hotswap_adapter(tuned, saved[1], "default"))

    @torch.inference_mode()
    def test_weights_loaded_in_inference_mode_are_noticed(self, ernie, saved):
        tuned, other = PeftModel.from_pretrained(ernie.load(), saved[0]), f"{saved[1]}/adapter_model.safetensors"
        self.assert_noticed(tuned, lambda: set_peft_model_state_dict(tuned, load_file(other)))

    @pytest.mark.parametrize("part", ["model.language_model.layers.0", "model.resampler_model"])
    def test_nothing_is_shared_across_a_hook_that_may_change(self, ernie, part):
        model, factor = ernie.load(), torch.ones(())
        model.get_submodule(part).register_forward_hook(lambda module, given, out: out * factor)
        self.assert_noticed(model, lambda: factor.fill_(-9), dict(ernie.inputs([turn(picture(120, 90))])))

    def test_under_a_hook_no_request_waits_for_anothers_pages(self, ernie, batches):
        (model := ernie.load()).model.decoder.norm.register_forward_hook(lambda *unused: None)
        run(keenvl.Engine(model), LONG, LONG)
        assert batches[0].counts == [40, 40]

    def test_a_cast_is_refused(self, ernie):
        engine = keenvl.Engine(model := ernie.load())
        model.double()
        assert "make a new Engine" in run(engine, LONG)[0].error


class TestAdapters:
    @pytest.fixture
    def tuned(self, ernie):
        base = ernie.load()
        tuned = get_peft_model(base, keenvl.lora_config(base, init_lora_weights=False), adapter_name="one")
        options = {"use_dora": True, "modules_to_save": ["embed_tokens", "lm_head"], "init_lora_weights": False}
        tuned.add_adapter("two", LoraConfig(target_modules=["v_proj"], **options))
        randomise(base.lm_head.modules_to_save["two"])
        return tuned.eval()

    def test_each_request_has_its_own_and_the_model_keeps_its(self, ernie, tuned):
        expected = {"__base__": alone(ernie.model, LONG, max_new_tokens=4)}
        for name in ("two", "one"):
            tuned.set_adapter(name)
            expected[name] = expected[None] = alone(tuned, LONG, max_new_tokens=4)
        assert len(set(map(tuple, expected.values()))) == 3
        results = run(keenvl.Engine(tuned), *({"input_ids": LONG, "adapter": name} for name in [*expected] * 2))
        assert [result.generated_tokens for result in results] == [*expected.values()] * 2
        assert [result.cached_tokens for result in results] == [0] * 4 + [36] * 4
        assert tuned.active_adapters == ["one"]

    def test_they_take_turns(self, tuned):
        engine = keenvl.Engine(tuned)
        steady = add(engine, [5], adapter="two")
        for _ in range(8):
            add(engine, [6], max_new_tokens=1)
            engine._loop.step()
        assert len(steady.result.generated_tokens) == 4

    def test_a_switch_in_the_middle_of_a_step_does_not_reach_it(self, tuned, monkeypatch):
        expected, forward = alone(tuned, LONG, max_new_tokens=4), Decoder.forward

        def while_switched_off(*arguments, **options):
            with tuned.disable_adapter():
                return forward(*arguments, **options)

        monkeypatch.setattr(Decoder, "forward", while_switched_off)
        assert run(keenvl.Engine(tuned), LONG)[0].generated_tokens == expected

    def test_a_deleted_or_merged_one_is_refused(self, tuned):
        run(engine := keenvl.Engine(tuned), LONG, adapter="two")
        tuned.delete_adapter("two")
        with pytest.raises(ValueError, match="no adapter 'two'"):
            engine.submit(LONG, adapter="two")
        tuned.merge_adapter()
        with pytest.raises(ValueError, match="merged"):
            engine.submit(LONG, adapter="__base__")


class TestOtherLayers:
    def test_a_tap_beyond_the_towers_depth_adds_no_level(self, tiny_of):
        model = tiny_of("qwen3_vl").load()
        del model.model.visual.blocks[max(model.model.visual.taps) :]
        runnable = Runnable(model)
        assert runnable.feature_levels == len(runnable.encode([model.model.blank_visual()])) == 2

    def test_sliding_windows_equal_transformers_and_give_old_pages_back(self, tiny_of, tmp_path):
        tiny = tiny_of("lightonocr")
        folder, kinds = shutil.copytree(tiny.folder, tmp_path / "model"), ["sliding_attention", "full_attention"] * 2
        values = json.loads((folder / "config.json").read_text())
        values["text_config"] |= {"use_sliding_window": True, "sliding_window": 7, "layer_types": kinds[:3]}
        (folder / "config.json").write_text(json.dumps(values))
        stock = LightOnOcrForConditionalGeneration.from_pretrained(folder, config=LightOnOcrConfig(**values)).eval()
        model, expected = AutoModelForImageTextToText.from_pretrained(folder), alone(stock, LONG, max_new_tokens=9)
        assert alone(model, LONG, max_new_tokens=9) == expected != alone(tiny.model, LONG, max_new_tokens=9)
        ids = torch.tensor([LONG])
        torch.testing.assert_close(model(ids).logits, stock(ids).logits, atol=1e-4, rtol=0)

        engine = keenvl.Engine(model, max_batch_tokens=6)
        request, (sliding, full) = add(engine, LONG, max_new_tokens=9), engine._loop.states
        for _ in range(12):
            engine._loop.step()
        assert sliding.pool.in_use <= 3 < full.pool.in_use
        (again,) = run(engine, LONG, max_new_tokens=9)
        assert request.result.generated_tokens == again.generated_tokens == expected
        assert again.cached_tokens == 36

    def test_a_layer_that_reads_anothers_keys_has_no_pages(self, tiny_of, monkeypatch):
        config = copy.deepcopy(tiny_of("qwen3_vl").model.config)
        *layers, last = (spec := config.describe_decoder()).layers
        shared = replace(spec, layers=(*layers, replace(last, mixer=replace(last.mixer, kv_layer=0))))
        monkeypatch.setattr(type(config), "describe_decoder", lambda self: shared)
        model = randomise(AutoModelForImageTextToText.from_config(config))
        (result,) = run(engine := keenvl.Engine(model, max_batch_tokens=16), LONG)
        without_cache = model(torch.tensor([LONG + result.generated_tokens]), use_cache=False).logits
        assert result.generated_tokens == without_cache[0, -5:-1].argmax(-1).tolist()
        assert result.generated_tokens == alone(model, LONG, max_new_tokens=4)
        assert list(engine._loop.states[0].pool.stores) == [0, 1]
