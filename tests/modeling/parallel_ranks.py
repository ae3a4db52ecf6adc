"""Runs every scenario on CPU ranks, and writes down what each rank saw. Ranks are forked, so that one import serves."""

import contextlib
import multiprocessing
import sys
from multiprocessing.connection import wait
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import peft
import torch
from torch import distributed
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import AutoConfig, AutoModelForImageTextToText, DistributedConfig

import keenvl
from keenvl.modeling.parallel.shards import shard_of
from tests.configuration.test_published import ERNIE_424B, config_of
from tests.support.tiny import FAMILIES

PATIENCE = 600  # seconds; only ranks that wait for each other take so long
SPLITS = {"tensor": {}, "expert": {"ep_size": 2}, "experts_alone": {"ep_size": 2, "tp_plan": {}}}
GREEDY = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
DECODINGS = {
    "sampling": {"do_sample": True},
    "sampled_beams": {"do_sample": True, "num_beams": 2},
    "prompt_lookup": {"prompt_lookup_num_tokens": 2},
}


class Scenario(NamedTuple):
    checkpoint: str
    split: str = "tensor"
    ranks: int = 2


SCENARIOS = [
    *map(Scenario, FAMILIES),
    Scenario("ernie", "expert"),
    Scenario("ernie", "experts_alone"),
    Scenario("qwen3_vl_moe", "expert"),
    Scenario("awkward", ranks=4),  # two ranks to a KV head
    Scenario("ernie", ranks=4),  # two ranks to every head
]


def load(folder, name, split="tensor", **options):
    config = DistributedConfig(tp_size=distributed.get_world_size(), **SPLITS[split])
    return AutoModelForImageTextToText.from_pretrained(folder / name, distributed_config=config, **options)


def answers(model, batches):
    """For each batch: the patches that this process encoded, all logits of the prompt, and a greedy answer."""
    found = {}
    for name, inputs in batches.items():
        with mock.patch.object(model.model, "encode", wraps=model.model.encode) as encode, torch.no_grad():
            logits = model(**inputs).logits
        patches = sum(torch.Size(visual.grid).numel() for call in encode.call_args_list for visual in call.args[0])
        out = model.generate(**inputs, **GREEDY)
        found[name] = {"patches": patches, "logits": logits, "tokens": out.sequences, "steps": torch.stack(out.logits)}
    return found


def bytes_held(model):
    return {name: shard_of(weight.detach()).untyped_storage().nbytes() for name, weight in model.named_parameters()}


def error_of(action):
    try:
        action()
    except (ValueError, RuntimeError) as error:
        return str(error)
    return "no error"


def refusals(folder, model, batches):
    text, pictures, rank = batches["text"], batches["pictures"], distributed.get_rank()
    attention = peft.LoraConfig(target_modules=["q_proj"])

    def unfrozen():
        load(folder, "smolvlm").requires_grad_()(text["input_ids"][:, :1] * 0)

    def adapt(config):
        peft.get_peft_model(load(folder, "ernie"), config)

    def load_with_room_for(share):
        room = share * sum(weight.nbytes for weight in model.parameters())
        with mock.patch("keenvl.modeling.checkpoint.placement.free_bytes", return_value=room):
            load(folder, "ernie")

    def tower_fails_on_rank_1():
        failure = mock.patch.object(model.model, "encode", side_effect=RuntimeError("Out of memory."))
        with failure if rank else contextlib.nullcontext():
            model(**pictures)

    actions = {
        "train": model.train,
        "labels": lambda: model(**text, labels=text["input_ids"]),
        "input_gradients": lambda: model.model(inputs_embeds=torch.zeros(1, 2, 96, requires_grad=True)),
        "unfrozen": unfrozen,
        "peft": lambda: peft.get_peft_model(model, attention),
        "peft_experts": lambda: adapt(peft.LoraConfig(target_modules=[], target_parameters=["experts.down_proj"])),
        "peft_head": lambda: adapt(peft.LoraConfig(target_modules=["lm_head"])),
        "peft_tower": lambda: adapt(keenvl.lora_config(model, experts=False, vision=True, target_modules=[])),
        "add_adapter": lambda: model.add_adapter(attention),
        "adapter_folder": lambda: load(folder, "adapter"),
        "quantised_checkpoint": lambda: load(folder, "quantised"),
        "no_experts": lambda: load(folder, "smolvlm", "expert"),
        "heads": lambda: load(folder, "awkward", config=awkward_heads(folder)),
        "save": lambda: model.save_pretrained(folder / "saved"),
        "resize": lambda: model.resize_token_embeddings(520),
        "load_state_dict": lambda: model.load_state_dict({}),
        "generate_batch": lambda: model.generate_batch([[5, 6]]),
        "other_tokens": lambda: model.generate(text["input_ids"] + rank, max_new_tokens=1),
        "other_pictures": lambda: model(**pictures | {"pixel_values": pictures["pixel_values"] + rank}),
        "room_for_a_shard": lambda: load_with_room_for(0.9),
        "no_room": lambda: load_with_room_for(0.5),
        "tower_fails": tower_fails_on_rank_1,
    }
    return {name: error_of(action) for name, action in actions.items()}


