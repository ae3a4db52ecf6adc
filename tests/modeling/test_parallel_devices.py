"""Split models on one GPU: two ranks that share it over gloo, and a group of one rank on NCCL, with CUDA graphs.

The same code runs on the CPU, on gloo and without kernels or graphs. This file is also the ranks' script.
"""

import faulthandler
import os
import subprocess
import sys
import time
import traceback
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
import torch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from transformers import AutoModelForImageTextToText, BitsAndBytesConfig, ContinuousBatchingConfig, DistributedConfig
from transformers.distributed.utils import TransformersDeviceMesh

import keenvl
from tests.support.tiny import picture, turn

PATIENCE = 100  # seconds, for any one wait
NEW_TOKENS, LIMITS = 8, {"max_batch_tokens": 128, "max_requests_per_batch": 2}


class Case(NamedTuple):
    ranks: int
    checkpoint: str
    whole_experts: bool

    def __str__(self):
        return f"{self.ranks}-{self.checkpoint}-{'expert' if self.whole_experts else 'tensor'}"


PAIRS = [Case(2, "ernie", False), Case(2, "ernie", True), Case(2, "ernie_nf4", True)]
ALONE = [Case(1, "ernie", True)]
CALLS = ["generate", "generate_batch", "engine"]


def answers(model, requests, leads=True):
    """Each call's tokens for `requests`, and the logits of `generate`."""
    found = {call: [] for call in (*CALLS, "logits")}
    for request in requests:
        inputs = {name: tensor.to(model.device) for name, tensor in request.items()}
        out = model.generate(**inputs, max_new_tokens=NEW_TOKENS, output_logits=True, return_dict_in_generate=True)
        found["generate"].append(out.sequences[0, -NEW_TOKENS:].tolist())
        found["logits"].append(torch.stack(out.logits).cpu())
    config = ContinuousBatchingConfig(**LIMITS)
    results = model.generate_batch(requests, continuous_batching_config=config, max_new_tokens=NEW_TOKENS)
    found["generate_batch"] = [it.error or it.generated_tokens for it in results.values()]
    with keenvl.Engine(model, **LIMITS, max_cache_tokens=1024) as engine:
        queued = [engine.submit(request, max_new_tokens=NEW_TOKENS) for request in requests if leads]
        found["engine"] = [answer.result().generated_tokens for answer in queued]
    return found


# The ranks


def load_split(folder, case, device):
    def mesh_of_one(config):
        """transformers takes `tp_size=1` for a whole model, and refuses any other size for one process."""
        names = ("pp", "dp_replicate", "fsdp", "tp"), ("pp", "dp_replicate", "efsdp", "ep")
        meshes = [init_device_mesh(device.type, (1, 1, 1, 1), mesh_dim_names=it) for it in names]
        return device, TransformersDeviceMesh(*meshes)

    config = DistributedConfig(tp_size=2, ep_size=2 if case.whole_experts else 1)
    if case.ranks == 2:
        return AutoModelForImageTextToText.from_pretrained(folder / case.checkpoint, distributed_config=config)
    with mock.patch("transformers.distributed.mixin.initialize_distributed_mesh", mesh_of_one):
        return AutoModelForImageTextToText.from_pretrained(folder / case.checkpoint, distributed_config=config)


def run_case(model, requests, rank):
    all_reduce, captured = distributed.all_reduce, []

    def noting(tensor, *arguments, **options):
        if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
            captured.append(distributed.get_backend(options["group"]))
        return all_reduce(tensor, *arguments, **options)

    # Without graphs, the kernels would be compiled one by one.
    runner = model._runner()
    with torch.no_grad():
        eager = replace(runner, version=runner.version._replace(replays_decoding=True))
        eager.warm_up([runner.model.blank_visuals()[0]])
    with mock.patch.object(distributed, "all_reduce", noting):
        found = answers(model, requests, leads=not rank)
    return found | {
        "backends": model.backends_used(),
        "device": model.device.type,
        "captured": list(map(str, captured)),
        "graphs": len(model._graphs.graphs),
    }


def run_rank(folder, kind, rank, ranks):
    def report(name, found):
        torch.save(found, partial := folder / f"{name}-{rank}.partial")
        partial.rename(partial.with_suffix(".pt"))
        print(f"{name} was done after {time.monotonic() - start:.0f} s.", flush=True)
        faulthandler.dump_traceback_later(PATIENCE - 10, exit=True)

    faulthandler.enable()
    faulthandler.dump_traceback_later(PATIENCE - 10, exit=True)
    start, device = time.monotonic(), torch.device("cuda", 0) if kind == "cuda" else torch.device("cpu")
    backend = {"backend": "nccl", "device_id": device} if (kind, ranks) == ("cuda", 1) else {"backend": "gloo"}
    meeting = {"init_method": f"file://{folder}/meeting-{ranks}", "timeout": timedelta(seconds=PATIENCE)}
    distributed.init_process_group(**backend, **meeting, rank=rank, world_size=ranks)
    report(f"{ranks}-started", {})
    for case in PAIRS if ranks == 2 else ALONE:
        try:
            model = load_split(folder, case, device)
            report(case, run_case(model, torch.load(folder / "requests.pt"), rank))
        except Exception:
            traceback.print_exc()
            report(case, None)
    distributed.destroy_process_group()  # while the model is alive, as in a user's script
    report(f"{ranks}-ended", {"graphs": len(model._graphs.graphs)})


