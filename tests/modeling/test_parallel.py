"""A model split among CPU ranks gives a whole model's answers, and refuses what it cannot do."""

import copy
import functools
import os
import re
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText, BitsAndBytesConfig
from transformers.distributed import DistributedConfig

from keenvl.configuration.description import Unsupported
from keenvl.modeling.checkpoint.reading import LazyParameter, open_tensors
from keenvl.modeling.inputs.prompt import IMAGE, Visual
from keenvl.modeling.parallel.limits import check_sizes
from keenvl.modeling.parallel.peers import divide
from tests.modeling.parallel_ranks import DECODINGS, GREEDY, SCENARIOS, answers, bytes_held
from tests.support.tiny import FAMILIES, picture, prompts, randomise, turn

ROOT = Path(__file__).parents[2]
assert_close = functools.partial(torch.testing.assert_close, atol=1e-4, rtol=0)
each_scenario = pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: "-".join(map(str, scenario)))


def write_awkward(smolvlm, folder):
    """Biases, a tied head, fewer KV heads than ranks, and a vocabulary and an MLP that do not divide."""
    config = AutoConfig.from_pretrained(smolvlm.folder)
    config.tie_word_embeddings = True
    config.text_config.update({"vocab_size": 515, "intermediate_size": 81, "num_attention_heads": 4})
    config.text_config.update({"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True})
    model = randomise(AutoModelForImageTextToText.from_config(config))
    assert model.lm_head.weight is model.get_input_embeddings().weight
    model.generation_config = smolvlm.model.generation_config
    model.save_pretrained(folder)


@pytest.fixture(scope="module")
def batches(tiny_of):
    found = {}
    for family in FAMILIES:
        chosen = {name: rows for name, rows in prompts(family).items() if name != "padded" or family == "smolvlm"}
        chosen["one_picture"] = [[turn(picture(60, 60), "read")]]
        found[family] = {name: dict(tiny_of(family).inputs(*rows)) for name, rows in chosen.items()}
    return found | {"awkward": found["smolvlm"]}


@pytest.fixture(scope="module")
def folder(tiny_of, batches, tmp_path_factory):
    folder, ernie = tmp_path_factory.mktemp("parallel"), tiny_of("ernie")
    for family in FAMILIES:
        (folder / family).symlink_to(tiny_of(family).folder)
    write_awkward(tiny_of("smolvlm"), folder / "awkward")
    ernie.load(quantization_config=BitsAndBytesConfig(load_in_4bit=True)).save_pretrained(folder / "quantised")
    peft.get_peft_model(ernie.load(), peft.LoraConfig(target_modules=["q_proj"])).save_pretrained(folder / "adapter")
    torch.save(batches, folder / "batches.pt")

    settings = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "TRITON_INTERPRET": "1"}
    settings["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    command = [sys.executable, "-m", "tests.modeling.parallel_ranks", folder]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-6000:]
    return folder


@pytest.fixture(scope="module")
def seen(folder):
    """What each rank found, by the number of ranks."""
    return {ranks: [torch.load(folder / f"{rank}-of-{ranks}.pt") for rank in range(ranks)] for ranks in (2, 4)}


@pytest.fixture(scope="module")
def whole(folder, batches):
    @functools.cache
    def run(name):
        model = AutoModelForImageTextToText.from_pretrained(folder / name)
        return {"bytes": bytes_held(model), "answers": answers(model, batches[name])}

    return run


def results_of(scenario, seen):
    return [found[f"{scenario.checkpoint}-{scenario.split}"] for found in seen[scenario.ranks]]


@each_scenario
def test_every_rank_gives_the_answers_of_a_whole_model(scenario, seen, whole):
    for found in results_of(scenario, seen):
        for name, expected in whole(scenario.checkpoint)["answers"].items():
            assert torch.equal(found["answers"][name]["tokens"], expected["tokens"]), name
            assert_close(found["answers"][name]["logits"], expected["logits"])
            assert_close(found["answers"][name]["steps"], expected["steps"])


@each_scenario
def test_each_patch_is_encoded_on_one_rank(scenario, seen, whole):
    for name, expected in whole(scenario.checkpoint)["answers"].items():
        patches = [found["answers"][name]["patches"] for found in results_of(scenario, seen)]
        assert sum(patches) == expected["patches"], name
        if name in ("pictures", "video"):
            assert max(patches) < expected["patches"], name


@each_scenario
def test_a_rank_keeps_only_its_shard(scenario, seen, whole):
    is_split = r"\.experts\." if scenario.split == "experts_alone" else r"lm_head|embed_tokens|_model\.layers\..*_proj"
    ranks = results_of(scenario, seen)
    assert ranks[0]["bytes"].keys() == whole(scenario.checkpoint)["bytes"].keys()
    for name, size in whole(scenario.checkpoint)["bytes"].items():
        held = [found["bytes"][name] for found in ranks]
        if not re.search(is_split, name) or re.search(r"(o|down)_proj\.bias", name):
            assert held == [size] * scenario.ranks, name
        elif scenario.ranks == 4 and re.search("self_attn" if "ernie" in scenario else "[kv]_proj", name):
            assert held == [size // 2] * 4, name
        else:
            assert sum(held) == size and max(held) < 1.1 * size / scenario.ranks, name


def test_a_shard_is_read_without_the_rest(ernie):
    class Counted:
        numbers = 0

        def __init__(self, tensor):
            self.tensor = tensor

        def __getitem__(self, index):
            Counted.numbers += (part := self.tensor[index]).numel()
            return part

    stored = open_tensors([str(ernie.folder / "model.safetensors")], weights_only=True)
    tensors, layout = {name: Counted(tensor) for name, tensor in stored.items()}, ernie.model.published_layout
    for name, weight in ernie.model.model.decoder.layers[1].mlp.named_parameters("model.language_model.layers.1.mlp"):
        Counted.numbers, index = 0, tuple(slice(size // 3, size - size // 5) for size in weight.shape)
        shard = LazyParameter(name, weight.to("meta"), "cpu", layout, tensors)[index]
        assert torch.equal(shard, weight[index]) and Counted.numbers == shard.numel(), name


@pytest.mark.parametrize(
    ("grids", "ranks", "patches"),
    [
        ([(1, 4, 4)] * 8, 4, [32] * 4),
        ([(1, 2, 2), (1, 2, 2), (1, 2, 4), (1, 4, 4)], 2, [16, 16]),
        ([(1, 4, 4)], 3, [0, 16, 0]),
        ([(12, 2, 2)], 3, [16] * 3),
        ([(2, 2, 2)], 2, [0, 8]),  # a token's frames stay together
    ],
)
def test_pictures_are_divided_by_their_patches(grids, ranks, patches):
    pixels = torch.arange(sum(patches)).split([torch.Size(grid).numel() for grid in grids])
    runs = divide([Visual(IMAGE, own, grid, ()) for own, grid in zip(pixels, grids, strict=True)], ranks, 2)
    assert [sum(len(visual.pixels) for visual in run) for run in runs] == patches
    assert torch.equal(torch.cat([visual.pixels for run in runs for visual in run]), torch.arange(sum(patches)))


@pytest.mark.parametrize("decoding", DECODINGS)
def test_ranks_with_different_seeds_draw_the_tokens_of_rank_0(decoding, seen, ernie, batches):
    def generate(seed):
        torch.manual_seed(seed)
        return ernie.model.generate(**batches["ernie"]["pictures"], max_new_tokens=6, **DECODINGS[decoding])

    assert all(torch.equal(found[decoding], generate(0)) for found in seen[2])
    assert torch.equal(generate(0), generate(1)) == ("do_sample" not in DECODINGS[decoding])


def test_other_ranks_get_their_own_random_numbers_back(seen):
    assert seen[2][1]["next_random"] == torch.rand((), generator=torch.Generator().manual_seed(1))


def test_all_ranks_stop_when_one_does(seen, batches):
    assert [found["stopped"].shape[1] - batches["ernie"]["text"]["input_ids"].shape[1] for found in seen[2]] == [1, 1]


@pytest.mark.parametrize("mode", ["with_grad_mode", "inference_mode"])
def test_other_autograd_modes(mode, seen, whole):
    for found in seen[2]:
        assert_close(found[mode], whole("ernie")["answers"]["pictures"]["logits"])


def test_triton_kernels_get_plain_tensors(seen, tiny_of, batches):
    ids = batches["qwen3_vl_moe"]["text"]["input_ids"][:, -1:]
    expected = tiny_of("qwen3_vl_moe").model.generate(ids, **GREEDY | {"max_new_tokens": 1})
    for found in (rank["triton"] for rank in seen[2]):
        assert_close(found["steps"], torch.stack(expected.logits))
        assert found["backends"] == {"attention": ["triton"], "experts": ["triton"]}
        assert {kind for _, kind in found["launched"]} == {"Tensor", "Parameter"}


REFUSALS = {
    **dict.fromkeys(["train", "labels", "input_gradients", "unfrozen"], "cannot be trained.*FSDP"),
    **dict.fromkeys(["peft", "peft_experts", "peft_head", "peft_tower"], "cannot take an adapter.*merge_and_unload"),
    **dict.fromkeys(["add_adapter", "adapter_folder"], "cannot take an adapter.*merge_and_unload"),
    **dict.fromkeys(["resize", "load_state_dict"], "cannot be replaced or resized"),
    **dict.fromkeys(["other_tokens", "other_pictures"], "Rank 1 was given other tokens or pictures"),
    "quantised_checkpoint": "Quantised weights cannot be split",
    "no_experts": "has no experts. Pass tp_size alone",
    "heads": "6 query heads with 3 KV heads do not divide among 2 ranks.* would do: 1, 3, 5, 6, 7",
    "no_room": "The model needs .* on cpu",
    "save": "cannot be saved",
    "generate_batch": "Continuous batching does not run.*generate",
}


@pytest.mark.parametrize("action", REFUSALS)
def test_every_rank_refuses(action, seen, folder):
    for found in seen[2]:
        assert re.search(REFUSALS[action], found["refusals"][action])
    assert not (folder / "saved").exists()


def test_a_device_needs_room_for_its_shard_alone(seen):
    assert [found["refusals"]["room_for_a_shard"] for found in seen[2]] == ["no error"] * 2


def test_a_failure_in_one_tower_reaches_every_rank(seen):
    errors = [found["refusals"]["tower_fails"] for found in seen[2]]
    assert errors[0].startswith("Rank 1 could not encode its pictures") and errors[1] == "Out of memory."


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        ({"tp_plan": {}}, {}, "splits nothing"),
        ({}, {"quantization_config": BitsAndBytesConfig(load_in_4bit=True)}, "Quantised weights cannot be split"),
        ({}, {"device_map": "auto"}, "device_map cannot be used"),
        ({}, {"max_memory": {"cpu": "1GiB"}}, "max_memory cannot be used"),
        ({}, {"offload_folder": "offload"}, "offload_folder cannot be used"),
    ],
)
def test_options_are_refused_before_the_ranks_meet(config, options, message, ernie):
    config = {"tp_size": 2} | config
    for given in (config, DistributedConfig(**config)):
        with pytest.raises(ValueError, match=message):
            ernie.load(distributed_config=given, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"distributed_config": {"pp_size": 2}},
        {"distributed_config": {"fsdp_size": 2}},
        {"distributed_config": {"dp_replicate_size": 2}},
        {"distributed_config": {"tp_size": 2, "enable_sequence_parallel": True}},
        {"distributed_config": {"tp_size": 2, "tp_plan": {"lm_head": "colwise"}}},
        {"distributed_config": {"tp_size": 2, "ep_size": 2, "ep_plan": {"lm_head": "grouped_gemm"}}},
        {"distributed_config": {"tp_size": 2, "ep_size": 2, "ep_implementation": "all_to_all"}},
    ],
)
def test_other_ways_to_split_are_handed_to_transformers(options, ernie, monkeypatch):
    monkeypatch.setattr(type(ernie.stock), "from_pretrained", lambda source, **given: given)
    with pytest.warns(UserWarning, match=f"{list(options['distributed_config'])[-1]}.*Using transformers'"):
        assert ernie.load(**options)["distributed_config"] == options["distributed_config"]


def test_tp_size_as_an_argument_is_checked_too(ernie):
    with pytest.raises(ValueError, match="device_map cannot be used"):
        ernie.load(tp_size=2, device_map="auto")


def test_one_rank_is_a_whole_model(ernie):
    model = ernie.load(distributed_config=DistributedConfig(tp_size=1)).train()
    assert model.lm_head.weight.requires_grad and bytes_held(model) == bytes_held(ernie.model)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"tp_size": 4, "ep_size": 4}, r"6 experts do not divide among 4 ranks.* would do: 1, 2, 3, 6\."),
        ({"tp_size": 3}, r"width of 40 does not divide among 3 ranks.* would do: 1, 2, 4, 8\."),
    ],
)
def test_experts_that_do_not_divide_are_refused(config, message, ernie):
    changed = copy.deepcopy(ernie.model.config)
    changed.text_config.num_key_value_heads = 6
    spec = changed.describe_decoder()
    with pytest.raises(ValueError, match=message):
        check_sizes(spec, DistributedConfig(**config))