def awkward_heads(folder):
    config = AutoConfig.from_pretrained(folder / "awkward")
    config.text_config.num_attention_heads, config.text_config.num_key_value_heads = 6, 3
    return config


def behaviour(folder, batches):
    model, rank, found = load(folder, "ernie", "expert"), distributed.get_rank(), {}
    found["refusals"] = refusals(folder, model, batches)  # first: the model must still work after them
    for name, settings in DECODINGS.items():
        torch.manual_seed(rank)
        found[name] = model.generate(**batches["pictures"], max_new_tokens=6, **settings)
    found["next_random"] = torch.rand(())
    found["stopped"] = model.generate(**batches["text"], max_new_tokens=6, max_time=1e-9 if rank else 1e9)
    found["with_grad_mode"] = model(**batches["pictures"]).logits
    with torch.inference_mode():
        found["inference_mode"] = model(**batches["pictures"]).logits
    return found


def on_triton(folder, batches):
    """The kernels run in Triton's interpreter, which is slow: one token, as in a decode step."""
    from triton.runtime.interpreter import InterpretedFunction

    launched, run = set(), InterpretedFunction.run

    def record(kernel, *arguments, **options):
        launched.update((kernel.__name__, type(it).__name__) for it in arguments if isinstance(it, torch.Tensor))
        return run(kernel, *arguments, **options)

    model = load(folder, "qwen3_vl_moe", "expert", attn_implementation="triton", experts_implementation="triton")
    no_session = mock.patch("keenvl.modeling.generating.Session", side_effect=AssertionError)
    with mock.patch.object(InterpretedFunction, "run", record), no_session:
        out = model.generate(batches["text"]["input_ids"][:, -1:], **GREEDY | {"max_new_tokens": 1})
    return {"steps": torch.stack(out.logits), "launched": sorted(launched), "backends": model.backends_used()}


def run_rank(folder, rank, ranks):
    distributed.init_process_group("gloo", f"file://{folder}/meeting-{ranks}", rank=rank, world_size=ranks)
    batches, found = torch.load(folder / "batches.pt"), {}
    for name, split, _ in (scenario for scenario in SCENARIOS if scenario.ranks == ranks):
        model = load(folder, name, split)
        found[f"{name}-{split}"] = {"bytes": bytes_held(model), "answers": answers(model, batches[name])}
    if ranks == 2:
        found |= behaviour(folder, batches["ernie"]) | {"triton": on_triton(folder, batches["qwen3_vl_moe"])}
    torch.save(found, folder / f"{rank}-of-{ranks}.pt")
    distributed.destroy_process_group()


def plan_424b(ranks):
    """The bytes of each parameter on one of `ranks` ranks, whose peers are make-believe."""
    distributed.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    with torch.device("meta"):
        model = AutoModelForImageTextToText.from_config(config_of(ERNIE_424B), dtype=torch.bfloat16)
    config, _, meshes = model.prepare_distribute_model(DistributedConfig(tp_size=ranks, ep_size=ranks))
    model.maybe_distribute_model(model, config, meshes)
    sizes = {name: shard_of(weight).nbytes for name, weight in model.named_parameters()}
    distributed.destroy_process_group()
    return sizes


def launch(folder, ranks):
    fork = multiprocessing.get_context("fork")
    processes = [fork.Process(target=run_rank, args=(folder, rank, ranks), daemon=True) for rank in range(ranks)]
    for process in processes:
        process.start()
    while running := [process.sentinel for process in processes if process.is_alive()]:
        if not wait(running, PATIENCE) or any(process.exitcode for process in processes):
            break
    if (codes := [process.exitcode for process in processes]) != [0] * ranks:
        sys.exit(f"The ranks ended with {codes}.")  # which also ends those that still wait


if __name__ == "__main__":
    torch.save({count: plan_424b(count) for count in (8, 16)}, Path(sys.argv[1]) / "424b.pt")
    for count in (2, 4):
        launch(Path(sys.argv[1]), count)
