"""Runs every scenario on CPU ranks, and writes down what each rank saw. Ranks are forked, so that one import serves."""

import contextlib
import multiprocessing
import os
import signal
import sys
import threading
import time
from multiprocessing.connection import wait
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import peft
import torch
from torch import distributed
from transformers import AutoModelForImageTextToText, ContinuousBatchingConfig, DistributedConfig

import keenvl
from keenvl.engine import read_ahead
from keenvl.engine.graphs import generating
from keenvl.engine.loop import Loop
from keenvl.engine.peers import Peers
from keenvl.loading import QUANTIZATIONS
from keenvl.modeling.backbone import Backbone
from keenvl.modeling.parallel.plan import split
from tests.configuration.test_published import ERNIE_424B, config_of
from tests.support.tiny import FAMILIES, LATER_FAMILIES

PATIENCE = 600  # seconds; only ranks that wait for each other take so long
SPLITS = {"tensor": (False, None), "expert": (True, None), "experts_alone": (True, {})}  # whole experts, and tp_plan
GREEDY = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
DECODINGS = {
    "sampling": {"do_sample": True},
    "sampled_beams": {"do_sample": True, "num_beams": 2},
    "prompt_lookup": {"prompt_lookup_num_tokens": 2},
}


class Scenario(NamedTuple):
    checkpoint: str  # a family, and after a dot, how it is quantised
    split: str = "tensor"
    ranks: int = 2


SCENARIOS = [
    *map(Scenario, FAMILIES + LATER_FAMILIES[1:]),
    Scenario("ernie", "expert"),
    Scenario("ernie", "experts_alone"),
    Scenario("qwen3_vl_moe", "expert"),
    Scenario("awkward", ranks=4),  # two ranks to a KV head
    Scenario("ernie", ranks=4),  # of which two have two query heads, and two have one
    Scenario("ernie", "expert", ranks=4),  # and likewise experts
    Scenario("gemma4_moe", "expert"),
    *(
        Scenario(f"ernie.{format}", split)
        for format in ("nf4", "saved", "gptq-ordered")
        for split in ("tensor", "expert")
    ),
    *(Scenario(f"qwen3_vl_moe.{format}") for format in ("int8", "fp8", "awq")),
]
# Every load leaves process groups behind, whose threads poll. So no ranks make more than a few loads.
SCENARIOS_BY_PART = {
    **{f"pair{part}": [it for it in SCENARIOS if it.ranks == 2][part::4] for part in range(4)},
    "four": [it for it in SCENARIOS if it.ranks == 4],
}
RANKS = {part: own[0].ranks for part, own in SCENARIOS_BY_PART.items()}
RANKS |= {"behaviour": 2, "triton": 2, "losses": 4, "endings": 2, "graphs": 2, "generate_fails": 2}
ON_TRITON = [Scenario("qwen3_vl_moe", "expert"), Scenario("ernie.nf4")]
TRITON, TRITON_IDS = dict.fromkeys(["attn_implementation", "experts_implementation"], "triton"), [5, 6, 7, 8, 9]
LOSSES = ["fails", "fails_while_idle", "dies"]
GENERATE_FAILURES = ["alike", "in_a_layer", "between_tokens", "dies"]


def load_whole(folder, name, **options):
    family, _, format = name.partition(".")
    if format in QUANTIZATIONS:
        name, options = family, options | {"quantization_config": QUANTIZATIONS[format]}
    return AutoModelForImageTextToText.from_pretrained(folder / name, **options)


def load(folder, name, split="tensor", **options):
    ranks, (whole_experts, plan) = distributed.get_world_size(), SPLITS[split]
    config = DistributedConfig(tp_size=ranks, ep_size=ranks if whole_experts else 1, tp_plan=plan)
    return load_whole(folder, name, distributed_config=config, **options)


def batch_of(model, batches):
    """The engine's tokens for the unpadded batches, twice each. It has few rows, and takes prompts in chunks."""
    requests = [inputs for inputs in batches.values() if len(inputs["input_ids"]) == 1] * 2
    config = ContinuousBatchingConfig(max_batch_tokens=48, max_requests_per_batch=3)
    results = model.generate_batch(requests, continuous_batching_config=config, max_new_tokens=4)
    return [(it.error, it.generated_tokens) for it in results.values()]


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
    return {name: weight.untyped_storage().nbytes() for name, weight in model.named_parameters()}


