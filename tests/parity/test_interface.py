"""The methods, arguments and outputs of transformers' classes that scripts use beside `forward` and `generate`."""

import copy
import json
import shutil

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModelForImageTextToText, DynamicCache

from tests.support.tiny import FAMILIES, VIDEO_FAMILIES, prompts

pytestmark = pytest.mark.usefixtures("without_gradients")


@pytest.fixture
def without_gradients():
    with torch.no_grad():
        yield


def assert_same(ours, expected):
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-5)


def richest(tiny):
    return tiny.inputs(*prompts(tiny.family)["mixed" if tiny.family in VIDEO_FAMILIES else "padded"])


def picture_arguments(tiny, inputs):
    return [inputs[name] for name in tiny.model.model.pixel_arguments[:2]]


def test_state_dicts_are_transformers_own(tiny):
    assert_same(dict(tiny.model.state_dict()), dict(tiny.stock.state_dict()))


@pytest.mark.parametrize("family", VIDEO_FAMILIES)
def test_get_rope_index(tiny_of, family):
    tiny = tiny_of(family)
    inputs = richest(tiny)
    names = "input_ids", "mm_token_type_ids", "image_grid_thw", "video_grid_thw", "attention_mask"
    given = {name: inputs[name] for name in names}
    assert_same(tiny.model.model.get_rope_index(**given), tiny.stock.model.get_rope_index(**given))


@pytest.mark.parametrize("budget", [32_768, 1], ids=["at once", "in chunks"])
def test_feature_methods(tiny, budget, monkeypatch):
    monkeypatch.setattr(tiny.model.model, "patch_budget", budget)
    inputs, flags = richest(tiny), {"output_hidden_states": True} if budget > 1 else {}
    flags = {} if tiny.family.startswith("gemma4") else flags  # whose hidden states we give without padding
    calls = {"get_image_features": picture_arguments(tiny, inputs)}
    if tiny.family in VIDEO_FAMILIES:
        calls["get_video_features"] = [inputs[name] for name in tiny.model.model.arguments_by_kind[2]]
    for method, arguments in calls.items():
        expected = getattr(tiny.stock, method)(*arguments, **flags)
        for owner in (tiny.model, tiny.model.model):
            assert_same(dict(getattr(owner, method)(*arguments, **flags)), dict(expected))
        assert_same(getattr(tiny.model, method)(*arguments, return_dict=False, **flags), expected.to_tuple())


def test_the_tower_by_itself(tiny):
    arguments = picture_arguments(tiny, tiny.inputs(*prompts(tiny.family)["pictures"]))
    arguments = [arguments[0][0]] if tiny.family.startswith("smolvlm") else arguments
    name = next(iter(tiny.model.model._modules))
    ours, stock = (getattr(model.model, name) for model in (tiny.model, tiny.stock))
    assert ours.dtype == stock.dtype
    assert_same(dict(ours(*arguments)), dict(stock(*arguments)))


def test_features_that_were_encoded_beforehand(tiny):
    inputs = richest(tiny)
    whole = tiny.model(**inputs)
    assert_same(whole.image_outputs.pooler_output, tiny.stock(**tiny.for_stock(inputs)).image_outputs.pooler_output)
    encoded = {"image": tiny.stock.get_image_features(*picture_arguments(tiny, inputs)), "video": whole.video_outputs}
    rest = {name: value for name, value in inputs.items() if not name.startswith("pixel_values")}
    assert_same(tiny.model(**rest, mm_encoder_outputs=encoded).logits, whole.logits)
    options = {"max_new_tokens": 3, "num_beams": 2, "cache": DynamicCache()}
    expected = tiny.model.generate(**inputs, **copy.deepcopy(options))
    assert_same(tiny.model.generate(**rest, mm_encoder_outputs=encoded, **options), expected)

    with pytest.raises(ValueError, match="not both"):
        tiny.model(**inputs, mm_encoder_outputs=encoded)
    encoded["image"] = encoded["image"].pooler_output[-1][1:]
    with pytest.raises(ValueError, match="image features, and the prompt has room for"):
        tiny.model(**rest, mm_encoder_outputs=encoded)


