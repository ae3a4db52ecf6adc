"""What only Qwen3.5 has, above all its recurrent state, against transformers' own classes."""

import copy
import shutil

import pytest
import torch
import transformers
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForImageTextToText, DynamicCache

import keenvl
from keenvl.modeling.decoder import Decoder
from tests.modeling.test_checkpoints import assert_same_tensors, tensors_in
from tests.parity.test_tiny import assert_same, no_gradients  # noqa: F401 (a fixture)
from tests.support.engine import add, alone, assert_no_page_leaks, drain
from tests.support.tiny import prompts

IDS = torch.arange(40, 190)[None]


@pytest.fixture
def qwen(tiny_of):
    return tiny_of("qwen3_5_moe")


def test_the_published_layout_and_its_draft_head_survive_a_save(qwen, tmp_path):
    folder = shutil.copytree(qwen.folder, tmp_path / "in")
    draft_head = {
        "mtp.fc.weight": torch.randn(96, 192).bfloat16(),
        "mtp.layers.0.input_layernorm.weight": torch.randn(96),
    }
    save_file(qwen.stock.state_dict() | draft_head, folder / "model.safetensors")
    model, report = AutoModelForImageTextToText.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    assert_same(model(IDS).logits, qwen.stock(IDS).logits)
    model.save_pretrained(folder, max_shard_size="200KB")  # over the file that it was read from
    model.save_pretrained(tmp_path / "out")
    for saved in (folder, tmp_path / "out"):
        assert_same_tensors(tensors_in(saved), qwen.stock.state_dict() | draft_head)


