import copy
import json
import shutil

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText

from tests.support.tiny import prompts

EXPERT = "model.layers.2.mlp.experts.7.up_proj.weight"


def tensors_in(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


def assert_same_tensors(left, right):
    torch.testing.assert_close(left, right, atol=0, rtol=0)


def edited(tiny, folder, tensors=lambda tensors: None, **config):
    """A copy of the checkpoint with its tensors or config changed."""
    shutil.copytree(tiny.folder, folder, dirs_exist_ok=True)
    stored = tensors_in(tiny.folder)
    tensors(stored)
    save_file({name: tensor.clone() for name, tensor in stored.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config_in(folder) | config))
    return folder


def tied_stock(tiny):
    stock = copy.deepcopy(tiny.stock)
    stock.config.tie_word_embeddings = stock.config.text_config.tie_word_embeddings = True
    stock.tie_weights()
    return stock


def tied(tiny, folder):
    """The published checkpoint, with its head tied and not stored."""
    return edited(tiny, folder, lambda tensors: tensors.pop("lm_head.weight", None), tie_word_embeddings=True)


@pytest.mark.parametrize("max_shard_size", ["5GB", "200KB"])
def test_saving_writes_what_was_read(tiny, tmp_path, max_shard_size):
    tiny.model.save_pretrained(tmp_path, max_shard_size=max_shard_size)
    assert_same_tensors(tensors_in(tmp_path), tensors_in(tiny.folder))
    saved, published = config_in(tmp_path), config_in(tiny.folder)
    published.pop("auto_map", None)  # its files are not there
    if not {"dtype", "torch_dtype"} & published.keys():
        assert saved.pop("dtype") == "float32"
    assert saved == published
    assert_same_tensors(AutoModelForImageTextToText.from_pretrained(tmp_path).state_dict(), tiny.model.state_dict())


@pytest.mark.parametrize("original_format", [True, False])
def test_what_transformers_saves_loads_and_goes_back(tiny, tmp_path, original_format):
    tiny.stock.save_pretrained(tmp_path / "stock", save_original_format=original_format)
    model = AutoModelForImageTextToText.from_pretrained(tmp_path / "stock")
    assert type(model) is type(tiny.model)
    inputs = tiny.inputs(*prompts(tiny.family)["pictures"])
    assert torch.equal(model(**inputs).logits, tiny.model(**inputs).logits)

    model.save_pretrained(tmp_path / "ours")
    assert_same_tensors(tensors_in(tmp_path / "ours"), tensors_in(tmp_path / "stock"))
    assert_same_tensors(type(tiny.stock).from_pretrained(tmp_path / "ours").state_dict(), tiny.stock.state_dict())


@pytest.mark.parametrize("original_format", [True, False])
def test_a_checkpoint_of_the_base_model_loads_and_saves_whole(tiny, tmp_path, original_format):
    stock = tied_stock(tiny)
    stock.model.save_pretrained(tmp_path / "base", save_original_format=original_format)
    model = AutoModelForImageTextToText.from_pretrained(tmp_path / "base")
    assert type(model) is type(tiny.model)
    inputs = tiny.inputs(*prompts(tiny.family)["pictures"])
    torch.testing.assert_close(model(**inputs).logits, stock(**inputs).logits, atol=1e-4, rtol=0)

    model.save_pretrained(tmp_path / "ours")
    assert config_in(tmp_path / "ours")["architectures"] == [type(stock).__name__]
    assert_same_tensors(type(stock).from_pretrained(tmp_path / "ours").state_dict(), stock.state_dict())


def test_a_base_model_without_a_tied_head_is_refused(tiny, tmp_path):
    stock = copy.deepcopy(tiny.stock)
    stock.config.tie_word_embeddings = False
    stock.model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"fit the model. 1 missing: \S*lm_head.weight\.$"):
        AutoModelForImageTextToText.from_pretrained(tmp_path)