def counts(model):
    return model.num_parameters(), model.num_parameters(exclude_embeddings=True)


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
        room = share * sum(weight.nbytes for weight in load_whole(folder, "ernie").parameters())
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
        "no_experts": lambda: load(folder, "smolvlm", "expert"),
        "save": lambda: model.save_pretrained(folder / "saved"),
        "resize": lambda: model.resize_token_embeddings(520),
        "load_state_dict": lambda: model.load_state_dict({}),
        "other_tokens": lambda: model.generate(text["input_ids"] + rank, max_new_tokens=1),
        "other_pictures": lambda: model(**pictures | {"pixel_values": pictures["pixel_values"] + rank}),
        "room_for_a_shard": lambda: load_with_room_for(0.9),
        "no_room": lambda: load_with_room_for(0.5),
        "tower_fails": tower_fails_on_rank_1,
    }
    return {name: error_of(action) for name, action in actions.items()}


def use_engine(model, batches):
    """A cache of six pages, so that requests are preempted; one is cancelled, and one is refused by its processor."""

    def refuse(ids, scores):
        raise ValueError("Not this one.")

    settings = [{}, {"do_sample": True, "seed": 3}, {"prompt_lookup_num_tokens": 3}, {"embed": True}, {"logprobs": 1}]
    with keenvl.Engine(model, max_cache_tokens=384, max_batch_tokens=40) as engine:
        if model.model.peers and model.model.peers.rank:
            return {"submit": error_of(lambda: engine.submit([5]))}
        cancelled, failed = engine.submit([7], max_new_tokens=999), engine.submit([8], logits_processor=[refuse])
        answers = [
            engine.submit(batches[name], **{"max_new_tokens": 1 if "embed" in it else 12} | it)
            for it, name in zip(settings, ["pictures", "text"] * 3, strict=False)
        ]
        answers += [engine.submit([first], max_new_tokens=200) for first in (5, 6)]  # past the room kept for them
        cancelled.cancel()
        results = [answer.result() for answer in answers]
        return {
            "tokens": [it.generated_tokens for it in results],
            "numbers": [results[3].embedding, torch.tensor(results[4].logprobs)],
            "failed": error_of(failed.result),
            "preemptions": engine.stats().preemptions,
            "cached": engine.submit(batches["pictures"], max_new_tokens=1).result().cached_tokens,
            "generate": error_of(lambda: model.generate(**batches["text"], max_new_tokens=1)),
            "second": error_of(lambda: keenvl.Engine(model).close()),
        }


def use_batches(model, rank):
    """The model is of use after each of these but the last."""

    def unreadable():
        yield [5, 6]
        raise ValueError("No such file.")

    def messages_for(count):
        with mock.patch.object(distributed, "broadcast_object_list", wraps=distributed.broadcast_object_list) as sent:
            model.generate_batch([[5, 6]], max_new_tokens=count)
        return sent.call_count

    def cached_with_a_hook_on(ranks):
        hook = model.model.decoder.norm.register_forward_hook(lambda *unused: None)
        if rank not in ranks:
            hook.remove()
        with hook:
            return model.generate_batch([[5] * 70] * 2, max_new_tokens=1)["req_1"].cached_tokens

    left_early = next(model.stream_batch([{"input_ids": [5], "max_new_tokens": it} for it in (50, 1)])).request_id
    return {
        "left_early": left_early,
        "bad_request": [it.error for it in model.generate_batch([[5], [10**6]], max_new_tokens=1).values()],
        "cached": [cached_with_a_hook_on(ranks) for ranks in ([], [1])],
        "unreadable": error_of(lambda: model.generate_batch(unreadable(), max_new_tokens=2)),
        "messages_a_token": (messages_for(12) - messages_for(2)) / 10,
        "other_inputs": error_of(lambda: model.generate_batch([[5 + rank]], max_new_tokens=20)),
    }


