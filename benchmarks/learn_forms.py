"""Teach SmolVLM-256M to read a generated form as JSON with examples/lora.py, and score it on forms it has not seen.

    python -m benchmarks.learn_forms
    python -m benchmarks.learn_forms --train 400 --test 100 --keep runs/forms

Prints one JSON line each for the published model, the adapter, and the merged model read back from disk.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from PIL import Image, ImageDraw, ImageFont
from transformers import AutoModelForImageTextToText

import keenvl

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
EXAMPLE = Path(__file__).parents[1] / "examples" / "lora.py"
ONE_TILE = {"do_image_splitting": False}
QUESTION = "Give the guest, room and total as JSON."
# The two sets share no name, so an answer cannot be remembered.
NAMES = {
    "train": "Alma Boris Chloe Dario Edith Felix Greta Hugo Irene Jonas Karin Lucas Mona Nils Olga Pablo",
    "test": "Quinn Rosa Simon Tessa Ulrich Vera Walter Xenia Yusuf Zelda",
}

Fields = dict[str, str]


def draw_form(fields: Fields, chance: random.Random) -> Image.Image:
    """The fields lie in any order, among others that look like them."""
    lines = [("Guest", fields["guest"]), ("Room", fields["room"]), ("Total", fields["total"])]
    lines += [("Booking", str(chance.randrange(100, 1000))), ("Deposit", f"{chance.uniform(10, 99):.2f}")]
    chance.shuffle(lines)
    picture = Image.new("RGB", (512, 512), tuple(chance.randrange(230, 256) for _ in range(3)))
    pen, font = ImageDraw.Draw(picture), ImageFont.load_default(chance.randrange(32, 40))
    left, top = chance.randrange(20, 60), chance.randrange(20, 60)
    pen.text((left, top), "HOTEL BILL", "black", font)
    for number, (label, value) in enumerate(lines, start=1):
        y = top + 72 * number
        pen.text((left, y), f"{label}:", "black", font)
        pen.rectangle((left + 190, y - 4, left + 430, y + 50), outline="gray", width=2)
        pen.text((left + 204, y), value, "navy", font)
    return picture


def write_forms(folder: Path, part: str, count: int) -> list[dict[str, str]]:
    chance, rows = random.Random(part), []
    for number in range(count):
        guest, room = chance.choice(NAMES[part].split()), str(chance.randrange(100, 1000))
        fields = {"guest": guest, "room": room, "total": f"{chance.uniform(10, 999):.2f}"}
        draw_form(fields, chance).save(file := folder / f"{part}-{number}.png")
        rows.append({"image": str(file), "prompt": QUESTION, "completion": json.dumps(fields)})
    (folder / f"{part}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return rows


def answer(model: Any, processor: Any, rows: list[dict[str, str]]) -> list[str]:
    chats = [[{"role": "user", "content": [{"image": row["image"]}, row["prompt"]]}] for row in rows]
    inputs = processor.apply_chat_template(
        chats, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    ).to(model.device)
    out = model.generate(**inputs, max_new_tokens=64, do_sample=False)
    return processor.batch_decode(out[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def as_fields(text: str) -> Fields:
    try:
        parsed = json.loads(text)
    except json.JSONDecodeError:
        return {}
    return parsed if isinstance(parsed, dict) else {}


def score(stage: str, model: Any, processor: Any, rows: list[dict[str, str]]) -> list[str]:
    """`values_mentioned` forgives the format: it tells what was learned of reading from what was learned of JSON."""
    answers = [text for start in range(0, len(rows), 10) for text in answer(model, processor, rows[start : start + 10])]
    pairs = [(text, json.loads(row["completion"])) for text, row in zip(answers, rows, strict=True)]
    fields = [(text, name, value) for text, truth in pairs for name, value in truth.items()]
    line = {
        "stage": stage,
        "forms_right": f"{sum(as_fields(text) == truth for text, truth in pairs)}/{len(pairs)}",
        "fields_right": f"{sum(as_fields(text).get(name) == value for text, name, value in fields)}/{len(fields)}",
        "values_mentioned": f"{sum(value in text for text, _, value in fields)}/{len(fields)}",
        "first_answer": answers[0],
    }
    print(json.dumps(line), flush=True)
    return answers


def run(folder: Path, train_count: int, test_count: int) -> None:
    write_forms(folder, "train", train_count)
    unseen = write_forms(folder, "test", test_count)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    processor = keenvl.AutoProcessor.from_pretrained(MODEL, **ONE_TILE)
    model = AutoModelForImageTextToText.from_pretrained(MODEL, device_map=device)
    score("before", model, processor, unseen)

    settings = ["--batch-size=2", "--accumulate=1", "--learning-rate=1e-3", f"--options={json.dumps(ONE_TILE)}"]
    command = [sys.executable, EXAMPLE, MODEL, folder / "train.jsonl", folder / "adapter", *settings]
    subprocess.run(command, check=True, stdout=sys.stderr)

    model = PeftModel.from_pretrained(model, folder / "adapter")
    adapted = score("adapter", model, processor, unseen)
    model.merge_and_unload().save_pretrained(folder / "merged")
    model = AutoModelForImageTextToText.from_pretrained(folder / "merged", device_map=device)
    merged = score("merged and reloaded", model, processor, unseen)
    changed = sum(one != other for one, other in zip(adapted, merged, strict=True))
    print(json.dumps({"answers_changed_by_merging": changed, "device": device, "cpu_s": round(sum(os.times()[:4]))}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--train", type=int, default=48, help="forms to train on, once each")
    parser.add_argument("--test", type=int, default=20, help="forms to score")
    parser.add_argument("--keep", type=Path, help="a new folder for the forms, the adapter and the merged model")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (arguments.keep or Path(scratch)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        run(folder, arguments.train, arguments.test)


if __name__ == "__main__":
    main()
