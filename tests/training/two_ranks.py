"""Forks two CPU ranks that run every scenario in turn, since the imports take longer than any of them."""

import gc
import json
import os
import sys
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType
from datasets import Dataset
from transformers import AutoModelForImageTextToText
from trl import SFTConfig, SFTTrainer

import keenvl
from tests.training.helpers import SETTINGS, adapted, attention_lora, losses, rows, run_example, trainer_for


class Scenario(NamedTuple):
    strategy: str
    family: str
    trains: str = "everything"
    variant: str = ""

    @property
    def name(self):
        return "-".join(filter(None, self))

    def load(self, folder):
        model = AutoModelForImageTextToText.from_pretrained(folder)
        model.model.patch_budget = 40  # so that a row's pictures need several passes of the tower
        if self.trains == "everything":
            return model
        if self.trains == "attention":
            return adapted(model, attention_lora())
        return adapted(model, keenvl.lora_config(model, r=4, experts=True, vision=True, projector=True))


SCENARIOS = [
    Scenario("ddp", "ernie"),
    Scenario("ddp", "ernie", "adapters"),
    Scenario("fsdp", "ernie", variant="resumed"),
    Scenario("fsdp", "ernie", "adapters", "resumed"),
    Scenario("fsdp", "ernie", variant="bf16"),
    Scenario("fsdp", "qwen3_vl_moe"),
    Scenario("fsdp", "qwen3_vl", "attention"),
    Scenario("fsdp", "smolvlm"),
    Scenario("fsdp", "lightonocr", variant="trl"),
]


def held_out():
    """A row with a picture and one without. The answers are alike, so a mean over rows is one over tokens."""
    return [rows()[0], rows()[0] | {"images": []}]


@contextmanager
def fsdp_on_cpus():
    """accelerate turns FSDP on only for accelerators, though all that follows from it works on CPUs."""
    initialise = AcceleratorState.__init__

    def with_fsdp(state, *args, fsdp_plugin=None, **kwargs):
        initialise(state, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            if state.mixed_precision != "no":
                fsdp_plugin.set_mixed_precision(state.mixed_precision)
            state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
            state.fsdp_plugin = fsdp_plugin

    with mock.patch.object(AcceleratorState, "__init__", with_fsdp), mock.patch.dict(os.environ):
        yield


def make_trainer(scenario, checkpoint, output, **settings):
    # Rank 0 gets a picture and then text alone, and rank 1 text alone and then two pictures.
    settings |= {"per_device_train_batch_size": 1, "per_device_eval_batch_size": 1, "gradient_accumulation_steps": 2}
    settings |= {"fsdp": scenario.strategy == "fsdp", "bf16": scenario.variant == "bf16"}
    # With this, Trainer tells DDP not to look for unused parameters.
    settings["activation_checkpointing"] = True
    model, processor = scenario.load(checkpoint), keenvl.AutoProcessor.from_pretrained(checkpoint)
    if scenario.variant != "trl":
        return trainer_for(model, processor, output, **settings)
    config = SFTConfig(str(output), **SETTINGS | settings)
    return SFTTrainer(model, config, keenvl.Collator(processor), Dataset.from_list(rows()), processing_class=processor)


def train(scenario, checkpoint, output):
    resume = None
    if scenario.variant == "resumed":
        make_trainer(scenario, checkpoint, output, max_steps=1, save_strategy="steps", save_steps=1).train()
        resume = str(output / "checkpoint-1")
    trainer = make_trainer(scenario, checkpoint, output)
    curve = losses(trainer, resume_from_checkpoint=resume)
    evaluated = trainer.evaluate(held_out())["eval_loss"]
    trainer.save_model()
    if trainer.is_world_process_zero():
        wrapper = type(trainer.model_wrapped).__name__
        (output / "result.json").write_text(json.dumps({"losses": curve, "evaluated": evaluated, "wrapper": wrapper}))


def run_rank(rank, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo")
    patience = timedelta(minutes=2)  # after which a rank that waits in vain fails
    torch.distributed.init_process_group("gloo", f"file://{folder}/meeting", patience, world_size=2, rank=rank)
    plan = json.loads((folder / "plan.json").read_text())
    for scenario in SCENARIOS:
        print("Running", scenario.name, flush=True)
        with fsdp_on_cpus() if scenario.strategy == "fsdp" else nullcontext():
            train(scenario, plan["checkpoints"][scenario.family], folder / scenario.name)
    with fsdp_on_cpus():  # last, since it ends the process group
        arguments = folder / "train.jsonl", folder / "example", "--accumulate=2", "--epochs=3", "--learning-rate=1e-3"
        run_example("fsdp2.py", plan["checkpoints"]["ernie"], *arguments)


if __name__ == "__main__":
    gc.freeze()  # as in conftest.py
    torch.multiprocessing.start_processes(run_rank, (Path(sys.argv[1]),), nprocs=2, start_method="fork")
