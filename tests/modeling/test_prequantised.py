"""Checkpoints that other libraries packed, against float ones that hold what those libraries read back."""

import functools
import json
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from peft import get_peft_model, prepare_model_for_kbit_training
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForImageTextToText, BitsAndBytesConfig

import keenvl
from benchmarks import quantisers
from benchmarks.quantisers import compressed, is_decoder_matrix, quantise_checkpoint, write
from keenvl.cli.planning import plan_table
from keenvl.configuration.description import Unsupported
from keenvl.modeling.checkpoint.fallback import stock_class_for
from keenvl.modeling.checkpoint.placement import Footprint
from keenvl.modeling.checkpoint.prequantised import estimate
from keenvl.modeling.checkpoint.quantizer import packings_of
from keenvl.quantization.formats import format_for
from tests.modeling.test_checkpoints import assert_same_tensors, config_in, tensors_in
from tests.modeling.test_quantization import assert_same_answer
from tests.support.tiny import prompts, randomise

load = functools.partial(AutoModelForImageTextToText.from_pretrained, device_map="cpu", dtype=torch.float32)
FORMATS = {
    "fp8": quantisers.block_fp8(64),  # which divides few of the matrices
    "int4": compressed("pack-quantized", 4, "group", group_size=32),
    "int4-zeros": compressed("pack-quantized", 4, "group", group_size=16, symmetric=False),
    "int8-zeros": compressed("pack-quantized", 8, "channel", symmetric=False),
    "int4-tensor": compressed("pack-quantized", 4, "tensor", symmetric=False),
    "int8-bytes": compressed("int-quantized", 8, "channel"),
    "fp8-channel": compressed("float-quantized", 8, "channel"),
    "fp8-tensor": compressed("float-quantized", 8, "tensor"),
    "nvfp4": quantisers.nvfp4(),
    "modelopt": quantisers.modelopt(),
    "awq": quantisers.awq(32),
    "gptq": quantisers.gptq(4, 32, symmetric=True, act_order=False),
    "gptq-ordered": quantisers.gptq(4, 16, symmetric=False, act_order=True),
    "gptq-8": quantisers.gptq(8, 32, symmetric=False, act_order=True),
    "bnb-nf4": quantisers.bitsandbytes("nf4", double=True),  # whose blocks run across rows of 96
    "bnb-fp4": quantisers.bitsandbytes("fp4", double=False, storage=torch.bfloat16),
}
ONE_OF_EACH = ["fp8", "int4", "modelopt", "awq", "gptq-ordered", "bnb-nf4"]
WIDER = {"intermediate_size": 160, "moe_intermediate_size": 64, "num_attention_heads": 8, "num_key_value_heads": 4}


@dataclass
class Pair:
    folder: Path
    twin_folder: Path
    inputs: dict

    @functools.cached_property
    def twin(self):
        return load(self.twin_folder)

    def changed(self, folder, change, **settings):
        change(tensors := load_file(self.folder / "model.safetensors"))
        return write(self.folder, folder / "changed", tensors, config_in(self.folder)["quantization_config"] | settings)


def taken_apart(tensors):
    """Stacks of experts, as linear layers."""
    result = {name: tensor for name, tensor in tensors.items() if ".experts." not in name}
    for name in tensors.keys() - result.keys():
        prefix, _, matrices = name.rpartition(".")
        names = ["gate_proj", "up_proj"] if matrices == "gate_up_proj" else [matrices]
        for index, expert in enumerate(tensors[name]):
            result |= {
                f"{prefix}.{index}.{it}.weight": part for it, part in zip(names, expert.chunk(len(names)), strict=True)
            }
    return result


def stacked(tensors, transposed=False, joint="."):
    """The reverse, of any tensors of theirs. `joint` replaces ".weight" if the stacks are not transposed."""
    result = {name: tensor for name, tensor in tensors.items() if ".experts." not in name}
    for name in tensors:
        if match := re.fullmatch(r"(.*\.experts)\.0\.(gate|down)_proj\.(.*)", name):
            prefix, matrices, suffix = match[1], ["gate", "up"] if match[2] == "gate" else ["down"], match[3]
            experts = [[tensors[f"{prefix}.{index}.{it}_proj.{suffix}"] for it in matrices] for index in range(6)]
            stack = torch.stack([parts[0] if suffix == "weight_shape" else torch.cat(parts) for parts in experts])
            suffix = f".{suffix}" if joint == "." and not transposed else suffix.removeprefix("weight")
            result[f"{prefix}.{'_'.join(matrices)}_proj{suffix}"] = stack.mT if transposed else stack
    return result