def test_attention_weights_and_chosen_hidden_states(tiny):
    inputs, stock = richest(tiny), copy.deepcopy(tiny.stock)
    stock.set_attn_implementation("eager")
    flags, real = {"output_attentions": True, "output_hidden_states": [0, -2]}, inputs["attention_mask"].bool()
    ours, expected = tiny.model(**inputs, **flags), stock(**tiny.for_stock(inputs), **flags)
    assert_same(*([weights.transpose(1, 2)[real] for weights in out.attentions] for out in (ours, expected)))
    assert_same(*([it if it is None else it[real] for it in out.hidden_states] for out in (ours, expected)))

    options = {"max_new_tokens": 2, "output_attentions": True, "return_dict_in_generate": True}
    last = stock.generate(**tiny.for_stock(inputs), **options).attentions[-1]
    own = tiny.model.generate(**inputs, **options).attentions[-1]
    # transformers leaves out the keys that a window has passed.
    assert_same([weights[..., -it.shape[-1] :] for weights, it in zip(own, last, strict=True)], list(last))


def test_the_base_model_and_the_decoder_by_themselves(tiny):
    inputs = tiny.inputs(*prompts(tiny.family)["pictures"])
    assert_same(*(model.model(**inputs, return_dict=False)[0] for model in (tiny.model, tiny.stock)))
    ids, results = torch.tensor([[40, 41, 42, 43], [44, 45, 46, 47]]), []
    for decoder in (tiny.model.get_decoder(), tiny.stock.get_decoder()):
        cache = decoder(input_ids=ids[:, :3], use_cache=True).cache
        results.append(decoder(inputs_embeds=decoder.get_input_embeddings()(ids[:, 3:]), cache=cache).last_hidden_state)
    assert_same(*results)


def test_parts_save_as_transformers_parts_do(tiny, tmp_path):
    parts = {"base": (tiny.model.model, tiny.stock.model)}
    if tiny.family != "ernie":  # whose decoder has no Auto class
        parts["decoder"] = tiny.model.get_decoder(), tiny.stock.get_decoder()
    for name, (ours, stock) in parts.items():
        ours.save_pretrained(tmp_path / name)
        assert_same(type(stock).from_pretrained(tmp_path / name).state_dict(), stock.state_dict())


def test_a_cache_that_transformers_class_filled(tiny):
    ids = torch.tensor([[40, 41, 42, 43, 44]])
    cache = tiny.stock(ids[:, :3], use_cache=True).cache
    if tiny.is_recurrent:
        with pytest.raises(ValueError, match="transformers' own class may take it"):
            tiny.model(ids[:, 3:], cache=cache)
        return
    assert_same(tiny.model(ids[:, 3:], cache=cache).logits, tiny.stock(ids).logits[:, 3:])


def test_a_decoding_loop_may_go_on_passing_the_grids(tiny):
    inputs = tiny.inputs(*prompts(tiny.family)["pictures"])
    out, described = tiny.model(**inputs), tiny.model.model.pixel_arguments[1:2]
    step = tiny.model(
        out.logits[:, -1:].argmax(-1), cache=copy.deepcopy(out.cache), **{it: inputs[it] for it in described}
    )
    assert_same(step.logits, tiny.model(out.logits[:, -1:].argmax(-1), cache=out.cache).logits)


@pytest.mark.parametrize("assistant", ["ours", "transformers'"])
def test_an_assistant_changes_no_token(tiny, assistant):
    inputs, passes = tiny.inputs(*prompts(tiny.family)["pictures"]), []
    expected, model = tiny.model.generate(**inputs, max_new_tokens=8), tiny.load()
    helper = tiny.load() if assistant == "ours" else copy.deepcopy(tiny.stock)
    helper.generation_config.assistant_confidence_threshold = 0
    model.lm_head.register_forward_hook(lambda *unused: passes.append(1))
    assert_same(model.generate(**inputs, max_new_tokens=8, assistant_model=helper), expected)
    assert len(passes) == 1 or assistant != "ours" or tiny.is_recurrent  # the same weights draft the same tokens


