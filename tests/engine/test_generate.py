"""`generate` follows the engine's rules, and a turn that fails costs nothing."""

import contextlib

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import DynamicCache

from keenvl.engine.budget import peak_bytes
from keenvl.engine.cache import KVLayer
from keenvl.modeling.decoder import DecoderLayer
from tests.support.engine import alone
from tests.support.tiny import turn

FIRST, SECOND = torch.arange(10, 30)[None], torch.arange(10, 50)[None]


@contextlib.contextmanager
def interrupted(owner, name, after):
    method, calls = getattr(owner, name), iter(range(after))

    def counted(*arguments, **options):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return method(*arguments, **options)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(owner, name, counted)
        yield


@pytest.mark.parametrize("only_new_tokens", [False, True])
@pytest.mark.parametrize("beams", [1, 2])
@pytest.mark.parametrize("after", [0, 2, 4, 7])
def test_an_interrupted_turn_can_be_made_again(ernie, after, beams, only_new_tokens):
    cache, options = DynamicCache(), {"max_new_tokens": 4, "num_beams": beams}
    expected = ernie.model.generate(SECOND, **options)[:, -4:]
    ernie.model.generate(FIRST, max_new_tokens=1, cache=cache)
    ids, mask = SECOND[:, 20:] if only_new_tokens else SECOND, torch.ones_like(SECOND)
    with interrupted(DecoderLayer, "forward", after):
        ernie.model.generate(ids, attention_mask=mask, cache=cache, **options)
    assert cache.get_seq_length() == 20
    assert torch.equal(ernie.model.generate(ids, attention_mask=mask, cache=cache, **options)[:, -4:], expected)


@torch.no_grad()
def test_an_interrupted_forward_pass_or_reordering_leaves_nothing_wrong(ernie):
    cache = ernie.model(FIRST).cache
    with interrupted(DecoderLayer, "forward", 2):
        ernie.model(SECOND[:, 20:], cache=cache)
    expected = ernie.model(SECOND).logits[:, 20:]
    torch.testing.assert_close(ernie.model(SECOND[:, 20:], cache=cache).logits, expected, atol=1e-4, rtol=0)

    rows = torch.cat([FIRST, FIRST + 50])
    cache = ernie.model(rows).cache
    with interrupted(KVLayer, "rearrange", 1):
        cache.reorder_cache(torch.tensor([1, 0]))
    rows = rows.flip(0)
    assert torch.equal(
        ernie.model.generate(rows, cache=cache, max_new_tokens=3), ernie.model.generate(rows, max_new_tokens=3)
    )


def test_a_picture_is_told_from_its_transpose(tiny):
    bar, cache = np.zeros((112, 112, 3), np.uint8), DynamicCache()
    bar[40:70, :, 0] = 255
    options = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
    for pixels in (bar, bar.transpose(1, 0, 2)):
        inputs = tiny.inputs([turn({"type": "image", "image": Image.fromarray(pixels)})])
        reused, fresh = (tiny.model.generate(**inputs, **options, **given).logits for given in ({"cache": cache}, {}))
        torch.testing.assert_close(reused, fresh, atol=1e-4, rtol=0)


def test_use_cache_false_still_runs_one_token_a_step(ernie, batches):
    expected = ernie.stock.generate(FIRST, max_new_tokens=3, use_cache=False)
    assert torch.equal(ernie.model.generate(FIRST, max_new_tokens=3, use_cache=False), expected)
    assert [batch.counts for batch in batches] == [[20], [1], [1]]


def test_a_second_turn_takes_no_more_memory_than_a_first(tiny_of):
    model, ids, cache = tiny_of("smolvlm").model, torch.randint(5, 250, (1, 2000)), DynamicCache()
    first = peak_bytes(lambda: model.generate(ids, max_new_tokens=1))
    model.generate(ids[:, :30], max_new_tokens=1, cache=cache)
    assert peak_bytes(lambda: model.generate(ids, max_new_tokens=1, cache=cache)) < 1.5 * first


def test_each_row_ends_with_the_context_as_in_a_batch(ernie):
    ids, mask = torch.full((2, 2045), 5), torch.ones(2, 2045, dtype=torch.int64)
    mask[1, :2] = 0
    with pytest.warns(UserWarning, match="end of the model's context"):
        long, short = ernie.model.generate(ids, attention_mask=mask, max_new_tokens=9, pad_token_id=0)[
            :, 2045:
        ].tolist()
    expected = [
        it.generated_tokens for it in ernie.model.generate_batch([[5] * 2045, [5] * 2043], max_new_tokens=9).values()
    ]
    assert [long, short] == [[*expected[0], 0, 0], expected[1]]
    with pytest.raises(ValueError, match="no room"):
        ernie.model.generate(torch.full((1, 2048), 5), max_new_tokens=1)


@pytest.mark.parametrize("do_sample", [False, True])
@pytest.mark.parametrize("score", [torch.nan, -torch.inf, torch.inf])
def test_bad_scores_end_generate_and_a_batch_alike(ernie, score, do_sample):
    def spoil(ids, scores):
        return scores.fill_(-torch.inf).index_fill_(1, torch.tensor([7]), score)

    options = {"logits_processor": [spoil], "do_sample": do_sample, "max_new_tokens": 2}
    (result,) = ernie.model.generate_batch([[5]], **options).values()
    if score == torch.inf and not do_sample:
        assert result.generated_tokens == alone(ernie.model, [5], **options) == [7, 7]
    else:
        assert "not finite" in result.error
        with pytest.raises(ValueError, match="not finite"):
            alone(ernie.model, [5], **options)


def test_a_row_that_has_ended_may_have_any_scores(ernie):
    def end_the_first(ids, scores):
        scores[0] = -torch.inf
        scores[0, 7] = 0 if ids.shape[1] == 1 else -torch.inf
        return scores

    options = {"logits_processor": [end_the_first], "eos_token_id": 7, "pad_token_id": 0, "max_new_tokens": 20}
    ids = torch.tensor([[5], [6]])
    assert torch.equal(ernie.model.generate(ids, **options), ernie.stock.generate(ids, **options))


def test_a_hook_on_the_whole_model_decides_what_runs(ernie):
    model = ernie.load()

    def shift(module, arguments, options):
        return arguments, options | {"input_ids": options["input_ids"] + (options["input_ids"].shape[1] > 1)}

    model.register_forward_pre_hook(shift, with_kwargs=True)
    assert alone(model, [5, 6, 7], max_new_tokens=4) == alone(ernie.model, [6, 7, 8], max_new_tokens=4)


def test_the_device_is_that_of_the_first_weight_as_in_transformers(ernie):
    model = ernie.load()
    next(it for it in model.modules() if list(it.parameters(recurse=False))).to("meta")
    assert model.device == next(model.parameters()).device == torch.device("meta")