@pytest.fixture(scope="module")
def make(tiny_of, tmp_path_factory):
    pytest.importorskip("compressed_tensors")
    pytest.importorskip("auto_round_extension")

    @functools.cache
    def floats(family):
        """The tiny model with the widths that the libraries need, and a linear layer for each matrix."""
        tiny, folder = tiny_of(family), tmp_path_factory.mktemp("floats")
        config = config_in(tiny.folder)
        changes = {"intermediate_size": 160, "moe_intermediate_size": [64, 32]} if family == "ernie" else WIDER
        text = config.get("text_config", config)
        text |= {
            name: value for name, value in changes.items() if name in text and family.startswith(("ernie", "qwen3_vl"))
        }
        text["intermediate_size"] = 160
        (write(tiny.folder, folder / "wide", {}, None) / "config.json").write_text(json.dumps(config))
        model = AutoModelForImageTextToText.from_config(AutoConfig.from_pretrained(folder / "wide"))
        randomise(model).save_pretrained(folder / "wide", save_original_format=family == "ernie")
        tensors = tensors_in(folder / "wide")
        return write(folder / "wide", folder / "apart", tensors if family == "ernie" else taken_apart(tensors), None)

    @functools.cache
    def make(family, format, choose=is_decoder_matrix, arrange=dict):
        """`choose` tells from a name whether to quantise, or gives another quantiser of the same library."""
        quantiser, source, folder = FORMATS.get(format, format), floats(family), tmp_path_factory.mktemp("quantised")
        used = {}

        def quantiser_for(name):
            chosen = quantiser if (choice := choose(name)) is True else choice or None
            used[id(chosen)] = chosen
            return chosen

        stored, twins = quantise_checkpoint(source, quantiser_for)
        settings = dict(quantiser.settings)
        if len(all_used := [it.settings for it in used.values() if it]) > 1:
            groups = {
                f"group_{index}": it["config_groups"]["group_0"] | {"format": it["format"]}
                for index, it in enumerate(all_used)
            }
            settings |= {"format": "mixed-precision", "config_groups": groups}
        twins = twins if family == "ernie" else stacked(twins, joint="_")
        inputs = tiny_of(family).inputs(*prompts(family)["padded"])
        return Pair(
            write(source, folder / "packed", arrange(stored), settings),
            write(source, folder / "twin", twins, None),
            inputs,
        )

    return make


def assert_is_its_twin(pair, device="cpu", folder=None):
    model = load(folder or pair.folder, device_map=device)
    assert_same_answer(model, pair.twin, pair.inputs, count=3)
    assert model.backends_used()["decoding"] == ["eager" if device == "cpu" else "cuda_graph"]
    return model


def packed_names(model):
    return {name for name, weight in model.named_parameters() if weight.dtype == torch.uint8}


def decoder_matrices(model):
    return {
        name
        for name, _ in model.named_parameters()
        if "_proj" in name and re.search(r"(?<!vision)_model\.layers", name)
    }


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("family", "format"),
    [
        *(pytest.param("ernie", it, marks=[] if it in (*ONE_OF_EACH, "nvfp4") else pytest.mark.slow) for it in FORMATS),
        *zip(["qwen3_vl", "smolvlm"] * 3, ONE_OF_EACH, strict=True),
        *(("qwen3_vl_moe", format) for format in ("fp8", "awq")),
        ("qwen3_5_moe", "fp8"),
        ("gemma4_moe", "fp8-channel"),
    ],
)
def test_logits_are_those_of_the_dequantised_twin(make, family, format, device):
    model = assert_is_its_twin(make(family, format), device)
    assert packed_names(model) == decoder_matrices(model)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("format", ["fp8", "modelopt", "gptq-ordered"])