def test_torch_compile(tiny):
    inputs, model = tiny.inputs(*prompts(tiny.family)["pictures"]), tiny.load()
    assert_same(torch.compile(model, backend="eager")(**inputs).logits, tiny.model(**inputs).logits)
    model.forward = torch.compile(model.forward, backend="eager")
    options = {"max_new_tokens": 3, "cache_implementation": "static"}
    assert_same(model.generate(**inputs, **options), tiny.model.generate(**inputs, **options))


@pytest.mark.filterwarnings("ignore:keenvl runs its own")
@pytest.mark.parametrize("name", ["flex_attention", "paged|sdpa", {"text_config": "eager", "vision_config": "sdpa"}])
def test_attention_settings(ernie, name):
    ids = torch.tensor([[40, 41, 42]])
    model = ernie.load(attn_implementation=name)
    model.set_attn_implementation(name)
    assert type(model) is type(ernie.model)
    assert_same(model(ids).logits, ernie.model(ids).logits)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_setting_that_we_lack_gives_transformers_class(tiny_of, tmp_path, family):
    tiny = tiny_of(family)
    folder = shutil.copytree(tiny.folder, tmp_path / "copy")
    values = json.loads((folder / "config.json").read_text())
    values.get("text_config", values)["hidden_act"] = "gelu"
    (folder / "config.json").write_text(json.dumps(values))
    config = copy.deepcopy(tiny.stock.config)
    config.text_config.hidden_act = "gelu"
    (expected := type(tiny.stock)(config).eval()).load_state_dict(tiny.stock.state_dict())

    with pytest.warns(UserWarning, match="hidden_act='silu'.*'gelu'.*Using transformers'") as notices:
        model = AutoModelForImageTextToText.from_pretrained(folder, device_map="auto")
    assert type(model) is type(tiny.stock) and len(notices) == 1
    inputs = tiny.inputs(*prompts(family)["pictures"])
    assert_same(model(**inputs).logits, expected(**inputs).logits)
    with pytest.warns(UserWarning, match="Using transformers'"):
        assert type(AutoModelForImageTextToText.from_config(AutoConfig.from_pretrained(folder))) is type(tiny.stock)


def test_a_registered_attention_function_is_called(ernie):
    calls, sdpa = [], transformers.AttentionInterface()["sdpa"]
    transformers.AttentionInterface.register("counted", lambda *args, **kw: calls.append(1) or sdpa(*args, **kw))
    with pytest.warns(UserWarning, match="'counted'"):
        ernie.load(attn_implementation="counted")(torch.tensor([[40, 41]]))
    assert len(calls) == 3


def test_get_placeholder_mask(tiny):
    inputs = tiny.for_stock(richest(tiny))
    ids, config = inputs["input_ids"], tiny.stock.config
    model = tiny.load(video_token_id=config.video_token_id) if tiny.family == "ernie" else tiny.model
    embeddings, expected = model.get_input_embeddings()(ids), (ids == config.image_token_id)[..., None]
    features = embeddings[expected[..., 0]]
    if tiny.family.startswith("gemma4"):
        expected = tuple(mask[..., None] for mask in tiny.stock.model.get_placeholder_mask(ids))
    elif tiny.family != "smolvlm":  # for which transformers has no such method
        expected = tiny.stock.model.get_placeholder_mask(ids, embeddings, features)
    for given in (ids, None):
        assert_same(model.model.get_placeholder_mask(given, embeddings, features), expected)
    with pytest.raises(ValueError, match="image features, and the prompt has room for"):
        model.model.get_placeholder_mask(ids, embeddings, features[1:])


