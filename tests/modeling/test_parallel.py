"""A model split among CPU ranks gives a whole model's answers, and refuses what it cannot do."""

import functools
import os
import re
import subprocess
import sys
from collections import ChainMap
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText, BitsAndBytesConfig
from transformers.distributed import DistributedConfig

from keenvl.configuration.description import AttentionSpec
from keenvl.engine.peers import Peers
from keenvl.kernels.packing import Packed, unpack
from keenvl.modeling.checkpoint.reading import LazyParameter, open_tensors
from keenvl.modeling.inputs.prompt import IMAGE, Visual
from keenvl.modeling.parallel.plan import heads_of, split
from keenvl.modeling.parallel.together import divide, drawing_alike
from keenvl.quantization.cutting import cut_columns, packing_of_columns
from tests.modeling import parallel_ranks
from tests.modeling.parallel_ranks import (
    DECODINGS,
    LOSSES,
    ON_TRITON,
    SCENARIOS,
    answers,
    batch_of,
    bytes_held,
    load_whole,
)
from tests.modeling.test_prequantised import make  # noqa: F401
from tests.support.packed import PACKINGS, random_packed
from tests.support.tiny import FAMILIES, LATER_FAMILIES, picture, prompts, randomise, turn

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
    for family in FAMILIES + LATER_FAMILIES[1:]:
        chosen = {name: rows for name, rows in prompts(family).items() if name != "padded" or family == "smolvlm"}
        chosen["one_picture"] = [[turn(picture(60, 60), "read")]]
        chosen = chosen if family in FAMILIES else {"pictures": chosen["pictures"]}
        found[family] = {name: dict(tiny_of(family).inputs(*rows)) for name, rows in chosen.items()}
    quantised = [name for name, *_ in SCENARIOS if "." in name]
    found |= {name: {"one_picture": found[name.partition(".")[0]]["one_picture"]} for name in quantised}
    return found | {"awkward": found["smolvlm"]}


@pytest.fixture(scope="module")
def folder(tiny_of, make, batches, tmp_path_factory):  # noqa: F811
    folder, ernie = tmp_path_factory.mktemp("parallel"), tiny_of("ernie")
    for family in FAMILIES + LATER_FAMILIES[1:]:
        (folder / family).symlink_to(tiny_of(family).folder)
    for name in ("ernie.gptq-ordered", "qwen3_vl_moe.fp8", "qwen3_vl_moe.awq"):
        (folder / name).symlink_to(make(*name.split(".")).folder)
    write_awkward(tiny_of("smolvlm"), folder / "awkward")
    ernie.load(quantization_config=BitsAndBytesConfig(load_in_4bit=True)).save_pretrained(folder / "ernie.saved")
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

    def found(rank, ranks):
        return dict(ChainMap(*map(torch.load, folder.glob(f"{rank}-of-{ranks}-*.pt"))))

    return {ranks: [found(rank, ranks) for rank in range(ranks)] for ranks in (2, 4)}


@pytest.fixture(scope="module")
def whole(folder, batches):
    @functools.cache
    def run(name):
        model, own = load_whole(folder, name), batches[name]
        found = {"bytes": bytes_held(model), "counts": parallel_ranks.counts(model)}
        return found | {"answers": answers(model, own), "batch": batch_of(model, own)}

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
def test_every_rank_gets_the_batch_of_a_whole_model(scenario, seen, whole):
    expected = whole(scenario.checkpoint)["batch"]
    assert all(error is None and len(tokens) == 4 for error, tokens in expected)
    assert [found["batch"] for found in results_of(scenario, seen)] == [expected] * scenario.ranks


@each_scenario
def test_every_rank_counts_the_parameters_of_a_whole_model(scenario, seen, whole):
    assert {found["counts"] for found in results_of(scenario, seen)} == {whole(scenario.checkpoint)["counts"]}


def test_an_engine_gives_a_whole_models_answers(seen, ernie, batches):
    (found, other), expected = (
        (it["engine"] for it in seen[2]),
        parallel_ranks.use_engine(ernie.model, batches["ernie"]),
    )
    assert (found["tokens"], found["failed"]) == (expected["tokens"], "Not this one.")
    assert_close(found["numbers"], expected["numbers"])
    assert found["preemptions"] and found["cached"] == expected["cached"]
    assert all(found[call].startswith("An engine is running on this split model") for call in ("generate", "second"))
    assert other["submit"].startswith("Only rank 0")


