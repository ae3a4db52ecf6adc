"""What only Gemma has, against transformers' own classes."""

import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText

import keenvl
from tests.modeling.test_checkpoints import assert_same_tensors, tensors_in
from tests.parity.test_tiny import assert_same, no_gradients  # noqa: F401 (a fixture)
from tests.support.engine import add, alone, drain, tokens
from tests.support.tiny import picture, prompts, turn


def sound(seconds):
    return {"type": "audio", "audio": np.random.default_rng(0).normal(size=int(16000 * seconds)).astype(np.float32)}


def test_sound_beside_pictures_in_a_padded_batch(tiny_of):
    tiny = tiny_of("gemma4_e")
    chats = [turn(sound(0.93), picture(60, 90), "compare")], [turn("read", sound(0.31))]
    inputs = tiny.inputs(*chats)
    assert not inputs["input_features_mask"].all()
    assert_same(tiny.model(**inputs).logits, tiny.stock(**inputs).logits, inputs["attention_mask"])
    expected = tiny.stock.generate(**inputs, max_new_tokens=5)
    assert torch.equal(tiny.model.generate(**inputs, max_new_tokens=5), expected)
    requests = [tiny.inputs(chat) for chat in chats]
    assert tokens(tiny.model.generate_batch(requests, max_new_tokens=5)) == expected[:, -5:].tolist()
    heard = inputs["input_features"], inputs["input_features_mask"]
    assert_same(*(model.model.get_audio_features(*heard).pooler_output for model in (tiny.model, tiny.stock)))
    with pytest.raises(ValueError, match="no audio tower"):
        tiny_of("gemma4").model(**inputs)


def test_embeddings_of_ones_own_need_per_layer_inputs(tiny_of):
    tiny, ids = tiny_of("gemma4_e"), torch.tensor([[2, 300, 301, 302]])
    given = {"inputs_embeds": tiny.model.get_input_embeddings()(ids) + 0.1}
    with pytest.raises(ValueError, match="pass per_layer_inputs"):
        tiny.model(**given)
    given["per_layer_inputs"] = tiny.model.get_decoder().get_per_layer_inputs(ids)
    assert_same(tiny.model(**given).logits, tiny.stock(**given).logits)
    out = tiny.model.generate(**given, max_new_tokens=2, output_logits=True, return_dict_in_generate=True)
    assert_same(out.logits[0], tiny.stock(**given).logits[:, -1])


def test_a_larger_vocabulary_reaches_the_per_layer_embeddings(tiny_of, tmp_path):
    tiny, ids = tiny_of("gemma4_e"), torch.tensor([[2, 515]])
    (model := tiny.load()).resize_token_embeddings(520, mean_resizing=False)
    model.save_pretrained(tmp_path)
    assert_same(model(ids).logits, type(tiny.stock).from_pretrained(tmp_path)(ids).logits)


def test_keys_and_values_stored_for_layers_that_borrow_theirs_are_carried(tiny_of, tmp_path):
    folder = shutil.copytree(tiny_of("gemma4_e").folder, tmp_path / "in")
    unused = {"model.language_model.layers.3.self_attn.k_proj.weight": torch.randn(80, 96)}
    save_file(load_file(folder / "model.safetensors") | unused, folder / "model.safetensors")
    AutoModelForImageTextToText.from_pretrained(folder).save_pretrained(tmp_path / "out")
    assert_same_tensors(tensors_in(tmp_path / "out"), tensors_in(folder))


def test_router_probabilities(tiny_of):
    tiny, ids = tiny_of("gemma4_moe"), torch.tensor([[2, 300, 301, 302]])
    ours, stock = (model(ids, labels=ids, output_router_logits=True) for model in (tiny.model, tiny.stock))
    assert_same((ours.router_logits, ours.loss), (stock.router_logits, stock.loss))


@pytest.mark.parametrize("family", ["gemma3", "gemma4"])
def test_no_step_ends_inside_a_picture_and_old_pages_are_freed(tiny_of, family, monkeypatch):
    monkeypatch.setattr("keenvl.engine.budget.PAGE_SIZE", 4)
    tiny = tiny_of(family)
    inputs, engine = dict(tiny.inputs(*prompts(family)["pictures"])), keenvl.Engine(tiny.model, max_batch_tokens=7)
    request = add(engine, inputs, max_new_tokens=9)
    while request.sampled < 3:
        engine._loop.step()
    sliding, full = (state.pool.in_use for state in engine._loop.states)
    assert sliding <= tiny.model.config.text_config.sliding_window // 4 + 2 < full
    drain(engine)
    assert request.result.generated_tokens == alone(tiny.stock, inputs, max_new_tokens=9)


def test_a_picture_that_never_fits_in_memory_ends_its_request(tiny_of, monkeypatch):
    tiny = tiny_of("gemma3")
    engine = keenvl.Engine(tiny.model)

    def fail(*unused, **also_unused):
        raise torch.OutOfMemoryError("injected")

    monkeypatch.setattr(tiny.model.model, "encode", fail)
    request = add(engine, dict(tiny.inputs([turn(picture(60, 60))])), max_new_tokens=2)
    drain(engine)
    assert isinstance(request.error, torch.OutOfMemoryError)


def test_its_own_assistant_is_passed_by(tiny_of):
    tiny, ids = tiny_of("gemma4"), torch.tensor([[2, 300, 301]])
    text = {"model_type": "gemma4_text", "vocab_size": 512, "hidden_size": 32, "intermediate_size": 32}
    text |= {
        "num_hidden_layers": 1,
        "num_kv_shared_layers": 1,
        "hidden_size_per_layer_input": 0,
        "vocab_size_per_layer_input": 0,
    }
    assistant = transformers.Gemma4AssistantForCausalLM(
        transformers.Gemma4AssistantConfig(text_config=text, backbone_hidden_size=96)
    )
    with pytest.warns(UserWarning, match="without drafts"):
        out = tiny.model.generate(ids, assistant_model=assistant, max_new_tokens=4)
    assert torch.equal(out, tiny.stock.generate(ids, max_new_tokens=4))


@pytest.mark.parametrize("family", ["gemma3", "gemma4_e"])
def test_the_auto_classes_that_we_leave_alone_still_work(tiny_of, family):
    tiny, ids = tiny_of(family), torch.tensor([[2, 300, 301]])
    assert_same(transformers.AutoModelForCausalLM.from_pretrained(tiny.folder)(ids).logits, tiny.stock(ids).logits)


def test_a_mask_of_ones_own_is_not_cut_to_the_window(tiny_of):
    tiny, ids = tiny_of("gemma3"), torch.arange(300, 350)[None]
    mask = torch.ones(1, 1, 50, 50, dtype=torch.bool).tril()
    assert_same(tiny.model(ids, attention_mask=mask).logits, tiny.stock(ids, attention_mask=mask).logits)