def lose_a_rank(model, how, before_dying):
    """Rank 2 fails in a layer and lives on, or its process ends."""
    rank, found, steps = distributed.get_rank(), {}, iter(range(99))

    def fail(*unused):
        if rank == 2 and next(steps) == 3:
            if how == "dies":
                before_dying()
                os._exit(0)
            raise torch.OutOfMemoryError("Out of memory.")

    model.model.decoder.layers[1].register_forward_hook(fail)
    engine = keenvl.Engine(model)
    if how == "fails_while_idle" and rank == 2:
        model.model.peers.fail(OSError("Gone."))
    while how == "fails_while_idle" and not engine.has_stopped:
        time.sleep(0.01)
    if not rank:
        found["answer"] = error_of(lambda: engine.submit([5, 6], max_new_tokens=20).result())
    found["close"] = error_of(engine.close)
    found["generate"] = error_of(lambda: model.generate(torch.tensor([[5]]), max_new_tokens=1))
    if how != "dies":
        distributed.barrier()  # the script's own group still works, and no rank was freed by another's exit
    return found


def keenvl_threads():
    """Those that still run, whatever an interrupted `join` has marked them as."""
    return [it.name for it in threading.enumerate() if it.name in ("keenvl-engine", "keenvl-pulse")]


def stream_left_at_exit(model):
    stream = model.stream_batch([{"input_ids": [5], "max_new_tokens": it} for it in (50, 1)])
    next(stream)
    read_ahead._close_streams()
    return keenvl_threads()


def answer_with(model, processor):
    engine = keenvl.Engine(model)
    if distributed.get_rank():
        return error_of(engine.close)
    with engine:
        return error_of(engine.submit([5], max_new_tokens=1, logits_processor=[processor]).result)


def device_fails(model):
    """A GPU reports an error wherever the host next waits for it, which is seldom inside the decoder."""
    return answer_with(model, mock.Mock(side_effect=torch.AcceleratorError("An illegal memory access.")))


def lost_in_flight(model):
    """On a GPU, a step that was queued by then goes on without its sums."""
    return answer_with(model, lambda ids, scores: model.model.peers.fail(OSError("Gone.")) or scores)


def lost_after_a_last_token(model):
    def fail(*unused):
        if answers and answers[-1]._request.result.finish_reason:
            raise torch.OutOfMemoryError("Out of memory.")

    answers = []
    model.model.decoder.layers[0].register_forward_hook(fail)
    with mock.patch.object(Loop, "runs_ahead", True):
        engine = keenvl.Engine(model)
        if distributed.get_rank():
            return error_of(engine.close)
        answers += [engine.submit([5], min_new_tokens=count, max_new_tokens=count) for count in (200, 3)]
        return error_of(answers[0].result), [token.finish_reason for token in answers[1]]


def interrupted(model):
    engine = keenvl.Engine(model)
    if distributed.get_rank():
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.5)
        with contextlib.suppress(KeyboardInterrupt):
            engine.close()
    threads = keenvl_threads()
    distributed.barrier()
    engine.close()
    return threads


def fails_after_destroy(model):
    """As a collective on NCCL does, if a script ends its process group and leaves an engine open."""
    if rank := distributed.get_rank():
        model.model.decoder.layers[0].register_forward_hook(mock.Mock(side_effect=RuntimeError("Shut down.")))
    engine = keenvl.Engine(model)
    distributed.destroy_process_group()
    time.sleep(0 if rank else 0.5)
    return error_of(engine.close if rank else engine.submit([5], max_new_tokens=2).result)


ENDINGS = stream_left_at_exit, device_fails, lost_in_flight, lost_after_a_last_token, interrupted, fails_after_destroy


def in_bytes(model, inputs):
    with mock.patch.object(model.model.backends, "caches_bytes", True):
        out = model.generate(**inputs, **GREEDY)
    return {"tokens": out.sequences, "dtypes": {str(layer.buffer.dtype) for layer in out.cache.layers}}