def test_layers_may_be_hooked_called_and_taken_out(tiny):
    if tiny.family.startswith("gemma4"):
        pytest.skip("transformers' class cannot lose a layer")
    inputs, results = tiny.inputs(*prompts(tiny.family)["pictures"]), []
    for model in (tiny.load(), copy.deepcopy(tiny.stock)):
        model.generate(**inputs, max_new_tokens=1)
        layers = model.get_decoder().layers
        dense = layers[1 if tiny.family == "qwen3_vl_moe" else 0].mlp
        dense = getattr(dense, "shared_expert", dense)(torch.ones(1, 2, 96))
        del layers[1]
        model.config.text_config.num_hidden_layers = 2
        getattr(model.config.text_config, "layer_types", [0, 0]).pop(1)
        layers[1].self_attn.layer_idx = 1
        tokens = model.generate(**inputs, max_new_tokens=3)
        layers[int(tiny.is_recurrent)].self_attn.register_forward_hook(
            lambda module, given, out: (out[0] * 2, *out[1:])
        )
        results.append((dense, tokens, model(**inputs).logits))
    assert_same(*results)


def test_our_class_takes_transformers_config(tiny):
    ids, model = torch.tensor([[40, 41, 42]]), type(tiny.model)(copy.deepcopy(tiny.stock.config)).eval()
    model.load_state_dict(tiny.stock.state_dict())
    assert_same(model(ids).logits, tiny.stock(ids).logits)


def test_a_caller_may_load_the_first_layers_alone(tiny):
    if tiny.family.startswith("gemma4") or tiny.is_recurrent:
        pytest.skip("its last layer is its only one of full attention")
    config, ids = AutoConfig.from_pretrained(tiny.folder), torch.tensor([[40, 41, 42]])
    config.text_config.num_hidden_layers = 2
    for name in ("layer_types", "mlp_layer_types"):
        if kinds := getattr(config.text_config, name, None):
            setattr(config.text_config, name, kinds[:2])
    model, report = tiny.load(config=config, output_loading_info=True)
    assert report["unexpected_keys"] and all(".layers.2." in name for name in report["unexpected_keys"])
    after_two = tiny.stock(ids, output_hidden_states=True).hidden_states[2]
    assert_same(model(ids).logits, tiny.stock.lm_head(tiny.stock.get_decoder().norm(after_two)))


def test_a_users_own_modules_may_be_missing_or_left_over(tiny, tmp_path):
    class Scoring(type(tiny.model)):
        def __init__(self, config):
            super().__init__(config)
            self.score = torch.nn.Linear(96, 50)
            self.post_init()

    model, ids = Scoring.from_pretrained(tiny.folder), torch.tensor([[40, 41, 42]])
    assert model.score.weight.std().item() == pytest.approx(0.02, rel=0.1)
    model.model.probe_head = torch.nn.Linear(96, 1)
    model.save_pretrained(tmp_path)
    assert torch.equal(Scoring.from_pretrained(tmp_path).score.weight, model.score.weight)
    assert_same(type(tiny.model).from_pretrained(tmp_path)(ids).logits, tiny.stock(ids).logits)


@pytest.mark.parametrize("by_parts", [False, True])
def test_reentrant_checkpoints_train_blocks_behind_frozen_embeddings(tiny, by_parts):
    inputs, model, stock = tiny.inputs(*prompts(tiny.family)["pictures"]), tiny.load(), copy.deepcopy(tiny.stock)
    for part in (model.get_encoder("image"), model.get_decoder()) if by_parts else (model,):
        part.activation_checkpointing_enable({"use_reentrant": True})
        assert part.is_activation_checkpointing
    gradients = []
    for each in (model, stock):
        for name, weight in each.named_parameters():
            weight.requires_grad = name.endswith(("qkv.weight", "v_proj.weight"))
        with torch.enable_grad():
            each.train()(**inputs, labels=inputs["input_ids"]).loss.backward()
        gradients.append({name: weight.grad for name, weight in each.named_parameters() if weight.requires_grad})
    assert_same(*gradients)