def test_in_16_bits_the_logits_are_as_near_float32_as_the_twins(make, format, dtype):
    pair = make("qwen3_vl", format)

    def logits(model):
        ids, steps = torch.arange(20, 60, device=model.device)[None], []
        with torch.no_grad():  # a prompt, and then single tokens
            out = model(ids[:, :32], use_cache=True)
            steps = [out.logits] + [
                model(token, past_key_values=out.past_key_values).logits for token in ids[:, 32:].split(1, 1)
            ]
        return torch.cat(steps, dim=1).float().cpu()

    ours, twins = (
        logits(load(it, device_map="cuda", dtype=dtype)) - logits(pair.twin) for it in (pair.folder, pair.twin_folder)
    )
    assert ours.norm() <= 1.5 * twins.norm()


def experts_numbered_last(tensors):
    return {re.sub(r"\.experts\.(\d+)\.(\w+)\.", r".experts.\2.\1.", name): it for name, it in tensors.items()}


@pytest.mark.parametrize(
    ("format", "arrange"),
    [
        ("fp8", functools.partial(stacked, transposed=True)),  # Qwen3-VL's own
        ("int4-zeros", stacked),
        ("int4", functools.partial(stacked, joint="_")),
        ("nvfp4", stacked),
        ("fp8-tensor", stacked),
        ("modelopt", experts_numbered_last),
    ],
)
def test_experts_however_they_are_stored(make, format, arrange):
    model = assert_is_its_twin(make("qwen3_vl_moe", format, arrange=arrange))
    assert packed_names(model) == decoder_matrices(model)


def under_moe(tensors):
    return {name.replace(".experts.", ".moe.experts."): tensor for name, tensor in tensors.items()}


def test_gemmas_experts_under_the_name_that_quantisers_gave_them(make):
    model = assert_is_its_twin(make("gemma4_moe", "fp8-channel", arrange=under_moe))
    assert packed_names(model) == decoder_matrices(model)


def mixed(name):
    """Shared experts and one matrix of the text experts stay floats, and a tower's layer and the head do not."""
    if not (is_decoder_matrix(name) or name.endswith(("lm_head.weight", "blocks.0.attn.qkv.weight"))):
        return None
    if "shared" in name or re.search(r"layers\.1\.mlp\.experts\.[0-5]\.down", name):
        return None
    choices = {"k_proj": "int8-zeros", "attn": "fp8-channel", "down_proj": "int4"}
    return next((FORMATS[format] for part, format in choices.items() if part in name), FORMATS["nvfp4"])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_formats_mixed_in_one_model(make, device):
    model = assert_is_its_twin(make("ernie", "nvfp4", mixed), device)
    assert {packing.kind for packing in packings_of(model).values()} == {"int8", "e4m3", "int4", "e2m1"}
    assert packed_names(model) < decoder_matrices(model)


def test_a_stack_with_one_expert_left_out_is_held_as_floats_with_a_warning(make):
    pair = make("ernie", "int4", lambda name: is_decoder_matrix(name) and "layers.2.mlp.experts.3.up" not in name)
    with pytest.warns(UserWarning, match=r"layers\.2\.mlp\.text_moe\.experts\.gate_up_proj is held as floats"):
        assert_is_its_twin(pair)


@pytest.mark.parametrize(("byte", "version"), [(0x88, "gptq"), (0x77, "gptq_v2")])
def test_symmetric_gptq_whose_config_names_the_other_version(make, tmp_path, byte, version):
    def store(tensors):
        for name in [name for name in tensors if name.endswith("qzeros")]:
            tensors[name].view(torch.uint8).fill_(byte)

    pair = make("qwen3_vl", "gptq")
    assert_is_its_twin(pair, folder=pair.changed(tmp_path, store, checkpoint_format=version))


def test_gptq_keeps_a_constant_zero_point_that_is_far_from_the_middle(make, tmp_path):
    pair, layer = make("qwen3_vl", "gptq"), "model.language_model.layers.0.mlp.down_proj"
    folder = pair.changed(tmp_path, lambda tensors: tensors[f"{layer}.qzeros"].fill_(0x33333333))
    moved, middle = (load(it).dequantize().get_submodule(layer).weight for it in (folder, pair.folder))
    scales = tensors_in(folder)[f"{layer}.scales"].T.float().repeat_interleave(32, dim=1)
    torch.testing.assert_close(moved, middle + 4 * scales)