def fail_in_generate(model, how, before_dying):
    """Rank 1 fails in a layer or between two tokens and lives on, or its process ends. Or both fail alike."""
    rank, steps = distributed.get_rank(), iter(range(99))

    def fail(*unused):
        if (rank or how == "alike") and next(steps) == 2:
            if how == "dies":
                before_dying()
                os._exit(0)
            raise torch.OutOfMemoryError("Out of memory.")

    def generate(**options):
        return error_of(lambda: model.generate(torch.tensor([[5, 6]]), max_new_tokens=6, **options))

    if how == "in_a_layer":
        model.model.decoder.layers[1].register_forward_hook(fail)
    errors = [generate(logits_processor=[lambda ids, scores: fail() or scores]), generate()]
    if how != "dies":
        distributed.barrier()  # no rank was freed by another's exit
    return errors


@contextlib.contextmanager
def on_stand_in_graphs(model, log):
    """As on NCCL. `log` gets each capture's number, and at each replay the number of every rank's graph."""
    version, peers = Backbone.version, model.model.peers

    class Graph:
        def __init__(self, work, device, sibling):
            self.number = len(log["captures"])
            log["captures"].append(threading.current_thread().name)

        def replay(self):
            log["replays"].append([number for (number,) in peers.gather(self.number)])
            return torch.zeros(2048, 96)

    def as_on_nccl(self, *arguments, **options):
        found, replays = version(self, *arguments, **options), self._watches[0].is_capturable
        return found._replace(replays_decoding=replays, replays_prompts=replays)

    with mock.patch.object(Backbone, "version", as_on_nccl), mock.patch("keenvl.engine.graphs.CudaGraph", Graph):
        yield


@contextlib.contextmanager
def another_thread_in_generate():
    steps = threading.Barrier(2)

    def work():
        with generating():
            steps.wait()
            steps.wait()

    (thread := threading.Thread(target=work)).start()
    steps.wait()
    yield
    steps.wait()
    thread.join()


def use_graphs(folder):
    """What each of a row of calls captured and replayed, while the ranks' circumstances differ."""
    model, rank, found = load(folder, "ernie"), distributed.get_rank(), {}
    log, layer = {"captures": [], "replays": []}, model.model.decoder.layers[0]

    def note(name, action, on_rank_1=contextlib.nullcontext):
        before = {kind: len(entries) for kind, entries in log.items()}
        model.model.backends.used.clear()
        with on_rank_1() if rank else contextlib.nullcontext():
            error = error_of(action)
        found[name] = {kind: entries[before[kind] :] for kind, entries in log.items()}
        found[name] |= {"error": error, "held": [repr(key) for key in model._graphs.graphs]}
        found[name]["decoding"] = model.backends_used().get("decoding")

    def generate():
        model.generate(torch.tensor([[5, 6]]), max_new_tokens=3)

    def batch():
        model.generate_batch([[5 + row] * (1 + 37 * row) for row in range(3)], max_new_tokens=24)

    def serve(change=lambda: None):
        limits = {"kv_cache_dtype": "int8"} if rank else {"max_batch_tokens": 128, "max_requests_per_batch": 2}
        with keenvl.Engine(model, **limits) as engine:
            if not rank:
                engine.submit([5] * 150, max_new_tokens=24, prompt_lookup_num_tokens=3).result()
                change()
                engine.submit([6], max_new_tokens=2).result()

    def serve_short_of_memory():
        failures = [torch.OutOfMemoryError("Out of memory.")]

        def plan_or_fail(*arguments, plan=Loop._plan):
            chunks = plan(*arguments)
            if failures:
                raise failures.pop()
            return chunks

        with mock.patch.object(Loop, "_plan", plan_or_fail):
            serve()

    def out_of_memory():
        return mock.patch("keenvl.engine.graphs.CudaGraph", side_effect=torch.OutOfMemoryError)

    with on_stand_in_graphs(model, log):
        note("busy", generate, another_thread_in_generate)
        note("busy_batch", batch, another_thread_in_generate)
        note("generate", generate)
        note("again", generate)
        note("dropped", generate, lambda: contextlib.nullcontext(model._graphs.clear()))
        note("hooked", generate, lambda: layer.register_forward_hook(lambda *unused: None))
        note("head_hooked", generate, lambda: model.register_forward_hook(lambda *unused: None))
        note("recording", generate, lambda: mock.patch.object(model.generation_config, "output_attentions", True))
        note("batch", batch)
        note("engine", serve)
        note("short_of_memory", serve_short_of_memory)
        note("changed", lambda: serve(lambda: layer.double().float()))
        note("after_the_change", generate)
        note("capture_fails", lambda: model.generate(torch.tensor([[5] * 99]), max_new_tokens=2), out_of_memory)

    with on_stand_in_graphs(model := load(folder, "ernie"), log):
        note("before_the_end", generate)
        distributed.barrier()
        note("ended", distributed.destroy_process_group)
    return found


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
    found["in_bytes"] = in_bytes(model, batches["pictures"])
    found["engine"] = use_engine(model, batches)
    found["batches"] = use_batches(model, rank)
    return found