@pytest.mark.parametrize("way", ["argument", "torch.save", "quantised"])
def test_from_pretrained_takes_the_model_s_own_state_dict(tiny, tmp_path, way):
    options = {"quantization_config": transformers.BitsAndBytesConfig(load_in_4bit=True)} if way == "quantised" else {}
    model = tiny.load(**options)
    if way == "torch.save":
        model.config.save_pretrained(tmp_path)
        torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
        again = AutoModelForImageTextToText.from_pretrained(tmp_path)
    else:
        again = type(model).from_pretrained(None, config=model.config, state_dict=model.state_dict())
    assert_same_tensors(again.state_dict(), model.state_dict())
    if way != "quantised":
        again.save_pretrained(tmp_path / "out")
        stock = type(tiny.stock).from_pretrained(tmp_path / "out", config=copy.deepcopy(tiny.stock.config))
        assert_same_tensors(stock.state_dict(), tiny.stock.state_dict())


def test_key_mapping_renames_what_is_read(tiny, tmp_path):
    tiny.model.save_pretrained(tmp_path)
    save_file(
        {f"module.{name}": it.clone() for name, it in tensors_in(tmp_path).items()}, tmp_path / "model.safetensors"
    )
    model = AutoModelForImageTextToText.from_pretrained(tmp_path, key_mapping={r"^module\.": ""})
    torch.testing.assert_close(model.state_dict(), tiny.model.state_dict(), rtol=0, atol=0)


def test_a_fault_in_our_own_state_dict_is_named_as_it_is_there(ernie):
    state_dict = ernie.model.state_dict()
    del state_dict[name := "model.language_model.norm.weight"]
    with pytest.raises(ValueError, match=f"1 missing: {name}"):
        type(ernie.model).from_pretrained(None, config=ernie.model.config, state_dict=state_dict)


def test_a_tied_pair_may_be_stored_under_the_head_s_name(tiny, tmp_path):
    """As `safetensors.torch.save_model` stores it."""
    (stock := tied_stock(tiny)).save_pretrained(tmp_path)
    tensors = {name: tensor.clone() for name, tensor in tensors_in(tmp_path).items()}
    head = "language_model.lm_head.weight" if tiny.family == "gemma3" else "lm_head.weight"
    tensors[head] = tensors.pop(next(name for name in tensors if "embed_tokens." in name))
    save_file(tensors, tmp_path / "model.safetensors")
    model = AutoModelForImageTextToText.from_pretrained(tmp_path)
    assert model.lm_head.weight is model.get_input_embeddings().weight
    assert_same_tensors(model.lm_head.weight, stock.lm_head.weight)

    del tensors[head]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"1 missing: \S*embed_tokens"):
        AutoModelForImageTextToText.from_pretrained(tmp_path)


def test_changes_to_the_model_reach_the_saved_config(tiny, tmp_path):
    model = tiny.load(dtype=torch.bfloat16)
    model.resize_token_embeddings(520, mean_resizing=False)
    model.save_pretrained(tmp_path)
    again = AutoModelForImageTextToText.from_pretrained(tmp_path, dtype=torch.bfloat16)
    assert again(torch.tensor([[519]])).logits.shape[-1] == 520
    assert transformers.AutoConfig.from_pretrained(tmp_path).dtype == torch.bfloat16


def test_auto_map_is_kept_where_its_code_is(ernie, tmp_path):
    (tmp_path / "configuration_ernie4_5_vl.py").write_text("")
    ernie.model.save_pretrained(tmp_path)
    assert list(config_in(tmp_path)["auto_map"]) == ["AutoConfig"]


@pytest.mark.parametrize("stores_head", [False, True])
def test_a_tied_head_is_saved_only_if_it_was_stored(ernie, tmp_path, stores_head):
    def tie(tensors):
        del tensors["lm_head.weight"]
        if stores_head:
            tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]

    model = AutoModelForImageTextToText.from_pretrained(edited(ernie, tmp_path / "in", tie, tie_word_embeddings=True))
    assert model.lm_head.weight is model.get_input_embeddings().weight
    model.save_pretrained(tmp_path / "out")
    assert_same_tensors(tensors_in(tmp_path / "out"), tensors_in(tmp_path / "in"))


@pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|no longer tied)")
@pytest.mark.parametrize("trained", [["lm_head"], ["embed_tokens"], ["embed_tokens", "lm_head"]])
def test_a_head_trained_apart_from_tied_embeddings_is_saved(tiny, tmp_path, trained):
    model = AutoModelForImageTextToText.from_pretrained(tied(tiny, tmp_path / "in"))
    model = get_peft_model(model, LoraConfig(modules_to_save=trained))
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.05 * torch.randn_like(weight)
    merged = model.merge_and_unload()
    assert not torch.equal(merged.lm_head.weight, merged.get_input_embeddings().weight)
    merged.save_pretrained(tmp_path / "out")

    again = AutoModelForImageTextToText.from_pretrained(tmp_path / "out")
    assert_same_tensors(again.state_dict(), merged.state_dict())
    config = transformers.AutoConfig.from_pretrained(tmp_path / "out")  # transformers' cannot read ERNIE's flat form
    stock = type(tiny.stock).from_pretrained(tmp_path / "out", config=config)
    assert_same_tensors(stock.lm_head.weight, merged.lm_head.weight)


@pytest.mark.parametrize("way", ["module", "state_dict", "config", "equal copies"])
def test_the_saved_config_ties_the_head_only_if_it_is_the_embedding(tiny, tmp_path, way):
    tied_stock(tiny).save_pretrained(tmp_path / "in")
    model = AutoModelForImageTextToText.from_pretrained(tmp_path / "in")
    head, state_dict = model.lm_head.weight.detach() + (way in ("module", "state_dict")), None
    if way == "module":
        model.lm_head.weight = torch.nn.Parameter(head)
    elif way == "config":
        model.config.tie_word_embeddings = model.config.text_config.tie_word_embeddings = False
    else:  # as FSDP gathers it
        state_dict = model.state_dict() | {"lm_head.weight": head}
    model.save_pretrained(out := tmp_path / "out", state_dict=state_dict)

    is_tied = way == "equal copies"
    assert config_in(out)["tie_word_embeddings"] is config_in(out)["text_config"]["tie_word_embeddings"] is is_tied
    assert any(name.endswith("lm_head.weight") for name in tensors_in(out)) is not is_tied
    assert_same_tensors(type(tiny.stock).from_pretrained(out).lm_head.weight, head)
    assert model.config.tie_word_embeddings is (way != "config")


def test_a_tied_model_on_disk_saves_no_head(ernie, tmp_path):
    places = {"model.language_model": "disk", "lm_head": "disk", "model.vision_tower": "cpu"}
    options = {"device_map": places | {"model.resampler_model": "cpu"}, "offload_folder": tmp_path / "offload"}
    AutoModelForImageTextToText.from_pretrained(tied(ernie, tmp_path / "in"), **options).save_pretrained(tmp_path)
    assert_same_tensors(tensors_in(tmp_path), tensors_in(tmp_path / "in"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop(EXPERT), f"1 missing: {EXPERT}"),
        (lambda tensors: tensors.pop("lm_head.weight"), "1 missing: lm_head.weight"),
        (lambda tensors: tensors.update({EXPERT: tensors[EXPERT][:1]}), rf"{EXPERT} \(\[1, 96\], not \[24, 96\]\)"),
        (
            lambda tensors: tensors.update({EXPERT: tensors[EXPERT].to(torch.float8_e4m3fn)}),
            f"quantised otherwise.*{EXPERT}",
        ),
        (lambda tensors: tensors.update({"model.layers.3.x": torch.ones(1)}), "no place.*model.layers.3.x"),
    ],
)
def test_a_bad_tensor_is_named(ernie, tmp_path, change, message):
    with pytest.raises(ValueError, match=message):
        AutoModelForImageTextToText.from_pretrained(edited(ernie, tmp_path, change))


@pytest.mark.parametrize("damage", [lambda file: file.unlink(), lambda file: file.write_bytes(file.read_bytes()[:-9])])
def test_a_bad_shard_is_named(ernie, tmp_path, damage):
    ernie.model.save_pretrained(tmp_path, max_shard_size="500KB")
    shard = sorted(tmp_path.glob("*.safetensors"))[1]
    damage(shard)
    with pytest.raises(OSError, match=shard.name):
        AutoModelForImageTextToText.from_pretrained(tmp_path)