def test_gptq_of_either_version_with_zero_points_of_0_and_idle_biases(make, tmp_path):
    pair, layer = make("qwen3_vl", "gptq-ordered"), "model.language_model.layers.0.mlp.down_proj"

    def to_second_version(tensors):
        for name in [name for name in tensors if name.endswith("qzeros")]:
            tensors[name] += 0x11111111
        tensors[f"{layer}.bias"] = torch.zeros(96)

    assert_is_its_twin(pair, folder=pair.changed(tmp_path / "a", to_second_version, checkpoint_format="gptq_v2"))

    def with_zero_points(word):
        return lambda tensors: tensors[f"{layer}.qzeros"].fill_(word)

    second = pair.changed(tmp_path / "b", with_zero_points(0x35003070), checkpoint_format="gptq_v2")
    first = pair.changed(tmp_path / "c", with_zero_points(0x35003070 - 0x11111111))
    assert torch.equal(*(load(it).get_submodule(layer).weight for it in (first, second)))


@pytest.mark.parametrize("format", ONE_OF_EACH)
def test_each_missing_or_misshapen_tensor_is_named(make, format, tmp_path):
    pair = make("ernie", format)
    names = [name for name in tensors_in(pair.folder) if "layers.1.mlp.experts.7.up_proj" in name]
    names = [name for name in names if not name.endswith((".weight", "qweight", "_packed", "_shape", "input_scale"))]
    faults = dict.pop, lambda tensors, name: tensors.update({name: torch.cat([torch.atleast_1d(tensors[name])] * 2)})
    assert names
    for number, (name, fault) in enumerate((name, fault) for name in names for fault in faults):
        folder = pair.changed(tmp_path / str(number), lambda tensors: fault(tensors, name))  # noqa: B023 (called at once)
        with pytest.raises(ValueError, match=re.escape(name)):
            load(folder)


def test_zero_points_and_act_order_that_a_matrixs_own_group_has_must_be_there(make, tmp_path):
    pair = make(
        "qwen3_vl", "int4", lambda name: is_decoder_matrix(name) and FORMATS["int4" + "-zeros" * ("mlp" in name)]
    )
    name = "model.language_model.layers.0.mlp.down_proj.weight_zero_point"
    with pytest.raises(ValueError, match=f"{name} is missing"):
        load(pair.changed(tmp_path / "a", lambda tensors: tensors.pop(name)))

    groups = config_in(pair.folder)["quantization_config"]["config_groups"]
    groups["group_0"]["weights"]["actorder"] = "group"
    with pytest.raises(ValueError, match="weight_g_idx is missing"):
        load(pair.changed(tmp_path / "b", len, config_groups=groups))


ALIKE = {True: FORMATS["int4"], False: compressed("pack-quantized", 4, "group", group_size=32, symmetric=False)}


def symmetric_but_for_down(name):
    return is_decoder_matrix(name) and ALIKE["down_proj" not in name]


def groups_for(symmetric, asymmetric):
    groups = (ALIKE[it].settings["config_groups"]["group_0"] for it in (True, False))
    return {
        f"group_{index}": group | {"format": "pack-quantized", "targets": targets}
        for index, (group, targets) in enumerate(zip(groups, (symmetric, asymmetric), strict=True))
    }


@pytest.mark.parametrize(
    ("family", "arrange", "symmetric", "asymmetric"),
    [
        ("qwen3_vl", dict, ["Linear"], ["re:.*down_proj"]),
        ("qwen3_vl", dict, ["re:.*(attn|gate_proj|up_proj)"], ["Linear"]),
        ("qwen3_vl", dict, ["re:.*proj"], ["re:.*down_proj"]),  # the first in the alphabet holds
        ("ernie", dict, ["Linear"], [r"re:model\.language_model\..*down_proj"]),  # the files have other names
        ("qwen3_vl_moe", stacked, ["Linear"], [r"re:.*(mlp|experts\.\d+)\.down_proj"]),
    ],
)
def test_targets_tell_apart_groups_of_one_shape(make, tmp_path, family, arrange, symmetric, asymmetric):
    pair, groups = make(family, "int4", symmetric_but_for_down, arrange), groups_for(symmetric, asymmetric)
    assert_is_its_twin(pair, folder=pair.changed(tmp_path / "a", len, config_groups=groups))
    name = max(name for name in tensors_in(pair.folder) if name.endswith("zero_point") and "shared" not in name)
    with pytest.raises(ValueError, match=rf"{name} is missing\."):
        load(pair.changed(tmp_path / "b", lambda tensors: tensors.pop(name), config_groups=groups))