def on_triton(model, ids):
    """The kernels run in Triton's interpreter, which is slow: a short prompt and one step."""
    from triton.runtime.interpreter import InterpretedFunction

    launched, run = set(), InterpretedFunction.run

    def record(kernel, *arguments, **options):
        launched.add(kernel.__name__)
        return run(kernel, *arguments, **options)

    with mock.patch.object(InterpretedFunction, "run", record):
        if distributed.get_rank():  # a block may be fused on one rank and not on another
            model.model.decoder.layers[0].mlp.fused = lambda *unused: None
        [result] = model.generate_batch([ids], max_new_tokens=2, logprobs=3).values()
    return {"top": result.top_logprobs, "launched": sorted(launched)}


def run_rank(folder, part, rank, ranks):
    distributed.init_process_group("gloo", f"file://{folder}/meeting-{part}", rank=rank, world_size=ranks)
    batches, found = torch.load(folder / "batches.pt"), {}

    def save():
        torch.save(found, folder / f"{rank}-of-{ranks}-{part}.pt")

    for name, how, _ in SCENARIOS_BY_PART.get(part, ()):
        model, own = load(folder, name, how), batches[name]
        found[f"{name}-{how}"] = {"bytes": bytes_held(model), "answers": answers(model, own)}
        found[f"{name}-{how}"] |= {"batch": batch_of(model, own), "counts": counts(model)}
    if part == "behaviour":
        found |= behaviour(folder, batches["ernie"])
    for name, how, _ in ON_TRITON if part == "triton" else ():
        found[f"triton-{name}"] = on_triton(load(folder, name, how, **TRITON), TRITON_IDS)
    for how in LOSSES if part == "losses" else ():
        found[how] = lose_a_rank(load(folder, "ernie"), how, before_dying=save)
    for ending in ENDINGS if part == "endings" else ():
        found[ending.__name__] = ending(load(folder, "smolvlm"))
    for how in GENERATE_FAILURES if part == "generate_fails" else ():
        found[f"generate-{how}"] = fail_in_generate(load(folder, "smolvlm"), how, before_dying=save)
    if part == "graphs":
        found["graphs"] = use_graphs(folder)
    save()


def plan_424b(ranks):
    """The bytes of each parameter on the first of `ranks` ranks."""
    with torch.device("meta"):
        model = AutoModelForImageTextToText.from_config(config_of(ERNIE_424B), dtype=torch.bfloat16)
    split(model, Peers(0, ranks, torch.device("meta")), splits_dense=True, whole_experts=True)
    return {name: weight.nbytes for name, weight in model.named_parameters()}


def launch(folder, part, ranks):
    fork = multiprocessing.get_context("fork")
    processes = [fork.Process(target=run_rank, args=(folder, part, it, ranks), daemon=True) for it in range(ranks)]
    for process in processes:
        process.start()
    while running := [process.sentinel for process in processes if process.is_alive()]:
        if not wait(running, PATIENCE) or any(process.exitcode for process in processes):
            break
    if (codes := [process.exitcode for process in processes]) != [0] * ranks:
        sys.exit(f"The ranks ended with {codes}.")  # which also ends those that still wait


if __name__ == "__main__":
    for named in RANKS.items():
        launch(Path(sys.argv[1]), *named)