def test_yarn_leaves_the_channels_that_do_not_turn(qwen):
    config = AutoConfig.from_pretrained(qwen.folder)
    config.text_config.rope_parameters |= {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    stock = type(qwen.stock).from_pretrained(qwen.folder, config=copy.deepcopy(config))
    assert_same(qwen.load(config=config)(IDS).logits, stock(IDS).logits)


def test_words_are_split_by_its_own_rule_with_or_without_a_config(qwen, tmp_path):
    qwen.processor.save_pretrained(tmp_path)
    for processor in (qwen.processor, keenvl.AutoProcessor.from_pretrained(tmp_path)):
        assert len(processor.tokenizer.backend_tokenizer.pre_tokenizer.pre_tokenize_str("हिन्दी")) == 1


def test_a_cache_goes_on_in_pieces_of_any_length_and_past_padding(qwen):
    ids, mask = IDS[:, :90].repeat(2, 1), torch.ones(2, 90, dtype=torch.int64)
    mask[1, :2] = mask[1, 20:23] = 0
    cache, logits, start = DynamicCache(config=qwen.stock.config), [], 0
    for stop in (2, 3, 20, 23, 90):
        logits.append(qwen.model(ids[:, start:stop], mask[:, :stop], cache=cache).logits)
        start = stop
    for row, real, own in zip(ids, mask.bool(), torch.cat(logits, dim=1), strict=True):
        assert_same(own[real], qwen.stock(row[real][None]).logits[0])


def test_a_cache_can_take_back_its_last_pass_and_no_more(qwen):
    cache = qwen.model(IDS[:, :10]).cache
    qwen.model(IDS[:, 10:14], cache=cache)
    qwen.model(IDS[:, 50:55], cache=cache)
    with pytest.raises(ValueError, match="kept at 14 tokens and not at 17"):
        cache.crop(-2)
    cache.crop(-5)
    assert_same(qwen.model(IDS[:, 14:20], cache=cache).logits, qwen.stock(IDS[:, :20]).logits[:, 14:])


def test_a_turn_resumes_from_the_last_state_that_it_shares(qwen):
    (model := qwen.load()).get_decoder().register_forward_pre_hook(
        lambda module, args, kwargs: passes.append(kwargs["inputs_embeds"].shape[1]), with_kwargs=True
    )
    cache, passes = DynamicCache(), []
    first = model.generate(IDS[:, :20], cache=cache, max_new_tokens=5)
    # The whole conversation; then with the second question rewritten; then with the first.
    second = torch.cat([first, IDS[:, 30:45]], dim=1)
    for ids, computed in ((second, 16), (torch.cat([first, IDS[:, :12]], dim=1), 13), (second[:, 1:], 39)):
        passes.clear()
        assert torch.equal(
            model.generate(ids, cache=cache, max_new_tokens=5), qwen.stock.generate(ids, max_new_tokens=5)
        )
        assert sum(passes[:-4]) == computed


def thinking_turns(lengths):
    """As the published template has them: a prompt ends in an empty thought, which the next one leaves out."""
    return [torch.cat([IDS[:, :length], torch.tensor([[5, 6, 7, 6]])], dim=1) for length in lengths]


def test_turns_resume_though_the_template_drops_each_thought(qwen, monkeypatch):
    computed, forward, cache = [], Decoder.forward, None

    def measured(decoder, inputs_embeds, **options):
        computed[-1] += inputs_embeds.shape[1]
        return forward(decoder, inputs_embeds=inputs_embeds, **options)

    monkeypatch.setattr(Decoder, "forward", measured)
    for ids in thinking_turns([40, 70, 100]):
        computed.append(0)
        options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
        out = qwen.model.generate(ids, cache=cache, **options)
        assert_same(out.logits, qwen.stock.generate(ids, **options).logits)
        cache = out.cache
    assert computed == [44 + 2, 30 + 8 + 2, 30 + 8 + 2]


def test_so_do_the_engines_where_a_page_ends_in_the_thought(qwen, monkeypatch):
    monkeypatch.setattr("keenvl.engine.budget.PAGE_SIZE", 16)
    engine, cached = keenvl.Engine(qwen.model), []
    for ids in thinking_turns([46, 70, 100]):
        request = add(engine, ids[0].tolist(), max_new_tokens=3)
        drain(engine)
        assert request.result.generated_tokens == alone(qwen.stock, ids[0].tolist(), max_new_tokens=3)
        cached.append(request.result.cached_tokens)
    assert cached == [0, 32, 64]


def test_embeddings_may_come_with_ids_when_the_cache_is_returned(qwen):
    given = {"input_ids": IDS[:, :30], "inputs_embeds": qwen.stock.get_input_embeddings()(IDS[:, 50:80])}
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    assert_same(qwen.model.generate(**given, **options).logits, qwen.stock.generate(**given, **options).logits)


def test_requests_share_a_prefix_from_where_two_have_parted(qwen, monkeypatch):
    monkeypatch.setattr("keenvl.engine.budget.PAGE_SIZE", 16)
    engine, shared = keenvl.Engine(qwen.model), IDS[0, :70].tolist()
    inputs = [[*shared, *[token] * 20] for token in (5, 6, 7, 7)]
    requests = []
    for ids in inputs:
        requests.append(add(engine, ids, max_new_tokens=4))
        drain(engine)
    assert [it.result.cached_tokens for it in requests] == [0, 0, 64, 80]
    assert [it.result.generated_tokens for it in requests] == [
        alone(qwen.stock, ids, max_new_tokens=4) for ids in inputs
    ]
    assert_no_page_leaks(engine)


def test_requests_wait_for_a_slot(qwen, monkeypatch):
    monkeypatch.setattr("keenvl.engine.budget._SLOT_SHARE", 0)
    engine, inputs = keenvl.Engine(qwen.model), [IDS[0, :length].tolist() for length in (70, 9, 130)]
    requests = [add(engine, ids, max_new_tokens=4) for ids in inputs]
    drain(engine)
    assert [it.result.generated_tokens for it in requests] == [
        alone(qwen.stock, ids, max_new_tokens=4) for ids in inputs
    ]
    assert engine._loop.states[-1].pool.capacity == 2


def test_router_logits_and_their_loss(qwen):
    inputs = qwen.inputs(*prompts(qwen.family)["pictures"])
    ours, stock = (
        it(**inputs, labels=inputs["input_ids"], output_router_logits=True) for it in (qwen.model, qwen.stock)
    )
    assert_same((ours.router_logits, ours.loss), (stock.router_logits, stock.loss))


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_the_text_model_alone_is_still_transformers(tiny_of, family):
    tiny = tiny_of(family)
    assert_same(transformers.AutoModelForCausalLM.from_pretrained(tiny.folder)(IDS).logits, tiny.stock(IDS).logits)