def test_a_matrix_is_not_taken_for_symmetric_or_unordered_on_a_guess(make, tmp_path):
    pair = make("qwen3_vl", "int4", symmetric_but_for_down)
    groups = groups_for(["re:.*attn"], ["re:.*down_proj"])
    with pytest.raises(ValueError, match=r"gate_proj\.weight_zero_point is missing, or no group's targets name"):
        load(pair.changed(tmp_path / "a", len, config_groups=groups))

    groups = groups_for(["re:.*proj"], [module := "model.language_model.layers.1.mlp.up_proj"])
    groups["group_1"]["weights"] = groups["group_0"]["weights"] | {"actorder": "group"}
    with pytest.raises(ValueError, match=f"{module}.weight_g_idx is missing"):
        load(pair.changed(tmp_path / "b", len, config_groups=groups))


def test_compressed_tensors_as_older_releases_wrote_it(make, tmp_path):
    from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32

    def with_plain_zero_points(tensors):
        for name in [name for name in tensors if name.endswith("weight_scale")]:
            shape, points = tensors[name].shape, name.replace("_scale", "_zero_point")
            zeros = torch.zeros(shape, dtype=torch.int8)
            tensors[points] = unpack_from_int32(tensors[points], 4, shape, 0) if points in tensors else zeros

    for format in ("int4-zeros", "int8-bytes"):
        pair = make("qwen3_vl", format)
        folder = pair.changed(tmp_path / format, with_plain_zero_points, quantization_status="frozen")
        assert packed_names(assert_is_its_twin(pair, folder=folder))


def test_qwens_stacked_fp8_experts_without_their_scales_are_refused(make, tmp_path):
    pair, name = (
        make("qwen3_vl_moe", "fp8", arrange=functools.partial(stacked, transposed=True)),
        "model.language_model.layers.0.mlp.experts.down_proj_scale_inv",
    )
    with pytest.raises(ValueError, match=f"{name} is missing"):
        load(pair.changed(tmp_path, lambda tensors: tensors.pop(name)))