def test_random_weights_only_when_asked_for(ernie, tmp_path):
    folder = edited(ernie, tmp_path, vocab_size=600)
    with pytest.warns(UserWarning, match="start at random: model.embed_tokens.weight"):
        model = AutoModelForImageTextToText.from_pretrained(folder, ignore_mismatched_sizes=True)
    assert model.lm_head.weight.std().item() == pytest.approx(0.02, rel=0.1)


def test_a_save_replaces_the_weights_of_its_own_variant_only(ernie, tmp_path):
    ernie.model.save_pretrained(tmp_path, variant="fp32")
    ernie.model.save_pretrained(tmp_path, max_shard_size="500KB")
    ernie.model.save_pretrained(tmp_path)
    assert {file.name for file in tmp_path.glob("model*")} == {"model.safetensors", "model.fp32.safetensors"}


def test_load_state_dict_takes_saved_shards_as_trainer_passes_them(tiny, tmp_path):
    tiny.model.save_pretrained(tmp_path, max_shard_size="100KB")
    fresh = AutoModelForImageTextToText.from_config(tiny.model.config)
    for shard in tmp_path.glob("*.safetensors"):
        assert not fresh.load_state_dict(load_file(shard), strict=False).unexpected_keys
    assert_same_tensors(fresh.state_dict(), tiny.model.state_dict())


def test_offloading_to_disk_runs_and_saves(tiny, tmp_path):
    decoder = f"model.{tiny.model.model.decoder_name}"
    places = {f"model.{name}": "disk" for name, _ in tiny.model.model.named_children()} | {"lm_head": "cpu"}
    del places[decoder]
    places |= {f"{decoder}.{name}": "cpu" for name, _ in tiny.model.get_decoder().named_children()}
    places[f"{decoder}.layers"] = "disk"
    model = tiny.load(device_map=places, offload_folder=tmp_path / "offload")
    inputs = tiny.inputs(*prompts(tiny.family)["padded"])
    assert torch.equal(model.generate(**inputs, max_new_tokens=3), tiny.model.generate(**inputs, max_new_tokens=3))
    model.save_pretrained(tmp_path / "saved")
    assert_same_tensors(tensors_in(tmp_path / "saved"), tensors_in(tiny.folder))


def test_ernie_routers_stay_in_float32(ernie):
    for model in (ernie.load(dtype=torch.bfloat16), ernie.load().half(), ernie.load().to(torch.bfloat16)):
        kept = {name: weight for name, weight in model.state_dict().items() if weight.dtype == torch.float32}
        assert_same_tensors(kept, {name: x for name, x in ernie.model.state_dict().items() if ".gate." in name})


@pytest.mark.parametrize(("has_bf16", "expected"), [(False, torch.float32), (True, torch.bfloat16)])
def test_the_default_dtype_on_a_cpu(ernie, tmp_path, monkeypatch, has_bf16, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": has_bf16})
    folder = edited(ernie, tmp_path, torch_dtype="bfloat16")
    assert AutoModelForImageTextToText.from_pretrained(folder, device_map="cpu").dtype == expected
    assert AutoModelForImageTextToText.from_pretrained(folder, dtype="bfloat16").dtype == torch.bfloat16


def test_a_modality_outside_its_layers_has_identity_experts(ernie, tmp_path):
    def drop(tensors):
        for name in [name for name in tensors if name.startswith("model.layers.1.mlp.experts.")]:
            if int(name.split(".")[5]) >= 6:
                del tensors[name]

    model = AutoModelForImageTextToText.from_pretrained(edited(ernie, tmp_path, drop, moe_layer_start_index=[1, 2]))
    inputs = ernie.inputs(*prompts("ernie")["pictures"])
    experts = ernie.stock.model.language_model.layers[1].mlp.vision_moe.experts
    with experts.register_forward_hook(lambda module, arguments, output: arguments[0]):
        torch.testing.assert_close(model(**inputs).logits, ernie.stock(**inputs).logits, atol=1e-4, rtol=0)
