import json
import runpy
import sys
from pathlib import Path
from unittest import mock

import torch
from peft import LoraConfig, get_peft_model
from transformers import Trainer, TrainingArguments

import keenvl
from tests.support.tiny import picture, turn

ROOT = Path(__file__).parents[2]
ANSWERS = ["81.50.", "The quick brown fox jumps over the lazy dog in 3.5 seconds.", "Hello world!", "The total is 5."]
BOX = "<|box_start|>"
# SGD, since Adam and clipping would both hide a gradient that is wrongly scaled.
SETTINGS = {
    "optim": "sgd",
    "optim_args": "momentum=0.5",
    "learning_rate": 0.05,
    "max_grad_norm": 0.0,
    "lr_scheduler_type": "constant",
    "train_sampling_strategy": "sequential",
    "per_device_train_batch_size": 4,
    "max_steps": 2,
    "logging_steps": 1,
    "save_strategy": "no",
    "disable_tqdm": True,
    "use_cpu": True,
    "bf16": False,
}


def answer(text):
    return {"role": "assistant", "content": text}


def rows(form="messages", pictures=(1, 0, 0, 2)):
    """Rows with uneven answers, whose pictures are in a column as TRL has them."""
    made = []
    for index, (text, count) in enumerate(zip(ANSWERS, pictures or [0] * 4, strict=True)):
        prompt, completion = [{"role": "user", "content": f"What is the total {index}?"}], [answer(text)]
        row = {"messages": prompt + completion} if form == "messages" else {"prompt": prompt, "completion": completion}
        images = [picture(60 + 40 * index, 60, seed)["image"] for seed in range(count)]
        made.append(row | {"images": images} if pictures else row)
    return made


def exchange(*question, reply="The total is 81.50."):
    return {"messages": [turn(*question), answer(reply)]}


def with_box_token(tiny):
    """A processor that has BOX as a special token, and its id."""
    processor = keenvl.AutoProcessor.from_pretrained(tiny.folder)
    processor.tokenizer.add_tokens([BOX], special_tokens=True)
    return processor, processor.tokenizer.convert_tokens_to_ids(BOX)


def with_tools(tiny):
    """A processor whose template writes the tools, and each call's arguments."""
    calls = "{%- for call in turn.tool_calls or () -%}{{ call.arguments | tojson }}{%- endfor -%}"
    template = tiny.processor.chat_template.replace("{%- for item in", calls + "{%- for item in")
    return keenvl.AutoProcessor.from_pretrained(tiny.folder, chat_template="{{ (tools or []) | tojson }}" + template)


def tool_rows():
    return [
        {
            "messages": [{"role": "user", "content": "Go"}, answer("") | {"tool_calls": [{"arguments": arguments}]}],
            "tools": [{"parameters": dict.fromkeys(arguments, "any")}],
        }
        for arguments in ({"at": {"x": 1}, "path": [1, None]}, {"at": {"y": 2}, "turn": 90})
    ]


def attention_lora(**options):
    return LoraConfig(r=4, target_modules=r"(?!.*_tower\.).*self_attn\.[qkvo]_proj", **options)


def adapted(model, config):
    torch.manual_seed(1)
    return get_peft_model(model, config)


def trainer_for(model, processor, folder, data=None, **settings):
    return Trainer(
        model,
        TrainingArguments(str(folder), remove_unused_columns=False, **SETTINGS | settings),
        data_collator=keenvl.Collator(processor),
        train_dataset=data or rows(),
        processing_class=processor,
    )


def losses(trainer, **options):
    trainer.train(**options)
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def assert_same_weights(model, other):
    torch.testing.assert_close(dict(model.named_parameters()), dict(other.named_parameters()), atol=1e-5, rtol=0)


def write_rows(folder):
    """`rows()` as a JSON Lines file, with its pictures beside it."""
    lines = []
    for index, row in enumerate(rows()):
        names = [f"{index}-{number}.png" for number in range(len(row["images"]))]
        for name, image in zip(names, row["images"], strict=True):
            image.save(folder / name)
        lines.append(json.dumps(row | {"images": names}) + "\n")
    (folder / "train.jsonl").write_text("".join(lines))
    return folder / "train.jsonl"


def run_example(name, *arguments):
    script = ROOT / "examples" / name
    with mock.patch.multiple(sys, argv=[*map(str, (script, *arguments))], path=[str(script.parent), *sys.path]):
        runpy.run_path(str(script), run_name="__main__")


def logged_losses(checkpoint):
    return [entry["loss"] for entry in json.loads((checkpoint / "trainer_state.json").read_text())["log_history"]]