def test_a_batch_ends_alike_on_every_rank(seen):
    for found in (it["batches"] for it in seen[2]):
        assert (found["left_early"], found["unreadable"], found["messages_a_token"]) == ("req_1", "No such file.", 1)
        assert [error is None for error in found["bad_request"]] == [True, False]
        assert found["cached"][0] > found["cached"][1] == 0
    errors = [it["batches"]["other_inputs"] for it in seen[2]]
    assert "has failed or ended" in errors[0] and errors[1].startswith("Rank 1 was given other tokens or pictures")


@pytest.mark.parametrize("how", LOSSES)
def test_when_a_rank_is_lost_the_others_raise_an_error(how, seen):
    leader, *others = [found[how] for found in seen[4] if how in found]
    assert len(others) == (2 if how == "dies" else 3)
    errors = [leader["answer"], leader["generate"], *(error for found in others for error in found.values())]
    assert all("A rank of this split model has failed or ended" in error for error in errors), errors
    assert how != "fails" or "Rank 2 saw OutOfMemoryError: Out of memory." in others[1]["close"]


@pytest.mark.parametrize("how", ["in_a_layer", "between_tokens", "dies"])
def test_generate_ends_with_an_error_when_a_rank_is_lost(how, seen):
    errors = [found[f"generate-{how}"] for found in seen[2][: 1 if how == "dies" else 2]]
    assert all("A rank of this split model has failed or ended" in error for own in errors for error in own), errors
    assert how == "dies" or "Rank 1 saw OutOfMemoryError: Out of memory." in errors[1][0]


def test_an_error_that_all_ranks_raise_alike_leaves_the_model_usable(seen):
    assert [found["generate-alike"] for found in seen[2]] == [["Out of memory.", "no error"]] * 2


def test_generate_keeps_its_cache_in_8_bits(seen, ernie, batches):
    expected = parallel_ranks.in_bytes(ernie.load(), batches["ernie"]["pictures"])
    for found in seen[2]:
        assert found["in_bytes"]["dtypes"] == {"torch.int8"}
        assert torch.equal(found["in_bytes"]["tokens"], expected["tokens"])


class TestGraphs:
    """NCCL needs the ranks to capture and replay together, whatever befalls one of them."""

    def agreed(self, seen, call):
        found, other = (rank["graphs"][call] for rank in seen[2])
        assert found == other and found["error"] == "no error"
        assert all(own == others for own, others in found["replays"])
        assert set(found["captures"]) <= {"MainThread"}
        return len(found["captures"]), len(found["replays"])

    @pytest.mark.parametrize(("call", "captures"), [("generate", 2), ("again", 0), ("dropped", 2)])
    def test_generate_replays_every_pass(self, seen, call, captures):
        assert self.agreed(seen, call) == (captures, 3)

    @pytest.mark.parametrize("call", ["busy", "busy_batch", "hooked", "head_hooked", "recording"])
    def test_if_one_rank_cannot_then_none_does(self, seen, call):
        assert self.agreed(seen, call) == (0, 0)

    @pytest.mark.parametrize("call", ["batch", "engine"])
    def test_the_followers_take_rank_0s_graphs(self, seen, call):
        assert all(self.agreed(seen, call))
        assert seen[2][1]["graphs"][call]["decoding"] == ["cuda_graph"]

    def test_an_engine_captures_for_drafts_at_its_start(self, seen):
        assert any("has_drafts=True" in key for key in seen[2][1]["graphs"]["engine"]["held"])

    def test_rank_0_keeps_them_when_it_is_short_of_memory(self, seen):
        assert self.agreed(seen, "short_of_memory")[0] == 0
        calls = seen[2][0]["graphs"]
        assert set(calls["short_of_memory"]["held"]) == set(calls["engine"]["held"])

    def test_a_change_under_an_engine_is_refused_and_the_next_call_captures_anew(self, seen):
        assert "was changed while an engine ran" in seen[2][0]["graphs"]["changed"]["error"]
        assert self.agreed(seen, "after_the_change") == (2, 3)

    def test_a_failed_capture_ends_every_rank_and_frees_the_graphs_that_an_abort_waits_for(self, seen):
        found = [rank["graphs"]["capture_fails"] for rank in seen[2]]
        assert all("has failed or ended" in it["error"] and not it["held"] for it in found)
        assert "No CUDA graph of 128 tokens" in found[1]["error"]

    def test_the_end_of_the_process_group_frees_the_graphs_that_it_waits_for(self, seen):
        for found in (rank["graphs"] for rank in seen[2]):
            assert (len(found["before_the_end"]["held"]), found["ended"]["held"]) == (2, [])