# The tests


class Ranks:
    """Both groups start at once, and a test waits only for its own result."""

    def __init__(self, folder, device):
        self.folder, self.device, self.processes = folder, device, {}
        settings = {"OMP_NUM_THREADS": "1", "LOCAL_RANK": "0"}
        settings |= dict.fromkeys(
            ["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], "lo0" if sys.platform == "darwin" else "lo"
        )
        settings |= {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {"NCCL_DEBUG": "WARN"}
        for rank, ranks in ((0, 2), (1, 2), (0, 1)):
            command = [sys.executable, "-m", "tests.modeling.test_parallel_devices", folder, device, rank, ranks]
            with (folder / f"{rank}-of-{ranks}.log").open("w") as log:
                self.processes[rank, ranks] = subprocess.Popen(
                    map(str, command), cwd=Path(__file__).parents[2], env=os.environ | settings, stdout=log, stderr=log
                )

    def logs(self, ranks):
        return "\n".join(f"{it.name}:\n{it.read_text()}" for it in sorted(self.folder.glob(f"*-of-{ranks}.log")))

    def found(self, name, ranks):
        """What each rank reported. Everything before it gets a wait of its own."""
        names = [f"{ranks}-started", *map(str, PAIRS if ranks == 2 else ALONE), f"{ranks}-ended"]
        for step in names[: names.index(str(name)) + 1]:
            paths, end = [self.folder / f"{step}-{rank}.pt" for rank in range(ranks)], time.monotonic() + PATIENCE
            for rank, path in enumerate(paths):
                while not path.exists() and self.processes[rank, ranks].poll() is None and time.monotonic() < end:
                    time.sleep(0.1)
                if not path.exists():
                    pytest.fail(f"Rank {rank} never got through {step}.\n{self.logs(ranks)}", pytrace=False)
        if None in (found := [torch.load(path) for path in paths]):
            pytest.fail(self.logs(ranks), pytrace=False)
        return found


@pytest.fixture(scope="module")
def requests(tiny_of):
    return [dict(tiny_of("ernie").inputs([it])) for it in (turn(picture(60, 60), "read"), turn("Hello"))]


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def ranks(request, tiny_of, requests, tmp_path_factory):
    folder, ernie = tmp_path_factory.mktemp("ranks"), tiny_of("ernie")
    (folder / "ernie").symlink_to(ernie.folder)
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    ernie.load(quantization_config=nf4, device_map="cpu").save_pretrained(folder / "ernie_nf4")
    torch.save(requests, folder / "requests.pt")
    started = Ranks(folder, request.param)
    yield started
    for process in started.processes.values():
        process.kill()
        process.wait(PATIENCE)


def assert_whole_models_answers(ranks, case, requests):
    """Those of PyTorch's operations on the CPU. Returns what each rank found."""
    whole = AutoModelForImageTextToText.from_pretrained(ranks.folder / case.checkpoint, device_map="cpu")
    expected, seen = answers(whole, requests), ranks.found(case, case.ranks)
    assert [len(tokens) for tokens in expected["generate_batch"]] == [NEW_TOKENS] * len(requests)
    for rank, found in enumerate(seen):
        torch.testing.assert_close(found["logits"], expected["logits"], atol=1e-4, rtol=0)
        for call in CALLS[: 2 if rank else None]:
            assert found[call] == expected[call], call
        kernels = ["triton" if ranks.device == "cuda" else "torch"]
        assert (found["backends"]["attention"], found["backends"]["experts"]) == (kernels, kernels)
        assert found["device"] == ranks.device
    return seen


@pytest.mark.parametrize("case", PAIRS, ids=str)
def test_two_ranks_that_share_a_device_give_a_whole_models_tokens(ranks, case, requests):
    for found in assert_whole_models_answers(ranks, case, requests):
        assert (found["backends"]["decoding"], found["graphs"]) == (["eager"], 0)


@pytest.mark.parametrize("case", ALONE, ids=str)
def test_a_group_of_one_rank_captures_its_sums_on_nccl_alone(ranks, case, requests):
    [found], on_nccl = assert_whole_models_answers(ranks, case, requests), ranks.device == "cuda"
    assert found["backends"]["decoding"] == ["cuda_graph" if on_nccl else "eager"]
    assert bool(found["graphs"]) == on_nccl
    assert found["captured"] == ["nccl"] * 7 * found["graphs"]  # the embeddings', and two in each of three layers


@pytest.mark.parametrize("count", [2, 1])
def test_the_ranks_end_cleanly(ranks, count):
    assert ranks.found(f"{count}-ended", count) == [{"graphs": 0}] * count
    codes = [ranks.processes[rank, count].wait(PATIENCE) for rank in range(count)]
    assert codes == [0] * count, ranks.logs(count)


if __name__ == "__main__":
    run_rank(Path(sys.argv[1]), sys.argv[2], *map(int, sys.argv[3:]))