@pytest.mark.parametrize(
    ("format", "settings"),
    [
        ("awq", {"version": "gemv"}),
        ("gptq", {"bits": 3}),
        ("gptq", {"checkpoint_format": "marlin"}),
        ("int4", {"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}}),
        ("int4", {"format": "mxfp4-pack-quantized"}),
    ],
)
def test_variants_that_we_do_not_read_go_to_transformers(make, ernie, monkeypatch, tmp_path, format, settings):
    monkeypatch.setattr(type(ernie.stock), "from_pretrained", lambda source, **given: given)
    with pytest.warns(UserWarning, match="Using transformers'"):
        given = load(make("ernie", format).changed(tmp_path, len, **settings))
    assert given["config"].quantization_config.items() >= settings.items()


def test_a_config_that_names_no_method(make, tmp_path):
    pair = make("ernie", "modelopt")
    for name, settings in {
        "flat": {"quant_algo": "NVFP4"},
        "nested": {"quantization": {"quant_algo": "NVFP4"}},
    }.items():
        assert_is_its_twin(pair, folder=write(pair.folder, tmp_path / name, tensors_in(pair.folder), settings))
    with pytest.raises(Unsupported, match="such as MLX's"):
        plan_table(str(write(pair.folder, tmp_path / "mlx", {}, {"bits": 4, "group_size": 64})), 24, 1)


def test_fp8_experts_go_to_transformers_only_where_it_reads_their_scales(make, tiny_of):
    def fall_back(family):
        config = AutoConfig.from_pretrained(make(family, "fp8").folder)
        return stock_class_for(type(tiny_of(family).model), config, Unsupported("No."))[0]

    with pytest.warns(UserWarning, match="Using transformers'"):
        assert fall_back("qwen3_5_moe") is type(tiny_of("qwen3_5_moe").stock)
    with pytest.raises(ValueError, match="can drop the experts' scales"):
        fall_back("qwen3_vl_moe")


def test_the_class_itself_loads_one_with_changes_to_the_config_and_a_scripts_own_quantisation(make, ernie):
    pair, asked = make("ernie", "bnb-nf4"), BitsAndBytesConfig(load_in_4bit=True)
    with pytest.warns(UserWarning, match="from the model will be used"):
        model = type(ernie.model).from_pretrained(
            pair.folder, quantization_config=asked, image_token_id=7, device_map="cpu"
        )
    assert (model.config.image_token_id, model.is_loaded_in_4bit) == (7, True)
    assert {packing.kind for packing in packings_of(model).values()} == {"nf4"}


@pytest.mark.parametrize("arguments", [("gptq-ordered",), ("nvfp4", mixed)], ids=["ordered", "mixed"])
def test_saving_and_dequantising(make, arguments, tmp_path):
    pair = make("ernie", *arguments)
    (model := load(pair.folder)).save_pretrained(tmp_path / "packed")
    saved = config_in(tmp_path / "packed")["quantization_config"]
    assert saved.keys() == {"quant_method", "format_version", "weights", "packings"}
    assert_same_tensors(assert_is_its_twin(pair, folder=tmp_path / "packed").state_dict(), model.state_dict())

    model.dequantize().save_pretrained(tmp_path / "floats")
    assert "quantization_config" not in config_in(tmp_path / "floats")
    torch.testing.assert_close(tensors_in(tmp_path / "floats"), tensors_in(pair.twin_folder))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    "arguments", [pytest.param(("gptq-ordered",), marks=pytest.mark.slow), ("nvfp4", mixed)], ids=["ordered", "mixed"]
)
def test_lora_trains_and_merges_as_on_the_twin(make, arguments, device, tmp_path):
    pair, results = make("ernie", *arguments), []
    for base in (prepare_model_for_kbit_training(load(pair.folder, device_map=device)), load(pair.twin_folder)):
        tuned, inputs = get_peft_model(base, keenvl.lora_config(base, r=4)).train(), dict(pair.inputs)
        weights, generator = [it for it in tuned.parameters() if it.requires_grad], torch.Generator().manual_seed(0)
        for weight in weights:
            weight.data.copy_(torch.randn(weight.shape, generator=generator) / 10)
        inputs = {name: x.to(base.device) for name, x in inputs.items()}
        labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
        gradients = torch.autograd.grad(tuned(**inputs, labels=labels).loss, weights)
        tuned.eval().merge_and_unload().save_pretrained(tmp_path / str(len(results)))
        results.append((gradients, tensors_in(tmp_path / str(len(results)))))
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-4, check_device=False)


def test_the_engine_gives_the_twins_tokens(make, ernie):
    pair, requests = make("ernie", "awq"), [ernie.inputs(chat) for chat in prompts("ernie")["padded"]]
    ours, expected = (it.generate_batch(requests, max_new_tokens=4).values() for it in (load(pair.folder), pair.twin))
    assert [(out.error, out.generated_tokens) for out in ours] == [(None, out.generated_tokens) for out in expected]


@pytest.mark.parametrize("format", ["fp8", "gptq", "nvfp4"])
def test_plan_gives_the_bytes_that_are_held_with_or_without_the_weights(make, format, tmp_path, monkeypatch):
    monkeypatch.setattr("keenvl.cli.planning.gib", str)
    pair = make("ernie", format)
    model = load(pair.folder, dtype=torch.bfloat16)

    def planned(folder):
        name, weights = (next(column.cells) for column in plan_table(str(folder), 24, 1).columns[:2])
        return name, int(weights)

    method, size = FORMATS[format].settings["quant_method"], sum(weight.nbytes for weight in model.parameters())
    shutil.copy(pair.folder / "config.json", tmp_path)
    assert [planned(pair.folder), planned(tmp_path)] == [(method, size), (f"{method} (estimated)", size)]


def group_for(format, *targets):
    settings = FORMATS[format].settings
    return settings["config_groups"]["group_0"] | {"format": settings["format"], "targets": targets}