def test_the_documented_memory_plan_of_ernie_424b(folder):
    parts = {
        "Routed experts": r"\.experts\.",
        "Query and output": r"language_model.*[qo]_proj",
        "Key and value": r"language_model.*[kv]_proj",
        "Dense MLPs": r"language_model.*mlp\.\w+_proj",
        "Embeddings and head": "embed_tokens|lm_head",
        "Tower, projector, routers": r"vision_tower|resampler_model|\.gate\.|norm\.",
        "All weights": "",
    }
    plans, manual = torch.load(folder / "424b.pt"), (ROOT / "docs" / "parallelism.md").read_text(encoding="utf-8")
    for part, names in parts.items():
        sizes = [sum(size for name, size in plans[ranks].items() if re.search(names, name)) for ranks in (8, 16)]
        row = next(line for line in manual.partition("## ERNIE 424B")[2].splitlines() if line.startswith(f"| {part}"))
        assert re.findall(r"\d+\.\d\d", row) == [f"{size / 2**30:.2f}" for size in sizes], part


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_layers_that_we_do_not_split_are_left_to_transformers(tiny_of, family):
    with pytest.raises(Unsupported, match="does not split this family's layers"):
        check_sizes(tiny_of(family).model.model.decoder.spec, DistributedConfig(tp_size=2))
