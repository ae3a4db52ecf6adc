"""`AutoModel`, against transformers' base class."""

import copy
import weakref

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification, BitsAndBytesConfig

import keenvl
from keenvl.integrations.families import FAMILIES
from keenvl.integrations.ours import is_ours
from keenvl.modeling.checkpoint.quantizer import packings_of
from tests.parity.test_tiny import assert_same, no_gradients  # noqa: F401 (a fixture)
from tests.support import tiny as support
from tests.support.engine import DEVICE
from tests.support.tiny import picture, prompts

IDS = torch.arange(40, 60)[None]


@pytest.fixture
def qwen(tiny_of):
    return tiny_of("qwen3_vl_moe")


def test_each_config_has_a_base_model():
    for family in FAMILIES:
        assert {base.with_head for base in family.base_models} == set(family.models.values())


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(name, marks=() if name in ("qwen3_vl_moe", "gemma3", "smolvlm") else pytest.mark.slow)
        for name in (*support.FAMILIES, *support.LATER_FAMILIES)
    ],
)
def test_outputs_state_dicts_and_files_are_transformers(tiny_of, family, tmp_path):
    tiny = tiny_of(family)
    stock, inputs = tiny.stock.model, tiny.inputs(*prompts(family)["padded"])
    # ERNIE's published config asks for the whole model.
    options = {"config": AutoConfig.for_model(**stock.config.to_dict())} if family == "ernie" else {}
    model = AutoModel.from_pretrained(tiny.folder, **options)
    assert is_ours(model)
    assert type(model).__name__ == type(stock).__name__
    ours, expected, real = model(**inputs), stock(**inputs), inputs["attention_mask"].bool()
    assert list(ours) == list(expected)
    assert_same(ours.last_hidden_state[real], expected.last_hidden_state[real])

    model.save_pretrained(tmp_path, state_dict=model.state_dict())
    assert_same(load_file(tmp_path / "model.safetensors"), dict(stock.state_dict()))
    for loaded in (AutoModel.from_pretrained(tmp_path), type(stock).from_pretrained(tmp_path, config=stock.config)):
        assert_same(dict(loaded.state_dict()), dict(stock.state_dict()))


def test_it_runs_on_the_kernels(qwen):
    model = AutoModel.from_pretrained(qwen.folder, experts_implementation="triton", device_map=DEVICE)
    model.set_attn_implementation("triton")
    assert_same(model(IDS[:, :5].to(DEVICE))[0].cpu(), qwen.stock.model(IDS[:, :5])[0])
    assert model.backends_used()["attention"] == model.backends_used()["experts"] == ["triton"]


def test_options_name_its_own_modules(qwen, tmp_path):
    places = {"visual": "cpu", "language_model": "disk"}
    model = AutoModel.from_pretrained(qwen.folder, device_map=places, offload_folder=tmp_path / "offloaded")
    assert model.hf_device_map == places
    assert_same(model(IDS)[0], qwen.stock.model(IDS)[0])

    settings = BitsAndBytesConfig(load_in_8bit=True, llm_int8_skip_modules=["language_model.layers.0"])
    model = AutoModel.from_pretrained(qwen.folder, quantization_config=settings)
    assert {name.split(".")[2] for name in packings_of(model)} == {"1", "2"}
    model.save_pretrained(tmp_path)
    assert torch.equal(AutoModel.from_pretrained(tmp_path)(IDS)[0], model(IDS)[0])


def test_adapters_move_both_ways(qwen, tmp_path):
    model = AutoModel.from_pretrained(qwen.folder)
    model.add_adapter(LoraConfig(init_lora_weights=False))
    model.save_pretrained(tmp_path / "ours")
    (stock := copy.deepcopy(qwen.stock.model)).load_adapter(str(tmp_path / "ours"))
    assert not torch.allclose(model(IDS)[0], qwen.stock.model(IDS)[0], atol=1e-2)
    assert_same(model(IDS)[0], stock(IDS)[0])

    stock = type(stock).from_pretrained(qwen.folder)
    tuned = get_peft_model(stock, LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
    tuned.save_pretrained(tmp_path / "theirs")
    model = AutoModel.from_pretrained(tmp_path / "theirs")
    assert is_ours(model)
    assert_same(model(IDS)[0], tuned(input_ids=IDS)[0])


def test_it_can_be_built_resized_and_freed(qwen):
    loaded = AutoModel.from_pretrained(qwen.folder)
    model = type(loaded)(loaded.config)
    model.load_state_dict(loaded.state_dict())
    assert len(model.resize_token_embeddings(520).weight) == 520
    assert_same(model(IDS)[0], loaded(IDS)[0])
    references = weakref.ref(model.visual), weakref.ref(loaded.visual)
    del model, loaded
    assert [reference() for reference in references] == [None, None]


def test_when_it_is_transformers_class(tiny_of):
    tiny = tiny_of("gemma3")
    stock = type(tiny.stock.model)
    assert type(AutoModel.from_config(tiny.model.config)) is stock
    assert tiny.model.config._attn_implementation == "auto"
    assert type(AutoModelForSequenceClassification.from_pretrained(tiny.folder).model) is stock
    config = AutoConfig.from_pretrained(tiny.folder)
    config.text_config.use_bidirectional_attention = True
    with pytest.warns(UserWarning, match="Using transformers' Gemma3Model"):
        model = AutoModel.from_pretrained(tiny.folder, config=config, device_map={"": "cpu"})
    assert type(model) is stock


def test_sentence_transformers_encodes_trains_and_saves(qwen, tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    items = [{"text": "read", "image": picture(90, 60)["image"]}, {"text": "What is the total due?"}]

    def embeddings_and_gradients(model):
        model.zero_grad()
        with torch.enable_grad():
            features = [model.preprocess(batch) for batch in (items, ["a", "the total"])]
            MultipleNegativesRankingLoss(model)(features, None).backward()
        return model.encode(items), {name: weight.grad for name, weight in model.named_parameters()}

    keenvl.unregister()
    try:
        expected = embeddings_and_gradients(SentenceTransformer(str(qwen.folder), device="cpu"))
    finally:
        keenvl.register()
    model = SentenceTransformer(str(qwen.folder), device="cpu")
    assert is_ours(model.transformers_model)
    assert_same(embeddings_and_gradients(model), expected)
    model.save(str(tmp_path), create_model_card=False)
    assert_same(SentenceTransformer(str(tmp_path), device="cpu").encode(items), expected[0])


def test_our_processor_takes_what_sentence_transformers_passes(qwen):
    assert qwen.processor(text="a", audio_kwargs={"padding": True}) == qwen.processor(text="a")
