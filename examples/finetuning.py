"""What the fine-tuning examples share: the command line, the training run and the loss plot."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import torch
from json_lines import read_rows
from matplotlib.figure import Figure
from peft import get_peft_model
from tqdm import tqdm
from transformers import Trainer, TrainingArguments, set_seed
from transformers.trainer_utils import get_last_checkpoint

import keenvl


def command_line(description: str | None, learning_rate: float) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a folder, or a name on the Hub")
    parser.add_argument("data", type=Path, help="a JSON Lines file")
    parser.add_argument("output", type=Path, help="the folder for the result, the checkpoints and loss.png")
    parser.add_argument("--epochs", type=float, default=1)
    parser.add_argument("--learning-rate", type=float, default=learning_rate)
    parser.add_argument("--batch-size", type=int, default=1, help="rows in one pass, on each device")
    parser.add_argument("--accumulate", type=int, default=4, help="passes in one step")
    parser.add_argument("--max-length", type=int, help="cut rows to this many tokens")
    parser.add_argument("--options", type=json.loads, default={}, help='for the processor: {"max_pixels": 1000000}')
    parser.add_argument("--save-steps", type=int, default=100, help="steps between checkpoints")
    parser.add_argument("--resume", action="store_true", help="continue from the output's last checkpoint")
    parser.add_argument("--skip-check", action="store_true", help="do not read every row before training")
    return parser


class Run:
    """Made before the model is loaded, so that a bad row stops it in seconds and not hours into training."""

    def __init__(self, arguments: argparse.Namespace, **settings: Any) -> None:
        on_gpu = torch.cuda.is_available()
        defaults = {
            "num_train_epochs": arguments.epochs,
            "learning_rate": arguments.learning_rate,
            "warmup_steps": 0.05,
            "per_device_train_batch_size": arguments.batch_size,
            "gradient_accumulation_steps": arguments.accumulate,
            "activation_checkpointing": on_gpu,
            "bf16": on_gpu and torch.cuda.is_bf16_supported(),
            "use_cpu": not torch.accelerator.is_available(),
            "dataloader_num_workers": 2 if on_gpu else 0,
            "remove_unused_columns": False,  # the collator reads the rows as they are
            "logging_steps": 1,
            "save_steps": arguments.save_steps,
            "save_total_limit": 2,
            "disable_tqdm": False,
        }
        self.settings = TrainingArguments(str(arguments.output), **defaults | settings)
        if self.settings.n_gpu > 1:  # Trainer would use DataParallel, which cuts pictures in two
            sys.exit("Several GPUs are visible. Start this with torchrun, or choose one with CUDA_VISIBLE_DEVICES.")
        set_seed(self.settings.seed)  # an adapter starts at random
        self.output: Path = arguments.output
        self.checkpoint = get_last_checkpoint(self.output) if self.output.is_dir() else None
        if arguments.resume and not self.checkpoint:
            sys.exit(f"{self.output} has no checkpoint to resume from.")
        if self.checkpoint and not arguments.resume:
            sys.exit(f"{self.output} holds an earlier run. Add --resume, or name another folder.")
        try:
            self.rows = read_rows(arguments.data)
            self.processor = keenvl.AutoProcessor.from_pretrained(arguments.model, **arguments.options)
            self.collator = keenvl.Collator(self.processor, max_length=arguments.max_length)
            if not arguments.skip_check:
                for row in tqdm(self.rows, "Checking rows", disable=self.settings.process_index > 0):
                    self.collator([row])
        except (OSError, ValueError) as error:
            sys.exit(str(error))

    def train(self, model: torch.nn.Module) -> None:
        trainer = Trainer(
            model, self.settings, data_collator=self.collator, train_dataset=self.rows, processing_class=self.processor
        )
        if self.settings.fsdp and not trainer.is_fsdp_enabled:
            sys.exit("FSDP needs GPUs: on CPUs accelerate would give each process the whole model.")
        trainer.train(resume_from_checkpoint=self.checkpoint)
        trainer.save_model()
        if trainer.is_world_process_zero():
            plot_loss(trainer.state.log_history, self.output / "loss.png")
            print(f"Saved to {self.output}, with the loss curve in loss.png.")
        trainer.accelerator.end_training()


def with_adapter(model: torch.nn.Module, rank: int) -> torch.nn.Module:
    adapted = get_peft_model(model, keenvl.lora_config(model, r=rank, lora_alpha=2 * rank))
    adapted.print_trainable_parameters()
    return adapted


def plot_loss(history: list[dict[str, float]], file: Path) -> None:
    steps = [entry for entry in history if "loss" in entry]
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="Step", ylabel="Loss per answer token")
    axes.plot([entry["step"] for entry in steps], [entry["loss"] for entry in steps], marker=".")
    axes.set_ylim(bottom=0)
    axes.locator_params(axis="x", integer=True)
    axes.grid(alpha=0.3)
    figure.savefig(file, dpi=120)