def test_an_error_of_rank_0s_device_reaches_the_others(seen):
    leader, other = (found["device_fails"] for found in seen[2])
    assert leader == "An illegal memory access." and "has failed or ended" in other


def test_tokens_that_arrive_after_a_loss_are_not_handed_out(seen):
    assert all("has failed or ended" in found["lost_in_flight"] for found in seen[2])


def test_tokens_that_arrived_before_a_loss_are(seen):
    error, reasons = seen[2][0]["lost_after_a_last_token"]
    assert "Out of memory." in error and reasons == [None, None, "length"]


def test_no_thread_is_left_to_crash_the_exit(seen):
    assert [found["stream_left_at_exit"] for found in seen[2]] == [[], []]
    assert seen[2][1]["interrupted"] == []


def test_a_failure_reaches_the_others_after_the_process_group_has_ended(seen):
    assert all("has failed or ended" in found["fails_after_destroy"] for found in seen[2])


def test_a_group_is_aborted_whatever_its_backend_is_called():
    """After `init_process_group()` without arguments, that of a group on NCCL is "undefined"."""
    group = mock.Mock(size=lambda: 2, rank=lambda: 0, recv=mock.Mock(side_effect=RuntimeError("No CPU back end.")))
    Peers(0, 2, torch.device("cuda"), group).fail(OSError("Gone."))
    group.abort.assert_called_once()


@each_scenario
def test_each_patch_is_encoded_on_one_rank(scenario, seen, whole):
    for name, expected in whole(scenario.checkpoint)["answers"].items():
        patches = [found["answers"][name]["patches"] for found in results_of(scenario, seen)]
        assert sum(patches) == expected["patches"], name
        if name in ("pictures", "video"):
            assert max(patches) < expected["patches"], name