LAYER = "model.language_model.layers.0"
GROUPS = {
    "a": group_for("fp8-channel", f"{LAYER}.self_attn.q_proj"),
    "b": group_for("nvfp4", r"re:.*experts\.\d+\..*proj$"),
}
ALGORITHMS = {f"{LAYER}.self_attn.q_proj": {"quant_algo": "FP8"}, f"{LAYER}.mlp.experts": {"quant_algo": "NVFP4"}}


@pytest.mark.parametrize(
    ("format", "changes", "expected"),
    [
        ("nvfp4", {"config_groups": GROUPS}, ["e4m3", None, "e2m1"]),
        ("modelopt", {"quant_algo": "MIXED_PRECISION", "quantized_layers": ALGORITHMS}, ["e4m3", None, "e2m1"]),
        ("nvfp4", {"ignore": [r"re:.*experts\.\d+\.down_proj$"]}, ["e2m1", "e2m1", None]),
        ("nvfp4", {"ignore": ["re:(?i).*O_PROJ", r"re:.*experts\.0\.down"]}, ["e2m1", None, None]),
        ("nvfp4", {"config_groups": {"a": group_for("nvfp4", "Embedding")}}, [None, None, None]),
        ("bnb-nf4", {}, ["nf4", "nf4", None]),
    ],
)
def test_an_estimate_follows_what_the_config_singles_out(tiny_of, format, changes, expected):
    settings = estimate(tiny_of("qwen3_vl_moe").model, format_for(FORMATS[format].settings | changes))
    names = "self_attn.q_proj.weight", "self_attn.o_proj.weight", "mlp.experts.down_proj"
    packings = [settings.packing(f"{LAYER}.{name}", 64, torch.bfloat16) for name in names]
    assert [packing and packing.kind for packing in packings] == expected


def test_a_target_that_is_no_pattern_is_named():
    with pytest.raises(ValueError, match=r"compressed-tensors has a wrong or missing value.*nothing to repeat"):
        format_for(FORMATS["int4"].settings | {"ignore": ["re:*proj"]})


@pytest.mark.slow
@pytest.mark.real_weights
def test_smolvlm_in_4_bits_still_reads_the_invoice():
    from benchmarks import quantised_quality as quality

    processor = keenvl.AutoProcessor.from_pretrained(quality.NAME, size={"longest_edge": 1024})
    assert quality.TOTAL in quality.total_due(quality.load_quantised(quality.FORMATS["awq"]), processor)


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["fp8", "gptq-ordered"])
def test_offloaded_experts(make, format):
    pair = make("ernie", format)
    size = Footprint.of(load(pair.folder))
    room = size.dense + size.working + size.largest_group + 4 * size.slot
    model = load(pair.folder, device_map="auto", max_memory={0: room})
    assert model.model.backends.offloads_experts
    assert_same_answer(model, pair.twin, pair.inputs)
    assert_same_answer(model, pair.twin, {"input_ids": torch.tensor([[5, 6, 7]])})


def test_a_loaded_models_config_may_be_given_with_either_files(make, tmp_path):
    pair = make("qwen3_vl", "awq")
    (model := load(pair.folder)).save_pretrained(tmp_path)
    for folder in (pair.folder, tmp_path):
        assert_same_answer(load(folder, config=model.config), pair.twin, pair.inputs)


def test_an_adapters_folder_loads_its_quantised_base_on_our_class(make, tmp_path):
    pair = make("qwen3_vl", "awq")
    kind = type(base := load(pair.folder))
    tuned = get_peft_model(base, keenvl.lora_config(base, r=2, init_lora_weights=False)).eval()
    tuned.save_pretrained(tmp_path)
    assert_same_answer(kind.from_pretrained(tmp_path, device_map="cpu", dtype=torch.float32), tuned, pair.inputs)


def test_modelopts_own_file_tells_the_format(make, tmp_path):
    pair = make("qwen3_vl", "modelopt")
    folder, values = shutil.copytree(pair.folder, tmp_path / "copy"), config_in(pair.folder)
    del values["quantization_config"]
    (folder / "config.json").write_text(json.dumps(values))
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}), "utf-16")
    assert_same_answer(load(folder), pair.twin, pair.inputs)
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "W4A8_AWQ"}}))
    with pytest.raises(ValueError, match=r"hf_quant_config\.json: keenvl does not read ModelOpt's W4A8_AWQ"):
        load(folder)