@pytest.mark.parametrize("scenario", [it for it in SCENARIOS if "." not in it.checkpoint], ids=str)
def test_a_rank_keeps_only_its_shard(scenario, seen, whole):
    dense = r"lm_head|embed_tokens\.|_model\.layers\..*(_attn|mlp)\.(\w+_proj|in_proj|conv1d|dt_bias|A_log)"
    is_split = r"\.(shared_)?experts?\." + ("" if scenario.split == "experts_alone" else f"|{dense}")
    ranks = results_of(scenario, seen)
    assert ranks[0]["bytes"].keys() == whole(scenario.checkpoint)["bytes"].keys()
    for name, size in whole(scenario.checkpoint)["bytes"].items():
        held = [found["bytes"][name] for found in ranks]
        if not re.search(is_split, name) or re.search(r"(o|down)_proj\.bias", name):
            assert held == [size] * scenario.ranks, name
        elif re.search("[kv]_proj", name) and sum(held) > size:  # two ranks to a KV head
            assert held == [2 * size // scenario.ranks] * scenario.ranks, name
        else:
            assert sum(held) == size and held[0] == max(held) <= 4 / 3 * size / scenario.ranks, name


@pytest.mark.parametrize("scenario", [it for it in SCENARIOS if "." in it.checkpoint], ids=str)
def test_quantised_shards_stay_packed(scenario, seen, whole):
    """Rows are padded to 64 weights, so such narrow ones need not shrink. Act-order's columns cannot be cut."""
    for name, size in whole(scenario.checkpoint)["bytes"].items():
        held = [found["bytes"][name] for found in results_of(scenario, seen)]
        if re.search(r"_model\.layers.*(up|q)_proj", name) or (scenario.split == "expert" and ".experts." in name):
            assert 3 * max(held) <= 2 * size, name  # the narrowest experts have three runs of columns
        elif "ordered" not in scenario.checkpoint:
            assert max(held) <= 1.5 * size, name


@pytest.mark.parametrize("name", PACKINGS)
@pytest.mark.parametrize("columns", [range(200), range(128, 200), range(72, 136), range(48, 57), range(5, 70)])
def test_a_cut_between_quantised_columns_changes_no_weight(name, columns):
    torch.manual_seed(0)
    matrix = random_packed(name, 5, 200)
    cut = packing_of_columns(matrix.packing, columns)
    assert (cut is None) == ("ordered" in name or (columns.start == 5 and name != "int8"))
    if cut is not None:
        assert torch.equal(unpack(Packed(cut_columns(matrix, columns, cut), cut)), unpack(matrix)[:, columns])


@pytest.mark.parametrize(("heads", "kv_heads"), [(20, 4), (6, 3), (64, 8), (8, 1), (4, 4)])
def test_each_query_head_is_on_one_rank_with_the_kv_head_that_it_reads(heads, kv_heads):
    spec = AttentionSpec(heads, kv_heads, 16, rope=None)
    assert heads_of(spec, 0, heads + 1) is None
    for ranks in range(2, heads + 1):
        held = [heads_of(spec, rank, ranks) for rank in range(ranks)]
        assert [head for queries, _ in held for head in queries] == list(range(heads))
        for queries, keys in held:
            read = [keys[place * len(keys) // len(queries)] for place in range(len(queries))]
            assert read and read == [head * kv_heads // heads for head in queries]
            assert len(keys) <= len(held[0][1])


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


def test_ranks_on_gpus_draw_alike_on_the_host_too(monkeypatch):
    """transformers samples where `input_ids` are, and they may have been left on the CPU."""
    leaders, on_device = torch.Generator().manual_seed(0), mock.Mock(get_rng_state=lambda device: torch.zeros(16))
    peers = mock.Mock(rank=1, device=torch.device("meta"), copy_from=lambda rank, state: leaders.get_state())
    monkeypatch.setattr(torch, "get_device_module", lambda device: on_device)
    torch.manual_seed(1)
    with drawing_alike(peers):
        assert torch.rand(()) == torch.rand((), generator=leaders)
    assert torch.rand(()) == torch.rand((), generator=torch.Generator().manual_seed(1))
    assert on_device.set_rng_state.call_count == 2


def test_all_ranks_stop_when_one_does(seen, batches):
    assert [found["stopped"].shape[1] - batches["ernie"]["text"]["input_ids"].shape[1] for found in seen[2]] == [1, 1]


@pytest.mark.parametrize("mode", ["with_grad_mode", "inference_mode"])
def test_other_autograd_modes(mode, seen, whole):
    for found in seen[2]:
        assert_close(found[mode], whole("ernie")["answers"]["pictures"]["logits"])


@pytest.mark.parametrize("scenario", ON_TRITON, ids=str)
def test_split_layers_run_on_the_fused_kernels(scenario, seen, folder):
    options = {"max_new_tokens": 2, "logprobs": 3}
    [expected] = load_whole(folder, scenario.checkpoint).generate_batch([parallel_ranks.TRITON_IDS], **options).values()
    for found in (rank[f"triton-{scenario.checkpoint}"] for rank in seen[2]):
        assert_close(found["top"], expected.top_logprobs)
        assert {"_project_kernel", "_gate_up_kernel", "_down_kernel", "_sum_picks_kernel"} <= set(found["launched"])


REFUSALS = {
    **dict.fromkeys(["train", "labels", "input_gradients", "unfrozen"], "cannot be trained.*FSDP"),
    **dict.fromkeys(["peft", "peft_experts", "peft_head", "peft_tower"], "cannot take an adapter.*merge_and_unload"),
    **dict.fromkeys(["add_adapter", "adapter_folder"], "cannot take an adapter.*merge_and_unload"),
    **dict.fromkeys(["resize", "load_state_dict"], "cannot be replaced or resized"),
    **dict.fromkeys(["other_tokens", "other_pictures"], "Rank 1 was given other tokens or pictures"),
    "no_experts": "has no experts. Pass tp_size alone",
    "no_room": "The model needs .* on cpu",
    "save": "cannot be saved",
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


def test_more_ranks_than_experts_are_refused(ernie):
    model = type(ernie.model).without_weights(ernie.model.config, torch.float32)
    with pytest.raises(ValueError, match="6 experts do not go round 8 ranks"):
        split(model, Peers(0, 8, torch.device("meta")), splits_dense=True, whole_experts=True)


def test_the_documented_memory_plan_of_ernie_424b():
    parts = {
        "Routed experts": r"\.experts\.",
        "Query and output": r"language_model.*[qo]_proj",
        "Key and value": r"language_model.*[kv]_proj",
        "Dense MLPs": r"language_model.*mlp\.\w+_proj",
        "Embeddings and head": "embed_tokens|lm_head",
        "Tower, projector, routers": r"vision_tower|resampler_model|\.gate\.|norm\.",
        "All weights": "",
    }
    plans = {ranks: parallel_ranks.plan_424b(ranks) for ranks in (8, 16)}
    manual = (ROOT / "docs" / "parallelism.md").read_text(encoding="utf-8")
    for part, names in parts.items():
        sizes = [sum(size for name, size in plans[ranks].items() if re.search(names, name)) for ranks in (8, 16)]
        row = next(line for line in manual.partition("## ERNIE 424B")[2].splitlines() if line.startswith(f"| {part}"))
        assert re.findall(r"\d+\.\d\d", row) == [f"{size / 2**30:.2f}" for size in sizes], part
